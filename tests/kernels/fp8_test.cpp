#include "kernels/fp8.h"

#include <numeric>

#include "kernels/fused/fused.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

// From the formats' definition: a sign, an exponent with a bias of 7 or 15, and a fraction.
double value_of(Fp8 format, int code) {
  const int fractions = format == Fp8::e4m3 ? 8 : 4;
  const int exponent = (code & 127) / fractions, bias = format == Fp8::e4m3 ? 7 : 15;
  if (format == Fp8::e4m3 ? (code & 127) == 127 : exponent == 31) return NAN;
  const double significand = (exponent > 0 ? 1 : 0) + static_cast<double>(code % fractions) / fractions;
  return (code < 128 ? 1 : -1) * std::ldexp(significand, std::max(exponent, 1) - bias);
}

double nearest(Fp8 format, double value) {
  const double magnitude = std::min(std::abs(value), 1e6);
  double best = 0;
  for (int code = 1; code < 128; ++code) {
    const double gain = std::abs(best - magnitude) - std::abs(value_of(format, code) - magnitude);
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = value_of(format, code);
  }
  return std::copysign(best, value);
}

Values values_in(const Fp8Matrix& matrix) {
  const double unit = values_of(matrix.unit)[0];
  Values table, values;
  for (int code = 0; code < 256; ++code) table.push_back(value_of(matrix.format, code) * unit);
  for (const uint8_t code : matrix.bytes.to_vector<uint8_t>()) values.push_back(table[code]);
  return values;
}

class Fp8Kernels : public OnEachDevice {
 protected:
  static DType dtype() { return device() == Device::cpu ? DType::f32 : DType::bf16; }

  static Quantize quantized(Quantize k, float expected_amax, const Fp8Matmul* source = nullptr) {
    const int64_t padded = round_up(k.x.size(0), 16);
    k.rows = full({k.x.size(0), k.width()}, 0x7f, DType::u8, device());  // NaN, like the next
    k.columns = full({k.width(), padded}, 0x7f, DType::u8, device());
    k.unit = poisoned({}, DType::f32, device());
    k.amax = full({}, 0x1p-20F, DType::f32, device());
    k.expected_amax = full({}, expected_amax, DType::f32, device());
    source != nullptr ? launch(Fp8MatmulQuantize{*source, k}) : launch(k);
    return k;
  }

  // A `source` rounds the values on their way.
  static void expect_stored(Quantize k, const Values& expected, const Fp8Matmul* source = nullptr) {
    const int64_t height = k.x.size(0), width = k.width();
    const double power = k.activation == ActivationKind::relu2 && !k.d_out ? 2 : 1;  // A square doubles that.
    const double tolerance = power * rounding_tolerance(source != nullptr ? dtype() : DType::f32);
    if (source == nullptr || k.d_out) k.column_sums = full({width}, 1, DType::f32, device());
    const double amax = std::abs(std::ranges::max(expected, {}, [](double x) { return std::abs(x); }));
    k = quantized(k, static_cast<float>(amax), source);
    EXPECT_TRUE(is_close(values_of(k.amax), {amax}, tolerance));
    const Values rows = values_in({k.rows, k.unit, k.format}),
                 columns = values_in({k.columns, k.unit, k.format});
    const double half_step = k.format == Fp8::e4m3 ? 0x1p-4 : 0x1p-3;
    Values sums(width, 1), transposed(columns.size(), 0);
    for (int64_t i = 0; i < height * width; ++i) {
      ASSERT_NEAR(rows[i], expected[i], half_step * std::abs(expected[i]) + tolerance * amax)
          << "element " << i;
      sums[i % width] += expected[i];
      transposed[i % width * k.columns.size(1) + i / width] = rows[i];
    }
    EXPECT_EQ(columns, transposed);
    EXPECT_TRUE(!k.column_sums || is_close(values_of(k.column_sums), sums, tolerance));
  }
};

TEST_P(Fp8Kernels, EveryBf16ValueGoesToTheNearestOrToNan) {
  std::vector<float> all(1 << 16);
  for (uint32_t bits = 0; bits < all.size(); ++bits) all[bits] = std::bit_cast<float>(bits << 16);
  const Tensor x = cast(Tensor::from(all, {256, 256}), dtype()).to(device());
  for (const Fp8 format : {Fp8::e4m3, Fp8::e5m2}) {
    const Quantize k = quantized({.format = format, .x = x}, 0);
    const Values stored = values_in({k.rows, k.unit, format});
    for (size_t i = 0; i < all.size(); ++i) {
      ASSERT_TRUE(!std::isfinite(all[i]) ? std::isnan(stored[i]) : stored[i] == nearest(format, all[i]))
          << all[i] << " became " << stored[i];
    }
  }
}

TEST(Fp8Scale, IsAPowerOfTwoThatLeavesRoomAboveThePeak) {
  for (const float amax : {1e-12F, 0.999F, 1.0F, 1.999F, 3e3F, 1e12F}) {
    int exponent = 0;
    EXPECT_EQ(std::frexp(fp8_scale(Fp8::e4m3, amax), &exponent), 0.5F);
    EXPECT_TRUE(amax * fp8_scale(Fp8::e4m3, amax) >= 128 && 1.75F * amax * fp8_scale(Fp8::e4m3, amax) <= 448);
    EXPECT_TRUE(amax * fp8_scale(Fp8::e5m2, amax) >= 2048 && 14 * amax * fp8_scale(Fp8::e5m2, amax) <= 57344);
  }
  for (const float amax : {1e-44F, kInfinity})
    EXPECT_TRUE(std::isnormal(std::pow(fp8_scale(Fp8::e5m2, amax), 2.0F)));
}

TEST_P(Fp8Kernels, StoreRowsColumnsSumsAndPeakAtAnyHeight) {
  for (const Shape& shape : {Shape{1, 16}, Shape{9, 48}, Shape{255, 64}, Shape{257, 80}, Shape{530, 144}}) {
    SCOPED_TRACE(message(shape));
    const Tensor x = random_tensor(shape, dtype(), device(), 1, 300);
    for (const Fp8 format : {Fp8::e4m3, Fp8::e5m2}) expect_stored({.format = format, .x = x}, values_of(x));
  }
}

TEST_P(Fp8Kernels, StoreEachActivationAndItsGradient) {
  using enum ActivationKind;
  for (const ActivationKind kind : {gelu, swiglu, relu, relu2, silu}) {
    SCOPED_TRACE(static_cast<int>(kind));
    const Tensor x = random_tensor({37, 80 * inputs_per_output(kind)}, dtype(), device(), 1, 2);
    const Tensor d_out = random_tensor({37, 80}, dtype(), device(), 2, 0.01F);
    const auto exact = [](const Tensor& t) { return cast(t.to(Device::cpu), DType::f32); };
    const Tensor out = empty_like(exact(d_out)), dx = empty_like(exact(x));
    launch(Activate{out, exact(x), kind});
    launch(ActivateBackward{dx, {}, exact(d_out), exact(x), kind});
    expect_stored({.x = x, .activation = kind}, values_of(out));
    expect_stored({.format = Fp8::e5m2, .x = x, .activation = kind, .d_out = d_out}, values_of(dx));
  }
}

TEST_P(Fp8Kernels, MultiplyWithABiasOrIntoASum) {
  if (device() == Device::cuda && gpu_info().arch < 89) GTEST_SKIP() << "this GPU has no fp8";
  constexpr int64_t kColumns = 48, kDepth = 80;
  const Quantize right =
      quantized({.x = random_tensor({kColumns, kDepth}, dtype(), device(), 1, 0.02F)}, 0.1F);
  const Tensor bias = random_tensor({kColumns}, dtype(), device(), 2);
  for (const int64_t rows : {1, 37, 256}) {
    for (const Fp8 format : {Fp8::e4m3, Fp8::e5m2}) {
      const Quantize left =
          quantized({.format = format, .x = random_tensor({rows, kDepth}, dtype(), device(), 3, 9)}, 40);
      const Fp8Matrix a = {left.rows, left.unit, format}, b = {right.rows, right.unit};
      const Values of_a = values_in(a), of_b = values_in(b), shift = values_of(bias);
      const bool is_forward = format == Fp8::e4m3;
      Values expected;
      for (int64_t i = 0; i < rows * kColumns; ++i) {
        expected.push_back(
            std::inner_product(&of_a[i / kColumns * kDepth], &of_a[i / kColumns * kDepth] + kDepth,
                               &of_b[i % kColumns * kDepth], is_forward ? shift[i % kColumns] : 1.0));
      }
      const Tensor out =
          full({rows, kColumns}, is_forward ? NAN : 1, is_forward ? dtype() : DType::f32, device());
      launch(Fp8Matmul{out, a, b, is_forward ? bias : Tensor(), !is_forward});
      // Tensor cores add fp8 products with fewer bits than fp32 has, but more than bf16.
      EXPECT_TRUE(is_close(values_of(out), expected, rounding_tolerance(dtype()))) << rows << " rows";
    }
  }
}

// On a GPU the shapes are those of fused_test.cpp.
TEST_P(Fp8Kernels, StoreTheActivationOfAMatmulAndItsGradient) {
  if (device() == Device::cuda && gpu_info().arch < 89) GTEST_SKIP() << "this GPU has no fp8";
  const int64_t side = device() == Device::cpu ? 32 : 2112, depth = 400;
  const auto factor = [&](int64_t rows, Fp8 format, float deviation) {
    const Tensor x =
        random_tensor({rows, depth}, dtype(), device(), rows + static_cast<int>(format), deviation);
    const Quantize k = quantized({.format = format, .x = x}, 5 * deviation);
    return Fp8Matrix{k.rows, k.unit, format};
  };
  const auto exact = [](const Tensor& t) { return t ? cast(t.to(Device::cpu), DType::f32) : t; };
  const auto exact_product = [&](const Fp8Matmul& k) {
    const auto on_cpu = [&](const Fp8Matrix& m) {
      return Fp8Matrix{m.bytes.to(Device::cpu), exact(m.unit), m.format};
    };
    Tensor out = Tensor::empty(k.out.shape(), DType::f32, Device::cpu);
    launch(Fp8Matmul{out, on_cpu(k.a), on_cpu(k.b), exact(k.bias)});
    return out;
  };
  for (const ActivationKind kind : {ActivationKind::gelu, ActivationKind::swiglu, ActivationKind::relu2}) {
    SCOPED_TRACE(static_cast<int>(kind));
    const int64_t rows = side + 64, width = side * inputs_per_output(kind);
    const Tensor hidden = poisoned({rows, width}, dtype(), device());
    const Fp8Matmul up = {hidden, factor(rows, Fp8::e4m3, 1), factor(width, Fp8::e4m3, 0.1F),
                          random_tensor({width}, dtype(), device(), 1)};
    const Tensor true_hidden = exact_product(up), out = Tensor::empty({rows, side}, DType::f32, Device::cpu);
    launch(Activate{out, true_hidden, kind});
    expect_stored({.x = hidden, .activation = kind}, values_of(out), &up);
    EXPECT_TRUE(is_close(hidden, values_of(true_hidden)));

    const Fp8Matmul back = {poisoned({rows, side}, dtype(), device()), factor(rows, Fp8::e5m2, 3),
                            factor(side, Fp8::e4m3, 0.1F)};
    const Tensor dx = empty_like(true_hidden);
    launch(ActivateBackward{dx, {}, exact_product(back), exact(hidden), kind});
    expect_stored({.format = Fp8::e5m2, .x = hidden, .activation = kind, .d_out = back.out}, values_of(dx),
                  &back);
  }
}

TEST_P(Fp8Kernels, RefuseRowsThatTensorCoresDoNotTake) {
  EXPECT_TRUE(is_refused(
      [] {
        quantized({.x = random_tensor({4, 24}, dtype(), device(), 1)}, 1);
      },
      {"16", "24"}));
}

HEED_ON_EACH_DEVICE(Fp8Kernels);

}  // namespace
}  // namespace heed::test
