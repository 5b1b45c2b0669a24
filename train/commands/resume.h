// The command line's side of taking up a run again, with or without --rewind.
#pragma once

#include "train/commands/commands.h"
#include "train/run/folder.h"

namespace heed {

// A default may differ from the one that a run began with: heed has changed, or the default follows a key
// that may change on resume. So this gives each kSticky key that the command leaves open the value that the
// run in run.dir has. All ranks call it, and the leader's folder decides.
void keep_sticky_keys(Config& config, const Arguments& arguments, const ProcessGroup& group = {});

// A run's default folder is named after its overrides, so those with which a rewind changes it must not name
// another.
void find_rewound_folder(Config& config, const Arguments& arguments);

// The same command, for the run in `folder` and with no flag that must not be repeated. It can be pasted.
std::string command_for(const Arguments& arguments, const RunFolder& folder,
                        const std::vector<std::string>& more = {});

// How to go back to before the loss began to climb.
std::string advice_on_divergence(const Arguments& arguments, const Config& config, const RunFolder& folder);

}  // namespace heed
