// What `train compare` is asked for: a run for each value and seed.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace heed {

struct Variant {
  std::string value;  // as it was typed
  std::string seed;   // empty unless seeds were listed beside the key
  std::string name;   // of its folder, inside the comparison's
  std::vector<std::string> overrides;
  std::string fault;  // why its config is refused, if it is
  int64_t batch = 0;
};

struct ComparisonPlan {
  std::string key;
  std::filesystem::path folder;
  std::vector<Variant> variants;  // seed by seed, so that an interrupted comparison has tried every value
};

// Cuts at the commas that are outside brackets and quotes.
std::vector<std::string> split_values(const std::string& text);

// Refuses if no variant has a valid config.
ComparisonPlan plan_comparison(const std::filesystem::path& config,
                               const std::vector<std::string>& overrides);

}  // namespace heed
