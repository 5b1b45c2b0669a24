#pragma once

#include <functional>

#include "layers/model.h"
#include "layers/transformer.h"

namespace heed {

enum class ForecasterKind : uint8_t { patch, encoder_decoder, encoder };

// docs/forecast.md explains each one.
struct ForecasterOptions {
  ForecasterKind kind = ForecasterKind::patch;
  int64_t patch = 16, stride = 16;
  int64_t decoder_layers = 1, start_rows = 48;
  std::vector<double> quantiles;  // they ascend

  // 1 if what lies above this quantile counts as its miss, and -1 if what lies below.
  float side_of(size_t quantile) const {
    return quantiles[quantile] < 0.5 || (quantile == 0 && quantiles.size() > 1) ? -1 : 1;
  }
};

// An example, all in fp32. μ and σ are the mean and the deviation of one series' history.
enum ForecastField : uint8_t {
  kHistory,   // [series, context]   (value − μ) / σ
  kFuture,    // [targets, horizon]  value − μ, or 0 where it is not known
  kWeight,    // [targets, horizon]  σ, or 0 likewise
  kSeasonal,  // [targets, horizon]  the seasonal-naive forecast − μ
  kStats,     // [targets, TargetStat::count]
  kFeatures,  // [context + horizon, features], if there are any
};

// What an example holds for each of its targets.
enum class TargetStat : uint8_t {
  column,       // which of all the targets this is
  unit,         // of this series, as a multiple of its column's
  mase_weight,  // 1 over MASE's scale, or 0 without one
  loss_weight,
  floor,      // the least that a forecast less μ may be
  roughness,  // the history's mean change over a season, over σ
  count,
};

struct ForecastShape {
  int64_t context = 0, horizon = 0;
  int64_t series = 0, targets = 0;  // of an example; the targets are the first series
  int64_t columns = 0;              // all the targets, of which the encoder's example has one
  // Features of each row. The encoder's first two are the normalised value, and its change over a season
  // divided by the roughness. Over the horizon, both are computed as if the value were μ.
  int64_t features = 0;
  int64_t linear_rows = 0;  // the newest rows of history, which the linear path reads; 0 without one
};

// Score::sums holds a table of [kRows, columns], one of [kLeadRows, horizon], one of [quantiles, kFactors],
// and the count of windows.
struct ForecastSums {
  enum Method : uint8_t { model, seasonal, linear, naive, kMethods };
  enum Error : uint8_t { squared, absolute, squared_in_unit, absolute_in_unit, scaled, kErrors };
  // Row error × kMethods + method. Then the counts of known values, and of those that have MASE's scale.
  static constexpr int64_t kCounted = int64_t{kErrors} * kMethods, kRows = kCounted + 2;
  // Each method's absolute errors, the same in the column's unit, and the count of known values.
  static constexpr int64_t kLeadRows = 2 * kMethods + 1;
  // The misses of a quantile, if its distance from the median is stretched by each factor.
  static constexpr int64_t kFactors = 81;
  static double factor(int64_t index);  // from 1/4 to 4, with 1 in the middle

  static int64_t size(const ForecastShape& shape, int64_t quantiles) {
    return kRows * shape.columns + kLeadRows * shape.horizon + quantiles * kFactors + 1;
  }
};

// Forecasts the next rows of some series. A transformer whose output starts at 0 adds to a fixed linear map
// from history to horizon. That matmul, the values and the errors stay in fp32 in every precision.
class Forecaster : public Model {
 public:
  // All are fp32, and normalised as the history is.
  struct Forecast {
    Var point;    // [examples, targets, horizon]
    Var linear;   // the linear path's part of that, or zeros
    Var offsets;  // if there are quantiles: their distances from `point`, [examples, quantiles, horizon]
  };

  // `linear_weight` gives the elements of the map, [horizon, linear_rows].
  Forecaster(Parameters& parameters, const TransformerOptions& model, const ForecasterOptions& options,
             const ForecastShape& shape, std::function<float(int64_t)> linear_weight);

  // The error is forecast × weight − future, and counts where the weight is not 0. The results are `point`
  // and `offsets`.
  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override;
  Forecast forecast(const std::vector<Tensor>& batch, const Pass& pass) const;

  struct Body {
    virtual ~Body() = default;
    // What is added to `base`, which is the linear path's forecast. The quantiles' offsets follow on axis 1.
    virtual Var operator()(const std::vector<Tensor>& batch, const Tensor& base, const Pass& pass) const = 0;
  };

 private:
  Tensor sums_of(const std::vector<Tensor>& batch, const Forecast& made) const;
  Var misses_of(const std::vector<Tensor>& batch, const Forecast& made) const;

  ForecastShape shape_;
  ForecasterOptions options_;
  const Tensor *columns_, *factors_, *sides_, *slopes_;  // constants
  const Var* linear_;
  std::unique_ptr<Body> body_;
};

// [examples, targets, 1]
inline Tensor stat_of(const std::vector<Tensor>& batch, TargetStat statistic) {
  return batch.at(kStats).slice(2, static_cast<int>(statistic), static_cast<int>(statistic) + 1);
}

std::unique_ptr<Forecaster::Body> make_forecast_body(Parameters& parameters, const TransformerOptions& model,
                                                     const ForecasterOptions& options,
                                                     const ForecastShape& shape);

}  // namespace heed
