// Which calls each tier takes, and the scratch of its backward. None of this needs a GPU.
#include "kernels/attention/softmax/tiers.h"

#include <array>

#include "kernels/attention/softmax/mask_tiles.h"
#include "kernels/attention/softmax/splits.h"

namespace heed::flash {
namespace {

using Forward = AttentionForward;
using Backward = AttentionBackward;

constexpr const char* kFewKeysRefusal = "over so few keys a 16-bit output is too coarse for backward";

bool has_bias(const AttentionCall& call) { return call.bias || call.relative_bias || call.alibi_slopes; }

template <class Kernel>
const Backward* backward_of(const Kernel& kernel) {
  if constexpr (std::is_same_v<Kernel, Backward>) return &kernel;
  return nullptr;
}

template <Refusal* kRefusal, class Kernel>
std::string asked(const Kernel& kernel, const TierTarget& target) {
  return kRefusal(kernel.call, backward_of(kernel), target);
}

// narrow

bool has_whole_rows(const Tensor& x) {
  return Strided(x).has_aligned_rows(std::min<int64_t>(x.size(3) * size_of(x.dtype()), 16));
}

template <class Kernel>
std::string narrow_refusal(const Kernel& kernel, const TierTarget& /*target*/) {
  const AttentionCall& call = kernel.call;
  constexpr int64_t kLongest = 128;
  const int64_t dim = call.q.size(3);
  if ((dim != 4 && dim != 8) || call.v.size(3) != dim) return "narrow needs heads of 4 or 8";
  if (has_bias(call) || call.mask) return "narrow takes no bias or mask";
  if (call.key_lengths && call.q.dtype() != DType::f32)
    return "key_lengths may leave too few keys for 16 bits";
  for (const Tensor* x : {&call.q, &call.k, &call.v}) {
    if (x->size(2) < 1 || x->size(2) > kLongest || !has_whole_rows(*x))
      return "narrow needs 1 to 128 aligned rows";
  }
  if constexpr (std::is_same_v<Kernel, Backward>) {
    if (!has_whole_rows(kernel.out) || !has_whole_rows(kernel.d_out)) return "narrow needs aligned rows";
    if (needs_exact_output(call)) return kFewKeysRefusal;
  }
  return call.q.size(0) * call.q.size(1) > INT32_MAX / kLongest ? "the batch is too large for narrow" : "";
}

// hopper

bool is_tma_bias(const Tensor& bias, const AttentionCall& call) {
  return bias.dtype() == call.q.dtype() && bias.rank() >= 2 && bias.size(-2) > 1 &&
         bias.size(-2) == call.q.size(2) && bias.size(-1) == call.k.size(2) && bias.size(-1) % 8 == 0 &&
         suits_tma(bias);
}

template <class Kernel>
std::string hopper_refusal(const Kernel& kernel, const TierTarget& target) {
  const AttentionCall& call = kernel.call;
  if (!target.has_hopper) return "hopper needs an H100 or H200, and a build with 90a";
  if (std::string reason = tensor_core_refusal(call, backward_of(kernel), target); !reason.empty())
    return reason;
  if (call.mask && std::max(call.q.size(2), call.k.size(2)) > 64 * TileLists::kMostTiles)
    return "hopper counts a mask's tiles in 15 bits";
  for (const Tensor* x : {&call.q, &call.k, &call.v}) {
    if (x->size(3) > 128 || x->size(3) % 8 != 0) return "hopper needs heads in multiples of 8 up to 128";
    if (x->count() / x->size(3) > 1 << 30) return "hopper counts its tasks in 32 bits";
  }
  if (call.bias && (call.relative_bias || call.alibi_slopes))
    return "hopper needs a dense bias to be the only one";
  const Strided bias(call.bias);
  if (std::max(std::abs(bias.stride[2]), std::abs(bias.stride[3])) >= 1 << 29)
    return "hopper steps through a bias in 32 bits";
  return has_aligned_rows(kernel.out) ? "" : "hopper needs the output's rows aligned";
}

// Fewer keys leave its tiles too empty, and go there only by request.
constexpr int64_t kFewForHopper = 96;

template <class Kernel>
std::string long_hopper_refusal(const Kernel& kernel, const TierTarget& target) {
  if (kernel.call.k.size(2) <= kFewForHopper && target.first != "hopper") return "hopper needs over 96 keys";
  if constexpr (std::is_same_v<Kernel, Backward>) {
    // All tasks of a head add to one tile of dq, which in a fixed order they would do one at a time.
    const bool is_slow =
        kernel.call.q.size(2) <= 64 && (head_size(kernel.call) <= 64 || is_deterministic(kernel.call));
    if (is_slow && target.first != "hopper") return "hopper's backward needs over 64 queries";
    return hopper_backward_refusal(kernel, target);
  }
  return hopper_refusal(kernel, target);
}

// The tiers for short and lopsided calls leave to Hopper's those that nearly fill its tiles, and a few
// queries on wide heads if those fill its waves of tasks: TMA streams their keys faster.
template <Refusal* kRefusal, class Kernel>
std::string unless_hopper(const Kernel& kernel, const TierTarget& target) {
  const AttentionCall& call = kernel.call;
  const int64_t keys = call.k.size(2), heads = call.q.size(0) * call.q.size(1);
  const bool fills_tiles = keys <= 128 && std::min(call.q.size(2), keys) > kFewForHopper;
  const bool streams = keys > 128 && head_size(call) > 64 && call.k.size(1) == call.q.size(1) &&
                       4 * heads >= 3 * round_up(heads, target.gpu.multiprocessors);
  if (((fills_tiles || streams) && long_hopper_refusal(kernel, target).empty()) ||
      (streams && asked<wide_refusal>(kernel, target).empty()))
    return "Hopper's kernels are faster";
  return asked<kRefusal>(kernel, target);
}

// cudnn

template <class Kernel>
std::string cudnn_refusal(const Kernel& kernel, const TierTarget& target) {
  const AttentionCall& call = kernel.call;
  const int64_t heads = call.q.size(0) * call.q.size(1), queries = call.q.size(2), keys = call.k.size(2);
  if (!target.cap.empty()) return std::string(target.cap) + " leaves cuDNN out";
  if (std::string reason = tensor_core_refusal(call, backward_of(kernel), target); !reason.empty())
    return reason;
  if (call.dropout) return "cuDNN would draw another dropout mask";
  if (call.softcap != 0) return "cuDNN is not used with a softcap";
  if (call.bias || call.relative_bias) return "cuDNN is not used with a learned bias";
  const bool has_window = left_limit(call) >= 0 || (!call.causal && call.window_right >= 0);
  if (call.mask || call.key_lengths || call.documents || (has_window && !call.causal))
    return "cuDNN is used with no mask but a causal one";
  if (call.alibi_slopes && (!call.causal || has_window || queries != keys))
    return "cuDNN takes ALiBi only in causal self-attention with no window";
  if (call.q.size(3) % 8 != 0 || call.v.size(3) % 8 != 0)
    return "cuDNN needs head sizes that are multiples of 8";
  if (queries < 2 || keys < 2) return "cuDNN is not used for a single query or key";
  if (call.causal && queries > keys) return "cuDNN does not take rows that see no key";
  if (std::max(call.q.size(0), call.q.size(1)) > UINT16_MAX ||
      heads * std::max(queries, keys) * head_size(call) > INT32_MAX)
    return "the tensors are too large for cuDNN";
  if (call.training && is_deterministic(call) && heads * queries * keys * 2 > kMostCudnnWorkspace)
    return "cuDNN needs more than 1 GiB to be deterministic";
  if constexpr (std::is_same_v<Kernel, Backward>) {
    if (!kernel.dq || !kernel.dk || !kernel.dv) return "cuDNN gives all of dq, dk and dv";
    if (kernel.d_lse) return "cuDNN takes no gradient of the log-sum-exp";
  }
  return cudnn_objection(kernel, target);
}

// cuDNN tells its own only once it has a plan. To be deterministic it keeps all the scores' gradient.
int64_t cudnn_scratch(const Backward& backward, const TierTarget& target) {
  const AttentionCall& call = backward.call;
  return is_deterministic(call) ? 2 * rows_of(call.q) * call.k.size(2) : portable_scratch(backward, target);
}

// plain, and narrow

int64_t plain_scratch(const Backward& backward, const TierTarget& /*target*/) {
  return BiasGradientSums::bytes(backward) +
         (needs_exact_output(backward.call) ? 4 * backward.out.count() : 0);
}

constexpr std::array<Tier<Forward, Backward>, 9> kRows = {{
    {"narrow", narrow_refusal, narrow_refusal, plain_scratch, if_cuda(narrow_forward),
     if_cuda(narrow_backward)},
    {"short", unless_hopper<short_refusal>, unless_hopper<short_refusal>, short_scratch,
     if_cuda(short_forward), if_cuda(short_backward)},
    {"lopsided", unless_hopper<lopsided_refusal>, unless_hopper<lopsided_refusal>, lopsided_scratch,
     if_cuda(lopsided_forward), if_cuda(lopsided_backward)},
    {"hopper", long_hopper_refusal, long_hopper_refusal, hopper_scratch,
     if_cuda(+[](const Forward& f) { hopper_forward(f, false); }),
     if_cuda(+[](const Backward& b) { hopper_backward(b, false); })},
    {"hopper_wide", asked<wide_refusal>, asked<wide_refusal>, wide_scratch, if_cuda(wide_forward),
     if_cuda(wide_backward)},
    {"cudnn", cudnn_refusal, cudnn_refusal, cudnn_scratch, cudnn_forward, cudnn_backward},
    {"portable", asked<portable_refusal>, asked<portable_refusal>, portable_scratch,
     if_cuda(portable_forward), if_cuda(portable_backward), /*is_fallback=*/true},
    {"portable_fp32", asked<tf32_refusal>, asked<tf32_refusal>, portable_scratch, if_cuda(tf32_forward),
     if_cuda(tf32_backward)},
    {"plain", takes_all, takes_all, plain_scratch, if_cuda(plain_forward), if_cuda(plain_backward),
     /*is_fallback=*/true},
}};

}  // namespace

constexpr TierTable<Forward, Backward> kTiers = {kRows};

std::string tensor_core_refusal(const AttentionCall& call, const Backward* backward,
                                const TierTarget& target) {
  if (std::string reason = target.tensor_core_refusal(call.q.dtype()); !reason.empty()) return reason;
  if (call.scale <= 0) return "the tensor-core kernels need a positive scale";
  if (backward != nullptr && needs_exact_output(call)) return kFewKeysRefusal;
  return call.q.count() == 0 || call.k.count() == 0 ? "there is nothing to multiply" : "";
}

int64_t scratch_with(const Backward& backward, int64_t dq_floats_per_head,
                     bool (*is_readable)(const Tensor&)) {
  const AttentionCall& call = backward.call;
  int64_t bytes =
      4 * call.q.size(0) * call.q.size(1) * dq_floats_per_head + BiasGradientSums::bytes(backward);
  for (const Tensor& x : {call.q, call.k, call.v, backward.d_out})
    bytes += is_readable(x) ? 0 : rows_of(x) * round_up(x.size(3), 8) * size_of(x.dtype());
  return bytes;
}

bool needs_exact_output(const AttentionCall& call) {
  const bool sees_one_key = call.window_left == 0 && (call.causal || call.window_right == 0);
  return call.q.dtype() != DType::f32 && (call.k.size(2) <= kFewKeys || sees_one_key);
}

bool suits_tma(const Tensor& x) {
  return has_aligned_rows(x) && (x.size(-2) == 1 || x.stride(-2) > 0) &&
         std::ranges::all_of(x.strides(), [](int64_t stride) { return stride >= 0; });
}

bool has_tma_bias(const AttentionCall& call) { return call.bias && is_tma_bias(call.bias, call); }

bool orders_dq(const AttentionCall& call) {
  return head_size(call) <= 64 && !has_bias(call) && !has_tile_mask(call) && call.softcap == 0 &&
         (head_size(call) > 32 || call.dropout || is_deterministic(call));
}

std::string hopper_forward_refusal(const Forward& forward, const TierTarget& target) {
  return hopper_refusal(forward, target);
}

std::string hopper_backward_refusal(const Backward& backward, const TierTarget& target) {
  const AttentionCall& call = backward.call;
  if (std::string reason = hopper_refusal(backward, target); !reason.empty()) return reason;
  for (const Tensor* x : {&backward.dq, &backward.dk, &backward.dv}) {
    if (!*x || !has_aligned_rows(*x)) return "hopper gives all of dq, dk and dv, in aligned rows";
  }
  if (is_deterministic(call) && (has_tile_mask(call) || backward.d_bias || backward.d_relative_bias))
    return "hopper is deterministic with no mask but padding, and without a bias's gradient";
  if (call.softcap != 0 && (has_bias(call) || call.dropout))
    return "hopper's backward has a softcap only without a bias and dropout";
  if (const Tensor& d_bias = backward.d_bias) {
    if (d_bias.rank() < 2 || d_bias.size(-2) == 1 || d_bias.size(-1) == 1)
      return "hopper gives no gradient to a bias that is a line";
    const bool is_shared = d_bias.count() < rows_of(call.q) * call.k.size(2);
    if (!is_shared && !is_tma_bias(d_bias, call))
      return "hopper needs an unshared bias's gradient aligned, in q's dtype";
  }
  return "";
}

int hopper_splits(const AttentionCall& call, int multiprocessors) {
  return query_splits(call, call.k.size(0) * call.k.size(1),
                      {head_size(call) > 64 ? 64 : 128, 128, multiprocessors});
}

int64_t hopper_scratch(const Backward& backward, const TierTarget& target) {
  const AttentionCall& call = backward.call;
  const int64_t width = orders_dq(call) ? 64 : hopper_width(head_size(call));
  return scratch_with(backward, round_up(call.q.size(2), 128) * width, suits_tma) +
         KeyParts::bytes(call, hopper_splits(call, target.gpu.multiprocessors));
}

// The results are laid out as the layers have them, so that their calls find cuDNN's plans ready.
AttentionKernel report(const AttentionCall& call, bool has_d_lse, const TierTarget& target) {
  const auto dense = [](const Shape& shape, DType dtype) {
    return Tensor::borrow(nullptr, shape, contiguous_strides(shape), dtype, Device::cuda);
  };
  const auto gradient = [&](const Tensor& x) { return !x || suits_tma(x) ? x : dense(x.shape(), x.dtype()); };
  const Tensor& q = call.q;
  const Tensor out = dense({q.size(0), q.size(2), q.size(1), call.v.size(3)}, q.dtype()).transpose(1, 2);
  const Tensor lse = dense({q.size(0), q.size(1), q.size(2)}, DType::f32);
  Backward backward = {gradient(q), gradient(call.k), gradient(call.v), gradient(call.bias),
                       call.relative_bias};
  backward.d_out = backward.out = out;
  backward.lse = lse;
  backward.d_lse = has_d_lse ? lse : Tensor();
  backward.call = call;
  return kTiers.report({out, lse, call}, call.training ? &backward : nullptr, target);
}

}  // namespace heed::flash
