#include "train/tasks/forecast/schema.h"

#include <cmath>
#include <numeric>
#include <set>

#include "core/log.h"
#include "data/files/json.h"

namespace heed {
namespace {

using nlohmann::ordered_json;

constexpr size_t kMostCategories = 64;

std::span<const double> training_values(const Rows& rows, size_t column, const Cuts& cuts) {
  return std::span(rows.values[column]).subspan(cuts.begin(Split::train), cuts.size(Split::train));
}

void assign_roles(Schema& schema, const Table& table, const ForecastOptions& options) {
  enum Role : uint8_t { target, past, future };
  schema.columns.clear();
  for (const Column& column : table.columns) schema.columns.push_back(column.name);
  std::vector<Role> roles(schema.columns.size(), options.targets.empty() ? target : past);
  for (const std::string& name : options.table.future)
    roles[find_column(schema.columns, name, table.path, "data.future")] = future;
  for (const std::string& name : options.targets) {
    Role& role = roles[find_column(schema.columns, name, table.path, "data.targets")];
    require(role != future, "data.targets and data.future both list ", in_quotes(name), "; keep it in one");
    role = target;
  }
  schema.inputs.clear();
  for (size_t c = 0; c < roles.size(); ++c) {
    if (roles[c] == target || options.model.kind != ForecasterKind::patch) schema.inputs.push_back(c);
  }
  std::ranges::stable_sort(schema.inputs, {}, [&](size_t c) { return roles[c]; });
  schema.targets = std::ranges::count(roles, target);
  schema.futures = std::ranges::count(roles, future);
  require(schema.targets > 0, table.path, ": no column is left to forecast; ",
          schema.futures > 0 ? "leave one out of data.future" : "give data.split more training rows");
}

// Gives the cuts of the series that are kept.
std::vector<Cuts> drop_short_series(const Schema& schema, Table& table, const ForecastOptions& options) {
  std::vector<Cuts> all;
  std::vector<Rows> kept;
  Tally dropped;
  for (Rows& rows : table.series) {
    const std::optional<Cuts> cuts = schema.cuts(table, rows, options);
    const auto has_values = [&](size_t c) { return scale_of(training_values(rows, c, *cuts)).has_value(); };
    if (cuts && (table.id_name.empty() ||
                 std::ranges::any_of(std::span(schema.inputs).first(schema.targets), has_values))) {
      all.push_back(*cuts);
      kept.push_back(std::move(rows));
    } else {
      dropped.add(in_quotes(rows.id), " (", schema.known_rows(rows, options), " rows)");
    }
  }
  require(!kept.empty(), table.path, ": each series is too short for data.split, as is ", dropped.places(),
          "; lower its counts, or write null for the training rows");
  if (dropped)
    warn("a series that is too short for data.split, or has no training value, is left out: " +
         dropped.places());
  table.series = std::move(kept);
  return all;
}

void drop_empty_columns(Table& table, const std::vector<Cuts>& cuts, const ForecastOptions& options) {
  for (size_t c = table.columns.size(); c-- > 0;) {
    bool has_value = false;
    for (size_t s = 0; s < cuts.size() && !has_value; ++s)
      has_value = scale_of(training_values(table.series[s], c, cuts[s])).has_value();
    if (has_value) continue;
    const std::string& name = table.columns[c].name;
    const std::string fault =
        message(table.path, ": ", in_quotes(name), " has no value in the ",
                cuts.size() == 1 ? message(cuts[0].size(Split::train), ' ') : "", "training rows");
    require(std::ranges::count(options.table.future, folded(name), folded) == 0, fault,
            "; remove it from data.future");
    require(options.table.columns.empty(), fault, "; remove it from data.columns");
    warn(fault + ", and is left out");
    table.left_out.push_back(name);
    table.columns.erase(table.columns.begin() + static_cast<int64_t>(c));
    for (Rows& rows : table.series) rows.values.erase(rows.values.begin() + static_cast<int64_t>(c));
  }
}

void learn_scales(Schema& schema, const Table& table, const std::vector<Cuts>& cuts) {
  schema.scales.assign(table.columns.size(), {.deviation = 0});
  std::vector<std::vector<std::optional<Scale>>> own(cuts.size());
  for (size_t s = 0; s < cuts.size(); ++s) {
    for (size_t c = 0; c < table.columns.size(); ++c) {
      const auto& scale = own[s].emplace_back(scale_of(training_values(table.series[s], c, cuts[s])));
      if (scale && scale->deviation > schema.scales[c].deviation) schema.scales[c] = *scale;
    }
  }
  for (size_t s = 0; s < cuts.size() && !table.id_name.empty(); ++s) {
    for (size_t c = 0; c < table.columns.size(); ++c)
      schema.series[table.series[s].id].push_back(own[s][c].value_or(schema.scales[c]));
  }
}

std::vector<std::string> learn_categories(const Table& table, size_t column, const std::vector<Cuts>& cuts) {
  const std::vector<std::string>& labels = table.columns[column].labels;
  std::vector<int64_t> counts(labels.size());
  for (size_t s = 0; s < cuts.size(); ++s) {
    for (const double code : training_values(table.series[s], column, cuts[s])) {
      if (!std::isnan(code)) ++counts[static_cast<size_t>(code)];
    }
  }
  // A common blank means something, as in a column of holidays' names. A rare one is a missing value.
  const int64_t rows = std::reduce(counts.begin(), counts.end());
  std::vector<std::pair<int64_t, std::string>> commonest;
  for (size_t i = 0; i < labels.size(); ++i) {
    if (counts[i] > 0 && (!labels[i].empty() || 10 * counts[i] >= rows))
      commonest.emplace_back(-counts[i], labels[i]);
  }
  std::ranges::sort(commonest);
  if (commonest.size() > kMostCategories) {
    warn(message(in_quotes(table.columns[column].name), " has ", commonest.size(),
                 " categories, and the model tells only the ", kMostCategories, " commonest apart"));
    commonest.resize(kMostCategories);
  }
  std::set<std::string> sorted;
  for (const auto& entry : commonest) sorted.insert(entry.second);
  return {sorted.begin(), sorted.end()};
}

// In hours, two weeks of history and four days ahead. A short table gets less, to leave many windows.
void choose_lengths(Schema& schema, std::vector<Cuts> all, const ForecastOptions& options) {
  constexpr size_t kManySeries = 20;  // which give many windows anyway
  std::ranges::sort(all, {}, [](const Cuts& cuts) { return cuts.size(Split::train); });
  const Cuts& cuts = all[all.size() / 4];
  const int64_t train = cuts.size(Split::train);
  int64_t horizon = std::min<int64_t>(96, train / 8);
  for (const int64_t held_out : {cuts.size(Split::validation), cuts.size(Split::test)})
    horizon = held_out > 0 ? std::min(horizon, held_out / 2) : horizon;
  schema.horizon = options.horizon.value_or(std::max<int64_t>(1, horizon));
  schema.context = options.context.value_or(
      std::clamp<int64_t>((train - schema.horizon) / (all.size() < kManySeries ? 3 : 2), 2, 336));
}

// A period that the training rows do not go through twice would only number them.
void choose_periods(Schema& schema, const Table& table, const std::vector<Cuts>& cuts) {
  int64_t first = INT64_MAX, last = INT64_MIN;
  for (size_t s = 0; s < cuts.size(); ++s) {
    first = std::min(first, table.series[s].times[cuts[s].begin(Split::train)].local);
    last = std::max(last, table.series[s].times[cuts[s].end(Split::train) - 1].local);
  }
  for (size_t p = 0; p < Schema::kPeriods.size(); ++p)
    schema.periods[p] =
        3 * table.step.length < 2 * Schema::kPeriods[p] && last - first >= 2 * Schema::kPeriods[p];
}

void write_scales(ordered_json& to, const std::vector<Scale>& scales) {
  for (const Scale& scale : scales) {
    to["mean"].push_back(scale.mean);
    to["std"].push_back(scale.deviation);
    to["unsigned"].push_back(scale.is_unsigned);
  }
}

std::vector<Scale> read_scales(const ordered_json& from, size_t first, size_t count) {
  std::vector<Scale> scales;
  for (size_t i = first; i < first + count; ++i) {
    scales.push_back({from.at("mean").at(i), from.at("std").at(i)});
    if (from.contains("unsigned")) scales.back().is_unsigned = from.at("unsigned").at(i);
    require_stored(scales.back().deviation > 0, "each of std must be above 0");
  }
  return scales;
}

TimeStep read_breaks(const ordered_json& from) {
  const int64_t cycle = stored_count(from.at("cycle"), "cycle", 0, 2),
                span = std::array{1, 7, 31}[cycle] * kDay;
  TimeStep step = {.length = stored_count(from.at("length"), "length", 1, INT64_MAX / 4),
                   .cycle = static_cast<TimeStep::Cycle>(cycle)};
  step.skips_weekends = from.at("weekdays");
  for (const ordered_json& slot : from.at("slots"))
    step.slots.push_back(
        stored_count(slot, "each of slots", step.slots.empty() ? 0 : step.slots.back() + 1, span - 1));
  return step;
}

}  // namespace

std::optional<Scale> scale_of(std::span<const double> values) {
  const auto first = std::ranges::find_if_not(values, [](double value) { return std::isnan(value); });
  if (first == values.end()) return {};
  double count = 0, sum = 0, squares = 0;  // about the first value, so that a constant gives exactly 0
  for (const double value : values) {
    if (std::isnan(value)) continue;
    ++count;
    sum += value - *first;
  }
  const double mean = *first + sum / count;
  for (const double value : values) squares += std::isnan(value) ? 0 : (value - mean) * (value - mean);
  return Scale{mean, squares > 0 ? std::sqrt(squares / count) : 1,
               std::ranges::none_of(values, [](double value) { return value < 0; })};
}

int64_t Schema::known_rows(const Rows& rows, const ForecastOptions& options) const {
  int64_t count = rows.size();
  const auto is_unknown = [&](size_t c) { return std::isnan(rows.values[c][count - 1]); };
  while (options.table.rules > 1 && count > 0 &&
         std::ranges::all_of(std::span(inputs).first(targets), is_unknown))
    --count;
  return count;
}

std::optional<Cuts> Schema::cuts(const Table& table, const Rows& rows, const ForecastOptions& options) const {
  const std::vector<double>& parts = options.split;
  const bool counts_rows = std::ranges::max(parts) > 1 || (std::ranges::max(parts) == 1 &&
                                                           std::ranges::min(parts) == ForecastOptions::kRest);
  const int64_t known = split_rows(rows, options);
  std::array<int64_t, 3> sizes = {};
  for (size_t i = 0; i < 3; ++i) {
    // 0.7 × 170 is a hair under 119 in floating point.
    sizes[i] =
        static_cast<int64_t>(std::max(0.0, parts[i]) * (counts_rows ? 1 : static_cast<double>(known)) + 1e-6);
  }
  const int64_t taken = std::reduce(sizes.begin(), sizes.end()), spare = known - taken;
  const auto rest = static_cast<size_t>(std::ranges::find(parts, ForecastOptions::kRest) - parts.begin());
  const bool is_alone = table.id_name.empty();
  int64_t begin = 0;
  if (rest == 3 && !counts_rows) {
    (parts[1] > 0 && sizes[1] + spare >= 0 ? sizes[1] : sizes[0]) += spare;
  } else if (spare < 0) {
    require(!is_alone, "data.split counts ", taken, " rows, but ", table.path, " has ", known,
            "; lower the counts, or give shares such as [0.7, 0.1, 0.2]");
    return {};
  } else if (rest < 3) {
    sizes[rest] = spare;
  } else if (!is_alone) {
    begin = spare;
  }
  return Cuts{{begin, begin + sizes[0], begin + sizes[0] + sizes[1], begin + sizes[0] + sizes[1] + sizes[2]}};
}

Schema Schema::learn(Table& table, const ForecastOptions& options) {
  Schema schema = {.names_by_file = table.names_by_file,
                   .is_encoder = options.is_encoder(),
                   .has_calendar = options.model.kind != ForecasterKind::patch && table.has_dates,
                   .season = options.season.value_or(table.has_dates ? table.step.season() : 1),
                   .time_name = table.time_name,
                   .date_order = table.date_order,
                   .step = table.has_dates ? table.step.text() : "",
                   .breaks = table.step};
  assign_roles(schema, table, options);
  const std::vector<Cuts> cuts = drop_short_series(schema, table, options);
  drop_empty_columns(table, cuts, options);
  assign_roles(schema, table, options);
  if (schema.inputs.size() < schema.columns.size())
    note("model.kind patch forecasts each target from its own past; encoder also reads the other columns");
  learn_scales(schema, table, cuts);
  for (size_t c = 0; c < table.columns.size(); ++c) {
    if (table.columns[c].is_category) schema.categories[schema.columns[c]] = learn_categories(table, c, cuts);
  }
  choose_lengths(schema, cuts, options);
  if (schema.is_encoder && schema.has_calendar) choose_periods(schema, table, cuts);
  return schema;
}

ForecastShape Schema::shape() const {
  if (!is_encoder)
    return {context, horizon, std::ssize(inputs),
            targets, targets, has_calendar ? 2 * std::ssize(kPeriods) : 0};
  int64_t features = kOwnFeatures + std::ssize(inputs) - targets;
  for (const auto& column : categories) features += std::ssize(column.second) - 1;
  for (size_t p = 0; p < periods.size(); ++p) features += periods[p] ? 2 * kHarmonics[p] : 0;
  return {context, horizon, 1, 1, targets, features};
}

ordered_json Schema::json() const {
  ordered_json result = {{"columns", columns},
                         {"inputs", inputs},
                         {"targets", targets},
                         {"futures", futures},
                         {"categories", categories},
                         {"context", context},
                         {"horizon", horizon},
                         {"encoder", is_encoder},
                         {"calendar", has_calendar},
                         {"periods", periods},
                         {"time", time_name},
                         {"step", step},
                         {"names_by_file", names_by_file}};
  write_scales(result, scales);
  if (date_order) result["date_order"] = *date_order;
  if (!breaks.slots.empty()) {
    result["breaks"] = {{"length", breaks.length},
                        {"weekdays", breaks.skips_weekends},
                        {"cycle", breaks.cycle},
                        {"slots", breaks.slots}};
  }
  if (season) result["season"] = *season;
  for (const auto& [id, own] : series) {
    result["series"]["id"].push_back(id);
    write_scales(result["series"], own);
  }
  return result;
}

Schema Schema::from_json(const ordered_json& assets) {
  Schema schema = {.columns = assets.at("columns")};
  schema.step = assets.at("step");
  schema.time_name = assets.value("time", "");
  const int64_t columns = std::ssize(schema.columns);
  for (const ordered_json& column : assets.at("inputs"))
    schema.inputs.push_back(stored_count(column, "each of inputs", 0, columns - 1));
  require_stored(std::set(schema.inputs.begin(), schema.inputs.end()).size() == schema.inputs.size(),
                 "inputs lists a column twice");
  require_stored(std::set(schema.columns.begin(), schema.columns.end()).size() == schema.columns.size(),
                 "columns lists a name twice");
  schema.context = stored_count(assets.at("context"), "context", 1, kLongestWindow);
  schema.horizon = stored_count(assets.at("horizon"), "horizon", 1, kLongestWindow);
  schema.targets = stored_count(assets.at("targets"), "targets", 1, std::ssize(schema.inputs));
  schema.has_calendar = assets.at("calendar");
  schema.scales = read_scales(assets, 0, columns);
  if (assets.contains("date_order"))
    schema.date_order = static_cast<DateOrder>(stored_count(assets.at("date_order"), "date_order", 0, 2));
  if (!assets.contains("encoder")) return schema;  // as heed 0.1 wrote it

  schema.is_encoder = assets.at("encoder");
  schema.names_by_file = assets.at("names_by_file");
  schema.periods = assets.at("periods");
  schema.season = stored_count(assets.at("season"), "season", 1, INT64_MAX / 2);
  schema.futures = stored_count(assets.at("futures"), "futures", 0,
                                schema.is_encoder ? std::ssize(schema.inputs) - schema.targets : 0);
  for (int64_t i = schema.first_future(); i < std::ssize(schema.inputs); ++i) {
    const std::string& name = schema.name_of(i);
    if (assets.at("categories").contains(name))
      assets.at("categories").at(name).get_to(schema.categories[name]);
  }
  if (assets.contains("breaks")) schema.breaks = read_breaks(assets.at("breaks"));
  if (!assets.contains("series")) return schema;
  for (size_t s = 0; const ordered_json& id : assets.at("series").at("id"))
    schema.series[id.get<std::string>()] = read_scales(assets.at("series"), s++ * columns, columns);
  return schema;
}

Table Schema::read(const std::vector<std::string>& paths, TableOptions options) const {
  options.columns = columns;
  options.columns_wanted_by = "the model";
  options.likely_time = time_name;
  options.likely_order = date_order;
  options.likely_step = breaks;
  options.names_by_file = names_by_file;
  options.future = options.categories = {};
  for (const auto& column : categories) options.categories.push_back(column.first);
  Table table = read_table(paths, options);
  for (const size_t c : inputs) {
    require(std::ranges::any_of(table.series,
                                [c](const Rows& rows) { return scale_of(rows.values[c]).has_value(); }),
            table.path, ": the model needs ", in_quotes(columns[c]), ", which has no value");
  }
  require(table.has_dates || !has_calendar, table.path,
          " has no column of dates, and the model reads the calendar");
  if (table.has_dates && !step.empty() && table.step.text() != step)
    warn(message(table.path, " has a row every ", table.step.text(),
                 ", and the model learned from one every ", step));
  return table;
}

}  // namespace heed
