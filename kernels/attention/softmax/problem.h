// A checked call as plain data, which the CPU's loops and every GPU kernel of heed's own take.
#pragma once

#include "kernels/attention/softmax/bias.h"
#include "kernels/attention/softmax/weight_dropout.h"

namespace heed::flash {

// See extra_keys.h. Only a kernel that computes the output again needs these.
struct ExtraKeys {
  Strided sinks, keys, values;
  int count;  // of memory keys
  WeightDropout dropout;

  HEED_HOST_DEVICE explicit operator bool() const { return sinks || count > 0; }
  HEED_HOST_DEVICE float sink(int h) const { return sinks ? sinks.load(h * sinks.stride[3]) : -kInfinity; }
};

struct Problem {
  explicit Problem(const AttentionCall& call, bool window_shifts = false);

  int64_t batch;
  int heads, key_heads, group;  // GQA: `group` query heads read one key head
  int dim, value_dim;
  float scale;
  Softcap softcap;
  Strided q, k, v;
  Pattern pattern;
  Bias bias;
  WeightDropout dropout;
  ExtraKeys extra;

  // Into lse and the like: a contiguous [B, H, M].
  HEED_HOST_DEVICE int64_t row_index(int64_t b, int h, int query) const {
    return (b * heads + h) * pattern.queries + query;
  }
};

struct Gradients {
  Gradients(const AttentionBackward& backward, const BiasGradient& bias_gradient)
      : dq(backward.dq),
        dk(backward.dk),
        dv(backward.dv),
        d_out(backward.d_out),
        d_lse(backward.d_lse),
        out(backward.out),
        lse(backward.lse.data<float>()),
        d_bias(bias_gradient) {}

  Strided dq, dk, dv, d_out, d_lse, out;
  const float* lse;
  BiasGradient d_bias;
};

// The factor of d_out · v and of d_out · out. For a lone key the two cancel, and many queries' roundings
// would add up past fp32's bound, so a kernel with an fp32 `out` can leave both out.
HEED_HOST_DEVICE float d_out_factor(const Problem& p, const Gradients& g, int64_t b) {
  return g.out.dtype == DType::f32 && p.pattern.key_count(b) == 1 && !p.extra ? 0 : 1;
}

// `dot` is the row's sum of d_out · out.
HEED_HOST_DEVICE RowTerms row_terms(const Problem& p, const Gradients& g, int64_t b, int h, int query,
                                    float dot) {
  const float* d_lse = g.d_lse ? g.d_lse.at<float>(g.d_lse.offset(0, b, h, query)) : nullptr;
  return heed::row_terms(g.lse[p.row_index(b, h, query)], dot, d_lse);
}

// The batch items and heads that one task visits in turn, so that their sum into a bias has one order.
// Groups that read the same bias are neighbours, which keeps it in the cache.
struct HeadGroups {
  // Without `in_order`, each head is a group of its own.
  HeadGroups(const Problem& p, int head_count, const BiasGradient& d_bias = {}, bool in_order = false)
      : items(in_order && d_bias.sums_batch ? p.batch : 1),
        heads(in_order && d_bias.sums_heads ? head_count : 1),
        down(in_order && d_bias.sums_batch ? 1 : p.batch),
        across(in_order && d_bias.sums_heads ? 1 : head_count),
        count(down * across),
        batch_first(p.bias.dense && p.bias.dense.stride[0] == 0) {}

  int64_t items, heads;  // in a group
  int64_t down, across;  // groups along the batch and along the heads
  int64_t count;
  bool batch_first;

  HEED_HOST_DEVICE int64_t size() const { return items * heads; }

  // A GPU divides far faster in 32 bits, so the caller chooses the width.
  template <class Index>
  HEED_HOST_DEVICE Index item(Index group, Index member) const {
    return (batch_first ? group % static_cast<Index>(down) : group / static_cast<Index>(across)) +
           member / static_cast<Index>(heads);
  }
  template <class Index>
  HEED_HOST_DEVICE int head(Index group, Index member) const {
    const Index first = batch_first ? group / static_cast<Index>(down) : group % static_cast<Index>(across);
    return static_cast<int>(first + member % static_cast<Index>(heads));
  }
};

}  // namespace heed::flash
