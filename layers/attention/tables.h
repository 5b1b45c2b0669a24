// What the softmax kinds share: their plain call, position biases and memory keys.
#pragma once

#include <vector>

#include "layers/attention/attention.h"
#include "layers/modules.h"
#include "layers/ops/general.h"

namespace heed {

// In AttentionOptions::own.
struct SoftmaxOptions {
  std::optional<double> softcap;
  bool sinks = false;
  bool gate = false;
};

// A call in which every query sees every key.
AttentionCall plain_call(const AttentionOptions& options, const Heads& heads, const Pass& pass,
                         uint32_t site);

std::vector<float> alibi_slopes(int64_t heads);

// A table of [heads, shape...] that starts as ALiBi. `distance_at` takes an index within one head.
const Var* add_bias_table(const AttentionSetup& setup, const char* name, Shape shape,
                          const std::function<float(int64_t)>& distance_at);

// The place on each axis of a row-major index.
Shape place_of(int64_t index, Shape sizes);
Shape offsets_of(Shape grid);  // how many a key can have from a query, on each axis

// Which of T5's 32 buckets holds `distance`, the key's position less the query's.
int32_t t5_bucket(int64_t distance, bool causal);

// Every table starts as ALiBi: from zero, it would take thousands of steps to learn that near keys matter.
class PositionBias {
 public:
  static constexpr int64_t kRadius = 128;  // `relative` and `t5` treat all further distances as this one

  explicit PositionBias(const AttentionSetup& setup);

  Tensor slopes() const { return kind_ == BiasKind::alibi ? *constant_ : Tensor(); }
  // For the last `queries` and the last `keys` of a sequence of `length` tokens.
  AttentionExtras tables(int64_t length, int64_t queries, int64_t keys) const;

 private:
  BiasKind kind_;
  const Var* table_ = nullptr;
  const Tensor* constant_ = nullptr;  // ALiBi's slopes, or T5's bucket for each distance
};

// The window, the causal mask and the bias of `full` and `flash` on a grid, as a mask and a bias for each
// query and key. A class token is neither hidden nor biased by distance.
class GridBias {
 public:
  // On a plain sequence the kernels do all of this themselves, in linear memory.
  static bool is_needed(const AttentionSetup& setup);

  explicit GridBias(const AttentionSetup& setup);

  struct Pairs {
    Var bias;     // [heads, tokens, tokens], with -inf where the key is hidden; undefined without a bias
    Tensor mask;  // [tokens, tokens]; undefined where it would hide nothing more and save nothing
  };

  Pairs operator()(DType dtype) const;  // for queries of `dtype`

 private:
  // All but `pairs_` go by the offset from the query to the key, on each axis, row-major.
  const Tensor* hidden_ = nullptr;          // [offsets, 1]: 1 where the mask hides the key
  const Tensor* fixed_ = nullptr;           // [offsets, heads or 1]: the mask as a bias, and ALiBi
  const Var* table_ = nullptr;              // `relative` or `t5`
  const Tensor* slots_ = nullptr;           // int32 [offsets]: each one's entry in the table of `t5`
  const Var* pairs_ = nullptr;              // `learned`
  const Tensor *query_codes_, *key_codes_;  // their difference is the offset's index
};

// The learned keys and values of AttentionOptions::memory, which every query also sees.
class LearnedMemory {
 public:
  explicit LearnedMemory(const AttentionSetup& setup)
      : keys_(add(setup, ".memory_keys")), values_(add(setup, ".memory_values")) {}

  // With the same keys and values for each example of `q`. The memory must not be empty.
  Heads seen_by(const Var& q) const {
    const Shape shape = {q.size(0), keys_->size(0), keys_->size(1), keys_->size(2)};
    return {q, expand(*keys_, shape), expand(*values_, shape)};
  }

  // Whether a call can take them as its memory_keys. More get a call of their own.
  bool are_few() const { return keys_ != nullptr && keys_->size(1) <= kMostMemoryKeys; }

  // In fp32, as their gradients are sums over the whole batch, which could overflow fp16.
  void add_to(AttentionExtras& extras, uint32_t site) const {
    extras.memory_site = site;
    extras.memory_keys = cast(*keys_, DType::f32);
    extras.memory_values = cast(*values_, DType::f32);
  }

 private:
  static const Var* add(const AttentionSetup& setup, const char* name) {
    if (setup.options.memory == 0) return nullptr;
    const Shape shape = {setup.model.kv_heads, setup.options.memory, setup.model.head_size()};
    return &setup.parameters.add(setup.name + name, shape, {.deviation = kEmbeddingDeviation},
                                 Role::embedding);
  }

  const Var *keys_, *values_;
};

}  // namespace heed
