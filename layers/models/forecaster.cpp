#include "layers/models/forecaster.h"

#include <cmath>

#include "kernels/map.h"
#include "kernels/sum.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

Tensor constant_of(int64_t count, const std::function<double(int64_t)>& element) {
  std::vector<float> values(std::max<int64_t>(count, 1));
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(element(i));
  return Tensor::from(values, {-1, 1});
}

Var at_least(const Var& x, const Tensor& floor) {
  const Tensor is_low = map(MapOp::less_equal, x.value, floor);
  return where(affine(is_low, -1, 1), x, 0) + map(MapOp::multiply, is_low, floor);
}

}  // namespace

double ForecastSums::factor(int64_t index) {
  constexpr int64_t kMiddle = kFactors / 2;
  return std::round(100 * std::pow(4, static_cast<double>(index - kMiddle) / kMiddle)) / 100;
}

Forecaster::Forecaster(Parameters& parameters, const TransformerOptions& model,
                       const ForecasterOptions& options, const ForecastShape& shape,
                       std::function<float(int64_t)> linear_weight)
    : shape_(shape),
      options_(options),
      columns_(&parameters.add_constant(constant_of(shape.columns, std::identity()))),
      factors_(&parameters.add_constant(constant_of(ForecastSums::kFactors, ForecastSums::factor))),
      sides_(&parameters.add_constant(
          constant_of(std::ssize(options.quantiles), [&](int64_t q) { return options.side_of(q); }))),
      slopes_(&parameters.add_constant(constant_of(std::ssize(options.quantiles),
                                                   [&](int64_t q) { return 1 - 2 * options.quantiles[q]; }))),
      linear_(shape.linear_rows > 0
                  ? &parameters.add("linear_path.weight", {shape.horizon, shape.linear_rows},
                                    {.pattern = std::move(linear_weight)})
                  : nullptr),
      body_(make_forecast_body(parameters, model, options, shape)) {}

Forecaster::Forecast Forecaster::forecast(const std::vector<Tensor>& batch, const Pass& pass) const {
  // The weight is used as a constant: it is already the optimum, which gradient steps would only blur.
  const Tensor past = batch[kHistory]
                          .slice(1, 0, shape_.targets)
                          .slice(2, shape_.context - shape_.linear_rows, shape_.context);
  const Var base = linear_ != nullptr ? linear(past, cast(linear_->value, DType::f32), {})
                                      : Var(Tensor::zeros(batch[kFuture].shape(), DType::f32, past.device()));
  const Var learned = (*body_)(batch, base.value, pass);
  if (options_.quantiles.empty()) return {base + learned, base};
  return {base + slice(learned, 1, 0, 1), base, slice(learned, 1, 1, learned.size(1))};
}

Score Forecaster::score(const std::vector<Tensor>& batch, const Pass& pass) const {
  const Tensor &future = batch.at(kFuture), &weight = batch.at(kWeight);
  const Forecast made = forecast(batch, pass);
  const Var error = made.point * weight - future;
  Var terms = options_.kind == ForecasterKind::encoder ? abs(error) : error * error;
  if (!options_.quantiles.empty()) {
    // Twice the pinball loss, which makes the median's the absolute error. The median is always trained.
    const Var miss = made.offsets * weight + error, pinball = sum(abs(miss) + miss * *slopes_, 1);
    const bool has_median = std::ranges::count(options_.quantiles, 0.5) > 0;
    terms = (has_median ? pinball : pinball + terms) *
            (1.0F / static_cast<float>(miss.size(1) + (has_median ? 0 : 1)));
  }
  if (options_.kind == ForecasterKind::encoder) terms = terms * stat_of(batch, TargetStat::loss_weight);
  Score result = {sum(terms), sum_to(map(MapOp::sign, weight), {})};
  if (pass.is_training()) return result;
  result.sums = sums_of(batch, made);
  result.results = {made.point.value, made.offsets.value};
  return result;
}

Tensor Forecaster::sums_of(const std::vector<Tensor>& batch, const Forecast& made) const {
  const Tensor &future = batch[kFuture], &weight = batch[kWeight];
  const Tensor floor = stat_of(batch, TargetStat::floor), unit = stat_of(batch, TargetStat::unit),
               mase_weight = stat_of(batch, TargetStat::mase_weight);
  const int64_t examples = future.size(0), targets = shape_.targets;
  const auto stacked = [&](const Var& x) { return reshape(x, {1, examples, targets, -1}); };
  const Var known = stacked(map(MapOp::sign, weight));
  const Var last = batch[kHistory].slice(1, 0, targets).slice(2, shape_.context - 1, shape_.context);
  const Var forecasts = cat({stacked(at_least(made.point * weight, floor)), stacked(batch[kSeasonal]),
                             stacked(at_least(made.linear * weight, floor)), stacked(last * weight)},
                            0);
  const Var errors = abs(forecasts - future) * known;  // [methods, examples, targets, horizon]

  const Var squares = sum(errors * errors, 3), sizes = sum(errors, 3), counts = sum(known, 3);
  Var by_column = cat({squares, sizes, squares * unit * unit, sizes * unit, sizes * mase_weight, counts,
                       counts * map(MapOp::sign, mase_weight)},
                      0);
  if (targets < shape_.columns)
    by_column = by_column * map(MapOp::equal, stat_of(batch, TargetStat::column), *columns_);
  const Var by_lead =
      reshape(cat({errors, errors * unit, known}, 0), {ForecastSums::kLeadRows, -1, shape_.horizon});

  std::vector<Var> parts = {sum(by_column, 1), sum(by_lead, 1)};
  if (!options_.quantiles.empty()) parts.push_back(misses_of(batch, made));
  parts.push_back(sum(Var(map(MapOp::sign, sum(counts, 2).value))));
  for (Var& part : parts) part = reshape(part, {-1});
  return cat(parts, 0).value;
}

Var Forecaster::misses_of(const std::vector<Tensor>& batch, const Forecast& made) const {
  constexpr float kFar = 1e30F;
  const Tensor &future = batch[kFuture], &weight = batch[kWeight], floor = stat_of(batch, TargetStat::floor);
  // The floor lifts a quantile too. So a value that is not above it is never above a quantile, and one below
  // it is always below.
  const Tensor is_upper = affine(*sides_, 0.5F, 0.5F), is_lower = affine(*sides_, -0.5F, 0.5F);
  const Var never = Var(map(MapOp::less_equal, future, floor)) * is_upper;
  const Var always = Var(affine(map(MapOp::less_equal, floor, future), -1, 1)) * is_lower;
  const Var beyond =
      where(weight, (Var(future) - made.point * weight) * *sides_ + (always - never) * kFar, -kFar);
  const Var reach = made.offsets * weight * *sides_;

  const int64_t quantiles = reach.size(1);
  const auto flat = [&](const Var& x) { return reshape(transpose(x, 0, 1), {quantiles, 1, -1}); };
  const Var bounds = flat(reach) * *factors_;  // [quantiles, factors, values]
  const Var within = sum(Var(map(MapOp::less_equal, flat(beyond).value, bounds.value)), 2);
  return within * -1 + static_cast<float>(bounds.size(2));
}

}  // namespace heed
