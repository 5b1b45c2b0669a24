#include "layers/keys.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/text.h"

namespace heed::config {
namespace {

using Kind = Value::Kind;

// Always decimal, so 0100 is a hundred. Underscores may group the digits.
template <class T>
std::optional<T> parse_number(const Value& value) {
  std::string text = value.text.substr(value.text.starts_with('+') ? 1 : 0);
  std::erase(text, '_');
  return spelled_number<T>(text);
}

}  // namespace

const Value* Value::find(std::string_view name) const {
  const auto item = std::ranges::find(items, name, &Value::key);
  return item == items.end() ? nullptr : &*item;
}

std::string Value::origin() const {
  return source->has_lines ? message(source->name, ':', line) : source->name;
}

std::optional<double> Value::number() const { return parse_number<double>(*this); }

std::string Count::expected() const { return fmt::format("a whole number from {} to {}", min, max); }

std::optional<int64_t> Count::read(const Value& value) const {
  std::optional<int64_t> count = parse_number<int64_t>(value);
  constexpr double kLargestExact = 0x1p53;
  if (const std::optional<double> number = value.number();
      !count && number && std::abs(*number) <= kLargestExact && *number == std::floor(*number)) {
    count = static_cast<int64_t>(*number);
  }
  return count && *count >= min && *count <= max ? count : std::nullopt;
}

Value Count::write(uint64_t count) { return {.kind = Kind::plain, .text = std::to_string(count)}; }

std::string Number::expected() const {
  return fmt::format("a number {} {} {} {}", with_min ? "from" : "above", min,
                     with_max ? "up to" : "to below", max);
}

std::optional<double> Number::read(const Value& value) const {
  const double number = value.number().value_or(NAN) + 0.0;  // the sum turns -0 into 0
  const bool fits = (with_min ? number >= min : number > min) && (with_max ? number <= max : number < max);
  return fits ? std::optional(number) : std::nullopt;
}

Value Number::write(double number) {
  std::string text = fmt::format("{}", number);
  // YAML 1.1 readers, such as Python's, take 1e-05 for a string.
  if (const size_t at = text.find_first_of(".e"); at < text.size() && text[at] == 'e') text.insert(at, ".0");
  return {.kind = Kind::plain, .text = text};
}

std::optional<std::array<double, 2>> TwoShares::read(const Value& value) {
  const auto shares = read_list(kShare, value);
  return shares && shares->size() == 2 ? std::optional(std::array{shares->front(), shares->back()})
                                       : std::nullopt;
}

std::optional<std::vector<int64_t>> PerAxis::read(const Value& value) const {
  if (value.kind == Kind::null) return std::vector<int64_t>();
  return value.as_list().empty() ? std::nullopt : read_list(count, value);
}

Value PerAxis::write(const std::vector<int64_t>& counts) {
  return counts.size() == 1 ? Count::write(counts[0]) : write_list<Count>(counts);
}

std::optional<bool> Flag::read(const Value& value) {
  if (Word{{"true", "yes", "on", "1"}}.read(value)) return true;
  if (Word{{"false", "no", "off", "0"}}.read(value)) return false;
  return std::nullopt;
}

Value Flag::write(bool flag) { return {.kind = Kind::plain, .text = flag ? "true" : "false"}; }

std::string Word::expected() const {
  return fmt::format("{}{}", words.size() > 1 ? "one of " : "", fmt::join(words, ", "));
}

std::optional<std::string> Word::read(const Value& value) const {
  const auto word = std::ranges::find(words, lowercase(value.text), lowercase);
  return word == words.end() ? std::nullopt : std::optional(*word);
}

}  // namespace heed::config
