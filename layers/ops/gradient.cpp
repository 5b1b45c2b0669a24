#include "layers/ops/gradient.h"

#include <algorithm>
#include <utility>

#include "core/side_streams.h"
#include "kernels/map.h"
#include "kernels/matmul.h"
#include "kernels/sum.h"

namespace heed {
namespace {

thread_local std::function<void(const Tensor&)> watcher;

void add_part(const GradientPtr& grad, const Tensor& part) {
  finish_adding_to(part);
  finish_adding_to(grad->sum);
  const Tensor reduced = sum_to(part, grad->shape);
  if (!grad->sum) {
    grad->sum = cast(reduced, grad->dtype);
  } else if (grad->is_fixed || (grad->sum.is_sole_owner() && grad->sum.is_contiguous())) {
    launch(Map{.op = MapOp::add, .out = grad->sum, .a = grad->sum, .b = reduced});
  } else {
    grad->sum = map(MapOp::add, grad->sum, reduced);
  }
}

}  // namespace

GradientWatch::GradientWatch(std::function<void(const Tensor&)> added) { watcher = std::move(added); }
GradientWatch::~GradientWatch() { watcher = nullptr; }

void add_gradient(const GradientPtr& grad, const Tensor& part) {
  if (!grad) return;
  if (!grad->is_fixed || part.raw() != grad->sum.raw()) add_part(grad, part);
  if (grad->is_fixed && watcher) watcher(grad->sum);
}

Tensor gradient_accumulator(const GradientPtr& grad) {
  if (!grad) return {};
  if (!grad->is_fixed) return Tensor::zeros(grad->shape, DType::f32, grad->device);
  finish_adding_to(grad->sum);
  return grad->sum;
}

void add_product(const GradientPtr& grad, const Tensor& a, const Tensor& b) {
  if (!grad) return;
  const Matmul matmul = {.out = gradient_accumulator(grad), .a = a, .b = b, .accumulate = true};
  // A matmul this large leaves no multiprocessor idle, and beside another it is slower.
  constexpr double kLargeFlops = 3e11;
  const auto work = [matmul] { launch(matmul); };
  matmul.cost().flops > kLargeFlops ? work() : add_aside(SideJob::matmul, matmul.out, work);
  add_gradient(grad, matmul.out);
}

Tensor gradient_destination(const GradientPtr& grad) {
  if (!grad) return {};
  const std::function<Tensor()> place = std::exchange(grad->place, nullptr);  // Only one writer may have it.
  return place ? place() : Tensor::empty(grad->shape, grad->dtype, grad->device);
}

std::vector<Var> record_kernel(const std::vector<Tensor>& values, const std::vector<GradientPtr>& inputs,
                               const KernelBackward& backward) {
  // It keeps the first result's form, but not its memory.
  const Gradient first = {values[0].shape(), values[0].dtype(), values[0].device()};
  return record(values, inputs, [=](std::vector<Tensor> arrived) {
    std::vector<Tensor> parts(inputs.size());
    std::ranges::transform(inputs, parts.begin(), gradient_destination);
    if (!arrived[0]) arrived[0] = Tensor::zeros(first.shape, first.dtype, first.device);
    backward(parts, arrived);
    for (size_t i = 0; i < parts.size(); ++i) add_gradient(inputs[i], parts[i]);
  });
}

}  // namespace heed
