// The task that forecasts the next rows of a table.
#include "train/tasks/forecast/forecast.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "core/log.h"
#include "core/text.h"
#include "data/files/csv.h"
#include "data/files/find.h"
#include "data/files/safetensors.h"
#include "data/table/cells.h"
#include "kernels/map.h"
#include "train/config/types.h"
#include "train/tasks/outputs.h"

namespace heed {
namespace {

using config::Number;
using config::Value;
using nlohmann::ordered_json;
using Reads = TaskRequest::Reads;

constexpr int64_t kMostLinearRows = 1024;  // the fit's time grows with their cube

std::string only_file(const Search& search) {
  const std::vector<FoundFile> files = find_files(search);
  require(files.size() == 1, search.key, " gives ", files.size(),
          " files, but a forecast reads one table; name one");
  return files[0].path;
}

// Counts the gaps of each column, and says so.
std::vector<int64_t> count_gaps(const Table& table) {
  std::vector<int64_t> gaps;
  Tally columns;
  for (const Column& column : table.columns) {
    gaps.push_back(count_missing(column.values));
    if (gaps.back() > 0) columns.add(in_quotes(column.name), " (", gaps.back(), ')');
  }
  if (columns) note("Missing values are filled from the past, and not scored, in " + columns.places());
  return gaps;
}

std::string time_text(const Table& table, const Time& time, char separator) {
  return table.has_dates ? iso_time(time, separator)
                         : fmt::format("{}", static_cast<double>(time.local) / kSecond);
}

// Weights know a column by its place, so the columns that model.from had come first, in its order.
void order_as_pretrained(Table& table, const Pretrained& source) {
  const std::vector<std::string> known = Schema::from_json(source.assets).columns;
  std::ranges::stable_sort(table.columns, {}, [&](const Column& column) {
    return std::ranges::find(known, lowercase(column.name), lowercase);
  });
}

class ForecastTask : public Task {
 public:
  ForecastTask(Config config, const TaskRequest& request)
      : config_(std::move(config)), options_(config_.own.get<ForecastOptions>()) {
    if (request.assets != nullptr) {
      schema_ = Schema::from_json(*request.assets);
      require(options_.context.value_or(schema_.shape.context) == schema_.shape.context,
              "data.context cannot change: the model reads ", schema_.shape.context,
              " rows. Remove the override");
    }
    if (request.reads == Reads::nothing) return;
    const bool is_training = request.reads == Reads::training_data;
    table_ =
        is_training ? read_table(data_file(), options_.table) : schema_.read(data_file(), options_.table);
    rows_ = request.reads == Reads::other_data ? BySplit<int64_t>{0, 0, table_.rows()}
                                               : rows_of_splits(table_, options_);
    if (request.from != nullptr) order_as_pretrained(table_, *request.from);
    if (is_training) schema_ = Schema::learn(table_, rows_, options_);
    gaps_ = count_gaps(table_);
    series_ = std::make_shared<SeriesSet>(table_, schema_.inputs, schema_.scales, schema_.shape);
    int64_t begin = 0;
    for (const Split split : kSplits) {
      const bool is_wanted = split == Split::train || options_.split[static_cast<int>(split)] > 0;
      if (is_training ? is_wanted : split == request.split)
        add_windows(split, begin, request.reads == Reads::other_data);
      begin += rows_[split];
    }
  }

  void complete(Config& config) const override {
    auto& own = config.own.get<ForecastOptions>();
    own.context = schema_.shape.context;
    own.horizon = schema_.shape.horizon;
  }

  ModelSpec model_spec() const override {
    const WindowShape& window = schema_.shape;
    const ForecastShape shape = {window.context,
                                 window.horizon,
                                 window.series,
                                 window.targets,
                                 window.has_calendar ? WindowShape::kCalendar : 0,
                                 options_.linear_path ? std::min(window.context, kMostLinearRows) : 0};
    // The fit waits until weights are really made, which `check` never does. A trained model loads its own.
    const auto linear_weight = [this, shape](int64_t index) {
      if (windows_.train == nullptr) return 0.0F;
      if (fit_.empty()) fit_ = fit_linear_path(*windows_.train, windows_.validation.get(), shape.linear_rows);
      return fit_[index];
    };
    return {.build_model =
                [this, shape, linear_weight](Parameters& parameters) {
                  return std::make_unique<Forecaster>(parameters, config_.model, options_.model, shape,
                                                      linear_weight);
                },
            .fields = window.fields(),
            .sums = Forecaster::kSums * window.targets + 1};
  }

  bool starts_fitted() const override { return options_.linear_path; }
  const Dataset* dataset(Split split) const override { return windows_[split].get(); }

  ordered_json describe_data() const override {
    const ordered_json learned = schema_.json();
    ordered_json result = {{"rows", series_->rows()},
                           {"columns", schema_.columns},
                           {"mean", learned["mean"]},
                           {"std", learned["std"]},
                           {"missing", std::reduce(gaps_.begin(), gaps_.end())},
                           {"missing_by_column", gaps_},
                           {"left_out", table_.left_out},
                           {"time", nullptr},
                           {"first_time", nullptr},
                           {"last_time", nullptr}};
    if (!table_.times.empty()) result["time"] = table_.time_name;
    if (table_.has_dates) {
      result["first_time"] = iso_time(table_.times.front());
      result["last_time"] = iso_time(table_.times.back());
    }
    for (int64_t t = 0; t < schema_.shape.targets; ++t) result["targets"].push_back(name_of(t));
    for (const Split split : kSplits) {
      result["split_rows"].push_back(rows_[split]);
      result["split_windows"].push_back(windows_[split] ? windows_[split]->size() : 0);
    }
    return result;
  }

  std::vector<FileStamp> files() const override { return {table_.stamp}; }
  ordered_json assets() const override { return schema_.json(); }

  ordered_json metrics(const Evaluation& evaluation) const override {
    const int64_t targets = schema_.shape.targets;
    const auto mean = [&](Forecaster::Sum kind, int64_t begin, int64_t end) {
      const auto total = [&](int64_t row) {
        return std::reduce(evaluation.sums.begin() + row * targets + begin,
                           evaluation.sums.begin() + row * targets + end);
      };
      return total(kind) / total(Forecaster::counted);
    };
    const auto errors = [&](int64_t begin, int64_t end, double unit) {
      return ordered_json{{"mse", mean(Forecaster::squared, begin, end) * unit * unit},
                          {"mae", mean(Forecaster::absolute, begin, end) * unit},
                          {"naive_mse", mean(Forecaster::naive_squared, begin, end) * unit * unit},
                          {"naive_mae", mean(Forecaster::naive_absolute, begin, end) * unit}};
    };
    ordered_json result = {{"loss", evaluation.loss}};
    result.update(errors(0, targets, 1));
    result["windows"] = std::llround(evaluation.sums.back());
    for (int64_t t = 0; t < targets; ++t)
      result["targets"][name_of(t)] = errors(t, t + 1, scale_of(t).deviation);
    return result;
  }

  std::string unit() const override { return "values"; }

  void predict(const LoadedModel& loaded, const std::string& input, std::ostream& out) const override {
    const auto shows_weights = [](const AttentionOptions& layer) {
      return kind_of_attention(layer.kind).shows_weights;
    };
    require(
        !options_.weights_file || std::ranges::any_of(config_.model.attention, shows_weights),
        "predict.weights needs a layer of full attention; model.attention=full turns flash layers into such");
    if (options_.weights_file) {
      require_not_a_source("predict.weights", *options_.weights_file, input, config_);
      require_output_file("predict.weights", *options_.weights_file, Output::weights);
    }
    Table table = schema_.read(input.empty() ? data_file() : only_file({"INPUT", {input}}), options_.table);
    require(table.rows() >= schema_.shape.context, table.path, " has ", table.rows(),
            " rows, but the model reads the last ", schema_.shape.context, "; give it more");
    count_gaps(table);
    if (std::ranges::all_of(table.columns,
                            [](const Column& column) { return std::isnan(column.values.back()); }))
      warn(table.path +
           " ends in rows without values, and the forecast starts after them; to forecast them, remove them");
    const SeriesSet series(table, schema_.inputs, schema_.scales, schema_.shape);
    write_csv(table, forecast(loaded, series, series.rows(), options_.weights_file), schema_.shape.horizon,
              out);
  }

  void predict_into(const LoadedModel& loaded, const std::string& input,
                    const std::string& output) const override {
    const auto real = [](const std::string& path) {
      return weakly_canonical(std::filesystem::absolute(path));
    };
    require(!options_.weights_file || real(*options_.weights_file) != real(output),
            "--output and predict.weights name the same file; choose another name for one");
    Task::predict_into(loaded, input, output);
  }

  void sample(const LoadedModel& loaded, std::ostream& out) const override {
    constexpr int64_t kShown = 5;
    write_csv(table_, forecast(loaded, *series_, series_->rows()), std::min(kShown, schema_.shape.horizon),
              out);
  }

  // The last window of validation, or else of training.
  std::vector<Figure> figures(const LoadedModel& loaded, const Evaluation& /*validation*/) const override {
    constexpr int64_t kMostDrawn = 4;
    const ForecastWindows& windows = windows_.validation ? *windows_.validation : *windows_.train;
    const int64_t origin = windows.origin(windows.size() - 1), horizon = schema_.shape.horizon;
    const std::vector<std::vector<double>> forecasts = forecast(loaded, *series_, origin);
    std::vector<Figure> result;
    for (int64_t t = 0; t < std::min(kMostDrawn, schema_.shape.targets); ++t) {
      Series truth = {.name = "truth"}, predicted = {.name = "forecast", .y = forecasts[t]};
      for (int64_t i = -std::min(schema_.shape.context, 2 * horizon); i < horizon; ++i) {
        truth.x.push_back(static_cast<double>(i + 1));
        truth.y.push_back(series_->is_known(t, origin + i) ? unscaled(t, series_->value(t, origin + i))
                                                           : NAN);
        if (i >= 0) predicted.x.push_back(truth.x.back());
      }
      result.push_back({name_of(t), Lines{"rows ahead", {truth, predicted}}});
    }
    return result;
  }

 private:
  std::string data_file() const {
    return only_file({"data.path", config_.data.paths, config_.data.download, config_.run.dir});
  }
  const std::string& name_of(int64_t target) const { return schema_.columns[schema_.inputs[target]]; }
  const Scale& scale_of(int64_t target) const { return schema_.scales[schema_.inputs[target]]; }
  double unscaled(int64_t target, double value) const {
    return scale_of(target).mean + scale_of(target).deviation * value;
  }

  void add_windows(Split split, int64_t begin, bool is_whole_file) {
    const WindowShape& shape = schema_.shape;
    const char* name = is_whole_file           ? "the file"
                       : split == Split::train ? "training"
                       : split == Split::test  ? "test"
                                               : "validation";
    require(is_whole_file || options_.split[static_cast<int>(split)] > 0, "this run has no ", name,
            " split, as data.split gives it no rows; score other data with data.path=PATH");
    const int64_t needed = shape.horizon + std::max<int64_t>(0, shape.context - begin);
    require(rows_[split] >= needed, table_.path, ": ", name, " holds no window: it has ", rows_[split],
            " of the ", series_->rows(), " rows, and needs ", needed, " for ",
            needed > shape.horizon ? message("data.context ", shape.context, " and ") : "", "data.horizon ",
            shape.horizon, is_whole_file ? "" : "; lower that, or change data.split");
    windows_[split] = std::make_unique<ForecastWindows>(series_, begin, begin + rows_[split]);
    require(windows_[split]->size() > 0, table_.path, ": ", name,
            " holds no window, as all its targets are missing");
  }

  // For each target, in original units.
  std::vector<std::vector<double>> forecast(const LoadedModel& loaded, const SeriesSet& series,
                                            int64_t origin,
                                            const std::optional<std::string>& weights_file = {}) const {
    const WindowShape& shape = schema_.shape;
    const Batch on_host = empty_batch(shape.fields(), 1, Device::cpu);
    series.read(origin, example_in(on_host, 0));
    Batch batch;
    for (const Tensor& field : on_host) batch.push_back(field.to(loaded.device));
    NamedTensors weights;
    const Pass pass = {.attention_weights = weights_file ? &weights : nullptr};
    const std::vector<float> normalised =
        contiguous(loaded.as<Forecaster>().forecast(batch, pass).value).to_vector<float>();
    if (weights_file) {
      for (auto& [name, layer] : weights) layer = contiguous(cast(layer, DType::f32));
      write_output(*weights_file, Output::weights,
                   [&](OutputFile& file) { write_safetensors(file, weights); });
    }
    std::vector<std::vector<double>> values(shape.targets);
    for (int64_t t = 0; t < shape.targets; ++t) {
      const Scale level = series.level(t, origin);
      for (const float value : std::span(normalised).subspan(t * shape.horizon, shape.horizon)) {
        if (!std::isfinite(value)) throw Error("the forecast is not finite; try run.precision=fp32");
        values[t].push_back(unscaled(t, level.mean + level.deviation * value));
      }
    }
    return values;
  }

  void write_csv(const Table& table, const std::vector<std::vector<double>>& values, int64_t rows,
                 std::ostream& out) const {
    const bool has_times = !table.times.empty();
    std::string text = csv_cell(has_times ? table.time_name : "step");
    for (int64_t t = 0; t < std::ssize(values); ++t) text += ',' + csv_cell(name_of(t));
    Time time = has_times ? table.times.back() : Time{};
    const bool has_clock = time.local % kDay != 0 || time.offset || (table.step.length % kDay != 0);
    for (int64_t row = 0; row < rows; ++row) {
      text += '\n' + (has_times ? time_text(table, time = table.step.after(time), has_clock ? ' ' : 0)
                                : std::to_string(row + 1));
      for (int64_t t = 0; t < std::ssize(values); ++t) {
        // Seven digits of the variation, however large the level is.
        const double digits = 7 + std::log10(1 + std::abs(scale_of(t).mean) / scale_of(t).deviation);
        text += fmt::format(",{:.{}g}", values[t][row], static_cast<int>(std::min(17.0, digits)));
      }
    }
    out << text << '\n';
  }

  Config config_;
  ForecastOptions options_;
  Schema schema_;
  Table table_;  // less the values that series_ took
  BySplit<int64_t> rows_ = {};
  std::vector<int64_t> gaps_;
  std::shared_ptr<const SeriesSet> series_;
  BySplit<std::unique_ptr<ForecastWindows>> windows_;
  mutable std::vector<float> fit_;
};

// Whatever is written is a name, be it `no` or `1`.
struct Names {
  size_t most;
  std::string meaning;

  std::string expected() const { return meaning; }
  std::optional<std::vector<std::string>> read(const Value& value) const {
    std::vector<std::string> names;
    for (const Value& item : value.as_list()) {
      if (item.is_scalar()) names.push_back(item.text);
      if (!item.is_scalar() && item.kind != Value::Kind::null) return std::nullopt;
    }
    return names.size() <= most ? std::optional(names) : std::nullopt;
  }
  static Value write(const std::vector<std::string>& names) {
    Value list{.kind = names.empty() ? Value::Kind::null : Value::Kind::list};
    for (const std::string& name : names) list.items.push_back(config::Word::write(name));
    return list;
  }
};

struct Parts {
  static std::string expected() {
    return "the shares of training, validation and test, which add up to 1, or their counts of rows";
  }
  static std::optional<std::vector<double>> read(const Value& value) {
    std::vector<double> parts;
    for (const Value& item : value.as_list()) parts.push_back(Number{0, 1e15}.read(item).value_or(NAN));
    if (parts.empty() || parts.size() > 3 || !(parts[0] > 0)) return std::nullopt;
    parts.resize(3);
    const bool fits = parts[0] > 1
                          ? std::ranges::all_of(parts, [](double part) { return part == std::floor(part); })
                          : std::abs(std::reduce(parts.begin(), parts.end()) - 1) < 0.011;
    return fits ? std::optional(parts) : std::nullopt;
  }
  static Value write(const std::vector<double>& parts) {
    return {.kind = Value::Kind::list,
            .items = {Number::write(parts[0]), Number::write(parts[1]), Number::write(parts[2])}};
  }
};

void set_defaults(Config& config) {
  config.model.layers = 2;
  config.model.width = 32;
  config.model.dropout = 0.2;
  config.optimizer.lr = 5e-4;
  config.train.batch = 32;
  config.train.validate_every = 100;
}

config::Keys keys(Config& config) {
  using namespace config;
  auto& own = config.own.get<ForecastOptions>();
  const Names names = {SIZE_MAX, "a column's name, a list of them, or null"};
  return {
      key("data.context", own.context, Optional<Count>{{2, kLongestWindow}, "auto"}, kInherited),
      key("data.horizon", own.horizon, Optional<Count>{{1, kLongestWindow}, "auto"}, kOfModel),
      key("data.time", own.table.time, Names{2, "a column's name, those of a date's and a clock's, or none"}),
      key("data.columns", own.table.columns, names, kStructural),
      key("data.targets", own.targets, names, kStructural),
      key("data.split", own.split, Parts{}, kSplitsData),
      key("data.missing", own.table.missing, Names{100, "a list of up to 100 numbers and words"}),
      key("data.decimal", own.table.decimal, Optional<Choice<DecimalMark>>{{{{"point", "comma"}}}, "auto"}),
      key("data.date_order", own.table.date_order,
          Optional<Choice<DateOrder>>{{{{"dmy", "mdy", "ymd"}}}, "auto"}),
      key("model.kind", own.model.kind, Choice<ForecasterKind>{{{"patch", "encoder_decoder"}}}),
      key("model.linear_path", own.linear_path, Flag{}),
      key("model.patch", own.model.patch, Count{1, kLongestWindow}),
      derived("model.stride", own.model.stride, Count{1, kLongestWindow}, [&own] { return own.model.patch; }),
      key("model.decoder_layers", own.model.decoder_layers, Count{1, 1024}),
      key("model.start_rows", own.model.start_rows, Count{0, kLongestWindow}),
      key("predict.weights", own.weights_file, Optional<Path>{}, kIncidental),
  };
}

void check(const Config& config, const Origin& at) {
  const auto& own = config.own.get<ForecastOptions>();
  require(own.model.stride <= own.model.patch, at({"model.stride"}), "model.stride ", own.model.stride,
          " is above model.patch ", own.model.patch, ", which would skip rows; lower it");
  require(
      !config.train.patience || own.split[1] > 0, at({"train.patience"}),
      "train.patience counts validations, but data.split gives them no rows; change it or remove patience");
  for (const AttentionOptions& attention : config.model.attention) {
    require(std::max({attention.window.size(), attention.dilation.size(), attention.stride.size(),
                      attention.causal_axes.size()}) <= 1,
            at({"model.attention"}),
            "model.attention lists several axes, but a series has one; give one value");
  }
}

}  // namespace

TaskKind forecast_kind() {
  return {.name = "forecast",
          .make = make_task<ForecastTask>,
          .own_keys = keys,
          .set_defaults = set_defaults,
          .check = check};
}

}  // namespace heed
