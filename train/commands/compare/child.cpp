#include "train/commands/compare/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <csignal>
#include <cstring>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/process.h"

namespace heed {
namespace {

constexpr int kPollMilliseconds = 20;

[[noreturn]] void be_child(const std::vector<std::string>& words, pid_t parent, int error_pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
  constexpr int kErrorPipe = STDERR_FILENO + 1;
  dup3(error_pipe, kErrorPipe, O_CLOEXEC);
  closefrom(kErrorPipe + 1);  // the parent's locks must end with the parent
  const Ending ending = run_to_the_end(words);
  // No more than a pipe holds, as it is read only afterwards.
  [[maybe_unused]] const ssize_t written =
      write(kErrorPipe, ending.error.data(), std::min<size_t>(ending.error.size(), PIPE_BUF));
  _exit(ending.status);
}

}  // namespace

Ending run_in_child(const std::vector<std::string>& words, const std::function<void()>& meanwhile) {
  std::array<int, 2> error_pipe{};
  const pid_t parent = getpid();
  const pid_t child = pipe2(error_pipe.data(), O_CLOEXEC | O_NONBLOCK) == 0 ? fork() : -1;
  if (child < 0) throw Error(message("cannot start a process: ", std::generic_category().message(errno)));
  if (child == 0) be_child(words, parent, error_pipe[1]);

  const StopRequests stop_requests;
  int state = 0;
  signal(SIGCHLD, SIG_DFL);  // if it is ignored, as a launcher may leave it, the child's status is lost
  for (bool passed_on = false; waitpid(child, &state, WNOHANG) == 0; poll(nullptr, 0, kPollMilliseconds)) {
    if (StopRequests::signal() != 0 && !std::exchange(passed_on, true)) kill(child, StopRequests::signal());
    meanwhile();
  }
  std::string error(PIPE_BUF, '\0');
  error.resize(std::max<ssize_t>(read(error_pipe[0], error.data(), error.size()), 0));
  for (const int end : error_pipe) close(end);

  if (WIFSIGNALED(state)) {
    return {kSignalStatus + WTERMSIG(state),
            message("it was ended by a signal: ", strsignal(WTERMSIG(state)))};
  }
  const int status = WEXITSTATUS(state);
  return {status, error.empty() && status != 0 ? message("it exited with status ", status) : error};
}

}  // namespace heed
