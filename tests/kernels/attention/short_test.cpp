// The short tier. Its blocks walk along the batch, so most batches here are several times what a GPU holds.
#include "trial.h"

namespace heed::test {
namespace {

class ShortOnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu_count() == 0 || gpu_info().arch < 75) GTEST_SKIP() << "no GPU with tensor cores";
  }

  static Trial trial_of(const Sizes& sizes, Layout layout = Layout::bthd) {
    const bool takes_bf16 = gpu_info().arch >= 80 && sizes.queries % 2 == 1;
    return {sizes, takes_bf16 ? DType::bf16 : DType::f16, Device::cuda, layout};
  }

  static void expect_right(const Trial& trial) {
    const ScopedVariable cap("HEED_MAX_ARCH", "89");  // Hopper's kernels would take the longest.
    const AttentionKernel kernel = attention_kernel(trial.call);
    EXPECT_EQ(kernel.name, "short");
    EXPECT_EQ(kernel.backward, "");
    EXPECT_TRUE(trial.is_right());
  }
};

TEST_F(ShortOnGpu, EveryCountOfKeysInEveryLayout) {
  Dice dice(1);
  for (const int64_t keys : {1, 2, 8, 16, 17, 32, 33, 64, 65, 96, 97, 128}) {
    const Sizes sizes = {3,
                         4,
                         dice.among({1, 2, 4}),
                         dice.between(1, keys > 64 ? 48 : 80),
                         keys,
                         dice.between(9, 64),
                         dice.between(1, 64)};
    Trial trial = trial_of(sizes, dice.layout());
    trial.call.causal = dice.one_in(2);
    if (dice.one_in(2)) trial.set_dropout(0.25F);
    if (dice.one_in(2)) trial.d_lse = random_tensor(trial.lse.shape(), DType::f32, Device::cuda, 2);
    expect_right(trial);
  }
}

TEST_F(ShortOnGpu, EveryBroadcastOfABiasOverALongBatch) {
  constexpr int64_t kBatch = 2500;
  Trial trial = trial_of({kBatch, 3, 3, 5, 7, 16, 16});
  for (const Shape& shape :
       {Shape{3, 5, 7}, {5, 7}, {kBatch, 3, 5, 7}, {kBatch, 1, 5, 7}, {kBatch, 1, 1, 7}, {3, 1, 7}}) {
    trial.set_bias(trial.random(shape));
    expect_right(trial);
  }
}

TEST_F(ShortOnGpu, ASequenceLeavesNothingToTheNext) {
  constexpr int64_t kBatch = 900, kLength = 18;
  Trial trial = trial_of({kBatch, 4, 2, kLength, kLength, 16, 16});
  Dice dice(2);
  std::vector<int32_t> lengths(kBatch);
  std::vector<uint8_t> mask(kBatch * kLength);
  for (int32_t& length : lengths) length = static_cast<int32_t>(dice.between(0, kLength));
  for (uint8_t& seen : mask) seen = dice.one_in(4) ? 0 : 1;
  trial.call.key_lengths = Tensor::from(lengths, {kBatch}, Device::cuda);
  trial.call.mask = Tensor::from(mask, {kBatch, 1, 1, kLength}, Device::cuda);
  trial.set_table(trial.random({4, 9}));
  const reference::Attention expected = trial.oracle();
  for (int64_t b = 0; b < kBatch; ++b) {
    for (const Tensor& x : {trial.call.k, trial.call.v})
      fill(x.select(0, b).slice(1, lengths[b], kLength), NAN);
  }
  trial.run();
  EXPECT_TRUE(trial.matches(expected));
}

TEST_F(ShortOnGpu, ASharedBiasHasTheSameGradientEveryTime) {
  Trial trial = trial_of({400, 6, 6, 49, 49, 32, 32});
  trial.set_bias(random_tensor({6, 49, 49}, DType::f32, Device::cuda, 3));
  trial.call.deterministic = true;
  trial.run();
  const Values first = values_of(trial.d_bias);
  trial.run();
  EXPECT_EQ(values_of(trial.d_bias), first);
}

// Backward over the first keys alone, from the output and the log-sum-exp of all of them.
TEST_F(ShortOnGpu, BackwardTakesAnOutputThatOtherKeysShare) {
  constexpr int64_t kOwn = 20;
  const Trial whole = trial_of({5, 2, 2, 30, 24, 40, 40});
  whole.run();
  AttentionBackward part = whole;
  for (Tensor* x : {&part.call.k, &part.call.v, &part.dk, &part.dv}) *x = x->slice(2, 0, kOwn);
  part.dq = {};
  for (const Tensor& x : {part.dk, part.dv}) fill(x, NAN);
  launch(part);
  EXPECT_TRUE(whole.matches(whole.oracle()));
}

}  // namespace
}  // namespace heed::test
