#include "data/table/table.h"

#include <array>
#include <cmath>
#include <filesystem>
#include <map>
#include <set>
#include <unordered_map>

#include "core/device.h"
#include "core/log.h"
#include "data/files/csv.h"
#include "data/table/layout.h"

namespace heed {
namespace {

using Cells = std::vector<std::string_view>;

// Numbers each text in the order in which it first comes.
using Numbering = std::unordered_map<std::string, size_t>;

// What the files have given so far.
struct Gathered {
  Table table;
  RowSources sources;
  Numbering ids;
  std::vector<Numbering> labels;  // by column
};

// A column that may name series. It `holds` while each of its values fills one block of rows, as the ids of a
// long table do.
struct IdCandidate {
  size_t column;
  bool is_likely_id;
  std::set<std::string, std::less<>> seen;
  std::string current;
  bool holds = true;

  void add(std::string_view cell) {
    constexpr size_t kMostFollowed = 100'000;
    if (!holds || (cell == current && !seen.empty())) return;
    current = cell;
    holds = !cell.empty() && seen.size() < kMostFollowed && seen.insert(current).second;
  }
};

// Adds one file's rows to the table.
class FileReader {
 public:
  FileReader(const std::string& path, const TableOptions& options, Gathered& all)
      : path_(path),
        layout_(detect_layout(path, options)),
        reader_(path, layout_.head.delimiter),
        all_(all),
        has_future_(!options.future.empty()) {
    for (const std::string& word : options.missing) {
      const std::optional<double> number = parse_number(word, '.');
      number ? missing_numbers_.push_back(*number) : missing_words_.push_back(folded(word));
    }
    for (const auto& [column, is_likely] : layout_.possible_ids)
      id_candidates_.push_back({column, is_likely});
    Table& table = all.table;
    if (table.stamps.empty()) describe_columns(options);
    require(layout_.time.has_value() != table.time_name.empty() &&
                (!layout_.time || layout_.time->are_dates == table.has_dates),
            path, " does not have its times as ", all.sources.paths[0],
            " does; name their column in data.time");
    all.sources.may_start_with_year |= layout_.time && layout_.time->may_start_with_year;
    if (!options.has_id() || !layout_.id.empty()) return;
    table.names_by_file = true;
    std::filesystem::path name = std::filesystem::path(path).filename();
    own_id_ = cell_text((name.extension() == ".gz" ? name.stem() : name).stem().string());
  }

  void read() {
    while (reader_.next()) {
      if (reader_.line() >= layout_.head.data[0].line) add_row(reader_.cells());
    }
    if (rows_ == 0) refuse(footer_fault_.empty() ? path_ + " has no rows of data" : footer_fault_);
    all_.table.stamps.push_back(
        {Split::train, std::filesystem::path(path_).filename(), reader_.bytes(), reader_.checksum()});
    if (skipped_) warn(message(path_, ": skipped what is not data, at ", skipped_.places()));
    constexpr int64_t kShortestSeries = 8;
    for (const IdCandidate& each : id_candidates_) {
      if (!each.holds || each.seen.size() < 2 || rows_ < kShortestSeries * std::ssize(each.seen)) continue;
      const std::string fault =
          message(path_, ": ", in_quotes(layout_.head.names[each.column]),
                  " seems to name several series, one after the other. Set data.id to that "
                  "column, or to none if the rows are one series");
      each.is_likely_id ? refuse(fault) : warn(fault);
    }
  }

  // How the file is written. `times` is what arrange() said.
  std::string describe(const std::string& times) const {
    const TableHead& head = layout_.head;
    std::string text = describe_form() + "; " + describe_times() + times;
    if (head.rows_above > 0) text += message("\nSkipped above the data: ", head.rows_above, " rows");
    if (reader_.blank_rows() > 0) text += message("\nSkipped as blank: ", reader_.blank_rows(), " rows");
    constexpr size_t kMostListed = 20;
    for (size_t i = 0; i < std::min(layout_.left_out.size(), kMostListed); ++i)
      text += message(i == 0 ? "\nLeft out: " : ", ", in_quotes(layout_.left_out[i].first), " (",
                      layout_.left_out[i].second, ')');
    return text + (layout_.left_out.size() > kMostListed ? " and more" : "");
  }

 private:
  void describe_columns(const TableOptions& options) {
    Table& table = all_.table;
    const std::vector<std::string>& names = layout_.head.names;
    for (const size_t c : layout_.numeric)
      table.columns.push_back({names[c], std::ranges::count(layout_.categories, c) > 0});
    all_.labels.resize(table.columns.size());
    for (const auto& column : layout_.left_out) table.left_out.push_back(column.first);
    for (size_t i = 0; options.has_id() && i < options.id.size(); ++i)
      table.id_name += (i > 0 ? "/" : "") + options.id[i];
    if (!layout_.time) return;
    table.time_name = layout_.time->parts.empty() ? names[layout_.time->column] : "time";
    table.has_dates = layout_.time->are_dates;
    table.has_weeks = layout_.time->has_weeks;
    table.date_order = layout_.time->order;
  }

  std::string at(size_t column) const {
    const std::vector<std::string>& names = layout_.head.names;
    return message(path_, ": line ", reader_.line(), ", column ", column + 1,
                   column < names.size() ? " (" + in_quotes(names[column]) + ")" : "", ": ");
  }

  bool is_gap(std::string_view cell) const {
    return is_missing(cell) || std::ranges::count(missing_words_, folded(cell)) > 0;
  }

  // A comment, or the header again where files were joined.
  bool is_aside(const Cells& cells) const {
    return (cells[0].starts_with('#') && cells.size() < layout_.head.names.size()) ||
           cells[0].starts_with("# ") || std::ranges::equal(cells, layout_.head.header.cells);
  }

  // A total, a source or another remark, in a row that has no time.
  bool may_be_footer(const Cells& cells) const {
    const bool has_data = std::ranges::any_of(layout_.numeric, [&](size_t c) {
      return c < cells.size() && (starts_like_number(cells[c]) || parse_number(cells[c], layout_.decimal) ||
                                  (!layout_.time && !cells[c].empty() &&
                                   (is_gap(cells[c]) || std::ranges::count(layout_.categories, c) > 0)));
    });
    if (layout_.time)
      return !has_data || layout_.time->column >= cells.size() ||
             !starts_like_number(cells[layout_.time->column]);
    const std::string_view label = *std::ranges::find_if_not(cells, &std::string_view::empty);
    if (starts_like_number(label)) return false;
    if (is_among(folded(label),
                 {"total", "totals", "total:", "grand total", "sum", "summe", "mean", "average"}))
      return true;
    return !has_data && !is_gap(label) &&
           (cells.size() != layout_.head.data[0].cells.size() || layout_.numeric[0] == 0 ||
            std::ranges::count(cells, "") + 1 == std::ssize(cells));
  }

  std::string time_fault(const Cells& cells) const {
    const TimeFormat& format = *layout_.time;
    const auto cell = [&](size_t c) { return c < cells.size() ? std::string(cells[c]) : ""; };
    std::string text = cell(format.column) + (format.clock ? ' ' + cell(*format.clock) : "");
    for (const size_t part : format.parts) text += ' ' + cell(part);
    return at(format.column) + in_quotes(text) +
           " is not a time like the others; correct it, or set data.time or data.date_order";
  }

  void add_row(const Cells& cells) {
    if (is_aside(cells)) return skipped_.add("line ", reader_.line());
    const std::optional<Time> time =
        layout_.time ? layout_.time->parse(cells, layout_.decimal) : std::nullopt;
    if (!time && may_be_footer(cells)) {
      constexpr int64_t kLongestFooter = 50;
      if (footer_rows_++ == 0) {
        footer_fault_ = layout_.time ? time_fault(cells)
                                     : at(0) + "the row " + in_quotes(cells[0]) +
                                           " is not data, but more data follows; remove it";
      }
      require(footer_rows_ <= kLongestFooter, footer_fault_);
      return skipped_.add("line ", reader_.line(), " (", in_quotes(cells[0]), ')');
    }
    require(footer_rows_ == 0, footer_fault_);
    const size_t fields = layout_.head.names.size();
    if (cells.size() < fields || std::any_of(cells.begin() + std::ssize(layout_.head.names), cells.end(),
                                             [](auto cell) { return !cell.empty(); })) {
      refuse(at(std::min(cells.size(), fields)), "the row has ", cells.size(), " fields, but the table has ",
             fields, " columns; correct the row");
    }
    if (layout_.time && !time) refuse(time_fault(cells));
    for (IdCandidate& each : id_candidates_) each.add(cells[each.column]);
    const size_t index = series_of(cells);
    Rows& series = all_.table.series[index];
    if (time) series.times.push_back(*time);
    all_.sources.places[index].push_back(std::ssize(all_.table.stamps) * RowSources::kLinesInFile +
                                         reader_.line());
    for (size_t i = 0; i < layout_.numeric.size(); ++i) {
      series.values[i].push_back(all_.table.columns[i].is_category ? category(cells[layout_.numeric[i]], i)
                                                                   : value(cells, layout_.numeric[i]));
    }
    if (++rows_ % (1 + (1 << 22) / std::ssize(series.values)) == 0) require_room(series.size());
  }

  size_t series_of(const Cells& cells) {
    std::string id = own_id_;
    for (const size_t c : layout_.id) {
      if (cells[c].empty()) refuse(at(c), "the row has no id; fill it in, or remove the row");
      id += (id.empty() ? "" : "/") + cell_text(cells[c]);
    }
    const auto [entry, is_new] = all_.ids.try_emplace(id, all_.ids.size());
    if (is_new) {
      all_.table.series.push_back({id, std::vector<std::vector<double>>(layout_.numeric.size())});
      all_.sources.places.emplace_back();
    }
    return entry->second;
  }

  double category(std::string_view cell, size_t column) {
    const std::optional<double> flag = parse_flag(cell), number = parse_number(cell, layout_.decimal);
    const bool is_whole = number && std::abs(*number) < 1e15 && *number == std::floor(*number);
    std::string label = flag           ? folded(cell)
                        : is_whole     ? std::to_string(static_cast<int64_t>(*number))  // 1.0 is 1
                        : is_gap(cell) ? ""
                                       : cell_text(cell);
    const auto [entry, is_new] = all_.labels[column].try_emplace(label, all_.labels[column].size());
    if (is_new) all_.table.columns[column].labels.push_back(std::move(label));
    return static_cast<double>(entry->second);
  }

  double value(const Cells& cells, size_t column) const {
    if (const std::optional<double> number = parse_number(cells[column], layout_.decimal))
      return std::ranges::count(missing_numbers_, *number) > 0 ? NAN : *number;
    if (is_gap(cells[column])) return NAN;
    if (const auto flag = parse_flag(cells[column]); flag && std::ranges::count(layout_.flags, column) > 0)
      return *flag;
    refuse(at(column), in_quotes(cells[column]), " is not a number with a decimal ",
           layout_.decimal == '.' ? "point" : "comma",
           "; correct it, list it in data.missing, or leave the column out of data.columns",
           has_future_ ? ". data.categories takes future columns that mix numbers and words" : "");
  }

  // For the next rows, and for putting a series of this length in order.
  void require_room(int64_t length) const {
    require(available_memory(Device::cpu) > (1 << 26) + 40 * length, path_, " has more than ", rows_,
            " rows, which do not fit the free memory; list fewer data.columns, or shorten the file");
  }

  std::string describe_form() const {
    std::map<char, std::string> delimiters = {
        {',', "commas, "}, {';', "semicolons, "}, {'\t', "tabs, "}, {'|', "bars, "}};
    const Row& header = layout_.head.header;
    const bool is_latin1 = std::ranges::any_of(
        header.cells, [](const std::string& cell) { return cell_text(cell).size() > cell.size(); });
    return message(reader_.is_utf16() ? "UTF-16, "
                   : is_latin1        ? "Latin-1, "
                                      : "",
                   delimiters[layout_.head.delimiter],
                   layout_.decimal == ',' ? "decimal commas, " : "decimal points, ",
                   header.line > 0 ? message("names in line ", header.line) : "no header");
  }

  std::string describe_times() const {
    if (!layout_.time) return "no times, so the first row counts as the oldest";
    constexpr std::array kOrders = {", day first", ", month first", ", year first"};
    const TimeFormat& time = *layout_.time;
    return message("times in ", in_quotes(layout_.head.names[time.column]),
                   time.clock ? " and " + in_quotes(layout_.head.names[*time.clock]) : "",
                   time.parts.empty() ? "" : message(" and ", time.parts.size(), " more"),
                   time.order ? kOrders.at(static_cast<size_t>(*time.order)) : "");
  }

  std::string path_;
  Layout layout_;
  CsvReader reader_;
  Gathered& all_;
  bool has_future_;
  std::string own_id_;  // of a file that is one of the series
  std::vector<double> missing_numbers_;
  std::vector<std::string> missing_words_;
  std::vector<IdCandidate> id_candidates_;
  Tally skipped_;
  int64_t rows_ = 0, footer_rows_ = 0;
  std::string footer_fault_;  // what is wrong with the footer's first row, should more data follow
};

}  // namespace

Table read_table(const std::vector<std::string>& paths, const TableOptions& options) {
  Gathered all = {.sources = {.paths = paths}};
  Table& table = all.table;
  table.path = paths.size() > 1 ? message(paths[0], " and ", paths.size() - 1, " more") : paths[0];
  TableOptions alike = options;
  alike.names_by_file |= paths.size() > 1;
  FileReader first(paths[0], alike, all);
  first.read();
  alike.columns.clear();
  for (const Column& column : table.columns) alike.columns.push_back(column.name);
  alike.columns_wanted_by = "being read with " + paths[0];
  alike.likely_time = table.time_name;
  if (table.date_order) alike.likely_order = table.date_order;
  for (const std::string& path : std::span(paths).subspan(1)) FileReader(path, alike, all).read();

  int64_t rows = 0;
  for (const Rows& series : table.series) rows += series.size();
  require(!table.time_name.empty() || !TimeStep::parse(options.frequency), "data.frequency is ",
          options.frequency, ", but ", table.path, " has no times; name their column in data.time");
  const std::string times = table.time_name.empty() ? "" : arrange(table, all.sources, options);
  note(message(table.path, ": ", rows, " rows of ", table.columns.size(),
               options.has_id() ? message(" columns in ", table.series.size(), " series; ") : " series; ",
               first.describe(times)));
  return std::move(table);
}

}  // namespace heed
