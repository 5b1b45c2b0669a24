// The walk that the GPU's neighborhood kernels share. A block takes a patch of the grid, and copies its halo,
// the tokens that the patch meets, to shared memory by cp.async, a chunk at a time.
//
// Warps    Up to eight, all alike. Each owns a box of up to 16 tokens, its rows: queries, or keys. All help
//          to copy a chunk, and the last three map an axis each, for the tiles' reach and the visible rows.
//          Then each steps through just its own part of the chunk, its columns, 32 at a time.
// Barriers __syncthreads() follows the finding of the patch, each chunk's arrival, and the steps through it.
//          Within a step __syncwarp() guards the warp's own board and stage.
// Shared   In this order (BlockLayout in halo.cuh): the header; each warp's ColumnBoard, its RowStage if it
//          needs one, and the slots of its rows; the entries of a relative bias; the visible rows of each
//          position; and the chunk. plan_block() chooses their sizes.
#pragma once

#include "kernels/attention/neighborhood/halo.cuh"
#include "kernels/attention/online_softmax.cuh"

namespace heed::neighborhood {

// The row that a lane finds for the warp: lane() % kTileRows. One that does not exist repeats one that does.
struct Row {
  unsigned b;
  int h;
  Point at, token;
  bool exists;

  HEED_DEVICE int64_t offset(const GridTokens& x) const { return x.offset_of(b, h, token); }
  HEED_DEVICE int64_t query_index(const GridProblem& p) const { return p.query_index(b, h, token); }
  HEED_DEVICE bool writes() const { return exists && lane() < kTileRows && blockIdx.y == 0; }
};

// What a Row's lane has found, for this lane's i-th row of the scores.
template <class Value>
HEED_DEVICE Value of_row(Value value, int i) {
  return __shfl_sync(~0U, value, lane() / 4 + 8 * i);
}

// The common calls get steps of their own, without branches.
enum class Extras { none, table, any };

HEED_HOST_DEVICE Extras extras_of(const GridProblem& p, const BlockLayout& layout) {
  if (p.table == nullptr && !p.dropout.is_active() && !p.softcap && p.scale > 0) return Extras::none;
  return layout.plan.table_bytes != 0 ? Extras::table : Extras::any;
}

template <Extras kExtras>
struct StepOptions {
  HEED_DEVICE static bool drops(const GridProblem& p) {
    return kExtras == Extras::any && p.dropout.is_active();
  }
  HEED_DEVICE static bool caps(const GridProblem& p) { return kExtras == Extras::any && p.softcap; }
  HEED_DEVICE static bool has_table(const GridProblem& p) {
    return kExtras == Extras::any ? p.table != nullptr : kExtras == Extras::table;
  }
};

// The column of a step that a lane was given.
struct Column {
  int head;
  Point at;
  uint32_t rows;   // a bit for each that sees it
  uint32_t entry;  // in a relative bias, with the tile's first row
};

// The whole block makes one, and leaves if its patch does not exist.
template <class Matmuls, bool kByKeys>
class GridWalk : public Halo {
 public:
  using Tile = typename Matmuls::Scores;
  struct Scores : Tile {
    float unit, shift = 0;  // as OnlineSoftmax takes them
  };

  Matmuls matmuls;
  Column column;

  HEED_DEVICE GridWalk(const GridProblem& p, const BlockLayout& layout, void* memory)
      : Halo(p, layout, memory),
        matmuls(
            {layout.slot, static_cast<char*>(memory), layout.rows + warp() * kTileRows * layout.slot.bytes}),
        warp_(warp()) {}

  HEED_DEVICE Row row() const {
    const int r = lane() % kTileRows;
    const Point first = corner(), step = layout_.tile[r];
    Row row = {.b = item(), .h = patch.h, .exists = r < layout_.tile.volume};
    unrolled<kAxes>([&](int a) {
      row.exists &= first[a] + step[a] <= patch.last[a];
      row.at[a] = min(first[a] + step[a], patch.last[a]);
    });
    row.token = p_.geometry.token(patch, row.at);
    return row;
  }

  HEED_DEVICE void fetch_rows(int part, const GridTokens& x, const Row& row) const {
    unrolled<2>([&](int i) {
      matmuls.template fetch<4>(threadIdx.x, part, x,
                                {matmuls.rows + Tile::row(i) * layout_.slot.bytes, of_row(row.offset(x), i)});
    });
  }

  HEED_DEVICE void write(const GridTokens& x, typename Matmuls::Sums& sums, const Row& row) const {
    const int64_t offset = row.exists ? row.offset(x) : kNoRow;
    matmuls.write(x, sums, {of_row(offset, 0), of_row(offset, 1)});
  }

  // Calls step(StepOptions) for each kStepColumns of the warp's halo, and meanwhile() once, while the first
  // are on their way. The slots hold kParts tensors, and the columns' `terms` if there are any. The rows'
  // first kRowParts have been fetched. A kernel that is short of registers holds the loop of kOnly alone.
  template <int kParts, int kRowParts, Extras... kOnly, class Meanwhile, class Step>
  HEED_DEVICE void for_each_step(const GridTokens& first, const GridTokens& second, const QueryTerms* terms,
                                 const Meanwhile& meanwhile, const Step& step) {
    column.head = kByKeys ? patch.h * p_.group : p_.group == 1 ? patch.h : patch.h / p_.group;
    Point done = {};
    for (bool is_first = true;; is_first = false) {
      const Chunk chunk = {
          point_of([&](int a) { return patch.halo_first[a] + done[a]; }),
          point_of([&](int a) { return min(patch.halo_size[a] - done[a], layout_.plan.chunk[a]); })};
      // What the copies need is found again for each chunk, and leaves its registers to the steps.
      asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread_));
      fetch_chunk<kParts>(matmuls, chunk, column.head, first, second);
      if (kByKeys && kParts == 2) fetch_terms(chunk, column.head, terms);
      for (int a = layout_.warps.volume - 1 - warp_; a < kAxes; a += layout_.warps.volume)
        map_axis<kByKeys>(chunk, a);
      const bool has_table =
          kRowParts > 0 && ((kOnly == Extras::table) && ...) && layout_.plan.table_bytes != 0;
      const int first_kept = has_table ? fetch_table<kByKeys>(chunk, head_table()) : 0;
      if (is_first) meanwhile();
      await_copies();
      if (is_first) {
        unrolled<kRowParts>([&](int part) { matmuls.hold_rows(part); });
        if (!kByKeys && layout_.run > 1) clear_margins();
      }

      if constexpr (sizeof...(kOnly) == 1) {
        step_through<kOnly..., kParts>(chunk, first_kept, step);
      } else if (kRowParts == 0 || extras_of(p_, layout_) == Extras::none) {
        step_through<Extras::none, kParts>(chunk, 0, step);
      } else if constexpr (kRowParts > 0) {
        has_table ? step_through<Extras::table, kParts>(chunk, first_kept, step)
                  : step_through<Extras::any, kParts>(chunk, 0, step);
      }
      if (!advance(done) && (!kByKeys || ++column.head == (patch.h + 1) * p_.group)) return;
      __syncthreads();  // The chunk's readers must be done.
    }
  }

  // These give functions of this lane's i-th row and j-th column, within a step.
  HEED_DEVICE auto visible() const {
    const auto pairs = own_columns<4>(board().rows);
    uint32_t bits = 0;
    unrolled<4>(
        [&](int c) { bits |= __funnelshift_r(pairs[c], pairs[c], lane() / 4 - c) & 0x01010101U << c; });
    return [bits](int i, int j) { return (bits >> (j % 2 * 16 + i * 8 + j / 2) & 1) != 0; };
  }
  HEED_DEVICE auto entries(bool is_wanted = true) const {
    return [of_column = own_columns<8>(board().entry, is_wanted), upper = entry_step(0),
            lower = entry_step(1)](int i, int j) { return of_column[j] + (i == 0 ? upper : lower); };
  }
  HEED_DEVICE auto terms(const QueryTerms (&of_rows)[2], bool has_seeds) const {
    return [&of_rows, lse = own_columns<8>(board().lse, kByKeys),
            delta = own_columns<8>(board().delta, kByKeys),
            seed = own_columns<8>(board().seed, kByKeys && has_seeds)](int i, int j) {
      return kByKeys ? QueryTerms{{__uint_as_float(lse[j]), __uint_as_float(delta[j])}, seed[j]} : of_rows[i];
    };
  }

  // The dots of the slots' first parts, with the bias, and with -∞ for the pairs that do not meet.
  template <Extras kExtras>
  HEED_DEVICE Scores scores(StepOptions<kExtras>) const {
    Scores s;
    if constexpr (kExtras == Extras::none) {
      const auto sees = visible();
      matmuls.find_dots(s, 0);
      s.for_each([&](float& value, int i, int j) { value = sees(i, j) ? value : -kInfinity; });
      s.unit = p_.scale * kLog2E;
    } else {
      Tile biases = kExtras == Extras::table ? kept_biases() : any_biases();
      matmuls.find_dots(s, 0);
      const bool caps = StepOptions<kExtras>::caps(p_);
      if (caps) s.for_each([&](float& value, int, int) { value = softcap_tanh(value); });
      const float factor = caps ? p_.softcap.cap : p_.scale;
      s.for_each([&](float& value, int i, int j) { value = fmaf(value, factor, biases(i, j)); });
      s.unit = kLog2E;
    }
    return s;
  }

  // Multiplies by the softcap's slopes. It finds the dots again, as no registers are left to keep them.
  HEED_DEVICE void chain_softcap(Tile& gradients) const {
    Tile dots;
    matmuls.find_dots(dots, 0);
    gradients.for_each(
        [&](float& value, int i, int j) { value *= Softcap::slope_at(softcap_tanh(dots(i, j))); });
  }

  // Then the lane's own column of row r is at [r][lane()].
  HEED_DEVICE RowStage& staged(Tile& tile) const {
    unrolled<kStepColumns / 8>([&](int c) { stage_columns(tile, c, 8 * c); });
    __syncwarp();
    return stage();
  }
  HEED_DEVICE RowStage& stage() const {
    return *reinterpret_cast<RowStage*>(memory_ + layout_.stages + warp_ * layout_.stage_bytes);
  }

  // `terms` is 0 for the pairs that do not meet. A row's term has the entry of the next row's term in the
  // next column, so a lane sums such diagonals over a run of rows before it adds them to memory.
  HEED_DEVICE void add_to_table(const GridTableSums& target, Tile& terms) const {
    if (!target || blockIdx.y > 0) return;
    staged(terms);
    const uint32_t copy = (blockIdx.x * kMostWarps + warp_) & (target.copies - 1);  // modulo a power of two
    const uint32_t first = (copy * p_.heads + patch.h) * layout_.entries;
    const auto add_runs = [&]<int kRun>() {
      unrolled<kTileRows / kRun>([&](int n) {
        const auto [entry, sum] = diagonal(kRun * n, kRun);
        asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.f32 [%0], %1;}" ::"l"(
                         static_cast<float*>(target.sums) + (first + entry)),
                     "f"(sum), "r"(int{sum != 0 && entry < layout_.entries}));
      });
    };
    if (!target.is_exact && layout_.run == 4) {
      add_runs.template operator()<4>();
    } else if (!target.is_exact && layout_.run == 3) {
      add_runs.template operator()<3>();
    } else {
#pragma unroll 1
      for (int r = 0; r < layout_.tile.volume; r += layout_.run) {
        const auto [entry, sum] = diagonal(r, layout_.run);
        // An input that is not finite can make any term NaN, even one that has no entry.
        if (sum == 0 || entry >= layout_.entries) continue;
        if (target.is_exact) {
          static_cast<ExactSum*>(target.sums)[first + entry].add(sum);
        } else {
          atomicAdd(static_cast<float*>(target.sums) + (first + entry), sum);
        }
      }
    }
    __syncwarp();
    if (lane() % 4 >= 2) stage_columns(terms, 3, -8);
  }

 private:
  HEED_DEVICE float softcap_tanh(float dot) const {
    const float x = dot * (p_.scale * p_.softcap.inverse);
    return std::is_same_v<typename Matmuls::Element, float> ? tanhf(x) : rough_tanh(x);
  }
  HEED_DEVICE ColumnBoard& board() const {
    return reinterpret_cast<ColumnBoard*>(memory_ + layout_.boards)[warp_];
  }
  HEED_DEVICE Point corner() const {
    const Point place = layout_.warps[warp_];
    return point_of([&](int a) { return patch.first[a] + place[a] * layout_.tile.size[a]; });
  }
  HEED_DEVICE const float* head_table() const {
    return p_.table + (kByKeys ? column.head : patch.h) * layout_.entries;
  }
  HEED_DEVICE int entry_step(int i) const {
    return (kByKeys ? 1 : -1) * entries_ahead(layout_.tile[Tile::row(i)]);
  }

  template <int kWords>
  HEED_DEVICE static std::array<uint32_t, kWords> own_columns(const void* all, bool is_wanted = true) {
    std::array<uint32_t, kWords> own = {};
    unrolled<kWords / 4>([&](int n) {
      if (!is_wanted) return;
      const uint4 four = static_cast<const uint4*>(all)[lane() % 4 * (kWords / 4) + n];
      own[4 * n] = four.x, own[4 * n + 1] = four.y, own[4 * n + 2] = four.z, own[4 * n + 3] = four.w;
    });
    return own;
  }

  // Puts the c-th eight columns in the stage, from `first` on.
  HEED_DEVICE void stage_columns(Tile& tile, int c, int first) const {
    unrolled<2>([&](int i) {
      reinterpret_cast<float2&>(stage()[Tile::row(i)][first + Tile::column(0)]) = {tile(i, 2 * c),
                                                                                   tile(i, 2 * c + 1)};
    });
  }

  HEED_DEVICE void clear_margins() const {
    __syncwarp();
    reinterpret_cast<float2*>(stage()[lane() / 2] - RowStage::kMargin)[lane() % 2] = {};
  }

  // The entry and the sum of the diagonal that ends in this lane's column, over `count` rows from `first` on.
  HEED_DEVICE std::pair<uint32_t, float> diagonal(int first, int count) const {
    const int last = first + count - 1;
    float sum = stage()[last][lane()];
    unrolled<kLongestRun - 1>([&](int n) {
      if (n + 1 < count) sum += stage()[last - n - 1][lane() - n - 1];
    });
    return {column.entry + layout_.entry_steps[last], sum};
  }

  // The board has each column's place in the kept entries, above its bits for the rows.
  HEED_DEVICE Tile kept_biases() const {
    const auto words = own_columns<8>(board().entry);
    Tile biases;
    biases.for_each([&](float& value, int i, int j) {
      const void* entry = __cvta_shared_to_generic(kept_rows_[i] + (static_cast<int>(words[j]) >> 16));
      value = (words[j] & 1 << Tile::row(i)) != 0 ? *static_cast<const float*>(entry) : -kInfinity;
    });
    return biases;
  }

  HEED_DEVICE Tile any_biases() const {
    const auto sees = visible();
    Tile biases;
    biases.for_each([&](float& value, int i, int j) { value = sees(i, j) ? 0 : -kInfinity; });
    if (p_.table == nullptr) return biases;
    const auto entry = entries();
    biases.for_each([&](float& value, int i, int j) {
      if (sees(i, j)) value = __ldg(head_table() + entry(i, j));
    });
    return biases;
  }

  template <Extras kExtras, int kParts, class Step>
  HEED_DEVICE void step_through(const Chunk& chunk, int first_kept, const Step& step) {
    const Point place = layout_.warps[warp_];
    TileReach reach[kAxes];
    unrolled<kAxes>([&](int a) { reach[a] = header().reach[a][place[a]]; });
    const Point start = point_of([&](int a) { return reach[a].start; });
    const SmallBox box(point_of([&](int a) { return reach[a].size; }), reach[2].inverse, reach[1].inverse);
    const Point origin = point_of([&](int a) { return chunk.first[a] + start[a]; });
    constexpr int kSign = kByKeys ? -1 : 1;  // of a column in key - query
    const Point first_row = corner();
    const int first_entry = layout_.middle_entry +
                            kSign * entries_ahead(point_of([&](int a) { return origin[a] - first_row[a]; }));
    const int first_slot = slot_of(start) - layout_.chunk, last_x = chunk.size[2] - 1 - start[2];
    const int own = lane() / 2 % 4 * 8 + lane() / 8 * 2 + lane() % 2;  // on the board
    unrolled<2>([&](int i) { kept_rows_[i] = shared_address(memory_) + layout_.table + 4 * entry_step(i); });
#pragma unroll 1
    for (int done = 0; done < box.volume; done += kStepColumns) {
      // A column that does not exist repeats the last, and nobody sees it.
      const Point at = box[min(done + lane(), box.volume - 1)];
      const int slot =
          first_slot +
          slot_of({at[0], at[1],
                   kByKeys || (kParts == 2 && kExtras == Extras::none) ? at[2] : min(at[2], last_x)});
      column.at = point_of([&](int a) { return origin[a] + at[a]; });
      column.rows = done + lane() < box.volume ? ~0U : 0;
      unrolled<kAxes>(
          [&](int a) { column.rows &= reinterpret_cast<const uint16_t*>(memory_ + reach[a].rows)[at[a]]; });
      column.entry = first_entry + kSign * entries_ahead(at);
      matmuls.take_column(slot);
      __syncwarp();
      if (kExtras != Extras::table) board().rows[own] = column.rows;
      if (kExtras == Extras::table) board().entry[own] = (column.entry - first_kept) * 4 << 16 | column.rows;
      if (kExtras == Extras::any) board().entry[own] = column.entry;
      if (kByKeys && kParts == 2) {
        const float2 terms = reinterpret_cast<const float2&>(terms_in(slot));
        board().lse[own] = terms.x, board().delta[own] = terms.y;
        if (StepOptions<kExtras>::drops(p_)) board().seed[own] = terms_in(slot).seed;
      }
      __syncwarp();
      step(StepOptions<kExtras>());
    }
  }

  int warp_;
  uint32_t kept_rows_[2];
};

}  // namespace heed::neighborhood
