// Attention without tensor cores, for any dtype and strides. A block owns 64 queries, or 64 keys, and walks
// over tiles of the other kind; a thread holds 4 × 4 of a tile's scores. Operands pass through shared memory
// as floats, 64 features at a time, so every head size fits in 36 KiB.
#include "kernels/attention/softmax/extra_keys.h"
#include "kernels/attention/softmax/tiles.cuh"

namespace heed::flash {
namespace {

constexpr int kTile = 64;
constexpr int kSide = 16;              // threads along each side of a tile
constexpr int kOwn = kTile / kSide;    // a thread's rows, and its columns
using Tile = float[kTile][kTile + 4];  // padded, so that eight rows start in different banks
using Patch = float[kOwn][kOwn];

struct alignas(16) Shared {
  Tile left, right;
  uint32_t kept[kSide][kSide];  // by query patch and key patch
};

HEED_DEVICE int row_of(int r) { return threadIdx.x / kSide * kOwn + r; }
HEED_DEVICE int column_of(int c) { return threadIdx.x % kSide + c * kSide; }

template <class Combine>
HEED_DEVICE float across_row(float value, Combine combine) {
#pragma unroll
  for (int lanes = kSide / 2; lanes > 0; lanes /= 2) value = combine(value, exchange(value, lanes));
  return value;
}

// Some rows of one head of a tensor.
struct Rows {
  const Strided& x;
  int64_t b;
  int h;
  Span span;
  int dim;
};

// Copies `width` features from `first` on. What the tensor does not have is 0.
HEED_DEVICE void stage(Tile& tile, const Rows& from, int first, int width) {
  const int shift = width > 32 ? 3 : width > 16 ? 2 : width > 8 ? 1 : 0;  // packs in a row, as a power of two
#pragma unroll 1
  for (int i = threadIdx.x; i < kTile << shift; i += kThreads) {
    const int row = i >> shift;
    const int column = (i - (row << shift)) * kPack;
    const int count = row < from.span.size() ? from.dim - first - column : 0;
    const int64_t at = from.x.offset(from.b, from.h, from.span.begin + row, first + column);
    Pack pack;
    load(pack, from.x, at, count);
    reinterpret_cast<float4*>(&tile[row][column])[0] = {pack[0], pack[1], pack[2], pack[3]};
    reinterpret_cast<float4*>(&tile[row][column])[1] = {pack[4], pack[5], pack[6], pack[7]};
  }
}

template <int kCount>
struct alignas(4 * kCount) Floats {
  float at[kCount];
};

// out = own · otherᵀ.
HEED_DEVICE void dot(Patch& out, Shared& shared, const Rows& own, const Rows& other) {
#pragma unroll
  for (int i = 0; i < kOwn * kOwn; ++i) out[i / kOwn][i % kOwn] = 0;
#pragma unroll 1
  for (int first = 0; first < own.dim; first += kTile) {
    const int width = min(own.dim - first, kTile);
    __syncthreads();  // The tiles' last readers must be done.
    stage(shared.left, own, first, width);
    stage(shared.right, other, first, width);
    __syncthreads();
#pragma unroll 2
    for (int d = 0; d < width; d += 4) {
      Floats<4> a[kOwn], b[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        a[i] = reinterpret_cast<const Floats<4>&>(shared.left[row_of(i)][d]);
        b[i] = reinterpret_cast<const Floats<4>&>(shared.right[column_of(i)][d]);
      }
#pragma unroll
      for (int i = 0; i < 4 * kOwn * kOwn; ++i) {
        const int e = i / (kOwn * kOwn), r = i / kOwn % kOwn, c = i % kOwn;
        out[r][c] += a[r].at[e] * b[c].at[e];
      }
    }
  }
}

HEED_DEVICE void share(Shared& shared, const Patch& values) {
  __syncthreads();  // The tiles' last readers must be done.
#pragma unroll
  for (int i = 0; i < kOwn * kOwn; ++i)
    shared.left[row_of(i / kOwn)][column_of(i % kOwn)] = values[i / kOwn][i % kOwn];
}

// A thread's part of 64 result rows of up to kWidth features.
template <int kWidth>
struct Sums {
  static constexpr int kChunk = std::min(kWidth, kTile);
  static constexpr int kRun = kChunk / kSide;  // consecutive features that a thread has of each chunk

  float at[kOwn][kWidth / kSide] = {};

  // Adds the weights that share() has just stored, times `rows`.
  HEED_DEVICE void add(Shared& shared, const Rows& rows) {
#pragma unroll
    for (int chunk = 0; chunk < kWidth / kChunk; ++chunk) {
      if (chunk * kChunk >= rows.dim) break;
      if (chunk > 0) __syncthreads();
      stage(shared.right, rows, chunk * kChunk, kChunk);
      __syncthreads();
#pragma unroll 2
      for (int j = 0; j < rows.span.size(); j += 4) {
        Floats<4> weights[kOwn];
#pragma unroll
        for (int r = 0; r < kOwn; ++r)
          weights[r] = reinterpret_cast<const Floats<4>&>(shared.left[row_of(r)][j]);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const auto x = reinterpret_cast<const Floats<kRun>&>(shared.right[j + e][column_of(0) * kRun]);
#pragma unroll
          for (int i = 0; i < kOwn * kRun; ++i)
            at[i / kRun][chunk * kRun + i % kRun] += weights[i / kRun].at[e] * x.at[i % kRun];
        }
      }
    }
  }

  // Through shared memory, so that a warp writes consecutive elements.
  HEED_DEVICE void store(Shared& shared, const Rows& to, float factor) const {
#pragma unroll
    for (int chunk = 0; chunk < kWidth / kChunk; ++chunk) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOwn * kRun; ++i) {
        shared.left[row_of(i / kRun)][column_of(0) * kRun + i % kRun] =
            at[i / kRun][chunk * kRun + i % kRun] * factor;
      }
      __syncthreads();
#pragma unroll 1
      for (int i = threadIdx.x; i < to.span.size() * kChunk; i += kThreads) {
        const int row = i / kChunk, feature = chunk * kChunk + i % kChunk;
        if (feature < to.dim)
          to.x.store(to.x.offset(to.b, to.h, to.span.begin + row, feature), shared.left[row][i % kChunk]);
      }
    }
  }
};

// The rows that a block owns: keys if kByKeys, and queries otherwise.
template <bool kByKeys>
struct Walk {
  const Problem& p;
  Shared& shared;
  RowSpans<kTile, kByKeys>& spans;
  int64_t b;
  Span own, seen;

  HEED_DEVICE Walk(const Problem& problem, Shared& memory, RowSpans<kTile, kByKeys>& row_spans, int64_t item,
                   int tile)
      : p(problem), shared(memory), spans(row_spans), b(item) {
    own = Span{tile * kTile, (tile + 1) * kTile} & Span{0, kByKeys ? p.pattern.keys : p.pattern.queries};
    __syncthreads();  // An earlier walk may still be reading its spans.
    spans.find(p.pattern, b, own.begin);
    seen = spans.reach().some;
    if (!seen.is_empty()) seen.begin = WeightDropout::tile_start(seen.begin);
  }

  HEED_DEVICE Span tile_at(int first) const { return {first, min(first + kTile, seen.end)}; }

  // The scores, and the softcap's slopes. It also draws the dropout for factor().
  HEED_DEVICE void score(Patch& scores, Patch& slopes, int h, Span other) const {
    const Span queries = kByKeys ? other : own, keys = kByKeys ? own : other;
    const Rows q = {p.q, b, h, queries, p.dim}, k = {p.k, b, h / p.group, keys, p.dim};
    dot(scores, shared, kByKeys ? k : q, kByKeys ? q : k);
    const bool is_biased = p.bias.has_pairs() || p.bias.has_distances();
    if (is_biased || p.dropout) {
      __syncthreads();
      if (p.dropout) {
        const int down = threadIdx.x / kSide, across = threadIdx.x % kSide;
        shared.kept[down][across] = p.dropout.kept(b, h, queries.begin / 4 + down, keys.begin / 4 + across);
      }
#pragma unroll 2
      for (int i = threadIdx.x; is_biased && i < queries.size() * kTile; i += kThreads) {
        const int query = queries.begin + i / kTile, key = keys.begin + i % kTile;
        if (key >= keys.end) continue;
        (kByKeys ? shared.left[i % kTile][i / kTile] : shared.left[i / kTile][i % kTile]) =
            p.bias.of(p.pattern, b, h, query, key);
      }
      __syncthreads();
    }
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      const Span visible = spans.of[row_of(r)] & other;
#pragma unroll
      for (int c = 0; c < kOwn; ++c) {
        const float bias = is_biased ? shared.left[row_of(r)][column_of(c)] : 0;
        slopes[r][c] = p.softcap.apply(scores[r][c] *= p.scale);
        scores[r][c] = visible.holds(other.begin + column_of(c)) ? scores[r][c] + bias : -kInfinity;
      }
    }
  }

  HEED_DEVICE float factor(int r, int c) const {
    if (!p.dropout) return 1;
    const unsigned query = kByKeys ? column_of(c) : row_of(r), key = kByKeys ? row_of(r) : column_of(c);
    return p.dropout.factor(shared.kept[WeightDropout::patch_of(query)][WeightDropout::patch_of(key)],
                            WeightDropout::slot_of(query), WeightDropout::slot_of(key));
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth <= 128 ? 2 : 1)
    plain_forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Strided out, float* lse,
                         int tiles) {
  __shared__ Shared shared;
  __shared__ RowSpans<kTile, false> spans;
  const int h = blockIdx.x / tiles % p.heads;
  // Later queries see more keys, so they go first.
  const Walk<false> walk(p, shared, spans, blockIdx.x / tiles / p.heads, tiles - 1 - blockIdx.x % tiles);
  Sums<kWidth> sums;
  float largest[kOwn], total[kOwn] = {};
  for (float& value : largest) value = kLowestScore;
  for (int first = walk.seen.begin; first < walk.seen.end; first += kTile) {
    Patch scores, slopes;
    walk.score(scores, slopes, h, walk.tile_at(first));
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      float most = largest[r];
      for (const float score : scores[r]) most = fmaxf(most, score);
      const float rescale = raise_largest(largest[r], total[r], across_row(most, Larger()));
#pragma unroll
      for (float& sum : sums.at[r]) sum *= rescale;
#pragma unroll
      for (int c = 0; c < kOwn; ++c) {
        const float weight = weight_of(scores[r][c], largest[r]);
        total[r] += weight;
        scores[r][c] = weight * walk.factor(r, c);
      }
    }
    share(shared, scores);
    sums.add(shared, {p.v, walk.b, h / p.group, walk.tile_at(first), p.value_dim});
  }
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    const float whole = across_row(total[r], Plus());
    const float inverse = normalizer_of(whole);
#pragma unroll
    for (float& sum : sums.at[r]) sum *= inverse;
    if (column_of(0) == 0 && row_of(r) < walk.own.size()) {
      lse[p.row_index(walk.b, h, walk.own.begin + row_of(r))] = lse_of(largest[r], whole);
    }
  }
  sums.store(shared, {out, walk.b, h, walk.own, p.value_dim}, 1);
}

// One tile's weights, after dropout, and the gradients of its scores and of its scaled dot products.
template <bool kByKeys>
HEED_DEVICE void differentiate(Patch& weights, Patch& d_scores, Patch& d_dots, const Walk<kByKeys>& walk,
                               const Gradients& g, const RowTerms* terms, int h, Span other) {
  const Problem& p = walk.p;
  const Span live = {walk.own.begin, walk.own.begin + walk.spans.live};  // padding may hold NaN
  const Span queries = kByKeys ? other : walk.own, keys = kByKeys ? live : other;
  const Rows d_out = {g.d_out, walk.b, h, queries, p.value_dim},
             v = {p.v, walk.b, h / p.group, keys, p.value_dim};
  dot(d_scores, walk.shared, kByKeys ? v : d_out, kByKeys ? d_out : v);
  Patch slopes;
  walk.score(weights, slopes, h, other);
  const float factor = d_out_factor(p, g, walk.b);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int query = queries.begin + (kByKeys ? column_of(i) : row_of(i));
    const RowTerms row = query < queries.end ? terms[p.row_index(walk.b, h, query)] : RowTerms{};
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      const int r = kByKeys ? j : i, c = kByKeys ? i : j;
      weights[r][c] = weight_of(weights[r][c], row.lse);
      d_scores[r][c] *= factor;
      softmax_backward(weights[r][c], d_scores[r][c], walk.factor(r, c), row.delta);
      d_dots[r][c] = d_scores[r][c] * slopes[r][c];
    }
  }
}

// dq and the gradients of the biases.
template <int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth <= 128 ? 2 : 1)
    plain_dq_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                    const RowTerms* terms, HeadGroups groups, int tiles) {
  __shared__ Shared shared;
  __shared__ RowSpans<kTile, false> spans;
  for (unsigned member = 0; member < groups.size(); ++member) {
    const int h = groups.head(blockIdx.x / tiles, member);
    const Walk<false> walk(p, shared, spans, groups.item(blockIdx.x / tiles, member),
                           tiles - 1 - blockIdx.x % tiles);
    Sums<kWidth> dq;
    TableEnds ends;
    for (int first = walk.seen.begin; first < walk.seen.end; first += kTile) {
      const Span keys = walk.tile_at(first);
      Patch weights, d_scores, d_dots;
      differentiate(weights, d_scores, d_dots, walk, g, terms, h, keys);
      share(shared, d_dots);
      dq.add(shared, {p.k, walk.b, h / p.group, keys, p.dim});
      if (p.softcap && g.d_bias) share(shared, d_scores), __syncthreads();
      const auto d_score = [&](int query, int key) { return shared.left[query][key]; };
      g.d_bias.add(p.bias, p.pattern, {walk.b, h, walk.own, keys}, d_score, ends, threadIdx.x, kThreads);
    }
    g.d_bias.add_ends(p.bias, h, ends);
    if (g.dq) dq.store(shared, {g.dq, walk.b, h, walk.own, p.dim}, p.scale);
    if (groups.size() > 1) __threadfence();  // This head's additions come before the next one's.
  }
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth <= 64 ? 2 : 1)
    plain_dk_dv_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                       const RowTerms* terms, int tiles) {
  __shared__ Shared shared;
  __shared__ RowSpans<kTile, true> spans;
  const int key_head = blockIdx.x / tiles % p.key_heads;
  const Walk<true> walk(p, shared, spans, blockIdx.x / tiles / p.key_heads, blockIdx.x % tiles);
  Sums<kWidth> dk, dv;
  for (int h = key_head * p.group; h < (key_head + 1) * p.group; ++h) {
    for (int first = walk.seen.begin; first < walk.seen.end; first += kTile) {
      const Span queries = walk.tile_at(first);
      Patch weights, d_scores, d_dots;
      differentiate(weights, d_scores, d_dots, walk, g, terms, h, queries);
      if (g.dv) {
        share(shared, weights);
        dv.add(shared, {g.d_out, walk.b, h, queries, p.value_dim});
      }
      if (g.dk) {
        share(shared, d_dots);
        dk.add(shared, {p.q, walk.b, h, queries, p.dim});
      }
    }
  }
  if (g.dk) dk.store(shared, {g.dk, walk.b, key_head, walk.own, p.dim}, p.scale);
  if (g.dv) dv.store(shared, {g.dv, walk.b, key_head, walk.own, p.value_dim}, 1);
}

template <class Body>
void with_width(int dim, const Body& body) {
  if (dim <= 16) return body(std::integral_constant<int, 16>());
  if (dim <= 64) return body(std::integral_constant<int, 64>());
  if (dim <= 128) return body(std::integral_constant<int, 128>());
  body(std::integral_constant<int, 256>());
}

Grid blocks(int64_t count) { return {block_count(count), kThreads}; }

}  // namespace

void plain_forward(const AttentionForward& forward) {
  const Problem p(forward.call);
  const auto tiles = static_cast<int>(ceil_div(p.pattern.queries, kTile));
  with_width(p.value_dim, [&](auto width) {
    start("attention", plain_forward_kernel<width()>, blocks(p.batch * p.heads * tiles), p,
          Strided(forward.out), forward.lse.data<float>(), tiles);
  });
}

void plain_backward(const AttentionBackward& given) {
  AttentionBackward backward = given;
  if (needs_exact_output(given.call)) {
    backward.out = Tensor::empty(given.out.shape(), DType::f32, Device::cuda);
    backward.lse = empty_like(given.lse);
    plain_forward({backward.out, backward.lse, given.call});
    merge_extra_keys({backward.out, backward.lse, given.call});
  }
  const Problem p(backward.call);
  const BiasGradientSums bias_sums(backward);
  const Gradients g(backward, bias_sums.target());
  bias_sums.clear_matrix();
  const Tensor scratch = find_row_terms(p, g, /*has_few_keys=*/false);
  const auto* terms = static_cast<const RowTerms*>(scratch.raw());

  if (g.dq || g.d_bias) {
    const HeadGroups groups(p, p.heads, g.d_bias, is_deterministic(backward.call));
    const auto tiles = static_cast<int>(ceil_div(p.pattern.queries, kTile));
    with_width(p.dim, [&](auto width) {
      start("attention's dq", plain_dq_kernel<width()>, blocks(groups.count * tiles), p, g, terms, groups,
            tiles);
    });
  }
  if (g.dk || g.dv) {
    const auto tiles = static_cast<int>(ceil_div(p.pattern.keys, kTile));
    with_width(std::max(p.dim, p.value_dim), [&](auto width) {
      start("attention's dk and dv", plain_dk_dv_kernel<width()>, blocks(p.batch * p.key_heads * tiles), p, g,
            terms, tiles);
    });
  }
  bias_sums.finish();
}

}  // namespace heed::flash
