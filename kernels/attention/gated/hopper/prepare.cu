// The kernels before and between the scans, and the order of them all.
#include "kernels/attention/gated/hopper/work.cuh"

namespace heed::gated::on_hopper {
namespace {

constexpr int kWarps = 4;

// Backward divides by beta, so a smaller one counts as this. No result in bf16 can show the difference.
constexpr float kLeastBeta = 0x1p-30F;

using Block = Sums<16>;

// A block as the sum of two in bf16, which keeps 16 bits of it.
struct Split {
  Fragment high, low;

  Split() = default;
  HEED_DEVICE explicit Split(Block x) : high(x.fragment(0, 0)) {
    x.for_each([&](float& value, int i, int j) {
      const float2 pair = unpack_pair<BFloat16>(high.quarter[j / 2 * 2 + i]);
      value -= j % 2 == 0 ? pair.x : pair.y;
    });
    low = x.fragment(0, 0);
  }

  HEED_DEVICE Split transposed() const {
    Split result;
    unrolled<8>([&](int n) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"((n < 4 ? result.high : result.low).quarter[n % 2 * 2 + n / 2 % 2])
                   : "r"((n < 4 ? high : low).quarter[n % 4]));
    });
    return result;
  }
};

// Adds a · bᵀ.
HEED_DEVICE void add_dots(Block& sum, const Fragment& a, const Fragment& b) {
  unrolled<2>([&](int i) { mma<BFloat16>(sum.block[0][i], a, b.quarter[i], b.quarter[i + 2]); });
}

HEED_DEVICE void add_dots(Block& sum, const Split& a, const Split& b) {
  add_dots(sum, a.low, b.high), add_dots(sum, a.high, b.low), add_dots(sum, a.high, b.high);
}

// Calls body(r, c) for the blocks on and below the diagonal.
template <class Body>
HEED_DEVICE void for_each_lower(const Body& body) {
  unrolled<kSteps * kSteps>([&](int n) {
    if (n % kSteps <= n / kSteps) body(n / kSteps, n % kSteps);
  });
}

// A lane takes two tokens.
HEED_DEVICE void find_shares(Shares& shares, const Problem& p, int b, int h, int top) {
  float exponents[2] = {}, betas[2] = {1, 1};
  unrolled<2>([&](int i) {
    const int token = top + 2 * lane() + i;
    if (token >= p.length) return;
    if (p.beta) betas[i] = p.beta.load(p.beta.offset(b, h, token));
    exponents[i] = p.exponent(b, h, token);
  });
  const double sum = running_sum(double{exponents[0]} + exponents[1]), total = __shfl_sync(~0U, sum, 31);
  unrolled<2>([&](int i) {
    const double own = i == 0 ? sum - exponents[1] : sum;
    const int token = 2 * lane() + i;
    shares.faded[token] = static_cast<float>(own * kLog2E);
    shares.read[token] = left_after(static_cast<float>(own));
    shares.write[token] = left_after(static_cast<float>(total - own));
    shares.beta[token] = fabsf(betas[i]) < kLeastBeta ? kLeastBeta : betas[i];
  });
  if (lane() == 0) shares.loss = -expm1f(-static_cast<float>(total));
  __syncwarp();
}

// −A. The order of a dot product's terms is free, so a lane reads 16 bytes of a key as two steps' operands.
HEED_DEVICE void find_overlaps(Block (&a)[kSteps][kSteps], const Shares& shares, const Problem& p, int b,
                               int h, int top) {
  const BFloat16* keys = p.k.at<BFloat16>(p.k.row(b, h, top + Block::row(0)));
#pragma unroll 1
  for (int column = lane() % 4 * kPack; column - lane() % 4 * kPack < p.depth; column += 8 * kPack) {
    uint4 packs[2][2 * kSteps];
    unrolled<4 * kSteps>([&](int n) {
      const int i = n / 2, first = column + n % 2 * 4 * kPack;
      const bool exists = top + Block::row(i) < p.length && first < p.depth;
      packs[n % 2][i] =
          exists ? *reinterpret_cast<const uint4*>(keys + 8 * i * p.k.stride[2] + first) : uint4{};
    });
    unrolled<4>([&](int step) {
      const auto rows = [&](int r) {
        const uint4 &x = packs[step / 2][2 * r], &y = packs[step / 2][2 * r + 1];
        return step % 2 == 0 ? Fragment{x.x, y.x, x.y, y.y} : Fragment{x.z, y.z, x.w, y.w};
      };
      for_each_lower([&](int r, int c) { add_dots(a[r][c], rows(r), rows(c)); });
    });
  }
  for_each_lower([&](int r, int c) {
    for_each_pair<16>(shares, 16 * r, 16 * c, [&](int i, int j, int distance, float decay) {
      a[r][c](i, j) = r > c || distance > 0 ? -decay * a[r][c](i, j) : 0;
    });
  });
}

// T, less its diagonal, from −A. Where T is right within square blocks on the diagonal, T − T A' T is right
// within blocks of twice the side, if A' is the part of A that those add. From a side of 16 on, it is forward
// substitution by blocks.
HEED_DEVICE void invert(Tile<kSide, kSide>& out, Block (&a)[kSteps][kSteps], const Shares& shares) {
  Block t[kSteps];
  unrolled<kSteps>([&](int r) {
    t[r].for_each([&](float& x, int i, int j) {
      const int row = Block::row(i), column = Block::column(j);
      const float* beta = shares.beta + 16 * r;
      x = i != j / 2            ? 0
          : row == column       ? beta[row]
          : (row ^ column) == 1 ? beta[row] * beta[column] * a[r][r](i, j)
                                : 0;
    });
  });
#pragma unroll 1
  for (int side = 2; side < 16; side *= 2) {
    unrolled<kSteps>([&](int r) {
      Block added = a[r][r], product;
      added.for_each([&](float& x, int i, int j) {
        if (((Block::row(i) ^ Block::column(j)) & -side) != side) x = 0;
      });
      const Split known(t[r]);
      add_dots(product, known.transposed(), Split(added));
      add_dots(t[r], known, Split(product));
    });
  }
  Split parts[kSteps][kSteps];
  for_each_lower([&](int r, int c) { parts[r][c] = Split(r == c ? t[r] : a[r][c]); });
  unrolled<kSteps>([&](int c) {
    Block products[kSteps];  // transposed
    unrolled<kSteps>([&](int r) {
      Block found;
      if (r > c) add_dots(found, parts[r][r], Split(products[r]));
      const Split own = r == c ? parts[r][r] : Split(found);
      Fragment kept = own.high;
      if (const int distance = Block::row(0) - Block::column(0); r == c && (distance == 0 || distance == 1)) {
        const uint32_t mask = distance == 0 ? 0xffff0000 : 0xffff;
        kept.quarter[0] &= mask, kept.quarter[3] &= mask;
      }
      store_rows(out, 16 * r, 16 * c, {kept});
      if (r < c || r == kSteps - 1) return;
      const Split turned = own.transposed();
      unrolled<kSteps>([&](int later) {
        if (later > r) add_dots(products[later], turned, parts[later][r]);
      });
    });
  });
}

struct Prepared {
  Tile<kSide, kSide> inverse[kWarps];
  Shares shares[kWarps];
};

// A warp takes a chunk of a head, all in its registers. Its neighbours take other heads of the same tokens.
__global__ void __launch_bounds__(32 * kWarps, 3) prepare_chunks(const __grid_constant__ Work work) {
  if constexpr (kIsTarget) {
    extern __shared__ __align__(1024) char memory[];
    Prepared& shared = *reinterpret_cast<Prepared*>(memory);
    const Problem& p = work.p;
    const unsigned task = blockIdx.x * kWarps + warp(), heads = p.heads;
    const int h = task % heads, chunk = task / heads % work.plan.chunks, b = task / heads / work.plan.chunks;
    if (b >= p.batch) return;
    Shares& shares = shared.shares[warp()];
    // The keys set out while the gates are read.
    for (int token = chunk * kSide + lane(); p.beta && token < min(p.length, (chunk + 1) * kSide);
         token += 32) {
      for (int column = 0; column < p.depth; column += 64)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(p.k.at<BFloat16>(p.k.row(b, h, token) + column)));
    }
    find_shares(shares, p, b, h, chunk * kSide);
    auto* kept = reinterpret_cast<uint4*>(work.shares + (b * p.heads + h) * work.plan.chunks + chunk);
    for (int i = lane(); i < sizeof(Shares) / 16; i += 32)
      kept[i] = reinterpret_cast<const uint4*>(&shares)[i];
    if (!p.beta) return;

    Block overlaps[kSteps][kSteps];
    find_overlaps(overlaps, shares, p, b, h, chunk * kSide);
    invert(shared.inverse[warp()], overlaps, shares);
    publish_shared();
    __syncwarp();
    if (lane() == 0) shared.inverse[warp()].write(work.inverse, b, h, chunk * kSide, 0), wait_for_stores();
  }
}

// Takes kSize / 16 columns of a head's state through the segments, in fp32. A thread owns one element, and in
// a product with a transition takes 16 terms of its row for all the columns.
template <int kSize>
__global__ void __launch_bounds__(kSize* kSize / 16)
    carry_states(const __grid_constant__ Work work, bool is_reverse) {
  constexpr int kColumns = kSize / 16, kArea = kSize * kSize;
  __shared__ __align__(16) float before[kColumns][kSize], partial[kColumns][kColumns][kSize];
  const int row = threadIdx.x, own = threadIdx.y, cuts = work.plan.segments - 1;
  float* carried =
      work.carried + int64_t{blockIdx.x} * cuts * kArea + (blockIdx.y * kColumns + own) * kSize + row;
  float state = carried[0];
  for (int turn = 1; turn < cuts; ++turn) {
    const int64_t segment = int64_t{blockIdx.x} * cuts + (is_reverse ? cuts - turn : turn);
    const float faded = work.faded[segment], added = carried[turn * kArea];
    if (faded > kForgotten) {
      state = 0;
    } else if (!work.p.beta) {
      state *= exp2f(-faded);
    } else {
      // Against time the transition is transposed.
      const float* transition = work.transitions + segment * kArea;
      alignas(16) float factors[16];
      if (is_reverse) {
        const auto* from = reinterpret_cast<const float4*>(transition + row * kSize + 16 * own);
        unrolled<4>([&](int i) { reinterpret_cast<float4*>(factors)[i] = from[i]; });
      } else {
        unrolled<16>([&](int d) { factors[d] = transition[(16 * own + d) * kSize + row]; });
      }
      before[own][row] = state;
      __syncthreads();
      unrolled<kColumns>([&](int c) {
        float sum = 0;
        unrolled<16>([&](int d) { sum += before[c][16 * own + d] * factors[d]; });
        partial[own][c][row] = sum;
      });
      __syncthreads();
      state = 0;
      unrolled<kColumns>([&](int part) { state += partial[part][own][row]; });
    }
    carried[turn * kArea] = state += added;
  }
}

TileMap tiles_of(const Tensor& x) { return {x, kSide, kSide}; }

// A call's Work, and the memory that it points to. It starts the kernel that comes before any scan.
class Workspace {
 public:
  Work work;

  // T is kept in `room`, which has a row for each token, if that is given and wide enough.
  Workspace(const GatedCall& call, const HopperPlan& plan, const Tensor& room = {})
      : work{.p = Problem(call), .plan = plan, .q = tiles_of(call.q), .k = tiles_of(call.k)} {
    work.shares =
        static_cast<Shares*>(scratch(plan.chunks, sizeof(Shares) / sizeof(float), DType::f32).raw());
    if (call.beta) {
      const bool fits = room && room.size(3) >= kSide;
      work.inverse = tiles_of(fits ? room.slice(3, 0, kSide) : scratch(int64_t{plan.chunks} * kSide, kSide));
    }
    if (const int cuts = plan.segments - 1; cuts > 0) {
      work.carried = scratch(cuts, plan.size * plan.size, DType::f32).data<float>();
      if (call.beta) work.transitions = scratch(cuts, plan.size * plan.size, DType::f32).data<float>();
      work.faded = scratch(cuts, 1, DType::f32).data<float>();
    }
    const unsigned tasks = block_count(int64_t{sequences()} * plan.chunks);
    start("gated chunks", prepare_chunks,
          {block_count(ceil_div(tasks, kWarps)), 32 * kWarps, sizeof(Prepared)}, work);
  }

  Tensor scratch(int64_t rows, int64_t columns, DType dtype = DType::bf16) {
    return memory_.emplace_back(
        Tensor::empty({work.p.batch, work.p.heads, rows, columns}, dtype, Device::cuda));
  }

  // Calls start_scan(scan, blocks) to sum the segments, if there are several, and then to scan them.
  template <class Start>
  void run(Scan scan, const Start& start_scan) const {
    const auto [size, chunks, segments, segment_chunks] = work.plan;
    if (segments > 1) {
      scan.is_summing = true;
      start_scan(scan,
                 dim3(sequences(), segments - 1, work.p.beta && !scan.is_reverse && segments > 2 ? 2 : 1));
      scan.is_summing = false;
    }
    if (segments > 2) {
      start("gated carry", size == kSide ? carry_states<64> : carry_states<128>,
            {dim3(sequences(), 16), dim3(size, size / 16)}, work, scan.is_reverse);
    }
    start_scan(scan, dim3(sequences(), segments));
  }

 private:
  unsigned sequences() const { return block_count(work.p.batch * work.p.heads); }

  std::vector<Tensor> memory_;
};

}  // namespace

void start_forward(const GatedForward& f, const HopperPlan& plan) {
  const Workspace space(f.call, plan);
  space.run(
      {tiles_of(f.call.v), tiles_of(f.out), Strided(f.call.initial_state), Strided(f.state)},
      [&](const Scan& scan, dim3 blocks) { start_forward_scan(space.work, scan, !scan.is_summing, blocks); });
}

// T waits in dq, and U in dv: the last scan has read a chunk's rows before it writes the gradients there.
void start_backward(const GatedBackward& b, const HopperPlan& plan) {
  Workspace space(b.call, plan, b.dq);
  Work& work = space.work;
  work.states = TileMap(space.scratch(int64_t{plan.chunks} * plan.size, plan.size), plan.size, kSide);
  const TileMap v = tiles_of(b.call.v);
  const GradientMaps maps = {b.call.beta ? tiles_of(b.dv) : v, tiles_of(b.dq), tiles_of(b.dk), Gradients(b)};
  space.run({v, maps.u, Strided(b.call.initial_state)},
            [&](const Scan& scan, dim3 blocks) { start_forward_scan(work, scan, false, blocks); });
  space.run({tiles_of(b.d_out), tiles_of(b.dv), Strided(b.d_state), Strided(b.d_initial_state), true},
            [&](const Scan& scan, dim3 blocks) { start_backward_scan(work, scan, maps, blocks); });
}

}  // namespace heed::gated::on_hopper
