// Small things done to text in several folders, and UTF-8 a character at a time.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <functional>
#include <locale>
#include <optional>
#include <string>
#include <string_view>

namespace heed {

using TakeText = std::function<void(std::string_view)>;

// Only ASCII letters change, whatever the locale.
inline std::string lowercase(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Removes `prefix`, if the text starts with it.
inline bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

inline std::string_view trimmed(std::string_view text) {
  const auto is_space = [](char c) { return static_cast<unsigned char>(c) <= ' '; };
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

inline bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// The number that all of `text` spells in decimal, if a T can hold it.
template <class T>
std::optional<T> spelled_number(std::string_view text) {
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

// The first `most` bytes, less the start of a UTF-8 character that they would cut in two.
inline std::string_view cut_short(std::string_view text, size_t most) {
  while (most > 0 && most < text.size() && (text[most] & 0xc0) == 0x80) --most;
  return text.substr(0, most);
}

inline constexpr char32_t kReplacementCharacter = 0xFFFD;

struct Decoded {
  char32_t character;
  int bytes;
  bool valid;
};

// The standard library's conversion between UTF-8 and code points, which no locale changes.
inline const auto& utf8_codec() {
  static const auto& codec =
      std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic());
  return codec;
}

// The first character of a text that is not empty. An invalid byte gives U+FFFD and is skipped alone.
inline Decoded decode_utf8(std::string_view text) {
  const auto *begin = reinterpret_cast<const char8_t*>(text.data()), *end = begin;
  if (*begin < 0x80) return {*begin, 1, true};
  std::mbstate_t state = {};
  char32_t character = 0, *written = nullptr;
  utf8_codec().in(state, begin, begin + text.size(), end, &character, &character + 1, written);
  const bool is_surrogate = character >= 0xD800 && character < 0xE000;  // which GCC 12 lets through
  if (end == begin || is_surrogate) return {kReplacementCharacter, 1, false};
  return {character, static_cast<int>(end - begin), true};
}

inline void append_utf8(std::string& text, char32_t character) {
  if (character < 0x80) return text.push_back(static_cast<char>(character));
  std::mbstate_t state = {};
  const char32_t* read = nullptr;
  char8_t bytes[4], *end = bytes;
  utf8_codec().out(state, &character, &character + 1, read, bytes, std::end(bytes), end);
  text.append(reinterpret_cast<const char*>(bytes), end - bytes);
}

}  // namespace heed
