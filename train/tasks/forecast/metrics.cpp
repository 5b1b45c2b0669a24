#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "train/tasks/forecast/forecast.h"

namespace heed {
namespace {

using nlohmann::ordered_json;
using Sums = ForecastSums;

constexpr std::array kPrefixes = {"", "seasonal_", "linear_", "naive_"};
constexpr std::array kMethodNames = {"the model", "the seasonal-naive forecast", "the linear path",
                                     "the last value"};

int64_t row_of(Sums::Error error, Sums::Method method) { return int64_t{error} * Sums::kMethods + method; }

int64_t nearest_factor(double factor) {
  int64_t best = 0;
  for (int64_t i = 0; i < Sums::kFactors; ++i)
    best = std::abs(Sums::factor(i) - factor) < std::abs(Sums::factor(best) - factor) ? i : best;
  return best;
}

}  // namespace

std::vector<Sums::Method> ForecastScores::methods() const {
  if (!options_.linear_path) return {Sums::model, Sums::seasonal, Sums::naive};
  return {Sums::model, Sums::seasonal, Sums::linear, Sums::naive};
}

double ForecastScores::total(int64_t row, int64_t begin, int64_t end) const {
  const auto first = evaluation_.sums.begin() + row * schema_.targets;
  return std::reduce(first + begin, first + end);
}

ordered_json ForecastScores::errors(std::optional<int64_t> target) const {
  const int64_t begin = target.value_or(0), end = target ? begin + 1 : schema_.targets;
  const double unit = target ? schema_.scales[schema_.inputs[begin]].deviation : 1;
  const double count = total(Sums::kCounted, begin, end),
               scaled_count = total(Sums::kCounted + 1, begin, end);
  ordered_json result;
  for (const Method method : methods()) {
    const auto sum = [&](Sums::Error error) { return total(row_of(error, method), begin, end); };
    const std::string prefix = kPrefixes.at(method);
    result[prefix + "mse"] = sum(target ? Sums::squared_in_unit : Sums::squared) / count * unit * unit;
    result[prefix + "mae"] = sum(target ? Sums::absolute_in_unit : Sums::absolute) / count * unit;
    result[prefix + "mase"] =
        scaled_count > 0 ? ordered_json(sum(Sums::scaled) / scaled_count) : ordered_json();
  }
  return result;
}

std::vector<double> ForecastScores::by_lead(Method method, bool in_unit) const {
  const int64_t horizon = schema_.horizon;
  const double* table = &evaluation_.sums[Sums::kRows * schema_.targets];
  const double unit = in_unit ? schema_.scales[schema_.inputs[0]].deviation : 1;
  std::vector<double> means(horizon);
  for (int64_t i = 0; i < horizon; ++i) {
    means[i] = unit * table[((in_unit ? Sums::kMethods : 0) + method) * horizon + i] /
               table[(Sums::kLeadRows - 1) * horizon + i];
  }
  return means;
}

double ForecastScores::miss_share(size_t quantile, int64_t factor) const {
  const double* table = &evaluation_.sums[Sums::kRows * schema_.targets + Sums::kLeadRows * schema_.horizon];
  return table[quantile * Sums::kFactors + factor] / total(Sums::kCounted, 0, schema_.targets);
}

std::vector<double> ForecastScores::best_calibration() const {
  std::vector<double> factors;
  for (const double level : options_.model.quantiles) {
    const size_t q = factors.size();
    const double due = options_.model.side_of(q) < 0 ? level : 1 - level;
    const auto fault = [&](int64_t i) {  // Of equals, the one nearest to 1 wins.
      return std::pair(std::abs(miss_share(q, i) - due), std::abs(i - Sums::kFactors / 2));
    };
    int64_t best = 0;
    for (int64_t i = 1; i < Sums::kFactors; ++i) best = fault(i) < fault(best) ? i : best;
    factors.push_back(Sums::factor(best));
  }
  return factors;
}

ordered_json ForecastScores::json(const std::vector<double>& calibration) const {
  ordered_json result = {{"loss", evaluation_.loss}, {"mse", 0}, {"mae", 0}, {"mase", 0}};  // These go first.
  if (!calibration.empty()) {
    const size_t last = calibration.size() - 1;
    const auto misses = [&](size_t q) { return miss_share(q, nearest_factor(calibration[q])); };
    result["coverage"] = 1 - misses(0) - (last > 0 ? misses(last) : 0);
    result["calibration"] = calibration;
  }
  result.update(errors({}));
  result["windows"] = std::llround(evaluation_.sums.back());
  result["mae_by_lead"] = by_lead(Sums::model, false);
  for (int64_t t = 0; t < schema_.targets; ++t) result["targets"][schema_.name_of(t)] = errors(t);
  if (schema_.targets == 1) result["targets"][schema_.name_of(0)]["mae_by_lead"] = by_lead(Sums::model, true);
  return result;
}

std::vector<std::string> ForecastScores::lost_baselines() const {
  constexpr double kTie = 1e-4;  // The first step's model is the linear path, but for rounding.
  const auto mae = [&](Method method) {
    return total(row_of(Sums::absolute, method), 0, schema_.targets) /
           total(Sums::kCounted, 0, schema_.targets);
  };
  std::vector<std::string> texts;
  for (const Method rival : methods()) {
    if (rival == Sums::naive || !(mae(Sums::model) > mae(rival) + kTie)) continue;
    texts.push_back(fmt::format("the model loses to {}: mae is {:.4g}, and {}mae {:.4g}",
                                kMethodNames.at(rival), mae(Sums::model), kPrefixes.at(rival), mae(rival)));
  }
  return texts;
}

std::vector<Figure> ForecastScores::figures() const {
  constexpr int64_t kMostListed = 20;
  const bool in_unit = schema_.targets == 1;
  Lines leads = {"rows ahead"};
  std::vector<double> ahead(schema_.horizon);
  std::iota(ahead.begin(), ahead.end(), 1);
  std::string table;
  for (const Method method : methods()) {
    table += fmt::format("{:>14}", kPrefixes.at(method) + std::string("mae"));
    if (method == Sums::naive) continue;
    leads.series.push_back({kMethodNames.at(method), ahead, by_lead(method, in_unit)});
  }
  for (int64_t t = 0; t < std::min(kMostListed, schema_.targets); ++t) {
    const ordered_json own = errors(t);
    table += '\n';
    for (const Method method : methods())
      table += fmt::format("{:>14.5g}", own[kPrefixes.at(method) + std::string("mae")].get<double>());
    table += "  " + schema_.name_of(t);
  }
  return {{"Validation MAE by lead time, " + (in_unit ? "of " + schema_.name_of(0) : "standardised"), leads},
          {"Validation MAE, in each target's unit", table}};
}

}  // namespace heed
