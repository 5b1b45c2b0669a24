// A warp's two matmuls, rows · columnsᵀ and weights · columns, on tokens anywhere in shared memory. A
// token's slot there holds its part of one or two tensors, then 16 bytes that prevent bank conflicts.
#pragma once

#include "kernels/attention/neighborhood/plan.h"
#include "kernels/attention/neighborhood/problem.h"
#include "kernels/attention/strided.cuh"
#include "kernels/gpu/mma.cuh"

namespace heed::neighborhood {

inline constexpr uint32_t kTf32Bits = 0xffffe000;

struct SlotLayout {
  int bytes;
  int widths[2];  // of the two parts, in floats
  // kTf32Bits if FloatMatmuls splits, or 0. The compiler drops a constant mask, and then moves each factor
  // to the register where the mask would have put it.
  uint32_t high_bits;
};

// Where a warp finds its operands, in bytes from `memory` on.
struct Operands {
  const SlotLayout& layout;
  char* memory;
  int rows;        // they have consecutive slots
  int column = 0;  // each lane knows the slot of one of a step's columns

  HEED_DEVICE int slot_of_column(int c) const { return __shfl_sync(~0U, column, c); }
};

inline constexpr int64_t kNoRow = INT64_MIN;  // in place of an offset

// Tokens that some neighbouring lanes copy together, one after the other.
struct TokenRun {
  int slot;
  int64_t offset;
  int count = 1, slot_step = 0;
  int64_t offset_step = 0;
};

// On tensor cores, for bf16 or fp16 in aligned rows. Each lane gives ldmatrix the address of its own token,
// so the columns need no order.
template <class T, int kWidth>
struct HalfMatmuls : Operands {
  using Element = T;
  using Scores = WarpTile<T, kTileRows, kStepColumns>;
  using Sums = WarpTile<T, kTileRows, kWidth>;
  static constexpr int kSlice = kWidth;                 // features of the result that a block computes
  static constexpr int kCopiers = kWidth > 32 ? 8 : 4;  // lanes to a token of the halo
  static constexpr bool kHoldsRows = kWidth <= 64;      // in registers
  static constexpr bool kExists = kHasTensorCores<T>;
  static int part_bytes(int) { return kPartBytes; }

  HEED_DEVICE explicit HalfMatmuls(const Operands& operands) : Operands(operands) {}

  template <int kLanes>
  HEED_DEVICE void fetch(unsigned thread, int part, const GridTokens& x, const TokenRun& run) const {
    const int feature = thread % kLanes * kPack;
    char* to = memory + run.slot + part * kPartBytes + feature * sizeof(T);
    const T* from = x.at<T>(run.offset + feature);
#pragma unroll 4
    for (int n = 0; n < run.count; ++n, to += run.slot_step, from += run.offset_step) {
      unrolled<kWidth / kPack / kLanes>([&](int i) {
        const int ahead = i * kLanes * kPack;
        copy_async<16>(reinterpret_cast<T*>(to) + ahead, from + ahead,
                       max(0, min(x.width - feature - ahead, kPack)));
      });
    }
  }

  // Each half of the warp takes half of the features of a token in x and in y.
  HEED_DEVICE static float half_of_dot(const GridTokens& x, int64_t in_x, const GridTokens& y, int64_t in_y) {
    float dot = 0;
    const auto add = [&](const Stored<T>& a, const Stored<T>& b) {
      unrolled<kPack / 2>([&](int e) {
        const auto pair = [&](const Stored<T>& of) {
          return unpack_pair<T>(reinterpret_cast<const uint32_t*>(&of)[e]);
        };
        dot = fmaf(pair(a).x, pair(b).x, fmaf(pair(a).y, pair(b).y, dot));
      });
    };
    const int first = lane() / 16 * kPack;
    const T *of_x = x.at<T>(in_x + first), *of_y = y.at<T>(in_y + first);
    if (x.width == kWidth) {  // All loads then start before the first is needed.
      uint4 packs[kWidth / 16][2];
      unrolled<kWidth / 16>([&](int n) {
        packs[n][0] = reinterpret_cast<const uint4*>(of_x)[2 * n];
        packs[n][1] = reinterpret_cast<const uint4*>(of_y)[2 * n];
      });
      unrolled<kWidth / 16>([&](int n) {
        add(reinterpret_cast<Stored<T>&>(packs[n][0]), reinterpret_cast<Stored<T>&>(packs[n][1]));
      });
    } else {
#pragma unroll 1
      for (int done = 0; first + done < x.width; done += 16)
        add(heed::fetch(of_x + done, x.width - first - done),
            heed::fetch(of_y + done, x.width - first - done));
    }
    return dot;
  }

  // Follows the rows' arrival.
  HEED_DEVICE void hold_rows(int part) {
    if constexpr (kHoldsRows)
      unrolled<kWidth / 16>([&](int step) { held_[part][step] = row_fragment(part, step); });
  }

  // The columns' slots for find_dots, where two lanes share a column.
  HEED_DEVICE void take_column(int slot) {
    column = slot;
    unrolled<2>([&](int c) {
      across_[c] = slot_of_column(16 * c + lane() % 8 + lane() / 16 * 8) + (lane() & 8) * 2;
    });
  }

  HEED_DEVICE void find_dots(Scores& scores, int part) const {
    scores.template add_matmul<kWidth>(
        [&](int, int step) { return kHoldsRows ? held_[part][step] : row_fragment(part, step); },
        [&](int c, int step) { return load<false>(across_[c] + part * kPartBytes + 32 * step); });
  }

  HEED_DEVICE void add_weighted(Sums& sums, Scores& weights, int part) const {
    const Fragment left[2] = {weights.fragment(0, 0), weights.fragment(0, 1)};
    unrolled<kWidth / kPack>([&](int f) {
      const Fragment right = load<true>(column + part * kPartBytes + 16 * f);
      unrolled<2>(
          [&](int c) { mma<T>(sums.block[0][f], left[c], right.quarter[2 * c], right.quarter[2 * c + 1]); });
    });
  }

  // offsets[i] is where this lane's i-th row goes. The rows' slots are overwritten.
  HEED_DEVICE void write(const GridTokens& x, Sums& sums, const int64_t (&offsets)[2]) const {
    Tile& stage = *reinterpret_cast<Tile*>(memory + rows);
    __syncwarp();
    unrolled<kWidth / 16>([&](int c) { stage.store(0, 16 * c, sums.fragment(0, c)); });
    __syncwarp();
    const bool is_whole = x.width == kWidth && x.is_aligned;
    unrolled<2>([&](int i) {
      if (offsets[i] == kNoRow) return;
      const T* from = stage.at[Sums::row(i)];
      T* to = x.at<T>(offsets[i]);
      if (is_whole) {
        unrolled<kWidth / 32>([&](int n) {
          reinterpret_cast<uint4*>(to)[4 * n + lane() % 4] =
              reinterpret_cast<const uint4*>(from)[4 * n + lane() % 4];
        });
        return;
      }
#pragma unroll 1
      for (int first = lane() % 4 * kPack; first < x.width; first += 32) {
        if (x.stride[3] == 1 && is_whole_pack(to + first, x.width - first)) {
          *reinterpret_cast<uint4*>(to + first) = *reinterpret_cast<const uint4*>(from + first);
          continue;
        }
#pragma unroll 1
        for (int e = first; e < min(x.width, first + kPack); ++e) to[e * x.stride[3]] = from[e];
      }
    });
  }

 private:
  using Tile = SharedTile<T, kTileRows, 2 * kWidth>;
  static constexpr int kPartBytes = kWidth * sizeof(T);

  template <bool kTransposed>
  HEED_DEVICE Fragment load(int place) const {
    return ldmatrix<kTransposed>(shared_address(memory) + place);
  }
  HEED_DEVICE Fragment row_fragment(int part, int step) const {
    return reinterpret_cast<Tile*>(memory + rows)->template load<Order::down>(0, part * kWidth + 16 * step);
  }

  Fragment held_[2][kWidth / 16];
  int across_[2];
};

template <class Use>
HEED_DEVICE void with_element(DType dtype, const Use& use) {
  dtype == DType::f32 ? use(0.0F) : dtype == DType::f16 ? use(Float16()) : use(BFloat16());
}

// In fp32, for any dtype, strides and head size. With `splits` each operand is the sum of two tf32 numbers,
// and three matmuls on tensor cores (3xTF32) give all but the last few bits. Otherwise it uses FMAs.
template <int kWidth>
struct FloatMatmuls : Operands {
  using Element = float;
  static constexpr int kSlice = kWidth;  // 32 takes no larger head
  static constexpr int kCopiers = 8;
  using Scores = WarpTile<float, kTileRows, kStepColumns>;
  using Sums = WarpTile<float, kTileRows, kSlice>;
  static constexpr bool kHoldsRows = false, kExists = true;
  static int part_bytes(int width) { return static_cast<int>(round_up(width, 32) * sizeof(float)); }

  HEED_DEVICE explicit FloatMatmuls(const Operands& operands) : Operands(operands) {}

  template <int kLanes>
  HEED_DEVICE void fetch(unsigned thread, int part, const GridTokens& x, const TokenRun& run) const {
    const bool is_plain = x.dtype == DType::f32 && x.is_aligned;
#pragma unroll 1
    for (int feature = thread % kLanes * 4; feature < width(part); feature += 4 * kLanes) {
      const int count = max(0, min(x.width - feature, 4));
      int64_t offset = run.offset + feature * x.stride[3];
      float* to = features(run.slot, part) + feature;
      if (kArch >= 80 && is_plain) {
#pragma unroll 4
        for (int n = 0; n < run.count; ++n, to += run.slot_step / 4, offset += run.offset_step)
          copy_async<16>(to, x.at<float>(offset), count);
        continue;
      }
#pragma unroll 1
      for (int n = 0; n < run.count; ++n, to += run.slot_step / 4, offset += run.offset_step) {
        with_element(x.dtype, [&]<class T>(T) {
          const auto at = [&](int e) {
            return e < count ? static_cast<float>(*x.at<T>(offset + e * x.stride[3])) : 0;
          };
          *reinterpret_cast<float4*>(to) = {at(0), at(1), at(2), at(3)};
        });
      }
    }
  }

  HEED_DEVICE static float half_of_dot(const GridTokens& x, int64_t in_x, const GridTokens& y, int64_t in_y) {
    float dot = 0;
#pragma unroll 1
    for (int start = lane() / 16 * 2 * kPack; start < x.width; start += 32) {
      Pack of_x[2], of_y[2];
      unrolled<2>([&](int n) {
        const int feature = start + n * kPack;
        load(of_x[n], x, in_x + feature * x.stride[3], x.width - feature);
        load(of_y[n], y, in_y + feature * y.stride[3], x.width - feature);
      });
      unrolled<2 * kPack>([&](int n) { dot += of_x[n / kPack][n % kPack] * of_y[n / kPack][n % kPack]; });
    }
    return dot;
  }

  HEED_DEVICE void hold_rows(int) {}
  HEED_DEVICE void take_column(int slot) { column = slot; }

  // A sum's terms may come in any order, so a lane reads consecutive features where mma expects every fourth.
  HEED_DEVICE void find_dots(Scores& scores, int part) const {
    const float* own[2] = {features(rows + Scores::row(0) * layout.bytes, part),
                           features(rows + Scores::row(1) * layout.bytes, part)};
    if (splits()) {
#pragma unroll 1
      for (int done = 0; done < width(part); done += 32) {
        const int start = done + lane() % 4 * kPack;
        const float4 upper[2] = {four(own[0] + start), four(own[0] + start + 4)},
                     lower[2] = {four(own[1] + start), four(own[1] + start + 4)};
        unrolled<kStepColumns / 8>([&](int c) {
          const float* from = features(slot_of_column(8 * c + lane() / 4), part) + start;
          float step[4] = {};
          unrolled<2>([&](int half) {
            const float4 a = upper[half], b = lower[half], other = four(from + 4 * half);
            split_mma(step, {a.x, b.x, a.y, b.y}, other.x, other.y);
            split_mma(step, {a.z, b.z, a.w, b.w}, other.z, other.w);
          });
          unrolled<4>([&](int n) {
            scores.block[0][c][n] = kWidth == 32 ? step[n] : scores.block[0][c][n] + step[n];
          });
        });
      }
      return;
    }
#pragma unroll 1
    for (int d = 0; d < width(part); d += 4) {
      unrolled<Scores::kOwnColumns>([&](int j) {
        const float4 b = four(features(slot_of_column(Scores::column(j)), part) + d);
        unrolled<2>([&](int i) {
          const float4 a = four(own[i] + d);
          scores(i, j) = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, scores(i, j)))));
        });
      });
    }
  }

  // Of each 32 features, a lane's sums hold eight consecutive ones: the e-th in block e % 4, at e / 4.
  HEED_DEVICE void add_weighted(Sums& sums, Scores& weights, int part) const {
    unrolled<kSlice / 32>([&](int f) {
      const int start = first_feature() + 32 * f;
      if (start >= width(part)) return;
      float step[4][4] = {};
      if (splits()) {
        unrolled<kStepColumns / 8>([&](int c) {
          const auto read = [&](int j) {
            return four(features(slot_of_column(Scores::column(j)), part) + start + lane() / 4 * 4);
          };
          const float4 even = read(2 * c), odd = read(2 * c + 1);
          const float4 left = {weights(0, 2 * c), weights(1, 2 * c), weights(0, 2 * c + 1),
                               weights(1, 2 * c + 1)};
          split_mma(step[0], left, even.x, odd.x);
          split_mma(step[1], left, even.y, odd.y);
          split_mma(step[2], left, even.z, odd.z);
          split_mma(step[3], left, even.w, odd.w);
        });
      } else {
#pragma unroll 1
        for (int owner = 0; owner < 4; ++owner) {
          weights.for_each([&](float value, int i, int j) {
            const float weight = __shfl_sync(~0U, value, lane() / 4 * 4 + owner);
            const float* from =
                features(slot_of_column(j / 2 * 8 + 2 * owner + j % 2), part) + start + lane() % 4 * kPack;
            unrolled<2>([&](int half) {
              const float4 x = four(from + 4 * half);
              const float terms[4] = {x.x, x.y, x.z, x.w};
              unrolled<4>([&](int e) { step[e][2 * i + half] += weight * terms[e]; });
            });
          });
        }
      }
      unrolled<16>([&](int n) { sums.block[0][4 * f + n / 4][n % 4] += step[n / 4][n % 4]; });
    });
  }

  HEED_DEVICE void write(const GridTokens& x, Sums& sums, const int64_t (&offsets)[2]) const {
#pragma unroll 1
    for (int n = 0; n < kSlice / 16; ++n) {
      const int i = n % 2, feature = first_feature() + n / 2 * 32 + lane() % 4 * kPack;
      if (feature >= x.width) return;
      Pack pack;
      unrolled<kPack>([&](int e) {
        const auto of_row = [&](const float(&block)[4]) { return i == 0 ? block[e / 4] : block[2 + e / 4]; };
        pack[e] = n < 2 ? of_row(sums.block[0][e % 4]) : of_row(sums.block[0][kSlice / 8 - 4 + e % 4]);
      });
      if (const int64_t offset = i == 0 ? offsets[0] : offsets[1]; offset != kNoRow)
        store(x, offset + feature * x.stride[3], pack, x.width - feature);
    }
  }

 private:
  HEED_DEVICE static int first_feature() { return kWidth == 32 ? 0 : blockIdx.y * kSlice; }
  HEED_DEVICE static float4 four(const float* from) { return *reinterpret_cast<const float4*>(from); }
  HEED_DEVICE bool splits() const { return kArch >= 80 && layout.high_bits != 0; }
  HEED_DEVICE int width(int part) const {
    return kWidth == 32 ? 32 : part == 0 ? layout.widths[0] : layout.widths[1];
  }
  HEED_DEVICE float* features(int slot, int part) const {
    return reinterpret_cast<float*>(memory + slot) + part * width(0);
  }

  // sum (16 × 8) += a (16 × 8) · b (8 × 8). Tensor cores round toward zero, which a long sum must not pile
  // up, so callers start each step from 0.
  HEED_DEVICE void split_mma(float (&sum)[4], float4 a, float b0, float b1) const {
    const auto piece = [&](float x, bool is_low) {
      const uint32_t high = __float_as_uint(x) & layout.high_bits;
      return is_low ? __float_as_uint(x - __uint_as_float(high)) : high;
    };
    unrolled<3>([&](int n) {
      mma_tf32(sum, {piece(a.x, n == 0), piece(a.y, n == 0), piece(a.z, n == 0), piece(a.w, n == 0)},
               {piece(b0, n == 1), piece(b1, n == 1)});
    });
  }
};

// Calls run(std::type_identity<Matmuls>) with the FloatMatmuls for heads of this size.
template <class Run>
void with_float_matmuls(int width, const Run& run) {
  width <= 32 ? run(std::type_identity<FloatMatmuls<32>>()) : run(std::type_identity<FloatMatmuls<64>>());
}

}  // namespace heed::neighborhood
