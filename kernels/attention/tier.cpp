#include "kernels/attention/tier.h"

#include "kernels/attention/gpu.h"

namespace heed {

TierTarget TierTarget::current() {
  TierTarget target = {.gpu = gpu_info(), .first = requested_kernel()};
  if constexpr (kHasCuda) {
    target.gpu.arch = usable_arch();
    target.has_hopper = runs_hopper();
  }
  for (const char* cap : {"HEED_MAX_SHARED_MEMORY", "HEED_MAX_ARCH"}) {
    if (environment_number(cap, 0) != 0) target.cap = cap;
  }
  return target;
}

std::string TierTarget::tensor_core_refusal(DType dtype) const {
  if (dtype == DType::f32) return "tensor cores do not take fp32";
  const bool has_them = gpu.arch >= (dtype == DType::f16 ? 75 : 80);
  return has_them ? "" : message("sm_", gpu.arch, " has no tensor cores for ", dtype);
}

}  // namespace heed
