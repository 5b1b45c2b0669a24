// What backward's spare warps do with a tile of the scores' gradient in shared memory, whose rows are
// queries.
#pragma once

#include "kernels/attention/softmax/hopper.cuh"

namespace heed::hopper {

inline constexpr int kBiasWarps = 3;

HEED_DEVICE uint4 load_eight(uint32_t address) {
  uint4 w;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
               : "r"(address));
  return w;
}

template <class T>
HEED_DEVICE void add_eight(float (&sums)[8], const uint4& eight) {
  const uint32_t words[] = {eight.x, eight.y, eight.z, eight.w};
  unrolled<4>([&](int i) {
    const float2 pair = unpack_pair<T>(words[i]);
    sums[2 * i] += pair.x, sums[2 * i + 1] += pair.y;
  });
}

// Sums tiles along their diagonals into one head's table. The two ends take most, so they wait in registers.
// Eight lanes sum a diagonal of 8 × 8 blocks, a row each. A `corner` is the distance at a first query and
// key.
struct TableSums {
  const Problem& p;
  const BiasGradient& d_bias;
  int head;
  float first = 0, last = 0;

  // For the spare warps, which have registers for one load at a time.
  template <class T, int kQueries>
  HEED_DEVICE void add(const Tile<kQueries, kKeys>& tile, int corner, int worker) {
    if (is_past_an_end(corner, kQueries)) {
      float sums[8] = {};
#pragma unroll 2
      for (int i = worker; i < sizeof(tile) / 16; i += 32 * kBiasWarps)
        add_eight<T>(sums, load_eight(shared_address(&tile) + 16 * i));
      return add_all(corner, sums);
    }
    for (int diagonal = worker / 8 - kQueries / 8; diagonal < kKeys / 8; diagonal += 4 * kBiasWarps) {
      float sums[8] = {};
#pragma unroll 1
      for (int i = max(0, -diagonal); i < min(kQueries / 8, kKeys / 8 - diagonal); ++i)
        add_eight<T>(sums, load_eight(tile.address(8 * i + worker % 8, 8 * (i + diagonal))));
      add_block(corner + 8 * diagonal, trade(sums));
    }
  }

  // For a whole warpgroup. Shared memory answers late beside the products, so it is asked for much at once.
  template <class T>
  HEED_DEVICE void add_square(const Tile<kKeys, kKeys>& tile, int corner) {
    constexpr int kBlocks = kKeys / 8;
    unsigned worker = threadIdx.x % kGroupThreads;
    asm volatile("" : "+r"(worker));  // so that no registers keep the addresses between tiles
    const int diagonal = worker / 8;
    float upper[8] = {}, lower[8] = {};  // before and after the diagonal wraps around
    const auto visit = [&](const auto& take) {
      unrolled<2>([&](int half) {
        uint4 rows[kBlocks / 2];
        unrolled<kBlocks / 2>([&](int n) {
          const int i = half * kBlocks / 2 + n;
          rows[n] = load_eight(tile.address(8 * i + worker % 8, 8 * (i + diagonal) & kKeys - 1));
        });
        unrolled<kBlocks / 2>([&](int n) { take(rows[n], half * kBlocks / 2 + n + diagonal < kBlocks); });
      });
    };
    if (is_past_an_end(corner, kKeys)) {
      visit([&](const uint4& row, bool) { add_eight<T>(upper, row); });
      return add_all(corner, upper);
    }
    visit([&](const uint4& row, bool is_upper) {
      is_upper ? add_eight<T>(upper, row) : add_eight<T>(lower, row);
    });
    const float2 halves[] = {trade(upper), trade(lower)};
    unrolled<2>([&](int i) { add_block(corner + 8 * diagonal - i * kKeys, halves[i]); });
  }

  HEED_DEVICE void finish() {
    if (!__any_sync(~0U, first != 0 || last != 0)) return;
    for (int lanes = 16; lanes > 0; lanes /= 2)
      first += exchange(first, lanes), last += exchange(last, lanes);
    if (lane() < 2)
      d_bias.table_sum(p.bias, head, lane() == 0 ? -p.bias.radius : p.bias.radius)
          .add(lane() == 0 ? first : last);
    first = last = 0;
  }

 private:
  HEED_DEVICE bool is_past_an_end(int corner, int queries) const {
    return corner - queries + 1 >= p.bias.radius || corner + kKeys - 1 <= -p.bias.radius;
  }

  HEED_DEVICE void add(int distance, float value) {
    if (distance <= -p.bias.radius) {
      first += value;
    } else if (distance >= p.bias.radius) {
      last += value;
    } else {
      d_bias.table_sum(p.bias, head, distance).add(value);
    }
  }

  HEED_DEVICE void add_all(int distance, const float (&sums)[8]) {
    add(distance, sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7]);
  }

  // From a row of a block to the sums of two of its diagonals: lane() % 8, and that less 8.
  HEED_DEVICE static float2 trade(const float (&row)[8]) {
    float2 sums = {};
    unrolled<8>([&](int column) {
      const float value = __shfl_sync(~0U, row[column], (column - lane()) & 7, 8);
      sums.x += column >= lane() % 8 ? value : 0;
      sums.y += column >= lane() % 8 ? 0 : value;
    });
    // The next eight lanes have the rest of these distances, which spares atomics.
    const float rest = __shfl_down_sync(~0U, sums.y, 8);
    return {lane() < 24 ? sums.x + rest : sums.x, sums.y};
  }

  HEED_DEVICE void add_block(int corner, float2 sums) {
    add(corner + lane() % 8, sums.x);
    if (lane() < 8) add(corner + lane() - 8, sums.y);
  }
};

// Adds the tile, up to `rows` × `columns`, to an fp32 matrix. L2's atomics set the pace, so a pair of blocks
// first adds its two tiles, half the rows each. A warp takes every eighth row, as those are swizzled alike.
template <class T, bool kPairs, int kQueries>
HEED_DEVICE void add_tile(float* to, int64_t stride, const Tile<kQueries, kKeys>& tile, int rows, int columns,
                          int warp) {
  constexpr int kHalf = kQueries / 2, kApart = 8 * Tile<kQueries, kKeys>::kRowBytes;
  const int column = lane() * 4;
  if (column >= columns) return;
#pragma unroll 1
  for (int round = warp; round < (kPairs ? 8 : 16); round += kBiasWarps) {
    const int row = (kPairs ? pair_rank() : round / 8) * kHalf + round % 8;
    const uint32_t own = tile.address(row, column) + column % 8 * 2;
    uint2 others[kHalf / 8];
    if constexpr (kPairs) {
      const uint32_t other = in_other_block(own);
      unrolled<kHalf / 8>([&](int i) {
        asm volatile("ld.shared::cluster.v2.u32 {%0,%1}, [%2];"
                     : "=r"(others[i].x), "=r"(others[i].y)
                     : "r"(other + i * kApart)
                     : "memory");
      });
    }
    uint2 four[kHalf / 8];
    unrolled<kHalf / 8>([&](int i) {
      asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];"
                   : "=r"(four[i].x), "=r"(four[i].y)
                   : "r"(own + i * kApart)
                   : "memory");
    });
    float* target = to + row * stride + column;
    unrolled<kHalf / 8>([&](int i) {
      float2 low = unpack_pair<T>(four[i].x), high = unpack_pair<T>(four[i].y);
      if constexpr (kPairs) {
        low = Plus()(low, unpack_pair<T>(others[i].x)), high = Plus()(high, unpack_pair<T>(others[i].y));
      }
#if CUDART_VERSION >= 12010
      asm volatile(
          "{.reg .pred exists;\nsetp.lt.s32 exists, %5, %6;\n@exists red.global.add.v4.f32 [%0], "
          "{%1,%2,%3,%4};}" ::"l"(target),
          "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y), "r"(8 * i), "r"(rows - row));
#else  // CUDA 12.0, which Ubuntu 24.04 ships, has no atomics on vectors.
      const float values[] = {low.x, low.y, high.x, high.y};
      for (int j = 0; j < 4 && 8 * i < rows - row; ++j) atomicAdd(target + j, values[j]);
#endif
      target += 8 * stride;
    });
  }
}

// Two warps write zeros for a tile of keys, at the queries outside `seen`.
template <class T>
HEED_DEVICE void clear_outside(const Strided& matrix, const Pattern& pattern, int b, int h, Span seen,
                               int first_key, int warp) {
  const int key = first_key + lane() % 16 * kPack;
  for (int query = 2 * warp + lane() / 16; key < pattern.keys; query += 4) {
    if (seen.holds(query)) query += seen.size();
    if (query >= pattern.queries) break;
    __stcs(reinterpret_cast<uint4*>(matrix.at<T>(matrix.offset(b, h, query) + key)), {});
  }
}

}  // namespace heed::hopper
