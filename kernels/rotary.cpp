#include "kernels/rotary.h"

#include "kernels/cpu.h"

namespace heed {

Device Rotate::check() const {
  require_activations("rotary: x", x);
  require(x.rank() == 4, "rotary: x must be [batch, length, heads, size], got ", x);
  require_dense_like("rotary: out", out, x);
  require_dense("rotary: sinusoids", sinusoids, {x.size(1), 2, x.size(3) / 2}, DType::f32, x.device());
  return x.device();
}

void Rotate::cpu() const {
  const int64_t length = x.size(1);
  const int64_t heads = x.size(2);
  const int64_t size = x.size(3);
  const int64_t half = size / 2;
  const auto* table = sinusoids.data<float>();
  const auto* inputs = x.data<float>();
  auto* outputs = out.data<float>();
  vector_for(rows_of(x), rows_per_task(size), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* in = inputs + row * size;
      float* result = outputs + row * size;
      const float* cosines = table + row / heads % length * 2 * half;
      const int64_t pairs = row % heads < rotated_heads ? half : 0;
#pragma omp simd
      for (int64_t i = 0; i < pairs; ++i) {
        const float sine = direction * cosines[half + i];
        result[i] = in[i] * cosines[i] - in[half + i] * sine;
        result[half + i] = in[half + i] * cosines[i] + in[i] * sine;
      }
      std::copy(in + 2 * pairs, in + size, result + 2 * pairs);
    }
  });
}

}  // namespace heed
