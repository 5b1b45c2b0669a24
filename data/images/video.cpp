#include "data/images/video.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <system_error>

namespace heed {
namespace {

using Words = std::vector<std::string>;

// The child gets a group of its own, so that Ctrl-C, after which the steps in flight go on, spares it.
int spawn(pid_t& child, Words words, int output) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t settings;
  posix_spawnattr_init(&settings);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&settings, &none);
  posix_spawnattr_setflags(&settings, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawnp(&child, arguments[0], &files, &settings, arguments.data(), environ);
  posix_spawnattr_destroy(&settings);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

// Runs a program on a file, with no shell, and returns its output. The lists keep a playlist that poses as a
// video from opening anything else, and "file:" keeps a name from being taken for an option or an address.
std::string run_on(const std::string& path, Words words, const Words& after) {
  words.insert(words.end(), {"-v", "quiet", "-protocol_whitelist", "file", "-format_whitelist",
                             "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,ogg,asf,gif", "-i", "file:" + path});
  words.insert(words.end(), after.begin(), after.end());
  std::array<int, 2> ends = {};
  pid_t child = 0;
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("cannot open a pipe to " + words[0]);
  const int error = spawn(child, words, ends[1]);
  close(ends[1]);
  std::string output;
  std::array<char, 1 << 16> block = {};
  for (ssize_t got = 0; (got = read(ends[0], block.data(), block.size())) != 0;) {
    if (got > 0) output.append(block.data(), got);
    if (got < 0 && errno != EINTR) break;
  }
  close(ends[0]);
  require(error != ENOENT, path, " is a video, which needs ", words[0],
          " on the PATH; install ffmpeg, or give each clip as a folder of frames");
  if (error != 0)
    throw Error(message("cannot start ", words[0], ": ", std::generic_category().message(error)));
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (status != 0)
    throw Damaged(message(path, " cannot be read: ", words[0], " finds it damaged, or no video"));
  return output;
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
