// The small layers that own parameters.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>

#include "layers/fp8_amax.h"
#include "layers/lora.h"
#include "layers/model.h"
#include "layers/ops/fused.h"
#include "layers/ops/general.h"
#include "layers/options.h"
#include "layers/parameters.h"

namespace heed {

inline constexpr float kEmbeddingDeviation = 0.02F;

// GPT-2's 0.02, raised below 384 inputs so that the outputs' variance falls no further: a narrow model that
// starts at 0.02 spends its first hundreds of steps only growing its weights.
inline float weight_deviation(int64_t inputs) {
  return 0.02F * std::sqrt(std::max(1.0F, 384 / static_cast<float>(inputs)));
}

class Linear {
 public:
  Linear(Parameters& parameters, const std::string& name, int64_t inputs, int64_t outputs, bool has_bias,
         float gain = 1, Role role = Role::matrix)
      : weight_name_(name + ".weight"),
        weight_(&parameters.add(weight_name_, {outputs, inputs},
                                {.deviation = gain * weight_deviation(inputs)}, role)),
        bias_(has_bias ? &parameters.add(name + ".bias", {outputs}, {}) : nullptr) {}

  // Says of how many rows the matrices are that the weight stacks, and gives each an adapter under
  // model.lora.
  void set_parts(Parameters& parameters, const TransformerOptions& model, int64_t inputs, const Shape& rows) {
    if (rows.size() > 1) parameters.mark_stacked(weight_name_, rows);
    if (model.lora)
      adapters_.emplace(parameters, weight_name_.substr(0, weight_name_.rfind('.')), inputs, rows, model);
  }

  Var operator()(const Var& x) const {
    return folds(x) ? linear(x, folded()) : adapted(linear(x, *weight_, bias()), x);
  }
  // These two multiply in fp8 if the pass asks for it and the weights allow it.
  Var operator()(const Var& x, const Pass& pass) const {
    const std::optional<Fp8Layer> layer = in_fp8(pass);
    return layer ? adapted(fp8_linear(x, *layer), x) : (*this)(x);
  }
  friend Var mlp(const Var& x, const Linear& up, ActivationKind activation, const Linear& down,
                 const Pass& pass, bool only_for_backward = false) {
    const std::optional<Fp8Layer> first = up.in_fp8(pass), second = down.in_fp8(pass);
    if (up.adapters_ && (first || !up.folds(x))) return down(activate(up(x, pass), activation), pass);
    if (first && second) return fp8_mlp(x, *first, activation, *second, only_for_backward);
    return mlp(x, up.folded(), activation, down.folded(), only_for_backward);
  }
  DType dtype() const { return weight_->value.dtype(); }

 private:
  bool folds(const Var& x) const { return !adapters_ || adapters_->fold_into(weight_->value, x.value); }
  LinearLayer folded() const { return {*weight_, bias(), adapters_ ? adapters_->change() : LowRank()}; }
  Var adapted(const Var& y, const Var& x) const { return adapters_ ? adapters_->change().add_to(y, x) : y; }
  Var bias() const { return bias_ != nullptr ? *bias_ : Var(); }
  std::optional<Fp8Layer> in_fp8(const Pass& pass) const {
    return pass.fp8 != nullptr ? pass.fp8->layer(weight_name_, *weight_, bias()) : std::nullopt;
  }

  std::string weight_name_;
  const Var* weight_;
  const Var* bias_;
  std::optional<Adapters> adapters_;
};

// The residual stream between two sublayers. The last sublayer's output has yet to be dropped out and added:
// the next norm does both, in the pass over memory that it makes anyway.
struct Residual {
  Var stream;  // undefined before the first norm
  Var branch;
};

class Norm {
 public:
  Norm(Parameters& parameters, const std::string& name, const TransformerOptions& model)
      : weight_(&parameters.add(name + ".weight", {model.width}, {.mean = 1})),
        bias_(model.linear_bias && model.norm == NormKind::layer
                  ? &parameters.add(name + ".bias", {model.width}, {})
                  : nullptr),
        kind_(model.norm),
        epsilon_(static_cast<float>(model.norm_epsilon)),
        dropout_(model.dropout),
        site_(random_site(name)) {}

  Normalized operator()(const Residual& x, const Pass& pass) const {
    return add_norm(x.stream, x.branch, *weight_, bias_ != nullptr ? *bias_ : Var(), kind_,
                    pass.dropout(dropout_, site_), epsilon_);
  }

 private:
  const Var* weight_;
  const Var* bias_;
  NormKind kind_;
  float epsilon_;
  double dropout_;
  uint32_t site_;
};

}  // namespace heed
