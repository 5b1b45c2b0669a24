#include "kernels/average.h"

#include "kernels/cpu.h"

namespace heed {

Device MovingAverage::check() const {
  const Device device = guard.check();
  require_dense("moving average: weights", weights, {round_up(weights.count(), 4)}, DType::f32, device);
  require_dense_like("moving average: average", average, weights);
  return device;
}

void MovingAverage::cpu() const {
  const float part = share(*static_cast<const StepNumbers*>(guard.numbers.raw()),
                           *static_cast<const UpdateCounters*>(guard.counters.raw()), log_decay);
  auto* mean = average.data<float>();
  const auto* weight = weights.data<float>();
  vector_for(average.count(), kGrain, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) mean[i] += part * (weight[i] - mean[i]);
  });
}

}  // namespace heed
