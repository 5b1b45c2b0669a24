#include "kernels/adamw.h"

#include "reference/rows.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

class Optimizer : public OnEachDevice {
 protected:
  static constexpr int64_t kLength = 130 * kDecayGroup;

  static AdamW make(DType dtype, const AdamWSettings& settings, const GuardRule& rule) {
    const Tensor master = random_tensor({kLength}, DType::f32, device(), 1);
    const auto zeros = [] { return Tensor::zeros({kLength}, DType::f32, device()); };
    const Tensor flags = Tensor::zeros({kLength / kDecayGroup}, DType::u8, device());
    fill(flags.slice(0, 0, 3), 1);
    const Tensor numbers = Tensor::zeros({StepGuard::kNumbers}, DType::f32, device());
    fill(numbers.select(0, offsetof(StepNumbers, loss_scale) / 4), 1);
    fill(numbers.select(0, offsetof(StepNumbers, lr) / 4), 0.125F);
    const StepGuard guard = {Tensor::zeros({StepGuard::kCounters}, DType::i64, device()), numbers, zeros(),
                             rule};
    return {master, cast(master, dtype), zeros(), zeros(), guard.gradients, flags, guard, settings};
  }

  // A step over four examples whose gradients sum to `gradients`.
  static StepNumbers step(const AdamW& optimizer, const Tensor& gradients, float loss_sum = 8) {
    copy(optimizer.gradients, gradients);
    copy(optimizer.guard.numbers.slice(0, 0, 2), Tensor::from<float>({loss_sum, 4}, {2}, device()));
    launch(optimizer.guard);
    launch(optimizer);
    EXPECT_EQ(values_of(optimizer.gradients), Values(kLength));
    return *static_cast<StepNumbers*>(optimizer.guard.numbers.to(Device::cpu).raw());
  }

  static Tensor constant(float value) { return full({1}, value, DType::f32, device()); }
};
HEED_ON_EACH_DEVICE(Optimizer);

TEST_P(Optimizer, FollowsTheFormulaWithAndWithoutClipping) {
  for (const DType dtype : float_dtypes(device())) {
    const AdamW optimizer =
        make(dtype, {.beta1 = 0.875F, .beta2 = 0.9375F, .weight_decay = 0.25F}, {.clip = 40});
    Values weights = values_of(optimizer.master);
    Values first(kLength);
    Values second(kLength);
    for (int t = 1; t <= 4; ++t) {
      const Tensor gradients = random_tensor({kLength}, DType::f32, device(), 10 + t, t % 2 == 0 ? 1 : 5);
      const Values sums = values_of(gradients);
      const double norm = std::sqrt(reference::dot(sums, sums)) / 4;
      for (int64_t i = 0; i < kLength; ++i) {
        const double gradient = sums[i] / 4 * std::min(1.0, 40 / norm);
        first[i] = 0.875 * first[i] + 0.125 * gradient;
        second[i] = 0.9375 * second[i] + 0.0625 * gradient * gradient;
        if (i < 3 * kDecayGroup) weights[i] *= 1 - 0.125 * 0.25;
        weights[i] -= 0.125 * first[i] / (1 - std::pow(0.875, t)) /
                      (std::sqrt(second[i] / (1 - std::pow(0.9375, t))) + 1e-8);
      }
      const StepNumbers numbers = step(optimizer, gradients);
      EXPECT_EQ(numbers.loss, 2);
      EXPECT_NEAR(numbers.grad_norm, norm, 1e-5 * norm);
      EXPECT_TRUE(is_close(optimizer.master, weights));
      EXPECT_EQ(values_of(optimizer.working), values_of(cast(optimizer.master, dtype)));
    }
  }
}

TEST_P(Optimizer, TheGuardTakesTheNormInParts) {
  StepGuard guard = make(DType::f32, {}, {}).guard;
  const Tensor gradients = full({kLength}, 2, DType::f32, device());
  for (int step = 0; step < 2; ++step) {
    for (const auto& [begin, end] : {std::pair<int64_t, int64_t>(0, 128), {128, 128}, {128, kLength}})
      launch(StepGuard{guard.counters, guard.numbers, gradients.slice(0, begin, end), {.decides = false}});
    guard.gradients = gradients.slice(0, 0, 0);
    launch(guard);
    EXPECT_TRUE(is_close(guard.number(&StepNumbers::grad_norm), {2 * std::sqrt(kLength)}));
    EXPECT_EQ(guard.counters.to_vector<int64_t>()[0], step + 1);
  }
}

TEST_P(Optimizer, NothingChangesOnceSomethingIsNotFinite) {
  for (const bool in_loss : {false, true}) {
    const AdamW optimizer = make(DType::f32, {}, {.scale_loss = in_loss});
    const Values before = values_of(optimizer.master);
    EXPECT_EQ(step(optimizer, constant(in_loss ? 1 : NAN), in_loss ? INFINITY : 1).diverged, 1);
    EXPECT_EQ(step(optimizer, constant(1)).diverged, 1);
    EXPECT_EQ(values_of(optimizer.master), before);
  }
}

TEST_P(Optimizer, AnOverflowHalvesTheLossScaleAndCleanStepsDoubleIt) {
  const AdamW optimizer = make(DType::f32, {}, {.scale_loss = true});
  const Values before = values_of(optimizer.master);
  const StepNumbers overflowed = step(optimizer, constant(INFINITY));
  EXPECT_EQ(overflowed.skipped, 1);
  EXPECT_EQ(overflowed.diverged, 0);
  EXPECT_EQ(overflowed.loss_scale, 0.5);
  EXPECT_EQ(values_of(optimizer.master), before);

  fill(optimizer.guard.counters.select(0, offsetof(UpdateCounters, clean_steps) / 8), 999);
  const StepNumbers clean = step(optimizer, constant(2));
  EXPECT_NEAR(clean.grad_norm, std::sqrt(kLength), 1e-3);  // 2, over 4 examples, at a scale of a half
  EXPECT_EQ(clean.loss_scale, 1);
  EXPECT_NE(values_of(optimizer.master), before);
}

}  // namespace
}  // namespace heed::test
