// Video files, through the programs ffmpeg and ffprobe.
#include <cmath>
#include <cstdlib>

#include "data/files/child_process.h"
#include "data/images/source.h"

namespace heed {
namespace {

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
