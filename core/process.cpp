#include "core/process.h"

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <ctime>

namespace heed {
namespace {

// `timeout` and job launchers signal both a process and its group. That is one request, not two.
constexpr int64_t kEchoMilliseconds = 200;

std::atomic<bool> deferring = false;
std::atomic<bool> pipe_closed = false;
std::atomic<int> first_signal = 0;
std::atomic<int64_t> first_signal_time = 0;

void on_stop(int number) {
  if (!deferring) _exit(kSignalStatus + number);
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  int64_t first = 0;
  if (first_signal_time.compare_exchange_strong(first, now)) {
    first_signal = number;
  } else if (now - first > kEchoMilliseconds && number != SIGHUP) {  // A lost terminal sends several.
    _exit(kSignalStatus + number);
  }
}

void install(int number, void (*handler)(int)) {
  struct sigaction action = {};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, nullptr);
}

}  // namespace

std::vector<int> stop_signals() {
  std::vector<int> numbers = {SIGINT, SIGTERM, SIGUSR1};
  struct sigaction on_hangup = {};
  sigaction(SIGHUP, nullptr, &on_hangup);
  if (on_hangup.sa_handler != SIG_IGN) numbers.push_back(SIGHUP);
  return numbers;
}

void handle_signals() {
  for (const int number : stop_signals()) install(number, on_stop);
  install(SIGPIPE, [](int) { pipe_closed = true; });
  install(SIGXFSZ, SIG_IGN);
}

bool wrote_to_closed_pipe() { return pipe_closed; }

StopRequests::StopRequests() { deferring = true; }
StopRequests::~StopRequests() { deferring = false; }
int StopRequests::signal() { return first_signal; }

}  // namespace heed
