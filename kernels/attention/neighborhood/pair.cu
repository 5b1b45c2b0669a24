// The unfused pair on the GPU, in fp32 whatever the dtype. Its time goes into moving the windows' slots.
#include "kernels/attention/neighborhood/walk.cuh"

namespace heed {
namespace neighborhood {
namespace {

constexpr int kResidentWarps = 16;
using Tile = FloatMatmuls<32>::Scores;

// A row's columns in a step have consecutive slots, so the warp writes a row at a time.
template <class Matmuls>
__global__ void __launch_bounds__(32 * kResidentWarps, 1)
    scores_kernel(const __grid_constant__ GridProblem p, const __grid_constant__ BlockLayout layout,
                  const __grid_constant__ GridTokens out) {
  extern __shared__ uint4 memory[];
  GridWalk<Matmuls, false> walk(p, layout, memory);
  if (!walk.patch.exists()) return;
  const Row row = walk.row();
  walk.fetch_rows(0, p.q, row);
  // The margins of the stage say where each row's slots are.
  const auto slots_of = [&](int r) -> char*& {
    return reinterpret_cast<char*&>(walk.stage()[r][-RowStage::kMargin]);
  };
  if (lane() < kTileRows)
    slots_of(lane()) =
        out.at<char>(p.slot_offset(out, walk.patch, row.h, row.at, false) * size_of(out.dtype));
  walk.template for_each_step<1, 1>(
      p.k, p.k, nullptr, [] {},
      [&](auto options) {
        auto scores = walk.scores(options);
        RowStage& stage = walk.staged(scores);
        const int64_t of_key = p.slot_offset(out, walk.patch, 0, walk.column.at, true);
        with_element(out.dtype, [&]<class T>(T) {
          unrolled<kTileRows>([&](int r) {
            T* slot = reinterpret_cast<T*>(slots_of(r)) + of_key;
            __builtin_assume(__isGlobal(slot));
            const auto score = static_cast<T>(stage[r][lane()]);
            if ((walk.column.rows >> r & 1) != 0) *slot = score;
          });
        });
      });
}

template <class Matmuls, bool kToKeys>
__global__ void __launch_bounds__(32 * kResidentWarps, 1)
    sum_kernel(const __grid_constant__ GridProblem p, const __grid_constant__ BlockLayout layout,
               const __grid_constant__ GridTokens slots, GridTableSums table) {
  extern __shared__ uint4 memory[];
  GridWalk<Matmuls, kToKeys> walk(p, layout, memory);
  if (!walk.patch.exists()) return;
  const int64_t of_own = p.slot_offset(slots, walk.patch, walk.patch.h, walk.row().at, kToKeys);
  const int64_t of_rows[2] = {of_row(of_own, 0), of_row(of_own, 1)};
  typename Matmuls::Sums sums;
  const GridTokens& x = kToKeys ? p.q : p.k;
  walk.template for_each_step<1, 0>(
      x, x, nullptr, [] {},
      [&](auto) {
        const int64_t own = p.slot_offset(slots, walk.patch, walk.column.head, walk.column.at, !kToKeys);
        const auto sees = walk.visible();
        Tile weights;
        // With the dtype decided outside, all the loads are under way before the first is needed.
        with_element(slots.dtype, [&]<class T>(T) {
          T stored[Tile::kOwnColumns][2];
          unrolled<Tile::kOwnColumns>([&](int j) {
            const T* of_column = slots.at<T>(__shfl_sync(~0U, own, Tile::column(j)));
            unrolled<2>([&](int i) { stored[j][i] = sees(i, j) ? of_column[of_rows[i]] : T{}; });
          });
          weights.for_each([&](float& value, int i, int j) { value = static_cast<float>(stored[j][i]); });
        });
        walk.matmuls.add_weighted(sums, weights, 0);
        if (!kToKeys) walk.add_to_table(table, weights);
      });
  walk.write(kToKeys ? p.k : p.q, sums, walk.row());
}

}  // namespace
}  // namespace neighborhood

using namespace neighborhood;

void NeighborhoodScores::cuda() const {
  fill_unused_slots(*this);
  const NeighborhoodCall call = call_of(*this);
  const GridProblem p(call);
  with_float_matmuls(p.q.width, [&]<class Matmuls>(std::type_identity<Matmuls>) {
    const BlockLayout layout = block_layout<Matmuls>(
        p, pair_arithmetic(),
        {.resident_warps = kResidentWarps, .widths = {p.q.width}, .result_width = 1, .stages = true});
    start("neighborhood attention", scores_kernel<Matmuls>, layout.grid, p, layout, GridTokens(out));
  });
}

void NeighborhoodSum::cuda() const {
  const GridProblem p(call_of(*this));
  with_float_matmuls(p.q.width, [&]<class Matmuls>(std::type_identity<Matmuls>) {
    const BlockLayout layout = block_layout<Matmuls>(p, pair_arithmetic(),
                                                     {.by_keys = to_keys,
                                                      .resident_warps = kResidentWarps,
                                                      .widths = {p.q.width},
                                                      .result_width = p.q.width,
                                                      .sums_table = static_cast<bool>(table)});
    sum_into_table(table, true, [&](const GridTableSums& sums) {
      start("neighborhood attention", to_keys ? sum_kernel<Matmuls, true> : sum_kernel<Matmuls, false>,
            layout.grid, p, layout, GridTokens(weights), sums);
    });
  });
}

}  // namespace heed
