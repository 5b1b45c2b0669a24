// Where examples come from: image files, folders of frames, videos, and the rows of arrays.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>

#include "data/files/array.h"
#include "data/files/find.h"
#include "data/images/image.h"

namespace heed {

// A video file, read by ffmpeg and ffprobe. It remembers what it can, as starting either takes longer than a
// small model's step.
class Video {
 public:
  explicit Video(std::string path) : path_(std::move(path)) {}

  // The room for its frames. It is fixed before any is read, so that no result depends on the order.
  void allow(int64_t bytes) { room_ = bytes; }

  int64_t length();  // in frames; 0 if the file does not say

  // From 1 to `count` frames, upright and stretched to the size, which with `may_keep` must never change.
  std::vector<Image> read(int64_t first, int64_t count, int64_t height, int64_t width, bool may_keep);

 private:
  std::string path_;
  int64_t room_ = 0;
  std::mutex mutex_;
  std::optional<int64_t> length_;
  double frames_per_second_ = 0;
  std::vector<Image> kept_;
};

// How an array's rows hold clips, of which an image is the shortest.
struct RowLayout {
  std::array<int64_t, 4> sizes, strides;  // of frames, height, width and channels
  double black, white;
};

struct Source {
  enum class Kind : uint8_t { images, video, array };

  Kind kind;
  std::string name;                // from the path that found it; a clip of frames has its folder's
  std::vector<std::string> files;  // several only for frames, which are in order
  std::string folder_class;        // the class that its place gives it; empty if that is unclear
  std::shared_ptr<const Array> array;
  std::shared_ptr<Video> video;
  RowLayout layout = {};  // not for an array of sequences
};

// Images that lie at least `frames_from` folders below a path are frames, and each folder of them a clip.
inline constexpr int64_t kNoFrames = INT64_MAX;
std::vector<Source> find_sources(const Search& search, int64_t frames_from);

// Refuses an array that holds no images.
RowLayout layout_of(const Array& array);

// With "2" before "10".
bool in_natural_order(std::string_view a, std::string_view b);

struct FrameRequest {
  int64_t frames, height, width, channels;
  double start = 0;  // in a longer clip: from 0, its first frames, to below 1, its last
  View view;
};

// The pixels of [frames, height, width, channels], with fewer frames if the clip has fewer.
std::vector<uint8_t> read_frames(const Source& source, int64_t row, const FrameRequest& request);

}  // namespace heed
