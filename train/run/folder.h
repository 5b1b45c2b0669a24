// The folder that a run writes. docs/runs.md describes it.
#pragma once

#include <optional>

#include "data/files/output_file.h"
#include "train/run/checkpoint.h"

namespace heed {

inline constexpr const char* kReportFile = "report.html";
inline constexpr const char* kSummaryFile = "summary.json";
// A file in a run that `compare --overwrite` has yet to start anew. It goes when any training begins there.
inline constexpr const char* kOverwriteMark = ".heed-overwrite";

// metrics.jsonl: one object a line.
class MetricsLog {
 public:
  // Goes on after `step`. What a stopped process logged past it, a torn line and the test score are dropped.
  MetricsLog(const std::filesystem::path& path, int64_t step);

  // Logs the step, the split and every member of `values`.
  void add(int64_t step, std::string_view split, const nlohmann::ordered_json& values);
  void sync() const { file_.sync(); }

 private:
  OutputFile file_;
};

class RunFolder {
 public:
  // Locks a folder that holds a run, and refuses one that holds anything else. Creates nothing yet.
  explicit RunFolder(std::filesystem::path path);

  // The newest whole checkpoint, or nothing if the run has not reached its first. Refuses another run,
  // changed data, and a run whose checkpoints are all damaged. Changes nothing.
  std::optional<Checkpoint> resume_point(const Config& config, const Task& task) const;
  // best/, if it is whole and is the one that `state` means.
  std::optional<Checkpoint> best(const TrainingState& state) const;
  std::optional<std::string> summary() const;

  // Removes the run, and leaves all other files.
  void clear();
  // Makes the folder agree with the checkpoint that training goes on from. The rest may be called after it.
  void begin(const Config& config, const std::optional<Checkpoint>& resumed);

  MetricsLog& log() { return log_.value(); }
  // Saves last/, and then best/ if this is the best step: so best/ is never ahead, and can be made up for.
  void save(const Snapshot& snapshot);
  void save_best(const Snapshot& snapshot);
  void finish(const std::string& summary);

 private:
  void lock();
  std::optional<Checkpoint> newest_whole_checkpoint() const;
  [[noreturn]] void refuse_to_resume(const std::string& reason) const;

  std::filesystem::path path_;
  std::optional<OutputFile> lock_;
  std::optional<MetricsLog> log_;
};

bool holds_run(const std::filesystem::path& folder);
bool is_as_good_as_empty(const std::filesystem::path& folder);
std::string advice_for_another_folder(const std::filesystem::path& folder);

// What a user means by RUN: the best checkpoint of a run folder, or the checkpoint that is named.
Checkpoint open_trained(const std::filesystem::path& run);

}  // namespace heed
