// `train compare`: its plan of a run for each value and seed, and its results.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "train/report/page.h"
#include "train/report/report.h"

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

// What a comparison has found so far, as a table, as compare.json and as report.html.
inline constexpr const char* kComparisonFile = "compare.json";

struct VariantResult {  // NOLINT(bugprone-exception-escape): a null JSON value cannot throw
  Variant variant;
  nlohmann::ordered_json summary;  // null unless it has finished
  std::string error;               // empty unless it has failed
  History history;
};

struct Comparison {
  std::string key;
  const HeldFolder& folder;
  std::vector<VariantResult> runs;

  std::filesystem::path folder_of(const VariantResult& run) const {
    return folder.location() / run.variant.name;
  }
  TextTable table() const;  // a row for each value, over its seeds
  void save() const;

 private:
  void save_report() const;  // only warns if it fails
};

}  // namespace heed
