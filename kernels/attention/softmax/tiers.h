// Flash attention's tiers on a GPU. tiers.cpp has their table and says which calls each one takes.
#pragma once

#include "kernels/attention/heads.h"
#include "kernels/attention/softmax/attention.h"

namespace heed::flash {

extern const TierTable<AttentionForward, AttentionBackward> kTiers;

// attention_kernel() for any GPU.
AttentionKernel report(const AttentionCall& call, bool has_d_lse, const TierTarget& target);

inline bool is_deterministic(const AttentionCall& call) {
  return call.deterministic || numerics().deterministic;
}

// Whether backward must compute the output again in fp32; see kFewKeys.
bool needs_exact_output(const AttentionCall& call);

// Whether TMA can read the tensor in place.
bool suits_tma(const Tensor& x);

// The kernel with an aligned copy of each input that a tier cannot read.
template <class Kernel>
Kernel with_readable_inputs(Kernel kernel, bool (*is_readable)(const Tensor&)) {
  const auto mend = [&](auto&... x) { ((x = is_readable(x) ? x : aligned_copy(x)), ...); };
  mend(kernel.call.q, kernel.call.k, kernel.call.v);
  if constexpr (requires { kernel.d_out; }) mend(kernel.d_out);
  return kernel;
}

// Why a tier cannot take a call, or nothing. `backward` is null when forward is meant.
using Refusal = std::string(const AttentionCall& call, const AttentionBackward* backward,
                            const TierTarget& target);
using ScratchBytes = int64_t(const AttentionBackward& backward, const TierTarget& target);

Refusal tensor_core_refusal;  // what the tiled kernels for 16 bits have in common
// dq's fp32 sums, which for small heads can outweigh all of a block's activations, the biases' sums, and the
// copies of inputs.
int64_t scratch_with(const AttentionBackward& backward, int64_t dq_floats_per_head,
                     bool (*is_readable)(const Tensor&));

inline int64_t head_size(const AttentionCall& call) { return std::max(call.q.size(3), call.v.size(3)); }

Refusal short_refusal;
ScratchBytes short_scratch;
void short_forward(const AttentionForward& forward);
void short_backward(const AttentionBackward& backward);

Refusal lopsided_refusal;
ScratchBytes lopsided_scratch;
void lopsided_forward(const AttentionForward& forward);
void lopsided_backward(const AttentionBackward& backward);

Refusal wide_refusal;
ScratchBytes wide_scratch;
void wide_forward(const AttentionForward& forward);
void wide_backward(const AttentionBackward& backward);

Refusal tf32_refusal;
void tf32_forward(const AttentionForward& forward);
void tf32_backward(const AttentionBackward& backward);

void narrow_forward(const AttentionForward& forward);
void narrow_backward(const AttentionBackward& backward);

// Neighborhood attention uses this tier too, with a window that shifts inward at either end.
std::string hopper_forward_refusal(const AttentionForward& forward, const TierTarget& target);
std::string hopper_backward_refusal(const AttentionBackward& backward, const TierTarget& target);
int64_t hopper_scratch(const AttentionBackward& backward, const TierTarget& target);
void hopper_forward(const AttentionForward& forward, bool window_shifts);
void hopper_backward(const AttentionBackward& backward, bool window_shifts);
// It pads heads to this width.
constexpr int hopper_width(int64_t dim) { return dim <= 32 ? 32 : dim <= 64 ? 64 : 128; }
bool has_tma_bias(const AttentionCall& call);
// A padding mask hides the same keys from all heads and queries. Backward then needs no lists of tiles.
inline bool is_key_mask(const Strided& mask) { return mask && mask.stride[1] == 0 && mask.stride[2] == 0; }
inline bool has_tile_mask(const AttentionCall& call) { return call.mask && !is_key_mask(Strided(call.mask)); }
int hopper_splits(const AttentionCall& call, int multiprocessors);  // see splits.h
// Whether its backward is hopper_ordered.cu's.
bool orders_dq(const AttentionCall& call);

// What the installed library has against a call. It may build the call's plan to find out.
std::string cudnn_objection(const AttentionForward& forward, const TierTarget& target);
std::string cudnn_objection(const AttentionBackward& backward, const TierTarget& target);
void cudnn_forward(const AttentionForward& forward);
void cudnn_backward(const AttentionBackward& backward);
inline constexpr int64_t kMostCudnnWorkspace = 1 << 30;  // of a deterministic backward, where it is quadratic

// -1 if the window's left side hides no key.
inline int64_t left_limit(const AttentionCall& call) {
  return call.window_left < call.k.size(2) - 1 ? call.window_left : -1;
}

Refusal portable_refusal;
ScratchBytes portable_scratch;
void portable_forward(const AttentionForward& forward);
void portable_backward(const AttentionBackward& backward);
// Its backward sums dq in fp32 and in whole tiles of this size; to be deterministic, in several copies.
inline constexpr int kDqTileRows = 64, kDqTileColumns = 32, kMostDqCopies = 8;

void plain_forward(const AttentionForward& forward);
void plain_backward(const AttentionBackward& backward);

}  // namespace heed::flash
