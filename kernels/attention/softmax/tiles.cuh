// What flash's GPU kernels share. A block owns some rows, queries or keys, and walks over tiles of the
// others. The steps from a tensor-core matmul to masked, biased scores are the same either way.
#pragma once

#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/softmax/mask_tiles.h"
#include "kernels/attention/softmax/problem.h"
#include "kernels/attention/softmax/splits.h"
#include "kernels/attention/softmax/tiers.h"
#include "kernels/attention/strided.cuh"

namespace heed::flash {

// What each of a block's rows sees. It lives in shared memory.
template <int kRows, bool kByKeys>
struct RowSpans {
  Span of[kRows];
  int live;  // rows that exist, and are not past key_lengths

  // The whole block calls it, once the last walk's readers are done.
  __device__ __forceinline__ void find(const Pattern& pattern, int64_t b, int first) {
    const int count = std::clamp((kByKeys ? pattern.key_count(b) : pattern.queries) - first, 0, kRows);
    if (const int i = threadIdx.x; i < kRows) {
      of[i] = i >= count ? Span{0, 0}
              : kByKeys  ? pattern.queries_of(b, first + i)
                         : pattern.keys_of(b, first + i);
    }
    if (threadIdx.x == 0) live = count;
    __syncthreads();
  }

  __device__ __forceinline__ Reach reach(int first = 0, int count = kRows) const {
    if (first >= live) return {{0, 0}, {0, 0}};
    Reach result(of[first], of[min(first + count, live) - 1]);
    // The results of a query that does not exist are dropped, but such a key would add to dq.
    if (kByKeys && first + count > live) result.all = {0, 0};
    return result;
  }
};

// A RowTerms for each query, as fp32 [B · H · M, 2]. See kFewKeys.
Tensor find_row_terms(const Problem& p, const Gradients& g, bool has_few_keys);

HEED_DEVICE float dot_of(const Pack& x, const Pack& y) {
  float dot = 0;
  unrolled<kPack>([&](int i) { dot += x[i] * y[i]; });
  return dot;
}

HEED_DEVICE TableEnds sum_over_warp(TableEnds ends) {
  for (int lanes = 16; lanes > 0; lanes /= 2)
    ends = {ends.first + exchange(ends.first, lanes), ends.last + exchange(ends.last, lanes)};
  return ends;
}

// A bit for each of the 16 keys from `key`, a multiple of 16, that the mask shows to the query. What lies
// outside the mask is arbitrary.
HEED_DEVICE uint32_t mask_bits(const Problem& p, int64_t b, int h, int query, int key) {
  const Strided& mask = p.bias.mask;
  const uint8_t* from = mask.at<uint8_t>(mask.offset(b, h, min(query, p.pattern.queries - 1), key));
  const int count = p.pattern.keys - key;
  uint32_t bits = 0;
  if (count >= 16 && mask.stride[3] == 1 && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
    const uint4 bytes = __ldg(reinterpret_cast<const uint4*>(from));
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    // Each byte that is not 0 sets its top bit, and the product gathers those four.
    unrolled<4>([&](int i) {
      const uint32_t tops = (words[i] | ((words[i] & 0x7f7f7f7fU) + 0x7f7f7f7fU)) & 0x80808080U;
      bits |= tops * 0x00204081U >> 28 << 4 * i;
    });
  } else {
#pragma unroll 8
    for (int i = 0; i < 16; ++i) bits |= i < count && __ldg(from + i * mask.stride[3]) != 0 ? 1U << i : 0;
  }
  return bits;
}

// Whether the dense bias can pass through shared memory. Any other is read element by element.
HEED_HOST_DEVICE bool can_stage_bias(const Problem& p) {
  return p.bias.dense && p.bias.dense.dtype == p.q.dtype && p.q.dtype != DType::f32 &&
         p.bias.dense.has_aligned_rows();
}

// Blocks start in sections of a few heads, whose operands fit in the cache together. A section starts all
// its first tiles, then all its second ones: a causal walk's longest come first, and none is left for last.
struct BlockPlace {
  unsigned group, tile;

  HEED_DEVICE BlockPlace(unsigned groups, unsigned tiles) {
    constexpr unsigned kSection = 16;
    const unsigned first = blockIdx.x / tiles / kSection * kSection, size = min(groups - first, kSection);
    const unsigned within = blockIdx.x - first * tiles;
    group = first + within % size;
    tile = within / size;
  }
};

// A tile's biases in shared memory. `dense` comes last, so that it takes no room unless it is staged.
template <class T, int kQueries, int kKeys>
struct BiasTile {
  float diagonals[kQueries + kKeys];  // by key - query + kQueries - 1
  SharedTile<T, kQueries, kKeys> dense;

  static int64_t unused_bytes(const Problem& p) { return can_stage_bias(p) ? 0 : sizeof(dense); }

  // The distance on diagonal 0.
  HEED_DEVICE static int least_distance(const Problem& p, const TilePlace& at) {
    return at.keys.begin - p.pattern.position(at.queries.begin + kQueries - 1);
  }

  // -1 or 1 if the whole tile is past the table's first or last entry, and otherwise 0.
  HEED_DEVICE static int table_end(const Problem& p, const TilePlace& at) {
    const int least = least_distance(p, at);
    return least >= p.bias.radius ? 1 : least + kQueries + kKeys - 2 <= -p.bias.radius ? -1 : 0;
  }

  HEED_DEVICE static bool is_flat(const Problem& p, const TilePlace& at) {
    return !p.bias.slopes && table_end(p, at) != 0;
  }

  template <int kBlock>
  HEED_DEVICE void fill(const Problem& p, const TilePlace& at, bool is_staged) {
    if constexpr (sizeof(T) == 2) {
      const Strided& x = p.bias.dense;
      if (is_staged) {
        dense.template fill<kBlock>(x.at<T>(x.offset(at.b, at.h, at.queries.begin) + at.keys.begin),
                                    x.stride[2], at.queries.size(), at.keys.size());
      }
    }
    if (!p.bias.has_distances()) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < (is_flat(p, at) ? 1 : kQueries + kKeys); i += kBlock) {
      diagonals[i] = p.bias.of_distance(at.h, least_distance(p, at) + i);
    }
  }
};

// A warp's part of a tile of scores, from (first_row, first_column) on. A score times log2(e) is
// value · unit + shift, so that a scale and a constant bias cost no instruction of their own.
template <class T, int kRows, int kColumns, bool kByKeys>
struct Scores : WarpTile<T, kRows, kColumns> {
  using Base = WarpTile<T, kRows, kColumns>;

  const Problem& p;
  const TilePlace& at;
  int first_row, first_column;
  float unit;
  float shift = 0;

  HEED_DEVICE Scores(const Problem& problem, const TilePlace& place, int row, int column)
      : p(problem), at(place), first_row(row), first_column(column), unit(p.scale) {}

  // Within the tile.
  HEED_DEVICE int query(int i, int j) const {
    return kByKeys ? first_column + Base::column(j) : first_row + Base::row(i);
  }
  HEED_DEVICE int key(int i, int j) const {
    return kByKeys ? first_row + Base::row(i) : first_column + Base::column(j);
  }
  HEED_DEVICE int column_origin() const { return (kByKeys ? at.queries : at.keys).begin + first_column; }
  HEED_DEVICE Span columns() const { return {column_origin(), column_origin() + kColumns}; }

  // Comes between the matmul and any bias or mask. It leaves tanh's values, from which the slopes follow.
  HEED_DEVICE void apply_softcap() {
    const float factor = unit * p.softcap.inverse;
    this->for_each([&](float& value, int, int) { value = rough_tanh(value * factor); });
    unit = p.softcap.cap;
  }

  // The mask's bits for these scores, spread over the warp: a word for each 16 rows and 64 columns. It needs
  // only `at`'s b, h and beginnings, and not the scores, so it can run beside their matmul.
  struct MaskBits {
    uint32_t words[kRows / 16][(kColumns + 63) / 64];
  };
  HEED_DEVICE MaskBits read_mask() const {
    MaskBits bits;
    unrolled<kRows / 16>([&](int r) {
      unrolled<(kColumns + 63) / 64>([&](int c) {
        const int row = (kByKeys ? at.keys : at.queries).begin + first_row + 16 * r,
                  column = column_origin() + 64 * c;
        const auto half = [&](int second) {
          return kByKeys ? mask_bits(p, at.b, at.h, column + 2 * lane() + second, row)
                         : mask_bits(p, at.b, at.h, row + lane() / 4 + 8 * second, column + lane() % 4 * 16);
        };
        const uint32_t first = half(0);
        bits.words[r][c] = first | (p.bias.mask.stride[2] == 0 ? first : half(1)) << 16;
      });
    });
    return bits;
  }

  HEED_DEVICE void hide_masked(const MaskBits& bits) {
    constexpr int kShared = kByKeys ? 8 : 16;  // columns for which a lane needs the same word
    unrolled<kRows / 16>([&](int r) {
      unrolled<kColumns / kShared>([&](int c) {
        const uint32_t own = bits.words[r][c * kShared / 64];
        const uint32_t word = kByKeys ? __shfl_sync(~0U, own, c % 8 * 4 + lane() % 4) >> lane() / 4
                                      : __shfl_sync(~0U, own, c % 4, 4) >> lane() % 4 * 2;
        unrolled<kShared / 2>([&](int e) {
          const int i = e % 2, j = e / 2;
          if ((word >> (kByKeys ? 16 * j + 8 * i : 16 * i + j / 2 * 8 + j % 2) & 1) == 0)
            (*this)(2 * r + i, c * kShared / 4 + j) = -kInfinity;
        });
      });
    });
  }

  template <int kQueries, int kKeys>
  HEED_DEVICE void add_biases(const BiasTile<T, kQueries, kKeys>& tile, bool is_staged) {
    if (is_staged) {
      if constexpr (sizeof(T) == 2) add_staged(tile.dense);
    } else if (p.bias.dense) {
      p.bias.dense.dtype == DType::f32 ? add_dense<float>() : add_dense<T>();
    }
    if (p.bias.has_distances()) {
      if (tile.is_flat(p, at)) {
        shift = tile.diagonals[0] * kLog2E;
      } else {
        const float* first = &tile.diagonals[key(0, 0) - query(0, 0) + kQueries - 1];
        add([&](int i, int j) { return first[(kByKeys ? -1 : 1) * (j / 2 * 8 + j % 2 - 8 * i)]; });
      }
    }
    unit *= kLog2E;
  }

  // Hides what the rows' spans leave out.
  HEED_DEVICE void hide(const Span* spans) {
    hide_outside([&](int i) { return spans[first_row + Base::row(i)]; });
  }

  template <class SpanOfRow>
  HEED_DEVICE void hide_outside(const SpanOfRow& span_of) {
    const auto before = [&](int index) {  // a bit for each of this lane's columns that is
      const int ahead = max(0, min(index - column_origin() - Base::column(0), kColumns));
      return __funnelshift_lc(~0U, 0, ahead / 8 * 2 + min(ahead % 8, 2));
    };
    unrolled<Base::kOwnRows>([&](int i) {
      const Span span = span_of(i);
      const uint32_t seen = before(span.end) & ~before(span.begin);
      unrolled<Base::kOwnColumns>([&](int j) {
        if ((seen >> j & 1) == 0) (*this)(i, j) = -kInfinity;
      });
    });
  }

  // Calls body(r, c, kept) for each fragment, with WeightDropout's bits shifted as if this lane's rows had
  // the slots 0 and 2. Lanes 4 apart need the same draws, so each makes every other one.
  template <class Body>
  HEED_DEVICE void for_each_draw(const WeightDropout& dropout, const Body& body) const {
    constexpr int kTogether = kColumns >= 32 ? 2 : 1;
    const int odd = lane() / 4 % 2;
    const int row_patch = ((kByKeys ? at.keys : at.queries).begin + first_row) / 4 + lane() / 8;
    const int column_patch = column_origin() / 4 + lane() % 4 + (kTogether - 1) * 4 * odd;
    unrolled<kRows / 16>([&](int r) {
      unrolled<kColumns / 16 / kTogether>([&](int pair) {
        const int down = row_patch + 4 * r, across = column_patch + 4 * kTogether * pair;
        const uint32_t own = dropout.kept(at.b, at.h, kByKeys ? across : down, kByKeys ? down : across);
        const uint32_t other = kTogether == 2 ? __shfl_xor_sync(~0U, own, 4) : own;
        unrolled<kTogether>([&](int c) {
          body(r, kTogether * pair + c, (c == odd ? own : other) >> (kByKeys ? 8 * odd : odd));
        });
      });
    });
  }

  template <class Term>
  HEED_DEVICE void add(const Term& term) {
    this->for_each([&](float& value, int i, int j) { value = fmaf(value, unit, term(i, j)); });
    unit = 1;
  }

  template <class Tile>
  HEED_DEVICE void add_staged(const Tile& tile) {
    unrolled<kRows / 16>([&](int r) {
      unrolled<kColumns / 16>([&](int c) {
        const int row = first_row + 16 * r, column = first_column + 16 * c;
        const Fragment f = kByKeys ? tile.template load<Order::across, true>(column, row)
                                   : tile.template load<Order::down>(row, column);
        unrolled<4>([&](int e) {
          const float2 terms = unpack_pair<T>(f.quarter[e]);
          float* pair = &this->block[r][2 * c + e / 2][e % 2 * 2];
          pair[0] = fmaf(pair[0], unit, terms.x);
          pair[1] = fmaf(pair[1], unit, terms.y);
        });
      });
    });
    unit = 1;
  }

 private:
  template <class Element>
  HEED_DEVICE void add_dense() {
    const auto bias = elements_of<Element>(p.bias.dense);
    add([&](int i, int j) { return static_cast<float>(bias(i, j)); });
  }

  // Reads x, a [B, H, M, N], at (i, j). Past the tile's end it repeats the last element.
  template <class Element>
  HEED_DEVICE auto elements_of(const Strided& x) const {
    const Element* corner = x.at<Element>(x.offset(at.b, at.h, at.queries.begin, at.keys.begin));
    return [this, corner, &x](int i, int j) {
      return corner[x.offset(0, 0, min(query(i, j), at.queries.size() - 1),
                             min(key(i, j), at.keys.size() - 1))];
    };
  }
};

// Moves a row's bits to the bytes' signs, from where one permutation spreads two of them over a pair of
// weights.
HEED_DEVICE void drop(Fragment& weights, uint32_t kept) {
  unrolled<4>([&](int i) {
    uint32_t mask;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(mask) : "r"(kept << (7 - i % 2 * 2)), "r"(i < 2 ? 0x9988 : 0xbbaa));
    weights.quarter[i] &= mask;
  });
}

}  // namespace heed::flash
