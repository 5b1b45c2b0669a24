// The portable tiers: a mask's lists of tiles, softcap, each shape, and fp32 on tensor cores.
#include "kernels/attention/softmax/tiers.h"
#include "trial.h"

namespace heed::test {
namespace {

AttentionKernel kernel_on(const Trial& trial, int arch, int64_t shared_memory) {
  const TierTarget target = {.gpu = {.arch = arch, .multiprocessors = 82, .shared_memory = shared_memory},
                             .first = "portable"};
  return flash::kTiers.report({trial.out, trial.lse, trial.call}, &trial, target);
}

TEST(PortableTiers, Fp32NeedsTf32AndSharedMemory) {
  Trial trial({1, 2, 2, 200, 200, 256, 256}, DType::f32, Device::cpu);
  EXPECT_EQ(kernel_on(trial, 86, 101376).name, "portable_fp32");
  EXPECT_EQ(kernel_on(trial, 86, 101376).backward, "");
  EXPECT_EQ(kernel_on(trial, 86, 65536).name, "plain");
  EXPECT_EQ(kernel_on(trial, 75, 65536).reason, "sm_75 has no tensor cores for fp32");
  trial.call.softcap = 2;
  trial.set_table(trial.random({2, 9}));
  EXPECT_EQ(kernel_on(trial, 86, 101376).backward, "");
}

class Portable : public OnEachDevice {
 protected:
  // With two query heads on one key head, and lengths that end inside a tile.
  Trial trial_of(DType dtype, int64_t dim) const {
    return {{1, 2, 1, 140, 264, dim, dim}, dtype, device(), Layout::bthd};
  }

  // Blocks of 128 that are empty, full and mixed, in another order for each head.
  Tensor block_mask() const {
    Dice dice(1);
    std::vector<uint8_t> seen;
    for (int i = 0; i < 2 * 140 * 264; ++i) {
      const int kind = (i / (140 * 264) + i / 264 % 140 / 128 + i % 264 / 128) % 3;
      seen.push_back(kind == 1 || (kind == 2 && dice.one_in(2)) ? 1 : 0);
    }
    return Tensor::from(seen, {2, 140, 264}, device());
  }

  const ScopedVariable first_{"HEED_ATTENTION", "portable"};
};

TEST_P(Portable, EachWidthIsRightWithAndWithoutOptions) {
  if (device() == Device::cpu) GTEST_SKIP() << "needs a GPU";
  const ScopedVariable cap("HEED_MAX_SHARED_MEMORY", "101376");
  for (const DType dtype : {DType::f32, DType::f16}) {
    for (const int64_t dim : {24, 64, 72, 128, 200}) {
      Trial trial = trial_of(dtype, dim);
      trial.call.causal = true;
      EXPECT_TRUE(trial.is_right());
      trial.call.causal = false;
      trial.call.mask = block_mask();
      trial.set_bias(trial.random({1, 2, 140, 264}));
      trial.set_dropout(0.2F);
      EXPECT_TRUE(trial.is_right());
    }
  }
}

TEST_P(Portable, ASoftcapComesBeforeTheBiases) {
  if (device() == Device::cpu) GTEST_SKIP() << "needs a GPU";
  for (const DType dtype : float_dtypes(device())) {
    Trial trial = trial_of(dtype, 40);
    trial.call.softcap = 1.5F;
    trial.call.bias = trial.random({140, 264});
    trial.call.mask = block_mask();
    trial.set_dropout(0.2F);
    EXPECT_TRUE(trial.is_right());
    trial.set_bias(trial.call.bias);
    trial.set_table(trial.random({2, 9}));
    EXPECT_TRUE(trial.is_right());
  }
}

// Tensor cores round their sums towards 0, which adds up where all terms have one sign.
TEST_P(Portable, Fp32KeepsItsBoundOverManyKeys) {
  if (device() == Device::cpu) GTEST_SKIP() << "needs a GPU";
  Trial trial({1, 1, 1, 17, 60000, 16, 16}, DType::f32, device());
  fill(trial.call.v, 1.1F);
  EXPECT_TRUE(trial.is_right());
}

TEST_P(Portable, Fp32KeepsItsBoundWhereManyQueriesSeeOneKey) {
  for (const int64_t keys : {1, 20}) {
    Trial trial({1, 6, 1, 4000, keys, 192, 128}, DType::f32, device());
    trial.call.key_lengths = Tensor::from(std::vector{1}, {1}, device());
    trial.set_dropout(0.5F);
    EXPECT_TRUE(trial.is_right());
  }
}

TEST_P(Portable, Tf32TakesOneProduct) {
  Trial trial = trial_of(DType::f32, 64);
  if (attention_kernel(trial.call).name != "portable_fp32") GTEST_SKIP() << "needs tensor cores for tf32";
  const auto results = [&](bool tf32) {
    numerics().tf32 = tf32;
    trial.run();
    numerics().tf32 = false;
    return std::array{values_of(trial.out), values_of(trial.dq), values_of(trial.dk), values_of(trial.dv)};
  };
  const auto exact = results(false), rough = results(true);
  for (size_t i = 0; i < exact.size(); ++i) {
    EXPECT_NE(rough[i], exact[i]);
    EXPECT_TRUE(is_close(rough[i], exact[i], 4 * 0x1p-11));
  }
}

HEED_ON_EACH_DEVICE(Portable);

}  // namespace
}  // namespace heed::test
