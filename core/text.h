// Small things done to text in several folders.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace heed {

// Only ASCII letters change, whatever the locale.
inline std::string lowercase(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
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

// The first character of a text that is not empty. An invalid byte gives U+FFFD and is skipped alone.
inline Decoded decode_utf8(std::string_view text) {
  constexpr Decoded kInvalid = {kReplacementCharacter, 1, false};
  constexpr char32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1, true};
  const int bytes = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC0 || lead >= 0xF8 || std::ssize(text) < bytes) return kInvalid;
  char32_t character = lead & (0x7FU >> bytes);
  for (int i = 1; i < bytes; ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    if ((byte & 0xC0U) != 0x80) return kInvalid;
    character = character << 6 | (byte & 0x3FU);
  }
  const bool is_surrogate = character >= 0xD800 && character < 0xE000;
  if (character < kSmallest[bytes] || character > 0x10FFFF || is_surrogate) return kInvalid;
  return {character, bytes, true};
}

inline void append_utf8(std::string& text, char32_t character) {
  constexpr uint8_t kLead[] = {0, 0xC0, 0xE0, 0xF0};
  const int trailing = character < 0x80 ? 0 : character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  text += static_cast<char>(kLead[trailing] | character >> (6 * trailing));
  for (int i = trailing - 1; i >= 0; --i) text += static_cast<char>(0x80U | (character >> (6 * i) & 0x3FU));
}

}  // namespace heed
