#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/log.h"

struct gzFile_s;

namespace heed {

// The rows of a delimited file, one at a time and in constant memory. It undoes gzip, UTF-16, a byte order
// mark, any kind of line end, quotes and the spaces around a cell, and passes over blank rows.
class Records {
 public:
  static constexpr char kNoDelimiter = '\n';

  Records(std::string path, char delimiter);

  // False at the end of the file. The cells last until the next call.
  bool next();
  const std::vector<std::string_view>& cells() const { return cells_; }
  int64_t line() const { return first_line_; }
  bool starts_with_quote() const { return starts_with_quote_; }

  // Of what has been read so far.
  int64_t blank_rows() const { return blank_rows_; }
  int64_t bytes() const { return bytes_; }
  uint32_t checksum() const { return checksum_; }
  bool is_utf16() const { return encoding_ != Encoding::bytes; }

 private:
  enum class Encoding : uint8_t { bytes, utf16_little, utf16_big };

  bool read_block();
  std::string from_utf16(std::string_view block);
  bool next_line(std::string_view& line);
  void split_quoted(std::string_view line);

  std::string path_;
  char delimiter_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  Encoding encoding_ = Encoding::bytes;
  char32_t high_surrogate_ = 0;
  bool after_return_ = false;
  std::string text_, unquoted_;
  size_t position_ = 0;  // in text_
  std::vector<std::string_view> cells_;
  bool starts_with_quote_ = false;
  int64_t lines_ = 0, first_line_ = 0, blank_rows_ = 0, bytes_ = 0;
  uint32_t checksum_ = 0;
};

// A user's text as one cell of a CSV file. It is safe on a terminal, and an apostrophe goes before whatever a
// spreadsheet would run as a formula. Numbers do not go through here.
inline std::string csv_cell(std::string_view text) {
  std::string cell = printable(text);
  const size_t first = cell.find_first_not_of(" \t\n");
  if (first != std::string::npos && cell.find_first_of("=+-@") == first) cell.insert(0, 1, '\'');
  if (cell.find_first_of(",;\t\n\"") == std::string::npos) return cell;
  std::string quoted = "\"";
  for (const char c : cell) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

}  // namespace heed
