// Starts scans on the GPU, as their plan says.
#include "kernels/attention/gpu.h"
#include "kernels/attention/lightning/segment.cuh"

namespace heed {
namespace {

// Turns what each segment added into the state after it. A thread owns one element of a sequence's state.
__global__ void carry_states(const __grid_constant__ ScanWork work, int size) {
  const int element = blockIdx.y * kThreads + threadIdx.x;
  if (element >= size) return;
  const int64_t first = int64_t{blockIdx.x} * (work.segments - 1);
  float* state = work.states + first * work.planes * size + element;
  float near = state[0], far = work.planes > 1 ? state[size] : 0;
  for (int segment = 1; segment < work.segments - 1; ++segment) {
    const float loss = work.losses[first + segment];
    state += work.planes * size;
    if (work.planes > 1) {
      far += work.segment_length * near;
      state[size] = far = (far - loss * far) + state[size];
    }
    state[0] = near = (near - loss * near) + state[0];
  }
}

void start_alike(const Scan* scans, int count, const ScanSizes& sizes) {
  const ScanPlan plan = plan_scans(sizes, count);
  const int64_t sequences = sizes.sequences * count;
  ScanWork work = {.count = count,
                   .parts = plan.parts,
                   .segments = plan.segments,
                   .segment_length = plan.segment_length,
                   .stages = plan.stages,
                   .planes = sizes.by_distance ? 2 : 1};
  for (int i = 0; i < count; ++i) work.scans[i] = ScanProblem(scans[i]);
  const auto scan_segments = [&](int segments, bool is_summing) {
    const dim3 blocks(block_count(sequences * plan.parts), segments);
    work.is_summing = is_summing;
    if (plan.tile == ScanPlan::kPlain) return start_plain_scans(work, blocks);
    if (plan.tile == ScanPlan::kHopper) return start_hopper_scans(scans, work, blocks, plan);
    start_portable_scans(work, blocks, plan);
  };
  if (plan.segments == 1) return scan_segments(1, false);

  const auto size = static_cast<int>(sizes.depth * sizes.width);
  const Tensor losses = Tensor::empty({sequences, plan.segments - 1}, DType::f32, Device::cuda);
  const Tensor states = Tensor::empty({losses.count(), work.planes, size}, DType::f32, Device::cuda);
  work.losses = losses.data<float>();
  work.states = states.data<float>();
  scan_segments(plan.segments - 1, true);
  const dim3 blocks(block_count(sequences), block_count(ceil_div(size, kThreads)));
  if (plan.segments > 2) start("lightning's carry", carry_states, {blocks, kThreads}, work, size);
  scan_segments(plan.segments, false);
}

}  // namespace

void Scans::cuda() const {
  for (size_t first = 0; first < all.size();) {
    const ScanSizes sizes = sizes_of(all[first]);
    int count = 1;
    while (count < ScanWork::kMostScans && first + count < all.size() &&
           sizes_of(all[first + count]) == sizes)
      ++count;
    if (sizes.sequences > 0) start_alike(&all[first], count, sizes);
    first += count;
  }
}

}  // namespace heed
