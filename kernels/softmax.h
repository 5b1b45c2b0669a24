// The kernels that normalise exponentials along the last axis.
#pragma once

#include "kernels/launch.h"

namespace heed {

// A row of nothing but -inf gives zeros.
struct Softmax {
  Tensor out;
  Tensor x;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, x})}; }
};

struct SoftmaxBackward {
  Tensor dx;
  Tensor d_out;
  Tensor out;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({dx, d_out, out})}; }
};

// Each row's loss, and in place of its logits their gradient: the softmax less the one-hot target.
// A row whose target is negative gets zeros for both; one whose target is no class gets a loss of NaN.
struct CrossEntropy {
  Tensor losses;         // fp32 [rows]
  Tensor logits;         // [rows, width]
  Tensor targets;        // int32 [rows]
  int64_t classes;       // columns from here on only pad the rows, and get a gradient of 0
  bool gradient = true;  // false leaves the logits as they are
  float cap = 0;  // if above 0, the softmax takes cap · tanh(logit / cap), and the gradient goes through that

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({logits, gradient ? logits : Tensor()})}; }
};

}  // namespace heed
