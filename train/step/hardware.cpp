#include "train/step/hardware.h"

#include <cstdlib>

#include "kernels/gpu/absent.h"
#include "kernels/gpu/support.h"

namespace heed {
namespace {

constexpr int kOldestArch = 75;
constexpr int kFirstArchWithBf16 = 80;  // and with tf32

bool has_usable_gpu(DeviceChoice choice) {
  if (choice == DeviceChoice::cpu) return false;
  try {
    if (gpu_count() == 0) return false;
    const GpuInfo gpu = gpu_info();
    if (gpu.arch >= kOldestArch) return true;
    throw Error(message(gpu.name, " is sm_", gpu.arch, ", and heed needs sm_", kOldestArch, " or later"));
  } catch (const InputError&) {
    throw;
  } catch (const Error& error) {
    throw Error(message(error.what(), "\nSet run.device=cpu to go on without the GPU."));
  }
}

Hardware on_cpu(const RunConfig& run) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool is_hidden = visible != nullptr && (*visible == '\0' || *visible == '-');
  require(kHasCuda || run.device == DeviceChoice::cpu || is_hidden || !shows_nvidia_device(),
          "this machine has an NVIDIA GPU, but this build of heed has no CUDA. Install the CUDA toolkit, and "
          "build it again in heed's folder with:\n  HEED_CMAKE_ARGS=-DHEED_CUDA=ON ./run --version\n"
          "Or set run.device=cpu to go on without the GPU");
  const char* reason = kHasCuda ? "no GPU was found" : "this build has no CUDA";
  require(run.device != DeviceChoice::cuda, "run.device is cuda, but ", reason,
          "; set run.device=cpu or auto");
  Hardware hardware = {.description = "the CPU"};
  if (run.device == DeviceChoice::automatic) hardware.description += message(" (", reason, ")");
  hardware.description += " in fp32";
  if (run.precision != Precision::automatic && run.precision != Precision::fp32) {
    hardware.description += " (the other precisions need a GPU)";
  }
  return hardware;
}

Hardware on_gpu(const RunConfig& run, int ranks, const GpuInfo& gpu) {
  const bool is_modern = gpu.arch >= kFirstArchWithBf16;
  Hardware hardware = {.device = Device::cuda};
  if (run.precision == Precision::fp16) hardware.dtype = DType::f16;
  if (run.precision == Precision::automatic || run.precision == Precision::bf16 ||
      run.precision == Precision::fp8) {
    hardware.dtype = is_modern ? DType::bf16 : DType::f16;
  }
  hardware.numerics.tf32 = run.precision == Precision::tf32 && is_modern;
  int64_t cublas = 0;
  if constexpr (kHasCuda) cublas = cublas_version();
  hardware.fp8 = run.precision == Precision::fp8 && fp8_refusal(gpu.arch, cublas).empty();
  hardware.overlaps_matmuls = matmuls_may_overlap(gpu.arch, cublas);
  hardware.precision = hardware.fp8 ? "fp8" : hardware.numerics.tf32 ? "tf32" : message(hardware.dtype);
  hardware.description = gpu.name + gpus_in_use(ranks, gpu_count()) + " in " + hardware.precision;
  if (!is_modern && (run.precision == Precision::bf16 || run.precision == Precision::tf32)) {
    hardware.description += " (bf16 and tf32 need sm_80 or later)";
  }
  if (run.precision == Precision::fp8 && !hardware.fp8)
    hardware.description += message(" (", fp8_refusal(gpu.arch, cublas), ")");
  return hardware;
}

}  // namespace

std::string gpus_in_use(int ranks, int visible) {
  if (ranks < visible) return message(" (", ranks, " of ", visible, " GPUs)");
  return ranks > 1 ? message(" (", ranks, " ranks)") : "";
}

Hardware choose_hardware(const RunConfig& run, const ProcessGroup& group) {
  Hardware hardware = has_usable_gpu(run.device) ? on_gpu(run, group.size, gpu_info()) : on_cpu(run);
  hardware.group = group;
  hardware.numerics.deterministic = run.deterministic;
  return hardware;
}

Hardware plan_hardware(const RunConfig& run, int ranks) {
  const bool is_absent = run.device != DeviceChoice::cpu && !has_usable_gpu(run.device);
  Hardware hardware = is_absent ? on_gpu(run, ranks, absent_gpu()) : choose_hardware(run, {.size = ranks});
  if (is_absent) hardware.description += "; no GPU was found, so this one is assumed";
  hardware.group.size = ranks;
  hardware.numerics.deterministic = run.deterministic;
  hardware.is_planned = is_absent || (hardware.device == Device::cuda && run.memory);
  return hardware;
}

}  // namespace heed
