// What model.from names: a Hugging Face folder or a run. docs/pretrained.md describes both.
#pragma once

#include <array>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "layers/options.h"
#include "layers/parameters.h"
#include "train/step/engine.h"
#include "train/tasks/task.h"

namespace heed {

// What a run keeps of a Hugging Face folder, under "published" in its assets, only to export it again.
inline constexpr std::array kPublishedIds = {"bos_token_id", "eos_token_id", "pad_token_id"};
inline constexpr std::array kPublishedFiles = {"tokenizer_config.json",
                                               "special_tokens_map.json",
                                               "generation_config.json",
                                               "chat_template.jinja",
                                               "vocab.json",
                                               "merges.txt",
                                               "added_tokens.json"};

struct StoredWeight {
  Shape shape;
  std::function<Tensor()> read;  // on the CPU
};
using StoredWeights = std::map<std::string, StoredWeight>;  // by heed's names

struct StoredModel : Pretrained {  // NOLINT(bugprone-exception-escape): a null JSON value cannot throw
  std::function<StoredWeights(const TransformerOptions& target)> weights;
};

// As read_config, with the keys that model.from supplies. `from` gets that model, if there is one. Once it is
// gone, a checkpoint in run.dir that started from it stands in, in all but the weights.
Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides = {},
                   std::optional<StoredModel>* from = nullptr);

// Copies each weight of `from` that fits. It says which start fresh, and returns their names but for
// adapters.
std::vector<std::string> load_pretrained(const Config& config, const StoredModel& from, const Task& task,
                                         Engine& engine);
// Refuses and returns the same, and copies nothing.
std::vector<std::string> fresh_weights(const Config& config, const StoredModel& from, const Task& task,
                                       bool is_quiet);

inline bool is_delta(const AttentionOptions& attention) { return attention.kind == "delta"; }

// swap.cpp: gives the projections of each layer that becomes `delta`, or stops being it, the target's layout.
void follow_swaps(StoredWeights& weights, const TransformerOptions& source, const TransformerOptions& target);
bool has_swaps(const TransformerOptions& source, const TransformerOptions& target);

// What tells apart the families of Hugging Face models that heed reads and writes. All but GPT-2 vary Llama.
struct HubFamily {
  enum class Biases : uint8_t { none, qkv, attention, attention_and_mlp };  // the last two by a setting each
  enum class Windows : uint8_t { none, by_layer, everywhere };

  std::string_view type, architecture;
  Biases biases = Biases::none;
  Windows windows = Windows::none;
  bool has_qk_norm = false;
  bool is_tied = false;  // by default, like the next
  double rotary_base = 10000;
  bool may_skip_rope = false;
  // Delta layers among gated softmax ones with partial RoPE. Its norms store their gains less 1.
  bool is_hybrid = false;
  bool is_gpt2 = false;
  bool heads_divide_width = false;    // as transformers demands, whatever the head size
  std::string_view forced_tokenizer;  // the class that AutoTokenizer takes, whichever the files name
};

// A Hugging Face model. The functions below translate its config.json and weights to heed's, and back.
struct HubModel {
  HubFamily family;
  TransformerOptions options;
  int64_t vocabulary = 0;
  int64_t context = 0;

  const AttentionOptions& attention(int64_t layer) const {
    return options.attention[layer % options.attention.size()];
  }
};

// Null if there is none of that model_type.
const HubFamily* hub_family(std::string_view type);

// The part of a config.json that is about text, where the model also reads images.
nlohmann::json text_config_of(const nlohmann::json& config);

// Refuses a setting that heed does not implement. Refusals start with `name`.
HubModel read_hub_config(const nlohmann::json& config, const std::string& name);

// The model that computes the same, given zeros for the biases that only it has. Refuses if there is none.
// `source_type`, that of a model that it started from, decides between families that fit alike.
HubModel counterpart_of(const TransformerOptions& options, int64_t vocabulary, int64_t context,
                        std::string_view source_type = "");

nlohmann::json hub_config_of(const HubModel& model);

// Refuses files that do not hold exactly the weights of `model`.
StoredWeights read_hub_weights(const std::filesystem::path& folder, const HubModel& model);

// From heed's fp32 weights on the CPU. A bias that they lack is zero.
NamedTensors hub_weights_of(const NamedTensors& weights, const HubModel& model, DType dtype);

}  // namespace heed
