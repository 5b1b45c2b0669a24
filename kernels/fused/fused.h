// Matmuls with an epilogue: what would read the result next. A Hopper GPU runs both as one kernel
// (gemm.cuh); elsewhere one follows the other.
#pragma once

#include "kernels/fp8.h"
#include "kernels/matmul.h"

namespace heed {

// A matmul, and the activation or the activation's gradient that reads its `out`. A gradient reads it as
// `d_out`, and may write over the activation's input.
template <class First, class Next>
struct MatmulThen {
  First matmul;
  Next next;

  Device check() const;
  void cpu() const { launch_apart(); }
  Cost cost() const;

  void launch_apart() const {
    launch(matmul);
    launch(next);
  }
};

struct MatmulActivate : MatmulThen<Matmul, Activate> {
  bool keeps_input = true;  // if not, the matmul's result may be left unwritten

  void cuda() const;
};

struct MatmulActivateBackward : MatmulThen<Matmul, ActivateBackward> {
  bool is_fused() const;  // Then `d_out` is neither written nor read.
  void cuda() const;

 private:
  bool suits_gpu() const;
};

// Either of those in fp8.
struct Fp8MatmulQuantize : MatmulThen<Fp8Matmul, Quantize> {
  void cuda() const;
};

// CrossEntropy of x · weightᵀ, with each row of the logits' gradient known only up to a factor. That lets a
// Hopper GPU store it straight from the matmul, before it has seen the whole row.
struct MatmulCrossEntropy {
  Tensor losses;    // fp32 [rows]
  Tensor d_logits;  // [rows, width]
  Tensor factors;   // fp32 [rows, 1]: the gradient is d_logits times these
  Tensor x;         // [rows, inputs]
  Tensor weight;    // [width, inputs]
  Tensor targets;   // int32 [rows]
  int64_t classes;
  float cap = 0;

  // Whether it is faster than Matmul and CrossEntropy, which it otherwise launches. It reads x and weight
  // only.
  bool is_fused() const;

  Device check() const;
  void cpu() const { launch_apart(); }
  void cuda() const;
  Cost cost() const { return logits().cost(); }

 private:
  Matmul logits() const { return {d_logits, x, weight.transpose(0, 1)}; }
  bool suits_gpu() const;
  void launch_apart() const;
};

}  // namespace heed
