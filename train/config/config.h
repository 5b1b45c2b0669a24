// A run's settings, with every default filled in, and the registries of the tasks and optimizers that add to
// them. docs/configuration.md explains each key.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "layers/keys.h"
#include "layers/options.h"

namespace heed {

enum class DeviceChoice : uint8_t { automatic, cpu, cuda };
enum class Precision : uint8_t { automatic, fp32, tf32, bf16, fp16, fp8 };
enum class Schedule : uint8_t { cosine, linear, constant, wsd };

inline constexpr const char* kClassicRecipe = "classic";  // which changes no default

// The first in each registry.
std::string default_task();
std::string default_optimizer();

struct RunConfig {
  std::string dir;
  uint64_t seed = 0;
  DeviceChoice device = DeviceChoice::automatic;
  Precision precision = Precision::automatic;
  bool deterministic = false;
  std::optional<int64_t> memory;  // bytes on the device; empty: all that are free
  bool tensorboard = false;
};

// A held-out split: a share of data.path, or files of its own, or nothing.
struct HeldOut {
  double fraction = 0;
  std::vector<std::string> paths;

  bool is_set() const { return fraction > 0 || !paths.empty(); }
};

struct DataConfig {
  std::vector<std::string> paths;  // absolute: files, folders or globs
  std::string download;            // a command that fetches them; printed when they are missing, never run
  HeldOut validation = {.fraction = 0.1};
  HeldOut test;
  int64_t workers = 4;
  int64_t rules = kDataRules;
};

// Multiples of the learning rate, by a parameter's role.
struct Rates {
  double matrix = 1, embedding = 1, output = 1, vector = 1;
};

struct OptimizerConfig {
  std::string name = default_optimizer();
  double lr = 1e-3;
  double min_lr = 1e-4;
  int64_t warmup = 100;
  Schedule schedule = Schedule::cosine;
  double weight_decay = 0.1;
  double clip = 1;  // 0: no clipping
  bool shard = false;
  double decay_share = 0.2;  // of wsd's steps after the warm-up
  Rates rates;
  std::optional<double> ema;
};

struct TrainConfig {
  int64_t steps = 1000;  // follows from `epochs` or `total_tokens`, if set, once the data has been read
  std::optional<double> epochs;
  int64_t batch = 16;
  std::optional<int64_t> micro_batch;  // empty: as many as fit
  int64_t pieces = 1;                  // see Pass; it has no key, as the memory plan finds it
  int64_t validate_every = 250;
  int64_t checkpoint_every = 250;
  int64_t log_every = 10;
  std::optional<int64_t> patience;
  std::optional<int64_t> keep;          // earlier checkpoints; empty: auto
  std::optional<int64_t> total_tokens;  // a task that has tokens declares its key, and completes `steps`
  // Patterns of parameters' names. model.lora spares the last, which by default are what model.from lacks.
  std::optional<std::vector<std::string>> freeze, unfreeze, fresh;
};

struct Config {
  std::string task = default_task();
  RunConfig run;
  DataConfig data;
  TransformerOptions model;
  OptimizerConfig optimizer;
  TrainConfig train;
  std::string from;  // model.from: an absolute path, or empty
  OwnOptions own;    // the task's and the optimizer's
  std::string recipe = kClassicRecipe;
  std::vector<std::string> set_by_recipe;  // the keys' full names
};

// What a config needs to know of a task and of an optimizer. Only `name` and `make` must be given.
class Optimizer;
class Task;
struct TaskRequest;

// Starts a message with where the first of these keys was set, as "run.yaml:3: ".
using Origin = std::function<std::string(std::initializer_list<const char*> keys)>;

// Other defaults, as YAML by the key's full name. A recipe is called twice. The second call gets the config
// that the first one's defaults gave, so a default may follow from other keys. A default for a key that the
// config does not take is ignored.
using RecipeDefaults = std::map<std::string, std::string>;
using Recipe = std::function<RecipeDefaults(const Config&)>;

struct TaskKind {
  static constexpr const char* kNoun = "task";

  std::string name;
  std::function<std::unique_ptr<Task>(const Config&, const TaskRequest&)> make;
  std::function<config::Keys(Config&)> own_keys;               // they are read last
  std::function<void(Config&)> set_defaults;                   // runs before any key is read
  std::function<void(const Config&, const Origin& at)> check;  // refuses keys that disagree
  bool causal = false;                                         // the default of model.attention.causal
  bool reads_files = true;                // if not, it makes its own examples and takes no data.path
  std::map<std::string, Recipe> recipes;  // which the key `recipe` may name
  Recipe defaults;                        // without a recipe: those that follow from other keys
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
