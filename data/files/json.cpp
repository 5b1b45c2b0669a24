#include "data/files/json.h"

namespace heed {

using nlohmann::json;
using nlohmann::ordered_json;

const char* json_excess(std::string_view text, bool limits_values) {
  constexpr int64_t kMaxDepth = 64, kMaxValues = 1 << 22;
  int64_t depth = 0, values = 1;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    const bool opens = c == '[' || c == '{';
    if (c == ']' || c == '}') --depth;
    if (opens && ++depth > kMaxDepth) return "is nested more than 64 deep";
    if (limits_values && (opens || c == ',') && ++values > kMaxValues)
      return "holds more than 4194304 values";
  }
  return nullptr;
}

json read_json_object(std::string_view text, const std::string& name) {
  if (const char* excess = json_excess(text)) refuse(name, ' ', excess);
  json root;
  try {
    root = json::parse(text);
  } catch (const json::exception& error) {
    refuse(name, " is not valid JSON: ", std::string_view(error.what()).substr(0, 200));
  }
  require(root.is_object(), name, " does not hold a JSON object");
  return root;
}

ordered_json stored_json(std::string_view text) {
  if (json_excess(text, /*limits_values=*/false) != nullptr) return ordered_json::value_t::discarded;
  return ordered_json::parse(text, nullptr, /*allow_exceptions=*/false);
}

void require_stored(bool condition, const std::string& fault) {
  if (!condition) throw WrongValue(fault);
}

int64_t stored_count(const ordered_json& value, const char* name, int64_t least, int64_t most) {
  const int64_t count = value.is_number_integer() ? value.get<int64_t>() : least - 1;
  require_stored(count >= least && count <= most,
                 message(name, " must be a whole number from ", least, " to ", most));
  return count;
}

}  // namespace heed
