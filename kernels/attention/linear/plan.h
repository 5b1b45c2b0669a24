// How a GPU runs a scan: on which tier, with which tile, and cut into how many blocks.
#pragma once

#include <array>
#include <vector>

#include "kernels/attention/linear/scan.h"
#include "kernels/attention/tier.h"

namespace heed::lightning {

// A shape of the tensor-core kernel. A warp keeps `warp_columns` columns of the state in its registers.
struct ScanTile {
  int depth;  // q and k are padded to it
  bool by_distance;
  int warps, warp_columns;
  int most_stages;  // chunks in shared memory at once, 1 to 4
  int resident;     // blocks that a multiprocessor should hold

  constexpr int columns() const { return warps * warp_columns; }
  constexpr int threads() const { return 32 * warps; }

  // Each stage has q, k and v; the weights, the sums and the decays are there once. Rows are padded.
  constexpr int64_t shared_bytes(int stages) const {
    constexpr int64_t kRows = ScanProblem::kChunk;
    const int64_t stage = kRows * (2 * (depth + 8) + columns() + 8) * 2;
    return stages * stage + kRows * (kRows + 8) * 2 + kRows * (columns() + 4) * 4 + (kRows + 4) * 4;
  }
};

// A scan takes the first that is deep enough. Every warp reads all of q and k from shared memory, so at a
// depth of 128 it takes as many columns as its registers hold. `by_distance` has two states to keep.
inline constexpr std::array<ScanTile, 6> kScanTiles = {{
    {.depth = 32, .by_distance = false, .warps = 2, .warp_columns = 16, .most_stages = 3, .resident = 6},
    {.depth = 64, .by_distance = false, .warps = 4, .warp_columns = 16, .most_stages = 3, .resident = 4},
    {.depth = 128, .by_distance = false, .warps = 4, .warp_columns = 32, .most_stages = 3, .resident = 2},
    {.depth = 256, .by_distance = false, .warps = 8, .warp_columns = 16, .most_stages = 3, .resident = 1},
    {.depth = 64, .by_distance = true, .warps = 4, .warp_columns = 16, .most_stages = 3, .resident = 3},
    {.depth = 128, .by_distance = true, .warps = 4, .warp_columns = 16, .most_stages = 3, .resident = 2},
}};

// The shape of the Hopper kernel, whose chunk has kSide tokens and whose warpgroup has kSide columns.
struct HopperTile {
  static constexpr int kSide = 64, kMostStages = 4;

  int depth;  // 64, 128 or 256

  static constexpr HopperTile of(int64_t depth) { return {depth <= 64 ? 64 : depth <= 128 ? 128 : 256}; }

  constexpr int most_groups() const { return depth == 64 ? 1 : 2; }
  // Blocks that a multiprocessor should hold.
  constexpr int resident() const { return depth == 64 ? 3 : 1; }

  // Each stage has q, k and v; the output and 2 KiB of factors are there once.
  constexpr int64_t shared_bytes(int64_t stages) const {
    return (2 * stages * depth + (stages + 1) * most_groups() * kSide) * kSide * 2 + 2048;
  }
};

// Of the split kernel: two stages with q, k and v, the weights and the decays. Rows are padded.
constexpr int64_t split_shared_bytes(int64_t depth) {
  constexpr int64_t kRows = ScanProblem::kChunk;
  return 4 * (2 * kRows * (2 * ((depth <= 64 ? 64 : 128) + 4) + 68) + kRows * (kRows + 8) + kRows + 4);
}

// All that a plan knows of a scan. Scans that agree in it share a launch.
struct ScanSizes {
  DType dtype;        // of q, k and v; fp32 if they differ
  int64_t sequences;  // batch × heads
  int64_t length, depth, width;
  bool by_distance = false;
  bool suits_hopper = false, suits_split = false;

  // Of a state. The second has each term times its distance.
  int planes() const { return by_distance ? 2 : 1; }
  bool operator==(const ScanSizes&) const = default;
};

ScanSizes sizes_of(const Scan& scan);

// The scans of one launch.
struct ScanGroup {
  static constexpr int kMostScans = 3;

  ScanSizes sizes;
  int count = 1;
  const Scan* scans = nullptr;
};

std::vector<ScanGroup> groups_of(const Scans& scans);

enum class ScanKernel : uint8_t { hopper, portable, split, plain };

struct ScanPlan {
  static constexpr int kPlainColumns = 64;

  ScanKernel kernel = ScanKernel::plain;
  int tile = 0;  // the portable kernel's, in kScanTiles
  int stages = 1;
  int64_t shared_bytes = 0;     // The plain kernel's, under 48 KiB, are static.
  int columns = kPlainColumns;  // of a block
  int parts = 1;                // blocks that share a head's columns
  int segments = 1;             // blocks that share a head's tokens
  int segment_length = 0;       // a multiple of the chunk
};

// For a kernel whose tier takes the group.
ScanPlan plan_scans(ScanKernel kernel, const ScanGroup& group, const GpuInfo& gpu);
void start_scans(const ScanGroup& group, const ScanPlan& plan);

// Gradients are scans too, so a tier does the same in both directions.
extern const TierTable<ScanGroup, ScanGroup> kTiers;

}  // namespace heed::lightning
