#include "kernels/step_guard.h"

#include <numeric>
#include <vector>

#include "kernels/cpu.h"

namespace heed {

Tensor StepGuard::number(float StepNumbers::*member) const {
  const StepNumbers layout = {};
  const auto offset =
      reinterpret_cast<const char*>(&(layout.*member)) - reinterpret_cast<const char*>(&layout);
  return numbers.select(0, offset / size_of(DType::f32));
}

Device StepGuard::check() const {
  const Device device = gradients.device();
  require_dense("step guard: gradients", gradients, {round_up(gradients.count(), 4)}, DType::f32, device);
  require_dense("step guard: counters", counters, {kCounters}, DType::i64, device);
  require_dense("step guard: numbers", numbers, {kNumbers}, DType::f32, device);
  return device;
}

void StepGuard::cpu() const {
  const auto* values = gradients.data<float>();
  std::vector<double> squares(ceil_div(gradients.count(), kGrain));
  vector_for(gradients.count(), kGrain, [&](int64_t begin, int64_t end) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = begin; i < end; ++i) sum += values[i] * values[i];
    squares[begin / kGrain] = sum;
  });
  rule.apply(*static_cast<StepNumbers*>(numbers.raw()), *static_cast<UpdateCounters*>(counters.raw()),
             std::accumulate(squares.begin(), squares.end(), 0.0));
}

}  // namespace heed
