// Parses JSON within limits: a tree takes up to 80 times the memory of its text, and copying a deep one
// overflows the stack.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace heed {

// The limit that the text passes, or null.
const char* json_excess(std::string_view text, bool limits_values = true);

// Refuses anything else, and what passes a limit.
nlohmann::json read_json_object(std::string_view text, const std::string& name);

// Of a run's own files, which may list any number of data files. Discarded if it is not valid or too deep.
nlohmann::ordered_json stored_json(std::string_view text);

}  // namespace heed
