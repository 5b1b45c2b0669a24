// How this process ends: its exit statuses, and the signals that stop it.
#pragma once

#include <csignal>
#include <vector>

namespace heed {

inline constexpr int kFailed = 1;
inline constexpr int kRefused = 2;         // a wrong config, file or argument
inline constexpr int kSignalStatus = 128;  // a process that signal N stops exits with this plus N

// SIGINT, SIGTERM and SIGUSR1, and SIGHUP unless it is ignored, as under nohup.
std::vector<int> stop_signals();

// From now on the stop signals end the process with that status, and a write to a closed pipe or past the
// file size limit fails like any other instead of killing it.
void handle_signals();
bool wrote_to_closed_pipe();

// While one lives, the first stop signal is only recorded. A second one, other than SIGHUP, still ends
// the process.
class StopRequests {
 public:
  StopRequests();
  ~StopRequests();
  StopRequests(const StopRequests&) = delete;
  StopRequests& operator=(const StopRequests&) = delete;

  static int signal();  // 0 until one arrives
};

}  // namespace heed
