#include "data/text/json_lines.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "data/files/json.h"

namespace heed {
namespace {

using nlohmann::json;

constexpr int64_t kBlock = 1 << 12;

std::string fault_of(const json& record, const std::string& field) {
  if (record.is_discarded()) return "is not valid JSON in UTF-8";
  if (!record.is_object()) return "is not a JSON object";
  if (record.contains(field))
    return message("has ", record[field].type_name(), " under '", field, "', not a string");
  std::string others;
  for (const auto& [name, value] : record.get_ref<const json::object_t&>()) {
    if (value.is_string() && others.size() < 100)
      others += message(others.empty() ? ", but has '" : ", '", name.substr(0, 40), "'");
  }
  return message("has no field '", field, "'", others);
}

}  // namespace

bool is_json_lines(const MappedFile& file, const std::string& field) {
  std::string name = lowercase(file.path());
  if (name.ends_with(".gz")) name.resize(name.size() - 3);
  if (!name.ends_with(".json")) return name.ends_with(".jsonl") || name.ends_with(".ndjson");
  constexpr int64_t kLongestSniffed = 1 << 24;
  const std::string line = file.part(0, std::min(next_line(file, 1), kLongestSniffed));
  if (json_excess(line) != nullptr) return false;
  const json first = json::parse(line, nullptr, /*allow_exceptions=*/false);
  return first.contains(field) && first[field].is_string();
}

int64_t next_line(const MappedFile& file, int64_t offset) {
  for (int64_t at = offset - 1; at < file.size(); at += kBlock) {
    if (const size_t end = file.part(at, kBlock).find('\n'); end != std::string::npos)
      return at + static_cast<int64_t>(end) + 1;
  }
  return file.size();
}

void read_records(const MappedFile& file, int64_t begin, int64_t end, const std::string& field,
                  const TakeText& take) {
  for (int64_t next = begin; begin < end; begin = next) {
    next = next_line(file, begin + 1);
    const std::string line = file.part(begin, next - begin);
    if (line.find_first_not_of(" \t\r\n") == std::string::npos) continue;
    if (const char* excess = json_excess(line)) refuse(place_in(file, begin), ": the line ", excess);
    const json record = json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!record.contains(field) || !record[field].is_string()) {
      refuse(place_in(file, begin), ": the line ", fault_of(record, field),
             "; data.field names the field with the text, and null reads the file as plain text");
    }
    take(record[field].get_ref<const std::string&>());
  }
}

std::string place_in(const MappedFile& file, int64_t offset) {
  int64_t line = 1;
  for (int64_t at = 0; at < offset; at += kBlock)
    line += std::ranges::count(file.part(at, std::min(kBlock, offset - at)), '\n');
  return message(file.path(), ':', line);
}

}  // namespace heed
