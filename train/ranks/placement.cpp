#include "train/ranks/placement.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <sstream>

#include "core/error.h"
#include "core/log.h"
#include "core/portable.h"
#include "core/process.h"
#include "core/text.h"
#include "data/files/child_process.h"
#include "data/files/output_file.h"
#include "train/ranks/socket.h"

namespace heed {
namespace {

constexpr int kLastPort = 65535;
// Ports that follow from a job's name lie below those that Linux gives to outgoing connections.
constexpr int kFirstJobPort = 20000;
constexpr int kJobPorts = 10000;

enum class Program : uint8_t { heed, torchrun, mpirun, srun };

// The names of a launcher's variables.
struct Launcher {
  Program program;
  const char *rank, *size, *local_rank, *local_size;
  std::array<const char*, 2> job;
};

// Innermost first, as torchrun and mpirun often run under srun. A batch script has SLURM_PROCID and
// SLURM_NTASKS too, but only srun sets the step's variables.
constexpr std::array<Launcher, 5> kLaunchers = {{
    {Program::heed, "HEED_RANK", "HEED_RANKS", "HEED_RANK", "HEED_RANKS", {"", ""}},
    {Program::torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"TORCHELASTIC_RUN_ID", ""}},
    {Program::mpirun,
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", ""}},
    {Program::mpirun, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"SLURM_JOB_ID", ""}},
    {Program::srun,
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_LOCALID",
     "",
     {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}};

int number_in(const Environment& environment, const char* name, int least, int most) {
  const std::string text = environment(name);
  const std::optional<int> number = whole_number(text, least, most);
  require(number.has_value(), name, " is '", text, "', but must be a whole number from ", least, " to ",
          most);
  return *number;
}

void find_meeting_place(Placement& place, Program program, bool knows_local_size,
                        const Environment& environment) {
  if (const std::string given = environment("HEED_RENDEZVOUS"); !given.empty()) {
    const size_t colon = given.rfind(':');
    const std::optional<int> port = whole_number(given.substr(colon + 1), 1, kLastPort);
    require(colon != std::string::npos && colon > 0 && port, "HEED_RENDEZVOUS is '", given,
            "', but must be HOST:PORT, such as node1:29501");
    place.host = given.substr(0, colon);
    std::erase_if(place.host, [](char c) { return c == '[' || c == ']'; });  // as in [fd00::1]:29501
    place.port = *port;
  } else {
    place.host = program == Program::srun ? first_node(environment("SLURM_STEP_NODELIST"))
                                          : environment("MASTER_ADDR");
    if (place.host.empty()) place.host = first_node(environment("SLURM_JOB_NODELIST"));
    // torchrun's own store holds MASTER_PORT.
    place.port = program == Program::torchrun && !environment("MASTER_PORT").empty()
                     ? number_in(environment, "MASTER_PORT", 1, kLastPort - 1) + 1
                     : kFirstJobPort + static_cast<int>(checksum(place.job) % kJobPorts);
  }
  if (place.local_size == place.size || place.host == "localhost" || place.host == "::1" ||
      place.host.starts_with("127.")) {
    place.host = kLoopback;
  }
  // The first node's own ranks may know it as localhost, while the others come from outside.
  place.spans_nodes = place.host != kLoopback || (knows_local_size && place.local_size < place.size);
  require(
      !place.host.empty(), "the ranks span several nodes, and nothing says where rank 0 is.\n",
      "Give them all HEED_RENDEZVOUS=HOST:PORT, with its node and a free port (mpirun takes it after -x)");
}

// Such a shell has a terminal, which the tasks of an srun that is typed there lack. And unlike a script, it
// gives each command a process group of its own.
bool is_interactive_shell(const std::string& process) {
  std::string status;
  if (!process.empty()) std::getline(std::ifstream("/proc/" + process + "/stat"), status);
  std::istringstream after_name(status.substr(status.rfind(')') + 1));
  char state = 0;
  int parent = 0, group = 0, session = 0, terminal = 0;
  if (after_name >> state >> parent >> group >> session >> terminal)
    return terminal != 0 && group != getpgrp();
  return std::ifstream("/dev/tty").is_open();  // a container may hide the process
}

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
  signal_pipe = make_pipe("the ranks");
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int number : stop_signals()) sigaction(number, &action, nullptr);
  for (const int number : {SIGCHLD, SIGALRM}) sigaction(number, &action, nullptr);
}

}  // namespace

std::string process_environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Placement find_placement(const Environment& environment) {
  const auto has = [&](const char* name) { return !environment(name).empty(); };
  const auto* launcher = std::ranges::find_if(kLaunchers, [&](const Launcher& names) {
    // Of the tasks of `srun --pty bash`, only one has a user who types commands.
    const bool is_alone = names.program == Program::srun && has("SLURM_PTY_PORT") &&
                          is_interactive_shell(environment("SLURM_TASK_PID"));
    return has(names.rank) && has(names.size) && has(names.local_rank) && !is_alone;
  });
  if (launcher == kLaunchers.end()) return {};
  Placement place = {.size = number_in(environment, launcher->size, 1, kMostRanks)};
  if (place.size == 1) return place;

  place.rank = number_in(environment, launcher->rank, 0, place.size - 1);
  place.local_rank = number_in(environment, launcher->local_rank, 0, place.size - 1);
  const bool counts_nodes = launcher->program == Program::srun && has("SLURM_STEP_NUM_NODES");
  if (has(launcher->local_size)) {
    place.local_size = number_in(environment, launcher->local_size, 1, place.size);
  } else if (counts_nodes) {
    place.local_size =
        static_cast<int>(ceil_div(place.size, number_in(environment, "SLURM_STEP_NUM_NODES", 1, place.size)));
  }
  place.job = has("HEED_JOB") ? environment("HEED_JOB")
                              : environment(launcher->job[0]) + '.' + environment(launcher->job[1]);
  place.is_supervised = launcher->program == Program::heed;
  place.is_under_srun = has("SLURM_STEP_ID");
  find_meeting_place(place, launcher->program, has(launcher->local_size) || counts_nodes, environment);
  return place;
}

bool is_restart(const Environment& environment) {
  return whole_number(environment("TORCHELASTIC_RESTART_COUNT"), 1, INT32_MAX) ||
         whole_number(environment("SLURM_RESTART_COUNT"), 1, INT32_MAX);
}

std::map<std::string, std::string> nccl_defaults(const Placement& place, bool deterministic,
                                                 const std::string& files) {
  // NCCL then connects and takes its memory at once: under the timeout, and before the memory is planned.
  std::map<std::string, std::string> defaults = {{"NCCL_RUNTIME_CONNECT", "0"}};
  if (!place.spans_nodes) defaults["NCCL_SOCKET_IFNAME"] = "=lo";
  if (deterministic) defaults["NCCL_ALGO"] = "Ring";  // whose order of additions is fixed
  // The files hold NAME=VALUE lines, and a variable in the environment would win over them.
  std::istringstream lines(files);
  for (std::string line; std::getline(lines, line);) defaults.erase(line.substr(0, line.find('=')));
  return defaults;
}

// NCCL's tracker has the cause under number 1066: a rank must be able to open its neighbours' GPUs.
std::string advice_for_nccl(const Placement& place, int visible_gpus) {
  if (!place.is_under_srun || place.local_size == 1 || visible_gpus != 1) return "";
  return "\nEach task sees only its own GPU. If SLURM confines devices, NCCL cannot reach the others: give "
         "srun --gres-flags=allow-task-sharing, or --gpus-per-node in place of --gpus-per-task";
}

std::string first_node(std::string_view list) {
  const size_t stop = list.find_first_of("[,");
  std::string name(list.substr(0, stop));
  if (stop == std::string_view::npos || list[stop] == ',') return name;
  name += list.substr(stop + 1, list.find_first_of("-,]", stop) - stop - 1);
  const size_t close = list.find(']', stop);
  return close == std::string_view::npos ? name : name + first_node(list.substr(close + 1));
}

std::optional<int> whole_number(std::string_view text, int least, int most) {
  const std::optional<int> number = spelled_number<int>(text);
  return number && *number >= least && *number <= most ? number : std::nullopt;
}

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
