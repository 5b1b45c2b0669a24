#include "kernels/gpu/device.h"
#include "kernels/gpu/hopper.cuh"

namespace heed {
namespace {

#ifdef HEED_HAS_HOPPER
constexpr bool kHasHopper = true;
#else
constexpr bool kHasHopper = false;
#endif

__global__ void empty_kernel() {}

// Every attention call needs it, so it is cached. Asking once on each thread also gives that thread the
// driver's context, without which TMA's encoder fails.
int loaded_arch() {
  thread_local int known_gpu = -1;
  thread_local cudaFuncAttributes attributes = {};
  if (const int gpu = current_gpu(); gpu != known_gpu) {
    check_cuda(cudaFuncGetAttributes(&attributes, empty_kernel), "loading heed's kernels");
    known_gpu = gpu;
  }
  return attributes.ptxVersion;
}

// The driver's library is not linked, so that heed also starts where there is none.
auto* find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
             "finding TMA's encoder");
#else
  check_cuda(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault),
             "finding TMA's encoder");
#endif
  if (function == nullptr)
    throw Error("the CUDA driver has no cuTensorMapEncodeTiled; set HEED_ATTENTION=portable");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

int usable_arch() { return std::min(gpu_info().arch, loaded_arch()); }

bool runs_hopper() {
  const GpuInfo gpu = gpu_info();
  return kHasHopper && gpu.arch == 90 && loaded_arch() == 90 && gpu.shared_memory >= kHopperSharedBytes;
}

hopper::TileMap::TileMap(const Tensor& x, int tile_rows, int tile_columns) : TileMap() {
  if (!x) return;
  static const auto encode = find_encoder();
  const Strided from(x);
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(x.size(-1))}, strides[3];
  for (int i = 1; i < 4; ++i) {
    sizes[i] = from.stride[3 - i] == 0 ? 1 : x.size(-1 - i);
    strides[i - 1] = std::max<int64_t>(2 * from.stride[3 - i], 16);
  }
  item_step = from.stride[0] != 0;
  head_step = from.stride[1] != 0;
  const cuuint32_t box[4] = {static_cast<cuuint32_t>(std::min(tile_columns, 64)),
                             static_cast<cuuint32_t>(tile_rows), 1, 1};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, x.raw(), sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw Error(message("CUDA failed with error ", status, " in describing ", x, " to TMA"));
}

}  // namespace heed
