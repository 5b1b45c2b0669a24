// Which tiles and segments lightning takes on each GPU. None of this needs one.
#include <gtest/gtest.h>

#include "kernels/attention/lightning/plan.h"

namespace heed::test {
namespace {

GpuInfo gpu_with(int arch, int64_t shared_memory) { return {"", arch, 132, shared_memory}; }

TEST(LightningPlan, EveryHeadSizeFitsEveryGpu) {
  for (const GpuInfo& gpu :
       {gpu_with(75, 65536), gpu_with(86, 101376), gpu_with(90, 65536), gpu_with(90, 232448)}) {
    for (int i = 0; i < 256 * 256 * 2; ++i) {
      const ScanSizes sizes = {DType::f16, 80, 3000, i % 256 + 1, i / 256 % 256 + 1, i >= 256 * 256};
      const ScanPlan plan = plan_scans(sizes, 1, gpu, false);
      ASSERT_EQ(plan.tile == ScanPlan::kPlain, sizes.by_distance && sizes.depth > 128) << plan.reason;
      if (plan.tile == ScanPlan::kPlain) continue;
      const ScanTile& tile = kScanTiles[plan.tile];
      ASSERT_TRUE(tile.depth >= sizes.depth && plan.parts * tile.columns() >= sizes.width &&
                  plan.stages >= 1);
      ASSERT_EQ(plan.shared_bytes, tile.shared_bytes(plan.stages));
      ASSERT_LE(plan.shared_bytes, gpu.shared_memory);
    }
  }
  const auto reason = [](DType dtype, const GpuInfo& gpu) {
    return plan_scans({dtype, 1, 1, 128, 128}, 1, gpu, false).reason;
  };
  EXPECT_EQ(reason(DType::f32, gpu_with(90, 232448)), "tensor cores do not take fp32");
  EXPECT_EQ(reason(DType::bf16, gpu_with(75, 65536)), "sm_75 has no tensor cores for bf16");
  EXPECT_NE(reason(DType::f16, gpu_with(90, 32768)).find("32768 bytes"), std::string::npos);
}

TEST(LightningPlan, HopperTakesWhatSuitsItOnAnH100) {
  for (const int64_t depth : {40, 64, 128}) {
    for (const int64_t heads : {1, 80, 4096}) {
      const ScanSizes sizes = {DType::bf16, heads, 3000, depth, 136, false, true};
      const ScanPlan plan = plan_scans(sizes, 3, gpu_with(90, 232448), false);
      EXPECT_EQ(plan.tile, ScanPlan::kHopper);
      EXPECT_EQ(plan.columns, depth == 128 && heads == 4096 ? 128 : 64);
      EXPECT_EQ(plan.parts, ceil_div(136, plan.columns));
      EXPECT_EQ(plan.segment_length % HopperTile::kSide, 0);
      EXPECT_LE(plan.shared_bytes, 232448);
      for (const GpuInfo& gpu : {gpu_with(90, 101376), gpu_with(100, 232448)})
        EXPECT_GE(plan_scans(sizes, 3, gpu, false).tile, 0);
    }
  }
}

TEST(LightningPlan, SplitsOnlyWhatLeavesTheGpuIdle) {
  for (const int64_t heads : {1, 16, 80, 133, 4096}) {
    for (const int64_t length : {1, 1023, 4097, 131072, 1 << 29}) {
      const ScanPlan plan =
          plan_scans({DType::bf16, heads, length, 128, 128}, 1, gpu_with(90, 232448), false);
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
