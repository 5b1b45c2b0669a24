// The memory plan of `train check`, and its advice for a model that does not fit.
#pragma once

#include "train/commands/commands.h"
#include "train/step/engine.h"
#include "train/tasks/task.h"

namespace heed {

// The plan of the rank that holds the most. A refusal names the smallest change with which a dry run fits.
MemoryPlan plan_or_advise(const Arguments& arguments, const Config& config, const Hardware& hardware,
                          const Task& task);

}  // namespace heed
