#include "data/table/timeline.h"

#include <cmath>
#include <map>

#include "core/error.h"

namespace heed {
namespace {

namespace chrono = std::chrono;
using Cycle = TimeStep::Cycle;

constexpr int64_t kNoOffset = INT16_MIN;
constexpr double kDaysInMonth = 30.437;

bool is_weekend(const Time& time) { return chrono::weekday(day_of(time)).iso_encoding() > 5; }

// The first day of the cycle that holds a time, and the count of its days.
std::pair<chrono::sys_days, int64_t> cycle_around(const Time& time, Cycle cycle) {
  const chrono::sys_days day = day_of(time);
  if (cycle == Cycle::day) return {day, 1};
  if (cycle == Cycle::week) return {day - (chrono::weekday(day) - chrono::Monday), 7};
  const chrono::year_month_day date = day;
  const chrono::year_month month = date.year() / date.month();
  return {month / 1, static_cast<unsigned>((month / chrono::last).day())};
}

// A month's last day counts as its 31st.
int64_t slot_of(const Time& time, Cycle cycle) {
  const auto [first, days] = cycle_around(time, cycle);
  const int64_t slot = time.local - start_of(first);
  return cycle == Cycle::month && slot / kDay == days - 1 ? slot + (31 - days) * kDay : slot;
}

// The slots that are usually filled, unless gaps at random could have left the others empty.
std::vector<int64_t> usual_slots(std::span<const Time> times, Cycle cycle) {
  const double days = cycle == Cycle::day ? 1 : cycle == Cycle::week ? 7 : kDaysInMonth;
  const double cycles = static_cast<double>(times.back().local - times.front().local) / kDay / days;
  if (cycles < 2) return {};
  std::vector<int64_t> all, slots;
  for (const Time& time : times) all.push_back(slot_of(time, cycle));
  std::ranges::sort(all);
  double filled = 0;
  for (auto first = all.begin(), end = first; first != all.end(); first = end) {
    end = std::upper_bound(first, all.end(), *first);
    if (const auto count = static_cast<double>(end - first); 5 * count > cycles) {
      slots.push_back(*first);
      filled += count;
    }
  }
  const auto count = static_cast<double>(slots.size());
  const double empty_share = std::max(0.0, 1 - filled / (count * cycles));
  return count * std::pow(empty_share, std::floor(cycles)) < 0.05 ? slots : std::vector<int64_t>();
}

}  // namespace

void RunLengthList::push_back(int64_t value) {
  if (!runs_.empty() && size_ == runs_.back().index + 1) {
    runs_.back().step = value - runs_.back().first;
  } else if (runs_.empty() ||
             value != runs_.back().first + runs_.back().step * (size_ - runs_.back().index)) {
    runs_.push_back({size_, value, 0});
  }
  ++size_;
}

int64_t RunLengthList::operator[](int64_t index) const {
  const Run& run = std::ranges::upper_bound(runs_, index, {}, &Run::index)[-1];
  return run.first + run.step * (index - run.index);
}

void Times::push_back(const Time& time) {
  local_.push_back(time.local);
  offsets_.push_back(time.offset.value_or(kNoOffset));
}

Time Times::operator[](int64_t row) const {
  const int64_t offset = offsets_[row];
  return offset == kNoOffset ? Time{local_[row]} : Time{local_[row], static_cast<int16_t>(offset)};
}

std::vector<Time> Times::all() const {
  std::vector<Time> times(size());
  for (int64_t row = 0; row < size(); ++row) times[row] = (*this)[row];
  return times;
}

TimeStep TimeStep::of(std::span<const Time> times, bool are_dates) {
  times = times.last(std::min<size_t>(times.size(), 1000));
  std::vector<int64_t> distances;
  for (size_t i = 1; i < times.size(); ++i) {
    if (times[i].local > times[i - 1].local) distances.push_back(times[i].local - times[i - 1].local);
  }
  if (distances.empty()) return {};
  std::ranges::sort(distances);
  TimeStep step = {.length = distances[(distances.size() - 1) / 2]};
  if (!are_dates) return step;
  step.skips_weekends = step.length == kDay && times.size() > 5 && std::ranges::none_of(times, is_weekend);

  const double days = static_cast<double>(step.length) / kDay, months = std::round(days / kDaysInMonth);
  const bool is_fixed =
      std::ranges::count(distances, step.length) >= std::max<int64_t>(8, std::ssize(distances) * 9 / 10);
  if (months == 0 || std::abs(days - months * kDaysInMonth) > 3 || is_fixed) return step;
  step.months = static_cast<int>(months);
  step.set_day(times);
  return step;
}

void TimeStep::set_day(std::span<const Time> times) {
  if (months == 0) return;
  times = times.last(std::min<size_t>(times.size(), 1000));
  const auto day_of_month = [](const Time& time) {
    return static_cast<unsigned>(chrono::year_month_day(day_of(time)).day());
  };
  const auto [earliest, latest] = std::ranges::minmax(times, {}, day_of_month);
  day = day_of_month(day_of_month(latest) >= 28 ? latest : earliest);
}

void TimeStep::learn_slots(std::span<const Time> times, const TimeStep& likely) {
  const auto misses = [&](const TimeStep& step) {
    int64_t count = 0;
    for (size_t i = 1; i < times.size(); ++i)
      count += step.after(times[i - 1]).local != times[i].local ? 1 : 0;
    return count;
  };
  if (months > 0) return;
  int64_t fewest = misses(*this);
  if (!likely.slots.empty() && misses(likely) <= fewest)
    std::tie(*this, fewest) = std::pair(likely, misses(likely));
  for (const Cycle each : {Cycle::day, Cycle::week, Cycle::month}) {
    if (fewest == 0 || (each == Cycle::month) != (length > 7 * kDay)) continue;
    TimeStep tried = {.length = length, .skips_weekends = skips_weekends, .cycle = each};
    tried.slots = usual_slots(times, each);
    if (const int64_t count = misses(tried); !tried.slots.empty() && count < fewest)
      std::tie(*this, fewest) = std::pair(tried, count);
  }
}

std::optional<TimeStep> TimeStep::parse(const std::string& text) {
  static const std::map<std::string, TimeStep> units = {
      {"", {kSecond}},       {"ms", {1000}},         {"s", {kSecond}},  {"min", {kMinute}},
      {"h", {kHour}},        {"d", {kDay}},          {"w", {7 * kDay}}, {"mo", {30 * kDay, 1}},
      {"q", {91 * kDay, 3}}, {"y", {365 * kDay, 12}}};
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const auto unit = units.find(folded(text.substr(digits)));
  const double count = spelled_number<double>(text.substr(0, digits)).value_or(0);
  if (unit == units.end()) return {};
  const double length = count * static_cast<double>(unit->second.length),
               months = count * unit->second.months;
  if (length < 1 || length > 1e17 || months != std::floor(months)) return {};
  return TimeStep{std::llround(length), static_cast<int>(months)};
}

Time TimeStep::after(Time time) const {
  require(time.local < INT64_MAX / 2,
          "the times run past the largest that heed can count; lower data.horizon");
  if (!slots.empty()) {
    const auto next = std::ranges::upper_bound(slots, slot_of(time, cycle));
    const auto [own_first, own_days] = cycle_around(time, cycle);
    const auto [first, days] =
        cycle_around({start_of(own_first) + (next == slots.end() ? own_days * kDay : 0)}, cycle);
    const int64_t slot = next == slots.end() ? slots.front() : *next;
    time.local = start_of(first) + std::min(slot / kDay, days - 1) * kDay + slot % kDay;
    return time;
  }
  if (months == 0) {
    time.local += length;
    while (skips_weekends && is_weekend(time)) time.local += kDay;
    return time;
  }
  const chrono::year_month_day date = day_of(time);
  const chrono::year_month month = date.year() / date.month() + chrono::months(months);
  time.local += start_of(month / std::min(chrono::day(day), (month / chrono::last).day())) - start_of(date);
  return time;
}

int TimeStep::lateness(const Time& time, const Time& next) const {
  const int64_t late = next.instant() - after(time).instant();
  return 2 * std::abs(late) <= length ? 0 : late < 0 ? -1 : 1;
}

int64_t TimeStep::season() const {
  if (months > 0) return std::max(1, 12 / months);
  if (slots.empty()) {
    if (skips_weekends) return 5;
    if (length == 7 * kDay) return 52;
    const int64_t span = length < kDay ? kDay : 7 * kDay;
    return length > 0 && span % length == 0 ? span / length : 1;
  }
  if (cycle == Cycle::month) return 12 * std::ssize(slots);
  if (length >= kDay) return std::ssize(slots);
  return std::ranges::count(slots, slots.front() / kDay, [](int64_t slot) { return slot / kDay; });
}

std::string TimeStep::text() const {
  if (months > 0) return message(months, months == 1 ? " month" : " months");
  if (skips_weekends) return "1 weekday";
  if (length % kDay == 0) return message(length / kDay, length == kDay ? " day" : " days");
  if (length % kHour == 0) return message(length / kHour, " h");
  if (length % kMinute == 0) return message(length / kMinute, " min");
  return message(static_cast<double>(length) / kSecond, " s");
}

}  // namespace heed
