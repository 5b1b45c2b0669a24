#include "train/tasks/forecast/forecast.h"

#include <cmath>
#include <numeric>

#include "train/config/types.h"

namespace heed {
namespace {

using namespace config;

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
    for (const std::string& name : names) list.items.push_back(Word::write(name));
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

Keys keys(Config& config) {
  constexpr int64_t kLongest = 1 << 16;
  auto& own = config.own.get<ForecastOptions>();
  const Names names = {SIZE_MAX, "a column's name, a list of them, or null"};
  return {
      key("data.context", own.context, Optional<Count>{{2, kLongest}, "auto"}, kInherited),
      key("data.horizon", own.horizon, Optional<Count>{{1, kLongest}, "auto"}, kOfModel),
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
      key("model.patch", own.model.patch, Count{1, kLongest}),
      derived("model.stride", own.model.stride, Count{1, kLongest}, [&own] { return own.model.patch; }),
      key("model.decoder_layers", own.model.decoder_layers, Count{1, 1024}),
      key("model.start_rows", own.model.start_rows, Count{0, kLongest}),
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
          .make = make_forecast_task,
          .own_keys = keys,
          .set_defaults = set_defaults,
          .check = check};
}

}  // namespace heed
