// Labels files: IDX, .npy or text. docs/images.md describes them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/log.h"

namespace heed {

// Numbers each class as it is first met.
class ClassNames {
 public:
  // A checkpoint can keep only names that are valid UTF-8.
  int32_t id_of(const std::string& name) {
    return ids_.try_emplace(printable(name), ids_.size()).first->second;
  }
  const std::map<std::string, int32_t>& ids() const { return ids_; }

 private:
  std::map<std::string, int32_t> ids_;
};

using Labels = std::vector<int32_t>;  // the classes of one example

std::vector<Labels> labels_of_rows(const std::string& path, int64_t rows, ClassNames& classes);
std::vector<Labels> labels_of_files(const std::string& path, const std::vector<std::string>& names,
                                    ClassNames& classes);

// Names that differ only in case, in how Unicode spells them or in a closing mark are probably one class.
void warn_of_alike(const std::vector<std::string>& names);

// The file beside an array whose name says that it holds its labels. Empty if there is none.
std::string labels_beside(const std::string& array);

}  // namespace heed
