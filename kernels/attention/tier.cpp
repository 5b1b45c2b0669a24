#include "kernels/attention/tier.h"

#include <cstdlib>

#include "kernels/gpu/absent.h"
#include "kernels/gpu/device.h"

namespace heed {

TierTarget TierTarget::current() {
  const char* found = std::getenv("HEED_ATTENTION");
  const std::string_view first = found == nullptr ? "" : found;
  require(first.empty() || first == "hopper" || first == "cudnn" || first == "portable" || first == "plain",
          "HEED_ATTENTION must be hopper, cudnn, portable or plain, got '", first, "'");
  if (plans_for_absent_gpu())
    return {.gpu = absent_gpu(), .has_hopper = true, .first = first, .asks_cudnn = false};
  TierTarget target = {.gpu = gpu_info(), .first = first};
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
