#include "data/images/image_dataset.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <unordered_map>
#include <unordered_set>

#include "core/text.h"
#include "data/files/array.h"
#include "data/files/csv.h"
#include "data/table/cells.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Cells = std::vector<std::string>;

constexpr int64_t kMostColumns = 1 << 20;
constexpr std::string_view kDelimiters = ",;\t";

// One spelling of a name, which a spreadsheet may save in Latin-1, and macOS with its accents apart.
std::string normalized(std::string_view name, decltype(utf8proc_NFC)* form = utf8proc_NFC) {
  constexpr size_t kLongest = 4096;  // Ordering a run of accents takes the square of its length.
  std::string text = cell_text(name);
  if (text.size() > kLongest || std::ranges::all_of(text, isascii)) return text;
  const std::unique_ptr<uint8_t, void (*)(void*)> result(form(reinterpret_cast<const uint8_t*>(text.c_str())),
                                                         std::free);
  return result ? reinterpret_cast<const char*>(result.get()) : text;
}

// Counts the lines in which no other delimiter comes before this one. A later cell may hold `cat;dog`.
size_t lines_led_by(std::string_view text, char delimiter) {
  size_t lines = 0;
  for (size_t at = 0; (at = text.find_first_of(kDelimiters, at)) < text.size();
       at = text.find_first_of("\r\n", at))
    lines += text[at] == delimiter ? 1 : 0;
  return lines;
}

// Without comments, and with no empty cell at the end of a line.
std::vector<Cells> read_lines(const MappedFile& file) {
  std::vector<Cells> lines;
  const char delimiter = detect_delimiter(kDelimiters, std::bind_front(lines_led_by, file.part(0, 1 << 16)));
  for (CsvReader reader(file.path(), delimiter); reader.next();) {
    Cells line(reader.cells().begin(), reader.cells().end());
    while (!line.empty() && line.back().empty()) line.pop_back();
    if (!line.empty() && !line[0].starts_with("# ") && line[0] != "sep=") lines.push_back(std::move(line));
  }
  require(!lines.empty(), file.path(), " holds no label");
  return lines;
}

// NumPy and pandas may write the class 3 as 3.0.
std::string class_name(const std::string& cell) {
  char* end = nullptr;
  const double number = std::strtod(cell.c_str(), &end);
  const bool is_whole = *end == '\0' && std::abs(number) < 1e15 && number == std::floor(number);
  return is_whole && cell.find_first_of(".+") != std::string::npos ? std::to_string(std::llround(number))
                                                                   : cell;
}

// `lines` and the optional header hold labels alone: their names, or a column of 0 and 1 for each class.
std::vector<Labels> labels_in(const std::string& path, const Cells& header, std::vector<Cells> lines,
                              ClassNames& classes) {
  const size_t width = header.empty() ? lines[0].size() : header.size();
  bool has_flags = width > 1;
  std::string why_not;
  for (Cells& line : lines) {
    std::ranges::transform(line, line.begin(), class_name);
    const auto other =
        std::ranges::find_if(line, [](const std::string& cell) { return cell != "0" && cell != "1"; });
    if (!has_flags || (line.size() == width && other == line.end())) continue;
    has_flags = false;
    why_not = other != line.end() ? "a cell holds " + in_quotes(*other)
                                  : message("a line has ", line.size(), " of them");
  }
  const bool picks = header.size() > 1 && !has_flags;
  const auto names_labels = [](const auto& name) {
    return is_among(folded(name), {"label", "labels", "class"});
  };
  const size_t picked = std::ranges::find_if(header, names_labels) - header.begin();
  require(!picks || picked < header.size(), path, " has the columns ", header, ", and ", why_not,
          "; call the one with the labels 'label', or fill each with only 0 and 1");

  Labels columns;
  for (size_t column = 0; has_flags && column < width; ++column)
    columns.push_back(classes.id_of(header.empty() ? std::to_string(column) : header[column]));
  std::vector<Labels> labels(lines.size());
  for (size_t row = 0; row < lines.size(); ++row) {
    for (size_t column = 0; column < lines[row].size(); ++column) {
      if (has_flags) {
        if (lines[row][column] == "1") labels[row].push_back(columns[column]);
      } else if (!picks || column == picked) {
        std::istringstream cell(lines[row][column]);
        for (std::string name; std::getline(cell, name, ';');) {
          if (!trimmed(name).empty()) labels[row].push_back(classes.id_of(cell_text(trimmed(name))));
        }
      }
    }
  }
  return labels;
}

std::vector<Labels> labels_in(const Array& array, ClassNames& classes) {
  const std::string& path = array.contents().path();
  const Shape& shape = array.shape();
  require(shape.size() <= 2 && count_of(shape) / shape[0] <= kMostColumns, path, " has the shape ", shape,
          ", but labels are [examples] or [examples, classes]");
  const bool has_flags = shape.size() == 2 && shape[1] > 1;
  Labels columns;
  while (has_flags && std::ssize(columns) < shape[1])
    columns.push_back(classes.id_of(std::to_string(columns.size())));
  std::vector<Labels> labels(shape[0]);
  for (int64_t row = 0; row < shape[0]; ++row) {
    for (size_t column = 0; const double value : array.row(row)) {
      require(has_flags ? value == 0 || value == 1 : value == std::floor(value) && std::abs(value) < 1e15,
              path, " has ", value, " in row ", row,
              ", but labels are whole numbers, or a 0 or 1 for each class");
      if (!has_flags) labels[row] = {classes.id_of(std::to_string(std::llround(value)))};
      if (has_flags && value == 1) labels[row].push_back(columns[column]);
      ++column;
    }
  }
  return labels;
}

Cells without_first(Cells cells) {
  if (!cells.empty()) cells.erase(cells.begin());
  return cells;
}

bool is_numbered(const std::vector<Cells>& lines) {
  const size_t first = lines[0][0] == "1" ? 1 : 0;
  for (size_t row = 0; row < lines.size(); ++row) {
    if (lines[row][0] != std::to_string(first + row)) return false;
  }
  return std::ranges::any_of(lines, [](const Cells& line) { return line.size() > 1; });
}

// The files' column need not be the first, as where pandas has numbered the lines.
void put_files_first(std::vector<Cells>& lines, const fs::path& name) {
  const std::string file = '/' + normalized(name.filename().native());
  const auto names_it = [&](const std::string& cell) { return ('/' + normalized(cell)).ends_with(file); };
  const auto found =
      std::ranges::find_if(lines, [&](const Cells& line) { return std::ranges::any_of(line, names_it); });
  const int64_t column = found == lines.end() ? 0 : std::ranges::find_if(*found, names_it) - found->begin();
  for (Cells& line : lines) {
    if (column < std::ssize(line))
      std::rotate(line.begin(), line.begin() + column, line.begin() + column + 1);
  }
}

}  // namespace

std::vector<Labels> labels_of_rows(const std::string& path, int64_t rows, ClassNames& classes) {
  const auto check_count = [&](int64_t count) {
    require(count == rows, path, " has labels for ", count, " examples, but their array has ", rows);
  };
  const MappedFile file = MappedFile::open(path);
  if (file.is_gzip() || Array::starts_one(file)) {
    const Array array = Array::open(path);
    check_count(array.shape()[0]);
    return labels_in(array, classes);
  }
  std::vector<Cells> lines = read_lines(file);
  Cells header;
  // A first line that comes again is a label.
  if (std::ssize(lines) == rows + 1 && std::ranges::count(lines, lines[0]) == 1) {
    header = lines[0];
    lines.erase(lines.begin());
  }
  check_count(std::ssize(lines));
  if (is_numbered(lines)) {
    std::ranges::transform(lines, lines.begin(), without_first);
    if (header.size() > 1) header = without_first(header);
  }
  return labels_in(path, header, std::move(lines), classes);
}

std::vector<Labels> labels_of_files(const std::string& path, const std::vector<std::string>& names,
                                    ClassNames& classes) {
  const MappedFile file = MappedFile::open(path);
  require(!file.is_gzip() && !Array::starts_one(file), path,
          " is an array, but image files take their labels from lines of 'file,label'");
  std::vector<Cells> lines = read_lines(file);
  put_files_first(lines, names.at(0));
  const auto keys_of = [](const fs::path& name) { return std::array{name, name.filename(), name.stem()}; };
  std::vector<std::string> spelled;
  spelled.reserve(names.size());
  std::unordered_set<std::string> sought;  // All the ends of a path would take the square of its length.
  size_t longest = 0;
  for (const std::string& name : names) {
    spelled.push_back(normalized(name));
    longest = std::max(longest, spelled.back().size());
    for (const fs::path& key : keys_of(spelled.back())) sought.insert(key);
  }
  // A line answers to the path that it gives, and to each end of that: b/c.jpg and c.jpg for a/b/c.jpg.
  std::unordered_map<std::string, const Cells*> exact, by_end;
  const auto enter = [&](auto& index, const std::string& key, const Cells& line) {
    if (!sought.contains(key)) return;
    const Cells*& entry = index.try_emplace(key, &line).first->second;
    if (entry != nullptr && !std::equal(entry->begin() + 1, entry->end(), line.begin() + 1, line.end()))
      entry = nullptr;
  };
  for (const Cells& line : lines) {
    std::string key = normalized(line[0]);
    std::ranges::replace(key, '\\', '/');
    enter(exact, key, line);
    const size_t start = key.size() - std::min(key.size(), longest + 1);
    for (size_t at = key.find('/', start); at != std::string::npos; at = key.find('/', at + 1))
      enter(by_end, key.substr(at + 1), line);
  }
  // But a line that gives one file's whole path is not for its namesakes in other folders.
  std::unordered_set<const Cells*> taken;
  for (const std::string& name : spelled) {
    for (const auto* index : {&exact, &by_end}) {
      const auto found = index->find(name);
      if (found != index->end() && found->second != nullptr) taken.insert(found->second);
    }
  }
  const auto line_of = [&](const fs::path& name) {
    for (const fs::path& key : keys_of(name)) {
      for (const auto* index : {&exact, &by_end}) {
        const auto found = index->find(key);
        if (found == index->end() || (key != name && taken.contains(found->second))) continue;
        require(found->second != nullptr, path, " has lines for ", key.string(), " that disagree; keep one");
        return found->second;
      }
    }
    refuse(path, " has no line for ", name.string(), "; add one as 'file,label', or remove the file");
  };

  std::vector<Cells> used;
  const Cells* first_used = &lines.back();
  for (const std::string& name : spelled) {
    const Cells* line = line_of(name);
    first_used = std::min(first_used, line);
    used.push_back(without_first(*line));
  }
  // The header is the widest line before the data whose first cell looks like no file.
  Cells header;
  for (const Cells* line = lines.data(); line < first_used; ++line) {
    if ((*line)[0].find_first_of("./0123456789") == std::string::npos && line->size() > header.size() + 1)
      header = without_first(*line);
  }
  return labels_in(path, header, std::move(used), classes);
}

void warn_of_alike(const std::vector<std::string>& names) {
  std::unordered_map<std::string, const std::string*> met;
  Tally alike;
  for (const std::string& name : names) {
    std::string plain = lowercase(normalized(name, utf8proc_NFKC_Casefold));
    plain.erase(plain.find_last_not_of(".,") + 1);
    const auto [first, is_new] = met.try_emplace(plain, &name);
    if (!is_new) alike.add(in_quotes(*first->second), " beside ", in_quotes(name));
  }
  if (alike) warn("these count as different classes, but their names are nearly the same: " + alike.places());
}

// `golden retriever` is one class. A name is taken for several if it has a bar, if each of its words is a
// class, or if it is another name of several words and more, or if the classes outnumber their words.
void warn_of_joined(const std::vector<std::string>& names) {
  const std::unordered_set<std::string> classes(names.begin(), names.end());
  const auto is_class = [&](const std::string& word) { return classes.contains(word); };
  constexpr const char* kMarks = " |,+/";
  std::unordered_set<std::string> all_words;
  Tally joined, several_words;
  for (const std::string& name : names) {
    Cells words;
    for (size_t at = 0, end = 0; (at = name.find_first_not_of(kMarks, end)) != std::string::npos;)
      words.push_back(name.substr(at, (end = name.find_first_of(kMarks, at)) - at));
    all_words.insert(words.begin(), words.end());
    if (words.size() < 2) continue;
    several_words.add(in_quotes(name));
    const bool extends_another = words.size() > 2 && is_class(name.substr(0, name.find_last_of(kMarks)));
    if (name.find('|') != std::string::npos || extends_another || std::ranges::all_of(words, is_class))
      joined.add(in_quotes(name));
  }
  if (all_words.size() < names.size()) joined = several_words;
  if (joined) {
    warn("data.labels: each of these counts as one class, but looks like several: " + joined.places() +
         "; part an example's labels with semicolons");
  }
}

std::string labels_beside(const std::string& array) {
  constexpr std::pair<std::string_view, std::string_view> kSwaps[] = {{"images-idx3", "labels-idx1"},
                                                                      {"images.idx3", "labels.idx1"},
                                                                      {"images", "labels"},
                                                                      {"data", "labels"},
                                                                      {".npy", "_labels.npy"},
                                                                      {"x_", "y_"},
                                                                      {"X_", "y_"},
                                                                      {"_x.", "_y."},
                                                                      {"_X.", "_y."},
                                                                      {"x.", "y."},
                                                                      {"X.", "y."}};
  for (const auto& [from, to] : kSwaps) {
    std::string name = fs::path(array).filename();
    if (name.find(from) == std::string::npos) continue;
    const fs::path labels = fs::path(array).replace_filename(name.replace(name.find(from), from.size(), to));
    if (is_regular_file(labels)) return labels;
  }
  return "";
}

}  // namespace heed
