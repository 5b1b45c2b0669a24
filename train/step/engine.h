#pragma once

#include <array>
#include <map>

#include "core/allocator.h"
#include "data/loader.h"
#include "train/step/train_step.h"

namespace heed {

struct MemoryPlan {
  int64_t pass_size = 0;  // examples
  bool recompute = false;
  int64_t pieces = 1;  // see Pass
  int64_t bytes = 0;
  int64_t parameters = 0;
  std::vector<AttentionReport> attention;  // one for each layer
};

struct DoesNotFit : InputError {
  using InputError::InputError;
};

// Shrinks the pass, then recomputes, and then cuts the tokens into pieces, until dry runs, which allocate
// nothing, show that it fits the free memory and run.memory. Refuses what cannot fit.
MemoryPlan plan_memory(const Config& config, const Hardware& hardware, const ModelSpec& spec,
                       Purpose purpose);

struct StepResult {
  int64_t step = 0;  // from 1
  double loss = 0;
  double count = 0;  // what the loss is a mean over, such as tokens
  double lr = 0;
  double grad_norm = 0;  // before clipping
  double milliseconds = 0;
  double waited_milliseconds = 0;  // of those, the device spent this many waiting for examples
  bool skipped = false;      // fp16 gradients overflowed: the loss scale was halved and nothing was updated
  bool diverged = false;     // something is not finite: neither this step nor any later one updates anything
  bool stop_wanted = false;  // by any of several ranks, when it queued this step
};

// Runs a TrainStep on its device: it loads the batches, owns the memory and the CUDA graphs, and keeps steps
// queued. While it lives, its stream and numerics are this thread's. With several ranks, all queue the same
// steps and score the same splits, each its share.
class Engine {
 public:
  static constexpr int64_t kQueuedSteps = 2;  // which leaves a GPU no gap

  Engine(const Config& config, const Hardware& hardware, const ModelSpec& spec, Purpose purpose);
  ~Engine();

  const MemoryPlan& plan() const { return plan_; }
  int64_t peak_memory_bytes() const;

  // `data` must outlive the engine. The next step will be steps_done + 1.
  void start_training(const Dataset& data, int64_t steps_done);
  // Queues the next step without waiting for it. More than kQueuedSteps are an error.
  void queue_step(bool wants_to_stop = false);
  // Waits for the oldest queued step.
  StepResult finish_step();

  // With optimizer.ema, gives the model the averaged weights, or the trained ones again, as queue_step()
  // does. Every rank calls it, while no step is queued.
  void use_average(bool wanted);
  // Scores every example once. No step may be queued, and `data` must outlive the engine.
  // A rank alone may `take` each pass with its Score::results, which then runs without a graph.
  using TakeResults = std::function<void(const Batch&, const std::vector<Tensor>&)>;
  Evaluation evaluate(const Dataset& data, const TakeResults& take = {});
  // Lends the model for other work, such as generating, in memory that is given back after it.
  void with_model(const std::function<void(const LoadedModel&)>& work);

  // All that a checkpoint holds. Call weights_changed() after writing to them.
  StreamedTensors weights() const { return step_.weights(); }
  StreamedTensors optimizer_state() const { return step_.optimizer_state(); }
  StreamedTensors weights_for_inference() const;  // the averaged ones, if there are any
  StreamedTensors frozen_weights() const;         // which are among both
  void weights_changed() { step_.parameters().refresh_working_copy(); }
  // In training, only rank 0 reads and writes those, and only in this `work`. Every rank calls the first
  // while no step is queued, and the second after anything was written.
  void with_state(const std::function<void()>& work);
  void share_state();
  bool has_same_weights_on_all_ranks() const;

 private:
  // The host's side of a step that is queued. It is reused only once that step has finished.
  struct QueuedStep {
    explicit QueuedStep(Device device);

    Tensor random_state, numbers, stop_votes;  // pinned
    Event start, end;
    std::vector<std::pair<Event, Event>> waits;  // before and after the arrival of each pass
  };

  // A split's passes. A graph is bound to the addresses that its loader fills, so the two stay together.
  struct Passes {
    Passes(const Dataset& data, const BatchSchedule& order, int64_t workers, Device device)
        : schedule(order), loader(data, order, workers, device), any(device), last(device) {}

    BatchSchedule schedule;
    DeviceLoader loader;
    CudaGraph any;
    CudaGraph last;  // in training, the one that also updates
  };

  TrainStep lasting_step(const Hardware& hardware, const ModelSpec& spec, Purpose purpose);
  void run(CudaGraph& graph, const std::function<void()>& work, bool ends_step = false);

  Config config_;
  Device device_;
  ProcessGroup group_;
  Stream stream_;
  StreamScope on_stream_;
  Pool lasting_;
  Pool passing_;  // only for tensors that die within a pass: every graph overwrites these blocks
  MemoryPlan plan_;
  TrainStep step_;
  Tensor totals_, host_totals_;  // of an evaluation's pass
  std::array<QueuedStep, kQueuedSteps> queue_;
  int64_t queued_ = 0;  // the steps up to this one have been queued
  int64_t finished_ = 0;
  bool uses_average_ = false;
  std::optional<Passes> training_;
  std::map<const Dataset*, Passes> evaluations_;
};

}  // namespace heed
