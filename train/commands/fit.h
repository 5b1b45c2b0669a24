// The memory plan of `train check`, and its advice for a model that does not fit.
#pragma once

#include "train/commands/commands.h"
#include "train/step/engine.h"
#include "train/tasks/task.h"

namespace heed {

// The number that fits and lies nearest to `too_much`, or `none`, which is the other end and is not tried.
int64_t nearest_fit(int64_t none, int64_t too_much, const std::function<bool(int64_t)>& fits);

// The plan of the rank that holds the most. A refusal names the smallest change with which a dry run fits.
MemoryPlan plan_or_advise(const Arguments& arguments, const Config& config, const Hardware& hardware,
                          const Task& task);

}  // namespace heed
