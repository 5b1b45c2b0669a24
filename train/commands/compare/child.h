#pragma once

#include <functional>
#include <string>
#include <vector>

#include "train/commands/commands.h"

namespace heed {

// Runs a command line in a process of its own, so that a crash or a GPU's lasting error ends only that one.
// Its standard output is dropped, a request to stop is passed on, and it dies with this process, which must
// not have used the GPU. `meanwhile` is called every few milliseconds.
Ending run_in_child(const std::vector<std::string>& words, const std::function<void()>& meanwhile);

}  // namespace heed
