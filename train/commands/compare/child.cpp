#include "train/commands/compare/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/process.h"
#include "data/files/child_process.h"

namespace heed {
namespace {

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

}  // namespace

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

}  // namespace heed
