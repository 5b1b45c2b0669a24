// A row of blocks shares one matrix, which blockIdx.y names. Each thread takes packs of it in strides.
#include "kernels/gpu/cuda.cuh"
#include "kernels/muon.h"

namespace heed {
namespace {

// No more blocks in a row than threads in a block, so that one block can add up the row's sums at once.
Grid grid_for(const MatrixBatch& batch) {
  constexpr int kPacksOfAThread = 4;
  const int64_t blocks =
      std::min<int64_t>(ceil_div(batch.elements(), kPacksOfAThread * kPack * kThreads), kThreads);
  return {dim3(static_cast<unsigned>(blocks), static_cast<unsigned>(batch.count)), kThreads};
}

// Calls body with a pack's place in the flat buffers, its place in the stack, and the elements left from it.
template <class Body>
HEED_DEVICE void for_own_packs(const MatrixBatch& batch, const Body& body) {
  const int64_t elements = batch.elements(), offset = batch.offsets[blockIdx.y];
  for (int64_t i = thread_index() * kPack; i < elements; i += gridDim.x * kThreads * kPack)
    body(offset + i, blockIdx.y * elements + i, elements - i);
}

__global__ void add_to_momentum(float* squares, float* momentum, const float* gradients,
                                const StepNumbers* step, const __grid_constant__ MatrixBatch batch,
                                float beta) {
  if (step->skipped != 0) return;
  const float factor = step->gradient_factor;
  float sum = 0;
  for_own_packs(batch, [&](int64_t flat, int64_t, int64_t left) {
    Pack mean, gradient;
    load(mean, momentum + flat, left);
    load(gradient, gradients + flat, left);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      mean[i] = MuonMomentum::blend(mean[i], gradient[i] * factor, beta);
      const float direction = MuonMomentum::blend(mean[i], gradient[i] * factor, beta);
      sum += direction * direction;
    }
    store(momentum + flat, mean, left);
  });
  sum = reduce_row(sum, Plus());
  if (threadIdx.x == 0) squares[blockIdx.y * gridDim.x + blockIdx.x] = sum;
}

// The blend is computed again, as in fp16 it would underflow before it is normalised.
template <class T>
__global__ void write_directions(T* directions, const float* squares, const float* momentum,
                                 const float* gradients, const StepNumbers* step,
                                 const __grid_constant__ MatrixBatch batch, float beta) {
  const bool skipped = step->skipped != 0;
  const float factor = step->gradient_factor;
  const float share = !skipped && threadIdx.x < gridDim.x ? squares[blockIdx.y * gridDim.x + threadIdx.x] : 0;
  const float scale = MuonMomentum::inverse_norm(reduce_row(share, Plus()));
  for_own_packs(batch, [&](int64_t flat, int64_t stacked, int64_t left) {
    Pack mean, gradient, direction;
    load(mean, momentum + flat, left);
    load(gradient, gradients + flat, left);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      direction[i] = skipped ? 0 : MuonMomentum::blend(mean[i], gradient[i] * factor, beta) * scale;
    store(directions + stacked, direction, left);
  });
}

template <class T>
__global__ void step_along(float* master, T* working, const T* directions, const StepNumbers* step,
                           const __grid_constant__ MatrixBatch batch, float rate, float decay) {
  if (step->skipped != 0) return;
  const float along = step->lr * rate, shrink = step->lr * decay;
  for_own_packs(batch, [&](int64_t flat, int64_t stacked, int64_t left) {
    Pack weight, direction;
    load(weight, master + flat, left);
    load(direction, directions + stacked, left);
#pragma unroll
    for (int i = 0; i < kPack; ++i) weight[i] -= along * direction[i] + shrink * weight[i];
    store(master + flat, weight, left);
    if constexpr (sizeof(T) == 2) store(working + flat, weight, left);
  });
}

}  // namespace

void MuonMomentum::cuda() const {
  const Grid grid = grid_for(batch);
  const Tensor squares = Tensor::empty({batch.count, grid.blocks.x}, DType::f32, Device::cuda);
  const auto* step = static_cast<const StepNumbers*>(guard.numbers.raw());
  start("muon's momentum", add_to_momentum, grid, squares.data<float>(), momentum.data<float>(),
        gradients.data<float>(), step, batch, beta);
  with_float(directions.dtype(), [&]<class T>(T) {
    start("muon's directions", write_directions<T>, grid, directions.data<T>(), squares.data<float>(),
          momentum.data<float>(), gradients.data<float>(), step, batch, beta);
  });
}

void MuonUpdate::cuda() const {
  with_float(working.dtype(), [&]<class T>(T) {
    start("muon's update", step_along<T>, grid_for(batch), master.data<float>(), working.data<T>(),
          directions.data<T>(), static_cast<const StepNumbers*>(guard.numbers.raw()), batch, rate, decay);
  });
}

}  // namespace heed
