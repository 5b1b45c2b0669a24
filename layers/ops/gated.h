// Linear attention with a decay for each token, and the fused ops of the layers around it.
#pragma once

#include "kernels/attention/gated/gated.h"
#include "kernels/convolution.h"
#include "kernels/gated_norm.h"
#include "layers/ops/lightning.h"

namespace heed {

// What the op takes besides a GatedCall. A tensor here replaces the call's, and gets a gradient.
struct GatedExtras {
  Var beta, log_decay;
  bool return_state = false;
};

// The q, k and v of `options` are ignored.
LightningResult gated_attention(const Heads& heads, const GatedCall& options, const GatedExtras& extras);

// As kernels/convolution.h defines it. The weight is optional, and the x and weight of `options` are ignored.
Var convolve(const Var& x, const Var& weight, const ConvolutionCall& options);

// log_decay and beta as kernels/gates.h defines them, with a and b projected from x. Without a weight for b
// there is no beta.
GatedExtras gates(const Var& x, const Var& a_weight, const Var& b_weight, const Var& step_bias,
                  const Var& log_rates);

// rms_norm(x) × weight × activation(gate), along the last axis.
Var gated_norm(const Var& x, const Var& weight, const Var& gate, GateKind kind, float epsilon = 1e-5F);

}  // namespace heed
