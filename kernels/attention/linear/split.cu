// The scan in fp32 on tensor cores, with each product as three in tf32. As in portable.cu a warp keeps 16
// columns of the state, transposed, and the next chunk arrives while the block works on this one.
#include "kernels/attention/linear/segment.cuh"

namespace heed::lightning {
namespace {

constexpr int kChunk = ScanProblem::kChunk, kColumns = ScanPlan::kPlainColumns, kBlock = 2 * kColumns;

// Left to itself a tensor core drops a float's last 13 bits, and the errors would all have one sign.
HEED_DEVICE uint32_t nearest_tf32(float x) { return (__float_as_uint(x) + 0x1000) & 0xffffe000; }

// A lane's part of an operand, as the sum of two in tf32.
template <int kCount>
struct Split {
  uint32_t high[kCount], low[kCount];

  template <class... Floats>
  HEED_DEVICE explicit Split(Floats... x)
      : high{nearest_tf32(x)...}, low{__float_as_uint(x - __uint_as_float(nearest_tf32(x)))...} {}
};
using Left = Split<4>;
using Right = Split<2>;

// A tensor core truncates its sum, which would bias a long one, so each product starts from 0.
HEED_DEVICE void add_product(float (&sum)[4], const Left& a, const Right& b) {
  float part[4] = {};
  const auto add = [&](const uint32_t(&x)[4], const uint32_t(&y)[2]) {
    mma_tf32(part, {x[0], x[1], x[2], x[3]}, {y[0], y[1]});
  };
  add(a.low, b.high), add(a.high, b.low), add(a.high, b.high);
  unrolled<4>([&](int i) { sum[i] += part[i]; });
}

// Adds a · bᵀ, where b has 16 rows in Order::across. Unused on sm_75, which has no tf32.
[[maybe_unused]] HEED_DEVICE void add_dots(float (*sums)[4], const Left& a, const Fragment& b) {
  unrolled<2>([&](int i) {
    add_product(sums[i], a, Right(__uint_as_float(b.quarter[2 * i]), __uint_as_float(b.quarter[2 * i + 1])));
  });
}

template <int kDepth>
struct Shared {
  struct Stage {
    SharedTile<float, kChunk, kDepth> q, k;
    SharedTile<float, kChunk, kColumns> v;
  } stages[2];
  float weights[kChunk][kChunk + 8];
  float decays[kChunk + 4];
};

template <int kDepth>
class Scanner {
 public:
  HEED_DEVICE Scanner(Shared<kDepth>& shared, const Segment& segment)
      : shared_(shared), segment_(segment), p_(segment.p), first_column_(segment.part * kColumns) {}

  HEED_DEVICE void run() {
    if (segment_.begin < segment_.end) fetch(shared_.stages[0], segment_.begin);
    if (threadIdx.x <= kChunk) shared_.decays[threadIdx.x] = decay_over(threadIdx.x, segment_.slope);
    for_each_state(segment_.first_state(0),
                   [](float& x, const StateView& view, int row) { x = view.load(row, 0); });
    unsigned known_starts = 0;
    bool is_broken = false;
    for (int first = segment_.begin, slot = 0; first < segment_.end; first += kChunk, slot = 1 - slot) {
      await_copies();  // The last chunk's stage and weights have been read too.
      if (first + kChunk < segment_.end) fetch(shared_.stages[1 - slot], first + kChunk);
      const Chunk chunk = segment_.chunk(first, shared_.decays);
      if (first == segment_.begin || chunk.starts != known_starts || chunk.rows < kChunk) set_factors(chunk);
      known_starts = chunk.starts;
      is_broken |= chunk.starts != 0;
      take(shared_.stages[slot], first);
    }
    segment_.note_loss(is_broken);
    for_each_state(segment_.last_state(0),
                   [](float x, const StateView& view, int row) { view.store(row, 0, x); });
  }

 private:
  using Stage = typename Shared<kDepth>::Stage;
  using Sums = WarpTile<float, 16, kChunk>;
  using Scores = WarpTile<float, 16, 16>;
  static constexpr int kSteps = kChunk / 8;

  // A lane's two neighbours in the state are four rows apart, as an operand in tf32 has them.
  template <class Body>
  HEED_DEVICE void for_each_state(const StateView& whole, const Body& body) {
    if (whole.data == nullptr) return;
    const StateView own[2] = {whole.from(lane() % 4, first_column_ + own_),
                              whole.from(lane() % 4, first_column_ + own_ + 8)};
    state_.for_each([&](float& x, int i, int j) { body(x, own[i], 4 * j); });
  }

  HEED_DEVICE void fetch(Stage& stage, int first) const {
    const auto fill = [&](auto& tile, const ScanProblem::Operand& x, int column) {
      tile.template fill<kBlock>(x.at<float>(x.offset(segment_.b, segment_.h / x.group, first) + column),
                                 x.stride[2], static_cast<int>(x.rows) - first, x.columns - column);
    };
    if (segment_.answers) fill(stage.q, p_.q, 0);
    fill(stage.k, p_.k, 0), fill(stage.v, p_.v, first_column_);
  }

  // Without documents, all whole chunks have the same factors.
  HEED_DEVICE void set_factors(const Chunk& chunk) {
    pairs_.for_each(
        [&](float& x, int i, int j) { x = chunk.pair(query_ + Scores::row(i), key_ + Scores::column(j)); });
    read_ = chunk.read(lane()), write_ = chunk.write(lane()), loss_ = chunk.loss(segment_.slope);
  }

  HEED_DEVICE void take(const Stage& stage, int first) {
    Sums sums, values;
    if (segment_.answers) {
      if (key_ <= query_) post_weights(stage);
      unrolled<kDepth / 8>([&](int step) {
        const float(&x)[4] = state_.block[0][step];
        const Left state(x[0], x[2], x[1], x[3]);
        unrolled<2>([&](int c) {
          add_dots(sums.block[0] + 2 * c, state, stage.q.template load<Order::across>(16 * c, 8 * step));
        });
      });
    }
    values.for_each([&](float& x, int i, int j) { x = stage.v.at[Sums::column(j)][own_ + 8 * i]; });
    advance(stage, values);
    if (!segment_.answers) return;

    sums.for_each([&](float& x, int, int j) { x *= __shfl_sync(~0U, read_, Sums::column(j)); });
    __syncthreads();  // The weights are complete.
    unrolled<kSteps>([&](int step) {
      const float(&x)[4] = values.block[0][step];
      const Left own(x[0], x[2], x[1], x[3]);
      unrolled<kSteps>([&](int c) {
        if (c < step) return;
        const float2 pair =
            reinterpret_cast<const float2&>(shared_.weights[Sums::row(c)][Sums::column(2 * step)]);
        add_product(sums.block[0][c], own, Right(pair.x, pair.y));
      });
    });
    write(sums, first);
  }

  HEED_DEVICE void post_weights(const Stage& stage) {
    Scores scores;
    unrolled<kDepth / 8>([&](int step) {
      const Fragment f = stage.q.template load<Order::down>(query_, 8 * step);
      const auto part = [&](int i) { return __uint_as_float(f.quarter[i]); };
      add_dots(scores.block[0], Left(part(0), part(1), part(2), part(3)),
               stage.k.template load<Order::across>(key_, 8 * step));
    });
    scores.for_each([&](float x, int i, int j) {
      shared_.weights[query_ + Scores::row(i)][key_ + Scores::column(j)] =
          pairs_(i, j) == 0 ? 0 : x * pairs_(i, j);
    });
  }

  HEED_DEVICE void advance(const Stage& stage, Sums& values) {
    WarpTile<float, 16, kDepth> added;
    const int row = lane() / 8 + lane() / 4 % 2 * 4;  // of the state, in this lane's column of an operand
    unrolled<kSteps>([&](int step) {
      const int token = Sums::column(2 * step);
      const float(&x)[4] = values.block[0][step];
      const float by[2] = {__shfl_sync(~0U, write_, token), __shfl_sync(~0U, write_, token + 1)};
      const Left written(by[0] * x[0], by[0] * x[2], by[1] * x[1], by[1] * x[3]);
      unrolled<kDepth / 8>([&](int c) {
        add_product(added.block[0][c], written,
                    Right(stage.k.at[token][8 * c + row], stage.k.at[token + 1][8 * c + row]));
      });
    });
    state_.for_each([&](float& x, int i, int j) { x = (x - loss_ * x) + added(i, j); });
  }

  // Eight lanes write 32 bytes of a row.
  HEED_DEVICE void write(Sums& sums, int first) const {
    const auto own = [&](const ScanProblem::Operand& x) {
      return StateView{x.at<float>(x.offset(segment_.b, segment_.h, 0)), x.stride[2], 1,
                       static_cast<int>(p_.out.rows), p_.out.columns}
          .from(first + Sums::column(0), first_column_ + own_);
    };
    if (p_.addend)
      sums.for_each(
          [from = own(p_.addend)](float& x, int i, int j) { x += from.load(j / 2 * 8 + j % 2, 8 * i); });
    sums.for_each([to = own(p_.out)](float x, int i, int j) { to.store(j / 2 * 8 + j % 2, 8 * i, x); });
  }

  Shared<kDepth>& shared_;
  const Segment& segment_;
  const ScanProblem& p_;
  int first_column_;
  int own_ = warp() * 16 + Sums::row(0);                 // the first of this lane's two columns
  int query_ = warp() / 2 * 16, key_ = warp() % 2 * 16;  // the corner of the warp's quarter of the weights
  WarpTile<float, 16, kDepth> state_;
  Scores pairs_;
  float read_ = 0, write_ = 0, loss_ = 0;  // The first two belong to the lane's token.
};

template <int kDepth>
__global__ void __launch_bounds__(kBlock, kDepth == 64 ? 3 : 2) scan(const __grid_constant__ ScanWork work) {
  static_assert(sizeof(Shared<kDepth>) == split_shared_bytes(kDepth));
  if constexpr (kArch >= 80) {
    extern __shared__ uint4 memory[];
    const Segment segment(work);
    Scanner<kDepth>(*reinterpret_cast<Shared<kDepth>*>(memory), segment).run();
  }
}

}  // namespace

void start_split_scans(const ScanWork& work, dim3 blocks, const ScanPlan& plan) {
  start("lightning scan", work.scans[0].q.columns <= 64 ? scan<64> : scan<128>,
        {blocks, kBlock, plan.shared_bytes}, work);
}

}  // namespace heed::lightning
