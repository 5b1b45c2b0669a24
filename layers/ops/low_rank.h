// scale · B · A, a change of low rank to a weight that stacks several matrices, such as q, k and v.
#pragma once

#include <vector>

#include "core/tape.h"

namespace heed {

struct LowRank {
  Var a;               // [matrices × rank, inputs]; undefined for no change
  std::vector<Var> b;  // [rows, rank] for each matrix
  float scale = 1;

  // Adds its part to `y`, the unchanged layer's result for x, in place. That costs passes over y and over the
  // gradient of x, where the two below cost a pass over the weight.
  Var add_to(const Var& y, const Var& x) const;

  Tensor added_to(const Tensor& weight) const;
  // For the matrices of the changed layer's inputs and of its result's gradient.
  void add_gradients(const Tensor& x, const Tensor& dy) const;
};

}  // namespace heed
