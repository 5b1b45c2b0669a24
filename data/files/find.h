// From the paths that a user gives to the files of each split.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <unordered_set>
#include <vector>

#include "core/error.h"
#include "core/log.h"
#include "data/dataset.h"

namespace heed {

inline constexpr const char* kRunMark = ".heed-lock";  // the first file that a run makes, and its lock
inline constexpr const char* kConfigFile = "config.yaml";
inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kComparisonMark = ".heed-comparison";  // a file in a folder of `train compare`

struct FoundFile {
  std::string path;    // A std::filesystem::path takes 50 bytes more for each of its parts.
  std::string name;    // from the folder that all the searched paths share, so that it survives a move
  bool named = false;  // given by its own name, and not met in a folder or by a glob
  int32_t entry = 0;   // which of the searched paths gave it
};

struct Search {
  std::string key;                 // the setting that holds the paths, for messages
  std::vector<std::string> paths;  // files, folders and globs
  std::string download;            // a command to suggest if one is missing
  std::filesystem::path output;    // a folder that heed writes to, and so never reads
};

// As std::filesystem::exists, but a path that cannot be reached counts as absent.
inline bool is_there(const std::filesystem::path& path) { return access(path.c_str(), F_OK) == 0; }

// Whether the name is a hidden file's, a backup's, or one that a desktop or a file system leaves behind.
bool is_litter(const std::string& name);

// Whether the path, which need not exist, is one that a run, a checkpoint or a comparison keeps for itself.
bool is_reserved_by_a_run(const std::filesystem::path& path);

// The files in the order of the paths, sorted by name within each, and each once. Folders and globs leave
// out hidden files, desktop litter and heed's own runs. Refuses a path that gives no file.
std::vector<FoundFile> find_files(const Search& search);

// Takes the files that a held-out split has too, by any link, out of training, unless none would be left.
template <class File, class PathOf>
void leave_out_held_out(BySplit<std::vector<File>>& found, const PathOf& path_of) {
  const auto real_path = [&](const File& file) { return std::filesystem::canonical(path_of(file)).string(); };
  std::unordered_set<std::string> held_out;
  for (const Split split : {Split::validation, Split::test}) {
    for (const File& file : found[split]) held_out.insert(real_path(file));
  }
  if (held_out.empty()) return;
  const auto is_held_out = [&](const File& file) { return held_out.contains(real_path(file)); };
  if (std::ranges::all_of(found.train, is_held_out)) {
    warn("every file of data.path is also held out, so the scores say nothing about unseen data");
  } else if (const size_t count = std::erase_if(found.train, is_held_out); count > 0) {
    note(message("data.path: ", count, " held-out ", count == 1 ? "file is" : "files are",
                 " left out of training"));
  }
}

}  // namespace heed
