// Writing that reports every failure, and that survives a crash once it has been synced.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace heed {

// The CRC-32 of zlib and gzip. `so_far` is that of the bytes that came before.
uint32_t checksum(std::string_view bytes, uint32_t so_far = 0);

class OutputFile {
 public:
  enum class Mode : uint8_t { replace, append };

  explicit OutputFile(std::filesystem::path path, Mode mode = Mode::replace);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::string_view bytes);  // unbuffered
  void sync() const;
  // Takes a lock that lasts until the file is closed or the process dies. False if another process has it.
  bool try_lock() const;

  int64_t bytes_written() const { return bytes_written_; }
  uint32_t checksum_written() const { return checksum_written_; }

 private:
  std::filesystem::path path_;
  int descriptor_;
  int64_t bytes_written_ = 0;
  uint32_t checksum_written_ = 0;
};

// Makes the names in a folder durable.
void sync_folder(const std::filesystem::path& folder);

// Where the next version of a file or folder is written before it is renamed.
std::filesystem::path draft_of(const std::filesystem::path& path);

// Whatever happens, `path` holds all of its old content or all of `text`: after a power cut, only if it
// `syncs`. A failure leaves no draft.
void replace_file(const std::filesystem::path& path, std::string_view text, bool syncs = true);

}  // namespace heed
