// `lightning`: linear attention with a decay, SiLU on q and k before it, and a norm and a gate after it.
#include "layers/ops/lightning.h"

#include <cmath>

#include "kernels/map.h"
#include "layers/attention/gated.h"
#include "layers/attention/tables.h"
#include "layers/ops/gated.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

class LightningAttention : public Attention {
 public:
  explicit LightningAttention(const AttentionSetup& setup)
      : name_(setup.name),
        causal_(setup.options.causal),
        is_activated_(setup.options.convolution > 0),
        dropout_(setup.model.dropout),
        site_(random_site(name_)),
        norm_weight_(
            &setup.parameters.add(name_ + ".norm.weight", {setup.model.attention_width()}, {.mean = 1})),
        gate_(setup.parameters, name_ + ".gate", setup.model.width, setup.model.attention_width(),
              setup.model.linear_bias) {
    const int64_t heads = setup.model.heads;
    const std::vector<float> slopes = alibi_slopes(heads);
    if (setup.options.decay == DecayKind::alibi) {
      fixed_slopes_ = &setup.parameters.add_constant(Tensor::from(slopes, {heads}));
    } else if (setup.options.decay == DecayKind::learned) {
      log_slopes_ = &setup.parameters.add(name_ + ".log_slopes", {heads},
                                          {.pattern = [slopes](int64_t h) { return std::log(slopes[h]); }});
    } else if (setup.options.decay == DecayKind::gated) {
      gated_.emplace(setup, false);
    }
  }

  Var operator()(const AttentionInput& input, const Pass& pass) const override {
    if (!gated_) return Attention::operator()(input, pass);
    const auto [q, k, v] = heads_of(input, pass);
    return finish(input.join((*gated_)({q, k, with_dropout(v, pass)}, input, pass)), input.x);
  }

  // RoPE comes after the activation, so that q·k depends on the distance and not on the position.
  Heads prepare(const Var& packed, int64_t kv_heads, const Tensor& rotary) const override {
    const Var features = is_activated_ ? packed : convolve(packed, {}, {.plain_heads = kv_heads});
    return Attention::prepare(features, kv_heads, rotary);
  }

  Heads prepare_cross(const Heads& heads) const override {
    return {activate(heads.q, ActivationKind::silu), activate(heads.k, ActivationKind::silu), heads.v};
  }

  Var attend(const Heads& heads, const Pass& pass) const override {
    const LightningResult result =
        lightning_attention({heads.q, heads.k, with_dropout(heads.v, pass)}, call_for(heads, pass),
                            {.slopes = log_slopes_ != nullptr ? exp(cast(*log_slopes_, DType::f32)) : Var(),
                             .return_state = pass.carried != nullptr});
    if (pass.carried != nullptr) pass.carried->states[name_] = result.state.value;
    return result.out;
  }

  Var finish(const Var& joined, const Var& input) const override {
    return gated_norm(joined, *norm_weight_, gate_(input), GateKind::sigmoid);
  }

  std::optional<int64_t> carried_tokens() const override {
    return causal_ ? std::optional<int64_t>(0) : std::nullopt;
  }

  AttentionKernel kernel(const Heads& heads, const Pass& pass) const override {
    LightningCall call = call_for(heads, pass);
    if (log_slopes_ != nullptr) call.slopes = log_slopes_->value;  // Only its shape counts.
    return lightning_kernel(call, log_slopes_ != nullptr);
  }

 private:
  LightningCall call_for(const Heads& heads, const Pass& pass) const {
    return {.q = heads.q.value,
            .k = heads.k.value,
            .v = heads.v.value,
            .slopes = fixed_slopes_ != nullptr ? *fixed_slopes_ : Tensor(),
            .initial_state = pass.carried != nullptr ? pass.carried->states[name_] : Tensor(),
            .documents = pass.documents,
            .causal = causal_,
            .scale = 1 / std::sqrt(static_cast<float>(heads.q.size(3)))};
  }

  // The weights never exist, so all those of a key are dropped together, through its value.
  Var with_dropout(const Var& v, const Pass& pass) const {
    const Dropout settings = pass.dropout(dropout_, site_);
    if (!settings) return v;
    return v * dropout(full(with_width(v.shape(), 1), 1, v.value.dtype(), v.value.device()), settings);
  }

  std::string name_;
  bool causal_;
  bool is_activated_;  // by the sublayer's convolution
  double dropout_;
  uint32_t site_;
  const Var* norm_weight_;
  Linear gate_;
  const Tensor* fixed_slopes_ = nullptr;
  const Var* log_slopes_ = nullptr;  // so that no update can make a slope negative
  std::optional<GatedRecurrence> gated_;
};

config::Keys keys(AttentionOptions& options) {
  using namespace config;
  return {
      key("model.attention.decay", options.decay, Choice<DecayKind>{{{"alibi", "none", "learned", "gated"}}}),
      timescale_key(options)};
}

}  // namespace

AttentionKind lightning_kind() {
  return {.name = "lightning",
          .keys = {"causal", "rotary"},
          .make = [](const AttentionSetup& setup) { return std::make_unique<LightningAttention>(setup); },
          .crosses = true,
          .own_keys = keys};
}

}  // namespace heed
