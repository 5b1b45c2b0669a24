// Linear attention with a decay for each token: Mamba-2's recurrence, or with `beta` the gated delta rule
// (Yang, Kautz and Hatamizadeh, 2024).
//   S' = exp(log_decay[t]) · S[t−1]      S[t] = S' + k[t]ᵀ u[t]      out[t] = scale · q[t] S[t]
// where u[t] is v[t], or with `beta` it is beta[t] · (v[t] − k[t] S').
#pragma once

#include "kernels/attention/tier.h"
#include "kernels/launch.h"

namespace heed {

// Tensors have any strides, and all but q, k and v are optional. Of the H heads, groups share those of q and
// k under the delta rule, and otherwise those of k and v.
struct GatedCall {
  Tensor q, k;           // [B, heads, N, D]
  Tensor v;              // [B, heads, N, Dv]
  Tensor beta;           // [B, H, N]; any float, from 0 to 2
  Tensor log_decay;      // [B, H, N]; any float, from −∞ to 0
  Tensor initial_state;  // fp32 [B, H, D, Dv]
  Tensor documents;      // [B, N]; int32 or int64
  float scale = 1;
  bool reverse = false;  // reads the tokens from the last to the first

  void check() const;
  int64_t heads() const { return (beta ? v : q).size(1); }
  Shape out_shape() const { return {q.size(0), heads(), q.size(2), v.size(3)}; }
  Shape state_shape() const { return {q.size(0), heads(), q.size(3), v.size(3)}; }
};

struct GatedForward {
  Tensor out;    // [B, H, N, Dv] in q's dtype
  Tensor state;  // optional: the one after the last token
  GatedCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
};

// Overwrites the gradients that are defined. Each has its input's shape and dtype.
struct GatedBackward {
  Tensor dq, dk, dv, d_beta, d_log_decay, d_initial_state;
  Tensor d_out;
  Tensor d_state;  // optional
  GatedCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
  int64_t scratch() const;
};

// The kernels that the call would get: cpu, hopper, portable, split or plain. It reads no element.
AttentionKernel gated_kernel(const GatedCall& call);

namespace gated {
// The same for any GPU.
AttentionKernel report(const GatedCall& call, const TierTarget& target);
// Refuses a log_decay or a beta that is not one float for each token and head, or on the CPU is out of range.
void check_gate(const char* name, const Tensor& gate, const Shape& shape, Device device, float low,
                float high);
}  // namespace gated

}  // namespace heed
