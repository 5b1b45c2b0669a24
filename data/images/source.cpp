#include "data/images/source.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/log.h"
#include "core/text.h"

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

}  // namespace heed
