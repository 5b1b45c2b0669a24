#pragma once

#include "kernels/launch.h"

namespace heed {

// Sums over the middle axis, in an order that the shape alone decides.
struct Sum {
  Tensor out;               // fp32 [outer, inner]
  Tensor x;                 // [outer, terms, inner]
  bool accumulate = false;  // on a GPU, its last addition may go by add_aside()

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, x})}; }
};

// Adds the sum of x's rows to `out`, an fp32 vector as long as x's last axis, by add_aside().
void add_column_sums(const Tensor& out, const Tensor& x);

// Undoes broadcasting: sums x over the axes along which `shape` broadcasts to it. A sum comes in fp32.
Tensor sum_to(const Tensor& x, const Shape& shape);

}  // namespace heed
