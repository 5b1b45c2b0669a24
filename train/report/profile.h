#pragma once

#include <string>

#include "train/step/hardware.h"
#include "train/tasks/task.h"

namespace heed {

// Trains a new model for a few steps, and returns a table of where a step's time and memory go.
std::string profile_step(const Config& config, const Hardware& hardware, const Task& task);

}  // namespace heed
