#include "kernels/fused/fused.h"

#include "kernels/fused/shapes.h"
#include "kernels/gpu/absent.h"
#include "kernels/map.h"
#include "kernels/softmax.h"

namespace heed {
namespace {

// Undefined in forward.
template <class Next>
Tensor d_out_of(const Next& next) {
  if constexpr (requires { next.d_out; }) return next.d_out;
  return {};
}

}  // namespace

template <class First, class Next>
Device MatmulThen<First, Next>::check() const {
  matmul.check();
  const Tensor read = d_out_of(next) ? d_out_of(next) : next.x;
  require(read.raw() == matmul.out.raw() && !matmul.accumulate,
          "a fused activation must read a matmul that overwrites its result");
  require_dense_like("a fused activation's matmul", matmul.out, read);
  return next.check();
}

// The matmul's result reaches memory once in forward, and never in backward.
template <class First, class Next>
Cost MatmulThen<First, Next>::cost() const {
  Cost both = matmul.cost();
  both.bytes += next.cost().bytes - (d_out_of(next) ? 2 : 1) * traffic({matmul.out});
  return both;
}

template struct MatmulThen<Matmul, Activate>;
template struct MatmulThen<Matmul, ActivateBackward>;
template struct MatmulThen<Fp8Matmul, Quantize>;

bool MatmulActivateBackward::is_fused() const {
  if (next.x.device() == Device::cpu) return false;
  if (plans_for_absent_gpu())
    return fused::suits_epilogue(next.x, next.kind) &&
           fused::keeps_busy(absent_gpu(), next.x.size(0), matmul.b.size(1));
  if constexpr (kHasCuda) return suits_gpu();
  return false;
}

bool MatmulCrossEntropy::is_fused() const {
  if (x.device() == Device::cpu) return false;
  if (plans_for_absent_gpu())
    return x.dtype() == DType::bf16 && fused::keeps_busy(absent_gpu(), x.size(0), weight.size(0));
  if constexpr (kHasCuda) return suits_gpu();
  return false;
}

Device MatmulCrossEntropy::check() const {
  require(x.rank() == 2, "cross-entropy: x must be a matrix, got ", x);
  require_dense("cross-entropy: factors", factors, {x.size(0), 1}, DType::f32, x.device());
  logits().check();
  return CrossEntropy{losses, d_logits, targets, classes, /*gradient=*/true, cap}.check();
}

void MatmulCrossEntropy::launch_apart() const {
  launch(logits());
  launch(CrossEntropy{losses, d_logits, targets, classes, /*gradient=*/true, cap});
  fill(factors, 1);
}

}  // namespace heed
