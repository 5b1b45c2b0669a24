#include "train/run/pretrained/pretrained.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>

#include "core/allocator.h"
#include "core/log.h"
#include "data/files/json.h"
#include "kernels/map.h"
#include "layers/lora.h"
#include "train/run/folder.h"
#include "train/tasks/language/language.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using nlohmann::ordered_json;

constexpr int64_t kLongestDefaultContext = 1024;

std::string text_of(const fs::path& file) { return std::string(MappedFile::open(file).bytes()); }

void add_tokenizer(const fs::path& folder, const json& config, Pretrained& source) {
  ordered_json& assets = source.assets;
  source.config.own.get<TextOptions>().tokenizer = folder / "tokenizer.json";
  assets["tokenizer"] = "bpe";
  assets["tokenizer_file"] = text_of(folder / "tokenizer.json");
  for (const char* name : kPublishedIds) assets["published"][name] = config.value(name, json());
  for (const char* name : kPublishedFiles) {
    if (fs::exists(folder / name)) assets["published"][name] = text_of(folder / name);
  }
  for (const char* name : {"tokenizer.model", "chat_template.json", "additional_chat_templates"}) {
    if (fs::exists(folder / name)) assets["published"]["left_out"].push_back(name);
  }
  const fs::path generation = folder / "generation_config.json";
  for (const json& settings :
       {config, fs::exists(generation) ? read_json_object(text_of(generation), generation) : config}) {
    for (const json& id : settings.value("eos_token_id", json())) {  // one, or a list
      if (id.is_number_unsigned() && id < config["vocab_size"])
        assets["end_tokens"].push_back(id.get<int32_t>());
    }
  }
}

StoredModel open_hub_folder(const fs::path& folder) {
  const fs::path file = folder / "config.json";
  const json config = text_config_of(read_json_object(text_of(file), file));
  const HubModel model = read_hub_config(config, file);
  StoredModel source = {
      {{.model = model.options}, {{"vocabulary", model.vocabulary}, {"context", model.context}}, file},
      [=](const TransformerOptions&) { return read_hub_weights(folder, model); }};
  source.config.own.get<TextOptions>().context = std::min(model.context, kLongestDefaultContext);
  source.assets["published"]["model_type"] = model.family.type;
  if (fs::exists(folder / "tokenizer.json")) add_tokenizer(folder, config, source);
  return source;
}

// One weight, with its adapters if it has any.
Tensor merged_weight(const NamedTensors& stored, const std::string& name, const TransformerOptions& model) {
  NamedTensors layer = {{name, stored.at(name).copied_to(Device::cpu)}};
  const std::string adapters = name.substr(0, name.rfind('.')) + ".lora_";
  for (auto entry = stored.lower_bound(adapters); entry != stored.end() && entry->first.starts_with(adapters);
       ++entry)
    layer.insert(*entry);
  return with_adapters_merged(layer, model).at(name);
}

// Adapters go on training if the target has the same ones in the same places. Otherwise what they learned
// joins the weights.
StoredModel open_run(const fs::path& folder) {
  const Checkpoint checkpoint = open_trained(folder);
  const Config config = checkpoint.config().config;
  const auto weights_for = [checkpoint, own = config.model](const TransformerOptions& target) {
    const bool merges =
        own.lora != target.lora || own.lora_alpha != target.lora_alpha || has_swaps(own, target);
    const auto stored = std::make_shared<const NamedTensors>(checkpoint.weights());
    StoredWeights weights;
    for (const auto& entry : *stored) {
      const std::string& name = entry.first;
      if (merges && is_adapter(name)) continue;
      const auto read = [=] {
        Tensor values = merges && name.ends_with(".weight") ? merged_weight(*stored, name, own)
                                                            : stored->at(name).copied_to(Device::cpu);
        checkpoint.release_pages();
        return values;
      };
      weights[name] = {entry.second.shape(), read};
    }
    return weights;
  };
  return {{config, checkpoint.assets(), checkpoint.assets_file()}, weights_for};
}

// data.download if that fetches this very folder, as an override of model.from may name any other.
std::string command_to_fetch(const fs::path& folder, const std::string& download) {
  const auto last_part = [](const fs::path& path) { return (path / "").parent_path().filename(); };
  std::istringstream words(download.find("hf download") != std::string::npos ? download : "");
  for (std::string word; words >> word;) {
    std::erase_if(word, [](char c) { return c == '"' || c == '\'' || c == ';'; });
    if (last_part(word.substr(word.find('=') + 1)) == last_part(folder)) return download;
  }
  return "hf download NAME --local-dir FOLDER";
}

StoredModel open_source(const Config& config) {
  const fs::path folder = config.from;
  std::error_code ignored;
  require(
      fs::is_directory(folder, ignored), "model.from: ", folder.string(),
      " is not a folder. Name a run or a Hugging Face model. heed downloads nothing; fetch a model with:\n  ",
      command_to_fetch(folder, config.data.download));
  if (fs::exists(folder / "config.json")) return open_hub_folder(folder);
  require(holds_run(folder) || has_manifest(folder), "model.from: ", folder.string(),
          " is not a run, and has no config.json as a Hugging Face folder does");
  return open_run(folder);
}

// Returns the names of the others.
std::vector<std::string> copy_what_fits(const Config& config, const StoredModel& source, const Task& task,
                                        const StreamedTensors& targets, bool is_quiet = false) {
  StoredWeights stored = source.weights(config.model);
  follow_swaps(stored, source.config.model, config.model);
  const bool has_other_classes = source.assets.contains("classes") &&
                                 source.assets["classes"] != task.assets().value("classes", ordered_json());
  std::set<std::string> unused;
  for (const auto& entry : stored) unused.insert(entry.first);
  std::vector<std::string> fresh;
  int64_t copied = 0;
  for (const auto& [name, target] : targets) {
    const auto found =
        stored.find(name == "head" && !stored.contains(name) ? "tokens" : name);  // no longer tied
    const bool is_cut = found != stored.end() && name == "positions" && config.task == "language" &&
                        target.shape[0] < found->second.shape[0];
    if (found == stored.end() || (found->second.shape != target.shape && !is_cut) ||
        (has_other_classes && name.starts_with("head."))) {
      if (!is_adapter(name)) fresh.push_back(name);
      continue;
    }
    unused.erase(found->first);
    ++copied;
    if (is_dry_run()) continue;
    const Tensor values = cast(found->second.read(), target.dtype);
    target.write(is_cut ? values.slice(0, 0, target.shape[0]) : values);
  }
  if (is_quiet) return fresh;
  note(fmt::format("{} of {} tensors start from {}", copied, copied + std::ssize(fresh), config.from));
  if (!fresh.empty()) note(fmt::format("These start fresh: {}", fmt::join(fresh, ", ")));
  if (!unused.empty())
    warn(fmt::format("this model has no place for these of model.from: {}", fmt::join(unused, ", ")));
  return fresh;
}

StoredModel open_pretrained(const Config& config) {
  std::error_code ignored;
  for (const fs::path& folder : {fs::path(config.from), fs::path(config.from).parent_path()}) {
    require(!fs::equivalent(folder, config.run.dir, ignored), "model.from lies in run.dir, ", config.run.dir,
            "; set another run.dir");
  }
  try {
    return open_source(config);
  } catch (const InputError&) {
    const fs::path last = fs::path(config.run.dir) / kLast;
    if (!has_manifest(last) && !has_manifest(older_of(last))) throw;
    StoredModel own = open_run(config.run.dir);
    if (own.config.from != config.from) throw;
    own.weights = [refusal = std::current_exception()](const TransformerOptions&) -> StoredWeights {
      std::rethrow_exception(refusal);
    };
    return own;
  }
}

}  // namespace

Config load_config(const fs::path& file, const std::vector<std::string>& overrides,
                   std::optional<StoredModel>* from) {
  const auto config_of_source = [from](const Config& own) {
    return from != nullptr ? from->emplace(open_pretrained(own)).config : open_pretrained(own).config;
  };
  return read_config(file, overrides, config_of_source).config;
}

std::vector<std::string> load_pretrained(const Config& config, const StoredModel& from, const Task& task,
                                         Engine& engine) {
  std::vector<std::string> fresh = copy_what_fits(config, from, task, engine.weights());
  engine.weights_changed();
  return fresh;
}

std::vector<std::string> fresh_weights(const Config& config, const StoredModel& from, const Task& task,
                                       bool is_quiet) {
  const ModelSpec spec = task.model_spec();
  Pool counting(Pool::Mode::dry);
  const AllocatorScope scope(counting);
  Parameters parameters;
  const std::unique_ptr<Model> model = spec.build_model(parameters);
  parameters.allocate(Device::cpu, DType::f32, 0);
  return copy_what_fits(config, from, task, streamed(parameters.weights()), is_quiet);
}

}  // namespace heed
