// QK-norm and RoPE in one pass over memory:  out = rope(rms_norm(x) × weight), for each head of each token.
#pragma once

#include <algorithm>

#include "kernels/launch.h"
#include "kernels/strided.h"

namespace heed {

inline constexpr int64_t kMaxHeadNormSize = 256;

// `out` and `x` are [batch, heads, length, size]. Only their last axis has to be contiguous, so `x` may be a
// part of the packed projections.
struct HeadNorm {
  Tensor out;
  Tensor x;
  Tensor weight;     // [size]
  Tensor sinusoids;  // optional, as Rotate takes them; they need an even size
  float epsilon = 1e-5F;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, x})}; }
};

// It finds each head's norm again, which costs no further read.
struct HeadNormBackward {
  Tensor dx;
  Tensor d_weight;  // optional fp32; added to
  Tensor d_out;
  Tensor x, weight, sinusoids;
  float epsilon = 1e-5F;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({dx, d_out, x})}; }
  int64_t scratch() const { return parts() * weight.count() * size_of(DType::f32); }

 private:
  // d_weight is first summed in at most so many parts, in a fixed order.
  int64_t parts() const { return std::clamp<int64_t>(rows_of(x) / 128, 1, 1056); }
};

// Row r of the kernels above. The heads of a token come together, as they share its sinusoids.
struct HeadRow {
  int64_t batch, head, position;

  HEED_HOST_DEVICE HeadRow(int64_t r, int64_t heads, int64_t length)
      : batch(r / heads / length), head(r % heads), position(r / heads % length) {}

  template <class T>
  HEED_HOST_DEVICE T* in(const Strided& x) const {
    return x.at<T>(x.offset(batch, head, position));
  }
};

}  // namespace heed
