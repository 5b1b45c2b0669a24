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
inline constexpr std::array kPublishedFiles = {"tokenizer_config.json", "special_tokens_map.json",
                                               "generation_config.json", "chat_template.jinja"};

// As read_config, with the keys that model.from supplies.
Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides = {});

// Once model.from is gone, a checkpoint in run.dir that started from it stands in, in all but the weights.
Pretrained open_pretrained(const Config& config);

// Copies each weight of model.from that fits, and names the others.
void load_pretrained(const Config& config, const Task& task, Engine& engine);
// Refuses and names the same, and copies nothing.
void check_pretrained(const Config& config, const Task& task);

// A Hugging Face model. The functions below translate its config.json and weights to heed's, and back.
struct HubModel {
  enum class Family : uint8_t { gpt2, llama, qwen2 };

  Family family = Family::gpt2;
  TransformerOptions options;
  int64_t vocabulary = 0;
  int64_t context = 0;
};

// Refuses a setting that heed does not implement. Refusals start with `name`.
HubModel read_hub_config(const nlohmann::json& config, const std::string& name);

// The model that computes the same, given zeros for the biases that only it has. Refuses if there is none.
HubModel counterpart_of(const TransformerOptions& options, int64_t vocabulary, int64_t context);

nlohmann::json hub_config_of(const HubModel& model);

struct StoredWeight {
  Shape shape;
  std::function<Tensor()> read;  // as fp32 on the CPU
};
using StoredWeights = std::map<std::string, StoredWeight>;  // by heed's names

// Refuses files that do not hold exactly the weights of `model`.
StoredWeights read_hub_weights(const std::filesystem::path& folder, const HubModel& model);

// From heed's fp32 weights on the CPU. A bias that they lack is zero.
NamedTensors hub_weights_of(const NamedTensors& weights, const HubModel& model);

}  // namespace heed
