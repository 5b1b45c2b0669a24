// Finds a table's delimiter, its header and its first row of data.
#include <map>
#include <set>
#include <span>
#include <tuple>

#include "core/error.h"
#include "data/files/csv.h"
#include "data/table/layout.h"

namespace heed {
namespace {

constexpr size_t kMostColumns = 1 << 14;

enum class Holds : uint8_t { nothing, text, numbers, dates };

Holds content_of(std::string_view cell) {
  if (is_missing(cell)) return Holds::nothing;
  if (parse_number(cell, '.') || parse_number(cell, ',')) return Holds::numbers;
  return parse_date(cell, DateOrder::dmy) || parse_date(cell, DateOrder::mdy) ? Holds::dates : Holds::text;
}

bool is_value(std::string_view cell) { return content_of(cell) >= Holds::numbers; }
bool has_value(const Row& row) { return std::ranges::any_of(row.cells, is_value); }

size_t distinct_cells(const Row& row) {
  std::set<std::string_view> distinct(row.cells.begin(), row.cells.end());
  return distinct.size() - distinct.count("");
}

// A fault ends the rows early. It may come from a wrong delimiter; if not, the full reading meets it again.
std::vector<Row> first_rows(const std::string& path, char delimiter) {
  constexpr size_t kMostRows = 500, kMostBytes = 1 << 23;
  CsvReader reader(path, delimiter);
  std::vector<Row> rows;
  try {
    for (size_t bytes = 0; rows.size() < kMostRows && bytes < kMostBytes && reader.next();) {
      rows.push_back(
          {reader.line(), {reader.cells().begin(), reader.cells().end()}, reader.starts_with_quote()});
      for (const std::string_view cell : reader.cells()) bytes += cell.size() + sizeof(std::string);
    }
  } catch (const InputError&) {
    if (delimiter == ',' && std::ranges::none_of(rows, has_value)) throw;
  }
  return rows;
}

// How much of the text is numbers and dates under this delimiter.
size_t bytes_of_values(const std::string& path, char delimiter) {
  const std::vector<Row> rows = first_rows(path, delimiter);
  if (delimiter == CsvReader::kNoDelimiter) {  // 1,5 is one number only under a header of one name.
    const auto first = std::ranges::find_if(rows, has_value);
    if (first == rows.begin() || first[-1].cells[0].find(',') != std::string::npos) return 0;
  }
  size_t bytes = 0;
  for (const Row& row : rows) {
    if (row.cells.size() == 1 && delimiter != CsvReader::kNoDelimiter) continue;
    for (const std::string& cell : row.cells) bytes += is_value(cell) ? cell.size() : 0;
  }
  return bytes;
}

// What each column mostly holds, in the rows of the usual length. Empty columns at the end are dropped.
std::vector<Holds> contents_of_columns(std::span<const Row> rows) {
  std::map<size_t, std::vector<const Row*>> by_length;
  for (const Row& row : rows) {
    if (has_value(row)) by_length[row.cells.size()].push_back(&row);
  }
  if (by_length.empty()) return {};
  const auto& [length, usual] = *std::max_element(by_length.rbegin(), by_length.rend(), [](auto& a, auto& b) {
    return a.second.size() < b.second.size();
  });
  std::vector<Holds> columns(length);
  size_t used = 0;
  for (size_t c = 0; c < length; ++c) {
    std::map<Holds, int> votes;
    for (const Row* row : usual) {
      ++votes[content_of(row->cells[c])];
      if (!row->cells[c].empty()) used = c + 1;
    }
    votes[Holds::nothing] = 0;
    for (const auto& [content, count] : votes) columns[c] = count >= votes[columns[c]] ? content : columns[c];
  }
  columns.resize(used);
  return columns;
}

// After a row that could be the header, a doubtful row counts as data, so that its fault is reported.
bool is_data(const Row& row, const std::vector<Holds>& columns, bool after_names) {
  int values = 0, words = 0;
  bool is_short = false, lacks_date = false;
  for (size_t c = 0; c < columns.size(); ++c) {
    if (columns[c] < Holds::numbers) continue;
    is_short = c >= row.cells.size();
    if (is_short) break;
    const std::string& cell = row.cells[c];
    const bool is_good = is_value(cell), is_word = !is_good && !starts_like_number(cell);
    if (is_word && columns[c] == Holds::dates && !(after_names && is_missing(cell))) return false;
    lacks_date |= is_word && columns[c] == Holds::dates;
    values += is_good ? 1 : 0;
    words += is_word && !is_missing(cell) ? 1 : 0;
  }
  if (after_names) return values >= words && (values > 0 || !(is_short || lacks_date));
  return values > 0 && words == 0 && !is_short;
}

// Whether the cells count up from 0 or 1, as the names that pandas gives to nameless columns do.
bool counts_up(std::span<const std::string> cells) {
  if (cells.front().empty()) cells = cells.subspan(1);
  for (size_t i = 0; i < cells.size(); ++i) {
    if (cells[i] != std::to_string(i + (cells[0] == "1" ? 1 : 0))) return false;
  }
  return cells.size() > 1;
}

size_t first_data_row(const std::vector<Row>& rows, const std::vector<Holds>& columns) {
  const auto is_fraction = [](const std::string& cell) {
    return cell.find_first_of(".,") != std::string::npos;
  };
  if (rows.size() > 1 && counts_up(rows[0].cells) && std::ranges::any_of(rows[1].cells, is_fraction))
    return 1;
  bool after_names = false;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (is_data(rows[i], columns, after_names)) return i;
    after_names |= distinct_cells(rows[i]) + 1 >= columns.size();
  }
  return rows.size();
}

// The header is the row with the most distinct cells. In a tie, a row right below another is taken for its
// units, and any other earlier row for a title.
Row choose_header(std::span<const Row> above, size_t columns) {
  const auto score = [](const Row& row) {
    return 2 * distinct_cells(row) + (std::ranges::any_of(row.cells, names_a_time) ? 1 : 0);
  };
  Row header;
  size_t best = 0;
  for (const Row& row : above) {
    const bool may_be_units = row.line == header.line + 1 && columns > 2;
    const bool fits = distinct_cells(row) <= 2 * columns || &row == &above.back();
    if (fits && score(row) + (may_be_units ? 0 : 1) > best)
      std::tie(header, best) = std::pair(row, score(row));
  }
  const bool is_title = distinct_cells(header) == 1 && (columns > 2 || header.cells[0].starts_with("sep="));
  return is_title ? Row{} : header;
}

// pandas writes a line for each level of its columns' names, and then one that names only the index.
std::vector<std::string> names_of_levels(std::span<const Row> above, size_t columns) {
  if (above.size() < 3 || distinct_cells(above.back()) != 1 || above.back().cells[0].empty()) return {};
  std::vector<std::string> names(columns);
  for (const Row& level : above.first(above.size() - 1)) {
    if (level.cells.size() != columns || names_a_time(level.cells[0])) return {};
    for (size_t c = 1; c < columns; ++c) names[c] = cell_text(names[c] + ' ' + level.cells[c]);
  }
  if (std::ranges::count(names, "") > 1) return {};
  names[0] = cell_text(above.back().cells[0]);
  return names;
}

bool starts_with_row_names(const TableHead& head, Holds first_column) {
  if (names_a_time(head.header.cells[0]) && first_column == Holds::dates) return false;
  std::vector<std::string> first_cells;
  first_cells.reserve(head.data.size());
  for (const Row& row : head.data) first_cells.push_back(row.cells[0]);
  return head.data[0].starts_with_quote || first_column != Holds::numbers || counts_up(first_cells);
}

}  // namespace

bool names_a_time(std::string_view name) {
  const std::string text = folded(name), first_word = text.substr(0, text.find_first_of(" _([/"));
  return is_among(first_word, {"date", "datetime", "timestamp", "datum", "fecha", "unix"}) ||
         is_among(trimmed(text.substr(0, text.find_first_of("(["))),
                  {"time", "time_s", "time_ms", "time stamp", "zeit", "ds", "dt", "ts", "year", "month",
                   "week", "day", "period", "epoch"});
}

TableHead read_head(const std::string& path, int64_t rules) {
  const std::string candidates = {'\t', ';', '|', ',', CsvReader::kNoDelimiter};
  TableHead head = {.delimiter = detect_delimiter(candidates, std::bind_front(bytes_of_values, path))};
  const std::vector<Row> rows = first_rows(path, head.delimiter);
  require(!rows.empty(), path, " is empty");
  for (const Row& row : rows) {
    require(row.cells.size() <= kMostColumns, path, ':', row.line, ": the row has ", row.cells.size(),
            " fields, and the limit is ", kMostColumns, "; each row must be a time and each column a series");
  }
  std::vector<Holds> columns = contents_of_columns(rows);
  const size_t start = first_data_row(rows, columns);
  head.data.assign(rows.begin() + static_cast<int64_t>(start), rows.end());
  columns = contents_of_columns(head.data);
  require(!columns.empty(), path,
          " has no rows of numbers between commas, semicolons or tabs; it starts with ",
          in_quotes(rows[0].cells[0]));

  head.header = choose_header(std::span(rows).first(start), columns.size());
  head.rows_above = static_cast<int64_t>(start) - (head.header.line > 0 ? 1 : 0);
  for (const std::string& cell : head.header.cells) head.names.push_back(cell_text(cell));
  if (auto joined = names_of_levels(std::span(rows).first(start), columns.size());
      rules > 1 && !joined.empty())
    std::tie(head.names, head.rows_above) = std::pair(std::move(joined), 0);
  if (head.header.line > 0 && head.names.size() < columns.size()) {
    require(head.names.size() + 1 == columns.size() && starts_with_row_names(head, columns[0]), path, ':',
            head.data[0].line, ": the rows have ", columns.size(), " fields, but the header in line ",
            head.header.line, " has ", head.names.size(),
            "; name every column, and quote numbers that hold a comma");
    head.names.insert(head.names.begin(), "");
  }
  while (head.names.size() > columns.size() && head.names.back().empty()) head.names.pop_back();
  head.names.resize(std::max(head.names.size(), columns.size()));
  if (head.names[0].starts_with("# ")) head.names[0].erase(0, 2);  // as NumPy writes a header
  return head;
}

}  // namespace heed
