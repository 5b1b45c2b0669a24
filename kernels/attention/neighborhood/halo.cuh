// The layout of a block's shared memory, and the copying of its patch's halo there, a chunk at a time.
#pragma once

#include "kernels/attention/neighborhood/matmuls.cuh"

namespace heed::neighborhood {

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

template <class Matmuls>
BlockLayout block_layout(const GridProblem& p, Arithmetic arithmetic, const KernelNeeds& needs) {
  const int first = Matmuls::part_bytes(needs.widths[0]), second = Matmuls::part_bytes(needs.widths[1]);
  const SlotLayout slot = {first + second + int{sizeof(QueryTerms)},
                           {first / 4, second / 4},
                           arithmetic == Arithmetic::split ? kTf32Bits : 0};
  // Rows that are held in registers leave their slots to the stage.
  const int stage = !Matmuls::kHoldsRows && (needs.stages || needs.sums_table) ? sizeof(RowStage) : 0;
  const Footprint footprint = {slot.bytes, int{sizeof(ColumnBoard)} + stage + kTileRows * slot.bytes,
                               sizeof(BlockHeader), needs.resident_warps,
                               p.table != nullptr && !p.dropout.is_active() && !p.softcap};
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
  const auto slices = static_cast<unsigned>(ceil_div(needs.result_width, Matmuls::kSlice));
  layout.grid = {{block_count(layout.tiling.patches), slices}, 32U * warps, plan.bytes};
  return layout;
}

class Halo {
 public:
  const Patch& patch;

 protected:
  struct Chunk {
    Point first, size;
  };

  HEED_DEVICE Halo(const GridProblem& p, const BlockLayout& layout, void* memory)
      : patch(static_cast<BlockHeader*>(memory)->patch),
        p_(p),
        layout_(layout),
        memory_(static_cast<char*>(memory)) {
    if (threadIdx.x < kAxes) layout.tiling.find(header().patch, p.geometry, blockIdx.x, threadIdx.x);
    __syncthreads();
  }

  HEED_DEVICE unsigned item() const { return patch.b; }
  HEED_DEVICE BlockHeader& header() const { return *reinterpret_cast<BlockHeader*>(memory_); }
  HEED_DEVICE int rows_at(int a, int tile, int position) const {
    return layout_.positions[a] + (tile * layout_.plan.positions(a) + position) * sizeof(uint16_t);
  }
  HEED_DEVICE int slot_of(const Point& local) const {
    return layout_.chunk + local[0] * layout_.plan.plane_bytes + local[1] * layout_.plan.line_bytes +
           local[2] * layout_.slot.bytes;
  }
  HEED_DEVICE QueryTerms& terms_in(int slot) const {
    return reinterpret_cast<QueryTerms*>(memory_ + slot + layout_.slot.bytes)[-1];
  }
  HEED_DEVICE int entries_ahead(const Point& at) const {
    return at[0] * layout_.entry_pitch[0] + at[1] * layout_.entry_pitch[1] + at[2];
  }

  // Starts to copy the entries that the chunk can need, and returns the first.
  template <bool kByKeys>
  HEED_DEVICE int fetch_table(const Chunk& chunk, const float* table) const {
    const int least = layout_.middle_entry + entries_ahead(point_of([&](int a) {
                        return kByKeys ? patch.first[a] - (chunk.first[a] + chunk.size[a] - 1)
                                       : chunk.first[a] - patch.last[a];
                      }));
    const int first = max(least, 0), count = min(layout_.plan.table_bytes / 4, layout_.entries - first);
#pragma unroll 1
    for (int e = thread_; e < count; e += blockDim.x)
      copy_async<4>(reinterpret_cast<float*>(memory_ + layout_.table) + e, table + first + e, 1);
    return first;
  }

  // Moves to the next chunk, or back to the first if there is none.
  HEED_DEVICE bool advance(Point& done) const {
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      if ((done[a] += layout_.plan.chunk[a]) < patch.halo_size[a]) return true;
      done[a] = 0;
    }
    return false;
  }

  // Some lanes take one tensor at one place of a line, and go down the lines of a plane. If the chunk has
  // only one line, they go along it.
  template <int kParts, class Matmuls>
  HEED_DEVICE void fetch_chunk(const Matmuls& matmuls, const Chunk& chunk, int head, const GridTokens& first,
                               const GridTokens& second) const {
    constexpr int kLanes = Matmuls::kCopiers * kParts;
    const int part = thread_ / Matmuls::kCopiers % kParts, together = blockDim.x / kLanes;
    GridTokens x = first;
    if (part == 1) x = second;
    const bool is_line = chunk.size[1] == 1;
    const SmallBox places({1, kLargestChunk, is_line ? min(chunk.size[2], together) : chunk.size[2]});
    const int slot_step = is_line ? together * layout_.slot.bytes : layout_.plan.line_bytes;
    const int64_t offset_step = is_line ? x.stride[2] * p_.geometry.axes[2].dilation * together
                                        : x.line_stride * p_.geometry.axes[1].dilation;
#pragma unroll 1
    for (int n = thread_ / kLanes; n < chunk.size[0] * places.size[2]; n += together) {
      const Point local = {places[n][1], 0, places[n][2]};
      const Point token =
          p_.geometry.token(patch, point_of([&](int a) { return chunk.first[a] + local[a]; }));
      const int count = is_line ? places[chunk.size[2] - 1 - local[2]][1] + 1 : chunk.size[1];
      matmuls.template fetch<Matmuls::kCopiers>(
          thread_, part, x,
          {slot_of(local), x.offset_of(item(), head, token), count, slot_step, offset_step});
    }
  }

  HEED_DEVICE void fetch_terms(const Chunk& chunk, int head, const QueryTerms* terms) const {
    const SmallBox box(chunk.size);
    terms += p_.query_index(item(), head, p_.geometry.token(patch, chunk.first));
#pragma unroll 1
    for (int n = thread_; n < box.volume; n += blockDim.x) {
      int ahead = 0;
      unrolled<kAxes>([&](int a) {
        ahead = ahead * p_.geometry.axes[a].length + box[n][a] * p_.geometry.axes[a].dilation;
      });
      copy_async<16>(reinterpret_cast<Float16*>(&terms_in(slot_of(box[n]))),  // as a pack of 16 bytes
                     reinterpret_cast<const Float16*>(terms + ahead), kPack);
    }
  }

  // One warp finds, for each tile along axis a, its reach in the chunk and the rows that see each position.
  template <bool kByKeys>
  HEED_DEVICE void map_axis(const Chunk& chunk, int a) const {
    const int origin = a == 0 ? chunk.first[0] : a == 1 ? chunk.first[1] : chunk.first[2];
    const int size = a == 0 ? chunk.size[0] : a == 1 ? chunk.size[1] : chunk.size[2];
    const int tiles = layout_.warps.size[a], length = layout_.tile.size[a];
    const int first = patch.first[a], last = patch.last[a];
    const int own_lane = thread_ % 32;

    // Two lanes take a tile, for its first and its last row.
    const int tile_first = first + own_lane / 2 * length;
    const Span span =
        p_.geometry.seen(patch, a, min(tile_first + own_lane % 2 * (length - 1), last), kByKeys);
    const int begin = max(span.begin - origin, 0), own_end = max(min(span.end - origin, size), 0);
    int end = __shfl_down_sync(~0U, own_end, 1);
    if (tile_first > last || end <= begin) {
      end = begin;
    } else if (!kByKeys && a == kAxes - 1) {
      // A diagonal of add_to_table must end in the line where it starts.
      const bool is_even = p_.geometry.axes[kAxes - 1].stride == 1 && !p_.geometry.documents;
      end = min(end + layout_.run - 1, is_even ? own_end + length - 1 : INT32_MAX);
    }
    if (own_lane % 2 == 0 && own_lane / 2 < tiles)
      header().reach[a][own_lane / 2] = {begin, end - begin, SmallBox::inverse(end - begin),
                                         rows_at(a, own_lane / 2, begin)};

#pragma unroll 1
    for (int position = own_lane; position < size + layout_.run - 1; position += 32) {
      const Span rows = p_.geometry.seen(patch, a, origin + min(position, size - 1), !kByKeys) &
                        Span{first, position < size ? last + 1 : first};
#pragma unroll 1
      for (int tile = 0, start = first; tile < tiles; ++tile, start += length) {
        const auto before = [&](int row) {
          return 1U << max(min(row - start, length), 0) * layout_.row_steps[a];
        };
        *reinterpret_cast<uint16_t*>(memory_ + rows_at(a, tile, position)) =
            layout_.first_rows[a] * (before(max(rows.end, rows.begin)) - before(rows.begin));
      }
    }
  }

  const GridProblem& p_;
  const BlockLayout& layout_;
  char* memory_;
  unsigned thread_;
};

}  // namespace heed::neighborhood
