#pragma once

#include <memory>
#include <optional>

#include "core/side_streams.h"
#include "kernels/adamw.h"
#include "layers/fp8_amax.h"
#include "train/step/engine.h"
#include "train/step/shard.h"

namespace heed {

// A model with its optimizer, and the work of one pass. It launches kernels and never waits for them, so the
// same calls run eagerly, record a graph, or measure memory in a dry run.
class TrainStep {
 public:
  TrainStep(const Config& config, const Hardware& hardware, const ModelSpec& model_spec, Purpose purpose);

  const Model& model() const { return *model_; }
  const Parameters& parameters() const { return parameters_; }
  int64_t scratch_bytes() const { return side_streams_.reserved_bytes(); }  // beyond the current allocator's
  NamedTensors optimizer_state() const;
  void restore_scales();      // after the optimizer's state was written
  void gather_state() const;  // see Engine
  void share_state(Purpose purpose) const;

  // Whether this step's passes launch the same kernels as later ones, and so may be recorded.
  bool is_steady() const { return !uses_fp8_ || !fp8_amax_->measures_first(); }
  // `random_state` is as Dropout::state describes it, with the first of this rank's examples.
  void begin_step(const Tensor& random_state, double lr, bool wants_to_stop = false) const;
  void train_pass(const Batch& batch, std::vector<AttentionReport>* reports = nullptr) const;
  void last_pass(const Batch& batch);  // which also sums over the ranks, and updates
  const Tensor& step_numbers() const { return optimizer_.numbers; }  // a StepNumbers
  const Tensor& stop_votes() const { return stop_votes_; }           // fp32 [1]; undefined for a rank alone

  // Writes the loss's sum, its count and Score::sums to `totals`, an fp32 vector.
  void evaluation_pass(const Tensor& totals, const Batch& batch,
                       std::vector<AttentionReport>* reports = nullptr) const;

 private:
  Tensor number(float StepNumbers::*member) const;

  Parameters parameters_;
  std::unique_ptr<Model> model_;
  AdamW optimizer_;
  Tensor random_state_;
  bool recompute_;
  mutable SideStreams side_streams_;
  ProcessGroup group_;
  Tensor stop_votes_;
  std::optional<Fp8Amax> fp8_amax_;  // on any device, so that a checkpoint can move between them
  bool uses_fp8_ = false;
  std::optional<Reducer> reducer_;
  std::optional<OptimizerShard> shard_;
};

}  // namespace heed
