#include "train/commands/compare/compare.h"

#include <algorithm>
#include <optional>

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
struct Listing {
  std::string key;
  Words values;

  bool is(const std::string& name) const { return key == name || "run." + key == name; }
};

struct SortedOverrides {
  Words fixed;
  Listing compared;
  std::optional<Listing> seeds;
};

void check_listing(const Listing& listing) {
  require(!listing.is("run.dir"), "run.dir names the comparison's one folder, and cannot list values");
  require(listing.values.size() <= kMostRuns, "a comparison takes at most ", kMostRuns, " runs");
  for (const std::string& value : listing.values) {
    require(!value.empty(), listing.key, " lists an empty value; remove the comma, or write null");
    require(std::ranges::count(listing.values, value) == 1, listing.key, " lists ", shown(value), " twice");
  }
}

SortedOverrides sort_overrides(const Words& overrides) {
  SortedOverrides sorted;
  std::vector<Listing> listings;
  for (const std::string& word : overrides) {
    const size_t equals = word.find('=');
    const Listing listing = {word.substr(0, equals), split_values(word.substr(equals + 1))};
    if (listing.values.size() == 1 || word.substr(equals + 1) == ",") {
      sorted.fixed.push_back(word);
    } else {
      check_listing(listing);
      listings.push_back(listing);
    }
  }
  require(!listings.empty(), "compare needs a key with values between commas, such as ",
          "model.attention=full,flash or 'model.attention=flash,{kind: flash, window: 32}'");
  std::ranges::stable_partition(listings, [](const Listing& listing) { return !listing.is("run.seed"); });
  sorted.compared = listings.front();
  if (listings.size() == 1) return sorted;
  require(listings.size() == 2 && listings[1].is("run.seed") && !listings[0].is("run.seed"), listings[0].key,
          " and ", listings[1].key, " both list values, but compare takes one key, and run.seed beside it.\n",
          "A single value that holds a comma needs quotes of its own: 'key=\"a,b\"'");
  sorted.seeds = listings[1];
  return sorted;
}

Variant make_variant(const fs::path& file, const SortedOverrides& sorted, const std::string& value,
                     const std::string& seed) {
  const std::string& key = sorted.compared.key;
  const auto spelled = [&](const std::string& text) {
    return message(key.substr(key.rfind('.') + 1), '_', text, seed.empty() ? "" : "-seed_", seed);
  };
  Variant variant = {.value = value,
                     .seed = seed,
                     .name = folder_name(spelled(file_name_safe(value)), spelled(value)),
                     .overrides = sorted.fixed};
  variant.overrides.push_back(key + '=' + value);
  if (!seed.empty()) variant.overrides.push_back("run.seed=" + seed);
  try {
    variant.batch = load_config(file, variant.overrides).train.batch;
  } catch (const InputError& error) {
    variant.fault = error.what();
  }
  return variant;
}

// run.dir if it is set, and else a name like a run's.
fs::path folder_of(const fs::path& file, const SortedOverrides& sorted, const Variant& valid) {
  std::string folder = load_config(file, valid.overrides).run.dir;
  if (config::overlay(config::read_settings(file), config::read_overrides(valid.overrides))
          .contains("run.dir")) {
    return folder;
  }
  const std::string& key = sorted.compared.key;
  const std::string suffix = "-compare-" + key.substr(key.rfind('.') + 1);
  try {
    return load_config(file, sorted.fixed).run.dir + suffix;
  } catch (const InputError&) {
    return folder + suffix;  // the config is whole only with the compared key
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

ComparisonPlan plan_comparison(const fs::path& config, const Words& overrides) {
  const SortedOverrides sorted = sort_overrides(overrides);
  const Words seeds = sorted.seeds ? sorted.seeds->values : Words{""};
  require(seeds.size() * sorted.compared.values.size() <= kMostRuns, "a comparison takes at most ", kMostRuns,
          " runs");
  ComparisonPlan plan = {.key = sorted.compared.key};
  for (const std::string& seed : seeds) {
    for (const std::string& value : sorted.compared.values) {
      plan.variants.push_back(make_variant(config, sorted, value, seed));
    }
  }
  const auto valid = std::ranges::find(plan.variants, "", &Variant::fault);
  require(valid != plan.variants.end(), plan.variants.front().fault);
  plan.folder = folder_of(config, sorted, *valid);
  return plan;
}

}  // namespace heed
