#include "kernels/map.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/cpu.h"
#include "kernels/map_formulas.h"

namespace heed {
namespace {

constexpr int64_t kSpan = 1024;  // elements of a row that are converted and computed at a time

// An input's span as consecutive floats: where it lies, or else gathered into `buffer`.
const float* read_span(const MapLayout& layout, int operand, int64_t offset, int64_t count, float* buffer) {
  static constexpr float kAbsent[kSpan] = {};
  if (layout.data[operand] == nullptr) return kAbsent;
  const int64_t stride = layout.strides[operand][0];
  if (layout.dtypes[operand] == DType::f32 && stride == 1) {
    return static_cast<const float*>(layout.data[operand]) + offset;
  }
  if (stride == 0) {
    std::fill_n(buffer, count, layout.load<float>(operand, offset));
  } else {
    for (int64_t i = 0; i < count; ++i) buffer[i] = layout.load<float>(operand, offset + i * stride);
  }
  return buffer;
}

void map_span(const Map& map, const MapLayout& layout, const int64_t (&offsets)[4], int64_t count) {
  if (layout.keeps_integers(map.op)) {
    const auto at = [&](int operand, int64_t i) { return offsets[operand] + i * layout.strides[operand][0]; };
    for (int64_t i = 0; i < count; ++i)
      layout.store(at(0, i), layout.evaluate_integers(map.op, at(1, i), at(2, i)));
    return;
  }
  float buffers[4][kSpan];
  const float* a = read_span(layout, 1, offsets[1], count, buffers[1]);
  const float* b = read_span(layout, 2, offsets[2], count, buffers[2]);
  const float* c = read_span(layout, 3, offsets[3], count, buffers[3]);
  const bool in_place = layout.dtypes[0] == DType::f32 && layout.strides[0][0] == 1;
  float* out = in_place ? static_cast<float*>(layout.data[0]) + offsets[0] : buffers[0];

  const auto loop = [&, scale = map.scale, shift = map.shift](MapOp op) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = evaluate(op, a[i], b[i], c[i], scale, shift);
  };
  // The common ops get a loop of their own, which vectorises because the op is then a constant.
  const auto specialised = [&](auto... ops) { return ((map.op == ops && (loop(ops), true)) || ...); };
  using enum MapOp;
  if (!specialised(copy, affine, add, subtract, multiply, multiply_add, select)) loop(map.op);

  for (int64_t i = 0; i < count && !in_place; ++i)
    layout.store(offsets[0] + i * layout.strides[0][0], out[i]);
}

}  // namespace

MapLayout::MapLayout(const Map& map) {
  const Shape& shape = map.out.shape();
  std::array<Shape, kOperands> steps;
  for (int i = 0; const Tensor* operand : {&map.out, &map.a, &map.b, &map.c}) {
    steps[i] = *operand ? operand->expand(shape).strides() : Shape(shape.size(), 0);
    data[i] = operand->raw();
    dtypes[i++] = operand->dtype();
  }

  std::vector<int> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int axis) { return steps[0][axis]; });
  for (const int axis : order) {
    if (shape[axis] == 1) continue;
    bool merges = rank > 0;
    for (int i = 0; i < kOperands && merges; ++i)
      merges = steps[i][axis] == strides[i][rank - 1] * sizes[rank - 1];
    if (merges) {
      sizes[rank - 1] *= shape[axis];
      continue;
    }
    for (int i = 0; i < kOperands; ++i) strides[i][rank] = steps[i][axis];
    sizes[rank++] = shape[axis];
  }
  if (rank == 0) sizes[rank++] = 1;
}

Device Map::check() const {
  require(static_cast<bool>(out), "map: the output is missing");
  for (const Tensor* input : {&a, &b, &c}) {
    require(
        !*input || (input->device() == out.device() && broadcast(input->shape(), out.shape()) == out.shape()),
        "map: ", *input, " does not broadcast to the output, ", out);
  }
  return out.device();
}

void Map::cpu() const {
  if (out.count() == 0) return;
  const MapLayout layout(*this);
  const int64_t length = layout.sizes[0];
  const int64_t spans = ceil_div(length, kSpan);
  const auto map_spans = [&](int64_t begin, int64_t end) {
    for (int64_t span = begin; span < end; ++span) {
      const int64_t start = span % spans * kSpan;
      int64_t offsets[MapLayout::kOperands];
      layout.locate(span / spans, offsets);
      for (int i = 0; i < MapLayout::kOperands; ++i) offsets[i] += start * layout.strides[i][0];
      map_span(*this, layout, offsets, std::min(kSpan, length - start));
    }
  };
  vector_for(out.count() / length * spans, rows_per_task(std::min(length, kSpan)), map_spans);
}

Tensor map(MapOp op, const Tensor& a, const Tensor& b, const Tensor& c) {
  Tensor out = Tensor::empty(broadcast(broadcast(a.shape(), b.shape()), c.shape()), a.dtype(), a.device());
  launch(Map{.op = op, .out = out, .a = a, .b = b, .c = c});
  return out;
}

Tensor affine(const Tensor& x, float scale, float shift) {
  Tensor out = empty_like(x);
  launch(Map{.op = MapOp::affine, .out = out, .a = x, .scale = scale, .shift = shift});
  return out;
}

void copy(const Tensor& out, const Tensor& x) { launch(Map{.op = MapOp::copy, .out = out, .a = x}); }

void fill(const Tensor& out, float value) { launch(Map{.op = MapOp::affine, .out = out, .shift = value}); }

Tensor full(const Shape& shape, float value, DType dtype, Device device) {
  Tensor out = Tensor::empty(shape, dtype, device);
  fill(out, value);
  return out;
}

Tensor contiguous(const Tensor& x) { return x.is_contiguous() ? x : map(MapOp::copy, x); }

Tensor cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Tensor out = Tensor::empty(x.shape(), dtype, x.device());
  copy(out, x);
  return out;
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  const std::optional<Tensor> view = x.try_view(shape);
  return view ? *view : contiguous(x).view(shape);
}

}  // namespace heed
