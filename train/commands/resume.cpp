// The command line's side of taking up a run again.
#include <fmt/format.h>

#include <cerrno>

#include "core/log.h"
#include "data/files/find.h"
#include "train/commands/shared.h"
#include "train/config/keys.h"
#include "train/optimizers/optimizer.h"

namespace heed {
namespace {

using Words = std::vector<std::string>;

// Whether all that the override sets passes the test.
template <class Test>
bool sets_only(const std::string& word, const Test& test) {
  return std::ranges::all_of(config::read_overrides({word}),
                             [&](const auto& setting) { return test(setting.first); });
}

std::optional<Config> config_of_run(const std::filesystem::path& run) try {
  std::error_code unreachable;
  if (!exists(run, unreachable)) return std::nullopt;
  for (const std::filesystem::path& folder : {run / kLast, older_of(run / kLast), run / kBest}) {
    if (std::optional<Config> stored = config_in(folder)) return stored;
  }
  return read_config(run / kConfigFile).config;
} catch (const InputError&) {
  return std::nullopt;
}

}  // namespace

void keep_sticky_keys(Config& config, const Arguments& arguments, const ProcessGroup& group) {
  using namespace config;
  std::optional<Config> stored =
      group.is_leader() && !arguments.overwrite ? config_of_run(config.run.dir) : std::nullopt;
  Value kept{.kind = Value::Kind::map};
  for (const Key& key : stored ? keys_of(*stored) : Keys()) {
    if (key.has(kSticky)) kept.items.emplace_back(key.write()).key = key.name;
  }
  kept = parse_yaml(group.from_leader(flow_yaml(kept)), std::make_shared<Source>(Source{config.run.dir}));
  for (const Key& key : keys_of(config)) {
    const Value* value = kept.find(key.name);
    if (value == nullptr || flow_yaml(*value) == flow_yaml(key.write())) continue;
    const Settings given = overlay(read_settings(arguments.target), read_overrides(arguments.overrides));
    if (!given.contains(key.name) || given.at(key.name).kind == Value::Kind::null) key.read(*value);
  }
}

void find_rewound_folder(Config& config, const Arguments& arguments) {
  Words fewer = arguments.overrides;
  std::string folder = config.run.dir;
  for (auto i = std::ssize(fewer) - 1; i >= 0 && !holds_run(folder); --i) {
    if (!sets_only(fewer[i], is_rewindable)) continue;
    fewer.erase(fewer.begin() + i);
    try {
      folder = load_config(arguments.target, fewer).run.dir;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): two keys may be valid only together
    }
  }
  if (holds_run(folder)) config.run.dir = folder;
}

std::string command_for(const Arguments& arguments, const RunFolder& folder, const Words& more) {
  Words last = {"run.dir=" + folder.location().string()}, words = {arguments.target};
  if (!std::filesystem::exists(words[0]))
    words[0] = folder.location() / kConfigFile;  // It has moved with the run.
  last.insert(last.end(), more.begin(), more.end());
  const auto is_set_again = [&](const std::string& key) {
    return std::ranges::any_of(last, [&](const std::string& word) { return word.starts_with(key + '='); });
  };
  std::ranges::copy_if(arguments.overrides, back_inserter(words),
                       [&](const std::string& word) { return !sets_only(word, is_set_again); });
  words.insert(words.end(), arguments.passed_on.begin(), arguments.passed_on.end());
  words.insert(words.end(), last.begin(), last.end());
  std::string command = shell_word(program_invocation_name);
  for (const std::string& word : words) command += ' ' + shell_word(word);
  return command;
}

std::string advice_on_divergence(const Arguments& arguments, const Config& config, const RunFolder& folder) {
  // A comparison's run must stay as its name says.
  if (exists(folder.location().parent_path() / kComparisonMark))
    return "Try a lower optimizer.lr or a longer optimizer.warmup";
  constexpr double kHighestAdvised = 0.01;  // A third of an absurd rate is absurd too.
  const auto [step, climb] = folder.find_climb();
  // The highest rate that the run had stood.
  const OptimizerConfig& optimizer = config.optimizer;
  const double stood = climb < optimizer.warmup
                           ? learning_rate(optimizer, std::max<int64_t>(climb, 1), config.train.steps)
                           : optimizer.lr;
  Words changes = {"--rewind", std::to_string(step),
                   fmt::format("optimizer.lr={:.2g}", std::min(stood / 3, kHighestAdvised))};
  if (optimizer.min_lr > 0) changes.emplace_back("optimizer.min_lr=null");  // which then follows lr
  return fmt::format(
      "{}This goes back to step {} with a lower rate; a longer optimizer.warmup may help too:\n  {}",
      climb > 1 ? fmt::format("The loss was last at its lowest near step {}. ", climb) : "", step,
      command_for(arguments, folder, changes));
}

}  // namespace heed
