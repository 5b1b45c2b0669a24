// The command line's side of --rewind.
#pragma once

#include "train/commands/commands.h"
#include "train/run/folder.h"

namespace heed {

// A run's default folder is named after its overrides, so those with which a rewind changes it must not name
// another.
void find_rewound_folder(Config& config, const Arguments& arguments);

// The same command, for the run in `folder` and with no flag that must not be repeated. It can be pasted.
std::string command_for(const Arguments& arguments, const RunFolder& folder,
                        const std::vector<std::string>& more = {});

// How to go back to before the loss began to climb.
std::string advice_on_divergence(const Arguments& arguments, const Config& config, const RunFolder& folder);

}  // namespace heed
