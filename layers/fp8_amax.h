#pragma once

#include <optional>
#include <string>

#include "layers/ops/fused.h"
#include "layers/parameters.h"

namespace heed {

// Delayed scaling: the largest magnitude (amax) that each weight matrix, its input and its gradient had
// lately. They set the scales of fp8, and after the first step change only between steps, so that neither
// the size of a pass nor recomputing changes a scale.
class Fp8Amax {
 public:
  explicit Fp8Amax(const Parameters& parameters);

  // Empty if the weight, which `name` names, has a side that fp8 does not take.
  std::optional<Fp8Layer> layer(const std::string& name, const Var& weight, const Var& bias) const;

  // Whether this step launches other kernels than later ones will, as no step has been seen yet.
  bool measures_first() const { return measures_first_; }
  const Tensor& seen() const { return seen_; }  // so far; ranks take the largest before end_step()
  void end_step();

  const Tensor& expected() const { return expected_; }
  NamedTensors state() const;  // views of it, for a checkpoint
  void restore();              // after it was written

 private:
  std::map<std::string, int64_t> rows_;
  Tensor expected_, seen_;  // fp32 [matrices, 3]
  bool measures_first_ = true;
};

}  // namespace heed
