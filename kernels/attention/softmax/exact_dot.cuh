#pragma once

#include "kernels/attention/softmax/tiles.cuh"

namespace heed::flash {

// A block for exact_dot().
inline dim3 exact_block(const Problem& p) {
  return row_block(ceil_div(std::max(p.dim, p.value_dim), kPack), 32);
}

// d_out · out of a query that sees at most kFewKeys keys, with the output computed again in fp32. The threads
// that share threadIdx.y share the query, with a pack each. The whole block calls it, for one item.
HEED_DEVICE float exact_dot(const Problem& p, const Gradients& g, int b, int h, int query) {
  const int feature = threadIdx.x * kPack;
  Pack q, d_out;
  load(q, p.q, p.q.offset(b, h, query, feature), p.dim - feature);
  load(d_out, g.d_out, g.d_out.offset(b, h, query, feature), p.value_dim - feature);
  float largest = kLowestScore, total = 0, sum = 0;
  const auto add = [&](float score, float d_weight) {
    sum *= raise_largest(largest, total, fmaxf(largest, score));
    const float weight = weight_of(score, largest);
    total += weight, sum += weight * d_weight;
  };
  const Span keys = p.pattern.keys_of(b, query);
  const int tokens = min(p.pattern.key_count(b), kFewKeys);
#pragma unroll 1
  for (int i = 0; i < p.extra.count + tokens; ++i) {
    const bool is_extra = i >= tokens;
    const int key = is_extra ? i - tokens : keys.begin + i;
    const bool is_seen = is_extra || key < keys.end;
    const auto dot_with = [&](const Pack& own, const Strided& x, int dim) {
      Pack other;
      load(other, x, x.offset(b, h / p.group, key, feature), is_seen ? dim - feature : 0);
      return dot_of(own, other);
    };
    const float2 dots = reduce_row(float2{dot_with(q, is_extra ? p.extra.keys : p.k, p.dim),
                                          dot_with(d_out, is_extra ? p.extra.values : p.v, p.value_dim)},
                                   Plus());
    if (!is_seen) continue;
    add(p.softcap.of(dots.x * p.scale) + (is_extra ? 0 : p.bias.of(p.pattern, b, h, query, key)),
        dots.y * (is_extra ? p.extra.dropout : p.dropout).factor_at(b, h, query, key));
  }
  add(p.extra.sink(h), 0);
  return total == 0 ? 0 : sum / total;
}

}  // namespace heed::flash
