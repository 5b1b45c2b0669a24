#include "data/text/sources.h"

#include <algorithm>

#include "core/log.h"
#include "data/files/find.h"
#include "data/text/characters.h"
#include "data/text/shard.h"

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

}  // namespace heed
