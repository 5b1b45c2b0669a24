// What the kernels of the `hopper` tier share. They follow problem.h, with T = Z · beta = (1 / beta + A)⁻¹,
// so that U = T (V − read · K S). T is stored without its diagonal, beta, which thus stays in fp32.
//   prepare.cu   each chunk's shares and T, and the order of the launches
//   forward.cu   the scan that finds the output, or for backward each chunk's S and U
//   backward.cu  the scan against time, which finds all the gradients as it goes
// A block takes one segment of one head, whose state is padded to a square of kSize, 64 or 128. It works on
// transposes: each warpgroup keeps 64 of the state's columns in its registers, as a left operand.
#pragma once

#include "kernels/attention/gated/problem.h"
#include "kernels/attention/linear/segment.cuh"
#include "kernels/attention/score.h"
#include "kernels/gpu/hopper.cuh"

namespace heed::gated::on_hopper {

using namespace hopper;

inline constexpr int kSide = Plan::kSide, kSteps = kSide / 16;
inline constexpr float kForgotten = lightning::kForgotten * kLog2E;

template <int kColumns>
using Sums = WarpTile<BFloat16, 16, kColumns>;
using Square = Sums<kSide>;

// Those of Factors, for a chunk. `faded` is the sum of the exponents up to a token, in base 2.
struct alignas(16) Shares {
  float faded[kSide], read[kSide], write[kSide], beta[kSide];
  float loss;
};

struct Work {
  Problem p;
  HopperPlan plan;
  Shares* shares;  // [B × H, chunks]
  TileMap q, k;
  TileMap inverse;  // T: [B, H, chunks × kSide, kSide]
  TileMap states;   // [B, H, chunks × kSize, kSize]: transposed, before each chunk
  // Of a cut sequence. The matrices are transposed, and the last segment has none.
  float* carried;      // [B × H, segments − 1, kSize, kSize]: the state after so many segments of the scan
  float* transitions;  // the same shape: what a segment multiplies the state by, under the delta rule
  float* faded;        // [B × H, segments − 1]: a segment's exponents, summed at least up to kForgotten
};

// One run of the state, or of its gradient, through the chunks.
struct Scan {
  TileMap values;       // v, or against time the gradient of out
  TileMap out;          // the output or U, or against time dv
  Strided first, last;  // optional fp32 states
  bool is_reverse = false;
  // Of a cut sequence, the first launch only sums what each segment adds to the state. Under the delta rule
  // its blocks with a blockIdx.z of 1 start from the identity, and so find the transitions.
  bool is_summing = false;
};

struct GradientMaps {
  TileMap u, dq, dk;
  Gradients g;
};

void start_forward_scan(const Work& work, const Scan& scan, bool answers, dim3 blocks);
void start_backward_scan(const Work& work, const Scan& scan, const GradientMaps& maps, dim3 blocks);

// Turns the size and the rule into template arguments.
template <class Body>
void with_variant(const Work& work, const Body& body) {
  const auto of_size = [&]<int kSize>() {
    work.p.beta ? body.template operator()<kSize, true>() : body.template operator()<kSize, false>();
  };
  work.plan.size == 64 ? of_size.template operator()<64>() : of_size.template operator()<128>();
}

// The sum over the lanes up to this one.
template <class Number>
HEED_DEVICE Number running_sum(Number x) {
  unrolled<5>([&](int i) {
    const Number earlier = __shfl_up_sync(~0U, x, 1 << i);
    if (lane() >= 1 << i) x += earlier;
  });
  return x;
}

// The chunks that a block takes, in the order of its scan.
template <int kSize>
struct Segment {
  const Work& work;
  const Scan& scan;
  unsigned sequence = blockIdx.x, heads = work.p.heads, b = sequence / heads, h = sequence % heads;
  int turn = blockIdx.y;  // segments that the scan takes before this one
  bool is_identity = blockIdx.z == 1;
  int first, count;

  HEED_DEVICE Segment(const Work& all, const Scan& run) : work(all), scan(run) {
    const HopperPlan& plan = work.plan;
    const int begin = (scan.is_reverse ? plan.segments - 1 - turn : turn) * plan.segment_chunks;
    count = min(plan.segment_chunks, plan.chunks - begin);
    first = scan.is_reverse ? begin + count - 1 : begin;
    if (scan.is_summing) leave_out_forgotten();
  }

  HEED_DEVICE int chunk(int n) const { return scan.is_reverse ? first - n : first + n; }
  HEED_DEVICE const Shares* shares(int n) const {
    return work.shares + int64_t{sequence} * work.plan.chunks + chunk(n);
  }

  HEED_DEVICE void load(Sums<kSize>& state) const {
    if (is_identity) {
      const int own = threadIdx.x / 32 * 16;
      state.for_each([&](float& x, int i, int j) { x = state.column(j) == own + state.row(i) ? 1 : 0; });
    } else if (turn == 0 || !scan.is_summing) {
      visit(state, turn == 0 ? given(scan.first) : between(work.carried, turn - 1),
            [](float& x, const View& view, int row) { x = view.load(row, 0); });
    }
  }

  HEED_DEVICE void store(Sums<kSize>& state) const {
    if (!scan.is_summing && turn < work.plan.segments - 1) return;
    visit(state,
          scan.is_summing ? between(is_identity ? work.transitions : work.carried, turn) : given(scan.last),
          [](float x, const View& view, int row) { view.store(row, 0, x); });
  }

 private:
  using View = lightning::StateView;

  HEED_DEVICE int64_t place(int index) const { return int64_t{sequence} * (work.plan.segments - 1) + index; }
  HEED_DEVICE View between(float* all, int index) const {
    return {all + place(index) * kSize * kSize, 1, kSize, kSize, kSize};
  }
  HEED_DEVICE View given(const Strided& x) const {
    if (!x) return {};
    return {x.at<float>(x.offset(b, h, 0)), x.stride[2], x.stride[3], work.p.depth, work.p.width};
  }

  template <class Body>
  HEED_DEVICE static void visit(Sums<kSize>& state, const View& view, const Body& body) {
    if (view.columns == 0) return;
    const int own = threadIdx.x / 32 * 16;
    const View rows[2] = {view.from(state.column(0), own + state.row(0)),
                          view.from(state.column(0), own + state.row(1))};
    state.for_each([&](float& x, int i, int j) { body(x, rows[i], j / 2 * 8 + j % 2); });
  }

  // Chunks that the decay has wiped out by the segment's end need not be read, and its transition is then 0.
  HEED_DEVICE void leave_out_forgotten() {
    float faded = 0;
    int needed = 0;
    while (needed < count && !(faded > kForgotten)) {
      const int n = count - 1 - needed - lane();
      const float own = n >= 0 ? shares(n)->faded[kSide - 1] : 0, sum = faded + running_sum(own);
      needed += min(32, __popc(__ballot_sync(~0U, !(sum > kForgotten))) + 1);
      faded = __shfl_sync(~0U, sum, 31);
    }
    if (!scan.is_reverse && !is_identity && threadIdx.x == 0) work.faded[place(turn)] = faded;
    needed = uniform(is_identity && (turn == 0 || faded > kForgotten) ? 0 : min(needed, count));
    first = chunk(count - needed), count = needed;
  }
};

// Of a matmul's right operand: whether its terms run along its rows, as in a · bᵀ, or down its columns.
enum class Terms { along, down };
enum class Result { set, add };

// Starts out = a · b, with so many of b's rows or columns from `first` on as `out` has room for.
template <Terms kTerms, Result kResult, int kCount, class Out, class Left, class Right>
HEED_DEVICE void start_steps(Out& out, const Left& left, const Right& b, int first) {
  constexpr bool kDown = kTerms == Terms::down;
  const uint64_t corner = kDown ? b.descriptor(0, first) : b.descriptor(first, 0);
  // ptxas would keep an earlier value that is not added to, and then run short of registers.
  if constexpr (kResult == Result::set) out.for_each([](float& x, int, int) { asm volatile("" : "=f"(x)); });
  if constexpr (kResult == Result::add) pin(out);
  wgmma_fence();
  wgmma<kDown, kResult == Result::add>(out, left(0), corner);
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    const int bytes = kDown ? 16 * i * b.kRowBytes : i / 4 * b.kPanelBytes + i % 4 * 32;
    wgmma<kDown, true>(out, left(i), corner >> 32 << 32 | static_cast<uint32_t>(corner) + bytes / 16);
  }
  wgmma_commit();
}

template <Terms kTerms, Result kResult = Result::set, class Out, int kCount, class Right>
HEED_DEVICE void start_product(Out& out, Fragment (&a)[kCount], const Right& b, int first = 0) {
  pin(a);
  start_steps<kTerms, kResult, kCount>(
      out, [&](int i) { return a[i]; }, b, first);
}

template <Terms kTerms, Result kResult = Result::set, class Out, int kColumns, class Right>
HEED_DEVICE void start_product(Out& out, const Tile<kSide, kColumns>& a, const Right& b, int first) {
  start_steps<kTerms, kResult, kColumns / 16>(
      out, [&](int i) { return a.descriptor(0, 16 * i); }, b, first);
}

// Comes before a use of the state while kPending other matmuls run. It waits for nothing, but without it
// ptxas would wait for them all.
template <int kPending, int kSize>
HEED_DEVICE void note_pending(Sums<kSize>& state) {
  wait_for_matmuls<kPending>(state);
}

template <int kColumns>
HEED_DEVICE void round_to(Fragment (&to)[kColumns / 16], const Sums<kColumns>& x) {
  unrolled<kColumns / 16>([&](int c) { to[c] = x.fragment(0, c); });
}

// Calls body(value, the same element of `other`, i, j).
template <class Body>
HEED_DEVICE void for_each_with(Square& x, const Fragment (&other)[kSteps], const Body& body) {
  x.for_each([&](float& value, int i, int j) {
    const float2 pair = unpack_pair<BFloat16>(other[j / 4].quarter[j / 2 % 2 * 2 + i]);
    body(value, j % 2 == 0 ? pair.x : pair.y, i, j);
  });
}

// The share of the token in a lane's column j.
HEED_DEVICE float of_column(const float* shares, int j) {
  const float2 pair = *reinterpret_cast<const float2*>(shares + Square::column(j / 2 * 2));
  return j % 2 == 0 ? pair.x : pair.y;
}

// Each column times its token's share.
HEED_DEVICE void multiply(Square& x, const float* shares, float scale = 1) {
  x.for_each([&](float& value, int, int j) { value *= scale * of_column(shares, j); });
}

HEED_DEVICE void multiply(Square& to, const Fragment (&from)[kSteps], const float* shares, float scale = 1) {
  for_each_with(to, from, [](float& value, float given, int, int) { value = given; });
  multiply(to, shares, scale);
}

HEED_DEVICE void multiply(Fragment (&to)[kSteps], const Fragment (&from)[kSteps], const float* shares,
                          float scale = 1) {
  Square x;
  multiply(x, from, shares, scale);
  round_to(to, x);
}

// Makes `x` itself times T or Tᵀ. The diagonal takes x as rounded too, so that where keys repeat and T's
// terms cancel, that rounding cancels with them.
template <Terms kTerms>
HEED_DEVICE void solve(Square& x, const Tile<kSide, kSide>& inverse, const Shares& shares) {
  Fragment rounded[kSteps];
  round_to(rounded, x);
  multiply(x, rounded, shares.beta);
  start_product<kTerms, Result::add>(x, rounded, inverse);
  wait_for_matmuls<0>(x);
}

// A tile's 16 columns from `first` on, as the rows of a left operand, and the reverse.
template <class From>
HEED_DEVICE void load_columns(Fragment (&to)[kSteps], const From& tile, int first) {
  unrolled<kSteps>([&](int c) { to[c] = tile.template load<Order::across, true>(16 * c, first); });
}

template <class To>
HEED_DEVICE void store_columns(To& tile, int first, const Fragment (&from)[kSteps]) {
  unrolled<kSteps>([&](int c) { tile.store_transposed(16 * c, first, from[c]); });
}

template <class To, int kCount>
HEED_DEVICE void store_rows(To& tile, int row, int column, const Fragment (&from)[kCount]) {
  unrolled<kCount>(
      [&](int c) { stmatrix(tile.address(row + lane() % 16, column + 16 * c + lane() / 16 * 8), from[c]); });
}

template <class To, int kColumns>
HEED_DEVICE void store_rows(To& tile, int row, int column, const Sums<kColumns>& x) {
  Fragment rounded[kColumns / 16];
  round_to(rounded, x);
  store_rows(tile, row, column, rounded);
}

// Calls body(i, j, how many tokens the query follows the key, Γ) for a warp's part of a chunk's pairs. Γ
// means nothing for a negative distance.
template <int kColumns, class Body>
HEED_DEVICE void for_each_pair(const Shares& shares, int row, int column, const Body& body) {
  const int distance = row + Square::row(0) - column - Square::column(0);
  const float own[2] = {shares.faded[row + Square::row(0)], shares.faded[row + Square::row(1)]};
  unrolled<kColumns / 2>([&](int n) {
    const int i = n % 2, j = n / 2;
    body(i, j, distance + 8 * (i - j / 2) - j % 2,
         power_of_two(of_column(shares.faded + column, j) - own[i]));
  });
}

// Makes P of a warp's part of Q Kᵀ.
template <int kColumns>
HEED_DEVICE void post_weights(Tile<kSide, kSide>& to, int row, int column, Sums<kColumns>& scores,
                              const Shares& shares, float scale) {
  for_each_pair<kColumns>(shares, row, column, [&](int i, int j, int distance, float decay) {
    scores(i, j) = distance >= 0 ? scale * decay * scores(i, j) : 0;
  });
  store_rows(to, row, column, scores);
  publish_shared();
}

// Where a thread stands in a block of kSize / 64 warpgroups.
template <int kSize>
struct Place {
  static constexpr int kGroups = kSize / kSide, kPairs = kSide / kGroups;

  int warp = heed::warp(), group = kGroups == 1 ? 0 : warp / 4;
  int column = 16 * warp;          // the first of the warp's columns of the state
  int row = column % kSide;        // the first of its tokens, where they are rows
  int first_key = group * kPairs;  // of its warpgroup's part of the pairs

  // Starting a copy takes long, so four threads of different warps share that work.
  HEED_DEVICE static bool is_copier(int which) { return threadIdx.x == 32 * kGroups * which; }
};

}  // namespace heed::gated::on_hopper
