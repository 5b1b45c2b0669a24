// Reads CSV files as people save them. docs/tables.md lists what that covers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/table/timeline.h"

namespace heed {

enum class DecimalMark : uint8_t { point, comma };

// Whatever is left empty is detected.
struct TableOptions {
  std::vector<std::string> time;     // one column, a date's and a clock's, a date's parts, or "none"
  std::vector<std::string> columns;  // the ones to read, in this order
  std::vector<std::string> missing;  // numbers and words, besides the usual spellings
  std::optional<DecimalMark> decimal;
  std::optional<DateOrder> date_order;
  std::optional<DateOrder> likely_order;           // for a file that does not settle it
  std::string likely_time;                         // of several columns of dates, the one to take
  std::string columns_wanted_by = "data.columns";  // for messages
  std::vector<std::string> id;                     // the columns that name a row's series, or "none"
  bool names_by_file = false;           // a lone file without them is a series too, as each of several is
  std::vector<std::string> future;      // are read in any case, and as categories if they hold text
  std::vector<std::string> categories;  // are read as such whatever they hold
  std::string frequency = "none";       // or "auto", or what TimeStep::parse takes
  TimeStep likely_step;                 // for a file that is too short to show its regular breaks
  int64_t rules = kDataRules;

  bool has_id() const { return !id.empty() && folded(id[0]) != "none"; }
};

struct Column {
  std::string name;
  bool is_category = false;
  std::vector<std::string> labels;  // which a category's values index; an empty cell has the label ""
};

// One series' rows, in the order of their times.
struct Rows {
  std::string id;
  std::vector<std::vector<double>> values;  // by column; NaN where one is missing
  Times times;                              // empty without a time column
  TimeStep step;

  int64_t size() const { return std::ssize(values.front()); }
};

struct Table {
  std::string path;  // for messages
  std::vector<FileStamp> stamps;
  std::vector<Column> columns;
  std::vector<std::string> left_out;  // the names of the other columns
  std::vector<Rows> series;           // in the order of their first rows

  std::string id_name;  // empty without data.id, and then there is one series
  bool names_by_file = false;
  std::string time_name;
  bool has_dates = false;               // and not plain numbers
  bool has_weeks = false;               // the dates are written as 202252
  std::optional<DateOrder> date_order;  // if the dates needed one
  TimeStep step;                        // of the longest series
};

// Notes what it detected and skipped. The first file decides which columns are read.
Table read_table(const std::vector<std::string>& paths, const TableOptions& options);

// Where `name` is among the columns of the file at `path`, in any case. `wanted_by` starts the refusal.
size_t find_column(const std::vector<std::string>& names, const std::string& name, const std::string& path,
                   const std::string& wanted_by);

}  // namespace heed
