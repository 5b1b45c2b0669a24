// Runs side by side, for `train compare` and `train report`: their rows, a table, notes and a page.
#pragma once

#include <map>
#include <set>

#include "train/report/page.h"
#include "train/report/report.h"

namespace heed {

struct StudyRun {  // NOLINT(bugprone-exception-escape): a null JSON value cannot throw
  std::string name;
  std::vector<std::string> values;  // one for each of the study's keys
  std::string seed;                 // empty unless the study is over seeds
  std::optional<Config> config;     // none if it is refused
  std::string error;                // empty unless it has failed
  nlohmann::ordered_json summary;   // null unless it has finished
  History history;
  std::map<int64_t, nlohmann::ordered_json> by_context;  // its metrics, if it was scored again

  bool has_finished() const { return !summary.is_null(); }
  const char* status() const {
    return !error.empty() ? "failed" : has_finished() ? "finished" : "unfinished";
  }
  double number(const std::string& path) const;  // of the summary, such as /validation/loss; or NaN
};

struct Study {
  std::vector<std::string> keys;
  std::set<size_t> tuned;  // the keys of which a row shows only its best value
  std::vector<StudyRun> runs;
  std::vector<std::string> notes;  // on how it was set up

  // Such as "flash, layers 4": the run's values of the keys that `counts`.
  std::string label(const StudyRun& run, const std::function<bool(size_t)>& counts) const;
  std::set<int64_t> contexts() const;  // at which runs were scored again
};

// Of the finite ones among some numbers. Without any, all are NaN; with one, the sample's deviation is.
struct Statistics {
  double mean = NAN, deviation = NAN, low = NAN, high = NAN;
};
Statistics statistics_of(std::vector<double> values);

// Runs that differ only in their seed.
struct SeedGroup {
  std::vector<const StudyRun*> runs;

  const StudyRun& first() const { return *runs.front(); }
  int64_t finished() const;
  Statistics over(const std::function<double(const StudyRun&)>& number) const;
};

struct StudyRow {
  std::string label;
  std::vector<SeedGroup> tried;  // with each value of the tuned keys
  SeedGroup shown;               // the best of those
  bool is_best = false;
};

// They point into the study.
std::vector<StudyRow> rows_of(const Study& study);

// What a reader should know before trusting the table.
std::vector<std::string> notes_on(const Study& study);

std::optional<double> number_in(const std::string& value);  // of a key, as it was typed

TextTable study_table(const Study& study);
std::string study_csv(const Study& study);

// Writes report.html, report.csv and figures/NAME.svg.
void save_study(const Study& study, const std::filesystem::path& folder);

}  // namespace heed
