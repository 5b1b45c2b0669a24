// Muon (Jordan et al., 2024) steps a matrix along its momentum, with every singular value moved near 1.
// Matrices of one shape are updated together, in 23 launches.
#pragma once

#include <array>

#include "kernels/step_guard.h"

namespace heed {

// Where some matrices of one shape lie in the flat buffers. Kernels take it by value, so it needs no memory
// on the device.
struct MatrixBatch {
  static constexpr int kMost = 64;

  int64_t rows = 0, columns = 0;
  int count = 0;
  std::array<int64_t, kMost> offsets = {};

  HEED_HOST_DEVICE int64_t elements() const { return rows * columns; }  // of one
  Shape shape() const { return {count, rows, columns}; }
};

// Adds the gradient to the momentum, and gives Nesterov's blend of the two with a Frobenius norm of 1, which
// bounds its singular values. A skipped step gives zeros and keeps the momentum.
struct MuonMomentum {
  Tensor directions;  // [count, rows, columns], in the dtype that is to be multiplied
  Tensor momentum;    // fp32, flat
  Tensor gradients;   // likewise
  MatrixBatch batch;
  StepGuard guard;  // which has decided
  float beta;

  HEED_HOST_DEVICE static float blend(float mean, float gradient, float beta) {
    return beta * mean + (1 - beta) * gradient;
  }
  HEED_HOST_DEVICE static float inverse_norm(float squares) { return 1 / fmaxf(sqrtf(squares), 1e-7F); }

  Device check() const;
  Cost cost() const {
    return {.bytes = traffic({directions}) + 12 * static_cast<double>(directions.count())};
  }
  void cpu() const;
  void cuda() const;
};

// Five Newton-Schulz iterations on a stack of matrices, which they overwrite. Singular values from 0.002 to 1
// end between 0.68 and 1.21.
Tensor orthogonalize(Tensor stack);

// weight -= lr · (rate · direction + decay · weight), unless the step is skipped.
struct MuonUpdate {
  Tensor master;      // fp32, flat
  Tensor working;     // gets the new weights in its own dtype, unless it is `master`
  Tensor directions;  // in that dtype
  MatrixBatch batch;
  StepGuard guard;
  float rate, decay;

  Device check() const;
  Cost cost() const {
    return {.bytes = traffic({directions, working.raw() != master.raw() ? directions : Tensor()}) +
                     8 * static_cast<double>(directions.count())};
  }
  void cpu() const;
  void cuda() const;
};

}  // namespace heed
