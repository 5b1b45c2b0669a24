#include "data/table/layout.h"

#include <cmath>
#include <set>

#include "core/error.h"
#include "core/log.h"
#include "data/files/csv.h"

namespace heed {
namespace {

struct Place {
  int64_t line = 0;
  std::string cell;
};

// What the cells of one column have shown so far.
struct Evidence {
  int64_t numbers = 0, dates = 0, clocks = 0, words = 0;
  int64_t flags = 0;                       // of those words, the ones that are true or false
  int64_t only_point = 0, only_comma = 0;  // numbers that can be read with just one of the decimal marks
  int64_t unmarked = 0;                    // numbers without either
  Place doubtful_comma, doubtful_point;    // such as 1,234 and 1.234
  int64_t only_day_first = 0, only_month_first = 0;
  bool needs_order = false, may_start_with_year = false;
  Place doubtful_date;

  int64_t cells() const { return numbers + dates + words; }
  bool is_numeric() const { return numbers > 0 && numbers >= dates + words; }
  bool has_flags() const { return flags > 0 && flags == dates + words; }
  bool has_dates() const { return dates > numbers + words && dates >= clocks; }

  void add(std::string_view cell, int64_t line) {
    const auto point = parse_number(cell, '.'), comma = parse_number(cell, ',');
    if (point || comma) {
      ++numbers;
      if (!point || !comma || *point == *comma)
        return void(++(!point ? only_comma : !comma ? only_point : unmarked));
      Place& doubt = cell.find(',') != std::string_view::npos ? doubtful_comma : doubtful_point;
      if (doubt.line == 0) doubt = {line, std::string(cell)};
      return;
    }
    flags += parse_flag(cell) ? 1 : 0;
    clocks += parse_clock(cell) ? 1 : 0;
    const auto dmy = parse_date(cell, DateOrder::dmy), mdy = parse_date(cell, DateOrder::mdy);
    if (!dmy && !mdy) return void(++words);
    ++dates;
    const auto ymd = parse_date(cell, DateOrder::ymd);
    needs_order |= ymd != dmy || ymd != mdy;
    may_start_with_year |= ymd && ymd != dmy;
    if (!dmy || !mdy) ++(dmy ? only_day_first : only_month_first);
    if (dmy != mdy && doubtful_date.line == 0) doubtful_date = {line, std::string(cell)};
  }
};

std::vector<Evidence> gather_evidence(const std::string& path, const TableHead& head,
                                      const TableOptions& options) {
  constexpr int64_t kEnough = 200;  // cells that say what a column holds
  std::vector<Evidence> columns(head.names.size());
  std::set<std::string> missing;
  for (const std::string& word : options.missing) missing.insert(folded(word));
  bool knows_decimal = options.decimal.has_value();
  const auto is_open = [&](const Evidence& column) {
    if (column.cells() < kEnough) return true;
    if (column.is_numeric())
      return !knows_decimal && (head.delimiter != ',' || column.doubtful_comma.line > 0);
    return column.has_dates() && column.needs_order && !options.date_order &&
           column.only_day_first + column.only_month_first == 0;
  };
  auto first_open = columns.begin();  // A column that is settled stays so.
  for (CsvReader reader(path, head.delimiter); first_open != columns.end() && reader.next();
       first_open = std::find_if(first_open, columns.end(), is_open)) {
    if (reader.line() < head.data[0].line) continue;
    for (size_t c = 0; c < std::min(columns.size(), reader.cells().size()); ++c) {
      Evidence& column = columns[c];
      const std::string_view cell = reader.cells()[c];
      if (!is_open(column)) continue;
      if (column.cells() >= kEnough && std::ranges::all_of(cell, is_digit))
        continue;  // it would tell nothing new
      if (is_missing(cell) || (!missing.empty() && missing.contains(folded(cell)))) continue;
      column.add(cell, reader.line());
      knows_decimal |=
          column.cells() >= kEnough && column.is_numeric() && column.only_point + column.only_comma > 0;
    }
  }
  return columns;
}

// Where no cell decides, the mark that is there is the decimal one, unless it looks like a mark of thousands:
// a comma in a file of commas, or a mark that some numbers of the column do without.
char decimal_mark(const std::string& path, const Layout& layout, const std::vector<Evidence>& columns) {
  int64_t points = 0, commas = 0;
  for (const Evidence& column : columns) {
    points += column.is_numeric() ? column.only_point : 0;
    commas += column.is_numeric() ? column.only_comma : 0;
  }
  if (points + commas > 0) return commas > points ? ',' : '.';
  std::optional<char> mark;
  for (const size_t c : layout.numeric) {
    const Evidence& column = columns[c];
    const char seen = column.doubtful_comma.line > 0 ? ',' : '.';
    const Place& doubt = seen == ',' ? column.doubtful_comma : column.doubtful_point;
    if (doubt.line == 0) continue;
    const bool is_clear = layout.head.delimiter == ',' ? seen == '.' : column.unmarked == 0;
    require(is_clear && mark.value_or(seen) == seen, path, ':', doubt.line, ": the mark in ",
            in_quotes(doubt.cell),
            " may start the decimals or group the thousands; set data.decimal to point or comma");
    mark = seen;
  }
  return mark.value_or('.');
}

std::vector<std::string> first_cells(const TableHead& head, size_t column) {
  std::vector<std::string> cells;
  for (const Row& row : head.data) {
    if (column < row.cells.size() && starts_like_number(row.cells[column]))
      cells.push_back(row.cells[column]);
  }
  return cells;
}

std::vector<double> first_numbers(const TableHead& head, size_t column) {
  std::vector<double> numbers;
  for (const std::string& cell : first_cells(head, column)) {
    const auto point = parse_number(cell, '.');
    if (const auto number = point ? point : parse_number(cell, ',')) numbers.push_back(*number);
  }
  return numbers;
}

// Whether the numbers never turn back, and seldom repeat.
bool is_steady(const std::vector<double>& numbers) {
  int64_t rises = 0, falls = 0;
  for (size_t i = 1; i < numbers.size(); ++i) {
    rises += numbers[i] > numbers[i - 1] ? 1 : 0;
    falls += numbers[i] < numbers[i - 1] ? 1 : 0;
  }
  return numbers.size() > 1 && std::min(rises, falls) == 0 &&
         10 * std::max(rises, falls) >= 9 * (std::ssize(numbers) - 1);
}

// Times that are numbers are dates without marks, Unix times, a spreadsheet's days, or just numbers.
TimeFormat numeric_format(const TableHead& head, size_t column, int64_t rules) {
  const std::string name = folded(head.names[column]);
  const std::vector<std::string> cells = first_cells(head, column);
  const auto is_week = [](const std::string& cell) {
    return is_among(cell.substr(0, 2), {"19", "20"}) && parse_week(cell);
  };
  const auto is_no_month = [](const std::string& cell) { return cell.substr(4) > "12"; };
  if (rules > 1 && !cells.empty() && std::ranges::all_of(cells, is_week) &&
      (name.find("week") != std::string::npos || std::ranges::any_of(cells, is_no_month)))
    return {.column = column, .has_weeks = true};
  const auto is_date = [&](const std::string& cell) {
    return std::ranges::all_of(cell, is_digit) && cell.size() % 2 == 0 && parse_date(cell, DateOrder::ymd) &&
           (cell.size() == 4 ? name.starts_with("year") : is_among(cell.substr(0, 2), {"18", "19", "20"}));
  };
  if (cells.empty() || std::ranges::all_of(cells, is_date)) return {.column = column};
  const std::vector<double> numbers = first_numbers(head, column);
  const auto are_within = [&](double least, double most) {
    return std::ranges::all_of(numbers, [&](double number) { return number >= least && number < most; });
  };
  for (const double unit : {1e6, 1e3, 1.0, 1e-3}) {
    if (are_within(1e14 / unit, 1e16 / unit)) return {.column = column, .unit = unit};
  }
  const bool has_unit = name.find_first_of("([_") != std::string::npos && !name.starts_with("dat");
  if (!has_unit && are_within(2e4, 7e4)) return {.column = column, .unit = kDay, .origin = -25569 * kDay};
  return {.column = column, .unit = kSecond, .are_dates = false};
}

// Dates that repeat may have their time of day in another column.
std::optional<size_t> find_clock(const TableHead& head, const std::vector<Evidence>& columns, size_t date) {
  const auto same_date = [&](const Row& a, const Row& b) {
    return date < std::min(a.cells.size(), b.cells.size()) && a.cells[date] == b.cells[date];
  };
  if (std::ranges::adjacent_find(head.data, same_date) == head.data.end()) return {};
  for (size_t c = 0; c < columns.size(); ++c) {
    const bool has_hours =
        is_among(folded(head.names[c]), {"hour", "hr", "time"}) &&
        std::ranges::all_of(first_cells(head, c), [](auto& cell) { return parse_clock(cell).has_value(); });
    if (c != date && (2 * columns[c].clocks > columns[c].cells() || (has_hours && columns[c].is_numeric())))
      return c;
  }
  return {};
}

std::optional<size_t> place_of(const std::vector<std::string>& names, const std::string& name) {
  auto found = std::ranges::find(names, name);
  if (found == names.end()) found = std::ranges::find(names, folded(name), folded);
  if (found == names.end()) found = std::ranges::find(names, '\'' + name);  // as csv_cell writes a formula
  return found != names.end() ? std::optional<size_t>(found - names.begin()) : std::nullopt;
}

std::optional<size_t> detect_time(const Layout& layout, const std::vector<Evidence>& columns,
                                  const TableOptions& options) {
  const auto is_id = [&](size_t c) { return std::ranges::count(layout.id, c) > 0; };
  const std::optional<size_t> likely = place_of(layout.head.names, options.likely_time);
  if (likely && columns[*likely].has_dates() && !is_id(*likely)) return likely;
  for (size_t c = 0; c < columns.size(); ++c) {
    if (columns[c].has_dates() && !is_id(c)) return c;
  }
  TableHead head = layout.head;  // with the rows of its first series alone
  std::erase_if(head.data, [&first = layout.head.data[0].cells, &layout](const Row& row) {
    return std::ranges::any_of(layout.id, [&](size_t c) {
      return c < std::min(row.cells.size(), first.size()) && row.cells[c] != first[c];
    });
  });
  for (size_t c = 0; c < columns.size(); ++c) {
    if (!columns[c].is_numeric() || !names_a_time(head.names[c]) || is_id(c) ||
        std::ranges::count(layout.numeric, c) > 0)
      continue;
    // A month or a year that repeats is only a part of the time.
    const bool is_part = is_among(folded(head.names[c]), {"year", "month", "week", "day"});
    if (!is_part && (!layout.id.empty() || numeric_format(head, c, options.rules).are_dates)) return c;
    if (is_steady(first_numbers(head, c))) return c;
  }
  return {};
}

// A year, and then a month, a day, an hour, a minute and a second as far as they go, or a week or a quarter.
TimeFormat format_of_parts(const std::string& path, const TableHead& head, size_t year,
                           const std::vector<std::string>& names) {
  TimeFormat format = {.column = year};
  for (const std::string& name : std::span(names).subspan(1))
    format.parts.push_back(find_column(head.names, name, path, "data.time"));
  const std::string second = folded(names[1]);
  format.has_weeks = second.starts_with('w');
  format.has_quarters = second.starts_with('q');
  require(
      !second.starts_with('d') && (names.size() == 2 || !(format.has_weeks || format.has_quarters)),
      "data.time takes a date's parts as year, month, day, hour, minute and second, or as a year and a week "
      "or a quarter");
  return format;
}

void warn_of_parts(const std::string& path, const TableHead& head) {
  std::vector<std::string> parts;
  for (const char* part : {"year", "month", "day", "hour", "minute"}) {
    const auto name = std::ranges::find(head.names, part, folded);
    if (name == head.names.end()) break;
    parts.push_back(*name);
  }
  if (parts.size() > 1)
    warn(message(path,
                 ": the parts of a date are read as series; to read them as the time, set data.time to ",
                 parts));
}

std::optional<TimeFormat> time_format(const std::string& path, const Layout& layout,
                                      const std::vector<Evidence>& columns, const TableOptions& options) {
  const TableHead& head = layout.head;
  if (options.time.size() == 1 && folded(options.time[0]) == "none") return {};
  const std::optional<size_t> column = options.time.empty()
                                           ? detect_time(layout, columns, options)
                                           : find_column(head.names, options.time[0], path, "data.time");
  if (!column) {
    warn_of_parts(path, head);
    return {};
  }
  const Evidence& evidence = columns[*column];
  const auto is_year = [](const std::string& cell) { return cell.size() == 4; };
  if (options.time.size() > 1 && evidence.is_numeric() &&
      std::ranges::all_of(first_cells(head, *column), is_year))
    return format_of_parts(path, head, *column, options.time);
  require(options.time.size() < 3, path, ": data.time lists a date's parts, but ",
          in_quotes(head.names[*column]), " does not hold years of four digits; start with those");
  TimeFormat format =
      evidence.is_numeric() ? numeric_format(head, *column, options.rules) : TimeFormat{.column = *column};
  format.clock = options.time.size() > 1 ? find_column(head.names, options.time[1], path, "data.time")
                                         : find_clock(head, columns, *column);
  if (!evidence.needs_order) return format;
  format.order = options.date_order;
  if (format.order) return format;
  format.may_start_with_year = evidence.may_start_with_year;
  format.order = options.likely_order;
  if (evidence.only_day_first + evidence.only_month_first > 0)
    format.order = evidence.only_day_first > evidence.only_month_first ? DateOrder::dmy : DateOrder::mdy;
  require(format.order || evidence.doubtful_date.line == 0, path, ':', evidence.doubtful_date.line, ": ",
          in_quotes(evidence.doubtful_date.cell),
          " may start with the day or the month, and no other row tells; set data.date_order to dmy or mdy");
  return format;
}

// Returns which columns had no name of their own, or one that stands for a row's number.
std::vector<bool> complete_names(const std::string& path, TableHead& head, int64_t rules) {
  std::vector<bool> is_nameless;
  std::set<std::string> taken;
  for (std::string& name : head.names) {
    const std::string place = std::to_string(is_nameless.size() + 1);
    const auto numbers = [&] { return first_numbers(head, is_nameless.size()); };
    const auto breaks_count = [](double a, double b) { return b != a + 1; };
    const auto is_counter = [&](const std::vector<double>& all) {
      return all.size() > 2 && std::ranges::adjacent_find(all, breaks_count) == all.end();
    };
    is_nameless.push_back(
        name.empty() || name.starts_with("Unnamed: ") ||
        (is_among(folded(name), {"index", "id", "rownames"}) && is_steady(numbers())) ||
        (rules > 1 && is_among(folded(name), {"no", "no.", "nr", "row"}) && is_counter(numbers())));
    if (name.empty()) name = "column" + place;
    if (taken.contains(name)) {
      warn(message(path, ": two columns are called ", in_quotes(name), ", so the later is ",
                   in_quotes(name + '_' + place)));
    }
    while (!taken.insert(name).second) name += '_' + place;
  }
  return is_nameless;
}

bool names_a_series(const std::string& name) {
  const std::string text = folded(name);
  return text.ends_with("_id") || is_among(text, {"id", "series", "name", "shop", "store", "item", "product",
                                                  "sku", "site", "station", "ticker", "symbol"});
}

std::optional<Time> time_of_parts(const TimeFormat& format, const std::vector<std::string_view>& cells) {
  const std::vector<size_t>& parts = format.parts;
  if (std::ranges::max(parts) >= cells.size()) return {};
  const auto part = [&](size_t i) {  // in two digits
    const std::string text(i < parts.size() ? cells[parts[i]] : i == 1 ? "1" : "0");
    return text.size() == 1 ? '0' + text : text;
  };
  const std::string year(cells[format.column]);
  if (format.has_weeks) return parse_week(year + part(0));
  if (format.has_quarters)
    return parse_date(year + 'Q' + part(0).substr(part(0).empty() ? 0 : 1), DateOrder::ymd);
  if (part(0).empty() || part(1).empty()) return {};
  std::string clock = part(2);
  for (size_t i = 3; i < parts.size(); ++i) clock += ':' + part(i);
  return clock.empty() ? std::nullopt
                       : parse_date(year + '-' + part(0) + '-' + part(1) + ' ' + clock, DateOrder::ymd);
}

}  // namespace

std::optional<Time> TimeFormat::parse(const std::vector<std::string_view>& cells, char decimal) const {
  if (std::max(column, clock.value_or(0)) >= cells.size()) return {};
  if (!parts.empty()) return time_of_parts(*this, cells);
  std::optional<Time> time;
  if (unit == 0) {
    time = has_weeks ? parse_week(cells[column]) : parse_date(cells[column], order.value_or(DateOrder::dmy));
  } else if (const auto number = parse_number(cells[column], decimal);
             number && std::abs(*number * unit) < 1e18) {
    const int64_t grain = unit == kDay ? kSecond : 1;  // a fraction of a day is never exact
    time = Time{origin + std::llround(*number * unit / static_cast<double>(grain)) * grain};
  }
  if (!time || !clock) return time;
  const std::optional<Time> of_day = parse_clock(cells[*clock]);
  return of_day ? std::optional(Time{time->local + of_day->local, of_day->offset}) : std::nullopt;
}

size_t find_column(const std::vector<std::string>& names, const std::string& name, const std::string& path,
                   const std::string& wanted_by) {
  if (const std::optional<size_t> place = place_of(names, name)) return *place;
  constexpr size_t kMostListed = 30;
  std::string listed;
  for (size_t i = 0; i < std::min(names.size(), kMostListed); ++i)
    listed += (i > 0 ? ", " : "") + in_quotes(names[i]);
  refuse(wanted_by, " needs a column ", in_quotes(name), ", but ", path, " offers only ", listed,
         names.size() > kMostListed ? " and more" : "");
}

Layout detect_layout(const std::string& path, const TableOptions& options) {
  Layout layout = {.head = read_head(path, options.rules)};
  const std::vector<bool> is_nameless = complete_names(path, layout.head, options.rules);
  const std::vector<std::string>& names = layout.head.names;
  const std::vector<Evidence> columns = gather_evidence(path, layout.head, options);
  const auto places = [&](const std::vector<std::string>& wanted, const std::string& key) {
    std::vector<size_t> found;
    for (const std::string& name : wanted) {
      found.push_back(find_column(names, name, path, key));
      require(std::ranges::count(found, found.back()) == 1, key, " has the column ", in_quotes(name),
              " twice; keep one");
    }
    return found;
  };
  const auto has = [](const std::vector<size_t>& list, size_t c) { return std::ranges::count(list, c) > 0; };
  layout.numeric = places(options.columns, options.columns_wanted_by);
  const std::vector<size_t> future = places(options.future, "data.future");
  layout.categories = places(options.categories, "data.categories");
  if (options.has_id() && (!options.names_by_file || place_of(names, options.id[0])))
    layout.id = places(options.id, "data.id");
  layout.time = time_format(path, layout, columns, options);

  const auto is_time = [&](size_t c) {
    return layout.time && (c == layout.time->column || c == layout.time->clock || has(layout.time->parts, c));
  };
  const auto is_numeric = [&](size_t c) { return columns[c].is_numeric() || has(layout.flags, c); };
  bool has_named_numbers = false;
  for (size_t c = 0; c < names.size(); ++c) {
    if (options.rules > 1 && columns[c].has_flags()) layout.flags.push_back(c);
    has_named_numbers |= columns[c].is_numeric() && !is_nameless[c] && !is_time(c) && !has(layout.id, c);
  }
  for (size_t c = 0; c < names.size(); ++c) {
    require(!is_time(c) || !has(future, c), "data.future lists ", in_quotes(names[c]),
            ", which holds the times of ", path, "; remove it, as the model reads the calendar anyway");
    require(!has(layout.id, c) || !(is_time(c) || has(future, c) || has(layout.numeric, c)), "data.id lists ",
            in_quotes(names[c]), ", so data.time, data.columns and data.future cannot; remove it there");
    if (is_time(c) || has(layout.id, c)) continue;
    const bool is_text = columns[c].cells() > 0 && !columns[c].is_numeric();
    if (is_text && has(future, c)) layout.categories.push_back(c);
    if (options.id.empty() && options.rules > 1 && layout.time && !has(future, c) && !has(layout.flags, c) &&
        !has(layout.numeric, c) && !columns[c].has_dates() && (is_text || names_a_series(names[c])))
      layout.possible_ids.emplace_back(c, c < layout.time->column || names_a_series(names[c]));
    if (!options.columns.empty() && has(layout.numeric, c)) continue;
    const char* reason = has(future, c)                        ? nullptr
                         : !options.columns.empty()            ? "not asked for"
                         : columns[c].cells() == 0             ? "empty"
                         : !is_numeric(c)                      ? "text"
                         : is_nameless[c] && has_named_numbers ? (c == 0 ? "row names" : "no name")
                                                               : nullptr;
    if (reason == nullptr) layout.numeric.push_back(c);
    if (reason != nullptr) layout.left_out.emplace_back(names[c], reason);
  }
  require(!layout.numeric.empty(), path,
          " has no column of plain numbers to forecast; its first row of data ends with ",
          in_quotes(layout.head.data[0].cells.back()));
  layout.decimal = !options.decimal                        ? decimal_mark(path, layout, columns)
                   : options.decimal == DecimalMark::comma ? ','
                                                           : '.';
  return layout;
}

}  // namespace heed
