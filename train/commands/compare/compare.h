// `train compare`: its plan of a run for each combination of values and each seed.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "train/commands/commands.h"
#include "train/report/study.h"

namespace heed {

inline constexpr const char* kComparisonFile = "compare.json";

struct ComparisonPlan {
  std::filesystem::path folder;
  // Its runs are named after their folders, and go seed by seed, so that an interrupted comparison has tried
  // every value. One whose config is refused has that as its error.
  Study study;
  std::vector<std::vector<std::string>> overrides;  // of each run
};

// Cuts at the commas that are outside brackets and quotes.
std::vector<std::string> split_values(const std::string& text);

// Such as optimizer.lr for lr.
std::string full_name_of(const std::string& key);

// Refuses if no run has a valid config.
ComparisonPlan plan_comparison(const Arguments& arguments);

// Gives each run the model.mlp_width at which it has as many parameters as the first, and notes each change.
void equalize_parameters(const std::filesystem::path& config, ComparisonPlan& plan);

}  // namespace heed
