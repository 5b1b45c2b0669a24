#pragma once

#include <nlohmann/json_fwd.hpp>

#include "data/files/output_file.h"

namespace heed {

// metrics.jsonl: one object a line.
class MetricsLog {
 public:
  // Goes on after `step`. What a stopped process logged past it, a torn line and the test score are dropped.
  MetricsLog(const std::filesystem::path& path, int64_t step);

  // Logs the step, the split and every member of `values`.
  void add(int64_t step, std::string_view split, const nlohmann::ordered_json& values);
  void sync() const { file_.sync(); }

 private:
  OutputFile file_;
};

}  // namespace heed
