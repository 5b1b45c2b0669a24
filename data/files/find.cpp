#include "data/files/find.h"

#include <fnmatch.h>

#include <set>
#include <span>

#include "core/text.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

bool is_pattern(const fs::path& part) { return part.native().find_first_of("*?[") != std::string::npos; }

fs::file_type type_of(const fs::path& path) {
  std::error_code error;
  const fs::file_type type = fs::status(path, error).type();
  if (error == std::errc::permission_denied) refuse("cannot read ", path.string(), ": ", error.message());
  return error ? fs::file_type::not_found : type;
}

bool is_present(const fs::path& path) { return type_of(path) != fs::file_type::not_found; }

// The longest start of `path` that exists or has no wildcard, and the parts after it.
std::pair<fs::path, std::vector<fs::path>> split_at_pattern(const fs::path& path) {
  fs::path start;
  std::vector<fs::path> rest;
  for (const fs::path& part : path) {
    if (part.empty()) continue;
    if (rest.empty() && (!is_pattern(part) || is_present(start / part))) {
      start /= part;
    } else {
      rest.push_back(part);
    }
  }
  return {start, rest};
}

// Part by part, so that a folder's files stay together.
bool comes_before(const std::string& a, const std::string& b) {
  const auto rank = [](char letter) { return letter == '/' ? 0 : static_cast<uint8_t>(letter); };
  return std::ranges::lexicographical_compare(a, b, {}, rank, rank);
}

// Collects the files under a folder whose remaining path matches a pattern. The empty one matches all.
class Walk {
 public:
  explicit Walk(fs::path output) : output_(std::move(output)) {}

  std::vector<std::string> files(const fs::path& start, std::span<const fs::path> pattern) {
    visit(start, pattern);
    if (!std::ranges::is_sorted(files_, comes_before)) std::ranges::sort(files_, comes_before);
    files_.erase(std::unique(files_.begin(), files_.end()), files_.end());
    return std::move(files_);
  }

 private:
  void visit(const fs::path& path, std::span<const fs::path> pattern) {
    const fs::file_type type = type_of(path);
    if (type == fs::file_type::directory) return enter(path, pattern);
    if (!pattern.empty() && (pattern.size() > 1 || pattern[0] != "**")) return;
    if (type == fs::file_type::regular) return files_.push_back(path);
    warn(message("skipped ", path.string(), ": it is a broken link, or not an ordinary file"));
  }

  void enter(const fs::path& folder, std::span<const fs::path> pattern) {
    // Links may lead to a folder twice, or in a circle.
    if (!entered_.emplace(fs::canonical(folder), pattern.size()).second) return;
    const bool any_depth = pattern.empty() || pattern[0] == "**";
    const auto rest = pattern.subspan(pattern.empty() ? 0 : 1);
    if (!any_depth && is_present(folder / pattern[0])) return visit(folder / pattern[0], rest);
    if (any_depth && !rest.empty()) enter(folder, rest);
    const std::string start = folder / "";
    for (const auto& [name, is_file] : entries_of(folder)) {
      const bool matches = any_depth || fnmatch(pattern[0].c_str(), name.c_str(), FNM_PERIOD) == 0;
      const bool asks_for_hidden = !any_depth && pattern[0].native().starts_with('.');
      if (!matches || (is_litter(name) && !asks_for_hidden)) continue;
      std::string path = start + name;
      if (is_file && rest.empty()) {
        files_.push_back(std::move(path));
      } else if (!is_run(path)) {
        visit(path, any_depth ? pattern : rest);
      }
    }
  }

  // Each name, and whether it is an ordinary file's. The listing knows that without a system call for each.
  static std::vector<std::pair<std::string, bool>> entries_of(const fs::path& folder) {
    std::error_code error, ignored;
    std::vector<std::pair<std::string, bool>> names;
    for (const auto& entry : fs::directory_iterator(folder, error))
      names.emplace_back(entry.path().filename(), entry.is_regular_file(ignored));
    if (error) refuse("cannot read the folder ", folder.string(), ": ", error.message());
    std::ranges::sort(names);
    return names;
  }

  bool is_run(const fs::path& path) const {
    std::error_code ignored;
    return fs::is_directory(path, ignored) &&
           (fs::equivalent(path, output_, ignored) || is_there(path / kComparisonMark) ||
            (is_there(path / kMetricsFile) && is_there(path / kConfigFile)));
  }

  fs::path output_;
  std::set<std::pair<fs::path, size_t>> entered_;
  std::vector<std::string> files_;
};

fs::path shared_start(const fs::path& a, const fs::path& b) {
  fs::path shared;
  for (auto i = a.begin(), j = b.begin(); i != a.end() && j != b.end() && *i == *j; ++i, ++j) shared /= *i;
  return shared;
}

[[noreturn]] void refuse_missing(const Search& search, const std::string& path, const char* fault) {
  refuse(search.key, ": ", path, ' ', fault,
         search.download.empty() ? "; correct the path" : "; download the data with:\n  " + search.download);
}

}  // namespace

bool is_litter(const std::string& name) {
  return name.starts_with('.') || name.starts_with("~$") || name.ends_with('~') ||
         is_among(name, {"Thumbs.db", "desktop.ini", "Desktop.ini", "__pycache__", "__MACOSX", "lost+found"});
}

bool is_reserved_by_a_run(const fs::path& path) {
  std::error_code ignored;
  for (fs::path part = fs::weakly_canonical(fs::absolute(path), ignored); part.has_relative_path();
       part = part.parent_path()) {
    const fs::path folder = part.parent_path();
    if (is_there(folder / "checkpoint.json") && is_there(folder / "state.json")) return true;
    const bool has_suffix = is_among(part.extension().native(), {".new", ".old", ".kept"});
    const std::string name = has_suffix ? part.stem() : part.filename();
    const bool is_reserved =
        name.starts_with(".heed-") || is_among(name, {kConfigFile, kMetricsFile, "summary.json",
                                                      "report.html", "compare.json", "best", "last"});
    for (const char* mark : {kRunMark, kComparisonMark, "last/checkpoint.json"}) {
      if (is_reserved && is_there(folder / mark)) return true;
    }
  }
  return false;
}

std::vector<FoundFile> find_files(const Search& search) {
  require(!search.paths.empty(), search.key, " is not set; give it a file, a folder, a glob or a list");
  std::vector<FoundFile> found;
  std::unordered_set<std::string> seen;
  fs::path root;
  for (const std::string& path : search.paths) {
    const auto [start, pattern] = split_at_pattern(fs::absolute(path));
    const fs::file_type type = type_of(start);
    if (type == fs::file_type::not_found) refuse_missing(search, path, "does not exist");
    const bool named = pattern.empty() && type != fs::file_type::directory;
    require(!named || type == fs::file_type::regular, search.key, ": ", path,
            " is a pipe or a device, which cannot be read twice; save its content to a file");

    std::vector<std::string> files = Walk(search.output).files(start, pattern);
    if (files.empty()) refuse_missing(search, path, pattern.empty() ? "holds no file" : "matches no file");
    const size_t expected = found.size() + files.size();
    for (std::string& file : files) {
      if (search.paths.size() == 1 || seen.insert(fs::path(file).lexically_normal()).second)
        found.push_back({.path = std::move(file),
                         .named = named,
                         .entry = static_cast<int32_t>(&path - search.paths.data())});
    }
    if (found.size() < expected) note(message(search.key, ": ", path, " repeats a file, which is read once"));
    const fs::path folder = named ? start.parent_path() : start;
    root = root.empty() ? folder : shared_start(root, folder);
  }
  const std::string start = root / "";
  for (FoundFile& file : found) {
    file.name = file.path.starts_with(start) ? file.path.substr(start.size())
                                             : fs::path(file.path).lexically_relative(root).native();
  }
  return found;
}

}  // namespace heed
