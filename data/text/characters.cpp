// Decodes text files into characters.
#include "core/log.h"
#include "data/files/decoder.h"
#include "data/text/corpus.h"

namespace heed {
namespace {

// Returns whether the file had other line ends than line feeds.
bool read_file(const MappedFile& file, const TakeCharacters& take, Tally& invalid) {
  constexpr int64_t kBlock = 1 << 16;
  constexpr size_t kLongestCharacter = 4;  // bytes
  constexpr char32_t kByteOrderMark = 0xFEFF;
  constexpr char kNeverUtf8 = '\xff';  // stands for invalid UTF-16 too, so that its line is found below
  const std::string start = file.part(0, kBlock);
  Decoder decoder(is_utf16(start) ? marked_encoding(start) : Encoding::bytes, {{kNeverUtf8}, {kNeverUtf8}});
  std::string text;
  std::u32string characters;
  for (int64_t offset = 0, line = 1; offset < file.size(); offset += kBlock) {
    text += decoder.decode(file.part(offset, kBlock));
    const bool is_last = offset + kBlock >= file.size();
    if (is_last) text.append(decoder.unfinished_units(), kNeverUtf8);
    std::string_view rest = text;
    for (characters.clear(); rest.size() >= (is_last ? 1 : kLongestCharacter);) {
      const auto [character, bytes, valid] = decode_utf8(rest);
      rest.remove_prefix(bytes);
      if (!valid) invalid.add(file.path(), ':', line);
      if (character == '\n') ++line;
      if (character != kByteOrderMark) characters += character;
    }
    take(characters);
    text.erase(0, text.size() - rest.size());
  }
  return decoder.has_met_returns();
}

}  // namespace

// Real UTF-16 has a zero byte in each space and line end. UTF-32 has the same mark, then two zeros.
bool is_utf16(std::string_view start) {
  using namespace std::string_view_literals;
  return marked_encoding(start) != Encoding::bytes && start.find('\0') != std::string_view::npos &&
         !start.starts_with("\xff\xfe\0\0"sv);
}

std::vector<std::string> read_characters(std::span<const MappedFile> files, const TakeCharacters& take) {
  Tally invalid, line_ends;
  for (const MappedFile& file : files) {
    if (read_file(file, take, invalid)) line_ends.add(file.path());
  }
  std::vector<std::string> warnings;
  if (invalid) {
    warnings.push_back(message(invalid.places(), ": bytes that are not valid UTF-8 are read as U+FFFD; ",
                               "save the text as UTF-8, or set data.tokenizer to bytes"));
  }
  if (line_ends) warnings.push_back(line_ends.places() + ": CRLF and CR line ends are read as line feeds");
  return warnings;
}

}  // namespace heed
