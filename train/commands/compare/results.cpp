#include "train/commands/compare/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/log.h"
#include "data/files/json.h"
#include "data/files/output_file.h"
#include "train/config/types.h"
#include "train/run/folder.h"

namespace heed {
namespace {

using Json = nlohmann::ordered_json;
using Numbers = std::vector<double>;

constexpr size_t kMostMetrics = 3;

const char* status_of(const VariantResult& run) {
  return !run.error.empty() ? "failed" : run.summary.is_null() ? "unfinished" : "finished";
}

// The loss and the first other scores that the task has. Counts are whole numbers, and so are left out.
std::vector<std::string> metric_names(const std::vector<VariantResult>& runs) {
  std::vector<std::string> names;
  for (const VariantResult& run : runs) {
    if (!names.empty() || !run.summary.contains("validation")) continue;
    for (const auto& [name, value] : run.summary["validation"].items()) {
      if (value.is_number_float() && names.size() < kMostMetrics) names.push_back(name);
    }
  }
  return names;
}

double mean(const Numbers& all) {
  return std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(all.size());
}

std::string mean_and_deviation(const Numbers& all) {
  if (all.size() < 2) return all.empty() ? "-" : fmt::format("{:#.5g}", all[0]);
  const double middle = mean(all);
  double squares = 0;
  for (const double value : all) squares += (value - middle) * (value - middle);
  return fmt::format("{:#.5g} ± {:.2g}", middle, std::sqrt(squares / static_cast<double>(all.size() - 1)));
}

std::vector<std::string> row_of(const std::string& value, const std::vector<VariantResult>& runs,
                                const std::vector<std::string>& metrics) {
  std::vector<const VariantResult*> own;
  for (const VariantResult& run : runs) {
    if (run.variant.value == value) own.push_back(&run);
  }
  const auto numbers = [&](const std::string& path) {
    const Json::json_pointer member(path);
    Numbers found;
    for (const VariantResult* run : own) {
      if (run->summary.contains(member) && run->summary[member].is_number())
        found.push_back(run->summary[member]);
    }
    return found;
  };
  const Numbers times = numbers("/step_ms");
  if (times.empty()) return {value, status_of(*own.front())};
  std::vector<std::string> row = {value, message(times.size(), " of ", own.size())};
  for (const std::string& name : metrics) row.push_back(mean_and_deviation(numbers("/validation/" + name)));
  row.push_back(fmt::format("{:.2f}", mean(times)));
  row.push_back(config::bytes_text(std::llround(mean(numbers("/peak_memory_bytes")))));
  row.push_back(fmt::format("{:.0f}", mean(numbers("/parameters"))));
  return row;
}

}  // namespace

TextTable Comparison::table() const {
  const std::vector<std::string> metrics = metric_names(runs);
  std::vector<std::string> heading = {key, "runs"};
  for (const std::string& name : metrics) heading.push_back(name == "loss" ? "validation loss" : name);
  heading.insert(heading.end(), {"ms a step", "peak memory", "parameters"});
  TextTable rows = {heading};
  for (const VariantResult& run : runs) {
    if (run.variant.seed == runs.front().variant.seed)
      rows.push_back(row_of(run.variant.value, runs, metrics));
  }
  return rows;
}

void Comparison::save() const {
  Json list = Json::array();
  for (const VariantResult& run : runs) {
    Json entry = {{"value", run.variant.value}, {"dir", run.variant.name}, {"status", status_of(run)}};
    if (!run.variant.seed.empty()) entry["seed"] = run.variant.seed;
    if (!run.error.empty()) entry["error"] = run.error;
    if (run.summary.is_object()) entry.update(run.summary);
    list.push_back(entry);
  }
  const std::string text = json_text(Json{{"key", key}, {"runs", list}});
  folder.use([&](const std::filesystem::path& path) { replace_file(path / kComparisonFile, text); });
  save_report();
}

void Comparison::save_report() const {
  const auto lines = [&](const char* label, Curve History::*split, double LogPoint::*x, double LogPoint::*y) {
    Lines all = {label};
    for (const VariantResult& run : runs)
      all.series.push_back((run.history.*split).series(run.variant.value, x, y));
    return all;
  };
  // A loss that climbs far above where any run began would flatten the others.
  double first_loss = 0;
  for (const VariantResult& run : runs) {
    const Series series = run.history.train.series("", &LogPoint::step, &LogPoint::loss);
    if (!series.y.empty()) first_loss = std::max(first_loss, std::abs(series.y[0]));
  }
  const auto losses = [&](const char* label, Curve History::*split, double LogPoint::*x) {
    Lines all = lines(label, split, x, &LogPoint::loss);
    all.runaway = 3 * first_loss;
    return all;
  };
  Lines throughput = {"step"};
  std::string failures;
  for (const auto& [variant, summary, error, history] : runs) {
    throughput.series.push_back(history.train.throughput(variant.value, static_cast<double>(variant.batch)));
    if (!error.empty()) failures += html_paragraph(message(variant.name, " failed: ", error));
  }
  const char* seconds = "seconds of training";
  const std::vector<Figure> curves = {
      {"Validation loss by step", losses("step", &History::validation, &LogPoint::step)},
      {"Validation loss by time", losses(seconds, &History::validation, &LogPoint::seconds)},
      {"Training loss by step", losses("step", &History::train, &LogPoint::step)},
      {"Training loss by time", losses(seconds, &History::train, &LogPoint::seconds)},
      {"Learning rate", lines("step", &History::train, &LogPoint::step, &LogPoint::lr)},
      {"Throughput, in examples a second", throughput}};
  try {
    const std::string body =
        html_paragraph("The best checkpoint of each run. Every run has a report in its own folder.") +
        html_table(table()) + failures + html_figures("Curves", curves);
    folder.use([&](const std::filesystem::path& path) { save_page(path, body); });
  } catch (const std::exception& error) {
    warn(message("the comparison's ", kReportFile, " is not up to date: ", error.what()));
  }
}

}  // namespace heed
