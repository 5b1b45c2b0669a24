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

// The matmul's result reaches memory once in forward, and never in backward.
template <class Kernel>
Cost fused_cost(const Kernel& k, bool is_backward) {
  Cost cost = k.product.cost();
  cost.bytes += k.next.cost().bytes - (is_backward ? 2 : 1) * traffic({k.product.out});
  return cost;
}

}  // namespace

Device MatmulActivate::check() const { return checked(*this, next.x); }
void MatmulActivate::cpu() const { launch_apart(*this); }
Cost MatmulActivate::cost() const { return fused_cost(*this, false); }

Device MatmulActivateBackward::check() const { return checked(*this, next.d_out); }
void MatmulActivateBackward::cpu() const { launch_apart(*this); }
Cost MatmulActivateBackward::cost() const { return fused_cost(*this, true); }

Device Fp8MatmulQuantize::check() const { return checked(*this, next.d_out ? next.d_out : next.x); }
void Fp8MatmulQuantize::cpu() const { launch_apart(*this); }
Cost Fp8MatmulQuantize::cost() const { return fused_cost(*this, static_cast<bool>(next.d_out)); }

}  // namespace heed
