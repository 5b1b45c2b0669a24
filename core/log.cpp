#include "core/log.h"

#include <cstdio>
#include <mutex>
#include <utility>

#include "core/text.h"

namespace heed {
namespace {

std::mutex message_mutex;
std::function<void()> before_message;
bool is_muted = false;

bool is_control(char32_t character) {
  return (character < 0x20 && character != '\n' && character != '\t') ||
         (character >= 0x7F && character < 0xA0);
}

}  // namespace

void note(std::string_view text) {
  const std::string line = printable(text) + '\n';
  const std::scoped_lock lock(message_mutex);
  if (is_muted) return;
  if (before_message) before_message();
  std::fputs(line.c_str(), stderr);
}

void warn(std::string_view text) { note(std::string("warning: ").append(text)); }

void mute_messages(bool muted) {
  const std::scoped_lock lock(message_mutex);
  is_muted = muted;
}

void set_before_message(std::function<void()> hook) {
  const std::scoped_lock lock(message_mutex);
  before_message = std::move(hook);
}

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    const Decoded next = decode_utf8(text);
    for (const char byte : text.substr(0, next.bytes)) {
      if (next.valid && !is_control(next.character)) {
        result += byte;
      } else {
        result += {'\\', 'x', kDigits[static_cast<uint8_t>(byte) >> 4], kDigits[byte & 15]};
      }
    }
    text.remove_prefix(next.bytes);
  }
  return result;
}

std::string shell_word(std::string_view text) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=./:,@%";
  if (!text.empty() && text.find_first_not_of(kPlain) == std::string_view::npos) return std::string(text);
  // Only within $'...' does a shell read the escapes that printable() writes.
  const bool escapes = printable(text) != text;
  std::string word = escapes ? "$'" : "'";
  for (const char c : text) {
    if (c == '\'' && !escapes) word += "'\\'";
    if ((c == '\'' || c == '\\') && escapes) word += '\\';
    word += c;
  }
  return printable(word) + '\'';
}

}  // namespace heed
