// A checked call as plain data, which the CPU's loops and the GPU's kernels take.
#pragma once

#include <functional>

#include "kernels/attention/exact_sum.h"
#include "kernels/attention/neighborhood/geometry.h"
#include "kernels/attention/neighborhood/neighborhood.h"
#include "kernels/attention/score.h"

namespace heed::neighborhood {

// [B, heads, *grid, width] in any strides. As a Strided, its rows lie along the grid's last axis.
struct GridTokens : Strided {
  int64_t plane_stride = 0, line_stride = 0;
  int width = 0;
  bool is_aligned = false;  // every row is contiguous, and starts at a multiple of 16 bytes

  GridTokens() = default;
  explicit GridTokens(const Tensor& x);

  // A GPU multiplies faster without signs, and has `b` in 32 bits.
  template <class Item>
  HEED_HOST_DEVICE int64_t offset_of(Item b, unsigned h, const Point& token) const {
    const auto on = [&](int a) { return static_cast<unsigned>(token[a]); };
    return b * stride[0] + h * stride[1] + on(0) * plane_stride + on(1) * line_stride + on(2) * stride[2];
  }
};

// What backward needs of a query.
struct alignas(16) QueryTerms : RowTerms {
  uint32_t seed = 0, unused = 0;
};

// Dropout on the weights. Which pairs share a tile depends on the kernel, so they cannot share a draw. A
// query draws a seed instead, and a short hash mixes it with each key's entry.
struct PairDropout : DropoutMask {
  using DropoutMask::DropoutMask;

  HEED_HOST_DEVICE uint32_t seed(int64_t query_index) const {
    return is_active() ? draw(batch_index(query_index)).word[0] : 0;
  }

  HEED_HOST_DEVICE bool keeps(uint32_t seed, uint32_t entry) const {
    uint32_t x = seed + entry * 0x9E3779B9U;
    x = (x ^ x >> 16) * 0x85EBCA6BU;  // the multipliers of MurmurHash3's last step
    x = (x ^ x >> 13) * 0xC2B2AE35U;
    return x >> 16 >= threshold;
  }
  HEED_HOST_DEVICE float factor(uint32_t seed, uint32_t entry) const {
    return keeps(seed, entry) ? scale : 0.0F;
  }
};

struct GridProblem {
  // The unfused pair gives as q and k whatever lies on the queries and on the keys, and no v.
  explicit GridProblem(const NeighborhoodCall& call);

  int64_t batch;
  int heads, key_heads, group;  // `group` query heads read one key head
  float scale;
  Softcap softcap;
  GridTokens q, k, v;
  Geometry geometry;
  const float* table;  // the relative bias, or null
  PairDropout dropout;

  HEED_HOST_DEVICE int64_t entries() const {
    return volume_of(point_of([&](int a) { return 2 * geometry.axes[a].window - 1; }));
  }

  // Into lse and the like: a contiguous [B, H, *grid].
  template <class Item>
  HEED_HOST_DEVICE int64_t query_index(Item b, int h, const Point& token) const {
    const Point size = geometry.lengths();
    return static_cast<int64_t>(b * heads + h) * static_cast<unsigned>(size[0] * size[1] * size[2]) +
           static_cast<unsigned>((token[0] * size[1] + token[1]) * size[2] + token[2]);
  }

  // A pair's place in `slots`, a [B, H, *grid, K], is the sum of an offset for its key and one for its query.
  HEED_HOST_DEVICE int64_t slot_offset(const GridTokens& slots, const Subgrid& in, int h, const Point& at,
                                       bool of_key) const {
    int64_t slot = 0;
    for (int a = 0; a < kAxes; ++a) {
      const Axis& axis = geometry.axes[a];
      slot = slot * axis.window + (of_key ? at[a] : -axis.keys_of(at[a], in.size[a]).begin);
    }
    return slot * slots.stride[3] + (of_key ? 0 : slots.offset_of(in.b, h, geometry.token(in, at)));
  }

  Tiling tiling(const Point& shape, bool by_keys) const {
    return {geometry, shape, batch, by_keys ? key_heads : heads, by_keys};
  }
};

// The call with its relative bias in contiguous fp32, as GridProblem takes it.
NeighborhoodCall with_plain_table(NeighborhoodCall call);
NeighborhoodCall call_of(const NeighborhoodScores& scores);
NeighborhoodCall call_of(const NeighborhoodSum& sum);

// Gives the slots that no key fills their value.
void fill_unused_slots(const NeighborhoodScores& scores);

// Where a relative bias's gradient collects. Tasks spread over copies, so that few wait for one address.
struct GridTableSums {
  void* sums = nullptr;  // [copies, H, entries]: ExactSum if `is_exact`, and otherwise float
  unsigned copies = 1;   // a power of two
  bool is_exact = true;

  HEED_HOST_DEVICE explicit operator bool() const { return sums != nullptr; }
};

// Calls add(sums), and writes their totals to `table`. Without a table the sums are null.
void sum_into_table(const Tensor& table, bool is_exact, const std::function<void(const GridTableSums&)>& add);

// What a backward kernel takes besides its call.
struct GridGradients {
  GridTokens dq, dk, dv, d_out, out;
  const float* lse;
  const float* d_lse;  // or null
  QueryTerms* terms;   // scratch: one for each query
  GridTableSums d_table;

  // `dot` is the query's sum of d_out · out.
  HEED_HOST_DEVICE QueryTerms terms_of(const GridProblem& p, int64_t query, float own_lse, float dot) const {
    if (own_lse == -kInfinity) return {};  // Such a query needs no draw either.
    return {row_terms(own_lse, dot, d_lse != nullptr ? d_lse + query : nullptr), p.dropout.seed(query)};
  }
};

// Makes the scratch of a backward call, has `run` compute it, and writes the relative bias's gradient.
void with_gradients(const NeighborhoodBackward& backward,
                    const std::function<void(const GridProblem&, const GridGradients&)>& run);

// How a GPU's walk multiplies: in 16 bits or as three tf32 matmuls on tensor cores, or in fp32 without them.
enum class Arithmetic : uint8_t { half, split, plain };

// In 16 bits the inputs' rows must be aligned.
void start_forward(const GridProblem& p, const NeighborhoodForward& forward, Arithmetic arithmetic);
void start_backward(const GridProblem& p, const GridGradients& g, Arithmetic arithmetic);

// These are in tiers.cpp.
extern const TierTable<NeighborhoodForward, NeighborhoodBackward> kTiers;
Arithmetic pair_arithmetic();
// neighborhood_kernel() for any GPU.
AttentionKernel report(const NeighborhoodCall& call, const TierTarget& target);

}  // namespace heed::neighborhood
