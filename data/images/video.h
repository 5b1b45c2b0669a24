// Video files, through the programs ffmpeg and ffprobe.
#pragma once

#include <mutex>
#include <optional>

#include "data/images/image.h"

namespace heed {

// It remembers what it can, as starting either program takes longer than a small model's step.
class Video {
 public:
  explicit Video(std::string path) : path_(std::move(path)) {}

  // The room for its frames. It is fixed before any is read, so that no result depends on the order of
  // reading.
  void allow(int64_t bytes) { room_ = bytes; }

  int64_t length();  // in frames; 0 if the file does not say

  // From 1 to `count` frames, upright and stretched to the size. With `may_keep` the size must always be the
  // same.
  std::vector<Image> read(int64_t first, int64_t count, int64_t height, int64_t width, bool may_keep);

 private:
  std::string path_;
  int64_t room_ = 0;
  std::mutex mutex_;
  std::optional<int64_t> length_;
  double frames_per_second_ = 0;
  std::vector<Image> kept_;
};

}  // namespace heed
