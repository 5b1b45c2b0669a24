// The only kernel that goes through the chunks in order. It works on transposes: a warp owns 16 columns of
// the state and of the values, which stay in its registers as left operands.
//
// A cut sequence takes three launches. The first finds what each segment adds to the state, and with further
// columns that start as the identity, what it does to the state that it gets. The second carries the states
// along, and the third scans each segment from the state before it.
#include "kernels/attention/gated/tiles.cuh"
#include "kernels/attention/heads.h"
#include "kernels/attention/linear/segment.cuh"

namespace heed::gated {
namespace {

using lightning::StateView;

// fp32 [B × H, segments − 1, parts × kSide + D, D]: transposed states, each above its segment's transition.
struct Carried {
  float* data;
  bool is_summing;

  HEED_DEVICE float* of(const Work& work, int64_t sequence, int segment) const {
    return data +
           (sequence * (work.segments - 1) + segment) * (work.parts * kSide + work.p.depth) * work.p.depth;
  }
};

// Of the chunk's tokens.
struct Shares {
  float read[kSide], write[kSide], beta[kSide];
};
static_assert(sizeof(Shares) == Plan::kScanExtras);

template <class M, int kDepth, bool kReverse>
class Scanner {
 public:
  HEED_DEVICE Scanner(const Work& work, const Scan& scan, const Carried& carried, char* memory)
      : work_(work),
        p_(work.p),
        scan_(scan),
        carried_(carried),
        head_{work, blockIdx.x},
        q_(memory),
        k_(memory),
        values_(memory),
        weights_(memory),
        inverse_(memory),
        shares_(*reinterpret_cast<Shares*>(memory)) {}

  HEED_DEVICE void run() {
    const int segment = blockIdx.z, padded = work_.parts * kSide;
    const bool is_summing = carried_.is_summing, is_identity = first_column_ >= padded;
    if (is_identity && segment == 0) return;
    const StateView first = segment == 0 ? given(scan_.first)
                            : is_summing ? StateView()
                                         : between(segment - 1);
    for_each_state([&](float& x, int row, int column) {
      x = is_identity ? static_cast<float>(row == column - padded) : first.load(row, column);
    });

    const int end = min(work_.chunks, (segment + 1) * work_.segment_chunks);
    for (int n = segment * work_.segment_chunks; n < end; ++n) take(kReverse ? work_.chunks - 1 - n : n);

    const StateView last = is_summing                      ? between(segment)
                           : segment == work_.segments - 1 ? given(scan_.last)
                                                           : StateView();
    for_each_state([&](float x, int row, int column) { last.store(row, column, x); });
  }

 private:
  using T = typename M::Element;

  // What rounding takes from a state, as a left operand.
  struct Rest {
    const Rows<M, kDepth>& state;

    HEED_DEVICE auto operand(int step) const {
      auto f = state.operand(step);
      unrolled<4>([&](int i) {
        const float* exact = state.block[0][2 * step + i / 2] + i % 2 * 2;
        const float2 pair = M::unpack(f.quarter[i]);
        f.quarter[i] = M::pack(exact[0] - pair.x, exact[1] - pair.y);
      });
      return f;
    }
  };

  HEED_DEVICE StateView given(const Strided& x) const {
    if (!x) return {};
    return {x.at<float>(x.offset(head_.b, head_.h, 0)), x.stride[2], x.stride[3], p_.depth, p_.width};
  }

  HEED_DEVICE StateView between(int segment) const {
    return {carried_.of(work_, head_.sequence, segment), 1, p_.depth, p_.depth,
            work_.parts * kSide + p_.depth};
  }

  template <class Body>
  HEED_DEVICE void for_each_state(const Body& body) {
    const int own = first_column_ + threadIdx.x / 32 * 16;
    state_.for_each([&](float& x, int i, int j) { body(x, state_.column(j), own + state_.row(i)); });
  }

  // Each token times its share.
  HEED_DEVICE static void multiply(Rows<M>& x, const float* shares, float scale = 1) {
    x.for_each([&](float& value, int, int j) { value *= scale * shares[x.column(j)]; });
  }

  HEED_DEVICE void take(int chunk) {
    const bool writes = !carried_.is_summing, answers = !kReverse && writes && !scan_.states;
    if (writes && scan_.states) q_.write(head_.state(scan_.states, chunk).from(first_column_, 0), state_);
    __syncthreads();  // The last chunk's tiles and shares have been read.
    k_.fill(head_.tokens(p_.k, chunk));
    values_.fill(head_.tokens(scan_.values, chunk).from(0, first_column_));
    if (kReverse || answers)
      q_.fill(head_.tokens(p_.q, chunk)), weights_.fill(head_.tokens(work_.weights, chunk));
    if (p_.beta) inverse_.fill(head_.tokens(work_.inverse, chunk));
    if (const int i = threadIdx.x; i < kSide) {
      const Factors own = head_.factors(chunk, i);
      shares_.read[i] = own.read, shares_.write[i] = own.write, shares_.beta[i] = own.beta;
    }
    const float loss = head_.factors(chunk, head_.rows(chunk) - 1).loss();
    await_copies();

    const auto write = [&](Rows<M>& x) {
      if (writes && scan_.out)
        values_.template write<true>(head_.tokens(scan_.out, chunk).from(0, first_column_), x);
    };
    if constexpr (kReverse) {
      retreat(write, loss);
    } else {
      advance(write, answers, loss);
    }
  }

  template <class Write>
  HEED_DEVICE void advance(const Write& write, bool answers, float loss) {
    Rows<M> u;
    if (p_.beta) {
      Rows<M> missing;
      missing.add_dots(state_, k_);
      missing.with(values_.columns(), [&](float& x, float v, int, int j) {
        x = shares_.beta[u.column(j)] * (v - shares_.read[u.column(j)] * x);
      });
      u.template add_dots<Part::lower>(missing, inverse_);
    } else {
      u = Rows<M>::of(values_.columns());
    }
    Rows<M> out = u;
    if (answers) {
      out = {};
      out.add_dots(state_, q_);
      multiply(out, shares_.read, p_.scale);
      out.template add_dots<Part::lower>(u, weights_);
    }
    write(out);
    state_.for_each([&](float& x, int, int) { x -= loss * x; });
    multiply(u, shares_.write);
    state_.add_product(u, k_);
  }

  template <class Write>
  HEED_DEVICE void retreat(const Write& write, float loss) {
    Rows<M> du;
    du.add_dots(state_, k_);
    // The delta rule keeps dS small along the keys, so what rounding takes from dS can be large beside K dS.
    if constexpr (kIsHalf<M>) {
      if (p_.beta) du.add_dots(Rest{state_}, k_);
    }
    multiply(du, shares_.write);
    du.template add_product<Part::lower>(values_.columns(), weights_);
    state_.for_each([&](float& x, int, int) { x -= loss * x; });
    Rows<M> d_out = Rows<M>::of(values_.columns());
    multiply(d_out, shares_.read, p_.scale);
    state_.add_product(d_out, q_);
    if (p_.beta) {
      const Rows<M> direct = du;
      du = {};
      du.template add_product<Part::lower>(direct, inverse_);
    }
    write(du);
    if (!p_.beta) return;
    multiply(du, shares_.beta, -1), multiply(du, shares_.read);
    state_.add_product(du, k_);
  }

  const Work& work_;
  const Problem& p_;
  const Scan& scan_;
  const Carried& carried_;
  Head<T> head_;
  int first_column_ = blockIdx.y * kSide;
  Tile<M, kDepth> q_, k_;
  Tile<M> values_, weights_, inverse_;
  Shares& shares_;
  Rows<M, kDepth> state_;
};

template <class M, int kDepth, bool kReverse>
__global__ void __launch_bounds__(kBlock)
    scan_chunks(const __grid_constant__ Work work, const __grid_constant__ Scan scan, const Carried carried) {
  if constexpr (M::kExists) {
    extern __shared__ __align__(16) char memory[];
    Scanner<M, kDepth, kReverse>(work, scan, carried, memory).run();
  }
}

constexpr int kCarriedColumns = 8;

// A block takes some columns of a head's state through the segments, and a thread one row of each.
__global__ void carry_states(const __grid_constant__ Work work, const Carried carried) {
  __shared__ float before[kCarriedColumns][kLargestHead];
  const int depth = work.p.depth, row = threadIdx.x, first = blockIdx.y * kCarriedColumns * depth + row;
  float state[kCarriedColumns];
  unrolled<kCarriedColumns>([&](int c) { state[c] = carried.of(work, blockIdx.x, 0)[first + c * depth]; });
  for (int segment = 1; segment < work.segments - 1; ++segment) {
    float* own = carried.of(work, blockIdx.x, segment);
    const float* transition = own + work.parts * kSide * depth + row;
    __syncthreads();
    unrolled<kCarriedColumns>([&](int c) { before[c][row] = state[c], state[c] = own[first + c * depth]; });
    __syncthreads();
#pragma unroll 8
    for (int d = 0; d < depth; ++d) {
      const float factor = transition[d * depth];
      unrolled<kCarriedColumns>([&](int c) { state[c] += before[c][d] * factor; });
    }
    unrolled<kCarriedColumns>([&](int c) { own[first + c * depth] = state[c]; });
  }
}

// It has only the depths that a Plan gives.
template <class M, bool kReverse>
auto kernel_of(int depth) {
  if constexpr (kIsHalf<M>) {
    if (depth == 64) return scan_chunks<M, 64, kReverse>;
  }
  if constexpr (!std::is_same_v<M, Single<Arithmetic::plain>>) {
    if (depth == 128) return scan_chunks<M, 128, kReverse>;
  }
  return scan_chunks<M, kLargestHead, kReverse>;
}

}  // namespace

void start_scan(const Work& work, const Scan& scan, Arithmetic arithmetic, const Plan& plan) {
  const Problem& p = work.p;
  const unsigned sequences = block_count(p.batch * p.heads);
  const auto scan_segments = [&](int64_t parts, int segments, const Carried& carried) {
    with_arithmetic(arithmetic, p.q.dtype, [&]<class M>() {
      const auto kernel = scan.is_reverse ? kernel_of<M, true>(plan.depth) : kernel_of<M, false>(plan.depth);
      const int64_t bytes = (kIsHalf<M> ? plan.scan_tile_bytes() : 0) + Plan::kScanExtras;
      start("gated scan", kernel, {dim3(sequences, parts, segments), kBlock, bytes}, work, scan, carried);
    });
  };
  if (plan.segments == 1) return scan_segments(plan.parts, 1, {});

  const Shape shape = {sequences, plan.segments - 1, plan.parts * kSide + p.depth, p.depth};
  const Tensor states = Tensor::empty(shape, DType::f32, Device::cuda);
  const Carried carried = {states.data<float>(), false};
  scan_segments(plan.parts + ceil_div(p.depth, kSide), plan.segments - 1, {carried.data, true});
  start("gated carry", carry_states, {dim3(sequences, ceil_div(p.width, kCarriedColumns)), dim3(p.depth)},
        work, carried);
  scan_segments(plan.parts, plan.segments, carried);
}

}  // namespace heed::gated
