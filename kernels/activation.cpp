#include "kernels/activation.h"

#include "kernels/cpu.h"
#include "kernels/sum.h"

namespace heed {

Device Activate::check() const {
  require_activations("activation: x", x);
  require(x.size(-1) % inputs_per_output(kind) == 0, "swiglu: x must have an even width, got ", x);
  require_dense("activation: out", out, with_width(x.shape(), x.size(-1) / inputs_per_output(kind)),
                x.dtype(), x.device());
  return x.device();
}

void Activate::cpu() const {
  const int64_t width = out.size(-1);
  const auto* inputs = x.data<float>();
  auto* outputs = out.data<float>();
  with_activation(kind, [&]<ActivationKind kKind>() {
    vector_for(rows_of(x), rows_per_task(width), [=](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float* in = inputs + row * width * inputs_per_output(kKind);
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) {
          outputs[row * width + i] =
              activation_of<kKind>(in[i]) * (kKind == ActivationKind::swiglu ? in[width + i] : 1);
        }
      }
    });
  });
}

Device ActivateBackward::check() const {
  const Device device = Activate{d_out, x, kind}.check();
  require_dense_like("activation: dx", dx, x);
  if (d_bias) require_dense("activation: d_bias", d_bias, {x.size(-1)}, DType::f32, device);
  return device;
}

void ActivateBackward::cpu() const {
  const int64_t width = d_out.size(-1);
  const auto* inputs = x.data<float>();
  const auto* arrived = d_out.data<float>();
  auto* results = dx.data<float>();
  with_activation(kind, [&]<ActivationKind kKind>() {
    vector_for(rows_of(x), rows_per_task(width), [=](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float* in = inputs + row * width * inputs_per_output(kKind);
        float* result = results + row * width * inputs_per_output(kKind);
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) {
          const float dy = arrived[row * width + i], input = in[i];
          result[i] =
              dy * activation_slope<kKind>(input) * (kKind == ActivationKind::swiglu ? in[width + i] : 1);
          if constexpr (kKind == ActivationKind::swiglu) result[width + i] = dy * activation_of<kKind>(input);
        }
      }
    });
  });
  if (d_bias) add_column_sums(d_bias, dx);
}

}  // namespace heed
