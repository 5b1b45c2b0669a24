#include "kernels/gpu/cuda.cuh"
#include "kernels/step_guard.h"

namespace heed {
namespace {

constexpr int kNormBlocks = 1024;

struct NormScratch {
  unsigned finished_blocks;
  float squares[kNormBlocks];
};

// Each block sums its share. The last to finish adds the shares up, in a fixed order, and decides.
__global__ void measure(StepNumbers* step, UpdateCounters* counters, NormScratch* scratch,
                        const float4* gradients, int64_t quads, GuardRule rule) {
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
  if (threadIdx.x == 0) rule.apply(*step, *counters, sum);
}

}  // namespace

void StepGuard::cuda() const {
  const int64_t quads = gradients.count() / 4;
  const Tensor scratch = Tensor::zeros({sizeof(NormScratch)}, DType::u8, Device::cuda);
  const auto blocks = static_cast<unsigned>(std::clamp<int64_t>(quads / (4 * kThreads), 1, kNormBlocks));
  start("gradient norm", measure, {blocks, kThreads}, static_cast<StepNumbers*>(numbers.raw()),
        static_cast<UpdateCounters*>(counters.raw()), static_cast<NormScratch*>(scratch.raw()),
        static_cast<const float4*>(gradients.raw()), quads, rule);
}

}  // namespace heed
