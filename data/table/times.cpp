#include "data/table/cells.h"

#include <array>
#include <cctype>
#include <chrono>
#include <cmath>
#include <cstdio>

#include "data/table/timeline.h"

namespace heed {
namespace {

namespace chrono = std::chrono;

struct Digits {
  int64_t value = 0;
  int count = 0;
  bool is_month = false;  // it was spelled as one
};

Digits take_digits(std::string_view& text, int most) {
  Digits digits;
  for (; digits.count < most && !text.empty() && is_digit(text[0]); ++digits.count, text.remove_prefix(1))
    digits.value = digits.value * 10 + (text[0] - '0');
  return digits;
}

std::string take_word(std::string_view& text) {
  std::string word;
  for (; !text.empty() && std::isalpha(static_cast<unsigned char>(text[0])) != 0; text.remove_prefix(1))
    word += static_cast<char>(std::tolower(text[0]));
  return word;
}

void skip(std::string_view& text, std::string_view characters) {
  while (!text.empty() && (characters.find(text[0]) != std::string_view::npos || (text[0] & 0x80) != 0))
    text.remove_prefix(1);
}

// From 1, or 0 if the word abbreviates none of the names.
int number_among(const std::string& word, std::initializer_list<std::string_view> names) {
  const auto* name =
      std::ranges::find_if(names, [&](std::string_view full) { return full.starts_with(word); });
  return word.size() < 3 || name == names.end() ? 0 : static_cast<int>(name - names.begin()) + 1;
}

// Takes up to three numbers or months from the start of a date. Returns their count, or 0 at a foreign word.
int take_date_parts(std::string_view& text, std::array<Digits, 3>& parts) {
  if (std::min(text.find_first_not_of("0123456789"), text.size()) >= 6) {  // 20240131
    parts = {take_digits(text, 4), take_digits(text, 2), take_digits(text, 2)};
    return parts[2].count == 2 ? 3 : 2;
  }
  int count = 0;
  for (; count < 3 && !text.empty(); skip(text, " -/.,")) {
    if (is_digit(text[0])) {
      parts[count++] = take_digits(text, 5);
      continue;
    }
    const std::string word = take_word(text);
    if (const int month = number_among(word, {"january", "february", "march", "april", "may", "june", "july",
                                              "august", "september", "october", "november", "december"})) {
      parts[count++] = {.value = month, .is_month = true};
    } else if (word == "q") {
      parts[count++] = {.value = 3 * take_digits(text, 1).value - 2, .is_month = true};
    } else if (!is_among(word, {"m", "st", "nd", "rd", "th"}) &&
               number_among(word, {"monday", "tuesday", "wednesday", "thursday", "friday", "saturday",
                                   "sunday"}) == 0) {
      return 0;
    }
  }
  return count;
}

}  // namespace

std::optional<Time> parse_clock(std::string_view cell) {
  // Without marks, 930 and 0930 are both half past nine.
  const size_t run = std::min(cell.find_first_not_of("0123456789"), cell.size());
  Digits hour = take_digits(cell, run % 2 == 1 ? 1 : 2);
  const auto take_sixtieths = [&] {
    const bool has_mark = consume(cell, ":") || consume(cell, ".");
    const Digits digits = take_digits(cell, 2);
    return digits.count == 2 || (digits.count == 0 && !has_mark) ? digits.value : 99;
  };
  const int64_t minute = take_sixtieths(), second = take_sixtieths();
  int64_t fraction = 0;
  if (consume(cell, ".") || consume(cell, ",")) {
    const Digits digits = take_digits(cell, 6);
    fraction = digits.value * std::llround(std::pow(10, 6 - digits.count));
    take_digits(cell, 6);
  }
  skip(cell, " ");
  std::string word = take_word(cell);
  if (word == "am" || word == "pm") {
    if (hour.value > 12) return {};
    hour.value = hour.value % 12 + (word == "pm" ? 12 : 0);
    skip(cell, " ");
    word = take_word(cell);
  }
  Time time = {hour.value * kHour + minute * kMinute + second * kSecond + fraction};
  if (is_among(word, {"z", "utc", "gmt"})) {
    time.offset = 0;
  } else if (!word.empty() &&
             (word.size() > 4 || !word.ends_with('t'))) {  // CET and its like are passed over
    return {};
  }
  if (const bool is_west = consume(cell, "-"); is_west || consume(cell, "+")) {
    const int64_t hours = take_digits(cell, 2).value, minutes = take_sixtieths();
    if (hours > 14 || minutes > 59) return {};
    time.offset = static_cast<int16_t>((is_west ? -1 : 1) * (60 * hours + minutes));
  }
  if (hour.count == 0 || minute > 59 || second > 60 || time.local > kDay || !cell.empty()) return {};
  return time;
}

std::optional<Time> parse_date(std::string_view cell, DateOrder order) {
  const bool has_dash = cell.find('-') != std::string_view::npos;
  std::array<Digits, 3> parts;
  const int count = take_date_parts(cell, parts);
  auto [year, month, day] = parts;
  if (count == 0) return {};
  if (count < 3) {
    if (year.count != 4) std::swap(year, month);
    if (year.count != 4 && !(month.is_month && has_dash)) return {};  // Jan-24 is how Excel shows a month
    if (count == 1) month = {.value = 1, .count = 1};
    day = {.value = 1, .count = 1};
  } else if (year.count != 4) {
    if (parts[0].is_month || parts[1].is_month) order = parts[0].is_month ? DateOrder::mdy : DateOrder::dmy;
    if (order != DateOrder::ymd) std::swap(year, day);
    if (order == DateOrder::mdy) std::swap(month, day);
  }
  if ((year.count != 2 && year.count != 4) || month.count > 2 || month.value < 1 || day.count > 2 ||
      day.is_month)
    return {};
  if (year.count == 2) year.value += year.value < 69 ? 2000 : 1900;  // as POSIX has it
  const chrono::year_month_day date = chrono::year(static_cast<int>(year.value)) /
                                      static_cast<int>(month.value) / static_cast<int>(day.value);
  skip(cell, " Tt_");
  std::optional<Time> time = cell.empty() ? Time{} : parse_clock(cell);
  if (!date.ok() || !time) return {};
  time->local += start_of(date);
  return time;
}

std::optional<Time> parse_week(std::string_view cell) {
  const Digits year = take_digits(cell, 4), week = take_digits(cell, 2);
  if (week.count != 2 || week.value > 53 || !cell.empty()) return {};
  const chrono::sys_days in_first_week = chrono::year(static_cast<int>(year.value)) / 1 / 4;
  return Time{start_of(in_first_week - (chrono::weekday(in_first_week) - chrono::Monday)) +
              (week.value - 1) * 7 * kDay};
}

std::string week_text(const Time& time) {
  const chrono::sys_days thursday = day_of(time) + chrono::days(3);
  const chrono::year year = chrono::year_month_day(thursday).year();
  return std::to_string(100 * static_cast<int>(year) +
                        (thursday - chrono::sys_days(year / 1 / 1)).count() / 7 + 1);
}

std::string iso_time(const Time& time, char separator) {
  const auto printed = [](const char* format, auto... numbers) {
    char text[64];
    return std::string(text, std::snprintf(text, sizeof text, format, static_cast<int>(numbers)...));
  };
  const chrono::year_month_day date = day_of(time);
  const int64_t clock = time.local - start_of(date);
  std::string text = printed("%04d-%02d-%02d", date.year(), static_cast<unsigned>(date.month()),
                             static_cast<unsigned>(date.day()));
  if (separator == 0) return text;
  text += printed("%c%02d:%02d:%02d", separator, clock / kHour, clock / kMinute % 60, clock / kSecond % 60);
  if (clock % kSecond != 0) text += printed(".%06d", clock % kSecond);
  if (!time.offset) return text;
  const int minutes = std::abs(*time.offset);
  return text + printed("%c%02d:%02d", *time.offset < 0 ? '-' : '+', minutes / 60, minutes % 60);
}

}  // namespace heed
