#include "train/tasks/forecast/forecast.h"

#include <set>

#include "core/log.h"
#include "data/files/json.h"
#include "data/table/cells.h"

namespace heed {
namespace {

using nlohmann::ordered_json;

// In hours, two weeks of history and four days ahead. A short table gets less, to leave many windows.
void choose_lengths(WindowShape& shape, const BySplit<int64_t>& rows, const ForecastOptions& options) {
  int64_t horizon = std::min<int64_t>(96, rows.train / 8);
  for (const int64_t held_out : {rows.validation, rows.test})
    horizon = held_out > 0 ? std::min(horizon, held_out / 2) : horizon;
  shape.horizon = options.horizon.value_or(std::max<int64_t>(1, horizon));
  shape.context = options.context.value_or(std::clamp<int64_t>((rows.train - shape.horizon) / 3, 2, 336));
}

}  // namespace

BySplit<int64_t> rows_of_splits(const Table& table, const ForecastOptions& options) {
  const auto rows = [&](int part) {
    // 0.7 × 170 is a hair under 119 in floating point.
    return static_cast<int64_t>(
        options.split[part] * (options.counts_rows() ? 1 : static_cast<double>(table.rows())) + 1e-6);
  };
  BySplit<int64_t> split = {rows(0), rows(1), rows(2)};
  const int64_t spare = table.rows() - split.train - split.validation - split.test;
  if (options.counts_rows()) {
    require(spare >= 0, "data.split counts ", table.rows() - spare, " rows, but ", table.path, " has ",
            table.rows(), "; lower the counts, or give shares such as [0.7, 0.1, 0.2]");
    if (spare > 0) note(message("data.split leaves the last ", spare, " rows unused"));
  } else {
    (options.split[1] > 0 && split.validation + spare >= 0 ? split.validation : split.train) += spare;
  }
  return split;
}

Schema Schema::learn(Table& table, const BySplit<int64_t>& rows, const ForecastOptions& options) {
  Schema schema = {.date_order = table.date_order, .step = table.has_dates ? table.step.text() : ""};
  std::vector<Column> kept;
  for (Column& column : table.columns) {
    if (const std::optional<Scale> scale = scale_of(std::span(column.values).first(rows.train))) {
      schema.columns.push_back(column.name);
      schema.scales.push_back(*scale);
      kept.push_back(std::move(column));
      continue;
    }
    const std::string fault = message(table.path, ": ", in_quotes(column.name), " has no value in the ",
                                      rows.train, " training rows");
    require(options.table.columns.empty(), fault, "; remove it from data.columns");
    warn(fault + ", and is left out");
    table.left_out.push_back(column.name);
  }
  require(!kept.empty(), table.path, ": no column is left to forecast; give data.split more training rows");
  table.columns = std::move(kept);

  std::vector<bool> is_target(schema.columns.size(), options.targets.empty());
  for (const std::string& name : options.targets)
    is_target[find_column(schema.columns, name, table.path, "data.targets")] = true;
  const bool reads_all = options.model.kind == ForecasterKind::encoder_decoder;
  for (size_t c = 0; c < is_target.size(); ++c) {
    if (is_target[c] || reads_all) schema.inputs.push_back(c);
  }
  std::ranges::stable_partition(schema.inputs, [&](size_t c) { return is_target[c]; });
  if (schema.inputs.size() < schema.columns.size())
    note(
        "model.kind patch forecasts each target from its own past; encoder_decoder also reads the other "
        "columns");
  schema.shape = {.series = std::ssize(schema.inputs),
                  .targets = std::count(is_target.begin(), is_target.end(), true),
                  .has_calendar = reads_all && table.has_dates};
  choose_lengths(schema.shape, rows, options);
  return schema;
}

ordered_json Schema::json() const {
  ordered_json result = {{"columns", columns},
                         {"inputs", inputs},
                         {"targets", shape.targets},
                         {"context", shape.context},
                         {"horizon", shape.horizon},
                         {"calendar", shape.has_calendar},
                         {"step", step}};
  for (const Scale& scale : scales) {
    result["mean"].push_back(scale.mean);
    result["std"].push_back(scale.deviation);
  }
  if (date_order) result["date_order"] = *date_order;
  return result;
}

Schema Schema::from_json(const ordered_json& assets) {
  Schema schema = {.columns = assets.at("columns")};
  schema.step = assets.at("step");
  const int64_t columns = std::ssize(schema.columns);
  for (const ordered_json& column : assets.at("inputs"))
    schema.inputs.push_back(stored_count(column, "each of inputs", 0, columns - 1));
  require_stored(std::set(schema.inputs.begin(), schema.inputs.end()).size() == schema.inputs.size(),
                 "inputs lists a column twice");
  require_stored(std::set(schema.columns.begin(), schema.columns.end()).size() == schema.columns.size(),
                 "columns lists a name twice");
  schema.shape = {stored_count(assets.at("context"), "context", 1, kLongestWindow),
                  stored_count(assets.at("horizon"), "horizon", 1, kLongestWindow), std::ssize(schema.inputs),
                  stored_count(assets.at("targets"), "targets", 1, std::ssize(schema.inputs)),
                  assets.at("calendar")};
  for (int64_t c = 0; c < columns; ++c) {
    schema.scales.push_back({assets.at("mean").at(c), assets.at("std").at(c)});
    require_stored(schema.scales.back().deviation > 0, "each of std must be above 0");
  }
  if (assets.contains("date_order"))
    schema.date_order = static_cast<DateOrder>(stored_count(assets.at("date_order"), "date_order", 0, 2));
  return schema;
}

Table Schema::read(const std::string& path, TableOptions options) const {
  options.columns = columns;
  options.columns_wanted_by = "the model";
  options.likely_order = date_order;
  Table table = read_table(path, options);
  for (const size_t c : inputs) {
    require(count_missing(table.columns[c].values) < table.rows(), path, ": the model needs ",
            in_quotes(columns[c]), ", which has no value");
  }
  require(table.has_dates || !shape.has_calendar, path,
          " has no column of dates, and the model reads the calendar");
  if (table.has_dates && !step.empty() && table.step.text() != step)
    warn(message(path, " has a row every ", table.step.text(), ", and the model learned from one every ",
                 step));
  return table;
}

}  // namespace heed
