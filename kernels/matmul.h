#pragma once

#include "kernels/launch.h"

namespace heed {

// out = a · b + bias, or out += a · b. All three are matrices, or stacks of equally many.
struct Matmul {
  Tensor out;   // [M, N] with contiguous rows, in the inputs' dtype or fp32
  Tensor a;     // [M, K], any strides; one that is neither row-major nor column-major is packed
  Tensor b;     // [K, N], likewise
  Tensor bias;  // optional [N]
  bool accumulate = false;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
};

// Queues a product of the GPU's on a kernel for two tiny sides, if it has such a shape.
bool multiply_thin(const Matmul& product);

// A stack of matrices as BLAS takes it.
struct BlasOperand {
  Tensor stack;  // [count, rows, columns]
  bool transposed = false;
  int64_t leading = 0;  // the distance between stored rows

  explicit BlasOperand(const Tensor& x);
};

}  // namespace heed
