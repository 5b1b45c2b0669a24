#pragma once

#include "kernels/gpu/mma.cuh"

namespace heed {

// A pack as whole words. Given 16-bit elements, the compiler would rearrange them at once, and wait for each
// load.
template <class T>
struct RawPack {
  uint4 words[sizeof(T) / 2];

  // As unpack(), in half the instructions.
  HEED_DEVICE void to(Pack& out) const {
    const auto* pairs = reinterpret_cast<const uint32_t*>(words);
    unrolled<kPack / 2>([&](int i) {
      const float2 pair =
          sizeof(T) == 2 ? unpack_pair<T>(pairs[i]) : reinterpret_cast<const float2*>(words)[i];
      out[2 * i] = pair.x, out[2 * i + 1] = pair.y;
    });
  }
};

}  // namespace heed
