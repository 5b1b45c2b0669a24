// What the two bodies of Map share: the formulas, and the walk over strided operands.
#pragma once

#include "kernels/map.h"
#include "kernels/math.h"

namespace heed {

HEED_HOST_DEVICE float evaluate(MapOp op, float a, float b, float c, float scale, float shift) {
  switch (op) {
    case MapOp::copy:
      return a;
    case MapOp::affine:
      return a * scale + shift;
    case MapOp::add:
      return a + b;
    case MapOp::subtract:
      return a - b;
    case MapOp::multiply:
      return a * b;
    case MapOp::divide:
      return a / b;
    case MapOp::multiply_add:
      return a * b + c;
    case MapOp::select:
      return b != 0 ? a : shift;
    case MapOp::less_equal:
      return a <= b ? 1.0F : 0.0F;
    case MapOp::equal:
      return a == b ? 1.0F : 0.0F;
    case MapOp::clamp:
      return fminf(fmaxf(a, -scale), scale) + shift;
    case MapOp::exp:
      return expf(a);
    case MapOp::log:
      return logf(a);
    case MapOp::sqrt:
      return sqrtf(a);
    case MapOp::tanh:
      return tanhf(a);
    case MapOp::sigmoid:
      return sigmoid_of(a);
    case MapOp::abs:
      return fabsf(a);
    case MapOp::sign:
      return a > 0 ? 1.0F : a < 0 ? -1.0F : 0.0F;
  }
  return 0;
}

// A Map's operands with their axes merged wherever all of them allow it. Axis 0 is the innermost.
struct MapLayout {
  static constexpr int kOperands = 4;  // out, a, b, c

  int rank = 0;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kOperands][kMaxRank] = {};
  void* data[kOperands] = {};  // null for an input that is left out, which reads as 0
  DType dtypes[kOperands] = {};

  explicit MapLayout(const Map& map);

  // fp32 would round integers above 2^24.
  bool keeps_integers(MapOp op) const {
    return !is_float(dtypes[0]) && !is_float(dtypes[1]) &&
           (op == MapOp::copy || (op == MapOp::equal && !is_float(dtypes[2])));
  }

  HEED_HOST_DEVICE int64_t evaluate_integers(MapOp op, int64_t a_at, int64_t b_at) const {
    const auto a = load<int64_t>(1, a_at);
    return op == MapOp::copy ? a : static_cast<int64_t>(a == load<int64_t>(2, b_at));
  }

  // Where each operand's row starts. A GPU divides far faster in 32 bits, so Index may be that narrow.
  template <class Index>
  HEED_HOST_DEVICE void locate(Index row, int64_t (&offsets)[kOperands]) const {
    for (int64_t& offset : offsets) offset = 0;
    for (int axis = 1; axis < rank; ++axis) {
      const auto size = static_cast<Index>(sizes[axis]);
      const Index position = row % size;
      row /= size;
      for (int i = 0; i < kOperands; ++i) offsets[i] += position * strides[i][axis];
    }
  }

  template <class Value>
  HEED_HOST_DEVICE Value load(int operand, int64_t at) const {
    if (data[operand] == nullptr) return 0;
    return with_elements(operand, [&](const auto* from) { return converted<Value>(from[at]); });
  }

  template <class Value>
  HEED_HOST_DEVICE void store(int64_t at, Value value) const {
    with_elements(0, [&]<class T>(T* to) { to[at] = converted<T>(value); });
  }

 private:
  // 16-bit floats convert only to and from fp32.
  template <class To, class From>
  HEED_HOST_DEVICE static To converted(From value) {
    using Between = std::conditional_t<sizeof(To) == 2 || sizeof(From) == 2, float, From>;
    return static_cast<To>(static_cast<Between>(value));
  }

  template <class Use>
  HEED_HOST_DEVICE auto with_elements(int operand, const Use& use) const {
    const DType dtype = dtypes[operand];
    if (dtype == DType::f32) return use(static_cast<float*>(data[operand]));
    if (dtype == DType::bf16) return use(static_cast<BFloat16*>(data[operand]));
    if (dtype == DType::f16) return use(static_cast<Float16*>(data[operand]));
    if (dtype == DType::i32) return use(static_cast<int32_t*>(data[operand]));
    if (dtype == DType::i64) return use(static_cast<int64_t*>(data[operand]));
    return use(static_cast<uint8_t*>(data[operand]));
  }
};

}  // namespace heed
