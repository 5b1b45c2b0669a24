#include "train/commands/compare/compare.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <set>
#include <utility>

#include "core/log.h"
#include "data/files/find.h"
#include "data/files/json.h"
#include "train/commands/shared.h"
#include "train/ranks/process_group.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;
using Words = std::vector<std::string>;

constexpr int kPollMilliseconds = 20;

// The options that choose the GPUs, for each of the runs that go on at the same time.
std::vector<Words> lanes_for(const Arguments& arguments) {
  if (!arguments.parallel) return {arguments.passed_on};
  const std::vector<int> gpus = ask_child([&] {
    std::vector<int> visible(visible_gpus());
    std::iota(visible.begin(), visible.end(), 0);
    return arguments.devices ? chosen_gpus({.devices = arguments.devices}, {}) : visible;
  });
  if (gpus.empty() && !arguments.gpus) {
    note("--parallel found no GPU, so the runs go one after another, each on all cores");
    return {{}};
  }
  const auto count = static_cast<int>(gpus.size());
  const int each =
      arguments.gpus == "all" ? count : whole_number(arguments.gpus.value_or("1"), 1, count).value_or(0);
  require(each > 0, "--gpus is ", arguments.gpus.value_or(""), ", but --parallel has ", count,
          " to share among the runs");
  std::vector<Words> lanes;
  for (auto first = gpus.begin(); gpus.end() - first >= each; first += each)
    lanes.push_back({"--devices", fmt::format("{}", fmt::join(first, first + each, ","))});
  return lanes;
}

std::string comparison_json(const Study& study) {
  std::set<const StudyRun*> shown, best;
  for (const StudyRow& row : rows_of(study)) {
    if (row.shown.finished() > 0) shown.insert(row.shown.runs.begin(), row.shown.runs.end());
    if (row.is_best) best.insert(row.shown.runs.begin(), row.shown.runs.end());
  }
  Json list = Json::array();
  for (const StudyRun& run : study.runs) {
    Json entry = {{"value", run.values[0]},
                  {"values", run.values},
                  {"dir", run.name},
                  {"status", run.status()},
                  {"in_table", shown.contains(&run)},
                  {"best", best.contains(&run)}};
    if (!run.seed.empty()) entry["seed"] = run.seed;
    if (!run.error.empty()) entry["error"] = run.error;
    if (run.summary.is_object()) entry.update(run.summary);
    list.push_back(entry);
  }
  return metrics_text(
      {{"key", study.keys[0]}, {"keys", study.keys}, {"notes", notes_on(study)}, {"runs", list}});
}

// Trains the runs, resumes them, or only finds them finished, and keeps the results up to date.
class Comparison {
 public:
  Comparison(const Arguments& arguments, ComparisonPlan& plan, const HeldFolder& folder)
      : arguments_(arguments), plan_(plan), runs_(plan.study.runs), folder_(folder) {
    for (size_t run = 0; run < runs_.size(); ++run) {
      if (!runs_[run].error.empty()) {
        warn(message(runs_[run].name, " is left out: ", runs_[run].error));
        status_ = kRefused;
        continue;
      }
      queue_.push_back(run);
      // A run is removed only when its successor is sure to start, which may be after an interruption.
      if (arguments.overwrite && !is_restart() && is_there(path_of(run)) && holds_run(path_of(run)) &&
          !is_marked(run)) {
        OutputFile(path_of(run) / kOverwriteMark).sync();
        newly_marked_.insert(run);
      }
      if (has_finished(run)) awaited_.insert(run);
    }
    std::ranges::stable_partition(queue_, [&](size_t run) { return awaited_.contains(run); });
    may_save_ = !fs::exists(folder.location() / kComparisonFile);
  }

  // Returns the exit status.
  int train(const std::vector<Words>& lanes) {
    if (may_save_) save();
    const StopRequests stop_requests;
    std::map<size_t, Job> jobs;  // by lane
    for (size_t next = 0;; ::poll(nullptr, 0, kPollMilliseconds)) {
      for (auto job = jobs.begin(); job != jobs.end();)
        job = follow(job->second) ? std::next(job) : jobs.erase(job);
      for (size_t lane = 0; lane < lanes.size() && next < queue_.size() && StopRequests::signal() == 0;
           ++lane) {
        if (!jobs.contains(lane)) jobs.emplace(lane, start(next++, lanes[lane], lanes.size() > 1));
      }
      if (jobs.empty()) return status_;
    }
  }

  bool has_saved() const { return may_save_; }

 private:
  struct Job {
    size_t run;
    fs::file_time_type seen;  // when its report last changed
    RunProcess child;
  };

  // The comparison's folder may be moved at any time.
  fs::path path_of(size_t run) const { return folder_.location() / runs_[run].name; }
  bool is_marked(size_t run) const { return is_there(path_of(run) / kOverwriteMark); }
  bool has_finished(size_t run) const { return is_there(path_of(run) / kSummaryFile) && !is_marked(run); }
  fs::file_time_type last_report(size_t run) const {
    std::error_code absent;
    return fs::last_write_time(path_of(run) / kReportFile, absent);
  }

  Job start(size_t place, const Words& gpus, bool has_company) const {
    const size_t run = queue_[place];
    note(message("Run ", place + 1, " of ", queue_.size(), ": ", runs_[run].name,
                 has_company ? ", on GPU " + gpus[1] : ""));
    Words words = {fs::absolute(arguments_.target)};
    words.insert(words.end(), plan_.overrides[run].begin(), plan_.overrides[run].end());
    words.insert(words.end(), gpus.begin(), gpus.end());
    words.push_back("run.dir=" + path_of(run).string());
    if (is_marked(run)) words.emplace_back("--overwrite");
    if (is_marked(run) && !arguments_.overwrite)
      note("An earlier --overwrite did not reach it, so it starts anew");
    return {run, last_report(run), RunProcess(words, has_company ? runs_[run].name : "")};
  }

  // The comparison's report follows the run's. Returns whether the run goes on.
  bool follow(Job& job) {
    if (const std::optional<Ending> ending = job.child.poll()) {
      take_in(job.run, *ending);
      return false;
    }
    try {
      if (last_report(job.run) <= job.seen) return true;
      job.seen = last_report(job.run);
      runs_[job.run].history.read(path_of(job.run));
      save();
    } catch (const std::exception& error) {
      if (!std::exchange(has_warned_, true))
        warn(message("the comparison's results are not up to date: ", error.what()));
    }
    return true;
  }

  void take_in(size_t index, const Ending& ending) {
    StudyRun& run = runs_[index];
    const fs::path path = path_of(index);
    run.history = {};
    if (ending.status != kRefused) run.history.read(path);  // After a refusal it may hold another run.
    if (ending.status == 0 && fs::exists(path / kSummaryFile)) {
      run.summary = stored_json(MappedFile::open(path / kSummaryFile).bytes());
    } else if (StopRequests::signal() == 0) {
      run.error = ending.error;
    }
    if (ending.status == kRefused && newly_marked_.contains(index)) fs::remove(path / kOverwriteMark);
    if (ending.status != 0 && StopRequests::signal() != 0 && has_finished(index))
      return;  // The stop came before this finished run was read again.
    if (ending.status != 0) status_ = ending.status == kRefused && status_ != kFailed ? kRefused : kFailed;
    // Earlier results are replaced only once every finished run has been read again, and never by refusals
    // alone.
    awaited_.erase(index);
    may_save_ |= ending.status != kRefused;
    if (may_save_ && awaited_.empty()) save();
  }

  void save() const {
    folder_.use(
        [&](const fs::path& path) { replace_file(path / kComparisonFile, comparison_json(plan_.study)); });
    try {
      folder_.use([&](const fs::path& path) { save_study(plan_.study, path); });
    } catch (const std::exception& error) {
      warn(message("the comparison's ", kReportFile, " is not up to date: ", error.what()));
    }
  }

  const Arguments& arguments_;
  const ComparisonPlan& plan_;
  std::vector<StudyRun>& runs_;
  const HeldFolder& folder_;
  std::vector<size_t> queue_;
  std::set<size_t> newly_marked_, awaited_;
  int status_ = 0;
  bool may_save_ = false, has_warned_ = false;
};

}  // namespace

int compare_command(const Arguments& arguments) {
  ComparisonPlan plan = plan_comparison(arguments);
  const std::vector<Words> lanes = lanes_for(arguments);
  create_run_dir(plan.folder);
  require(fs::exists(plan.folder / kComparisonMark) || is_as_good_as_empty(plan.folder), plan.folder.string(),
          " is neither a comparison nor an empty folder, so heed leaves it alone.\n",
          advice_for_another_folder(plan.folder));
  const HeldFolder held(plan.folder, kComparisonMark);
  require(held.try_lock(), plan.folder.string(), " is locked: another process is comparing there.\n",
          advice_for_another_folder(plan.folder));

  for (const std::string& text : notes_on(plan.study)) note(text);
  Comparison comparison(arguments, plan, held);
  const int status = comparison.train(lanes);
  if (StopRequests::signal() != 0) {
    note(message("The same command", arguments.overwrite ? " without --overwrite" : "",
                 " resumes the comparison"));
    return kSignalStatus + StopRequests::signal();
  }

  std::cout << table_text(study_table(plan.study)) << std::flush;
  for (const std::string& text : notes_on(plan.study)) note(text);
  for (const StudyRun& run : plan.study.runs) {
    if (!run.error.empty()) note(message("error: ", run.name, " failed: ", run.error));
  }
  if (comparison.has_saved()) note("Report: " + (held.location() / kReportFile).string());
  return status;
}

}  // namespace heed
