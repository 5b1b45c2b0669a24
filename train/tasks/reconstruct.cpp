// The task that turns images and clips into tokens, and those back into pixels.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <utility>

#include "core/log.h"
#include "core/text.h"
#include "data/files/csv.h"
#include "data/files/find.h"
#include "train/tasks/images.h"
#include "train/tasks/outputs.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using nlohmann::ordered_json;
using Pixels = std::vector<uint8_t>;
using Codes = std::vector<int32_t>;

constexpr int64_t kDefaultPatch = 8, kDefaultTimePatch = 4;
constexpr int64_t kMostShown = 6;  // frames side by side
constexpr double kDefaultFrameRate = 25;

struct ReconstructOptions {
  AutoencoderOptions model;
  int64_t overlap = 0;
};

// Fills up a stretch by repeating its last `frame` values. Causality keeps those out of what came before.
template <class T>
std::vector<T> filled_up(std::vector<T> stretch, int64_t frame, int64_t whole) {
  int64_t at = std::ssize(stretch);
  for (stretch.resize(whole); at < whole; ++at) stretch[at] = stretch[at - frame];
  return stretch;
}

class ReconstructTask : public ImageTask {
 public:
  ReconstructTask(Config settings, const TaskRequest& request)
      : ImageTask(std::move(settings), request, false) {
    const Shape& size = format().size;
    const bool has_time = size.size() == 3;
    Shape patch(size.size(), kDefaultPatch);
    if (has_time) patch[0] = kDefaultTimePatch;
    patch = for_each_axis("model.patch", options().patch, patch);
    Shape fitting = size;
    for (size_t axis = 0; axis < size.size(); ++axis) {
      const int64_t alone = has_time && axis == 0 ? 1 : 0;
      fitting[axis] = alone + round_up(size[axis] - alone, patch[axis]);
    }
    if (fitting != size && options().size.empty() && options().patch.empty()) {
      note(message("The examples are brought from ", size, " to ", fitting, ", which patches of ", patch,
                   " divide"));
      set_size(fitting);
    }
    require(fitting == size, "model.patch ", patch, " does not divide the size ", size,
            has_time ? ", whose first frame stands alone" : "", "; set data.size to ", fitting,
            ", or change model.patch");
    const auto& [model, overlap] = config().own.get<ReconstructOptions>();
    model_ = model;
    model_.patching = {size, patch, patch, format().channels, has_time};
    for (int64_t& side : std::span(model_.patching.patch).last(2)) {
      require(2 * overlap <= side, "model.overlap is ", overlap, ", which is over half of model.patch ",
              patch, "; lower it");
      side += 2 * overlap;
    }
    depth_ = has_time ? patch[0] : 1;
    grid_ = model_.patching.grid();
    if (has_time) grid_.erase(grid_.begin());
    frame_ = {size[size.size() - 2], size.back(), format().channels};
    frame_bytes_ = frame_.height * frame_.width * frame_.channels;
  }

  ModelSpec model_spec() const override {
    const auto build = [this](Parameters& parameters) {
      return std::make_unique<Autoencoder>(parameters, config().model, model_);
    };
    return model_spec_for(model_.patching, build, Autoencoder::kFirstCode + (int64_t{1} << model_.bits));
  }

  ordered_json metrics(const Evaluation& evaluation) const override {
    const std::span codes = std::span(evaluation.sums).subspan(Autoencoder::kFirstCode);
    const double examples = evaluation.sums[Autoencoder::kExamples];
    return {{"loss", evaluation.loss},
            {"psnr", evaluation.sums[Autoencoder::kPsnr] / examples},
            {"ssim", evaluation.sums[Autoencoder::kSsim] / examples},
            {"mse", evaluation.sums[Autoencoder::kError] / examples},
            {"codebook_use",
             1 - static_cast<double>(std::ranges::count(codes, 0.0)) / static_cast<double>(codes.size())},
            {"examples", static_cast<int64_t>(examples)}};
  }

  std::string unit() const override { return "tokens"; }

  void predict(const LoadedModel& loaded, const std::string& input, std::ostream& out) const override {
    convert(loaded, input, "reconstructions", out);
  }

  void predict_into(const LoadedModel& loaded, const std::string& input,
                    const std::string& output) const override {
    convert(loaded, input, output, std::cout);
  }

  void sample(const LoadedModel& loaded, std::ostream& out) const override {
    const Item item = showcase(1)[0];
    const Codes codes = encode(loaded, read(item, 1));
    out << fmt::format("The first row of tokens of {}: {}\n", printable(item.name()),
                       fmt::join(codes.begin(), codes.begin() + grid_[1], " "));
  }

  std::vector<Figure> figures(const LoadedModel& loaded, const Evaluation& /*validation*/) const override {
    std::vector<Figure> all;
    Pixels originals, made;
    const auto add = [&](const Pixels& clip, const Pixels& decoded, int64_t frame) {
      const int64_t begin = frame * frame_bytes_, end = begin + frame_bytes_;
      originals.insert(originals.end(), clip.begin() + begin, clip.begin() + end);
      made.insert(made.end(), decoded.begin() + begin, decoded.begin() + end);
    };
    // Of each clip, the last frame of its first stretch.
    const std::vector<Item> items = showcase(kMostShown);
    for (const Item& item : items) {
      const Pixels clip = read(item, format().frames());
      add(clip, decode(loaded, encode(loaded, clip)), std::ssize(clip) / frame_bytes_ - 1);
    }
    all.push_back({"Originals above their reconstructions",
                   sheet(std::exchange(originals, {}), std::exchange(made, {}))});

    const Item& longest =
        *std::ranges::max_element(items, {}, [](const Item& item) { return item.source->length(); });
    const Pixels clip = read(longest, format().frames(), 0.5);
    const int64_t frames = std::ssize(clip) / frame_bytes_, shown = std::min(frames, kMostShown);
    if (frames == 1) return all;
    const Pixels decoded = decode(loaded, encode(loaded, clip));
    for (int64_t i = 0; i < shown; ++i) add(clip, decoded, i * (frames - 1) / (shown - 1));
    all.push_back({"Frames from the middle of " + longest.name() + " above their reconstructions",
                   sheet(originals, made)});
    return all;
  }

 private:
  Pixels read(const Item& item, int64_t frames, double start = 0) const {
    FrameRequest request = format().request();
    request.frames = frames;
    request.start = start;
    request.first = item.first;
    request.end = item.end;
    return read_frames(*item.source, item.row, request);
  }

  // Two rows of frames.
  Image sheet(const Pixels& above, const Pixels& below) const {
    const int64_t count = std::ssize(above) / frame_bytes_, row_bytes = frame_.width * frame_.channels;
    Image result = {2 * frame_.height, count * frame_.width, frame_.channels};
    for (int64_t y = 0; y < result.height; ++y) {
      for (int64_t i = 0; i < count; ++i) {
        const uint8_t* row =
            &(y < frame_.height ? above : below)[i * frame_bytes_ + y % frame_.height * row_bytes];
        result.pixels.insert(result.pixels.end(), row, row + row_bytes);
      }
    }
    return result;
  }

  // These two take one stretch, which may be short.
  Codes encode(const LoadedModel& loaded, const Pixels& pixels) const {
    Codes codes =
        loaded.as<Autoencoder>().encode(filled_up(pixels, frame_bytes_, format().frames() * frame_bytes_));
    codes.resize((1 + ceil_div(std::ssize(pixels) / frame_bytes_ - 1, depth_)) * count_of(grid_));
    return codes;
  }

  Pixels decode(const LoadedModel& loaded, const Codes& codes) const {
    Pixels pixels =
        loaded.as<Autoencoder>().decode(filled_up(codes, count_of(grid_), count_of(model_.patching.grid())));
    pixels.resize((1 + (std::ssize(codes) / count_of(grid_) - 1) * depth_) * frame_bytes_);
    return pixels;
  }

  // Hands on the first `most` frames of a clip of any length, one at a time, and returns how many there were.
  int64_t decode_clip(const LoadedModel& loaded, const Codes& codes, int64_t most,
                      const std::function<void(int64_t, const Image&)>& take) const {
    const int64_t stretch = count_of(model_.patching.grid());
    Image image = frame_;
    int64_t count = 0;
    for (int64_t first = 0; first < std::ssize(codes); first += stretch) {
      const Pixels pixels = decode(
          loaded, {codes.begin() + first, codes.begin() + std::min(first + stretch, std::ssize(codes))});
      for (auto at = pixels.begin(); at != pixels.end() && count < most; at += frame_bytes_) {
        image.pixels.assign(at, at + frame_bytes_);
        take(count++, image);
      }
    }
    return count;
  }

  // Empty unless `input` is a .npy of wide integers, as no image is.
  std::optional<Codes> tokens_in(const std::string& input) const {
    if (!input.ends_with(".npy") || !fs::is_regular_file(input)) return std::nullopt;
    const Array array = Array::open(input);
    const Shape& shape = array.shape();
    if (array.kind() == 'f' || array.element_bytes() < 4) return std::nullopt;
    require(shape.size() >= 2 && shape.size() <= 3 && std::equal(grid_.begin(), grid_.end(), shape.end() - 2),
            input, " has the shape ", shape, ", but this model's tokens are ", grid_,
            " for each frame, at the data.size ", format().size);
    Codes codes;
    for (int64_t row = 0; row < shape[0]; ++row) {
      for (const double code : array.row(row)) {
        require(code >= 0 && code < std::ldexp(1, model_.bits), input, " holds ", std::llround(code),
                ", which is no token of ", model_.bits, " bits");
        codes.push_back(static_cast<int32_t>(code));
      }
    }
    return codes;
  }

  // An image, or for a clip a folder of them.
  void write_frames(const fs::path& file, const LoadedModel& loaded, const Codes& codes, int64_t most) const {
    const bool is_clip = std::ssize(codes) > count_of(grid_);
    const auto name_of = [&](int64_t i) { return is_clip ? file / fmt::format("{:05}.png", i) : file; };
    if (is_clip) make_folder(file);
    int64_t count = decode_clip(loaded, codes, most, [&](int64_t i, const Image& image) {
      write_output(name_of(i), Output::pixels, encode_png(image));
    });
    // An earlier, longer clip must not go on behind this one.
    while (is_clip && fs::remove(name_of(count))) ++count;
  }

  // `source` is null for tokens.
  void write_video(const fs::path& file, const LoadedModel& loaded, const Codes& codes, int64_t most,
                   const Source* source) const {
    std::optional<double> fps = options().fps;
    if (!fps && source != nullptr && source->kind == Source::Kind::video)
      fps = mean_frame_rate(source->files[0]);
    const TemporaryFile frames, video;
    OutputFile raw(frames.path());
    decode_clip(loaded, codes, most, [&](int64_t, const Image& image) {
      raw.write({reinterpret_cast<const char*>(image.pixels.data()), image.pixels.size()});
    });
    encode_video(video, lowercase(file.extension()) == ".gif", frames, frame_,
                 fps.value_or(kDefaultFrameRate));
    write_output(file, Output::pixels, MappedFile::open(video.path()).bytes());
  }

  void require_own(const fs::path& file, Output purpose, const std::string& input) const {
    require_not_a_source("the output", file, input, config());
    require_replaceable("the output", file, purpose);
  }

  void require_own_frames(const fs::path& folder, const std::string& input) const {
    require_not_a_source("the folder for the frames", folder, input, config());
    if (!fs::exists(folder)) return;
    require(fs::is_directory(folder), "the folder for the frames, ", folder.string(),
            ", is a file; choose another --output");
    for (const fs::path& file : fs::directory_iterator(folder)) {
      if (!is_litter(file.filename())) require_own(file, Output::pixels, input);
    }
  }

  // `output` is one file of tokens or of pixels, or a folder for both. Each example gets a line that names
  // its files.
  void convert(const LoadedModel& loaded, const std::string& input, const fs::path& output,
               std::ostream& out) const {
    const std::string ending = lowercase(output.extension());
    const bool only_tokens = ending == ".npy", is_video = ending == ".mp4" || ending == ".gif",
               only_pixels = is_video || ending == ".png", is_folder = !only_tokens && !only_pixels;
    require(!is_video || has_ffmpeg(), "--output ", output.string(),
            " needs ffmpeg on the PATH; install it, or end the name in .png");
    const std::optional<Codes> given = tokens_in(input);
    const std::vector<Item> items = given ? std::vector<Item>() : items_in(input);
    require_not_a_source("the output", output, input, config());
    require(!is_folder || is_directory(output) || (!exists(output) && ending.empty()), "--output ",
            output.string(), " must be a folder, or end in .npy, .png, .mp4 or .gif");
    require(is_folder || items.size() <= 1, "INPUT holds ", items.size(),
            " examples, so --output must be a folder");
    require(!given || !only_tokens,
            "INPUT holds tokens, so --output must be a folder or end in .png, .mp4 or .gif");

    // Each is empty if it is not wanted. A clip's frames go into a folder, named as the image would be.
    const auto files_of = [&](const std::string& name) {
      return std::pair(given || only_pixels ? fs::path()
                       : is_folder          ? output / (name + ".tokens.npy")
                                            : output,
                       only_tokens ? fs::path()
                       : is_folder ? output / (name + ".decoded.png")
                                   : output);
    };
    const auto check = [&](const std::string& name, bool may_be_image, bool may_be_clip) {
      auto [tokens_file, pixels_file] = files_of(name);
      if (!tokens_file.empty()) require_own(tokens_file, Output::tokens, input);
      if (is_video) return require_own(pixels_file, Output::pixels, input);
      if (!only_tokens && may_be_image) require_own(pixels_file, Output::pixels, input);
      if (!only_tokens && may_be_clip) require_own_frames(pixels_file.replace_extension(), input);
    };
    if (given)
      check(fs::path(input).filename(), std::ssize(*given) <= count_of(grid_),
            std::ssize(*given) > count_of(grid_));
    for (const Item& item : items) {
      const Source& source = *item.source;
      check(item.name(), source.length() == 1, source.length() > 1 || source.seeking_video);
    }

    const auto write = [&](const std::string& name, const Codes& codes, int64_t frames,
                           const Source* source) {
      auto [tokens_file, pixels_file] = files_of(name);
      make_folder(fs::absolute(is_folder ? output / name : output).parent_path());
      if (!tokens_file.empty()) {
        Shape shape = grid_;
        if (format().size.size() == 3) shape.insert(shape.begin(), std::ssize(codes) / count_of(grid_));
        write_output(tokens_file, Output::tokens, encode_npy(codes, shape));
      }
      if (is_video) {
        write_video(pixels_file, loaded, codes, frames, source);
      } else if (!only_tokens) {
        if (std::ssize(codes) > count_of(grid_)) pixels_file.replace_extension();
        write_frames(pixels_file, loaded, codes, frames);
      }
      out << csv_cell(name) << ',' << csv_cell(tokens_file.native()) << ',' << csv_cell(pixels_file.native())
          << '\n';
    };
    out << "file,tokens,reconstruction\n";
    if (given) write(fs::path(input).filename(), *given, INT64_MAX, nullptr);
    for (const Item& item : items) {
      try {
        Codes codes;
        int64_t frames = 0;
        read_stretches(*item.source, item.row, format().request(), [&](const Pixels& stretch) {
          std::ranges::copy(encode(loaded, stretch), std::back_inserter(codes));
          frames += std::ssize(stretch) / frame_bytes_;
        });
        write(item.name(), codes, frames, item.source.get());
      } catch (const Damaged& error) {
        if (items.size() == 1) throw;
        warn(message(error.what(), ". It is skipped"));
      }
    }
  }

  AutoencoderOptions model_;
  int64_t depth_;  // the frames of a token, but for the first
  Shape grid_;     // of the tokens of one frame
  Image frame_;    // without pixels
  int64_t frame_bytes_;
};

config::Keys keys(Config& config) {
  using namespace config;
  auto& [own, overlap] = config.own.get<ReconstructOptions>();
  constexpr Number kWeight = {0, 1000};
  return image_keys(
      config, /*resizes=*/true,
      {key("model.bits", own.bits, Count{1, 24}),
       key("model.quantizer", own.quantizer, Choice<Quantizer>{{{"lfq", "bsq", "fsq"}}}),
       key("model.overlap", overlap, Count{0, 1 << 10}), key("train.commitment", own.commitment, kWeight),
       key("train.entropy", own.entropy, kWeight), key("train.structural", own.structural, kWeight)});
}

void check(const Config& config, const Origin& at) {
  check_image_keys(config, at);
  for (const AttentionOptions& attention : config.model.attention) {
    require(attention.causal_axes.size() != 3 || attention.causal_axes[0],
            at({"model.attention.causal", "model.attention"}),
            "model.attention.causal is false for time, which would let a token depend on later frames; "
            "remove it");
  }
}

}  // namespace

TaskKind reconstruct_kind() {
  return {.name = "reconstruct",
          .make = make_task<ReconstructTask>,
          .own_keys = keys,
          .set_defaults = [](Config& config) { config.model.layers = 2; },
          .check = check};
}

}  // namespace heed
