#include "kernels/attention/linear/plan.h"

#include <algorithm>

namespace heed::lightning {
namespace {

constexpr int kChunk = ScanProblem::kChunk;
constexpr int64_t kBlocksWhenSplit = 2;  // for each multiprocessor

// Whether TMA can read and write x, once its rows are aligned.
bool is_tileable(const Tensor& x) {
  return size_of(x.dtype()) == 2 && x.size(2) >= HopperTile::kSide && x.size(3) % 8 == 0 && x.stride(2) > 0 &&
         x.stride(1) >= 0 && x.stride(0) >= 0;
}

bool suits_hopper(const Scan& scan) {
  const DType dtype = scan.q.dtype();
  return !scan.by_distance && !scan.addend && scan.q.size(3) > 32 &&
         scan.q.size(3) <= (dtype == DType::bf16 ? 256 : 128) &&
         std::ranges::all_of(std::array{&scan.q, &scan.k, &scan.v, &scan.out},
                             [&](const Tensor* x) { return x->dtype() == dtype && is_tileable(*x); }) &&
         Strided(scan.out).has_aligned_rows();
}

bool suits_split(const Scan& scan) {
  const auto is_dense = [](const Tensor& x) { return x.dtype() == DType::f32 && x.stride(3) == 1; };
  return !scan.by_distance && !scan.is_delicate && scan.q.size(3) > 32 && scan.q.size(3) <= 128 &&
         is_dense(scan.out) && (!scan.addend || is_dense(scan.addend)) &&
         std::ranges::all_of(std::array{&scan.q, &scan.k, &scan.v},
                             [&](const Tensor* x) { return is_dense(*x) && Strided(*x).has_aligned_rows(); });
}

// Null if there is none.
const ScanTile* portable_tile(const ScanSizes& sizes, const GpuInfo& gpu) {
  const auto* tile = std::ranges::find_if(kScanTiles, [&](const ScanTile& t) {
    return t.depth >= sizes.depth && t.by_distance == sizes.by_distance &&
           t.shared_bytes(1) <= gpu.shared_memory;
  });
  return tile == kScanTiles.end() ? nullptr : tile;
}

std::string hopper_refusal(const ScanGroup& group, const TierTarget& target) {
  if (!target.has_hopper) return "hopper needs an H100 or H200, and a build with 90a";
  return group.sizes.suits_hopper
             ? ""
             : "hopper needs whole tiles of 16 bits, and a depth from 40 to 128, or to 256 in bf16";
}

std::string portable_refusal(const ScanGroup& group, const TierTarget& target) {
  std::string reason = target.tensor_core_refusal(group.sizes.dtype);
  if (!reason.empty() || portable_tile(group.sizes, target.gpu) != nullptr) return reason;
  return message("no tensor-core tile of this head size fits in ", target.gpu.shared_memory,
                 " bytes of shared memory");
}

std::string split_refusal(const ScanGroup& group, const TierTarget& target) {
  if (group.sizes.dtype != DType::f32) return portable_refusal(group, target);
  if (target.gpu.arch < 80) return message("sm_", target.gpu.arch, " has no tensor cores for tf32");
  if (group.sizes.suits_split && split_shared_bytes(group.sizes.depth) <= target.gpu.shared_memory) return "";
  return "tensor cores do not take fp32 with this head size, layout or option";
}

template <ScanKernel kKernel>
void run(const ScanGroup& group) {
  if constexpr (kHasCuda) start_scans(group, plan_scans(kKernel, group, TierTarget::current().gpu));
}

// The states between the segments.
template <ScanKernel kKernel>
int64_t scratch(const ScanGroup& group, const TierTarget& target) {
  const ScanSizes& s = group.sizes;
  const int64_t states = s.sequences * group.count * (plan_scans(kKernel, group, target.gpu).segments - 1);
  return states * s.planes() * s.depth * s.width * size_of(DType::f32);
}

template <ScanKernel kKernel>
constexpr Tier<ScanGroup, ScanGroup> tier(std::string_view name, decltype(&hopper_refusal) refusal) {
  return {name, refusal, refusal, scratch<kKernel>, run<kKernel>, run<kKernel>, kKernel == ScanKernel::plain};
}

constexpr std::array kRows = {tier<ScanKernel::hopper>("hopper", hopper_refusal),
                              tier<ScanKernel::portable>("portable", portable_refusal),
                              tier<ScanKernel::split>("split", split_refusal),
                              tier<ScanKernel::plain>("plain", takes_all<ScanGroup>)};

ScanPlan hopper_plan(const ScanSizes& sizes, int count, const GpuInfo& gpu) {
  const HopperTile tile = HopperTile::of(sizes.depth);
  const int64_t scans = sizes.sequences * count;
  // Smaller blocks spread few heads more evenly. But on a long sequence they drift apart, and then no longer
  // find each other's q and k in the cache.
  const bool spreads = tile.depth == 128 && scans < int64_t{2} * gpu.multiprocessors && sizes.length <= 16384;
  const int groups = sizes.width > HopperTile::kSide && !spreads ? tile.most_groups() : 1;
  // Only a warpgroup that has its multiprocessor to itself gains from more than two stages.
  const bool is_alone = groups == 1 && (tile.resident() == 1 || scans <= gpu.multiprocessors);
  const int stages = is_alone && tile.depth < 256 ? HopperTile::kMostStages : 2;
  return {.kernel = ScanKernel::hopper,
          .stages = stages,
          .shared_bytes = tile.shared_bytes(stages),
          .columns = groups * HopperTile::kSide};
}

ScanPlan portable_plan(const ScanSizes& sizes, const GpuInfo& gpu) {
  const ScanTile* tile = portable_tile(sizes, gpu);
  // Before sm_80 a copy cannot run ahead. A second stage is worth more than a neighbour, a third is not.
  int stages = gpu.arch < 80 ? 1 : tile->most_stages;
  while (tile->shared_bytes(stages) * (stages > 2 ? tile->resident : 1) > gpu.shared_memory) --stages;
  return {.kernel = ScanKernel::portable,
          .tile = static_cast<int>(tile - kScanTiles.begin()),
          .stages = stages,
          .shared_bytes = tile->shared_bytes(stages),
          .columns = tile->columns()};
}

}  // namespace

constexpr TierTable<ScanGroup, ScanGroup> kTiers = {kRows};

ScanSizes sizes_of(const Scan& scan) {
  const DType dtype = scan.q.dtype();
  return {.dtype = scan.k.dtype() == dtype && scan.v.dtype() == dtype ? dtype : DType::f32,
          .sequences = scan.out.size(0) * scan.out.size(1),
          .length = std::max(scan.q.size(2), scan.k.size(2)),
          .depth = scan.q.size(3),
          .width = scan.v.size(3),
          .by_distance = scan.by_distance,
          .suits_hopper = suits_hopper(scan),
          .suits_split = suits_split(scan)};
}

std::vector<ScanGroup> groups_of(const Scans& scans) {
  std::vector<ScanGroup> groups;
  for (const Scan& scan : scans.all) {
    const ScanSizes sizes = sizes_of(scan);
    if (groups.empty() || groups.back().sizes != sizes || groups.back().count == ScanGroup::kMostScans)
      groups.push_back({sizes, 0, &scan});
    ++groups.back().count;
  }
  return groups;
}

ScanPlan plan_scans(ScanKernel kernel, const ScanGroup& group, const GpuInfo& gpu) {
  const ScanSizes& sizes = group.sizes;
  const bool is_hopper = kernel == ScanKernel::hopper;
  ScanPlan plan;
  if (is_hopper) plan = hopper_plan(sizes, group.count, gpu);
  if (kernel == ScanKernel::portable) plan = portable_plan(sizes, gpu);
  if (kernel == ScanKernel::split) plan = {.kernel = kernel, .shared_bytes = split_shared_bytes(sizes.depth)};
  const int chunk = is_hopper ? HopperTile::kSide : kChunk;
  plan.parts = static_cast<int>(ceil_div(sizes.width, plan.columns));

  // A split reads k and v twice, which only pays if some multiprocessors would have nothing to do. A
  // segment's state passes through memory, so it must be small beside the segment.
  const int64_t blocks = std::max<int64_t>(1, sizes.sequences * group.count * plan.parts);
  const int64_t shortest = std::max<int64_t>(256, 4 * sizes.depth);
  const int64_t room = (is_hopper ? 1 : kBlocksWhenSplit) * gpu.multiprocessors;
  const int64_t most = std::min(room / blocks, sizes.length / shortest);
  const int64_t length = std::max<int64_t>(1, sizes.length);
  plan.segment_length = static_cast<int>(round_up(ceil_div(length, std::max<int64_t>(1, most)), chunk));
  plan.segments = static_cast<int>(ceil_div(length, plan.segment_length));
  return plan;
}

int64_t Scans::scratch() const {
  int64_t most = 0;
  if (all.front().out.device() == Device::cpu) return most;
  for (const ScanGroup& group : groups_of(*this))
    most = std::max(most, kTiers.scratch(group, TierTarget::current()));
  return most;
}

}  // namespace heed::lightning
