// CSV files, for tables and labels alike.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "data/files/decoder.h"

struct gzFile_s;

namespace heed {

// The rows of a delimited file, one at a time and in constant memory. It undoes gzip, UTF-16, a byte order
// mark, any kind of line end, quotes and the spaces around a cell, and passes over blank rows.
class CsvReader {
 public:
  static constexpr char kNoDelimiter = '\n';

  CsvReader(std::string path, char delimiter);

  // False at the end of the file. The cells last until the next call.
  bool next();
  const std::vector<std::string_view>& cells() const { return cells_; }
  int64_t line() const { return first_line_; }
  bool starts_with_quote() const { return starts_with_quote_; }

  // Of what has been read so far.
  int64_t blank_rows() const { return blank_rows_; }
  int64_t bytes() const { return bytes_; }
  uint32_t checksum() const { return checksum_; }
  bool is_utf16() const { return decoder_.is_utf16(); }

 private:
  bool read_block();
  bool next_line(std::string_view& line);
  void split_quoted(std::string_view line);

  std::string path_;
  char delimiter_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  Decoder decoder_;
  std::string text_, unquoted_;
  size_t position_ = 0;  // in text_
  std::vector<std::string_view> cells_;
  bool starts_with_quote_ = false;
  int64_t lines_ = 0, first_line_ = 0, blank_rows_ = 0, bytes_ = 0;
  uint32_t checksum_ = 0;
};

// The first of the candidates with the highest score, or a comma if none scores above 0.
char detect_delimiter(std::string_view candidates, const std::function<size_t(char)>& score);

// A user's text as one cell of a CSV file. It is safe on a terminal, and an apostrophe goes before whatever a
// spreadsheet would run as a formula. Numbers do not go through here.
std::string csv_cell(std::string_view text);

}  // namespace heed
