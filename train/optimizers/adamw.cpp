// `optimizer.name: adamw`
#include "kernels/adamw.h"

#include "train/optimizers/optimizer.h"

namespace heed {
namespace {

struct AdamWOptions {
  std::array<double, 2> betas = {0.9, 0.99};
};

class AdamWOptimizer : public Optimizer {
 public:
  explicit AdamWOptimizer(const Config& config)
      : settings_{.beta1 = static_cast<float>(config.own.get<AdamWOptions>().betas[0]),
                  .beta2 = static_cast<float>(config.own.get<AdamWOptions>().betas[1]),
                  .weight_decay = static_cast<float>(config.optimizer.weight_decay)} {}

  std::vector<std::string> state_names() const override { return {"first_moment", "second_moment"}; }
  bool may_split(const Parameter& /*parameter*/) const override { return true; }

  void update(const FlatSlice& slice, const StepGuard& guard) const override {
    launch(AdamW{slice.master, slice.working, slice.state[0], slice.state[1], slice.gradients,
                 slice.decay_flags, guard, settings_});
  }

 private:
  AdamWSettings settings_;
};

config::Keys keys(Config& config) {
  return {key("optimizer.betas", config.own.get<AdamWOptions>().betas, config::TwoShares{})};
}

}  // namespace

OptimizerKind adamw_kind() {
  return {"adamw", [](const Config& config) { return std::make_unique<AdamWOptimizer>(config); }, keys};
}

}  // namespace heed
