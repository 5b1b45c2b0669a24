// Takes the texts out of JSON Lines and JSON arrays.
#include <algorithm>
#include <filesystem>
#include <sstream>

#include "core/error.h"
#include "core/log.h"
#include "data/files/child_process.h"
#include "data/files/decoder.h"
#include "data/files/json.h"
#include "data/text/corpus.h"

namespace heed {
namespace {

using nlohmann::json;

constexpr int64_t kSearched = 1 << 12;  // bytes at a time, for a line feed
constexpr const char* kFieldAdvice =
    "; data.field names the field with the text, and null reads the file as plain text";

// Whether the text starts with the escape of a UTF-16 surrogate whose second digit is among `digits`.
bool starts_with_surrogate(std::string_view text, std::string_view digits) {
  return text.size() >= 6 && (text.starts_with("\\ud") || text.starts_with("\\uD")) &&
         digits.find(text[3]) != std::string_view::npos;
}

// Python writes NaN, Infinity and halves of surrogate pairs, which JSON lacks. They become null and U+FFFD.
std::string as_strict_json(std::string_view text) {
  constexpr std::string_view kHigh = "89abAB", kLow = "cdefCDEF";
  std::string strict;
  strict.reserve(text.size());
  const auto keep = [&](size_t bytes) {
    strict += text.substr(0, bytes);
    text.remove_prefix(std::min(bytes, text.size()));
  };
  for (bool in_string = false; !text.empty();) {
    if (!in_string && (consume(text, "NaN") || consume(text, "Infinity") || consume(text, "-Infinity"))) {
      strict += "null";
    } else if (text[0] != '\\') {
      in_string ^= text[0] == '"';
      keep(1);
    } else if (starts_with_surrogate(text, kHigh) && starts_with_surrogate(text.substr(6), kLow)) {
      keep(12);
    } else if (starts_with_surrogate(text, kHigh) || starts_with_surrogate(text, kLow)) {
      strict += "\\ufffd";
      text.remove_prefix(6);
    } else {
      keep(2);
    }
  }
  return strict;
}

// A value, or else why the text is none.
struct Parsed {
  json value;
  std::string error;
};

// The library's own place is left out: it counts from the start of the record.
Parsed not_valid(std::string_view error) {
  if (const size_t cause = error.find(" - "); cause != std::string_view::npos) error.remove_prefix(cause + 3);
  return {nullptr, message("is not valid JSON in UTF-8 (",
                           cut_short(error.substr(0, error.find("; last read")), 120), ')')};
}

Parsed parse_line(std::string_view line, bool leniently) try {
  json record = json::parse(line, nullptr, /*allow_exceptions=*/!leniently);
  return {record.is_discarded() ? json::parse(as_strict_json(line)) : std::move(record)};
} catch (const json::exception& error) {
  return not_valid(error.what());
}

bool is_labelled(const json& record, const std::string& field) {
  return record.is_object() && !record.contains(field) &&
         (record.contains("segments") || (record.contains("prompt") && record.contains("completion")));
}

std::string fault_of_labelled(const json& record) {
  const auto is_segment = [](const json& one) {
    return one.is_object() && one.value("text", json()).is_string() &&
           one.value("label", json()).is_boolean();
  };
  if (!record.contains("segments")) {
    for (const char* name : {"prompt", "completion"}) {
      if (!record.contains(name)) return message("has neither a '", name, "' nor 'segments'");
      if (!record[name].is_string()) return message("has a ", name, " that is not a string");
    }
    return "";
  }
  const json& segments = record["segments"];
  if (segments.is_array() && std::all_of(segments.begin(), segments.end(), is_segment)) return "";
  return R"(has segments that are not a list of {"text": ..., "label": true or false})";
}

// Empty for a record. `among_labelled` says what one without `field` was meant to be.
std::string fault_of(const Parsed& parsed, const std::string& field, bool among_labelled = false) {
  const json& record = parsed.value;
  if (!parsed.error.empty()) return parsed.error;
  if (!record.is_object()) return "is not a JSON object";
  if (record.contains(field)) {
    const json& text = record[field];
    if (text.is_string()) return "";
    return message("has ", text.is_null() ? "null or NaN" : text.type_name(), " under '", field,
                   "', not a string");
  }
  if (among_labelled || is_labelled(record, field)) return fault_of_labelled(record);
  std::string others;
  for (const auto& [name, value] : record.get_ref<const json::object_t&>()) {
    if (value.is_string() && others.size() < 100)
      others += message(others.empty() ? ", but has '" : ", '", cut_short(name, 40), "'");
  }
  if (record.contains("prompt") != record.contains("completion"))
    others += message("; as an example to score, it ", fault_of_labelled(record));
  return message("has no field '", field, "'", others);
}

bool is_blank(std::string_view line) { return line.find_first_not_of(" \t\r\n") == std::string::npos; }

// What follows a fault in a message. A chat needs its model's template, which only the converter can apply.
std::string advice_on(const json& record, const std::string& path) {
  const auto is_chat = [&](const char* name) { return record.value(name, json()).is_array(); };
  if (!record.is_object() || !(is_chat("messages") || is_chat("completion"))) return kFieldAdvice;
  const std::filesystem::path file = path;
  return message(". Turn its messages into segments, with the folder of your model as MODEL:\n  ",
                 converter_word(), ' ', shell_word(path), ' ',
                 shell_word((file.parent_path() / file.stem()).string() + "-segments"), " --chat MODEL");
}

void for_each_record(const MappedFile& file, int64_t begin, int64_t end, const std::string& field,
                     bool labelled, const std::function<void(const json&)>& take) {
  for (int64_t next = begin; begin < end; begin = next) {
    next = next_line(file, begin + 1);
    const std::string line = file.part(begin, next - begin);
    if (is_blank(line)) continue;
    if (const char* excess = json_excess(line)) refuse(place_in(file, begin), ": the line ", excess);
    const Parsed record = parse_line(line, /*leniently=*/true);
    if (const std::string fault = fault_of(record, field, labelled); !fault.empty())
      refuse(place_in(file, begin), ": the line ", fault, advice_on(record.value, file.path()));
    if (is_labelled(record.value, field) != labelled) {
      refuse(place_in(file, begin), ": the line has ", labelled ? "plain text" : "a prompt or segments",
             ", but the first of data.path does not; give only one kind");
    }
    take(record.value);
  }
}

// Goes through an array, or through values that follow each other, with only one of them parsed at a time.
class JsonValues {
 public:
  explicit JsonValues(std::string_view text) : in_(as_strict_json(without_byte_order_mark(text))) {}

  bool has_ended() { return (in_ >> std::ws).eof() && !in_array_; }
  int64_t line() const { return 1 + std::ranges::count(in_.view().substr(0, start_), '\n'); }

  // A string in an array comes as an object with `field`.
  Parsed next(const std::string& field) try {
    in_array_ = in_array_ || skips('[');
    (in_ >> std::ws).clear();
    start_ = in_.tellg();
    json value;
    in_ >> value;
    if (!in_array_ || (!value.is_string() && !value.is_object())) return {std::move(value)};
    in_array_ = !skips(']');
    if (in_array_ && !skips(',')) return not_valid("neither a comma nor the array's end follows it");
    return {value.is_string() ? json{{field, std::move(value)}} : std::move(value)};
  } catch (const json::exception& error) {
    return not_valid(error.what());
  }

 private:
  bool skips(char sign) { return (in_ >> std::ws).peek() == sign && in_.ignore(); }

  std::istringstream in_;
  std::streamoff start_ = 0;  // of the latest value
  bool in_array_ = false;
};

}  // namespace

bool starts_with_record_line(std::string_view text, const std::string& field, bool leniently) {
  if (leniently) text = trimmed(without_byte_order_mark(text));
  const std::string_view line = text.substr(0, text.find('\n'));
  return trimmed(without_byte_order_mark(line)).starts_with('{') && json_excess(line) == nullptr &&
         fault_of(parse_line(line, leniently), field).empty();
}

std::string fault_of_first_record(std::string_view text, const std::string& field, const std::string& path) {
  if (const char* excess = json_excess(text, /*limits_values=*/false)) return message(excess, kFieldAdvice);
  const Parsed record = JsonValues(text).next(field);
  const std::string fault = fault_of(record, field);
  return fault.empty() ? "" : fault + advice_on(record.value, path);
}

MappedFile as_json_lines(const MappedFile& file, const std::string& field) {
  JsonValues values = [&] {
    const std::string text = file.part(0, file.size());
    if (const char* excess = json_excess(text, /*limits_values=*/false)) refuse(file.path(), ' ', excess);
    return JsonValues(text);
  }();
  std::string lines;
  while (!values.has_ended()) {
    Parsed record = values.next(field);
    if (const std::string fault = fault_of(record, field); !fault.empty())
      refuse(file.path(), ':', values.line(), ": the record ", fault, advice_on(record.value, file.path()));
    if (!is_labelled(record.value, field)) record.value = json{{field, std::move(record.value[field])}};
    lines.append(record.value.dump()).push_back('\n');
  }
  return {file.path(), std::move(lines)};
}

int64_t next_line(const MappedFile& file, int64_t offset) {
  for (int64_t at = offset - 1; at < file.size(); at += kSearched) {
    if (const size_t end = file.part(at, kSearched).find('\n'); end != std::string::npos)
      return at + static_cast<int64_t>(end) + 1;
  }
  return file.size();
}

void read_records(const MappedFile& file, int64_t begin, int64_t end, const std::string& field,
                  const TakeText& take) {
  for_each_record(file, begin, end, field, false,
                  [&](const json& record) { take(record[field].get_ref<const std::string&>()); });
}

bool starts_labelled(std::string_view text, const std::string& field) {
  const std::string_view line = trimmed(without_byte_order_mark(text));
  if (starts_with_record_line(line, field)) text = line.substr(0, line.find('\n'));
  return json_excess(text, /*limits_values=*/false) == nullptr &&
         is_labelled(JsonValues(text).next(field).value, field);
}

void read_labelled_records(const MappedFile& file, int64_t begin, int64_t end, const std::string& field,
                           const std::function<void(const LabelledRecord&)>& take) {
  for_each_record(file, begin, end, field, true, [&](const json& record) {
    if (!record.contains("segments"))
      return take(
          {{{record["prompt"].get<std::string>(), false}, {record["completion"].get<std::string>(), true}},
           false});
    LabelledRecord whole = {{}, true};
    for (const json& segment : record["segments"])
      whole.segments.emplace_back(segment["text"].get<std::string>(), segment["label"].get<bool>());
    take(whole);
  });
}

std::string place_in(const MappedFile& file, int64_t offset) {
  int64_t line = 1;
  for (int64_t at = 0; at < offset; at += kSearched)
    line += std::ranges::count(file.part(at, std::min(kSearched, offset - at)), '\n');
  return message(file.path(), ':', line);
}

}  // namespace heed
