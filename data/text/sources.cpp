#include "data/text/corpus.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "data/files/decoder.h"
#include "data/files/find.h"
#include "data/files/json.h"

namespace heed {
namespace {

constexpr int64_t kSniffedBytes = 8192;
// Larger files are fingerprinted by samples. Shards are not edited by hand, and come by the hundred.
constexpr int64_t kTextSummedWhole = int64_t{1} << 30;
constexpr int64_t kShardSummedWhole = int64_t{1} << 25;

// The name of a format that wraps its text, or null.
const char* wrapper_of(std::string_view start) {
  constexpr std::pair<std::string_view, const char*> kMagic[] = {
      {"PK\x03\x04", "zip or Office"}, {"\xfd\x37zXZ", "xz"},
      {"\x28\xb5\x2f\xfd", "zstd"},    {"7z\xbc\xaf", "7z"},
      {"PAR1\x15", "Parquet"},         {"%PDF-", "PDF"}};
  for (const auto& [magic, name] : kMagic) {
    if (start.starts_with(magic)) return name;
  }
  if (start.starts_with("BZh") && start.find("1AY&SY") == 4) return "bzip2";
  return start.size() > 263 && start.substr(257, 5) == "ustar" && start[99] == '\0' ? "tar" : nullptr;
}

void open_split(Split split, const std::vector<FoundFile>& found, Sources& sources) {
  Tally skipped;
  for (const FoundFile& file : found) {
    MappedFile contents = MappedFile::open(file.path);
    if (contents.is_gzip()) contents = contents.gunzipped();
    const bool shard = is_shard(contents);
    const std::string start = contents.part(0, kSniffedBytes);
    const char* wrapper = wrapper_of(start);
    if (wrapper != nullptr || (!shard && start.find('\0') != std::string::npos && !is_utf16(start))) {
      if (!file.named) {
        skipped.add(contents.path());
        continue;
      }
      if (wrapper != nullptr) refuse(contents.path(), " is a ", wrapper, " file; extract its text first");
      warn(contents.path() +
           " holds zero bytes: it is neither plain text nor a token shard, but is read as text");
    }

    if (sources.stamps.empty()) sources.shards = shard;
    if (shard != sources.shards) {
      const std::string& first = sources.stamps.front().name;
      refuse(shard ? contents.path() : first, " is a token shard but ", shard ? first : contents.path(),
             " is not; give only text, or only shards with a glob such as *.bin");
    }
    sources.stamps.push_back(
        {split, file.name, contents.size(), contents.checksum(shard ? kShardSummedWhole : kTextSummedWhole)});
    sources.files[split].push_back(std::move(contents));
  }
  if (!skipped) return;
  require(!sources.files[split].empty(), key_of(split), " gives only binary files (", skipped.places(),
          "); give it text or token shards");
  note(message(key_of(split), ": skipped as binary: ", skipped.places()));
}

// Returns whether the file had other line ends than line feeds.
bool read_file(const MappedFile& file, const TakeCharacters& take, Tally& invalid) {
  constexpr int64_t kBlock = 1 << 16;
  constexpr size_t kLongestCharacter = 4;  // bytes
  constexpr char32_t kByteOrderMark = 0xFEFF;
  constexpr char kNeverUtf8 = '\xff';  // stands for invalid UTF-16 too, so that its line is found below
  const std::string start = file.part(0, kBlock);
  const Encoding if_utf16 = start.starts_with('\xfe') ? Encoding::utf16_big : Encoding::utf16_little;
  Decoder decoder(is_utf16(start) ? if_utf16 : Encoding::bytes, {{kNeverUtf8}, {kNeverUtf8}});
  std::string text;
  std::u32string characters;
  for (int64_t offset = 0, line = 1; offset < file.size(); offset += kBlock) {
    text += decoder.decode(file.part(offset, kBlock));
    const bool is_last = offset + kBlock >= file.size();
    if (is_last) text.append(decoder.unfinished_units(), kNeverUtf8);
    std::string_view rest = text;
    for (characters.clear(); rest.size() >= (is_last ? 1 : kLongestCharacter);) {
      const auto [character, bytes, valid] = decode_utf8(rest);
      rest.remove_prefix(bytes);
      if (!valid) invalid.add(file.path(), ':', line);
      if (character == '\n') ++line;
      if (character != kByteOrderMark) characters += character;
    }
    take(characters);
    text.erase(0, text.size() - rest.size());
  }
  return decoder.has_met_returns();
}

using nlohmann::json;

constexpr int64_t kSearched = 1 << 12;  // bytes at a time, for a line feed

std::string fault_of(const json& record, const std::string& field) {
  if (record.is_discarded()) return "is not valid JSON in UTF-8";
  if (!record.is_object()) return "is not a JSON object";
  if (record.contains(field))
    return message("has ", record[field].type_name(), " under '", field, "', not a string");
  std::string others;
  for (const auto& [name, value] : record.get_ref<const json::object_t&>()) {
    if (value.is_string() && others.size() < 100)
      others += message(others.empty() ? ", but has '" : ", '", name.substr(0, 40), "'");
  }
  return message("has no field '", field, "'", others);
}

}  // namespace

Sources open_sources(const SourceOptions& options) {
  BySplit<std::vector<FoundFile>> found;
  for (const Split split : kSplits) {
    if (split != Split::train && options.paths[split].empty()) continue;
    found[split] = find_files({key_of(split), options.paths[split], options.download, options.output});
  }
  leave_out_held_out(found, [](const FoundFile& file) { return file.path; });
  Sources sources;
  for (const Split split : kSplits) open_split(split, found[split], sources);
  return sources;
}

// Real UTF-16 has a zero byte in each space and line end. UTF-32 has the same mark, then two zeros.
bool is_utf16(std::string_view start) {
  using namespace std::string_view_literals;
  return (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) &&
         start.find('\0') != std::string_view::npos && !start.starts_with("\xff\xfe\0\0"sv);
}

std::vector<std::string> read_characters(std::span<const MappedFile> files, const TakeCharacters& take) {
  Tally invalid, line_ends;
  for (const MappedFile& file : files) {
    if (read_file(file, take, invalid)) line_ends.add(file.path());
  }
  std::vector<std::string> warnings;
  if (invalid) {
    warnings.push_back(message(invalid.places(), ": bytes that are not valid UTF-8 are read as U+FFFD; ",
                               "save the text as UTF-8, or set data.tokenizer to bytes"));
  }
  if (line_ends) warnings.push_back(line_ends.places() + ": CRLF and CR line ends are read as line feeds");
  return warnings;
}

bool is_json_lines(const MappedFile& file, const std::optional<std::string>& field) {
  if (!field) return false;
  std::string name = lowercase(file.path());
  if (name.ends_with(".gz")) name.resize(name.size() - 3);
  if (!name.ends_with(".json")) return name.ends_with(".jsonl") || name.ends_with(".ndjson");
  constexpr int64_t kLongestSniffed = 1 << 24;
  const std::string line = file.part(0, std::min(next_line(file, 1), kLongestSniffed));
  if (json_excess(line) != nullptr) return false;
  const json first = json::parse(line, nullptr, /*allow_exceptions=*/false);
  return first.contains(*field) && first[*field].is_string();
}

int64_t next_line(const MappedFile& file, int64_t offset) {
  for (int64_t at = offset - 1; at < file.size(); at += kSearched) {
    if (const size_t end = file.part(at, kSearched).find('\n'); end != std::string::npos)
      return at + static_cast<int64_t>(end) + 1;
  }
  return file.size();
}

void read_records(const MappedFile& file, int64_t begin, int64_t end, const std::string& field,
                  const TakeText& take) {
  for (int64_t next = begin; begin < end; begin = next) {
    next = next_line(file, begin + 1);
    const std::string line = file.part(begin, next - begin);
    if (line.find_first_not_of(" \t\r\n") == std::string::npos) continue;
    if (const char* excess = json_excess(line)) refuse(place_in(file, begin), ": the line ", excess);
    const json record = json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!record.contains(field) || !record[field].is_string()) {
      refuse(place_in(file, begin), ": the line ", fault_of(record, field),
             "; data.field names the field with the text, and null reads the file as plain text");
    }
    take(record[field].get_ref<const std::string&>());
  }
}

std::string place_in(const MappedFile& file, int64_t offset) {
  int64_t line = 1;
  for (int64_t at = 0; at < offset; at += kSearched)
    line += std::ranges::count(file.part(at, std::min(kSearched, offset - at)), '\n');
  return message(file.path(), ':', line);
}

}  // namespace heed
