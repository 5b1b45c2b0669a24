// `train export`.
#include <iostream>

#include "core/log.h"
#include "data/files/find.h"
#include "data/files/json.h"
#include "data/files/safetensors.h"
#include "data/text/bpe.h"
#include "layers/lora.h"
#include "train/commands/shared.h"
#include "train/config/keys.h"
#include "train/tasks/language/language.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Texts = std::map<std::string, std::string>;  // by file name

void require_language_model(const Config& config) {
  require(config.task == "language", "cannot export: a model for task ", config.task,
          " has no counterpart in the Hugging Face models that heed writes");
}

Texts texts_of(const HubModel& model, const Vocabulary& vocabulary, const json& published, DType dtype) {
  json config = hub_config_of(model);
  config["torch_dtype"] = dtype == DType::bf16 ? "bfloat16" : "float32";
  for (const char* name : kPublishedIds) config[name] = published.value(name, json());
  const std::vector<int32_t>& ends = vocabulary.end_tokens;
  if (config["eos_token_id"].is_null() && !ends.empty())
    config["eos_token_id"] = ends.size() == 1 ? json(ends[0]) : json(ends);
  Texts texts = {{"config.json", json_text(config)}};
  const std::optional<std::string> tokenizer = tokenizer_file_of(vocabulary);
  if (!tokenizer) {
    note("The run was trained on token shards, so it has no tokenizer to export");
    return texts;
  }
  texts["tokenizer.json"] = *tokenizer;
  // Without the names, transformers 4 also gives token_type_ids, which GPT-2 would add to the tokens.
  json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                   {"model_input_names", {"input_ids", "attention_mask"}}};
  // Naming any other token would make it a special one, and so change how text is split.
  if (vocabulary.bpe && !ends.empty() && std::ranges::count(vocabulary.bpe->special, ends.back()) > 0)
    settings["eos_token"] = vocabulary.decode(ends.back());
  texts["tokenizer_config.json"] = json_text(settings);
  for (const char* name : kPublishedFiles) {
    if (published.contains(name)) texts[name] = published[name];
  }
  if (published.contains("left_out"))
    warn("the run did not keep these files of its source's tokenizer; copy them from there: " +
         published["left_out"].dump());
  const std::string_view forced = model.family.forced_tokenizer;
  if (!forced.empty() && texts["tokenizer_config.json"].find(forced) == std::string::npos) {
    warn(message("the model is a ", model.family.architecture,
                 " to transformers, whose AutoTokenizer then splits text as ", forced,
                 " does. Load the tokenizer with PreTrainedTokenizerFast.from_pretrained"));
  }
  return texts;
}

constexpr const char* kDraft = ".heed-draft";

bool is_half_moved(const fs::path& folder) {
  return fs::exists(folder / kDraft / "config.json") && !fs::exists(folder / "config.json");
}

// A new folder is written beside its place, and renamed. One that exists may be a mount point, so its files
// are moved in one by one, with config.json last. Until then the draft inside shows that they are heed's.
void write_folder(const fs::path& folder, const NamedTensors& weights, const Texts& texts) {
  std::vector<const char*> names(kPublishedFiles.begin(), kPublishedFiles.end());
  names.insert(names.end(), {"model.safetensors", "tokenizer.json", "config.json"});
  const bool is_new = !fs::exists(folder);
  const fs::path draft =
      is_new ? folder.parent_path() / message('.', folder.filename().string(), kDraft) : folder / kDraft;
  std::error_code error;
  fs::create_directories(draft, error);
  require(!error, "cannot create ", folder.string(), ": ", error.message());
  const OutputFile lock(draft / kDraft, OutputFile::Mode::append);
  require(lock.try_lock(), "another process is exporting to ", folder.string());
  for (const char* name : names) {  // of an export that was killed
    for (const fs::path& file : {draft / name, draft_of(draft / name)}) fs::remove(file);
    if (!is_new) fs::remove(folder / name);
  }
  try {
    OutputFile file(draft / "model.safetensors");
    write_safetensors(file, weights, /*is_for_pytorch=*/true);
    file.sync();
    for (const auto& [name, text] : texts) replace_file(draft / name, text);
  } catch (...) {
    fs::remove_all(draft, error);
    throw;
  }
  for (const char* name : names) {
    if (!is_new && fs::exists(draft / name)) fs::rename(draft / name, folder / name);
  }
  fs::remove(lock.path());
  is_new ? fs::rename(draft, folder) : void(fs::remove_all(draft, error));
  sync_folder(is_new ? folder.parent_path() : folder);
}

}  // namespace

std::string export_outlook(const Config& config, const std::optional<StoredModel>& from) try {
  require_language_model(config);
  const nlohmann::ordered_json::json_pointer source_type("/published/model_type");
  return std::string(
      counterpart_of(config.model, 1, 1, from ? from->assets.value(source_type, "") : "").family.type);
} catch (const InputError& refusal) {
  return refusal.what();
}

int export_command(const Arguments& arguments) {
  const config::Settings settings = config::read_overrides(arguments.overrides);
  require(
      !arguments.input.empty() && settings.size() == settings.count("run.precision"),
      "export takes a run and a folder, and no keys but one. Usage: train export RUN DIR [precision=bf16]");
  DType dtype = DType::f32;
  for (const auto& [name, value] : settings)
    read_key(key(name, dtype, config::Choice<DType>{{{"fp32", "bf16"}}}), value);
  std::error_code unreachable;
  fs::path folder = fs::weakly_canonical(fs::absolute(arguments.input), unreachable);
  require(!unreachable, "cannot create ", arguments.input, ": ", unreachable.message());
  while (!folder.has_filename() && folder.has_relative_path()) folder = folder.parent_path();
  require(!is_reserved_by_a_run(folder), arguments.input, " belongs to a run. Name a new folder");
  require(!fs::exists(fs::symlink_status(folder)) || is_as_good_as_empty(folder) || is_half_moved(folder),
          arguments.input, " is not an empty folder, so heed leaves it alone. Name a new one");
  const Checkpoint checkpoint = open_trained(arguments.target);
  const Config config = checkpoint.config().config;
  require_language_model(config);

  const nlohmann::ordered_json assets = checkpoint.assets();
  const auto& text = config.own.get<TextOptions>();
  HubModel model;
  Texts texts;
  reading_assets(checkpoint.assets_file(), [&] {
    const Vocabulary vocabulary = stored_vocabulary(assets, text.tokenizer);
    const json published = assets.value("published", nlohmann::ordered_json::object());
    model = counterpart_of(config.model, vocabulary.size, stored_context(assets),
                           published.value("model_type", ""));
    texts = texts_of(model, vocabulary, published, dtype);
  });
  write_folder(folder, hub_weights_of(with_adapters_merged(checkpoint.weights(), config.model), model, dtype),
               texts);
  if (text.separator)
    warn(
        "transformers does not keep documents apart at data.separator, so its loss on packed text will "
        "differ");
  note(message("Exported step ", checkpoint.state().step));
  std::cout << printable(arguments.input) << '\n';
  return 0;
}

}  // namespace heed
