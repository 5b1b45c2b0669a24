// softmax(scale · q·kᵀ + bias) · v without the M × N weights. docs/attention.md defines every option.
// B is the batch, H and Hkv the query and key heads, M and N the queries and keys, D and Dv the head sizes.
#pragma once

#include "kernels/attention/tier.h"
#include "kernels/dropout.h"
#include "kernels/launch.h"

namespace heed {

// More memory keys are better served by a call of their own.
inline constexpr int kMostMemoryKeys = 16;

// The inputs and options that forward and backward share. Tensors have any strides; all but q, k and v
// are optional.
struct AttentionCall {
  Tensor q;              // [B, H, M, D]
  Tensor k;              // [B, Hkv, N, D]
  Tensor v;              // [B, Hkv, N, Dv]
  Tensor bias;           // broadcasts to [B, H, M, N]; q's dtype or fp32
  Tensor relative_bias;  // [H, 2R + 1]; q's dtype or fp32
  Tensor alibi_slopes;   // [H]; any float
  Tensor mask;           // broadcasts to [B, H, M, N]; uint8, not 0 where the key is seen
  Tensor key_lengths;    // [B]; int32 or int64
  Tensor documents;      // [B, N]; int32 or int64
  bool causal = false;
  int64_t window_left = -1;  // -1: no limit
  int64_t window_right = -1;
  float scale = 1;
  Dropout dropout;
  bool deterministic = false;
  // Whether a backward call will follow.
  bool training = true;
  float softcap = 0;  // 0: none
  // Every query sees these, with no bias or mask. Each is in q's dtype or fp32.
  Tensor sinks;              // [H]: a score with no value
  Tensor memory_keys;        // [Hkv, E, D], with E from 1 to kMostMemoryKeys
  Tensor memory_values;      // [Hkv, E, Dv]
  uint32_t memory_site = 0;  // the memory's weights are dropped as in a call of their own with this site

  bool has_extra_keys() const { return sinks || memory_keys; }
  Dropout memory_dropout() const {
    return {dropout.probability, dropout.state, memory_site, dropout.examples};
  }
};

struct AttentionForward {
  Tensor out;  // [B, H, M, Dv] in q's dtype
  Tensor lse;  // [B, H, M], contiguous fp32: each row's log-sum-exp
  AttentionCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
};

// Overwrites the gradients that are defined. Each has its input's shape and dtype.
struct AttentionBackward {
  Tensor dq, dk, dv, d_bias, d_relative_bias;
  Tensor d_out;
  Tensor d_lse;     // optional
  Tensor out, lse;  // Other keys may share them, unless this call has at most kFewKeys.
  AttentionCall call;
  Tensor d_sinks, d_memory_keys, d_memory_values;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
  int64_t scratch() const;
};

// Fills `out`, a contiguous [B, H, M, N], with what dropout multiplies the weights by.
struct AttentionDropoutFactors {
  Tensor out;
  Dropout dropout;

  Device check() const;
  void cpu() const;
  void cuda() const;
};

// The kernels that the call would get, if its backward has a gradient for the log-sum-exp or not. It reads no
// element, so the tensors may come from a dry run.
AttentionKernel attention_kernel(const AttentionCall& call, bool has_d_lse = false);

}  // namespace heed
