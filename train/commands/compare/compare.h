// `train compare`: its plan of a run for each combination of values and each seed.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

#include "train/commands/commands.h"
#include "train/report/study.h"

namespace heed {

inline constexpr const char* kComparisonFile = "compare.json";

struct ComparisonPlan {
  std::filesystem::path folder;
  // Its runs are named after their folders, and go seed by seed, so that an interrupted comparison has tried
  // every value. One whose config is refused has that as its error.
  Study study;
  std::vector<std::vector<std::string>> overrides;  // of each run
};

// Cuts at the commas that are outside brackets and quotes.
std::vector<std::string> split_values(const std::string& text);

// Such as optimizer.lr for lr.
std::string full_name_of(const std::string& key);

// Refuses if no run has a valid config.
ComparisonPlan plan_comparison(const Arguments& arguments);

// Gives each run the model.mlp_width at which it has as many parameters as the first, and notes each change.
void equalize_parameters(const std::filesystem::path& config, ComparisonPlan& plan);

// child.cpp forks processes, which die with this one. A comparison's own process must use neither a GPU nor
// threads, because a fork could not use them afterwards.

// Runs a command line, so that a crash or a GPU's lasting error ends only that one. Its standard output is
// dropped, and a request to stop is passed on.
class RunProcess {
 public:
  // With a label, each line of its messages starts with that.
  RunProcess(const std::vector<std::string>& words, std::string label);

  // To be called every few milliseconds, until it gives a result.
  std::optional<Ending> poll();

 private:
  void pass_on_messages();

  std::string label_, unfinished_line_;
  int errors_, messages_ = -1;  // pipes
  pid_t id_;
  bool is_asked_to_stop_ = false;
};

// Waits for the result, and throws what `work` throws. Its messages are dropped.
nlohmann::json ask_child(const std::function<nlohmann::json()>& work);

}  // namespace heed
