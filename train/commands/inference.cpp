// `train eval` and `train predict`.
#include <algorithm>
#include <cmath>
#include <iostream>

#include "core/log.h"
#include "train/commands/compare/compare.h"
#include "train/commands/shared.h"
#include "train/config/keys.h"
#include "train/tasks/outputs.h"

namespace heed {
namespace {

using Reads = TaskRequest::Reads;

// The model that a command names: a run, a checkpoint or a Hugging Face folder.
struct TrainedModel {
  // Refuses overrides that would make it another model. Another attention is let through: loading the weights
  // shows whether they fit it.
  explicit TrainedModel(const Arguments& arguments) {
    LoadedConfig loaded;
    if (std::filesystem::exists(std::filesystem::path(arguments.target) / "config.json")) {
      // As the start of a run without a file, whose data is at first the folder itself.
      const std::string folder = config::flow_yaml(config::Word::write(arguments.target));
      std::vector<std::string> overrides = {"model.from=" + folder, "data.path=" + folder};
      overrides.insert(overrides.end(), arguments.overrides.begin(), arguments.overrides.end());
      loaded.config = load_config("/dev/null", overrides, &published);
      require(published.has_value(), "model.from cannot be null: it is ", arguments.target);
      if (loaded.config.data.paths != std::vector{loaded.config.from}) loaded.overridden = {"data.path"};
    } else {
      loaded = checkpoint.emplace(open_trained(arguments.target)).config(arguments.overrides);
      assets = checkpoint->assets();
    }
    config = std::move(loaded.config);
    overridden = std::move(loaded.overridden);
    for (const auto& [key, before, after] : changes(config::kStructural)) {
      refuse(key, " cannot be ", after, ": the model in ", arguments.target, " was trained with ", before,
             ". Remove the override");
    }
    // The run may have come from a machine with a GPU.
    RunConfig& run = config.run;
    if (run.device == DeviceChoice::cuda && !is_overridden("run.device"))
      run.device = DeviceChoice::automatic;
    if (run.precision == Precision::fp8) run.precision = Precision::automatic;  // It is for training only.
    hardware = choose_hardware(run);
  }

  bool is_overridden(const std::string& key) const { return std::ranges::count(overridden, key) > 0; }
  std::vector<ConfigDifference> changes(config::Traits traits) const {
    return checkpoint ? run_differences(checkpoint->config().config, config, traits)
                      : std::vector<ConfigDifference>();
  }

  std::unique_ptr<Task> open(Reads reads, Split split = Split::test) const {
    if (checkpoint) return open_task(config, {reads, &assets, split, nullptr, checkpoint->assets_file()});
    require(reads != Reads::one_split, config.from,
            " is no run, and has no data of its own; give it data.path=FILE");
    return open_task(config, {.reads = reads, .from = &*published});
  }

  void load_into(Engine& engine, const Task& task) const {
    if (checkpoint) return checkpoint->load_into(engine);
    const std::vector<std::string> lacking = load_pretrained(config, *published, task, engine);
    require(lacking.empty(), config.from, " lacks ", lacking.empty() ? "" : lacking[0],
            ", which these overrides need");
  }

  std::optional<Checkpoint> checkpoint;  // none for a Hugging Face folder
  nlohmann::ordered_json assets;
  std::optional<StoredModel> published;
  Config config;
  std::vector<std::string> overridden;
  Hardware hardware;
};

TrainedModel open_model(const Arguments& arguments) {
  try {
    return TrainedModel(arguments);
  } catch (const InputError& error) {
    const bool may_be_input =
        arguments.input.empty() && std::ranges::any_of(arguments.overrides, [&](const std::string& word) {
          return std::string_view(error.what()).find(word) != std::string_view::npos;
        });
    refuse(error.what(), may_be_input ? "\nAn INPUT that looks like key=value goes last, after --" : "");
  }
}

nlohmann::ordered_json score_run(const Arguments& arguments) {
  const TrainedModel model(arguments);
  if (arguments.output) {
    require_not_a_source("--output", *arguments.output, "", model.config);
    require_output_file("--output", *arguments.output, Output::text);
  }
  const bool other_data = model.is_overridden("data.path") && !arguments.split;
  const Split split = other_data || arguments.split == "test" ? Split::test : Split::validation;
  const auto task = model.open(other_data ? Reads::other_data : Reads::one_split, split);
  if (!other_data && model.checkpoint) {
    const auto change = model.checkpoint->first_change_in(*task);
    if (change) warn("this is not the data that the run had: " + *change);
    for (const ConfigDifference& each : model.changes(config::kSplitsData))
      warn(each.key + " is not the run's own, so the score may count examples that it trained on");
  }

  // Padding a short file to a batch is wasted work. The run's own splits keep it, to round as training did.
  Config config = model.config;
  if (other_data)
    config.train.batch = std::clamp<int64_t>(task->dataset(split)->size(), 1, config.train.batch);
  Engine engine(config, model.hardware, task->model_spec(), Purpose::inference);
  model.load_into(engine, *task);
  note(message("Scoring ", model.checkpoint ? message("step ", model.checkpoint->state().step) : "it", " on ",
               other_data ? "all of data.path" : message("the ", name_of(split), " split"), ", on ",
               model.hardware.description));
  Evaluation evaluation;
  if (arguments.output) {
    const ResultsCsv csv = task->results_csv(split);
    write_output(*arguments.output, Output::text, [&](OutputFile& file) {
      file.write(csv.header);
      evaluation = engine.evaluate(*task->dataset(split), [&](const Batch& batch, const auto& results) {
        file.write(csv.lines_of(batch, results));
      });
    });
  } else {
    evaluation = engine.evaluate(*task->dataset(split));
  }
  if (!std::isfinite(evaluation.loss)) {
    throw Error(
        message("the loss is ", evaluation.loss, " in ", model.hardware.precision, ", so there is no score"));
  }
  return task->metrics(evaluation);
}

bool sets_context(const std::string& word) {
  return word.starts_with("context=") || word.starts_with("data.context=");
}

}  // namespace

std::set<int64_t> listed_contexts(const std::vector<std::string>& overrides) {
  std::set<int64_t> contexts;
  const auto word = std::find_if(overrides.rbegin(), overrides.rend(), sets_context);
  if (word == overrides.rend()) return contexts;
  for (const std::string& text : split_values(word->substr(word->find('=') + 1))) {
    const config::Value value = {.kind = config::Value::Kind::plain, .text = text};
    const std::optional<int64_t> context = config::Count{1, config::kMaxContext}.read(value);
    require(context.has_value(), "data.context lists '", config::shown(text),
            "', but each must be a whole number from 1 to ", config::kMaxContext);
    contexts.insert(*context);
  }
  return contexts;
}

nlohmann::ordered_json score_at_context(Arguments arguments, int64_t context) {
  std::erase_if(arguments.overrides, sets_context);
  arguments.overrides.push_back(message("data.context=", context));
  return score_run(arguments);
}

int eval_command(const Arguments& arguments) {
  require(arguments.output != "", "--output '' must name a file");
  const auto lists_contexts = [](const std::string& word) {
    return sets_context(word) && word.find(',') != std::string::npos;
  };
  if (std::ranges::none_of(arguments.overrides, lists_contexts)) {
    std::cout << metrics_text(score_run(arguments));
    return 0;
  }
  require(!arguments.output, "--output takes the results of one context, but data.context lists several");
  auto list = nlohmann::ordered_json::array();
  const std::set<int64_t> contexts = listed_contexts(arguments.overrides);
  // The longest is the likeliest to be refused, so it goes first.
  for (const int64_t context : std::vector(contexts.rbegin(), contexts.rend())) {
    nlohmann::ordered_json scores = {{"context", context}};
    scores.update(score_at_context(arguments, context));
    list.insert(list.begin(), scores);
  }
  std::cout << metrics_text(list);
  return 0;
}

int predict_command(const Arguments& arguments) {
  require(arguments.output != "", "--output '' must name a file");
  const TrainedModel model = open_model(arguments);
  if (arguments.output) require_not_a_source("--output", *arguments.output, arguments.input, model.config);
  const auto task = model.open(Reads::nothing);
  Engine engine(model.config, model.hardware, task->model_spec(), Purpose::inference);
  model.load_into(engine, *task);
  engine.with_model([&](const LoadedModel& loaded) {
    if (arguments.output) return task->predict_into(loaded, arguments.input, *arguments.output);
    task->predict(loaded, arguments.input, std::cout);
  });
  return 0;
}

}  // namespace heed
