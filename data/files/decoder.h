#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace heed {

enum class Encoding : uint8_t { bytes, utf16_little, utf16_big };

// By the byte order mark that a file starts with.
Encoding marked_encoding(std::string_view start);

// What stands for half of a UTF-16 surrogate pair that comes alone. Each has at most 3 bytes.
struct LoneSurrogates {
  std::string high, low;
};

// Turns a file, block by block, into text whose lines end in line feeds. UTF-16 becomes UTF-8. Other bytes
// and byte order marks are left for the reader to judge.
class Decoder {
 public:
  explicit Decoder(Encoding encoding = Encoding::bytes, LoneSurrogates lone = {});

  std::string decode(std::string block);

  bool is_utf16() const { return encoding_ != Encoding::bytes; }
  bool has_met_returns() const { return has_met_returns_; }
  // The units of a character that the blocks so far have only begun.
  size_t unfinished_units() const { return (unfinished_.size() + 1) / 2; }

 private:
  std::string from_utf16(std::string block);

  Encoding encoding_;
  LoneSurrogates lone_;
  std::shared_ptr<void> converter_;  // an iconv_t
  std::string unfinished_;
  bool after_return_ = false, has_met_returns_ = false;
};

// `text` with U+FFFD for each byte that is not UTF-8.
std::string valid_utf8(std::string_view text);

inline std::string_view without_byte_order_mark(std::string_view utf8) {
  return utf8.substr(utf8.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to);

}  // namespace heed
