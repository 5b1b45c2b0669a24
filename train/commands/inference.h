// What `train eval` and `train report` share.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>

#include "train/commands/commands.h"

namespace heed {

// The values that the last override of data.context lists, as in context=128,512. Empty without one.
std::vector<int64_t> listed_contexts(const std::vector<std::string>& overrides);

// The metrics that `eval` gives at each of those.
std::map<int64_t, nlohmann::ordered_json> scores_by_context(const Arguments& arguments);

}  // namespace heed
