#pragma once

#include <string>
#include <vector>

#include "layers/attention/sublayer.h"
#include "layers/modules.h"

namespace heed {

// A pre-norm block: attention, then cross-attention if it `crosses`, then an MLP.
class Block {
 public:
  Block(Parameters& parameters, const std::string& name, const TransformerOptions& model,
        const AttentionOptions& attention, const Shape& grid, bool crosses);

  // `rotary` holds the sinusoids of RoPE, if the model has those.
  Residual operator()(const Residual& x, const Var& source, const Tensor& rotary, const Pass& pass) const;
  std::optional<int64_t> carried_tokens() const { return attention_.carried_tokens(); }

 private:
  // From the first norm up to the last output projection: the stream, and that projection's input.
  std::vector<Var> mix(Normalized input, const Var& source, const Tensor& rotary, const Pass& pass) const;
  // The rest, which treats each token alone: the stream and the branch.
  std::vector<Var> finish(const std::vector<Var>& mixed, const Pass& pass) const;

  ActivationKind activation_;
  // In the order of use, which is then the order in the flat buffers.
  AttentionSublayer attention_;
  std::optional<AttentionSublayer> cross_;
  Norm mlp_norm_;
  Linear up_, down_;
};

// The body that every task shares: positions, the blocks and a last norm.
class Transformer {
 public:
  // `grid` is as in AttentionSetup. `prefix` starts each parameter's name, for a model with several bodies.
  Transformer(Parameters& parameters, const TransformerOptions& model, const Shape& grid,
              const std::string& prefix = "", bool crosses = false);

  // From [batch, length, width] to the same, with the class token added last if the model has one. A body
  // that `crosses` also attends to `source`.
  Var operator()(const Var& tokens, const Pass& pass, const Var& source = {}) const;
  // The most that any layer keeps, as in Attention. Empty if one of them cannot go on from an earlier pass.
  std::optional<int64_t> carried_tokens() const;

 private:
  Var with_positions(const Var& tokens, int64_t first) const;

  TransformerOptions options_;
  Shape grid_;
  const Var* positions_;
  const Var* class_token_;
  std::optional<Norm> embedding_norm_;
  std::vector<Block> blocks_;
  Norm last_norm_;
};

}  // namespace heed
