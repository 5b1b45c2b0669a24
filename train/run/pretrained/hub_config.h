// The config.json of a Hugging Face model, to and from heed's own options.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "layers/options.h"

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

}  // namespace heed
