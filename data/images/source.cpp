#include "data/images/source.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "core/log.h"
#include "core/text.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Kind = Source::Kind;

std::string ending_of(const std::string& name) {
  return lowercase(name.substr(std::min(name.rfind('.'), name.size())));
}

// In a folder, the ending of a name decides. A file that the user has named is judged by its content too.
std::optional<Kind> kind_of(const FoundFile& file, bool in_folder, int64_t rules,
                            const std::function<bool()>& converts) {
  const std::string ending = ending_of(file.name);
  if (is_among(ending, {".jpg", ".jpeg", ".jpe", ".jfif", ".png"})) return Kind::images;
  if (is_among(ending, {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts",
                        ".flv", ".ogv", ".wmv", ".3gp", ".gif"}))
    return Kind::video;
  if (rules > 1 && is_among(ending, {".m2ts", ".m2t", ".m2v", ".vob", ".f4v", ".3g2", ".asf"}))
    return Kind::video;
  if (is_ffmpeg_image(file.name) && converts()) return Kind::images;
  if (!in_folder && is_among(ending, {".npy", ".npz", ".gz"})) return Kind::array;
  if (!file.named) return std::nullopt;
  return Array::starts_one(MappedFile::open(file.path)) ? Kind::array : Kind::images;
}

void add_sources(std::vector<Source>& sources, const Search& search, int64_t frames_from, int64_t rules,
                 const std::function<bool()>& converts) {
  const size_t first = sources.size();
  const bool in_folder = fs::is_directory(search.paths[0]);
  std::map<std::string, size_t> clips;
  Tally others;
  bool lacks_ffmpeg = false;
  std::vector<FoundFile> files = find_files(search);
  if (sources.empty() && frames_from == kNoFrames) sources.reserve(files.size());
  for (FoundFile& found : files) {
    FoundFile file = std::move(found);  // frees each in its turn
    const std::optional<Kind> kind = kind_of(file, in_folder, rules, converts);
    if (!kind) {
      others.add(file.path);
      lacks_ffmpeg |= is_ffmpeg_image(file.name);
      continue;
    }
    Source source = {*kind, std::move(file.name), {file.path}};
    const int64_t depth = std::ranges::count(source.name, '/');
    if (depth > 0) source.folder_class = source.name.substr(0, source.name.find('/'));
    if (kind == Kind::array) source.array = std::make_shared<Array>(Array::open(file.path));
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
  const char* hint = lacks_ffmpeg ? " (WebP, BMP and TIFF need ffmpeg on the PATH, and data.rules 2)" : "";
  require(sources.size() > first, search.key, ": ", search.paths[0], " holds no JPEG, PNG or video, only ",
          others.places(), hint, "; convert them, or give an IDX or .npy file by its own name");
  if (others) note(message(search.key, ": left out as neither JPEG, PNG nor video: ", others.places(), hint));
  for (const auto& clip : clips) std::ranges::stable_sort(sources[clip.second].files, in_natural_order);

  // A folder with no subfolders is one class.
  const std::span added = std::span(sources).subspan(first);
  if (!std::ranges::all_of(added, &std::string::empty, &Source::folder_class)) return;
  const std::string folder = fs::path(added[0].files[0]).parent_path().filename();
  for (Source& source : added) source.folder_class = folder;
}

// Reads only this frame of a clip. If the channel axis comes before the frames, that is one read for each
// channel.
Image array_frame(const Source& source, int64_t row, int64_t frame) {
  auto [sizes, strides, range] = source.layout;
  const bool is_apart = sizes[0] > 1 && strides[3] > strides[0];
  std::vector<double> values;
  for (int64_t c = 0; c < (is_apart ? sizes[3] : 1); ++c) {
    const std::vector<double> part =
        source.array->row(row, c * strides[3] + frame * strides[0], sizes[0] > 1 ? strides[0] : INT64_MAX);
    values.insert(values.end(), part.begin(), part.end());
  }
  if (is_apart) strides[3] = strides[0];
  if (!std::ranges::all_of(values, [](double value) { return std::isfinite(value); }))
    throw Damaged(message(source.files[0], " cannot be read in row ", row, ": a number is not finite"));
  Image image = {sizes[1], sizes[2], sizes[3], std::vector<uint8_t>(values.size())};
  uint8_t* out = image.pixels.data();
  for (int64_t y = 0; y < sizes[1]; ++y) {
    for (int64_t x = 0; x < sizes[2]; ++x) {
      const double* pixel = &values[y * strides[1] + x * strides[2]];
      for (int64_t c = 0; c < sizes[3]; ++c) *out++ = range.byte_of(pixel[c * strides[3]]);
    }
  }
  return image.channels % 2 == 0 ? on_white(image) : image;
}

Image in_range(Image image, const std::optional<PixelRange>& range) {
  if (!range) return image;
  for (uint8_t& sample : image.pixels) sample = range->byte_of(sample);
  return image;
}

Image file_frame(const std::string& path, int64_t least_side, const FrameRequest& request) {
  std::string bytes = MappedFile::open(path).part(0, INT64_MAX);
  if (request.reading.rules > 1) {
    if (std::optional<std::string> png = converted_to_png(path, bytes, least_side)) bytes = std::move(*png);
  }
  WideSamples wide = {request.reading.range};
  Image image = decode_image(path, bytes, least_side, &wide);
  if (!wide.highest) return in_range(std::move(image), request.byte_range);
  if (request.highest_sample != nullptr)
    *request.highest_sample = std::max(*request.highest_sample, *wide.highest);
  return image;
}

// The request's view of the largest part of the image that has its shape. That part lies on whole pixels, so
// that it stays sharp.
View cropped(const Image& image, const FrameRequest& request) {
  const auto along = [&](int64_t side, int64_t other_side, int64_t wanted, int64_t other_wanted) {
    const int64_t kept =
        std::clamp<int64_t>((other_side * wanted + other_wanted / 2) / other_wanted, 1, side);
    const double start = std::floor(request.pan * static_cast<double>(side - kept + 1));
    return std::pair(start / static_cast<double>(side),
                     static_cast<double>(kept) / static_cast<double>(side));
  };
  const auto [top, height] = along(image.height, image.width, request.height, request.width);
  const auto [left, width] = along(image.width, image.height, request.width, request.height);
  const View& view = request.view;
  return {top + view.top * height, left + view.left * width, view.height * height, view.width * width};
}

}  // namespace

std::vector<Source> find_sources(const Search& search, int64_t frames_from, int64_t rules) {
  std::optional<bool> is_installed;
  const auto converts = [&] {
    if (!is_installed) is_installed = rules > 1 && has_ffmpeg();
    return *is_installed;
  };
  std::vector<Source> sources;
  for (const std::string& path : search.paths)
    add_sources(sources, {search.key, {path}, search.download, search.output}, frames_from, rules, converts);
  return sources;
}

bool is_ffmpeg_image(const std::string& name) {
  return is_among(ending_of(name), {".webp", ".bmp", ".tif", ".tiff"});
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
  require(axes.has_value(), array.contents().path(), " has the shape ", array.shape(),
          ", but images are [examples, height, width, channels] and clips [examples, frames, height, width, "
          "channels], with at most 4 channels");
  const Shape strides = contiguous_strides(shape);
  RowLayout layout = {};
  for (size_t i = 0; i < axes->size(); ++i) {
    layout.sizes[i] = (*axes)[i] < rank ? shape[(*axes)[i]] : 1;
    layout.strides[i] = (*axes)[i] < rank ? strides[(*axes)[i]] : 0;
  }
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
  const int64_t height = request.height, width = request.width, bytes = height * width * request.channels;
  std::vector<uint8_t> pixels;
  const auto add = [&](const Image& image) {
    pixels.resize(pixels.size() + bytes);
    resample(std::span(pixels).last(bytes), height, width, image,
             request.reading.keeps_shape ? cropped(image, request) : request.view);
  };
  const auto first_of = [&request](int64_t length) {
    return static_cast<int64_t>(request.start *
                                static_cast<double>(std::max<int64_t>(length - request.frames, 0) + 1));
  };
  // At this size of the whole frame, the view has as many pixels as are asked for.
  const int64_t whole_height = std::lround(static_cast<double>(height) / request.view.height);
  const int64_t whole_width = std::lround(static_cast<double>(width) / std::abs(request.view.width));
  const bool zooms = whole_height != height || whole_width != width;

  if (SeekingVideo* video = source.seeking_video.get()) {
    // Only training comes back to a video, and a zoom asks for another size each time.
    const bool is_drawn = request.start > 0;
    const int64_t first = is_drawn ? first_of(video->length()) : 0;
    for (const Image& frame :
         video->read(first, request.frames, whole_height, whole_width, is_drawn && !zooms))
      add(frame);
    return pixels;
  }
  const Video* video = (zooms && source.video_to_zoom ? source.video_to_zoom : source.video).get();
  const int64_t end = std::min(request.end, video != nullptr ? video->length() : source.length());
  const int64_t first = request.first + first_of(end - request.first);
  for (int64_t i = first; i < std::min(end, first + request.frames); ++i) {
    add(video != nullptr ? in_range(video->frame(i), request.byte_range)
        : source.array   ? array_frame(source, row, i)
                         : file_frame(source.files[i], 2 * std::max(whole_height, whole_width), request));
  }
  return pixels;
}

void read_stretches(const Source& source, int64_t row, FrameRequest request,
                    const std::function<void(const std::vector<uint8_t>&)>& take) {
  if (!source.seeking_video) {
    for (; request.first < source.length(); request.first += request.frames)
      take(read_frames(source, row, request));
    return;
  }
  // Its seeks may miss, so it is read in one go.
  const int64_t frame_bytes = request.height * request.width * request.channels,
                most = (1 << 30) / frame_bytes;
  const int64_t step = std::exchange(request.frames, most + 1) * frame_bytes;
  const std::vector<uint8_t> all = read_frames(source, row, request);
  require(std::ssize(all) / frame_bytes <= most, source.name, " has over ", most,
          " frames; cut it into parts, or set data.rules=2");
  for (int64_t at = 0; at < std::ssize(all); at += step)
    take({all.begin() + at, all.begin() + std::min(at + step, std::ssize(all))});
}

}  // namespace heed
