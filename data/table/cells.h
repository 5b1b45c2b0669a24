// What the text of one cell means: a gap, a number or a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/text.h"

namespace heed {

// As UTF-8, with plain spaces. Bytes that are not UTF-8 are taken for Latin-1.
std::string cell_text(std::string_view cell);
// That in lower case, for comparing.
std::string folded(std::string_view cell);
// That in quotes and cut short, for a message.
std::string in_quotes(std::string_view cell);

// Empty, or one of the usual ways to say that there is no value.
bool is_missing(std::string_view cell);
// A number or a date, or something that is probably a damaged one.
bool starts_like_number(std::string_view cell);

// A finite number with this decimal mark. It may have grouped thousands, and a currency or percent sign.
std::optional<double> parse_number(std::string_view cell, char decimal);
// 1 for true and 0 for false, in any case.
std::optional<double> parse_flag(std::string_view cell);

inline constexpr int64_t kSecond = 1'000'000, kMinute = 60 * kSecond, kHour = 60 * kMinute, kDay = 24 * kHour;

struct Time {
  int64_t local = 0;  // microseconds since 1970 on the wall clock; a plain number counts as seconds
  std::optional<int16_t> offset;  // minutes east of UTC

  int64_t instant() const { return local - offset.value_or(0) * kMinute; }
  bool operator==(const Time&) const = default;
};

// How to read a date such as 01/02/03.
enum class DateOrder : uint8_t { dmy, mdy, ymd };

// A date in any usual spelling, with or without a time of day.
std::optional<Time> parse_date(std::string_view cell, DateOrder order);
std::optional<Time> parse_clock(std::string_view cell);
// The Monday of an ISO week that is written as 202252, and back.
std::optional<Time> parse_week(std::string_view cell);
std::string week_text(const Time& time);

// ISO 8601, with `separator` before the time of day, or without that if it is 0.
std::string iso_time(const Time& time, char separator = 'T');

}  // namespace heed
