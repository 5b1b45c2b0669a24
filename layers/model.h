// A model, and what a forward pass of it takes and gives.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/tape.h"
#include "kernels/attention/tier.h"
#include "kernels/dropout.h"
#include "layers/options.h"

namespace heed {

class Fp8Amax;

// How one layer's attention runs, for `train check`.
struct AttentionReport {
  std::string name;
  AttentionOptions options;
  std::string note;  // on the layer's place in the model, such as "over time"
  AttentionKernel kernel;
};

struct KeyValueCache {
  Tensor keys, values;  // [batch, kv_heads, room, head size]
  int64_t length = 0;   // how much of the room is filled
};

// What a model keeps of the tokens that it has read, so that the next pass can go on from them.
struct Carried {
  static constexpr int64_t kAllTokens = INT64_MAX;

  int64_t position = 0;                  // the tokens read so far, those of a pass under way included
  std::map<std::string, Tensor> states;  // by the layer's name, like the caches
  std::map<std::string, KeyValueCache> caches;
};

// What a forward pass needs besides its inputs. The default is one for evaluation.
struct Pass {
  Tensor random_state;  // see Dropout::state; without it nothing is dropped
  int64_t examples = 1;
  std::vector<AttentionReport>* reports = nullptr;  // if set, each attention layer adds how it runs
  Tensor documents;            // if set, int32 [examples, length]: a token sees only those with its own id
  Carried* carried = nullptr;  // if set, the pass continues it; for inference within one document only
  // If set, each layer that shows its weights adds them under its name: [examples, heads, queries, keys].
  NamedTensors* attention_weights = nullptr;
  bool recompute = false;        // as TransformerOptions::recompute, for a model that was built without it
  const Fp8Amax* fp8 = nullptr;  // if set, the blocks multiply in fp8
  int64_t pieces = 1;            // in so many a block's MLP goes through the tokens; over 1 it recomputes

  bool recomputes() const { return recompute || pieces > 1; }
  bool is_training() const { return static_cast<bool>(random_state); }

  Dropout dropout(double probability, uint32_t site) const {
    if (!is_training()) return {};
    return {static_cast<float>(probability), random_state, site, examples};
  }
};

struct Score {
  Var loss;      // fp32 scalar: the sum over the examples
  Tensor count;  // fp32 scalar: what that sum is to be divided by, such as the tokens that were scored
  Tensor sums;   // in evaluation, if the task has metrics besides the loss: an fp32 vector of their sums
  std::vector<Tensor> results;  // in evaluation, if the task writes them: what it makes of each example
};

// What the training step needs of a task's model.
class Model {
 public:
  virtual ~Model() = default;
  // `batch` holds a tensor for each field of the task's dataset, on the model's device.
  virtual Score score(const std::vector<Tensor>& batch, const Pass& pass) const = 0;
};

}  // namespace heed
