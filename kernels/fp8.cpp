// The CPU gains nothing from 8 bits. These bodies are here so that what is built on them can be tested on it.
#include "kernels/fp8.h"

#include <array>

#include "kernels/cpu.h"
#include "kernels/matmul.h"
#include "kernels/sum.h"

namespace heed {
namespace {

Tensor values_to_store(const Quantize& k) {
  if (!k.activation) return k.x;
  Tensor values = Tensor::empty(k.rows.shape(), DType::f32, Device::cpu);
  if (k.d_out) {
    launch(ActivateBackward{values, {}, k.d_out, k.x, *k.activation});
  } else {
    launch(Activate{values, k.x, *k.activation});
  }
  return values;
}

Tensor decoded(const Fp8Matrix& matrix) {
  const int fraction_bits = matrix.format == Fp8::e5m2 ? 2 : 3;
  const int least_exponent = matrix.format == Fp8::e5m2 ? -16 : -9;
  std::array<float, 256> table = {};
  for (int code = 0; code < 128; ++code) {
    const int doublings = std::max((code >> fraction_bits) - 1, 0);
    const float steps = code == 0x7f ? NAN : static_cast<float>(code - (doublings << fraction_bits));
    table[code] = std::ldexp(steps, least_exponent + doublings) * *matrix.unit.data<float>();
    table[code + 128] = -table[code];
  }
  Tensor values = Tensor::empty(matrix.bytes.shape(), DType::f32, Device::cpu);
  const uint8_t* codes = matrix.bytes.data<uint8_t>();
  std::transform(codes, codes + values.count(), values.data<float>(),
                 [&](uint8_t code) { return table[code]; });
  return values;
}

}  // namespace

Device Quantize::check() const {
  const Device device = x.device();
  require(x.rank() == 2 && x.count() > 0 && width() % kFp8Multiple == 0,
          "fp8: expected a matrix whose rows come to a multiple of ", kFp8Multiple, ", got ", x);
  require_dense("fp8: x", x, x.shape(), device == Device::cpu ? DType::f32 : DType::bf16, device);
  require(activation ? static_cast<bool>(d_out) == (format == Fp8::e5m2) : !d_out,
          "fp8: d_out needs an activation, whose gradient is E5M2 and whose result is E4M3");
  if (activation && d_out) Activate{d_out, x, *activation}.check();
  require_dense("fp8: rows", rows, {x.size(0), width()}, DType::u8, device);
  if (columns)
    require_dense("fp8: columns", columns, {width(), round_up(x.size(0), kFp8Multiple)}, DType::u8, device);
  if (column_sums) require_dense("fp8: column_sums", column_sums, {width()}, DType::f32, device);
  for (const Tensor& number : {unit, amax, expected_amax})
    require_dense("fp8: a unit or amax", number, {}, DType::f32, device);
  return device;
}

void Quantize::cpu() const {
  const Tensor matrix = values_to_store(*this);
  if (column_sums) add_column_sums(column_sums, matrix);
  const float* values = matrix.data<float>();
  const int64_t count = matrix.count();
  const float scale = fp8_scale(format, *expected_amax.data<float>());
  *unit.data<float>() = 1 / scale;
  float largest = *amax.data<float>();
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
  *amax.data<float>() = largest;

  auto* codes = rows.data<uint8_t>();
  vector_for(count, kGrain, [=, as = format](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) codes[i] = to_fp8(as, scaled_for_fp8(values[i], scale));
  });
  if (!columns) return;
  auto* transposed = columns.data<uint8_t>();
  const int64_t height = rows.size(0), padded = columns.size(1), across = width();
  for (int64_t column = 0; column < across; ++column) {
    for (int64_t row = 0; row < padded; ++row)
      *transposed++ = row < height ? codes[row * across + column] : 0;
  }
}

Device Fp8Matmul::check() const {
  const Device device = out.device();
  require(a.bytes.rank() == 2 && b.bytes.rank() == 2 && a.bytes.count() > 0 && b.bytes.count() > 0 &&
              b.bytes.size(0) % kFp8Multiple == 0 && b.bytes.size(1) % kFp8Multiple == 0 &&
              b.format == Fp8::e4m3,
          "fp8 matmul: the second factor must be E4M3, with sides that are multiples of ", kFp8Multiple,
          ", got ", a.bytes, " and ", b.bytes);
  for (const Fp8Matrix& factor : {a, b}) {
    require_dense("fp8 matmul: a factor", factor.bytes, {factor.bytes.size(0), b.bytes.size(1)}, DType::u8,
                  device);
    require_dense("fp8 matmul: a unit", factor.unit, {}, DType::f32, device);
  }
  const DType usual = device == Device::cpu ? DType::f32 : DType::bf16;
  require_dense("fp8 matmul: out", out, {a.bytes.size(0), b.bytes.size(0)},
                out.dtype() == DType::f32 && !bias ? DType::f32 : usual, device);
  if (bias) require_dense("fp8 matmul: bias", bias, {out.size(1)}, usual, device);
  require(!(bias && accumulate), "fp8 matmul: a bias cannot be combined with accumulation");
  return device;
}

// Tensor cores take fp8 at twice the rate that the floor is measured at, so its arithmetic counts half.
Cost Fp8Matmul::cost() const {
  const int64_t terms = a.bytes.size(1);
  return {matmul_flops(out, terms) / 2, traffic({out, accumulate ? out : Tensor(), a.bytes, b.bytes}),
          message(' ', out.size(0), "×", terms, "×", out.size(1))};
}

void Fp8Matmul::cpu() const { launch(Matmul{out, decoded(a), decoded(b).transpose(0, 1), bias, accumulate}); }

}  // namespace heed
