// Forward on tensor cores, after FlashAttention-2 (Dao, 2023). A warp owns some queries and keeps their
// scores, weights and sums in registers. A tile's values arrive while its scores are made, and the next keys
// while the values are summed.
#include "kernels/attention/softmax/tiles.cuh"

namespace heed::flash {
namespace {

template <class T, class S>
struct Shared {
  SharedTile<T, S::kRows, S::kWidth> q;
  SharedTile<T, S::kColumns, S::kWidth> k, v;
  RowSpans<S::kRows, false> spans;
  BiasTile<T, S::kRows, S::kColumns> bias;
};

template <class T, class S>
HEED_DEVICE void attend(Shared<T, S>& shared, const Problem& p, const Strided& out, float* lse, int64_t b,
                        int h, Span queries, bool is_staged) {
  shared.q.template fill<S::kBlock>(p.q.at<T>(p.q.offset(b, h, queries.begin)), p.q.stride[2], queries.size(),
                                    p.dim);
  shared.spans.find(p.pattern, b, queries.begin);
  const int row = warp() * S::kWarpRows;
  const Span seen = shared.spans.reach().some;
  const Reach reach = shared.spans.reach(row, S::kWarpRows);
  const T* k = p.k.at<T>(p.k.offset(b, h / p.group, 0));
  const T* v = p.v.at<T>(p.v.offset(b, h / p.group, 0));
  const auto place = [&](int key) {
    return TilePlace{b, h, queries, {key, min(key + S::kColumns, seen.end)}};
  };
  const auto fetch_keys = [&](int key) {
    if (key >= seen.end) return;
    shared.k.template fill<S::kBlock>(k + key * p.k.stride[2], p.k.stride[2], seen.end - key, p.dim);
    shared.bias.template fill<S::kBlock>(p, place(key), is_staged);
  };

  OnlineSoftmax<T, S::kWarpRows, S::kWidth> softmax;
  const int start = seen.is_empty() ? seen.end : WeightDropout::tile_start(seen.begin);
  fetch_keys(start);
  for (int key = start; key < seen.end; key += S::kColumns) {
    const TilePlace at = place(key);
    await_copies();
    shared.v.template fill<S::kBlock>(v + key * p.v.stride[2], p.v.stride[2], seen.end - key, p.value_dim);
    const bool is_seen = !(reach.some & at.keys).is_empty();
    Fragment weights[S::kWarpRows / 16][S::kColumns / 16];
    if (is_seen) {
      Scores<T, S::kWarpRows, S::kColumns, false> scores(p, at, row, 0);
      scores.add_dots(shared.q, row, shared.k, 0);
      scores.apply_modifier();
      scores.add_biases(shared.bias, is_staged);
      if (!reach.all.holds(scores.columns())) scores.hide(shared.spans.of);
      softmax.step(scores, [] {});
      unrolled<S::kWarpRows / 16>(
          [&](int r) { unrolled<S::kColumns / 16>([&](int c) { weights[r][c] = scores.fragment(r, c); }); });
      if (p.dropout)
        scores.for_each_draw(p.dropout, [&](int r, int c, uint32_t kept) { drop(weights[r][c], kept); });
    }
    await_copies();
    fetch_keys(key + S::kColumns);
    if (is_seen)
      softmax.sums.template add_weighted<S::kColumns>([&](int r, int c) { return weights[r][c]; }, shared.v,
                                                      0, 0);
  }
  if (seen.is_empty()) await_copies();  // q's tile is about to be reused.

  unrolled<S::kWarpRows / 8>([&](int i) {
    const float row_lse = softmax.finish(i, p.dropout.mask.scale);
    const int query = queries.begin + row + softmax.sums.row(i);
    if (lane() % 4 == 0 && query < queries.end) lse[p.row_index(b, h, query)] = row_lse;
  });
  softmax.sums.write(out, out.offset(b, h, queries.begin + row), queries.size() - row, p.value_dim, shared.q,
                     row);
}

template <class T, class S>
__global__ void __launch_bounds__(S::kBlock, S::kResident)
    portable_forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Strided out,
                            float* lse, HeadGroups heads, int tiles, bool is_staged) {
  if constexpr (kHasTensorCores<T>) {
    extern __shared__ uint4 memory[];
    const BlockPlace block(heads.count, tiles);
    const int first = (tiles - 1 - block.tile) * S::kRows;
    attend(*reinterpret_cast<Shared<T, S>*>(memory), p, out, lse, heads.item(block.group, 0U),
           heads.head(block.group, 0U), {first, min(first + S::kRows, p.pattern.queries)}, is_staged);
  }
}

}  // namespace

void portable_forward(const AttentionForward& given) {
  const AttentionForward forward = with_readable_inputs(given, has_aligned_rows);
  const Problem p(forward.call);
  const HeadGroups heads(p, p.heads);
  with_first_shape<TileShape<32, 32, 4, 64, 4>, TileShape<64, 32, 4, 64, 3>, TileShape<128, 32, 4, 64, 2>,
                   TileShape<128, 16, 4, 64, 2>, TileShape<256, 16, 4, 32, 2>>(p, [&]<class T, class S>(T,
                                                                                                        S) {
    const int64_t bytes = sizeof(Shared<T, S>) - decltype(Shared<T, S>::bias)::unused_bytes(p);
    if (bytes > gpu_info().shared_memory) return false;
    const auto tiles = static_cast<int>(ceil_div(p.pattern.queries, S::kRows));
    start("attention", portable_forward_kernel<T, S>, {block_count(heads.count * tiles), S::kBlock, bytes}, p,
          Strided(forward.out), forward.lse.data<float>(), heads, tiles, can_stage_bias(p));
    return true;
  });
}

}  // namespace heed::flash
