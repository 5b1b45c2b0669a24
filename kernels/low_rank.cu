// A block takes 64 rows and 256 columns of one matrix, and a thread 8 × 8 of those. The factors pass through
// shared memory as floats, 16 ranks at a time. At such ranks memory sets the pace, even without tensor cores.
#include "kernels/gpu/cuda.cuh"
#include "kernels/low_rank.h"

namespace heed {
namespace {

constexpr int kRanks = 16, kWarps = kThreads / 32, kRows = kWarps * kPack, kColumns = 32 * kPack;

template <class T>
struct Factors {
  const T* b[AddLowRank::kMostMatrices];
  int first_row[AddLowRank::kMostMatrices + 1];
  const T* a;
  int columns, rank;
  float scale;
};

// Rounds up with the probability of the bits that T drops.
template <class T>
HEED_DEVICE float dithered(float value, uint32_t noise) {
  constexpr uint32_t kDropped = std::is_same_v<T, BFloat16> ? 0xffff : 0x1fff;
  return isnan(value) ? value : __uint_as_float((__float_as_uint(value) + (noise & kDropped)) & ~kDropped);
}

HEED_DEVICE uint32_t scrambled(uint32_t x) {
  x *= 0x9e3779b1U;
  x = (x ^ x >> 15) * 0x85ebca77U;
  return x ^ x >> 16;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    add_low_rank(T* out, const T* weight, const __grid_constant__ Factors<T> f) {
  __shared__ float4 of_a[kRanks][2][32];  // in halves of a pack, so that a warp reads without conflicts
  __shared__ Stored<float> of_b[kRanks][kWarps];
  const int matrix = blockIdx.z, rows = f.first_row[matrix + 1] - f.first_row[matrix],
            top = blockIdx.x * kRows;
  if (top >= rows) return;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = top + warp * kPack, column = blockIdx.y * kColumns + lane * kPack;
  const int64_t corner = int64_t{f.first_row[matrix] + row} * f.columns + column;
  const auto count = [&](int i) { return row + i < rows ? f.columns - column : 0; };
  Stored<T> own[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) own[i] = fetch(weight + corner + int64_t{i} * f.columns, count(i));

  Pack sums[kPack] = {};
  for (int first = 0; first < f.rank; first += kRanks) {
    __syncthreads();  // The previous ranks' readers must be done.
    for (int k = warp; k < kRanks; k += kWarps) {
      Pack x;
      load(x, f.a + int64_t{matrix * f.rank + first + k} * f.columns + column,
           first + k < f.rank ? f.columns - column : 0);
      of_a[k][0][lane] = {x[0], x[1], x[2], x[3]}, of_a[k][1][lane] = {x[4], x[5], x[6], x[7]};
    }
    if (const int r = threadIdx.x % kRows, k = threadIdx.x / kRows * kPack; k < kRanks) {
      Pack x;
      load(x, f.b[matrix] + int64_t{top + r} * f.rank + first + k, top + r < rows ? f.rank - first - k : 0);
      for (int i = 0; i < kPack; ++i) of_b[k + i][r / kPack].element[r % kPack] = f.scale * x[i];
    }
    __syncthreads();
#pragma unroll 2
    for (int k = 0; k < kRanks; ++k) {
      const float4 low = of_a[k][0][lane], high = of_a[k][1][lane];
      const Pack x = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      const Stored<float> y = of_b[k][warp];
#pragma unroll
      for (int i = 0; i < kPack * kPack; ++i)
        sums[i / kPack][i % kPack] += y.element[i / kPack] * x[i % kPack];
    }
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const int64_t at = corner + int64_t{i} * f.columns;
    Pack values;
    unpack(values, own[i]);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const uint32_t noise = scrambled(static_cast<uint32_t>(at) + j / 2) >> j % 2 * 16;
      values[j] = dithered<T>(values[j] + sums[i][j], noise);
    }
    store(out + at, values, count(i));
  }
}

}  // namespace

void AddLowRank::cuda() const {
  with_float(weight.dtype(), [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      Factors<T> f = {.a = a.data<T>(),
                      .columns = static_cast<int>(a.size(1)),
                      .rank = static_cast<int>(b[0].size(1)),
                      .scale = scale};
      int64_t most = 0;
      for (size_t i = 0; i < b.size(); ++i) {
        f.b[i] = b[i].data<T>();
        f.first_row[i + 1] = f.first_row[i] + static_cast<int>(b[i].size(0));
        most = std::max(most, b[i].size(0));
      }
      const dim3 blocks(ceil_div(most, kRows), ceil_div(f.columns, kColumns), b.size());
      start("low rank", add_low_rank<T>, {blocks, kThreads}, out.data<T>(), weight.data<T>(), f);
    } else {
      by_matmuls();
    }
  });
}

}  // namespace heed
