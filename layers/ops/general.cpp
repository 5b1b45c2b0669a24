#include "layers/ops/general.h"

#include "kernels/embedding.h"
#include "kernels/generate.h"
#include "kernels/map.h"
#include "kernels/matmul.h"
#include "kernels/softmax.h"
#include "kernels/sum.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

// Makes y the result of an op on x alone. x's gradient is chain(dy).
template <class Chain>
Var result_of(const Tensor& y, const Var& x, const Chain& chain) {
  return record(y, {x.grad}, [chain, dx = x.grad](const Tensor& dy) { add_gradient(dx, chain(dy)); });
}

Tensor times(const Tensor& a, const Tensor& b) { return map(MapOp::multiply, a, b); }
Tensor over(const Tensor& a, const Tensor& b) { return map(MapOp::divide, a, b); }

// y = op(x), whose derivative is slope(x, y).
Var unary(MapOp op, const Var& x, Tensor (*slope)(const Tensor&, const Tensor&)) {
  const Tensor y = map(op, x.value);
  return result_of(y, x, [=](const Tensor& dy) { return times(dy, slope(x.value, y)); });
}

Var sum_in_fp32(const Var& x, const Shape& shape) {
  return record(cast(sum_to(x.value, shape), DType::f32), {x.grad},
                [dx = x.grad](const Tensor& dy) { add_gradient(dx, cast(dy, dx->dtype).expand(dx->shape)); });
}

Shape without(const Var& x, int axis) {
  Shape shape = x.shape();
  shape[x.value.axis(axis)] = 1;
  return shape;
}

Tensor batched_matmul(const Tensor& a, const Tensor& b) {
  const Shape stack =
      broadcast({a.shape().begin(), a.shape().end() - 2}, {b.shape().begin(), b.shape().end() - 2});
  const auto stacked = [&](int64_t rows, int64_t columns) {
    Shape shape = stack;
    shape.insert(shape.end(), {rows, columns});
    return shape;
  };
  const auto flat = [&](const Tensor& x) {
    return reshape(x.expand(stacked(x.size(-2), x.size(-1))), {count_of(stack), x.size(-2), x.size(-1)});
  };
  Tensor out = Tensor::empty(stacked(a.size(-2), b.size(-1)), a.dtype(), a.device());
  launch(Matmul{.out = flat(out), .a = flat(a), .b = flat(b)});
  return out;
}

}  // namespace

Var operator+(const Var& a, const Var& b) {
  return record(map(MapOp::add, a.value, b.value), {a.grad, b.grad},
                [da = a.grad, db = b.grad](const Tensor& dy) {
                  add_gradient(da, dy);
                  add_gradient(db, dy);
                });
}

Var operator-(const Var& a, const Var& b) {
  return record(map(MapOp::subtract, a.value, b.value), {a.grad, b.grad},
                [da = a.grad, db = b.grad](const Tensor& dy) {
                  add_gradient(da, dy);
                  if (db) add_gradient(db, affine(dy, -1));
                });
}

Var operator*(const Var& a, const Var& b) {
  return record(times(a.value, b.value), {a.grad, b.grad}, [=](const Tensor& dy) {
    if (a.grad) add_gradient(a.grad, times(dy, b.value));
    if (b.grad) add_gradient(b.grad, times(dy, a.value));
  });
}

Var operator/(const Var& a, const Var& b) {
  const Tensor y = over(a.value, b.value);
  return record(y, {a.grad, b.grad}, [y, b, da = a.grad](const Tensor& dy) {
    const Tensor share = over(dy, b.value);
    add_gradient(da, share);
    if (b.grad) add_gradient(b.grad, times(affine(share, -1), y));
  });
}

Var operator+(const Var& x, float shift) { return result_of(affine(x.value, 1, shift), x, std::identity()); }

Var operator*(const Var& x, float scale) {
  return result_of(affine(x.value, scale), x, [=](const Tensor& dy) { return affine(dy, scale); });
}

Var exp(const Var& x) {
  return unary(MapOp::exp, x, [](const Tensor&, const Tensor& y) { return y; });
}

Var log(const Var& x) {
  return result_of(map(MapOp::log, x.value), x, [=](const Tensor& dy) { return over(dy, x.value); });
}

Var sqrt(const Var& x) {
  const Tensor y = map(MapOp::sqrt, x.value);
  return result_of(y, x, [=](const Tensor& dy) { return over(dy, affine(y, 2)); });
}

Var abs(const Var& x) {
  return unary(MapOp::abs, x, [](const Tensor& input, const Tensor&) { return map(MapOp::sign, input); });
}

Var tanh(const Var& x) {
  return unary(MapOp::tanh, x, [](const Tensor&, const Tensor& y) { return affine(times(y, y), -1, 1); });
}

Var sigmoid(const Var& x) {
  return unary(MapOp::sigmoid, x, [](const Tensor&, const Tensor& y) { return times(y, affine(y, -1, 1)); });
}

Var softplus(const Var& x) {
  const Tensor size = map(MapOp::abs, x.value);
  const Tensor rest = map(MapOp::log, affine(map(MapOp::exp, affine(size, -1)), 1, 1));
  return record(map(MapOp::add, affine(map(MapOp::add, x.value, size), 0.5F), rest), {x.grad},
                [=](const Tensor& dy) { add_gradient(x.grad, times(dy, map(MapOp::sigmoid, x.value))); });
}

Var activate(const Var& x, ActivationKind kind) {
  const Tensor input = contiguous(x.value);
  const Tensor y = Tensor::empty(with_width(x.shape(), x.size(-1) / inputs_per_output(kind)), input.dtype(),
                                 input.device());
  launch(Activate{y, input, kind});
  return result_of(y, x, [=](const Tensor& dy) {
    Tensor dx = empty_like(input);
    launch(ActivateBackward{.dx = dx, .d_out = contiguous(dy), .x = input, .kind = kind});
    return dx;
  });
}

Var where(const Tensor& condition, const Var& x, float otherwise) {
  const Tensor y = Tensor::empty(broadcast(x.shape(), condition.shape()), x.value.dtype(), x.value.device());
  launch(Map{.op = MapOp::select, .out = y, .a = x.value, .b = condition, .shift = otherwise});
  return result_of(y, x, [=](const Tensor& dy) { return map(MapOp::select, dy, condition); });
}

Var dropout(const Var& x, const Dropout& settings) {
  settings.check(x.value.device());
  if (!settings) return x;
  return x * generate(x.shape(), x.value.device(), DropoutFactors{{settings, x.value.count()}});
}

Var cast(const Var& x, DType dtype) { return result_of(cast(x.value, dtype), x, std::identity()); }

Var reshape(const Var& x, const Shape& shape) {
  return result_of(reshape(x.value, shape), x,
                   [own = x.shape()](const Tensor& dy) { return reshape(dy, own); });
}

Var permute(const Var& x, const std::vector<int>& order) {
  return result_of(x.value.permute(order), x, [=](const Tensor& dy) {
    std::vector<int> inverse(order.size());
    for (int i = 0; i < dy.rank(); ++i) inverse[order[i]] = i;
    return dy.permute(inverse);
  });
}

Var transpose(const Var& x, int a, int b) {
  return result_of(x.value.transpose(a, b), x, [=](const Tensor& dy) { return dy.transpose(a, b); });
}

Var expand(const Var& x, const Shape& shape) { return result_of(x.value.expand(shape), x, std::identity()); }

Var slice(const Var& x, int axis, int64_t begin, int64_t end) {
  return record(x.value.slice(axis, begin, end), {x.grad}, [=, dx = x.grad](const Tensor& dy) {
    const Tensor whole = gradient_accumulator(dx);
    const Tensor part = whole.slice(axis, begin, end);
    launch(Map{.op = MapOp::add, .out = part, .a = part, .b = dy});
    add_gradient(dx, whole);
  });
}

Var cat(const std::vector<Var>& parts, int axis) {
  require(!parts.empty(), "cat: there is nothing to join");
  const Tensor& first = parts[0].value;
  std::vector<GradientPtr> grads;
  std::vector<int64_t> bounds = {0};
  for (const Var& part : parts) {
    require(part.value.slice(axis, 0, 0).shape() == first.slice(axis, 0, 0).shape(), "cat: ", first, " and ",
            part.value, " differ on an axis other than ", axis);
    grads.push_back(part.grad);
    bounds.push_back(bounds.back() + part.size(axis));
  }
  Shape shape = first.shape();
  shape[first.axis(axis)] = bounds.back();
  const Tensor y = Tensor::empty(shape, first.dtype(), first.device());
  for (size_t i = 0; i < parts.size(); ++i) copy(y.slice(axis, bounds[i], bounds[i + 1]), parts[i].value);
  return record(y, grads, [=](const Tensor& dy) {
    for (size_t i = 0; i < grads.size(); ++i)
      add_gradient(grads[i], dy.slice(axis, bounds[i], bounds[i + 1]));
  });
}

Var embedding(const Var& table, const Tensor& ids) {
  const Tensor flat_ids = contiguous(ids).view({ids.count()});
  const Tensor rows = Tensor::empty({ids.count(), table.size(-1)}, table.value.dtype(), table.value.device());
  launch(Embed{rows, contiguous(table.value), flat_ids});
  Shape shape = ids.shape();
  shape.push_back(table.size(-1));
  return record(rows.view(shape), {table.grad},
                [flat_ids, flat = rows.shape(), grad = table.grad](const Tensor& dy) {
                  const Tensor d_table = gradient_accumulator(grad);
                  launch(EmbedBackward{d_table, contiguous(dy).view(flat), flat_ids});
                  add_gradient(grad, d_table);
                });
}

Var sum(const Var& x) { return sum_in_fp32(x, {}); }

Var sum(const Var& x, int axis) { return cast(sum_in_fp32(x, without(x, axis)), x.value.dtype()); }

Var mean(const Var& x, int axis) {
  return cast(sum_in_fp32(x, without(x, axis)) * (1.0F / static_cast<float>(x.size(axis))), x.value.dtype());
}

Var softmax(const Var& x) {
  const Tensor y = empty_like(x.value);
  launch(Softmax{y, contiguous(x.value)});
  return result_of(y, x, [=](const Tensor& dy) {
    Tensor dx = empty_like(y);
    launch(SoftmaxBackward{dx, contiguous(dy), y});
    return dx;
  });
}

Var log_sum_exp(const Var& x) {
  const Tensor values = cast(x.value, DType::f32);
  const Tensor weights = softmax(values).value;
  const auto row_sums = [&](const Tensor& terms) { return sum_to(terms, without(x, -1)); };
  // A row's mean under its softmax is within log(width) of the result, so taking it out prevents overflow.
  const Tensor centre = row_sums(times(map(MapOp::select, values, weights), weights));
  const Tensor rest = map(MapOp::log, row_sums(map(MapOp::exp, map(MapOp::subtract, values, centre))));
  return result_of(map(MapOp::add, centre, rest), x, [=](const Tensor& dy) { return times(weights, dy); });
}

Var matmul(const Var& a, const Var& b) {
  require(a.value.rank() >= 2 && b.value.rank() >= 2, "matmul: both inputs need two axes, got ", a.value,
          " and ", b.value);
  if (a.value.rank() > 2 && b.value.rank() == 2) {  // One tall matmul, whose gradient for b needs no stack.
    return reshape(matmul(reshape(a, {rows_of(a.value), a.size(-1)}), b), with_width(a.shape(), b.size(-1)));
  }
  return record(batched_matmul(a.value, b.value), {a.grad, b.grad}, [=](const Tensor& dy) {
    if (a.grad) add_gradient(a.grad, batched_matmul(dy, b.value.transpose(-1, -2)));
    if (b.grad) add_gradient(b.grad, batched_matmul(a.value.transpose(-1, -2), dy));
  });
}

}  // namespace heed
