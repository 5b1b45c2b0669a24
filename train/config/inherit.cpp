#include "train/config/inherit.h"

#include "core/text.h"
#include "train/config/load.h"
#include "train/config/settings.h"
#include "train/run/pretrained/pretrained.h"

namespace heed::config {
namespace {

bool is_inherited(const std::string& name) {
  if (name.starts_with("model.")) return !is_among(name, {"model.from", "model.dropout", "model.recompute"});
  return is_among(name, {"data.context", "data.tokenizer", "data.separator", "data.horizon", "data.size",
                         "data.channels"});
}

Settings settings_of(Config source, const std::string& folder) {
  const auto origin = std::make_shared<Source>(Source{"the model in " + shown(folder), folder, false});
  Settings settings;
  for (const Key& key : keys_of(source)) {
    if (!is_inherited(key.name)) continue;
    Value value = key.write();
    if (key.name == kAttention) {  // Its dropout follows model.dropout again.
      value = {.kind = Value::Kind::list, .items = value.as_list()};
      for (Value& layer : value.items)
        std::erase_if(layer.items, [](const Value& option) { return option.key == "dropout"; });
    }
    settings[key.name] = parse_yaml(flow_yaml(value), origin);
    settings[key.name].source = origin;
  }
  return settings;
}

}  // namespace

Settings with_inherited(const Settings& settings, const Config& own) {
  const Config source = open_pretrained(own).config;
  require(source.task == own.task, settings.at("model.from").origin(), ": model.from is a model for task ",
          source.task, ", but task is ", own.task);
  Settings all = overlay(settings_of(source, own.from), settings);
  for (const auto& [name, theirs, ours] : run_differences(source, resolve(all))) {
    // A tokenizer.json may stand in for a missing one, or spell the ids of shards.
    const bool is_fixed =
        name == "data.tokenizer"
            ? ours.find('/') == std::string::npos
            : is_among(name, {"model.layers", "model.width", "model.heads", "model.kv_heads",
                              "model.head_size", "model.mlp_width", "model.norm", "model.activation"});
    if (is_fixed)
      refuse(all.at(name).origin(), ": ", name, " is ", ours, ", but model.from has ", theirs,
             "; leave the key out");
  }
  return all;
}

}  // namespace heed::config
