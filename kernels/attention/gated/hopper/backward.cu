// The scan against time. It carries dS, and with kFindsAll finds each chunk's gradients while dS is at hand:
//   dV = Tᵀ (write · K dS + Pᵀ dO)   the earlier dS = keep · dS + Qᵀ (scale · read · dO) − Kᵀ (read · dV)
//   dP = scale · dO Uᵀ ∘ Γ           dQ = scale · read · dO Sᵀ + dP K
//   dA = −dV Uᵀ ∘ Γ                  dK = (−read · dV Sᵀ + dA K) + (write · U dSᵀ + dPᵀ Q + dAᵀ K)
// dK's first part is that of a key which reads, like a query, and its second that of a key which writes. A
// token's log_decay takes part in what it and later tokens read, less what they write.
//
// Warps    A warpgroup owns 64 columns of dS and dV, then 64 of dQ and dK, and some keys of P, dP and dA.
// Barriers `full`, for each stage, and `late`, for S and U, complete when their loads have arrived. A chunk
//          has four __syncthreads(), which complete P and dS; dV; dP and dA; and dQ and dK.
// Shared   One or two stages. dP takes the place of P, dA that of T, dQ that of dO, and dK that of dV.
#include "kernels/attention/gated/hopper/work.cuh"

namespace heed::gated::on_hopper {
namespace {

template <int kSize>
struct Shared {
  static constexpr int kGroups = kSize / kSide, kStages = kGroups;  // Small blocks hide each other's loads.

  struct Stage {
    Tile<kSide, kSize> q, k, d_out;
    Tile<kSide, kSide> inverse;
  } stages[kStages];
  Tile<kSize, kSize> state, d_state;
  Tile<kSide, kSize> u, dv;
  Tile<kSide, kSide> weights;
  Shares shares[kStages];
  // Of log_decay's gradient: each warpgroup's terms by token, and each warp's that reach the next state.
  float ends[kGroups][kSide], past_end[4 * kGroups];
  float diagonal[kSide];  // dP's, where it is kept apart
  Barrier full[kStages], late;
};

template <int kSize, bool kDelta, bool kFindsAll>
class Scanner {
 public:
  HEED_DEVICE Scanner(Shared<kSize>& shared, const Work& work, const Scan& scan, const GradientMaps& maps)
      : shared_(shared), work_(work), scan_(scan), maps_(maps), segment_(work, scan) {}

  HEED_DEVICE void run() {
    if (threadIdx.x == 0) {
      for (Barrier& full : shared_.full) full.init(3);
      shared_.late.init(2);
      publish_shared();
    }
    __syncthreads();
    fetch(0);
    if (kFindsAll) fetch_state(0), fetch_u(0);
    segment_.load(d_state_);
#pragma unroll 1
    for (unsigned n = 0; n < segment_.count; ++n) {
      Stage& stage = shared_.stages[n % kStages];
      const Shares& shares = shared_.shares[n % kStages];
      shared_.full[n % kStages].wait(n / kStages);
      retreat(n, stage, shares);
      if constexpr (kFindsAll) differentiate(n, stage, shares);
      if (kStages == 1) fetch(n + 1);
    }
    segment_.store(d_state_);
    wait_for_stores();
  }

 private:
  using Stage = typename Shared<kSize>::Stage;
  static constexpr int kStages = Shared<kSize>::kStages, kPairs = Place<kSize>::kPairs;

  HEED_DEVICE int top(int n) const { return segment_.chunk(n) * kSide; }

  template <class To>
  HEED_DEVICE void fill(To& tile, const TileMap& map, int head, int row, Barrier& done) const {
    done.expect(sizeof(tile));
    tile.fill(map, segment_.b, head, row, 0, done);
  }

  HEED_DEVICE void fetch(unsigned n) {
    if (threadIdx.x % 32 != 0 || n >= segment_.count) return;
    Stage& stage = shared_.stages[n % kStages];
    Barrier& full = shared_.full[n % kStages];
    if (at_.is_copier(0)) {
      wait_for_stores();
      fill(stage.d_out, scan_.values, segment_.h, top(n), full);
    } else if (at_.is_copier(2)) {
      full.expect(sizeof(stage.q) + sizeof(Shares));
      stage.q.fill(work_.q, segment_.b, fetched_head_, top(n), 0, full);
      load_bytes(&shared_.shares[n % kStages], segment_.shares(n), sizeof(Shares), full);
    } else if (at_.is_copier(3)) {
      full.expect(sizeof(stage.k) + (kDelta ? sizeof(stage.inverse) : 0));
      stage.k.fill(work_.k, segment_.b, fetched_head_, top(n), 0, full);
      if (kDelta) stage.inverse.fill(work_.inverse, segment_.b, segment_.h, top(n), 0, full);
    }
  }

  HEED_DEVICE void fetch_state(int n) {
    if (at_.is_copier(2) && n < segment_.count)
      fill(shared_.state, work_.states, segment_.h, segment_.chunk(n) * kSize, shared_.late);
  }

  HEED_DEVICE void fetch_u(int n) {
    if (at_.is_copier(1) && n < segment_.count) fill(shared_.u, maps_.u, fetched_head_, top(n), shared_.late);
  }

  // Finds dV, and starts the last matmul of the earlier dS.
  HEED_DEVICE void retreat(int n, Stage& stage, const Shares& shares) {
    Sums<kPairs> scores;
    Square dv;
    Fragment rounded[kSize / 16], d_out[kSteps], factors[kSteps];
    start_product<Terms::along>(scores, stage.q, stage.k, at_.first_key);
    note_pending<1>(d_state_);
    round_to(rounded, d_state_);
    if constexpr (kFindsAll) store_rows(shared_.d_state, at_.column, 0, rounded);
    start_product<Terms::along>(dv, rounded, stage.k);
    // The delta rule keeps dS small along the keys, while it may grow across them. So what rounding takes
    // from dS can be large beside K dS, and gets a matmul of its own.
    constexpr bool kAddsRest = kDelta && kFindsAll;
    if constexpr (kAddsRest) {
      Fragment rest[kSize / 16];
      note_pending<2>(d_state_);
      unrolled<kSize / 4>([&](int m) {
        const float2 pair = unpack_pair<BFloat16>(rounded[m / 4].quarter[m % 4]);
        const int i = m % 2, j = m / 2 * 2;
        rest[m / 4].quarter[m % 4] =
            pack_pair<BFloat16>(d_state_(i, j) - pair.x, d_state_(i, j + 1) - pair.y);
      });
      start_product<Terms::along, Result::add>(dv, rest, stage.k);
    }
    wait_for_matmuls<1 + kAddsRest>(scores, d_state_);
    post_weights(shared_.weights, at_.row, at_.first_key, scores, shares, work_.p.scale);
    d_state_.for_each([loss = shares.loss](float& x, int, int) { x -= loss * x; });
    load_columns(d_out, stage.d_out, at_.column);
    multiply(factors, d_out, shares.read, work_.p.scale);
    start_product<Terms::down, Result::add>(d_state_, factors, stage.q);
    if (at_.is_copier(1)) wait_for_stores();
    wait_for_matmuls<1>(dv);
    multiply(dv, shares.write);
    __syncthreads();

    start_product<Terms::down, Result::add>(dv, d_out, shared_.weights);
    if (kStages > 1) fetch(n + 1);
    wait_for_matmuls<0>(dv, d_state_);
    if constexpr (kDelta) solve<Terms::down>(dv, stage.inverse, shares);
    round_to(d_out, dv);
    if constexpr (kFindsAll) store_columns(shared_.dv, at_.column, d_out), publish_shared();
    if constexpr (kDelta) {
      multiply(dv, shares.read, -1);
      round_to(factors, dv);
      start_product<Terms::down, Result::add>(d_state_, factors, stage.k);
      if constexpr (!kFindsAll) wait_for_matmuls<0>(d_state_);
    }
    __syncthreads();
  }

  HEED_DEVICE void differentiate(int n, Stage& stage, const Shares& shares) {
    // Three small blocks share the registers, so each has fewer matmuls under way.
    constexpr bool kRunsAhead = kSize > kSide;
    const int first = at_.group * kSide;  // of the warpgroup's columns of dQ and dK
    const int tokens[2] = {at_.row + Square::row(0), at_.row + Square::row(1)};
    Sums<kPairs> d_weights, d_overlaps;
    Square dq, reader, writer;
    shared_.late.wait(n);
    start_product<Terms::along>(d_weights, stage.d_out, shared_.u, at_.first_key);
    if constexpr (kDelta) start_product<Terms::along>(d_overlaps, shared_.dv, shared_.u, at_.first_key);
    if constexpr (kRunsAhead) start_product<Terms::down>(dq, stage.d_out, shared_.state, first);
    if (at_.is_copier(1)) shared_.dv.write(scan_.out, segment_.b, segment_.h, top(n), 0);
    wait_for_matmuls<kRunsAhead>(d_weights, d_state_);
    if constexpr (kDelta) pin(d_overlaps);
    // Of a token's pair with itself, in the lane that has it: dV · U, or without the delta rule dP. That then
    // stays out of log_decay's terms, where it would cancel but for a noise that a slope's gradient sums over
    // all tokens.
    float own_pair[2] = {};
    for_each_pair<kPairs>(shares, at_.row, at_.first_key, [&](int i, int j, int distance, float decay) {
      if (distance == 0) own_pair[i] = kDelta ? d_overlaps(i, j) : work_.p.scale * d_weights(i, j);
      d_weights(i, j) = distance >= (kDelta ? 0 : 1) ? work_.p.scale * decay * d_weights(i, j) : 0;
      d_overlaps(i, j) = distance > 0 ? -decay * d_overlaps(i, j) : 0;
    });
    store_rows(shared_.weights, at_.row, at_.first_key, d_weights);
    if constexpr (kDelta) store_rows(stage.inverse, at_.row, at_.first_key, d_overlaps);
    publish_shared();

    if constexpr (!kRunsAhead) start_product<Terms::down>(dq, stage.d_out, shared_.state, first);
    if constexpr (kDelta) start_product<Terms::down>(reader, shared_.dv, shared_.state, first);
    unrolled<2>([&](int i) {
      if (tokens[i] / kPairs != at_.group || tokens[i] % 8 / 2 != lane() % 4) return;
      if constexpr (kDelta) store_d_beta(top(n) + tokens[i], own_pair[i], shares.beta[tokens[i]]);
      if constexpr (!kDelta) shared_.diagonal[tokens[i]] = own_pair[i];
    });
    const auto multiply_rows = [&](Square& x, const float* of_tokens, float scale) {
      const float own[2] = {scale * of_tokens[tokens[0]], scale * of_tokens[tokens[1]]};
      x.for_each([&](float& value, int i, int) { value *= own[i]; });
    };
    float past_end = shares.read[kSide - 1] * states_dot(), ends[2] = {};
    wait_for_matmuls<kDelta ? 1 : 0>(dq);
    multiply_rows(dq, shares.read, work_.p.scale);
    if (at_.is_copier(1)) wait_for_stores();
    if constexpr (kDelta) wait_for_matmuls<0>(reader), multiply_rows(reader, shares.read, -1);
    __syncthreads();

    start_product<Terms::down, Result::add>(dq, shared_.weights, stage.k, first);
    if constexpr (kRunsAhead) start_product<Terms::down>(writer, shared_.u, shared_.d_state, first);
    if constexpr (kDelta) start_product<Terms::down, Result::add>(reader, stage.inverse, stage.k, first);
    fetch_state(n + 1);
    const auto with_rows = [&](Square& x, const Tile<kSide, kSize>& tile, const auto& body) {
      Fragment own[kSteps];
      unrolled<kSteps>([&](int c) { own[c] = tile.template load<Order::down>(at_.row, first + 16 * c); });
      for_each_with(x, own, body);
    };
    wait_for_matmuls<kDelta + kRunsAhead>(dq);
    with_rows(dq, stage.q, [&](float x, float q, int i, int) { ends[i] += x * q; });
    const auto add_diagonal = [&](Square& x, const Tile<kSide, kSize>& tile) {
      const float own[2] = {shared_.diagonal[tokens[0]], shared_.diagonal[tokens[1]]};
      with_rows(x, tile, [&](float& value, float other, int i, int) { value += own[i] * other; });
    };
    if (!kDelta) add_diagonal(dq, stage.k);
    store_rows(stage.d_out, at_.row, first, dq);
    if constexpr (!kRunsAhead) start_product<Terms::down>(writer, shared_.u, shared_.d_state, first);
    wait_for_matmuls<0>(writer);
    if constexpr (kDelta) pin(reader);
    multiply_rows(writer, shares.write, 1);
    float written[2] = {}, read[2] = {};
    with_rows(writer, stage.k, [&](float& x, float k, int i, int j) {
      written[i] += x * k;
      if (kDelta) x += reader(i, j), read[i] += reader(i, j) * k;
    });
    // All of dK will count as written, so what was read counts twice.
    unrolled<2>([&](int i) { ends[i] += 2 * read[i]; });
    Fragment of_weights[kSteps], of_overlaps[kSteps];
    load_columns(of_weights, shared_.weights, at_.row);
    if constexpr (kDelta) load_columns(of_overlaps, stage.inverse, at_.row);
    start_product<Terms::down, Result::add>(writer, of_weights, stage.q, first);
    if constexpr (kDelta) start_product<Terms::down, Result::add>(writer, of_overlaps, stage.k, first);
    past_end += written[0] + written[1];
    for (int lanes = 1; lanes < 32; lanes *= 2) past_end += exchange(past_end, lanes);
    if (lane() == 0) shared_.past_end[at_.warp] = past_end;
    wait_for_matmuls<0>(writer);
    with_rows(writer, stage.k, [&](float x, float k, int i, int) { ends[i] -= x * k; });
    if (!kDelta) add_diagonal(writer, stage.q);
    store_rows(shared_.dv, at_.row, first, writer);
    publish_shared();
    unrolled<2>([&](int i) {
      for (int lanes = 1; lanes < 4; lanes *= 2) ends[i] += exchange(ends[i], lanes);
      if (lane() % 4 == 0) shared_.ends[at_.group][tokens[i]] = ends[i];
    });
    const int token = kSide - 2 - 2 * lane();  // of this lane's two, in store_d_log_decay()
    const float faded[3] = {token > 0 ? shares.faded[token - 1] : 0, shares.faded[token],
                            shares.faded[token + 1]};
    __syncthreads();

    if (at_.is_copier(0)) stage.d_out.write(maps_.dq, segment_.b, segment_.h, top(n), 0);
    if (at_.is_copier(1)) shared_.dv.write(maps_.dk, segment_.b, segment_.h, top(n), 0);
    fetch_u(n + 1);
    if (at_.warp == 1) store_d_log_decay(n, token, faded);
  }

  // This lane's part of the sum of S ∘ dS. It lies on the diagonal of a matmul.
  HEED_DEVICE float states_dot() const {
    float sums[2][4] = {};
    unrolled<kSize / 16>([&](int c) {
      const Fragment a = shared_.state.template load<Order::down>(at_.column, 16 * c);
      const Fragment b = shared_.d_state.template load<Order::down>(at_.column, 16 * c);
      unrolled<2>([&](int i) { mma<BFloat16>(sums[i], a, b.quarter[i], b.quarter[i + 2]); });
    });
    const int distance = Square::row(0) - Square::column(0);
    return distance == 0 ? sums[0][0] + sums[1][2] : distance == 1 ? sums[0][1] + sums[1][3] : 0;
  }

  // dV and U each have beta as a factor.
  HEED_DEVICE void store_d_beta(int token, float along, float beta) const {
    const Tokens& to = maps_.g.d_beta;
    if (to && token < work_.p.length)
      to.store(to.offset(segment_.b, segment_.h, token), __fdividef(along, beta * beta));
  }

  // Nothing passes a token that wipes the state out, whatever rounding has left in its sum.
  HEED_DEVICE void store_d_log_decay(int n, int token, const float (&faded)[3]) const {
    const Tokens& to = maps_.g.d_log_decay;
    if (!to) return;
    float ends[2] = {}, past_end = 0;
    for (const auto& of_group : shared_.ends) ends[0] += of_group[token], ends[1] += of_group[token + 1];
    for (const float of_warp : shared_.past_end) past_end += of_warp;
    const float sum = past_end + running_sum(ends[0] + ends[1]);
    unrolled<2>([&](int i) {
      if (top(n) + token + i >= work_.p.length) return;
      to.store(to.offset(segment_.b, segment_.h, top(n) + token + i),
               faded[i + 1] - faded[i] > kForgotten ? 0 : sum - i * ends[0]);
    });
  }

  Shared<kSize>& shared_;
  const Work& work_;
  const Scan& scan_;
  const GradientMaps& maps_;
  Segment<kSize> segment_;
  Place<kSize> at_;
  int fetched_head_ = segment_.h / (at_.is_copier(1)   ? work_.p.v
                                    : at_.is_copier(2) ? work_.p.q
                                                       : work_.p.k)
                                       .group;
  Sums<kSize> d_state_;
};

template <int kSize, bool kDelta, bool kFindsAll>
__global__ void __launch_bounds__(2 * kSize, kSize == kSide ? 3 : 1)
    scan_backward(const __grid_constant__ Work work, const __grid_constant__ Scan scan,
                  const __grid_constant__ GradientMaps maps) {
  if constexpr (kIsTarget) {
    extern __shared__ __align__(1024) char memory[];
    Scanner<kSize, kDelta, kFindsAll>(*reinterpret_cast<Shared<kSize>*>(memory), work, scan, maps).run();
  }
}

}  // namespace

void start_backward_scan(const Work& work, const Scan& scan, const GradientMaps& maps, dim3 blocks) {
  if (scan.is_summing && !work.p.beta) return start_forward_scan(work, scan, false, blocks);
  with_variant(work, [&]<int kSize, bool kDelta>() {
    static_assert(sizeof(Shared<kSize>) <= kHopperSharedBytes);
    start("gated gradients",
          scan.is_summing ? scan_backward<kSize, true, false> : scan_backward<kSize, kDelta, true>,
          {blocks, 2 * kSize, sizeof(Shared<kSize>)}, work, scan, maps);
  });
}

}  // namespace heed::gated::on_hopper
