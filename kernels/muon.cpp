#include "kernels/muon.h"

#include <utility>

#include "kernels/cpu.h"
#include "kernels/map.h"
#include "kernels/matmul.h"

namespace heed {
namespace {

Device check_batch(const MatrixBatch& batch, const Tensor& directions, const Tensor& flat,
                   const StepGuard& guard) {
  const Device device = guard.check();
  require_activations("muon: directions", directions);
  require_dense("muon: directions", directions, batch.shape(), directions.dtype(), device);
  require_dense("muon: a flat buffer", flat, {flat.count()}, DType::f32, device);
  for (int i = 0; i < batch.count; ++i) {
    require(batch.offsets.at(i) >= 0 && batch.offsets[i] + batch.elements() <= flat.count(),
            "muon: the matrix at ", batch.offsets[i], " does not lie within ", flat);
  }
  return device;
}

}  // namespace

Device MuonMomentum::check() const {
  require_dense_like("muon: gradients", gradients, momentum);
  return check_batch(batch, directions, momentum, guard);
}

void MuonMomentum::cpu() const {
  const auto& step = *static_cast<const StepNumbers*>(guard.numbers.raw());
  if (step.skipped != 0) return directions.zero();
  auto* all_directions = directions.data<float>();
  auto* all_means = momentum.data<float>();
  const auto* all_gradients = gradients.data<float>();
  vector_for(batch.count, 1, [&](int64_t matrix, int64_t) {
    const int64_t elements = batch.elements();
    const float factor = step.gradient_factor, kept = beta;  // Copies, which the stores cannot alias.
    float* direction = all_directions + matrix * elements;
    float* mean = all_means + batch.offsets[matrix];
    const float* gradient = all_gradients + batch.offsets[matrix];
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < elements; ++i) {
      mean[i] = blend(mean[i], gradient[i] * factor, kept);
      direction[i] = blend(mean[i], gradient[i] * factor, kept);
      squares += direction[i] * direction[i];
    }
    const float scale = inverse_norm(static_cast<float>(squares));
    for (int64_t i = 0; i < elements; ++i) direction[i] *= scale;
  });
}

// X becomes (a + bG + cG²)X, where G = XXᵀ. A tall X takes the transposed form, whose G is smaller.
Tensor orthogonalize(Tensor stack) {
  constexpr int kIterations = 5;
  constexpr float kA = 3.4445F, kB = -4.7750F, kC = 2.0315F;
  const bool is_tall = stack.size(1) > stack.size(2);
  const int64_t side = stack.size(is_tall ? 2 : 1);
  const Tensor gram = Tensor::empty({stack.size(0), side, side}, stack.dtype(), stack.device());
  const Tensor polynomial = empty_like(gram);
  const Tensor diagonal = Tensor::borrow(polynomial.raw(), {stack.size(0), side}, {side * side, side + 1},
                                         stack.dtype(), stack.device());
  Tensor next = empty_like(stack);
  for (int i = 0; i < kIterations; ++i) {
    const Tensor transposed = stack.transpose(1, 2);
    launch(is_tall ? Matmul{gram, transposed, stack} : Matmul{gram, stack, transposed});
    launch(MatmulAdd{{polynomial, gram, gram}, kC, gram, kB});
    launch(Map{.op = MapOp::affine, .out = diagonal, .a = diagonal, .shift = kA});
    launch(is_tall ? Matmul{next, stack, polynomial} : Matmul{next, polynomial, stack});
    std::swap(stack, next);
  }
  return stack;
}

Device MuonUpdate::check() const {
  require_dense("muon: working", working, master.shape(), directions.dtype(), master.device());
  require(working.dtype() != DType::f32 || working.raw() == master.raw(), "muon: fp32 needs no working copy");
  return check_batch(batch, directions, master, guard);
}

void MuonUpdate::cpu() const {
  const auto& step = *static_cast<const StepNumbers*>(guard.numbers.raw());
  if (step.skipped != 0) return;
  auto* weights = master.data<float>();
  const auto* all_directions = directions.data<float>();
  vector_for(batch.count, 1, [&](int64_t matrix, int64_t) {
    const int64_t elements = batch.elements();
    const float along = step.lr * rate, shrink = step.lr * decay;
    float* weight = weights + batch.offsets[matrix];
    const float* direction = all_directions + matrix * elements;
    for (int64_t i = 0; i < elements; ++i) weight[i] -= along * direction[i] + shrink * weight[i];
  });
}

}  // namespace heed
