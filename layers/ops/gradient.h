// How an op's backward hands a gradient to one of its inputs. A null Gradient, a constant's, takes nothing.
#pragma once

#include "core/tape.h"

namespace heed {

// Adds `part`, summed over any axes along which the input was broadcast. It may be kept, so do not change it.
void add_gradient(const GradientPtr& grad, const Tensor& part);

// A contiguous fp32 tensor for a kernel to add to: a parameter's own gradient, or zeros.
// Pass it to add_gradient() afterwards.
Tensor gradient_accumulator(const GradientPtr& grad);

// Adds the matmul a · b, on a side stream where that is faster.
void add_product(const GradientPtr& grad, const Tensor& a, const Tensor& b);

// A tensor like the input, in any strides, for a kernel to overwrite. Pass it to add_gradient() afterwards.
Tensor gradient_destination(const GradientPtr& grad);

// record() for a kernel that overwrites its inputs' gradients. `backward` gets a gradient_destination() for
// each input, and the results' gradients, of which only the first is always defined.
using KernelBackward = std::function<void(const std::vector<Tensor>&, const std::vector<Tensor>&)>;
std::vector<Var> record_kernel(const std::vector<Tensor>& values, const std::vector<GradientPtr>& inputs,
                               const KernelBackward& backward);

// While one lives, this thread's add_gradient() calls `added` with each parameter's gradient that it changed.
class GradientWatch {
 public:
  explicit GradientWatch(std::function<void(const Tensor&)> added);
  ~GradientWatch();
  GradientWatch(const GradientWatch&) = delete;
  GradientWatch& operator=(const GradientWatch&) = delete;
};

}  // namespace heed
