#include "train/run/metrics_log.h"

#include <unistd.h>

#include <cmath>
#include <fstream>
#include <sstream>

#include "core/text.h"
#include "data/files/json.h"

namespace heed {

using nlohmann::ordered_json;

void read_log(const std::filesystem::path& path, uintmax_t begin, const TakeEntry& take) {
  std::ifstream in(path, std::ios::binary);
  in.seekg(static_cast<std::streamoff>(begin));
  for (std::string line; std::getline(in, line) && !in.eof();) {
    begin += line.size() + 1;
    ordered_json entry = stored_json(line);
    if (entry.is_object() && entry["step"].is_number() && !take(entry, begin)) return;
  }
}

void append_whole(OutputFile& file, std::string_view bytes) {
  const off_t size = lseek(file.descriptor(), 0, SEEK_END);
  try {
    file.write(bytes);
  } catch (const Error&) {
    std::error_code ignored;
    std::filesystem::resize_file(file.path(), size, ignored);
    throw;
  }
}

std::string metrics_text(const ordered_json& metrics) {
  std::istringstream lines(json_text(metrics));
  std::string text;
  bool follows_number = false;
  for (std::string line; std::getline(lines, line);) {
    const std::string_view content = trimmed(line);
    const bool is_number = is_digit(content[0]) || content[0] == '-';  // a member starts with its name
    if (is_number || (follows_number && content[0] == ']')) {
      text.pop_back();
      line = message(is_number && text.ends_with(',') ? " " : "", content);
    }
    text += line + '\n';
    follows_number = is_number;
  }
  return text;
}

ordered_json log_line(int64_t step, std::string_view split, const ordered_json& values) {
  ordered_json line = {{"step", step}, {"split", split}};
  line.update(values);
  return line;
}

MetricsLog::MetricsLog(const std::filesystem::path& path, int64_t step)
    : file_(path, OutputFile::Mode::append) {
  uintmax_t kept = 0;
  read_log(path, 0, [&](ordered_json& entry, uintmax_t end) {
    if (entry["step"] > step || entry["split"] == "test") return false;
    kept = end;
    return true;
  });
  std::filesystem::resize_file(path, kept);
}

void MetricsLog::add(int64_t step, std::string_view split, const ordered_json& values) {
  append_whole(file_, json_text(log_line(step, split, values), kOneLine));
}

std::vector<LoggedLoss> training_losses(const std::filesystem::path& log) {
  std::vector<LoggedLoss> losses;
  read_log(log, 0, [&](ordered_json& entry, uintmax_t /*end*/) {
    if (entry["split"] == "train" && entry["loss"].is_number())
      losses.push_back({entry["step"], entry["loss"]});
    return true;
  });
  return losses;
}

int64_t step_before_climb(std::span<const LoggedLoss> losses) {
  // One batch's loss is noisy. So the level is the lowest median of a stretch, and a little above it still
  // counts.
  constexpr size_t kStretches = 20;
  const size_t window = std::clamp<size_t>(losses.size() / 4, 1, 3),
               length = std::max(window, losses.size() / kStretches);
  double lowest = INFINITY, slack = 0;
  for (size_t first = 0; first + length <= losses.size(); first += length) {
    std::vector<double> values;
    for (const LoggedLoss& point : losses.subspan(first, length)) values.push_back(point.loss);
    std::ranges::sort(values);
    const double median = values[length / 2];
    if (median >= lowest) continue;
    lowest = median;
    slack = std::max(0.02 * std::abs(median), median - values[length / 4]);
  }
  int64_t step = 0;
  for (size_t first = 0; first + window <= losses.size(); ++first) {
    double sum = 0;
    for (const LoggedLoss& point : losses.subspan(first, window)) sum += point.loss;
    if (sum <= static_cast<double>(window) * (lowest + slack)) step = losses[first].step;
  }
  return step;
}

}  // namespace heed
