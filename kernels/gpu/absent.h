// A dry run can plan for a GPU on a machine that has none. It then takes the GPU to be an H100.
#pragma once

#include "core/allocator.h"
#include "core/device.h"
#include "kernels/gpu/device.h"

namespace heed {

inline GpuInfo absent_gpu() {
  return {.name = "NVIDIA H100", .arch = 90, .multiprocessors = 132, .shared_memory = kHopperSharedBytes};
}

inline bool plans_for_absent_gpu() { return is_dry_run() && gpu_count() == 0; }

}  // namespace heed
