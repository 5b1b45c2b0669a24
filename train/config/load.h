// Reads, prints and compares configs. Every fault is an InputError that names the file and line, or the
// override, and the key.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "layers/keys.h"
#include "train/config/config.h"

namespace heed {

struct LoadedConfig {
  Config config;                        // all its paths are absolute
  std::vector<std::string> overridden;  // the keys' full names, such as "data.path"
};

// An override is `key=value`, with the value in YAML. If there is a model.from, `config_of_source` opens it,
// and the keys that it supplies are inherited. A run's stored config has every key, and so needs none.
LoadedConfig read_config(const std::filesystem::path& file, const std::vector<std::string>& overrides = {},
                         const std::function<Config(const Config&)>& config_of_source = {});

// Of a checkpoint. One of format 1 has no data.rules, and means the first.
LoadedConfig read_stored_config(const std::filesystem::path& file, std::vector<std::string> overrides = {});

// Loading this text gives `config` again. `steps` is written as null where it follows from another key.
std::string config_yaml(const Config& config);
nlohmann::ordered_json config_json(const Config& config);
nlohmann::ordered_json attention_json(const AttentionOptions& options);

struct ConfigDifference {
  std::string key;
  std::string before, after;  // as YAML
};

// The keys that make `after` another run than `before`. Those that may change on resume are left out, and so
// are data files that may only have moved. Given `traits`, it lists just the keys that have them.
std::vector<ConfigDifference> run_differences(const Config& before, const Config& after,
                                              config::Traits traits = config::kNoTraits);

// The keys that are set to another value than the config's recipe gives them, which is their `before`.
std::vector<ConfigDifference> departures_from_recipe(const Config& config);

// The one of `words`, which must not be empty, with the least edit distance from `word`.
std::string nearest_word(std::string_view word, const std::vector<std::string>& words);

// Keeps the characters that need no quotes in a shell, and joins their runs by underscores.
std::string file_name_safe(const std::string& text);

// `readable`, made safe and short. If that is not `exact`, a hash of `exact` stands in for the difference.
std::string folder_name(const std::string& readable, const std::string& exact);

}  // namespace heed
