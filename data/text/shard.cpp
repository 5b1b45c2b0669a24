#include "data/text/shard.h"

#include <array>

#include "core/error.h"

namespace heed {
namespace {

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

}  // namespace

bool is_shard(const MappedFile& contents) { return format_of(contents) != nullptr; }

std::string shard_header(int64_t width, int64_t count) {
  const Format& format = kFormats.at(width == 2 ? 0 : 1);
  const std::array<uint32_t, kShardHeaderBytes / 4> words = {format.magic, format.version,
                                                             static_cast<uint32_t>(count)};
  return {reinterpret_cast<const char*>(words.data()), kShardHeaderBytes};
}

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

}  // namespace heed
