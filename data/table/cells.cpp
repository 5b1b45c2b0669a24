#include "data/table/cells.h"

#include <cmath>

#include "core/log.h"

namespace heed {
namespace {

std::optional<double> parse_plain(std::string_view text) {
  constexpr double kLargest = 1e100;  // sums of squares stay finite
  const std::optional<double> value = spelled_number<double>(text);
  return value && std::abs(*value) <= kLargest ? value : std::nullopt;
}

std::optional<double> parse_unsigned(std::string_view text, char decimal) {
  char plain[128];
  if (text.empty() || text.size() > sizeof plain || (!is_digit(text[0]) && text[0] != decimal)) return {};
  size_t length = 0, run = 0, groups = 0;
  for (; !text.empty(); text.remove_prefix(1)) {
    const char c = text.front();
    if (is_digit(c)) {
      plain[length++] = c;
      ++run;
    } else if (c != decimal && (c == '.' || c == ',' || c == ' ' || c == '\'')) {
      if (run > 3 || (groups++ > 0 && run != 3) || plain[0] == '0') return {};
      run = 0;
    } else {
      break;
    }
  }
  if (groups > 0 && run != 3) return {};
  for (const char c : text) plain[length++] = c == decimal ? '.' : c;
  return parse_plain({plain, length});
}

bool strip(std::string_view& text, std::initializer_list<std::string_view> signs) {
  for (const std::string_view sign : signs) {
    if (!consume(text, sign)) {
      if (!text.ends_with(sign)) continue;
      text.remove_suffix(sign.size());
    }
    text = trimmed(text);
    return true;
  }
  return false;
}

}  // namespace

std::string cell_text(std::string_view cell) {
  std::string text;
  while (!cell.empty()) {
    const Decoded next = decode_utf8(cell);
    char32_t character = next.valid ? next.character : static_cast<uint8_t>(cell[0]);
    if (character == 0x80) character = U'€';  // where Windows puts it
    if (character == 0xa0 || character == 0x2009 || character == 0x202f || character == 0xfeff)
      character = ' ';
    append_utf8(text, character);
    cell.remove_prefix(next.bytes);
  }
  return std::string(trimmed(text));
}

std::string folded(std::string_view cell) { return lowercase(cell_text(cell)); }

std::string in_quotes(std::string_view cell) {
  constexpr size_t kLongest = 60;
  return '\'' + printable(cell_text(cut_short(cell, kLongest))) + (cell.size() > kLongest ? "...'" : "'");
}

bool is_missing(std::string_view cell) {
  if (!cell.empty() && is_digit(cell[0])) return false;
  const std::string word = folded(cell);
  const bool is_spreadsheet_error = word.starts_with('#') && word.find(' ') == std::string::npos &&
                                    (word.ends_with('!') || word.ends_with('?'));
  return word.find_first_not_of("*-?.:_#") == std::string::npos || is_spreadsheet_error ||
         is_among(word, {"na", "n/a", "n.a.", "<na>", "#n/a", "#na", "#nv", "nan", "-nan", "nat", "nd",
                         "null", "none", "nil", "missing", "\\n", "–", "—"});
}

bool starts_like_number(std::string_view cell) {
  const size_t first = cell.find_first_not_of("+-.");
  return first != std::string_view::npos && is_digit(cell[first]);
}

std::optional<double> parse_flag(std::string_view cell) {
  const std::string word = lowercase(std::string(cell));
  return is_among(word, {"true", "false"}) ? std::optional<double>(word == "true") : std::nullopt;
}

std::optional<double> parse_number(std::string_view cell, char decimal) {
  if (decimal == '.') {
    if (const std::optional<double> value = parse_plain(cell)) return value;
  }
  const bool has_minus = cell.starts_with('-');
  if (const std::optional<double> value = parse_unsigned(cell.substr(has_minus ? 1 : 0), decimal))
    return has_minus ? -*value : *value;

  const std::string text = cell_text(cell);
  std::string_view rest = text;
  const bool in_brackets = rest.starts_with('(') && rest.ends_with(')');  // as accountants write a loss
  if (in_brackets) rest = rest.substr(1, rest.size() - 2);
  const auto strip_unit = [&] { return strip(rest, {"%", "$", "€", "£", "¥"}); };
  const bool had_unit = strip_unit();
  const bool is_negative = strip(rest, {"-", "−", "–"}) || in_brackets;
  if (!is_negative) consume(rest, "+");
  if (!had_unit) strip_unit();
  const std::optional<double> value = parse_unsigned(rest, decimal);
  return value && is_negative ? std::optional(-*value) : value;
}

}  // namespace heed
