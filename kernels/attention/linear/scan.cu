// Starts scans on the GPU, as their plan says.
#include "kernels/attention/linear/segment.cuh"

namespace heed::lightning {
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

}  // namespace

void start_scans(const ScanGroup& group, const ScanPlan& plan) {
  const ScanSizes& sizes = group.sizes;
  const int64_t sequences = sizes.sequences * group.count;
  if (sequences == 0) return;
  ScanWork work = {.count = group.count,
                   .parts = plan.parts,
                   .segments = plan.segments,
                   .segment_length = plan.segment_length,
                   .stages = plan.stages,
                   .planes = sizes.planes()};
  for (int i = 0; i < group.count; ++i) work.scans[i] = ScanProblem(group.scans[i]);
  const auto scan_segments = [&](int segments, bool is_summing) {
    const dim3 blocks(block_count(sequences * plan.parts), segments);
    work.is_summing = is_summing;
    if (plan.kernel == ScanKernel::plain) return start_plain_scans(work, blocks);
    if (plan.kernel == ScanKernel::split) return start_split_scans(work, blocks, plan);
    if (plan.kernel == ScanKernel::hopper) return start_hopper_scans(group.scans, work, blocks, plan);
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

void Scans::cuda() const {
  for (const ScanGroup& group : groups_of(*this)) kTiers.forward(group);
}

}  // namespace heed::lightning
