// Writes a config out, and compares two by what they write.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/error.h"
#include "train/config/keys.h"
#include "train/config/load.h"

namespace heed {
namespace {

using namespace config;
using Json = nlohmann::ordered_json;
using Kind = Value::Kind;

// The config as a map of sections.
Value config_value(Config config) {
  Value root{.kind = Kind::map};
  for (const Key& key : keys_of(config)) {
    Value* place = &root;
    std::istringstream parts(key.name);
    for (std::string part; std::getline(parts, part, '.');) {
      if (place->find(part) == nullptr) place->items.push_back({.kind = Kind::map, .key = part});
      place = &*std::ranges::find(place->items, part, &Value::key);
    }
    const bool follows = key.name == "train.steps" && (config.train.epochs || config.train.total_tokens);
    Value value = follows ? Value{} : key.write();
    value.key = place->key;
    *place = std::move(value);
  }
  return root;
}

Json json_of(const Value& value) {
  if (value.kind == Kind::null) return nullptr;
  if (value.kind == Kind::plain) return Json::parse(value.text);
  if (value.kind == Kind::string) return value.text;
  Json json = value.kind == Kind::map ? Json::object() : Json::array();
  for (const Value& item : value.items)
    (value.kind == Kind::map ? json[item.key] : json.emplace_back()) = json_of(item);
  return json;
}

bool holds_paths(const Key& key, const Value& value) {
  return key.has(kDataFiles) && (value.text.starts_with('/') || value.kind == Kind::list);
}

// As when a project's folder is moved: model.from is gone, and lies where it did as seen from the data.
bool has_source_moved(const Config& before, const Config& after) {
  const auto way_from_data = [](const Config& config) {
    return std::filesystem::path(config.from)
        .lexically_relative(config.data.paths.empty() ? "" : config.data.paths[0]);
  };
  std::error_code ignored;
  return !way_from_data(before).empty() && way_from_data(before) == way_from_data(after) &&
         !std::filesystem::exists(before.from, ignored);
}

}  // namespace

std::string config_yaml(const Config& config) {
  std::string text;
  for (const Value& entry : config_value(config).items) {
    text += message(entry.key, entry.kind == Kind::map ? ":" : ": " + flow_yaml(entry), '\n');
    for (const Value& item : entry.items) text += message("  ", item.key, ": ", flow_yaml(item), '\n');
  }
  return text;
}

Json config_json(const Config& config) { return json_of(config_value(config)); }

Json attention_json(const AttentionOptions& options) { return json_of(attention_value({options})); }

std::vector<ConfigDifference> run_differences(const Config& before, const Config& after, Traits traits) {
  if (before.task != after.task) return {{"task", before.task, after.task}};
  const auto counts = [&](const Key& key) { return key.has(traits) && !key.has(kResumable); };
  Config first = before, second = after;
  const Keys new_keys = keys_of(second);
  std::vector<ConfigDifference> differences;
  for (const Key& key : keys_of(first)) {
    const auto twin = std::ranges::find(new_keys, key.name, &Key::name);  // Another optimizer has other keys.
    const bool is_attention = key.name == kAttention;                     // Each option has its own traits.
    if (twin == new_keys.end() || (!is_attention && !counts(key))) continue;
    const Value was = is_attention ? attention_value(before.model.attention, counts) : key.write();
    const Value is = is_attention ? attention_value(after.model.attention, counts) : twin->write();
    // Data files may move. A file that defines the model, such as a tokenizer, may not be overridden at
    // inference, as the checkpoint's own copy is used.
    if (holds_paths(key, was) && holds_paths(key, is) && traits != kStructural) continue;
    if (key.name == "model.from" && has_source_moved(before, after)) continue;
    if (flow_yaml(was) != flow_yaml(is)) differences.push_back({key.name, flow_yaml(was), flow_yaml(is)});
  }
  return differences;
}

}  // namespace heed
