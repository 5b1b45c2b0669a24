// The formulas of softmax attention. The tiers differ in how they schedule them, and all take them from here.
//   score   = softcap(scale · q·k) + bias
//   weight  = exp(score - lse)
//   d_score = weight · (d_weight - delta), with delta = rowsum(d_out · out) - d_lse
// d_score is the bias's gradient. Times the softcap's slope, it is that of scale · q·k.
#pragma once

#include <cfloat>

#include "kernels/math.h"

namespace heed {

// On the CPU it has no call, so loops over it vectorise. Near 0 the exponential would cancel.
HEED_HOST_DEVICE float tanh_of(float x) {
#ifdef __CUDA_ARCH__
  return tanhf(x);
#else
  const float square = x * x;
  const float tail = -1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315 + square * (62.0F / 2835)));
  return square < 0.0625F ? x + x * square * tail : 1 - 2 / (1 + fast_exp(2 * x));
#endif
}

// cap · tanh(x / cap) of a scaled dot product. A cap of 0 is the identity.
struct Softcap {
  float cap, inverse;

  explicit Softcap(float limit = 0) : cap(limit), inverse(limit == 0 ? 0 : 1 / limit) {}
  HEED_HOST_DEVICE explicit operator bool() const { return cap != 0; }
  HEED_HOST_DEVICE float of(float x) const { return cap == 0 ? x : cap * tanh_of(x * inverse); }
  // Caps x in place, and returns the slope there.
  HEED_HOST_DEVICE float apply(float& x) const {
    if (cap == 0) return 1;
    const float tanh = tanh_of(x * inverse);
    x = cap * tanh;
    return slope_at(tanh);
  }
  // The derivative, from tanh's value. It is 0 at -infinity, so a score may be hidden first.
  HEED_HOST_DEVICE static float slope_at(float tanh) {
#ifdef __CUDA_ARCH__
    return __saturatef(1 - tanh * tanh);
#else
    return tanh * tanh < 1 ? 1 - tanh * tanh : 0;
#endif
  }
};

inline constexpr float kLog2E = 1.44269504F;

#ifdef __CUDACC__
// One instruction. Results below 2^-126 are 0.
__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One instruction, as exact as fp16.
__device__ __forceinline__ float rough_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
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
