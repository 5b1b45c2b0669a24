#include "data/text/characters.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/text.h"

namespace heed {
namespace {

constexpr int64_t kBlock = 1 << 16;
constexpr int64_t kLongestCharacter = 4;  // bytes
constexpr char32_t kByteOrderMark = 0xFEFF;

Decoded decode_utf16(std::string_view text, bool big_endian) {
  const auto unit = [&](size_t i) -> char32_t {
    return static_cast<uint8_t>(text[2 * i + (big_endian ? 0 : 1)]) << 8 |
           static_cast<uint8_t>(text[2 * i + (big_endian ? 1 : 0)]);
  };
  if (text.size() < 2) return {kReplacementCharacter, 1, false};
  if (unit(0) < 0xD800 || unit(0) >= 0xE000) return {unit(0), 2, true};
  if (unit(0) >= 0xDC00 || text.size() < 4 || unit(1) < 0xDC00 || unit(1) >= 0xE000) {
    return {kReplacementCharacter, 2, false};
  }
  return {0x10000 + ((unit(0) - 0xD800) << 10) + (unit(1) - 0xDC00), 4, true};
}

struct Changes {
  Tally invalid, line_ends;
};

void read_file(const MappedFile& file, const std::function<void(std::u32string_view)>& take,
               Changes& changes) {
  const std::string start = file.part(0, kBlock);
  const bool utf16 = is_utf16(start);
  const bool big_endian = start.starts_with('\xfe');
  int64_t line = 1;
  bool has_returns = false;
  char32_t previous = 0;
  std::u32string characters;
  for (int64_t offset = 0; offset < file.size();) {
    // The extra bytes complete a character that starts in this block.
    const std::string block = file.part(offset, kBlock + kLongestCharacter);
    int64_t used = 0;
    characters.clear();
    while (used < std::min(kBlock, std::ssize(block))) {
      const std::string_view rest = std::string_view(block).substr(used);
      const auto [character, bytes, valid] = utf16 ? decode_utf16(rest, big_endian) : decode_utf8(rest);
      used += bytes;
      if (!valid) changes.invalid.add(file.path(), ':', line);
      has_returns |= character == '\r';
      const bool ends_return = std::exchange(previous, character) == '\r' && character == '\n';
      if (ends_return || character == kByteOrderMark) continue;
      characters += character == '\r' ? U'\n' : character;
      if (characters.back() == '\n') ++line;
    }
    take(characters);
    offset += used;
  }
  if (has_returns) changes.line_ends.add(file.path());
}

}  // namespace

// Real UTF-16 has a zero byte in each space and line end. UTF-32 has the same mark, then two zeros.
bool is_utf16(std::string_view start) {
  using namespace std::string_view_literals;
  return (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) &&
         start.find('\0') != std::string_view::npos && !start.starts_with("\xff\xfe\0\0"sv);
}

std::vector<std::string> read_characters(std::span<const MappedFile> files,
                                         const std::function<void(std::u32string_view)>& take) {
  Changes changes;
  for (const MappedFile& file : files) read_file(file, take, changes);
  std::vector<std::string> warnings;
  if (changes.invalid) {
    warnings.push_back(message(changes.invalid.places(),
                               ": bytes that are not valid UTF-8 are read as U+FFFD; ",
                               "save the text as UTF-8, or set data.tokenizer to bytes"));
  }
  if (changes.line_ends) {
    warnings.push_back(message(changes.line_ends.places(), ": CRLF and CR line ends are read as line feeds"));
  }
  return warnings;
}

}  // namespace heed
