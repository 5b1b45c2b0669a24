// What every kind of attention needs on the host to choose and start a GPU kernel.
#pragma once

#include <cstdlib>
#include <string_view>

#include "kernels/gpu/device.h"
#include "kernels/map.h"
#include "kernels/strided.h"

namespace heed {

// The first kernel to try, or nothing.
inline std::string_view requested_kernel() {
  const char* found = std::getenv("HEED_ATTENTION");
  const std::string_view name = found == nullptr ? "" : found;
  require(name.empty() || name == "hopper" || name == "cudnn" || name == "portable" || name == "plain",
          "HEED_ATTENTION must be hopper, cudnn, portable or plain, got '", name, "'");
  return name;
}

// A copy of x whose rows start at multiples of 16 bytes.
inline Tensor aligned_copy(const Tensor& x) {
  const Shape padded = with_width(x.shape(), round_up(x.size(-1), 8));
  Tensor packed = Tensor::empty(padded, x.dtype(), x.device()).slice(-1, 0, x.size(-1));
  copy(packed, x);
  return packed;
}

inline Tensor with_aligned_rows(const Tensor& x) {
  return Strided(x).has_aligned_rows() ? x : aligned_copy(x);
}

}  // namespace heed
