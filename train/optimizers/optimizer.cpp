#include "train/optimizers/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/map.h"

namespace heed {

void PlainOptimizer::update(const FlatSlice& slice, const StepGuard& guard) const {
  const Tensor skipped = guard.number(&StepNumbers::skipped), taken = affine(skipped, -1, 1);
  const Tensor count = cast(guard.counters.select(0, 0), DType::f32);
  for (const Parameter* parameter : slice.parameters) {
    const auto part = [&](const Tensor& buffer) {
      return buffer.slice(0, parameter->offset - slice.offset, parameter->end() - slice.offset)
          .view(parameter->shape);
    };
    ParameterStep step = {
        *parameter, map(MapOp::multiply, part(slice.gradients), guard.number(&StepNumbers::gradient_factor)),
        affine(guard.number(&StepNumbers::lr), slice.rate_of(parameter->role)), count, part(slice.master)};
    for (const Tensor& buffer : slice.state) step.state.emplace_back(part(buffer));
    apply(step);

    // A skipped step's results may be NaN, so they are selected and not weighted. All are read before any is
    // stored, as a result may be an old value of another buffer.
    std::vector<std::pair<Tensor, Tensor>> results = {
        {part(slice.master), map(MapOp::select, step.weight.value, taken)}};
    for (size_t i = 0; i < slice.state.size(); ++i)
      results.emplace_back(part(slice.state[i]), map(MapOp::select, step.state.at(i).value, taken));
    for (const auto& [stored, result] : results)
      launch(Map{.op = MapOp::multiply_add, .out = stored, .a = stored, .b = skipped, .c = result});
  }
  if (slice.working.dtype() != DType::f32) copy(slice.working, slice.master);
  slice.gradients.zero();
}

double learning_rate(const OptimizerConfig& optimizer, int64_t step, int64_t steps) {
  const auto ratio = [](int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  if (step <= optimizer.warmup) return optimizer.lr * ratio(step, optimizer.warmup);
  // The first step after the warm-up has the full rate, and the last one has min_lr.
  const double progress =
      std::min(1.0, ratio(step - optimizer.warmup - 1, std::max<int64_t>(steps - optimizer.warmup - 1, 1)));
  double height = 1;
  if (optimizer.schedule == Schedule::cosine) height = (1 + std::cos(std::numbers::pi * progress)) / 2;
  if (optimizer.schedule == Schedule::linear) height = 1 - progress;
  if (optimizer.schedule == Schedule::wsd) height = std::min(1.0, (1 - progress) / optimizer.decay_share);
  return std::lerp(optimizer.min_lr, optimizer.lr, height);
}

}  // namespace heed
