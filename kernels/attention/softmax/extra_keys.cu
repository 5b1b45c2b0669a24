// Both passes are bound by memory. A block stays with one head, and keeps up to four of its memory keys and
// values in shared memory; more keys take more launches, and the sink goes with the first. The threads that
// share threadIdx.y share a row, with a pack each, and fetch their next row before they work on this one.
#include "kernels/attention/softmax/extra_keys.h"
#include "kernels/attention/softmax/problem.h"
#include "kernels/attention/strided.cuh"
#include "kernels/gpu/raw_pack.cuh"

namespace heed::flash {
namespace {

constexpr int kKeys = 4;
constexpr int kBlock = 128;
constexpr int kResidentBlocks = 3;  // of backward

HEED_DEVICE float dot_of(const Pack& a, const Pack& b) {
  float dot = 0;
  unrolled<kPack>([&](int i) { dot = fmaf(a[i], b[i], dot); });
  return dot;
}

HEED_DEVICE void add_scaled(Pack& sum, float factor, const Pack& x) {
  unrolled<kPack>([&](int i) { sum[i] = fmaf(factor, x[i], sum[i]); });
}

// reduce_row() for several values at once, so that their shuffles overlap.
template <int kCount>
HEED_DEVICE void sum_across_row(float (&values)[kCount]) {
#pragma unroll 1
  for (int lanes = blockDim.x / 2; lanes > 0; lanes /= 2)
    unrolled<kCount>([&](int i) { values[i] += exchange(values[i], lanes); });
}

// A pack of each key or value for each threadIdx.x, as two halves so that no banks conflict.
struct SharedPacks {
  float4 at[kKeys][2][32];

  HEED_DEVICE void write(int e, const Pack& x) {
    at[e][0][threadIdx.x] = {x[0], x[1], x[2], x[3]};
    at[e][1][threadIdx.x] = {x[4], x[5], x[6], x[7]};
  }
  HEED_DEVICE void read(Pack& x, int e) const {
    unrolled<2>([&](int half) {
      const float4 four = at[e][half][threadIdx.x];
      x[4 * half] = four.x, x[4 * half + 1] = four.y, x[4 * half + 2] = four.z, x[4 * half + 3] = four.w;
    });
  }
};

// Rows count through the batch and the queries.
struct Row {
  unsigned b, query;
  bool exists;
};

// What a thread does in both passes. With kWhole, every pack is whole and aligned.
template <bool kWhole>
struct HeadWalk {
  const Problem& p;
  int h, part, first_key, keys;  // of this launch
  int feature;
  unsigned first, step, rows;
  float sink;

  HEED_DEVICE HeadWalk(const Problem& problem, int key, SharedPacks& k, SharedPacks& v)
      : p(problem),
        h(blockIdx.x % p.heads),
        part(blockIdx.x / p.heads),
        first_key(key),
        keys(min(p.extra.count - key, kKeys)),
        feature(threadIdx.x * kPack),
        first(part * blockDim.y),
        step(gridDim.x / p.heads * blockDim.y),
        rows(p.batch * p.pattern.queries),
        sink(key == 0 ? p.extra.sink(h) : -kInfinity) {
    if (const int e = threadIdx.y; e < kKeys) {
      const auto stage = [&](SharedPacks& to, const Strided& x, int dim) {
        Pack pack;
        load(pack, x, x.offset(0, h / p.group, key + e, feature), e < keys ? dim - feature : 0);
        to.write(e, pack);
      };
      stage(k, p.extra.keys, p.dim);
      stage(v, p.extra.values, p.value_dim);
    }
    __syncthreads();
  }

  // `start` is the block's first row.
  HEED_DEVICE Row row(unsigned start) const {
    const unsigned index = start + threadIdx.y, b = index / p.pattern.queries;
    return {b, index - b * p.pattern.queries, index < rows};
  }

  HEED_DEVICE int64_t offset(const Strided& x, Row r) const {
    return x.offset(r.b, h, r.query) + (kWhole ? feature : feature * x.stride[3]);
  }
  HEED_DEVICE int64_t index(Row r) const { return p.row_index(r.b, h, r.query); }

  template <class T>
  HEED_DEVICE RawPack<T> fetch(const Strided& x, Row r, int dim) const {
    RawPack<T> raw = {};
    if (!r.exists || feature >= dim) return raw;
    const T* from = x.at<T>(offset(x, r));
    if constexpr (kWhole) return *reinterpret_cast<const RawPack<T>*>(from);
    Stored<T> stored;
    unrolled<kPack>([&](int i) { stored.element[i] = feature + i < dim ? from[i * x.stride[3]] : T{}; });
    return reinterpret_cast<const RawPack<T>&>(stored);
  }

  template <class T>
  HEED_DEVICE void write(const Strided& x, Row r, const Pack& values, int dim) const {
    if (!r.exists || feature >= dim) return;
    if constexpr (kWhole)
      return void(*reinterpret_cast<Stored<T>*>(x.at<T>(offset(x, r))) = rounded<T>(values));
    store(x, offset(x, r), values, dim - feature);
  }

  HEED_DEVICE void find_dots(float* dots, const Pack& x, const SharedPacks& others) const {
    unrolled<kKeys>([&](int e) {
      Pack other;
      others.read(other, e);
      dots[e] = dot_of(x, other);
    });
  }

  HEED_DEVICE void add_weighted(Pack& sum, const float* weights, const SharedPacks& others) const {
    unrolled<kKeys>([&](int e) {
      Pack other;
      others.read(other, e);
      add_scaled(sum, weights[e], other);
    });
  }

  // Two neighbours share a draw.
  HEED_DEVICE void find_factors(float (&factors)[kKeys], Row r) const {
    const WeightDropout& x = p.extra.dropout;
    unrolled<kKeys>([&](int e) { factors[e] = 1; });
    if (!x) return;
    unrolled<kKeys / 2>([&](int pair) {
      const int key = first_key + 2 * pair;
      const uint32_t kept = x.kept(r.b, h, x.patch_of(r.query), x.patch_of(key));
      unrolled<2>(
          [&](int i) { factors[2 * pair + i] = x.factor(kept, x.slot_of(r.query), x.slot_of(key) + i); });
    });
  }
};

template <class T, class Out, bool kWhole>
__global__ void __launch_bounds__(kBlock, 2 * kResidentBlocks)
    merge_kernel(const __grid_constant__ Problem p, const __grid_constant__ Strided out, float* lse,
                 int first_key) {
  __shared__ SharedPacks k, v;
  const HeadWalk<kWhole> walk(p, first_key, k, v);
  struct Fetched {
    Row row;
    RawPack<T> q;
    RawPack<Out> out;
    float lse;
  };
  const auto fetch_row = [&](unsigned start) -> Fetched {
    const Row r = walk.row(start);
    return {r, walk.keys > 0 ? walk.template fetch<T>(p.q, r, p.dim) : RawPack<T>{},
            walk.template fetch<Out>(out, r, p.value_dim), r.exists ? lse[walk.index(r)] : 0};
  };
  if (walk.first >= walk.rows) return;
  Fetched next = fetch_row(walk.first);
  for (unsigned start = walk.first; start < walk.rows; start += walk.step) {
    const Fetched own = next;
    next = fetch_row(start + walk.step);
    Pack q, sum;
    own.q.to(q);
    own.out.to(sum);
    float weights[kKeys], factors[kKeys];
    walk.find_dots(weights, q, k);
    sum_across_row(weights);
    walk.find_factors(factors, own.row);
    float largest = fmaxf(kLowestScore, fmaxf(own.lse, walk.sink));
    unrolled<kKeys>([&](int e) {
      weights[e] = e < walk.keys ? p.softcap.of(weights[e] * p.scale) : -kInfinity;
      largest = fmaxf(largest, weights[e]);
    });
    const float of_tokens = weight_of(own.lse, largest);
    float total = of_tokens + weight_of(walk.sink, largest);
    unrolled<kKeys>([&](int e) { total += weights[e] = weight_of(weights[e], largest); });
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
    unrolled<kPack>([&](int i) { sum[i] *= of_tokens * inverse; });
    unrolled<kKeys>([&](int e) { weights[e] *= factors[e] * inverse; });
    walk.add_weighted(sum, weights, v);
    walk.template write<Out>(out, own.row, sum, p.value_dim);
    __syncwarp();  // The row's other threads must have read its lse.
    if (own.row.exists && threadIdx.x == 0) lse[walk.index(own.row)] = largest + __logf(total);
  }
}

template <class T, bool kWhole>
__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                     ExtraKeySums sums, int first_key) {
  __shared__ SharedPacks k, v;
  const HeadWalk<kWhole> walk(p, first_key, k, v);
  const bool has_keys = walk.keys > 0, has_dq = has_keys && g.dq;
  struct Fetched {
    Row row;
    RawPack<T> q, dq, out, d_out;
    float lse, d_lse;
  };
  const auto fetch_row = [&](unsigned start) -> Fetched {
    const Row r = walk.row(start);
    return {r,
            has_keys ? walk.template fetch<T>(p.q, r, p.dim) : RawPack<T>{},
            has_dq ? walk.template fetch<T>(g.dq, r, p.dim) : RawPack<T>{},
            walk.template fetch<T>(g.out, r, p.value_dim),
            walk.template fetch<T>(g.d_out, r, p.value_dim),
            r.exists ? g.lse[walk.index(r)] : -kInfinity,
            r.exists && g.d_lse ? *g.d_lse.at<float>(g.d_lse.offset(0, r.b, walk.h, r.query)) : 0};
  };
  Pack dk[kKeys] = {}, dv[kKeys] = {};
  float d_sink = 0;
  Fetched next = walk.rows > 0 ? fetch_row(walk.first) : Fetched{};
  for (unsigned start = walk.first; start < walk.rows; start += walk.step) {
    const Fetched own = next;
    next = fetch_row(start + walk.step);
    Pack q, d_out, pack;
    own.q.to(q);
    own.d_out.to(d_out);
    own.out.to(pack);
    float dots[2 * kKeys + 1], factors[kKeys];
    float *scores = dots, *gradients = dots + kKeys;
    walk.find_dots(scores, q, k);
    walk.find_dots(gradients, d_out, v);
    dots[2 * kKeys] = dot_of(pack, d_out);
    sum_across_row(dots);
    walk.find_factors(factors, own.row);
    if constexpr (sizeof(T) == 2) {
      // See kFewKeys. If these keys have all of a row's weight, delta follows without `out`.
      const float lse = heed::row_terms(own.lse, 0, nullptr).lse;
      float total = 0, dot = 0;
      unrolled<kKeys>([&](int e) {
        const float weight = e < walk.keys ? weight_of(p.softcap.of(scores[e] * p.scale), lse) : 0;
        total += weight, dot += weight * factors[e] * gradients[e];
      });
      if (total > 1 - 0x1p-13F) dots[2 * kKeys] = __fdividef(dot, total);
    }
    const RowTerms terms = heed::row_terms(own.lse, dots[2 * kKeys], &own.d_lse);
    d_sink += d_score_of(weight_of(walk.sink, terms.lse), 0, terms.delta);
    unrolled<kKeys>([&](int e) {
      const float slope = p.softcap.apply(scores[e] *= p.scale);
      float weight = e < walk.keys ? weight_of(scores[e], terms.lse) : 0;
      softmax_backward(weight, gradients[e], factors[e], terms.delta);
      gradients[e] *= slope * p.scale;
      add_scaled(dk[e], gradients[e], q);
      add_scaled(dv[e], weight, d_out);
    });
    if (!has_dq) continue;
    own.dq.to(pack);
    asm volatile("" ::: "memory");  // Reading the keys again saves 32 registers.
    walk.add_weighted(pack, gradients, k);
    walk.template write<T>(g.dq, own.row, pack, p.dim);
  }

  const int64_t task = int64_t{walk.h} * sums.parts + walk.part;
  const auto write = [&](Pack& own, float* to, int count) {
    reduce_column<kBlock>(own);
    if (threadIdx.y == 0) store(to, own, count);
  };
  unrolled<kKeys>([&](int e) {
    if (e >= walk.keys) return;
    const int64_t key = task * p.extra.count + first_key + e;
    write(dk[e], sums.keys + key * p.dim + walk.feature, p.dim - walk.feature);
    write(dv[e], sums.values + key * p.value_dim + walk.feature, p.value_dim - walk.feature);
  });
  if (first_key > 0 || !p.extra.sinks) return;
  Pack of_sink = {d_sink};
  write(of_sink, sums.sinks + task, threadIdx.x == 0 ? 1 : 0);
}

bool has_whole_packs(std::initializer_list<Tensor> tensors) {
  return std::ranges::all_of(
      tensors, [](const Tensor& x) { return !x || (has_aligned_rows(x) && x.size(3) % kPack == 0); });
}

dim3 block_of(const AttentionCall& call) {
  return row_block(ceil_div(std::max(call.q.size(3), call.v.size(3)), kPack), 32, kBlock);
}

// As many for each head as fill the GPU once.
int parts_of(const AttentionCall& call, int resident_blocks) {
  const int64_t fitting = gpu_info().multiprocessors * resident_blocks / std::max<int64_t>(call.q.size(1), 1);
  const int64_t needed = ceil_div(int64_t{block_count(call.q.size(0) * call.q.size(2))}, block_of(call).y);
  return static_cast<int>(std::max<int64_t>(1, std::min(fitting, needed)));
}

}  // namespace

int extra_key_parts(const AttentionCall& call) { return parts_of(call, kResidentBlocks); }

void start_merge(const AttentionForward& forward) {
  const AttentionCall& call = forward.call;
  const Problem p(call);
  const Grid grid = {block_count(int64_t{p.heads} * parts_of(call, 2 * kResidentBlocks)), block_of(call)};
  with_float(call.q.dtype(), [&]<class T>(T) {
    const auto kernel = forward.out.dtype() == DType::f32        ? merge_kernel<T, float, false>
                        : has_whole_packs({call.q, forward.out}) ? merge_kernel<T, T, true>
                                                                 : merge_kernel<T, T, false>;
    for (int key = 0; key < std::max(p.extra.count, 1); key += kKeys)
      start("attention's extra keys", kernel, grid, p, Strided(forward.out), forward.lse.data<float>(), key);
  });
}

void start_extra_gradients(const AttentionBackward& backward, const ExtraKeySums& sums) {
  const Problem p(backward.call);
  const Grid grid = {block_count(int64_t{p.heads} * sums.parts), block_of(backward.call)};
  const bool is_whole = has_whole_packs({backward.call.q, backward.dq, backward.out, backward.d_out});
  with_float(backward.call.q.dtype(), [&]<class T>(T) {
    for (int key = 0; key < std::max(p.extra.count, 1); key += kKeys)
      start("attention's extra keys", is_whole ? gradients_kernel<T, true> : gradients_kernel<T, false>, grid,
            p, Gradients(backward, {}), sums, key);
  });
}

}  // namespace heed::flash
