#include "kernels/adamw.h"
#include "kernels/gpu/cuda.cuh"

namespace heed {
namespace {

constexpr int kNormBlocks = 1024;

struct NormScratch {
  unsigned finished_blocks;
  float squares[kNormBlocks];
};

// Each block sums its share. The last to finish adds the shares up, in a fixed order, and decides.
__global__ void measure(StepNumbers* step, UpdateCounters* counters, NormScratch* scratch,
                        const float4* gradients, int64_t quads, AdamWSettings settings) {
  float sum = 0;
#pragma unroll 4
  for (int64_t i = thread_index(); i < quads; i += gridDim.x * blockDim.x) {
    const float4 g = gradients[i];
    sum += g.x * g.x + g.y * g.y + g.z * g.z + g.w * g.w;
  }
  sum = reduce_row(sum, Plus());
  bool is_last = false;
  if (threadIdx.x == 0) {
    scratch->squares[blockIdx.x] = sum;
    __threadfence();  // The share must be visible before the count says that it is there.
    is_last = atomicAdd(&scratch->finished_blocks, 1) == gridDim.x - 1;
    __threadfence();
  }
  if (!__syncthreads_or(is_last)) return;
  sum = 0;
  for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) sum += __ldcg(&scratch->squares[i]);
  sum = reduce_row(sum, Plus());
  if (threadIdx.x == 0) settings.decide(*step, *counters, sum);
}

// A thread owns four elements, so that each of a warp's accesses is to consecutive bytes.
template <class T>
__global__ void update(float4* master, T* working, float4* first_moment, float4* second_moment,
                       float4* gradients, const StepNumbers* numbers, const uint8_t* decay_flags,
                       int64_t quads, AdamWSettings settings) {
  const int64_t i = thread_index();
  if (i >= quads) return;
  const StepNumbers step = *numbers;
  const bool decays = decay_flags[i * 4 / kDecayGroup] != 0;
  const float4 g = gradients[i];
  float4 w = master[i], m = first_moment[i], v = second_moment[i];
  if (step.skipped != 0) {
    gradients[i] = {};
    return;
  }
  settings.update(w.x, m.x, v.x, g.x, decays, step);
  settings.update(w.y, m.y, v.y, g.y, decays, step);
  settings.update(w.z, m.z, v.z, g.z, decays, step);
  settings.update(w.w, m.w, v.w, g.w, decays, step);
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
  auto* step = static_cast<StepNumbers*>(numbers.raw());
  if (stage != Stage::update) {
    const Tensor scratch = Tensor::zeros({sizeof(NormScratch)}, DType::u8, Device::cuda);
    const auto blocks = static_cast<unsigned>(std::clamp<int64_t>(quads / (4 * kThreads), 1, kNormBlocks));
    start("gradient norm", measure, {blocks, kThreads}, step, static_cast<UpdateCounters*>(counters.raw()),
          static_cast<NormScratch*>(scratch.raw()), as_quads(gradients), quads, settings);
  }
  if (stage == Stage::decide) return;
  with_float(working.dtype(), [&]<class T>(T) {
    start("adamw", update<T>, grid_of(quads), as_quads(master), working.data<T>(), as_quads(first_moment),
          as_quads(second_moment), as_quads(gradients), step, decay_flags.data<uint8_t>(), quads, settings);
  });
}

}  // namespace heed
