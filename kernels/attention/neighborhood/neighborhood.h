// Softmax attention over a window on a grid of 1, 2 or 3 axes. docs/attention.md defines every option.
// B is the batch, H and Hkv the query and key heads, D and Dv the head sizes, and K the keys in a window.
#pragma once

#include "kernels/attention/tier.h"
#include "kernels/dropout.h"

namespace heed {

// Each holds one value for all axes, or one for each.
struct Neighborhood {
  Shape window;
  Shape dilation = {1};
  Shape stride = {1};
  std::vector<bool> causal = {false};

  // The same with a value for each axis of `grid`. Refuses a window that does not fit it.
  Neighborhood on(const Shape& grid) const;
};

// The inputs and options that forward and backward share. Tensors have any strides.
struct NeighborhoodCall {
  Tensor q;              // [B, H, *grid, D]
  Tensor k;              // [B, Hkv, *grid, D]
  Tensor v;              // [B, Hkv, *grid, Dv]
  Tensor relative_bias;  // optional [H, 2 · window - 1, ...]; q's dtype or fp32
  Tensor documents;      // optional [B, length], on one axis; int32 or int64 ids that do not decrease
  Neighborhood neighborhood;
  float scale = 1;
  Dropout dropout;
  bool deterministic = false;
  float softcap = 0;  // 0: none
};

struct NeighborhoodForward {
  Tensor out;  // [B, H, *grid, Dv] in q's dtype
  Tensor lse;  // [B, H, *grid], contiguous fp32
  NeighborhoodCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
};

// Overwrites the gradients that are defined. Each has its input's shape and dtype.
struct NeighborhoodBackward {
  Tensor dq, dk, dv, d_relative_bias;
  Tensor d_out;
  Tensor d_lse;  // optional
  Tensor out, lse;
  NeighborhoodCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
  int64_t scratch() const;
};

// The unfused pair. Each is also the other's gradient. A window's slots run row-major from its first key.

// out[query, slot] = q[query] · k[key] + bias
struct NeighborhoodScores {
  Tensor out;  // [B, H, *grid, K]
  Tensor q, k, relative_bias;
  Neighborhood neighborhood;
  float unused;  // what the slots past the end of a causal window get

  Device check() const;
  void cpu() const;
  void cuda() const;
};

// out[query] = Σ weights[query, slot] · x[key]. `to_keys` transposes it: out[key] = Σ weights · x[query].
struct NeighborhoodSum {
  Tensor out;      // [B, H, *grid, D], or with Hkv heads if `to_keys`; x has the other count
  Tensor table;    // optional, and not with `to_keys`: like a relative bias, the weights' sum at each offset
  Tensor weights;  // [B, H, *grid, K]; unused slots are not read
  Tensor x;
  Neighborhood neighborhood;
  bool to_keys = false;

  Device check() const;
  void cpu() const;
  void cuda() const;
};

namespace neighborhood {
// Whether a GPU's backward computes out and lse again in fp32, and ignores the given ones; see kFewKeys.
bool needs_exact_output(const NeighborhoodCall& call);
}  // namespace neighborhood

// The kernels that the call would get: cpu, hopper, portable, split or plain. It reads no element.
AttentionKernel neighborhood_kernel(const NeighborhoodCall& call);

}  // namespace heed
