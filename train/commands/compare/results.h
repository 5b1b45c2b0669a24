// What a comparison has found so far, as a table, as compare.json and as report.html.
#pragma once

#include <nlohmann/json.hpp>

#include "train/commands/compare/plan.h"
#include "train/report/history.h"
#include "train/report/page.h"

namespace heed {

inline constexpr const char* kComparisonFile = "compare.json";

struct VariantResult {  // NOLINT(bugprone-exception-escape): a null JSON value cannot throw
  Variant variant;
  nlohmann::ordered_json summary;  // null unless it has finished
  std::string error;               // empty unless it has failed
  History history;
};

struct Comparison {
  std::string key;
  std::filesystem::path folder;
  std::vector<VariantResult> runs;

  std::filesystem::path folder_of(const VariantResult& run) const { return folder / run.variant.name; }
  TextTable table() const;  // a row for each value, over its seeds
  void save() const;

 private:
  void save_report() const;  // only warns if it fails
};

}  // namespace heed
