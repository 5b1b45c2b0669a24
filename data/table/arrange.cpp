// Puts each series of a table in the order of its times, and on their grid.

#include <cmath>
#include <numeric>
#include <utility>

#include "core/log.h"
#include "data/table/layout.h"

namespace heed {
namespace {

// One series while its rows are moved.
struct Moved {
  Rows& rows;
  std::vector<Time> times;
  std::vector<int64_t> places;

  void change(const auto& how) {
    how(times);
    how(places);
    for (std::vector<double>& values : rows.values) how(values);
  }

  void pick(const std::vector<size_t>& order) {
    change([&](auto& values) {
      const auto before = values;
      values.resize(order.size());
      for (size_t i = 0; i < order.size(); ++i) values[i] = before[order[i]];
    });
  }

  // Counts the steps between neighbouring rows for which `holds` is true.
  int64_t count_steps(const auto& holds) const {
    int64_t count = 0;
    for (size_t i = 1; i < times.size(); ++i)
      count += holds(times[i].instant() - times[i - 1].instant()) ? 1 : 0;
    return count;
  }
};

// Two digits make 68 the year 2068 and 69 the year 1969. Rows that go from one to the other are all of the
// 1900s.
void mend_century(std::vector<Time>& times) {
  const auto date = [](const Time& time) { return std::chrono::year_month_day(day_of(time)); };
  const auto wraps = [&](const Time& a, const Time& b) {
    constexpr int64_t kNinetyYears = 90 * 365 * kDay;
    if (a.local - b.local < kNinetyYears) return false;
    const int from = static_cast<int>(date(a).year()), to = static_cast<int>(date(b).year());
    return from <= 2068 && to >= 1969;
  };
  const auto last = std::ranges::adjacent_find(times, wraps);
  if (last == times.end()) return;
  for (Time& time : std::span(times.begin(), last + 1))
    time.local += start_of(date(time) - std::chrono::years(100)) - start_of(day_of(time));
}

class Arranger {
 public:
  Arranger(Table& table, const RowSources& sources, const TableOptions& options)
      : table_(table), sources_(sources), options_(options), fixed_(TimeStep::parse(options.frequency)) {
    const bool has_unit = !is_digit(options.frequency.back());
    require(
        !fixed_ || has_unit == table.has_dates, "data.frequency is ", options.frequency, ", but ", table.path,
        has_unit ? " has no dates; give a plain number, or auto" : " has dates; add a unit, as in 1h or 1d");
  }

  std::string run() {
    // The longest series goes first, and gives its step to those that are too short or sparse to show it.
    const size_t longest = std::ranges::max_element(table_.series, {}, &Rows::size) - table_.series.begin();
    arrange_series(longest, true);
    for (size_t s = 0; s < table_.series.size(); ++s) {
      if (s != longest) arrange_series(s, false);
    }
    const std::string& path = table_.path;
    if (is_sorted_) warn(path + ": the rows are not in the order of their times, and were sorted");
    if (repeated_)
      warn(message(path, ": a time repeats at ", repeated_.places(), "; only its last row counts"));
    if (uneven_) {
      warn(message(path, ": the times are uneven at ", uneven_.places(), "; the rows count as evenly spaced",
                   has_grid() ? "" : ". With data.frequency: auto, skipped times are gaps"));
    }
    std::string text = is_reversed_ ? ", newest first" : "";
    if (table_.has_dates) {
      text +=
          message(", every ", table_.step.text(), table_.step.slots.empty() ? "" : " but for regular breaks",
                  " from ", iso_time(table_.series[longest].times[0], ' '));
    }
    return added_ > 0 ? message(text, "\nAdded as gaps: ", added_, " absent times") : text;
  }

 private:
  bool has_grid() const { return options_.frequency != "none"; }

  // Of the step that leads to row `i`.
  std::string place(const Moved& series, size_t i) const {
    const int64_t code = std::max(series.places[i], series.places[i - 1]);
    return message("line ", code % RowSources::kLinesInFile,
                   sources_.paths.size() > 1 ? " of " + sources_.paths[code / RowSources::kLinesInFile] : "");
  }

  void arrange_series(size_t index, bool is_longest) {
    Rows& rows = table_.series[index];
    Moved series = {rows, std::exchange(rows.times, {}).all()};
    for (int64_t row = 0; row < rows.size(); ++row) series.places.push_back(sources_.places[index][row]);
    order(series);
    if (has_grid()) drop_repeats(series);

    TimeStep& step = rows.step;
    step = fixed_.value_or(TimeStep::of(series.times, table_.has_dates));
    if (!is_longest &&
        (step.months > 0 ? step.months != table_.step.months : step.length != table_.step.length))
      step = {.length = table_.step.length, .months = table_.step.months};
    step.set_day(series.times);
    if (!fixed_ && table_.has_dates && options_.rules > 1)
      step.learn_slots(series.times, is_longest ? options_.likely_step : table_.step);
    if (is_longest) table_.step = step;
    walk(series);
  }

  void order(Moved& series) {
    const auto goes_back = [](int64_t step) { return step < 0; };
    if (series.count_steps(goes_back) > series.count_steps([](int64_t step) { return step > 0; })) {
      is_reversed_ = true;
      series.change([](auto& values) { std::ranges::reverse(values); });
    }
    if (table_.has_dates && options_.rules > 1) mend_century(series.times);

    // The end of daylight saving steps back once, by less than an hour, and those rows are in order.
    const int64_t saving_ends =
        series.count_steps([](int64_t step) { return step <= -kHour / 2 && step > -kHour; });
    const int64_t steps_back = series.count_steps(goes_back);
    const bool is_disordered = steps_back > (table_.has_dates ? saving_ends : 0);
    require(
        !is_disordered || !sources_.may_start_with_year, table_.path, ": the dates in ",
        in_quotes(table_.time_name),
        " are out of order if their last two digits are the year; set data.date_order to ymd, dmy or mdy");
    is_sorted_ |= is_disordered;
    if (is_disordered || (has_grid() && steps_back > 0)) {
      std::vector<size_t> sorted(series.times.size());
      std::iota(sorted.begin(), sorted.end(), 0);
      std::ranges::stable_sort(sorted, {}, [&](size_t row) { return series.times[row].instant(); });
      series.pick(sorted);
    }

    const int64_t repeats = series.count_steps([](int64_t step) { return step == 0; }),
                  rows = series.rows.size();
    const bool may_be_several =
        options_.id.empty() && options_.rules > 1 && repeats >= 5 && 50 * repeats >= rows;
    if (!may_be_several && (repeats < 3 || 4 * repeats < rows)) return;
    refuse(table_.path, ": ", repeats, " of ", rows, " rows",
           options_.has_id() ? " of the series " + in_quotes(series.rows.id) : "", " repeat a time in ",
           in_quotes(table_.time_name),
           ". Name the columns that tell the series apart in data.id, or set data.time to another column or "
           "to none",
           4 * repeats < rows ? ". If it is one series, set data.id to none" : "");
  }

  void drop_repeats(Moved& series) {
    std::vector<size_t> kept;
    for (size_t i = 0; i < series.times.size(); ++i) {
      if (i + 1 < series.times.size() && series.times[i].instant() == series.times[i + 1].instant()) {
        repeated_.add(place(series, i + 1));
      } else {
        kept.push_back(i);
      }
    }
    if (kept.size() < series.times.size()) series.pick(kept);
  }

  // Stores the times, with the absent ones if there is a grid.
  void walk(Moved& series) {
    Rows& rows = series.rows;
    const int64_t given = rows.size(), most = 20 * given + 10'000;
    RunLengthList new_rows;
    for (int64_t i = 0; i < given; ++i) {
      int late = i > 0 ? rows.step.lateness(series.times[i - 1], series.times[i]) : 0;
      for (; has_grid() && late > 0; late = rows.step.lateness(rows.times.back(), series.times[i])) {
        rows.times.push_back(rows.step.after(rows.times.back()));
        require(rows.times.size() < most, table_.path, ": the times up to ", place(series, i),
                " leave over 20 gaps for each row; correct them, or set data.frequency to a longer step or "
                "to none");
      }
      if (late < 0 && fixed_) {
        refuse(table_.path, ": the time at ", place(series, i), " is off the grid of data.frequency ",
               options_.frequency,
               ". heed does not merge rows; resample the table, or set a shorter step or auto");
      }
      if (late != 0)
        uneven_.add(place(series, i), late < 0 ? " (a time repeats or comes early)" : " (a time is skipped)");
      new_rows.push_back(rows.times.size());
      rows.times.push_back(series.times[i]);
    }
    if (rows.times.size() == given) return;
    added_ += rows.times.size() - given;
    for (std::vector<double>& values : rows.values) {
      const std::vector<double> dense = std::exchange(values, std::vector<double>(rows.times.size(), NAN));
      for (int64_t i = 0; i < given; ++i) values[new_rows[i]] = dense[i];
    }
  }

  Table& table_;
  const RowSources& sources_;
  const TableOptions& options_;
  std::optional<TimeStep> fixed_;
  Tally repeated_, uneven_;
  bool is_reversed_ = false, is_sorted_ = false;
  int64_t added_ = 0;
};

}  // namespace

std::string arrange(Table& table, const RowSources& sources, const TableOptions& options) {
  return Arranger(table, sources, options).run();
}

}  // namespace heed
