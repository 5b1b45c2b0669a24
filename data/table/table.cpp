#include "data/table/table.h"

#include <array>
#include <cmath>
#include <filesystem>
#include <map>
#include <numeric>

#include "core/device.h"
#include "core/log.h"
#include "data/files/csv.h"
#include "data/table/layout.h"

namespace heed {
namespace {

using Cells = std::vector<std::string_view>;

class Reader {
 public:
  Reader(const std::string& path, const TableOptions& options)
      : layout_(survey(path, options)), records_(path, layout_.head.delimiter), table_{.path = path} {
    for (const std::string& word : options.missing) {
      const std::optional<double> number = parse_number(word, '.');
      number ? missing_numbers_.push_back(*number) : missing_words_.push_back(folded(word));
    }
    for (const size_t c : layout_.numeric) table_.columns.push_back({layout_.head.names[c], {}});
    for (const auto& column : layout_.left_out) table_.left_out.push_back(column.first);
  }

  Table read() && {
    while (records_.next()) {
      if (records_.line() >= layout_.head.data[0].line) add_row(records_.cells());
    }
    if (lines_.empty()) refuse(footer_fault_.empty() ? table_.path + " has no rows of data" : footer_fault_);
    table_.stamp = {Split::train, std::filesystem::path(table_.path).filename(), records_.bytes(),
                    records_.checksum()};
    if (layout_.time) order_times();
    report();
    return std::move(table_);
  }

 private:
  std::string at(size_t column) const {
    const std::vector<std::string>& names = layout_.head.names;
    return message(table_.path, ": line ", records_.line(), ", column ", column + 1,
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
                                  (!layout_.time && !cells[c].empty() && is_gap(cells[c])));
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
    return at(format.column) +
           in_quotes(cell(format.column) + (format.clock ? ' ' + cell(*format.clock) : "")) +
           " is not a time like the others; correct it, or set data.time or data.date_order";
  }

  void add_row(const Cells& cells) {
    if (is_aside(cells)) return skipped_.add("line ", records_.line());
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
      return skipped_.add("line ", records_.line(), " (", in_quotes(cells[0]), ')');
    }
    require(footer_rows_ == 0, footer_fault_);
    const size_t fields = layout_.head.names.size();
    if (cells.size() < fields || std::any_of(cells.begin() + std::ssize(layout_.head.names), cells.end(),
                                             [](auto cell) { return !cell.empty(); })) {
      refuse(at(std::min(cells.size(), fields)), "the row has ", cells.size(), " fields, but the table has ",
             fields, " columns; correct the row");
    }
    if (layout_.time && !time) refuse(time_fault(cells));
    if (lines_.size() == lines_.capacity()) grow();
    if (time) table_.times.push_back(*time);
    lines_.push_back(records_.line());
    for (size_t i = 0; i < layout_.numeric.size(); ++i)
      table_.columns[i].values.push_back(value(cells, layout_.numeric[i]));
  }

  double value(const Cells& cells, size_t column) const {
    if (const std::optional<double> number = parse_number(cells[column], layout_.decimal))
      return std::ranges::count(missing_numbers_, *number) > 0 ? NAN : *number;
    if (is_gap(cells[column])) return NAN;
    refuse(at(column), in_quotes(cells[column]), " is not a number with a decimal ",
           layout_.decimal == '.' ? "point" : "comma",
           "; correct it, list it in data.missing, or leave the column out of data.columns");
  }

  // Room that is never written takes no memory, so this reserves generously, and copies seldom.
  void grow() {
    int64_t rows = std::max<int64_t>(1024, 4 * std::ssize(lines_));
    const int64_t row_bytes = int64_t{sizeof(double)} * (std::ssize(table_.columns) + 3);
    if (std::ssize(lines_) * row_bytes >= 1 << 26) {
      const int64_t room = available_memory(Device::cpu) / row_bytes;
      require(std::ssize(lines_) < room, table_.path, " has more than ", lines_.size(),
              " rows, which do not fit the free memory; list fewer data.columns, or shorten the file");
      rows = std::min(rows, std::ssize(lines_) + room / 2);
    }
    lines_.reserve(rows);
    if (layout_.time) table_.times.reserve(rows);
    for (Column& column : table_.columns) column.values.reserve(rows);
  }

  void rearrange(const auto& change) {
    change(table_.times);
    change(lines_);
    for (Column& column : table_.columns) change(column.values);
  }

  // Counts the steps between neighbouring rows for which `holds` is true.
  int64_t count_steps(const auto& holds) const {
    int64_t count = 0;
    for (size_t i = 1; i < table_.times.size(); ++i)
      count += holds(table_.times[i].instant() - table_.times[i - 1].instant()) ? 1 : 0;
    return count;
  }

  void sort_rows() {
    std::vector<size_t> order(lines_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t row) { return table_.times[row].instant(); });
    rearrange([&](auto& values) {
      const auto unsorted = values;
      for (size_t i = 0; i < order.size(); ++i) values[i] = unsorted[order[i]];
    });
  }

  void order_times() {
    const TimeFormat& format = *layout_.time;
    table_.time_name = layout_.head.names[format.column];
    table_.has_dates = format.are_dates;
    table_.date_order = format.order;
    is_reversed_ = count_steps([](int64_t step) { return step < 0; }) >
                   count_steps([](int64_t step) { return step > 0; });
    if (is_reversed_) rearrange([](auto& values) { std::ranges::reverse(values); });

    // The end of daylight saving steps back once, by less than an hour, and those rows are in order.
    const int64_t steps_back = count_steps([](int64_t step) { return step < 0; });
    const int64_t saving_ends = count_steps([](int64_t step) { return step <= -kHour / 2 && step > -kHour; });
    const bool needs_sorting = steps_back > (format.are_dates ? saving_ends : 0);
    if (needs_sorting) {
      require(
          !format.may_start_with_year, table_.path, ": the dates in ", in_quotes(table_.time_name),
          " are out of order if their last two digits are the year; set data.date_order to ymd, dmy or mdy");
      sort_rows();
    }
    const int64_t repeats = count_steps([](int64_t step) { return step == 0; });
    require(repeats < 3 || 4 * repeats < table_.rows(), table_.path, ": ", repeats, " of ", table_.rows(),
            " rows repeat a time in ", in_quotes(table_.time_name),
            ". Give each series a column of its own, or set data.time to another column or to none");
    if (needs_sorting) warn(table_.path + ": the rows are not in the order of their times, and were sorted");
    table_.step = TimeStep::of(table_.times, format.are_dates);

    Tally irregular;
    for (size_t i = 1; i < table_.times.size(); ++i) {
      const int64_t late = table_.times[i].instant() - table_.step.after(table_.times[i - 1]).instant();
      if (2 * std::abs(late) <= table_.step.length) continue;
      irregular.add("line ", std::max(lines_[i], lines_[i - 1]),
                    late < 0 ? " (a time repeats or comes early)" : " (a time is skipped)");
    }
    if (irregular)
      warn(message(table_.path, ": the times are uneven at ", irregular.places(),
                   "; the rows count as evenly spaced"));
  }

  std::string describe_form() const {
    std::map<char, std::string> delimiters = {
        {',', "commas, "}, {';', "semicolons, "}, {'\t', "tabs, "}, {'|', "bars, "}};
    const Row& header = layout_.head.header;
    const bool is_latin1 = std::ranges::any_of(
        header.cells, [](const std::string& cell) { return cell_text(cell).size() > cell.size(); });
    return message(records_.is_utf16() ? "UTF-16, "
                   : is_latin1         ? "Latin-1, "
                                       : "",
                   delimiters[layout_.head.delimiter],
                   layout_.decimal == ',' ? "decimal commas, " : "decimal points, ",
                   header.line > 0 ? message("names in line ", header.line) : "no header");
  }

  std::string describe_times() const {
    if (!layout_.time) return "no times, so the first row counts as the oldest";
    constexpr std::array kOrders = {", day first", ", month first", ", year first"};
    const TimeFormat& time = *layout_.time;
    return message(
        "times in ", in_quotes(table_.time_name),
        time.clock ? " and " + in_quotes(layout_.head.names[*time.clock]) : "",
        time.order ? kOrders.at(static_cast<size_t>(*time.order)) : "", is_reversed_ ? ", newest first" : "",
        time.are_dates ? message(", every ", table_.step.text(), " from ", iso_time(table_.times[0], ' '))
                       : "");
  }

  void report() const {
    const TableHead& head = layout_.head;
    std::string text = message(table_.path, ": ", table_.rows(), " rows of ", table_.columns.size(),
                               " series; ", describe_form(), "; ", describe_times());
    if (head.rows_above > 0) text += message("\nSkipped above the data: ", head.rows_above, " rows");
    if (records_.blank_rows() > 0) text += message("\nSkipped as blank: ", records_.blank_rows(), " rows");
    constexpr size_t kMostListed = 20;
    for (size_t i = 0; i < std::min(layout_.left_out.size(), kMostListed); ++i)
      text += message(i == 0 ? "\nLeft out: " : ", ", in_quotes(layout_.left_out[i].first), " (",
                      layout_.left_out[i].second, ')');
    note(text + (layout_.left_out.size() > kMostListed ? " and more" : ""));
    if (skipped_) warn(message(table_.path, ": skipped what is not data, at ", skipped_.places()));
  }

  Layout layout_;
  Records records_;
  Table table_;
  std::vector<double> missing_numbers_;
  std::vector<std::string> missing_words_;
  std::vector<int64_t> lines_;  // of each row
  Tally skipped_;
  int64_t footer_rows_ = 0;
  std::string footer_fault_;  // what is wrong with the footer's first row, should more data follow
  bool is_reversed_ = false;
};

}  // namespace

Table read_table(const std::string& path, const TableOptions& options) {
  return Reader(path, options).read();
}

}  // namespace heed
