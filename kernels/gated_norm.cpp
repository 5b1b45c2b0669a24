#include "kernels/gated_norm.h"

#include <cmath>

#include "kernels/cpu.h"
#include "kernels/sum.h"

namespace heed {
namespace {

float inverse_rms(const float* x, int64_t size, float epsilon) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < size; ++i) squares += x[i] * x[i];
  return 1 / std::sqrt(squares / static_cast<float>(size) + epsilon);
}

}  // namespace

Device GatedNorm::check() const {
  const Tensor& x = call.x;
  require_activations("gated norm: x", x);
  require(x.size(-1) <= GatedNormCall::kWidest, "gated norm: x may be at most ", GatedNormCall::kWidest,
          " wide, got ", x);
  require_dense_like("gated norm: the gate", call.gate, x);
  require_dense_like("gated norm: the result", out, x);
  require_dense("gated norm: weight", call.weight, {x.size(-1)}, x.dtype(), x.device());
  return x.device();
}

void GatedNorm::cpu() const {
  const int64_t size = out.size(-1);
  const auto *x = call.x.data<float>(), *gate = call.gate.data<float>(), *weight = call.weight.data<float>();
  auto* y = out.data<float>();
  vector_for(rows_of(out), rows_per_task(size), [=, kind = call.kind, this](int64_t begin, int64_t end) {
    for (int64_t row = begin * size; row < end * size; row += size) {
      const float inverse = inverse_rms(x + row, size, call.epsilon);
#pragma omp simd
      for (int64_t i = 0; i < size; ++i)
        y[row + i] = x[row + i] * inverse * weight[i] * Opening(gate[row + i], kind).value;
    }
  });
}

Device GatedNormBackward::check() const {
  const Device device = GatedNorm{dx, call}.check();
  require_dense_like("gated norm: d_gate", d_gate, dx);
  require_dense_like("gated norm: d_out", d_out, dx);
  if (d_weight) require_dense("gated norm: d_weight", d_weight, call.weight.shape(), DType::f32, device);
  return device;
}

void GatedNormBackward::cpu() const {
  const int64_t size = dx.size(-1), grain = std::max<int64_t>(1, ceil_div(rows_of(dx), parts()));
  const Tensor partial = Tensor::zeros({parts(), size}, DType::f32, Device::cpu);
  const auto *x = call.x.data<float>(), *gate = call.gate.data<float>(), *weight = call.weight.data<float>();
  const auto* arrived = d_out.data<float>();
  auto *d = dx.data<float>(), *d_gates = d_gate.data<float>(), *sums = partial.data<float>();
  vector_for(rows_of(dx), grain, [=, kind = call.kind, this](int64_t begin, int64_t end) {
    float* d_scale = sums + begin / grain * size;
    for (int64_t row = begin * size; row < end * size; row += size) {
      const float inverse = inverse_rms(x + row, size, call.epsilon);
      float along = 0;  // the gradient's part along the normalised row
#pragma omp simd reduction(+ : along)
      for (int64_t i = 0; i < size; ++i) {
        const float normal = x[row + i] * inverse,
                    opened = arrived[row + i] * Opening(gate[row + i], kind).value;
        d_gates[row + i] = arrived[row + i] * normal * weight[i] * Opening(gate[row + i], kind).slope;
        d_scale[i] += opened * normal;
        d[row + i] = opened * weight[i];
        along += opened * weight[i] * normal;
      }
      along *= inverse / static_cast<float>(size);
#pragma omp simd
      for (int64_t i = row; i < row + size; ++i) d[i] = inverse * (d[i] - x[i] * along);
    }
  });
  if (d_weight) add_column_sums(d_weight, partial);
}

}  // namespace heed
