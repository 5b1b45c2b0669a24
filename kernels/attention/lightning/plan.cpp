#include "kernels/attention/lightning/plan.h"

#include <algorithm>

#include "kernels/attention/gpu.h"

namespace heed {
namespace {

constexpr int kChunk = ScanProblem::kChunk;
constexpr int64_t kBlocksWhenSplit = 2;  // for each multiprocessor

// Whether the copy engine can read and write x, once its rows are aligned.
bool is_tileable(const Tensor& x) {
  return x.dtype() == DType::bf16 && x.size(2) >= HopperTile::kSide && x.size(3) % 8 == 0 &&
         x.stride(2) > 0 && x.stride(1) >= 0 && x.stride(0) >= 0;
}

bool suits_hopper(const Scan& scan) {
  return !scan.by_distance && !scan.addend && scan.q.size(3) > 32 && scan.q.size(3) <= 128 &&
         std::ranges::all_of(std::array{&scan.q, &scan.k, &scan.v, &scan.out},
                             [](const Tensor* x) { return is_tileable(*x); }) &&
         Strided(scan.out).has_aligned_rows();
}

ScanPlan plain(const std::string& reason) { return {.reason = reason}; }

ScanPlan hopper(const ScanSizes& sizes, int count, const GpuInfo& gpu) {
  const HopperTile tile = {sizes.depth <= 64 ? 64 : 128};
  const int64_t scans = sizes.sequences * count;
  // Smaller blocks spread few heads more evenly. But on a long sequence they drift apart, and then no longer
  // find each other's q and k in the cache.
  const bool spreads = scans < int64_t{2} * gpu.multiprocessors && sizes.length <= 16384;
  const int groups = tile.depth == 128 && sizes.width > HopperTile::kSide && !spreads ? 2 : 1;
  // Only a warpgroup that has its multiprocessor to itself gains from more than two stages.
  const bool is_alone = groups == 1 && (tile.resident() == 1 || scans <= gpu.multiprocessors);
  const int stages = is_alone ? HopperTile::kMostStages : 2;
  return {.tile = ScanPlan::kHopper,
          .stages = stages,
          .shared_bytes = tile.shared_bytes(stages),
          .columns = groups * HopperTile::kSide};
}

ScanPlan choose_tile(const ScanSizes& sizes, int count, const GpuInfo& gpu) {
  if (sizes.dtype == DType::f32) return plain("tensor cores do not take fp32");
  if (gpu.arch < (sizes.dtype == DType::f16 ? 75 : 80))
    return plain(message("sm_", gpu.arch, " has no tensor cores for ", sizes.dtype));
  if (sizes.suits_hopper && gpu.arch == 90 &&
      gpu.shared_memory >= HopperTile{128}.shared_bytes(HopperTile::kMostStages))
    return hopper(sizes, count, gpu);
  const auto* tile = std::ranges::find_if(kScanTiles, [&](const ScanTile& t) {
    return t.depth >= sizes.depth && t.by_distance == sizes.by_distance &&
           t.shared_bytes(1) <= gpu.shared_memory;
  });
  if (tile == kScanTiles.end()) {
    return plain(message("no tensor-core tile of this head size fits in ", gpu.shared_memory,
                         " bytes of shared memory"));
  }

  // Before sm_80 a copy cannot run ahead. A second stage is worth more than a neighbour, a third is not.
  int stages = gpu.arch < 80 ? 1 : tile->most_stages;
  while (tile->shared_bytes(stages) * (stages > 2 ? tile->resident : 1) > gpu.shared_memory) --stages;
  return {.tile = static_cast<int>(tile - kScanTiles.begin()),
          .stages = stages,
          .shared_bytes = tile->shared_bytes(stages),
          .columns = tile->columns()};
}

}  // namespace

ScanSizes sizes_of(const Scan& scan) {
  const DType dtype = scan.q.dtype();
  return {.dtype = scan.k.dtype() == dtype && scan.v.dtype() == dtype ? dtype : DType::f32,
          .sequences = scan.out.size(0) * scan.out.size(1),
          .length = std::max(scan.q.size(2), scan.k.size(2)),
          .depth = scan.q.size(3),
          .width = scan.v.size(3),
          .by_distance = scan.by_distance,
          .suits_hopper = suits_hopper(scan)};
}

ScanPlan plan_scans(const ScanSizes& sizes, int count, const GpuInfo& gpu, bool wants_plain) {
  ScanPlan plan = wants_plain ? plain("HEED_ATTENTION is plain") : choose_tile(sizes, count, gpu);
  const bool is_hopper = plan.tile == ScanPlan::kHopper;
  const int chunk = is_hopper ? HopperTile::kSide : kChunk;
  plan.parts = static_cast<int>(ceil_div(sizes.width, plan.columns));

  // A split reads k and v twice, which only pays if some multiprocessors would have nothing to do. A
  // segment's state passes through memory, so it must be small beside the segment.
  const int64_t blocks = std::max<int64_t>(1, sizes.sequences * count * plan.parts);
  const int64_t shortest = std::max<int64_t>(256, 4 * sizes.depth);
  const int64_t room = (is_hopper ? 1 : kBlocksWhenSplit) * gpu.multiprocessors;
  const int64_t most = std::min(room / blocks, sizes.length / shortest);
  const int64_t length = std::max<int64_t>(1, sizes.length);
  plan.segment_length = static_cast<int>(round_up(ceil_div(length, std::max<int64_t>(1, most)), chunk));
  plan.segments = static_cast<int>(ceil_div(length, plan.segment_length));
  return plan;
}

ScanPlan plan_scans(ScanSizes sizes, int count) {
  GpuInfo gpu = gpu_info();
  if constexpr (kHasCuda) {
    gpu.arch = usable_arch();
    sizes.suits_hopper &= runs_hopper();
  }
  const std::string_view wanted = requested_kernel();
  sizes.suits_hopper &= wanted.empty() || wanted == "hopper";
  return plan_scans(sizes, count, gpu, wanted == "plain");
}

}  // namespace heed
