#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace heed {

inline constexpr const char* kComparisonMark = ".heed-comparison";  // a file in a folder of `train compare`

struct FoundFile {
  std::string path;    // A std::filesystem::path takes 50 bytes more for each of its parts.
  std::string name;    // from the folder that all the searched paths share, so that it survives a move
  bool named = false;  // given by its own name, and not met in a folder or by a glob
};

struct Search {
  std::string key;                 // the setting that holds the paths, for messages
  std::vector<std::string> paths;  // files, folders and globs
  std::string download;            // a command to suggest if one is missing
  std::filesystem::path output;    // a folder that heed writes to, and so never reads
};

// Whether the name is a hidden file's, a backup's, or one that a desktop or a file system leaves behind.
bool is_litter(const std::string& name);

// The files in the order of the paths, sorted by name within each, and each once. Folders and globs leave
// out hidden files, desktop litter and heed's own runs. Refuses a path that gives no file.
std::vector<FoundFile> find_files(const Search& search);

}  // namespace heed
