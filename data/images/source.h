// Where examples come from: image files, folders of frames, videos, and the rows of arrays.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "data/files/array.h"
#include "data/files/find.h"
#include "data/images/video.h"

namespace heed {

// How an array's rows hold clips, of which an image is the shortest.
struct RowLayout {
  std::array<int64_t, 4> sizes, strides;  // of frames, height, width and channels
  PixelRange range;
};

struct Source {
  enum class Kind : uint8_t { images, video, array };

  Kind kind;
  std::string name;                // from the path that found it; a clip of frames has its folder's
  std::vector<std::string> files;  // several only for frames, which are in order
  std::string folder_class;        // the class that its place gives it; empty if that is unclear
  std::shared_ptr<const Array> array;
  std::shared_ptr<const Video> video, video_to_zoom;  // the second is larger, and only for data.crop
  std::shared_ptr<SeekingVideo> seeking_video;        // in their place under data.rules 1
  RowLayout layout = {};                              // not for an array of sequences

  // In frames. A SeekingVideo counts as 1.
  int64_t length() const { return video ? video->length() : array ? layout.sizes[0] : std::ssize(files); }
};

// The settings by which files become pixels.
struct ReadOptions {
  int64_t rules = kDataRules;
  bool keeps_shape = false;  // a frame is cropped to the shape that is asked for, and not stretched
  std::optional<double> fps;
  std::optional<PixelRange> range;  // data.range
};

// Images that lie at least `frames_from` folders below a path are frames, and each folder of them a clip.
inline constexpr int64_t kNoFrames = INT64_MAX;
std::vector<Source> find_sources(const Search& search, int64_t frames_from, int64_t rules);

bool is_ffmpeg_image(const std::string& name);  // by its ending: one that only ffmpeg reads

// Refuses an array that holds no images. The range is left at that of bytes.
RowLayout layout_of(const Array& array);

// With "2" before "10".
bool in_natural_order(std::string_view a, std::string_view b);

struct FrameRequest {
  int64_t frames, height, width, channels;
  double start = 0;  // in a longer clip: from 0, its first frames, to below 1, its last
  View view;
  double pan = 0.5;  // where a crop that keeps the shape lies along the longer side, below 1
  int64_t first = 0, end = INT64_MAX;  // the frames that count as the clip
  ReadOptions reading;
  std::optional<PixelRange> byte_range;  // for images and videos of 8 bits
  int* highest_sample = nullptr;         // if set, it is raised to the highest of any image of 16 bits
};

// The pixels of [frames, height, width, channels], with fewer frames if the clip has fewer.
std::vector<uint8_t> read_frames(const Source& source, int64_t row, const FrameRequest& request);

// Likewise for each stretch of request.frames in turn, from the clip's first frame to its last.
void read_stretches(const Source& source, int64_t row, FrameRequest request,
                    const std::function<void(const std::vector<uint8_t>&)>& take);

}  // namespace heed
