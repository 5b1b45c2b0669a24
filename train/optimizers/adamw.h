// `optimizer.name: adamw`, which another optimizer may keep for some of the parameters.
#pragma once

#include "kernels/adamw.h"
#include "train/optimizers/optimizer.h"

namespace heed {

class AdamWOptimizer : public Optimizer {
 public:
  explicit AdamWOptimizer(const Config& config);
  static config::Keys keys(Config& config);

  std::vector<std::string> state_names() const override { return {"first_moment", "second_moment"}; }
  bool may_split(const Parameter& /*parameter*/) const override { return true; }
  void update(const FlatSlice& slice, const StepGuard& guard) const override;

 private:
  AdamWSettings settings_;
};

}  // namespace heed
