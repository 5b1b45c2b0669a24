#include "train/config/keys.h"

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "data/files/decoder.h"

namespace heed::config {
namespace {

using Kind = Value::Kind;

constexpr size_t kMaxBytes = 4 << 20;
constexpr size_t kMaxValues = 20'000;
constexpr size_t kMaxNesting = 16;
constexpr int64_t kMaxMarks = 200'000;

// Refuses a repeated key, and replaces `<<` by those entries of the merged maps that the map lacks.
void finish_map(Value& map) {
  std::map<std::string, int> lines;
  std::vector<Value> entries, merged;
  for (Value& item : map.items) {
    const auto [first, is_new] = lines.emplace(item.key, item.line);
    require(is_new, item.origin(), ": '", shown(item.key), "' is set twice, first on line ", first->second,
            "; keep one");
    if (item.key == "<<") {
      merged = item.as_list();
    } else {
      entries.push_back(std::move(item));
    }
  }
  for (Value& other : merged) {
    require(other.kind == Kind::map, other.origin(), ": << takes a map or a list of maps");
    for (Value& item : other.items) {
      if (lines.emplace(item.key, item.line).second) entries.push_back(std::move(item));
    }
  }
  map.items = std::move(entries);
}

// yaml-cpp keeps at most one of the line feeds that empty lines give at the end of a quoted scalar, and none
// if there is nothing else. PyYAML writes "\n" so. `rest` is the document from where the scalar starts.
std::string with_last_line_feeds(std::string scalar, std::string_view rest) {
  const size_t open = rest.find_first_of("'\"|>");
  if (open == std::string_view::npos || rest[open] == '|' || rest[open] == '>') return scalar;
  const char quote = rest[open];
  size_t close = open + 1;
  for (; close < rest.size(); ++close) {
    const bool escapes = quote == '"' ? rest[close] == '\\' : rest.substr(close).starts_with("''");
    if (!escapes && rest[close] == quote) break;
    close += escapes ? 1 : 0;
  }
  const std::string_view inside = rest.substr(open + 1, close - open - 1);
  const int64_t breaks = std::ranges::count(inside.substr(inside.find_last_not_of(" \t\r\n") + 1), '\n');
  if (breaks < 2) return scalar;
  if (scalar.ends_with('\n')) scalar.pop_back();
  return scalar.append(breaks - 1, '\n');
}

// Works on the parser's events, so that a limit stops a huge document before it has been built.
class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(std::shared_ptr<const Source> source, std::string_view text)
      : source_(std::move(source)), text_(text) {}

  Value take_root() {
    for (Value& entry : root_.items) entry.aliased = aliased_.contains(top_anchors_[entry.key]);
    return std::move(root_);
  }

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(make(Kind::null, mark), anchor); }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    const std::string_view rest = tag == "!" ? text_.substr(std::min<size_t>(mark.pos, text_.size())) : "";
    add(make(tag == "?" ? Kind::plain : Kind::string, mark, tag, with_last_line_feeds(text, rest)), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const Value here = make(Kind::null, mark);
    require(anchors_.contains(anchor), here.origin(), ": this alias is inside the value that it names");
    aliased_.insert(anchor);
    Value copy = anchors_[anchor];
    copy.line = here.line;
    count(copy);
    add(std::move(copy), YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open(make(Kind::list, mark, tag), anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open(make(Kind::map, mark, tag), anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    Value value;
    YAML::anchor_t anchor;
    Value key;  // of a map's next item; null until it has been read
  };

  Value make(Kind kind, const YAML::Mark& mark, const std::string& tag = "?", const std::string& text = "") {
    Value value{.kind = kind, .text = text, .source = source_, .line = mark.line + 1};
    require(tag == "?" || tag == "!" || tag.starts_with("tag:yaml.org,2002:"), value.origin(), ": the tag ",
            shown(tag), " means nothing here; remove it or put the value in quotes");
    count(value);
    return value;
  }

  void count(const Value& value) {
    bytes_ += value.text.size() + value.key.size();
    if (++values_ > kMaxValues || bytes_ > kMaxBytes) {
      refuse(value.origin(), ": a config holds at most ", kMaxValues, " values and ", kMaxBytes >> 20,
             " MiB, with its aliases expanded");
    }
    for (const Value& item : value.items) count(item);
  }

  void open(Value value, YAML::anchor_t anchor) {
    require(open_.size() < kMaxNesting, value.origin(), ": values nest more than ", kMaxNesting, " deep");
    open_.push_back({std::move(value), anchor});
  }

  void close() {
    Open last = std::move(open_.back());
    open_.pop_back();
    if (last.value.kind == Kind::map) finish_map(last.value);
    add(std::move(last.value), last.anchor);
  }

  void add(Value value, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_.empty()) {
      if (value.kind == Kind::null) return;  // an empty document
      require(root_.kind == Kind::null, value.origin(), ": a second YAML document starts here; keep one");
      root_ = std::move(value);
      return;
    }
    Open& parent = open_.back();
    if (parent.value.kind == Kind::map) {
      if (parent.key.kind == Kind::null) {
        require(value.is_scalar(), value.origin(), ": a key must be a word");
        parent.key = std::move(value);
        return;
      }
      value.key = parent.key.text;
      value.line = parent.key.line;
      parent.key = {};
      if (open_.size() == 1) top_anchors_[value.key] = anchor;
    }
    parent.value.items.push_back(std::move(value));
  }

  std::shared_ptr<const Source> source_;
  std::string_view text_;  // in which the marks count
  Value root_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Value> anchors_;
  std::map<std::string, YAML::anchor_t> top_anchors_;
  std::set<YAML::anchor_t> aliased_;
  size_t values_ = 0, bytes_ = 0;
};

// The number of the first line that is indented with a tab, or 0.
int line_with_tab(const std::string& text) {
  std::istringstream lines(text);
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    const size_t start = line.find_first_not_of(" \t\r");
    if (start != std::string::npos && line[start] != '#' && line.find('\t') < start) return number;
  }
  return 0;
}

std::string escaped(std::string_view text, std::string_view special = "") {
  std::string out;
  for (const char c : text) {
    if (special.find(c) != std::string_view::npos) out += '\\';
    const auto byte = static_cast<unsigned char>(c);
    out += byte < ' ' || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  return out;
}

// Whether every YAML reader takes the text for a string without quotes.
bool is_bare_word(const std::string& text) {
  static const std::set<std::string> reserved = {"",   "null", "true", "false", "yes",
                                                 "no", "on",   "off",  "y",     "n"};
  return !reserved.contains(text) && std::islower(static_cast<unsigned char>(text[0])) != 0 &&
         text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos;
}

}  // namespace

Value read_yaml_file(const std::filesystem::path& file) {
  const std::string name = shown(file.string());
  std::ifstream in(file, std::ios::binary);
  std::string text(kMaxBytes + 1, '\0');
  in.read(text.data(), std::ssize(text));
  require(in.is_open() && !in.bad(), name,
          ": cannot read this config: ", std::generic_category().message(errno));
  text.resize(in.gcount());
  require(text.size() <= kMaxBytes, name, ": over ", kMaxBytes >> 20,
          " MiB is too large for a config; if this is data, name it in a config's data.path");
  const Encoding encoding = marked_encoding(text);
  text = Decoder(encoding, {"\ufffd", "\ufffd"}).decode(std::move(text));
  // Where an encoding has a byte order mark, PyYAML writes one before each word.
  if (text.starts_with("\ufeff")) text = replaced(text, "\ufeff", "");
  const std::filesystem::path folder = std::filesystem::absolute(file).parent_path();
  return parse_yaml(std::move(text), std::make_shared<Source>(Source{name, folder}));
}

Value parse_yaml(std::string text, const std::shared_ptr<const Source>& source) {
  const auto origin = [&](int line) { return Value{.source = source, .line = line}.origin(); };
  require(text.find('\0') == std::string::npos, source->name, ": this is not YAML text; save it as UTF-8");
  // yaml-cpp overlooks a quote that is never closed if a line break ends the file.
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  // Text copied from a web page has these where YAML needs spaces, and nobody can see them.
  for (const char* start : {"\n\u00a0", ":\u00a0"}) {
    const size_t at = text.find(start);
    if (at == std::string::npos) continue;
    refuse(origin(1 + static_cast<int>(std::count(text.data(), &text[at + 1], '\n'))),
           ": this line holds a no-break space; type an ordinary one");
  }
  // yaml-cpp keeps every token between two brackets before it reports the first.
  const auto is_mark = [](char c) {
    return std::string_view("[]{},:?\"'").find(c) != std::string_view::npos;
  };
  require(std::ranges::count_if(text, is_mark) <= kMaxMarks, source->name, ": a config holds at most ",
          kMaxMarks, " brackets, quotes and other marks; if this is data, name it in a config's data.path");
  TreeBuilder builder(source, text);
  try {
    std::istringstream in(text);
    YAML::Parser parser(in);
    // On a stray comma the parser yields empty documents for ever.
    constexpr int kMaxDocuments = 8;
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents) {
      require(documents < kMaxDocuments, source->name, ": this is not valid YAML; look for a stray comma");
    }
  } catch (const YAML::Exception& error) {
    const int line = error.mark.line + 1, tab = line_with_tab(text);
    require(tab == 0 || tab > line, origin(tab), ": this line is indented with a tab; use spaces");
    refuse(origin(line), ": this is not valid YAML (", shown(error.msg),
           "); check the indentation, and quote text that holds * : # or a bracket");
  }
  return builder.take_root();
}

std::string flow_yaml(const Value& value) {
  if (value.kind == Kind::null) return "null";
  if (value.is_scalar()) {
    const bool bare = value.kind == Kind::plain || is_bare_word(value.text);
    return bare ? value.text : '"' + escaped(value.text, "\"\\") + '"';
  }
  std::string items;
  for (const Value& item : value.items) {
    items +=
        message(items.empty() ? "" : ", ", value.kind == Kind::map ? item.key + ": " : "", flow_yaml(item));
  }
  return value.kind == Kind::map ? message('{', items, '}') : message('[', items, ']');
}

std::string shown(std::string_view text) {
  constexpr size_t kMaxShown = 200;
  return escaped(cut_short(text, kMaxShown)) + (text.size() > kMaxShown ? "..." : "");
}

}  // namespace heed::config
