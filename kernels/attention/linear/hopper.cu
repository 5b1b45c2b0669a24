// The scan on wgmma, 64 tokens at a time. As in portable.cu it works on the transposes of the state and the
// output, so that the state stays in registers. TMA cannot reverse rows, so a reverse scan counts a tile's
// tokens from its end.
//
// Warps    One or two warpgroups, which each own 64 columns of the state and of the output. All are
//          consumers, and one lane of some also issues TMA: a warpgroup's first warp stores its output and
//          its second loads its v, and warps 2 and 3 load k and q.
// Barriers `full`, for each stage, completes when its loads have arrived. The __syncthreads() after a chunk
//          frees the stage and completes the output. Named barrier 1 + warpgroup comes between the writing of
//          a warpgroup's weights and the matmul that reads them.
// Shared   8 KiB of output for each warpgroup, and 2 to 4 stages with q, k and v. The weights
//          take the place of v once it is in registers. 2 KiB hold the barriers and the decays.
#include "kernels/attention/linear/segment.cuh"
#include "kernels/gpu/hopper.cuh"

namespace heed::lightning {
namespace {

using namespace hopper;

constexpr int kSide = HopperTile::kSide;
static_assert(kSide == kGroupRows);

struct ScanMaps {
  struct {
    TileMap q, k, v, out;
  } of[ScanGroup::kMostScans];
};

template <int kDepth>
struct Stage {
  Tile<kSide, kDepth> q, k;
  Tile<kSide, kSide> v[HopperTile{kDepth}.most_groups()];  // and then the weights, keys by queries
};

// The stages come last, so that those which the plan leaves out take no room.
template <int kDepth>
struct Shared {
  Tile<kSide, kSide> out[HopperTile{kDepth}.most_groups()];
  Barrier full[HopperTile::kMostStages];
  float reads[kSide], writes[kSide];  // by row
  int documents[kSide];
  float decays[kSide + 1];
  float pairs[2 * kSide];  // by a query's row less a key's, plus kSide
  Stage<kDepth> stages[HopperTile::kMostStages];
};

// Calls body(element, view, row) for a lane's share of a warp's transposed tile of a state.
template <class Tile, class Body>
HEED_DEVICE void for_each_element(Tile& tile, const StateView& state, const Body& body) {
  if (state.columns <= 0) return;
  const StateView own[2] = {state.from(Tile::column(0), Tile::row(0)),
                            state.from(Tile::column(0), Tile::row(1))};
  tile.for_each([&](float& x, int i, int j) { body(x, own[i], j / 2 * 8 + j % 2); });
}

template <class T, int kDepth, bool kAnswers>
class Scanner {
 public:
  HEED_DEVICE Scanner(Shared<kDepth>& shared, const Segment& segment, const ScanMaps& maps)
      : shared_(shared),
        segment_(segment),
        p_(segment.p),
        maps_(maps.of[segment.scan]),
        first_column_((segment.part * groups() + group_) * kSide) {}

  HEED_DEVICE void run() {
    const int stages = segment_.work.stages;
    if (threadIdx.x == 0) {
      for (Barrier& full : shared_.full) full.init(groups() + (kAnswers ? 2 : 1));
      publish_shared();
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < stages; ++i) fetch(i, segment_.begin + i * kSide);
    if (threadIdx.x <= kSide) shared_.decays[threadIdx.x] = decay_over(threadIdx.x, segment_.slope);
    const int distance = p_.is_reverse() ? kSide - threadIdx.x : threadIdx.x - kSide;
    if (group_ == 0)
      shared_.pairs[threadIdx.x] = distance < (p_.diagonal ? 0 : 1)
                                       ? 0
                                       : p_.scale / sum_scale<T>(p_) * decay_over(distance, segment_.slope);
    for_each_element(state_, segment_.first_state(0).from(0, first_column_ + own_),
                     [by = 1 / state_scale<T>(p_)](float& x, const StateView& view, int row) {
                       x = by * view.load(row, 0);
                     });
    __syncthreads();

    int known_rows = 0;
    uint64_t known_starts = 0;
    bool is_broken = false;
    for (int top = segment_.begin, slot = 0, phase = 0; top < segment_.end; top += kSide) {
      const Chunk chunk = segment_.chunk<kSide>(top, shared_.decays);
      if (chunk.rows != known_rows || chunk.starts != known_starts) set_factors(chunk);
      known_rows = chunk.rows, known_starts = chunk.starts;
      is_broken |= chunk.starts != 0;

      shared_.full[slot].wait(phase);
      take(shared_.stages[slot], chunk);
      __syncthreads();  // The stage has been read, and the output is complete.
      if (kAnswers && is_writer())
        shared_.out[group_].write(maps_.out, segment_.b, segment_.h, row_of(top), first_column_);
      fetch(slot, top + stages * kSide);
      if (++slot == stages) slot = 0, ++phase;
    }

    segment_.note_loss(is_broken);
    for_each_element(
        state_, segment_.last_state(0).from(0, first_column_ + own_),
        [by = state_scale<T>(p_)](float x, const StateView& view, int row) { view.store(row, 0, by * x); });
    if (is_writer()) wait_for_stores();
  }

 private:
  using Square = WarpTile<T, 16, kSide>;
  static constexpr int kSteps = kSide / 16;

  HEED_DEVICE static int groups() { return kDepth == kSide ? 1 : blockDim.x / kGroupThreads; }
  HEED_DEVICE static bool is_writer() { return threadIdx.x % kGroupThreads == 0; }

  HEED_DEVICE int row_of(int top) const {
    return p_.is_reverse() ? static_cast<int>(p_.length) - kSide - top : top;
  }

  // Starting a copy takes long, so each warp has its own: the first writes, and the others fetch.
  HEED_DEVICE void fetch(int slot, int top) {
    if (top >= segment_.end || lane() != 0) return;
    Stage<kDepth>& stage = shared_.stages[slot];
    const auto fill = [&](auto& tile, const TileMap& map, int column) {
      shared_.full[slot].expect(sizeof(tile));
      tile.fill(map, segment_.b, fetched_head_, row_of(top), column, shared_.full[slot]);
    };
    if (warp_ % 4 == 1) fill(stage.v[group_], maps_.v, first_column_);
    if (warp_ == 2) fill(stage.k, maps_.k, 0);
    if (warp_ == 3 && kAnswers) fill(stage.q, maps_.q, 0);
  }

  // Rows past the chunk's lie outside the tensors: they read as 0 and are not written.
  HEED_DEVICE void set_factors(const Chunk& chunk) {
    if (const int row = threadIdx.x; row < kSide) {
      const int token = p_.is_reverse() && row < chunk.rows ? chunk.rows - 1 - row : row;
      shared_.reads[row] = chunk.read(token) / sum_scale<T>(p_) * state_scale<T>(p_);
      shared_.writes[row] = chunk.write(token) / state_scale<T>(p_);
      shared_.documents[row] = __popcll(chunk.starts << (kSide - 1 - token));
    }
    loss_ = chunk.loss(segment_.slope);
    __syncthreads();
  }

  HEED_DEVICE void take(Stage<kDepth>& stage, const Chunk& chunk) {
    Square sums;
    Fragment values[kSteps], written[kSteps];
    const auto load_values = [&] {
      unrolled<kSteps>(
          [&](int c) { values[c] = stage.v[group_].template load<Order::across, true>(16 * c, own_); });
    };
    if constexpr (kAnswers) {
      // The scores come first in fp16, whose state takes long to round, and last where registers are short.
      constexpr bool kIsDeep = kDepth > 128, kIsF16 = std::is_same_v<T, Float16>;
      Square scores;
      Fragment rounded[kDepth / 16];
      if constexpr (kIsF16) start_matmul(scores, stage.q, 0, stage.k), wait_for_matmuls<1>(state_);
      const float units[2] = {unit_of<T>(state_, 0), unit_of<T>(state_, 1)};
      // Most states fit fp16 as they are.
      const bool needs_units =
          kIsF16 && __any_sync(~0U, fminf(units[0], units[1]) < 0x1p-18F || fmaxf(units[0], units[1]) > 1);
      unrolled<kDepth / 16>([&](int c) { rounded[c] = state_.fragment(0, c); });
      if (needs_units) {
        auto scaled = state_;
        scaled.for_each([&](float& x, int i, int) { x *= inverse_of(units[i]); });
        unrolled<kDepth / 16>([&](int c) { rounded[c] = scaled.fragment(0, c); });
      }
      if constexpr (!kIsDeep && !kIsF16) start_matmul(scores, stage.q, 0, stage.k);
      pin(rounded);
      start_matmul(sums, rounded, stage.q, 0);
      if constexpr (kIsDeep) wait_for_matmuls<0>(sums), start_matmul(scores, stage.q, 0, stage.k);
      load_values();
      wait_for_matmuls<kIsDeep ? 0 : 1>(scores);
      post_weights(stage, scores, chunk);
      wait_for_matmuls<0>(sums);
      if (needs_units) sums.for_each([&](float& x, int i, int) { x *= units[i]; });
      sums.for_each([&](float& x, int, int j) {
        const float2 by = factors(shared_.reads, j / 2);
        x *= j % 2 == 0 ? by.x : by.y;
      });
    } else {
      load_values();
    }

    unrolled<4 * kSteps>([&](int i) {
      const float2 pair = unpack_pair<T>(values[i / 4].quarter[i % 4]), by = factors(shared_.writes, i / 2);
      written[i / 4].quarter[i % 4] = pack_pair<T>(pair.x * by.x, pair.y * by.y);
    });
    state_.for_each([&](float& x, int, int) { x -= loss_ * x; });
    pin(state_);
    if constexpr (kAnswers) {
      if (is_writer()) wait_for_stores();
      // The warpgroup's weights are complete, and its last output has left.
      named_sync<kGroupThreads>(1 + group_);
      start_sum(sums, values, stage.v[group_]);
    }
    start_advance(written, stage.k);
    if constexpr (kAnswers) {
      wait_for_matmuls<1>(sums);
      sums.for_each([by = sum_scale<T>(p_)](float& x, int, int) { x *= by; });
      unrolled<kSteps>(
          [&](int c) { shared_.out[group_].store_transposed(16 * c, own_, sums.fragment(0, c)); });
      publish_shared();
    }
    wait_for_matmuls<0>(state_);
  }

  // A wgmma here has at most 128 columns.
  HEED_DEVICE void start_advance(Fragment (&written)[kSteps], const Tile<kSide, kDepth>& k) {
    constexpr int kPart = std::min(kDepth, 128);
    auto* parts = reinterpret_cast<WarpTile<T, 16, kPart>*>(&state_);
    pin(written), pin(state_);
    wgmma_fence();
    unrolled<kDepth / kPart>([&](int n) {
      unrolled<kSteps>([&](int i) { wgmma(parts[n], written[i], k.descriptor(16 * i, n * kPart)); });
    });
    wgmma_commit();
  }

  // A warp overwrites only the values that it has taken.
  HEED_DEVICE void post_weights(Stage<kDepth>& stage, Square& scores, const Chunk& chunk) {
    const float* pairs = shared_.pairs + (kSide + own_ + Square::row(0) - Square::column(0));
    scores.for_each([&](float& x, int i, int j) { x *= pairs[8 * (i - j / 2) - j % 2]; });
    Fragment weights[kSteps];
    unrolled<kSteps>([&](int c) { weights[c] = scores.fragment(0, c); });
    if (chunk.starts != 0) hide_other_documents(weights);
    unrolled<kSteps>([&](int c) { stage.v[group_].store_transposed(16 * c, own_, weights[c]); });
    publish_shared();
  }

  // Of this lane's two tokens in a group of eight.
  HEED_DEVICE static float2 factors(const float* of_rows, int group) {
    return *reinterpret_cast<const float2*>(of_rows + Square::column(2 * group));
  }

  HEED_DEVICE void hide_other_documents(Fragment (&weights)[kSteps]) const {
    unrolled<4 * kSteps>([&](int i) {
      const int own = shared_.documents[own_ + Square::row(i % 2)];
      const int* keys = shared_.documents + Square::column(i / 2 * 2);
      weights[i / 4].quarter[i % 4] &= (keys[0] == own ? 0xffffU : 0) | (keys[1] == own ? 0xffff0000U : 0);
    });
  }

  Shared<kDepth>& shared_;
  const Segment& segment_;
  const ScanProblem& p_;
  const std::remove_extent_t<decltype(ScanMaps::of)>& maps_;
  int warp_ = warp(), group_ = kDepth == kSide ? 0 : warp_ / 4;
  int own_ = warp_ % 4 * 16;  // the first of the warp's 16 columns, and of its 16 queries
  int fetched_head_ = segment_.h / (warp_ == 3 ? p_.q : warp_ == 2 ? p_.k : p_.v).group;
  int first_column_;
  WarpTile<T, 16, kDepth> state_;
  float loss_ = 0;
};

template <class T, int kDepth, bool kAnswers>
__global__ void __launch_bounds__(HopperTile{kDepth}.most_groups() * kGroupThreads,
                                  HopperTile{kDepth}.resident())
    scan(const __grid_constant__ ScanWork work, const __grid_constant__ ScanMaps maps) {
  static_assert(sizeof(Shared<kDepth>) == HopperTile{kDepth}.shared_bytes(HopperTile::kMostStages));
  if constexpr (kIsTarget) {
    extern __shared__ __align__(1024) char memory[];
    const Segment segment(work, kSide, true);
    Scanner<T, kDepth, kAnswers>(*reinterpret_cast<Shared<kDepth>*>(memory), segment, maps).run();
  }
}

template <class T>
auto kernel_of(int depth, bool is_summing) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (depth == 256) return is_summing ? scan<T, 256, false> : scan<T, 256, true>;
  }
  if (depth == 128) return is_summing ? scan<T, 128, false> : scan<T, 128, true>;
  return is_summing ? scan<T, 64, false> : scan<T, 64, true>;
}

}  // namespace

void start_hopper_scans(const Scan* scans, const ScanWork& work, dim3 blocks, const ScanPlan& plan) {
  ScanMaps maps;
  const auto map = [](const Tensor& x) { return TileMap(x, kSide, kSide); };
  for (int i = 0; i < work.count; ++i)
    maps.of[i] = {map(scans[i].q), map(scans[i].k), map(scans[i].v), map(scans[i].out)};
  const int depth = HopperTile::of(scans[0].q.size(3)).depth;
  const auto kernel = scans[0].q.dtype() == DType::f16 ? kernel_of<Float16>(depth, work.is_summing)
                                                       : kernel_of<BFloat16>(depth, work.is_summing);
  start("lightning scan", kernel,
        {blocks, static_cast<unsigned>(plan.columns / kSide * kGroupThreads), plan.shared_bytes}, work, maps);
}

}  // namespace heed::lightning
