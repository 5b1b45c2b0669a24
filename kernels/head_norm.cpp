#include "kernels/head_norm.h"

#include <cmath>

#include "kernels/cpu.h"
#include "kernels/sum.h"

namespace heed {
namespace {

void require_heads_like(const char* name, const Tensor& y, const Tensor& x) {
  require(y && y.shape() == x.shape() && y.dtype() == x.dtype() && y.device() == x.device() &&
              (y.size(3) == 1 || y.stride(3) == 1),
          "qk_norm: ", name, " must be ", x, " with a contiguous last axis, got ", y, " with strides ",
          y.strides());
}

float mean_product(const float* a, const float* b, int64_t size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum / static_cast<float>(size);
}

float inverse_rms(const float* x, int64_t size, float epsilon) {
  return 1 / std::sqrt(mean_product(x, x, size) + epsilon);
}

// RoPE in place, by a position's cosines and sines. A `direction` of -1 rotates back.
void rotate_head(float* x, const float* sinusoids, int64_t half, float direction) {
#pragma omp simd
  for (int64_t i = 0; i < half; ++i) {
    const float first = x[i], second = x[half + i], sine = direction * sinusoids[half + i];
    x[i] = first * sinusoids[i] - second * sine;
    x[half + i] = second * sinusoids[i] + first * sine;
  }
}

}  // namespace

Device HeadNorm::check() const {
  require(x && x.rank() == 4 && x.size(3) >= 1 && x.size(3) <= kMaxHeadNormSize,
          "qk_norm: x must be [batch, heads, length, size], with a size of 1 to ", kMaxHeadNormSize, ", got ",
          x);
  require_heads_like("x", x, x);
  require_heads_like("the result", out, x);
  require_activations("qk_norm: weight", weight);
  require_dense("qk_norm: weight", weight, {x.size(3)}, x.dtype(), x.device());
  if (sinusoids) {
    require(x.size(3) % 2 == 0, "qk_norm: RoPE needs an even head size, got ", x);
    require_dense("qk_norm: sinusoids", sinusoids, {x.size(2), 2, x.size(3) / 2}, DType::f32, x.device());
  }
  return x.device();
}

void HeadNorm::cpu() const {
  const int64_t heads = x.size(1), length = x.size(2), size = x.size(3);
  const Strided inputs(x), outputs(out);
  const auto *scale = weight.data<float>(), *table = sinusoids.data<float>();
  vector_for(rows_of(x), rows_per_task(size), [&, size](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const HeadRow row(r, heads, length);
      const auto* in = row.in<float>(inputs);
      auto* y = row.in<float>(outputs);
      const float inverse = inverse_rms(in, size, epsilon);
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) y[i] = in[i] * inverse * scale[i];
      if (table != nullptr) rotate_head(y, table + row.position * size, size / 2, 1);
    }
  });
}

Device HeadNormBackward::check() const {
  const Device device = HeadNorm{dx, x, weight, sinusoids}.check();
  require_heads_like("d_out", d_out, x);
  if (d_weight) require_dense("qk_norm: d_weight", d_weight, weight.shape(), DType::f32, device);
  return device;
}

void HeadNormBackward::cpu() const {
  const int64_t heads = x.size(1), length = x.size(2), size = x.size(3);
  const int64_t grain = std::max<int64_t>(1, ceil_div(rows_of(x), parts()));
  const Tensor partial = Tensor::zeros({parts(), size}, DType::f32, Device::cpu);
  const Strided inputs(x), arrived(d_out), results(dx);
  const auto *scale = weight.data<float>(), *table = sinusoids.data<float>();
  auto* sums = partial.data<float>();
  vector_for(rows_of(x), grain, [&, size](int64_t begin, int64_t end) {
    float* d_scale = sums + begin / grain * size;
    for (int64_t r = begin; r < end; ++r) {
      const HeadRow row(r, heads, length);
      const auto* in = row.in<float>(inputs);
      auto* d = row.in<float>(results);
      // x has left the cache since forward, and the processor does not foresee these strides.
      const HeadRow later(std::min(r + 8, end - 1), heads, length);
      for (int64_t i = 0; i < size; i += 16) {
        for (const Strided* one : {&inputs, &arrived, &results})
          __builtin_prefetch(later.in<float>(*one) + i);
      }
      std::copy_n(row.in<float>(arrived), size, d);
      if (table != nullptr) rotate_head(d, table + row.position * size, size / 2, -1);
      const float inverse = inverse_rms(in, size, epsilon);
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) {
        d_scale[i] += d[i] * in[i] * inverse;
        d[i] *= scale[i];
      }
      const float along_x = mean_product(d, in, size) * inverse * inverse;
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) d[i] = inverse * (d[i] - in[i] * along_x);
    }
  });
  if (d_weight) add_column_sums(d_weight, partial);
}

}  // namespace heed
