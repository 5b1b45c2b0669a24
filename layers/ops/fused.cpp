#include "layers/ops/fused.h"

#include <utility>

#include "core/side_streams.h"
#include "kernels/map.h"
#include "kernels/matmul.h"
#include "kernels/rotary.h"
#include "kernels/sum.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

Tensor contiguous_or_none(const Tensor& x) { return x ? contiguous(x) : x; }

}  // namespace

Var linear(const Var& x, const Var& weight, const Var& bias, std::optional<ActivationKind> activation) {
  require(x.value.rank() >= 1 && weight.value.rank() == 2 && weight.size(1) == x.size(-1),
          "linear: ", x.value, " does not fit a weight of ", weight.value);
  const int64_t rows = rows_of(x.value);
  const Tensor input = reshape(x.value, {rows, x.size(-1)});
  Tensor out = Tensor::empty({rows, weight.size(0)}, input.dtype(), input.device());
  launch(Matmul{
      .out = out, .a = input, .b = weight.value.transpose(0, 1), .bias = contiguous_or_none(bias.value)});
  Tensor before_activation;
  if (activation) {
    before_activation = out;
    out =
        Tensor::empty({rows, weight.size(0) / inputs_per_output(*activation)}, input.dtype(), input.device());
    launch(Activate{out, before_activation, *activation});
  }

  const auto backward = [=, flat = out.shape(), x_grad = x.grad,
                         bias_grad = bias.grad](const Tensor& arrived) {
    Tensor dy = contiguous(arrived).view(flat);
    const Tensor d_bias = gradient_accumulator(bias_grad);
    if (activation) {
      const Tensor d_activation = std::exchange(dy, empty_like(before_activation));
      launch(ActivateBackward{dy, d_bias, d_activation, before_activation, *activation});
    } else if (d_bias) {
      add_column_sums(d_bias, dy);
    }
    add_gradient(bias_grad, d_bias);
    if (const Tensor d_weight = gradient_accumulator(weight.grad)) {
      const Matmul product = {.out = d_weight, .a = dy.transpose(0, 1), .b = input, .accumulate = true};
      add_aside(d_weight, [product] { launch(product); });
      add_gradient(weight.grad, d_weight);
    }
    if (!x_grad) return;
    const Tensor dx = empty_like(input);
    launch(Matmul{.out = dx, .a = dy, .b = weight.value});
    add_gradient(x_grad, dx.view(x_grad->shape));
  };
  return record(out.view(with_width(x.shape(), out.size(1))), {x.grad, weight.grad, bias.grad}, backward);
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

Var rotate(const Var& x, const Tensor& sinusoids, int64_t turned_heads) {
  const auto turn = [=](const Tensor& heads, float direction) {
    Tensor out = empty_like(heads);
    launch(Rotate{out, contiguous(heads), sinusoids, turned_heads, direction});
    return out;
  };
  return record(turn(x.value, 1), {x.grad},
                [turn, dx = x.grad](const Tensor& dy) { add_gradient(dx, turn(dy, -1)); });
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
