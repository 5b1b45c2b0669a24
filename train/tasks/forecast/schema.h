// The forecaster's options, and what training learns of a table. docs/forecast.md explains the keys.
#pragma once

#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <span>

#include "data/table/table.h"
#include "layers/models/forecaster.h"

namespace heed {

inline constexpr int64_t kLongestWindow = 1 << 16;  // of a context, and of a horizon

struct ForecastOptions {
  static constexpr double kRest = -1;  // as a part of `split`

  TableOptions table;
  std::vector<std::string> targets;
  std::optional<int64_t> context, horizon, patch = 16;  // empty until the data has been read
  std::optional<int64_t> season, validation_windows;
  std::vector<double> split = {0.7, 0.1, 0.2};
  ForecasterOptions model;
  bool linear_path = true;
  std::optional<double> linear_penalty;
  std::vector<double> calibration;
  std::optional<std::string> weights_file;

  bool is_encoder() const { return model.kind == ForecasterKind::encoder; }
  bool wants(Split part) const { return split[static_cast<int>(part)] != 0; }
};

struct Scale {
  double mean = 0;
  double deviation = 1;
  bool is_unsigned = false;  // no value was negative
};

// Of the values that are not NaN; empty if there is none. Constant values get a deviation of 1.
std::optional<Scale> scale_of(std::span<const double> values);

// Where one series' splits begin and end.
struct Cuts {
  std::array<int64_t, 4> rows = {};

  int64_t begin(Split split) const { return rows[static_cast<int>(split)]; }
  int64_t end(Split split) const { return rows[static_cast<int>(split) + 1]; }
  int64_t size(Split split) const { return end(split) - begin(split); }
};

// A checkpoint keeps this, so that other tables are read alike.
struct Schema {
  static constexpr std::array kPeriods = {kDay, 7 * kDay, 31'556'952 * kSecond};  // of the calendar
  static constexpr std::array<int64_t, 3> kHarmonics = {3, 3, 2};                 // the encoder's, of each
  static constexpr int64_t kOwnFeatures = 4;  // the encoder's: value, change, whether known, and roughness

  std::vector<std::string> columns;
  std::vector<size_t> inputs;  // the columns that the model reads: targets, past and future covariates
  int64_t targets = 0, futures = 0;
  std::map<std::string, std::vector<std::string>> categories;  // by the column's name, and sorted
  // By column, of the training rows. Of several series, those of the one that varies most.
  std::vector<Scale> scales;
  std::map<std::string, std::vector<Scale>> series;  // with data.id, each one's own
  bool names_by_file = false;

  int64_t context = 0, horizon = 0;
  bool is_encoder = false, has_calendar = false;
  std::array<bool, 3> periods = {};  // those that the encoder reads
  std::optional<int64_t> season;     // heed 0.1 stored none
  std::string time_name;             // nor this
  std::optional<DateOrder> date_order;
  std::string step;  // empty without dates
  TimeStep breaks;   // the longest series' rule, if it has slots

  // Removes from the table the columns and the series that have no value in their training rows.
  static Schema learn(Table& table, const ForecastOptions& options);
  static Schema from_json(const nlohmann::ordered_json& assets);
  nlohmann::ordered_json json() const;

  // Reads a table for a trained model, which must find all its columns there.
  Table read(const std::vector<std::string>& paths, TableOptions options) const;

  const std::string& name_of(int64_t input) const { return columns[inputs[input]]; }
  int64_t first_future() const { return std::ssize(inputs) - futures; }
  ForecastShape shape() const;  // but for the linear path
  // The rows of a series up to its last known target. Those after it are to be forecast.
  int64_t known_rows(const Rows& rows, const ForecastOptions& options) const;
  // The rows that are divided among the splits. As in heed 0.1, `patch` and `encoder_decoder` count the empty
  // rows at the end of a lone series as gaps.
  int64_t split_rows(const Rows& rows, const ForecastOptions& options) const {
    return is_encoder || options.table.has_id() ? known_rows(rows, options) : rows.size();
  }
  // Empty for one of several series that is too short for data.split.
  std::optional<Cuts> cuts(const Table& table, const Rows& rows, const ForecastOptions& options) const;
};

}  // namespace heed
