// The formulas of softmax attention. The tiers differ in how they schedule them, and all take them from here.
//   score   = softcap(scale · q·k) + bias
//   weight  = exp(score - lse)
//   d_score = weight · (d_weight - delta), with delta = rowsum(d_out · out) - d_lse
// d_score is the bias's gradient. Times the softcap's slope, it is that of scale · q·k.
#pragma once

#include <cfloat>

#include "kernels/softcap.h"

namespace heed {

inline constexpr float kLog2E = 1.44269504F;

#ifdef __CUDACC__
// One instruction. Results below 2^-126 are 0.
__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The weight as the tensor-core kernels take it: `unit` holds the scale and log2(e), and `offset` is
// -lse · log2(e), so that the exponent costs one FMA.
__device__ __forceinline__ float weight_of(float value, float unit, float offset) {
  return power_of_two(fmaf(value, unit, offset));
}
#endif

// A weight too small to matter is 0: a CPU is very slow on the subnormal numbers that it could lead to.
HEED_HOST_DEVICE float weight_of(float score, float lse) {
  const float exponent = score - lse;
#ifdef __CUDA_ARCH__
  return power_of_two(exponent * kLog2E);
#else
  return exponent < -60 ? 0 : fast_exp(exponent);
#endif
}

// The online softmax (Milakov and Gimelshein, 2018) keeps a row's largest score so far, and the total of its
// weights relative to that. The largest starts finite, so that a row that sees no key gives no NaN.
inline constexpr float kLowestScore = -FLT_MAX;

// Raises the row's largest score to `most`, and returns what its earlier sums must be multiplied by.
HEED_HOST_DEVICE float raise_largest(float& largest, float& total, float most) {
  const float rescale = weight_of(largest, most);
  largest = most;
  total *= rescale;
  return rescale;
}

HEED_HOST_DEVICE float normalizer_of(float total, float factor = 1) {
  return total == 0 ? 0 : factor / total;
}
HEED_HOST_DEVICE float lse_of(float largest, float total) { return largest + logf(total); }

// What backward needs of a query.
struct alignas(8) RowTerms {
  float lse = kInfinity;  // so that the weights of a row that sees no key, or does not exist, are 0
  float delta = 0;
};

// `dot` is rowsum(d_out · out). `d_lse` points to the row's, or is null.
HEED_HOST_DEVICE RowTerms row_terms(float lse, float dot, const float* d_lse) {
  if (lse == -kInfinity) return {};
  return {lse, d_lse != nullptr ? dot - *d_lse : dot};
}

HEED_HOST_DEVICE float d_score_of(float weight, float d_weight, float delta) {
  return weight * (d_weight - delta);
}

// The same under dropout, which multiplied the weight by `factor`. `gradient` comes as d_out · v and leaves
// as d_score; `weight` leaves as what v was multiplied by.
HEED_HOST_DEVICE void softmax_backward(float& weight, float& gradient, float factor, float delta) {
  gradient = d_score_of(weight, gradient * factor, delta);
  weight *= factor;
}

// With so few keys d_weight and delta nearly cancel, and what a 16-bit `out` lost in rounding can outweigh
// the rest. Backward then computes the output again in fp32.
inline constexpr int kFewKeys = 8;

}  // namespace heed
