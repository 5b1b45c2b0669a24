// A warp takes 32 rows and 64 columns of one matrix. The tensor cores find the change's transpose, with
// columns and ranks assigned to their lanes in such an order that each lane loads and stores whole packs. So
// nothing passes through shared memory.
#include "kernels/gpu/mma.cuh"
#include "kernels/low_rank.h"

namespace heed {
namespace {

constexpr int kWarps = 4, kBands = 4, kWarpRows = 8 * kBands, kColumns = 8 * kPack;

template <class T>
struct Factors {
  const T* b[AddLowRank::kMostMatrices];
  int first_row[AddLowRank::kMostMatrices + 1];
  const T* a;
  int columns, rank;
  float scale;
};

// Rounds up with the probability of the bits that T drops, by the high bits of `noise`.
template <class T>
HEED_DEVICE float dithered(float value, uint32_t noise) {
  constexpr int kDropped = std::is_same_v<T, BFloat16> ? 16 : 13;
  constexpr int kQuietNan = 0x7fc00000;  // Unlike the NaN that arithmetic yields, it has room for the noise.
  const uint32_t bits = min(__float_as_int(value), kQuietNan) + (noise >> (32 - kDropped));
  return __uint_as_float(bits >> kDropped << kDropped);
}

HEED_HOST_DEVICE constexpr uint32_t scrambled(uint32_t x) {
  x *= 0x9e3779b1U;
  x = (x ^ x >> 15) * 0x85ebca77U;
  return x ^ x >> 16;
}

template <class T>
HEED_DEVICE uint32_t pair_in(const Stored<T>& pack, int pair) {
  return reinterpret_cast<const uint32_t*>(&pack)[pair];
}

// With kWhole, every warp's part and every 16 ranks are whole and aligned, and nothing has to be checked.
template <bool kWhole, class Vector = uint4, class T>
HEED_DEVICE Stored<T> fetch_vector(const T* from, int count) {
  if (!kWhole) return fetch(from, min(count, int{sizeof(Vector) / sizeof(T)}));
  Stored<T> stored;
  reinterpret_cast<Vector&>(stored) = *reinterpret_cast<const Vector*>(from);
  return stored;
}

template <class T, bool kWhole>
__global__ void __launch_bounds__(32 * kWarps, 4)
    add_low_rank(T* out, const T* weight, const __grid_constant__ Factors<T> f) {
  const int matrix = blockIdx.y, rows = f.first_row[matrix + 1] - f.first_row[matrix];
  const int across = ceil_div(f.columns, kColumns), top = (blockIdx.x / across * kWarps + warp()) * kWarpRows;
  if (top >= rows) return;
  // A lane has one pack of columns, in two rows of each band of eight.
  const int column = blockIdx.x % across * kColumns + lane() / 4 * kPack;
  const auto row = [&](int i) { return top + i / 2 * 8 + lane() % 4 * 2 + i % 2; };
  const auto place = [&](int i) { return int64_t{f.first_row[matrix] + row(i)} * f.columns + column; };
  const auto count = [&](int i) { return row(i) < rows ? f.columns - column : 0; };
  Stored<T> own[2 * kBands];
  unrolled<2 * kBands>([&](int i) { own[i] = fetch_vector<kWhole>(weight + place(i), count(i)); });

  float sums[kBands][kPack / 2][4] = {};
  for (int first = 0; first < f.rank; first += 16) {
    const int rank = first + lane() % 4 * 4;  // the first of this lane's four
    Stored<T> a[4], b[kBands];
    unrolled<4>([&](int k) {
      a[k] = fetch_vector<kWhole>(f.a + int64_t{matrix * f.rank + rank + k} * f.columns + column,
                                  rank + k < f.rank ? f.columns - column : 0);
    });
    unrolled<kBands>([&](int band) {
      const int of_b = top + 8 * band + lane() / 4;
      b[band] = fetch_vector<kWhole, uint2>(f.b[matrix] + int64_t{of_b} * f.rank + rank,
                                            of_b < rows ? f.rank - rank : 0);
    });
    unrolled<kPack / 2>([&](int pair) {
      Fragment left;  // the low and the high halves of two ranks' pairs
      unrolled<4>([&](int i) {
        left.quarter[i] = __byte_perm(pair_in(a[i / 2 * 2], pair), pair_in(a[i / 2 * 2 + 1], pair),
                                      i % 2 == 0 ? 0x5410 : 0x7632);
      });
      unrolled<kBands>(
          [&](int band) { mma<T>(sums[band][pair], left, pair_in(b[band], 0), pair_in(b[band], 1)); });
    });
  }
  unrolled<2 * kBands>([&](int i) {
    const uint32_t noise = scrambled(static_cast<uint32_t>(place(i)));
    Pack values;
    unpack(values, own[i]);
    unrolled<kPack>([&](int j) {
      values[j] = dithered<T>(values[j] + f.scale * sums[i / 2][j / 2][j % 2 * 2 + i % 2],
                              noise * (scrambled(j + 1) | 1));
    });
    if (!kWhole) return store(out + place(i), values, count(i));
    *reinterpret_cast<uint4*>(out + place(i)) = pack_pairs<T>(values);
  });
}

}  // namespace

void AddLowRank::cuda() const {
  with_float(weight.dtype(), [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      require(takes(weight.dtype(), Device::cuda), "low rank: bf16 needs sm_80 or later");
      Factors<T> f = {.a = a.data<T>(),
                      .columns = static_cast<int>(a.size(1)),
                      .rank = static_cast<int>(b[0].size(1)),
                      .scale = scale};
      int64_t most = 0;
      bool is_whole = f.columns % kColumns == 0 && f.rank % 16 == 0 && is_aligned(out) &&
                      is_aligned(weight) && is_aligned(a);
      for (size_t i = 0; i < b.size(); ++i) {
        f.b[i] = b[i].data<T>();
        f.first_row[i + 1] = f.first_row[i] + static_cast<int>(b[i].size(0));
        is_whole = is_whole && b[i].size(0) % kWarpRows == 0 && is_aligned(b[i]);
        most = std::max(most, b[i].size(0));
      }
      const dim3 blocks(ceil_div(most, kWarps * kWarpRows) * ceil_div(f.columns, kColumns), b.size());
      start("low rank", is_whole ? add_low_rank<T, true> : add_low_rank<T, false>, {blocks, 32 * kWarps},
            out.data<T>(), weight.data<T>(), f);
    } else {
      by_matmuls();
    }
  });
}

}  // namespace heed
