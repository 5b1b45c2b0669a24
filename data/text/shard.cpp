#include "data/text/tokens.h"

#include <unistd.h>

#include <array>
#include <cstring>

#include "core/error.h"
#include "core/log.h"
#include "core/parallel.h"
#include "data/files/output_file.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kShardHeaderBytes = 1024;

struct Format {
  uint32_t magic, version;
  int64_t width, vocabulary;
};
constexpr std::array<Format, 2> kFormats = {{{20240520, 1, 2, 50'257}, {20240801, 7, 4, 128'256}}};

uint32_t header_word(const MappedFile& contents, int64_t index) {
  uint32_t word = 0;
  contents.read(index * 4, 4, &word);
  return word;
}

const Format* format_of(const MappedFile& contents) {
  for (const Format& format : kFormats) {
    if (contents.size() >= 4 && header_word(contents, 0) == format.magic) return &format;
  }
  return nullptr;
}

TokenRun ids_in(const MappedFile& shard, int64_t width) {
  return {shard, kShardHeaderBytes, (shard.size() - kShardHeaderBytes) / width, width};
}

// llm.c's header, with a hash of the ids in its unused end.
std::string header_for(const TokenRun& ids) {
  const Format& format = kFormats.at(ids.width == 2 ? 0 : 1);
  const std::array<uint32_t, kShardHeaderBytes / 4> words = {format.magic, format.version,
                                                             static_cast<uint32_t>(ids.count)};
  std::string header(reinterpret_cast<const char*>(words.data()), kShardHeaderBytes);
  const uint64_t digest = digest_of(ids.contents, ids.offset);
  std::memcpy(header.data() + header.size() - sizeof(digest), &digest, sizeof(digest));
  return header;
}

std::optional<TokenRun> whole_shard(const fs::path& path, int64_t width) {
  if (access(path.c_str(), R_OK) != 0) return std::nullopt;
  const TokenRun ids = ids_in(MappedFile::open(path), width);
  const bool is_whole =
      ids.contents.size() >= ids.offset && ids.contents.part(0, ids.offset) == header_for(ids);
  return is_whole ? std::optional(ids) : std::nullopt;
}

void write_shard(OutputFile& file, int64_t width, const MakeIds& make) {
  file.seek(kShardHeaderBytes);
  make([&](std::string_view ids) { file.write(ids); });
  file.truncate();
  file.seek(0);
  file.write(header_for(ids_in(MappedFile::open(file.path()), width)));
}

}  // namespace

bool is_shard(const MappedFile& contents) { return format_of(contents) != nullptr; }

Shard read_shard(const MappedFile& contents) {
  constexpr const char* kAdvice = "; fetch or write the shard again";
  const std::string& path = contents.path();
  const Format* format = format_of(contents);
  if (format == nullptr) refuse(path, " is not a token shard");
  require(contents.size() >= kShardHeaderBytes, path, " is truncated: it has ", contents.size(),
          " bytes, and a shard's header alone has ", kShardHeaderBytes, kAdvice);
  const uint32_t version = header_word(contents, 1);
  require(version == format->version, path, " has version ", version, ", but a shard with the magic number ",
          format->magic, " must have version ", format->version, kAdvice);
  const int64_t count = header_word(contents, 2);
  const int64_t expected = kShardHeaderBytes + count * format->width;
  require(contents.size() == expected, path, contents.size() < expected ? " is truncated" : " is too long",
          ": its header says ", count, " tokens, or ", expected, " bytes in all, but it has ",
          contents.size(), kAdvice);
  return {{contents, kShardHeaderBytes, count, format->width}, format->vocabulary};
}

uint64_t digest_of(const MappedFile& contents, int64_t offset) {
  constexpr int64_t kBlock = 1 << 20;
  std::vector<size_t> digests((contents.size() - offset) / kBlock + 1);
  parallel_for(std::ssize(digests), 1, [&](int64_t i, int64_t) {
    digests[i] = std::hash<std::string>()(contents.part(offset + i * kBlock, kBlock));
  });
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(digests.data()), digests.size() * sizeof(size_t)});
}

TokenRun cached_shard(const std::string& recipe, int64_t width, const MakeIds& make) {
  const fs::path folder = cache_folder();
  const fs::path path = folder / message("tokens-", std::hex, std::hash<std::string>()(recipe), ".bin");
  if (const std::optional<TokenRun> found = whole_shard(path, width)) return *found;

  const auto is_whole = [&] { return whole_shard(path, width).has_value(); };
  const auto write = [&](OutputFile& file) { write_shard(file, width, make); };
  if (write_cache_file(path, is_whole, write, /*syncs=*/false,
                       "; HEED_CACHE names another folder for tokenized text"))
    return ids_in(MappedFile::open(path), width);
  warn(message("cannot write in ", folder.string(),
               ", so the tokens stay in memory; HEED_CACHE names another folder"));
  std::string bytes(kShardHeaderBytes, '\0');
  make([&](std::string_view ids) { bytes += ids; });
  return ids_in({"the tokenized text", std::move(bytes)}, width);
}

}  // namespace heed
