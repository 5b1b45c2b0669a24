#include "kernels/muon.h"

#include <numeric>
#include <span>

#include "kernels/adamw.h"
#include "kernels/average.h"
#include "kernels/matmul.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

// A guard that has decided.
StepGuard decided(Device device, StepNumbers numbers, int64_t updates = 1) {
  const Tensor floats = Tensor::borrow(&numbers, {StepGuard::kNumbers}, {1}, DType::f32, Device::cpu);
  return {Tensor::from<int64_t>({updates, 0, 0, 0}, {StepGuard::kCounters}, device), floats.copied_to(device),
          Tensor::zeros({4}, DType::f32, device)};
}

// Where five iterations take a singular value.
double iterated(double x) {
  for (int i = 0; i < 5; ++i) x = 3.4445 * x - 4.7750 * std::pow(x, 3) + 2.0315 * std::pow(x, 5);
  return x;
}

// U · diag(singular) · Vᵀ, where U and V are reflections, each by a random vector.
Values with_singular_values(int64_t rows, int64_t columns, const Values& singular, unsigned seed) {
  const auto reflection = [&](int64_t size) {
    const Values v = values_of(random_tensor({size}, DType::f32, Device::cpu, seed + size));
    const double squares = std::inner_product(v.begin(), v.end(), v.begin(), 0.0);
    return [=](int64_t i, int64_t j) { return (i == j ? 1 : 0) - 2 * v[i] * v[j] / squares; };
  };
  const auto u = reflection(rows), v = reflection(columns);
  Values matrix(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    for (int64_t k = 0; k < std::ssize(singular); ++k)
      matrix[i] += u(i / columns, k) * singular[k] * v(i % columns, k);
  }
  return matrix;
}

using Muon = OnEachDevice;
HEED_ON_EACH_DEVICE(Muon);

TEST(MuonIterations, EndNearOne) {
  for (int i = 2; i <= 1000; ++i) EXPECT_NEAR(iterated(i / 1000.0), 0.945, 0.265) << i;
}

TEST_P(Muon, OrthogonalizingMovesOnlyTheSingularValues) {
  for (const auto& [rows, columns] : {std::pair(16, 16), {5, 33}, {40, 8}, {1, 7}}) {
    Values singular(std::min(rows, columns)), stack, expected;
    for (size_t k = 0; k < singular.size(); ++k) singular[k] = 0.6 * std::pow(0.75, k);
    Values moved = singular;
    std::ranges::transform(moved, moved.begin(), iterated);
    for (const unsigned seed : {1, 2, 3}) {
      std::ranges::copy(with_singular_values(rows, columns, singular, seed), back_inserter(stack));
      std::ranges::copy(with_singular_values(rows, columns, moved, seed), back_inserter(expected));
    }
    for (const DType dtype : float_dtypes(device())) {
      const Tensor x =
          Tensor::from(std::vector<float>(stack.begin(), stack.end()), {3, rows, columns}, device());
      // The polynomial's slope, of up to 6.5, multiplies each iteration's rounding.
      EXPECT_TRUE(
          is_close(values_of(orthogonalize(cast(x, dtype))), expected, 32 * rounding_tolerance(dtype)))
          << rows << " by " << columns << " in " << dtype;
    }
  }
}

TEST_P(Muon, AMatmulAddsAScaledAddend) {
  for (const DType dtype : float_dtypes(device())) {
    const Tensor a = random_tensor({2, 9, 24}, dtype, device(), 1),
                 b = random_tensor({2, 24, 17}, dtype, device(), 2);
    const Tensor addend = random_tensor({2, 9, 17}, dtype, device(), 3),
                 out = poisoned({2, 9, 17}, dtype, device());
    const Tensor product = poisoned(out.shape(), DType::f32, device());
    launch(Matmul{product, a, b});
    launch(MatmulAdd{{out, a, b}, 0.5F, addend, -3});
    EXPECT_TRUE(is_close(
        out, values_of(map(MapOp::add, affine(product, 0.5F), affine(cast(addend, DType::f32), -3)))));
    EXPECT_TRUE(is_refused([&] { launch(MatmulAdd{{out, a, b}, 1, a, 1}); }, {"addend", "[2, 9, 24]"}));
  }
}

TEST_P(Muon, TheMomentumAndTheUpdateTouchOnlyTheirMatricesAndNoneIfSkipped) {
  // The second shape takes several blocks of a GPU, and the odd offsets rule out vector loads.
  for (const MatrixBatch& batch : {MatrixBatch{3, 7, 2, {41, 8}}, MatrixBatch{131, 130, 2, {0, 17'031}}}) {
    const int64_t length = 2 * batch.elements() + 30;
    for (const DType dtype : float_dtypes(device())) {
      const Tensor momentum = random_tensor({length}, DType::f32, device(), 1, 1e-6F);
      const Tensor gradients = random_tensor({length}, DType::f32, device(), 2);
      const Tensor master = random_tensor({length}, DType::f32, device(), 3), working = cast(master, dtype);
      const Tensor directions = poisoned(batch.shape(), dtype, device());
      const Values g = values_of(gradients);
      Values means = values_of(momentum), weights = values_of(master), blends;

      const StepGuard skipping = decided(device(), {.lr = 0.5F, .skipped = 1, .gradient_factor = NAN});
      launch(MuonMomentum{directions, momentum, gradients, batch, skipping, 0.75F});
      launch(MuonUpdate{master, working, directions, batch, skipping, 2, 0.25F});
      EXPECT_EQ(values_of(directions), Values(directions.count()));
      EXPECT_EQ(values_of(momentum), means);
      EXPECT_EQ(values_of(master), weights);

      const StepGuard guard = decided(device(), {.lr = 0.5F, .gradient_factor = 1e-6F});
      launch(MuonMomentum{directions, momentum, gradients, batch, guard, 0.75F});
      launch(MuonUpdate{master, working, directions, batch, guard, 2, 0.25F});
      const Values rounded = values_of(directions);
      for (double& mean : means) mean *= 1e6;
      for (int matrix = 0; matrix < batch.count; ++matrix) {
        double squares = 0;
        for (int64_t i = batch.offsets[matrix], end = i + batch.elements(); i < end; ++i) {
          weights[i] -= 0.5 * (2 * rounded[blends.size()] + 0.25 * weights[i]);
          means[i] = 0.75 * means[i] + 0.25 * g[i];
          squares += std::pow(blends.emplace_back(0.75 * means[i] + 0.25 * g[i]), 2);
        }
        for (double& blend : std::span(blends).last(batch.elements())) blend *= 100 / std::sqrt(squares);
      }
      EXPECT_TRUE(
          is_close(values_of(affine(cast(directions, DType::f32), 100)), blends, rounding_tolerance(dtype)));
      EXPECT_TRUE(is_close(affine(momentum, 1e6F), means));
      EXPECT_TRUE(is_close(master, weights));
      EXPECT_EQ(values_of(working), values_of(cast(master, dtype)));
      const Tensor shorter = momentum.slice(0, 0, 50);
      EXPECT_TRUE(is_refused(
          [&] {
            launch(MuonMomentum{directions, shorter, shorter, batch, guard, 0});
          },
          {"does not lie within"}));
    }
  }
}

using UpdateRules = OnEachDevice;
HEED_ON_EACH_DEVICE(UpdateRules);

TEST_P(UpdateRules, AdamWTakesEachGroupsRateAndOnlyClearsAGroupWithout) {
  for (const DType dtype : float_dtypes(device())) {
    const auto filled = [](float value) { return full({4 * kDecayGroup}, value, DType::f32, device()); };
    const Tensor master = filled(1), working = cast(master, dtype), first = filled(0), gradients = filled(3);
    launch(AdamW{master,
                 working,
                 first,
                 filled(0),
                 gradients,
                 Tensor::from<uint8_t>({2, 0, 1, 3}, {4}, device()),
                 decided(device(), {.lr = 0.125F, .gradient_factor = 1}),
                 {.weight_decay = 0.5F},
                 {1, 0, 2, 4}});
    const auto last_of_each = [](const Tensor& x) { return x.view({4, -1}).select(1, kDecayGroup - 1); };
    EXPECT_TRUE(is_close(last_of_each(working), {0.625, 0.875, 1, 0.25}));
    EXPECT_TRUE(is_close(last_of_each(first), {0.3, 0.3, 0, 0.3}));
    EXPECT_EQ(values_of(gradients), Values(4 * kDecayGroup));
  }
}

TEST_P(UpdateRules, TheAverageWeighsEachUpdateAndNoSkippedStep) {
  const Tensor average = Tensor::zeros({1028}, DType::f32, device());
  const auto expect_after = [&](float weight, float skipped, int64_t updates, double expected) {
    launch(MovingAverage{average, full({1028}, weight, DType::f32, device()),
                         decided(device(), {.skipped = skipped}, updates), std::log(0.5F)});
    EXPECT_TRUE(is_close(average, Values(1028, expected))) << updates;
  };
  expect_after(9, 1, 0, 9);
  expect_after(1, 0, 1, 1);
  expect_after(4, 0, 2, (1 + 2 * 4) / 3.0);
  expect_after(4, 1, 2, (1 + 2 * 4) / 3.0);
  expect_after(3, 0, 3, (1 + 2 * 4 + 4 * 3) / 7.0);
}

}  // namespace
}  // namespace heed::test
