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
  // `projected` has the heads into which the projection is cut, and `setup` those of the values.
  DeltaAttention(const AttentionSetup& projected, const AttentionSetup& setup)
      : causal_(setup.options.causal),
        heads_(setup.model.heads),
        epsilon_(static_cast<float>(setup.model.norm_epsilon)),
        convolution_(projected, setup.options.own.get<DeltaOptions>().convolution),
        recurrence_(setup, true),
        gate_(setup.parameters, setup.name + ".gate", setup.model.width, setup.model.attention_width(),
              setup.model.linear_bias),
        norm_weight_(
            &setup.parameters.add(setup.name + ".norm.weight", {setup.model.head_size()}, {.mean = 1})) {}

  // Here it is the values that have model.heads heads, so they come first in the projection, and q last.
  Var operator()(const AttentionInput& input, const Pass& pass) const override {
    auto [v, k, q] = split_heads(convolution_(input.packed, pass, 2 * input.kv_heads), input.kv_heads);
    if (v.size(1) != heads_) v = input.split(input.join(v), heads_);
    const Var mixed = input.join(recurrence_({q, k, v}, input, pass));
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
  int64_t heads_;
  float epsilon_;
  Convolution convolution_;
  GatedRecurrence recurrence_;
  Linear gate_;
  const Var* norm_weight_;
};

config::Keys keys(AttentionOptions& options) {
  using namespace config;
  DeltaOptions& own = options.own.get<DeltaOptions>();
  return {convolution_key(own.convolution),
          timescale_key(options),
          key("model.attention.heads", own.heads, Optional<Count>{{1, 65536}}),
          key("model.attention.kv_heads", own.kv_heads, Optional<Count>{{1, 65536}}),
          key("model.attention.head_size", own.head_size, Optional<Count>{{1, 256}}),
          key("model.attention.value_size", own.value_size, Optional<Count>{{1, 256}})};
}

void adjust_model(TransformerOptions& model, const AttentionOptions& options) {
  const DeltaOptions& own = options.own.get<DeltaOptions>();
  model.given_head_size = own.head_size.value_or(model.head_size());
  model.kv_heads = own.kv_heads.value_or(own.heads.value_or(model.kv_heads));
  model.heads = own.heads.value_or(model.heads);
  model.qk_norm = false;  // The convolution gives q and k their length.
  require(model.heads % model.kv_heads == 0, "the ", model.heads,
          " heads of a delta layer must be a multiple of its ", model.kv_heads, " kv_heads");
  // The projection is cut into heads of one size, which is that of the keys.
  const int64_t value_width = model.heads * own.value_size.value_or(model.head_size());
  require(value_width % model.head_size() == 0, "the values of a delta layer have ", value_width,
          " features in all, which must be a multiple of its head_size ", model.head_size());
  model.heads = value_width / model.head_size();
}

std::unique_ptr<Attention> make(const AttentionSetup& setup) {
  const TransformerOptions values = with_value_heads(setup.model, setup.options);
  return std::make_unique<DeltaAttention>(
      setup, AttentionSetup{setup.parameters, setup.name, values, setup.options, setup.grid});
}

}  // namespace

TransformerOptions with_value_heads(TransformerOptions model, const AttentionOptions& options) {
  const int64_t size = options.own.get<DeltaOptions>().value_size.value_or(model.head_size());
  model.heads = model.attention_width() / size;
  model.given_head_size = size;
  return model;
}

AttentionKind delta_kind() {
  return {.name = "delta", .keys = {"causal"}, .make = make, .own_keys = keys, .adjust_model = adjust_model};
}

}  // namespace heed
