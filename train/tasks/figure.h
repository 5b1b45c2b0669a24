// What a task can show in report.html. All text is taken as plain text, so it may come from a user's files.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "data/images/image.h"

namespace heed {

struct Series {
  std::string name;
  std::vector<double> x, y;       // x ascends; a y that is not finite leaves a gap
  std::vector<double> low, high;  // optional: a band around y
};

// Curves on shared axes. Long ones are thinned when they are drawn.
struct Lines {
  std::string x_label;
  std::vector<Series> series;
  double runaway = INFINITY;  // a series that passes it is cut off where the others end
  std::string y_label;
  bool log_x = false, log_y = false;  // a value that is not above 0 then leaves a gap
  bool late = false;                  // the y axis spans only what follows the first quarter of each series
  bool dots = false;                  // marks each point
  std::vector<std::string> x_names;   // optional: what the axis calls x = 0, 1 and so on, such as dates
};

// Cells shaded from 0 to the largest value. With names, a small one also shows its numbers, and a large
// one lists the largest of those off its diagonal.
struct Matrix {
  int64_t rows = 0, columns = 0;
  std::vector<double> values;       // by rows
  std::string x_label, y_label;     // such as "predicted" and "true"
  std::vector<std::string> names;   // optional: of the rows, and of the columns too
  std::vector<std::string> tokens;  // in place of `names`: labels beside shaded cells
};

struct Figure {
  std::string title;
  std::variant<std::string, Lines, Matrix, Image> content;
  bool opens_report = false;  // the task's figures then go before the scores and the curves
};

}  // namespace heed
