#include "train/optimizers/adamw.h"

namespace heed {
namespace {

struct AdamWOptions {
  std::array<double, 2> betas = {0.9, 0.99};
  double epsilon = 1e-8;
};

}  // namespace

AdamWOptimizer::AdamWOptimizer(const Config& config) {
  const auto& own = config.own.get<AdamWOptions>();
  settings_ = {.beta1 = static_cast<float>(own.betas[0]),
               .beta2 = static_cast<float>(own.betas[1]),
               .epsilon = static_cast<float>(own.epsilon),
               .weight_decay = static_cast<float>(config.optimizer.weight_decay)};
}

config::Keys AdamWOptimizer::keys(Config& config) {
  auto& own = config.own.get<AdamWOptions>();
  return {key("optimizer.betas", own.betas, config::TwoShares{}),
          key("optimizer.epsilon", own.epsilon, config::Number{1e-30, 1})};
}

void AdamWOptimizer::update(const FlatSlice& slice, const StepGuard& guard) const {
  launch(AdamW{slice.master, slice.working, slice.state[0], slice.state[1], slice.gradients,
               slice.decay_flags, guard, settings_, slice.rates});
}

OptimizerKind adamw_kind() {
  return {"adamw", [](const Config& config) { return std::make_unique<AdamWOptimizer>(config); },
          AdamWOptimizer::keys};
}

}  // namespace heed
