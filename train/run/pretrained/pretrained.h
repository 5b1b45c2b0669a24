// What model.from names: a Hugging Face folder or a run. docs/pretrained.md describes both.
#pragma once

#include <array>
#include <nlohmann/json.hpp>

#include "train/run/pretrained/hub_weights.h"
#include "train/tasks/task.h"

namespace heed {

// What a run keeps of a Hugging Face folder, under "published" in its assets, only to export it again.
inline constexpr std::array kPublishedIds = {"bos_token_id", "eos_token_id", "pad_token_id"};
inline constexpr std::array kPublishedFiles = {"tokenizer_config.json", "special_tokens_map.json",
                                               "generation_config.json", "chat_template.jinja"};

struct Pretrained {  // NOLINT(bugprone-exception-escape): a null JSON value cannot throw
  Config config;
  nlohmann::ordered_json assets;  // as a checkpoint's
  std::function<StoredWeights()> weights;
};

// Once model.from is gone, a checkpoint in run.dir that started from it stands in, in all but the weights.
Pretrained open_pretrained(const Config& config);

// Copies each weight of model.from that fits, and names the others.
void load_pretrained(const Config& config, const Task& task, Engine& engine);
// Refuses and names the same, and copies nothing.
void check_pretrained(const Config& config, const Task& task);

}  // namespace heed
