// The small kernels around the tiers: backward's row terms, sums over heads, dropout's factors and the totals
// of exact sums.
#include "kernels/attention/softmax/exact_dot.cuh"

namespace heed {

using namespace flash;

namespace {

// The threads that share threadIdx.y share a row, with a pack each. The host cannot see that key_lengths
// leaves an item too few keys.
template <bool kMayHaveFewKeys>
__global__ void row_terms_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                                 RowTerms* terms, unsigned blocks_per_head, bool has_few_keys) {
  const unsigned head = blockIdx.x / blocks_per_head, b = head / p.heads, h = head % p.heads;
  const int query = blockIdx.x % blocks_per_head * blockDim.y + threadIdx.y, feature = threadIdx.x * kPack;
  const int count = query < p.pattern.queries ? p.value_dim - feature : 0;
  float dot;
  if (kMayHaveFewKeys && (has_few_keys || p.pattern.key_count(b) <= kFewKeys)) {
    dot = exact_dot(p, g, b, h, min(query, p.pattern.queries - 1));
  } else {
    Pack out, d_out;
    load(out, g.out, g.out.offset(b, h, query, feature), count);
    load(d_out, g.d_out, g.d_out.offset(b, h, query, feature), count);
    dot = reduce_row(dot_of(out, d_out), Plus()) * d_out_factor(p, g, b);
  }
  if (threadIdx.x == 0 && count > 0) terms[p.row_index(b, h, query)] = row_terms(p, g, b, h, query, dot);
}

// A thread has a pack of a key.
__global__ void sum_heads_kernel(Strided total, Strided parts, int count, unsigned heads, unsigned keys,
                                 int dim, int64_t rows) {
  const int feature = threadIdx.x * kPack;
  if (row_index() >= rows || feature >= dim) return;
  const int64_t head = row_index() / keys, key = row_index() % keys, b = head / heads, h = head % heads;
  Pack sum = {};
  const auto add = [&]<class T>(T) {
    const T* from = parts.at<T>(parts.offset(b, h * count, key) + feature);
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const auto part = *reinterpret_cast<const Stored<T>*>(from + i * parts.stride[1]);
      unrolled<kPack>([&](int e) { sum[e] += static_cast<float>(part.element[e]); });
    }
  };
  parts.dtype == DType::f32 ? add(0.0F) : parts.dtype == DType::f16 ? add(Float16()) : add(BFloat16());
  store(total, total.offset(b, h, key, feature), sum, dim - feature);
}

__global__ void totals_kernel(float* out, const ExactSum* sums, int64_t count) {
  if (thread_index() < count) out[thread_index()] = sums[thread_index()].total();
}

__global__ void factors_kernel(Strided out, WeightDropout mask, int queries, int keys, int64_t patches) {
  if (thread_index() < patches) mask.write_patch(out, queries, keys, thread_index());
}

}  // namespace

Tensor flash::find_row_terms(const Problem& p, const Gradients& g, bool has_few_keys) {
  const Tensor terms = Tensor::empty({p.batch * p.heads * p.pattern.queries, 2}, DType::f32, Device::cuda);
  const bool may_have_few_keys = has_few_keys || (p.pattern.key_lengths && g.out.dtype != DType::f32);
  const dim3 threads = may_have_few_keys ? exact_block(p) : row_block(ceil_div(p.value_dim, kPack), 32);
  const unsigned per_head = block_count(ceil_div(p.pattern.queries, threads.y));
  start("attention's row terms", may_have_few_keys ? row_terms_kernel<true> : row_terms_kernel<false>,
        {block_count(p.batch * p.heads * per_head), threads}, p, g, static_cast<RowTerms*>(terms.raw()),
        per_head, has_few_keys);
  return terms;
}

void flash::sum_heads(const Tensor& total, const Tensor& parts) {
  if (parts.raw() == total.raw()) return;
  const int64_t rows = rows_of(total), dim = total.size(3);
  start("attention's sum over heads", sum_heads_kernel,
        grid_of_rows(rows, row_block(ceil_div(dim, kPack), 32)), Strided(total), Strided(parts),
        parts.size(1) / total.size(1), total.size(1), total.size(2), dim, rows);
}

void AttentionDropoutFactors::cuda() const {
  if (!dropout) return fill(out, 1);
  const WeightDropout mask(dropout, out.shape());
  const int64_t patches = mask.patches(out.size(0));
  start("attention's dropout", factors_kernel, grid_of(patches), Strided(out), mask,
        static_cast<int>(out.size(2)), static_cast<int>(out.size(3)), patches);
}

void ExactTotals::cuda() const {
  start("attention's bias gradient", totals_kernel, grid_of(out.count()), out.data<float>(),
        static_cast<const ExactSum*>(sums.raw()), out.count());
}

}  // namespace heed
