// Which calls the lopsided tier takes, its plans, and its scratch.
#include "kernels/attention/softmax/lopsided.h"

namespace heed::flash {
namespace {

int width_of(const AttentionCall& call) {
  return head_size(call) <= 64 ? 64 : head_size(call) <= 128 ? 128 : 256;
}
int64_t tile_bytes(int rows, int width) { return int64_t{2} * rows * (width + 8); }
int64_t groups_of(const AttentionCall& call) { return call.k.size(0) * call.k.size(1); }
int64_t group_size(const AttentionCall& call) { return call.q.size(1) / call.k.size(1); }

// The blocks that run at once, if registers allow a multiprocessor `most`.
int64_t capacity(const GpuInfo& gpu, int64_t shared_bytes, int64_t most) {
  constexpr int kReserved = 1024;  // by the driver, for each block
  return gpu.multiprocessors *
         std::clamp<int64_t>((gpu.shared_memory + kReserved) / (shared_bytes + kReserved), 1, most);
}

// Among how many blocks to divide the steps of each task, so that the last ends soonest. To start and end a
// block costs as much as `overhead` steps, and to merge the blocks' results as much as `merge`.
int best_splits(int64_t tasks, int64_t steps, int64_t capacity, int overhead, int merge) {
  const auto cost = [&](int64_t splits) {
    return ceil_div(tasks * splits, capacity) * (ceil_div(steps, splits) + overhead) +
           (splits > 1 ? merge : 0);
  };
  int64_t best = 1;
  for (int waves = 1; waves <= 8; ++waves) {
    const int64_t splits = std::clamp<int64_t>(waves * capacity / tasks, 1, steps);
    if (cost(splits) < cost(best)) best = splits;
  }
  return static_cast<int>(ceil_div(steps, ceil_div(steps, best)));
}

// The most keys that the queries see together.
int64_t keys_in_reach(const AttentionCall& call) {
  const int64_t keys = call.k.size(2);
  return call.window_left < 0 ? keys : std::min(keys, std::min(call.window_left, keys) + call.q.size(2));
}

std::string few_queries_refusal(const AttentionCall& call, const TierTarget& target) {
  const int64_t queries = call.q.size(2);
  // Other tiers give a block 128 queries of one head, and all their keys.
  const int64_t their_blocks = call.q.size(0) * call.q.size(1) * ceil_div(queries, 128);
  const bool they_idle = their_blocks * (target.has_hopper ? 3 : 1) <= target.gpu.multiprocessors &&
                         keys_in_reach(call) >= std::max<int64_t>(1024, 2 * queries);
  if (queries > (head_size(call) > 128 ? 16 : 64) && !they_idle)
    return "lopsided needs few queries or few keys";
  const bool fits = SplitKeysPlan(call, target.gpu).shared_bytes <= target.gpu.shared_memory;
  return fits ? "" : "lopsided's tiles do not fit in shared memory";
}

std::string few_keys_refusal(const AttentionCall& call, const AttentionBackward* backward,
                             const TierTarget& target) {
  if (call.q.size(2) <= 128) return "lopsided needs more than 128 queries or keys";
  if (head_size(call) > 128 || call.q.size(3) % 8 != 0 || call.v.size(3) % 8 != 0)
    return "over few keys lopsided needs heads in multiples of 8 up to 128";
  if (backward != nullptr) {
    if (call.softcap != 0 && (backward->d_bias || backward->d_relative_bias))
      return "lopsided gives a bias no gradient under a softcap";
    const bool shares_bias = backward->d_bias && backward->d_bias.count() < rows_of(call.q) * call.k.size(2);
    if (shares_bias && is_deterministic(call))
      return "lopsided sums a shared bias's gradient in no fixed order";
    if (needs_exact_output(call) && call.k.size(2) > FewKeysPlan::kChunk)
      return "a window of one key needs an exact output";
    if (call.memory_keys && (needs_exact_output(call) || call.key_lengths))
      return "with memory keys lopsided cannot make delta exact";
    if (!has_aligned_rows(backward->out)) return "lopsided needs the output's rows aligned";
  }
  const bool fits =
      FewKeysPlan(call, backward != nullptr, target.gpu).shared_bytes <= target.gpu.shared_memory;
  return fits ? "" : "lopsided's keys do not fit in shared memory";
}

}  // namespace

SplitKeysPlan::SplitKeysPlan(const AttentionCall& call, const GpuInfo& gpu) : width(width_of(call)) {
  const int64_t packed = group_size(call) * call.q.size(2);
  rows = packed > 16 && width <= 128 ? 64 : 16;
  if (rows == 16 && head_size(call) <= 32) width = 32;
  row_tiles = static_cast<int>(ceil_div(packed, rows));
  const auto bytes = [&](int count) { return tile_bytes(rows + count * keys_of(width, rows), width); };
  slots = bytes(3) <= gpu.shared_memory ? 3 : 2;
  shared_bytes = bytes(slots);
  splits = best_splits(groups_of(call) * row_tiles, ceil_div(keys_in_reach(call), keys_of(width, rows)),
                       capacity(gpu, shared_bytes, rows == 16 ? 4 : 3), 2, 2);
}

FewKeysPlan::FewKeysPlan(const AttentionCall& call, bool is_backward, const GpuInfo& gpu)
    : width(width_of(call)),
      chunks(static_cast<int>(ceil_div(call.k.size(2), kChunk))),
      warps(is_backward && width > 64 ? 8 : 4),
      strip_rows(is_backward || width > 64 ? 16 : 32),
      strips(warps),
      stages(is_backward ? 2 : 1) {
  const auto bytes = [&] {
    const int64_t queries = stages * tile_bytes(strip_rows, width);
    const int64_t weights = int64_t{2} * chunks * kChunk * strip_rows;
    return 2 * chunks * tile_bytes(kChunk, width) +
           strips * (is_backward ? 2 * (queries + weights) : queries);
  };
  if (bytes() > gpu.shared_memory) stages = 1;
  if (bytes() > gpu.shared_memory && is_backward) strips /= 2;
  shared_bytes = bytes();
  const int64_t steps = ceil_div(group_size(call) * ceil_div(call.q.size(2), strip_rows), strips);
  splits = is_backward ? best_splits(groups_of(call), steps, capacity(gpu, shared_bytes, 128 / width), 2, 2)
                       : best_splits(groups_of(call), steps, capacity(gpu, shared_bytes, 3), 1, 0);
}

std::string lopsided_refusal(const AttentionCall& call, const AttentionBackward* backward,
                             const TierTarget& target) {
  // Backward mends what a 16-bit output lost over very few keys, so forward's conditions serve for both.
  if (std::string reason = tensor_core_refusal(call, nullptr, target); !reason.empty()) return reason;
  if (group_size(call) * call.q.size(2) > 1 << 30) return "lopsided counts a group's queries in 32 bits";
  if (has_few_keys(call)) return few_keys_refusal(call, backward, target);
  return backward == nullptr ? few_queries_refusal(call, target) : "lopsided's backward needs few keys";
}

int64_t lopsided_scratch(const AttentionBackward& backward, const TierTarget& target) {
  const FewKeysPlan plan(backward.call, true, target.gpu);
  const int64_t parts = plan.splits == 1 ? 0 : groups_of(backward.call) * plan.splits;
  return scratch_with(backward, 0, has_aligned_rows) + 4 * parts * 2 * backward.call.k.size(2) * plan.width;
}

}  // namespace heed::flash
