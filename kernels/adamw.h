// Gradient clipping and AdamW over flat buffers. One launch takes the gradient's norm and decides what the
// step will do; a second updates. Neither waits for the host, so both can be part of a CUDA graph.
#pragma once

#include <cmath>

#include "kernels/launch.h"

namespace heed {

inline constexpr int64_t kDecayGroup = 128;  // elements to one weight-decay flag

// What lasts from step to step besides the moments. Checkpoints store it as four int64.
struct UpdateCounters {
  int64_t updates;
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
  // The update's decisions:
  float loss, counted, grad_norm, skipped, diverged;
  float gradient_factor, first_correction, second_correction;
};

struct AdamWSettings {
  float beta1 = 0.9F;
  float beta2 = 0.99F;
  float epsilon = 1e-8F;
  float weight_decay = 0;
  float clip = 0;           // the largest gradient norm; 0 for any
  bool scale_loss = false;  // for fp16: an overflow skips the step and halves the scale, and is no divergence

  HEED_HOST_DEVICE void decide(StepNumbers& step, UpdateCounters& counters, double squares) const {
    constexpr int kStepsToDouble = 1000;
    constexpr int kLargestExponent = 16;
    const float divisor = fmaxf(step.count, 1);
    step.loss = step.loss_sum / divisor;
    step.counted = step.count;
    step.loss_sum = step.count = 0;
    step.grad_norm = static_cast<float>(sqrt(squares) / divisor / step.loss_scale);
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
    if (overflowed) return;
    const auto updates = static_cast<double>(++counters.updates);
    step.first_correction = static_cast<float>(1 / (1 - pow(static_cast<double>(beta1), updates)));
    step.second_correction = static_cast<float>(1 / (1 - pow(static_cast<double>(beta2), updates)));
  }

  HEED_HOST_DEVICE void update(float& weight, float& first, float& second, float gradient, bool decays,
                               const StepNumbers& step) const {
    gradient *= step.gradient_factor;
    first = beta1 * first + (1 - beta1) * gradient;
    second = beta2 * second + (1 - beta2) * gradient * gradient;
    const float direction =
        first * step.first_correction / (sqrtf(second * step.second_correction) + epsilon);
    weight -= step.lr * (direction + (decays ? weight_decay : 0) * weight);
  }
};

struct AdamW {
  // A sharded optimizer decides once, from any `gradients` that have the whole's norm, then updates each
  // slice.
  enum class Stage : uint8_t { both, decide, update };

  Tensor master;                       // fp32 [a multiple of kDecayGroup]
  Tensor working;                      // gets the new weights in its own dtype, unless it is `master`
  Tensor first_moment, second_moment;  // fp32
  Tensor gradients;                    // fp32; cleared for the next step
  Tensor counters;                     // an UpdateCounters
  Tensor numbers;                      // a StepNumbers
  Tensor decay_flags;                  // uint8
  AdamWSettings settings;
  Stage stage = Stage::both;

  static constexpr int64_t kCounters = sizeof(UpdateCounters) / sizeof(int64_t);
  static constexpr int64_t kNumbers = sizeof(StepNumbers) / sizeof(float);

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const {
    return {.bytes = traffic({master, master, first_moment, first_moment, second_moment, second_moment,
                              gradients, gradients, working.raw() != master.raw() ? working : Tensor()})};
  }
};

}  // namespace heed
