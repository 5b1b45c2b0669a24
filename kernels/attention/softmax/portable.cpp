// Which calls the portable tiers take, and their scratch.
#include "kernels/attention/softmax/portable.h"

#include "kernels/attention/softmax/mask_tiles.h"

namespace heed::flash {
namespace {

std::string long_mask_refusal(const AttentionCall& call) {
  constexpr int64_t kSmallestTile = 16;
  const bool is_long = std::max(call.q.size(2), call.k.size(2)) > kSmallestTile * TileLists::kMostTiles;
  return call.mask && is_long ? "the mask has too many tiles to list" : "";
}

}  // namespace

std::string portable_refusal(const AttentionCall& call, const AttentionBackward* /*backward*/,
                             const TierTarget& target) {
  const int64_t bytes = target.gpu.shared_memory;
  if (std::string reason = long_mask_refusal(call); !reason.empty()) return reason;
  // Backward mends what a 16-bit output lost over very few keys, so forward's conditions serve for both.
  std::string reason = tensor_core_refusal(call, nullptr, target);
  if (!reason.empty() || bytes >= int64_t{head_size(call) > 128 ? 99 : 64} * 1024) return reason;
  return message("no tensor-core tile of this head size fits in ", bytes, " bytes of shared memory");
}

int64_t unshared_bias_bytes(const AttentionBackward& backward) {
  constexpr int64_t kMostBytes = 256 << 20;
  const AttentionCall& call = backward.call;
  const Tensor& d_bias = backward.d_bias;
  if (!is_deterministic(call) || !d_bias || d_bias.rank() < 2 || d_bias.size(-1) == 1 || d_bias.size(-2) == 1)
    return 0;
  const int64_t scores = rows_of(call.q) * call.k.size(2), bytes = scores * size_of(call.q.dtype());
  return d_bias.count() < scores && bytes <= kMostBytes ? bytes : 0;
}

int64_t portable_scratch(const AttentionBackward& backward, const TierTarget& target) {
  const AttentionCall& call = backward.call;
  // Heads that share a bias's gradient may all fall to the same few blocks.
  const bool shares_bias = backward.d_bias && backward.d_bias.count() < rows_of(call.q) * call.k.size(2);
  const int64_t to_fill =
      ceil_div(int64_t{4} * target.gpu.multiprocessors, shares_bias ? 1 : call.k.size(0) * call.k.size(1));
  const int64_t copies =
      is_deterministic(call) ? std::min<int64_t>({to_fill, kMostDqCopies, ceil_div(call.k.size(2), 64)}) : 1;
  return unshared_bias_bytes(backward) + scratch_with(backward,
                                                      copies * round_up(call.q.size(2), kDqTileRows) *
                                                          round_up(call.q.size(3), kDqTileColumns),
                                                      has_aligned_rows);
}

std::string tf32_refusal(const AttentionCall& call, const AttentionBackward* backward,
                         const TierTarget& target) {
  // A 16-bit call has come this far for the reason that a report should give.
  if (call.q.dtype() != DType::f32) {
    const std::string reason = portable_refusal(call, backward, target);
    return reason.empty() ? "portable_fp32 takes only fp32" : reason;
  }
  if (target.gpu.arch < 80) return message("sm_", target.gpu.arch, " has no tensor cores for fp32");
  if (target.gpu.shared_memory < 99 * 1024)
    return "the tensor-core tiles for fp32 need 99 KiB of shared memory";
  if (call.scale <= 0) return "the tensor-core kernels need a positive scale";
  return call.q.count() == 0 || call.k.count() == 0 ? "there is nothing to multiply"
                                                    : long_mask_refusal(call);
}

}  // namespace heed::flash
