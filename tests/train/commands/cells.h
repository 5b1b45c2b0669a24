#pragma once

#include <sstream>

#include "train/commands/sandbox.h"

namespace heed::test {

using Cells = std::vector<Words>;

// Of CSV text without quotes.
inline Cells cells_of(const std::string& csv) {
  Cells rows;
  std::istringstream lines(csv);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream cells(line);
    rows.emplace_back();
    for (std::string cell; std::getline(cells, cell, ',');) rows.back().push_back(cell);
  }
  return rows;
}

}  // namespace heed::test
