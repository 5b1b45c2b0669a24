#pragma once

#include <functional>

#include "layers/model.h"
#include "layers/transformer.h"

namespace heed {

enum class ForecasterKind : uint8_t { patch, encoder_decoder };

// docs/forecast.md explains each one.
struct ForecasterOptions {
  ForecasterKind kind = ForecasterKind::patch;
  int64_t patch = 16, stride = 16;
  int64_t decoder_layers = 1, start_rows = 48;
};

struct ForecastShape {
  int64_t context = 0, horizon = 0;
  int64_t series = 0, targets = 0;  // the targets are the first series
  int64_t calendar = 0;             // features of each row's time
  int64_t linear_rows = 0;          // the newest rows of history, which the linear path reads; 0 without one
};

// Forecasts the next rows of some series. A transformer whose output starts at 0 adds to a fixed linear map
// from history to horizon. That matmul, the values and the errors stay in fp32 in every precision.
class Forecaster : public Model {
 public:
  // The rows of Score::sums, each with a number for every target. The count of windows follows them.
  enum Sum : uint8_t { squared, absolute, naive_squared, naive_absolute, counted, kSums };

  // `linear_weight` gives the elements of the map, [horizon, linear_rows].
  Forecaster(Parameters& parameters, const TransformerOptions& model, const ForecasterOptions& options,
             const ForecastShape& shape, std::function<float(int64_t)> linear_weight);

  // The batch is fp32: a history of [examples, series, context], normalised in each row; a future and a
  // weight of [examples, targets, horizon]; and a calendar of [examples, context + horizon, features] if
  // there is one. The error is forecast × weight − future, and counts where the weight is not 0.
  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override;
  // fp32 [examples, targets, horizon], normalised as the history is.
  Var forecast(const std::vector<Tensor>& batch, const Pass& pass) const;

  struct Body {
    virtual ~Body() = default;
    virtual Var operator()(const std::vector<Tensor>& batch, const Pass& pass) const = 0;
  };

 private:
  ForecastShape shape_;
  const Var* linear_;
  std::unique_ptr<Body> body_;
};

}  // namespace heed
