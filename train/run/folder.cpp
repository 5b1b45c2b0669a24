#include "train/run/folder.h"

#include <algorithm>
#include <fstream>

#include "core/log.h"
#include "data/files/find.h"
#include "data/files/json.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLock = ".heed-lock";  // the first file made, so it also marks a folder as heed's
constexpr const char* kConfig = "config.yaml";
constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kBest = "best";
constexpr const char* kLast = "last";

}  // namespace

bool holds_run(const fs::path& folder) {
  // A copy made with a shell's * lacks the lock file.
  return fs::exists(folder / kLock) || has_manifest(folder / kLast) || has_manifest(folder / kBest);
}

// A fresh volume has its lost+found, and a shell has created `> RUN/log` before heed starts.
bool is_as_good_as_empty(const fs::path& folder) {
  return std::ranges::all_of(fs::directory_iterator(folder), [](const fs::path& file) {
    std::error_code ignored;
    return is_litter(file.filename()) || fs::equivalent(file, "/dev/stdout", ignored) ||
           fs::equivalent(file, "/dev/stderr", ignored);
  });
}

std::string advice_for_another_folder(const fs::path& folder) {
  const fs::path taken = fs::exists(folder.parent_path() / kComparisonMark) ? folder.parent_path() : folder;
  int number = 2;
  while (fs::exists(message(taken.string(), "-", number))) ++number;
  return message("Set run.dir to another folder, such as ", taken.string(), "-", number);
}

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  if (!path_.has_filename()) path_ = path_.parent_path();
  std::error_code unreachable;  // begin() reports that
  if (!fs::exists(path_, unreachable)) return;
  if (holds_run(path_)) {
    lock();
  } else if (!fs::is_directory(path_) || !is_as_good_as_empty(path_)) {
    refuse(path_.string(), " is neither a run nor an empty folder, so heed leaves it alone.\n",
           advice_for_another_folder(path_));
  }
}

void RunFolder::lock() {
  if (lock_.emplace(path_ / kLock, OutputFile::Mode::append).try_lock()) return;
  refuse(path_.string(), " is locked: another process is training there.\n",
         advice_for_another_folder(path_));
}

void RunFolder::refuse_to_resume(const std::string& reason) const {
  refuse(reason, ".\n", advice_for_another_folder(path_), ", or start anew with --overwrite");
}

std::optional<Checkpoint> RunFolder::newest_whole_checkpoint() const {
  const fs::path last = path_ / kLast;
  std::string fault = message("the checkpoint ", last.string(), " is missing");
  try {
    if (fs::exists(last)) return Checkpoint(last, Purpose::training);
  } catch (const DamagedCheckpoint& damage) {
    fault = damage.what();
  }
  const bool had_checkpoint = fs::exists(last) || fs::exists(older_of(last)) || fs::exists(path_ / kBest) ||
                              fs::exists(path_ / kSummaryFile);
  if (!had_checkpoint) return std::nullopt;
  try {
    Checkpoint older(older_of(last), Purpose::training);
    warn(message(fault, ". Going back to the older one, of step ", older.state().step));
    return older;
  } catch (const DamagedCheckpoint&) {
    refuse_to_resume(fault + ", and there is no whole older one");
  }
}

std::optional<Checkpoint> RunFolder::resume_point(const Config& config, const Task& task) const {
  if (!lock_) return std::nullopt;
  std::optional<Checkpoint> checkpoint = newest_whole_checkpoint();
  if (!checkpoint && !fs::exists(path_ / kConfig)) return std::nullopt;

  const Config stored = (checkpoint ? checkpoint->config() : read_config(path_ / kConfig)).config;
  std::string differences;
  for (const auto& [key, before, after] : run_differences(stored, config)) {
    differences += message(differences.empty() ? "" : "; ", key, " was ", before, " and is now ", after);
  }
  if (!differences.empty()) refuse_to_resume(message(path_.string(), " holds another run: ", differences));

  if (!checkpoint) {
    note("The run stopped before its first checkpoint, so it starts again from step 0");
    return std::nullopt;
  }
  const auto change = checkpoint->first_change_in(task);
  if (change) refuse_to_resume(message(path_.string(), " was trained on other data: ", *change));
  return checkpoint;
}

std::optional<Checkpoint> RunFolder::best(const TrainingState& state) const {
  try {
    Checkpoint checkpoint(path_ / kBest, Purpose::inference);
    if (checkpoint.state().step == state.best_step) return checkpoint;
    return std::nullopt;
  } catch (const DamagedCheckpoint&) {
    return std::nullopt;
  }
}

std::optional<std::string> RunFolder::summary() const {
  if (!fs::exists(path_ / kSummaryFile)) return std::nullopt;
  const auto summary = stored_json(MappedFile::open(path_ / kSummaryFile).bytes());
  return summary.is_object() ? std::optional(json_text(summary)) : std::nullopt;
}

void RunFolder::clear() {
  if (!lock_) return;
  // In this order, a kill leaves either a run that resumes or none.
  const fs::path last = path_ / kLast;
  const fs::path best = path_ / kBest;
  for (const fs::path& path :
       {path_ / kSummaryFile, draft_of(best), older_of(best), best, draft_of(last), older_of(last)}) {
    fs::remove_all(path);
  }
  if (fs::exists(last)) fs::rename(last, draft_of(last));
  fs::remove_all(draft_of(last));
  fs::remove(path_ / kReportFile);
  fs::remove(path_ / kMetrics);
  fs::remove(path_ / kConfig);
  fs::remove(path_ / kOverwriteMark);
}

void RunFolder::begin(const Config& config, const std::optional<Checkpoint>& resumed) {
  if (!lock_) {
    std::error_code error;
    fs::create_directories(path_, error);
    require(!error, "run.dir: cannot create ", path_.string(), ": ", error.message(),
            ". Choose another folder");
    lock();
    if (fs::exists(path_ / kConfig))
      refuse_to_resume(message("another process has just used ", path_.string()));
  }
  fs::remove(path_ / kOverwriteMark);  // it does not cover the training that follows
  fs::remove(path_ / kSummaryFile);
  if (resumed && resumed->folder() != path_ / kLast) {
    fs::remove_all(path_ / kLast);
    fs::rename(resumed->folder(), path_ / kLast);
  }
  log_.emplace(path_ / kMetrics, resumed ? resumed->state().step : 0);
  Config stored = config;
  stored.run.dir = ".";  // so that a moved or copied run goes on where it lies
  replace_file(path_ / kConfig, config_yaml(stored));
}

void RunFolder::save(const Snapshot& snapshot) {
  log().sync();  // so that the log is never behind a checkpoint
  save_checkpoint(path_ / kLast, snapshot, Purpose::training);
  if (snapshot.state.best_step == snapshot.state.step) save_best(snapshot);
}

void RunFolder::save_best(const Snapshot& snapshot) {
  save_checkpoint(path_ / kBest, snapshot, Purpose::inference);
  fs::remove_all(older_of(path_ / kBest));
}

void RunFolder::finish(const std::string& summary) {
  log().sync();
  for (const char* name : {kBest, kLast}) {
    fs::remove_all(draft_of(path_ / name));
    fs::remove_all(older_of(path_ / name));
  }
  replace_file(path_ / kSummaryFile, summary);
}

Checkpoint open_trained(const fs::path& run) {
  require(fs::exists(run), run.string(), ": there is no such folder. Name a run, or its best/ or last/");
  require(fs::is_directory(run), run.string(), " is a file. Name a run's folder, or its best/ or last/");
  if (!holds_run(run)) {
    require(has_manifest(run) || fs::exists(run / kConfig), run.string(),
            " is neither a run nor a checkpoint");
    return {run, Purpose::inference};
  }
  for (const char* name : {kBest, kLast}) {
    // Between the two renames that replace a checkpoint only the older one exists, and a kill can leave that.
    // The name is tried twice because the older one may be gone by the time it is looked for.
    const fs::path folder = run / name;
    if (!fs::exists(folder) && !fs::exists(older_of(folder)) && !fs::exists(folder)) continue;
    if (name == std::string_view(kLast)) note("The run has no best checkpoint, so this is its last");
    try {
      return {folder, Purpose::inference};
    } catch (const DamagedCheckpoint&) {
      if (fs::exists(folder)) throw;
      return {older_of(folder), Purpose::inference};
    }
  }
  refuse(run.string(), " has no checkpoint yet. Train it further first");
}

MetricsLog::MetricsLog(const std::filesystem::path& path, int64_t step)
    : file_(path, OutputFile::Mode::append) {
  std::ifstream in(path, std::ios::binary);
  uintmax_t bytes_read = 0;
  uintmax_t bytes_kept = 0;
  for (std::string line; std::getline(in, line) && !in.eof();) {
    bytes_read += line.size() + 1;
    auto entry = stored_json(line);
    if (!entry.is_object() || !entry["step"].is_number()) continue;
    if (entry["step"] > step || entry["split"] == "test") break;
    bytes_kept = bytes_read;
  }
  std::filesystem::resize_file(path, bytes_kept);
}

void MetricsLog::add(int64_t step, std::string_view split, const nlohmann::ordered_json& values) {
  nlohmann::ordered_json line = {{"step", step}, {"split", split}};
  line.update(values);
  file_.write(json_text(line, kOneLine));
}

}  // namespace heed
