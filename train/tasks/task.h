// What is particular to a kind of training: its data, model, metrics and predictions.
#pragma once

#include <nlohmann/json.hpp>
#include <ostream>

#include "train/config/config.h"
#include "train/step/model_spec.h"
#include "train/tasks/figure.h"

namespace heed {

struct ResultsCsv {
  std::string header;
  // Gets each pass in turn, with its Score::results. The last one may end in padding.
  std::function<std::string(const Batch&, const std::vector<Tensor>&)> lines_of;
};

// A task needs only a model and data. It must outlive any engine that was made from its ModelSpec.
class Task {
 public:
  virtual ~Task() = default;

  virtual ModelSpec model_spec() const = 0;
  // Null if the split is absent, or was not asked for.
  virtual const Dataset* dataset(Split split) const = 0;

  // Fills in the keys whose defaults follow from the data.
  virtual void complete(Config& /*config*/) const {}
  // Whether the starting weights may be the best ones, so that the first step is worth a validation.
  virtual bool starts_fitted() const { return false; }

  // What was read, as `check` reports it under "data". By default, the size of each split.
  virtual nlohmann::ordered_json describe_data() const;
  // The files that were read. A run resumes only on files with the same content.
  virtual std::vector<FileStamp> files() const { return {}; }
  // What a checkpoint holds beside the weights, so that it works without the data.
  virtual nlohmann::ordered_json assets() const { return nlohmann::ordered_json::object(); }

  // An object with "loss" and the task's own metrics.
  virtual nlohmann::ordered_json metrics(const Evaluation& evaluation) const {
    return {{"loss", evaluation.loss}};
  }
  // Gets the validation metrics of the weights that are about to be saved or tested, for a task whose assets
  // hold something that is fitted on validation.
  virtual void calibrate(const nlohmann::ordered_json& /*validation*/) const {}
  // What a loss is a mean over, in the plural.
  virtual std::string unit() const { return "examples"; }

  // For `eval --output`, which writes each example's result on the split.
  virtual ResultsCsv results_csv(Split split) const;

  // Answers the user's INPUT, which may be empty. What it writes is safe on a terminal.
  virtual void predict(const LoadedModel& loaded, const std::string& input, std::ostream& out) const;
  // The same with --output. By default `output` is a file, which gets what predict() writes.
  virtual void predict_into(const LoadedModel& loaded, const std::string& input,
                            const std::string& output) const;
  // Shows what a model has learned, at the end of its training.
  virtual void sample(const LoadedModel& /*loaded*/, std::ostream& /*out*/) const {}
  // The task's own view of the model, for report.html: a few figures, from a few examples.
  // `validation` is the model's score, with a count of 0 if the run has no validation split.
  virtual std::vector<Figure> figures(const LoadedModel& /*loaded*/, const Evaluation& /*validation*/) const {
    return {};
  }
  // The label of an example's token in the report's attention maps, if tokens have names.
  virtual std::string token_name(const Example& /*example*/, int64_t /*place*/) const { return ""; }
};

// What a task may need to know of model.from.
struct Pretrained {  // NOLINT(bugprone-exception-escape): a null JSON value cannot throw
  Config config;
  nlohmann::ordered_json assets;
  std::string assets_file;  // for messages
};

// Why a task is made, which says what it has to read.
struct TaskRequest {
  enum class Reads : uint8_t {
    training_data,  // every split; a resumed run does so too
    one_split,      // of the run's own data
    other_data,     // all of data.path becomes Split::test
    nothing,        // for `predict`
  };

  Reads reads;
  const nlohmann::ordered_json* assets = nullptr;  // a checkpoint's; null when training
  Split split = Split::test;                       // the one to score
  const Pretrained* from = nullptr;                // when training starts from model.from
  std::string assets_file;                         // for messages
};

// For TaskKind::make.
template <class Own>
std::unique_ptr<Task> make_task(const Config& config, const TaskRequest& request) {
  return std::make_unique<Own>(config, request);
}

// Runs `read`, and refuses with the file's name if that meets a value that heed would not have written.
void reading_assets(const std::string& file, const std::function<void()>& read);

// Identifies the files that a task has read, wherever their folder lies.
nlohmann::ordered_json fingerprint_of(const Task& task);

// Makes the config's task. Refuses one that lacks the split that the request is for.
std::unique_ptr<Task> open_task(const Config& config, const TaskRequest& request);

// Names the first file that differs between two fingerprints: "notes/a.txt was added", "… was removed",
// "… has changed". Empty if none does.
std::optional<std::string> first_data_change(const nlohmann::ordered_json& before,
                                             const nlohmann::ordered_json& now);

}  // namespace heed
