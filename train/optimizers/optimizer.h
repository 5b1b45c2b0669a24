// An optimizer is a rule for the update, and the state that the rule needs. The norm, clipping, the loss
// scale and divergence are the StepGuard's; saving and sharding the state are the OptimizerShard's.
#pragma once

#include "kernels/adamw.h"
#include "kernels/step_guard.h"
#include "layers/parameters.h"
#include "train/config/config.h"

namespace heed {

// The same stretch of each flat buffer: all of it, or one of the parts that this rank updates.
struct FlatSlice {
  int64_t offset = 0;
  std::vector<const Parameter*> parameters;  // that lie in it, wholly or in part
  Tensor master, working, gradients, decay_flags;
  std::vector<Tensor> state;
  GroupRates rates = kFullRates;  // optimizer.rates, by Role

  float rate_of(Role role) const { return rates[static_cast<size_t>(role)]; }
};

// Its work is captured in the step's CUDA graph. So it must launch the same kernels every time, and leave all
// that changes between steps on the device.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // Each name is an fp32 number for every weight, which starts at 0. Checkpoints hold it as NAME.PARAMETER.
  virtual std::vector<std::string> state_names() const = 0;
  // Whether a shard may end inside the parameter, as it may where each weight is updated on its own.
  virtual bool may_split(const Parameter& /*parameter*/) const { return false; }
  // Updates the master weights, their working copy and the state, unless the guard skips the step. Either way
  // it clears the gradients.
  virtual void update(const FlatSlice& slice, const StepGuard& guard) const = 0;
};

// One parameter's step. All values are fp32, and all but the two scalars have the parameter's shape.
struct ParameterStep {
  const Parameter& parameter;
  Var gradient;  // of the mean loss, after clipping
  Var lr;        // times the rate of its role
  Var count;     // of updates, from 1
  Var weight;
  std::vector<Var> state;
};

// An optimizer that is written with the general ops, and so needs no kernel.
class PlainOptimizer : public Optimizer {
 public:
  // Assigns the new values to step.weight and step.state.
  virtual void apply(ParameterStep& step) const = 0;

  bool may_split(const Parameter& /*parameter*/) const final { return false; }
  void update(const FlatSlice& slice, const StepGuard& guard) const final;
};

// The rate of `step`, which counts from 1 to `steps`.
double learning_rate(const OptimizerConfig& optimizer, int64_t step, int64_t steps);

}  // namespace heed
