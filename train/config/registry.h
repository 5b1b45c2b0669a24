// What a config needs to know of a task and of an optimizer. Only `name` and `make` must be given.
#pragma once

#include <memory>

#include "layers/keys.h"
#include "train/config/config.h"

namespace heed {

class Optimizer;
class Task;
struct TaskRequest;

// Starts a message with where the first of these keys was set, as "run.yaml:3: ".
using Origin = std::function<std::string(std::initializer_list<const char*> keys)>;

struct TaskKind {
  static constexpr const char* kNoun = "task";

  std::string name;
  std::function<std::unique_ptr<Task>(const Config&, const TaskRequest&)> make;
  std::function<config::Keys(Config&)> own_keys;               // they are read last
  std::function<void(Config&)> set_defaults;                   // runs before any key is read
  std::function<void(const Config&, const Origin& at)> check;  // refuses keys that disagree
  bool causal = false;                                         // the default of model.attention.causal
  bool reads_files = true;  // if not, it makes its own examples and takes no data.path
};

struct OptimizerKind {
  static constexpr const char* kNoun = "optimizer";

  std::string name;
  std::function<std::unique_ptr<Optimizer>(const Config&)> make;
  std::function<config::Keys(Config&)> own_keys;
  std::function<void(Config&)> set_defaults;  // runs after the task's
};

template <>
std::vector<TaskKind> builtin_kinds();
template <>
std::vector<OptimizerKind> builtin_kinds();

inline void register_task(TaskKind kind) { Registry<TaskKind>::add(std::move(kind)); }
inline void register_optimizer(OptimizerKind kind) { Registry<OptimizerKind>::add(std::move(kind)); }

}  // namespace heed
