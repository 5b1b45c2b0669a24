#include "data/files/csv.h"

#include <zlib.h>

#include <algorithm>
#include <iomanip>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "data/files/child_process.h"
#include "data/files/output_file.h"

namespace heed {
namespace {

constexpr size_t kCsvBlock = 1 << 17;
constexpr size_t kLongestRow = 1 << 22;
constexpr size_t kNowhere = std::string_view::npos;

// Without a byte order mark, UTF-16 shows by the zero in its first character.
Encoding encoding_of(std::string_view start) {
  if (start.size() < 2) return Encoding::bytes;
  if (start[0] == '\0') return Encoding::utf16_big;
  return start[1] == '\0' ? Encoding::utf16_little : marked_encoding(start);
}

}  // namespace

CsvReader::CsvReader(std::string path, char delimiter)
    : path_(std::move(path)), delimiter_(delimiter), file_(gzopen(path_.c_str(), "rbe"), gzclose) {
  if (!file_) refuse("cannot read ", path_, ": ", std::generic_category().message(errno));
  read_block();
  for (const std::string_view magic : {"PK\3\4", "\xd0\xcf\x11\xe0", "PAR1"}) {
    if (!text_.starts_with(magic)) continue;
    refuse(path_,
           " is a workbook, an archive or a Parquet file; save it as CSV. Unless it is an archive, this "
           "does:\n  ",
           converter_word(), " --csv ", shell_word(path_), ' ',
           shell_word(std::filesystem::path(path_).replace_extension().string() + "-csv"));
  }
  if (text_.starts_with("\xef\xbb\xbf")) position_ = 3;
}

bool CsvReader::read_block() {
  std::string block(kCsvBlock, '\0');
  block.resize(std::max(0, gzread(file_.get(), block.data(), kCsvBlock)));
  int status = Z_OK;
  const char* reason = gzerror(file_.get(), &status);
  require(status == Z_OK, "cannot read ", reason, "; fetch or pack the file again");
  if (block.empty()) return false;

  if (bytes_ == 0) decoder_ = Decoder(encoding_of(block), {.high = "", .low = "\ufffd"});
  bytes_ += std::ssize(block);
  checksum_ = heed::checksum(block, checksum_);
  text_.erase(0, std::exchange(position_, 0)).append(decoder_.decode(std::move(block)));
  return true;
}

bool CsvReader::next_line(std::string_view& line) {
  size_t end = 0;
  while ((end = text_.find('\n', position_)) == kNowhere) {
    require(text_.size() - position_ <= kLongestRow, path_, ':', lines_ + 1, ": a row may have at most ",
            kLongestRow, " bytes; is this a CSV file?");
    if (read_block()) continue;
    if (position_ == text_.size()) return false;
    text_ += '\n';
  }
  line = std::string_view(text_).substr(position_, end - position_);
  position_ = end + 1;
  ++lines_;
  return true;
}

// A quote counts only at the start of a cell, where it may hold delimiters, line ends and doubled quotes.
void CsvReader::split_quoted(std::string_view line) {
  unquoted_.clear();
  std::vector<size_t> ends;
  for (bool more = true; more;) {
    while (line.starts_with(' ')) line.remove_prefix(1);
    const int64_t opened_in = lines_;
    for (bool quoted = consume(line, "\""); quoted;) {
      const size_t quote = line.find('"');
      unquoted_.append(line.substr(0, quote));
      if (quote == kNowhere) {
        require(unquoted_.size() + ends.size() <= kLongestRow && next_line(line), path_, ':', opened_in,
                ": a quote opens here and never closes; close it or remove it");
        unquoted_ += '\n';
      } else {
        line.remove_prefix(quote + 1);
        quoted = consume(line, "\"");
        if (quoted) unquoted_ += '"';
      }
    }
    const size_t end = line.find(delimiter_);
    require(lines_ == opened_in || trimmed(line.substr(0, end)).empty(), path_, ':', opened_in,
            ": a quote opens here and swallows the rows up to line ", lines_, "; close it or remove it");
    ends.push_back(unquoted_.append(line.substr(0, end)).size());
    more = end != kNowhere;
    if (more) line.remove_prefix(end + 1);
  }
  size_t begin = 0;
  for (const size_t end : ends) {
    cells_.push_back(trimmed(std::string_view(unquoted_).substr(begin, end - begin)));
    begin = end;
  }
}

bool CsvReader::next() {
  for (std::string_view line; next_line(line); ++blank_rows_) {
    first_line_ = lines_;
    starts_with_quote_ = line.starts_with('"');
    cells_.clear();
    if (line.find('"') != kNowhere) {
      split_quoted(line);
    } else {
      for (size_t begin = 0, end = 0; end != kNowhere; begin = end + 1) {
        end = line.find(delimiter_, begin);
        cells_.push_back(trimmed(line.substr(begin, end - begin)));
      }
    }
    if (!std::ranges::all_of(cells_, &std::string_view::empty)) return true;
  }
  return false;
}

char detect_delimiter(std::string_view candidates, const std::function<size_t(char)>& score) {
  std::pair<size_t, char> best = {0, ','};
  for (const char candidate : candidates) {
    if (const size_t points = score(candidate); points > best.first) best = {points, candidate};
  }
  return best.second;
}

std::string csv_cell(std::string_view text) {
  std::string cell = printable(text);
  const size_t first = cell.find_first_not_of(" \t\n");
  if (first != std::string::npos && cell.find_first_of("=+-@") == first) cell.insert(0, 1, '\'');
  if (cell.find_first_of(",;\t\n\"") == std::string::npos) return cell;
  return message(std::quoted(cell, '"', '"'));
}

}  // namespace heed
