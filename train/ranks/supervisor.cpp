#include "train/ranks/placement.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <random>

#include "core/error.h"
#include "core/log.h"
#include "core/process.h"
#include "data/files/child_process.h"
#include "train/ranks/socket.h"

namespace heed {
namespace {

constexpr unsigned kSecondsToFollow = 3;  // for the others to exit by themselves once a rank has failed

// Any thread may get a signal, libraries' included, so the handler passes it to the main one through a pipe.
std::array<int, 2> signal_pipe;

void on_signal(int number, siginfo_t* info, void* /*context*/) {
  // A terminal sends its Ctrl-C to the ranks as well.
  if (number == SIGINT && info->si_code == SI_KERNEL) return;
  const int saved = errno;
  [[maybe_unused]] const ssize_t written = write(signal_pipe[1], &number, sizeof(number));
  errno = saved;
}

void catch_signals() {
  if (pipe2(signal_pipe.data(), O_CLOEXEC) != 0)
    throw Error(message("cannot make a pipe: ", std::strerror(errno)));
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int number : kStopSignals) sigaction(number, &action, nullptr);
  for (const int number : {SIGCHLD, SIGALRM}) sigaction(number, &action, nullptr);
}

}  // namespace

int supervise(int ranks, const std::vector<std::string>& words) {
  const Socket port = Socket::reserve();
  std::random_device random;
  setenv("HEED_RANKS", std::to_string(ranks).c_str(), 1);
  setenv("HEED_RENDEZVOUS", message(kLoopback, ':', port.port()).c_str(), 1);
  setenv("HEED_JOB", message(random(), '-', random(), '-', random()).c_str(), 1);
  catch_signals();
  std::map<pid_t, int> running;
  std::vector<std::string> command = words;
  command.insert(command.begin(), std::filesystem::read_symlink("/proc/self/exe"));
  for (int rank = 0; rank < ranks; ++rank) {
    setenv("HEED_RANK", std::to_string(rank).c_str(), 1);
    running[start_program(message("rank ", rank), command)] = rank;
  }

  int highest = 0;
  for (int number = 0; !running.empty() && read(signal_pipe[0], &number, sizeof(number)) > 0;) {
    if (number != SIGCHLD) {
      for (const auto& [id, rank] : running) kill(id, number == SIGALRM ? SIGKILL : number);
    }
    std::erase_if(running, [&](const auto& process) {
      int outcome = 0;
      if (waitpid(process.first, &outcome, WNOHANG) == 0) return false;
      if (WIFSIGNALED(outcome))
        note(message("error: rank ", process.second, " was ended by signal ", WTERMSIG(outcome), " (",
                     strsignal(WTERMSIG(outcome)), ")"));
      const int status = WIFEXITED(outcome) ? WEXITSTATUS(outcome) : kFailed;
      if (status != 0 && highest == 0) alarm(kSecondsToFollow);
      highest = std::max(highest, status);
      return true;
    });
  }
  return highest;
}

}  // namespace heed
