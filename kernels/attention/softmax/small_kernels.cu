// The small kernels around the tiers: backward's row terms, dropout's factors and the totals of exact sums.
#include "kernels/attention/softmax/exact_dot.cuh"

namespace heed {

using namespace flash;

namespace {

// The threads that share threadIdx.y share a row, with a pack each.
template <bool kMayHaveFewKeys>
__global__ void row_terms_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                                 RowTerms* terms, unsigned blocks_per_head) {
  const unsigned head = blockIdx.x / blocks_per_head, b = head / p.heads, h = head % p.heads;
  const int query = blockIdx.x % blocks_per_head * blockDim.y + threadIdx.y, feature = threadIdx.x * kPack;
  const int count = query < p.pattern.queries ? p.value_dim - feature : 0;
  Pack out, d_out;
  load(out, g.out, g.out.offset(b, h, query, feature), count);
  load(d_out, g.d_out, g.d_out.offset(b, h, query, feature), count);
  float dot = dot_of(out, d_out);
  if (kMayHaveFewKeys && count > 0 && p.pattern.key_count(b) <= kFewKeys)
    dot = exact_dot(p, d_out, b, h, query, feature, count);
  dot = reduce_row(dot, Plus());
  if (threadIdx.x == 0 && count > 0) terms[p.row_index(b, h, query)] = row_terms(p, g, b, h, query, dot);
}

__global__ void totals_kernel(float* out, const ExactSum* sums, int64_t count) {
  if (thread_index() < count) out[thread_index()] = sums[thread_index()].total();
}

__global__ void factors_kernel(Strided out, WeightDropout mask, int queries, int keys, int64_t patches) {
  if (thread_index() < patches) mask.write_patch(out, queries, keys, thread_index());
}

}  // namespace

Tensor flash::find_row_terms(const Problem& p, const Gradients& g) {
  const Tensor terms = Tensor::empty({p.batch * p.heads * p.pattern.queries, 2}, DType::f32, Device::cuda);
  const dim3 threads = row_block(ceil_div(p.value_dim, kPack), 32);
  const unsigned per_head = block_count(ceil_div(p.pattern.queries, threads.y));
  const bool may_have_few_keys = p.pattern.key_lengths && g.out.dtype != DType::f32;
  start("attention's row terms", may_have_few_keys ? row_terms_kernel<true> : row_terms_kernel<false>,
        {block_count(p.batch * p.heads * per_head), threads}, p, g, static_cast<RowTerms*>(terms.raw()),
        per_head);
  return terms;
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
