// A Hugging Face model's config.json and weights, to and from heed's options, names and layouts.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "layers/options.h"
#include "layers/parameters.h"

namespace heed {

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
