#include "kernels/attention/softmax/splits.h"

#include "kernels/attention/heads.h"

namespace heed::flash {

int query_splits(const AttentionCall& call, int64_t groups, const BackwardTiles& tiles) {
  // In steps over a tile of queries: to start and end a task, to write and read a part, and the sum's
  // launches.
  constexpr double kTask = 2, kPart = 1, kSum = 3;
  constexpr int64_t kMostWaves = 6, kMostSplits = 128;
  constexpr int64_t kMostBytes = 64 << 20;  // of the parts, which a plan of memory then need not count
  const int64_t queries = call.q.size(2), keys = call.k.size(2), tasks = groups * ceil_div(keys, tiles.keys);
  const int64_t left = call.window_left < 0 ? keys : std::min(call.window_left, keys);
  const int64_t right = call.causal             ? 0
                        : call.window_right < 0 ? queries
                                                : std::min(call.window_right, queries);
  const int64_t longest = ceil_div(std::min(queries, left + right + tiles.keys), tiles.queries);
  // The short tasks of a triangle fill the gaps that its long ones leave.
  const bool is_triangle = call.causal && left == keys && 2 * queries > keys;
  const int64_t heads_per_group = call.q.size(1) / call.k.size(1);
  const auto cost = [&](int64_t splits) {
    const auto steps = static_cast<double>(heads_per_group * ceil_div(longest, splits));
    const double overhead = kTask + (splits > 1 ? kPart : 0);
    const double waves = static_cast<double>(tasks * splits) / static_cast<double>(tiles.slots);
    return (splits > 1 ? kSum : 0) + (is_triangle
                                          ? std::max(steps + overhead, (waves + 0.5) * (steps / 2 + overhead))
                                          : std::ceil(waves) * (steps + overhead));
  };
  int best = 1;
  for (int splits = 2; splits <= std::min(longest, kMostSplits) && tasks * splits <= kMostWaves * tiles.slots;
       ++splits) {
    if (KeyParts::bytes(call, splits) <= kMostBytes && cost(splits) < 0.95 * cost(best)) best = splits;
  }
  return best;
}

KeyParts::KeyParts(const AttentionBackward& backward, int64_t count)
    : parts(backward), dk_(backward.dk), dv_(backward.dv) {
  for (Tensor* x : {&parts.dk, &parts.dv}) {
    if (!*x || count == 1) continue;
    const Shape shape = {x->size(0), x->size(1) * count, x->size(2), round_up(x->size(3), 8)};
    *x = Tensor::empty(shape, x->dtype(), x->device()).slice(3, 0, x->size(3));
  }
}

int64_t KeyParts::bytes(const AttentionCall& call, int64_t count) {
  return count == 1 ? 0 : count * (call.k.count() + call.v.count()) * size_of(call.k.dtype());
}

void KeyParts::finish() const {
  if constexpr (kHasCuda) sum_heads(dk_, parts.dk), sum_heads(dv_, parts.dv);
}

}  // namespace heed::flash
