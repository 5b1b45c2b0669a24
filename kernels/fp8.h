// Matmuls of 8-bit floats. Each matrix is scaled as a whole by a power of two, which follows from its
// expected amax, or largest magnitude (delayed scaling), so one pass over memory can compute, measure and
// store it.
#pragma once

#include <optional>

#include "kernels/activation.h"

namespace heed {

// E4M3 has a bit more precision, and E5M2 the range that gradients need.
enum class Fp8 : uint8_t { e4m3, e5m2 };

inline constexpr int64_t kFp8Multiple = 16;  // of a row's length, as tensor cores ask

// Rounds to nearest, ties to even. What is too large becomes the largest finite value, and NaN stays NaN.
HEED_HOST_DEVICE uint8_t to_fp8(Fp8 format, float value) {
  const bool is_wide = format == Fp8::e5m2;
  const uint32_t fraction_bits = is_wide ? 2 : 3;
  const uint32_t least_normal = is_wide ? 127 - 14 : 127 - 6;  // as fp32 stores an exponent
  const float magnitude = fminf(fabsf(value), is_wide ? 57344.0F : 448.0F);
  const uint32_t own = std::bit_cast<uint32_t>(magnitude) >> 23;
  const uint32_t exponent = own < least_normal ? least_normal : own;
  // The last bit of this power of two is one step of the format, so the sum rounds to whole steps.
  const uint32_t rounder = (exponent + 23 - fraction_bits) << 23;
  const uint32_t steps = std::bit_cast<uint32_t>(magnitude + std::bit_cast<float>(rounder)) - rounder;
  const uint32_t code = ((exponent - least_normal) << fraction_bits) + steps;
  return std::isnan(value) ? 0x7f : code | (std::bit_cast<uint32_t>(value) >> 24 & 0x80U);
}

// Leaves room above the expected amax: at least 1.75 times it in E4M3, and 14 times in E5M2.
HEED_HOST_DEVICE float fp8_scale(Fp8 format, float expected_amax) {
  if (expected_amax == 0) return 1;
  const float amax = fminf(fmaxf(expected_amax, 0x1p-48F), 0x1p48F);  // Two scales must multiply in fp32.
  return (format == Fp8::e5m2 ? 2048.0F : 128.0F) /
         std::bit_cast<float>(std::bit_cast<uint32_t>(amax) & 0x7f800000U);
}

// An infinity becomes NaN: saturated, it would hide that a run has diverged.
HEED_HOST_DEVICE float scaled_for_fp8(float value, float scale) { return value * scale + value * 0; }

// Stores a matrix in 8 bits, by rows and by columns: tensor cores want the summed axis of both operands
// contiguous. The matrix is x; or with an activation, its result; or with `d_out` too, its input's gradient.
struct Quantize {
  Tensor rows;             // uint8 [M, N], where N is a multiple of kFp8Multiple
  Tensor columns;          // optional uint8 [N, M rounded up to such a multiple], padded with zeros
  Tensor unit;             // fp32 []: what a stored 1 stands for
  Tensor amax;             // fp32 []: raised to the largest magnitude
  Tensor column_sums;      // optional fp32 [N]: the sum of the rows, before rounding, is added to it
  Fp8 format = Fp8::e4m3;  // with an activation: E4M3 for its result, and E5M2 for the gradient
  Tensor expected_amax;    // fp32 []
  Tensor x;                // bf16 on a GPU
  std::optional<ActivationKind> activation;
  Tensor d_out;

  int64_t width() const {
    return activation && !d_out ? x.size(1) / inputs_per_output(*activation) : x.size(1);
  }
  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({rows, columns, x, d_out})}; }
};

// What Quantize wrote: its rows or its columns.
struct Fp8Matrix {
  Tensor bytes;
  Tensor unit;
  Fp8 format = Fp8::e4m3;
};

// out = a · bᵀ + bias, or out += a · bᵀ. Its CUDA body is in matmul.cu.
struct Fp8Matmul {
  Tensor out;   // [M, N]; on a GPU fp32 or bf16
  Fp8Matrix a;  // [M, K]
  Fp8Matrix b;  // [N, K], in E4M3
  Tensor bias;  // optional [N], with a bf16 result on a GPU
  bool accumulate = false;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
};

}  // namespace heed
