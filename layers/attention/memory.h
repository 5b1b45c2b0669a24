#pragma once

#include "layers/attention/attention.h"
#include "layers/modules.h"
#include "layers/ops/general.h"

namespace heed {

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

 private:
  static const Var* add(const AttentionSetup& setup, const char* name) {
    if (setup.options.memory == 0) return nullptr;
    const Shape shape = {setup.model.kv_heads, setup.options.memory, setup.model.head_size()};
    return &setup.parameters.add(setup.name + name, shape, {.deviation = kEmbeddingDeviation}, Role::embedding);
  }

  const Var *keys_, *values_;
};

}  // namespace heed
