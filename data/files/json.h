// Writes JSON, and parses it within limits: a tree takes up to 80 times the memory of its text, and copying a
// deep one overflows the stack.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/error.h"

namespace heed {

// The limit that the text passes, or null.
const char* json_excess(std::string_view text, bool limits_values = true);

// Refuses anything else, and what passes a limit.
nlohmann::json read_json_object(std::string_view text, const std::string& name);

// Of a run's own files, which may list any number of data files. Discarded if it is not valid or too deep.
nlohmann::ordered_json stored_json(std::string_view text);

// A stored value that heed would not have written. Whoever knows the file catches it, and names that.
struct WrongValue : InputError {
  using InputError::InputError;
};
void require_stored(bool condition, const std::string& fault);
// Of a stored value that is a whole number from `least` to `most`.
int64_t stored_count(const nlohmann::ordered_json& value, const char* name, int64_t least, int64_t most);

inline constexpr int kOneLine = -1;  // as an indent

// JSON as heed writes it everywhere: ASCII, so safe on a terminal, with all digits and a final line feed.
template <class Json>
std::string json_text(const Json& value, int indent = 2) {
  return value.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

}  // namespace heed
