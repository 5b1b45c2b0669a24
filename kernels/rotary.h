#pragma once

#include "kernels/launch.h"

namespace heed {

// Rotary position embedding (RoPE): rotates the pair (i, i + size / 2) of each head by its position's angle.
// The last element of a head of odd size, and the heads from `rotated_heads` on, are copied.
struct Rotate {
  Tensor out;
  Tensor x;          // [batch, length, heads, size]
  Tensor sinusoids;  // fp32 [length, 2, size / 2]: cosines, then sines
  int64_t rotated_heads;
  float direction = 1;  // -1 rotates back, which is the gradient

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, x})}; }
};

}  // namespace heed
