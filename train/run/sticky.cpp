#include "train/run/sticky.h"

#include "train/config/keys.h"
#include "train/run/checkpoint.h"
#include "train/run/kept.h"

namespace heed {
namespace {

std::optional<Config> config_of_run(const std::filesystem::path& run) try {
  std::error_code unreachable;
  if (!exists(run, unreachable)) return std::nullopt;
  for (const std::filesystem::path& folder : {run / kLast, older_of(run / kLast), run / kBest}) {
    if (std::optional<Config> stored = config_in(folder)) return stored;
  }
  return read_config(run / "config.yaml").config;
} catch (const InputError&) {
  return std::nullopt;
}

}  // namespace

void keep_sticky_keys(Config& config, const std::filesystem::path& file,
                      const std::vector<std::string>& overrides, bool starts_anew,
                      const ProcessGroup& group) {
  using namespace config;
  std::optional<Config> stored =
      group.is_leader() && !starts_anew ? config_of_run(config.run.dir) : std::nullopt;
  Value kept{.kind = Value::Kind::map};
  for (const Key& key : stored ? keys_of(*stored) : Keys()) {
    if (key.has(kSticky)) kept.items.emplace_back(key.write()).key = key.name;
  }
  kept = parse_yaml(group.from_leader(flow_yaml(kept)), std::make_shared<Source>(Source{config.run.dir}));
  for (const Key& key : keys_of(config)) {
    const Value* value = kept.find(key.name);
    if (value == nullptr || flow_yaml(*value) == flow_yaml(key.write())) continue;
    const Settings given = overlay(read_settings(file), read_overrides(overrides));
    if (!given.contains(key.name) || given.at(key.name).kind == Value::Kind::null) key.read(*value);
  }
}

}  // namespace heed
