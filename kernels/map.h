// Elementwise arithmetic on tensors of any strides and dtypes, with broadcasting.
#pragma once

#include "kernels/launch.h"

namespace heed {

// map_formulas.h defines each of them.
enum class MapOp : uint8_t {
  copy,
  affine,
  add,
  subtract,
  multiply,
  divide,
  multiply_add,
  select,
  less_equal,
  equal,
  clamp,
  exp,
  log,
  sqrt,
  tanh,
  sigmoid,
  abs,
  sign,
};

// out = op(a, b, c), computed in fp32; copy and equal are exact among integers. An input may be `out` itself.
struct Map {
  MapOp op = MapOp::copy;
  Tensor out;
  Tensor a, b, c;  // broadcast to out; those that the op does not read are left undefined
  float scale = 1;
  float shift = 0;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, a, b, c})}; }
};

// The result as a new contiguous tensor of a's dtype.
Tensor map(MapOp op, const Tensor& a, const Tensor& b = {}, const Tensor& c = {});
Tensor affine(const Tensor& x, float scale, float shift = 0);

void copy(const Tensor& out, const Tensor& x);
void fill(const Tensor& out, float value);
Tensor full(const Shape& shape, float value, DType dtype, Device device);

// These return x itself, or a view of it, where that will do.
Tensor contiguous(const Tensor& x);
Tensor cast(const Tensor& x, DType dtype);
Tensor reshape(const Tensor& x, const Shape& shape);

}  // namespace heed
