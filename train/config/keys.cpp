#include "train/config/keys.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "layers/attention/registry.h"
#include "train/config/load.h"
#include "train/config/types.h"

namespace heed {

std::string default_task() { return Registry<TaskKind>::all().front().name; }
std::string default_optimizer() { return Registry<OptimizerKind>::all().front().name; }

}  // namespace heed

namespace heed::config {
namespace {

using Kind = Value::Kind;

constexpr int64_t kMaxSteps = 1'000'000'000;
constexpr int64_t kMaxBatch = 1 << 20;
constexpr int64_t kMaxWidth = 32768;
constexpr Number kRate = {0, 1e6};

// The key that selects an entry of a registry.
template <class Entry>
Key name_key(const std::string& name, std::string& field, std::optional<Traits> traits = {}) {
  Word names;
  for (const Entry& entry : Registry<Entry>::all()) names.words.push_back(entry.name);
  return key(name, field, names, traits);
}

Key recipe_key(Config& config) {
  Word names = {{kClassicRecipe}};
  for (const auto& recipe : Registry<TaskKind>::at(config.task).recipes) names.words.push_back(recipe.first);
  Key result = key("recipe", config.recipe, names);
  result.expected = [names, &config] { return names.expected() + " for task " + config.task; };
  return result;
}

template <class Entry>
Keys own_keys_of(const std::string& name, Config& config) {
  const Entry& entry = Registry<Entry>::at(name);
  return entry.own_keys ? entry.own_keys(config) : Keys();
}

// `kind`, and then the options that it takes.
Keys layer_keys(AttentionOptions& options) {
  Keys keys = attention_keys(options);
  keys.insert(keys.begin(), name_key<AttentionKind>("model.attention.kind", options.kind));
  return keys;
}

std::string option_name(const Key& option) { return option.name.substr(kAttention.size() + 1); }

AttentionOptions read_layer(const Value& value, AttentionOptions options) {
  const Value* kind = value.kind == Kind::map ? value.find("kind") : &value;
  if (kind != nullptr) read_key(layer_keys(options).front(), *kind);
  const Keys keys = layer_keys(options);
  Word names;
  for (const Key& option : keys) names.words.push_back(option_name(option));
  for (const Value& item : value.items) {
    const auto option = std::ranges::find(keys, item.key, option_name);
    require(option != keys.end(), item.origin(), ": ", options.kind, " attention has no option '",
            shown(item.key), "'. It takes ", names.expected(), suggestion(near_miss(item.key, names.words)));
    read_key(*option, item);
  }
  return options;
}

Key attention_key(TransformerOptions& model, bool causal) {
  const auto defaults = [&model, causal] {
    return AttentionOptions{.causal = causal, .dropout = model.dropout};
  };
  const auto read = [&model, defaults](const Value& value) {
    model.attention.clear();
    for (const Value& item : value.as_list()) model.attention.push_back(read_layer(item, defaults()));
    return !model.attention.empty();
  };
  return {.name = std::string(kAttention),
          .traits = kInherited,
          .read = read,
          .write = [&model] { return attention_value(model.attention); },
          .expected = [] { return "a name, a map or a list of them"; },
          .derive = [&model, defaults] { model.attention = {defaults()}; }};
}

// Sets an option in each layer whose kind takes it.
void set_attention_option(TransformerOptions& model, const std::string& name, const Value& value) {
  bool taken = false;
  for (AttentionOptions& options : model.attention) {
    for (const Key& option : layer_keys(options)) {
      if (option.name != name) continue;
      read_key(option, value);
      taken = true;
    }
  }
  require(taken, value.origin(), ": no layer's kind of attention takes ", name,
          "; remove it or change the kind");
}

// A path, which null leaves empty.
struct PathOrNull : Path {
  static std::optional<std::string> read(const Value& value) {
    return value.kind == Kind::null ? "" : Path::read(value);
  }
  static Value write(const std::string& path) { return path.empty() ? Value{} : Path::write(path); }
};

void refuse_keys_of_others(const Settings& settings, const Config& config, const Keys& keys) {
  for (const auto& [name, value] : settings) {
    if (is_of_attention(name) || std::ranges::count(keys, name, &Key::name) > 0) continue;
    const KnownKey& known = *std::ranges::find(known_keys(), name, &KnownKey::name);
    const bool of_tasks = known.optimizers.empty();
    refuse(fmt::format("{}: {} has no meaning for {}; remove it, or set {} to {}", value.origin(), name,
                       of_tasks ? "task " + config.task : "optimizer " + config.optimizer.name,
                       of_tasks ? "task" : "optimizer.name",
                       fmt::join(of_tasks ? known.tasks : known.optimizers, " or ")));
  }
}

std::vector<KnownKey> gather_known_keys() {
  std::vector<KnownKey> known;
  const auto add = [&]<class Entry>(const Key& key, const Entry& owner) -> KnownKey& {
    const auto found = std::ranges::find(known, key.name, &KnownKey::name);
    KnownKey& entry =
        found != known.end() ? *found : known.emplace_back(KnownKey{key.name, key.traits, false});
    entry.is_builtin |= Registry<Entry>::is_builtin(owner);
    return entry;
  };
  for (const TaskKind& task : Registry<TaskKind>::all()) {
    Config config{.task = task.name};
    for (const Key& key : keys_of(config)) add(key, task).tasks.push_back(task.name);
  }
  for (const OptimizerKind& optimizer : Registry<OptimizerKind>::all()) {
    Config config;
    for (const Key& key : own_keys_of<OptimizerKind>(optimizer.name, config))
      add(key, optimizer).optimizers.push_back(optimizer.name);
  }
  for (const AttentionKind& kind : attention_kinds()) {
    AttentionOptions options{.kind = kind.name};
    for (const Key& key : layer_keys(options)) add(key, kind);
  }
  return known;
}

Value recipe_value(const std::string& yaml) {
  return parse_yaml(yaml, std::make_shared<Source>(Source{"the recipe", {}, false}));
}

Config resolve_with(const Settings& settings, const RecipeDefaults& defaults) {
  Config config;
  const auto read_if_set = [&](const Key& key) {
    const auto setting = settings.find(key.name);
    if (setting != settings.end() && (!key.derive || setting->second.kind != Kind::null)) {
      read_key(key, setting->second);
    } else if (defaults.contains(key.name)) {
      read_key(key, recipe_value(defaults.at(key.name)));
      if (std::ranges::count(config.set_by_recipe, key.name) == 0) config.set_by_recipe.push_back(key.name);
    } else if (key.derive) {
      key.derive();
    }
  };
  // These two decide which keys there are, and their defaults. A task's may name another optimizer.
  read_if_set(name_key<TaskKind>("task", config.task));
  if (const auto& set = Registry<TaskKind>::at(config.task).set_defaults) set(config);
  read_if_set(name_key<OptimizerKind>("optimizer.name", config.optimizer.name));
  if (const auto& set = Registry<OptimizerKind>::at(config.optimizer.name).set_defaults) set(config);
  const Keys keys = keys_of(config);
  refuse_unknown_keys(settings, keys);
  refuse_keys_of_others(settings, config, keys);
  std::ranges::for_each(keys, read_if_set);
  for (const KnownKey& option : known_keys()) {  // which have `kind` before the other options
    if (option.name.starts_with("model.attention.") && settings.contains(option.name))
      set_attention_option(config.model, option.name, settings.at(option.name));
  }
  return config;
}

}  // namespace

void read_key(const Key& key, const Value& value) {
  if (key.read(value)) return;
  refuse(value.origin(), ": ", key.name, " is ", value.kind == Kind::null ? "empty" : shown(flow_yaml(value)),
         ", but must be ", key.expected(), suggestion(near_miss(value.text, key.words)));
}

Keys keys_of(Config& config) {
  RunConfig& run = config.run;
  DataConfig& data = config.data;
  TransformerOptions& model = config.model;
  OptimizerConfig& optimizer = config.optimizer;
  TrainConfig& train = config.train;
  const TaskKind& task = Registry<TaskKind>::at(config.task);
  constexpr Traits kOfWeights = kOfModel | kLocked;
  const auto all_heads = [&] { return model.heads; };
  const auto four_widths = [&] { return 4 * model.width; };
  Keys keys;
  const auto add = [&keys](const Keys& more) {
    for (const Key& key : more) {
      require(std::ranges::count(keys, key.name, &Key::name) == 0, "the key ", key.name,
              " is declared twice");
      keys.push_back(key);
    }
  };
  add({
      name_key<TaskKind>("task", config.task, kStructural),
      recipe_key(config),

      key("run.dir", run.dir, Path{}, kIncidental),
      key("run.seed", run.seed, Count{0, std::numeric_limits<int64_t>::max()}),
      key("run.device", run.device, Choice<DeviceChoice>{{{"auto", "cpu", "cuda"}}}, kIncidental | kPerRank),
      key("run.precision", run.precision,
          Choice<Precision>{{{"auto", "fp32", "tf32", "bf16", "fp16", "fp8"}}}),
      key("run.deterministic", run.deterministic, Flag{}),
      key("run.memory", run.memory, Optional<Bytes>{}, kIncidental | kPerRank),
      key("run.tensorboard", run.tensorboard, Flag{}, kIncidental | kPerRank),
  });
  if (task.reads_files) {
    add({key("data.path", data.paths, Paths{}, kDataFiles),
         key("data.download", data.download, Command{}, kIncidental | kPerRank | kTiedToData)});
  }
  add({
      key("data.workers", data.workers, Count{0, 256}, kIncidental | kPerRank),
      key("data.rules", data.rules, Count{1, kDataRules}, kSticky | kSplitsData),

      key("model.layers", model.layers, Count{1, 1024}, kOfWeights),
      key("model.width", model.width, Count{1, kMaxWidth}, kOfWeights),
      key("model.heads", model.heads, Count{1, kMaxWidth}, kOfWeights),
      derived("model.kv_heads", model.kv_heads, Count{1, kMaxWidth}, all_heads, kOfWeights),
      derived("model.mlp_width", model.mlp_width, Count{1, 8 * kMaxWidth}, four_widths, kOfWeights),
      key("model.head_size", model.given_head_size, Optional<Count>{{1, kMaxWidth}}, kOfWeights),
      key("model.dropout", model.dropout, kShare, kNoTraits),
      key("model.norm", model.norm, Choice<NormKind>{{{"layer", "rms"}}}, kOfWeights),
      key("model.norm_epsilon", model.norm_epsilon, Number{1e-30, 1}),
      key("model.qk_norm", model.qk_norm, Flag{}),
      key("model.embedding_norm", model.embedding_norm, Flag{}),
      key("model.activation", model.activation, Choice<ActivationKind>{{{"gelu", "swiglu", "relu", "relu2"}}},
          kOfWeights),
      key("model.positions", model.positions,
          Choice<PositionKind>{{{"learned", "rotary", "sinusoidal", "none"}}}),
      key("model.rotary_base", model.rotary.base, Number{1, 1e15}),
      key("model.rotary_factor", model.rotary.factor, kPositive, kInherited),
      key("model.rotary_ramp_start", model.rotary.ramp_start, Number{0, 1e15}),
      key("model.rotary_ramp_end", model.rotary.ramp_end, Number{0, 1e15}),
      key("model.linear_bias", model.linear_bias, Flag{}),
      key("model.qkv_bias", model.qkv_bias, Optional<Flag>{}),
      key("model.out_bias", model.out_bias, Optional<Flag>{}),
      key("model.lora", model.lora, Optional<Count>{{1, 4096}}),
      key("model.lora_alpha", model.lora_alpha, Optional<Number>{kPositive}),
      key("model.zero_init", model.zero_init, Flag{}, kNoTraits),
      key("model.recompute", model.recompute, Flag{}, kIncidental),
      key("model.from", config.from, PathOrNull{}, kStructural),
      attention_key(model, task.causal),

      name_key<OptimizerKind>("optimizer.name", optimizer.name),
      key("optimizer.lr", optimizer.lr, kNonNegative),
      derived("optimizer.min_lr", optimizer.min_lr, kNonNegative, [&] { return optimizer.lr / 10; }),
      key("optimizer.warmup", optimizer.warmup, Count{0, kMaxSteps}),
      key("optimizer.schedule", optimizer.schedule,
          Choice<Schedule>{{{"cosine", "linear", "constant", "wsd"}}}),
      key("optimizer.decay_share", optimizer.decay_share, Number{.min = 0, .max = 1, .with_min = false}),
      key("optimizer.rates.matrix", optimizer.rates.matrix, kRate),
      key("optimizer.rates.embedding", optimizer.rates.embedding, kRate),
      key("optimizer.rates.output", optimizer.rates.output, kRate),
      key("optimizer.rates.vector", optimizer.rates.vector, kRate),
  });
  add(own_keys_of<OptimizerKind>(optimizer.name, config));
  add({
      key("optimizer.weight_decay", optimizer.weight_decay, kNonNegative),
      key("optimizer.clip", optimizer.clip, kNonNegative),
      key("optimizer.ema", optimizer.ema,
          Optional<Number>{{.min = 0, .max = 1, .with_min = false, .with_max = false}}),
      key("optimizer.shard", optimizer.shard, Flag{}, kIncidental),

      key("train.steps", train.steps, Count{1, kMaxSteps}, kResumable),
      key("train.epochs", train.epochs, Optional<Number>{kPositive}, kResumable),
      key("train.batch", train.batch, Count{1, kMaxBatch}),
      key("train.micro_batch", train.micro_batch, Optional<Count>{{1, kMaxBatch}, "auto"}, kIncidental),
      key("train.validate_every", train.validate_every, Count{1, kMaxSteps}),
      key("train.checkpoint_every", train.checkpoint_every, Count{1, kMaxSteps}, kIncidental),
      key("train.keep", train.keep, Optional<Count>{{0, 1000}, "auto"}, kIncidental),
      key("train.log_every", train.log_every, Count{1, kMaxSteps}, kIncidental),
      key("train.patience", train.patience, Optional<Count>{{1, kMaxSteps}}),
      key("train.freeze", train.freeze, Optional<Patterns>{}),
      key("train.unfreeze", train.unfreeze, Optional<Patterns>{}),
      key("train.fresh", train.fresh, Optional<Patterns>{}, kSticky),
  });
  add(own_keys_of<TaskKind>(config.task, config));
  return keys;
}

const std::vector<KnownKey>& known_keys() {
  static std::map<size_t, std::vector<KnownKey>> by_entries;  // A registry can only grow.
  auto& known = by_entries[Registry<TaskKind>::all().size() + Registry<OptimizerKind>::all().size() +
                           attention_kinds().size()];
  if (known.empty()) known = gather_known_keys();
  return known;
}

Config resolve(const Settings& settings) {
  Config config;
  if (settings.contains("task")) read_key(name_key<TaskKind>("task", config.task), settings.at("task"));
  if (settings.contains("recipe")) read_key(recipe_key(config), settings.at("recipe"));
  const TaskKind& task = Registry<TaskKind>::at(config.task);
  const bool is_classic = config.recipe == kClassicRecipe;
  const Recipe& recipe = is_classic ? task.defaults : task.recipes.at(config.recipe);
  if (!recipe) return resolve_with(settings, {});
  if (is_classic) config = resolve_with(settings, {});
  config = resolve_with(settings, recipe(resolve_with(settings, recipe(config))));
  if (is_classic) config.set_by_recipe.clear();
  return config;
}

Value attention_value(std::vector<AttentionOptions> layers, const std::function<bool(const Key&)>& keeps) {
  Value list{.kind = Kind::list};
  for (AttentionOptions& options : layers) {
    Value map{.kind = Kind::map};
    for (const Key& option : layer_keys(options)) {
      if (!keeps || keeps(option)) map.items.emplace_back(option.write()).key = option_name(option);
    }
    if (!map.items.empty()) list.items.push_back(map);
  }
  return list.items.size() == 1 ? list.items[0] : list;
}

}  // namespace heed::config

namespace heed {

std::vector<ConfigDifference> departures_from_recipe(const Config& config) {
  if (config.recipe == kClassicRecipe) return {};
  const RecipeDefaults defaults = Registry<TaskKind>::at(config.task).recipes.at(config.recipe)(config);
  Config pure = config;
  for (const config::Key& key : config::keys_of(pure)) {
    if (defaults.contains(key.name)) config::read_key(key, config::recipe_value(defaults.at(key.name)));
  }
  return run_differences(pure, config);
}

}  // namespace heed
