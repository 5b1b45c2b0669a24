#include "kernels/fp8.cuh"
#include "kernels/sum.h"

namespace heed {
namespace {

constexpr int kAcross = 8, kDown = kThreads / kAcross;

struct Read {
  const BFloat16* x;

  __device__ void operator()(Pack& values, int64_t row, int column, int width) const {
    load_aligned(values, x + row * width + column);
  }
};

template <ActivationKind kKind>
struct Activation {
  const BFloat16* x;

  __device__ void operator()(Pack& values, int64_t row, int column, int width) const {
    const BFloat16* in = x + row * width * inputs_per_output(kKind) + column;
    load_aligned(values, in);
    for (float& value : values) value = activation_of<kKind>(value);
    if constexpr (kKind == ActivationKind::swiglu) {
      Pack gated;
      load_aligned(gated, in + width);
      for (int i = 0; i < kPack; ++i) values[i] *= gated[i];
    }
  }
};

template <ActivationKind kKind>
struct ActivationGradient {
  const BFloat16* x;
  const BFloat16* d_out;

  __device__ void operator()(Pack& values, int64_t row, int column, int width) const {
    const int outputs = width / inputs_per_output(kKind);
    const bool is_gated = kKind == ActivationKind::swiglu && column >= outputs;
    const int output = is_gated ? column - outputs : column;
    Pack in, gated;
    load_aligned(in, x + row * width + output);
    load_aligned(values, d_out + row * outputs + output);
    if constexpr (kKind == ActivationKind::swiglu) load_aligned(gated, x + row * width + outputs + output);
    for (int i = 0; i < kPack; ++i) {
      float slope = activation_slope<kKind>(in[i]);
      if constexpr (kKind == ActivationKind::swiglu)
        slope = is_gated ? activation_of<kKind>(in[i]) : slope * gated[i];
      values[i] *= slope;
    }
  }
};

// `partial_sums`, which is optional, gets a row for each block's rows.
template <Fp8 kFormat, class Yield>
__global__ void __launch_bounds__(kThreads, 2)
    quantize(Fp8Writer<kFormat> out, float* partial_sums, int64_t height, int width, Yield yield) {
  const int strips = ceil_div(width, kAcross * kPack);
  const int64_t band = blockIdx.x / strips;
  const int64_t row = (band * kDown + threadIdx.y) * kPack;
  const int column = (blockIdx.x % strips * kAcross + threadIdx.x) * kPack;
  Pack sums = {};
  out.begin();
  out.template write<false>(row, column, [&](Pack& values, int r) {
    // Past an edge, the last row or pack is read again.
    yield(values, min(row + r, height - 1), min(column, width - kPack), width);
    for (int i = 0; i < kPack; ++i) sums[i] += values[i] = row + r < height ? values[i] : 0;
  });
  out.end((threadIdx.y * kAcross + threadIdx.x) % 32 == 0);
  if (partial_sums == nullptr) return;
  reduce_column<kThreads>(sums);
  if (threadIdx.y == 0) store(partial_sums + band * width + column, sums, width - column);
}

}  // namespace

void Quantize::cuda() const {
  for (const Tensor& matrix : {rows, columns, x, d_out})
    require(is_aligned(matrix), "fp8: ", matrix, " is not 16-byte aligned");
  const int64_t height = x.size(0), bands = ceil_div(height, kDown * kPack);
  const Tensor partial = column_sums ? Tensor::empty({bands, width()}, DType::f32, Device::cuda) : Tensor();
  const Grid grid = {static_cast<unsigned>(bands * ceil_div(width(), kAcross * kPack)), {kAcross, kDown}};
  const auto run = [&]<Fp8 kFormat, class Yield>(const Yield& yield) {
    start("quantize", quantize<kFormat, Yield>, grid, Fp8Writer<kFormat>(*this), partial.data<float>(),
          height, static_cast<int>(width()), yield);
  };
  const BFloat16* in = x.data<BFloat16>();
  if (activation) {
    with_activation(*activation, [&]<ActivationKind kKind>() {
      if (d_out)
        return run.template operator()<Fp8::e5m2>(ActivationGradient<kKind>{in, d_out.data<BFloat16>()});
      run.template operator()<Fp8::e4m3>(Activation<kKind>{in});
    });
  } else if (format == Fp8::e4m3) {
    run.template operator()<Fp8::e4m3>(Read{in});
  } else {
    run.template operator()<Fp8::e5m2>(Read{in});
  }
  if (column_sums) add_column_sums(column_sums, partial);
}

}  // namespace heed
