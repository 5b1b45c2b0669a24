// llm.c's token shards: 256 int32 of header (magic, version, count), then the ids. Tokenized text is cached
// as such shards, which are made once and found again by what they were made from.
#pragma once

#include "core/text.h"
#include "data/text/tokens.h"

namespace heed {

struct Shard {
  TokenRun tokens;
  int64_t vocabulary;  // of the tokenizer that llm.c writes this version with
};

bool is_shard(const MappedFile& contents);
// Refuses a header that does not fit the file.
Shard read_shard(const MappedFile& contents);

// A 64-bit hash of all bytes from `offset` on, taken on all cores.
uint64_t digest_of(const MappedFile& contents, int64_t offset = 0);

using MakeIds = std::function<void(const TakeText& write)>;

// The shard for `recipe`, which says all that decides its ids. If the cache lacks it, or holds a damaged
// one, make(write) must write those ids in `width` bytes each. Other processes wait for that.
TokenRun cached_shard(const std::string& recipe, int64_t width, const MakeIds& make);

}  // namespace heed
