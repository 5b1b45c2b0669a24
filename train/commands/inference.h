// What `train eval` and `train report` share.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <set>

#include "train/commands/commands.h"

namespace heed {

// The values that the last override of data.context lists, as in context=128,512. Empty without one.
std::set<int64_t> listed_contexts(const std::vector<std::string>& overrides);

// The metrics that `eval` gives at one of those.
nlohmann::ordered_json score_at_context(Arguments arguments, int64_t context);

}  // namespace heed
