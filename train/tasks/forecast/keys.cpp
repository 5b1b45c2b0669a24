// The keys of `task: forecast`, and their defaults.
#include <cmath>
#include <numeric>

#include "train/config/types.h"
#include "train/tasks/forecast/forecast.h"

namespace heed {
namespace {

using config::Number;
using config::Value;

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
    return config::write_list<config::Text>(names);
  }
};

struct Parts {
  static constexpr double kRest = ForecastOptions::kRest;

  static std::string expected() {
    return "the shares of training, validation and test, which add up to 1, or their counts of rows, with at "
           "most one null for the rest";
  }
  static std::optional<std::vector<double>> read(const Value& value) {
    std::vector<double> parts;
    for (const Value& item : value.as_list())
      parts.push_back(item.kind == Value::Kind::null ? kRest : Number{0, 1e15}.read(item).value_or(NAN));
    if (value.kind == Value::Kind::null || parts.empty() || parts.size() > 3 || parts[0] == 0)
      return std::nullopt;
    parts.resize(3);
    const int64_t rests = std::ranges::count(parts, kRest);
    const double total = std::reduce(parts.begin(), parts.end()) - static_cast<double>(rests) * kRest;
    const bool are_whole = std::ranges::all_of(parts, [](double part) { return part == std::floor(part); });
    const bool fits = rests > 0      ? rests == 1 && (are_whole || total < 1)
                      : parts[0] > 1 ? are_whole
                                     : std::abs(total - 1) < 0.011;
    return fits ? std::optional(parts) : std::nullopt;
  }
  static Value write(const std::vector<double>& parts) {
    Value list{.kind = Value::Kind::list};
    for (const double part : parts) list.items.push_back(part == kRest ? Value{} : Number::write(part));
    return list;
  }
};

struct Numbers {
  static constexpr size_t kMost = 99;
  Number each;
  bool are_a_set = false;  // which is kept sorted

  std::string expected() const {
    return message("null or a list of up to ", kMost, are_a_set ? " that differ" : "", ", each ",
                   each.expected());
  }
  std::optional<std::vector<double>> read(const Value& value) const {
    if (value.kind == Value::Kind::null) return std::vector<double>();
    auto numbers = read_list(each, value);
    if (!numbers || numbers->size() > kMost) return std::nullopt;
    if (!are_a_set) return numbers;
    std::ranges::sort(*numbers);
    return std::ranges::adjacent_find(*numbers) == numbers->end() ? numbers : std::nullopt;
  }
  static Value write(const std::vector<double>& numbers) { return config::write_list<Number>(numbers); }
};

struct Frequency {
  static std::string expected() {
    return "auto, none, a step such as 15min or 1d (in ms, s, min, h, d, w, mo, q or y), or a plain number "
           "for times that are no dates";
  }
  static std::optional<std::string> read(const Value& value) {
    const std::string text = lowercase(value.text);
    return is_among(text, {"auto", "none"}) || TimeStep::parse(text) ? std::optional(text) : std::nullopt;
  }
  static Value write(const std::string& text) { return config::Word::write(text); }
};

}  // namespace

void set_forecast_defaults(Config& config) {
  config.model.layers = 2;
  config.model.width = 32;
  config.model.dropout = 0.2;
  config.optimizer.lr = 5e-4;
  config.train.batch = 32;
  config.train.validate_every = 100;
}

RecipeDefaults forecast_defaults(const Config& config) {
  const auto& own = config.own.get<ForecastOptions>();
  RecipeDefaults defaults;
  if (own.is_encoder() || own.table.has_id())
    defaults = {{"data.frequency", "auto"}, {"data.validation_windows", "8192"}};
  if (!own.is_encoder()) return defaults;
  defaults.insert({{"model.layers", message(std::max<size_t>(3, config.model.attention.size()))},
                   {"model.width", "64"},
                   {"model.mlp_width", message(2 * config.model.width)},
                   {"model.dropout", "0.1"},
                   {"model.patch", "auto"},
                   {"optimizer.ema", "0.99"},
                   {"train.steps", "4000"},
                   {"train.validate_every", "250"}});
  if (config.optimizer.name == "adamw")
    defaults.insert({{"optimizer.lr", "0.002"}, {"optimizer.weight_decay", "0.5"}});
  return defaults;
}

config::Keys forecast_keys(Config& config) {
  using namespace config;
  auto& own = config.own.get<ForecastOptions>();
  const Names names = {SIZE_MAX, "a column's name, a list of them, or null"};
  const Optional<Count> length = {{1, kLongestWindow}, "auto"};
  const auto usual_kind = [&own] {
    const bool needs_encoder =
        own.table.has_id() || !own.table.future.empty() || !own.model.quantiles.empty();
    return needs_encoder ? ForecasterKind::encoder : ForecasterKind::patch;
  };
  return {
      key("data.context", own.context, Optional<Count>{{2, kLongestWindow}, "auto"}, kInherited),
      key("data.horizon", own.horizon, length, kOfModel),
      key("data.time", own.table.time,
          Names{6, "a column's name, those of a date's and a clock's or of a date's parts, or none"}),
      key("data.id", own.table.id, Names{SIZE_MAX, "a column's name, a list of them, none, or null"}),
      key("data.columns", own.table.columns, names, kStructural),
      key("data.targets", own.targets, names, kStructural),
      key("data.future", own.table.future, names, kStructural),
      key("data.categories", own.table.categories, names, kStructural),
      key("data.frequency", own.table.frequency, Frequency{}, kSplitsData),
      key("data.season", own.season, length),
      key("data.split", own.split, Parts{}, kSplitsData),
      key("data.validation_windows", own.validation_windows, Optional<Count>{{1, 1'000'000'000}, "all"}),
      key("data.missing", own.table.missing, Names{100, "a list of up to 100 numbers and words"}),
      key("data.decimal", own.table.decimal, Optional<Choice<DecimalMark>>{{{{"point", "comma"}}}, "auto"}),
      key("data.date_order", own.table.date_order,
          Optional<Choice<DateOrder>>{{{{"dmy", "mdy", "ymd"}}}, "auto"}),
      key("model.quantiles", own.model.quantiles, Numbers{{0, 1, false, false}, true}),
      key("model.calibration", own.calibration, Numbers{{0.25, 4}}, kNoTraits),
      derived("model.kind", own.model.kind, Choice<ForecasterKind>{{{"patch", "encoder_decoder", "encoder"}}},
              usual_kind),
      key("model.linear_path", own.linear_path, Flag{}),
      key("model.linear_penalty", own.linear_penalty, Optional<Number>{kPositive, "auto"}, kStructural),
      key("model.patch", own.patch, length),
      derived("model.stride", own.model.stride, Count{1, kLongestWindow},
              [&own] { return own.patch.value_or(1); }),
      key("model.decoder_layers", own.model.decoder_layers, Count{1, 1024}),
      key("model.start_rows", own.model.start_rows, Count{0, kLongestWindow}),
      key("predict.weights", own.weights_file, Optional<Path>{}, kIncidental),
  };
}

void check_forecast(const Config& config, const Origin& at) {
  const auto& own = config.own.get<ForecastOptions>();
  if (!own.is_encoder()) {
    require(own.table.future.empty() && own.model.quantiles.empty(),
            at({"model.kind", "data.future", "model.quantiles"}),
            own.table.future.empty() ? "model.quantiles" : "data.future", " needs model.kind: encoder");
    require(own.patch.has_value(), at({"model.patch"}),
            "model.patch can be auto only for model.kind: encoder");
    require(own.model.stride <= *own.patch, at({"model.stride"}), "model.stride ", own.model.stride,
            " is above model.patch ", *own.patch, ", which would skip rows; lower it");
  }
  for (const std::string& name : own.table.categories) {
    require(std::ranges::count(own.table.future, folded(name), folded) > 0, at({"data.categories"}),
            "data.categories lists ", in_quotes(name),
            ", but only a column of data.future can be a category; add it there");
  }
  require(own.calibration.empty() || own.calibration.size() == own.model.quantiles.size(),
          at({"model.calibration"}), "model.calibration must have a factor for each of the ",
          own.model.quantiles.size(), " model.quantiles");
  require(
      !config.train.patience || own.wants(Split::validation), at({"train.patience"}),
      "train.patience counts validations, but data.split gives them no rows; change it or remove patience");
  for (const AttentionOptions& attention : config.model.attention) {
    require(std::max({attention.window.size(), attention.dilation.size(), attention.stride.size(),
                      attention.causal_axes.size()}) <= 1,
            at({"model.attention"}),
            "model.attention lists several axes, but a series has one; give one value");
  }
}

}  // namespace heed
