#pragma once

#include "kernels/attention/softmax/tiers.h"

namespace heed::flash {

// To sum a shared bias's gradient in a fixed order, one block takes all the items and heads that share a
// tile, which in a small call leaves the GPU idle. There each gets its own gradient, of so many bytes in all.
// In any other call it is 0.
int64_t unshared_bias_bytes(const AttentionBackward& backward);

}  // namespace heed::flash
