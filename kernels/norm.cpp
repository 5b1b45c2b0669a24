#include "kernels/norm.h"

#include <cmath>
#include <utility>

#include "kernels/cpu.h"
#include "kernels/sum.h"

namespace heed {
namespace {

// out = x × the dropout factors of the elements from `index` on.
void drop(float* out, const float* x, int64_t count, const DropoutMask& mask, int64_t index) {
  for (int64_t start = 0; start < count; start += DropoutMask::kGroup) {
    float factors[DropoutMask::kGroup];
    mask.factors(index + start, factors);
    for (int64_t i = 0; i < std::min<int64_t>(DropoutMask::kGroup, count - start); ++i)
      out[start + i] = x[start + i] * factors[i];
  }
}

Device check_shared(const Tensor& sum, const Tensor& statistics, const Tensor& weight,
                    const Dropout& dropout) {
  require_activations("norm: the input", sum);
  require(sum.size(-1) >= 1 && sum.size(-1) <= kMaxNormWidth, "norm: the width must be 1 to ", kMaxNormWidth,
          ", got ", sum);
  require_dense("norm: statistics", statistics, {rows_of(sum), 2}, DType::f32, sum.device());
  require_dense("norm: weight", weight, {sum.size(-1)}, sum.dtype(), sum.device());
  dropout.check(sum.device());
  return sum.device();
}

}  // namespace

Device AddNorm::check() const {
  const Device device = check_shared(sum, statistics, weight, dropout);
  require_dense_like("norm: branch", branch, sum);
  require_dense_like("norm: out", out, sum);
  if (residual) require_dense_like("norm: residual", residual, sum);
  if (bias) require_dense_like("norm: bias", bias, weight);
  return device;
}

void AddNorm::cpu() const {
  const int64_t width = sum.size(-1);
  const DropoutMask mask(dropout, sum.count());
  const auto floats = [](const Tensor& x) { return static_cast<float*>(x.raw()); };
  vector_for(rows_of(sum), rows_per_task(width), [&, width](int64_t begin, int64_t end) {
    const float* scale = floats(weight);
    const float* shift = floats(bias);
    for (int64_t row = begin; row < end; ++row) {
      const float* added = floats(branch) + row * width;
      const float* before = residual ? floats(residual) + row * width : nullptr;
      float* x = floats(sum) + row * width;
      float* y = floats(out) + row * width;
      if (mask.is_active()) drop(x, std::exchange(added, x), width, mask, row * width);

#pragma omp simd
      for (int64_t i = 0; i < width; ++i) x[i] = before != nullptr ? before[i] + added[i] : added[i];
      // In a loop of its own, so that a sum that is normalised again gives the same bits.
      float total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t i = 0; i < width; ++i) total += x[i];
      const float mean = kind == NormKind::layer ? total / static_cast<float>(width) : 0;
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (int64_t i = 0; i < width; ++i) squares += (x[i] - mean) * (x[i] - mean);
      const float inverse = 1 / std::sqrt(squares / static_cast<float>(width) + epsilon);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i)
        y[i] = (x[i] - mean) * inverse * scale[i] + (shift != nullptr ? shift[i] : 0);
      floats(statistics)[2 * row] = mean;
      floats(statistics)[2 * row + 1] = inverse;
    }
  });
}

Device AddNormBackward::check() const {
  const Device device = check_shared(sum, statistics, weight, dropout);
  require_dense_like("norm: d_out", d_out, sum);
  require_dense_like("norm: d_residual", d_residual, sum);
  if (d_sum) require_dense_like("norm: d_sum", d_sum, sum);
  if (dropout) require_dense_like("norm: d_branch", d_branch, sum);
  if (d_weight) require_dense("norm: d_weight", d_weight, weight.shape(), DType::f32, device);
  if (d_bias) require_dense("norm: d_bias", d_bias, weight.shape(), DType::f32, device);
  return device;
}

void AddNormBackward::add_parameter_gradients(const Tensor& partial) const {
  if (d_weight) add_column_sums(d_weight, partial.select(0, 0));
  if (d_bias) add_column_sums(d_bias, partial.select(0, 1));
}

void AddNormBackward::cpu() const {
  const int64_t width = sum.size(-1);
  const int64_t grain = std::max(rows_per_task(width), ceil_div(rows_of(sum), 256));
  const int64_t parts = ceil_div(rows_of(sum), grain);
  const Tensor partial = Tensor::zeros({2, parts, width}, DType::f32, Device::cpu);
  const DropoutMask mask(dropout, sum.count());
  const auto floats = [](const Tensor& x) { return static_cast<float*>(x.raw()); };
  vector_for(rows_of(sum), grain, [&, width](int64_t begin, int64_t end) {
    const float* scale = floats(weight);
    float* d_scale = floats(partial) + begin / grain * width;
    float* d_shift = d_scale + parts * width;
    for (int64_t row = begin; row < end; ++row) {
      const float* x = floats(sum) + row * width;
      const float* dy = floats(d_out) + row * width;
      const float* passed = d_sum ? floats(d_sum) + row * width : nullptr;
      float* dx = floats(d_residual) + row * width;
      const float mean = floats(statistics)[2 * row];
      const float inverse = floats(statistics)[2 * row + 1];

      float along_ones = 0;
      float along_x = 0;
#pragma omp simd reduction(+ : along_ones, along_x)
      for (int64_t i = 0; i < width; ++i) {
        const float normal = (x[i] - mean) * inverse;
        along_ones += dy[i] * scale[i];
        along_x += dy[i] * scale[i] * normal;
        d_scale[i] += dy[i] * normal;
        d_shift[i] += dy[i];
      }
      along_ones = kind == NormKind::layer ? along_ones / static_cast<float>(width) : 0;
      along_x /= static_cast<float>(width);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        dx[i] = inverse * (dy[i] * scale[i] - along_ones - (x[i] - mean) * inverse * along_x) +
                (passed != nullptr ? passed[i] : 0);
      }
      if (mask.is_active()) drop(floats(d_branch) + row * width, dx, width, mask, row * width);
    }
  });
  add_parameter_gradients(partial);
}

}  // namespace heed
