// The smooth bound on attention's scores and on the output layer's logits.
#pragma once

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

// cap · tanh(x / cap). A cap of 0 is the identity.
struct Softcap {
  float cap, inverse;

  HEED_HOST_DEVICE explicit Softcap(float limit = 0) : cap(limit), inverse(limit == 0 ? 0 : 1 / limit) {}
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

// For a kernel that is compiled with and without a Softcap.
struct NoCap {
  HEED_HOST_DEVICE explicit NoCap(float /*limit*/ = 0) {}
  HEED_HOST_DEVICE static float of(float x) { return x; }
  HEED_HOST_DEVICE static float apply(float& /*x*/) { return 1; }
};

#ifdef __CUDACC__
// One instruction, as exact as fp16.
__device__ __forceinline__ float rough_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// A Softcap above 0, for values that were rounded to 16 bits.
struct RoughCap {
  float cap, inverse;

  __device__ explicit RoughCap(float limit) : cap(limit) { inverse = __fdividef(1, limit); }
  __device__ float of(float x) const { return cap * rough_tanh(x * inverse); }
  __device__ float apply(float& x) const {
    const float tanh = rough_tanh(x * inverse);
    x = cap * tanh;
    return Softcap::slope_at(tanh);
  }
};
#endif

}  // namespace heed
