// The shapes that gemm.cuh and its epilogues take. A plan for an absent GPU needs them without CUDA.
#pragma once

#include <algorithm>

#include "core/device.h"
#include "kernels/activation.h"

namespace heed::fused {

inline constexpr int kTileRows = 128, kTileColumns = 256;
inline constexpr int kPanel = 64;  // 16-bit terms of a step, and columns of a panel

inline bool keeps_busy(const GpuInfo& gpu, int64_t rows, int64_t columns) {
  return std::min(rows, columns) / kTileRows >= 2 &&
         rows * columns >= int64_t{gpu.multiprocessors} * kTileRows * kTileColumns;
}

// Only the activations of large models are compiled.
constexpr bool has_epilogue(ActivationKind kind) {
  return kind == ActivationKind::gelu || kind == ActivationKind::swiglu || kind == ActivationKind::relu2;
}

// Of an activation's input. Warps have no edges to mind.
inline bool suits_epilogue(const Tensor& x, ActivationKind kind) {
  return has_epilogue(kind) && x.dtype() == DType::bf16 && x.size(0) % (kTileRows / 2) == 0 &&
         x.size(1) % (int64_t{kPanel} * inputs_per_output(kind)) == 0;
}

}  // namespace heed::fused
