#include "kernels/adamw.h"

#include "kernels/cpu.h"

namespace heed {

Device AdamW::check() const {
  const Device device = gradients.device();
  require_dense("adamw: gradients", gradients, {round_up(gradients.count(), kDecayGroup)}, DType::f32,
                device);
  require(guard.check() == device, "adamw: the guard must be on ", device);
  require_dense_like("adamw: master", master, gradients);
  require_activations("adamw: working", working);
  require_dense("adamw: working", working, master.shape(), working.dtype(), device);
  require(working.dtype() != DType::f32 || working.raw() == master.raw(),
          "adamw: fp32 needs no working copy");
  require_dense_like("adamw: first_moment", first_moment, master);
  require_dense_like("adamw: second_moment", second_moment, master);
  require_dense("adamw: decay_flags", decay_flags, {master.count() / kDecayGroup}, DType::u8, device);
  return device;
}

void AdamW::cpu() const {
  auto* gradient = gradients.data<float>();
  const auto& decided = *static_cast<const StepNumbers*>(guard.numbers.raw());
  if (decided.skipped != 0) return gradients.zero();

  const BiasCorrection corrected =
      settings.correction(*static_cast<const UpdateCounters*>(guard.counters.raw()));
  auto* weight = master.data<float>();
  auto* first = first_moment.data<float>();
  auto* second = second_moment.data<float>();
  const auto* flags = decay_flags.data<uint8_t>();
  vector_for(decay_flags.count(), kGrain / kDecayGroup, [&](int64_t begin, int64_t end) {
    StepNumbers step = decided;  // Local copies, which the stores below cannot alias.
    const AdamWSettings rule = settings;
    const BiasCorrection correction = corrected;
    for (int64_t group = begin; group < end; ++group) {
      const bool decays = flags[group] != 0;
      const float rate = rate_of_group(rates, flags[group]);
      if (rate == 0) {
        std::fill_n(gradient + group * kDecayGroup, kDecayGroup, 0.0F);
        continue;
      }
      step.lr = decided.lr * rate;
#pragma omp simd
      for (int64_t i = group * kDecayGroup; i < (group + 1) * kDecayGroup; ++i) {
        rule.update(weight[i], first[i], second[i], gradient[i], decays, step, correction);
        gradient[i] = 0;
      }
    }
  });
}

}  // namespace heed
