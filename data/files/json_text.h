#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace heed {

inline constexpr int kOneLine = -1;

// JSON as heed writes it everywhere: ASCII, so safe on a terminal, with all digits and a final line feed.
template <class Json>
std::string json_text(const Json& value, int indent = 2) {
  return value.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

}  // namespace heed
