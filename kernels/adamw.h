// AdamW (Loshchilov and Hutter, 2019) on flat buffers, in one pass over memory.
#pragma once

#include <array>
#include <cmath>

#include "kernels/step_guard.h"

namespace heed {

inline constexpr int64_t kDecayGroup = 128;  // elements to one weight-decay flag

// A multiple of the learning rate for each value of a flag. At 0 a group only has its gradients cleared.
using GroupRates = std::array<float, 4>;
inline constexpr GroupRates kFullRates = {1, 1, 1, 1};

HEED_HOST_DEVICE float rate_of_group(const GroupRates& rates, uint8_t flag) {
  return flag == 0 ? rates[0] : flag == 1 ? rates[1] : flag == 2 ? rates[2] : rates[3];
}

struct BiasCorrection {
  float first, second;
};

struct AdamWSettings {
  float beta1 = 0.9F;
  float beta2 = 0.99F;
  float epsilon = 1e-8F;
  float weight_decay = 0;

  HEED_HOST_DEVICE BiasCorrection correction(const UpdateCounters& counters) const {
    const auto updates = static_cast<double>(counters.updates);
    return {static_cast<float>(1 / (1 - std::pow(static_cast<double>(beta1), updates))),
            static_cast<float>(1 / (1 - std::pow(static_cast<double>(beta2), updates)))};
  }

  HEED_HOST_DEVICE void update(float& weight, float& first, float& second, float gradient, bool decays,
                               const StepNumbers& step, BiasCorrection correction) const {
    gradient *= step.gradient_factor;
    first = beta1 * first + (1 - beta1) * gradient;
    second = beta2 * second + (1 - beta2) * gradient * gradient;
    const float direction = first * correction.first / (sqrtf(second * correction.second) + epsilon);
    weight -= step.lr * (direction + (decays ? weight_decay : 0) * weight);
  }
};

struct AdamW {
  Tensor master;                       // fp32 [a multiple of kDecayGroup]
  Tensor working;                      // gets the new weights in its own dtype, unless it is `master`
  Tensor first_moment, second_moment;  // fp32
  Tensor gradients;                    // fp32; cleared for the next step
  Tensor decay_flags;                  // uint8: any but 0 takes weight decay
  StepGuard guard;                     // which has decided
  AdamWSettings settings;
  GroupRates rates = kFullRates;

  Device check() const;
  Cost cost() const {
    return {.bytes = 2 * traffic({master, first_moment, second_moment, gradients}) +
                     (working.raw() != master.raw() ? traffic({working}) : 0)};
  }
  void cpu() const;
  void cuda() const;
};

}  // namespace heed
