#include "kernels/attention/neighborhood/plan.h"

#include <cmath>

namespace heed::neighborhood {
namespace {

// The cycles that a warp waits or works, fitted to the times of an H100 on many plans for six windows.
constexpr double kChunkCycles = 1500;  // for a chunk to arrive
constexpr double kPlaceCycles = 50;    // to start the copies down a plane's lines at one place
constexpr double kStepCycles = 20;     // besides the matmuls
constexpr double kMatmulCyclesPerByte = 0.3, kCopyCyclesPerByte = 0.03;
constexpr int kBankBytes = 128;

int divided_up(int64_t value, int64_t divisor) { return static_cast<int>(ceil_div(value, divisor)); }

Point group_sizes(const Geometry& g) {
  return point_of([&](int a) { return std::max(g.axes[a].group_size(0), 1); });
}

// The halo of a box in the middle of the grid. A stride makes it vary, so it is the larger of two.
Point typical_halo(const Geometry& g, const Point& shape, bool by_keys) {
  const Subgrid in = {.size = group_sizes(g)};
  const Geometry plain = {{g.axes[0], g.axes[1], g.axes[2]}};
  return point_of([&](int a) {
    const auto extent = [&](int first) {
      const int last = std::min(first + shape[a], in.size[a]) - 1;
      return plain.seen(in, a, last, by_keys).end - plain.seen(in, a, first, by_keys).begin;
    };
    const int middle = in.size[a] / 2 / shape[a] * shape[a];
    return std::max(extent(middle), extent(std::max(middle - shape[a], 0)));
  });
}

Point pieces(const Point& whole, const Point& piece) {
  return point_of([&](int a) { return divided_up(whole[a], piece[a]); });
}

double steps_over(const Point& halo) { return static_cast<double>(ceil_div(volume_of(halo), kStepColumns)); }

// Sets the largest chunk that fits in `room` bytes, cutting planes apart before lines and lines before
// tokens. The padding puts eight consecutive tokens of a tile's halo in different banks, even across a line's
// end.
void choose_chunk(BlockPlan& plan, const Point& halo, const Point& tile_halo, int token_bytes, int room) {
  room = std::min(room, kLargestChunk * token_bytes);
  const auto fit = [&](int a, int bytes, int tile_tokens) {
    const int most = std::clamp((room - a * kBankBytes) / bytes, 1, kLongestChunk);
    plan.chunk[a] = divided_up(halo[a], divided_up(halo[a], most));
    bytes *= plan.chunk[a];
    return bytes + ((tile_tokens * token_bytes - bytes) & (kBankBytes - 1));
  };
  const int across = std::min(tile_halo[2], kLongestChunk), down = std::min(tile_halo[1], kLongestChunk);
  plan.line_bytes = fit(2, token_bytes, across);
  plan.plane_bytes = fit(1, plan.line_bytes, across * down);
  fit(0, plan.plane_bytes, 0);
}

// A warp's places in the table must also fit in 16 bits.
int table_bytes(const Geometry& g, const BlockPlan& plan) {
  int64_t entries = 1, reached = 0, of_tile = 0;
  for (int a = kAxes - 1; a >= 0; entries *= 2 * g.axes[a--].window - 1) {
    reached += (plan.chunk[a] + plan.tile[a] * plan.warps[a] - 2) * entries;
    of_tile += (plan.tile[a] - 1) * entries;
  }
  const int64_t kept = std::min(reached + 1, entries);
  return std::max(kept, of_tile) <= kLargestTable ? static_cast<int>(round_up(kept * 4, 16)) : 0;
}

// A warp with a small part of a chunk waits for those with more.
double block_cycles(const BlockPlan& plan, const Point& halo, const Point& tile_halo,
                    const Footprint& footprint) {
  const auto token_bytes = static_cast<double>(footprint.token_bytes);
  const auto chunks = static_cast<double>(volume_of(pieces(halo, plan.chunk)));
  const double steps = steps_over(point_of([&](int a) { return std::min(tile_halo[a], plan.chunk[a]); }));
  const double bytes = token_bytes * static_cast<double>(volume_of(halo)) + chunks * plan.table_bytes;
  const double copies = kCopyCyclesPerByte * bytes + kPlaceCycles * chunks * plan.chunk[0] * plan.chunk[2];
  const double cycles = chunks * (kChunkCycles + steps * (kStepCycles + kMatmulCyclesPerByte * token_bytes)) +
                        copies / static_cast<double>(volume_of(plan.warps));
  return footprint.keeps_table && plan.table_bytes == 0 ? 1.2 * cycles : cycles;
}

// Calls visit(box) for each box of at most `volume` that is no larger than `bound`, the widest first.
template <class Visit>
void for_each_box(const Point& bound, int volume, const Visit& visit) {
  for (int x = std::min(bound[2], volume); x >= 1; --x) {
    for (int y = std::min(bound[1], volume / x); y >= 1; --y) {
      for (int z = std::min(bound[0], volume / x / y); z >= 1; --z) visit(Point{z, y, x});
    }
  }
}

}  // namespace

Point tile_shape(const Geometry& geometry, bool by_keys) {
  constexpr double kTileSteps = 2;  // what a tile costs by itself
  const Point sizes = group_sizes(geometry);
  Point best = {1, 1, 1};
  double least = HUGE_VAL;
  for_each_box(sizes, kTileRows, [&](const Point& tile) {
    const double cost = static_cast<double>(volume_of(pieces(sizes, tile))) *
                        (steps_over(typical_halo(geometry, tile, by_keys)) + kTileSteps);
    if (cost < least) least = cost, best = tile;
  });
  return best;
}

BlockPlan plan_block(const Geometry& geometry, bool by_keys, const Footprint& footprint,
                     int64_t shared_memory) {
  constexpr int64_t kReserved = 1024;  // of a multiprocessor's shared memory, for each block
  const Point tile = tile_shape(geometry, by_keys);
  const Point tile_halo = typical_halo(geometry, tile, by_keys);
  const Point tiles = pieces(group_sizes(geometry), tile);
  BlockPlan best = {};
  double least = HUGE_VAL;
  for_each_box(tiles, kMostWarps, [&](const Point& warps) {
    const Point halo = typical_halo(geometry, point_of([&](int a) { return tile[a] * warps[a]; }), by_keys);
    const auto count = static_cast<int>(volume_of(warps));
    const int64_t fixed = footprint.block_bytes + count * footprint.warp_bytes;
    for (int resident = std::max(footprint.resident_warps / count, 1); resident >= 1; --resident) {
      const auto room = static_cast<int>((shared_memory + kReserved) / resident - kReserved - fixed);
      const auto bytes = static_cast<int>(footprint.token_bytes);
      BlockPlan plan = {.tile = tile, .warps = warps, .bytes = INT32_MAX};
      for (int left = room; left >= bytes && plan.bytes > room;
           left = std::min<int>(left - bytes, left - (plan.bytes - room))) {
        choose_chunk(plan, halo, tile_halo, bytes, left);
        plan.table_bytes = footprint.keeps_table ? table_bytes(geometry, plan) : 0;
        plan.bytes = plan.position_bytes() + plan.table_bytes + int64_t{plan.chunk[0]} * plan.plane_bytes;
        left = std::min(left, plan.chunk[0] * plan.plane_bytes);
      }
      if (plan.bytes > room) continue;
      plan.bytes += fixed;

      // Other blocks hide a part of a block's waits.
      const double cost = static_cast<double>(volume_of(pieces(tiles, warps))) *
                          block_cycles(plan, halo, tile_halo, footprint) * (1 + 1.0 / resident) / resident;
      if (cost < least) least = cost, best = plan;
    }
  });
  if (best.bytes == 0) {
    throw Error(
        message("neighborhood attention: no tile fits in ", shared_memory, " bytes of shared memory"));
  }
  return best;
}

}  // namespace heed::neighborhood
