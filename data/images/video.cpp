#include "data/images/video.h"

#include <zlib.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <fstream>

#include "core/log.h"
#include "data/files/child_process.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

// ffmpeg may read only these containers, so a playlist that is named like a video cannot open other files.
constexpr const char* kContainers = "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,ogg,asf,gif";
constexpr int64_t kEntryHeaderBytes = 256;

// "file:" keeps a name from being taken for an option or an address.
Words command_on(const std::string& path, Words words, const Words& after,
                 const char* formats = kContainers) {
  words.insert(words.end(), {"-v", "level+warning", "-protocol_whitelist", "file", "-format_whitelist",
                             formats, "-i", "file:" + path});
  words.insert(words.end(), after.begin(), after.end());
  return words;
}

void require_installed(const ProgramOutput& output, const std::string& path, const std::string& program) {
  require(output.is_installed, path, " needs ", program,
          " on the PATH; install ffmpeg, or give JPEG or PNG files, with each clip as a folder of frames");
}

std::string output_on(const std::string& path, const Words& words, const Words& after) {
  ProgramOutput output = output_of(command_on(path, words, after));
  require_installed(output, path, words[0]);
  if (!output.has_succeeded)
    throw Damaged(message(path, " cannot be read: ", words[0], " finds it damaged, or no video"));
  return std::move(output.text);
}

// Shorter where the file ends. Unlike a MappedFile it holds nothing, as there may be a million videos.
std::string part_of(const std::string& path, int64_t offset, int64_t count) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes(count, '\0');
  bytes.resize(file.seekg(offset).read(bytes.data(), count).gcount());
  return bytes;
}

// Of the size and the bytes from `offset` on, or of about `most_blocks` blocks spread over those. Every build
// computes it alike. With a CRC-32 alone, some of a million videos of one size would share a digest.
std::string file_digest(const std::string& path, int64_t offset = 0, int64_t most_blocks = INT64_MAX) {
  constexpr int64_t kBlock = 1 << 18;
  const auto size = static_cast<int64_t>(fs::file_size(path));
  const int64_t step = kBlock * (1 + size / kBlock / most_blocks);
  uint32_t crc = 0, adler = 1;
  for (; offset < size; offset += step) {
    const std::string block = part_of(path, offset, std::min(kBlock, size - offset));
    require(!block.empty(), "cannot read ", path);
    crc = checksum(block, crc);
    adler = adler32_z(adler, reinterpret_cast<const Bytef*>(block.data()), block.size());
  }
  return message(std::hex, size, '-', crc, '-', adler);
}

// An entry's header is this line, followed by CacheEntry::damage.
std::string digest_line(const std::string& entry) { return file_digest(entry, kEntryHeaderBytes, 8) + '\n'; }

bool load(CacheEntry& entry) {
  const std::string header = part_of(entry.path, 0, kEntryHeaderBytes);
  if (std::ssize(header) < kEntryHeaderBytes || !header.starts_with(digest_line(entry.path))) return false;
  entry.bytes = static_cast<int64_t>(fs::file_size(entry.path)) - kEntryHeaderBytes;
  entry.damage = &header[header.find('\n') + 1];
  return true;
}

// ffmpeg ends with success on a file that is cut short, and of a GIF or an MPEG-TS it may say nothing at all.
std::string damage_in(const std::string& path, const std::string& log) {
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    const bool is_fault = line.find("[error] ") != std::string::npos ||
                          line.find("[fatal] ") != std::string::npos ||
                          line.find("] Packet corrupt") != std::string::npos;
    // ffmpeg reports timestamps that do not rise as an error, but heed uses no timestamps.
    if (is_fault && line.find("monotonically") == std::string::npos)
      return "ffmpeg says: " + line.substr(line.rfind("] ") + 2);
  }
  const auto size = static_cast<int64_t>(fs::file_size(path));
  const std::string start = part_of(path, 0, 400);
  if (start.starts_with("GIF8") && part_of(path, size - 1, 1) != ";") return "it lacks a GIF's last byte";
  for (const int64_t packet : {188, 192}) {
    const bool is_ts = size >= 400 && start[packet - 188] == 'G' && start[2 * packet - 188] == 'G';
    if (is_ts && size % packet != 0) return "it ends within a packet";
  }
  return "";
}

void write_entry(OutputFile& file, const std::string& source, const Words& command) {
  file.write(std::string(kEntryHeaderBytes, '\0'));
  const ProgramOutput output = output_of(command, [&](std::string_view bytes) { file.write(bytes); });
  require_installed(output, source, "ffmpeg");
  if (!output.has_succeeded) file.seek(kEntryHeaderBytes);
  file.truncate();
  file.seek(0);
  file.write((digest_line(file.path()) + damage_in(source, output.errors)).substr(0, kEntryHeaderBytes - 1));
}

// Runs ffmpeg, or finds its output in the cache. `options` are those that decide the result.
CacheEntry cached_output(const std::string& source, const Words& before, Words options,
                         const char* formats = kContainers) {
  CacheEntry entry;
  const fs::path folder = cache_folder();
  entry.path =
      folder / message("frames-", file_digest(source), '-', std::hex, checksum(message(options)), ".bin");
  // A cached failure is tried again, as another version of ffmpeg may succeed.
  const auto is_whole = [&] { return load(entry) && (entry.bytes > 0 || !has_ffmpeg()); };
  if (is_whole()) return entry;

  options.insert(options.end(), {"-threads", "1", "-f", "image2pipe", "pipe:1"});
  const Words command = command_on(source, before, options, formats);
  static std::once_flag said;
  const auto write = [&](OutputFile& file) {
    std::call_once(said, note, "Decoding with ffmpeg, once for each file, into " + folder.string());
    write_entry(file, source, command);
  };
  if (!write_cache_file(entry.path, is_whole, write, /*syncs=*/true,
                        "; HEED_CACHE names another folder for decoded frames")) {
    std::call_once(said, warn,
                   "cannot write in " + folder.string() +
                       ", so nothing that ffmpeg decodes is kept; HEED_CACHE names another folder");
    entry.temporary = std::make_shared<TemporaryFile>();
    OutputFile out(entry.path = entry.temporary->path());
    write_entry(out, source, command);
  }
  if (!load(entry)) throw Error("cannot read " + entry.path);
  return entry;
}

[[noreturn]] void fail_to_decode(const std::string& path, const CacheEntry& entry) {
  throw Damaged(
      message(path, " cannot be read: ", entry.damage.empty() ? "it holds no frame" : entry.damage));
}

}  // namespace

bool has_ffmpeg() { return output_of({"ffmpeg", "-version"}).is_installed; }

std::string CacheEntry::part(int64_t offset, int64_t count) const {
  std::string result = part_of(path, kEntryHeaderBytes + offset, count);
  if (std::ssize(result) < count)
    throw Error(path + " was removed or cut short while it was in use; run the same command again");
  return result;
}

// `-vsync passthrough` stops ffmpeg from repeating and dropping frames to meet the stated rate. Each frame
// comes as a PPM, whose header gives its size.
Video::Video(const std::string& path, const Options& options) {
  const auto& [height, width, keeps_shape, fps, threads] = options;
  const std::string filters = (fps ? message("fps=", *fps, ',') : "") +
                              (keeps_shape ? message("scale='max(", width, ",round(", height, "*dar))':'max(",
                                                     height, ",round(", width, "/dar))'")
                                           : message("scale=", width, ':', height));
  entry_ = cached_output(
      path, {"ffmpeg", "-threads", std::to_string(threads), "-filter_threads", "1"},
      {"-map", "0:V:0", "-vsync", "passthrough", "-vf", filters, "-pix_fmt", "rgb24", "-c:v", "ppm"});
  if (fps && entry_.bytes == 0 && entry_.damage.empty())
    throw Damaged(message(path, " is too short to have a frame at data.fps ", *fps));
  std::istringstream header(entry_.part(0, std::min<int64_t>(entry_.bytes, 32)));
  std::string word;
  if (!(header >> word >> width_ >> height_ >> word)) fail_to_decode(path, entry_);
  frame_bytes_ = header.tellg() + std::streamoff(1 + height_ * width_ * 3);
}

Image Video::frame(int64_t index) const {
  const int64_t count = height_ * width_ * 3;
  const std::string bytes = entry_.part((index + 1) * frame_bytes_ - count, count);
  const auto* pixels = reinterpret_cast<const uint8_t*>(bytes.data());
  return {height_, width_, 3, {pixels, pixels + count}};
}

std::optional<std::string> converted_to_png(const std::string& path, std::string_view bytes,
                                            int64_t least_side) {
  using namespace std::string_view_literals;
  const char* format = bytes.starts_with("RIFF") && bytes.find("WEBP") == 8           ? "webp_pipe"
                       : bytes.starts_with("BM")                                      ? "bmp_pipe"
                       : bytes.starts_with("II*\0"sv) || bytes.starts_with("MM\0*"sv) ? "tiff_pipe"
                                                                                      : nullptr;
  if (format == nullptr) return std::nullopt;
  // Few sizes, so that each random zoom does not get an entry of its own.
  const uint64_t side = std::bit_ceil<uint64_t>(std::max<int64_t>(least_side, 256));
  const std::string filters =
      message("scale='min(iw,", side, ")':'min(ih,", side, ")':force_original_aspect_ratio=increase,",
              "format=rgb24|rgba|gray|ya8|gray16be|ya16be|rgb48be|rgba64be");
  CacheEntry entry;
  try {
    entry = cached_output(path, {"ffmpeg", "-threads", "1", "-filter_threads", "1", "-f", format},
                          {"-frames:v", "1", "-vf", filters, "-c:v", "png"}, format);
  } catch (const InputError& error) {
    throw Damaged(error.what());
  }
  if (entry.bytes == 0 || !entry.damage.empty()) fail_to_decode(path, entry);
  return entry.part(0, entry.bytes);
}

std::optional<double> mean_frame_rate(const std::string& video) {
  std::istringstream lines(output_on(video, {"ffprobe"},
                                     {"-select_streams", "V:0", "-show_entries",
                                      "frame=best_effort_timestamp_time", "-of", "default=nw=1:nk=1"}));
  std::vector<double> times;
  for (std::string line; std::getline(lines, line);) {
    if (double time = 0; std::istringstream(line) >> time) times.push_back(time);
  }
  if (times.empty() || times.back() <= times.front()) return std::nullopt;
  return static_cast<double>(times.size() - 1) / (times.back() - times.front());
}

// Players want an MP4's colours at half the resolution, and so even sides. They slow down a GIF of over 50
// frames a second.
void encode_video(const TemporaryFile& out, bool is_gif, const TemporaryFile& frames, const Image& frame,
                  double fps) {
  const Words gif = {
      "-vf", "split[a][b];[a]palettegen=stats_mode=single[colours];[b][colours]paletteuse=new=1",
      "-f",  "gif",
      "-y",  out.path()};
  const Words mp4 = {
      "-vf",     "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-crf", "12", "-f", "mp4", "-y",
      out.path()};
  const ProgramOutput output = output_of(command_on(
      frames.path(),
      {"ffmpeg", "-f", "rawvideo", "-pix_fmt", frame.channels == 1 ? "gray" : "rgb24", "-s",
       message(frame.width, 'x', frame.height), "-framerate", message(is_gif ? std::min(fps, 50.0) : fps)},
      is_gif ? gif : mp4, "rawvideo"));
  if (!output.has_succeeded) throw Error("ffmpeg cannot encode the frames: " + output.errors);
}

int64_t SeekingVideo::length() {
  const std::scoped_lock lock(mutex_);
  if (length_) return *length_;
  const std::string text = output_on(
      path_, {"ffprobe"},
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

std::vector<Image> SeekingVideo::read(int64_t first, int64_t count, int64_t height, int64_t width,
                                      bool may_keep) {
  const int64_t all = first > 0 || may_keep ? length() : 0;
  if (!may_keep || all == 0 || all > room_ / (height * width * 3 + int64_t{sizeof(Image)})) {
    // A little early, so that rounding cannot pass the frame.
    const double start = first > 0 ? (static_cast<double>(first) - 0.25) / frames_per_second_ : 0;
    return read_from(start, count, height, width);
  }
  const std::scoped_lock lock(mutex_);
  if (kept_.empty()) kept_ = read_from(0, std::max(all, count), height, width);
  const auto begin = kept_.begin() + (first < std::ssize(kept_) ? first : 0);
  return {begin, begin + std::min(count, kept_.end() - begin)};
}

std::vector<Image> SeekingVideo::read_from(double seconds, int64_t count, int64_t height,
                                           int64_t width) const {
  Words words = {"ffmpeg", "-xerror", "-threads", "1", "-filter_threads", "1"};
  if (seconds > 0) words.insert(words.end(), {"-ss", std::to_string(seconds)});
  const std::string bytes =
      output_on(path_, words,
                {"-map", "0:v:0", "-frames:v", std::to_string(count), "-s", message(width, 'x', height),
                 "-threads", "1", "-pix_fmt", "rgb24", "-f", "rawvideo", "pipe:1"});
  const size_t frame_bytes = height * width * 3;
  std::vector<Image> frames;
  for (size_t at = 0; at + frame_bytes <= bytes.size(); at += frame_bytes)
    frames.push_back({height, width, 3, {&bytes[at], &bytes[at] + frame_bytes}});
  if (frames.empty() && seconds > 0) return read_from(0, count, height, width);  // Its length was wrong.
  if (frames.empty()) throw Damaged(path_ + " cannot be read: it holds no frame");
  return frames;
}

}  // namespace heed
