// A study's charts, and the files that show them.
#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "core/text.h"
#include "data/files/find.h"
#include "train/report/study.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Member = double LogPoint::*;

constexpr const char* kTableFile = "report.csv";
constexpr const char* kFiguresFolder = "figures";

void add_point(Series& series, double x, const Statistics& y, bool with_band) {
  series.x.push_back(x);
  series.y.push_back(y.mean);
  if (!with_band) return;
  series.low.push_back(y.low);
  series.high.push_back(y.high);
}

// Step by step, as far as all of the seeds have come. One that is under way or has failed counts only if none
// has finished.
Series mean_curve(const StudyRow& row, Curve History::*split, Member x, Member y) {
  std::vector<const Curve*> curves;
  for (const StudyRun* run : row.shown.runs) {
    const Curve& curve = run->history.*split;
    if ((run->has_finished() || row.shown.finished() == 0) && !curve.points().empty())
      curves.push_back(&curve);
  }
  Series series = {row.label};
  if (curves.empty()) return series;
  const Curve* shortest =
      std::ranges::min(curves, {}, [](const Curve* curve) { return curve->points().back().step; });
  for (const LogPoint& point : shortest->points()) {
    const auto over_seeds = [&](Member member) {
      std::vector<double> values(curves.size());
      std::ranges::transform(curves, values.begin(),
                             [&](const Curve* curve) { return curve->at(point.step, member); });
      return statistics_of(values);
    };
    add_point(series, over_seeds(x).mean, over_seeds(y), curves.size() > 1);
  }
  return series;
}

// With a series for each value of the other keys. Empty unless the key's values are numbers.
Lines loss_by_value(const Study& study, const std::vector<StudyRow>& rows, size_t key) {
  std::vector<std::string> names;
  std::map<std::string, std::map<double, const SeedGroup*>> points;
  for (const StudyRow& row : rows) {
    for (const SeedGroup& seeds : row.tried) {
      const std::optional<double> value = number_in(seeds.first().values[key]);
      if (!value) continue;
      const std::string name = study.label(seeds.first(), [key](size_t other) { return other != key; });
      if (!points.contains(name)) names.push_back(name);
      points[name][*value] = &seeds;
    }
  }
  Lines lines = {
      .x_label = study.keys[key], .y_label = "validation loss", .log_x = true, .log_y = true, .dots = true};
  for (const std::string& name : names) {
    Series& series = lines.series.emplace_back(Series{name});
    for (const auto& [value, seeds] : points[name]) {
      add_point(series, value,
                seeds->over([](const StudyRun& run) { return run.number("/validation/loss"); }),
                seeds->runs.size() > 1);
    }
  }
  return lines;
}

// Of the best checkpoints' validation, or of their scores at a context.
Lines loss_by_position(const std::vector<StudyRow>& rows, std::optional<int64_t> context) {
  Lines lines = {.x_label = "position in the window", .y_label = "validation loss", .log_x = true};
  for (const StudyRow& row : rows) {
    std::map<double, std::vector<double>> losses;
    for (const StudyRun* run : row.shown.runs) {
      if (!run->has_finished() || (context && !run->by_context.contains(*context))) continue;
      const Series own = positions_in(context ? run->by_context.at(*context)
                                              : run->summary.value("validation", nlohmann::ordered_json()));
      for (size_t i = 0; i < own.x.size(); ++i) losses[own.x[i]].push_back(own.y[i]);
    }
    Series& series = lines.series.emplace_back(Series{row.label});
    for (const auto& [position, values] : losses)
      add_point(series, position, statistics_of(values), row.shown.finished() > 1);
  }
  return lines;
}

std::vector<Figure> charts_of(const Study& study) {
  const std::vector<StudyRow> rows = rows_of(study);
  // A loss that climbs far above where any run began would flatten the others.
  double first_loss = 0;
  std::set<std::string> units;
  for (const StudyRun& run : study.runs) {
    if (run.history.train.points().empty()) continue;
    first_loss = std::max(first_loss, std::abs(run.history.train.points()[0].loss));
    units.insert(run.history.unit);
  }
  const bool has_counted = units.size() == 1 && !units.contains("");  // as heed 0.1 did not
  const std::string unit = has_counted ? *units.begin() : "step";
  const Member amount = has_counted ? &LogPoint::seen : &LogPoint::step;

  std::vector<Figure> charts;
  const auto add = [&](const std::string& title, const Lines& lines, size_t least_points = 1) {
    const auto has_points = [&](const Series& series) {
      return series.y.size() >= least_points && std::isfinite(statistics_of(series.y).mean);
    };
    if (std::ranges::any_of(lines.series, has_points)) charts.push_back({title, lines});
  };
  const auto add_curves = [&](const std::string& title, Curve History::*split, Member x, Member y,
                              Lines lines) {
    lines.x_label = x == &LogPoint::seconds ? "seconds of training" : has_counted ? unit + " seen" : unit;
    if (y == &LogPoint::loss) lines.runaway = 3 * first_loss;
    for (const StudyRow& row : rows) lines.series.push_back(mean_curve(row, split, x, y));
    add(title, lines);
  };
  const Lines late = {.y_label = "validation loss", .log_y = true, .late = true};
  add_curves("Validation loss by " + unit, &History::validation, amount, &LogPoint::loss, late);
  add_curves("Validation loss by time", &History::validation, &LogPoint::seconds, &LogPoint::loss, late);
  add_curves("Validation accuracy", &History::validation, amount, &LogPoint::accuracy,
             {.y_label = "accuracy"});
  for (size_t key = 0; key < study.keys.size(); ++key)
    add("Validation loss by " + study.keys[key], loss_by_value(study, rows, key), 2);
  add("Loss by position", loss_by_position(rows, {}));
  for (const int64_t context : study.contexts())
    add(message("Loss by position at context ", context), loss_by_position(rows, context));
  add_curves("Training loss by " + unit, &History::train, amount, &LogPoint::loss,
             {.y_label = "training loss", .log_x = true, .log_y = true});
  add_curves("Training loss by time", &History::train, &LogPoint::seconds, &LogPoint::loss,
             {.y_label = "training loss", .log_y = true, .late = true});
  add_curves("Gradient norm", &History::train, amount, &LogPoint::grad_norm,
             {.y_label = "gradient norm", .log_y = true});
  add_curves("Learning rate", &History::train, amount, &LogPoint::lr, {.y_label = "learning rate"});
  add_curves("Throughput", &History::train, amount, has_counted ? &LogPoint::throughput : &LogPoint::step_ms,
             {.y_label = has_counted ? unit + " a second" : "ms a step"});
  return charts;
}

bool is_chart_file(const fs::path& file) {
  return file.extension() == ".svg" && fs::is_regular_file(file) &&
         MappedFile::open(file).bytes().starts_with(kSvgSignature);
}

// A file of the user's own, or one that an editor has saved, is left alone.
void replace_own(const fs::path& file, const std::string& text, bool (*is_own)(const fs::path&)) {
  if (!is_there(file) || fs::is_empty(file) || is_own(file)) return replace_file(file, text, /*syncs=*/false);
  static std::set<std::string> named;
  if (named.insert(file.filename()).second)
    warn(message(file.filename().string(),
                 " is not as heed wrote it, so it is left alone and may be out of date"));
}

void save_charts(const std::vector<Figure>& charts, const fs::path& folder) {
  make_folder(folder);
  std::set<fs::path> files;
  for (const Figure& chart : charts) {
    const fs::path file = folder / (lowercase(file_name_safe(chart.title)) + ".svg");
    replace_own(*files.insert(file).first, svg_file(std::get<Lines>(chart.content)), is_chart_file);
  }
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (!files.contains(file) && is_chart_file(file)) fs::remove(file);
  }
}

}  // namespace

void save_study(const Study& study, const fs::path& folder) {
  std::string intro = "The best checkpoint of each run", notes;
  for (const size_t key : study.tuned)
    intro += (key == *study.tuned.begin() ? ", at each row's best " : " and ") + study.keys[key];
  if (!study.runs.front().seed.empty())
    intro +=
        ". Scores are the mean ± the standard deviation over the seeds, and a band spans them from lowest to "
        "highest";
  for (const std::string& text : notes_on(study)) notes += html_paragraph(text);
  for (const StudyRun& run : study.runs) {
    if (!run.error.empty()) notes += html_paragraph(message(run.name, " failed: ", run.error));
  }
  const std::vector<Figure> charts = charts_of(study);
  save_page(folder, html_paragraph(intro + '.') + html_table(study_table(study)) + notes +
                        html_figures("Charts", charts) +
                        html_paragraph(message("The table is also in ", kTableFile, ", and each chart in ",
                                               kFiguresFolder, "/.")));
  replace_own(folder / kTableFile, study_csv(study), [](const fs::path& file) {
    return MappedFile::open(file).bytes().find(",best,runs,finished,") != std::string_view::npos;
  });
  save_charts(charts, folder / kFiguresFolder);
}

}  // namespace heed
