// A series' times: how they are stored, and the rule that leads from one to the next.
#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "data/table/cells.h"

namespace heed {

inline std::chrono::sys_days day_of(const Time& time) {
  return floor<std::chrono::days>(
      std::chrono::sys_time<std::chrono::microseconds>(std::chrono::microseconds(time.local)));
}
inline int64_t start_of(std::chrono::sys_days day) { return day.time_since_epoch().count() * kDay; }

// A list of whole numbers in which an evenly spaced stretch takes constant memory.
class RunLengthList {
 public:
  void push_back(int64_t value);
  int64_t operator[](int64_t index) const;
  int64_t size() const { return size_; }

 private:
  struct Run {
    int64_t index, first, step;
  };
  std::vector<Run> runs_;
  int64_t size_ = 0;
};

class Times {
 public:
  void push_back(const Time& time);
  Time operator[](int64_t row) const;
  Time back() const { return (*this)[size() - 1]; }
  std::vector<Time> all() const;
  int64_t size() const { return local_.size(); }
  bool empty() const { return size() == 0; }

 private:
  RunLengthList local_, offsets_;
};

// What leads from one row's time to the next.
struct TimeStep {
  enum class Cycle : uint8_t { day, week, month };

  int64_t length = 0;  // the usual distance
  int months = 0;      // if set, it goes by the calendar,
  unsigned day = 0;    // to this day of the month or else to its last
  bool skips_weekends = false;
  // If set, rows come only at these times after the start of each cycle, as with opening hours.
  std::vector<int64_t> slots;
  Cycle cycle = Cycle::week;

  // These three take times that ascend. `of` infers the step from the newest 1,000.
  static TimeStep of(std::span<const Time> times, bool are_dates);
  void set_day(std::span<const Time> times);
  // Takes slots if some reproduce more of the dates than the step alone does, and not by chance.
  // Those of `likely` need only do as well, as a short series cannot show its own.
  void learn_slots(std::span<const Time> times, const TimeStep& likely);
  // From text such as 30min, or a plain number for times that are not dates.
  static std::optional<TimeStep> parse(const std::string& text);

  Time after(Time time) const;
  // 0 if `next` is about when the row after `time` is due, 1 if it is later, and -1 if it is earlier.
  int lateness(const Time& time, const Time& next) const;
  int64_t season() const;    // of dates: the rows of a day, or else of a week, or else of a year
  std::string text() const;  // of dates: "15 min"
};

}  // namespace heed
