// A run's log: metrics.jsonl, with one object a line, and in tensorboard.cpp the same as an event file.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <vector>

#include "data/files/output_file.h"

namespace heed {

// Hands on each whole line from the byte `begin` on, and where it ends, until `take` returns false.
using TakeEntry = std::function<bool(nlohmann::ordered_json& entry, uintmax_t end)>;
void read_log(const std::filesystem::path& path, uintmax_t begin, const TakeEntry& take);

// Adds to a file that was opened to append. A failure leaves no part of `bytes` in it.
void append_whole(OutputFile& file, std::string_view bytes);

// As json_text, but with each list of numbers on one line.
std::string metrics_text(const nlohmann::ordered_json& metrics);

nlohmann::ordered_json log_line(int64_t step, std::string_view split, const nlohmann::ordered_json& values);

class MetricsLog {
 public:
  // Goes on after `step`. What a stopped process logged past it, a torn line and the test score are dropped.
  MetricsLog(const std::filesystem::path& path, int64_t step);

  // Logs the step, the split and every member of `values`. A failure leaves no part of the line.
  void add(int64_t step, std::string_view split, const nlohmann::ordered_json& values);
  void sync() const { file_.sync(); }

 private:
  OutputFile file_;
};

struct LoggedLoss {
  int64_t step;
  double loss;
};
std::vector<LoggedLoss> training_losses(const std::filesystem::path& log);

// The last step at which the loss was still about as low as it has been, or 0.
int64_t step_before_climb(std::span<const LoggedLoss> losses);

// The numbers of the log for TensorBoard, as scalars such as train/loss.
class EventFile {
 public:
  // Starts a file with all of `log`, and empties the earlier ones. So no reader meets a step that a resume
  // or a rewind has dropped.
  EventFile(const std::filesystem::path& run, const std::filesystem::path& log);

  // Takes a line of the log.
  void add(const nlohmann::ordered_json& line);

 private:
  OutputFile file_;
};

// Of the event files that heed wrote. They are emptied and not removed, as a TensorBoard that is running
// would never get past a file that has gone.
bool has_events(const std::filesystem::path& run);
void drop_events(const std::filesystem::path& run, const std::filesystem::path& spared = {});

}  // namespace heed
