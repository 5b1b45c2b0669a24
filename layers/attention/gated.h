// What the kinds with a decay for each token share.
#pragma once

#include <array>

#include "layers/attention/attention.h"
#include "layers/modules.h"

namespace heed {

// Runs kernels/attention/gated/ with  log_decay = −exp(A) · softplus(W·x + b),  for each head, in fp32,
// and under the delta rule with a beta. Where the layer is not causal, it adds up one run in each direction.
class GatedRecurrence {
 public:
  GatedRecurrence(const AttentionSetup& setup, bool is_delta);

  // Returns [sequences, heads, their length, size].
  Var operator()(const Heads& heads, const AttentionInput& input, const Pass& pass) const;

 private:
  std::string name_;
  bool causal_;
  const Var *beta_weight_, *step_weight_;  // The first is the delta rule's alone.
  const Var *step_bias_, *log_rates_;      // b and A
};

// In AttentionOptions::own. A size that is left open is the model's.
struct DeltaOptions {
  int64_t convolution = 4;
  std::optional<int64_t> heads, kv_heads, head_size, value_size;
};

// From the model as a delta layer's projection sees it, to one with the heads and the head size of its
// values.
TransformerOptions with_value_heads(TransformerOptions model, const AttentionOptions& options);

config::Key timescale_key(AttentionOptions& options);

}  // namespace heed
