// `train` with one more kind of attention: flash attention, followed by a gate.
#include "layers/attention/attention.h"
#include "layers/modules.h"
#include "layers/ops/general.h"
#include "train/commands/commands.h"

namespace {

using namespace heed;

struct GateOptions {
  double shift = 2;  // the gate starts near sigmoid(shift)
};

class GatedAttention : public Attention {
 public:
  explicit GatedAttention(const AttentionSetup& setup)
      : inner_(make_attention(setup, "flash")),
        gate_(setup.parameters, setup.name + ".gate", setup.model.width, setup.model.attention_width(),
              false),
        shift_(static_cast<float>(setup.options.own.get<GateOptions>().shift)) {}

  Var operator()(const AttentionInput& input, const Pass& pass) const override {
    return (*inner_)(input, pass) * sigmoid(gate_(input.x) + shift_);
  }

  // The gate keeps nothing of earlier tokens, so flash's KV cache serves for generating text.
  std::optional<int64_t> carried_tokens() const override { return inner_->carried_tokens(); }

 private:
  std::unique_ptr<Attention> inner_;
  Linear gate_;
  float shift_;
};

config::Keys gate_keys(AttentionOptions& options) {
  return {config::key("model.attention.gate_shift", options.own.get<GateOptions>().shift,
                      config::Number{-10, 10})};
}

}  // namespace

int main(int argc, char** argv) {
  register_attention(
      {.name = "gated",
       .keys = {"causal", "dropout", "window"},
       .make = [](const AttentionSetup& setup) { return std::make_unique<GatedAttention>(setup); },
       .own_keys = gate_keys});
  return run_program(argc, argv);
}
