// Matmuls on tiles of 64 rows, of which each of a block's four warps owns 16, in any Arithmetic. 16-bit tiles
// are copied to shared memory. fp32 ones are read where they lie, so that every head size fits every GPU.
#pragma once

#include "kernels/attention/gated/problem.h"
#include "kernels/gpu/mma.cuh"

namespace heed::gated {

inline constexpr int kSide = Plan::kSide, kBlock = 128;

// A matrix in global memory, with contiguous rows. Past its edges it reads as 0 and takes no writes.
template <class T>
struct View {
  T* data;
  int64_t stride;
  int rows, columns;

  HEED_DEVICE View from(int row, int column) const {
    return {data + row * stride + column, stride, rows - row, columns - column};
  }
  HEED_DEVICE bool has(int row, int column) const { return row < rows && column < columns; }
  HEED_DEVICE T& operator()(int row, int column) const { return data[row * stride + column]; }
};

template <class T>
struct Half {
  using Element = T;
  using Operand = Fragment;
  static constexpr bool kExists = kHasTensorCores<T>;

  HEED_DEVICE static uint32_t pack(float low, float high) { return pack_pair<T>(low, high); }
  HEED_DEVICE static float2 unpack(uint32_t pair) { return unpack_pair<T>(pair); }
  HEED_DEVICE static void multiply(float (&sum)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
    mma<T>(sum, a, b0, b1);
  }
};

template <Arithmetic kArithmetic>
struct Single {
  using Element = float;
  struct Operand {
    float2 quarter[4];
  };
  static constexpr bool kExists = kArithmetic == Arithmetic::plain || kArch >= 80;

  HEED_DEVICE static float2 pack(float low, float high) { return {low, high}; }
  HEED_DEVICE static float2 unpack(float2 pair) { return pair; }

  // The product starts from 0: a tensor core truncates its sum, which would bias a state over many chunks.
  HEED_DEVICE static void multiply(float (&sum)[4], const Operand& a, float2 b0, float2 b1) {
    const float4 x = kArithmetic == Arithmetic::split ? split_product(a, b0, b1) : plain_product(a, b0, b1);
    sum[0] += x.x, sum[1] += x.y, sum[2] += x.z, sum[3] += x.w;
  }

 private:
  // High times high, and each low times the other's high.
  HEED_DEVICE static float4 split_product(const Operand& a, float2 b0, float2 b1) {
    const auto piece = [](float x, bool is_low) {
      const uint32_t high = __float_as_uint(x) & 0xffffe000;
      return is_low ? __float_as_uint(x - __uint_as_float(high)) : high;
    };
    float x[4] = {};
    unrolled<6>([&](int n) {
      const float2 top = a.quarter[n % 2 * 2], bottom = a.quarter[n % 2 * 2 + 1], b = n % 2 == 0 ? b0 : b1;
      const bool a_low = n / 2 == 0, b_low = n / 2 == 1;
      mma_tf32(x, {piece(top.x, a_low), piece(bottom.x, a_low), piece(top.y, a_low), piece(bottom.y, a_low)},
               {piece(b.x, b_low), piece(b.y, b_low)});
    });
    return {x[0], x[1], x[2], x[3]};
  }

  // What mma does, by shuffles. Four neighbouring lanes hold a row of a, and a column of b.
  __device__ __noinline__ static float4 plain_product(Operand a, float2 b0, float2 b1) {
    const auto of_lane = [](float2 pair, int source) {
      return float2{__shfl_sync(~0U, pair.x, source), __shfl_sync(~0U, pair.y, source)};
    };
    float x[4] = {};
    unrolled<8>([&](int n) {
      const int half = n / 4, row = lane() / 4 * 4 + n % 4, column = lane() % 4 * 8 + n % 4;
      const float2 b = half == 0 ? b0 : b1;
      const float2 rows[2] = {of_lane(a.quarter[2 * half], row), of_lane(a.quarter[2 * half + 1], row)};
      const float2 columns[2] = {of_lane(b, column), of_lane(b, column + 4)};
      unrolled<4>(
          [&](int i) { x[i] += rows[i / 2].x * columns[i % 2].x + rows[i / 2].y * columns[i % 2].y; });
    });
    return {x[0], x[1], x[2], x[3]};
  }
};

template <class M>
inline constexpr bool kIsHalf = sizeof(typename M::Element) == 2;

template <int kCount, bool kUnrolls, class Body>
HEED_DEVICE void repeat(const Body& body) {
#pragma unroll(kUnrolls ? kCount : 1)
  for (int i = 0; i < kCount; ++i) body(i);
}

// The part of a right operand that may be other than 0.
enum class Part { all, lower };

// A warp's 16 rows of fp32 sums. A left operand is anything with operand(step), these included.
template <class M, int kColumns = kSide>
struct Rows : WarpTile<typename M::Element, 16, kColumns> {
  static constexpr int kSteps = kColumns / 16;
  // All unrolled, the fp32 kernels would take minutes to compile. So they loop over a tile, and over a state,
  // which then lies in local memory.
  static constexpr bool kUnrolls = kIsHalf<M> || kColumns == kSide;

  template <class Body>
  HEED_DEVICE void for_each(const Body& body) {
    repeat<kColumns / 8, kUnrolls>(
        [&](int n) { unrolled<4>([&](int e) { body(this->block[0][n][e], e / 2, 2 * n + e % 2); }); });
  }

  HEED_DEVICE auto operand(int step) const {
    typename M::Operand f;
    unrolled<4>([&](int i) {
      const float(&four)[4] = this->block[0][2 * step + i / 2];
      f.quarter[i] = M::pack(four[i % 2 * 2], four[i % 2 * 2 + 1]);
    });
    return f;
  }

  // Calls body(value, the same element of `other`, i, j).
  template <class Left, class Body>
  HEED_DEVICE void with(const Left& other, const Body& body) {
    unrolled<kSteps>([&](int step) {
      const auto f = other.operand(step);
      unrolled<4>([&](int n) {
        const int i = n % 2, j = 4 * step + n / 2 * 2;
        const float2 pair = M::unpack(f.quarter[n]);
        body((*this)(i, j), pair.x, i, j), body((*this)(i, j + 1), pair.y, i, j + 1);
      });
    });
  }

  template <class Left>
  HEED_DEVICE static Rows of(const Left& other) {
    Rows rows;
    rows.with(other, [](float& x, float y, int, int) { x = y; });
    return rows;
  }

  // Adds left · rightᵀ.
  template <Part kPart = Part::all, class Left, class Tile>
  HEED_DEVICE void add_dots(const Left& left, const Tile& right) {
    add<kPart, false, Tile::kWidth / 16>(left, right);
  }

  // Adds left · right.
  template <Part kPart = Part::all, class Left, class Tile>
  HEED_DEVICE void add_product(const Left& left, const Tile& right) {
    add<kPart, true, kSide / 16>(left, right);
  }

 private:
  template <Part kPart, bool kIsProduct, int kDepthSteps, class Left, class Tile>
  HEED_DEVICE void add(const Left& left, const Tile& right) {
    constexpr Order kOrder = kIsProduct ? Order::down : Order::across;
    constexpr bool kIsOfTile = requires { left.tile; };
    repeat<kDepthSteps, kIsHalf<M> || (kDepthSteps <= 4 && !kIsOfTile)>([&](int step) {
      const auto a = left.operand(step);
      repeat<kSteps, kUnrolls>([&](int c) {
        const int row = 16 * (kIsProduct ? step : c), column = 16 * (kIsProduct ? c : step);
        if ((kPart == Part::lower && column > row) || !right.has(row, column)) return;
        const auto b = right.template load<kOrder, kIsProduct>(row, column);
        M::multiply(this->block[0][2 * c], a, b.quarter[0], b.quarter[1]);
        M::multiply(this->block[0][2 * c + 1], a, b.quarter[2], b.quarter[3]);
      });
    });
  }
};

// The whole block calls fill(), assign() and write(). The first two need await_copies() before a read.
template <class M, int kColumns = kSide>
class Tile {
 public:
  using T = typename M::Element;
  static constexpr int kWidth = kColumns;

  // Takes its room from `memory` on.
  HEED_DEVICE explicit Tile(char*& memory) : shared_(reinterpret_cast<Shared*>(memory)) {
    static_assert(!kIsHalf<M> || sizeof(Shared) == Plan::tile_bytes(kColumns));
    if constexpr (kIsHalf<M>) memory += sizeof(Shared);
  }

  HEED_DEVICE void fill(const View<T>& x) {
    view_ = x;
    if constexpr (kIsHalf<M>) shared_->template fill<kBlock>(x.data, x.stride, x.rows, x.columns);
  }

  // Takes each warp's rows. Without shared memory it keeps them in `spare`.
  HEED_DEVICE void assign(Rows<M, kColumns>& x, const View<T>& spare) {
    view_ = spare;
    put<false>(x, spare);
  }

  // Writes each warp's rows, or transposed its columns. The tile gathers them, and so loses its content.
  template <bool kTransposed = false>
  HEED_DEVICE void write(const View<T>& to, Rows<M, kColumns>& x) {
    if constexpr (kIsHalf<M>) __syncthreads();  // The tile has been read.
    put<kTransposed>(x, to);
    if constexpr (kIsHalf<M>) {
      __syncthreads();
      const int column = threadIdx.x % (kColumns / kPack) * kPack, count = min(to.columns - column, kPack);
#pragma unroll 1
      for (int row = threadIdx.x / (kColumns / kPack); row < min(to.rows, kSide);
           row += kBlock * kPack / kColumns) {
        const T* from = &shared_->at[row][column];
        if (is_whole_pack(&to(row, column), count)) {
          reinterpret_cast<uint4&>(to(row, column)) = *reinterpret_cast<const uint4*>(from);
        } else {
#pragma unroll 1
          for (int i = 0; i < count; ++i) to(row, column + i) = from[i];
        }
      }
    }
  }

  // The warp's 16 rows, or its 16 columns transposed, as a left operand.
  template <bool kTransposed>
  struct Own {
    const Tile& tile;

    HEED_DEVICE auto operand(int step) const {
      return kTransposed ? tile.template load<Order::across, true>(16 * step, first_own())
                         : tile.template load<Order::down, false>(first_own(), 16 * step);
    }
  };
  HEED_DEVICE Own<false> rows() const { return {*this}; }
  HEED_DEVICE Own<true> columns() const { return {*this}; }

  HEED_DEVICE bool has(int row, int column) const { return kIsHalf<M> || view_.has(row, column); }

  // As SharedTile::load.
  template <Order kOrder, bool kTransposed>
  HEED_DEVICE typename M::Operand load(int row, int column) const {
    if constexpr (kIsHalf<M>) {
      return shared_->template load<kOrder, kTransposed>(row, column);
    } else {
      const int eighth = lane() / 4, pair = lane() % 4 * 2;
      const View<T> own = kTransposed ? view_.from(pair, eighth) : view_.from(eighth, pair);
      const auto at = [&](int r, int c) { return own.has(r, c) ? own(r, c) : 0; };
      typename M::Operand f;
      unrolled<4>([&](int i) {
        const int r = row + 8 * (kOrder == Order::down ? i % 2 : i / 2);
        const int c = column + 8 * (kOrder == Order::down ? i / 2 : i % 2);
        f.quarter[i] = {at(r, c), kTransposed ? at(r + 1, c) : at(r, c + 1)};
      });
      return f;
    }
  }

 private:
  using Shared = SharedTile<T, kSide, kColumns>;

  HEED_DEVICE static int first_own() { return threadIdx.x / 32 * 16; }

  template <bool kTransposed>
  HEED_DEVICE void put(Rows<M, kColumns>& x, const View<T>& to) {
    if constexpr (kIsHalf<M>) {
      unrolled<kColumns / 16>([&](int step) {
        if constexpr (kTransposed) return shared_->store_transposed(16 * step, first_own(), x.operand(step));
        shared_->store(first_own(), 16 * step, x.operand(step));
      });
    } else {
      x.for_each([&](float value, int i, int j) {
        const int own = first_own() + x.row(i), other = x.column(j);
        const int row = kTransposed ? other : own, column = kTransposed ? own : other;
        if (to.has(row, column)) to(row, column) = value;
      });
    }
  }

  Shared* shared_;
  View<T> view_ = {};
};

// What the kernels of one call pass to each other. Each has [B, H] in front.
struct Work {
  Problem p;
  int parts, chunks, segments, segment_chunks;
  Factors* factors;                   // [N]
  Tokens weights, inverse, overlaps;  // P, Z and A: [N, kSide]
  Tokens u, du;                       // without the delta rule, v and dv
  Tokens states, d_states;            // [chunks × Dv, D]: transposed, before each chunk and after it
};

// One head of the call.
template <class T>
struct Head {
  const Work& work;
  int64_t sequence, b = sequence / work.p.heads, h = sequence % work.p.heads;

  HEED_DEVICE int rows(int chunk) const { return min(work.p.length - chunk * kSide, kSide); }
  HEED_DEVICE View<T> tokens(const Tokens& x, int chunk) const {
    return {x.at<T>(x.row(b, h, chunk * kSide)), x.stride[2], rows(chunk), x.columns};
  }
  HEED_DEVICE View<T> state(const Tokens& x, int chunk) const {
    return {x.at<T>(x.row(b, h, int64_t{chunk} * work.p.width)), x.stride[2], work.p.width, work.p.depth};
  }
  HEED_DEVICE Factors factors(int chunk, int i) const {
    return i < rows(chunk) ? work.factors[sequence * work.p.length + chunk * kSide + i] : Factors();
  }
  // Γ[i, j], or 0 if `is_seen` is false.
  HEED_DEVICE float decay(int chunk, int i, int j, bool is_seen) const {
    return is_seen && i < rows(chunk) ? factors(chunk, i).decay_since(factors(chunk, j)) : 0;
  }
};

// Turns the arithmetic into a template argument: with_arithmetic(…, [&]<class M>() { ... }).
template <class Body>
void with_arithmetic(Arithmetic arithmetic, DType dtype, const Body& body) {
  if (arithmetic == Arithmetic::plain) return body.template operator()<Single<Arithmetic::plain>>();
  if (arithmetic == Arithmetic::split) return body.template operator()<Single<Arithmetic::split>>();
  if (dtype == DType::f16) return body.template operator()<Half<Float16>>();
  body.template operator()<Half<BFloat16>>();
}

// One run of the state, or of its gradient, through the chunks.
struct Scan {
  Tokens values;        // v, or against time the gradient of out
  Tokens out;           // optional: the output; U if there are `states`; dU against time
  Tokens states;        // optional
  Strided first, last;  // optional fp32 states
  bool is_reverse = false;
};

void start_scan(const Work& work, const Scan& scan, Arithmetic arithmetic, const Plan& plan);

}  // namespace heed::gated
