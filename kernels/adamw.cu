#include "kernels/adamw.h"
#include "kernels/gpu/cuda.cuh"

namespace heed {
namespace {

// A launch of its own, as most GPUs are far too slow at doubles for every thread to do it.
__global__ void correct(BiasCorrection* out, const UpdateCounters* counters, AdamWSettings settings) {
  *out = settings.correction(*counters);
}

// A thread owns four elements, so that each of a warp's accesses is to consecutive bytes.
template <class T, bool kHasRates>
__global__ void update(float4* master, T* working, float4* first_moment, float4* second_moment,
                       float4* gradients, const StepNumbers* numbers, const BiasCorrection* corrected,
                       const uint8_t* decay_flags, int64_t quads, AdamWSettings settings, GroupRates rates) {
  const int64_t i = thread_index();
  if (i >= quads) return;
  StepNumbers step = *numbers;
  if constexpr (kHasRates) {
    const float rate = rate_of_group(rates, decay_flags[i * 4 / kDecayGroup]);
    if (rate == 0) {
      gradients[i] = {};
      return;
    }
    step.lr *= rate;
  }
  const BiasCorrection correction = *corrected;
  const bool decays = decay_flags[i * 4 / kDecayGroup] != 0;
  const float4 g = gradients[i];
  float4 w = master[i], m = first_moment[i], v = second_moment[i];
  if (step.skipped != 0) {
    gradients[i] = {};
    return;
  }
  settings.update(w.x, m.x, v.x, g.x, decays, step, correction);
  settings.update(w.y, m.y, v.y, g.y, decays, step, correction);
  settings.update(w.z, m.z, v.z, g.z, decays, step, correction);
  settings.update(w.w, m.w, v.w, g.w, decays, step, correction);
  master[i] = w, first_moment[i] = m, second_moment[i] = v;
  gradients[i] = {};  // Only now: a store to a line that is still being loaded stalls the cache.
  if constexpr (sizeof(T) == 2) {
    const auto pair = [](float low, float high) { return T(low).bits | uint32_t{T(high).bits} << 16; };
    reinterpret_cast<uint2*>(working)[i] = {pair(w.x, w.y), pair(w.z, w.w)};
  }
}

}  // namespace

void AdamW::cuda() const {
  const auto as_quads = [](const Tensor& x) { return static_cast<float4*>(x.raw()); };
  const int64_t quads = gradients.count() / 4;
  const Tensor scratch = Tensor::empty({sizeof(BiasCorrection)}, DType::u8, Device::cuda);
  auto* correction = static_cast<BiasCorrection*>(scratch.raw());
  start("adamw's bias correction", correct, {1, 1}, correction,
        static_cast<const UpdateCounters*>(guard.counters.raw()), settings);
  with_float(working.dtype(), [&]<class T>(T) {
    start("adamw", rates == kFullRates ? update<T, false> : update<T, true>, grid_of(quads), as_quads(master),
          working.data<T>(), as_quads(first_moment), as_quads(second_moment), as_quads(gradients),
          static_cast<const StepNumbers*>(guard.numbers.raw()), correction, decay_flags.data<uint8_t>(),
          quads, settings, rates);
  });
}

}  // namespace heed
