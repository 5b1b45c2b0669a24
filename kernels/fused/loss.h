#pragma once

#include "kernels/launch.h"

namespace heed {

// CrossEntropy of x · weightᵀ, with each row of the logits' gradient known only up to a factor. That lets a
// Hopper GPU store it straight from the product, before it has seen the whole row.
struct MatmulCrossEntropy {
  Tensor losses;    // fp32 [rows]
  Tensor d_logits;  // [rows, width]
  Tensor factors;   // fp32 [rows, 1]: the gradient is d_logits times these
  Tensor x;         // [rows, inputs]
  Tensor weight;    // [width, inputs]
  Tensor targets;   // int32 [rows]
  int64_t classes;

  // Whether it is faster than Matmul and CrossEntropy, which it otherwise launches. It reads x and weight
  // only.
  bool is_fused() const;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;

 private:
  bool suits_gpu() const;
  void launch_apart() const;
};

}  // namespace heed
