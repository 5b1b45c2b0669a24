// Dense linear algebra, by OpenBLAS and cuBLAS.
#pragma once

#include <span>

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

// product.out = alpha · a · b + beta · addend, as BLAS's GEMM. The product has no bias and does not
// accumulate.
struct MatmulAdd {
  Matmul product;
  float alpha;
  Tensor addend;  // contiguous, as product.out is, and apart from it
  float beta;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return product.cost(); }
};

// Queues a GPU's matmul on the kernel for two tiny sides, if it has such a shape.
bool multiply_thin(const Matmul& matmul);

// A stack of matrices as BLAS takes it.
struct BlasOperand {
  Tensor stack;  // [count, rows, columns]
  bool transposed = false;
  int64_t leading = 0;  // the distance between stored rows

  explicit BlasOperand(const Tensor& x);
};

// Replaces each row b of `rows` by the x with `matrix` · x = b, on the CPU. The matrix is symmetric, with
// `size` rows. Returns false if it is not positive definite.
bool solve_in_place(std::vector<double> matrix, int64_t size, std::span<double> rows);

}  // namespace heed
