#include "kernels/gpu/cuda.cuh"
#include "kernels/map_formulas.h"

namespace heed {
namespace {

HEED_DEVICE void load_operand(Pack& out, const MapLayout& layout, int operand, int64_t at, int64_t count) {
  const void* from = layout.data[operand];
  const DType dtype = layout.dtypes[operand];
  if (from == nullptr || layout.strides[operand][0] == 0) {
    const float value = layout.load<float>(operand, at);
    for (float& element : out) element = value;
  } else if (dtype == DType::f32) {
    load(out, static_cast<const float*>(from) + at, count);
  } else if (dtype == DType::bf16) {
    load(out, static_cast<const BFloat16*>(from) + at, count);
  } else if (dtype == DType::f16) {
    load(out, static_cast<const Float16*>(from) + at, count);
  } else {
    load(out, static_cast<const uint8_t*>(from) + at, count);
  }
}

// Finds the row and the place in it of the item-th of `items`, of which each row has `per_row`.
HEED_DEVICE int64_t locate_item(const MapLayout& layout, int64_t item, int64_t items, int64_t per_row,
                                int64_t (&offsets)[MapLayout::kOperands]) {
  if (items <= UINT32_MAX) {
    const uint32_t row = static_cast<uint32_t>(item) / static_cast<uint32_t>(per_row);
    layout.locate(row, offsets);
    return item - row * per_row;
  }
  layout.locate(item / per_row, offsets);
  return item % per_row;
}

// A thread owns a pack of a row in which every operand is consecutive or constant.
__global__ void map_packs(const __grid_constant__ MapLayout layout, int64_t packs, MapOp op, float scale,
                          float shift) {
  if (thread_index() >= packs) return;
  int64_t at[MapLayout::kOperands];
  const int64_t column =
      kPack * locate_item(layout, thread_index(), packs, ceil_div(layout.sizes[0], kPack), at);
  const int64_t count = layout.sizes[0] - column;
  Pack x[MapLayout::kOperands];
#pragma unroll
  for (int i = 1; i < MapLayout::kOperands; ++i)
    load_operand(x[i], layout, i, at[i] + column * layout.strides[i][0], count);
  const auto compute = [&](MapOp chosen) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) x[0][i] = evaluate(chosen, x[1][i], x[2][i], x[3][i], scale, shift);
  };
  // The common ops are told apart once, and not for each element.
  const auto specialised = [&](auto... ops) { return ((op == ops && (compute(ops), true)) || ...); };
  using enum MapOp;
  if (!specialised(copy, affine, add, subtract, multiply, multiply_add)) compute(op);

  if (layout.dtypes[0] == DType::f32) {
    store(static_cast<float*>(layout.data[0]) + at[0] + column, x[0], count);
  } else if (layout.dtypes[0] == DType::bf16) {
    store(static_cast<BFloat16*>(layout.data[0]) + at[0] + column, x[0], count);
  } else {
    store(static_cast<Float16*>(layout.data[0]) + at[0] + column, x[0], count);
  }
}

__global__ void map_elements(const __grid_constant__ MapLayout layout, int64_t count, MapOp op, float scale,
                             float shift, bool keeps_integers) {
  if (thread_index() >= count) return;
  int64_t at[MapLayout::kOperands];
  const int64_t column = locate_item(layout, thread_index(), count, layout.sizes[0], at);
  for (int i = 0; i < MapLayout::kOperands; ++i) at[i] += column * layout.strides[i][0];
  if (keeps_integers) return layout.store(at[0], layout.evaluate_integers(op, at[1], at[2]));
  layout.store(at[0], evaluate(op, layout.load<float>(1, at[1]), layout.load<float>(2, at[2]),
                               layout.load<float>(3, at[3]), scale, shift));
}

bool moves_in_packs(const MapLayout& layout) {
  bool packs = layout.sizes[0] >= kPack && layout.strides[0][0] == 1 && is_float(layout.dtypes[0]);
  for (int i = 1; i < MapLayout::kOperands; ++i) {
    const bool loadable = is_float(layout.dtypes[i]) || layout.dtypes[i] == DType::u8;
    packs = packs && (layout.strides[i][0] == 0 || (layout.strides[i][0] == 1 && loadable));
  }
  return packs;
}

}  // namespace

void Map::cuda() const {
  const int64_t count = out.count();
  if (count == 0) return;
  const MapLayout layout(*this);
  if (moves_in_packs(layout)) {
    const int64_t packs = count / layout.sizes[0] * ceil_div(layout.sizes[0], kPack);
    start("map", map_packs, grid_of(packs), layout, packs, op, scale, shift);
  } else {
    start("map", map_elements, grid_of(count), layout, count, op, scale, shift, layout.keeps_integers(op));
  }
}

}  // namespace heed
