// How a process that is to train finds its GPU and the other ranks.
#pragma once

#include <vector>

#include "train/commands/commands.h"
#include "train/ranks/placement.h"
#include "train/step/hardware.h"
#include "train/tasks/task.h"

namespace heed {

int gpus_asked_for(const std::string& count);  // by --gpus, whether they are here or not

// The GPU of each of this node's ranks, by --gpus or --devices. Empty if that is left to the launcher.
// Under a launcher of several ranks these options start no more, and must agree with it.
std::vector<int> chosen_gpus(const Arguments& arguments, const Placement& place);

// Waits for the other ranks, if there are any. From then on only rank 0 writes messages.
ProcessGroup join_group(const Placement& place);

// Takes this rank's GPU, refuses a rank that would train something else than rank 0, and connects the GPUs.
Hardware take_hardware(const ProcessGroup& group, const Config& config, const Arguments& arguments);
void require_same_data(const ProcessGroup& group, const Task& task);

}  // namespace heed
