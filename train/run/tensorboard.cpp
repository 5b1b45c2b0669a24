// The formats are TensorFlow's: Event and Summary as protocol buffers, each in a TFRecord.

#include <algorithm>
#include <bit>
#include <chrono>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/log.h"
#include "core/text.h"
#include "train/run/metrics_log.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr std::string_view kEventsPrefix = "events.out.tfevents.", kEventsSuffix = ".heed";

// The numbers of the fields, and of SessionLog.START.
constexpr int kWallTime = 1, kEventStep = 2, kFileVersion = 3, kEventSummary = 5, kSessionLog = 7;
constexpr int kSummaryValue = 1, kTag = 1, kSimpleValue = 2, kSessionStatus = 1, kSessionStart = 1;

template <class T>
std::string raw_bytes(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string integer_field(int field, uint64_t value) { return varint(field << 3) + varint(value); }
std::string double_field(int field, double value) { return varint(field << 3 | 1) + raw_bytes(value); }
std::string float_field(int field, float value) { return varint(field << 3 | 5) + raw_bytes(value); }
std::string bytes_field(int field, const std::string& bytes) {
  return varint(field << 3 | 2) + varint(bytes.size()) + bytes;
}

// The bytes, and then their masked CRC-32C, which zlib does not have.
std::string with_crc(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
  }
  return bytes + raw_bytes<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8U);
}

std::string event_record(double time, int64_t step, int field, const std::string& content) {
  const std::string event =
      double_field(kWallTime, time) + integer_field(kEventStep, step) + bytes_field(field, content);
  return with_crc(raw_bytes<uint64_t>(event.size())) + with_crc(event);
}

std::string scalars_of(const std::string& tag, const Json& value) {
  if (value.is_number())
    return bytes_field(kSummaryValue, bytes_field(kTag, tag) + float_field(kSimpleValue, value.get<float>()));
  std::string scalars;
  if (!value.is_object()) return scalars;
  for (const auto& [name, member] : value.items()) scalars += scalars_of(tag + '/' + printable(name), member);
  return scalars;
}

std::string record_of(Json line, double time) {
  if (!line["split"].is_string() || line["split"] == "rewind") return "";
  const int64_t step = line["step"];
  line.erase("step");
  return event_record(time, step, kEventSummary, scalars_of(line["split"], line));
}

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// Those that heed wrote, by the time in their names.
std::map<int64_t, fs::path> event_files(const fs::path& run) {
  std::map<int64_t, fs::path> files;
  for (const fs::path& file : fs::directory_iterator(run)) {
    const std::string name = file.filename();
    std::string_view rest = name;
    if (!consume(rest, kEventsPrefix) || !rest.ends_with(kEventsSuffix)) continue;
    rest.remove_suffix(kEventsSuffix.size());
    if (const std::optional<uint32_t> stamp = spelled_number<uint32_t>(rest)) files[*stamp] = file;
  }
  return files;
}

// A TensorBoard that is running goes on only to a name that sorts later.
fs::path next_event_file(const fs::path& run) {
  auto stamp = static_cast<int64_t>(unix_time());
  for (const auto& old : event_files(run)) stamp = std::max(stamp, old.first + 1);
  return run / message(kEventsPrefix, stamp, kEventsSuffix);
}

}  // namespace

bool has_events(const fs::path& run) {
  return std::ranges::any_of(event_files(run), [](const auto& file) { return !fs::is_empty(file.second); });
}

void drop_events(const fs::path& run, const fs::path& spared) {
  for (const auto& [stamp, file] : event_files(run)) {
    if (file != spared) fs::resize_file(file, 0);
  }
}

EventFile::EventFile(const fs::path& run, const fs::path& log)
    : file_(next_event_file(run), OutputFile::Mode::append) {
  // The earlier lines are dated as if the run had never paused.
  double seconds = 0;
  const auto follow = [&](Json& line, uintmax_t /*end*/) {
    if (line["seconds"].is_number()) seconds = line["seconds"];
    return true;
  };
  read_log(log, 0, follow);
  const double start = unix_time() - std::exchange(seconds, 0);
  // A start at step 0 makes a running TensorBoard forget what it has read of the run.
  append_whole(file_, event_record(start, 0, kFileVersion, "brain.Event:2") +
                          event_record(start, 0, kSessionLog, integer_field(kSessionStatus, kSessionStart)));
  drop_events(run, file_.path());
  read_log(log, 0, [&](Json& line, uintmax_t end) {
    follow(line, end);
    append_whole(file_, record_of(line, start + seconds));
    return true;
  });
}

void EventFile::add(const Json& line) { append_whole(file_, record_of(line, unix_time())); }

}  // namespace heed
