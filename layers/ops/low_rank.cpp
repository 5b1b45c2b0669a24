#include "layers/ops/low_rank.h"

#include "core/side_streams.h"
#include "kernels/low_rank.h"
#include "kernels/map.h"
#include "kernels/matmul.h"
#include "layers/ops/fused.h"
#include "layers/ops/general.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

// One of the stacked matrices.
struct Part {
  Var b;
  int64_t first_row, first_rank;

  Tensor rows(const Tensor& x, int axis) const { return x.slice(axis, first_row, first_row + b.size(0)); }
  Tensor ranks(const Tensor& x, int axis) const { return x.slice(axis, first_rank, first_rank + b.size(1)); }

  // Both matmuls read this part of dy, which the second then finds in the cache.
  void backward(const Tensor& d_b, const Tensor& d_low, const Tensor& dy, const Tensor& low) const {
    launch(Matmul{.out = ranks(d_low, 1), .a = rows(dy, 1), .b = b.value});
    if (d_b)
      launch(Matmul{.out = d_b, .a = rows(dy, 1).transpose(0, 1), .b = ranks(low, 1), .accumulate = true});
  }
};

std::vector<Part> parts_of(const LowRank& change) {
  std::vector<Part> parts;
  for (int64_t row = 0, rank = 0; const Var& b : change.b) {
    parts.push_back({b, row, rank});
    row += b.size(0), rank += b.size(1);
  }
  return parts;
}

void scale_in_place(const Tensor& x, float scale) {
  if (scale != 1) launch(Map{.op = MapOp::affine, .out = x, .a = x, .scale = scale});
}

}  // namespace

Var LowRank::add_to(const Var& y, const Var& x) const {
  const Var down = linear(x, a, {}), low = scale == 1 ? down : down * scale;
  const std::vector<Part> parts = parts_of(*this);
  std::vector grads = {y.grad, low.grad};
  for (const Part& part : parts) {
    launch(Matmul{.out = part.rows(as_matrix(y.value), 1),
                  .a = part.ranks(as_matrix(low.value), 1),
                  .b = part.b.value.transpose(0, 1),
                  .accumulate = true});
    grads.push_back(part.b.grad);
  }
  return record(y.value, grads, [parts, low, y_grad = y.grad](const Tensor& arrived) {
    const Tensor dy = contiguous(arrived), d_low = empty_like(low.value);
    for (const Part& part : parts) {
      const Tensor d_b = gradient_accumulator(part.b.grad);
      part.backward(d_b, as_matrix(d_low), as_matrix(dy), as_matrix(low.value));
      add_gradient(part.b.grad, d_b);
    }
    add_gradient(low.grad, d_low);
    add_gradient(y_grad, dy);
  });
}

Tensor LowRank::added_to(const Tensor& weight) const {
  if (!a) return weight;
  AddLowRank kernel = {.out = empty_like(weight), .weight = weight, .a = a.value, .scale = scale};
  for (const Var& one : b) kernel.b.push_back(one.value);
  launch(kernel);
  return kernel.out;
}

// The jobs share a stream, so each finds what those before it wrote.
void LowRank::add_gradients(const Tensor& x, const Tensor& dy) const {
  if (!a) return;
  const Tensor low = Tensor::empty({x.size(0), a.size(0)}, x.dtype(), x.device()), d_low = empty_like(low);
  add_aside(SideJob::matmul, low, [=, *this] {
    launch(Matmul{.out = low, .a = x, .b = a.value.transpose(0, 1)});
    scale_in_place(low, scale);
  });
  for (const Part& part : parts_of(*this)) {
    const Tensor d_b = gradient_accumulator(part.b.grad);
    add_aside(SideJob::matmul, d_b ? d_b : d_low, [=] { part.backward(d_b, d_low, dy, low); });
    add_gradient(part.b.grad, d_b);
  }
  const Tensor d_a = gradient_accumulator(a.grad);
  if (!d_a) return;
  add_aside(SideJob::matmul, d_a, [=, scale = scale] {
    scale_in_place(d_low, scale);
    launch(Matmul{.out = d_a, .a = d_low.transpose(0, 1), .b = x, .accumulate = true});
  });
  add_gradient(a.grad, d_a);
}

}  // namespace heed
