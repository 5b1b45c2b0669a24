// Reads a CSV file as people save it. docs/forecast.md lists what that covers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/table/cells.h"

namespace heed {

enum class DecimalMark : uint8_t { point, comma };

// Whatever is left empty is detected.
struct TableOptions {
  std::vector<std::string> time;     // one column, or a date's and a clock's, or "none"
  std::vector<std::string> columns;  // the numeric ones to read, in this order
  std::vector<std::string> missing;  // numbers and words, besides the usual spellings
  std::optional<DecimalMark> decimal;
  std::optional<DateOrder> date_order;
  std::optional<DateOrder> likely_order;           // for a file that does not settle it
  std::string columns_wanted_by = "data.columns";  // for messages
};

struct Column {
  std::string name;
  std::vector<double> values;  // NaN where one is missing
};

// The rows are in the order of their times.
struct Table {
  std::string path;
  FileStamp stamp;
  std::vector<Column> columns;
  std::vector<std::string> left_out;  // the names of the other columns

  std::string time_name;
  std::vector<Time> times;              // empty without a time column
  bool has_dates = false;               // and not plain numbers
  std::optional<DateOrder> date_order;  // if the dates needed one
  TimeStep step;

  int64_t rows() const { return std::ssize(columns.front().values); }
};

// Notes what it detected and skipped.
Table read_table(const std::string& path, const TableOptions& options);

// Where `name` is among the columns of the file at `path`, in any case. `wanted_by` starts the refusal.
size_t find_column(const std::vector<std::string>& names, const std::string& name, const std::string& path,
                   const std::string& wanted_by);

}  // namespace heed
