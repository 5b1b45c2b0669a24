// `train` with one more optimizer: Lion (Chen et al., 2023), which steps by the sign of a running mean.
#include "layers/ops/general.h"
#include "train/commands/commands.h"
#include "train/optimizers/optimizer.h"

namespace {

using namespace heed;

struct LionOptions {
  double momentum = 0.99;
};

class Lion : public PlainOptimizer {
 public:
  explicit Lion(const Config& config)
      : momentum_(static_cast<float>(config.own.get<LionOptions>().momentum)),
        weight_decay_(static_cast<float>(config.optimizer.weight_decay)) {}

  std::vector<std::string> state_names() const override { return {"mean"}; }

  void apply(ParameterStep& step) const override {
    Var& mean = step.state[0];
    const Var blend = mean * 0.9F + step.gradient * 0.1F;
    const Var sign = blend / (abs(blend) + 1e-8F);
    const float decay = step.parameter.decays() ? weight_decay_ : 0;
    step.weight = step.weight - (sign + step.weight * decay) * step.lr;
    mean = mean * momentum_ + step.gradient * (1 - momentum_);
  }

 private:
  float momentum_, weight_decay_;
};

config::Keys lion_keys(Config& config) {
  return {config::key("optimizer.momentum", config.own.get<LionOptions>().momentum, config::kShare)};
}

}  // namespace

int main(int argc, char** argv) {
  register_optimizer({.name = "lion",
                      .make = [](const Config& config) { return std::make_unique<Lion>(config); },
                      .own_keys = lion_keys,
                      .set_defaults = [](Config& config) { config.optimizer.lr = 3e-4; }});
  return run_program(argc, argv);
}
