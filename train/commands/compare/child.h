// Work in a process of its own, which dies with this one. A comparison's own process must use neither a GPU
// nor threads, as a fork has no use of them afterwards.
#pragma once

#include <sys/types.h>

#include <functional>
#include <nlohmann/json_fwd.hpp>

#include "train/commands/commands.h"

namespace heed {

// Runs a command line, so that a crash or a GPU's lasting error ends only that one. Its standard output is
// dropped, and a request to stop is passed on.
class Child {
 public:
  // With a label, each line of its messages starts with that.
  Child(const std::vector<std::string>& words, std::string label);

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
