#pragma once

#include "kernels/attention/softmax/tiles.cuh"

namespace heed::flash {

// The host cannot see that key_lengths leaves so few keys. This is d_out · out over one pack of features,
// with the output computed again.
inline __device__ float exact_dot(const Problem& p, const Pack& d_out, int b, int h, int query, int feature,
                                  int count) {
  float largest = kLowestScore, total = 0, sum = 0;
  const auto add = [&](float score, float d_weight) {
    sum *= raise_largest(largest, total, fmaxf(largest, score));
    const float weight = weight_of(score, largest);
    total += weight, sum += weight * d_weight;
  };
  const auto add_key = [&](const Strided& k, const Strided& v, const WeightDropout& dropout, int key,
                           float bias) {
    float dot = 0;
    for (int d = 0; d < p.dim; ++d)
      dot += p.q.load(p.q.offset(b, h, query, d)) * k.load(k.offset(b, h / p.group, key, d));
    Pack value;
    load(value, v, v.offset(b, h / p.group, key, feature), count);
    add(p.softcap.of(dot * p.scale) + bias, dot_of(value, d_out) * dropout.factor_at(b, h, query, key));
  };
  const Span keys = p.pattern.keys_of(b, query);
  for (int key = keys.begin; key < keys.end; ++key)
    add_key(p.k, p.v, p.dropout, key, p.bias.of(p.pattern, b, h, query, key));
  for (int key = 0; key < p.extra.count; ++key)
    add_key(p.extra.keys, p.extra.values, p.extra.dropout, key, 0);
  add(p.extra.sink(h), 0);
  return total == 0 ? 0 : sum / total;
}

}  // namespace heed::flash
