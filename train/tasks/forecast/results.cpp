#include <fmt/format.h>

#include <cmath>

#include "data/files/csv.h"
#include "data/files/safetensors.h"
#include "kernels/map.h"
#include "train/tasks/forecast/forecast.h"
#include "train/tasks/outputs.h"

namespace heed {
namespace {

// Of one target in one window: for each row ahead, the point forecast and then the quantiles.
using Ahead = std::vector<std::vector<double>>;
using TakeForecast = std::function<void(const Window&, const Ahead&)>;

// Stretching each quantile by its own factor could make one pass its outer neighbour.
void uncross(std::span<double> values, const std::vector<double>& levels) {
  for (size_t q = 1; q < values.size(); ++q) {
    if (levels[q] < 0.5) values[q] = std::max(values[q], values[q - 1]);
    if (const size_t high = values.size() - 1 - q; levels[high] > 0.5)
      values[high] = std::min(values[high], values[high + 1]);
  }
}

Ahead in_own_unit(const ForecastWriter& writer, const Window& window, const float* point,
                  const float* offsets) {
  const int64_t horizon = writer.series.schema().horizon;
  const Scale level = writer.series.level(window, 0), scale = writer.series.values(window, 0).scale;
  const bool has_floor = writer.series.has_floor(window, 0);
  Ahead ahead(horizon);
  for (int64_t i = 0; i < horizon; ++i) {
    ahead[i] = {point[i]};
    for (size_t q = 0; q < writer.calibration.size(); ++q)
      ahead[i].push_back(point[i] + writer.calibration[q] * offsets[q * horizon + i]);
    uncross(std::span(ahead[i]).subspan(1), writer.options.model.quantiles);
    for (double& value : ahead[i]) {
      if (!std::isfinite(value)) throw Error("the forecast is not finite; try run.precision=fp32");
      value = scale.mean + scale.deviation * (level.mean + level.deviation * value);
      if (has_floor && value <= 0) value = 0;
    }
  }
  return ahead;
}

// Calls `take` for each target of each window of a pass, with a window of that target alone.
void take_pass(const ForecastWriter& writer, std::span<const Window> windows, const Tensor& point,
               const Tensor& offset, const TakeForecast& take) {
  const int64_t targets = point.size(1), horizon = point.size(2);
  const std::vector<float> points = contiguous(point).to_vector<float>();
  const std::vector<float> offsets = offset ? contiguous(offset).to_vector<float>() : std::vector<float>();
  for (int64_t i = 0; i < std::ssize(windows) * targets; ++i) {
    Window window = windows[i / targets];
    window.target += i % targets;
    take(window, in_own_unit(writer, window, &points[i * horizon],
                             offsets.data() + i * horizon * std::ssize(writer.calibration)));
  }
}

void for_each_forecast(const ForecastWriter& writer, const LoadedModel& loaded,
                       std::span<const Window> windows, const TakeForecast& take,
                       const std::optional<std::string>& weights_file = {}) {
  for (int64_t first = 0; first < std::ssize(windows); first += loaded.pass_size) {
    const int64_t examples = std::min(loaded.pass_size, std::ssize(windows) - first);
    Batch batch = empty_batch(writer.series.fields(), examples, Device::cpu);
    for (int64_t i = 0; i < examples; ++i)
      writer.series.read(windows[first + i], Split::test, example_in(batch, i));
    for (Tensor& field : batch) field = field.to(loaded.device);
    NamedTensors weights;
    const Pass pass = {.examples = examples,
                       .attention_weights = weights_file && first == 0 ? &weights : nullptr};
    const Forecaster::Forecast made = loaded.as<Forecaster>().forecast(batch, pass);
    if (pass.attention_weights != nullptr) {
      for (auto& [name, layer] : weights) layer = contiguous(cast(layer, DType::f32));
      write_output(*weights_file, Output::weights,
                   [&](OutputFile& file) { write_safetensors(file, weights); });
    }
    take_pass(writer, windows.subspan(first, examples), made.point.value, made.offsets.value, take);
  }
}

// Without times, the rows are numbered, and the one at `begin` is `first_number`.
std::vector<std::string> time_texts(const SeriesSet& series, const Window& window, int64_t begin, int64_t end,
                                    int64_t first_number) {
  const SeriesSet::Member& member = series.members()[window.series];
  std::vector<std::string> texts;
  if (member.times.empty()) {
    for (int64_t row = begin; row < end; ++row) texts.push_back(std::to_string(first_number + row - begin));
    return texts;
  }
  const Time last = member.times.back();
  const bool has_clock = last.local % kDay != 0 || last.offset || member.step.length % kDay != 0;
  for (const Time& time : member.times_of(begin, end)) {
    texts.push_back(series.table().has_weeks ? week_text(time)
                    : series.table().has_dates
                        ? iso_time(time, has_clock ? ' ' : 0)
                        : fmt::format("{}", static_cast<double>(time.local) / kSecond));
  }
  return texts;
}

// Keeps seven significant digits of a series' variation, however large its mean is.
std::string cells_of(const std::vector<double>& values, const Scale& scale) {
  const double digits = 7 + std::log10(1 + std::abs(scale.mean) / scale.deviation);
  std::string text;
  for (const double value : values)
    text += fmt::format(",{:.{}g}", value, static_cast<int>(std::min(17.0, digits)));
  return text;
}

std::string id_cell(const std::string& id) { return spelled_number<int64_t>(id) ? id : csv_cell(id); }

std::string backtest_lines(const SeriesSet& series, const Window& window, const Ahead& ahead) {
  const SeriesSet::Values& values = series.values(window, 0);
  const int64_t origin = window.origin, horizon = std::ssize(ahead);
  const std::vector<std::string> times = time_texts(series, window, origin - 1, origin + horizon, origin);
  const std::string id = id_cell(series.members()[window.series].id),
                    target = csv_cell(series.schema().name_of(window.target));
  std::string lines;
  for (int64_t i = 0; i < horizon; ++i) {
    lines += fmt::format("{},{},{},{},{}{}\n", id, times[0], times[i + 1], target,
                         values.is_known(origin + i) ? fmt::format("{}", values.filled[origin + i]) : "",
                         cells_of(ahead[i], values.scale));
  }
  return lines;
}

// Why a series cannot be forecast from `window`, or nothing.
std::string fault_of(const SeriesSet& series, const Window& window) {
  const Schema& schema = series.schema();
  const SeriesSet::Member& member = series.members()[window.series];
  if (window.origin < schema.context)
    return message(" has ", window.origin, " rows, but the model reads the last ", schema.context,
                   "; give it more");
  for (int64_t input = schema.first_future(); input < std::ssize(member.inputs); ++input) {
    for (int64_t row = window.origin; row < window.origin + schema.horizon; ++row) {
      if (member.inputs[input].is_known(row)) continue;
      return message(" lacks the future value of ", in_quotes(schema.name_of(input)),
                     member.times.empty() ? " for row " : " for ",
                     time_texts(series, window, row, row + 1, row + 1)[0], "; end it in ", schema.horizon,
                     " rows that have the columns of data.future, and no target");
    }
  }
  return "";
}

}  // namespace

std::vector<Window> ForecastWriter::next_windows(std::vector<std::string>& left_out) const {
  const ForecastShape shape = series.schema().shape();
  std::vector<Window> windows;
  for (int64_t s = 0; s < std::ssize(series.members()); ++s) {
    const SeriesSet::Member& member = series.members()[s];
    if (const std::string fault = fault_of(series, {s, 0, member.known_rows}); !fault.empty()) {
      left_out.push_back((member.id.empty() ? series.table().path : "the series " + in_quotes(member.id)) +
                         fault);
      continue;
    }
    for (int64_t t = 0; t < shape.columns; t += shape.targets) windows.push_back({s, t, member.known_rows});
  }
  return windows;
}

void ForecastWriter::write_next(const LoadedModel& loaded, const std::vector<Window>& windows, int64_t rows,
                                std::ostream& out, const std::optional<std::string>& weights_file) const {
  const Table& table = series.table();
  const Schema& schema = series.schema();
  const bool has_id = !table.id_name.empty();
  std::string header = (has_id ? csv_cell(table.id_name) + ',' : "") +
                       csv_cell(table.time_name.empty() ? "step" : table.time_name);
  for (int64_t t = 0; t < schema.targets; ++t) {
    header += ',' + csv_cell(schema.name_of(t));
    for (const double level : options.model.quantiles)
      header += ',' + csv_cell(fmt::format("{}_q{}", schema.name_of(t), level));
  }
  header += '\n';
  std::vector<std::string> lines;
  const auto take = [&](const Window& window, const Ahead& ahead) {
    if (window.target == 0) lines = time_texts(series, window, window.origin, window.origin + rows, 1);
    for (int64_t i = 0; i < rows; ++i) lines[i] += cells_of(ahead[i], series.values(window, 0).scale);
    if (window.target + 1 < schema.targets) return;
    out << std::exchange(header, "");
    for (const std::string& line : lines)
      out << (has_id ? id_cell(series.members()[window.series].id) + ',' : "") << line << '\n';
  };
  for_each_forecast(*this, loaded, windows, take, weights_file);
}

ResultsCsv ForecastWriter::backtest(const ForecastWindows& windows) const {
  std::string header = "id,cutoff,time,target,truth,forecast";
  for (const double level : options.model.quantiles) header += fmt::format(",q{}", level);
  const auto lines_of = [*this, &windows, done = int64_t{0}](const Batch& batch,
                                                             const std::vector<Tensor>& results) mutable {
    std::vector<Window> own;
    while (std::ssize(own) < batch[0].size(0) && done < windows.size()) own.push_back(windows.window(done++));
    std::string lines;
    take_pass(*this, own, results[0], results[1], [&](const Window& window, const Ahead& ahead) {
      lines += backtest_lines(series, window, ahead);
    });
    return lines;
  };
  return {header + '\n', lines_of};
}

// A few windows from all over the split, the last among them.
std::vector<Figure> ForecastWriter::figures(const LoadedModel& loaded, const ForecastWindows& windows) const {
  constexpr int64_t kMostDrawn = 4;
  const Schema& schema = series.schema();
  const int64_t count = std::min(windows.size(), std::max<int64_t>(1, kMostDrawn / schema.shape().targets));
  const int64_t before = std::min(schema.context, 2 * schema.horizon);
  const std::vector<double>& levels = options.model.quantiles;
  std::vector<Figure> result;
  const auto take = [&](const Window& window, const Ahead& ahead) {
    if (std::ssize(result) == kMostDrawn) return;
    const SeriesSet::Values& values = series.values(window, 0);
    const int64_t first = window.origin - before;
    Series truth = {.name = "truth"}, predicted = {.name = "forecast"};
    if (levels.size() > 1)
      predicted.name += fmt::format(", and its band from {} to {}", levels.front(), levels.back());
    for (int64_t i = 0; i < before + schema.horizon; ++i) {
      truth.x.push_back(static_cast<double>(i));
      truth.y.push_back(values.is_known(first + i) ? values.filled[first + i] : NAN);
      if (i < before) continue;
      predicted.x.push_back(truth.x.back());
      predicted.y.push_back(ahead[i - before][0]);
      if (levels.size() < 2) continue;
      predicted.low.push_back(ahead[i - before][1]);
      predicted.high.push_back(ahead[i - before].back());
    }
    Lines lines = {series.table().time_name.empty() ? "row" : series.table().time_name, {truth, predicted}};
    lines.x_names = time_texts(series, window, first, window.origin + schema.horizon, first + 1);
    const std::string cutoff = lines.x_names[before - 1];
    for (std::string& name : lines.x_names)
      name = name.find(":00", 16) == 16 ? name.substr(0, 16) : name;  // no seconds
    const std::string& id = series.members()[window.series].id;
    result.push_back(
        {message(schema.name_of(window.target), id.empty() ? "" : " of " + id, ", forecast after ", cutoff),
         lines, true});
  };
  std::vector<Window> drawn(count);
  for (int64_t i = 0; i < count; ++i) drawn[i] = windows.window((i + 1) * windows.size() / count - 1);
  for_each_forecast(*this, loaded, drawn, take);
  return result;
}

}  // namespace heed
