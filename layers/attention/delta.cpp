// `delta`: Gated DeltaNet, as Qwen3.5 has it. It knows order from its convolution and its decay, without
// RoPE.
#include "layers/attention/convolution.h"
#include "layers/attention/gated.h"
#include "layers/ops/gated.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

class DeltaAttention : public Attention {
 public:
  explicit DeltaAttention(const AttentionSetup& setup)
      : causal_(setup.options.causal),
        epsilon_(static_cast<float>(setup.model.norm_epsilon)),
        convolution_(setup, setup.options.own.get<DeltaOptions>().convolution),
        beta_(setup.parameters, setup.name + ".beta", setup.model.width, setup.model.heads, false),
        recurrence_(setup),
        gate_(setup.parameters, setup.name + ".gate", setup.model.width, setup.model.attention_width(),
              setup.model.linear_bias),
        norm_weight_(
            &setup.parameters.add(setup.name + ".norm.weight", {setup.model.head_size()}, {.mean = 1})) {}

  // Here it is the values that have model.heads heads, so they come first in the projection, and q last.
  Var operator()(const AttentionInput& input, const Pass& pass) const override {
    const auto [v, k, q] = split_heads(convolution_(input.packed, pass, 2 * input.kv_heads), input.kv_heads);
    const Var mixed = input.join(recurrence_({q, k, v}, input, pass, beta_(input.x)));
    const Shape by_head = {-1, v.size(3)};
    const Var gate = reshape(gate_(input.x), by_head);
    return reshape(gated_norm(reshape(mixed, by_head), *norm_weight_, gate, GateKind::silu, epsilon_),
                   mixed.shape());
  }

  std::optional<int64_t> carried_tokens() const override {
    return causal_ ? std::optional<int64_t>(0) : std::nullopt;
  }

 private:
  bool causal_;
  float epsilon_;
  Convolution convolution_;
  Linear beta_;
  GatedRecurrence recurrence_;
  Linear gate_;
  const Var* norm_weight_;
};

config::Keys keys(AttentionOptions& options) {
  using namespace config;
  DeltaOptions& own = options.own.get<DeltaOptions>();
  return {convolution_key(own.convolution), timescale_key(options),
          key("model.attention.heads", own.heads, Optional<Count>{{1, 65536}}),
          key("model.attention.kv_heads", own.kv_heads, Optional<Count>{{1, 65536}}),
          key("model.attention.head_size", own.head_size, Optional<Count>{{1, 256}})};
}

void adjust_model(TransformerOptions& model, const AttentionOptions& options) {
  const DeltaOptions& own = options.own.get<DeltaOptions>();
  model.given_head_size = own.head_size.value_or(model.head_size());
  model.kv_heads = own.kv_heads.value_or(own.heads.value_or(model.kv_heads));
  model.heads = own.heads.value_or(model.heads);
  model.qk_norm = false;  // The convolution gives q and k their length.
  require(model.heads % model.kv_heads == 0, "the ", model.heads,
          " heads of a delta layer must be a multiple of its ", model.kv_heads, " kv_heads");
}

}  // namespace

AttentionKind delta_kind() {
  return {.name = "delta",
          .keys = {"causal"},
          .make = [](const AttentionSetup& setup) { return std::make_unique<DeltaAttention>(setup); },
          .own_keys = keys,
          .adjust_model = adjust_model};
}

}  // namespace heed
