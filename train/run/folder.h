// The folder that a run writes. docs/runs.md describes it.
#pragma once

#include <optional>

#include "data/files/output_file.h"
#include "train/run/checkpoint.h"
#include "train/run/kept.h"
#include "train/run/metrics_log.h"

namespace heed {

inline constexpr const char* kReportFile = "report.html";
inline constexpr const char* kSummaryFile = "summary.json";
// A file in a run that `compare --overwrite` has yet to start anew. It goes when any training begins there.
inline constexpr const char* kOverwriteMark = ".heed-overwrite";

// Whether a rewind may change the key.
bool is_rewindable(const std::string& key);

// Where training starts in a folder.
struct StartingPoint {
  std::optional<Checkpoint> checkpoint;  // none at step 0
  bool rewinds = false;
  std::vector<ConfigDifference> changes;  // that the rewind makes
};

class RunFolder {
 public:
  // Locks a folder that holds a run, and refuses one that holds anything else. Creates nothing yet.
  explicit RunFolder(std::filesystem::path path);

  // These two refuse another run and changed data, and change nothing. The first gives the newest whole
  // checkpoint, and refuses a run whose checkpoints are all damaged.
  StartingPoint resume_point(const Config& config, const Task& task) const;
  StartingPoint rewind_point(const Config& config, const Task& task, int64_t step) const;
  struct Climb {
    int64_t checkpoint;  // the step of the newest one before it, or 0
    int64_t start;
  };
  Climb find_climb() const;                    // of the loss, in the log
  std::optional<int64_t> stored_keep() const;  // the train.keep that the run last had
  // best/, if it is whole and is the one that `state` means.
  std::optional<Checkpoint> best(const TrainingState& state) const;
  std::optional<std::string> summary() const;
  std::filesystem::path location() const { return held_ ? held_->location() : path_; }
  bool has_moved() const { return location() != path_; }

  // Removes the run, and leaves all other files.
  void clear();
  // Makes the folder agree with the starting point, which `snapshot` holds. The rest may be called after it.
  void begin(const Snapshot& snapshot, const StartingPoint& start);

  void log(int64_t step, std::string_view split, const nlohmann::ordered_json& values);
  // Saves last/, and then best/ if this is the best step: so best/ is never ahead, and can be made up for.
  void save(const Snapshot& snapshot);
  void save_best(const Snapshot& snapshot);
  void finish(const Snapshot& snapshot, const std::string& summary);
  // Gives `work` a path that leads to this folder even while it is moved. If the disk is full, it drops the
  // earlier checkpoints and calls `work` again.
  void write(const std::function<void(const std::filesystem::path&)>& work);

 private:
  void lock();
  std::optional<Checkpoint> newest_whole_checkpoint() const;
  KeptCheckpoints::Entries checkpoints() const;
  void check_same_run(StartingPoint& start, const Config& config, const Task& task) const;
  [[noreturn]] void refuse_to_resume(const std::string& reason) const;

  std::filesystem::path path_;
  std::optional<HeldFolder> held_;
  std::optional<MetricsLog> log_;
  std::optional<EventFile> events_;
};

void create_run_dir(const std::filesystem::path& folder);
bool holds_run(const std::filesystem::path& folder);
bool is_as_good_as_empty(const std::filesystem::path& folder);
std::string advice_for_another_folder(const std::filesystem::path& folder);

// What a user means by RUN: the best checkpoint of a run folder, or the checkpoint that is named.
Checkpoint open_trained(const std::filesystem::path& run);

}  // namespace heed
