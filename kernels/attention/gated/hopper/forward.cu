// The scan along time. With kAnswers it finds the output. Without, it keeps each chunk's S and U for
// backward, or only sums a segment. Without the delta rule it sums a segment's dS too, from q and dO.
//
// Barriers `full`, for each stage, completes when its loads have arrived. A __syncthreads() completes P, of
//          which each warpgroup finds some keys, and another ends the chunk. The stage is then refilled
//          during the next chunk's matmuls.
// Shared   Two or three stages. A warp's output or U takes the place of the values that it has read.
#include "kernels/attention/gated/hopper/work.cuh"

namespace heed::gated::on_hopper {
namespace {

template <int kSize, bool kAnswers>
struct Shared {
  static constexpr int kStages = kSize == kSide ? 2 : 3;

  struct Stage {
    Tile<kAnswers ? kSide : kSize, kSize> q_or_state;
    Tile<kSide, kSize> k, v;
    Tile<kSide, kSide> inverse;
  } stages[kStages];
  Tile<kAnswers ? kSide : 8, kSide> weights;  // unused without kAnswers
  Shares shares[kStages];
  Barrier full[kStages];
};

template <int kSize, bool kDelta, bool kAnswers>
class Scanner {
 public:
  using Memory = Shared<kSize, kAnswers>;

  HEED_DEVICE Scanner(Memory& shared, const Work& work, const Scan& scan)
      : shared_(shared), work_(work), scan_(scan), segment_(work, scan) {}

  HEED_DEVICE void run() {
    if (segment_.count == 0) return;
    if (threadIdx.x == 0) {
      for (Barrier& full : shared_.full) full.init(kAnswers ? 4 : 3);
      publish_shared();
    }
    __syncthreads();
#pragma unroll 1
    for (int n = 0; n < kStages - 1; ++n) fetch(n);
    segment_.load(state_);
#pragma unroll 1
    for (unsigned n = 0; n < segment_.count; ++n) {
      shared_.full[n % kStages].wait(n / kStages);
      take(n, shared_.stages[n % kStages], shared_.shares[n % kStages]);
      __syncthreads();
      if (!scan_.is_summing) write(n);
    }
    segment_.store(state_);
    wait_for_stores();
  }

 private:
  using Stage = typename Memory::Stage;
  static constexpr int kStages = Memory::kStages;

  HEED_DEVICE int fetched_group() const {
    if (at_.is_copier(0)) return scan_.is_reverse ? 1 : work_.p.v.group;
    return at_.is_copier(1) && !scan_.is_reverse ? work_.p.k.group : work_.p.q.group;
  }

  // Each copier first waits for its own stores, which read the stage.
  HEED_DEVICE void fetch(unsigned n) {
    if (threadIdx.x % 32 != 0) return;
    wait_for_stores();
    if (n >= segment_.count) return;
    Stage& stage = shared_.stages[n % kStages];
    Barrier& full = shared_.full[n % kStages];
    const auto fill = [&](auto& tile, const TileMap& map, int column = 0) {
      full.expect(sizeof(tile));
      tile.fill(map, segment_.b, fetched_head_, segment_.chunk(n) * kSide, column, full);
    };
    if (at_.is_copier(0))
      fill(stage.v, scan_.values, segment_.is_identity ? kSize : 0);  // Zeros lie outside.
    if (at_.is_copier(1)) fill(stage.k, scan_.is_reverse ? work_.q : work_.k);
    if (at_.is_copier(2) && kAnswers) fill(stage.q_or_state, work_.q);
    if (at_.is_copier(3)) {
      full.expect(sizeof(Shares) + (kDelta ? sizeof(stage.inverse) : 0));
      load_bytes(&shared_.shares[n % kStages], segment_.shares(n), sizeof(Shares), full);
      if (kDelta)
        stage.inverse.fill(work_.inverse, segment_.b, segment_.h, segment_.chunk(n) * kSide, 0, full);
    }
  }

  HEED_DEVICE void write(unsigned n) {
    const Stage& stage = shared_.stages[n % kStages];
    if (at_.is_copier(0) && (kAnswers || kDelta))
      stage.v.write(scan_.out, segment_.b, segment_.h, segment_.chunk(n) * kSide, 0);
    if (at_.is_copier(2) && !kAnswers)
      stage.q_or_state.write(work_.states, segment_.b, segment_.h, segment_.chunk(n) * kSize, 0);
  }

  HEED_DEVICE void take(int n, Stage& stage, const Shares& shares) {
    Sums<Place<kSize>::kPairs> scores;
    Square u, out;
    Fragment rounded[kSize / 16], values[kSteps], written[kSteps];
    if constexpr (kAnswers) start_product<Terms::along>(scores, stage.q_or_state, stage.k, at_.first_key);
    note_pending<1>(state_);
    round_to(rounded, state_);
    if (!kAnswers && !scan_.is_summing) store_rows(stage.q_or_state, at_.column, 0, rounded);
    if constexpr (kDelta) start_product<Terms::along>(u, rounded, stage.k);
    if constexpr (kAnswers && !kDelta) start_product<Terms::along>(out, rounded, stage.q_or_state);
    note_pending<2>(state_);
    state_.for_each([loss = shares.loss](float& x, int, int) { x -= loss * x; });
    if constexpr (kAnswers) {
      wait_for_matmuls<1>(scores);
      post_weights(shared_.weights, at_.row, at_.first_key, scores, shares, work_.p.scale);
      if constexpr (kDelta) start_product<Terms::along>(out, rounded, stage.q_or_state);
      __syncthreads();
    }
    if constexpr (kAnswers || kDelta) fetch(n + kStages - 1);
    load_columns(values, stage.v, at_.column);

    if constexpr (kDelta) {
      wait_for_matmuls<kAnswers ? 1 : 0>(u);
      for_each_with(u, values, [&](float& x, float v, int, int j) { x = v - of_column(shares.read, j) * x; });
      solve<Terms::along>(u, stage.inverse, shares);
      round_to(values, u);
      multiply(u, shares.write);
      round_to(written, u);
    } else {
      const bool is_reverse = !kAnswers && scan_.is_reverse;
      multiply(written, values, is_reverse ? shares.read : shares.write, is_reverse ? work_.p.scale : 1);
    }
    start_product<Terms::down, Result::add>(state_, written, stage.k);
    if constexpr (kAnswers) {
      wait_for_matmuls<1>(out);
      multiply(out, shares.read, work_.p.scale);
      start_product<Terms::along, Result::add>(out, values, shared_.weights);
    } else if constexpr (kDelta) {
      store_columns(stage.v, at_.column, values);
    } else {
      fetch(n + kStages - 1);
    }
    wait_for_matmuls<0>(state_);
    if constexpr (kAnswers) {
      pin(out);
      round_to(written, out);
      store_columns(stage.v, at_.column, written);
    }
    publish_shared();
  }

  Memory& shared_;
  const Work& work_;
  const Scan& scan_;
  Segment<kSize> segment_;
  Place<kSize> at_;
  int fetched_head_ = segment_.h / fetched_group();
  Sums<kSize> state_;
};

template <int kSize, bool kDelta, bool kAnswers>
__global__ void __launch_bounds__(2 * kSize, kSize == kSide ? 3 : 1)
    scan_forward(const __grid_constant__ Work work, const __grid_constant__ Scan scan) {
  if constexpr (kIsTarget) {
    extern __shared__ __align__(1024) char memory[];
    Scanner<kSize, kDelta, kAnswers>(*reinterpret_cast<Shared<kSize, kAnswers>*>(memory), work, scan).run();
  }
}

}  // namespace

void start_forward_scan(const Work& work, const Scan& scan, bool answers, dim3 blocks) {
  with_variant(work, [&]<int kSize, bool kDelta>() {
    const int64_t bytes = answers ? sizeof(Shared<kSize, true>) : sizeof(Shared<kSize, false>);
    static_assert(sizeof(Shared<kSize, false>) <= kHopperSharedBytes);
    start("gated scan", answers ? scan_forward<kSize, kDelta, true> : scan_forward<kSize, kDelta, false>,
          {blocks, 2 * kSize, bytes}, work, scan);
  });
}

}  // namespace heed::gated::on_hopper
