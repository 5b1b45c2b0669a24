// A matrix product and the activation, or its gradient, that reads the result. A Hopper GPU runs both as one
// kernel; elsewhere one follows the other.
#pragma once

#include "kernels/fp8.h"
#include "kernels/matmul.h"

namespace heed {

struct MatmulActivate {
  Matmul product;
  Activate next;  // its x is the product's out

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
};

struct MatmulActivateBackward {
  Matmul product;
  ActivateBackward next;  // its d_out is the product's out, which may be left unwritten

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
};

// Either of those in fp8.
struct Fp8MatmulQuantize {
  Fp8Matmul product;
  Quantize next;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
};

// For each of the three.
template <class Kernel>
void launch_apart(const Kernel& kernel) {
  launch(kernel.product);
  launch(kernel.next);
}

}  // namespace heed
