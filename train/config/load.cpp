#include "train/config/load.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "train/config/keys.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using namespace config;

// Checks the keys against each other. A message starts where the first of the keys involved was set.
void check_agreement(const Config& config, const Settings& settings, const fs::path& file) {
  const auto at = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (settings.contains(name)) return settings.at(name).origin() + ": ";
    }
    return shown(file.string()) + ": ";
  };
  const TransformerOptions& model = config.model;
  const DataConfig& data = config.data;
  constexpr int64_t kMaxHeadSize = 256;

  const TaskKind& task = Registry<TaskKind>::at(config.task);
  require(!data.paths.empty() || !task.reads_files, at({}),
          "data.path is not set; name a file, a folder or a glob there");
  require(data.validation.fraction + data.test.fraction < 1, at({"data.test"}), "data.validation ",
          data.validation.fraction, " and data.test ", data.test.fraction,
          " leave nothing to train on; lower one");
  require(model.heads % model.kv_heads == 0, at({"model.kv_heads"}), "model.heads ", model.heads,
          " must be a multiple of model.kv_heads ", model.kv_heads);
  require(model.given_head_size || model.width % model.heads == 0, at({"model.heads", "model.width"}),
          "model.width ", model.width, " must be a multiple of model.heads ", model.heads);
  const std::string head_size = model.given_head_size
                                    ? message("model.head_size is ", model.head_size())
                                    : message("model.width ", model.width, " over model.heads ", model.heads,
                                              " gives a head size of ", model.head_size());
  require(model.head_size() <= kMaxHeadSize, at({"model.head_size", "model.heads", "model.width"}), head_size,
          ", but the limit is ", kMaxHeadSize, "; use more heads");
  require(model.positions != PositionKind::rotary || model.head_size() % 2 == 0, at({"model.positions"}),
          head_size, ", but rotary positions need an even one");
  const RotaryOptions& rotary = model.rotary;
  require(rotary.ramp_start == 0 ? rotary.ramp_end == 0 : rotary.ramp_start < rotary.ramp_end,
          at({"model.rotary_ramp_start", "model.rotary_ramp_end"}), "model.rotary_ramp_start ",
          rotary.ramp_start, " must lie between 0 and model.rotary_ramp_end ", rotary.ramp_end,
          ", or both must be 0");
  require(std::ssize(model.attention) <= model.layers, at({"model.attention"}), "model.attention lists ",
          model.attention.size(), " entries, but model.layers is ", model.layers,
          "; shorten it or add layers");
  require(config.optimizer.min_lr <= config.optimizer.lr, at({"optimizer.min_lr"}), "optimizer.min_lr ",
          config.optimizer.min_lr, " is above optimizer.lr ", config.optimizer.lr,
          "; lower it, or set it to null for a tenth of lr");
  require(!config.train.patience || data.validation.is_set(), at({"train.patience"}),
          "train.patience counts validations, but data.validation is off; set it or remove patience");
  require(!model.lora || !config.from.empty(), at({"model.lora"}),
          "model.lora adapts the weights of model.from, which is not set");
  if (task.check) task.check(config, at);
}

// Whether `config` would be another one without the override of `name`.
bool matters(const std::string& name, const Config& config, const Settings& base, Settings overrides) {
  overrides.erase(name);
  try {
    return config_yaml(resolve(overlay(base, overrides))) != config_yaml(config);
  } catch (const InputError&) {
    return true;  // it replaces a wrong value
  }
}

// Such as quickstart-attention_full-lr_0.0003.
std::string run_name(const fs::path& file, Config config, const Settings& base, const Settings& overrides) {
  const std::vector<Key> keys = keys_of(config);
  std::string exact = file.stem().string(), name = exact;
  for (const auto& [setting, typed] : overrides) {
    const bool attention = is_of_attention(setting);
    const Key& key = *std::ranges::find(keys, attention ? kAttention : setting, &Key::name);
    const Traits traits = std::ranges::find(known_keys(), setting, &KnownKey::name)->traits;
    // What model.from supplies must not change the name, which has to outlast that folder.
    if ((traits & kUnnamed) != 0 || (config.from.empty() && !matters(setting, config, base, overrides)))
      continue;
    const std::string label = message('-', setting.substr(setting.find('.') + 1), '_');
    const std::string value = attention ? lowercase(flow_yaml(typed)) : flow_yaml(key.write());
    exact += label + value;
    name += label + file_name_safe(value.substr(value.rfind('/') + 1));
  }
  return folder_name(name, exact);
}

// `settings` on top of those that `source`, the config of model.from, supplies.
Settings with_inherited(const Settings& settings, const Config& own, Config source) {
  require(source.task == own.task, settings.at("model.from").origin(), ": model.from is a model for task ",
          source.task, ", but task is ", own.task);
  const auto is_inherited = [](const Key& key) { return key.has(kInherited); };
  const auto origin = std::make_shared<Source>(Source{"the model in " + shown(own.from), own.from, false});
  Settings inherited;
  for (const Key& key : keys_of(source)) {
    if (!is_inherited(key)) continue;
    const Value value =
        key.name == kAttention ? attention_value(source.model.attention, is_inherited) : key.write();
    inherited[key.name] = parse_yaml(flow_yaml(value), origin);
    inherited[key.name].source = origin;
  }
  Settings all = overlay(inherited, settings);
  for (const auto& [name, theirs, ours] : run_differences(source, resolve(all), kLocked)) {
    // A file may stand in, as a tokenizer.json does for a missing one.
    require(ours.find('/') != std::string::npos, all.at(all.contains(name) ? name : "model.from").origin(),
            ": ", name, " is ", ours, ", but model.from has ", theirs, "; leave the key out");
  }
  return all;
}

}  // namespace

LoadedConfig read_config(const fs::path& file, const std::vector<std::string>& overrides,
                         const std::function<Config(const Config&)>& config_of_source) {
  const Settings base = read_settings(file), top = read_overrides(overrides);
  const auto default_folder = [&](const Config& config) {
    return fs::current_path() / "runs" / run_name(file, config, base, top);
  };
  Settings settings = overlay(base, top);
  std::string folder;
  if (config_of_source && settings.contains("model.from") &&
      settings.at("model.from").kind != Value::Kind::null) {
    Settings plain = settings;  // An option of attention may be for a kind that is yet to be inherited.
    std::erase_if(plain, [](const auto& setting) { return is_of_attention(setting.first); });
    Config own = resolve(plain);
    folder = own.run.dir = own.run.dir.empty() ? default_folder(own).string() : own.run.dir;
    settings = with_inherited(settings, own, config_of_source(own));
  }
  LoadedConfig result{resolve(settings)};
  Config& config = result.config;
  check_agreement(config, settings, file);
  if (config.run.dir.empty()) config.run.dir = folder.empty() ? default_folder(config).string() : folder;
  for (const auto& setting : top) result.overridden.push_back(setting.first);
  return result;
}

LoadedConfig read_stored_config(const fs::path& file, std::vector<std::string> overrides) {
  if (!read_settings(file).contains("data.rules")) overrides.insert(overrides.begin(), "data.rules=1");
  return read_config(file, overrides);
}

std::string file_name_safe(const std::string& text) {
  std::string safe;
  bool gap = false;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool kept = std::isalnum(byte) != 0 || byte >= 0x80 ||
                      (!safe.empty() && std::string_view("._-+").find(c) != std::string_view::npos);
    if (kept) safe.append(gap && !safe.empty() ? "_" : "").push_back(c);
    gap = !kept;
  }
  return safe;
}

std::string folder_name(const std::string& readable, const std::string& exact) {
  const std::string name(cut_short(file_name_safe(readable), 100));
  // random_site() is FNV-1a, which later releases will compute alike.
  return name == exact ? name : fmt::format("{}-{:08x}", name.empty() ? "run" : name, random_site(exact));
}

}  // namespace heed
