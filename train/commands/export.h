// What `train check` asks of `train export`.
#pragma once

#include "train/run/pretrained/pretrained.h"

namespace heed {

// The model_type that `train export` would write, or why it would refuse.
std::string export_outlook(const Config& config, const std::optional<StoredModel>& from);

}  // namespace heed
