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
  if (value.kind != Kind::list || value.items.size() != 2) return std::nullopt;
  const std::optional<double> first = kShare.read(value.items[0]), second = kShare.read(value.items[1]);
  return first && second ? std::optional(std::array{*first, *second}) : std::nullopt;
}

Value TwoShares::write(const std::array<double, 2>& shares) {
  return {.kind = Kind::list, .items = {Number::write(shares[0]), Number::write(shares[1])}};
}

std::optional<std::vector<int64_t>> PerAxis::read(const Value& value) const {
  std::vector<int64_t> counts;
  if (value.kind == Kind::null) return counts;
  for (const Value& item : value.as_list()) {
    const std::optional<int64_t> one = count.read(item);
    if (!one) return std::nullopt;
    counts.push_back(*one);
  }
  return counts.empty() ? std::nullopt : std::optional(counts);
}

Value PerAxis::write(const std::vector<int64_t>& counts) {
  Value list{.kind = counts.empty() ? Kind::null : Kind::list};
  for (const int64_t one : counts) list.items.push_back(Count::write(one));
  return counts.size() == 1 ? list.items[0] : list;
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
