#include "data/files/csv.h"

#include <zlib.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "data/table/cells.h"

namespace heed {
namespace {

constexpr size_t kBlock = 1 << 17;
constexpr size_t kLongestRow = 1 << 22;
constexpr size_t kNowhere = std::string_view::npos;

}  // namespace

Records::Records(std::string path, char delimiter)
    : path_(std::move(path)), delimiter_(delimiter), file_(gzopen(path_.c_str(), "rbe"), gzclose) {
  if (!file_) refuse("cannot read ", path_, ": ", std::generic_category().message(errno));
  read_block();
  for (const std::string_view magic : {"PK\3\4", "\xd0\xcf\x11\xe0", "PAR1"}) {
    require(!text_.starts_with(magic), path_, " is a workbook, an archive or a Parquet file; save it as CSV");
  }
  if (text_.starts_with("\xef\xbb\xbf")) position_ = 3;
}

std::string Records::from_utf16(std::string_view block) {
  const size_t high = encoding_ == Encoding::utf16_big ? 0 : 1;
  std::string text;
  for (size_t i = 0; i + 1 < block.size(); i += 2) {
    const char32_t unit =
        static_cast<uint8_t>(block[i + high]) << 8 | static_cast<uint8_t>(block[i + 1 - high]);
    const char32_t lead = std::exchange(high_surrogate_, unit >> 10 == 0x36 ? unit : 0);
    if (unit >> 10 == 0x37) {
      append_utf8(text,
                  lead != 0 ? 0x10000 + ((lead & 0x3ff) << 10 | (unit & 0x3ff)) : kReplacementCharacter);
    } else if (high_surrogate_ == 0) {
      append_utf8(text, unit);
    }
  }
  return text;
}

bool Records::read_block() {
  std::string block(kBlock, '\0');
  block.resize(std::max(0, gzread(file_.get(), block.data(), kBlock)));
  int status = Z_OK;
  const char* reason = gzerror(file_.get(), &status);
  require(status == Z_OK, "cannot read ", reason, "; fetch or pack the file again");
  if (block.empty()) return false;

  if (bytes_ == 0 && block.size() > 1) {
    if (block.starts_with("\xff\xfe") || block[1] == '\0') encoding_ = Encoding::utf16_little;
    if (block.starts_with("\xfe\xff") || block[0] == '\0') encoding_ = Encoding::utf16_big;
  }
  bytes_ += std::ssize(block);
  checksum_ = crc32_z(checksum_, reinterpret_cast<const Bytef*>(block.data()), block.size());
  if (is_utf16()) block = from_utf16(block);
  if (after_return_ || block.find('\r') != kNowhere) {
    size_t kept = 0;
    for (const char c : block) {
      if (c != '\n' || !after_return_) block[kept++] = c == '\r' ? '\n' : c;
      after_return_ = c == '\r';
    }
    block.resize(kept);
  }
  text_.erase(0, std::exchange(position_, 0)).append(block);
  return true;
}

bool Records::next_line(std::string_view& line) {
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
void Records::split_quoted(std::string_view line) {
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

bool Records::next() {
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

}  // namespace heed
