// The activation epilogues of gemm.cuh.
// A warp takes 32 × 64 results at a time, and a thread a patch of 8 × 8, as Fp8Writer wants them.
#include "kernels/fp8.cuh"
#include "kernels/fused/fused.h"
#include "kernels/fused/gemm.cuh"
#include "kernels/sum.h"

namespace heed {
namespace fused {

inline constexpr int kWarpRows = 32;

HEED_DEVICE int patch_row() { return lane() / 8 * kPack; }
HEED_DEVICE int patch_column() { return lane() % 8 * kPack; }

// The addresses of a patch's rows, from one register: left alone, the compiler keeps all eight for ever.
struct Patch {
  uint32_t first;

  HEED_DEVICE Patch(const Results& results, int row, int column) : first(results.address(row, column)) {
    asm volatile("" : "+r"(first));
  }
  HEED_DEVICE uint32_t operator[](int r) const { return (first ^ r * 16) + r * Results::kRowBytes; }
};

// Fp8Writer's twin.
struct Bf16Writer {
  BFloat16* out;
  int width;

  explicit Bf16Writer(const Tensor& x) : out(x.data<BFloat16>()), width(static_cast<int>(x.size(1))) {}

  HEED_DEVICE void begin() {}
  HEED_DEVICE void end(bool) {}

  template <class Yield>
  HEED_DEVICE void write(int64_t row, int column, const Yield& yield) {
    BFloat16* to = out + row * width + column;
    unrolled<kPack>([&](int r) {
      Pack values;
      yield(values, r);
      write_pack(to + r * width, values);
    });
  }
};

// What both directions know. `x` is the activation's input, and `width` its output's.
struct Layer {
  BFloat16* x;
  const float *left_unit, *right_unit;  // in fp8
  int rows, width;

  template <class Writer>
  HEED_DEVICE float unit() const {
    return std::is_same_v<Writer, Bf16Writer> ? 1 : *left_unit * *right_unit;
  }
  HEED_DEVICE bool holds(Corner at) const { return at.row < rows && at.column < width; }
};

// With swiglu, a tile holds 128 gates and then their values.
template <ActivationKind kKind, class Writer>
struct Forward {
  static constexpr int kInputs = inputs_per_output(kKind), kTileWidth = kTileColumns / kInputs;

  Writer writer;
  Layer layer;
  const BFloat16* bias;
  bool keeps_input;

  template <class Each>
  HEED_DEVICE void run(int warp, const Each& each) const {
    Writer out = writer;
    out.begin();
    const float unit = layer.unit<Writer>();
    const int column = warp * kPanel % kTileWidth + patch_column(), stride = kInputs * layer.width;
    each([&](const Results& results, Corner at) {
      at.column += column;
      if (!layer.holds(at)) return;
      Pack shifts[kInputs] = {};
      if (bias != nullptr)
        unrolled<kInputs>(
            [&](int part) { load_aligned(shifts[part], bias + part * layer.width + at.column); });
#pragma unroll 1
      for (int row = warp * kPanel / kTileWidth * kWarpRows + patch_row(); row < kGroupRows;
           row += kInputs * kWarpRows) {
        BFloat16* const x = layer.x + int64_t{at.row + row} * stride + at.column;
        const Patch patch(results, row, column);
        out.write(at.row + row, at.column, [&](Pack& values, int r) {
          unrolled<kInputs>([&](int part) {
            Pack in;
            read_results(in, patch[r] + part * (sizeof(Results) / 2));
            unrolled<kPack>([&](int i) { in[i] = in[i] * unit + shifts[part][i]; });
            if (keeps_input) write_pack(x + r * stride + part * layer.width, in);
            unrolled<kPack>(
                [&](int i) { values[i] = part == 0 ? activation_of<kKind>(in[i]) : values[i] * in[i]; });
          });
        });
      }
    });
    out.end(lane() == 0);
  }
};

template <ActivationKind kKind, class Writer>
struct Backward {
  static constexpr int kInputs = inputs_per_output(kKind);

  Writer writer;
  Layer layer;
  float* partial_sums;  // optional: a row for each warpgroup's rows

  // Writes the gradient of a thread's two patches. swiglu's values get theirs in a second part, until which
  // it waits in place of the results.
  template <int kPart>
  HEED_DEVICE void write(Writer& out, const Results& results, Corner at, int warp, float unit) const {
    constexpr int kAhead = 4 / kInputs;  // rows of x that registers have room for
    const int column = warp * kPanel + patch_column();
    Pack sums = {};
#pragma unroll 1
    for (int top = 0; top < kGroupRows; top += kWarpRows) {
      const int row = top + patch_row();
      const auto* const x = reinterpret_cast<const uint4*>(
          layer.x + int64_t{at.row + row} * (kInputs * layer.width) + at.column + column);
      const Patch patch(results, row, column);
      uint4 fetched[kPack][kInputs];
      const auto fetch_row = [&](int r) {
        unrolled<kInputs>(
            [&](int part) { fetched[r][part] = __ldcs(x + (r * kInputs + part) * (layer.width / kPack)); });
        __syncwarp();  // Without it, the compiler puts each load off until its value is needed.
      };
      if (kPart == 0) unrolled<kAhead>(fetch_row);
      out.write(at.row + row, kPart * layer.width + at.column + column, [&](Pack& values, int r) {
        read_results(values, patch[r]);
        if constexpr (kPart == 0) {
          if (r + kAhead < kPack) fetch_row(r + kAhead);
          Pack in, gated, d_gated;
          unpack(in, fetched[r][0]);
          unpack(gated, fetched[r][kInputs - 1]);
          unrolled<kPack>([&](int i) {
            const float arrived = values[i] * unit;
            d_gated[i] = arrived * activation_of<kKind>(in[i]);
            values[i] = arrived * activation_slope<kKind>(in[i]) * (kInputs == 2 ? gated[i] : 1);
          });
          if (kInputs == 2) overwrite_results(patch[r], d_gated);
        }
        unrolled<kPack>([&](int i) { sums[i] += values[i]; });
      });
    }
    if (partial_sums == nullptr) return;
    for (float& sum : sums) {
      sum += exchange(sum, 8);
      sum += exchange(sum, 16);
    }
    if (patch_row() > 0) return;
    const int64_t line = at.row / kGroupRows * kInputs + kPart;
    auto* const to = reinterpret_cast<float4*>(partial_sums + line * layer.width + at.column + column);
    to[0] = {sums[0], sums[1], sums[2], sums[3]};
    to[1] = {sums[4], sums[5], sums[6], sums[7]};
  }

  template <class Each>
  HEED_DEVICE void run(int warp, const Each& each) const {
    Writer out = writer;
    out.begin();
    const float unit = layer.unit<Writer>();
    each([&](const Results& results, Corner at) {
      if (!layer.holds({at.row, at.column + warp * kPanel})) return;
      write<0>(out, results, at, warp, unit);
      if constexpr (kInputs == 2) write<1>(out, results, at, warp, unit);
    });
    out.end(lane() == 0);
  }
};

bool takes(const Tensor& a, const Tensor& b, const Tensor& x, ActivationKind kind,
           std::initializer_list<Tensor> others) {
  return suits_epilogue(x, kind) && Operands::suit(a, b) && is_aligned(x) &&
         std::ranges::all_of(others, is_aligned);
}

Layer layer_of(const Tensor& x, ActivationKind kind, const Tensor& left_unit = {},
               const Tensor& right_unit = {}) {
  return {x.data<BFloat16>(), left_unit.data<float>(), right_unit.data<float>(), static_cast<int>(x.size(0)),
          static_cast<int>(x.size(1) / inputs_per_output(kind))};
}

template <Terms kTerms, class Writer>
void start_forward(const Tensor& a, const Tensor& b, const Tensor& bias, ActivationKind kind,
                   const Layer& layer, const Writer& writer, bool keeps_input = true) {
  // Only swiglu gains from a deep block, as the others have twice the results to activate.
  constexpr int64_t kDeepTerms = 3072;
  const Operands operands(a, b, kind == ActivationKind::swiglu);
  with_activation(kind, [&]<ActivationKind kKind>() {
    if constexpr (has_epilogue(kKind)) {
      const Forward<kKind, Writer> epilogue = {writer, layer, bias.data<BFloat16>(), keeps_input};
      if constexpr (kTerms == Terms::along && kKind == ActivationKind::swiglu) {
        if (a.size(1) >= kDeepTerms) return start_gemm<kTerms, /*kIsDeep=*/true>(operands, epilogue);
      }
      start_gemm<kTerms>(operands, epilogue);
    }
  });
}

template <Terms kTerms, class Writer>
void start_backward(const Tensor& a, const Tensor& b, const Tensor& d_bias, ActivationKind kind,
                    const Layer& layer, const Writer& writer) {
  const Operands operands(a, b);
  const Tensor partial =
      d_bias ? Tensor::empty({layer.rows / kGroupRows, d_bias.count()}, DType::f32, Device::cuda) : Tensor();
  with_activation(kind, [&]<ActivationKind kKind>() {
    if constexpr (has_epilogue(kKind))
      start_gemm<kTerms>(operands, Backward<kKind, Writer>{writer, layer, partial.data<float>()});
  });
  if (d_bias) add_column_sums(d_bias, partial);
}

}  // namespace fused

using namespace fused;

void MatmulActivate::cuda() const {
  const Tensor weight = matmul.b.transpose(-2, -1);
  if (!weight.is_contiguous() || !takes(matmul.a, weight, next.x, next.kind, {matmul.bias, next.out}))
    return launch_apart();
  start_forward<Terms::along>(matmul.a, weight, matmul.bias, next.kind, layer_of(next.x, next.kind),
                              Bf16Writer(next.out), keeps_input);
}

bool MatmulActivateBackward::suits_gpu() const {
  return matmul.b.is_contiguous() && !matmul.bias &&
         takes(matmul.a, matmul.b.transpose(-2, -1), next.x, next.kind, {next.dx});
}

void MatmulActivateBackward::cuda() const {
  if (!suits_gpu()) return launch_apart();
  start_backward<Terms::down>(matmul.a, matmul.b.transpose(0, 1), next.d_bias, next.kind,
                              layer_of(next.x, next.kind), Bf16Writer(next.dx));
}

void Fp8MatmulQuantize::cuda() const {
  const Tensor &a = matmul.a.bytes, &b = matmul.b.bytes;
  if (!next.activation || matmul.a.format != next.format || (next.d_out ? matmul.bias : next.column_sums) ||
      !takes(a, b, next.x, *next.activation, {matmul.bias, next.rows, next.columns}))
    return launch_apart();
  const ActivationKind kind = *next.activation;
  const Layer layer = layer_of(next.x, kind, matmul.a.unit, matmul.b.unit);
  if (next.d_out)
    return start_backward<Terms::e5m2>(a, b, next.column_sums, kind, layer, Fp8Writer<Fp8::e5m2>(next));
  start_forward<Terms::e4m3>(a, b, matmul.bias, kind, layer, Fp8Writer<Fp8::e4m3>(next));
}

}  // namespace heed
