#include "train/commands/compare/compare.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "train/config/keys.h"
#include "train/config/load.h"
#include "train/run/pretrained/pretrained.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using config::shown;
using Words = std::vector<std::string>;

constexpr size_t kMostRuns = 256;

// An override with several values.
struct Sweep {
  std::string key;
  Words values;

  bool is(const std::string& name) const { return full_name_of(key) == full_name_of(name); }
  std::string last_part() const { return key.substr(key.rfind('.') + 1); }
};

struct SortedOverrides {
  Words fixed;
  std::vector<Sweep> compared;
  Words seeds = {""};
};

void check_sweep(const Sweep& sweep) {
  require(!sweep.is("run.dir"), "run.dir names the comparison's one folder, and cannot list values");
  for (const std::string& value : sweep.values) {
    require(!value.empty(), sweep.key, " lists an empty value; remove the comma, or write null");
    require(std::ranges::count(sweep.values, value) == 1, sweep.key, " lists ", shown(value), " twice");
  }
}

SortedOverrides sort_overrides(const Words& overrides) {
  SortedOverrides sorted;
  std::vector<Sweep> sweeps;
  for (const std::string& word : overrides) {
    const size_t equals = word.find('=');
    const Sweep sweep = {word.substr(0, equals), split_values(word.substr(equals + 1))};
    if (sweep.values.size() == 1 || word.substr(equals + 1) == ",") {
      sorted.fixed.push_back(word);
    } else {
      sweeps.push_back(sweep);
    }
  }
  require(!sweeps.empty(), "compare needs a key with values between commas, such as ",
          "model.attention=full,flash or 'model.attention=flash,{kind: flash, window: 32}'");
  size_t runs = 1;
  for (const Sweep& sweep : sweeps) {
    require((runs *= sweep.values.size()) <= kMostRuns, "a comparison takes at most ", kMostRuns, " runs");
    check_sweep(sweep);
    require(std::ranges::count_if(sweeps, [&](const Sweep& other) { return other.is(sweep.key); }) == 1,
            full_name_of(sweep.key), " lists values twice; join the lists");
    if (sweep.is("run.seed") && sweeps.size() > 1) {
      sorted.seeds = sweep.values;
    } else {
      sorted.compared.push_back(sweep);
    }
  }
  return sorted;
}

// The last key changes fastest.
std::vector<Words> combinations(const std::vector<Sweep>& sweeps) {
  std::vector<Words> all = {{}};
  for (const Sweep& sweep : sweeps) {
    for (const Words& start : std::exchange(all, {})) {
      for (const std::string& value : sweep.values) all.emplace_back(start).push_back(value);
    }
  }
  return all;
}

void add_run(ComparisonPlan& plan, const fs::path& file, const SortedOverrides& sorted, const Words& values,
             const std::string& seed) {
  Words& overrides = plan.overrides.emplace_back(sorted.fixed);
  std::string readable, exact;
  for (size_t i = 0; i < values.size(); ++i) {
    const std::string start = message(i > 0 ? "-" : "", sorted.compared[i].last_part(), '_');
    readable += start + file_name_safe(values[i]);
    exact += start + values[i];
    overrides.push_back(sorted.compared[i].key + '=' + values[i]);
  }
  if (!seed.empty()) overrides.push_back("run.seed=" + seed);
  const std::string end = seed.empty() ? "" : "-seed_" + seed;
  StudyRun run = {.name = folder_name(readable + end, exact + end), .values = values, .seed = seed};
  try {
    run.config = load_config(file, overrides);
  } catch (const InputError& error) {
    run.error = error.what();
  }
  plan.study.runs.push_back(run);
}

// run.dir if it is set, and else a name like a run's.
fs::path folder_of(const Arguments& arguments, const SortedOverrides& sorted, const Words& valid) {
  const fs::path file = arguments.target;
  std::string folder = load_config(file, valid).run.dir;
  if (config::overlay(config::read_settings(file), config::read_overrides(valid)).contains("run.dir"))
    return folder;
  std::string suffix = "-compare";
  for (const Sweep& sweep : sorted.compared) suffix += '-' + sweep.last_part();
  if (arguments.equal_parameters) suffix += "-equal";
  try {
    return load_config(file, sorted.fixed).run.dir + suffix;
  } catch (const InputError&) {
    return folder + suffix;  // the config is whole only with the compared keys
  }
}

}  // namespace

Words split_values(const std::string& text) {
  Words values(1);
  int depth = 0;
  char quote = 0, before = ',';  // `before` is the last character that was no space
  bool escaped = false;
  for (const char c : text) {
    if (quote != 0) {
      if (c == quote && !escaped) quote = 0;
      escaped = quote == '"' && c == '\\' && !escaped;
    } else if (c == '"' || c == '\'') {
      // Inside a word, as in it's.txt, a quote opens nothing. After one, it is the second half of ''.
      if (std::string_view(",[{:'").find(before) != std::string_view::npos) quote = c;
    } else if (c == '[' || c == '{') {
      ++depth;
    } else if (c == ']' || c == '}') {
      depth = std::max(depth - 1, 0);
    }
    if (c != ' ') before = c;
    if (c == ',' && depth == 0 && quote == 0) {
      values.emplace_back();
    } else if (c != ' ' || !values.back().empty()) {
      values.back() += c;
    }
  }
  for (std::string& value : values) value.erase(value.find_last_not_of(' ') + 1);
  return values;
}

std::string full_name_of(const std::string& key) try {
  const config::Settings settings = config::read_overrides({key + "=0"});
  return settings.begin()->first;
} catch (const InputError&) {
  return key;  // a section, whose values are maps
}

ComparisonPlan plan_comparison(const Arguments& arguments) {
  const SortedOverrides sorted = sort_overrides(arguments.overrides);
  ComparisonPlan plan;
  Study& study = plan.study;
  for (const Sweep& sweep : sorted.compared) study.keys.push_back(sweep.key);
  for (const std::string& key : arguments.best_over) {
    const auto sweep = std::ranges::find_if(sorted.compared, [&](const Sweep& each) { return each.is(key); });
    require(sweep != sorted.compared.end() && !sweep->is("run.seed"), "--best-over ", shown(key),
            " must name a key that lists values, other than run.seed");
    study.tuned.insert(sweep - sorted.compared.begin());
  }
  for (const std::string& seed : sorted.seeds) {
    for (const Words& values : combinations(sorted.compared))
      add_run(plan, arguments.target, sorted, values, seed);
  }
  if (arguments.equal_parameters) equalize_parameters(arguments.target, plan);
  const auto valid = std::ranges::find(study.runs, "", &StudyRun::error);
  require(valid != study.runs.end(), study.runs.front().error);
  require(study.tuned.empty() || valid->config->data.validation.is_set(),
          "--best-over chooses by the validation loss, but data.validation is off");
  plan.folder = folder_of(arguments, sorted, plan.overrides[valid - study.runs.begin()]);
  return plan;
}

}  // namespace heed
