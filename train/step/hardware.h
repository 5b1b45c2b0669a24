#pragma once

#include <string>

#include "core/device.h"
#include "core/dtype.h"
#include "train/config/config.h"
#include "train/ranks/process_group.h"

namespace heed {

// Where and how a run computes.
struct Hardware {
  Device device = Device::cpu;
  DType dtype = DType::f32;  // of activations, and of the weights that they meet
  Numerics numerics;
  std::string precision = "fp32";
  std::string description;  // the device and the precision, with the reason if they are not the obvious ones
  ProcessGroup group;
  bool fp8 = false;              // for the blocks' matmuls in training
  bool overlaps_matmuls = true;  // whether backward's may run on a side stream
  bool is_planned = false;       // The GPUs need not be here, so run.memory alone says what they hold.
};

// Settles `auto`. Refuses a device that is not there, and a GPU that is there but unusable.
Hardware choose_hardware(const RunConfig& run, const ProcessGroup& group = {});
// For a plan on so many ranks. Unless run.device is cpu, each has this machine's kind of GPU, or else an
// H100.
Hardware plan_hardware(const RunConfig& run, int ranks);

// What the description says of the GPUs' number, such as " (1 of 8 GPUs)".
std::string gpus_in_use(int ranks, int visible);

}  // namespace heed
