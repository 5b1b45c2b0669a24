// How ranks start: which one a process is and where they meet, from the variables that launchers set.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace heed {

inline constexpr const char* kLoopback = "127.0.0.1";
inline constexpr int kMostRanks = 4096;

struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // on this node
  int local_size = 1;
  std::string job;               // the same on all ranks of a launch, and on no others
  std::string host = kLoopback;  // rank 0's
  int port = 0;
  bool is_supervised = false;  // started by heed itself, so all ranks write to one stream
  bool spans_nodes = false;
  bool is_under_srun = false;
};

// A variable's value, or "" if it is unset.
using Environment = std::function<std::string(const char* name)>;
std::string process_environment(const char* name);

Placement find_placement(const Environment& environment = process_environment);

// Whether torchrun or SLURM has started the same command again, after a failure or a requeue.
bool is_restart(const Environment& environment = process_environment);

// heed's defaults for NCCL's variables, less those that the user has set. `files` is the text of NCCL's own.
std::map<std::string, std::string> nccl_defaults(const Placement& place, bool deterministic,
                                                 const std::string& files);
// What ends the message of NCCL's failure on a rank that sees so many GPUs.
std::string advice_for_nccl(const Placement& place, int visible_gpus);

// The first name in one of SLURM's node lists: "gpu[03-05,09],big1" gives "gpu03".
std::string first_node(std::string_view list);

// The number that all of `text` spells in decimal, if it lies from `least` to `most`.
std::optional<int> whole_number(std::string_view text, int least, int most);

// Runs this program with `words` once for each rank, passes signals on, and returns the highest exit status.
// No rank outlives it, and none outlives a failed one by more than a few seconds.
int supervise(int ranks, const std::vector<std::string>& words);

}  // namespace heed
