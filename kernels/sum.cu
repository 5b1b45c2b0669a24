#include "kernels/sum.cuh"

namespace heed {
namespace {

template <class T>
struct Read {
  const T* x;
  int64_t width;

  __device__ void operator()(Pack& values, int64_t row, int64_t column, int64_t count) const {
    load(values, x + row * width + column, count);
  }
};

// For terms that lie side by side. A row of threads owns every gridDim.y-th stretch of a row.
template <class T>
__global__ void sum_rows(float* out, const T* x, int64_t rows, int64_t terms, bool accumulate) {
  const int64_t row = row_index();
  float sum = 0;
  const int64_t step = int64_t{gridDim.y} * blockDim.x * kPack;
  for (int64_t term = (blockIdx.y * blockDim.x + threadIdx.x) * kPack; row < rows && term < terms;
       term += step) {
    Pack values;
    load(values, x + row * terms + term, terms - term);
    for (const float value : values) sum += value;
  }
  sum = reduce_row(sum, Plus());
  if (threadIdx.x != 0 || row >= rows) return;
  float& result = out[row * gridDim.y + blockIdx.y];
  result = accumulate ? result + sum : sum;
}

}  // namespace

void Sum::cuda() const {
  const int64_t rows = x.size(0);
  const int64_t terms = x.size(1);
  with_float(x.dtype(), [&]<class T>(T) {
    if (x.size(2) != 1 || rows == 0)
      return start_column_sums(out, terms, accumulate, Read<T>{x.data<T>(), x.size(2)});
    Grid grid = grid_of_rows(rows, row_block(ceil_div(terms, kPack), kThreads));
    const int64_t parts = grid.blocks.y = parts_for(grid.blocks.x, terms, terms > 32768 ? 4096 : 32768);
    const Tensor partial = parts > 1 ? Tensor::empty({rows, parts, 1}, DType::f32, Device::cuda) : out;
    start("row sums", sum_rows<T>, grid, partial.data<float>(), x.data<T>(), rows, terms,
          accumulate && parts == 1);
    if (parts > 1) launch(Sum{.out = out, .x = partial, .accumulate = accumulate});
  });
}

}  // namespace heed
