#include "kernels/gpu/cuda.cuh"
#include "kernels/rotary.h"

namespace heed {
namespace {

// A row of threads owns a head, and a thread a pack from each half of it.
template <class T>
__global__ void rotate(T* out, const T* x, const float* sinusoids, int64_t rows, int64_t length, int heads,
                       int rotated_heads, int size, float direction) {
  const int64_t row = row_index();
  if (row >= rows) return;
  const int half = size / 2;
  const int64_t token = row / heads;
  const float* angles = sinusoids + token % length * 2 * half;
  x += row * size;
  out += row * size;
  if (threadIdx.x == 0 && size % 2 == 1) out[size - 1] = x[size - 1];
  for (int column = threadIdx.x * kPack; column < half; column += blockDim.x * kPack) {
    Pack first, second;
    load(first, x + column, half - column);
    load(second, x + half + column, half - column);
    if (row - token * heads < rotated_heads) {
      Pack cosines, sines;
      load(cosines, angles + column, half - column);
      load(sines, angles + half + column, half - column);
      for (int i = 0; i < kPack; ++i) {
        const float rotated = first[i] * cosines[i] - second[i] * direction * sines[i];
        second[i] = second[i] * cosines[i] + first[i] * direction * sines[i];
        first[i] = rotated;
      }
    }
    store(out + column, first, half - column);
    store(out + half + column, second, half - column);
  }
}

}  // namespace

void Rotate::cuda() const {
  const Grid grid = grid_of_rows(rows_of(x), row_block(ceil_div(x.size(3) / 2, kPack), 32));
  with_float(x.dtype(), [&]<class T>(T) {
    start("rotary", rotate<T>, grid, out.data<T>(), x.data<T>(), sinusoids.data<float>(), rows_of(x),
          x.size(1), static_cast<int>(x.size(2)), static_cast<int>(rotated_heads),
          static_cast<int>(x.size(3)), direction);
  });
}

}  // namespace heed
