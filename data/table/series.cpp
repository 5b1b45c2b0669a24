#include "data/table/series.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "data/table/cells.h"

namespace heed {
namespace {

void add_calendar(std::vector<float>& calendar, const Time& time) {
  constexpr int64_t kYear = 31'556'952 * kSecond;
  for (const int64_t period : {kDay, 7 * kDay, kYear}) {
    const double angle =
        2 * std::numbers::pi * static_cast<double>(time.local % period) / static_cast<double>(period);
    calendar.insert(calendar.end(),
                    {static_cast<float>(std::sin(angle)), static_cast<float>(std::cos(angle))});
  }
}

}  // namespace

std::optional<Scale> scale_of(std::span<const double> values) {
  const auto first = std::ranges::find_if_not(values, [](double value) { return std::isnan(value); });
  if (first == values.end()) return {};
  double count = 0, sum = 0, squares = 0;  // about the first value, so that a constant gives exactly 0
  for (const double value : values) {
    if (std::isnan(value)) continue;
    ++count;
    sum += value - *first;
  }
  const double mean = *first + sum / count;
  for (const double value : values) squares += std::isnan(value) ? 0 : (value - mean) * (value - mean);
  return Scale{mean, squares > 0 ? std::sqrt(squares / count) : 1};
}

int64_t count_missing(std::span<const double> values) {
  return std::ranges::count_if(values, [](double value) { return std::isnan(value); });
}

std::vector<Field> WindowShape::fields() const {
  std::vector<Field> all = {
      {{series, context}, DType::f32}, {{targets, horizon}, DType::f32}, {{targets, horizon}, DType::f32}};
  if (has_calendar) all.push_back({{context + horizon, kCalendar}, DType::f32});
  return all;
}

SeriesSet::SeriesSet(Table& table, const std::vector<size_t>& columns, const std::vector<Scale>& scales,
                     WindowShape shape)
    : shape_(shape) {
  constexpr double kFarthest = 1e12;  // deviations; squared errors must fit fp32
  for (const size_t c : columns) {
    std::vector<double>& values = values_.emplace_back(std::move(table.columns[c].values));
    std::vector<bool>& known = known_.emplace_back(values.size(), true);
    double last = 0;  // before the first value there is only the mean
    for (size_t row = 0; row < values.size(); ++row) {
      if (std::isnan(values[row])) {
        known[row] = false;
      } else if (last = (values[row] - scales[c].mean) / scales[c].deviation; !(std::abs(last) < kFarthest)) {
        refuse(table.path, ": ", in_quotes(table.columns[c].name), " holds ", values[row],
               ", while its training rows lie around ", scales[c].mean,
               "; if that stands for a missing value, list it in data.missing");
      }
      values[row] = last;
    }
  }
  if (!shape.has_calendar) return;
  for (const Time& time : table.times) add_calendar(calendar_, time);
  Time time = table.times.back();
  for (int64_t i = 0; i < shape.horizon; ++i) add_calendar(calendar_, time = table.step.after(time));
}

Scale SeriesSet::level(int64_t series, int64_t origin) const {
  constexpr double kLeastVariance = 1e-5;
  const auto history = std::span(values_[series]).subspan(origin - shape_.context, shape_.context);
  const auto count = static_cast<double>(shape_.context);
  const double mean = std::reduce(history.begin(), history.end()) / count;
  const double squares =
      std::transform_reduce(history.begin(), history.end(), 0.0, std::plus(),
                            [mean](double value) { return (value - mean) * (value - mean); });
  return {mean, std::sqrt(squares / count + kLeastVariance)};
}

void SeriesSet::write_future(int64_t series, int64_t origin, const Scale& level, float* future,
                             float* weight) const {
  for (int64_t i = 0; i < shape_.horizon; ++i) {
    const bool known = is_known(series, origin + i);
    future[i] = known ? static_cast<float>(value(series, origin + i) - level.mean) : 0;
    weight[i] = known ? static_cast<float>(level.deviation) : 0;
  }
}

void SeriesSet::read(int64_t origin, const Example& out) const {
  const auto [context, horizon, series, targets, has_calendar] = shape_;
  require(origin >= context && origin <= rows(), "no window starts its forecast at row ", origin, " of ",
          rows());
  for (int64_t s = 0; s < series; ++s) {
    const Scale own = level(s, origin);
    const double* end = values_[s].data() + origin;
    std::transform(end - context, end, out[0].data<float>() + s * context,
                   [mean = own.mean, factor = 1 / own.deviation](double x) {
                     return static_cast<float>((x - mean) * factor);
                   });
    if (s < targets)
      write_future(s, origin, own, out[1].data<float>() + s * horizon, out[2].data<float>() + s * horizon);
  }
  if (has_calendar)
    std::copy_n(&calendar_[(origin - context) * WindowShape::kCalendar], out[3].count(),
                out[3].data<float>());
}

void SeriesSet::read_centred(int64_t series, int64_t origin, std::span<float> past, std::span<float> future,
                             std::span<float> known) const {
  const double mean = level(series, origin).mean;
  const double* end = values_[series].data() + origin;
  std::transform(end - past.size(), end, past.begin(),
                 [mean](double x) { return static_cast<float>(x - mean); });
  write_future(series, origin, {mean, 1}, future.data(), known.data());
}

ForecastWindows::ForecastWindows(std::shared_ptr<const SeriesSet> series, int64_t begin, int64_t end)
    : series_(std::move(series)) {
  const WindowShape& shape = series_->shape();
  int64_t last_known = -1;
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t s = 0; s < shape.targets && last_known != row; ++s)
      last_known = series_->is_known(s, row) ? row : last_known;
    const int64_t origin = row + 1 - shape.horizon;
    if (origin >= std::max(begin, shape.context) && last_known >= origin) origins_.push_back(origin);
  }
}

}  // namespace heed
