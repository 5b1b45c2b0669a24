#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "core/device.h"
#include "core/dtype.h"

namespace heed {

using Shape = std::vector<int64_t>;
inline constexpr int kMaxRank = 8;

int64_t count_of(const Shape& shape);
Shape contiguous_strides(const Shape& shape);
// The shape that both broadcast to, by NumPy's rule.
Shape broadcast(const Shape& a, const Shape& b);

// A strided view of shared storage. Copying a Tensor copies the view, and const does not protect the
// elements. Strides count elements. A negative axis counts from the last one.
class Tensor {
 public:
  Tensor() = default;  // undefined: stands for an optional argument that is left out

  static Tensor empty(const Shape& shape, DType dtype, Device device);
  static Tensor zeros(const Shape& shape, DType dtype, Device device);
  // CPU memory that `peer` can copy to and from without making the host wait.
  static Tensor pinned(const Shape& shape, DType dtype, Device peer);
  // A view of memory that the caller keeps alive.
  static Tensor borrow(void* data, Shape shape, Shape strides, DType dtype, Device device);

  template <class T>
  static Tensor from(const std::vector<T>& values, const Shape& shape, Device device = Device::cpu) {
    const Shape length = {static_cast<int64_t>(values.size())};
    const Tensor source = borrow(const_cast<T*>(values.data()), length, {1}, dtype_of<T>(), Device::cpu);
    return source.view(shape).copied_to(device);
  }

  explicit operator bool() const { return defined_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int axis(int index) const;  // checked, and counted from the first
  int64_t size(int index) const { return shape_[axis(index)]; }
  int64_t stride(int index) const { return strides_[axis(index)]; }
  int64_t count() const { return count_of(shape_); }
  int64_t bytes() const { return count() * size_of(dtype_); }
  bool is_contiguous() const;
  bool is_sole_owner() const { return storage_.use_count() == 1; }

  // The first element, or null if the tensor is undefined.
  void* raw() const { return data_; }
  template <class T>
  T* data() const {
    require(!defined_ || dtype_ == dtype_of<T>(), "expected a tensor of ", dtype_of<T>(), ", got ", *this);
    return static_cast<T*>(raw());
  }

  // Views. None of them copies.
  Tensor slice(int index, int64_t begin, int64_t end) const;
  Tensor select(int index, int64_t position) const;
  Tensor permute(const std::vector<int>& order) const;
  Tensor transpose(int a, int b) const;
  Tensor expand(const Shape& shape) const;
  std::optional<Tensor> try_view(Shape shape) const;  // one size may be -1; empty if it would need a copy
  Tensor view(const Shape& shape) const;

  // Byte copies of contiguous tensors, queued on the current stream. kernels/map.h has the strided ones.
  void copy_from(const Tensor& source) const;
  void zero() const;

  // These wait until the copy is done.
  Tensor copied_to(Device device) const;
  Tensor to(Device device) const { return device == device_ ? *this : copied_to(device); }
  template <class T>
  std::vector<T> to_vector() const {
    const Tensor host = to(Device::cpu);
    require(host.is_contiguous(), "to_vector: expected a contiguous tensor, got strides ", strides_);
    return {host.data<T>(), host.data<T>() + count()};
  }

  friend std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

 private:
  static Tensor owning(std::shared_ptr<void> storage, const Shape& shape, DType dtype, Device device);

  std::shared_ptr<void> storage_;
  char* data_ = nullptr;
  Shape shape_;
  Shape strides_;
  DType dtype_ = DType::f32;
  Device device_ = Device::cpu;
  bool defined_ = false;
};

using NamedTensors = std::map<std::string, Tensor>;

inline Tensor empty_like(const Tensor& x) { return Tensor::empty(x.shape(), x.dtype(), x.device()); }

}  // namespace heed
