// Which tiers, tiles and segments lightning takes on each GPU. None of this needs one.
#include <gtest/gtest.h>

#include "kernels/attention/linear/lightning.h"
#include "kernels/attention/linear/plan.h"

namespace heed::test {
namespace {

using namespace lightning;

GpuInfo gpu_with(int arch, int64_t shared_memory) { return {"", arch, 132, shared_memory}; }
const TierTarget kH100 = {gpu_with(90, 232448), true};

// "forward / backward" of a call on bf16 heads of 64, after change(call).
template <class Change>
std::string tiers_of(const TierTarget& target, const Change& change, bool learns_slopes = false) {
  Pool pool(Pool::Mode::dry);
  const AllocatorScope dry(pool);
  const Tensor x = Tensor::empty({2, 4, 256, 64}, DType::bf16, Device::cuda);
  LightningCall call = {x, x, x, Tensor::empty({4}, DType::f32, Device::cuda)};
  change(call);
  const AttentionKernel kernel = report(call, learns_slopes, target);
  return kernel.name + " / " + (kernel.backward.empty() ? kernel.name : kernel.backward);
}

TEST(LightningPlan, EachCallTakesItsTiers) {
  const auto as_it_is = [](LightningCall&) {};
  EXPECT_EQ(tiers_of(kH100, as_it_is), "hopper / hopper");
  EXPECT_EQ(tiers_of(kH100, as_it_is, true), "hopper / hopper");
  EXPECT_EQ(tiers_of({gpu_with(86, 101376)}, as_it_is), "portable / portable");
  EXPECT_EQ(tiers_of({gpu_with(75, 65536)}, as_it_is), "plain / plain");
  EXPECT_EQ(tiers_of({kH100.gpu, true, "cudnn"}, as_it_is), "portable / portable");
  EXPECT_EQ(tiers_of({kH100.gpu, true, "plain"}, as_it_is), "plain / plain");
  EXPECT_EQ(tiers_of(kH100, [](LightningCall& call) { call.causal = false; }), "portable / portable");
  EXPECT_EQ(tiers_of(kH100, [](LightningCall& call) { call.normalize = true; }), "portable / plain");
  const auto grouped = [](LightningCall& call) { call.k = call.v = call.k.slice(1, 0, 2); };
  EXPECT_EQ(tiers_of(kH100, grouped), "hopper / hopper and portable");
  const auto in_fp32 = [](LightningCall& call) {
    call.q = call.k = call.v = Tensor::empty(call.q.shape(), DType::f32, Device::cuda);
  };
  EXPECT_EQ(tiers_of(kH100, in_fp32), "split / split");
  EXPECT_EQ(tiers_of({gpu_with(75, 65536)}, in_fp32), "plain / plain");
  const auto unaligned = [](LightningCall& call) {
    call.q = Tensor::empty({2, 4, 256, 65}, DType::bf16, Device::cuda).slice(3, 1, 65);
  };
  EXPECT_EQ(tiers_of(kH100, unaligned), "hopper / hopper");
}

TEST(LightningPlan, EveryHeadSizeFitsEveryGpu) {
  for (const GpuInfo& gpu :
       {gpu_with(75, 65536), gpu_with(86, 101376), gpu_with(90, 65536), gpu_with(90, 232448)}) {
    for (int i = 0; i < 256 * 256 * 2; ++i) {
      const ScanSizes sizes = {DType::f16, 80, 3000, i % 256 + 1, i / 256 % 256 + 1, i >= 256 * 256};
      const AttentionKernel tier = kTiers.report({sizes}, nullptr, {gpu});
      ASSERT_EQ(tier.name, sizes.by_distance && sizes.depth > 128 ? "plain" : "portable") << tier.reason;
      if (tier.name == "plain") continue;
      const ScanPlan plan = plan_scans(ScanKernel::portable, {sizes}, gpu);
      const ScanTile& tile = kScanTiles[plan.tile];
      ASSERT_TRUE(tile.depth >= sizes.depth && plan.parts * tile.columns() >= sizes.width &&
                  plan.stages >= 1);
      ASSERT_EQ(plan.shared_bytes, tile.shared_bytes(plan.stages));
      ASSERT_LE(plan.shared_bytes, gpu.shared_memory);
    }
  }
  const auto reason = [](DType dtype, const GpuInfo& gpu) {
    return kTiers.report({{dtype, 1, 1, 128, 128}}, nullptr, {gpu}).reason;
  };
  EXPECT_EQ(reason(DType::f32, gpu_with(90, 232448)),
            "tensor cores do not take fp32 with this head size, layout or option");
  EXPECT_EQ(reason(DType::bf16, gpu_with(75, 65536)), "sm_75 has no tensor cores for bf16");
  EXPECT_NE(reason(DType::f16, gpu_with(90, 32768)).find("32768 bytes"), std::string::npos);
}

TEST(LightningPlan, HopperTakesWhatSuitsItOnAnH100) {
  for (const int64_t depth : {40, 64, 128, 256}) {
    for (const int64_t heads : {1, 80, 4096}) {
      const ScanSizes sizes = {DType::bf16, heads, 3000, depth, 136, false, true};
      const ScanPlan plan = plan_scans(ScanKernel::hopper, {sizes, 3}, kH100.gpu);
      EXPECT_EQ(kTiers.report({sizes, 3}, nullptr, kH100).name, "hopper");
      EXPECT_EQ(plan.columns, depth == 256 || (depth == 128 && heads == 4096) ? 128 : 64);
      EXPECT_EQ(plan.parts, ceil_div(136, plan.columns));
      EXPECT_EQ(plan.segment_length % HopperTile::kSide, 0);
      EXPECT_LE(plan.shared_bytes, 232448);
      for (const GpuInfo& gpu : {gpu_with(90, 101376), gpu_with(100, 232448)})
        EXPECT_EQ(kTiers.report({sizes, 3}, nullptr, {gpu}).name, "portable");
    }
  }
}

TEST(LightningPlan, SplitsOnlyWhatLeavesTheGpuIdle) {
  for (const int64_t heads : {1, 16, 80, 133, 4096}) {
    for (const int64_t length : {1, 1023, 4097, 131072, 1 << 29}) {
      const ScanGroup group = {{DType::bf16, heads, length, 128, 128}};
      const ScanPlan plan = plan_scans(ScanKernel::portable, group, kH100.gpu);
      EXPECT_EQ(kTiers.scratch(group, kH100), heads * (plan.segments - 1) * 128 * 128 * 4);
      EXPECT_EQ(plan.segment_length % ScanProblem::kChunk, 0);
      EXPECT_EQ(plan.segments, ceil_div(length, plan.segment_length));
      EXPECT_EQ(plan.segments > 1, heads <= 132 && length >= 1024);
      EXPECT_LE(heads * (plan.segments - 1), 2 * 132);  // so that scratch does not grow with the length
      EXPECT_TRUE(length < 131072 || heads * plan.segments >= 132);
    }
  }
}

}  // namespace
}  // namespace heed::test
