#include "core/device.h"
#include "core/error.h"
#include "kernels/gpu/cudnn.h"
#include "train/commands/commands.h"
#include "train/ranks/collectives.h"

namespace heed {
namespace {

std::string gpus_found() {
  try {
    if (gpu_count() == 0) return "none found";
    const GpuInfo gpu = gpu_info();
    return message(gpu_count(), " found, the first a ", gpu.name, " (sm_", gpu.arch, ")");
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

std::string version_text() {
  const std::string nccl = nccl_version();
  return message(
      "heed " HEED_VERSION "\nbuild: " HEED_BUILD "\nCUDA: " HEED_CUDA_BUILD "\ncuDNN: ", cudnn_version(),
      "\nNCCL: ", nccl.empty() ? "not in this build, or not found" : nccl, "\nGPUs: ", gpus_found());
}

}  // namespace heed
