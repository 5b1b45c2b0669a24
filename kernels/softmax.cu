// A row of threads owns a row of the tensor and reads it twice. The second read comes from the cache.
#include <cfloat>

#include "kernels/gpu/cuda.cuh"
#include "kernels/softcap.h"
#include "kernels/softmax.h"

namespace heed {
namespace {

constexpr int kBlock = 1024;

// The largest value, which is taken out so that no exponential overflows, and the sum of what remains.
template <class Cap = NoCap>
struct Normalizer {
  Cap cap;
  float largest = -FLT_MAX;
  float sum = 0;

  // Every thread of the block must come here. One with no row passes a count of 0.
  template <class T>
  __device__ Normalizer(const T* row, int64_t count, Cap limit = Cap()) : cap(limit) {
    const int step = blockDim.x * kPack;
    for (int64_t column = threadIdx.x * kPack; column < count; column += 2 * step) {
      const Stored<T> first = fetch(row + column, count - column);
      const Stored<T> second = fetch(row + column + step, count - column - step);
      add(first, count - column);
      add(second, count - column - step);
    }
    const float own = largest;
    largest = reduce_row(own, Larger());
    sum = reduce_row(sum * fast_exp(own - largest), Plus());
  }

  template <class T>
  __device__ void add(const Stored<T>& stored, int64_t count) {
    Pack x;
    unpack(x, stored);
    for (float& value : x) value = cap.of(value);
    if (count < kPack) {
      for (int i = 0; i < kPack; ++i) x[i] = i < count ? x[i] : -kInfinity;
    }
    const float before = largest;
    for (const float value : x) largest = fmaxf(largest, value);
    sum *= fast_exp(before - largest);
    for (const float value : x) sum += fast_exp(value - largest);
  }

  __device__ void to_probabilities(Pack& x) const {
    const float inverse = sum == 0 ? 0 : __fdividef(1, sum);
    for (float& value : x) value = fast_exp(value - largest) * inverse;
  }
};

template <class T>
__global__ void __launch_bounds__(kBlock) softmax(T* out, const T* x, int64_t rows, int64_t width) {
  const int64_t at = row_index() * width;
  const int64_t count = row_index() < rows ? width : 0;
  const Normalizer<> normalizer(x + at, count);
  for (int64_t column = threadIdx.x * kPack; column < count; column += blockDim.x * kPack) {
    Pack values;
    load(values, x + at + column, count - column);
    normalizer.to_probabilities(values);
    store(out + at + column, values, count - column);
  }
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    softmax_backward(T* dx, const T* d_out, const T* out, int64_t rows, int64_t width) {
  const int64_t at = row_index() * width;
  const int64_t count = row_index() < rows ? width : 0;
  Pack y, dy;
  float expected = 0;
  for (int64_t column = threadIdx.x * kPack; column < count; column += blockDim.x * kPack) {
    load(y, out + at + column, count - column);
    load(dy, d_out + at + column, count - column);
    for (int i = 0; i < kPack; ++i) expected += y[i] * dy[i];
  }
  expected = reduce_row(expected, Plus());
  for (int64_t column = threadIdx.x * kPack; column < count; column += blockDim.x * kPack) {
    load(y, out + at + column, count - column);
    load(dy, d_out + at + column, count - column);
    for (int i = 0; i < kPack; ++i) y[i] *= dy[i] - expected;
    store(dx + at + column, y, count - column);
  }
}

template <class T, class Cap>
__global__ void __launch_bounds__(kBlock)
    cross_entropy(float* losses, T* logits, const int32_t* targets, int64_t rows, int width, int classes,
                  bool gradient, float limit) {
  const Cap cap(limit);
  const int64_t row = row_index();
  T* x = logits + row * width;
  const int target = row < rows ? targets[row] : -1;
  const int count = target >= 0 && target < classes ? classes : 0;
  // The thread that will overwrite the target's logit is the one that reads it.
  const bool reports = row < rows && threadIdx.x == (count > 0 ? target / kPack % blockDim.x : 0);
  const float chosen = reports && count > 0 ? cap.of(static_cast<float>(x[target])) : nanf("");
  const Normalizer<Cap> normalizer(x, count, cap);
  if (reports) losses[row] = target < 0 ? 0 : logf(normalizer.sum) + (normalizer.largest - chosen);
  if (!gradient || row >= rows) return;

  const auto write = [&](const Stored<T>& stored, int column) {
    Pack values, slopes;
    unpack(values, stored);
    for (int i = 0; i < kPack; ++i) slopes[i] = cap.apply(values[i]);
    normalizer.to_probabilities(values);
    if (count - column < kPack || target / kPack == column / kPack) {
      for (int i = 0; i < kPack; ++i)
        values[i] = column + i >= count ? 0 : values[i] - (column + i == target);
    }
    for (int i = 0; i < kPack; ++i) values[i] *= slopes[i];
    store(x + column, values, width - column);
  };
  const int step = blockDim.x * kPack;
  for (int column = threadIdx.x * kPack; column < width; column += 2 * step) {
    const Stored<T> first = fetch(x + column, count - column);
    const Stored<T> second = fetch(x + column + step, count - column - step);
    write(first, column);
    write(second, column + step);
  }
}

Grid grid_for(const Tensor& x) {
  return grid_of_rows(rows_of(x), row_block(ceil_div(x.size(-1), 2 * kPack), kBlock / 2));
}

}  // namespace

void Softmax::cuda() const {
  with_float(x.dtype(), [&]<class T>(T) {
    start("softmax", softmax<T>, grid_for(x), out.data<T>(), x.data<T>(), rows_of(x), x.size(-1));
  });
}

void SoftmaxBackward::cuda() const {
  with_float(out.dtype(), [&]<class T>(T) {
    start("softmax backward", softmax_backward<T>, grid_for(out), dx.data<T>(), d_out.data<T>(),
          out.data<T>(), rows_of(out), out.size(-1));
  });
}

void CrossEntropy::cuda() const {
  with_float(logits.dtype(), [&]<class T>(T) {
    using Cap = std::conditional_t<sizeof(T) == 2, RoughCap, Softcap>;
    start("cross-entropy", cap > 0 ? cross_entropy<T, Cap> : cross_entropy<T, NoCap>, grid_for(logits),
          losses.data<float>(), logits.data<T>(), targets.data<int32_t>(), rows_of(logits),
          static_cast<int>(logits.size(-1)), static_cast<int>(classes), gradient, cap);
  });
}

}  // namespace heed
