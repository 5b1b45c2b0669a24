// What backward's spare warps do with a tile of the scores' gradient in shared memory, whose rows are
// queries.
#pragma once

#include "kernels/attention/softmax/hopper.cuh"

namespace heed::flash {

inline constexpr int kBiasWarps = 3;

// Adds the eight elements at address_of(i), for each i of `range`. Shared memory answers late beside the
// matmuls, so it is asked for several at once.
template <class T, class Address>
HEED_DEVICE void add_eights(float (&sums)[8], Span range, const Address& address_of) {
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = range.begin; first < range.end; first += kAtOnce) {
    uint32_t words[kAtOnce][4] = {};
    unrolled<kAtOnce>([&](int n) {
      auto& [a, b, c, d] = words[n];
      if (first + n >= range.end) return;
      asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                   : "r"(address_of(first + n)));
    });
    unrolled<4 * kAtOnce>([&](int n) {
      const float2 pair = unpack_pair<T>(words[n / 4][n % 4]);
      sums[n % 4 * 2] += pair.x, sums[n % 4 * 2 + 1] += pair.y;
    });
  }
}

// Sums tiles along their diagonals into one head's table. The two ends take most, so they wait in registers.
struct TableSums {
  const Problem& p;
  const BiasGradient& d_bias;
  int head;
  TableEnds ends;

  // `corner` is the distance at the tile's first query and key.
  template <class T, int kQueries>
  HEED_DEVICE void add(const Tile<kQueries, kKeys>& tile, int corner, int worker) {
    constexpr int kWorkers = 32 * kBiasWarps;
    if (corner - kQueries + 1 >= p.bias.radius || corner + kKeys - 1 <= -p.bias.radius) {
      float sums[8] = {};
      add_eights<T>(sums, {0, (int{sizeof(tile)} / 16 - worker + kWorkers - 1) / kWorkers},
                    [&](int i) { return shared_address(&tile) + 16 * (i * kWorkers + worker); });
      return add(corner, sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7]);
    }
    // Eight lanes sum a diagonal of 8 × 8 blocks, a row each, and then trade to sum that block's diagonals.
    const int row = worker % 8;
    for (int diagonal = worker / 8 - kQueries / 8; diagonal < kKeys / 8; diagonal += kWorkers / 8) {
      float sums[8] = {}, above = 0, below = 0;
      add_eights<T>(sums, Span{0, kQueries / 8} & Span{-diagonal, kKeys / 8 - diagonal},
                    [&](int i) { return tile.address(8 * i + row, 8 * (i + diagonal)); });
      unrolled<8>([&](int column) {
        const float value = __shfl_sync(~0U, sums[column], (column - row) & 7, 8);
        above += column >= row ? value : 0;
        below += column >= row ? 0 : value;
      });
      // The next eight lanes have the rest of these distances, which spares atomics.
      const float rest = __shfl_down_sync(~0U, below, 8);
      add(corner + 8 * diagonal + row, lane() < 24 ? above + rest : above);
      if (lane() < 8) add(corner + 8 * diagonal + row - 8, below);
    }
  }

  HEED_DEVICE void finish() {
    if (!__any_sync(~0U, ends.first != 0 || ends.last != 0)) return;
    ends = sum_over_warp(ends);
    if (lane() < 2)
      d_bias.table_sum(p.bias, head, lane() == 0 ? -p.bias.radius : p.bias.radius)
          .add(lane() == 0 ? ends.first : ends.last);
  }

 private:
  HEED_DEVICE void add(int distance, float value) {
    if (distance <= -p.bias.radius) {
      ends.first += value;
    } else if (distance >= p.bias.radius) {
      ends.last += value;
    } else {
      d_bias.table_sum(p.bias, head, distance).add(value);
    }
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
#if CUDART_VERSION >= 12010  // Into an `if`, the compiler would move the loads, one by one.
      asm volatile(
          "{.reg .pred exists;\nsetp.lt.s32 exists, %5, %6;\n@exists red.global.add.v4.f32 [%0], "
          "{%1,%2,%3,%4};}" ::"l"(target),
          "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y), "r"(8 * i), "r"(rows - row));
#else
      if (8 * i < rows - row) atomic_add(reinterpret_cast<float4*>(target), {low.x, low.y, high.x, high.y});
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

}  // namespace heed::flash
