// An exponential moving average (EMA) of the weights after each update. Like Adam's moments it is corrected
// for its start, so the weights from before the first update have no part in it.
#pragma once

#include "kernels/step_guard.h"

namespace heed {

struct MovingAverage {
  Tensor average;   // fp32 [a multiple of 4]
  Tensor weights;   // likewise
  StepGuard guard;  // which has decided
  float log_decay;  // fp32 would keep few digits of 1 - decay

  // How far the average moves towards the weights. Until a step is not skipped, it is the weights.
  HEED_HOST_DEVICE static float share(const StepNumbers& step, const UpdateCounters& counters,
                                      float log_decay) {
    if (counters.updates <= 1) return 1;
    return step.skipped != 0 ? 0
                             : expm1f(log_decay) / expm1f(log_decay * static_cast<float>(counters.updates));
  }

  Device check() const;
  Cost cost() const { return {.bytes = traffic({average, average, weights})}; }
  void cpu() const;
  void cuda() const;
};

}  // namespace heed
