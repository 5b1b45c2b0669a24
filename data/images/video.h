// What ffmpeg does for heed: it decodes videos and rarer images, each once and into the cache, and encodes
// clips.
#pragma once

#include <memory>
#include <mutex>

#include "data/files/output_file.h"
#include "data/images/image.h"

namespace heed {

bool has_ffmpeg();

// What ffmpeg made of a file. It is found by the file's content, so a copy of the cache serves without
// ffmpeg.
struct CacheEntry {
  std::string path;
  int64_t bytes = 0;                         // 0 if ffmpeg could not read the file
  std::string damage;                        // the first sign that the file is damaged
  std::shared_ptr<TemporaryFile> temporary;  // for a cache that cannot be written

  std::string part(int64_t offset, int64_t count) const;
};

// The frames of a video, each once and in order, upright and in colour. Only those being read are in memory.
class Video {
 public:
  struct Options {
    int64_t height, width;
    bool keeps_shape = false;  // one side may then be longer
    std::optional<double> fps;
    int64_t threads = 1;
  };

  Video(const std::string& path, const Options& options);  // throws Damaged if there is no frame

  int64_t length() const { return entry_.bytes / frame_bytes_; }
  const CacheEntry& entry() const { return entry_; }
  Image frame(int64_t index) const;

 private:
  CacheEntry entry_;
  int64_t height_ = 0, width_ = 0;
  int64_t frame_bytes_ = 0;  // with its header
};

// A video as data.rules 1 reads it: at the rate and length that its header states, by a seek for each use.
class SeekingVideo {
 public:
  // `room` is the bytes that it may spend on keeping decoded frames. It is fixed before any frame is read, so
  // that no result depends on the order of the reads.
  SeekingVideo(std::string path, int64_t room) : path_(std::move(path)), room_(room) {}

  int64_t length();  // in frames; 0 if the file does not say

  // From 1 to `count` frames, upright and stretched to the size, which with `may_keep` must never change.
  std::vector<Image> read(int64_t first, int64_t count, int64_t height, int64_t width, bool may_keep);

 private:
  std::vector<Image> read_from(double seconds, int64_t count, int64_t height, int64_t width) const;

  std::string path_;
  int64_t room_;
  std::mutex mutex_;
  std::optional<int64_t> length_;
  double frames_per_second_ = 0;
  std::vector<Image> kept_;
};

// A WebP, BMP or TIFF as a PNG, which may be smaller, with no side below `least_side`. Empty for other bytes.
std::optional<std::string> converted_to_png(const std::string& path, std::string_view bytes,
                                            int64_t least_side);

// Frames a second, from the times of the frames themselves. Empty for a single frame.
std::optional<double> mean_frame_rate(const std::string& video);

// Encodes a file of raw frames, each of the sizes of `frame`, as an MP4 or a GIF.
void encode_video(const TemporaryFile& out, bool is_gif, const TemporaryFile& frames, const Image& frame,
                  double fps);

}  // namespace heed
