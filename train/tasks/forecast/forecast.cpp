// The task that forecasts the next rows of a table.
#include "train/tasks/forecast/forecast.h"

#include <cmath>
#include <numeric>

#include "data/files/find.h"
#include "data/files/json.h"
#include "layers/attention/registry.h"
#include "train/tasks/outputs.h"

namespace heed {
namespace {

using nlohmann::ordered_json;
using Reads = TaskRequest::Reads;
using Use = SeriesSet::Use;

constexpr int64_t kMostLinearRows = 1024;  // the fit's time grows with their cube

// Weights know a column by its place, so the columns that model.from had come first, in its order.
void order_as_pretrained(Table& table, const Pretrained& source) {
  const std::vector<std::string> known = Schema::from_json(source.assets).columns;
  std::vector<size_t> order(table.columns.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t c) {
    return std::ranges::find(known, lowercase(table.columns[c].name), lowercase);
  });
  const auto reorder = [&](auto& list) {
    auto before = std::exchange(list, {});
    for (const size_t c : order) list.push_back(std::move(before[c]));
  };
  reorder(table.columns);
  for (Rows& rows : table.series) reorder(rows.values);
}

// About 32 tokens. If the season is a whole number of them, each has its like one season earlier.
int64_t usual_patch(const Schema& schema) {
  const int64_t least = (schema.context + schema.horizon + 31) / 32;
  for (int64_t patch = least; patch < 2 * least; ++patch) {
    if (schema.season.value_or(1) % patch == 0) return patch;
  }
  return least;
}

class ForecastTask : public Task {
 public:
  ForecastTask(Config config, const TaskRequest& request)
      : config_(std::move(config)),
        options_(config_.own.get<ForecastOptions>()),
        is_training_(request.reads == Reads::training_data) {
    options_.table.rules = config_.data.rules;
    calibration_.assign(options_.model.quantiles.size(), 1);
    if (request.assets != nullptr) load(*request.assets);
    if (request.reads != Reads::nothing) read_data(request);
    if (!options_.calibration.empty()) calibration_ = options_.calibration;
    options_.model.patch = options_.patch.value_or(usual_patch(schema_));
  }

  void complete(Config& config) const override {
    auto& own = config.own.get<ForecastOptions>();
    own.context = schema_.context;
    own.horizon = schema_.horizon;
    own.patch = options_.model.patch;
    if (own.is_encoder()) own.model.stride = options_.model.patch;  // Its patches never overlap.
  }

  ModelSpec model_spec() const override {
    ForecastShape shape = schema_.shape();
    shape.linear_rows = options_.linear_path ? std::min(shape.context, kMostLinearRows) : 0;
    // The fit waits until weights are really made, which `check` never does. A trained model loads its own.
    const auto linear_weight = [this, shape](int64_t index) {
      if (windows_.train == nullptr) return 0.0F;
      if (fit_.weights.empty())
        fit_ = fit_linear_path(*windows_.train, windows_.validation.get(), shape.linear_rows,
                               options_.linear_penalty);
      return fit_.weights[index];
    };
    return {.build_model =
                [this, shape, linear_weight](Parameters& parameters) {
                  return std::make_unique<Forecaster>(parameters, config_.model, options_.model, shape,
                                                      linear_weight);
                },
            .fields = fields_of(shape),
            .sums = ForecastSums::size(shape, std::ssize(options_.model.quantiles))};
  }

  bool starts_fitted() const override { return options_.linear_path; }
  const Dataset* dataset(Split split) const override { return windows_[split].get(); }

  ordered_json describe_data() const override {
    const Table& table = series_->table();
    const std::vector<SeriesSet::Member>& members = series_->members();
    const auto total = [&](const auto& count) {
      return std::transform_reduce(members.begin(), members.end(), int64_t{0}, std::plus(), count);
    };
    const ordered_json learned = table.id_name.empty() ? schema_.json() : ordered_json::object();
    ordered_json result = {
        {"rows", total([](auto& member) { return member.rows; })},
        {"future_rows", total([](auto& member) { return member.rows - member.known_rows; })},
        {"series", members.size()},
        {"columns", schema_.columns},
        {"categories", schema_.categories},
        {"mean", learned.value("mean", ordered_json())},
        {"std", learned.value("std", ordered_json())},
        {"missing", std::reduce(series_->gaps().begin(), series_->gaps().end())},
        {"missing_by_column", series_->gaps()},
        {"left_out", table.left_out},
        {"season", *schema_.season},
        {"time", nullptr},
        {"first_time", nullptr},
        {"last_time", nullptr}};
    if (!table.time_name.empty()) result["time"] = table.time_name;
    if (table.has_dates) {
      result["first_time"] = iso_time(std::ranges::min_element(members, {}, [](auto& member) {
                                        return member.times[0].instant();
                                      })->times[0]);
      result["last_time"] = iso_time(std::ranges::max_element(members, {}, [](auto& member) {
                                       return member.times.back().instant();
                                     })->times.back());
    }
    for (int64_t t = 0; t < schema_.targets; ++t) result["targets"].push_back(schema_.name_of(t));
    for (const Split split : kSplits) {
      result["split_rows"].push_back(total([split](auto& member) { return member.cuts.size(split); }));
      result["split_windows"].push_back(windows_[split] ? windows_[split]->size() : 0);
    }
    return result;
  }

  std::vector<FileStamp> files() const override {
    return series_ ? series_->table().stamps : std::vector<FileStamp>();
  }

  ordered_json assets() const override {
    ordered_json result = schema_.json();
    result["calibration"] = calibration_;
    if (fit_.penalty) result["linear_penalty"] = *fit_.penalty;
    return result;
  }

  ordered_json metrics(const Evaluation& evaluation) const override {
    const ForecastScores scores(evaluation, schema_, options_);
    const bool is_validating = is_training_ && evaluation.data == windows_.validation.get();
    ordered_json result =
        scores.json(is_validating && options_.calibration.empty() ? scores.best_calibration() : calibration_);
    if (fit_.penalty && config_.from.empty()) result["linear_penalty"] = *fit_.penalty;
    if (is_validating) return result;
    for (const std::string& loss : scores.lost_baselines())
      is_training_ ? note("On the test rows, " + loss) : warn(loss);
    return result;
  }

  void calibrate(const ordered_json& validation) const override { take_calibration(validation); }

  std::string unit() const override { return "values"; }

  ResultsCsv results_csv(Split split) const override {
    return writer_for(*series_).backtest(*windows_[split]);
  }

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
    Table table = schema_.read(input.empty() ? data_files() : files_of({"INPUT", {input}}), options_.table);
    if (config_.data.rules == 1 && std::ranges::all_of(table.series[0].values, [](const auto& values) {
          return std::isnan(values.back());
        }))
      warn(table.path +
           " ends in rows without values, and the forecast starts after them; to forecast them, remove them");
    const SeriesSet series(std::move(table), schema_, options_, Use::predicting);
    std::vector<std::string> faults;
    const std::vector<Window> windows = writer_for(series).next_windows(faults);
    if (windows.empty())
      refuse(faults[0], faults.size() > 1 ? ". No other series can be forecast either" : "");
    constexpr size_t kMostListed = 20;
    for (size_t i = 0; i < std::min(faults.size(), kMostListed); ++i)
      warn(faults[i] + ". It is not forecast");
    if (faults.size() > kMostListed)
      warn(message(faults.size() - kMostListed, " more series are not forecast"));
    const auto goes_on = [&](const SeriesSet::Member& member) {
      return member.rows > member.known_rows + schema_.horizon;
    };
    if (std::ranges::any_of(series.members(), goes_on))
      warn(message("more rows await a forecast than the model's horizon of ", schema_.horizon,
                   "; the later ones get none"));
    writer_for(series).write_next(loaded, windows, schema_.horizon, out, options_.weights_file);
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
    std::vector<std::string> faults;
    std::vector<Window> windows = writer_for(*series_).next_windows(faults);
    if (windows.empty()) return;
    std::erase_if(windows,
                  [first = windows[0].series](const Window& window) { return window.series != first; });
    writer_for(*series_).write_next(loaded, windows, std::min(kShown, schema_.horizon), out);
  }

  std::vector<Figure> figures(const LoadedModel& loaded, const Evaluation& validation) const override {
    std::vector<Figure> result =
        writer_for(*series_).figures(loaded, windows_.validation ? *windows_.validation : *windows_.train);
    if (validation.count > 0)
      std::ranges::move(ForecastScores(validation, schema_, options_).figures(), std::back_inserter(result));
    return result;
  }

 private:
  std::vector<std::string> files_of(const Search& search) const {
    std::vector<std::string> paths;
    for (const FoundFile& file : find_files(search)) paths.push_back(file.path);
    require(paths.size() == 1 || options_.table.has_id(), search.key, " gives ", paths.size(),
            " files; name one, or set data.id to the column that names each row's series. Files without that "
            "column are a series each");
    return paths;
  }
  std::vector<std::string> data_files() const {
    return files_of({"data.path", config_.data.paths, config_.data.download, config_.run.dir});
  }
  ForecastWriter writer_for(const SeriesSet& series) const { return {series, options_, calibration_}; }

  // Factors for other quantiles than this model's are of no use.
  void take_calibration(const ordered_json& from) const {
    const ordered_json factors = from.value("calibration", ordered_json::array());
    const auto is_factor = [](const ordered_json& factor) { return factor.is_number() && factor > 0; };
    if (factors.is_array() && factors.size() == calibration_.size() &&
        std::all_of(factors.begin(), factors.end(), is_factor))
      factors.get_to(calibration_);
  }

  void load(const ordered_json& assets) {
    schema_ = Schema::from_json(assets);
    require(options_.context.value_or(schema_.context) == schema_.context,
            "data.context cannot change: the model reads ", schema_.context, " rows. Remove the override");
    require_stored(schema_.is_encoder == options_.is_encoder(), "encoder does not agree with model.kind");
    take_calibration(assets);
    if (assets.contains("linear_penalty")) fit_.penalty = assets.at("linear_penalty").get<double>();
  }

  void read_data(const TaskRequest& request) {
    Table table =
        is_training_ ? read_table(data_files(), options_.table) : schema_.read(data_files(), options_.table);
    if (request.from != nullptr) {
      order_as_pretrained(table, *request.from);
      take_calibration(request.from->assets);
    }
    if (is_training_) schema_ = Schema::learn(table, options_);
    const bool is_whole_file = request.reads == Reads::other_data;
    series_.emplace(std::move(table), schema_, options_, is_whole_file ? Use::scoring : Use::splits);
    require(!series_->members().empty(), series_->table().path, ": each series is too short for data.split");
    if (const auto& first = series_->members()[0];
        first.id.empty() && first.known_rows > first.cuts.end(Split::test))
      note(message("data.split leaves the last ", first.known_rows - first.cuts.end(Split::test),
                   " rows unused"));
    for (const Split split : kSplits) {
      if (is_training_ ? options_.wants(split) : split == request.split) add_windows(split, is_whole_file);
    }
    if (!is_training_) return;

    constexpr int64_t kManyTargets = 100;
    if (!schema_.is_encoder && schema_.targets > kManyTargets) {
      warn(message(
          "each window of a batch holds all ", schema_.targets,
          " targets, which is slow; with model.kind: encoder, a batch counts windows of single series"));
    }
    if (!options_.model.quantiles.empty() && !windows_.validation && options_.calibration.empty() &&
        request.from == nullptr)
      warn("no validation rows calibrate the quantiles; model.calibration takes an earlier run's factors");
  }

  void add_windows(Split split, bool is_whole_file) {
    const char* name = is_whole_file ? "the file" : split == Split::train ? "training" : name_of(split);
    require(is_whole_file || options_.wants(split), "this run has no ", name,
            " split, as data.split gives it no rows; score other data with data.path=PATH");
    const bool is_limited = is_training_ && split == Split::validation && options_.validation_windows;
    windows_[split] = std::make_unique<ForecastWindows>(
        *series_, split, is_limited ? *options_.validation_windows : INT64_MAX);
    if (const Tally& too_short = windows_[split]->too_short(); windows_[split]->size() > 0) {
      if (too_short) {
        warn(message(name, " leaves out a series that is too short for a window of data.context ",
                     schema_.context, " and data.horizon ", schema_.horizon, ": ", too_short.places()));
      }
      return;
    }
    const SeriesSet::Member& longest =
        *std::ranges::max_element(series_->members(), {}, &SeriesSet::Member::known_rows);
    const int64_t rows = longest.cuts.size(split), before = longest.cuts.begin(split) - longest.cuts.rows[0];
    const int64_t needed = schema_.horizon + std::max<int64_t>(0, schema_.context - before);
    require(rows >= needed, series_->table().path, ": ", name,
            " holds no window: ", longest.id.empty() ? "it" : "in the longest series it", " has ", rows,
            " of the ", longest.known_rows, " rows, and needs ", needed, " for ",
            needed > schema_.horizon ? message("data.context ", schema_.context, " and ") : "",
            "data.horizon ", schema_.horizon, is_whole_file ? "" : "; lower that, or change data.split");
    refuse(series_->table().path, ": ", name, " holds no window, as all its targets are missing");
  }

  Config config_;
  ForecastOptions options_;
  bool is_training_;
  Schema schema_;
  std::optional<SeriesSet> series_;
  BySplit<std::unique_ptr<ForecastWindows>> windows_;
  mutable LinearFit fit_;
  mutable std::vector<double> calibration_;
};

}  // namespace

TaskKind forecast_kind() {
  return {.name = "forecast",
          .make = make_task<ForecastTask>,
          .own_keys = forecast_keys,
          .set_defaults = set_forecast_defaults,
          .check = check_forecast,
          .defaults = forecast_defaults};
}

}  // namespace heed
