#pragma once

#include <vector>

#include "data/dataset.h"
#include "data/files/mapped_file.h"

namespace heed {

struct SourceOptions {
  BySplit<std::vector<std::string>> paths;  // a held-out split may have none
  std::string download;
  std::string output;  // the run's folder
};

// A corpus's files, unpacked. Either all are token shards, or all are text.
struct Sources {
  BySplit<std::vector<MappedFile>> files;
  std::vector<FileStamp> stamps;
  bool shards = false;
};

// Skips binary files met in folders, and keeps held-out files out of training.
Sources open_sources(const SourceOptions& options);

}  // namespace heed
