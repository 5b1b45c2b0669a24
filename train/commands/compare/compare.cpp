#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <iostream>
#include <set>
#include <utility>

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/error.h"
#include "core/log.h"
#include "core/process.h"
#include "data/files/child_process.h"
#include "data/files/find.h"
#include "data/files/json.h"
#include "data/files/mapped_file.h"
#include "train/commands/commands.h"
#include "train/commands/compare/compare.h"
#include "train/ranks/placement.h"
#include "train/run/folder.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

constexpr int kPollMilliseconds = 20;

int be_child(const std::vector<std::string>& words, int error_pipe) {
  dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
  constexpr int kErrorPipe = STDERR_FILENO + 1;
  dup3(error_pipe, kErrorPipe, O_CLOEXEC);
  closefrom(kErrorPipe + 1);  // the parent's locks must end with the parent
  const Ending ending = run_to_the_end(words);
  // No more than a pipe holds, as it is read only afterwards.
  [[maybe_unused]] const ssize_t written =
      write(kErrorPipe, ending.error.data(), std::min<size_t>(ending.error.size(), PIPE_BUF));
  return ending.status;
}

// Runs a command line in a process of its own, so that a crash or a GPU's lasting error ends only that one.
// Its standard output is dropped, a request to stop is passed on, and it dies with this process, which must
// not have used the GPU. `meanwhile` is called every few milliseconds.
Ending run_in_child(const std::vector<std::string>& words, const std::function<void()>& meanwhile) {
  std::array<int, 2> error_pipe{};
  if (pipe2(error_pipe.data(), O_CLOEXEC | O_NONBLOCK) != 0)
    throw Error(message("cannot start a process: ", std::strerror(errno)));
  const pid_t child = start_fork("a process", [&] { return be_child(words, error_pipe[1]); });
  close(error_pipe[1]);

  const StopRequests stop_requests;
  int state = 0;
  signal(SIGCHLD, SIG_DFL);  // if it is ignored, as a launcher may leave it, the child's status is lost
  for (bool passed_on = false; waitpid(child, &state, WNOHANG) == 0; poll(nullptr, 0, kPollMilliseconds)) {
    if (StopRequests::signal() != 0 && !std::exchange(passed_on, true)) kill(child, StopRequests::signal());
    meanwhile();
  }
  const std::string error = drain_pipe(error_pipe[0]);

  if (WIFSIGNALED(state)) {
    return {kSignalStatus + WTERMSIG(state),
            message("it was ended by a signal: ", strsignal(WTERMSIG(state)))};
  }
  const int status = WEXITSTATUS(state);
  return {status, error.empty() && status != 0 ? message("it exited with status ", status) : error};
}

fs::file_time_type last_change(const fs::path& file) {
  std::error_code absent;
  return fs::last_write_time(file, absent);
}

// Trains, resumes, or only finds finished. The comparison's report follows the run's.
int train_variant(const Arguments& arguments, Comparison& comparison, VariantResult& run) {
  std::vector<std::string> words = {fs::absolute(arguments.target)};
  words.insert(words.end(), run.variant.overrides.begin(), run.variant.overrides.end());
  words.insert(words.end(), arguments.passed_on.begin(), arguments.passed_on.end());
  // The comparison's folder may be moved at any time.
  const auto folder = [&] { return comparison.folder_of(run); };
  words.push_back("run.dir=" + folder().string());
  const fs::path mark = folder() / kOverwriteMark;
  if (is_there(mark)) words.emplace_back("--overwrite");
  if (is_there(mark) && !arguments.overwrite)
    note("An earlier --overwrite did not reach it, so it starts anew");
  fs::file_time_type seen = last_change(folder() / kReportFile);
  bool has_warned = false;
  const Ending ending = run_in_child(words, [&] {
    try {
      const fs::file_time_type now = last_change(folder() / kReportFile);
      if (now <= seen) return;
      seen = now;
      run.history.read(folder());
      comparison.save();
    } catch (const std::exception& error) {
      if (!std::exchange(has_warned, true))
        warn(message("the comparison's results are not up to date: ", error.what()));
    }
  });

  run.history = {};
  if (ending.status != kRefused) run.history.read(folder());  // which may else hold another run
  if (ending.status == 0 && fs::exists(folder() / kSummaryFile)) {
    run.summary = stored_json(MappedFile::open(folder() / kSummaryFile).bytes());
  } else if (StopRequests::signal() == 0) {
    run.error = ending.error;
  }
  return ending.status;
}

}  // namespace

int compare_command(const Arguments& arguments) {
  const ComparisonPlan plan = plan_comparison(arguments.target, arguments.overrides);
  create_run_dir(plan.folder);
  require(fs::exists(plan.folder / kComparisonMark) ||
              (is_as_good_as_empty(plan.folder) && !holds_run(plan.folder)),
          plan.folder.string(), " is neither a comparison nor an empty folder, so heed leaves it alone.\n",
          advice_for_another_folder(plan.folder));
  const HeldFolder held(plan.folder, kComparisonMark);
  require(held.try_lock(), plan.folder.string(), " is locked: another process is comparing there.\n",
          advice_for_another_folder(plan.folder));

  int status = 0;
  Comparison comparison = {plan.key, held};
  for (const Variant& variant : plan.variants) {
    comparison.runs.push_back({.variant = variant, .error = variant.fault});
    if (variant.fault.empty()) continue;
    warn(message(variant.name, " is left out: ", variant.fault));
    status = kRefused;
  }
  const auto has_finished = [&](const VariantResult* run) {
    const fs::path folder = comparison.folder_of(*run);
    return is_there(folder / kSummaryFile) && !is_there(folder / kOverwriteMark);
  };
  std::vector<VariantResult*> queue;
  std::set<VariantResult*> newly_marked;
  for (VariantResult& run : comparison.runs) {
    if (!run.error.empty()) continue;
    queue.push_back(&run);
    // A run is removed only when its successor is sure to start, which may be after an interruption.
    const fs::path folder = comparison.folder_of(run);
    if (arguments.overwrite && !is_restart() && is_there(folder) && holds_run(folder) &&
        !is_there(folder / kOverwriteMark)) {
      OutputFile(folder / kOverwriteMark).sync();
      newly_marked.insert(&run);
    }
  }

  // Earlier results are replaced only when the finished runs are in again, and not by refusals alone.
  std::ranges::stable_partition(queue, has_finished);
  bool may_save = !fs::exists(plan.folder / kComparisonFile);
  if (may_save) comparison.save();
  for (size_t i = 0; i < queue.size() && StopRequests::signal() == 0; ++i) {
    note(message("Run ", i + 1, " of ", queue.size(), ": ", queue[i]->variant.name));
    const int ended = train_variant(arguments, comparison, *queue[i]);
    if (ended == kRefused && newly_marked.contains(queue[i]))
      fs::remove(comparison.folder_of(*queue[i]) / kOverwriteMark);
    if (ended != 0 && StopRequests::signal() != 0 && has_finished(queue[i])) break;  // it is not in again
    if (ended != 0) status = ended == kRefused && status != kFailed ? kRefused : kFailed;
    may_save |= ended != kRefused;
    if (may_save && (i + 1 == queue.size() || !has_finished(queue[i + 1]))) comparison.save();
  }
  if (StopRequests::signal() != 0) {
    note(message("The same command", arguments.overwrite ? " without --overwrite" : "",
                 " resumes the comparison"));
    return kSignalStatus + StopRequests::signal();
  }

  std::cout << table_text(comparison.table()) << std::flush;
  for (const VariantResult& run : comparison.runs) {
    if (!run.error.empty()) note(message("error: ", run.variant.name, " failed: ", run.error));
  }
  if (may_save) note("Report: " + (held.location() / kReportFile).string());
  return status;
}

}  // namespace heed
