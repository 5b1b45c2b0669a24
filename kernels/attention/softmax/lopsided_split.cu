// Forward for few queries on many keys, after flash-decoding (Dao, Haziza, Massa and Sizov, 2023). The query
// heads of a GQA group are packed into one tile's rows, so that keys and values are read once. Blocks split
// the keys, and so do a block's warps if the tile has only 16 rows. Their softmaxes are merged in a fixed
// order. Shared memory holds q, and a ring through which tiles of keys and of values pass in turn.
#include "kernels/attention/softmax/lopsided.cuh"

namespace heed::flash {
namespace {

template <int width, int rows>
struct SplitShape {
  static constexpr int kWidth = width, kRows = rows, kKeys = SplitKeysPlan::keys_of(width, rows);
  static constexpr int kRowWarps = rows / 16, kKeyWarps = rows == 16 ? std::min(kKeys / 16, 4) : 1;
  static constexpr int kWarpKeys = kKeys / kKeyWarps;
  static constexpr int kBlock = 32 * kRowWarps * kKeyWarps;
};

// A row's softmax over some of its keys. Weights are 2^(score · log2(e) - offset), and not yet normalised.
struct alignas(8) PartTerms {
  float offset, total;
};

struct Results {
  Strided out;
  float* lse;
  float* sums;       // [B · H · M, splits, width], if there are several splits
  PartTerms* terms;  // [B · H · M, splits]
};

// One pack of a row, merged over parts.
struct Merged {
  PartTerms terms = {kLowestScore, 0};
  Pack sums = {};

  HEED_DEVICE void raise(float offset) {
    const float rescale = power_of_two(terms.offset - offset);
    terms = {offset, terms.total * rescale};
    unrolled<kPack>([&](int e) { sums[e] *= rescale; });
  }

  // terms.offset must be at least the part's.
  HEED_DEVICE void add(PartTerms part, const float* from) {
    const float weight = power_of_two(part.offset - terms.offset);
    const auto values = *reinterpret_cast<const Stored<float>*>(from);
    terms.total += weight * part.total;
    unrolled<kPack>([&](int e) { sums[e] += weight * values.element[e]; });
  }

  HEED_DEVICE void write(const Problem& p, const Results& to, int64_t b, HeadQuery row, int feature) {
    const float factor = normalizer_of(terms.total, p.dropout.mask.scale);
    unrolled<kPack>([&](int e) { sums[e] *= factor; });
    store(to.out, to.out.offset(b, row.h, row.query, feature), sums, p.value_dim - feature);
    if (feature == 0)
      to.lse[p.row_index(b, row.h, row.query)] = (terms.offset + __log2f(terms.total)) * (1 / kLog2E);
  }
};

template <class T, class S>
struct SplitWalk {
  using Tile = SharedTile<T, S::kKeys, S::kWidth>;
  struct Shared {
    union {
      SharedTile<T, S::kRows, S::kWidth> q;
      PartTerms terms[S::kKeyWarps][S::kRows];
    };
    union {
      Tile ring[3];
      float sums[S::kKeyWarps][S::kRows][S::kWidth + kPack];
    };
  };
  static_assert(sizeof(Shared::sums) <= 2 * sizeof(Tile));

  const Problem& p;
  const SplitKeysPlan& plan;
  Shared& shared;
  int64_t b;
  int key_head, split;
  Span rows;  // of the group's, which go by query and then by head
  int row = warp() % S::kRowWarps * 16, part = warp() / S::kRowWarps;
  OnlineSoftmax<T, 16, S::kWidth> softmax;

  HEED_DEVICE HeadQuery place(int tile_row) const {
    const unsigned index = min(rows.begin + tile_row, rows.end - 1);
    return {key_head * p.group + static_cast<int>(index % p.group), static_cast<int>(index / p.group)};
  }

  // Whole tiles of what the rows see, so that key_lengths and windows leave every split the same work.
  HEED_DEVICE Span own_keys() const {
    const Span seen = p.pattern.reach_of(b, {place(0).query, place(S::kRows - 1).query + 1}).some;
    if (seen.is_empty()) return {0, 0};
    const int first = WeightDropout::tile_start(seen.begin);
    const int share = ((seen.end - first - 1) / S::kKeys / plan.splits + 1) * S::kKeys;
    return {first + split * share, min(first + (split + 1) * share, seen.end)};
  }

  HEED_DEVICE void fetch_queries() {
    constexpr int kAcross = S::kWidth / kPack;
    for (int i = threadIdx.x; i < S::kRows * kAcross; i += S::kBlock) {
      const HeadQuery from = place(i / kAcross);
      const int feature = i % kAcross * kPack;
      copy_async<16>(&shared.q.at[i / kAcross][feature],
                     p.q.at<T>(p.q.offset(b, from.h, from.query) + feature),
                     max(0, min(p.dim - feature, kPack)));
    }
  }

  // Tile::fill() for whole rows that are read once. Asking L2 for whole lines, and to drop them first, gains
  // 4%.
  HEED_DEVICE static void stream(Tile& to, const T* from, int64_t stride, int dim) {
    if constexpr (kArch >= 80) {
      constexpr int kAcross = S::kWidth / kPack, kDown = S::kBlock / kAcross;
      const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * kPack;
      const int bytes = sizeof(T) * max(0, min(dim - column, kPack));
      uint64_t policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
      from += row * stride + column;
      unrolled<S::kKeys / kDown>([&](int i) {
        asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                         shared_address(&to.at[row + i * kDown][column])),
                     "l"(from + i * kDown * stride), "r"(bytes), "l"(policy)
                     : "memory");
      });
    }
  }

  HEED_DEVICE void attend() {
    const Span keys = own_keys();
    // Even steps bring keys, and odd ones their values.
    int step = 0, slot = 0;
    const auto fetch_next = [&] {
      const int key = keys.begin + step / 2 * S::kKeys;
      const Strided& x = step % 2 == 0 ? p.k : p.v;
      const int dim = step % 2 == 0 ? p.dim : p.value_dim;
      if (kArch >= 80 && key + S::kKeys <= keys.end) {
        stream(shared.ring[slot], x.at<T>(x.offset(b, key_head, key)), x.stride[2], dim);
      } else if (key < keys.end) {
        shared.ring[slot].template fill<S::kBlock>(x.at<T>(x.offset(b, key_head, key)), x.stride[2],
                                                   keys.end - key, dim);
      }
      commit_copies();
      ++step;
      slot = slot + 1 == plan.slots ? 0 : slot + 1;
    };
    // The barrier also frees the slot before, which is then refilled.
    const auto next_tile = [&]() -> const Tile& {
      plan.slots == 3 ? await_batches<1>() : await_batches<0>();
      fetch_next();
      return shared.ring[slot];
    };
#pragma unroll 1
    while (step < plan.slots - 1) fetch_next();

    const LaneRows<16> own([&](int r) { return place(row + r); },
                           [&](int query) { return p.pattern.keys_of(b, query); });
    const bool has_rows = row < rows.size();
    const int column = part * S::kWarpKeys;
    for (int key = keys.begin; key < keys.end; key += S::kKeys) {
      const Tile& k = next_tile();
      Fragment weights[S::kWarpKeys / 16];
      if (has_rows) {
        const TilePlace at = {b, 0, {}, {key, key + S::kKeys}};
        Scores<T, 16, S::kWarpKeys, false> scores(p, at, row, column);
        scores.add_dots(shared.q, row, k, column);
        if (p.softcap) scores.apply_softcap();
        own.add_biases(scores);
        own.hide_unseen(scores);
        softmax.step(scores, [] {});
        unrolled<S::kWarpKeys / 16>([&](int c) { weights[c] = scores.fragment(0, c); });
        if (p.dropout) drop_weights(weights, own, key + column);
      }
      const Tile& v = next_tile();
      if (has_rows)
        softmax.sums.template add_weighted<S::kWarpKeys>([&](int, int c) { return weights[c]; }, v, column,
                                                         0);
    }
  }

  // Packed rows do not share their draws as a head's do, so each row makes its own.
  HEED_DEVICE void drop_weights(Fragment (&weights)[S::kWarpKeys / 16], const LaneRows<16>& own,
                                int key) const {
    unrolled<S::kWarpKeys / 16>([&](int c) {
      uint32_t kept = 0;
#pragma unroll 1
      for (int i = 0; i < 2; ++i) {
        const auto [h, query] = i == 0 ? own.of[0] : own.of[1];
        const uint32_t patch =
            p.dropout.kept(b, h, WeightDropout::patch_of(query), key / 4 + 4 * c + lane() % 4);
        kept |= (patch >> WeightDropout::slot_of(query) & 0x01010101U) << 2 * i;
      }
      drop(weights[c], kept);
    });
  }

  HEED_DEVICE void write(const Results& to) {
    await_copies();  // q and the ring are about to be reused.
    unrolled<2>([&](int i) {
      const int r = row + softmax.sums.row(i);
      const float total = softmax.across_row(softmax.total[i], Plus());
      if (lane() % 4 == 0) shared.terms[part][r] = {softmax.offset[i], total};
      unrolled<S::kWidth / 8>([&](int c) {
        reinterpret_cast<float2&>(shared.sums[part][r][softmax.sums.column(2 * c)]) = {
            softmax.sums(i, 2 * c), softmax.sums(i, 2 * c + 1)};
      });
    });
    __syncthreads();
    constexpr int kAcross = S::kWidth / kPack;
    const int feature = threadIdx.x % kAcross * kPack;
    if (feature >= p.value_dim) return;
#pragma unroll 1
    for (int r = threadIdx.x / kAcross; r < rows.size(); r += S::kBlock / kAcross) {
      Merged merged;
      unrolled<S::kKeyWarps>(
          [&](int i) { merged.terms.offset = fmaxf(merged.terms.offset, shared.terms[i][r].offset); });
      unrolled<S::kKeyWarps>([&](int i) { merged.add(shared.terms[i][r], &shared.sums[i][r][feature]); });
      const HeadQuery at = place(r);
      if (plan.splits == 1) {
        merged.write(p, to, b, at, feature);
      } else {
        const int64_t index = p.row_index(b, at.h, at.query) * plan.splits + split;
        *reinterpret_cast<Stored<float>*>(to.sums + index * S::kWidth + feature) =
            rounded<float>(merged.sums);
        if (feature == 0) to.terms[index] = merged.terms;
      }
    }
  }
};

// Neighbouring blocks read the same keys, or the same tokens of other heads, which often lie side by side.
template <class T, class S>
__global__ void __launch_bounds__(S::kBlock, S::kRows == 16 ? 4 : 3)
    split_keys_kernel(const __grid_constant__ Problem p, const __grid_constant__ SplitKeysPlan plan,
                      const __grid_constant__ Results results) {
  if constexpr (kHasTensorCores<T>) {
    extern __shared__ uint4 memory[];
    const int first = blockIdx.x % plan.row_tiles * S::kRows;
    const unsigned head = blockIdx.x / plan.row_tiles, part = head / p.key_heads;
    SplitWalk<T, S> walk = {p,
                            plan,
                            *reinterpret_cast<SplitWalk<T, S>::Shared*>(memory),
                            part / plan.splits,
                            static_cast<int>(head % p.key_heads),
                            static_cast<int>(part % plan.splits),
                            {first, min(first + S::kRows, p.group * p.pattern.queries)}};
    walk.fetch_queries();
    walk.attend();
    walk.write(results);
  }
}

// The threads that share threadIdx.y share a pack of a row, and divide its splits among them.
__global__ void merge_splits_kernel(const __grid_constant__ Problem p,
                                    const __grid_constant__ SplitKeysPlan plan,
                                    const __grid_constant__ Results results, unsigned packs, unsigned count) {
  const unsigned item = min(static_cast<unsigned>(row_index()), count - 1), row = item / packs;
  const int feature = item % packs * kPack;
  const int64_t first = int64_t{row} * plan.splits;
  Merged merged;
#pragma unroll 2
  for (int i = threadIdx.x; i < plan.splits; i += blockDim.x) {
    const PartTerms part = results.terms[first + i];
    merged.raise(fmaxf(merged.terms.offset, part.offset));
    merged.add(part, results.sums + (first + i) * plan.width + feature);
  }
  merged.raise(reduce_row(merged.terms.offset, Larger()));
  merged.terms.total = reduce_row(merged.terms.total, Plus());
  unrolled<kPack>([&](int e) { merged.sums[e] = reduce_row(merged.sums[e], Plus()); });
  if (threadIdx.x != 0 || row_index() >= count) return;
  const unsigned head = row / p.pattern.queries;
  merged.write(p, results, head / p.heads,
               {static_cast<int>(head % p.heads), static_cast<int>(row % p.pattern.queries)}, feature);
}

}  // namespace

void split_keys_forward(const AttentionForward& forward) {
  const Problem p(forward.call);
  const SplitKeysPlan plan(forward.call, gpu_info());
  const int64_t rows = forward.lse.count(), parts = plan.splits == 1 ? 0 : rows * plan.splits;
  const Tensor scratch =
      parts == 0 ? Tensor() : Tensor::empty({parts * (plan.width + 2)}, DType::f32, Device::cuda);
  auto* sums = static_cast<float*>(scratch.raw());
  const Results results = {Strided(forward.out), forward.lse.data<float>(), sums,
                           reinterpret_cast<PartTerms*>(sums + parts * plan.width)};
  const unsigned blocks = block_count(p.batch * p.key_heads * plan.row_tiles * plan.splits);
  with_half_type(p, [&]<class T>(T) {
    const auto run = [&]<class S>(S) {
      start("attention", split_keys_kernel<T, S>, {blocks, S::kBlock, plan.shared_bytes}, p, plan, results);
    };
    if (plan.width == 256) return run(SplitShape<256, 16>());
    if (plan.width == 32) return run(SplitShape<32, 16>());
    if (plan.width == 128) return plan.rows == 16 ? run(SplitShape<128, 16>()) : run(SplitShape<128, 64>());
    plan.rows == 16 ? run(SplitShape<64, 16>()) : run(SplitShape<64, 64>());
  });
  if (parts == 0) return;
  const int64_t packs = ceil_div(p.value_dim, kPack);
  start("attention's merge", merge_splits_kernel,
        grid_of_rows(rows * packs, row_block(ceil_div(plan.splits, 2), 128)), p, plan, results,
        static_cast<unsigned>(packs), block_count(rows * packs));
}

}  // namespace heed::flash
