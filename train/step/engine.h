#pragma once

#include <functional>
#include <memory>

#include "data/dataset.h"
#include "layers/model.h"
#include "layers/parameters.h"
#include "train/config/config.h"
#include "train/step/hardware.h"

namespace heed {

// What the engine needs of a task.
struct ModelSpec {
  std::function<std::unique_ptr<Model>(Parameters&)> build_model;
  std::vector<Field> fields;
  int64_t sums = 0;                                    // the length of Score::sums
  std::string smaller_example = "Lower data.context";  // advice for when one does not fit the memory
};

// For inference the weights start at 0, and are to be loaded.
enum class Purpose : uint8_t { training, inference };

struct MemoryPlan {
  int64_t pass_size = 0;  // examples
  bool recompute = false;
  int64_t bytes = 0;
  int64_t parameters = 0;
  std::vector<AttentionReport> attention;  // one for each layer
};

// Shrinks the pass, and then recomputes, until dry runs, which allocate nothing, show that it fits the free
// memory and run.memory. Refuses what cannot fit.
MemoryPlan plan_memory(const Config& config, const Hardware& hardware, const ModelSpec& model_spec,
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

struct Evaluation {
  double loss = 0;  // the mean
  int64_t count = 0;
  std::vector<double> sums;  // Score::sums, over the whole split
};

// A model on its device, and the passes that train and score it. While it lives, its stream and numerics
// are this thread's. With several ranks, all queue the same steps and score the same splits, each its share.
class Engine {
 public:
  Engine(const Config& config, const Hardware& hardware, const ModelSpec& model_spec, Purpose purpose);
  ~Engine();

  const MemoryPlan& plan() const;
  const Model& model() const;
  Device device() const;
  int64_t peak_memory_bytes() const;

  // Views of all that a checkpoint holds, on the device. Call weights_changed() after writing to them.
  NamedTensors weights() const;
  NamedTensors optimizer_state() const;
  void weights_changed();
  // Those views are for rank 0. Every rank calls the first before they are read, and the second after they
  // were written: for inference, it shares only the weights.
  void gather_state();
  void share_state(Purpose purpose);

  // `data` must outlive the engine. The next step will be steps_done + 1.
  void start_training(const Dataset& data, int64_t steps_done);
  // Queues the next step without waiting for it. Keeping two queued leaves a GPU no gap; more is an error.
  void queue_step(bool wants_to_stop = false);
  // Waits for the oldest queued step.
  StepResult finish_step();

  // Scores every example once. No step may be queued, and `data` must outlive the engine.
  Evaluation evaluate(const Dataset& data);

  // Runs other work on the model, such as generating, in memory that is given back after it.
  void with_scratch(const std::function<void()>& work);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace heed
