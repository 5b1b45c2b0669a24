// Puts each series of a table in the order of its times, and on their grid.
#pragma once

#include "data/table/table.h"

namespace heed {

// Where a table's rows came from.
struct RowSources {
  static constexpr int64_t kLinesInFile = int64_t{1} << 40;

  std::vector<std::string> paths;
  std::vector<Runs> places;          // for each row of each series: its file × kLinesInFile + its line
  bool may_start_with_year = false;  // as in TimeFormat
};

// Also sets the steps. Returns what the user is to be told of the times, such as ", newest first".
std::string arrange(Table& table, const RowSources& sources, const TableOptions& options);

}  // namespace heed
