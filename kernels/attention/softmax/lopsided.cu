// Many queries on few keys. A block keeps one head's keys and values in shared memory, and streams its share
// of the GQA group's queries past them. Each warp fetches its own strips of queries, so forward needs no
// barrier. Backward is one pass. A warp sees all the keys of its strip, so it finds delta and the whole of dq
// itself. It leaves the weights and their gradient in shared memory, from where each warp adds to some
// features of dk or dv in its registers. The blocks' sums are added in a fixed order.
#include "kernels/attention/softmax/lopsided.cuh"

namespace heed::flash {
namespace {

constexpr int kChunk = FewKeysPlan::kChunk;

// SharedTile::fill for one warp. `columns` is a multiple of kPack.
template <class T, int kRows, int kWidth>
HEED_DEVICE void fill_by_warp(SharedTile<T, kRows, kWidth>& tile, const Strided& x, int64_t offset, int rows,
                              int columns) {
  constexpr int kAcross = kWidth / kPack, kDown = 32 / kAcross;
  const int row = lane() / kAcross, column = lane() % kAcross * kPack;
  const T* from = x.at<T>(offset + row * x.stride[2] + column);
  const int left = column < columns ? rows - row : 0;
  unrolled<kRows / kDown>([&](int i) {
    copy_async<16>(&tile.at[row + i * kDown][column], from + i * kDown * x.stride[2],
                   i * kDown < left ? kPack : 0);
  });
}

HEED_DEVICE void await_warp_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
}

// Writes aligned rows straight from registers. Neighbouring lanes trade pairs, so that four fill a 32-byte
// sector.
template <class T, int kRows, int kColumns>
HEED_DEVICE void write_rows(const WarpTile<T, kRows, kColumns>& tile, const Strided& x, int64_t offset,
                            int rows, int columns) {
  const bool is_odd = lane() % 2 != 0;
  const int column = lane() % 2 * 8 + (lane() & 2) * 2;
  unrolled<kRows / 8>([&](int i) {
    T* to = x.at<T>(offset + tile.row(i) * x.stride[2] + column);
    unrolled<kColumns / 16>([&](int c) {
      const Fragment f = tile.fragment(i / 2, c);
      const uint32_t low = f.quarter[i % 2], high = f.quarter[i % 2 + 2];
      const uint32_t other = __shfl_xor_sync(~0U, is_odd ? low : high, 1);
      if (tile.row(i) < rows && column + 16 * c < columns)
        *reinterpret_cast<uint2*>(to + 16 * c) = is_odd ? uint2{other, high} : uint2{low, other};
    });
  });
}

template <class T, int kWidth>
struct Chunk {
  SharedTile<T, kChunk, kWidth> k, v;
};

// A block's share of the work. Neighbouring blocks have the same tokens of other heads.
template <int kRows>
struct Share {
  int b, key_head, split;
  int keys;      // below key_lengths
  int per_head;  // strips
  Span strips;   // of the group's, which go by head and then by query

  HEED_DEVICE Share(const Problem& p, const FewKeysPlan& plan)
      : b(blockIdx.x / p.key_heads / plan.splits),
        key_head(blockIdx.x % p.key_heads),
        split(blockIdx.x / p.key_heads % plan.splits),
        keys(p.pattern.key_count(b)),
        per_head((p.pattern.queries + kRows - 1) / kRows) {
    const int all = p.group * per_head, size = ((all - 1) / plan.strips / plan.splits + 1) * plan.strips;
    strips = {split * size, min((split + 1) * size, all)};
  }

  HEED_DEVICE HeadQuery place(const Problem& p, unsigned strip) const {
    return {key_head * p.group + static_cast<int>(strip / per_head),
            static_cast<int>(strip % per_head) * kRows};
  }

  // Documents need as many queries as keys, so only the window and key_lengths are left of the pattern.
  HEED_DEVICE LaneRows<kRows> rows_from(const Problem& p, HeadQuery first) const {
    const Pattern& x = p.pattern;
    return {[&](int r) {
              return HeadQuery{first.h, min(first.query + r, x.queries - 1)};
            },
            [&](int query) {
              return Span{x.position(query) - x.left, min(x.position(query) + x.right + 1, keys)};
            }};
  }

  template <class T, int kWidth>
  HEED_DEVICE void fetch_keys(const Problem& p, Chunk<T, kWidth>* chunks) const {
    for (int key = warp() * kChunk; key < keys; key += blockDim.x / 32 * kChunk) {
      fill_by_warp(chunks[key / kChunk].k, p.k, p.k.offset(b, key_head, key), keys - key, p.dim);
      fill_by_warp(chunks[key / kChunk].v, p.v, p.v.offset(b, key_head, key), keys - key, p.value_dim);
    }
  }
};

// The loops over chunks are short, so each has a second copy without the branches for these.
HEED_DEVICE bool has_options(const Problem& p) {
  return p.bias.has_pairs() || p.bias.has_distances() || p.softcap || p.dropout;
}

template <class T, int kWidth, int kRows>
__global__ void __launch_bounds__(128, 3)
    few_keys_forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ FewKeysPlan plan,
                            const __grid_constant__ Strided out, float* lse) {
  if constexpr (kHasTensorCores<T>) {
    extern __shared__ uint4 memory[];
    auto* chunks = reinterpret_cast<Chunk<T, kWidth>*>(memory);
    auto& q_tile = reinterpret_cast<SharedTile<T, kRows, kWidth>*>(chunks + plan.chunks)[warp()];
    const Share<kRows> share(p, plan);
    HeadQuery next;
    const auto fetch_strip = [&](int strip) {
      if (strip >= share.strips.end) return;
      next = share.place(p, strip);
      fill_by_warp(q_tile, p.q, p.q.offset(share.b, next.h, next.query), p.pattern.queries - next.query,
                   p.dim);
    };
    fetch_strip(share.strips.begin + warp());
    share.fetch_keys(p, chunks);
    await_copies();

    for (int strip = share.strips.begin + warp(); strip < share.strips.end; strip += plan.strips) {
      const HeadQuery first = next;
      const LaneRows<kRows> own = share.rows_from(p, first);
      await_warp_copies();
      Fragment q[kRows / 16][kWidth / 16];
      unrolled<kRows / 16>([&](int r) {
        unrolled<kWidth / 16>([&](int c) { q[r][c] = q_tile.template load<Order::down>(16 * r, 16 * c); });
      });
      __syncwarp();
      fetch_strip(strip + plan.strips);

      OnlineSoftmax<T, kRows, kWidth> softmax;
      const auto walk = [&](auto with_options) {
#pragma unroll 1
        for (int key = 0; key < share.keys; key += kChunk) {
          const Chunk<T, kWidth>& chunk = chunks[key / kChunk];
          const TilePlace at = {share.b, first.h, {first.query, first.query + kRows}, {key, key + kChunk}};
          Scores<T, kRows, kChunk, false> scores(p, at, 0, 0);
          scores.template add_matmul<kWidth>(
              [&](int r, int step) { return q[r][step]; },
              [&](int, int step) { return chunk.k.template load<Order::across>(0, 16 * step); });
          if (with_options && p.softcap) scores.apply_softcap();
          if (with_options) own.add_biases(scores);
          own.hide_unseen(scores);
          softmax.step(scores, [] {});
          Fragment weights[kRows / 16];
          unrolled<kRows / 16>([&](int r) { weights[r] = scores.fragment(r, 0); });
          if (with_options && p.dropout)
            scores.for_each_draw(p.dropout, [&](int r, int, uint32_t kept) { drop(weights[r], kept); });
          softmax.sums.template add_weighted<kChunk>([&](int r, int) { return weights[r]; }, chunk.v, 0, 0);
        }
      };
      has_options(p) ? walk(std::true_type()) : walk(std::false_type());

      const int rows = p.pattern.queries - first.query;
      unrolled<kRows / 8>([&](int i) {
        const float row_lse = softmax.finish(i, p.dropout.mask.scale);
        const int row = softmax.sums.row(i);
        if (lane() % 4 == 0 && row < rows) lse[p.row_index(share.b, first.h, first.query + row)] = row_lse;
      });
      write_rows(softmax.sums, out, out.offset(share.b, first.h, first.query), rows, p.value_dim);
    }
  }
}

// A fragment in shared memory, quarter by quarter, which needs no padding.
struct alignas(16) StoredFragment {
  uint32_t quarters[4][32];

  HEED_DEVICE void store(const Fragment& f) {
    unrolled<4>([&](int i) { quarters[i][lane()] = f.quarter[i]; });
  }
  template <class T>
  HEED_DEVICE float element(unsigned row, unsigned column) const {
    return static_cast<float>(reinterpret_cast<const T*>(quarters[column / 8 * 2])[row * 8 + column % 8]);
  }
  HEED_DEVICE Fragment load_transposed() const {
    return ldmatrix<true>(shared_address(&quarters[lane() / 16 + (lane() & 8) / 4][lane() % 8 * 4]));
  }
};

template <class T, int kWidth, int kWarps>
struct QueryWalk {
  static constexpr int kFeatures = 2 * kWidth / kWarps;  // of dk, or of dv, that a warp sums
  // In each pair the first is for dk, and the second for dv.
  using Strip = SharedTile<T, 16, kWidth>[2];  // q and d_out
  using Weights = StoredFragment[2];           // the scores' gradient, and the weights

  // What a lane reads of its two rows besides the strip.
  struct Given {
    uint4 out[2][kWidth / 32];
    float lse[2], d_lse[2];
  };

  const Problem& p;
  const Gradients& g;
  const FewKeysPlan& plan;
  Chunk<T, kWidth>* chunks;
  Weights* weights = reinterpret_cast<Weights*>(chunks + plan.chunks);            // [strips, chunks]
  Strip* strips = reinterpret_cast<Strip*>(weights + plan.strips * plan.chunks);  // [stages, strips]
  Share<16> share = {p, plan};
  int self = warp(), side = self / (kWarps / 2), feature = self % (kWarps / 2) * kFeatures;
  WarpTile<T, kChunk, kFeatures> sums[FewKeysPlan::kMostChunks];

  HEED_DEVICE void run() {
    const auto has_strip = [&](int first) { return self < plan.strips && first + self < share.strips.end; };
    HeadQuery next = share.place(p, share.strips.begin + self);
    if (has_strip(share.strips.begin)) fetch_strip(0, next);
    share.fetch_keys(p, chunks);
    Given given = read_given(next, has_strip(share.strips.begin));
    await_copies();
    for (int first = share.strips.begin, stage = 0; first < share.strips.end; first += plan.strips) {
      const HeadQuery at = next;
      const bool has_next = has_strip(first + plan.strips);
      next = share.place(p, first + plan.strips + self);
      await_warp_copies();
      if (has_next && plan.stages == 2) fetch_strip(stage ^ 1, next);
      if (has_strip(first)) differentiate(strips[stage * plan.strips + self], at, given);
      if (g.d_bias && has_strip(first)) add_to_biases(at);
      given = read_given(next, has_next);
      __syncthreads();  // The weights are whole.
      if (side == 0 ? g.dk : g.dv) add_to_keys(stage, min(plan.strips, share.strips.end - first));
      __syncthreads();  // The weights and the stage are free.
      if (has_next && plan.stages == 1) fetch_strip(0, next);
      stage ^= plan.stages - 1;
    }
  }

  HEED_DEVICE void fetch_strip(int stage, HeadQuery at) {
    Strip& to = strips[stage * plan.strips + self];
    const int rows = p.pattern.queries - at.query;
    fill_by_warp(to[0], p.q, p.q.offset(share.b, at.h, at.query), rows, p.dim);
    fill_by_warp(to[1], g.d_out, g.d_out.offset(share.b, at.h, at.query), rows, p.value_dim);
  }

  HEED_DEVICE Given read_given(HeadQuery at, bool exists) const {
    Given given = {.lse = {-kInfinity, -kInfinity}};
    unrolled<2>([&](int i) {
      const int query = at.query + lane() / 4 + 8 * i, column = lane() % 4 * kPack;
      if (!exists || query >= p.pattern.queries) return;
      const auto* from =
          reinterpret_cast<const uint4*>(g.out.at<T>(g.out.offset(share.b, at.h, query) + column));
      unrolled<kWidth / 32>([&](int c) {
        if (column + 32 * c < p.value_dim) given.out[i][c] = __ldg(from + 4 * c);
      });
      given.lse[i] = g.lse[p.row_index(share.b, at.h, query)];
      if (g.d_lse) given.d_lse[i] = *g.d_lse.at<float>(g.d_lse.offset(0, share.b, at.h, query));
    });
    return given;
  }

  // d_out · out of one of this lane's rows. It is the diagonal of a matmul, to which the order of the
  // features does not matter.
  HEED_DEVICE static float row_dot(const uint4 (&out)[kWidth / 32], const T* d_out) {
    float products[4] = {};
    unrolled<kWidth / 32>([&](int c) {
      const auto x = reinterpret_cast<const uint4&>(d_out[lane() % 4 * kPack + 32 * c]);
      mma<T>(products, {out[c].x, 0, out[c].y, 0}, x.x, x.y);
      mma<T>(products, {out[c].z, 0, out[c].w, 0}, x.z, x.w);
    });
    return __shfl_sync(~0U, lane() / 4 % 2 == 0 ? products[0] : products[1], lane() / 8, 4);
  }

  HEED_DEVICE static float row_sum(float value) {
    return OnlineSoftmax<T, 16, 16>::across_row(value, Plus());
  }

  // Writes the strip's dq, and leaves its weights and their gradient in shared memory.
  HEED_DEVICE void differentiate(const Strip& strip, HeadQuery first, const Given& given) {
    RowTerms terms[2];
    unrolled<2>([&](int i) {
      terms[i] = heed::row_terms(given.lse[i], row_dot(given.out[i], strip[1].at[lane() / 4 + 8 * i]),
                                 &given.d_lse[i]);
    });
    const LaneRows<16> own = share.rows_from(p, first);
    WarpTile<T, 16, kWidth> dq;
    const auto walk = [&](auto with_options) {
      constexpr bool kHasRoom = kWarps == 4 && !decltype(with_options)::value;  // in registers, for the strip
      Fragment held[2][kWidth / 16];
      const auto read = [&](int x, int step) { return strip[x].template load<Order::down>(0, 16 * step); };
      if (kHasRoom) unrolled<kWidth / 8>([&](int i) { held[i % 2][i / 2] = read(i % 2, i / 2); });
      const auto add_dots = [&](auto& tile, int x, const auto& y) {
        tile.template add_matmul<kWidth>(
            [&](int, int step) { return kHasRoom ? held[x][step] : read(x, step); },
            [&](int, int step) { return y.template load<Order::across>(0, 16 * step); });
      };
#pragma unroll 1
      for (int key = 0; key < share.keys; key += kChunk) {
        const Chunk<T, kWidth>& chunk = chunks[key / kChunk];
        const TilePlace at = {share.b, first.h, {first.query, first.query + 16}, {key, key + kChunk}};
        Scores<T, 16, kChunk, false> scores(p, at, 0, 0);
        WarpTile<T, 16, kChunk> d_scores, slopes, factors;
        add_dots(scores, 0, chunk.k);
        add_dots(d_scores, 1, chunk.v);
        if (with_options && p.softcap) scores.apply_softcap();
        slopes.for_each([&](float& slope, int i, int j) {
          slope = with_options && p.softcap ? Softcap::slope_at(scores(i, j)) : 1;
          factors(i, j) = 1;
        });
        if (with_options) own.add_biases(scores);
        own.hide_unseen(scores);
        scores.for_each([&](float& value, int i, int) {
          value = weight_of(value, scores.unit, __fmul_rd(terms[i].lse, -kLog2E));
        });
        if (with_options && p.dropout) {
          scores.for_each_draw(p.dropout, [&](int, int, uint32_t kept) {
            factors.for_each([&](float& factor, int i, int j) { factor = p.dropout.factor(kept, 2 * i, j); });
          });
        }
        if (with_options && share.keys <= kChunk && p.extra.count == 0) {
          // See kFewKeys: delta follows from the weights, without `out`. They total 1 unless a sink has some.
          unrolled<2>([&](int i) {
            float total = 0, dot = 0;
            unrolled<4>(
                [&](int j) { total += scores(i, j), dot += scores(i, j) * factors(i, j) * d_scores(i, j); });
            total = row_sum(total), dot = row_sum(dot);
            if (total > 0) terms[i].delta = (p.extra.sinks ? dot : dot / total) - given.d_lse[i];
          });
        }
        d_scores.for_each([&](float& value, int i, int j) {
          softmax_backward(scores(i, j), value, factors(i, j), terms[i].delta);
          value *= slopes(i, j);
        });
        const Fragment d_score = d_scores.fragment(0, 0);
        Weights& to = weights[self * plan.chunks + key / kChunk];
        to[0].store(d_score);
        to[1].store(scores.fragment(0, 0));
        dq.template add_weighted<kChunk>([&](int, int) { return d_score; }, chunk.k, 0, 0);
      }
    };
    has_options(p) || share.keys <= kChunk ? walk(std::true_type()) : walk(std::false_type());
    if (!g.dq) return;
    dq.for_each([&](float& value, int, int) { value *= p.scale; });
    write_rows(dq, g.dq, g.dq.offset(share.b, first.h, first.query), p.pattern.queries - first.query, p.dim);
  }

  HEED_DEVICE void add_to_biases(HeadQuery first) const {
    const TilePlace at = {
        share.b, first.h, {first.query, min(first.query + 16, p.pattern.queries)}, {0, share.keys}};
    const auto d_score = [&](unsigned row, unsigned key) {
      return weights[self * plan.chunks + key / kChunk][0].template element<T>(row, key % kChunk);
    };
    TableEnds ends;
    __syncwarp();
    g.d_bias.add(p.bias, p.pattern, at, d_score, ends, lane(), 32);
    ends = sum_over_warp(ends);
    if (lane() == 0) g.d_bias.add_ends(p.bias, first.h, ends);
  }

  HEED_DEVICE void add_to_keys(int stage, int count) {
    if (feature >= (side == 0 ? p.dim : p.value_dim)) return;
#pragma unroll 1
    for (int s = 0; s < count; ++s) {
      Fragment rows[kFeatures / 16];
      unrolled<kFeatures / 16>([&](int c) {
        rows[c] = strips[stage * plan.strips + s][side].template load<Order::down, true>(0, feature + 16 * c);
      });
      const Weights* from = weights + s * plan.chunks;
      Fragment ahead = from[0][side].load_transposed();
#pragma unroll
      for (int c = 0; c < FewKeysPlan::kMostChunks; ++c) {
        if (c * kChunk >= share.keys) break;
        const Fragment current = ahead;
        // Past the last chunk this is still in shared memory, and unused.
        ahead = from[c + 1][side].load_transposed();
        sums[c].template add_matmul<16>([&](int, int) { return current; },
                                        [&](int i, int) { return rows[i]; });
      }
    }
  }

  // `parts` is [blocks, 2, keys, kWidth], or null if the block has all of its group's queries.
  HEED_DEVICE void write(float* parts) {
    const Strided& to = side == 0 ? g.dk : g.dv;
    if (!to) return;
    const int keys = p.pattern.keys, columns = (side == 0 ? p.dim : p.value_dim) - feature;
    const float factor = side == 0 ? p.scale : 1;
    unrolled<FewKeysPlan::kMostChunks>([&](int c) {
      const int key = c * kChunk;
      if (key >= keys) return;
      sums[c].for_each([&](float& value, int, int) { value *= factor; });
      if (parts == nullptr)
        return write_rows(sums[c], to, to.offset(share.b, share.key_head, key) + feature, keys - key,
                          columns);
      float* corner = parts + ((int64_t{blockIdx.x} * 2 + side) * keys + key) * kWidth + feature;
      sums[c].for_each([&](float value, int i, int j) {
        if (j % 2 != 0 || key + sums[c].row(i) >= keys) return;
        reinterpret_cast<float2&>(corner[sums[c].row(i) * kWidth + sums[c].column(j)]) = {value,
                                                                                          sums[c](i, j + 1)};
      });
    });
  }
};

template <class T, int kWidth, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 128 / kWidth)
    few_keys_backward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                             const __grid_constant__ FewKeysPlan plan, float* parts) {
  if constexpr (kHasTensorCores<T>) {
    extern __shared__ uint4 memory[];
    QueryWalk<T, kWidth, kWarps> walk = {p, g, plan, reinterpret_cast<Chunk<T, kWidth>*>(memory)};
    walk.run();
    walk.write(parts);
  }
}

// The threads that share threadIdx.y share a pack of dk or dv, and divide its splits among them.
__global__ void add_parts_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                                 const __grid_constant__ FewKeysPlan plan, const float* parts) {
  const int b = blockIdx.x / p.key_heads, key_head = blockIdx.x % p.key_heads, side = blockIdx.z;
  const int element = (blockIdx.y * blockDim.y + threadIdx.y) * kPack, size = p.pattern.keys * plan.width;
  const Strided& to = side == 0 ? g.dk : g.dv;
  if (!to) return;
  Pack sum = {};
#pragma unroll 4
  for (int split = threadIdx.x; split < plan.splits && element < size; split += blockDim.x) {
    const int64_t block = (int64_t{b} * plan.splits + split) * p.key_heads + key_head;
    const auto part = *reinterpret_cast<const Stored<float>*>(parts + (block * 2 + side) * size + element);
    unrolled<kPack>([&](int e) { sum[e] += part.element[e]; });
  }
  unrolled<kPack>([&](int e) { sum[e] = reduce_row(sum[e], Plus()); });
  const int feature = element % plan.width, count = (side == 0 ? p.dim : p.value_dim) - feature;
  if (threadIdx.x == 0 && element < size && count > 0)
    store(to, to.offset(b, key_head, element / plan.width, feature), sum, count);
}

// x, or a tensor with aligned rows to stand in for it until copy_back().
Tensor aligned_result(const Tensor& x) {
  return !x || has_aligned_rows(x) ? x : Tensor::empty(x.shape(), x.dtype(), x.device());
}

void copy_back(const Tensor& x, const Tensor& written) {
  if (x.raw() != written.raw()) copy(x, written);
}

}  // namespace

void lopsided_forward(const AttentionForward& given) {
  const AttentionForward forward = with_readable_inputs(given, has_aligned_rows);
  if (!has_few_keys(forward.call)) return split_keys_forward(forward);
  const Problem p(forward.call);
  const FewKeysPlan plan(forward.call, false, gpu_info());
  const Tensor out = aligned_result(forward.out);
  with_half_type(p, [&]<class T>(T) {
    start("attention",
          plan.width == 64 ? few_keys_forward_kernel<T, 64, 32> : few_keys_forward_kernel<T, 128, 16>,
          {block_count(p.batch * p.key_heads * plan.splits), 32U * plan.warps, plan.shared_bytes}, p, plan,
          Strided(out), forward.lse.data<float>());
  });
  copy_back(forward.out, out);
}

void lopsided_backward(const AttentionBackward& given) {
  AttentionBackward backward = with_readable_inputs(given, has_aligned_rows);
  for (Tensor* x : {&backward.dq, &backward.dk, &backward.dv}) *x = aligned_result(*x);
  const Problem p(backward.call);
  const BiasGradientSums bias_sums(backward);
  const Gradients g(backward, bias_sums.target());
  if (g.d_bias.is_shared() || p.pattern.key_lengths) bias_sums.clear_matrix();
  const FewKeysPlan plan(backward.call, true, gpu_info());
  const unsigned groups = block_count(p.batch * p.key_heads),
                 blocks = block_count(int64_t{groups} * plan.splits);
  const Tensor scratch =
      plan.splits == 1 ? Tensor()
                       : Tensor::empty({blocks, 2, p.pattern.keys, plan.width}, DType::f32, Device::cuda);
  auto* parts = static_cast<float*>(scratch.raw());
  with_half_type(p, [&]<class T>(T) {
    start("attention's gradients",
          plan.width == 64 ? few_keys_backward_kernel<T, 64, 4> : few_keys_backward_kernel<T, 128, 8>,
          {blocks, 32U * plan.warps, plan.shared_bytes}, p, g, plan, parts);
  });
  if (scratch) {
    const dim3 threads = row_block(ceil_div(plan.splits, 4), 32);
    const unsigned per_head = block_count(ceil_div(p.pattern.keys * plan.width / kPack, threads.y));
    start("attention's dk and dv", add_parts_kernel, {{groups, per_head, 2}, threads}, p, g, plan, parts);
  }
  bias_sums.finish();
  copy_back(given.dq, backward.dq);
  copy_back(given.dk, backward.dk);
  copy_back(given.dv, backward.dv);
}

}  // namespace heed::flash
