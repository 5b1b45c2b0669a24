// A table's columns as a forecaster sees them: standardised, without gaps, and cut into windows.
#pragma once

#include <memory>
#include <span>

#include "data/dataset.h"
#include "data/table/table.h"

namespace heed {

struct Scale {
  double mean = 0;
  double deviation = 1;
};

// Of the values that are not NaN; empty if there is none. Constant values get a deviation of 1.
std::optional<Scale> scale_of(std::span<const double> values);

int64_t count_missing(std::span<const double> values);

struct WindowShape {
  static constexpr int64_t kCalendar = 6;  // a sine and a cosine of the day, the week and the year

  int64_t context = 0, horizon = 0;
  int64_t series = 0, targets = 0;  // the targets are the first series
  bool has_calendar = false;

  // An example, all in fp32. μ and σ are the mean and the deviation of one series' history.
  //   history   [series, context]     (value − μ) / σ
  //   future    [targets, horizon]    value − μ, or 0 where it is not known
  //   weight    [targets, horizon]    σ, or 0 likewise
  //   calendar  [context + horizon, kCalendar], if it has one
  std::vector<Field> fields() const;
};

// A window is named by its origin, the first row that it forecasts. That may be the row after the last.
class SeriesSet {
 public:
  // Takes the values of the table's `columns`, each with its scale. A gap gets the last value before it.
  SeriesSet(Table& table, const std::vector<size_t>& columns, const std::vector<Scale>& scales,
            WindowShape shape);

  const WindowShape& shape() const { return shape_; }
  int64_t rows() const { return std::ssize(values_.front()); }
  double value(int64_t series, int64_t row) const { return values_[series][row]; }
  bool is_known(int64_t series, int64_t row) const { return row < rows() && known_[series][row]; }

  Scale level(int64_t series, int64_t origin) const;  // μ and σ
  void read(int64_t origin, const Example& out) const;
  // One series less μ: the end of its history, and its future with a 1 for each known value.
  void read_centred(int64_t series, int64_t origin, std::span<float> past, std::span<float> future,
                    std::span<float> known) const;

 private:
  void write_future(int64_t series, int64_t origin, const Scale& level, float* future, float* weight) const;

  WindowShape shape_;
  std::vector<std::vector<double>> values_;
  std::vector<std::vector<bool>> known_;
  std::vector<float> calendar_;  // goes on for a horizon past the last row
};

// The windows whose targets lie in the rows from `begin` to `end`, and are not all missing. Their history may
// lie before `begin`.
class ForecastWindows : public Dataset {
 public:
  ForecastWindows(std::shared_ptr<const SeriesSet> series, int64_t begin, int64_t end);

  const SeriesSet& series() const { return *series_; }
  int64_t origin(int64_t index) const { return origins_.at(index); }

  std::vector<Field> fields() const override { return series_->shape().fields(); }
  int64_t size() const override { return std::ssize(origins_); }
  void read(int64_t index, const Example& out) const override { series_->read(origin(index), out); }

 private:
  std::shared_ptr<const SeriesSet> series_;
  std::vector<int64_t> origins_;
};

}  // namespace heed
