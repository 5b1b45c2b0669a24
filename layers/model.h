#pragma once

#include <vector>

#include "core/tape.h"
#include "layers/pass.h"

namespace heed {

struct Score {
  Var loss;      // fp32 scalar: the sum over the examples
  Tensor count;  // fp32 scalar: what that sum is to be divided by, such as the tokens that were scored
  Tensor sums;   // in evaluation, if the task has metrics besides the loss: an fp32 vector of their sums
};

// What the training step needs of a task's model.
class Model {
 public:
  virtual ~Model() = default;
  // `batch` holds a tensor for each field of the task's dataset, on the model's device.
  virtual Score score(const std::vector<Tensor>& batch, const Pass& pass) const = 0;
};

}  // namespace heed
