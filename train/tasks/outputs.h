// The files that `predict` writes. heed replaces only what it made for the same purpose.
#pragma once

#include "data/files/output_file.h"
#include "train/config/config.h"

namespace heed {

enum class Output : uint8_t { text = 0, weights = 1, tokens = 2, pixels = 3 };  // as files are marked

// Refuses a path that is a run's own, INPUT or the run's data, or a file among those two that heed would
// read. `what` starts the message.
void require_not_a_source(const std::string& what, const std::filesystem::path& path,
                          const std::string& input, const Config& config);

// Refuses a file that exists, unless it is empty or is still as heed wrote it for this purpose.
void require_replaceable(const std::string& what, const std::filesystem::path& file, Output purpose);
// The same for a file that the user has named, whose folder must exist.
void require_output_file(const std::string& what, const std::filesystem::path& file, Output purpose);

// In place, as the name may be a link's or a device's. A failure leaves the file empty.
void write_output(const std::filesystem::path& file, Output purpose,
                  const std::function<void(OutputFile&)>& write);
void write_output(const std::filesystem::path& file, Output purpose, std::string_view bytes);

}  // namespace heed
