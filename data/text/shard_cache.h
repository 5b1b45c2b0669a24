// Token shards that are made once and then found again by what they were made from.
#pragma once

#include "data/text/splitter.h"
#include "data/text/tokens.h"

namespace heed {

// A 64-bit hash of all bytes from `offset` on, taken on all cores.
uint64_t digest_of(const MappedFile& contents, int64_t offset = 0);

// The shard for `recipe`, which says all that decides its ids. If the cache lacks it, or holds a damaged
// one, make(write) must write those ids in `width` bytes each. Other processes wait for that.
TokenRun cached_shard(const std::string& recipe, int64_t width,
                      const std::function<void(const TakeText&)>& make);

}  // namespace heed
