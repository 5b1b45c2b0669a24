// `train report`: a study of runs that exist. Its keys are those in which their configs differ.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>

#include "core/log.h"
#include "data/files/find.h"
#include "data/files/json.h"
#include "train/commands/compare/compare.h"
#include "train/commands/shared.h"
#include "train/config/keys.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

bool is_run(const fs::path& folder) {
  return fs::is_directory(folder) && holds_run(folder) && fs::exists(folder / kConfigFile);
}

// Those of a comparison keep its order, and so their colours.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  if (is_there(folder / kComparisonFile)) {
    const auto comparison = stored_json(MappedFile::open(folder / kComparisonFile).bytes());
    for (const auto& run : comparison.contains("runs") ? comparison["runs"] : nlohmann::ordered_json())
      entries.push_back(folder / run.value("dir", ""));
  }
  const std::set<fs::path> all(fs::directory_iterator(folder), {});
  entries.insert(entries.end(), all.begin(), all.end());
  return entries;
}

// A folder that is no run stands for the runs in it.
std::vector<fs::path> runs_named(const Words& names) {
  std::vector<fs::path> runs;
  std::set<fs::path> taken;
  for (const fs::path name : names) {
    require(fs::is_directory(name), name.string(), " is not a folder. Name runs, or a folder of runs");
    std::vector<fs::path> found = is_run(name) ? std::vector{name} : entries_of(name);
    std::erase_if(found, std::not_fn(is_run));
    // A shell's runs/* also names an earlier report.
    require(!found.empty() || (names.size() > 1 && is_there(name / kComparisonMark)), name.string(),
            " is neither a run nor a folder of runs");
    std::ranges::copy_if(found, std::back_inserter(runs),
                         [&](const fs::path& run) { return taken.insert(fs::canonical(run)).second; });
  }
  require(!runs.empty(), "none of these folders holds a run");
  return runs;
}

StudyRun read_run(const fs::path& folder) {
  const Config config = read_stored_config(folder / kConfigFile).config;
  StudyRun run = {.name = folder.string(), .config = config};
  run.history.read(folder);
  if (fs::exists(folder / kSummaryFile)) {
    run.summary = stored_json(MappedFile::open(folder / kSummaryFile).bytes());
    require(run.summary.is_object(), (folder / kSummaryFile).string(),
            " is damaged; train the run again to restore it");
  }
  return run;
}

// As a user would type it: only the options that are not the kind's defaults.
std::string attention_text(const Config& config) {
  Words layers;
  for (const AttentionOptions& options : config.model.attention) {
    const AttentionOptions plain = {.kind = options.kind,
                                    .causal = Registry<TaskKind>::at(config.task).causal,
                                    .dropout = config.model.dropout};
    const config::Value usual = config::attention_value({plain});
    config::Value own = config::attention_value({options});
    std::erase_if(own.items, [&](const config::Value& item) {
      return item.key != "kind" && config::flow_yaml(item) == config::flow_yaml(*usual.find(item.key));
    });
    layers.push_back(own.items.size() == 1 ? options.kind : config::flow_yaml(own));
  }
  return layers.size() == 1 ? layers[0] : fmt::format("[{}]", fmt::join(layers, ", "));
}

// Each key's value in each run, but for those that cannot change a result.
struct KeyValues {
  Words order;
  std::map<std::string, Words> values;
};

KeyValues values_of_keys(const std::vector<StudyRun>& runs) {
  KeyValues all;
  for (size_t i = 0; i < runs.size(); ++i) {
    Config config = *runs[i].config;
    for (const config::Key& key : config::keys_of(config)) {
      if (key.has(config::kIncidental)) continue;
      const auto [values, is_new] = all.values.try_emplace(key.name, runs.size(), "null");
      if (is_new) all.order.push_back(key.name);
      const config::Value value = key.write().as_list().size() == 1 ? key.write().as_list()[0] : key.write();
      values->second[i] = key.name == config::kAttention ? attention_text(config)
                          : value.is_scalar()            ? value.text
                                                         : config::flow_yaml(value);
    }
  }
  return all;
}

size_t distinct(const std::vector<StudyRun>& runs, const Words& also) {
  std::set<std::pair<Words, std::string>> kinds;
  for (size_t i = 0; i < runs.size(); ++i) kinds.emplace(runs[i].values, also[i]);
  return kinds.size();
}

// A key that only follows others, as optimizer.min_lr does, gets a note and no column.
void choose_keys(Study& study, const Words& best_over) {
  std::vector<StudyRun>& runs = study.runs;
  KeyValues all = values_of_keys(runs);
  const auto differs = [&](const std::string& key) {
    return std::set(all.values[key].begin(), all.values[key].end()).size() > 1;
  };
  const auto add = [&](const std::string& key, const Words& values) {
    study.keys.push_back(key);
    for (size_t i = 0; i < runs.size(); ++i) runs[i].values.push_back(values[i]);
  };
  Words tuned, followers;
  for (const std::string& key : best_over) {
    tuned.push_back(full_name_of(key));
    require(differs(tuned.back()) && tuned.back() != "run.seed", "--best-over ", config::shown(key),
            " must name a key in which the runs differ, other than run.seed");
  }
  const auto is_tuned = [&](const std::string& key) { return std::ranges::count(tuned, key) > 0; };
  std::ranges::stable_sort(all.order, {}, [&](const std::string& key) {
    return key == config::kAttention ? 0 : is_tuned(key) ? 1 : 2;
  });
  for (const std::string& key : all.order) {
    if (key == "run.seed" || !differs(key)) continue;
    if (is_tuned(key)) study.tuned.insert(study.keys.size());
    if (is_tuned(key) || distinct(runs, all.values[key]) > distinct(runs, Words(runs.size()))) {
      add(key, all.values[key]);
    } else {
      followers.push_back(key);
    }
  }
  if (!followers.empty())
    study.notes.push_back(fmt::format("The runs also differ in {}.", fmt::join(followers, ", ")));

  Words names(runs.size());
  std::ranges::transform(runs, names.begin(), &StudyRun::name);
  if (runs.size() == 1 || distinct(runs, all.values["run.seed"]) < runs.size()) return add("run", names);
  if (study.keys.empty()) add("task", all.values["task"]);
  for (size_t i = 0; i < runs.size() && differs("run.seed"); ++i) runs[i].seed = all.values["run.seed"][i];
}

// Numbers ascend, and other values stay in the order in which they first came.
void sort_runs(std::vector<StudyRun>& runs) {
  std::map<std::string, double> places;
  for (const StudyRun& run : runs) {
    for (const std::string& value : run.values)
      places.emplace(value, number_in(value).value_or(static_cast<double>(places.size())));
  }
  const auto place = [&](const std::string& value) { return places.at(value); };
  std::ranges::stable_sort(runs, [&](const StudyRun& a, const StudyRun& b) {
    return std::ranges::lexicographical_compare(a.values, b.values, {}, place, place);
  });
}

// A run that refuses a context gets a note. Only if there is no score at all is the report refused.
void score_again(Study& study, const Words& overrides) {
  std::string refusal;
  for (const StudyRow& row : rows_of(study)) {
    for (const StudyRun* run : row.shown.runs) {
      if (!run->has_finished()) continue;
      note(run->name + ':');
      for (const int64_t context : listed_contexts(overrides)) {
        try {
          study.runs[run - study.runs.data()].by_context.emplace(
              context, score_at_context({.target = run->name, .overrides = overrides}, context));
        } catch (const InputError& error) {
          refusal = message(run->name, " has no score at context ", context, ": ", error.what());
          study.notes.push_back(refusal);
        }
      }
    }
  }
  require(refusal.empty() || !study.contexts().empty(), refusal);
}

}  // namespace

int report_command(const Arguments& arguments) {
  require(!arguments.output.value_or("").empty(), "--output DIR is missing: it names the report's folder");
  const fs::path folder = *arguments.output;
  const bool is_report = is_there(folder / kComparisonMark) && !is_there(folder / kComparisonFile);
  require(!is_reserved_by_a_run(folder) && (is_report || !is_there(folder) || is_as_good_as_empty(folder)),
          "--output ", folder.string(),
          " is neither an earlier report nor an empty folder, so heed leaves it alone");
  require(arguments.overrides.empty() || !listed_contexts(arguments.overrides).empty(),
          "report takes overrides only to score the runs again, with data.context=A,B among them");

  Study study;
  for (const fs::path& run : runs_named(arguments.runs)) {
    const StudyRun &last = study.runs.emplace_back(read_run(run)), &first = study.runs.front();
    require(last.config->task == first.config->task, first.name, " has task ", first.config->task, " and ",
            last.name, " has task ", last.config->task, ", so their scores cannot be compared");
  }
  choose_keys(study, arguments.best_over);
  sort_runs(study.runs);
  if (!arguments.overrides.empty()) score_again(study, arguments.overrides);

  make_folder(folder);
  const HeldFolder held(folder, kComparisonMark);
  require(held.try_lock(), folder.string(), " is locked: another process is writing there");
  held.use([&](const fs::path& path) { save_study(study, path); });
  std::cout << table_text(study_table(study)) << std::flush;
  for (const std::string& text : notes_on(study)) note(text);
  note("Report: " + (held.location() / kReportFile).string());
  return 0;
}

}  // namespace heed
