#pragma once

#include "core/tensor.h"

namespace heed {

// A tensor of up to four axes as a kernel takes it. Missing leading axes and axes of size 1 broadcast.
struct Strided {
  void* data = nullptr;
  int64_t stride[4] = {};
  DType dtype = DType::f32;

  Strided() = default;
  explicit Strided(const Tensor& x) : data(x.raw()), dtype(x.dtype()) {
    for (int i = 1; i <= x.rank(); ++i) stride[4 - i] = x.size(-i) == 1 ? 0 : x.stride(-i);
  }

  HEED_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  HEED_HOST_DEVICE int64_t offset(int64_t b, int64_t h, int64_t row, int64_t column = 0) const {
    return b * stride[0] + h * stride[1] + row * stride[2] + column * stride[3];
  }

  // Whether every row is contiguous and starts at a multiple of so many bytes.
  HEED_HOST_DEVICE bool has_aligned_rows(uintptr_t bytes = 16) const {
    const int64_t steps = (stride[0] | stride[1] | stride[2]) * size_of(dtype);
    return stride[3] == 1 && (reinterpret_cast<uintptr_t>(data) | static_cast<uintptr_t>(steps)) % bytes == 0;
  }

  template <class T>
  HEED_HOST_DEVICE T* at(int64_t offset) const {
    return static_cast<T*>(data) + offset;
  }

  HEED_HOST_DEVICE float load(int64_t offset) const {
    if (dtype == DType::f32) return *at<float>(offset);
    if (dtype == DType::bf16) return static_cast<float>(*at<BFloat16>(offset));
    return static_cast<float>(*at<Float16>(offset));
  }

  HEED_HOST_DEVICE int64_t load_integer(int64_t offset) const {
    return dtype == DType::i32 ? *at<int32_t>(offset) : *at<int64_t>(offset);
  }

  HEED_HOST_DEVICE void store(int64_t offset, float value) const {
    if (dtype == DType::f32) {
      *at<float>(offset) = value;
    } else if (dtype == DType::bf16) {
      *at<BFloat16>(offset) = BFloat16(value);
    } else {
      *at<Float16>(offset) = Float16(value);
    }
  }
};

}  // namespace heed
