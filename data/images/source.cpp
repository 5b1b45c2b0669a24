#include "data/images/source.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>

#include "core/log.h"
#include "core/text.h"
#include "data/files/child_process.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Kind = Source::Kind;

// In a folder, the ending of a name decides. A file that the user has named is judged by its content too.
std::optional<Kind> kind_of(const FoundFile& file, bool in_folder) {
  const std::string ending = lowercase(file.name.substr(std::min(file.name.rfind('.'), file.name.size())));
  if (is_among(ending, {".jpg", ".jpeg", ".jpe", ".jfif", ".png"})) return Kind::images;
  if (is_among(ending, {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts",
                        ".flv", ".ogv", ".wmv", ".3gp", ".gif"}))
    return Kind::video;
  if (!in_folder && is_among(ending, {".npy", ".npz", ".gz"})) return Kind::array;
  if (!file.named) return std::nullopt;
  return Array::starts_one(MappedFile::open(file.path)) ? Kind::array : Kind::images;
}

void add_sources(std::vector<Source>& sources, const Search& search, int64_t frames_from) {
  const size_t first = sources.size();
  const bool in_folder = fs::is_directory(search.paths[0]);
  std::map<std::string, size_t> clips;
  Tally others;
  std::vector<FoundFile> files = find_files(search);
  if (sources.empty() && frames_from == kNoFrames) sources.reserve(files.size());
  for (FoundFile& found : files) {
    FoundFile file = std::move(found);  // frees each in its turn
    const std::optional<Kind> kind = kind_of(file, in_folder);
    if (!kind) {
      others.add(file.path);
      continue;
    }
    Source source = {*kind, std::move(file.name), {file.path}};
    const int64_t depth = std::ranges::count(source.name, '/');
    if (depth > 0) source.folder_class = source.name.substr(0, source.name.find('/'));
    if (kind == Kind::array) source.array = std::make_shared<Array>(Array::open(file.path));
    if (kind == Kind::video) source.video = std::make_shared<Video>(file.path);
    if (kind == Kind::images && depth >= frames_from && !file.named) {
      source.name = depth > 0 ? source.name.substr(0, source.name.rfind('/'))
                              : fs::path(file.path).lexically_normal().parent_path().filename().native();
      const auto [clip, is_new] = clips.emplace(file.path.substr(0, file.path.rfind('/')), sources.size());
      if (!is_new) {
        sources[clip->second].files.push_back(file.path);
        continue;
      }
    }
    sources.push_back(std::move(source));
  }
  require(sources.size() > first, search.key, ": ", search.paths[0], " holds no JPEG, PNG or video, only ",
          others.places(), "; convert them, or give an IDX or .npy file by its own name");
  if (others) note(message(search.key, ": left out as neither JPEG, PNG nor video: ", others.places()));
  for (const auto& clip : clips) std::ranges::stable_sort(sources[clip.second].files, in_natural_order);

  // A folder with no subfolders is one class.
  const std::span added = std::span(sources).subspan(first);
  if (!std::ranges::all_of(added, &std::string::empty, &Source::folder_class)) return;
  const std::string folder = fs::path(added[0].files[0]).parent_path().filename();
  for (Source& source : added) source.folder_class = folder;
}

Image frame_of(const std::vector<double>& row, int64_t frame, const RowLayout& layout) {
  const auto& [sizes, strides, black, white] = layout;
  Image image = {sizes[1], sizes[2], sizes[3], std::vector<uint8_t>(sizes[1] * sizes[2] * sizes[3])};
  const double scale = 255 / (white - black);
  uint8_t* out = image.pixels.data();
  for (int64_t y = 0; y < sizes[1]; ++y) {
    for (int64_t x = 0; x < sizes[2]; ++x) {
      const double* pixel = &row[frame * strides[0] + y * strides[1] + x * strides[2]];
      for (int64_t c = 0; c < sizes[3]; ++c)
        *out++ = static_cast<uint8_t>(std::clamp((pixel[c * strides[3]] - black) * scale + 0.5, 0.0, 255.0));
    }
  }
  return image.channels % 2 == 0 ? on_white(image) : image;
}

// Bytes span 0 to 255. For other numbers, a sample of the rows shows which usual range they keep to.
std::pair<double, double> range_of(const Array& array) {
  if (array.kind() == 'u' && array.element_bytes() == 1) return {0, 255};
  const int64_t rows = array.shape()[0], sampled = std::min<int64_t>(rows, 256);
  double least = 0, most = 0;
  for (int64_t i = 0; i < sampled; ++i) {
    const auto [low, high] = std::ranges::minmax(array.row(i * rows / sampled));
    least = std::min(least, low);
    most = std::max(most, high);
  }
  const double highest = array.kind() == 'u' && array.element_bytes() == 2 ? 65535 : 255;
  constexpr double kOvershoot = 1.01;
  for (const auto& [black, white] : {std::pair(0.0, 1.0), {-1, 1}, {0, 255}, {0, highest}}) {
    if (least >= white - kOvershoot * (white - black) && most <= kOvershoot * white) return {black, white};
  }
  refuse(array.contents().path(), " holds numbers from ", least, " to ", most,
         ", but pictures span 0 to 255, 0 to 1 or -1 to 1; save them in one of those ranges");
}

using Words = std::vector<std::string>;

// Runs a program on a file, and returns its output. The lists keep a playlist that poses as a
// video from opening anything else, and "file:" keeps a name from being taken for an option or an address.
std::string run_on(const std::string& path, Words words, const Words& after) {
  words.insert(words.end(), {"-v", "quiet", "-protocol_whitelist", "file", "-format_whitelist",
                             "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,ogg,asf,gif", "-i", "file:" + path});
  words.insert(words.end(), after.begin(), after.end());
  ProgramOutput output = output_of(words);
  require(output.is_installed, path, " is a video, which needs ", words[0],
          " on the PATH; install ffmpeg, or give each clip as a folder of frames");
  if (!output.has_succeeded)
    throw Damaged(message(path, " cannot be read: ", words[0], " finds it damaged, or no video"));
  return std::move(output.text);
}

// `start` is in seconds.
std::vector<Image> read_video(const std::string& path, double start, int64_t count, int64_t height,
                              int64_t width) {
  Words words = {"ffmpeg", "-xerror", "-threads", "1", "-filter_threads", "1"};
  if (start > 0) words.insert(words.end(), {"-ss", std::to_string(start)});
  const std::string bytes =
      run_on(path, words,
             {"-map", "0:v:0", "-frames:v", std::to_string(count), "-s", message(width, 'x', height),
              "-threads", "1", "-pix_fmt", "rgb24", "-f", "rawvideo", "pipe:1"});
  const size_t frame_bytes = height * width * 3;
  std::vector<Image> frames;
  for (size_t at = 0; at + frame_bytes <= bytes.size(); at += frame_bytes)
    frames.push_back({height, width, 3, {&bytes[at], &bytes[at] + frame_bytes}});
  if (frames.empty() && start > 0) return read_video(path, 0, count, height, width);  // Its length was wrong.
  if (frames.empty()) throw Damaged(path + " cannot be read: it holds no frame");
  return frames;
}

}  // namespace

std::vector<Source> find_sources(const Search& search, int64_t frames_from) {
  std::vector<Source> sources;
  for (const std::string& path : search.paths)
    add_sources(sources, {search.key, {path}, search.download, search.output}, frames_from);
  return sources;
}

RowLayout layout_of(const Array& array) {
  const Shape shape(array.shape().begin() + 1, array.shape().end());
  const int rank = static_cast<int>(shape.size());
  const auto is_channels = [&](int axis) { return shape[axis] == 1 || shape[axis] == 3; };
  // The row's axis for frames, height, width and channels. The one past its last has a size of 1.
  std::optional<std::array<int, 4>> axes;
  if (rank == 2) axes = {2, 0, 1, 2};
  if (rank == 3)
    axes = shape[2] <= 4    ? std::array{3, 0, 1, 2}
           : is_channels(0) ? std::array{3, 1, 2, 0}
                            : std::array{0, 1, 2, 3};
  if (rank == 4 && is_channels(0)) axes = {1, 2, 3, 0};
  if (rank == 4 && is_channels(1) && shape[0] != 3) axes = {0, 2, 3, 1};
  if (rank == 4 && shape[3] <= 4) axes = {0, 1, 2, 3};
  require(
      axes.has_value(), array.contents().path(), " has the shape ", array.shape(),
      ", but pictures are [examples, height, width, channels] and clips [examples, frames, height, width, "
      "channels], with at most 4 channels");
  const Shape strides = contiguous_strides(shape);
  RowLayout layout = {};
  for (size_t i = 0; i < axes->size(); ++i) {
    layout.sizes[i] = (*axes)[i] < rank ? shape[(*axes)[i]] : 1;
    layout.strides[i] = (*axes)[i] < rank ? strides[(*axes)[i]] : 0;
  }
  std::tie(layout.black, layout.white) = range_of(array);
  return layout;
}

bool in_natural_order(std::string_view a, std::string_view b) {
  // A number without its leading zeros, or else one character.
  const auto take = [](std::string_view& text) {
    const size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
    std::string_view part = text.substr(0, std::max<size_t>(digits, 1));
    text.remove_prefix(part.size());
    while (part.size() > 1 && part[0] == '0') part.remove_prefix(1);
    return std::tuple(digits > 0 ? '0' : part[0], part.size(), part);
  };
  while (!a.empty() && !b.empty()) {
    if (const auto order = take(a) <=> take(b); std::is_neq(order)) return std::is_lt(order);
  }
  return !b.empty();
}

std::vector<uint8_t> read_frames(const Source& source, int64_t row, const FrameRequest& request) {
  const auto& [frames, height, width, channels, start, view] = request;
  std::vector<uint8_t> pixels;
  const auto add = [&, &r = request](const Image& image) {
    const int64_t bytes = r.height * r.width * r.channels;
    pixels.resize(pixels.size() + bytes);
    resample(std::span(pixels).last(bytes), r.height, r.width, image, r.view);
  };
  const auto first_of = [&request](int64_t length) {
    return static_cast<int64_t>(request.start *
                                static_cast<double>(std::max<int64_t>(length - request.frames, 0) + 1));
  };
  // At this size of the whole frame, the view has as many pixels as are asked for.
  const int64_t whole_height = std::lround(static_cast<double>(height) / view.height);
  const int64_t whole_width = std::lround(static_cast<double>(width) / std::abs(view.width));

  if (source.kind == Kind::video) {
    // Only training comes back to a video, and a zoom asks for another size each time.
    const bool may_keep = start > 0 && whole_height == height && whole_width == width;
    const int64_t first = start > 0 ? first_of(source.video->length()) : 0;
    for (const Image& frame : source.video->read(first, frames, whole_height, whole_width, may_keep))
      add(frame);
    return pixels;
  }
  const std::vector<double> values = source.array ? source.array->row(row) : std::vector<double>();
  if (!std::ranges::all_of(values, [](double value) { return std::isfinite(value); }))
    throw Damaged(message(source.files[0], " cannot be read in row ", row, ": a number is not finite"));
  const int64_t length = source.array ? source.layout.sizes[0] : std::ssize(source.files);
  for (int64_t i = first_of(length), end = std::min(length, i + frames); i < end; ++i) {
    if (source.array) {
      add(frame_of(values, i, source.layout));
    } else {
      const MappedFile file = MappedFile::open(source.files[i]);
      add(decode_image(file.path(), file.part(0, file.size()), 2 * std::max(whole_height, whole_width)));
    }
  }
  return pixels;
}

int64_t Video::length() {
  const std::scoped_lock lock(mutex_);
  if (length_) return *length_;
  const std::string text =
      run_on(path_, {"ffprobe"},
             {"-select_streams", "v:0", "-show_entries", "stream=avg_frame_rate,duration:format=duration"});
  // The stream's own duration comes first, and may be "N/A".
  const auto number_after = [&](const std::string& label) {
    for (size_t at = text.find(label); at != std::string::npos; at = text.find(label, at + 1)) {
      if (const double number = std::strtod(&text[at + label.size()], nullptr); number > 0) return number;
    }
    return 0.0;
  };
  frames_per_second_ = number_after("avg_frame_rate=") / std::max(1.0, number_after("/"));
  return length_.emplace(std::lround(number_after("duration=") * frames_per_second_));
}

std::vector<Image> Video::read(int64_t first, int64_t count, int64_t height, int64_t width, bool may_keep) {
  const int64_t all = first > 0 || may_keep ? length() : 0;
  if (!may_keep || all == 0 || all > room_ / (height * width * 3 + int64_t{sizeof(Image)})) {
    // A little early, so that rounding cannot pass the frame.
    const double start = first > 0 ? (static_cast<double>(first) - 0.25) / frames_per_second_ : 0;
    return read_video(path_, start, count, height, width);
  }
  const std::scoped_lock lock(mutex_);
  if (kept_.empty()) kept_ = read_video(path_, 0, std::max(all, count), height, width);
  const auto begin = kept_.begin() + (first < std::ssize(kept_) ? first : 0);
  return {begin, begin + std::min(count, kept_.end() - begin)};
}

}  // namespace heed
