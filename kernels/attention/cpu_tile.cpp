#include "kernels/attention/cpu_tile.h"

#include <cstring>

namespace heed {
namespace {

// A block of the result stays in registers: kRows rows of kVectors vectors of kLanes floats.
template <int kLanes, int kRows, int kVectors>
[[gnu::always_inline]] inline void multiply_block(const TileMatmul& p, int row, int column) {
  using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;
  Vector sums[kRows][kVectors] = {};
  const float* a = p.a + row * p.a_row_stride;
  const float* b = p.b + column;
  for (int step = 0; step < p.depth; ++step, a += p.a_depth_stride, b += p.b_stride) {
#pragma GCC unroll 8
    for (int64_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 2
      for (int64_t v = 0; v < kVectors; ++v) {
        Vector factor;
        std::memcpy(&factor, b + v * kLanes, sizeof(factor));
        sums[r][v] += a[r * p.a_row_stride] * factor;
      }
    }
  }
#pragma GCC unroll 8
  for (int64_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 2
    for (int64_t v = 0; v < kVectors; ++v) {
      float* out = p.out + (row + r) * p.out_stride + column + v * kLanes;
      Vector result = {};
      if (p.accumulate) std::memcpy(&result, out, sizeof(result));
      result += sums[r][v];
      std::memcpy(out, &result, sizeof(result));
    }
  }
}

template <int kLanes, int kRows, int kVectors>
[[gnu::always_inline]] inline void multiply_columns(const TileMatmul& p, int column) {
  int row = 0;
  for (; row + kRows <= p.rows; row += kRows) multiply_block<kLanes, kRows, kVectors>(p, row, column);
  for (; row + 4 <= p.rows; row += 4) multiply_block<kLanes, 4, kVectors>(p, row, column);
  for (; row < p.rows; ++row) multiply_block<kLanes, 1, kVectors>(p, row, column);
}

// Takes a copy, which the compiler knows that no store changes.
template <int kLanes, int kRows>
[[gnu::always_inline]] inline void multiply_with(const TileMatmul p) {
  int column = 0;
  for (; column + 2 * kLanes <= p.columns; column += 2 * kLanes)
    multiply_columns<kLanes, kRows, 2>(p, column);
  if (column < p.columns) multiply_columns<kLanes, kRows, 1>(p, column);
}

// The block's shape depends on the registers, so these cannot be clones of one function.
#ifdef __x86_64__
[[gnu::target("avx512f")]] void multiply_avx512(const TileMatmul& p) { multiply_with<16, 8>(p); }
[[gnu::target("avx2,fma")]] void multiply_avx2(const TileMatmul& p) { multiply_with<8, 6>(p); }
#endif

}  // namespace

void multiply(const TileMatmul& matmul) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return multiply_avx512(matmul);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return multiply_avx2(matmul);
#endif
  multiply_with<4, 6>(matmul);
}

}  // namespace heed
