// What a kind of attention implements. The sublayer around it projects to the queries, keys and values.
#pragma once

#include <string>

#include "layers/attention/registry.h"
#include "layers/model.h"
#include "layers/ops/attention.h"
#include "layers/ops/fused.h"
#include "layers/parameters.h"

namespace heed {

struct AttentionSetup {
  Parameters& parameters;
  std::string name;  // the prefix of this layer's parameters
  const TransformerOptions& model;
  const AttentionOptions& options;
  Shape grid;  // the axes on which the tokens lie, row-major; for text one, as long as the longest sequence

  int64_t length() const { return count_of(grid); }
};

// model.qk_norm: an RMS norm of each head of q and k, with one gain for each that the heads share.
class QkNorm {
 public:
  explicit QkNorm(const AttentionSetup& setup);
  // It also applies RoPE, if there are sinusoids.
  Heads operator()(const Heads& heads, const Tensor& rotary) const;

 private:
  const Var *q_weight_, *k_weight_;
  float epsilon_;
};

// A layer that spans only the space or only the time of a clip attends within shorter sequences, as if the
// other axes were part of the batch. split() and join() go between the two, so a kind need not care.
struct AttentionInput {
  Var x;         // the block's input after its norm: [batch, length, width]
  Var packed;    // in self-attention, q, k and v: [sequences, their length, heads + 2 × kv_heads, head size]
  Heads across;  // in cross-attention, they are here instead
  int64_t kv_heads = 0;
  Tensor rotary;  // the sinusoids of RoPE, if the model has those
  AttentionSpan span = AttentionSpan::grid;
  int64_t frames = 1;
  const QkNorm* qk_norm = nullptr;  // if the model has it

  // From [batch, length, heads × size] to [sequences, heads, their length, size], and back.
  Var split(const Var& tokens, int64_t heads) const;
  Var join(const Var& heads) const;
};

// A kind overrides attend() and any of the steps around it, or else the whole call.
class Attention {
 public:
  virtual ~Attention() = default;

  // Returns [batch, length, heads × head size], which goes to the output projection. By default it runs
  // prepare() or prepare_cross(), attend() and finish().
  virtual Var operator()(const AttentionInput& input, const Pass& pass) const;

  // Makes the heads of AttentionInput::packed. In a model with QK-norm it gets no sinusoids, as the norm
  // and RoPE then follow it in one kernel.
  virtual Heads prepare(const Var& packed, int64_t kv_heads, const Tensor& rotary) const {
    return split_heads(rotary ? rotate(packed, rotary, packed.size(2) - kv_heads) : packed, kv_heads);
  }

  // Its counterpart in cross-attention, which has no RoPE.
  virtual Heads prepare_cross(const Heads& heads) const { return heads; }

  // The result is shaped like heads.q.
  virtual Var attend(const Heads& heads, const Pass& pass) const;

  // Gets the joined heads and the block's input, and gives the call's result.
  virtual Var finish(const Var& joined, const Var& /*input*/) const { return joined; }

  // Of how many earlier tokens attend() keeps something in Pass::carried: 0 if its state has a fixed size,
  // up to Carried::kAllTokens. Empty if it cannot go on from an earlier pass.
  virtual std::optional<int64_t> carried_tokens() const { return std::nullopt; }

  // What attend() would run on, for `train check`.
  virtual AttentionKernel kernel(const Heads& /*heads*/, const Pass& /*pass*/) const {
    return {"general ops", ""};
  }

 protected:
  // The first step of the default call, and QK-norm. It also reports the kernel, if the pass asks for that.
  Heads heads_of(const AttentionInput& input, const Pass& pass) const;
};

}  // namespace heed
