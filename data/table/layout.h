// All guessing at the form of a table: header.cpp finds its head, layout.cpp what its columns hold, and
// arrange.cpp the order and the step of its times.
#pragma once

#include "data/table/table.h"

namespace heed {

struct Row {
  int64_t line = 0;
  std::vector<std::string> cells;
  bool starts_with_quote = false;
};

// What a file's first rows show: its delimiter, the names of its columns and where the data starts.
struct TableHead {
  char delimiter = ',';
  Row header;                      // as it stands in the file; its line is 0 if there is none
  std::vector<std::string> names;  // of every column, and empty where it has none
  std::vector<Row> data;           // the first rows of it, at least one
  int64_t rows_above = 0;          // titles, units and the like
};

TableHead read_head(const std::string& path, int64_t rules);

// Such as "date", "Time (UTC)" or "ds".
bool names_a_time(std::string_view name);

// Where a file has its times, and how they are written.
struct TimeFormat {
  size_t column = 0;
  std::optional<size_t> clock;       // the column with the time of day, if that has its own
  std::optional<DateOrder> order;    // if the dates need one
  bool may_start_with_year = false;  // as 24/01/31, which is read as a day unless the user says so
  std::vector<size_t> parts;         // if `column` holds years: the columns of the month, the day and so on
  bool has_weeks = false, has_quarters = false;  // in place of months
  // For times that are numbers:
  double unit = 0;  // in microseconds
  int64_t origin = 0;
  bool are_dates = true;

  std::optional<Time> parse(const std::vector<std::string_view>& cells, char decimal) const;
};

// All that must be known before a file's rows can be read.
struct Layout {
  TableHead head;  // its names are all set here, and differ
  char decimal = '.';
  std::vector<size_t> numeric;            // the columns to read
  std::vector<size_t> categories, flags;  // those of them that hold text, and true or false
  std::vector<size_t> id;                 // empty if the file is one series
  // Without data.id: the columns that may name series, and whether their name or place says that they do.
  std::vector<std::pair<size_t, bool>> possible_ids;
  std::optional<TimeFormat> time;
  std::vector<std::pair<std::string, const char*>> left_out;  // each other column, and the reason
};

// Reads as far into the file as it takes to settle everything.
Layout detect_layout(const std::string& path, const TableOptions& options);

// Where a table's rows came from.
struct RowSources {
  static constexpr int64_t kLinesInFile = int64_t{1} << 40;

  std::vector<std::string> paths;
  std::vector<RunLengthList> places;  // for each row of each series: its file × kLinesInFile + its line
  bool may_start_with_year = false;   // as in TimeFormat
};

// Puts each series in the order of its times and on their grid, and sets the steps. Returns what the user is
// to be told of the times, such as ", newest first".
std::string arrange(Table& table, const RowSources& sources, const TableOptions& options);

}  // namespace heed
