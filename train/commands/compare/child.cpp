#include "train/commands/compare/compare.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <utility>

#include "core/log.h"
#include "data/files/child_process.h"
#include "data/files/json.h"

namespace heed {
namespace {

// Forks, and sends what `body` leaves in its argument down the pipe.
pid_t fork_with_answer(int pipe, const std::function<int(std::string&)>& body) {
  signal(SIGCHLD, SIG_DFL);  // if it is ignored, as a launcher may leave it, the child's status is lost
  const pid_t child = start_fork("a process", [&] {
    { const StopRequests ends_the_parents; }
    std::string answer;
    constexpr int kAnswerPipe = STDERR_FILENO + 1;
    if (pipe != kAnswerPipe) dup3(pipe, kAnswerPipe, O_CLOEXEC);
    const int status = body(answer);
    FILE* out = fdopen(kAnswerPipe, "w");
    std::fwrite(answer.data(), 1, answer.size(), out);
    std::fclose(out);
    return status;
  });
  close(pipe);
  return child;
}

Ending ending_of(int state, const std::string& error) {
  if (WIFSIGNALED(state))
    return {kSignalStatus + WTERMSIG(state),
            message("it was ended by a signal: ", strsignal(WTERMSIG(state)))};
  const int status = WEXITSTATUS(state);
  return {status, error.empty() && status != 0 ? message("it exited with status ", status) : error};
}

}  // namespace

RunProcess::RunProcess(const std::vector<std::string>& words, std::string label) : label_(std::move(label)) {
  const std::array errors = make_pipe("a process"), messages = make_pipe("a process");
  for (const int end : {errors[0], messages[0]}) fcntl(end, F_SETFL, O_NONBLOCK);
  id_ = fork_with_answer(errors[1], [&](std::string& answer) {
    dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
    if (!label_.empty()) dup2(messages[1], STDERR_FILENO);
    closefrom(STDERR_FILENO + 2);  // the parent's locks must end with the parent
    const Ending ending = run_to_the_end(words);
    answer = ending.error.substr(0, PIPE_BUF);  // No more than a pipe holds, as it is read only afterwards.
    return ending.status;
  });
  close(messages[1]);
  errors_ = errors[0];
  messages_ = messages[0];
}

void RunProcess::pass_on_messages() {
  unfinished_line_ += drain_pipe(dup(messages_));
  size_t begin = 0;
  for (size_t end = 0; (end = unfinished_line_.find('\n', begin)) != std::string::npos; begin = end + 1)
    note(message('[', label_, "] ", std::string_view(unfinished_line_).substr(begin, end - begin)));
  unfinished_line_.erase(0, begin);
}

std::optional<Ending> RunProcess::poll() {
  int state = 0;
  const bool has_ended = waitpid(id_, &state, WNOHANG) != 0;
  pass_on_messages();
  if (has_ended) {
    close(messages_);
    return ending_of(state, drain_pipe(errors_));
  }
  if (StopRequests::signal() != 0 && !std::exchange(is_asked_to_stop_, true))
    kill(id_, StopRequests::signal());
  return std::nullopt;
}

nlohmann::json ask_child(const std::function<nlohmann::json()>& work) {
  const std::array ends = make_pipe("a process");
  const pid_t child = fork_with_answer(ends[1], [&](std::string& answer) {
    mute_messages(true);
    try {
      answer = json_text(work());
      return 0;
    } catch (const std::exception& error) {
      answer = error.what();
      return dynamic_cast<const InputError*>(&error) != nullptr ? kRefused : kFailed;
    }
  });
  const std::string answer = drain_pipe(ends[0]);
  int state = 0;
  waitpid(child, &state, 0);
  const Ending ending = ending_of(state, answer);
  require(ending.status != kRefused, ending.error);
  if (ending.status != 0) throw Error(ending.error);
  return nlohmann::json::parse(answer);
}

}  // namespace heed
