// What the current GPU can run of this build. Only a build with CUDA defines these.
#pragma once

#include <cstdint>

namespace heed {

inline constexpr int kHopperSharedBytes = 227 * 1024;

// The newest architecture whose instructions kernels may use: the older of gpu_info()'s and of the one that
// the loaded code was compiled for, which may be older than the GPU and than the build's newest.
int usable_arch();

// Whether kernels for sm_90a, with wgmma and TMA, are in the build and run here with all shared memory.
bool runs_hopper();

}  // namespace heed
