// Between backward and any optimizer: takes the gradient's norm, works out the clipping, adjusts fp16's
// loss scale and notices divergence. It decides on the device, so that a CUDA graph can hold the step.
#pragma once

#include <cmath>

#include "kernels/launch.h"

namespace heed {

// What lasts from step to step. Checkpoints store it as four int64.
struct UpdateCounters {
  int64_t updates;  // the present one included, and skipped ones not
  int64_t loss_scale_exponent;
  int64_t clean_steps;  // since the loss scale last changed
  int64_t diverged;     // once set, no step updates anything
};

// A step's numbers, stored as floats. The passes add to the first two and read the third; the host sets `lr`.
struct StepNumbers {
  float loss_sum;
  float count;
  float loss_scale;  // the gradients are those of loss_sum × loss_scale
  float lr;
  float squares;  // of the gradients that were measured before the deciding launch
  // The guard's decisions:
  float loss, counted, grad_norm, skipped, diverged;
  float gradient_factor;  // turns what the buffer holds into the clipped gradient of the mean loss
};

struct GuardRule {
  float clip = 0;           // the largest gradient norm; 0 for any
  bool scale_loss = false;  // for fp16: an overflow skips the step and halves the scale, and is no divergence
  bool decides = true;      // if not, the launch only measures a part of the gradient

  HEED_HOST_DEVICE void apply(StepNumbers& step, UpdateCounters& counters, double squares) const {
    constexpr int kStepsToDouble = 1000;
    constexpr int kLargestExponent = 16;
    squares += step.squares;
    step.squares = decides ? 0 : static_cast<float>(squares);
    if (!decides) return;

    const float divisor = fmaxf(step.count, 1);
    step.loss = step.loss_sum / divisor;
    step.counted = step.count;
    step.loss_sum = step.count = 0;
    step.grad_norm = static_cast<float>(std::sqrt(squares) / divisor / step.loss_scale);
    const float clipping = clip > 0 ? fminf(1, clip / (step.grad_norm + 1e-6F)) : 1;
    step.gradient_factor = clipping / divisor / step.loss_scale;

    const bool overflowed = !std::isfinite(step.grad_norm);
    const bool can_rescale = scale_loss && counters.loss_scale_exponent > -kLargestExponent;
    if (!std::isfinite(step.loss) || (overflowed && !can_rescale)) counters.diverged = 1;
    step.diverged = static_cast<float>(counters.diverged);
    step.skipped = overflowed || counters.diverged != 0 ? 1 : 0;
    if (counters.diverged != 0) return;

    if (overflowed) {
      --counters.loss_scale_exponent;
      counters.clean_steps = 0;
    } else if (scale_loss && ++counters.clean_steps == kStepsToDouble) {
      if (counters.loss_scale_exponent < kLargestExponent) ++counters.loss_scale_exponent;
      counters.clean_steps = 0;
    }
    step.loss_scale = ldexpf(1, static_cast<int>(counters.loss_scale_exponent));
    if (!overflowed) ++counters.updates;
  }
};

struct StepGuard {
  static constexpr int64_t kCounters = sizeof(UpdateCounters) / sizeof(int64_t);
  static constexpr int64_t kNumbers = sizeof(StepNumbers) / sizeof(float);

  Tensor counters;   // an UpdateCounters
  Tensor numbers;    // a StepNumbers
  Tensor gradients;  // fp32 [a multiple of 4]
  GuardRule rule;

  Tensor number(float StepNumbers::*member) const;  // a scalar view

  Device check() const;
  Cost cost() const { return {.bytes = traffic({gradients})}; }
  void cpu() const;
  void cuda() const;
};

}  // namespace heed
