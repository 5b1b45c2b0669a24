// Which calls the short tier takes, and its scratch.
#include "kernels/attention/softmax/short.h"

#include "kernels/attention/softmax/bias.h"

namespace heed::flash {
namespace {

int64_t size_along(const Tensor& x, int axis) { return x.rank() < 4 - axis ? 1 : x.size(axis - 4); }

bool is_matrix(const Tensor& x) { return x && size_along(x, 2) > 1 && size_along(x, 3) > 1; }

}  // namespace

ShortLayout::ShortLayout(const AttentionCall& call, bool is_backward)
    : queries(static_cast<int>(round_up(call.q.size(2), 16))),
      keys(static_cast<int>(call.k.size(2) <= 16 ? 16 : round_up(call.k.size(2), 32))),
      pitch(static_cast<int>(round_up(head_size(call), kChunk)) + 8),
      warps(std::max(queries / 16, is_backward ? keys / 32 : 1)),
      fixed_bytes(warps * kOutboxBytes + (is_backward ? 4 * queries * (keys + 8) : 0)),
      stage_bytes(2 * pitch * (2 * keys + queries) + (is_backward ? queries * (2 * pitch + 8) : 0)) {}

bool short_reads(const Tensor& x) {
  int64_t reach = 0;
  for (int axis = 0; axis < 4; ++axis) reach += (x.size(axis) - 1) * std::abs(x.stride(axis));
  return has_aligned_rows(x) && reach / 8 < INT32_MAX;
}

bool shares_bias_matrix(const AttentionBackward& backward) {
  return is_matrix(backward.d_bias) && size_along(backward.d_bias, 0) == 1;
}

std::string short_refusal(const AttentionCall& call, const AttentionBackward* backward,
                          const TierTarget& target) {
  if (std::string reason = target.tensor_core_refusal(call.q.dtype()); !reason.empty()) return reason;
  if (call.q.count() == 0 || call.k.count() == 0) return "there is nothing to multiply";
  const int64_t length = std::max(call.q.size(2), call.k.size(2));
  if (length > ShortLayout::kLongest) return "short needs at most 128 queries and keys";
  if (call.q.size(0) * call.q.size(1) * length * ceil_div(head_size(call), 8) > 1 << 30)
    return "short counts its addresses in 32 bits";
  if (ShortLayout(call, backward != nullptr).bytes(1) > target.gpu.shared_memory)
    return "a whole sequence does not fit in shared memory";
  if (backward != nullptr && is_deterministic(call) && is_matrix(backward->d_bias) &&
      !shares_bias_matrix(*backward) && size_along(backward->d_bias, 1) < call.q.size(1))
    return "short has no order for the sum into a bias that only heads share";
  return "";
}

int64_t short_scratch(const AttentionBackward& backward, const TierTarget& target) {
  const AttentionCall& call = backward.call;
  const int64_t heads = call.q.size(0) * call.q.size(1), keys = call.k.size(2);
  int64_t bytes = scratch_with(backward, 0, short_reads);
  if (call.k.size(1) != call.q.size(1)) bytes += 2 * heads * keys * (call.k.size(3) + call.v.size(3));
  if (shares_bias_matrix(backward)) {
    const int64_t resident = target.gpu.shared_memory / ShortLayout(call, true).bytes(1);
    bytes += 4 * std::min(heads, resident * target.gpu.multiprocessors) * call.q.size(2) * keys;
  }
  return bytes;
}

}  // namespace heed::flash
