// Chooses the GPU's tier for a call, and holds the small kernels around the tiers.
#include <cfloat>

#include "kernels/attention/softmax/tiers.h"
#include "kernels/attention/softmax/walk.cuh"
#include "kernels/map.h"

namespace heed {
namespace {

// It comes before every tier, unless one is asked for.
bool takes_narrow(const AttentionCall& call) { return requested_kernel().empty() && is_narrow(call); }

bool tries_hopper(const AttentionCall& call) {
  constexpr int64_t kShortest = 128;  // its tiles are that long
  const std::string_view first = requested_kernel();
  const bool is_long = std::min(call.q.size(2), call.k.size(2)) >= kShortest;
  return (first == "hopper" || (first.empty() && is_long)) && hopper_takes(call);
}

std::string why_not_cudnn(const AttentionCall& call, bool ask) {
  const std::string_view first = requested_kernel();
  if (first == "portable" || first == "plain") return message("HEED_ATTENTION is ", first);
  for (const char* cap : {"HEED_MAX_ARCH", "HEED_MAX_SHARED_MEMORY"}) {
    if (environment_number(cap, 0) != 0) return message(cap, " leaves cuDNN out");
  }
  return cudnn_refusal(call, ask);
}

std::string why_not_portable(const AttentionCall& call) {
  const GpuInfo gpu = gpu_info();
  const DType dtype = call.q.dtype();
  if (requested_kernel() == "plain") return "HEED_ATTENTION is plain";
  if (dtype == DType::f32) return "tensor cores do not take fp32";
  if (const int arch = usable_arch(); arch < (dtype == DType::f16 ? 75 : 80)) {
    return message("sm_", arch, " has no tensor cores for ", dtype);
  }
  if (gpu.shared_memory < (std::max(call.q.size(3), call.v.size(3)) > 128 ? 99 : 64) * 1024) {
    return message("no tensor-core tile of this head size fits in ", gpu.shared_memory,
                   " bytes of shared memory");
  }
  if (call.scale <= 0) return "the tensor-core kernels need a positive scale";
  return call.q.count() == 0 || call.k.count() == 0 ? "there is nothing to multiply" : "";
}

bool needs_exact_output(const AttentionCall& call) {
  const bool sees_one_key = call.window_left == 0 && (call.causal || call.window_right == 0);
  return call.q.dtype() != DType::f32 && (call.k.size(2) <= kFewKeys || sees_one_key);
}

void backward_from_exact_output(AttentionBackward backward) {
  backward.out = Tensor::empty(backward.out.shape(), DType::f32, Device::cuda);
  backward.lse = empty_like(backward.lse);
  plain_forward({backward.out, backward.lse, backward.call});
  plain_backward(backward);
}

// About what the portable backward holds at once, for a dry run to count. It sums dq in fp32 and in whole
// tiles, which for small heads can outweigh all of a block's activations.
std::vector<Tensor> portable_scratch(const AttentionBackward& backward) {
  const AttentionCall& call = backward.call;
  constexpr int64_t kRows = 64, kMostCopies = 8;
  const int64_t to_fill = ceil_div(4 * gpu_info().multiprocessors, call.k.size(0) * call.k.size(1));
  const int64_t copies =
      is_deterministic(call) ? std::min({to_fill, kMostCopies, ceil_div(call.k.size(2), kRows)}) : 1;
  const Shape sums = {copies, call.q.size(0), call.q.size(1), round_up(call.q.size(2), kRows),
                      round_up(call.q.size(3), 32)};
  return {Tensor::empty(sums, DType::f32, Device::cuda), with_aligned_rows(call.q), with_aligned_rows(call.k),
          with_aligned_rows(call.v), with_aligned_rows(backward.d_out)};
}

void take_scratch(const AttentionBackward& backward) {
  const AttentionCall& call = backward.call;
  const bool is_exact = needs_exact_output(call);
  if (!is_exact && (takes_narrow(call) || (tries_hopper(call) && hopper_backward(backward)))) return;
  const BiasGradientSums bias_sums(backward);
  if (is_exact) {
    Tensor::empty(backward.out.shape(), DType::f32, Device::cuda);
  } else if (is_deterministic(call) && why_not_cudnn(call, false).empty()) {
    Tensor::empty(with_width(call.q.shape(), call.k.size(2)), call.q.dtype(),
                  Device::cuda);  // the scores' gradient
  } else if (why_not_portable(call).empty()) {
    portable_scratch(backward);
  }
}

// The host cannot see that key_lengths leaves so few keys. This is d_out · out over one pack of features,
// with the output computed again.
__device__ float exact_dot(const Problem& p, const Pack& d_out, int b, int h, int query, int feature,
                           int count) {
  const Span keys = p.pattern.keys_of(b, query);
  float largest = -FLT_MAX, total = 0, sum = 0;
  for (int key = keys.begin; key < keys.end; ++key) {
    float score = 0, dot = 0;
    for (int d = 0; d < p.dim; ++d)
      score += p.q.load(p.q.offset(b, h, query, d)) * p.k.load(p.k.offset(b, h / p.group, key, d));
    score = score * p.scale + p.bias.of_pair(b, h, query, key) +
            p.bias.of_distance(h, key - p.pattern.position(query));
    Pack v;
    load(v, p.v, p.v.offset(b, h / p.group, key, feature), count);
    for (int i = 0; i < kPack; ++i) dot += v[i] * d_out[i];
    if (const WeightDropout& x = p.dropout)
      dot *= x.factor(x.kept(b, h, x.patch_of(query), x.patch_of(key)), x.slot_of(query), x.slot_of(key));
    const float most = fmaxf(largest, score), shrink = expf(largest - most), weight = expf(score - most);
    largest = most, total = total * shrink + weight, sum = sum * shrink + weight * dot;
  }
  return total == 0 ? 0 : sum / total;
}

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
  float dot = 0;
  for (int i = 0; i < kPack; ++i) dot += out[i] * d_out[i];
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

Tensor find_row_terms(const Problem& p, const Gradients& g) {
  const Tensor terms = Tensor::empty({p.batch * p.heads * p.pattern.queries, 2}, DType::f32, Device::cuda);
  const dim3 threads = row_block(ceil_div(p.value_dim, kPack), 32);
  const unsigned per_head = block_count(ceil_div(p.pattern.queries, threads.y));
  const bool may_have_few_keys = p.pattern.key_lengths && g.out.dtype != DType::f32;
  start("attention's row terms", may_have_few_keys ? row_terms_kernel<true> : row_terms_kernel<false>,
        {block_count(p.batch * p.heads * per_head), threads}, p, g, static_cast<RowTerms*>(terms.raw()),
        per_head);
  return terms;
}

AttentionKernel gpu_attention_kernel(const AttentionCall& call) {
  if (takes_narrow(call)) return {"narrow", ""};
  if (tries_hopper(call)) return {"hopper", ""};
  const std::string reason = why_not_cudnn(call, true);
  if (reason.empty()) return {"cudnn", ""};
  const std::string next_reason = why_not_portable(call);
  return next_reason.empty() ? AttentionKernel{"portable", reason} : AttentionKernel{"plain", next_reason};
}

void AttentionForward::cuda() const {
  if (takes_narrow(call)) return narrow_forward(*this);
  if (tries_hopper(call) && hopper_forward(*this)) return;
  if (why_not_cudnn(call, false).empty() && cudnn_forward(*this)) return;
  why_not_portable(call).empty() ? portable_forward(*this) : plain_forward(*this);
}

void AttentionBackward::cuda() const {
  if (is_dry_run()) return take_scratch(*this);
  if (needs_exact_output(call)) return backward_from_exact_output(*this);
  if (takes_narrow(call)) return narrow_backward(*this);
  if (tries_hopper(call) && hopper_backward(*this)) return;
  if (dq && dk && dv && !d_lse && why_not_cudnn(call, false).empty() && cudnn_backward(*this)) return;
  why_not_portable(call).empty() ? portable_backward(*this) : plain_backward(*this);
}

void AttentionDropoutFactors::cuda() const {
  if (!dropout) return fill(out, 1);
  const WeightDropout mask(dropout, out.shape());
  const int64_t patches = out.size(0) * mask.heads * mask.query_patches * mask.key_patches;
  start("attention's dropout", factors_kernel, grid_of(patches), Strided(out), mask,
        static_cast<int>(out.size(2)), static_cast<int>(out.size(3)), patches);
}

void ExactTotals::cuda() const {
  start("attention's bias gradient", totals_kernel, grid_of(out.count()), out.data<float>(),
        static_cast<const ExactSum*>(sums.raw()), out.count());
}

}  // namespace heed
