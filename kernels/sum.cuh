// Column sums of values that a functor yields, so that a kernel can sum what it computes on the way.
#pragma once

#include "kernels/gpu/cuda.cuh"
#include "kernels/sum.h"

namespace heed {

// How many parts to cut each sum into, so that about a thousand blocks have work. A second launch adds them.
inline int64_t parts_for(int64_t blocks, int64_t terms, int64_t terms_per_part) {
  return std::max<int64_t>(1, std::min(1056 / blocks, terms / terms_per_part));
}

// A thread owns a pack of columns, and every (gridDim.y × blockDim.y)-th row of them.
// yield(values, row, column, count) gives a pack of the [outer × terms, inner] input.
template <class Yield>
__global__ void __launch_bounds__(kThreads)
    sum_columns(float* out, int64_t outer, int64_t terms, int64_t inner, bool accumulate, Yield yield) {
  const int64_t strips = gridDim.x / outer;
  const int64_t group = blockIdx.x / strips;
  const int64_t column = (blockIdx.x % strips * blockDim.x + threadIdx.x) * kPack;
  const int64_t count = inner - column;
  Pack sums = {};
  if (count > 0) {
#pragma unroll 2
    for (int64_t term = blockIdx.y * blockDim.y + threadIdx.y; term < terms; term += gridDim.y * blockDim.y) {
      Pack values;
      yield(values, group * terms + term, column, count);
      for (int i = 0; i < kPack; ++i) sums[i] += values[i];
    }
  }
  reduce_column<kThreads>(sums);
  if (threadIdx.y != 0 || count <= 0) return;
  float* result = out + (blockIdx.y * outer + group) * inner + column;
  if (accumulate) {
    Pack before;
    load(before, result, count);
    for (int i = 0; i < kPack; ++i) sums[i] += before[i];
  }
  store(result, sums, count);
}

template <class Yield>
void start_column_sums(const Tensor& out, int64_t terms, bool accumulate, const Yield& yield) {
  if (out.count() == 0) return;
  const int64_t outer = out.size(0);
  const int64_t inner = out.size(1);
  // Many rows want a tall block, few rows a wide one.
  const dim3 block = row_block(ceil_div(inner, kPack), terms > 512 ? 16 : terms > 32 ? 4 : 128);
  const int64_t blocks = outer * ceil_div(inner, block.x * kPack);
  const int64_t parts = terms > 512 ? parts_for(blocks, terms, 4 * block.y) : 1;
  const Tensor partial = parts > 1 ? Tensor::empty({1, parts, out.count()}, DType::f32, Device::cuda) : out;
  start("column sums", sum_columns<Yield>, {dim3(blocks, parts), block}, partial.data<float>(), outer, terms,
        inner, accumulate && parts == 1, yield);
  if (parts == 1) return;
  accumulate ? add_column_sums(out.view({-1}), partial) : launch(Sum{.out = out.view({1, -1}), .x = partial});
}

}  // namespace heed
