// The scan on tensor cores. A warp owns some columns of the state and of the output, and works on their
// transposes: the state is then a left operand, which mma takes straight from the fp32 registers that
// summed it. The warps share the chunk's q, k and weights, and later chunks arrive while they work.
#include <utility>

#include "kernels/attention/linear/segment.cuh"
#include "kernels/attention/strided.cuh"
#include "kernels/gpu/mma.cuh"

namespace heed::lightning {
namespace {

constexpr int kChunk = ScanProblem::kChunk;
static_assert(kChunk == 32, "a lane stands for a token of the chunk, whose weights are four fragments");

template <int kIndex>
struct BlockShape {
  static constexpr int kDepth = kScanTiles[kIndex].depth;
  static constexpr int kWarps = kScanTiles[kIndex].warps;
  static constexpr int kWarpColumns = kScanTiles[kIndex].warp_columns;
  static constexpr int kColumns = kScanTiles[kIndex].columns();
  static constexpr int kBlock = kScanTiles[kIndex].threads();
  static constexpr int kResident = kScanTiles[kIndex].resident;
  static constexpr int kStages = kScanTiles[kIndex].most_stages;
  static constexpr int kPlanes = kScanTiles[kIndex].by_distance ? 2 : 1;
};

template <class T, class S>
struct Stage {
  SharedTile<T, kChunk, S::kDepth> q, k;
  SharedTile<T, kChunk, S::kColumns> v;
};

// The stages come last, so that those which the plan leaves out take no room.
template <class T, class S>
struct Shared {
  SharedTile<T, kChunk, kChunk> weights;
  float sums[kChunk][S::kColumns + 4];  // padded, so that a warp's transposed writes meet in no bank
  float decays[kChunk + 4];
  Stage<T, S> stages[S::kStages];
};

template <class T, class S>
class Scanner {
 public:
  HEED_DEVICE Scanner(Shared<T, S>& shared, const Segment& segment)
      : shared_(shared),
        segment_(segment),
        p_(segment.p),
        first_column_(segment.part * S::kColumns),
        columns_(p_.v.columns - first_column_),
        warp_(warp()),
        q_(head_of(p_.q)),
        k_(head_of(p_.k)),
        v_(head_of(p_.v) + first_column_) {
    if (segment.answers && !p_.addend && p_.out.dtype == p_.q.dtype && p_.out.has_aligned_rows())
      direct_out_ = head_of(p_.out) + first_column_;
  }

  HEED_DEVICE void run() {
    for (int i = threadIdx.x; i <= kChunk; i += S::kBlock) shared_.decays[i] = decay_over(i, segment_.slope);
    for_each_state([&](int plane) { return segment_.first_state(plane); },
                   [by = 1 / state_scale<T>(p_)](float& x, const StateView& view, int row) {
                     x = by * view.load(row, 0);
                   });

    // The first rounds only fetch, and the last one only writes.
    const int stages = segment_.work.stages, lead = (stages - 1) * kChunk;
    unsigned known_starts = 0;
    bool is_broken = false;
    for (int first = segment_.begin - lead, slot = 0;; first += kChunk) {
      __syncthreads();  // The last chunk's stage has been read, and its sums are complete.
      if (first + lead < segment_.end) fetch(shared_.stages[slot], first + lead);
      commit_copies();
      slot = slot + 1 == stages ? 0 : slot + 1;
      if (segment_.answers && first > segment_.begin) write_sums(first - kChunk);
      if (first >= segment_.end) break;
      if (first < segment_.begin) continue;

      const Chunk chunk = segment_.chunk(first, shared_.decays);
      if (first == segment_.begin || chunk.starts != known_starts || chunk.rows < kChunk) set_factors(chunk);
      known_starts = chunk.starts;
      is_broken |= chunk.starts != 0;
      await_chunk(stages);
      if (segment_.answers) answer(shared_.stages[slot], chunk);
      advance(shared_.stages[slot], chunk);
    }

    segment_.note_loss(is_broken);
    for_each_state(
        [&](int plane) { return segment_.last_state(plane); },
        [by = state_scale<T>(p_)](float x, const StateView& view, int row) { view.store(row, 0, by * x); });
  }

 private:
  // A row of these is a column of v. With two planes, the far one lies below the near one.
  using State = WarpTile<T, S::kPlanes * S::kWarpColumns, S::kDepth>;
  using Read = WarpTile<T, S::kPlanes * S::kWarpColumns, kChunk>;
  using Sums = WarpTile<T, S::kWarpColumns, kChunk>;
  using Scores = WarpTile<T, 16, 16>;
  static constexpr int kOwnRows = Sums::kOwnRows, kFragments = S::kWarpColumns / 16;
  static constexpr int kQuarters = (4 + S::kWarps - 1) / S::kWarps;  // of the weights, that a warp makes

  template <class View, class Body>
  HEED_DEVICE void for_each_state(const View& view_of, const Body& body) {
    unrolled<S::kPlanes>([&](int plane) {
      const StateView whole = view_of(plane);
      if (whole.data == nullptr) return;
      unrolled<kOwnRows>([&](int i) {
        const StateView own =
            whole.from(State::column(0), first_column_ + warp_ * S::kWarpColumns + State::row(i));
        if (own.columns <= 0) return;
        unrolled<State::kOwnColumns>(
            [&](int j) { body(state_(plane * kOwnRows + i, j), own, j / 2 * 8 + j % 2); });
      });
    });
  }

  HEED_DEVICE static void await_chunk(int stages) {
    static_assert(S::kStages <= 4);
    if (stages == 1) return await_batches<0>();
    if (stages == 2) return await_batches<1>();
    stages == 3 ? await_batches<2>() : await_batches<3>();
  }

  HEED_DEVICE T* head_of(const ScanProblem::Operand& x) const {
    return x.at<T>(x.offset(segment_.b, segment_.h / x.group, 0));
  }

  HEED_DEVICE void fetch(Stage<T, S>& stage, int first) const {
    const auto fill = [&](auto& tile, const T* head, const ScanProblem::Operand& x, int columns) {
      const int rows = static_cast<int>(x.rows) - first;
      tile.template fill<S::kBlock>(head + first * x.stride[2], x.stride[2], rows, columns);
    };
    if (segment_.answers) fill(stage.q, q_, p_.q, p_.q.columns);
    fill(stage.k, k_, p_.k, p_.k.columns);
    fill(stage.v, v_, p_.v, columns_);
  }

  // Without documents, all whole chunks have the same factors.
  HEED_DEVICE void set_factors(const Chunk& chunk) {
    const float by = 1 / sum_scale<T>(p_);
    unrolled<kQuarters>([&](int n) {
      const int quarter = (warp_ + n * S::kWarps) % 4;
      pairs_[n].for_each([&](float& x, int i, int j) {
        x = by * chunk.pair(quarter / 2 * 16 + Scores::row(i), quarter % 2 * 16 + Scores::column(j));
      });
    });
    read_ = chunk.read(lane()) * by * state_scale<T>(p_);
    write_ = chunk.write(lane()) / state_scale<T>(p_);
    loss_ = chunk.loss(segment_.slope);
  }

  HEED_DEVICE Fragment values(const Stage<T, S>& stage, int r, int step) const {
    return stage.v.template load<Order::across, true>(16 * step, warp_ * S::kWarpColumns + 16 * r);
  }

  // q · state, before any decay.
  HEED_DEVICE Read read_state(const Stage<T, S>& stage) {
    float unit[State::kOwnRows];
    State scaled = state_;
    unrolled<State::kOwnRows>([&](int i) { unit[i] = unit_of<T>(state_, i); });
    scaled.for_each([&](float& x, int i, int) { x *= inverse_of(unit[i]); });
    Read read;
    read.template add_matmul<S::kDepth>(
        [&](int r, int step) { return scaled.fragment(r, step); },
        [&](int c, int step) { return stage.q.template load<Order::across>(16 * c, 16 * step); });
    read.for_each([&](float& x, int i, int) { x *= unit[i]; });
    return read;
  }

  HEED_DEVICE void answer(const Stage<T, S>& stage, const Chunk& chunk) {
    unrolled<kQuarters>([&](int n) {
      const int quarter = warp_ + n * S::kWarps, query = quarter / 2 * 16, key = quarter % 2 * 16;
      if (S::kWarps > 4 && quarter >= 4) return;
      Scores scores;
      scores.add_dots(stage.q, query, stage.k, key);
      scores.for_each([&](float& x, int i, int j) { x = pairs_[n](i, j) == 0 ? 0 : x * pairs_[n](i, j); });
      shared_.weights.store(query, key, scores.fragment(0, 0));
    });

    Read read = read_state(stage);
    Sums sums;
    unrolled<Sums::kOwnColumns>([&](int j) {
      const float factor = __shfl_sync(~0U, read_, Sums::column(j));
      unrolled<kOwnRows>([&](int i) {
        float x = read(i, j);
        if constexpr (S::kPlanes == 2) x = x * chunk.read_distance(Sums::column(j)) + read(kOwnRows + i, j);
        sums(i, j) = x * factor;
      });
    });

    __syncthreads();  // The weights are complete.
    sums.template add_matmul<kChunk>(
        [&](int r, int step) { return values(stage, r, step); },
        [&](int c, int step) { return shared_.weights.template load<Order::across>(16 * c, 16 * step); });
    sums.for_each([&](float x, int i, int j) {
      shared_.sums[Sums::column(j)][warp_ * S::kWarpColumns + Sums::row(i)] = x * sum_scale<T>(p_);
    });
  }

  HEED_DEVICE void advance(const Stage<T, S>& stage, const Chunk& chunk) {
    if constexpr (S::kPlanes == 2) {
      state_.for_each([&](float x, int i, int j) {
        if (i < kOwnRows) state_(kOwnRows + i, j) += chunk.rows * x;
      });
    }
    state_.for_each([&](float& x, int, int) { x -= loss_ * x; });

    float factors[S::kPlanes][Sums::kOwnColumns];
    unrolled<Sums::kOwnColumns>([&](int j) {
      factors[0][j] = __shfl_sync(~0U, write_, Sums::column(j));
      if constexpr (S::kPlanes == 2) factors[1][j] = factors[0][j] * chunk.write_distance(Sums::column(j));
    });
    const auto written = [&](int r, int step) {
      Fragment v = values(stage, r % kFragments, step);
      unrolled<4>([&](int i) {
        const float2 pair = unpack_pair<T>(v.quarter[i]);
        const int plane = r / kFragments, j = 4 * step + i / 2 * 2;
        v.quarter[i] = pack_pair<T>(pair.x * factors[plane][j], pair.y * factors[plane][j + 1]);
      });
      return v;
    };
    state_.template add_weighted<kChunk>(written, stage.k, 0, 0);
  }

  // The whole block writes the chunk's output, a pack a thread, so that rows leave in one piece.
  HEED_DEVICE void write_sums(int first) const {
    constexpr int kAcross = S::kColumns / kPack, kDown = S::kBlock / kAcross;
    const int top = threadIdx.x / kAcross, column = threadIdx.x % kAcross * kPack;
    const int rows = min(segment_.end - first, kChunk), count = columns_ - column;
    const auto offset = [&](const Strided& x, int row) {
      return x.offset(segment_.b, segment_.h, first + row, first_column_ + column);
    };
    if (direct_out_ != nullptr && rows == kChunk && count >= kPack) {
      T* to = direct_out_ + (first + top) * p_.out.stride[2] + column;
      unrolled<kChunk / kDown>([&](int i) {
        const auto* from = reinterpret_cast<const float4*>(&shared_.sums[top + i * kDown][column]);
        const float4 a = from[0], b = from[1];
        const uint4 pack = {pack_pair<T>(a.x, a.y), pack_pair<T>(a.z, a.w), pack_pair<T>(b.x, b.y),
                            pack_pair<T>(b.z, b.w)};
        // nvcc would split an assignment into narrower stores.
        __stwb(reinterpret_cast<uint4*>(to + i * kDown * p_.out.stride[2]), pack);
      });
      return;
    }
#pragma unroll 1
    for (int row = top; row < rows && count > 0; row += kDown) {
      Pack sum = {};
      if (p_.addend) load(sum, p_.addend, offset(p_.addend, row), count);
      unrolled<kPack>([&](int i) { sum[i] += shared_.sums[row][column + i]; });
      store(p_.out, offset(p_.out, row), sum, count);
    }
  }

  Shared<T, S>& shared_;
  const Segment& segment_;
  const ScanProblem& p_;
  int first_column_, columns_, warp_;
  const T *q_, *k_, *v_;
  T* direct_out_ = nullptr;  // if it takes whole packs of T as they are
  State state_;
  Scores pairs_[kQuarters];
  float read_ = 0, write_ = 0, loss_ = 0;  // The first two belong to the lane's token.
};

template <class T, class S>
__global__ void __launch_bounds__(S::kBlock, S::kResident) scan(const __grid_constant__ ScanWork work) {
  if constexpr (kHasTensorCores<T>) {
    extern __shared__ uint4 memory[];
    const Segment segment(work);
    Scanner<T, S>(*reinterpret_cast<Shared<T, S>*>(memory), segment).run();
  }
}

template <class T, int... kIndex>
auto kernel_of(int tile, std::integer_sequence<int, kIndex...>) {
  static_assert(((sizeof(Shared<T, BlockShape<kIndex>>) ==
                  kScanTiles[kIndex].shared_bytes(BlockShape<kIndex>::kStages)) &&
                 ...));
  return std::array{&scan<T, BlockShape<kIndex>>...}[tile];
}

}  // namespace

void start_portable_scans(const ScanWork& work, dim3 blocks, const ScanPlan& plan) {
  constexpr auto kTiles = std::make_integer_sequence<int, kScanTiles.size()>();
  const auto kernel = work.scans[0].q.dtype == DType::f16 ? kernel_of<Float16>(plan.tile, kTiles)
                                                          : kernel_of<BFloat16>(plan.tile, kTiles);
  const auto threads = static_cast<unsigned>(kScanTiles[plan.tile].threads());
  start("lightning scan", kernel, {blocks, threads, plan.shared_bytes}, work);
}

}  // namespace heed::lightning
