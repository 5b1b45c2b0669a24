#include "train/run/metrics_log.h"

#include <fstream>

#include "data/files/json.h"

namespace heed {

MetricsLog::MetricsLog(const std::filesystem::path& path, int64_t step)
    : file_(path, OutputFile::Mode::append) {
  std::ifstream in(path, std::ios::binary);
  uintmax_t bytes_read = 0;
  uintmax_t bytes_kept = 0;
  for (std::string line; std::getline(in, line) && !in.eof();) {
    bytes_read += line.size() + 1;
    auto entry = stored_json(line);
    if (!entry.is_object() || !entry["step"].is_number()) continue;
    if (entry["step"] > step || entry["split"] == "test") break;
    bytes_kept = bytes_read;
  }
  std::filesystem::resize_file(path, bytes_kept);
}

void MetricsLog::add(int64_t step, std::string_view split, const nlohmann::ordered_json& values) {
  nlohmann::ordered_json line = {{"step", step}, {"split", split}};
  line.update(values);
  file_.write(json_text(line, kOneLine));
}

}  // namespace heed
