// The commands. They write results to std::cout and all else through core/log.h, throw on
// a fault, and return the exit status. docs/commands.md describes them.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "core/process.h"

namespace heed {

struct Arguments {
  std::vector<std::string> words;  // all that were given
  std::string target;              // CONFIG or RUN
  std::string input;
  std::vector<std::string> overrides;
  std::vector<std::string> passed_on;  // by `compare`, to each of its runs
  bool overwrite = false;
  bool profile = false;
  int64_t stop_after = std::numeric_limits<int64_t>::max();
  std::optional<std::string> gpus, devices;
  std::optional<std::string> split;
  std::optional<std::string> output;
  std::optional<int64_t> rewind;
  std::vector<std::string> runs;  // of `report`
  std::vector<std::string> best_over;
  bool equal_parameters = false;
  bool parallel = false;
};

int train_command(const Arguments& arguments);
int check_command(const Arguments& arguments);
int eval_command(const Arguments& arguments);
int predict_command(const Arguments& arguments);
int compare_command(const Arguments& arguments);
int report_command(const Arguments& arguments);
int export_command(const Arguments& arguments);

struct Ending {
  int status = 0;     // as a shell gives it
  std::string error;  // why it failed, if it did
};

// Runs the command that `words`, the program's arguments, ask for. It prints a fault instead of throwing it.
Ending run_to_the_end(std::vector<std::string> words);

// All of `train`, for a main() that may first register its own kinds of attention, optimizers and tasks.
int run_program(int argc, char** argv);

}  // namespace heed
