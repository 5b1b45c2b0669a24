// The weights of a Hugging Face model, to and from heed's names and layouts.
#pragma once

#include <filesystem>

#include "layers/parameters.h"
#include "train/run/pretrained/hub_config.h"

namespace heed {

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
