// Messages for the user, on standard error. Any thread may write one.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "core/error.h"

namespace heed {

void note(std::string_view text);
void warn(std::string_view text);  // after "warning: "
void mute_messages(bool muted);    // for a process whose messages another one writes too

// Runs before each message, under the messages' lock: a progress bar clears its line. Null removes it.
void set_before_message(std::function<void()> hook);

// `text` as valid UTF-8 that cannot steer a terminal. Line feeds and tabs stay; other control characters,
// and bytes that are not UTF-8, are spelled like \x1b.
std::string printable(std::string_view text);

// `text` as one word of a command that the user can paste into a shell.
std::string shell_word(std::string_view text);

// Counts the places that deserve one warning, so that a million files give one line.
class Tally {
 public:
  template <class... Parts>
  void add(const Parts&... place) {
    if (count_++ == 0) first_ = message(place...);
  }
  explicit operator bool() const { return count_ > 0; }
  std::string places() const { return count_ > 1 ? message(first_, " and ", count_ - 1, " more") : first_; }

 private:
  int64_t count_ = 0;
  std::string first_;
};

}  // namespace heed
