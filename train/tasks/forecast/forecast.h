// What the files of `task: forecast` share. docs/forecast.md explains the task and its keys.
#pragma once

#include "train/tasks/forecast/windows.h"
#include "train/tasks/task.h"

namespace heed {

// keys.cpp
void set_forecast_defaults(Config& config);
RecipeDefaults forecast_defaults(const Config& config);
config::Keys forecast_keys(Config& config);
void check_forecast(const Config& config, const Origin& at);

// linear_fit.cpp fits one ridge regression for all targets. It maps the newest `rows` of a history to its
// future, with the history's mean subtracted from both. If no penalty is given, it is chosen on `validation`,
// which may be null.
struct LinearFit {
  std::vector<float> weights;  // [horizon, rows]
  std::optional<double> penalty;
};
LinearFit fit_linear_path(const ForecastWindows& train, const ForecastWindows* validation, int64_t rows,
                          std::optional<double> given_penalty);

// metrics.cpp reads the sums of an evaluation.
class ForecastScores {
 public:
  ForecastScores(const Evaluation& evaluation, const Schema& schema, const ForecastOptions& options)
      : evaluation_(evaluation), schema_(schema), options_(options) {}

  // For each quantile, the factor on its distance from the median with which it misses as often as it should.
  std::vector<double> best_calibration() const;
  nlohmann::ordered_json json(const std::vector<double>& calibration) const;
  std::vector<std::string> lost_baselines() const;  // a sentence for each baseline that beats the model
  std::vector<Figure> figures() const;

 private:
  using Method = ForecastSums::Method;

  double total(int64_t row, int64_t begin, int64_t end) const;  // over some targets
  // One target's in its own unit, or those of all, standardised.
  nlohmann::ordered_json errors(std::optional<int64_t> target) const;
  std::vector<double> by_lead(Method method, bool in_unit) const;
  double miss_share(size_t quantile, int64_t factor) const;
  std::vector<Method> methods() const;

  const Evaluation& evaluation_;
  const Schema& schema_;
  const ForecastOptions& options_;
};

// results.cpp runs a trained model, and writes its forecasts in the user's units.
struct ForecastWriter {
  const SeriesSet& series;
  const ForecastOptions& options;
  const std::vector<double>& calibration;

  // The windows after each series' last known target. `left_out` gets why a series has none.
  std::vector<Window> next_windows(std::vector<std::string>& left_out) const;
  void write_next(const LoadedModel& loaded, const std::vector<Window>& windows, int64_t rows,
                  std::ostream& out, const std::optional<std::string>& weights_file = {}) const;
  ResultsCsv backtest(const ForecastWindows& windows) const;
  std::vector<Figure> figures(const LoadedModel& loaded, const ForecastWindows& windows) const;
};

}  // namespace heed
