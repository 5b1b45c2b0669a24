// A checkpoint is a folder that is replaced as a whole. docs/runs.md describes its files, and every later
// release must keep reading them.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>

#include "data/files/mapped_file.h"
#include "train/config/load.h"
#include "train/step/engine.h"
#include "train/tasks/task.h"

namespace heed {

// What the loop knows between two steps.
struct TrainingState {         // NOLINT(bugprone-exception-escape): a null JSON value cannot throw
  int64_t step = 0;            // steps done
  int64_t steps = 0;           // the length of the schedule
  int64_t validated_step = 0;  // 0: none yet, likewise for best_step
  int64_t best_step = 0;
  nlohmann::ordered_json best_metrics;  // null without a validation split
  int64_t stale_validations = 0;        // since the best one
  double step_ms = 0;
  double data_wait = 0;  // the share of the steps' time
  int64_t peak_memory_bytes = 0;
  int64_t seen = 0;    // of the task's unit, such as tokens
  double seconds = 0;  // spent in steps

  std::string text() const;  // as JSON
  static TrainingState from_text(std::string_view text);
};

// All that goes into a checkpoint, which is saved and loaded inside Engine::with_state() in training.
struct Snapshot {
  const Config& config;
  const Task& task;
  const Engine& engine;
  const TrainingState& state;
};

// Writes draft_of(folder), then renames the checkpoint that was there to older_of(folder) and the draft to
// `folder`. Only a checkpoint for training holds the optimizer. If `earlier`, a checkpoint of the same run,
// has the frozen weights, they are linked from there.
void save_checkpoint(const std::filesystem::path& folder, const Snapshot& snapshot, Purpose purpose,
                     const std::filesystem::path& earlier = {});
std::filesystem::path older_of(const std::filesystem::path& folder);
bool has_manifest(const std::filesystem::path& folder);
// What a checkpoint says of itself, if that can be read. Nothing else of it is checked.
std::optional<TrainingState> state_in(const std::filesystem::path& folder);
std::optional<Config> config_in(const std::filesystem::path& folder);

struct DamagedCheckpoint : InputError {
  using InputError::InputError;
};

// A checkpoint whose files have been checked. It stays readable while a training process replaces the folder.
class Checkpoint {
 public:
  // Throws DamagedCheckpoint if a file that `purpose` needs is missing or is not as it was written.
  Checkpoint(std::filesystem::path folder, Purpose purpose);

  const std::filesystem::path& folder() const { return folder_; }
  LoadedConfig config(const std::vector<std::string>& overrides = {}) const;
  TrainingState state() const;
  nlohmann::ordered_json assets() const;
  std::string assets_file() const;
  // Names the first file in which the task's data differs from what was trained on.
  std::optional<std::string> first_change_in(const Task& task) const;

  // The weights, and the optimizer's state if the purpose is training.
  void load_into(Engine& engine) const;
  NamedTensors weights() const;  // on the CPU, for as long as the checkpoint or a copy of it lives
  void release_pages() const;    // after reading one of them, so that the host never holds them all

 private:
  nlohmann::ordered_json map_files();

  std::filesystem::path folder_;
  Purpose purpose_;
  std::map<std::string, MappedFile> files_;
};

}  // namespace heed
