// Where examples come from: image files, folders of frames, videos, and the rows of arrays.
#pragma once

#include <array>
#include <memory>

#include "data/files/array.h"
#include "data/files/find.h"
#include "data/images/video.h"

namespace heed {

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
