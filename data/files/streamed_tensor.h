#pragma once

#include <functional>

#include "core/tensor.h"

namespace heed {

// A tensor of a checkpoint, which may lie in parts on several GPUs. It is on the host only while it is moved.
struct StreamedTensor {
  Shape shape;
  DType dtype = DType::f32;
  std::function<Tensor()> read;              // on the CPU, and valid until the next read or write
  std::function<void(const Tensor&)> write;  // from the CPU; it waits until the copy is done
};
using StreamedTensors = std::map<std::string, StreamedTensor>;

// Of contiguous tensors on any device. `prepare` runs before each read and write.
StreamedTensors streamed(const NamedTensors& tensors, const std::function<void(bool writes)>& prepare = {});

}  // namespace heed
