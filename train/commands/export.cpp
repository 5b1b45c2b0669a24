#include <iostream>

#include "core/log.h"
#include "data/files/json.h"
#include "data/files/safetensors.h"
#include "train/commands/commands.h"
#include "train/run/folder.h"
#include "train/run/pretrained/pretrained.h"
#include "train/tasks/language/language.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Texts = std::map<std::string, std::string>;  // by file name

Texts texts_of(const HubModel& model, const Vocabulary& vocabulary, const json& published) {
  json config = hub_config_of(model);
  for (const char* name : kPublishedIds) config[name] = published.value(name, json());
  if (config["eos_token_id"].is_null() && !vocabulary.end_tokens.empty())
    config["eos_token_id"] = vocabulary.end_tokens[0];
  Texts texts = {{"config.json", json_text(config)}};
  const std::optional<std::string> tokenizer = tokenizer_file_of(vocabulary);
  if (!tokenizer) {
    note("The run was trained on token shards, so it has no tokenizer to export");
    return texts;
  }
  texts["tokenizer.json"] = *tokenizer;
  texts["tokenizer_config.json"] = json_text(json{{"tokenizer_class", "PreTrainedTokenizerFast"}});
  for (const char* name : kPublishedFiles) {
    if (published.contains(name)) texts[name] = published[name];
  }
  if (model.family == HubModel::Family::qwen2 &&
      texts["tokenizer_config.json"].find("Qwen2Tokenizer") == std::string::npos) {
    warn(
        "the model is a Qwen2 to transformers, whose AutoTokenizer then splits text as Qwen does. Load the "
        "tokenizer with PreTrainedTokenizerFast.from_pretrained");
  }
  return texts;
}

// A failure leaves the folder empty, so that the same command can be run again.
void write_folder(const fs::path& folder, const NamedTensors& weights, const Texts& texts) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create ", folder.string(), ": ", error.message());
  try {
    OutputFile file(folder / "model.safetensors");
    write_safetensors(file, weights, /*is_for_pytorch=*/true);
    file.sync();
    for (const auto& [name, text] : texts) replace_file(folder / name, text);
  } catch (...) {
    fs::remove(folder / "model.safetensors", error);
    for (const auto& text : texts) fs::remove(folder / text.first, error);
    throw;
  }
}

}  // namespace

int export_command(const Arguments& arguments) try {
  const fs::path folder = arguments.input;
  require(!folder.empty() && arguments.overrides.empty(),
          "export takes a run and a folder, and no keys. Usage: train export RUN DIR");
  require(!fs::exists(folder) || (fs::is_directory(folder) && is_as_good_as_empty(folder)), folder.string(),
          " is not an empty folder, so heed leaves it alone. Name a new one");
  const Checkpoint checkpoint = open_trained(arguments.target);
  const Config config = checkpoint.config().config;
  require(config.task == "language", "cannot export: a model for task ", config.task,
          " has no counterpart in Hugging Face's GPT-2, Llama or Qwen2");

  const nlohmann::ordered_json assets = checkpoint.assets();
  const auto& text = config.own.get<TextOptions>();
  const Vocabulary vocabulary = stored_vocabulary(assets, text.tokenizer);
  const HubModel model = counterpart_of(config.model, vocabulary.size, assets.at("context"));
  write_folder(folder, hub_weights_of(checkpoint.weights(), model),
               texts_of(model, vocabulary, assets.value("published", nlohmann::ordered_json::object())));
  if (text.separator)
    warn(
        "transformers does not keep documents apart at data.separator, so its loss on packed text will "
        "differ");
  note(message("Exported step ", checkpoint.state().step));
  std::cout << printable(folder.string()) << '\n';
  return 0;
} catch (const json::exception& error) {
  refuse("the checkpoint's assets do not describe a language task: ", error.what());
}

}  // namespace heed
