// A study's table, for a reader and as CSV.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "data/files/csv.h"
#include "train/report/study.h"

namespace heed {
namespace {

constexpr size_t kMostShownMetrics = 3, kMostWithAccuracies = 10;

bool is_accuracy(const std::string& name) { return name.find("accuracy") != std::string::npos; }

struct Measure {
  std::string heading;  // empty if it is only in the CSV file
  std::string name;     // there
  std::function<double(const StudyRun&)> of;
  std::function<std::string(double)> text;  // none for a score, which gets its deviation too
};

std::function<double(const StudyRun&)> member_at(const std::string& path) {
  return [path](const StudyRun& run) { return run.number(path); };
}

// The loss, any accuracy and then the task's other scores. Counts are whole numbers, and so are left out.
std::vector<std::string> metric_names(const Study& study, const char* split) {
  std::vector<std::string> names;
  for (const StudyRun& run : study.runs) {
    if (!run.summary.contains(split) || !run.summary[split].is_object()) continue;
    for (const auto& [name, value] : run.summary[split].items()) {
      if (value.is_number_float() && std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  std::ranges::stable_sort(names, {}, [](const std::string& name) {
    return name == "loss" ? 0 : is_accuracy(name) ? 1 : 2;
  });
  return names;
}

std::vector<Measure> measures_of(const Study& study) {
  std::vector<Measure> measures;
  size_t shown = 0;
  for (const char* split : {"validation", "test"}) {
    for (const std::string& name : metric_names(study, split)) {
      // Perplexity says nothing that the loss does not.
      const bool is_shown = split == std::string_view("validation") && name != "perplexity" &&
                            shown++ < (is_accuracy(name) ? kMostWithAccuracies : kMostShownMetrics);
      measures.push_back({name == "loss" ? message(split, " loss")
                          : is_shown     ? name
                                         : "",
                          message(split, '_', name),
                          member_at((nlohmann::ordered_json::json_pointer() / split / name).to_string())});
    }
  }
  std::string unit;
  for (const StudyRun& run : study.runs) {
    if (unit.empty()) unit = run.history.unit;
  }
  for (const int64_t context : study.contexts()) {
    measures.push_back(
        {message("loss at ", context), message("loss_at_", context), [context](const StudyRun& run) {
           return run.by_context.contains(context) ? run.by_context.at(context).at("loss").get<double>()
                                                   : NAN;
         }});
  }
  const auto with_decimals = [](int decimals) {
    return [decimals](double value) { return fmt::format("{:.{}f}", value, decimals); };
  };
  measures.push_back({"ms a step", "step_ms", member_at("/step_ms"), with_decimals(2)});
  if (!unit.empty()) {
    const auto rate = [](const StudyRun& run) {
      return 1000 * run.history.per_step / run.number("/step_ms");
    };
    measures.push_back({unit + "/s", unit + "_per_second", rate, with_decimals(0)});
  }
  measures.push_back(
      {"seconds", "seconds", [](const StudyRun& run) { return run.history.seconds; }, with_decimals(1)});
  measures.push_back({"peak memory", "peak_memory_bytes", member_at("/peak_memory_bytes"),
                      [](double bytes) { return fmt::format("{:.1f} MiB", bytes * 0x1p-20); }});
  measures.push_back({"parameters", "parameters", member_at("/parameters"), with_decimals(0)});
  return measures;
}

// The tuned keys come last. Until a run has finished, none of their values is the best.
std::vector<std::string> key_cells(const Study& study, const std::vector<std::string>& values,
                                   bool has_best = true) {
  std::vector<std::string> cells;
  for (size_t key = 0; key < values.size(); ++key) {
    if (!study.tuned.contains(key)) cells.push_back(values[key]);
  }
  for (const size_t key : study.tuned) cells.push_back(has_best ? values[key] : "");
  return cells;
}

}  // namespace

TextTable study_table(const Study& study) {
  const std::vector<StudyRow> rows = rows_of(study);
  TextTable table = {key_cells(study, study.keys)};
  table[0].emplace_back("runs");
  for (const StudyRow& row : rows) {
    const SeedGroup& seeds = row.shown;
    table.push_back(key_cells(study, seeds.first().values, seeds.finished() > 0));
    table.back().push_back(seeds.finished() > 0 ? message(seeds.finished(), " of ", seeds.runs.size())
                                                : seeds.first().status());
  }
  for (const Measure& measure : measures_of(study)) {
    if (measure.heading.empty()) continue;
    table[0].push_back(measure.heading);
    std::vector<double> means(rows.size());
    std::ranges::transform(rows, means.begin(),
                           [&](const StudyRow& row) { return row.shown.over(measure.of).mean; });
    const auto text = measure.text ? measure.text : column_format(means);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i].shown.finished() == 0) continue;
      const double deviation = measure.text ? NAN : rows[i].shown.over(measure.of).deviation;
      table[i + 1].push_back(std::isnan(means[i])
                                 ? "-"
                                 : text(means[i]) + (std::isnan(deviation) ? "" : " ± " + text(deviation)));
    }
  }
  table[0].emplace_back();
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].shown.finished() > 0) table[i + 1].emplace_back(rows[i].is_best ? kBestRowMark : "");
  }
  return table;
}

std::string study_csv(const Study& study) {
  const std::vector<Measure> measures = measures_of(study);
  const auto line = [](std::vector<std::string> cells) {
    for (std::string& cell : cells) cell = number_in(cell) ? cell : csv_cell(cell);
    return fmt::format("{}\n", fmt::join(cells, ","));
  };
  std::vector<std::string> cells = key_cells(study, study.keys);
  cells.insert(cells.end(), {"best", "runs", "finished"});
  for (const Measure& measure : measures) {
    cells.push_back(measure.name);
    if (!measure.text) cells.push_back(measure.name + "_sd");
  }
  std::string text = line(cells);
  const auto exact = [](double value) { return std::isnan(value) ? "" : fmt::format("{}", value); };
  for (const StudyRow& row : rows_of(study)) {
    const SeedGroup& seeds = row.shown;
    cells = key_cells(study, seeds.first().values, seeds.finished() > 0);
    cells.insert(cells.end(),
                 {row.is_best ? "true" : "false", message(seeds.runs.size()), message(seeds.finished())});
    for (const Measure& measure : measures) {
      cells.push_back(exact(seeds.over(measure.of).mean));
      if (!measure.text) cells.push_back(exact(seeds.over(measure.of).deviation));
    }
    text += line(cells);
  }
  return text;
}

}  // namespace heed
