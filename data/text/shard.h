// llm.c's token shards: 256 int32 of header (magic, version, count), then the ids.
#pragma once

#include "data/text/tokens.h"

namespace heed {

inline constexpr int64_t kShardHeaderBytes = 1024;

struct Shard {
  TokenRun tokens;
  int64_t vocabulary;  // of the tokenizer that llm.c writes this version with
};

bool is_shard(const MappedFile& contents);
std::string shard_header(int64_t width, int64_t count);  // for ids of 2 or 4 bytes
// Refuses a header that does not fit the file.
Shard read_shard(const MappedFile& contents);

}  // namespace heed
