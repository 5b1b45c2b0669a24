// What is particular to a kind of training: its data, model, metrics and predictions. The loop sees only
// this.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "train/config/config.h"
#include "train/report/figure.h"
#include "train/step/engine.h"

namespace heed {

// A task must outlive any engine made from its model_spec.
class Task {
 public:
  virtual ~Task() = default;

  // Fills in the keys whose defaults follow from the data.
  virtual void complete(Config& /*config*/) const {}

  virtual ModelSpec model_spec() const = 0;
  // Whether the starting weights may be the best ones, so that the first step is worth a validation.
  virtual bool starts_fitted() const { return false; }
  // Null if the split is absent, or was not asked for.
  virtual const Dataset* dataset(Split split) const = 0;

  // What was read, as `check` reports it under "data".
  virtual nlohmann::ordered_json describe_data() const = 0;
  // Identifies the files that were read, wherever their folder lies. See first_data_change.
  virtual nlohmann::ordered_json fingerprint() const = 0;
  // What a checkpoint holds beside the weights, so that it works without the data.
  virtual nlohmann::ordered_json assets() const = 0;

  // An object with "loss" and the task's own metrics.
  virtual nlohmann::ordered_json metrics(const Evaluation& evaluation) const = 0;
  // What a loss is a mean over, in the plural: "tokens".
  virtual std::string unit() const = 0;

  // Answers the user's INPUT, which may be empty. What it writes is safe on a terminal.
  virtual void predict(Engine& engine, const std::string& input, std::ostream& out) const = 0;
  // The same with --output. By default `output` is a file, which gets what predict() writes.
  virtual void predict_into(Engine& engine, const std::string& input, const std::string& output) const;
  // Shows what a model has learned, at the end of its training.
  virtual void sample(Engine& engine, std::ostream& out) const = 0;
  // The task's own view of the engine's weights, for report.html: a few figures, from a few examples.
  // `validation` is those weights' score, with a count of 0 if the run has no validation split.
  virtual std::vector<Figure> figures(Engine& /*engine*/, const Evaluation& /*validation*/) const {
    return {};
  }
};

// Why a task is made, which says what it reads. Each kind of task has one factory that takes this.
struct TaskRequest {
  enum class Reads : uint8_t { training_data, one_split, other_data, nothing };

  Reads reads;
  const nlohmann::ordered_json* assets = nullptr;  // null when training
  Split split = Split::test;                       // the one to score
};

template <class Kind>
std::unique_ptr<Task> make_task(const Config& config, const TaskRequest& request) {
  return std::make_unique<Kind>(config, request);
}

// Refuses an output of `predict` that would replace its INPUT or the run's data.
void require_not_a_source(const char* key, const std::string& output, const std::string& input,
                          const Config& config);

nlohmann::ordered_json fingerprint_of(const std::vector<FileStamp>& files);

// Reads every split, and lets the task complete the config. A resumed run does so too, and then compares
// fingerprints.
std::unique_ptr<Task> task_for_training(Config& config);
// Reads the run's data again, with the stored vocabulary. Refuses a split that the config lacks.
std::unique_ptr<Task> task_for_split(const Config& config, const nlohmann::ordered_json& assets, Split split);
// All of data.path becomes Split::test, whatever data.validation and data.test say.
std::unique_ptr<Task> task_for_other_data(const Config& config, const nlohmann::ordered_json& assets);
// Reads no data.
std::unique_ptr<Task> task_for_prediction(const Config& config, const nlohmann::ordered_json& assets);

// Names the first file that differs between two fingerprints: "notes/a.txt was added", "… was removed",
// "… has changed". Empty if none does.
std::optional<std::string> first_data_change(const nlohmann::ordered_json& before,
                                             const nlohmann::ordered_json& now);

}  // namespace heed
