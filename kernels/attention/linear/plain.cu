// The scan without tensor cores. A block takes 64 columns of one head through its segment, and keeps their
// state in registers. Operands pass through shared memory 64 features at a time, so any head size fits. A
// thread owns four columns: in two rows of the chunk, and in four of every 64 rows of the state.
#include "kernels/attention/linear/segment.cuh"
#include "kernels/attention/strided.cuh"
#include "kernels/gpu/mma.cuh"

namespace heed::lightning {
namespace {

constexpr int kChunk = ScanProblem::kChunk, kSide = ScanPlan::kPlainColumns;
static_assert(kThreads * kPack == kChunk * kSide && kThreads * 16 == kSide * kSide);

struct alignas(16) Four {
  float at[4];

  HEED_DEVICE void add(float factor, const Four& x) {
    unrolled<4>([&](int i) { at[i] += factor * x.at[i]; });
  }
  HEED_DEVICE void add_dot_to(float& sum, const Four& x) const {
    unrolled<4>([&](int i) { sum += at[i] * x.at[i]; });
  }
};

// Tiles that are read down their columns are padded, so that the reads meet in no bank.
struct Shared {
  Four q[kChunk][kSide / 4 + 1], k[kChunk][kSide / 4 + 1], v[kChunk][kSide / 4];
  Four state[kSide][kSide / 4];
  Four weights[kChunk][kChunk / 4 + 1];
  float writes[2][kChunk], decays[kChunk + 1];
};

// The state has up to kTiles · kSide rows. A second plane has each term times its distance.
template <int kTiles, int kPlanes>
class Scanner {
 public:
  HEED_DEVICE Scanner(Shared& shared, const Segment& segment)
      : shared_(shared), segment_(segment), p_(segment.p), first_column_(segment.part * kSide) {}

  HEED_DEVICE void run() {
    if (threadIdx.x <= kChunk) shared_.decays[threadIdx.x] = decay_over(threadIdx.x, segment_.slope);
    for_each_state([&](int plane) { return segment_.first_state(plane); },
                   [](float& x, const StateView& view, int row, int column) { x = view.load(row, column); });
    bool is_broken = false;
    for (int first = segment_.begin; first < segment_.end; first += kChunk) {
      const Chunk chunk = segment_.chunk(first, shared_.decays);
      is_broken |= chunk.starts != 0;
      take(chunk, first);
    }
    segment_.note_loss(is_broken);
    for_each_state([&](int plane) { return segment_.last_state(plane); },
                   [](float x, const StateView& view, int row, int column) { view.store(row, column, x); });
  }

 private:
  template <class View, class Body>
  HEED_DEVICE void for_each_state(const View& view_of, const Body& body) {
    unrolled<kPlanes>([&](int plane) {
      const StateView own = view_of(plane).from(4 * down_, first_column_ + 4 * across_);
      unrolled<kTiles * 16>([&](int i) {
        body(state_[plane][i / 16][i / 4 % 4].at[i % 4], own, i / 16 * kSide + i / 4 % 4, i % 4);
      });
    });
  }

  HEED_DEVICE int64_t offset(const ScanProblem::Operand& x, int row, int column) const {
    return x.offset(segment_.b, segment_.h / x.group, row, column);
  }

  // This thread's pack of a tile. Past the operand's edges it is 0.
  HEED_DEVICE void fetch(Pack& pack, const ScanProblem::Operand& x, int first, int first_column) const {
    const int row = first + threadIdx.x / kPack, column = first_column + threadIdx.x % kPack * kPack;
    load(pack, x, offset(x, row, column), row < x.rows ? x.columns - column : 0);
  }

  template <class Tile>
  HEED_DEVICE static void post(Tile& tile, const Pack& x) {
    Four* to = &tile[threadIdx.x / kPack][threadIdx.x % kPack * 2];
    to[0] = {x[0], x[1], x[2], x[3]}, to[1] = {x[4], x[5], x[6], x[7]};
  }

  HEED_DEVICE void take(const Chunk& chunk, int first) {
    const float loss = chunk.loss(segment_.slope);
    float scores[2][2] = {};
    Four read[kPlanes][2] = {};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int depth = min(p_.q.columns - tile * kSide, kSide);
      if (depth <= 0) break;
      Pack q = {}, k, v;
      if (segment_.answers) fetch(q, p_.q, first, tile * kSide);
      fetch(k, p_.k, first, tile * kSide);
      if (tile == 0) fetch(v, p_.v, first, first_column_);
      __syncthreads();  // The decays are written, and the last tiles have been read.
      post(shared_.q, q), post(shared_.k, k);
      if (tile == 0) post(shared_.v, v);
      if (const int j = threadIdx.x; tile == 0 && j < kChunk) {
        shared_.writes[0][j] = chunk.write(j);
        shared_.writes[1][j] = chunk.write(j) * chunk.write_distance(j);
      }
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        if (plane > 0) __syncthreads();
        unrolled<4>([&](int r) { shared_.state[4 * down_ + r][across_] = state_[plane][tile][r]; });
        __syncthreads();
        if (segment_.answers) read_tile(read[plane], plane == 0 ? scores : nullptr, depth);
      }
      if (4 * down_ < depth) advance(tile, chunk.rows, loss);
    }
    if (segment_.answers) answer(chunk, first, scores, read);
  }

  // Adds the tile's share of q · state, and of q · k.
  HEED_DEVICE void read_tile(Four (&read)[2], float (*scores)[2], int depth) const {
#pragma unroll 2
    for (int d = 0; 4 * d < depth; ++d) {
      const Four q[2] = {shared_.q[2 * down_][d], shared_.q[2 * down_ + 1][d]};
      unrolled<4>([&](int e) {
        const Four state = shared_.state[4 * d + e][across_];
        unrolled<2>([&](int r) { read[r].add(q[r].at[e], state); });
      });
      if (scores == nullptr) continue;
      unrolled<2>([&](int c) {
        const Four k = shared_.k[across_ + 16 * c][d];
        unrolled<2>([&](int r) { q[r].add_dot_to(scores[r][c], k); });
      });
    }
  }

  HEED_DEVICE void advance(int tile, int rows, float loss) {
#pragma unroll
    for (int plane = kPlanes - 1; plane >= 0; --plane) {
      Four written[4] = {};
#pragma unroll 4
      for (int j = 0; j < kChunk; ++j) {
        const Four k = shared_.k[j][down_], v = shared_.v[j][across_];
        unrolled<4>([&](int r) { written[r].add(shared_.writes[plane][j] * k.at[r], v); });
      }
      unrolled<4>([&](int r) {
        Four& state = state_[plane][tile][r];
        if (plane == 1) state.add(rows, state_[0][tile][r]);
        state.add(-loss, state);
        state.add(1, written[r]);
      });
    }
  }

  HEED_DEVICE void answer(const Chunk& chunk, int first, float (&scores)[2][2], Four (&read)[kPlanes][2]) {
    Four sums[2] = {};
    unrolled<2>([&](int r) {
      const int i = 2 * down_ + r;
      unrolled<2>([&](int c) {
        const int j = across_ + 16 * c;
        const float weight = chunk.pair(i, j);
        shared_.weights[i][j / 4].at[j % 4] = weight == 0 ? 0 : weight * scores[r][c];
      });
      if constexpr (kPlanes == 2) read[1][r].add(chunk.read_distance(i), read[0][r]);
      sums[r].add(chunk.read(i), read[kPlanes - 1][r]);
    });
    __syncwarp();  // A warp reads only its own four rows of the weights, and no key after them.
    for (int j = 0; j <= down_ / 2; ++j) {
      const Four weights[2] = {shared_.weights[2 * down_][j], shared_.weights[2 * down_ + 1][j]};
      unrolled<4>([&](int e) {
        const Four v = shared_.v[4 * j + e][across_];
        unrolled<2>([&](int r) { sums[r].add(weights[r].at[e], v); });
      });
    }

    // Two neighbours trade halves, so that each has a pack of one row.
    const bool is_second = across_ % 2 == 1;
    const int row = first + 2 * down_ + is_second, column = first_column_ + across_ / 2 * kPack;
    const int count = row < p_.out.rows ? p_.out.columns - column : 0;
    Pack pack = {};
    if (p_.addend) load(pack, p_.addend, offset(p_.addend, row, column), count);
    unrolled<4>([&](int i) {
      const float got = exchange(is_second ? sums[0].at[i] : sums[1].at[i], 2);
      pack[i] += is_second ? got : sums[0].at[i];
      pack[4 + i] += is_second ? sums[1].at[i] : got;
    });
    store(p_.out, offset(p_.out, row, column), pack, count);
  }

  Shared& shared_;
  const Segment& segment_;
  const ScanProblem& p_;
  int first_column_;
  // Lanes that are one or two apart read the same 16 bytes, which halves the cost of a read.
  int down_ = threadIdx.x / 32 * 2 + threadIdx.x % 2, across_ = threadIdx.x % 32 / 2;
  Four state_[kPlanes][kTiles][4];
};

template <int kTiles, int kPlanes>
__global__ __launch_bounds__(kThreads, kTiles <= 2 ? 2 : 1) void scan(const __grid_constant__ ScanWork work) {
  __shared__ Shared shared;
  const Segment segment(work);
  Scanner<kTiles, kPlanes>(shared, segment).run();
}

}  // namespace

void start_plain_scans(const ScanWork& work, dim3 blocks) {
  constexpr int kMostTiles = ceil_div(Scan::kLargestDepth, kSide);
  const auto kernel = work.planes == 2                       ? scan<kMostTiles, 2>
                      : work.scans[0].q.columns <= 2 * kSide ? scan<2, 1>
                                                             : scan<kMostTiles, 1>;
  start("lightning scan", kernel, {blocks, kThreads}, work);
}

}  // namespace heed::lightning
