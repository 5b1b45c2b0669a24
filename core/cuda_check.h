// For files that only a CUDA build compiles.
#pragma once

#include <cuda_runtime_api.h>

#include "core/error.h"

namespace heed {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that it is not blamed on the next launch.
  throw Error(message("CUDA failed in ", action, ": ", cudaGetErrorString(status),
                      status == cudaErrorNoKernelImageForDevice
                          ? ". Build heed again, with this GPU's architecture in HEED_CUDA_ARCHS"
                          : ""));
}

// Raises a kernel's limit on dynamic shared memory, on the current GPU. It never lowers it, as a graph or
// another thread may hold a launch that needs more.
void allow_shared_memory(const void* kernel, int64_t bytes, const char* action);

}  // namespace heed
