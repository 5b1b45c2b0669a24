// Map, Sum, Matmul and Generate.
#include <algorithm>
#include <numeric>

#include "kernels/generate.h"
#include "kernels/matmul.h"
#include "kernels/sum.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

using General = OnEachDevice;
HEED_ON_EACH_DEVICE(General);

// The elements of any view, found from its strides alone.
Values gather(const Tensor& view, const Tensor& whole) {
  const Values stored = values_of(whole);
  const int64_t first =
      (static_cast<char*>(view.raw()) - static_cast<char*>(whole.raw())) / size_of(view.dtype());
  Values values(view.count());
  for (int64_t i = 0; i < view.count(); ++i) {
    int64_t at = first;
    int64_t rest = i;
    for (int axis = view.rank() - 1; axis >= 0; rest /= view.size(axis--))
      at += rest % view.size(axis) * view.stride(axis);
    values[i] = stored[at];
  }
  return values;
}

TEST_P(General, MapTakesAnyStridesAndDtypes) {
  std::mt19937 random(2);
  const auto pick = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
  for (int trial = 0; trial < 150; ++trial) {
    const Shape shape = {1 + pick(3), 1 + pick(5), trial % 10 == 0 ? 1500 : 1 + pick(40)};
    std::vector<Tensor> wholes;
    std::vector<Tensor> views;
    for (int i = 0; i < 4; ++i) {
      const bool is_transposed = pick(4) == 0;
      const int64_t skipped = pick(2) * pick(9);
      const Shape stored = is_transposed ? Shape{shape[2] + skipped, shape[1], shape[0]}
                                         : with_width(shape, shape[2] + skipped);
      wholes.push_back(random_tensor(stored, static_cast<DType>(pick(3)), device(), trial * 4 + i));
      Tensor view =
          (is_transposed ? wholes[i].transpose(0, 2) : wholes[i]).slice(2, skipped, skipped + shape[2]);
      views.push_back(i > 0 && pick(3) == 0 ? view.slice(static_cast<int>(pick(3)), 0, 1) : view);
    }
    Values expected = gather(views[1].expand(shape), wholes[1]);
    const Values b = gather(views[2].expand(shape), wholes[2]);
    const Values c = gather(views[3].expand(shape), wholes[3]);
    for (size_t i = 0; i < expected.size(); ++i) expected[i] = expected[i] * b[i] + c[i];
    launch(Map{MapOp::multiply_add, views[0], views[1], views[2], views[3]});
    ASSERT_TRUE(is_close(gather(views[0], wholes[0]), expected, rounding_tolerance(views[0].dtype())))
        << trial;
  }
}

TEST_P(General, MapComputesEachFormula) {
  const Tensor a = Tensor::from<float>({0.25F, 4}, {2}, device());
  const Tensor b = Tensor::from<float>({0, 4}, {2}, device());
  EXPECT_TRUE(is_close(affine(a, 2, 1), {1.5, 9}));
  EXPECT_TRUE(is_close(map(MapOp::add, a, b), {0.25, 8}));
  EXPECT_TRUE(is_close(map(MapOp::subtract, b, a), {-0.25, 0}));
  EXPECT_TRUE(is_close(map(MapOp::multiply, a, b), {0, 16}));
  EXPECT_TRUE(is_close(map(MapOp::divide, b, a), {0, 1}));
  EXPECT_TRUE(is_close(map(MapOp::select, a, b), {0, 4}));
  EXPECT_TRUE(is_close(map(MapOp::less_equal, a, b), {0, 1}));
  EXPECT_TRUE(is_close(map(MapOp::equal, a, b), {0, 1}));
  EXPECT_TRUE(is_close(map(MapOp::clamp, a), {0.25, 1}));
  EXPECT_TRUE(is_close(map(MapOp::exp, a), {std::exp(0.25), std::exp(4.0)}));
  EXPECT_TRUE(is_close(map(MapOp::log, a), {std::log(0.25), std::log(4.0)}));
  EXPECT_TRUE(is_close(map(MapOp::sqrt, a), {0.5, 2}));
  EXPECT_TRUE(is_close(map(MapOp::tanh, a), {std::tanh(0.25), std::tanh(4.0)}));
  EXPECT_TRUE(is_close(map(MapOp::sigmoid, affine(b, -100)), {0.5, 0}));
  EXPECT_TRUE(is_close(map(MapOp::abs, affine(a, 1, -1)), {0.75, 3}));
  EXPECT_TRUE(is_close(map(MapOp::sign, affine(b, -1)), {0, -1}));
}

TEST_P(General, MapReadsAMissingInputAsZero) {
  const Tensor a = Tensor::from<float>({0.5F, -4}, {2}, device());
  EXPECT_TRUE(is_close(map(MapOp::less_equal, a), {0, 1}));
  EXPECT_TRUE(is_close(map(MapOp::multiply_add, a, a), {0.25, 16}));
}

TEST_P(General, IntegersAreCopiedExactly) {
  const Tensor x = Tensor::from<int32_t>({16777217, -5, 7, INT32_MAX}, {2, 2}, device());
  EXPECT_EQ(cast(x.transpose(0, 1), DType::i64).to_vector<int64_t>(),
            (std::vector<int64_t>{16777217, 7, -5, INT32_MAX}));
}

TEST_P(General, SumsOverTheMiddleAxis) {
  for (const DType dtype : float_dtypes(device())) {
    for (const Shape& shape : std::vector<Shape>{{1, 1, 1},
                                                 {3, 0, 2},
                                                 {5, 7, 3},
                                                 {1, 2001, 40},
                                                 {2, 600, 131},
                                                 {1, 40, 1030},
                                                 {700, 9, 1},
                                                 {2, 70001, 1}}) {
      const Tensor x = random_tensor(shape, dtype, device(), 3);
      const Values terms = values_of(x);
      Values expected(shape[0] * shape[2]);
      for (int64_t i = 0; i < x.count(); ++i)
        expected[i / (shape[1] * shape[2]) * shape[2] + i % shape[2]] += terms[i];
      const Tensor out = poisoned({shape[0], shape[2]}, DType::f32, device());
      launch(Sum{out, x});
      EXPECT_TRUE(is_close(out, expected)) << x;
      launch(Sum{out, x, true});
      EXPECT_TRUE(is_close(affine(out, 0.5F), expected)) << x;
    }
  }
}

TEST_P(General, SumToUndoesBroadcasting) {
  const Tensor x = generate({2, 3, 2}, device(), Counting{});
  EXPECT_TRUE(is_close(sum_to(x, {3, 1}), {14, 22, 30}));
  EXPECT_TRUE(is_close(sum_to(x.transpose(0, 2), {2, 1, 2}), {6, 24, 9, 27}));
  EXPECT_TRUE(is_close(sum_to(x, {}), {66}));
}

Values product_of(const Tensor& a, const Tensor& b) {
  const Values left = values_of(a);
  const Values right = values_of(b);
  const int64_t rows = a.size(1);
  const int64_t depth = a.size(2);
  const int64_t columns = b.size(2);
  Values product(a.size(0) * rows * columns);
  for (int64_t row = 0; row < a.size(0) * rows; ++row) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < columns; ++j)
        product[row * columns + j] += left[row * depth + k] * right[(row / rows * depth + k) * columns + j];
    }
  }
  return product;
}

TEST_P(General, MatmulTakesAnyLayout) {
  std::mt19937 random(4);
  const auto matrices = [&](int64_t count, int64_t rows, int64_t columns, DType dtype) {
    const auto make = [&](const Shape& shape) { return random_tensor(shape, dtype, device(), random()); };
    const unsigned layout = random() % 6;
    if (layout == 0) return make({count, columns, rows}).transpose(1, 2);
    if (layout == 1) return make({count, rows, columns + 3}).slice(2, 1, columns + 1);
    if (layout == 2) return make({count, rows, columns, 2}).select(3, 1);
    return make({layout == 3 ? 1 : count, layout == 4 ? 1 : rows, columns}).expand({count, rows, columns});
  };
  for (const DType dtype : float_dtypes(device())) {
    for (int trial = 0; trial < 40; ++trial) {
      const auto side = [&] { return Shape{1, 2, 7, 16, 65, 136}[random() % 6]; };
      const Tensor a = matrices(trial % 3 == 0 ? 3 : 1, side(), side(), dtype);
      const Tensor b = matrices(a.size(0), a.size(2), side(), dtype);
      const Shape shape = with_width(a.shape(), b.size(2));
      const Tensor bias = trial % 2 == 0
                              ? random_tensor({shape[2] + 1}, dtype, device(), 5).slice(0, 1, shape[2] + 1)
                              : Tensor();
      Values expected = product_of(a, b);

      const Tensor sums = full(shape, 1, DType::f32, device());
      launch(Matmul{.out = sums, .a = a, .b = b, .accumulate = true});
      ASSERT_TRUE(is_close(affine(sums, 1, -1), expected)) << trial;

      const Values shifts = bias ? values_of(bias) : Values(shape[2]);
      for (size_t i = 0; i < expected.size(); ++i) expected[i] += shifts[i % shape[2]];
      const Tensor out = poisoned(shape, dtype, device());
      launch(Matmul{out, a, b, bias});
      ASSERT_TRUE(is_close(out, expected)) << trial;
    }
  }
}

// Small whole numbers, which tf32 holds exactly.
TEST_P(General, MatmulTakesOneLongSideInTf32) {
  std::mt19937 random(5);
  const auto matrix = [&](int64_t rows, int64_t columns, bool transposed) {
    std::vector<float> values(rows * columns);
    for (float& value : values) value = static_cast<float>(random() % 15) - 7;
    const Tensor x = Tensor::from(values, {1, rows, columns}, device());
    return transposed ? x.view({1, columns, rows}).transpose(1, 2) : x;
  };
  numerics().tf32 = true;
  for (const Shape& sides : std::vector<Shape>{
           {2051, 16, 16}, {2052, 4, 132}, {2052, 132, 20}, {16, 2051, 48}, {132, 2100, 4}, {3, 2052, 20}}) {
    for (int layout = 0; layout < 4; ++layout) {
      const Tensor a = matrix(sides[0], sides[1], layout % 2 == 1),
                   b = matrix(sides[1], sides[2], layout >= 2);
      const Tensor bias = matrix(1, sides[2], false).view({-1});
      const Tensor out = poisoned({sides[0], sides[2]}, DType::f32, device());
      const Values product = product_of(a, b), shifts = values_of(bias);
      launch(Matmul{out, a.select(0, 0), b.select(0, 0)});
      EXPECT_EQ(values_of(out), product) << a << b << layout;
      launch(Matmul{out, a.select(0, 0), b.select(0, 0), bias});
      launch(Matmul{.out = out, .a = a.select(0, 0), .b = b.select(0, 0), .accumulate = true});
      Values twice = product;
      for (size_t i = 0; i < twice.size(); ++i) twice[i] += product[i] + shifts[i % sides[2]];
      EXPECT_EQ(values_of(out), twice) << a << b << layout;
    }
  }
  numerics().tf32 = false;
}

TEST_P(General, MatmulTakesMoreMatricesThanAGridAxisHolds) {
  const Tensor a = random_tensor({70000, 2, 3}, DType::f32, device(), 6);
  const Tensor out = poisoned({70000, 2, 2}, DType::f32, device());
  launch(Matmul{out, a, a.transpose(1, 2)});
  EXPECT_TRUE(is_close(out, product_of(a, a.transpose(1, 2))));
}

TEST_P(General, NormalNumbersHaveTheirMomentsOnEveryDevice) {
  const Normal normal = {.seed = 7, .site = 1, .mean = 1, .deviation = 2};
  const Values x = values_of(generate({100000}, device(), normal));
  EXPECT_NEAR(std::accumulate(x.begin(), x.end(), 0.0) / 1e5, 1, 0.03);
  EXPECT_NEAR(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / 1e5, 5, 0.1);
  EXPECT_TRUE(is_close(generate({100000}, Device::cpu, normal), x));
}

TEST_P(General, DropoutDependsOnTheIndexInTheWholeBatch) {
  const auto factors = [](Device where, const std::vector<int64_t>& state, uint32_t site, int64_t examples) {
    const Dropout dropout = {0.2F, Tensor::from(state, {3}, where), site, examples};
    return values_of(generate({examples, 1001}, where, DropoutFactors{{dropout, examples * 1001}}));
  };
  const Values whole = factors(device(), {1, 2, 0}, 3, 40);
  EXPECT_NEAR(static_cast<double>(std::ranges::count(whole, 0.0)) / 40040, 0.2, 0.01);
  EXPECT_EQ(std::ranges::count(whole, 0.0) + std::ranges::count(whole, 1.25), 40040);
  EXPECT_EQ(factors(device(), {1, 2, 37}, 3, 3), Values(whole.end() - 3003, whole.end()));
  EXPECT_EQ(factors(Device::cpu, {1, 2, 0}, 3, 40), whole);
  EXPECT_NE(factors(device(), {9, 2, 0}, 3, 40), whole);
  EXPECT_NE(factors(device(), {1, 9, 0}, 3, 40), whole);
  EXPECT_NE(factors(device(), {1, 2, 0}, 9, 40), whole);
}

TEST_P(General, RefusesMismatchedArguments) {
  const Tensor x = Tensor::zeros({2, 3}, DType::f32, device());
  EXPECT_TRUE(is_refused([&] { launch(Matmul{x, x, x}); }, {"matmul", "[2, 3]"}));
  EXPECT_TRUE(is_refused([&] { copy(x, x.transpose(0, 1)); }, {"[3, 2]", "[2, 3]"}));
  EXPECT_TRUE(is_refused([&] { sum_to(x, {2}); }, {"[2]", "[2, 3]"}));
}

}  // namespace
}  // namespace heed::test
