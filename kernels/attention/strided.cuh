// Up to kPack features of a row of any dtype and strides, from the element at `offset` on.
#pragma once

#include "kernels/gpu/cuda.cuh"
#include "kernels/strided.h"

namespace heed {

__device__ __forceinline__ void load(Pack& out, const Strided& x, int64_t offset, int count) {
  if (x.stride[3] != 1) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) out[i] = i < count ? x.load(offset + i * x.stride[3]) : 0;
  } else if (x.dtype == DType::f32) {
    load(out, x.at<float>(offset), count);
  } else if (x.dtype == DType::bf16) {
    load(out, x.at<BFloat16>(offset), count);
  } else {
    load(out, x.at<Float16>(offset), count);
  }
}

__device__ __forceinline__ void store(const Strided& x, int64_t offset, const Pack& values, int count) {
  if (x.stride[3] != 1) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) x.store(offset + i * x.stride[3], values[i]);
    }
  } else if (x.dtype == DType::f32) {
    store(x.at<float>(offset), values, count);
  } else if (x.dtype == DType::bf16) {
    store(x.at<BFloat16>(offset), values, count);
  } else {
    store(x.at<Float16>(offset), values, count);
  }
}

}  // namespace heed
