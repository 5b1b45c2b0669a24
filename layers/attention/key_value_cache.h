#pragma once

#include "layers/model.h"
#include "layers/ops/attention.h"

namespace heed {

// Adds the keys and values of `heads` to the cache, and returns `heads` with those of up to `kept` earlier
// tokens in front. The cache's memory follows `kept` and not the length of the text. No gradient flows.
Heads with_earlier_keys(const Heads& heads, KeyValueCache& cache, int64_t kept);

}  // namespace heed
