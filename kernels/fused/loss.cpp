#include "kernels/fused/loss.h"

#include "kernels/map.h"
#include "kernels/matmul.h"
#include "kernels/softmax.h"

namespace heed {

bool MatmulCrossEntropy::is_fused() const {
  if constexpr (kHasCuda) return x.device() == Device::cuda && suits_gpu();
  return false;
}

Device MatmulCrossEntropy::check() const {
  require(x.rank() == 2, "cross-entropy: x must be a matrix, got ", x);
  require_dense("cross-entropy: factors", factors, {x.size(0), 1}, DType::f32, x.device());
  Matmul{.out = d_logits, .a = x, .b = weight.transpose(0, 1)}.check();
  return CrossEntropy{losses, d_logits, targets, classes}.check();
}

void MatmulCrossEntropy::launch_apart() const {
  launch(Matmul{.out = d_logits, .a = x, .b = weight.transpose(0, 1)});
  launch(CrossEntropy{losses, d_logits, targets, classes});
  fill(factors, 1);
}

void MatmulCrossEntropy::cpu() const { launch_apart(); }
Cost MatmulCrossEntropy::cost() const { return Matmul{d_logits, x, weight.transpose(0, 1)}.cost(); }

}  // namespace heed
