#include "kernels/fused/activation.h"

namespace heed {
namespace {

template <class Kernel>
Device checked(const Kernel& k, const Tensor& read) {
  k.product.check();
  require(read.raw() == k.product.out.raw() && !k.product.accumulate,
          "a fused activation must read a product that overwrites its result");
  require_dense_like("a fused activation's product", k.product.out, read);
  return k.next.check();
}

}  // namespace

Device MatmulActivate::check() const { return checked(*this, next.x); }
void MatmulActivate::cpu() const { launch_apart(*this); }

Device MatmulActivateBackward::check() const { return checked(*this, next.d_out); }
void MatmulActivateBackward::cpu() const { launch_apart(*this); }

Device Fp8MatmulQuantize::check() const { return checked(*this, next.d_out ? next.d_out : next.x); }
void Fp8MatmulQuantize::cpu() const { launch_apart(*this); }

}  // namespace heed
