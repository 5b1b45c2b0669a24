// Gathers what the user set, from a file, those that it extends, and the command line.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "train/config/keys.h"
#include "train/config/load.h"
#include "train/config/types.h"

namespace heed::config {
namespace {

namespace fs = std::filesystem;
using Kind = Value::Kind;

constexpr size_t kMaxExtends = 16;

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

bool is_key(const std::string& name) { return std::ranges::count(known_keys(), name, &KnownKey::name) > 0; }

bool is_section(const std::string& name) {
  return std::ranges::any_of(known_keys(),
                             [&](const KnownKey& key) { return key.name.starts_with(name + '.'); });
}

// The key that `name` is short for, as `lr` is for optimizer.lr. `dropout` is the model's, not its
// attention's. What a program registers cannot take a name away from heed's own keys and sections.
std::optional<std::string> completed(const std::string& name) {
  std::set<std::string> builtin, added;
  for (const KnownKey& key : known_keys()) {
    const size_t dot = key.name.find('.');
    // It may also name a map of keys, as `rates` does.
    if (dot != std::string::npos && (key.name + '.').substr(dot + 1).starts_with(name + '.'))
      (key.is_builtin ? builtin : added).insert(key.name.substr(0, dot + 1) + name);
  }
  const auto& matches = !builtin.empty() || is_key(name) || is_section(name) ? builtin : added;
  return matches.size() == 1 ? std::optional(*matches.begin()) : std::nullopt;
}

void add_setting(Settings& settings, const std::string& name, const Value& value) {
  // A map of attention options without a kind adjusts the attention that it inherits.
  const bool adjusts = name == kAttention && value.kind == Kind::map && value.find("kind") == nullptr;
  if (is_key(name) ? !adjusts : !is_section(name)) {
    const auto [first, is_new] = settings.emplace(name, value);
    require(is_new, value.origin(), ": ", name, " is set twice, first at ", first->second.origin(),
            "; keep one");
    return;
  }
  require(value.kind == Kind::map || value.kind == Kind::null, value.origin(), ": ", name, " is ",
          shown(flow_yaml(value)), ", but must be a section of `key: value` lines");
  for (const Value& item : value.items) add_setting(settings, message(name, '.', item.key), item);
}

// `recipe` could hold an anchor before it was a key, and still can unless it names a recipe.
bool is_only_an_anchor(const Value& item) {
  const auto offers_it = [&](const TaskKind& task) { return task.recipes.contains(lowercase(item.text)); };
  if (item.aliased && item.key == "recipe")
    return lowercase(item.text) != kClassicRecipe &&
           std::ranges::none_of(Registry<TaskKind>::all(), offers_it);
  return item.aliased && !is_key(item.key) && !is_section(item.key);
}

Settings read_file(const fs::path& file, std::vector<fs::path> extenders) {
  const Value root = read_yaml_file(file);
  if (root.kind != Kind::map && root.kind != Kind::null) {
    refuse(root.origin(), ": a config is made of `key: value` lines, such as `task: ", default_task(), '`');
  }
  Settings settings;
  for (const Value& item : root.items) {
    if (item.key != "extends" && !is_only_an_anchor(item)) add_setting(settings, item.key, item);
  }
  const Value* extends = root.find("extends");
  if (extends == nullptr || extends->kind == Kind::null) return overlay({}, settings);

  const std::string base = Path::read(*extends).value_or("");
  std::error_code unreadable;
  require(fs::is_regular_file(base, unreadable), extends->origin(),
          ": extends must name one config file, and ", shown(base.empty() ? flow_yaml(*extends) : base),
          " is none");
  extenders.push_back(file);
  for (const fs::path& extender : extenders) {
    require(!fs::equivalent(extender, base, unreadable), extends->origin(), ": extends leads back to ",
            shown(base), "; break the cycle");
  }
  require(extenders.size() <= kMaxExtends, extends->origin(), ": extends goes more than ", kMaxExtends,
          " files deep");
  Settings inherited = read_file(base, std::move(extenders));
  inherited.erase("run.dir");  // two configs must not share a folder by accident
  return overlay(std::move(inherited), settings);
}

Settings read_override(const std::string& argument) {
  const auto source = std::make_shared<Source>(
      Source{message("override '", shown(argument), "'"), fs::current_path(), false});
  const size_t equals = argument.find('=');
  require(equals != std::string::npos && equals > 0 && equals + 1 < argument.size(), source->name,
          ": write key=value without spaces, such as optimizer.lr=3e-4");
  const std::string name = argument.substr(0, equals), text = argument.substr(equals + 1);
  require(name != "extends", source->name, ": extends can only be set in a file");
  // A lone scalar is taken as typed, so that *.txt and `notes #2.txt` need no second pair of quotes.
  Value value{.kind = Kind::plain, .text = text, .source = source};
  if (text.find_first_of("[{\"'") == text.find_first_not_of(' ')) value = parse_yaml(text, source);
  if (lowercase(text) == "null" || text == "~") value = {};
  value.source = source;
  Settings settings;
  add_setting(settings, completed(name).value_or(name), value);
  return settings;
}

// The Damerau-Levenshtein distance: letters added, dropped, changed, or swapped with a neighbour.
size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> before, last, row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    before = std::exchange(last, row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({last[j] + 1, row[j - 1] + 1, last[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        row[j] = std::min(row[j], before[j - 2] + 1);
    }
  }
  return row.back();
}

}  // namespace

std::string near_miss(const std::string& typed, const std::vector<std::string>& words) {
  if (words.empty()) return "";
  // Other programs' names come first: edit distance alone would suggest cpu for gpu, and kv_heads for
  // num_heads.
  std::string lower = lowercase(shown(typed));
  for (const auto& [theirs, ours] : {std::pair("gpu", "cuda"),
                                     {"rope", "rotary"},
                                     {"rmsnorm", "rms"},
                                     {"layernorm", "layer"},
                                     {"bfloat", "bf"},
                                     {"float", "fp"},
                                     {"learning_rate", "lr"},
                                     {"num_", ""},
                                     {"n_", ""}}) {
    if (last_part(lower).starts_with(theirs)) lower.replace(lower.rfind('.') + 1, std::strlen(theirs), ours);
  }
  const std::string nearest = nearest_word(lower, words);
  return edit_distance(lower, nearest) <= std::max<size_t>(1, last_part(lower).size() / 3) ? nearest : "";
}

void refuse_unknown_keys(const Settings& settings, const Keys& keys) {
  const auto unknown =
      std::ranges::find_if(settings, [](const auto& setting) { return !is_key(setting.first); });
  if (unknown == settings.end()) return;
  const auto& [name, value] = *unknown;
  // A word may be a typo for a section, for a key, or for a key without its section.
  std::vector<std::string> words = {"extends"};
  for (const KnownKey& known : known_keys()) {
    const std::string& key = known.name;
    if (is_of_attention(key) || std::ranges::count(keys, key, &Key::name) > 0)
      words.insert(words.end(), {key, key.substr(0, key.find('.')), key.substr(key.find('.') + 1)});
  }
  std::string guess =
      std::ranges::count(words, last_part(name)) > 0 ? last_part(name) : near_miss(name, words);
  // As other trainers name them: batch_size, or warmup_steps.
  if (const std::string start = name.substr(0, name.rfind('_'));
      guess.empty() && std::ranges::count(words, start) > 0)
    guess = start;
  refuse(value.origin(), ": unknown key '", shown(name), "'",
         guess.empty() ? "; `train check` lists the keys of a config's task"
                       : suggestion(completed(guess).value_or(guess)));
}

Settings read_settings(const fs::path& file) { return read_file(file, {}); }

Settings read_overrides(const std::vector<std::string>& overrides) {
  Settings settings;
  for (const std::string& argument : overrides) {
    for (auto& [name, value] : read_override(argument)) settings[name] = std::move(value);
  }
  return settings;
}

Settings overlay(Settings base, const Settings& top) {
  if (top.contains("model.attention")) {
    std::erase_if(
        base, [](const auto& setting) { return is_of_attention(setting.first) && is_key(setting.first); });
  }
  // Likewise, other data or another optimizer drops the keys that were meant for the old one.
  const auto optimizer = top.find("optimizer.name");
  for (const KnownKey& key : known_keys()) {
    if (top.contains("data.path") && (key.traits & kTiedToData) != 0) base.erase(key.name);
    if (optimizer != top.end() && !key.optimizers.empty() && !Word{key.optimizers}.read(optimizer->second))
      base.erase(key.name);
  }
  // A run has one length, in any of these units.
  const auto lengths = {"train.steps", "train.epochs", "train.total_tokens"};
  const char* given = nullptr;
  for (const char* name : lengths) {
    if (!top.contains(name) || top.at(name).kind == Kind::null) continue;
    if (given != nullptr)
      refuse(top.at(name).origin(), ": ", name, " and ", given, " are both set; keep one");
    given = name;
    for (const char* inherited : lengths) base.erase(inherited);
  }
  for (const auto& [name, value] : top) {
    if (value.kind == Kind::null && (name == "train.steps" || name == "run.dir")) {
      base.erase(name);
    } else {
      base[name] = value;
    }
  }
  return base;
}

}  // namespace heed::config

namespace heed {

std::string nearest_word(std::string_view word, const std::vector<std::string>& words) {
  constexpr size_t kMaxCompared = 100;
  const std::string typed = lowercase(std::string(word.substr(0, kMaxCompared)));
  return *std::ranges::min_element(
      words, {}, [&](const std::string& known) { return config::edit_distance(typed, known); });
}

}  // namespace heed
