#include "kernels/average.h"
#include "kernels/gpu/cuda.cuh"

namespace heed {
namespace {

__global__ void move_average(float4* average, const float4* weights, const StepNumbers* step,
                             const UpdateCounters* counters, int64_t quads, float log_decay) {
  const int64_t i = thread_index();
  if (i >= quads) return;
  const float4 mean = average[i], weight = weights[i];
  const float part = MovingAverage::share(*step, *counters, log_decay);
  const auto moved = [part](float from, float to) { return from + part * (to - from); };
  average[i] = {moved(mean.x, weight.x), moved(mean.y, weight.y), moved(mean.z, weight.z),
                moved(mean.w, weight.w)};
}

}  // namespace

void MovingAverage::cuda() const {
  const int64_t quads = average.count() / 4;
  start("moving average", move_average, grid_of(quads), static_cast<float4*>(average.raw()),
        static_cast<const float4*>(weights.raw()), static_cast<const StepNumbers*>(guard.numbers.raw()),
        static_cast<const UpdateCounters*>(guard.counters.raw()), quads, log_decay);
}

}  // namespace heed
