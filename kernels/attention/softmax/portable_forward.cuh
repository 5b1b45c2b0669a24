// Forward on tensor cores, after FlashAttention-2 (Dao, 2023). A warp owns some queries and keeps their
// scores, weights and sums in registers. A tile's values arrive while its scores are made, and the next keys
// while the values are summed.
#pragma once

#include "kernels/attention/softmax/portable.cuh"

namespace heed::flash {

template <class T, class S>
struct ForwardShared {
  using Biases = BiasTile<T, S::kRows, S::kColumns>;

  SharedTile<T, S::kHolds ? 1 : S::kRows, S::kWidth> q;
  SharedTile<T, S::kColumns, S::kWidth> k, v;
  RowSpans<S::kRows, false> spans;
  Biases bias;

  // Where q arrives, and where the output is staged. With q in registers they borrow the other tiles.
  HEED_DEVICE auto& entrance() {
    if constexpr (S::kHolds)
      return v;
    else
      return q;
  }
  HEED_DEVICE auto& exit() {
    if constexpr (S::kHolds)
      return k;
    else
      return q;
  }
  static_assert(!S::kHolds || S::kRows == S::kColumns);
};

template <class T>
struct ForwardPlan {
  Strided out;
  float* lse;
  HeadGroups heads;
  int tiles;  // of queries
  bool stages_bias;
  TileLists lists;
  Matmuls<T> matmuls;
};

template <class T, class S>
HEED_DEVICE void attend(const Problem& p, const ForwardPlan<T>& plan) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<ForwardShared<T, S>*>(memory);
  const BlockPlace block(plan.heads.count, plan.tiles);
  const int64_t b = plan.heads.item(block.group, 0U);
  const int h = plan.heads.head(block.group, 0U), own_tile = plan.tiles - 1 - block.tile;
  const Span queries = {own_tile * S::kRows, min((own_tile + 1) * S::kRows, p.pattern.queries)};
  shared.entrance().template fill<S::kBlock>(p.q.at<T>(p.q.offset(b, h, queries.begin)), p.q.stride[2],
                                             queries.size(), p.dim);
  shared.spans.find(p.pattern, b, queries.begin);
  const int row = warp() * S::kWarpRows;
  Span seen = shared.spans.reach().some;
  if (!seen.is_empty()) seen.begin = WeightDropout::tile_start(seen.begin);
  const TileWalk<S> walk(seen, plan.lists, b, h, own_tile);
  const Reach reach = shared.spans.reach(row, S::kWarpRows);
  const T* k = p.k.at<T>(p.k.offset(b, h / p.group, 0));
  const T* v = p.v.at<T>(p.v.offset(b, h / p.group, 0));
  const auto place = [&](int key) {
    return TilePlace{b, h, queries, {key, min(key + S::kColumns, seen.end)}};
  };
  const auto fetch_keys = [&](int key) {
    shared.k.template fill<S::kBlock>(k + key * p.k.stride[2], p.k.stride[2], seen.end - key, p.dim);
    if constexpr (!S::kIsLean) shared.bias.template fill<S::kBlock>(p, place(key), plan.stages_bias);
  };

  auto tile = walk[0];
  if (walk.count > 0) fetch_keys(tile.first);
  OwnRows<T, S::kWarpRows, S::kWidth, S::kHolds> q;
  if (S::kHolds || walk.count == 0) await_copies();
  if constexpr (S::kHolds) q.hold(shared.entrance(), row, 0);
  OnlineSoftmax<T, S::kWarpRows, S::kWidth> softmax;
  for (int i = 0; i < walk.count; ++i) {
    const auto next = walk[i + 1];
    const TilePlace at = place(tile.first);
    await_copies();
    shared.v.template fill<S::kBlock>(v + tile.first * p.v.stride[2], p.v.stride[2], seen.end - tile.first,
                                      p.value_dim);
    const bool is_seen = !(reach.some & at.keys).is_empty();
    constexpr int kSteps = S::kColumns / Matmuls<T>::kStep;
    Fragment weights[S::kWarpRows / 16][kSteps];
    if (is_seen) {
      Scores<T, S::kWarpRows, S::kColumns, false> scores(p, at, row, 0);
      q.add_dots(plan.matmuls, scores, shared.q, row, shared.k, 0, 0);
      if constexpr (S::kIsLean) {
        scores.unit *= kLog2E;
      } else {
        if (p.softcap) apply_softcap(scores);
        scores.add_biases(shared.bias, plan.stages_bias);
        if (tile.is_mixed) scores.hide_masked(scores.read_mask());
      }
      if (!reach.all.holds(scores.columns())) scores.hide(shared.spans.of);
      softmax.step(scores, [] {});
      unrolled<S::kWarpRows / 16>([&](int r) {
        unrolled<kSteps>([&](int c) { weights[r][c] = plan.matmuls.weights(scores, r, c); });
      });
      if (!S::kIsLean && p.dropout) {
        scores.for_each_draw(p.dropout, [&](int r, int c, uint32_t kept) {
          if constexpr (kIsFp32<T>) {
            unrolled<8>([&](int e) {
              if (!WeightDropout::keeps(kept, e % 2 * 2, e / 2)) weights[r][2 * c + e / 4].quarter[e % 4] = 0;
            });
          } else {
            drop(weights[r][c], kept);
          }
        });
      }
    }
    await_copies();
    if (i + 1 < walk.count) fetch_keys(next.first);
    if (is_seen)
      add_weighted<S::kColumns>(
          plan.matmuls, softmax.sums, [&](int r, int c) { return weights[r][c]; }, shared.v, 0, 0);
    tile = next;
  }

  unrolled<S::kWarpRows / 8>([&](int i) {
    const float row_lse = softmax.finish(i, p.dropout.mask.scale);
    const int query = queries.begin + row + softmax.sums.row(i);
    if (lane() % 4 == 0 && query < queries.end) plan.lse[p.row_index(b, h, query)] = row_lse;
  });
  write_rows(softmax.sums, plan.out, plan.out.offset(b, h, queries.begin + row), queries.size() - row,
             p.value_dim, shared.exit(), row, 0);
}

// A kernel is named after its tier.
template <class T, class S>
__global__ void __launch_bounds__(S::kBlock, S::kResident)
    portable_forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ ForwardPlan<T> plan) {
  if constexpr (kHasTensorCores<T>) attend<T, S>(p, plan);
}

template <class T, class S>
__global__ void __launch_bounds__(S::kBlock, S::kResident)
    portable_fp32_forward_kernel(const __grid_constant__ Problem p,
                                 const __grid_constant__ ForwardPlan<T> plan) {
  if constexpr (kHasTensorCores<T>) attend<T, S>(p, plan);
}

template <class T, class... Shapes>
void forward_with(const AttentionForward& given) {
  const AttentionForward forward = with_readable_inputs(given, has_aligned_rows);
  const Problem p(forward.call);
  with_first_fit<Shapes...>(p, [&]<class S>(S) {
    const int64_t bytes = sizeof(ForwardShared<T, S>) - ForwardShared<T, S>::Biases::unused_bytes(p);
    if (bytes > gpu_info().shared_memory) return false;
    const MaskTiles mask(p, /*by_keys=*/false, S::kRows, S::kColumns);
    const ForwardPlan<T> plan = {
        Strided(forward.out),   forward.lse.data<float>(),
        HeadGroups(p, p.heads), static_cast<int>(ceil_div(p.pattern.queries, S::kRows)),
        can_stage_bias(p),      mask.lists};
    const Grid grid = {block_count(plan.heads.count * plan.tiles), S::kBlock, bytes};
    if constexpr (kIsFp32<T>) {
      start("attention", portable_fp32_forward_kernel<T, S>, grid, p, plan);
    } else {
      start("attention", portable_forward_kernel<T, S>, grid, p, plan);
    }
    return true;
  });
}

}  // namespace heed::flash
