#include "train/run/folder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/log.h"
#include "data/files/find.h"
#include "data/files/json.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

using Json = nlohmann::ordered_json;
using Kept = KeptCheckpoints;

constexpr const char* kNext = "next";  // in a rewound-N/: what has yet to take the place of the run's own

void write_config(const fs::path& run, Config config) {
  config.run.dir = ".";  // so that a moved or copied run goes on where it lies
  replace_file(run / kConfigFile, config_yaml(config));
}

void move_if_there(const fs::path& from, const fs::path& to) {
  if (!fs::exists(from)) return;
  make_folder(to.parent_path());
  fs::rename(from, to);
}

// Writes all that the run will go on from beside it. The last rename decides that the rewind happens.
void prepare_rewind(const fs::path& run, const Snapshot& snapshot,
                    const std::vector<ConfigDifference>& changes) {
  const int64_t step = snapshot.state.step;
  const std::vector<LoggedLoss> losses = training_losses(run / kMetricsFile);
  const int64_t reached = std::max(
      {step, losses.empty() ? 0 : losses.back().step, state_in(run / kLast).value_or(TrainingState()).step});
  const fs::path left = Kept(run).free_name(Kept::kRewound, reached), next = draft_of(left) / kNext;
  save_checkpoint(next / kLast, snapshot, Purpose::training, run / kLast);
  if (fs::exists(run / kMetricsFile)) fs::copy_file(run / kMetricsFile, next / kMetricsFile);
  MetricsLog log(next / kMetricsFile, step);
  Json changed;
  for (const auto& [key, before, after] : changes) changed[key] = {{"before", before}, {"after", after}};
  if (!changes.empty()) log.add(step, "rewind", {{"from_step", reached}, {"changes", changed}});
  log.sync();
  write_config(next, snapshot.config);
  sync_folder(draft_of(left));
  fs::rename(draft_of(left), left);
  sync_folder(left.parent_path());
  sync_folder(run);
}

// Moves all that is later than `state` into `left`, and brings back the best/ of that time.
void leave_behind(const fs::path& run, const fs::path& left, const TrainingState& state) {
  const Kept kept(run);
  for (const char* name : {kSummaryFile, kReportFile}) move_if_there(run / name, left / name);
  for (const char* name : {kLast, kBest}) kept.take_older(name);
  for (const auto& [step, path] : kept.entries(Kept::kStep)) {
    if (step > state.step) move_if_there(path, left / path.lexically_relative(run));
    if (step == state.step) kept.remove(path);
  }
  if (state_in(run / kBest).value_or(TrainingState{.step = -1}).step != state.best_step)
    move_if_there(run / kBest, left / kBest);
  for (const auto& [step, path] : kept.entries(Kept::kBestOf)) {
    if (step > state.step) move_if_there(path, left / path.lexically_relative(run));
    if (step == state.best_step && !fs::exists(run / kBest)) fs::rename(path, run / kBest);
  }
  std::error_code unlinkable;  // `left` then has only its last/
  if (!fs::exists(left / kBest) && fs::exists(run / kBest))
    fs::copy(run / kBest, left / kBest, fs::copy_options::recursive | fs::copy_options::create_hard_links,
             unlinkable);
}

// Carries out a rewind that was prepared. After a kill it can be called again.
void complete_rewind(const fs::path& run) {
  Kept(run).remove_drafts();
  for (const auto& [reached, left] : Kept(run).entries(Kept::kRewound)) {
    const fs::path next = left / kNext;
    if (!fs::exists(next)) continue;
    if (const std::optional<TrainingState> state = state_in(next / kLast)) leave_behind(run, left, *state);
    for (const char* name : {kMetricsFile, kConfigFile, kLast}) {
      if (!fs::exists(next / name)) continue;
      move_if_there(run / name, left / name);
      fs::rename(next / name, run / name);
    }
    sync_folder(run);
    fs::remove_all(next);
  }
}

}  // namespace

// Another optimizer, or another average, could not use the stored state.
bool is_rewindable(const std::string& key) {
  return key == "run.seed" ||
         (key.starts_with("optimizer.") && key != "optimizer.name" && key != "optimizer.ema");
}

bool holds_run(const fs::path& folder) {
  // A copy made with a shell's * lacks the lock file.
  return fs::exists(folder / kRunMark) || has_manifest(folder / kLast) || has_manifest(folder / kBest);
}

// A fresh volume has its lost+found, and a shell has created `> RUN/log` before heed starts.
bool is_as_good_as_empty(const fs::path& folder) {
  if (!fs::is_directory(folder) || holds_run(folder)) return false;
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
  return message("Set run.dir to another folder, as with ",
                 shell_word(message("run.dir=", taken.string(), "-", number)));
}

void create_run_dir(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "run.dir: cannot create ", folder.string(), ": ", error.message(),
          ". Choose another folder");
}

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  if (!path_.has_filename()) path_ = path_.parent_path();
  require(!is_reserved_by_a_run(path_), "run.dir: ", path_.string(),
          " belongs to another run, which may remove it. Move it elsewhere first");
  if (!is_there(path_)) return;  // If it cannot be reached, begin() reports that.
  if (holds_run(path_)) {
    lock();
  } else if (!is_as_good_as_empty(path_)) {
    refuse(path_.string(), " is neither a run nor an empty folder, so heed leaves it alone.\n",
           advice_for_another_folder(path_));
  }
}

void RunFolder::lock() {
  require(held_.emplace(path_, kRunMark).try_lock(), path_.string(),
          " is locked: another process is training there.\n", advice_for_another_folder(path_));
  held_->use(complete_rewind);
}

void RunFolder::refuse_to_resume(const std::string& reason) const {
  refuse(reason, ".\n", advice_for_another_folder(path_), ", or start anew with --overwrite");
}

std::optional<Checkpoint> RunFolder::newest_whole_checkpoint() const {
  const fs::path run = location(), last = run / kLast;
  std::string fault = message("the checkpoint ", last.string(), " is missing");
  try {
    if (fs::exists(last)) return Checkpoint(last, Purpose::training);
  } catch (const DamagedCheckpoint& damage) {
    fault = damage.what();
  }
  const Kept::Entries kept = Kept(run).entries(Kept::kStep);
  const bool had_checkpoint = fs::exists(last) || fs::exists(older_of(last)) || fs::exists(run / kBest) ||
                              fs::exists(run / kSummaryFile) || !kept.empty();
  if (!had_checkpoint) return std::nullopt;
  try {
    Checkpoint older(older_of(last), Purpose::training);
    warn(message(fault, ". Going back to the older one, of step ", older.state().step));
    return older;
  } catch (const DamagedCheckpoint&) {
    refuse_to_resume(fault + (kept.empty() ? ", and there is no whole older one"
                                           : message(". --rewind ", kept.rbegin()->first,
                                                     " goes on from an earlier one")));
  }
}

// All that training could go on from, whole or not.
Kept::Entries RunFolder::checkpoints() const {
  const fs::path run = location();
  Kept::Entries all = Kept(run).entries(Kept::kStep);
  for (const fs::path& path : {older_of(run / kLast), run / kLast}) {
    if (const std::optional<TrainingState> state = state_in(path); state && state->step > 0)
      all.emplace(state->step, path);
  }
  return all;
}

void RunFolder::check_same_run(StartingPoint& start, const Config& config, const Task& task) const {
  const std::optional<Checkpoint>& checkpoint = start.checkpoint;
  const Config stored = (checkpoint ? checkpoint->config() : read_config(location() / kConfigFile)).config;
  start.changes = run_differences(stored, config);
  std::vector<std::string> refused;
  for (const auto& [key, before, after] : start.changes) {
    if (!start.rewinds || !is_rewindable(key))
      refused.push_back(message(key, " was ", before, " and is now ", after));
  }
  if (!refused.empty()) {
    const bool could_rewind = std::ranges::all_of(start.changes, is_rewindable, &ConfigDifference::key);
    const std::string advice =
        start.rewinds
            ? "A rewind may change only run.seed and the optimizer's keys, other than its name and ema"
            : message("To go on with it as it is, name ", shell_word((location() / kConfigFile).string()),
                      " as the config",
                      could_rewind ? ". To make the change at a step, add --rewind STEP" : "");
    refuse_to_resume(
        fmt::format("{} holds another run: {}.\n{}", path_.string(), fmt::join(refused, "; "), advice));
  }
  const auto change = checkpoint ? checkpoint->first_change_in(task) : std::nullopt;
  if (change) refuse_to_resume(message(path_.string(), " was trained on other data: ", *change));
}

StartingPoint RunFolder::resume_point(const Config& config, const Task& task) const {
  if (!held_) return {};
  StartingPoint start = {newest_whole_checkpoint()};
  if (!start.checkpoint && !fs::exists(location() / kConfigFile)) return {};
  check_same_run(start, config, task);
  if (!start.checkpoint) note("The run stopped before its first checkpoint, so it starts again from step 0");
  return start;
}

StartingPoint RunFolder::rewind_point(const Config& config, const Task& task, int64_t step) const {
  require(held_ && fs::exists(location() / kConfigFile), "--rewind: there is no run in ", path_.string(),
          ". Name its folder with run.dir");
  StartingPoint start = {.rewinds = true};
  const Kept::Entries all = checkpoints();
  for (auto entry = all.upper_bound(step); entry != all.begin() && !start.checkpoint;) {
    try {
      start.checkpoint.emplace((--entry)->second, Purpose::training);
    } catch (const DamagedCheckpoint& damage) {
      warn(damage.what());
    }
  }
  if (!start.checkpoint && step > 0) {
    std::set<int64_t> later;
    for (auto entry = all.upper_bound(step); entry != all.end(); ++entry) later.insert(entry->first);
    refuse(fmt::format(
        "--rewind: {} has no whole checkpoint at or before step {}. It can go back to its start, step 0{}{}",
        path_.string(), step, later.empty() ? "" : ", or to ", fmt::join(later, ", ")));
  }
  check_same_run(start, config, task);
  const TrainingState state =
      start.checkpoint ? start.checkpoint->state() : TrainingState{.steps = config.train.steps};
  require(
      start.changes.empty() || state.step < config.train.steps, "--rewind: step ", state.step,
      " is the run's last, so no step would follow the change. Name an earlier one, or raise train.steps");
  if (state.steps != config.train.steps)
    start.changes.push_back({"train.steps", message(state.steps), message(config.train.steps)});
  return start;
}

std::optional<int64_t> RunFolder::stored_keep() const try {
  return read_config(location() / kConfigFile).config.train.keep;
} catch (const InputError&) {
  return std::nullopt;
}

RunFolder::Climb RunFolder::find_climb() const {
  const int64_t climb = step_before_climb(training_losses(location() / kMetricsFile));
  const Kept::Entries all = checkpoints();
  const auto later = all.upper_bound(climb);
  return {later == all.begin() ? 0 : std::prev(later)->first, climb};
}

std::optional<Checkpoint> RunFolder::best(const TrainingState& state) const try {
  Checkpoint checkpoint(location() / kBest, Purpose::inference);
  if (checkpoint.state().step == state.best_step) return checkpoint;
  return std::nullopt;
} catch (const DamagedCheckpoint&) {
  return std::nullopt;
}

std::optional<std::string> RunFolder::summary() const {
  const fs::path file = location() / kSummaryFile;
  if (!fs::exists(file)) return std::nullopt;
  const auto summary = stored_json(MappedFile::open(file).bytes());
  return summary.is_object() ? std::optional(metrics_text(summary)) : std::nullopt;
}

void RunFolder::write(const std::function<void(const fs::path&)>& work) {
  held_.value().use([&](const fs::path& run) {
    try {
      work(run);
    } catch (const NoRoom&) {
      if (Kept(run).entries(Kept::kStep).empty() && !fs::exists(older_of(run / kLast))) throw;
      warn("the disk is full, so the earlier checkpoints are dropped");
      if (state_in(run / kLast)) fs::remove_all(older_of(run / kLast));
      Kept(run).thin(0);
      work(run);
    }
  });
}

void RunFolder::clear() {
  if (!held_) return;
  held_->use([](const fs::path& run) {
    // In this order, a kill leaves either a run that resumes or none.
    const Kept kept(run);
    for (const char* kind : {Kept::kRewound, Kept::kStep, Kept::kBestOf}) {
      for (const auto& entry : kept.entries(kind)) kept.remove(entry.second);
    }
    const fs::path last = run / kLast, best = run / kBest;
    for (const fs::path& path :
         {run / kSummaryFile, draft_of(best), older_of(best), best, draft_of(last), older_of(last)})
      fs::remove_all(path);
    move_if_there(last, draft_of(last));
    fs::remove_all(draft_of(last));
    drop_events(run);
    for (const char* name : {kReportFile, kMetricsFile, kConfigFile, kOverwriteMark}) fs::remove(run / name);
  });
}

void RunFolder::begin(const Snapshot& snapshot, const StartingPoint& start) {
  if (!held_) {
    create_run_dir(path_);
    lock();
    if (fs::exists(path_ / kConfigFile))
      refuse_to_resume(message("another process has just used ", path_.string()));
  }
  // Not by write(), which could drop the very checkpoint that is wanted.
  held_.value().use([&](const fs::path& run) {
    if (start.rewinds) {
      prepare_rewind(run, snapshot, start.changes);
      complete_rewind(run);
    } else if (start.checkpoint && start.checkpoint->folder().filename() != kLast) {
      fs::remove_all(run / kLast);
      fs::rename(older_of(run / kLast), run / kLast);
    }
  });
  write([&](const fs::path& run) {
    fs::remove(run / kOverwriteMark);  // it does not cover the training that follows
    fs::remove(run / kSummaryFile);
    log_.emplace(run / kMetricsFile, snapshot.state.step);
    // An event file that was left alone would disagree with the log.
    if (snapshot.config.run.tensorboard || has_events(run)) events_.emplace(run, run / kMetricsFile);
    write_config(run, snapshot.config);
  });
}

void RunFolder::log(int64_t step, std::string_view split, const Json& values) {
  write([&](const fs::path& /*run*/) { log_.value().add(step, split, values); });
  if (events_) write([&](const fs::path& /*run*/) { events_->add(log_line(step, split, values)); });
}

void RunFolder::save(const Snapshot& snapshot) {
  write([&](const fs::path& run) {
    log_.value().sync();  // so that the log is never behind a checkpoint
    const Kept kept(run);
    kept.take_older(kLast);
    kept.thin(snapshot.config.train.keep);
    save_checkpoint(run / kLast, snapshot, Purpose::training, run / kLast);
    kept.drop_rewound_up_to(snapshot.state.step - 1);
  });
  if (snapshot.state.best_step == snapshot.state.step) save_best(snapshot);
}

void RunFolder::save_best(const Snapshot& snapshot) {
  write([&](const fs::path& run) {
    const Kept kept(run);
    kept.take_older(kBest);  // which a kill may have left
    save_checkpoint(run / kBest, snapshot, Purpose::inference, run / kLast);
    kept.take_older(kBest);
    kept.thin(snapshot.config.train.keep);
  });
}

void RunFolder::finish(const Snapshot& snapshot, const std::string& summary) {
  write([&](const fs::path& run) {
    log_.value().sync();
    const Kept kept(run);
    for (const char* name : {kBest, kLast}) {
      fs::remove_all(draft_of(run / name));
      kept.take_older(name);
    }
    kept.thin(snapshot.config.train.keep.value_or(0));
    replace_file(run / kSummaryFile, summary);
  });
}

Checkpoint open_trained(const fs::path& run) {
  require(fs::exists(run), run.string(), ": there is no such folder. Name a run, or its best/ or last/");
  require(fs::is_directory(run), run.string(), " is a file. Name a run's folder, or its best/ or last/");
  if (!holds_run(run)) {
    require(has_manifest(run) || fs::exists(run / kConfigFile), run.string(),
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

}  // namespace heed
