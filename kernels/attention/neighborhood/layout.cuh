// Where a block of a GPU kernel keeps what in shared memory.
#pragma once

#include "kernels/attention/gpu.h"
#include "kernels/attention/neighborhood/products.cuh"

namespace heed {

// What a tile reaches of a chunk, along one axis.
struct alignas(16) TileReach {
  int start, size;
  uint32_t inverse;  // of the size, for a SmallBox
  int rows;          // where the bits for the rows that see `start` are
};

// The start of a block's shared memory.
struct alignas(16) BlockHeader {
  Patch patch;
  TileReach reach[kAxes][kMostWarps];
};

// What each lane has found out about one column of a step, for the others to read. The eight columns of a
// lane's scores are neighbours here.
struct alignas(16) ColumnBoard {
  uint16_t rows[kStepColumns];  // a bit for each that sees it
  uint32_t entry[kStepColumns], seed[kStepColumns];
  float lse[kStepColumns], delta[kStepColumns];
};

// A step's scores on their way from a tensor core's layout to a column for each lane. A row's margin holds
// its last columns of the step before.
class alignas(16) RowStage {
 public:
  static constexpr int kMargin = 4;

  // The order keeps four neighbouring rows in different banks.
  HEED_DEVICE float* operator[](int r) { return rows_[r / 8 * 8 + r % 4 * 2 + r / 4 % 2] + kMargin; }

 private:
  float rows_[kTileRows][kMargin + kStepColumns];
};

struct BlockLayout {
  Tiling tiling;
  SmallBox tile, warps;
  BlockPlan plan;
  SlotLayout slot;
  int boards, stages, rows, table, positions[kAxes], chunk;  // offsets in shared memory
  int stage_bytes;
  int row_steps[kAxes];                   // between a tile's rows along each axis
  uint32_t first_rows[kAxes];             // a bit for each row that starts such a line
  int run;                                // see GridWalk::add_to_table
  uint32_t entry_pitch[2], middle_entry;  // of a head's relative bias
  int entries;
  int entry_steps[kTileRows];  // from a tile's first query to each
  Grid grid;
};

struct KernelNeeds {
  bool by_keys;
  int resident_warps;
  int widths[2];  // of the one or two tensors in a slot
  int result_width;
  bool stages = false, sums_table = false;
};

inline bool splits_floats() { return requested_kernel() != "plain" && usable_arch() >= 80; }

template <class Products>
BlockLayout block_layout(const GridProblem& p, const KernelNeeds& needs) {
  const int first = Products::part_bytes(needs.widths[0]), second = Products::part_bytes(needs.widths[1]);
  const SlotLayout slot = {
      first + second + int{sizeof(QueryTerms)}, {first / 4, second / 4}, splits_floats() ? kTf32Bits : 0};
  // Rows that are held in registers leave their slots to the stage.
  const int stage = !Products::kHoldsRows && (needs.stages || needs.sums_table) ? sizeof(RowStage) : 0;
  const Footprint footprint = {slot.bytes, int{sizeof(ColumnBoard)} + stage + kTileRows * slot.bytes,
                               sizeof(BlockHeader), needs.resident_warps,
                               p.table != nullptr && !p.dropout.is_active()};
  const BlockPlan plan = plan_block(p.geometry, needs.by_keys, footprint, gpu_info().shared_memory);

  const Point shape = point_of([&](int a) { return plan.tile[a] * plan.warps[a]; });
  BlockLayout layout = {p.tiling(shape, needs.by_keys), SmallBox(plan.tile), SmallBox(plan.warps), plan,
                        slot};
  const int warps = layout.warps.volume;
  layout.boards = sizeof(BlockHeader);
  layout.stages = layout.boards + warps * sizeof(ColumnBoard);
  layout.rows = layout.stages + warps * stage;
  layout.stage_bytes = stage != 0 ? stage : kTileRows * slot.bytes;
  layout.table = layout.rows + warps * kTileRows * slot.bytes;
  int end = layout.table + plan.table_bytes;
  layout.chunk = end + plan.position_bytes();
  for (int a = kAxes - 1, step = 1; a >= 0; step *= plan.tile[a--]) {
    layout.positions[a] = end;
    end += plan.warps[a] * plan.positions(a) * sizeof(uint16_t);
    layout.row_steps[a] = step;
    for (int r = 0; r < layout.tile.volume; r += step * plan.tile[a]) layout.first_rows[a] |= 1 << r;
  }
  layout.run = needs.sums_table ? kLongestRun : 1;
  while (plan.tile[2] % layout.run != 0) --layout.run;
  layout.entry_pitch[0] = p.geometry.entry_part({1, 0, 0}, true);
  layout.entry_pitch[1] = p.geometry.entry_part({0, 1, 0}, true);
  layout.entries = static_cast<int>(p.entries());
  layout.middle_entry = p.geometry.entry_part({}, false);
  for (int r = 0; r < layout.tile.volume; ++r)
    layout.entry_steps[r] = p.geometry.entry_part(layout.tile[r], false) - p.geometry.entry_part({}, false);
  const auto slices = static_cast<unsigned>(ceil_div(needs.result_width, Products::kSlice));
  layout.grid = {{block_count(layout.tiling.patches), slices}, 32U * warps, plan.bytes};
  return layout;
}

}  // namespace heed
