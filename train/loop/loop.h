#pragma once

#include <optional>

#include "train/report/report.h"
#include "train/run/folder.h"
#include "train/run/pretrained/pretrained.h"

namespace heed {

// Reads the data, and fills in what follows from it, such as the steps that train.epochs takes.
std::unique_ptr<Task> prepare_training(Config& config, const std::optional<StoredModel>& from);

// Whether the steps or the patience have run out.
bool is_over(const TrainConfig& train, const TrainingState& state);

// Every rank throws it, in the same step.
struct Diverged : Error {
  using Error::Error;
};

// Trains, validates and saves. What it logs and picks as best follows from the config alone, never from
// where it was stopped. All that it is given must outlive it.
//
// Every rank runs one. They decide alike because they decide from sums that all of them share. Only rank 0
// has a folder and a starting point; the others are given null and nothing.
class Loop {
 public:
  Loop(const Config& config, const Hardware& hardware, const Task& task, RunFolder* folder);

  // Takes up the run in the folder.
  void begin(const StartingPoint& start);
  // Trains until the run is over, `stop_after` steps are done or a signal asks. A checkpoint then holds it
  // all. Returns the signal that any rank got, or 0.
  int train(int64_t stop_after);
  // Ends a run that is over: loads the best weights, scores the test split and returns the summary.
  std::string finish();

  Engine& engine() { return engine_; }
  const TrainingState& state() const { return state_; }

 private:
  bool is_validation_due(int64_t step) const;
  bool record(const StepResult& result);
  void log(std::string_view split, nlohmann::ordered_json values);
  void validate();
  void save();
  void restore_best(bool was_rewound);
  Snapshot snapshot() const { return {config_, task_, engine_, state_}; }
  int64_t peak_memory_bytes() const;  // on any rank
  Evaluation finite_evaluation(const Dataset& data, const char* what);
  [[noreturn]] void diverged(int64_t step, const std::string& symptom);

  const Config& config_;
  const Hardware& hardware_;
  const Task& task_;
  const ProcessGroup& group_;
  RunFolder* folder_;
  const Dataset* validation_;
  std::unique_ptr<Dataset> probe_;  // outlives the engine, which reads it
  Engine engine_;
  TrainingState state_;
  std::optional<RunReport> report_;
  Evaluation latest_, best_;  // of the validations that this process has made
  int64_t saved_step_ = 0;
  std::vector<double> step_times_;
  double total_ms_ = 0, waited_ms_ = 0;
};

}  // namespace heed
