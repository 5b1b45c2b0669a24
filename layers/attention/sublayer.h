#pragma once

#include <memory>
#include <string>

#include "layers/attention/attention.h"
#include "layers/attention/convolution.h"
#include "layers/modules.h"

namespace heed {

// A norm, the projections to queries, keys and values, a kind of attention, and the output projection.
class AttentionSublayer {
 public:
  // One that `crosses` takes its keys and values from another sequence. It is of the given kind if that kind
  // crosses, and else of the default one. It has no mask, window, bias, decay or convolution, as those go by
  // distance.
  AttentionSublayer(const AttentionSetup& setup, bool crosses, float output_gain);

  // Its three steps. Only in the second do tokens meet. `source` is that other sequence: [batch, any length,
  // width].
  Normalized normalize(const Residual& x, const Pass& pass) const { return norm_(x, pass); }
  Var mix(const Var& x, const Var& source, const Tensor& rotary, const Pass& pass) const;
  Var output(const Var& mixed, const Pass& pass) const { return crosses_ ? out_(mixed) : out_(mixed, pass); }
  std::optional<int64_t> carried_tokens() const { return attention_->carried_tokens(); }

 private:
  AttentionInput project(const Var& x, const Var& source, const Tensor& rotary, const Pass& pass) const;

  std::string name_;
  bool crosses_;
  int64_t heads_, kv_heads_, frames_;
  AttentionOptions options_;
  std::string note_;  // for the report
  // In the order of use, which is then the order in the flat buffers.
  Norm norm_;
  std::vector<Linear> projections_;  // one for q, k and v together, or if it crosses one for each
  Convolution convolution_;
  std::optional<QkNorm> qk_norm_;
  std::unique_ptr<Attention> attention_;
  Linear out_;
};

}  // namespace heed
