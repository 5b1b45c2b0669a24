// Writes JSON, and parses it within limits: a tree takes up to 80 times the memory of its text, and copying a
// deep one overflows the stack.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace heed {

// The limit that the text passes, or null.
const char* json_excess(std::string_view text, bool limits_values = true);

// Refuses anything else, and what passes a limit.
nlohmann::json read_json_object(std::string_view text, const std::string& name);

// Of a run's own files, which may list any number of data files. Discarded if it is not valid or too deep.
nlohmann::ordered_json stored_json(std::string_view text);

inline constexpr int kOneLine = -1;  // as an indent

// JSON as heed writes it everywhere: ASCII, so safe on a terminal, with all digits and a final line feed.
template <class Json>
std::string json_text(const Json& value, int indent = 2) {
  return value.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

}  // namespace heed
