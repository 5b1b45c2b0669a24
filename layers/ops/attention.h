#pragma once

#include "core/tape.h"
#include "kernels/attention/softmax/attention.h"

namespace heed {

// Each is [batch, heads, length, head size].
struct Heads {
  Var q, k, v;
};

// Views of a packed [batch, length, heads + 2 × kv_heads, head size]. An attention kernel writes their
// gradients straight into the packed one.
Heads split_heads(const Var& packed, int64_t kv_heads);

// Room for `size` features of each query. Its memory is [batch, length, heads, size], so joining its heads
// takes no copy. The fused ops' outputs are laid out so.
Tensor empty_heads(const Tensor& queries, int64_t size);

// The RMS norm of each head of q or of k, times a weight of [head size], and then RoPE if there are
// `sinusoids`. It is one kernel, which reads a view of split_heads() in place.
Var head_norm(const Var& heads, const Var& weight, const Tensor& sinusoids = {}, float epsilon = 1e-5F);

// What an op takes besides an AttentionCall. A tensor here replaces the call's, and gets a gradient.
struct AttentionExtras {
  Var bias, relative_bias;
  bool return_lse = false;
  Var sinks, memory_keys, memory_values;
  uint32_t memory_site = 0;  // goes with memory_keys
};

// The call that the ops below make of their arguments.
AttentionCall with_inputs(AttentionCall call, const Heads& heads, const AttentionExtras& extras);

struct Attended {
  Var out;      // [batch, heads, queries, value size]
  Var lse;      // fp32 [batch, heads, queries], if it was asked for
  Var weights;  // [batch, heads, queries, keys], after dropout; only from full_attention
};

// The q, k and v of `options` are ignored.
Attended flash_attention(const Heads& heads, const AttentionCall& options,
                         const AttentionExtras& extras = {});

// The same, from general ops, with all the weights in memory.
Attended full_attention(const Heads& heads, const AttentionCall& options, const AttentionExtras& extras = {});

// The output of one softmax over the keys of both. Each needs its lse.
Var merge_attention(const Attended& first, const Attended& second);

}  // namespace heed
