// What the portable kernels share: their shapes, their walk over tiles, and matmuls in 16 bits or in fp32.
#pragma once

#include "kernels/attention/softmax/tiles.cuh"

namespace heed::flash {

template <class T>
inline constexpr bool kIsFp32 = std::is_same_v<T, float>;

template <int width, int warp_rows, int warps, int columns, int resident>
struct TileShape {
  static constexpr int kWidth = width;  // head sizes are padded to it
  static constexpr int kWarpRows = warp_rows;
  static constexpr int kRows = warp_rows * warps;  // that a block owns
  static constexpr int kColumns = columns;         // that it takes at a time
  static constexpr int kBlock = 32 * warps;
  static constexpr int kResident = resident;  // blocks that a multiprocessor should hold
  static constexpr bool kHolds = false, kIsLean = false;
  static constexpr int kSharers = 1, kMostStep = 64;
};

// A shape whose warps hold their own rows of q, or in backward of v, in registers. In backward `sharers`
// warps may own the same keys, each with a part of the features.
template <class S, int sharers = 1, int step = 64>
struct Holding : S {
  static constexpr bool kHolds = true;
  static constexpr int kSharers = sharers, kBlock = S::kBlock * sharers, kMostStep = step;
};

// A shape for calls with no bias, mask, dropout or softcap, whose code would cost registers and branches.
template <class S>
struct Lean : S {
  static constexpr bool kIsLean = true;
};

// Calls attempt(S) on each shape that suits the call, until one returns that it fits in shared memory.
template <class... Shapes, class Attempt>
void with_first_fit(const Problem& p, const Attempt& attempt) {
  const bool is_lean = !p.bias.has_pairs() && !p.bias.has_distances() && !p.dropout && !p.softcap;
  const int dim = std::max(p.dim, p.value_dim);
  if (!((dim <= Shapes::kWidth && (is_lean || !Shapes::kIsLean) && attempt(Shapes())) || ...))
    throw Error("attention: no tile fits in shared memory; set HEED_ATTENTION=plain");
}

// The tiles that a block visits: those on its mask's list, or without a mask all that cover a span.
template <class S>
struct TileWalk {
  struct Tile {
    int first;  // query or key
    bool is_mixed;
  };

  const uint16_t* entries = nullptr;
  int begin, count;

  HEED_DEVICE TileWalk(Span span, const TileLists& lists, int64_t b, int h, int own_tile)
      : begin(span.begin), count(span.is_empty() ? 0 : (span.size() - 1) / S::kColumns + 1) {
    if (S::kIsLean || !lists) return;
    const int index = lists.index(b, h, own_tile);
    entries = lists.entries_of(index);
    count = lists.counts[index];
  }

  HEED_DEVICE Tile operator[](int i) const {
    if (S::kIsLean || entries == nullptr || i >= count) return {begin + i * S::kColumns, false};
    const int entry = __ldg(entries + i);
    return {entry % TileLists::kMixed * S::kColumns, entry >= TileLists::kMixed};
  }
};

// Scores::apply_softcap(), whose tanh is too rough for fp32.
template <class T, int kRows, int kColumns, bool kByKeys>
HEED_DEVICE void apply_softcap(Scores<T, kRows, kColumns, kByKeys>& scores) {
  if constexpr (kIsFp32<T>) {
    const float factor = scores.unit * scores.p.softcap.inverse;
    scores.for_each([&](float& value, int, int) {
      value *= factor;
      // The series avoids the other form's cancellation near 0.
      const float square = value * value;
      value = square < 0.04F
                  ? value + value * square * (-1.0F / 3 + square * (2.0F / 15 - square * (17.0F / 315)))
                  : 1 - __fdividef(2, 1 + power_of_two(value * (2 * kLog2E)));
    });
    scores.unit = scores.p.softcap.cap;
  } else {
    scores.apply_softcap();
  }
}

// A warp's matmuls in 16 bits. Factors come as functions of (16 rows or columns, step along the depth).
template <class T>
struct Matmuls {
  static constexpr int kStep = 16;  // a fragment's depth

  template <int kDepth, class Sums, class Left, class Right>
  HEED_DEVICE void add(Sums& sums, const Left& left, const Right& right) const {
    sums.template add_matmul<kDepth>(left, right);
  }

  // Weights, from registers or from shared memory, and the rows that they are to multiply.
  template <int kRows, int kColumns>
  HEED_DEVICE static Fragment weights(const WarpTile<T, kRows, kColumns>& x, int r, int step) {
    return x.fragment(r, step);
  }
  template <class Tile>
  HEED_DEVICE static Fragment stored_weights(const Tile& x, int row, int column) {
    return x.template load<Order::down>(row, column);
  }
  template <class Tile>
  HEED_DEVICE static Fragment weighted(const Tile& y, int row, int column) {
    return y.template load<Order::down, true>(row, column);
  }
};

// The same in fp32, as three tf32 products (3xTF32), or as one. Weights and the rows that they multiply both
// take their depth in the order 0, 2, 4, 6, 1, 3, 5, 7, in which a lane holds a matmul's results.
template <>
struct Matmuls<float> {
  static constexpr int kStep = 8;

  bool is_tf32 = numerics().tf32;

  template <int kDepth, class Sums, class Left, class Right>
  HEED_DEVICE void add(Sums& sums, const Left& left, const Right& right) const {
    is_tf32 ? add_products<1, kDepth>(sums, left, right) : add_products<3, kDepth>(sums, left, right);
  }

  template <int kRows, int kColumns>
  HEED_DEVICE static Fragment weights(const WarpTile<float, kRows, kColumns>& x, int r, int step) {
    const float(&four)[4] = x.block[r][step];
    return bits_of(four[0], four[2], four[1], four[3]);
  }
  template <class Tile>
  HEED_DEVICE static Fragment stored_weights(const Tile& x, int row, int column) {
    const auto pair = [&](int down) {
      return reinterpret_cast<const float2&>(x.at[row + down + lane() / 4][column + lane() % 4 * 2]);
    };
    const float2 top = pair(0), bottom = pair(8);
    return bits_of(top.x, bottom.x, top.y, bottom.y);
  }
  template <class Tile>
  HEED_DEVICE static Fragment weighted(const Tile& y, int row, int column) {
    const auto at = [&](int down, int across) {
      return y.at[row + down + lane() % 4 * 2][column + across + lane() / 4];
    };
    return bits_of(at(0, 0), at(1, 0), at(0, 8), at(1, 8));
  }

 private:
  HEED_DEVICE static Fragment bits_of(float a, float b, float c, float d) {
    return {__float_as_uint(a), __float_as_uint(b), __float_as_uint(c), __float_as_uint(d)};
  }

  // Tensor cores ignore the last 13 bits of a factor, which `low` makes up for.
  template <int kProducts>
  struct Split {
    Fragment high, low;

    HEED_DEVICE void set(const Fragment& x) {
      high = x;
      unrolled<4>([&](int i) {
        const float value = __uint_as_float(x.quarter[i]);
        if constexpr (kProducts == 1) {
          high.quarter[i] = __float_as_uint(value * (1 + 0.72F * 0x1p-11F));  // half a last place, on average
        } else {
          low.quarter[i] = __float_as_uint(value - __uint_as_float(x.quarter[i] & 0xffffe000U));
        }
      });
    }
  };

  HEED_DEVICE static void multiply(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
    mma_tf32(sum, {a.quarter[0], a.quarter[1], a.quarter[2], a.quarter[3]},
             {b.quarter[2 * half], b.quarter[2 * half + 1]});
  }

  // Tensor cores also round their sums towards 0, which over a long sequence would exceed fp32's bound. So
  // they sum only a depth of 16, and ordinary additions do the rest.
  template <int kProducts, int kDepth, int kRows, int kColumns, class Left, class Right>
  HEED_DEVICE static void add_products(WarpTile<float, kRows, kColumns>& sums, const Left& left,
                                       const Right& right) {
    unrolled<kDepth / 16>([&](int pair) {
      Split<kProducts> a[kRows / 16][2], b[2];
      unrolled<kRows / 8>([&](int i) { a[i / 2][i % 2].set(left(i / 2, 2 * pair + i % 2)); });
      unrolled<kColumns / 16>([&](int c) {
        unrolled<2>([&](int s) { b[s].set(right(c, 2 * pair + s)); });
        unrolled<kRows / 8>([&](int i) {
          const int r = i / 2, half = i % 2;
          float(&sum)[4] = sums.block[r][2 * c + half];
          if constexpr (kProducts == 1) {
            unrolled<2>([&](int s) { multiply(sum, a[r][s].high, b[s].high, half); });
          } else {
            float part[4] = {};
            unrolled<2>([&](int s) {
              multiply(part, a[r][s].low, b[s].high, half);
              multiply(part, a[r][s].high, b[s].low, half);
            });
            unrolled<2>([&](int s) { multiply(part, a[r][s].high, b[s].high, half); });
            unrolled<4>([&](int e) { sum[e] += part[e]; });
          }
        });
      });
    });
  }
};

// kDepth features of a warp's own rows, as a left factor: in registers if kHolds, and else where they lie.
template <class T, int kRows, int kDepth, bool kHolds>
struct OwnRows {
  static constexpr int kStep = Matmuls<T>::kStep;

  Fragment held[kRows / 16][kHolds ? kDepth / kStep : 1];

  template <class Tile>
  HEED_DEVICE void hold(const Tile& x, int row, int feature) {
    unrolled<kRows / 16>([&](int r) {
      unrolled<kDepth / kStep>([&](int step) {
        held[r][step] = x.template load<Order::down>(row + 16 * r, feature + kStep * step);
      });
    });
  }

  // Adds their dot products with y's rows from y_row on.
  template <class Sums, class Tile, class Other>
  HEED_DEVICE void add_dots(const Matmuls<T>& matmuls, Sums& sums, const Tile& x, int row, const Other& y,
                            int y_row, int feature) const {
    matmuls.template add<kDepth>(
        sums,
        [&](int r, int step) {
          return kHolds ? held[r][step] : x.template load<Order::down>(row + 16 * r, feature + kStep * step);
        },
        [&](int c, int step) {
          return y.template load<Order::across>(y_row + 16 * c, feature + kStep * step);
        });
  }
};

// Adds weights · y, for the part of y whose corner is (row, column).
template <int kDepth, class T, class Sums, class Weights, class Tile>
HEED_DEVICE void add_weighted(const Matmuls<T>& matmuls, Sums& sums, const Weights& weights, const Tile& y,
                              int row, int column) {
  matmuls.template add<kDepth>(sums, weights, [&](int c, int step) {
    return matmuls.weighted(y, row + Matmuls<T>::kStep * step, column + 16 * c);
  });
}

// WarpTile::write(). In fp32 four lanes fill a sector, so nothing is staged.
template <class T, int kRows, int kColumns, class Tile>
HEED_DEVICE void write_rows(WarpTile<T, kRows, kColumns>& x, const Strided& to, int64_t offset, int rows,
                            int columns, Tile& stage, int stage_row, int stage_column) {
  if constexpr (kIsFp32<T>) {
    const bool has_pairs = to.has_aligned_rows(8) && columns % 2 == 0;
    unrolled<kRows / 8>([&](int i) {
      float* out = to.at<float>(offset + to.offset(0, 0, x.row(i)));
      if (x.row(i) >= rows) return;
      if (has_pairs) {
        unrolled<kColumns / 8>([&](int c) {
          if (x.column(2 * c) < columns)
            reinterpret_cast<float2&>(out[x.column(2 * c)]) = {x(i, 2 * c), x(i, 2 * c + 1)};
        });
      } else {
        unrolled<kColumns / 4>([&](int j) {
          if (x.column(j) < columns) out[x.column(j) * to.stride[3]] = x(i, j);
        });
      }
    });
  } else {
    x.write(to, offset, rows, columns, stage, stage_row, stage_column);
  }
}

}  // namespace heed::flash
