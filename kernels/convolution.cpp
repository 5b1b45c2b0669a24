#include "kernels/convolution.h"

#include <cmath>

#include "kernels/cpu.h"
#include "kernels/math.h"
#include "kernels/sum.h"

namespace heed {
namespace {

// Writes the result, or if there is a `d_out`, the gradient of the convolution's sums.
void convolve(const Tensor& result, const Tensor& d_out, const ConvolutionCall& call) {
  const int64_t heads = call.x.size(2), size = call.x.size(3), channels = heads * size;
  const int64_t activated = (heads - call.plain_heads) * size, first_unit = (heads - call.unit_heads) * size;
  const TapReach reach(call);
  const auto *x = call.x.data<float>(), *weight = call.weight.data<float>(), *arrived = d_out.data<float>();
  auto* out = result.data<float>();
  parallel_for(call.x.size(0) * reach.length, rows_per_task(channels), [&](int64_t first, int64_t last) {
    std::vector<float> row(channels);
    const auto body = [=, sums = row.data()](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const float* own = x + token * channels;
        float* y = out + token * channels;
        for (int64_t c = 0; c < channels; ++c) sums[c] = weight != nullptr ? 0 : own[c];
        for (int64_t back = weight != nullptr ? reach(token, -1) : 0; back-- > 0;) {
          const float *tap = weight + (reach.taps - 1 - back) * channels, *earlier = own - back * channels;
#pragma omp simd
          for (int64_t c = 0; c < channels; ++c) sums[c] += tap[c] * earlier[c];
        }
#pragma omp simd
        for (int64_t c = 0; c < activated; ++c) y[c] = silu_of(sums[c]);
        std::copy(sums + activated, sums + channels, y + activated);

        const float* d = arrived != nullptr ? arrived + token * channels : y;
        for (int64_t head = first_unit; head < channels; head += size) {
          float squares = ConvolutionCall::kEpsilon, along = 0;
#pragma omp simd reduction(+ : squares, along)
          for (int64_t c = head; c < head + size; ++c) squares += y[c] * y[c], along += d[c] * y[c];
          const float inverse = 1 / std::sqrt(squares), share = arrived != nullptr ? along / squares : 0;
#pragma omp simd
          for (int64_t c = head; c < head + size; ++c) y[c] = inverse * (d[c] - share * y[c]);
        }
        if (arrived == nullptr) continue;
        std::copy_n(d, first_unit, y);
#pragma omp simd
        for (int64_t c = 0; c < activated; ++c) y[c] *= silu_slope(sums[c]);
      }
    };
    run_vectorized(body, first, last);
  });
}

}  // namespace

Device Convolve::check() const {
  const Tensor& x = call.x;
  require_activations("convolution: x", x);
  require(x.rank() == 4 && x.size(3) <= 2048 && std::min(call.plain_heads, call.unit_heads) >= 0 &&
              std::max(call.plain_heads, call.unit_heads) <= x.size(2),
          "convolution: x must be [batch, length, heads, a size of at most 2048], and have the ",
          call.plain_heads, " plain and ", call.unit_heads, " unit heads, got ", x);
  require_dense_like("convolution: the result", out, x);
  if (call.weight) {
    const Shape shape = {std::max<int64_t>(1, call.taps()), x.size(2) * x.size(3)};
    require_dense("convolution: weight", call.weight, shape, x.dtype(), x.device());
  }
  if (call.documents)
    require_dense("convolution: documents", call.documents, {x.size(0), x.size(1)}, DType::i32, x.device());
  return x.device();
}

void Convolve::cpu() const { convolve(out, {}, call); }

Device ConvolveBackward::check() const {
  const Device device = Convolve{dx, call}.check();
  require_dense_like("convolution: d_out", d_out, dx);
  if (d_weight) require_dense("convolution: d_weight", d_weight, call.weight.shape(), DType::f32, device);
  return device;
}

void ConvolveBackward::cpu() const {
  if (!call.weight) return convolve(dx, d_out, call);
  const Tensor d_sums = empty_like(dx),
               partial = Tensor::zeros({parts(), call.weight.count()}, DType::f32, Device::cpu);
  convolve(d_sums, d_out, call);
  const int64_t tokens = dx.size(0) * dx.size(1), channels = call.weight.size(1);
  const int64_t grain = std::max<int64_t>(1, ceil_div(tokens, parts()));
  const TapReach reach(call);
  const auto *x = call.x.data<float>(), *weight = call.weight.data<float>(), *arrived = d_sums.data<float>();
  auto *results = dx.data<float>(), *sums = partial.data<float>();
  vector_for(tokens, grain, [=](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      float* d = results + token * channels;
      std::fill_n(d, channels, 0.0F);
      for (int64_t ahead = reach(token, 1); ahead-- > 0;) {
        const int64_t tap = (reach.taps - 1 - ahead) * channels;
        const float* later = arrived + (token + ahead) * channels;
        float* d_tap = sums + begin / grain * reach.taps * channels + tap;
#pragma omp simd
        for (int64_t c = 0; c < channels; ++c)
          d[c] += weight[tap + c] * later[c], d_tap[c] += x[token * channels + c] * later[c];
      }
    }
  });
  if (d_weight) add_column_sums(d_weight, partial);
}

}  // namespace heed
