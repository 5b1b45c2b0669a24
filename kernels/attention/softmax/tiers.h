// The GPU's implementations, among which dispatch.cu chooses.
#pragma once

#include "kernels/attention/softmax/attention.h"

namespace heed {

inline bool is_deterministic(const AttentionCall& call) {
  return call.deterministic || numerics().deterministic;
}

AttentionKernel gpu_attention_kernel(const AttentionCall& call);

bool hopper_takes(const AttentionCall& call);
// Whether its backward is hopper_relay.cu's, which alone has dropout and an order for its sums.
bool hopper_relays(const AttentionCall& call);
// These return false, having written nothing, if a result's rows are not aligned, or if backward is not asked
// for all of dq, dk and dv, or must be deterministic and does not relay.
bool hopper_forward(const AttentionForward& forward, bool window_shifts = false);
bool hopper_backward(const AttentionBackward& backward, bool window_shifts = false);

// Why cuDNN cannot take the call, or nothing. With `ask`, cuDNN itself is asked too, which builds its plans.
std::string cudnn_refusal(const AttentionCall& call, bool ask);
// These return false if cuDNN declines.
bool cudnn_forward(const AttentionForward& forward);
bool cudnn_backward(const AttentionBackward& backward);

void portable_forward(const AttentionForward& forward);
void portable_backward(const AttentionBackward& backward);

bool is_narrow(const AttentionCall& call);
void narrow_forward(const AttentionForward& forward);
void narrow_backward(const AttentionBackward& backward);

void plain_forward(const AttentionForward& forward);
void plain_backward(const AttentionBackward& backward);

}  // namespace heed
