#include "kernels/attention/softmax/wide.h"

#include "kernels/attention/softmax/mask_tiles.h"
#include "kernels/attention/softmax/splits.h"

namespace heed::flash {

namespace wide {

Band::Band(const AttentionCall& call)
    : rows(static_cast<int>(ceil_div(call.q.size(2), kStep))),
      columns(static_cast<int>(ceil_div(call.k.size(2), kStep))) {
  const int64_t shift = call.k.size(2) - call.q.size(2), far = call.k.size(2) + call.q.size(2);
  const auto side = [&](int64_t limit) { return limit < 0 ? far : std::min(limit, far); };
  const auto tile_of = [&](int64_t key) {
    return static_cast<int>((key - (key < 0 ? kStep - 1 : 0)) / kStep);
  };
  first = {tile_of(shift - side(call.window_left)),
           tile_of(shift + kStep - 1 + (call.causal ? 0 : side(call.window_right))) + 1};
}

Schedule::Schedule(const AttentionBackward& backward, int multiprocessors) {
  // d_scores get so many times q's memory, which keeps it linear in the length.
  constexpr int64_t kBudget = 6;
  const AttentionCall& call = backward.call;
  const Band band(call);
  const int64_t heads = call.q.size(0) * call.q.size(1), group = call.q.size(1) / call.k.size(1);
  const int64_t fit = std::min(heads, kBudget * 2 * call.q.count() / (band.size() * kScoreTileBytes));
  const int64_t wave =
      ceil_div(multiprocessors * 9 / 10 + 1, band.columns);  // heads with a task for each block
  // Masks, key lengths and documents leave much of the band unused.
  const bool fills_band = !call.mask && !call.key_lengths && !call.documents;
  const bool keeps =
      backward.dq && (backward.dk || backward.dv) && fills_band && fit >= std::min(heads, 2 * wave);
  const int64_t together = keeps ? fit : heads;
  while (splits < group && (group % splits != 0 || together / (group / splits) < 4 * wave)) ++splits;
  if (!keeps || fit == heads) {
    AttentionCall split = call;
    split.q = call.q.slice(1, 0, call.q.size(1) / splits);
    query_splits = flash::query_splits(split, heads / group * splits, {kStep, kStep, multiprocessors});
  }
  if (!keeps) return;
  const int64_t share = group / splits, launches = ceil_div(heads / share, fit / share);
  kept_heads = ceil_div(heads / share, launches) * share;
}

}  // namespace wide

std::string wide_refusal(const AttentionCall& call, const AttentionBackward* backward,
                         const TierTarget& target) {
  if (!target.has_hopper) return "hopper_wide needs an H100 or H200, and a build with 90a";
  if (std::string reason = tensor_core_refusal(call, backward, target); !reason.empty()) return reason;
  if (head_size(call) <= 128 || call.q.size(3) % 8 != 0 || call.v.size(3) % 8 != 0)
    return "hopper_wide needs heads in multiples of 8, above 128";
  if (call.bias || call.relative_bias || call.alibi_slopes) return "hopper_wide takes no bias";
  if (call.mask && std::max(call.q.size(2), call.k.size(2)) > wide::kStep * TileLists::kMostTiles)
    return "hopper_wide counts a mask's tiles in 15 bits";
  if (call.q.size(0) * call.q.size(1) * std::max(call.q.size(2), call.k.size(2)) > 1 << 30)
    return "hopper_wide counts its tasks in 32 bits";
  if (backward != nullptr && call.q.size(2) < 64 && target.first != "hopper")
    return "hopper_wide's backward needs 64 queries";
  return "";
}

int64_t wide_scratch(const AttentionBackward& backward, const TierTarget& target) {
  const AttentionCall& call = backward.call;
  const wide::Schedule schedule(backward, target.gpu.multiprocessors);
  return scratch_with(backward, 2 * round_up(call.q.size(2), wide::kOwnQueries), suits_tma) +
         KeyParts::bytes(call, int64_t{schedule.splits} * schedule.query_splits) +
         schedule.kept_heads * wide::Band(call).size() * wide::kScoreTileBytes;
}

}  // namespace heed::flash
