// The task that turns images and clips into tokens, and those back into pixels.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <iostream>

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
constexpr int64_t kMostClipBytes = int64_t{1} << 30;

// Applies `convert` to each `whole` of the input, which is a row of frames. The last is filled up with its
// last frame, and keeps only the outputs that `kept` gives for the frames that it had.
template <class In, class Convert, class Kept>
auto in_stretches(const std::vector<In>& input, int64_t frame, int64_t whole, const Convert& convert,
                  const Kept& kept) {
  decltype(convert(input)) output;
  for (int64_t first = 0; first < std::ssize(input); first += whole) {
    std::vector<In> part(input.begin() + first, input.begin() + std::min(first + whole, std::ssize(input)));
    const int64_t frames = std::ssize(part) / frame;
    while (std::ssize(part) < whole) part.insert(part.end(), input.end() - frame, input.end());
    const auto converted = convert(part);
    output.insert(output.end(), converted.begin(), converted.begin() + kept(frames));
  }
  return output;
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
    model_ = config().own.get<AutoencoderOptions>();
    model_.patching = {size, patch, patch, format().channels, has_time};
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

  // Of a clip, the last frame.
  std::vector<Figure> figures(const LoadedModel& loaded, const Evaluation& /*validation*/) const override {
    const std::vector<Item> items = showcase(6);
    const int64_t count = std::ssize(items), row_bytes = frame_.width * frame_.channels;
    Image sheet = {2 * frame_.height, count * frame_.width, frame_.channels,
                   Pixels(2 * count * frame_bytes_)};
    for (int64_t i = 0; i < count; ++i) {
      const Pixels original = read(items[i], format().frames()),
                   made = decode(loaded, encode(loaded, original));
      for (int64_t y = 0; y < sheet.height; ++y) {
        const uint8_t* last = &(y < frame_.height ? original : made)[original.size() - frame_bytes_];
        std::copy_n(last + y % frame_.height * row_bytes, row_bytes,
                    &sheet.pixels[(y * count + i) * row_bytes]);
      }
    }
    return {{"Originals above their reconstructions", sheet}};
  }

 private:
  Pixels read(const Item& item, int64_t frames) const {
    return read_frames(*item.source, item.row, {frames, frame_.height, frame_.width, frame_.channels});
  }

  // A clip of any length. Causality keeps what fills up its last stretch out of the result.
  Codes encode(const LoadedModel& loaded, const Pixels& pixels) const {
    const auto& model = loaded.as<Autoencoder>();
    return in_stretches(
        pixels, frame_bytes_, format().frames() * frame_bytes_,
        [&](const Pixels& part) { return model.encode(part); },
        [&](int64_t frames) { return (1 + ceil_div(frames - 1, depth_)) * count_of(grid_); });
  }

  Pixels decode(const LoadedModel& loaded, const Codes& codes) const {
    const auto& model = loaded.as<Autoencoder>();
    return in_stretches(
        codes, count_of(grid_), count_of(model_.patching.grid()),
        [&](const Codes& part) { return model.decode(part); },
        [&](int64_t times) { return (1 + (times - 1) * depth_) * frame_bytes_; });
  }

  // Empty unless `input` is a .npy of wide integers, as no image is.
  std::optional<Codes> tokens_in(const std::string& input) const {
    if (!input.ends_with(".npy") || !fs::is_regular_file(input)) return std::nullopt;
    const Array array = Array::open(input);
    const Shape& shape = array.shape();
    if (array.kind() == 'f' || array.element_bytes() < 4) return std::nullopt;
    require(shape.size() >= 2 && shape.size() <= 3 && std::equal(grid_.begin(), grid_.end(), shape.end() - 2),
            input, " has the shape ", shape, ", but this model's tokens are ", grid_, " for each frame");
    require(count_of(shape) / count_of(grid_) * depth_ <= kMostClipBytes / frame_bytes_, input,
            " decodes to more than ", kMostClipBytes, " bytes; cut it into parts");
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

  void write_frames(const fs::path& file, const Pixels& pixels) const {
    const int64_t frames = std::ssize(pixels) / frame_bytes_;
    Image image = frame_;
    if (frames > 1) make_folder(file);
    for (int64_t i = 0; i < frames; ++i) {
      image.pixels.assign(pixels.begin() + i * frame_bytes_, pixels.begin() + (i + 1) * frame_bytes_);
      write_output(frames > 1 ? file / fmt::format("{:05}.png", i) : file, Output::pixels, encode_png(image));
    }
    // An earlier, longer clip must not go on behind this one.
    for (int64_t i = frames; frames > 1 && fs::remove(file / fmt::format("{:05}.png", i));) ++i;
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

  // `output` is one .npy, one .png, or a folder for both. Each example gets a line that names its files.
  void convert(const LoadedModel& loaded, const std::string& input, const fs::path& output,
               std::ostream& out) const {
    const std::string ending = lowercase(output.extension());
    const bool only_tokens = ending == ".npy", only_pixels = ending == ".png",
               is_folder = !only_tokens && !only_pixels;
    const std::optional<Codes> given = tokens_in(input);
    const std::vector<Item> items = given ? std::vector<Item>() : items_in(input);
    require_not_a_source("the output", output, input, config());
    require(!is_folder || is_directory(output) || (!exists(output) && ending.empty()), "--output ",
            output.string(), " must be a folder, or end in .npy or .png");
    require(is_folder || items.size() <= 1, "INPUT holds ", items.size(),
            " examples, so --output must be a folder");
    require(!given || !only_tokens, "INPUT holds tokens, so --output must be a folder or end in .png");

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
      if (!only_tokens && may_be_image) require_own(pixels_file, Output::pixels, input);
      if (!only_tokens && may_be_clip) require_own_frames(pixels_file.replace_extension(), input);
    };
    if (given)
      check(fs::path(input).filename(), std::ssize(*given) <= count_of(grid_),
            std::ssize(*given) > count_of(grid_));
    for (const Item& item : items) {
      const Source& source = *item.source;
      const bool is_clip = source.array ? source.layout.sizes[0] > 1 : source.files.size() > 1;
      check(item.name(), !is_clip, is_clip || source.video);
    }

    const auto write = [&](const std::string& name, const Codes& codes, const Pixels& original) {
      auto [tokens_file, pixels_file] = files_of(name);
      make_folder(fs::absolute(is_folder ? output / name : output).parent_path());
      if (!tokens_file.empty()) {
        Shape shape = grid_;
        if (format().size.size() == 3) shape.insert(shape.begin(), std::ssize(codes) / count_of(grid_));
        write_output(tokens_file, Output::tokens, encode_npy(codes, shape));
      }
      if (!only_tokens) {
        Pixels pixels = decode(loaded, codes);
        if (!given) pixels.resize(original.size());
        if (std::ssize(pixels) > frame_bytes_) pixels_file.replace_extension();
        write_frames(pixels_file, pixels);
      }
      out << csv_cell(name) << ',' << csv_cell(tokens_file.native()) << ',' << csv_cell(pixels_file.native())
          << '\n';
    };
    out << "file,tokens,reconstruction\n";
    if (given) write(fs::path(input).filename(), *given, {});
    for (const Item& item : items) {
      const int64_t most = kMostClipBytes / frame_bytes_;
      try {
        const Pixels pixels = read(item, most + 1);
        require(std::ssize(pixels) / frame_bytes_ <= most, item.name(), " has over ", most,
                " frames; cut it into parts");
        write(item.name(), encode(loaded, pixels), pixels);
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
  auto& own = config.own.get<AutoencoderOptions>();
  return image_keys(config, {key("model.bits", own.bits, Count{1, 24}),
                             key("train.commitment", own.commitment, Number{0, 1000}),
                             key("train.entropy", own.entropy, Number{0, 1000})});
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
