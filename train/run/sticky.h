// A default may differ from the one that a run began with: heed has changed, or the default follows a key
// that may change on resume. The run must still go on as it would have.
#pragma once

#include <filesystem>

#include "train/config/config.h"
#include "train/ranks/process_group.h"

namespace heed {

// Gives each kSticky key that neither `file` nor `overrides` set the value that the run in run.dir has.
// All ranks call it. The leader's folder decides, and its `starts_anew`.
void keep_sticky_keys(Config& config, const std::filesystem::path& file,
                      const std::vector<std::string>& overrides, bool starts_anew = false,
                      const ProcessGroup& group = {});

}  // namespace heed
