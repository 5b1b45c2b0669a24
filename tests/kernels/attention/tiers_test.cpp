// Which tier flash attention's forward and backward go to: by the table, for GPUs that a test describes, and
// by the kernels that a real GPU is given.
#include "kernels/attention/softmax/tiers.h"

#include "kernels/gpu/device.h"
#include "trial.h"

namespace heed::test {
namespace {

constexpr Sizes sizes(int64_t queries, int64_t keys, int64_t dim) {
  return {2, 2, 2, queries, keys, dim, dim};
}

using Change = void (*)(Trial&);
void as_it_is(Trial& /*trial*/) {}
void deterministic(Trial& t) { t.call.deterministic = true; }
void dropout(Trial& t) { t.set_dropout(0.1F); }
void bias(Trial& t) { t.set_bias(t.random({t.call.q.size(2), t.call.k.size(2)})); }
void table(Trial& t) { t.set_table(t.random({2, 9})); }
void key_lengths(Trial& t) { t.call.key_lengths = Tensor::from(std::vector{100, 50}, {2}, t.lse.device()); }
void negative_scale(Trial& t) { t.call.scale = -1; }
void d_lse(Trial& t) { t.d_lse = Tensor::zeros(t.lse.shape(), DType::f32, t.lse.device()); }
void no_dq(Trial& t) { t.dq = {}; }
void odd_out(Trial& t) { t.out = laid_out(t.out, Layout::odd_offset); }
void odd_d_out(Trial& t) { t.d_out = laid_out(t.d_out, Layout::odd_offset); }
void mask(Trial& t) { t.call.mask = Tensor::from<uint8_t>({1}, {1}, t.lse.device()); }
void softcap(Trial& t) { t.call.softcap = 2; }
void capped_table(Trial& t) { softcap(t), table(t); }
void deterministic_table(Trial& t) { deterministic(t), table(t); }

struct Case {
  std::string forward, backward;
  Sizes sizes;
  DType dtype = DType::bf16;
  Change change = as_it_is;
  std::string first = {};  // HEED_ATTENTION
  int arch = 90;

  Trial trial(Device device) const {
    Trial result(sizes, dtype, device, Layout::packed);
    change(result);
    return result;
  }
};

const std::vector<Case> kCases = {
    {"narrow", "narrow", sizes(42, 42, 4), DType::f32, dropout},
    {"narrow", "narrow", sizes(128, 128, 8)},
    {"narrow", "short", sizes(42, 8, 8)},
    {"narrow", "portable_fp32", sizes(42, 42, 4), DType::f32, odd_d_out},
    {"short", "short", sizes(49, 49, 32), DType::bf16, bias},
    {"short", "short", sizes(5, 5, 20), DType::f16, capped_table, "", /*arch=*/75},
    {"short", "short", sizes(64, 128, 64), DType::bf16, d_lse},
    {"lopsided", "lopsided", sizes(256, 77, 64)},
    {"lopsided", "lopsided", sizes(256, 8, 64), DType::bf16, dropout, "", /*arch=*/86},
    {"lopsided", "cudnn", sizes(4, 512, 64)},
    {"lopsided", "hopper", sizes(4, 512, 128)},
    {"lopsided", "cudnn", sizes(4, 512, 256)},
    {"hopper", "hopper", {33, 4, 4, 1, 130, 72, 72}},
    {"hopper", "hopper", sizes(128, 128, 64)},
    {"hopper", "short", sizes(100, 100, 64), DType::bf16, deterministic_table},
    {"lopsided", "hopper", sizes(128, 1024, 64)},
    {"hopper", "hopper", sizes(129, 129, 8)},
    {"hopper", "hopper", sizes(256, 256, 80)},
    {"hopper", "hopper", sizes(256, 256, 128)},
    {"hopper", "hopper", sizes(256, 256, 64), DType::f16, dropout},
    {"hopper", "hopper", sizes(256, 256, 128), DType::bf16, dropout},
    {"hopper", "hopper", sizes(256, 256, 64), DType::bf16, deterministic},
    {"hopper", "hopper", sizes(256, 256, 128), DType::bf16, deterministic},
    {"hopper", "hopper", sizes(256, 256, 64), DType::bf16, bias},
    {"hopper", "hopper", sizes(256, 252, 64), DType::bf16, bias},
    {"hopper", "hopper", sizes(256, 256, 32), DType::bf16, table},
    {"hopper", "hopper", sizes(256, 256, 64), DType::bf16, key_lengths},
    {"hopper", "hopper", sizes(256, 256, 64), DType::bf16, mask},
    {"hopper", "hopper", sizes(256, 256, 64), DType::bf16, softcap},
    {"hopper", "hopper", sizes(256, 256, 64), DType::bf16, odd_d_out},
    {"hopper", "hopper", sizes(64, 64, 64), DType::bf16, as_it_is, "hopper"},
    {"hopper", "portable", sizes(256, 256, 64), DType::bf16, deterministic_table},
    {"hopper", "portable", sizes(256, 256, 64), DType::bf16, no_dq},
    {"hopper", "portable", sizes(256, 256, 64), DType::bf16, capped_table},
    {"hopper_wide", "hopper_wide", {2, 2, 2, 192, 192, 192, 128}},
    {"hopper_wide", "hopper_wide", sizes(192, 192, 256), DType::f16, dropout},
    {"hopper_wide", "hopper_wide", sizes(192, 20, 256)},
    {"cudnn", "cudnn", sizes(256, 256, 64), DType::bf16, odd_out},
    {"cudnn", "cudnn", sizes(256, 256, 64), DType::bf16, as_it_is, "cudnn"},
    {"cudnn", "portable", sizes(256, 256, 64), DType::bf16, d_lse, "cudnn"},
    {"portable", "portable", sizes(192, 192, 256), DType::bf16, table},
    {"portable", "portable", sizes(256, 256, 20)},
    {"portable", "portable", sizes(128, 128, 8), DType::bf16, as_it_is, "portable"},
    {"portable", "portable", sizes(256, 256, 64), DType::bf16, mask, "", /*arch=*/86},
    {"portable", "portable", sizes(256, 256, 64), DType::f16, as_it_is, "", /*arch=*/75},
    {"portable", "portable", sizes(256, 8, 20), DType::bf16, dropout},
    {"portable_fp32", "portable_fp32", sizes(256, 256, 64), DType::f32},
    {"plain", "plain", sizes(256, 256, 64), DType::f32, as_it_is, "", /*arch=*/75},
    {"plain", "plain", sizes(256, 256, 64), DType::bf16, negative_scale},
    {"plain", "plain", sizes(256, 256, 64), DType::bf16, as_it_is, "plain"},
    {"plain", "plain", sizes(256, 256, 64), DType::bf16, as_it_is, "", /*arch=*/75},
};

TierTarget described_gpu(int arch, std::string_view first = "") {
  return {.gpu = {.arch = arch, .multiprocessors = 132, .shared_memory = kHopperSharedBytes},
          .has_hopper = arch == 90,
          .first = first,
          .cap = arch == 90 ? "" : "HEED_MAX_ARCH",
          .asks_cudnn = false};
}

AttentionForward forward_of(const Trial& trial) { return {trial.out, trial.lse, trial.call}; }

// Where cuDNN is not installed, its calls go to the next tier.
std::string expected(const std::string& tier, const Trial& trial) {
  return tier == "cudnn" &&
                 !flash::cudnn_objection(forward_of(trial), {.gpu = {.arch = 90}, .asks_cudnn = false})
                      .empty()
             ? "portable"
             : tier;
}

std::string backward_of(const AttentionKernel& kernel) {
  return kernel.backward.empty() ? kernel.name : kernel.backward;
}

TEST(FlashTiers, TakeTheCallsThatTheyShould) {
  for (const Case& c : kCases) {
    SCOPED_TRACE(message("case ", &c - kCases.data()));
    const Trial trial = c.trial(Device::cpu);
    const AttentionKernel kernel =
        flash::kTiers.report(forward_of(trial), &trial, described_gpu(c.arch, c.first));
    EXPECT_EQ(kernel.name, expected(c.forward, trial)) << kernel.reason;
    EXPECT_EQ(backward_of(kernel), expected(c.backward, trial));
    EXPECT_EQ(kernel.reason.empty(), kernel.name != "portable" && kernel.name != "plain") << kernel.reason;
  }
}

TEST(FlashTiers, AReportNamesBackwardOnlyIfItDiffers) {
  Trial trial(sizes(256, 256, 64), DType::bf16, Device::cpu, Layout::odd_offset);
  EXPECT_EQ(flash::report(trial.call, false, described_gpu(90)).backward, "");
  deterministic_table(trial);
  const AttentionKernel kernel = flash::report(trial.call, false, described_gpu(90));
  EXPECT_EQ(kernel.name, "hopper");
  EXPECT_EQ(kernel.backward, "portable");
  trial.call.training = false;
  EXPECT_EQ(flash::report(trial.call, false, described_gpu(90)).backward, "");
}

TEST(FlashTiers, AFallbackSaysWhy) {
  const Trial trial(sizes(160, 160, 256), DType::f16, Device::cpu);
  const auto reason = [&](const TierTarget& target) {
    return flash::report(trial.call, false, target).reason;
  };
  EXPECT_EQ(reason(described_gpu(90, "portable")), "HEED_ATTENTION is portable");
  EXPECT_EQ(reason(described_gpu(86)), "HEED_MAX_ARCH leaves cuDNN out");
  EXPECT_EQ(reason(described_gpu(70)), "sm_70 has no tensor cores for fp16");
  TierTarget small = described_gpu(75);
  small.gpu.shared_memory = 65536;
  EXPECT_EQ(reason(small), "no tensor-core tile of this head size fits in 65536 bytes of shared memory");
}

TEST(FlashTiers, ScratchIsThatOfTheChosenTier) {
  const auto scratch = [](const Sizes& s, const char* first) {
    return flash::kTiers.scratch(Trial(s, DType::bf16, Device::cpu), described_gpu(90, first));
  };
  constexpr int64_t kBytes = 16;  // of a float in each of the four heads
  EXPECT_EQ(scratch(sizes(130, 130, 72), "hopper"), kBytes * 256 * 128);
  EXPECT_EQ(scratch(sizes(130, 130, 72), "portable"), kBytes * 192 * 96);
  EXPECT_EQ(scratch(sizes(130, 130, 72), "plain"), 0);
  EXPECT_EQ(scratch(sizes(130, 8, 72), "plain"), kBytes * 130 * 72);  // its fp32 output
}

// Most tiers' main kernels are named after them.
bool names_a_kernel_of(const std::string& tier, const std::string& kernels) {
  const auto has = [&](const std::string& name) { return kernels.find(name) != std::string::npos; };
  if (tier == "lopsided") return has("few_keys_") || has("split_keys_kernel");
  if (tier == "hopper_wide") return has("wide_kernel");
  return std::ranges::any_of(
      std::array{"_forward_kernel", "_backward_kernel", "_ordered_kernel", "_dk_dv_kernel", "_generated"},
      [&](const char* rest) { return has(tier + rest); });
}

using FlashTiersOnAGpu = OnEachDevice;

TEST_P(FlashTiersOnAGpu, RunWhatIsReported) {
  if (device() == Device::cpu || !TierTarget::current().has_hopper) GTEST_SKIP() << "needs a Hopper GPU";
  for (const Case& c : kCases) {
    SCOPED_TRACE(message("case ", &c - kCases.data()));
    const ScopedVariable first("HEED_ATTENTION", c.first);
    const ScopedVariable arch("HEED_MAX_ARCH", c.arch == 90 ? "" : std::to_string(c.arch));
    const Trial trial = c.trial(device());
    const std::string forward = kernels_queued_by([&] { launch(forward_of(trial)); });
    const std::string backward = kernels_queued_by([&] { launch<AttentionBackward>(trial); });
    for (const auto& tier : flash::kTiers.tiers) {
      const std::string name(tier.name);
      EXPECT_EQ(names_a_kernel_of(name, forward), name == expected(c.forward, trial)) << name << forward;
      EXPECT_EQ(names_a_kernel_of(name, backward), name == expected(c.backward, trial)) << name << backward;
    }
    const AttentionKernel kernel = flash::kTiers.report(forward_of(trial), &trial, TierTarget::current());
    EXPECT_EQ(kernel.name, expected(c.forward, trial));
    EXPECT_EQ(backward_of(kernel), expected(c.backward, trial));
    EXPECT_TRUE(trial.is_right());
  }
}

HEED_ON_EACH_DEVICE(FlashTiersOnAGpu);

}  // namespace
}  // namespace heed::test
