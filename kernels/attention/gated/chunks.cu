// The kernels in which every chunk stands alone, before and after the scans, and the order of them all.
// A block takes one chunk of one head, and a warp 16 of its tokens.
#include "kernels/attention/gated/tiles.cuh"

namespace heed::gated {
namespace {

__global__ void find_factors(const __grid_constant__ Work work) {
  const int64_t sequence = thread_index() / work.chunks;
  if (sequence >= work.p.batch * work.p.heads) return;
  const Head<float> head = {work, sequence};
  const int chunk = thread_index() % work.chunks;
  work.p.find_factors(work.factors + sequence * work.p.length + chunk * kSide, head.b, head.h, chunk * kSide,
                      head.rows(chunk));
}

using Lower = float[kSide][kSide + 4];

// P, Z and A.
template <class M>
__global__ void __launch_bounds__(kBlock) find_pairs(const __grid_constant__ Work work) {
  if constexpr (M::kExists) {
    using T = typename M::Element;
    extern __shared__ __align__(16) char shared[];
    char* memory = shared;
    Tile<M> q(memory), k(memory);
    Lower& lower = *reinterpret_cast<Lower*>(memory);
    const Problem& p = work.p;
    const Head<T> head = {work, blockIdx.x / work.chunks};
    const int chunk = blockIdx.x % work.chunks, own = threadIdx.x / 32 * 16;

    Rows<M> weights, overlaps;
    for (int d = 0; d < p.depth; d += kSide) {
      __syncthreads();
      q.fill(head.tokens(p.q, chunk).from(0, d)), k.fill(head.tokens(p.k, chunk).from(0, d));
      await_copies();
      weights.add_dots(q.rows(), k);
      if (p.beta) overlaps.add_dots(k.rows(), k);
    }
    weights.for_each([&](float& x, int i, int j) {
      const int query = own + weights.row(i), key = weights.column(j);
      const float decay = head.decay(chunk, query, key, key <= query);
      x = key <= query ? p.scale * decay * x : 0;
      overlaps(i, j) = key < query ? decay * overlaps(i, j) : 0;
      lower[query][key] = head.factors(chunk, query).beta * overlaps(i, j);
    });
    q.write(head.tokens(work.weights, chunk), weights);
    if (!p.beta) return;
    if (work.overlaps) k.write(head.tokens(work.overlaps, chunk), overlaps);

    // Forward substitution in fp32, a column to a thread.
    __syncthreads();
    if (threadIdx.x >= kSide) return;
    const View<T> inverse = head.tokens(work.inverse, chunk);
    float column[kSide];
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      column[i] = i == threadIdx.x ? 1 : 0;
#pragma unroll
      for (int j = 0; j < i; ++j) column[i] -= lower[i][j] * column[j];
      if (i < inverse.rows) inverse(i, threadIdx.x) = T(column[i]);
    }
  }
}

// A chunk's gradients, from its S, dS, U and dU.
template <class M>
class Differentiator {
 public:
  HEED_DEVICE Differentiator(const Work& work, const Gradients& g, char* memory)
      : work_(work),
        p_(work.p),
        g_(g),
        head_{work, blockIdx.x / work.chunks},
        a_(memory),
        b_(memory),
        c_(memory),
        d_(memory),
        e_(memory),
        d_scores_(memory),
        d_dots_(memory),
        ends_(reinterpret_cast<float (*)[kSide]>(memory)) {}

  HEED_DEVICE void run() {
    unrolled<2>([&](int i) { factors_[i] = head_.factors(chunk_, token(i)); });
    find_pair_gradients();
    for (int d = 0; d < p_.depth; d += kSide) find_dq_and_dk(d);

    for (int lanes = 1; lanes < 32; lanes *= 2) past_end_ += exchange(past_end_, lanes);
    unrolled<2>([&](int i) {
      for (int lanes = 1; lanes < 4; lanes *= 2)
        end_[i] += exchange(end_[i], lanes), d_beta_[i] += exchange(d_beta_[i], lanes);
      if (lane() % 4 != 0) return;
      ends_[warp_][token(i)] += end_[i];
      if (g_.d_beta && token(i) < head_.rows(chunk_))
        g_.d_beta.store(g_.d_beta.row(head_.b, head_.h, chunk_ * kSide + token(i)), d_beta_[i]);
    });
    __syncwarp();
    if (lane() == 0) ends_[warp_][kSide - 1] += past_end_;
    __syncthreads();
    if (threadIdx.x >= head_.rows(chunk_)) return;
    float sum = 0;
    for (int i = kSide - 1; i >= static_cast<int>(threadIdx.x); --i)
      sum += (ends_[0][i] + ends_[1][i]) + (ends_[2][i] + ends_[3][i]);
    g_.store_decay(p_, head_.b, head_.h, chunk_ * kSide + threadIdx.x, sum);
  }

 private:
  using T = typename M::Element;

  HEED_DEVICE int token(int i) const { return 16 * warp_ + Rows<M>::row(i); }
  HEED_DEVICE View<T> part(const Tokens& x, int column = 0) const {
    return head_.tokens(x, chunk_).from(0, column);
  }

  // a is d_out, b is U and c is dU.
  HEED_DEVICE void fill_values(int column) {
    __syncthreads();
    a_.fill(part(g_.d_out, column)), b_.fill(part(work_.u, column));
    if (p_.beta) c_.fill(part(work_.du, column));
  }

  // Those of Q Kᵀ and K Kᵀ, and on the way dv.
  HEED_DEVICE void find_pair_gradients() {
    Rows<M> d_weights, d_found, terms;
    for (int column = 0; column < p_.width; column += kSide) {
      fill_values(column);
      if (p_.beta) d_.fill(part(p_.v, column));
      await_copies();
      d_weights.add_dots(a_.rows(), b_);
      if (!p_.beta) continue;
      d_found.add_dots(c_.rows(), b_);
      Rows<M> dv = Rows<M>::of(c_.rows());
      dv.with(d_.rows(), [&](float& x, float v, int i, int) { d_beta_[i] += x * v, x *= factors_[i].beta; });
      e_.write(part(g_.dv, column), dv);
    }

    __syncthreads();
    a_.fill(part(work_.weights));
    if (p_.beta) b_.fill(part(work_.overlaps));
    await_copies();
    if (p_.beta) {
      d_found.with(b_.rows(), [&](float& x, float overlap, int i, int j) {
        d_beta_[i] -= x * overlap;
        x *= -factors_[i].beta;
        terms(i, j) = x * overlap;
      });
    }
    d_weights.with(a_.rows(), [&](float& x, float weight, int i, int j) {
      const int query = token(i), key = terms.column(j);
      const float decay = head_.decay(chunk_, query, key, key <= query);
      terms(i, j) = key < query ? terms(i, j) + x * weight : 0;
      end_[i] += terms(i, j);
      x = key <= query ? p_.scale * decay * x : 0;
      d_found(i, j) = key < query ? decay * d_found(i, j) : 0;
    });
    d_scores_.assign(d_weights, part(work_.weights));
    if (p_.beta) d_dots_.assign(d_found, part(work_.overlaps));
    unrolled<kSide / 4>([&](int j) {
      float sum = terms(0, j) + terms(1, j);
      for (int lanes = 4; lanes < 32; lanes *= 2) sum += exchange(sum, lanes);
      if (lane() < 4) ends_[warp_][terms.column(j)] = -sum;
    });
  }

  // kSide of their features, from `first` on.
  HEED_DEVICE void find_dq_and_dk(int first) {
    const float keep = head_.factors(chunk_, head_.rows(chunk_) - 1).read;
    Rows<M> dq, dk, d_reader;
    for (int column = 0; column < p_.width; column += kSide) {
      fill_values(column);
      d_.fill(head_.state(work_.states, chunk_).from(column, first));
      e_.fill(head_.state(work_.d_states, chunk_).from(column, first));
      await_copies();
      dq.add_product(a_.rows(), d_);
      dk.add_product(b_.rows(), e_);
      if (p_.beta) d_reader.add_product(c_.rows(), d_);
      Rows<M>::of(d_.rows()).with(e_.rows(), [&](float x, float y, int, int) { past_end_ += keep * x * y; });
    }

    __syncthreads();
    a_.fill(part(p_.q, first)), b_.fill(part(p_.k, first));
    await_copies();
    dq.with(a_.rows(),
            [&](float& x, float q, int i, int) { x *= p_.scale * factors_[i].read, end_[i] += x * q; });
    dk.with(b_.rows(), [&](float& x, float k, int i, int j) {
      const float as_writer = factors_[i].write * x, as_reader = -factors_[i].read * d_reader(i, j);
      past_end_ += as_writer * k;
      d_beta_[i] += as_reader * k;
      end_[i] += (factors_[i].beta * as_reader - as_writer) * k;
      x = as_writer + factors_[i].beta * as_reader;
    });
    dq.add_product(d_scores_.rows(), b_);
    dk.add_product(d_scores_.columns(), a_);
    if (p_.beta) dk.add_product(d_dots_.rows(), b_), dk.add_product(d_dots_.columns(), b_);
    c_.write(part(g_.dq, first), dq);
    d_.write(part(g_.dk, first), dk);
  }

  const Work& work_;
  const Problem& p_;
  const Gradients& g_;
  Head<T> head_;
  int chunk_ = blockIdx.x % work_.chunks, warp_ = threadIdx.x / 32;
  Tile<M> a_, b_, c_, d_, e_;  // each holds one operand after another
  Tile<M> d_scores_, d_dots_;
  // Of log_decay's gradient, for each warp. A term adds at its last token, and takes away before its first.
  float (*ends_)[kSide];
  // This lane's part of the sums for its two tokens, and of the terms that reach the next state.
  float end_[2] = {}, d_beta_[2] = {}, past_end_ = 0;
  Factors factors_[2];
};

template <class M>
__global__ void __launch_bounds__(kBlock)
    find_gradients(const __grid_constant__ Work work, const __grid_constant__ Gradients gradients) {
  if constexpr (M::kExists) {
    extern __shared__ __align__(16) char shared[];
    Differentiator<M>(work, gradients, shared).run();
  }
}

// A call's Work, and the memory that it points to. It starts the kernels that come before any scan.
class Workspace {
 public:
  Work work;

  Workspace(const GatedCall& call, Arithmetic arithmetic, const Plan& plan, bool for_backward)
      : work{Problem(call), plan.parts, plan.chunks, plan.segments, plan.segment_chunks} {
    const Problem& p = work.p;
    const Shape of_tokens = {p.batch, p.heads, p.length, sizeof(Factors) / sizeof(float)};
    work.factors =
        static_cast<Factors*>(memory_.emplace_back(Tensor::empty(of_tokens, DType::f32, Device::cuda)).raw());
    work.weights = scratch(p.length, kSide);
    if (p.beta) work.inverse = scratch(p.length, kSide);
    if (p.beta && for_backward) work.overlaps = scratch(p.length, kSide);
    start("gated factors", find_factors, grid_of(blocks()), work);
    with_arithmetic(arithmetic, p.q.dtype, [&]<class M>() {
      const int64_t bytes = (kIsHalf<M> ? 2 * Plan::tile_bytes(kSide) : 0) + sizeof(Lower);
      start("gated pairs", find_pairs<M>, {blocks(), kBlock, bytes}, work);
    });
  }

  unsigned blocks() const { return block_count(work.p.batch * work.p.heads * work.chunks); }

  Tokens scratch(int64_t rows, int64_t columns) {
    const Shape padded = {work.p.batch, work.p.heads, rows, round_up(columns, kPack)};
    memory_.push_back(Tensor::empty(padded, work.p.q.dtype, Device::cuda));
    return {memory_.back().slice(3, 0, columns), work.p.heads, false};
  }

 private:
  std::vector<Tensor> memory_;
};

}  // namespace

void start_forward(const GatedForward& f, Arithmetic arithmetic, const Plan& plan) {
  const Workspace space(f.call, arithmetic, plan, false);
  const Tokens out(f.out, f.call.heads(), f.call.reverse);
  start_scan(space.work, {space.work.p.v, out, {}, Strided(f.call.initial_state), Strided(f.state)},
             arithmetic, plan);
}

void start_backward(const GatedBackward& b, Arithmetic arithmetic, const Plan& plan) {
  Workspace space(b.call, arithmetic, plan, true);
  Work& work = space.work;
  const Problem& p = work.p;
  const Gradients g(b);
  work.u = p.beta ? space.scratch(p.length, p.width) : p.v;
  work.du = p.beta ? space.scratch(p.length, p.width) : g.dv;
  for (Tokens* x : {&work.states, &work.d_states})
    *x = space.scratch(int64_t{plan.chunks} * p.width, p.depth);
  start_scan(work, {p.v, p.beta ? work.u : Tokens(), work.states, Strided(b.call.initial_state)}, arithmetic,
             plan);
  start_scan(work, {g.d_out, work.du, work.d_states, Strided(b.d_state), Strided(b.d_initial_state), true},
             arithmetic, plan);
  with_arithmetic(arithmetic, p.q.dtype, [&]<class M>() {
    const int64_t bytes = (kIsHalf<M> ? Plan::gradient_tile_bytes() : 0) + Plan::kGradientExtras;
    start("gated gradients", find_gradients<M>, {space.blocks(), kBlock, bytes}, work, g);
  });
}

}  // namespace heed::gated
