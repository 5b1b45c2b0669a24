#include "layers/ops/fused.h"

#include "core/side_streams.h"
#include "kernels/fused/fused.h"
#include "kernels/map.h"
#include "kernels/rotary.h"
#include "kernels/sum.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

Tensor contiguous_or_none(const Tensor& x) { return x ? contiguous(x) : x; }

// A linear layer and the matrix of rows that it was given.
struct AppliedLinear : LinearLayer {
  Tensor input;
  Tensor matrix;  // the weight with its change

  Matmul forward() const {
    return {.out = Tensor::empty({input.size(0), weight.size(0)}, input.dtype(), input.device()),
            .a = input,
            .b = matrix.transpose(0, 1),
            .bias = contiguous_or_none(bias.value)};
  }

  // Returns the activation's input and result.
  Activate run_with(ActivationKind kind) const {
    const Matmul matmul = forward();
    const Shape shape = {input.size(0), weight.size(0) / inputs_per_output(kind)};
    const Activate next = {Tensor::empty(shape, input.dtype(), input.device()), matmul.out, kind};
    launch(MatmulActivate{{matmul, next}, /*keeps_input=*/Tape::is_recording()});
    return next;
  }

  void add_bias_gradient(const Tensor& dy) const {
    const Tensor d_bias = gradient_accumulator(bias.grad);
    if (d_bias) add_column_sums(d_bias, dy);
    add_gradient(bias.grad, d_bias);
  }

  void add_weight_gradient(const Tensor& dy) const {
    add_product(weight.grad, dy.transpose(0, 1), input);
    change.add_gradients(input, dy);
  }

  void add_input_gradient(const GradientPtr& grad, const Tensor& dy) const {
    if (!grad) return;
    // A frozen layer adds to what its adapter left, which spares a pass over memory.
    if (!weight.grad && !change.a && !grad->is_fixed && grad->sum && grad->sum.is_sole_owner() &&
        grad->sum.is_contiguous()) {
      finish_adding_to(grad->sum);
      return launch(
          Matmul{.out = grad->sum.view(input.shape()), .a = dy, .b = weight.value, .accumulate = true});
    }
    const Matmul matmul = {.out = empty_like(input), .a = dy, .b = matrix};
    launch(matmul);
    add_gradient(grad, matmul.out.view(grad->shape));
  }
};

AppliedLinear applied_to(const Tensor& x, const LinearLayer& layer) {
  const Tensor& weight = layer.weight.value;
  require(x.rank() >= 1 && weight.rank() == 2 && weight.size(1) == x.size(-1), "linear: ", x,
          " does not fit a weight of ", weight);
  return {layer, as_matrix(x), layer.change.added_to(weight)};
}

std::vector<GradientPtr> gradients_of(const Var& x, std::initializer_list<LinearLayer> layers) {
  std::vector grads = {x.grad};
  for (const LinearLayer& layer : layers) {
    grads.insert(grads.end(), {layer.weight.grad, layer.bias.grad, layer.change.a.grad});
    for (const Var& b : layer.change.b) grads.push_back(b.grad);
  }
  return grads;
}

}  // namespace

Tensor as_matrix(const Tensor& x) { return reshape(x, {rows_of(x), x.size(-1)}); }

Var linear(const Var& x, const LinearLayer& layer) {
  const AppliedLinear applied = applied_to(x.value, layer);
  const Matmul matmul = applied.forward();
  launch(matmul);
  const auto backward = [applied, flat = matmul.out.shape(), x_grad = x.grad](const Tensor& arrived) {
    const Tensor dy = contiguous(arrived).view(flat);
    applied.add_bias_gradient(dy);
    applied.add_weight_gradient(dy);
    applied.add_input_gradient(x_grad, dy);
  };
  return record(matmul.out.view(with_width(x.shape(), layer.weight.size(0))), gradients_of(x, {layer}),
                backward);
}

Var mlp(const Var& x, const LinearLayer& up, ActivationKind activation, const LinearLayer& down,
        bool only_for_backward) {
  const AppliedLinear first = applied_to(x.value, up);
  const Activate middle = first.run_with(activation);
  const AppliedLinear second = applied_to(middle.out, down);
  const Matmul last = second.forward();
  if (!only_for_backward) launch(last);
  const auto backward = [first, middle, second, flat = last.out.shape(),
                         x_grad = x.grad](const Tensor& arrived) {
    const Tensor dy = contiguous(arrived).view(flat);
    second.add_bias_gradient(dy);
    second.add_weight_gradient(dy);
    // The activation's gradient replaces its input.
    const Tensor d_hidden = middle.x, d_bias = gradient_accumulator(first.bias.grad);
    MatmulActivateBackward kernel = {
        {{middle.out, dy, second.matrix}, {d_hidden, d_bias, middle.out, middle.x, middle.kind}}};
    if (!kernel.is_fused()) kernel.matmul.out = kernel.next.d_out = empty_like(middle.out);
    launch(kernel);
    add_gradient(first.bias.grad, d_bias);
    first.add_weight_gradient(d_hidden);
    first.add_input_gradient(x_grad, d_hidden);
  };
  return record(last.out.view(with_width(x.shape(), last.out.size(1))), gradients_of(x, {up, down}),
                backward);
}

Normalized add_norm(const Var& residual, const Var& branch, const Var& weight, const Var& bias, NormKind kind,
                    const Dropout& dropout, float epsilon) {
  require(branch.value.rank() >= 1, "norm: the input needs an axis, got ", branch.value);
  const Tensor sum = empty_like(branch.value);
  const Tensor out = empty_like(sum);
  const Tensor statistics = Tensor::empty({rows_of(sum), 2}, DType::f32, sum.device());
  const Tensor scale = contiguous(weight.value);
  launch(AddNorm{sum, out, statistics, contiguous_or_none(residual.value), contiguous(branch.value), scale,
                 contiguous_or_none(bias.value), kind, dropout, epsilon});

  const std::vector<GradientPtr> grads = {residual.grad, branch.grad, weight.grad, bias.grad};
  const std::vector<Var> results = record({sum, out}, grads, [=](const std::vector<Tensor>& arrived) {
    const AddNormBackward kernel = {
        .d_residual = empty_like(sum),
        .d_branch = dropout ? empty_like(sum) : Tensor(),
        .d_weight = gradient_accumulator(grads[2]),
        .d_bias = gradient_accumulator(grads[3]),
        .d_sum = contiguous_or_none(arrived[0]),
        .d_out = arrived[1] ? contiguous(arrived[1]) : Tensor::zeros(sum.shape(), sum.dtype(), sum.device()),
        .sum = sum,
        .statistics = statistics,
        .weight = scale,
        .kind = kind,
        .dropout = dropout};
    launch(kernel);
    add_gradient(grads[0], kernel.d_residual);
    add_gradient(grads[1], dropout ? kernel.d_branch : kernel.d_residual);
    add_gradient(grads[2], kernel.d_weight);
    add_gradient(grads[3], kernel.d_bias);
  });
  return {results[0], results[1]};
}

Var rotate(const Var& x, const Tensor& sinusoids, int64_t rotated_heads) {
  const auto rope = [=](const Tensor& heads, float direction) {
    Tensor out = empty_like(heads);
    launch(Rotate{out, contiguous(heads), sinusoids, rotated_heads, direction});
    return out;
  };
  return record(rope(x.value, 1), {x.grad},
                [rope, dx = x.grad](const Tensor& dy) { add_gradient(dx, rope(dy, -1)); });
}

std::vector<Var> recompute(const Segment& body, const std::vector<Var>& inputs) {
  std::vector<Tensor> values;
  {
    const Tape pause(Tape::Mode::paused);
    for (const Var& result : body(inputs)) values.push_back(result.value);
  }
  // The body's parameters need their gradients even if every input is a constant.
  const GradientPtr of_parameters = std::make_shared<Gradient>();
  return record(values, {of_parameters}, [=](const std::vector<Tensor>& arrived) {
    Tape again;
    const std::vector<Var> results = body(inputs);
    for (size_t i = 0; i < results.size(); ++i) {
      if (arrived[i]) add_gradient(results[i].grad, arrived[i]);
    }
    again.backward();
  });
}

}  // namespace heed
