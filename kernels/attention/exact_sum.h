#pragma once

#include <atomic>
#include <bit>
#include <cmath>

#include "core/tensor.h"

namespace heed {

// A sum of floats that any threads may add to at once, and that is the same in any order: each term's
// mantissa is added, as an integer, to the bin of its exponent. A bin has room for 2^24 of its largest terms.
struct ExactSum {
  static constexpr int kBins = 16;
  static constexpr int kWords = kBins + 1;  // the last counts the terms that are not finite

  int64_t words[kWords];

  HEED_HOST_DEVICE void add(float term) {
    const auto bits = std::bit_cast<uint32_t>(term);
    const uint32_t exponent = bits >> 23 & 0xffU;
    if (exponent == 0) return;
    if (exponent == 0xffU) return add_to(words[kBins], 1);
    const int64_t magnitude = int64_t{(bits & 0x7fffffU) | 0x800000U} << exponent % 16;
    add_to(words[exponent / 16], term < 0 ? -magnitude : magnitude);
  }

  HEED_HOST_DEVICE float total() const {
    double sum = 0;
    for (int bin = kBins - 1; bin >= 0; --bin) sum = sum * 0x1p16 + static_cast<double>(words[bin]);
    return words[kBins] != 0 ? NAN : static_cast<float>(sum * 0x1p-150);
  }

 private:
  HEED_HOST_DEVICE static void add_to(int64_t& word, int64_t value) {
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(&word), static_cast<unsigned long long>(value));
#else
    std::atomic_ref(word).fetch_add(value, std::memory_order_relaxed);
#endif
  }
};

// out[i] = the total of the i-th ExactSum.
struct ExactTotals {
  Tensor out;   // contiguous fp32
  Tensor sums;  // int64 [out.count(), ExactSum::kWords]

  Device check() const { return out.device(); }
  void cpu() const {
    for (int64_t i = 0; i < out.count(); ++i)
      out.data<float>()[i] = static_cast<const ExactSum*>(sums.raw())[i].total();
  }
  void cuda() const;
};

}  // namespace heed
