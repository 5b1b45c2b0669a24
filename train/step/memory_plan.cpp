// Finds the largest pass that fits, by dry runs.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/allocator.h"
#include "train/config/types.h"
#include "train/step/engine.h"

namespace heed {
namespace {

// On the CPU a large pass is no faster than a small one, and other programs need the memory too.
constexpr int64_t kMostCpuPassBytes = int64_t{1} << 30;
constexpr int64_t kLibraryBytes = int64_t{512} << 20;  // what libraries and graphs take of a GPU
constexpr int64_t kBlasWorkspaceBytes = int64_t{32} << 20;
constexpr int64_t kBatchesHeld = 8;  // two for each split, and for the example that is tried before a save
constexpr int64_t kMostPieces = 64;  // More would save next to nothing.

struct Measurement {
  MemoryPlan plan;
  int64_t pass_bytes = 0;
  int64_t needed = 0;  // plan.bytes, with headroom
};

Measurement measure(const Config& config, const Hardware& hardware, const ModelSpec& spec, Purpose purpose,
                    int64_t pass_size, bool with_reports) {
  Pool lasting(Pool::Mode::dry);
  const AllocatorScope for_step(lasting);
  TrainStep step(config, hardware, spec, purpose);
  MemoryPlan plan = {.pass_size = pass_size,
                     .recompute = config.model.recompute,
                     .pieces = config.train.pieces,
                     .parameters = step.parameters().count()};

  Pool passing(Pool::Mode::dry);
  const AllocatorScope for_pass(passing);
  const Batch batch = empty_batch(spec.fields, pass_size, hardware.device);
  // To report a kernel, cuDNN is asked for a plan, which is too slow to do for every size that is tried.
  std::vector<AttentionReport>* reports = with_reports ? &plan.attention : nullptr;
  if (purpose == Purpose::training) {
    step.train_pass(batch, std::exchange(reports, nullptr));
    step.count_memory_of_update();
  }
  step.evaluation_pass(Tensor::empty({2 + spec.sums}, DType::f32, hardware.device), batch, reports);
  const int64_t pass_bytes = passing.reserved_bytes(hardware.device);
  const int streams = purpose == Purpose::training && !plan.recompute ? 2 : 1;  // that run matmuls
  plan.bytes = lasting.reserved_bytes(hardware.device) + pass_bytes +
               (hardware.device == Device::cuda ? streams * kBlasWorkspaceBytes : 0);
  // A dry run does not see the kernels' scratch, which grows with the pass, nor the loaders' batches.
  int64_t needed = plan.bytes + std::min(plan.bytes / 10, pass_bytes / 10 + kLibraryBytes);
  for (const Tensor& field : batch) needed += kBatchesHeld * field.bytes();
  return {plan, pass_bytes, needed};
}

}  // namespace

MemoryPlan plan_memory(const Config& config, const Hardware& hardware, const ModelSpec& spec,
                       Purpose purpose) {
  numerics() = hardware.numerics;
  // The pass's first example and its count of targets are exact only while they fit fp32's 24 bits.
  require(config.train.batch <= 1 << 24, "train.batch is ", config.train.batch, ", and at most ", 1 << 24,
          " is supported");
  const int64_t batch = ceil_div(config.train.batch, hardware.group.size);  // the most that one rank gets
  const int64_t available =
      hardware.is_planned ? INT64_MAX
                          : std::max<int64_t>(0, available_memory(hardware.device) -
                                                     (hardware.device == Device::cuda ? kLibraryBytes : 0));
  const int64_t room = std::min(available, config.run.memory.value_or(available));
  Config tried = config;
  const auto at = [&](int64_t pass_size, bool with_reports = false) {
    return measure(tried, hardware, spec, purpose, pass_size, with_reports);
  };

  const int64_t smallest = std::min(config.train.micro_batch.value_or(1), batch);
  int64_t needed = at(smallest).needed;
  if (needed > room && !config.train.micro_batch) {
    tried.model.recompute = true;
    needed = std::min(needed, at(smallest).needed);
  }
  while (needed > room && tried.model.recompute && tried.train.pieces < kMostPieces) {
    tried.train.pieces *= 2;
    needed = std::min(needed, at(smallest).needed);
  }
  if (needed > room) {
    throw DoesNotFit(
        fmt::format("a pass of {} needs {} bytes ({}) of {} memory, and {}\n{}{}{}.",
                    smallest == 1 ? "one example" : fmt::format("{} examples", smallest), needed,
                    config::bytes_text(needed), message(hardware.device),
                    room < available ? "run.memory is " + config::bytes_text(room)
                                     : config::bytes_text(room) + " are free",
                    smallest > 1 ? "Lower train.micro_batch, or set it to auto"
                                 : spec.smaller_example + ", or lower model.width or model.layers" +
                                       (tried.model.recompute ? "" : ", or set model.recompute=true"),
                    hardware.group.size > 1 && !config.optimizer.shard ? ", or set optimizer.shard=true" : "",
                    room < available ? ", or raise run.memory" : ""));
  }
  if (config.train.micro_batch) return at(smallest, true).plan;

  int64_t largest = 1;
  for (int64_t too_large = batch + 1, size = batch; largest + 1 < too_large;
       size = (largest + too_large) / 2) {
    const Measurement measured = at(size);
    const bool is_good = measured.needed <= room &&
                         (hardware.device == Device::cuda || measured.pass_bytes <= kMostCpuPassBytes);
    (is_good ? largest : too_large) = size;
  }
  // The fewest passes that fit, made equal so that the last has little padding.
  return at(ceil_div(batch, ceil_div(batch, largest)), true).plan;
}

}  // namespace heed
