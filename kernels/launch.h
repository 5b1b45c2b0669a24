// A kernel is a struct of arguments, outputs first, with three methods: check(), which refuses wrong
// arguments and returns their device; cpu(), in NAME.cpp; and cuda(), in NAME.cu. It queues its work on the
// current stream and takes scratch from the current allocator. Two more methods are optional:
//   Cost cost() const        gives the kernel a floor in the profile
//   int64_t scratch() const  gives the bytes of scratch that a dry run should count, where they are many
#pragma once

#include "core/allocator.h"
#include "core/tensor.h"
#include "core/watcher.h"

namespace heed {

template <class Kernel>
Cost cost_of(const Kernel& kernel) {
  if constexpr (requires { kernel.cost(); }) return kernel.cost();
  return {};
}

template <class Kernel>
void launch(const Kernel& kernel) {
  const Device device = kernel.check();
  if (is_dry_run()) {
    if constexpr (requires { kernel.scratch(); }) {
      if (const int64_t bytes = kernel.scratch(); bytes > 0) current_allocator().allocate(device, bytes);
    }
    return;
  }
  Watcher* const watcher = current_watcher();
  if (watcher != nullptr) watcher->begin(typeid(Kernel), cost_of(kernel));
  if (device == Device::cpu) {
    kernel.cpu();
  } else if constexpr (kHasCuda) {
    kernel.cuda();
  } else {
    refuse("this build of heed has no CUDA; install the CUDA toolkit, 12 or later, and build it again");
  }
  if (watcher != nullptr) watcher->end();
}

// For a Cost: the bytes of these tensors, of which one that is both read and written is listed twice. An
// undefined tensor has none, and a broadcast axis counts once.
inline double traffic(std::initializer_list<Tensor> tensors) {
  int64_t total = 0;
  for (const Tensor& x : tensors) {
    int64_t bytes = x ? size_of(x.dtype()) : 0;
    for (int axis = 0; axis < x.rank(); ++axis) bytes *= x.stride(axis) == 0 ? 1 : x.size(axis);
    total += bytes;
  }
  return static_cast<double>(total);
}

// For a Cost: the flops of a matmul with so many terms for each element of `out`.
inline double matmul_flops(const Tensor& out, int64_t terms) {
  return 2 * static_cast<double>(out.count()) * static_cast<double>(terms);
}

// What a kernel asks of an argument that it indexes without strides.
inline void require_dense(const char* what, const Tensor& x, const Shape& shape, DType dtype, Device device) {
  require(x && x.shape() == shape && x.dtype() == dtype && x.device() == device && x.is_contiguous(), what,
          " must be a contiguous ", dtype, ' ', shape, " on ", device, ", got ", x, " with strides ",
          x.strides());
}

inline void require_dense_like(const char* what, const Tensor& x, const Tensor& model) {
  require_dense(what, x, model.shape(), model.dtype(), model.device());
}

inline int64_t rows_of(const Tensor& x) { return count_of({x.shape().begin(), x.shape().end() - 1}); }

inline Shape with_width(Shape shape, int64_t width) {
  shape.back() = width;
  return shape;
}

// The dtypes that fused kernels compute on.
inline void require_activations(const char* what, const Tensor& x) {
  require(x && x.rank() > 0 && (x.device() == Device::cpu ? x.dtype() == DType::f32 : is_float(x.dtype())),
          what, " must have an axis, and be fp32, or bf16 or fp16 on a GPU, got ", x);
  require_dense_like(what, x, x);
}

}  // namespace heed
