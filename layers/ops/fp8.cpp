#include <optional>

#include "core/side_streams.h"
#include "kernels/fused/fused.h"
#include "kernels/map.h"
#include "layers/ops/fused.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

enum Role : uint8_t { kInput, kWeight, kGradient };

struct BothWays {
  Fp8Matrix rows, columns;
};

// A matmul that has yet to be launched, as it may be fused with the conversion of its result.
using Pending = std::optional<Fp8Matmul>;

// `kernel` comes with what says which values to store.
BothWays quantize(Quantize kernel, const Fp8Layer& layer, Role role, bool with_columns,
                  const Pending& source = {}) {
  const Device device = kernel.x.device();
  const int64_t height = kernel.x.size(0), width = kernel.width();
  kernel.rows = Tensor::empty({height, width}, DType::u8, device);
  if (with_columns)
    kernel.columns = Tensor::empty({width, round_up(height, kFp8Multiple)}, DType::u8, device);
  kernel.unit = Tensor::empty({}, DType::f32, device);
  kernel.format = role == kGradient ? Fp8::e5m2 : Fp8::e4m3;
  kernel.amax = layer.amax.select(0, role);
  kernel.expected_amax = layer.expected_amax.select(0, role);
  if (layer.measures_first) {
    if (source) launch(*source);
    Quantize trial = kernel;
    trial.column_sums = {};
    launch(trial);
    copy(kernel.expected_amax, kernel.amax);
  }
  if (source && !layer.measures_first) {
    launch(Fp8MatmulQuantize{*source, kernel});
  } else {
    launch(kernel);
  }
  return {{kernel.rows, kernel.unit, kernel.format}, {kernel.columns, kernel.unit, kernel.format}};
}

// A layer, with what its backward needs of its forward.
struct Fp8Linear {
  Fp8Layer layer;
  Fp8Matrix input_columns, weight_columns;

  Fp8Matmul forward(const Quantize& input, const Pending& source = {}) {
    const Tensor& weight = layer.weight.value;
    const BothWays x = quantize(input, layer, kInput, Tape::is_recording(), source);
    const BothWays w = quantize({.x = weight}, layer, kWeight, Tape::is_recording());
    input_columns = x.columns;
    weight_columns = w.columns;
    const Tensor out = Tensor::empty({input.x.size(0), weight.size(0)}, weight.dtype(), weight.device());
    return {out, x.rows, w.rows, layer.bias.value};
  }

  // Adds to the parameters' gradients, and returns the matmul for the input's.
  Fp8Matmul backward(Quantize gradient, const Pending& source = {}) const {
    gradient.column_sums = gradient_accumulator(layer.bias.grad);
    const BothWays dy = quantize(gradient, layer, kGradient, true, source);
    add_gradient(layer.bias.grad, gradient.column_sums);
    if (const Tensor d_weight = gradient_accumulator(layer.weight.grad)) {
      const Fp8Matmul matmul = {.out = d_weight, .a = dy.columns, .b = input_columns, .accumulate = true};
      add_aside(SideJob::matmul, d_weight, [matmul] { launch(matmul); });
      add_gradient(layer.weight.grad, d_weight);
    }
    const Tensor dx =
        Tensor::empty({gradient.x.size(0), layer.weight.size(1)}, gradient.x.dtype(), gradient.x.device());
    return {dx, dy.rows, weight_columns};
  }
};

Tensor result_of(const Fp8Matmul& matmul) {
  launch(matmul);
  return matmul.out;
}

}  // namespace

Var fp8_linear(const Var& x, const Fp8Layer& layer) {
  Fp8Linear only = {layer};
  const Tensor out = result_of(only.forward({.x = as_matrix(contiguous(x.value))}));
  return record(out.view(with_width(x.shape(), out.size(1))), {x.grad, layer.weight.grad, layer.bias.grad},
                [only, shape = x.shape(), x_grad = x.grad](const Tensor& dy) {
                  add_gradient(x_grad,
                               result_of(only.backward({.x = as_matrix(contiguous(dy))})).view(shape));
                });
}

Var fp8_mlp(const Var& x, const Fp8Layer& up, ActivationKind activation, const Fp8Layer& down,
            bool only_for_backward) {
  Fp8Linear first = {up}, second = {down};
  const Fp8Matmul widening = first.forward({.x = as_matrix(contiguous(x.value))});
  const Tensor hidden = widening.out;
  const Fp8Matmul narrowing = second.forward({.x = hidden, .activation = activation}, widening);
  const Tensor out = only_for_backward ? narrowing.out : result_of(narrowing);
  return record(out.view(with_width(x.shape(), out.size(1))),
                {x.grad, up.weight.grad, up.bias.grad, down.weight.grad, down.bias.grad},
                [=, shape = x.shape(), x_grad = x.grad](const Tensor& dy) {
                  const Fp8Matmul back = second.backward({.x = as_matrix(contiguous(dy))});
                  const Tensor dx = result_of(
                      first.backward({.x = hidden, .activation = activation, .d_out = back.out}, back));
                  add_gradient(x_grad, dx.view(shape));
                });
}

}  // namespace heed
