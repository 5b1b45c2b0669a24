// What model.from names: a Hugging Face folder or a run. docs/pretrained.md describes both.
#pragma once

#include <array>

#include "train/run/pretrained/hub.h"
#include "train/step/engine.h"
#include "train/tasks/task.h"

namespace heed {

// What a run keeps of a Hugging Face folder, under "published" in its assets, only to export it again.
inline constexpr std::array kPublishedIds = {"bos_token_id", "eos_token_id", "pad_token_id"};
inline constexpr std::array kPublishedFiles = {"tokenizer_config.json", "special_tokens_map.json",
                                               "generation_config.json", "chat_template.jinja"};

// As read_config, with the keys that model.from supplies.
Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides = {});

// Once model.from is gone, a checkpoint in run.dir that started from it stands in, in all but the weights.
Pretrained open_pretrained(const Config& config);

// Copies each weight of model.from that fits, and names the others.
void load_pretrained(const Config& config, const Task& task, Engine& engine);
// Refuses and names the same, and copies nothing.
void check_pretrained(const Config& config, const Task& task);

}  // namespace heed
