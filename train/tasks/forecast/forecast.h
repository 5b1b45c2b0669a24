// What the files of `task: forecast` share. docs/forecast.md explains the task and its keys.
#pragma once

#include <vector>

#include "data/table/series.h"
#include "data/table/table.h"
#include "layers/models/forecaster.h"
#include "train/tasks/task.h"

namespace heed {

inline constexpr int64_t kLongestWindow = 1 << 16;  // of a context, and of a horizon

struct ForecastOptions {
  TableOptions table;
  std::vector<std::string> targets;
  std::optional<int64_t> context, horizon;  // empty until the data has been read
  std::vector<double> split = {0.7, 0.1, 0.2};
  ForecasterOptions model;
  bool linear_path = true;
  std::optional<std::string> weights_file;

  bool counts_rows() const { return split[0] > 1; }
};

// What training learns of a table, and a checkpoint keeps, so that other tables are read alike.
struct Schema {
  std::vector<std::string> columns;
  std::vector<Scale> scales;   // of each column's training rows
  std::vector<size_t> inputs;  // the columns that the model reads, its targets first
  WindowShape shape;
  std::optional<DateOrder> date_order;
  std::string step;  // empty without dates

  // Removes the columns that have no value in the training rows from the table.
  static Schema learn(Table& table, const BySplit<int64_t>& rows, const ForecastOptions& options);
  static Schema from_json(const nlohmann::ordered_json& assets);
  nlohmann::ordered_json json() const;

  // Reads a table for a trained model, which must find all its columns there.
  Table read(const std::string& path, TableOptions options) const;
};

// The rows of each split, which follow each other from the table's first row on.
BySplit<int64_t> rows_of_splits(const Table& table, const ForecastOptions& options);

// The ridge regression, shared by all targets, from the newest `rows` of a history to its future, both less
// the history's mean: [horizon, rows]. `validation`, which may be null, chooses the penalty.
std::vector<float> fit_linear_path(const ForecastWindows& train, const ForecastWindows* validation,
                                   int64_t rows);

}  // namespace heed
