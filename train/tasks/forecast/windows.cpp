#include "train/tasks/forecast/windows.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>
#include <numeric>
#include <utility>

namespace heed {
namespace {

// In deviations. Covariates are clipped to it, as one that was constant in training has no true scale.
constexpr double kFarthestFeature = 10;

bool is_gap(double value) { return std::isnan(value); }

// The mean error of repeating the last season, or in fewer rows than that, the last value.
double naive_error(std::span<const double> values, int64_t season) {
  double total = 0, count = 0;
  for (int64_t row = season; row < std::ssize(values); ++row) {
    const double error = std::abs(values[row] - values[row - season]);
    total += is_gap(error) ? 0 : error;
    count += is_gap(error) ? 0 : 1;
  }
  return count > 0 ? total / count : season > 1 ? naive_error(values, 1) : 0;
}

std::vector<double> history_of(const SeriesSet::Values& values, int64_t origin, int64_t context) {
  std::vector<double> history(context);
  for (int64_t i = 0; i < context; ++i) history[i] = values.standard(origin - context + i);
  return history;
}

Scale level_of(const std::vector<double>& history) {
  constexpr double kLeastVariance = 1e-5;
  const auto count = static_cast<double>(history.size());
  const double mean = std::reduce(history.begin(), history.end()) / count;
  const double squares =
      std::transform_reduce(history.begin(), history.end(), 0.0, std::plus(),
                            [mean](double value) { return (value - mean) * (value - mean); });
  return {mean, std::sqrt(squares / count + kLeastVariance)};
}

float& statistic(const Example& out, int64_t target, TargetStat which) {
  return out[kStats].data<float>()[target * out[kStats].size(1) + static_cast<int>(which)];
}

// The encoder's first features, which come from the history alone.
void write_own_features(const SeriesSet::Values& values, int64_t origin, int64_t season, const Example& out) {
  const int64_t context = out[kHistory].size(1), rows = out[kFeatures].size(0),
                features = out[kFeatures].size(1);
  const int64_t lag = 2 * season <= context ? season : 1;
  const float* history = out[kHistory].data<float>();
  float changes = 0;
  for (int64_t i = lag; i < context; ++i) changes += std::abs(history[i] - history[i - lag]);
  const float roughness = std::max(0.01F, changes / static_cast<float>(std::max<int64_t>(1, context - lag)));
  statistic(out, 0, TargetStat::roughness) = roughness;
  float* row = out[kFeatures].data<float>();
  for (int64_t i = 0; i < rows; ++i, row += features) {
    const bool is_past = i < context;
    row[0] = is_past ? history[i] : 0;
    row[1] =
        i < lag ? 0 : (row[0] - history[is_past ? i - lag : context - lag + (i - context) % lag]) / roughness;
    row[2] = is_past && values.known[origin - context + i] ? 1 : 0;
    row[3] = 1 + std::log(roughness) / 2;
  }
}

}  // namespace

std::vector<Field> fields_of(const ForecastShape& shape) {
  const Field ahead = {{shape.targets, shape.horizon}, DType::f32};
  std::vector<Field> all = {{{shape.series, shape.context}, DType::f32},
                            ahead,
                            ahead,
                            ahead,
                            {{shape.targets, static_cast<int>(TargetStat::count)}, DType::f32}};
  if (shape.features > 0) all.push_back({{shape.context + shape.horizon, shape.features}, DType::f32});
  return all;
}

std::vector<Time> SeriesSet::Member::times_of(int64_t begin, int64_t end) const {
  std::vector<Time> result;
  Time time;
  for (int64_t row = std::min(begin, rows - 1); row < end; ++row) {
    time = row < rows ? times[row] : step.after(time);
    if (row >= begin) result.push_back(time);
  }
  return result;
}

SeriesSet::SeriesSet(Table table, const Schema& schema, const ForecastOptions& options, Use use)
    : schema_(schema),
      shape_(schema.shape()),
      table_(std::move(table)),
      season_(options.season.value_or(schema.season.value_or(table_.has_dates ? table_.step.season() : 1))),
      gaps_(schema.columns.size()) {
  Tally too_short, new_ids, unseen, gappy;
  for (Rows& rows : std::exchange(table_.series, {})) {
    const int64_t known = schema.known_rows(rows, options), shared = schema.split_rows(rows, options);
    const std::optional<Cuts> cuts =
        use == Use::splits ? schema.cuts(table_, rows, options) : Cuts{{0, 0, 0, shared}};
    if (!cuts) {
      too_short.add(in_quotes(rows.id));
      continue;
    }
    Member& member =
        members_.emplace_back(Member{rows.id, std::move(rows.times), rows.step, rows.size(), known, *cuts});
    for (size_t c = 0; c < gaps_.size(); ++c)
      gaps_[c] += std::ranges::count_if(std::span(rows.values[c]).first(shared), is_gap);

    const auto stored = schema.series.find(rows.id);
    const bool is_new = stored == schema.series.end() && (!schema.series.empty() || !table_.id_name.empty());
    if (is_new) new_ids.add(in_quotes(rows.id));
    // Only rows before the first cutoff may scale it.
    const int64_t scaled = use == Use::splits    ? cuts->end(Split::train)
                           : use == Use::scoring ? std::min(known, schema.context)
                                                 : known;
    for (size_t i = 0; i < schema.inputs.size(); ++i) {
      const size_t c = schema.inputs[i];
      Scale scale = stored != schema.series.end() ? stored->second[c] : schema.scales[c];
      if (is_new) scale = scale_of(std::span(rows.values[c]).first(scaled)).value_or(scale);
      member.inputs.push_back(take(rows, i, scale, member, unseen));
    }
  }
  for (size_t c = 0; c < gaps_.size(); ++c) {
    if (gaps_[c] > 0) gappy.add(in_quotes(schema.columns[c]), " (", gaps_[c], ')');
  }
  if (gappy) note("Missing values are filled from the past, and not scored, in " + gappy.places());
  if (too_short) warn("a series that is too short for data.split is left out: " + too_short.places());
  if (new_ids)
    warn("a series that the model was not trained on is scaled by its own history: " + new_ids.places());
  if (unseen)
    warn("a category that the model has not learned counts as none of the others: " + unseen.places());
}

SeriesSet::Values SeriesSet::take(Rows& rows, size_t input, const Scale& scale, const Member& member,
                                  Tally& unseen) const {
  constexpr double kFarthest = 1e12;  // deviations; squared errors must fit fp32
  const Column& column = table_.columns[schema_.inputs[input]];
  Values result = {std::move(rows.values[schema_.inputs[input]]), std::vector<bool>(member.rows, true),
                   scale};
  std::vector<double>& values = result.filled;
  if (!table_.id_name.empty()) values.shrink_to_fit();
  result.first_known = std::ranges::find_if_not(values, is_gap) - values.begin();
  result.first_negative =
      std::ranges::find_if(values, [](double value) { return value < 0; }) - values.begin();
  for (const Split split : kSplits) {
    if (static_cast<int64_t>(input) >= schema_.targets) break;
    // As usual, MASE's scale comes from all the rows before the split. A file that is scored whole has only
    // its own.
    const int64_t first = member.cuts.rows[0],
                  end = member.cuts.begin(split) > first ? member.cuts.begin(split) : member.cuts.end(split);
    result.naive_error[split] =
        naive_error(std::span(values).subspan(first, end - first), season_) / scale.deviation;
  }

  double last = column.is_category ? -1 : scale.mean;
  bool has_said = false;
  for (int64_t row = 0; row < member.rows; ++row) {
    if (column.is_category && !is_gap(values[row])) {
      const std::vector<std::string>& learned = schema_.categories.at(schema_.columns[schema_.inputs[input]]);
      const std::string& label = column.labels[static_cast<size_t>(values[row])];
      const auto found = std::ranges::find(learned, label);
      values[row] = found != learned.end() ? static_cast<double>(found - learned.begin())
                    : label.empty()        ? NAN
                                           : -1;
      if (values[row] == -1 && !std::exchange(has_said, true))
        unseen.add(in_quotes(label), " in ", in_quotes(column.name),
                   member.id.empty() ? "" : " of " + in_quotes(member.id));
    }
    result.known[row] = !is_gap(values[row]);
    values[row] = last = result.known[row] ? values[row] : last;
    if (column.is_category || std::abs(result.standard(row)) < kFarthest) continue;
    refuse(table_.path, ": ", in_quotes(column.name), member.id.empty() ? "" : " of " + in_quotes(member.id),
           " holds ", last, ", while its training rows lie around ", scale.mean,
           "; if that stands for a missing value, list it in data.missing");
  }
  return result;
}

Scale SeriesSet::level(const Window& window, int64_t target) const {
  return level_of(history_of(values(window, target), window.origin, shape_.context));
}

bool SeriesSet::has_floor(const Window& window, int64_t target) const {
  const Values& own = values(window, target);
  return schema_.is_encoder && own.scale.is_unsigned && own.first_negative >= window.origin;
}

// The encoder's loss is scaled as MASE is: by the error of the series' own seasonal-naive forecast.
double SeriesSet::loss_weight(const Values& values) const {
  constexpr double kLeastError = 0.005;
  const double error = values.naive_error.train > 0 ? values.naive_error.train : values.naive_error.test;
  return schema_.is_encoder && error > 0 ? 1 / std::max(error, kLeastError) : 1;
}

void SeriesSet::read(const Window& window, Split split, const Example& out) const {
  for (int64_t s = 0; s < shape_.series; ++s) {
    const std::vector<double> history = history_of(values(window, s), window.origin, shape_.context);
    const Scale own = level_of(history);
    std::ranges::transform(history, out[kHistory].data<float>() + s * shape_.context,
                           [mean = own.mean, factor = 1 / own.deviation](double x) {
                             return static_cast<float>((x - mean) * factor);
                           });
    if (s < shape_.targets) write_target(window, s, own, split, out);
  }
  if (schema_.is_encoder) {
    std::fill_n(out[kFeatures].data<float>(), out[kFeatures].count(), 0);
    write_own_features(values(window, 0), window.origin, *schema_.season, out);
    write_covariates(window, out);
  }
  if (schema_.has_calendar) write_calendar(window, out);
}

void SeriesSet::write_target(const Window& window, int64_t target, const Scale& level, Split split,
                             const Example& out) const {
  const Values& own = values(window, target);
  const int64_t origin = window.origin, season = season_ <= origin ? season_ : 1;
  const auto centred = [&](double value) { return static_cast<float>(value - level.mean); };
  const auto row_of = [&](ForecastField field) { return out[field].data<float>() + target * shape_.horizon; };
  float *future = row_of(kFuture), *weight = row_of(kWeight), *seasonal = row_of(kSeasonal);
  for (int64_t i = 0; i < shape_.horizon; ++i) {
    const bool known = own.is_known(origin + i);
    future[i] = known ? centred(own.standard(origin + i)) : 0;
    weight[i] = known ? static_cast<float>(level.deviation) : 0;
    seasonal[i] = centred(own.standard(origin - season + i % season));
  }
  const auto set = [&](TargetStat which, double value) {
    statistic(out, target, which) = static_cast<float>(value);
  };
  constexpr double kNoFloor = -1e30, kLeastScale = 1e-9;
  set(TargetStat::column, static_cast<double>(window.target + target));
  set(TargetStat::unit,
      own.scale.deviation / schema_.scales[schema_.inputs[window.target + target]].deviation);
  set(TargetStat::mase_weight, own.naive_error[split] > kLeastScale ? 1 / own.naive_error[split] : 0);
  set(TargetStat::loss_weight, loss_weight(own));
  set(TargetStat::floor,
      has_floor(window, target) ? centred(-own.scale.mean / own.scale.deviation) : kNoFloor);
  set(TargetStat::roughness, 1);
}

// A past covariate is centred on its history, and is 0 over the horizon.
void SeriesSet::write_covariates(const Window& window, const Example& out) const {
  const int64_t first = window.origin - shape_.context, features = shape_.features;
  const Member& member = members_[window.series];
  float* column = out[kFeatures].data<float>() + Schema::kOwnFeatures;
  for (int64_t input = schema_.targets; input < std::ssize(member.inputs); ++input) {
    const Values& own = member.inputs[input];
    const bool is_future = input >= schema_.first_future();
    const int64_t rows = std::min(shape_.context + (is_future ? shape_.horizon : 0), member.rows - first);
    if (const auto labels = schema_.categories.find(schema_.name_of(input));
        labels != schema_.categories.end()) {
      for (int64_t i = 0; i < rows; ++i) {
        if (const auto code = static_cast<int64_t>(own.filled[first + i]); code >= 0)
          column[i * features + code] = 1;
      }
      column += labels->second.size();
      continue;
    }
    const double centre = is_future ? 0 : level_of(history_of(own, window.origin, shape_.context)).mean;
    for (int64_t i = 0; i < rows; ++i) {
      column[i * features] = static_cast<float>(
          std::clamp(own.standard(first + i) - centre, -kFarthestFeature, kFarthestFeature));
    }
    ++column;
  }
}

// Sines and cosines of each period's phase, as the last features.
void SeriesSet::write_calendar(const Window& window, const Example& out) const {
  std::array<int64_t, 3> harmonics = {1, 1, 1};
  for (size_t p = 0; p < harmonics.size() && schema_.is_encoder; ++p)
    harmonics[p] = schema_.periods[p] ? Schema::kHarmonics[p] : 0;
  const int64_t others = shape_.features - 2 * std::reduce(harmonics.begin(), harmonics.end());
  float* next = out[kFeatures].data<float>();
  for (const Time& time :
       members_[window.series].times_of(window.origin - shape_.context, window.origin + shape_.horizon)) {
    next += others;
    for (size_t p = 0; p < harmonics.size(); ++p) {
      if (harmonics[p] == 0) continue;
      const int64_t period = Schema::kPeriods[p];
      const double angle =
          2 * std::numbers::pi * static_cast<double>(time.local % period) / static_cast<double>(period);
      const std::complex<double> turn = std::polar(1.0, angle);
      std::complex<double> wave = turn;
      for (int64_t k = 0; k < harmonics[p]; ++k, wave *= turn) {
        *next++ = static_cast<float>(wave.imag());
        *next++ = static_cast<float>(wave.real());
      }
    }
  }
}

void SeriesSet::read_centred(int64_t target, const Window& window, std::span<float> past,
                             std::span<float> future, std::span<float> known) const {
  const Values& own = values(window, target);
  const std::vector<double> history = history_of(own, window.origin, shape_.context);
  const auto centred = [mean = level_of(history).mean, weight = loss_weight(own)](double value) {
    return static_cast<float>((value - mean) * weight);
  };
  std::ranges::transform(std::span(history).last(past.size()), past.begin(), centred);
  for (int64_t i = 0; i < shape_.horizon; ++i) {
    known[i] = own.is_known(window.origin + i) ? 1 : 0;
    future[i] = known[i] > 0 ? centred(own.standard(window.origin + i)) : 0;
  }
}

ForecastWindows::ForecastWindows(const SeriesSet& series, Split split, int64_t most)
    : series_(series), split_(split) {
  const ForecastShape shape = series.schema().shape();
  for (const SeriesSet::Member& member : series.members()) stride_ = std::max(stride_, member.rows + 1);
  for (int64_t s = 0; s < std::ssize(series.members()); ++s) {
    const SeriesSet::Member& member = series.members()[s];
    const int64_t before = codes_.size();
    for (int64_t first = 0; first < shape.columns; first += shape.targets) {
      const auto targets = std::span(member.inputs).subspan(first, shape.targets);
      const int64_t earliest = std::max({member.cuts.begin(split), member.cuts.rows[0] + shape.context,
                                         series.schema().is_encoder ? targets[0].first_known + 1 : 0});
      int64_t last_known = -1;
      for (int64_t row = member.cuts.begin(split); row < member.cuts.end(split); ++row) {
        if (std::ranges::any_of(targets, [row](const auto& values) { return values.is_known(row); }))
          last_known = row;
        const int64_t origin = row + 1 - shape.horizon;
        if (origin >= earliest && last_known >= origin)
          codes_.push_back((s * shape.columns + first) * stride_ + origin);
      }
    }
    if (codes_.size() == before) too_short_.add(in_quotes(member.id), " (", member.known_rows, " rows)");
  }
  size_ = std::min(most, codes_.size());
}

Window ForecastWindows::window(int64_t index) const {
  // A subsample takes a random window from each stretch, as a fixed stride could keep in step with the
  // season.
  const int64_t all = codes_.size(), begin = index * (all / size_) + index * (all % size_) / size_;
  const int64_t code =
      codes_[size_ == all
                 ? index
                 : begin + static_cast<int64_t>(philox(0, 0, random_site("windows"), index).double_word(0) %
                                                (all / size_))];
  const int64_t targets = series_.schema().targets;
  return {code / stride_ / targets, code / stride_ % targets, code % stride_};
}

void ForecastWindows::pad(const Example& out) const {
  Dataset::pad(out);
  statistic(out, 0, TargetStat::roughness) = 1;  // The encoder divides by it.
}

}  // namespace heed
