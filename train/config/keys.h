// From what the user wrote to a Config. One table of keys drives reading, printing, comparing and suggesting.
#pragma once

#include <map>

#include "layers/keys.h"
#include "train/config/config.h"

namespace heed::config {

// yaml.cpp reads a tree in which every value knows where it was written. Aliases and `<<` are expanded.
Value read_yaml_file(const std::filesystem::path& file);
Value parse_yaml(std::string text, const std::shared_ptr<const Source>& source);

// The value on one line, such that parsing it gives it back.
std::string flow_yaml(const Value& value);

// A user's text for a message: cut short, with control characters escaped.
std::string shown(std::string_view text);

// What the user set, by the key's full name. An option for every layer's attention, such as
// model.attention.dropout, is a setting of its own.
using Settings = std::map<std::string, Value>;

// settings.cpp gathers them from a file and those that it extends, or from the command line.
Settings read_settings(const std::filesystem::path& file);
Settings read_overrides(const std::vector<std::string>& overrides);
Settings overlay(Settings base, const Settings& top);  // `base` with each key that `top` sets replaced

// Refuses a setting that no task, optimizer or kind of attention knows, and suggests the nearest of `keys`.
void refuse_unknown_keys(const Settings& settings, const Keys& keys);
// The one of `words` that `typed` is probably a typo for, or an empty string.
std::string near_miss(const std::string& typed, const std::vector<std::string>& words);
inline std::string suggestion(const std::string& word) {
  return word.empty() ? "" : "; did you mean " + word + '?';
}

void read_key(const Key& key, const Value& value);  // or refuses it

// Reads each setting and fills in the defaults. Whether the keys agree with each other is not checked.
Config resolve(const Settings& settings);

// The keys that this config's task and optimizer take, bound to its fields.
Keys keys_of(Config& config);

// A key that some config of this program can have.
struct KnownKey {
  std::string name;
  Traits traits;
  bool is_builtin;
  std::vector<std::string> tasks, optimizers;  // that take it; no optimizer is listed if all do
};
const std::vector<KnownKey>& known_keys();

// A map of the options for which `keeps` is true, or for several layers a list of them.
Value attention_value(std::vector<AttentionOptions> layers,
                      const std::function<bool(const Key&)>& keeps = {});

}  // namespace heed::config
