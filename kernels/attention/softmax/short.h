// How the short tier lays a sequence out in a block. short.cuh describes the kernels.
#pragma once

#include "kernels/attention/softmax/tiers.h"

namespace heed::flash {

struct ShortLayout {
  static constexpr int kLongest = 128;
  static constexpr int kChunk = 32;  // features of a result that a warp makes at a time
  static constexpr int kOutboxBytes = 16 * (kChunk + 8) * 2;  // through which they leave

  ShortLayout(const AttentionCall& call, bool is_backward);
  int64_t bytes(int stages) const { return fixed_bytes + int64_t{stages} * stage_bytes; }

  int queries, keys;  // padded: to 16, and to a size that has a kernel
  int pitch;          // elements from one token to the next, such that eight start in different banks
  int warps;
  int fixed_bytes;  // the warps' outboxes, and in backward the weights and the scores' gradient
  int stage_bytes;  // k, v and q, and in backward d_out, lse and d_lse
};

// Whether the kernels can read x in place: its rows are aligned, and 32 bits count its 16-byte packs.
bool short_reads(const Tensor& x);

// Whether the dense bias's gradient is a matrix that the whole batch shares. Each block then sums its own.
bool shares_bias_matrix(const AttentionBackward& backward);

}  // namespace heed::flash
