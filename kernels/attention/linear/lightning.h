// Linear attention with a decay for each head or token. docs/attention.md defines every option.
// B is the batch, H and Hkv the query and key heads, M and N the queries and keys, D and Dv the head sizes.
#pragma once

#include "kernels/attention/tier.h"
#include "kernels/launch.h"

namespace heed {

// What forward and backward share. Tensors have any strides, and all but q, k and v are optional.
struct LightningCall {
  Tensor q;              // [B, H, M, D]
  Tensor k;              // [B, Hkv, N, D]
  Tensor v;              // [B, Hkv, N, Dv]
  Tensor slopes;         // [H]; any float, at least 0
  Tensor initial_state;  // fp32 [B, H, D, Dv], with one more column under `normalize`
  Tensor documents;      // [B, N]; int32 or int64
  bool causal = true;
  bool normalize = false;
  float scale = 1;
  Tensor log_decay;  // [B, H, N]; any float, from −∞ to 0

  void check() const;
  Shape out_shape() const { return with_width(q.shape(), v.size(3)); }
  Shape state_shape() const { return {q.size(0), q.size(1), q.size(3), v.size(3) + (normalize ? 1 : 0)}; }
};

struct LightningForward {
  Tensor out;    // [B, H, M, Dv] in q's dtype
  Tensor state;  // optional: the one after the last token
  LightningCall call;
};

// Overwrites the gradients that are defined. Each has its input's shape and dtype.
struct LightningBackward {
  Tensor dq, dk, dv, d_slopes, d_initial_state;
  Tensor d_out;
  Tensor d_state;  // optional
  LightningCall call;
  Tensor d_log_decay;
};

// These have no body for each device. They launch maps and scans (scan.h), or with `log_decay` the kernels of
// gated/gated.h, so a dry run sees their scratch.
void launch(const LightningForward& kernel);
void launch(const LightningBackward& kernel);

// The kernels that the call would get. The scans of backward may go to several, as in "hopper and portable".
// It reads no element, so the tensors may come from a dry run.
AttentionKernel lightning_kernel(const LightningCall& call, bool learns_slopes = false);

namespace lightning {
// The same for any GPU.
AttentionKernel report(const LightningCall& call, bool learns_slopes, const TierTarget& target);
}  // namespace lightning

}  // namespace heed
