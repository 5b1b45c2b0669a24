#pragma once

#include <memory>
#include <optional>

#include "core/side_streams.h"
#include "layers/fp8_amax.h"
#include "train/step/hardware.h"
#include "train/step/model_spec.h"
#include "train/step/shard.h"

namespace heed {

// For inference the weights start at 0, and are to be loaded.
enum class Purpose : uint8_t { training, inference };

// A model with its optimizer, and the work of one pass, that is, one micro-batch. It launches kernels and
// never waits for them, so the same calls run eagerly, record a graph, or measure memory in a dry run.
class TrainStep {
 public:
  TrainStep(const Config& config, const Hardware& hardware, const ModelSpec& spec, Purpose purpose);

  const Model& model() const { return *model_; }
  const Parameters& parameters() const { return parameters_; }
  int64_t scratch_bytes() const { return side_streams_.reserved_bytes(); }  // beyond the current allocator's

  // A step is begin(), train_pass() for each pass but the last, and last_pass(). `random_state` is as
  // Dropout::state describes it, with the first of this rank's examples.
  void begin(const Tensor& random_state, double lr, bool wants_to_stop = false) const;
  void train_pass(const Batch& batch, std::vector<AttentionReport>* reports = nullptr);
  void last_pass(const Batch& batch);                       // which also sums over the ranks, and updates
  const Tensor& numbers() const { return guard_.numbers; }  // a StepNumbers
  const Tensor& stop_votes() const { return stop_votes_; }  // fp32 [1]; undefined for a rank alone
  // Whether this step's passes launch the same kernels as later ones, and so may be recorded.
  bool is_steady() const { return !uses_fp8_ || !fp8_amax_->measures_first(); }
  void count_memory_of_update() const { optimizer_->count_memory(guard_); }

  // Writes the loss's sum, its count and Score::sums to `totals`, an fp32 vector.
  Score evaluation_pass(const Tensor& totals, const Batch& batch,
                        std::vector<AttentionReport>* reports = nullptr) const;

  // For checkpoints; Engine says when to call them.
  StreamedTensors weights() const;
  StreamedTensors optimizer_state() const;
  const OptimizerShard& optimizer() const { return optimizer_.value(); }
  void share_state() const;
  void restore_scales();  // after the optimizer's state was written

 private:
  Parameters parameters_;
  std::unique_ptr<Model> model_;
  bool recompute_;
  int64_t pieces_;
  ProcessGroup group_;
  // The rest is only for training.
  StepGuard guard_;
  std::optional<OptimizerShard> optimizer_;
  std::optional<Reducer> reducer_;
  Tensor random_state_, stop_votes_;
  SideStreams side_streams_;
  std::optional<Fp8Amax> fp8_amax_;  // on any device, so that a checkpoint can move between them
  bool uses_fp8_ = false;
};

}  // namespace heed
