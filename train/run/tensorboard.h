// TensorBoard's event file of a run: the numbers of metrics.jsonl, as scalars such as train/loss.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "data/files/output_file.h"

namespace heed {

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
