// out = weight + scale · B · A, for a weight that stacks several matrices, each with its own B and rows of A.
// A frozen 16-bit weight lies exactly on its dtype's grid, so rounding to nearest would erase every change
// below half a step. It is rounded stochastically instead, with noise that follows from an element's place.
#pragma once

#include <vector>

#include "kernels/launch.h"

namespace heed {

struct AddLowRank {
  static constexpr int kMostMatrices = 3;

  Tensor out, weight;     // [rows, columns]; all are contiguous, and of one dtype
  std::vector<Tensor> b;  // [its rows, rank] for each matrix
  Tensor a;               // [matrices × rank, columns]
  float scale = 1;

  // All but bf16 on a GPU for which the build has only sm_75's code.
  static bool takes(DType dtype, Device device);

  Device check() const;
  void cpu() const { by_matmuls(); }
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, weight})}; }

 private:
  void by_matmuls() const;  // for fp32
};

}  // namespace heed
