#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace heed {

// A file's bytes, which any thread may read. Copying shares them.
class MappedFile {
 public:
  // Maps a large file, so that it may exceed RAM, and reads a small one. No descriptor stays open.
  static MappedFile open(const std::string& path);
  // Bytes that were made from the file at `path`.
  MappedFile(std::string path, std::string bytes);

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }
  // Only for files that nobody rewrites in place: unlike read(), it does not survive one that shrinks.
  std::string_view bytes() const { return {bytes_.get(), static_cast<size_t>(size_)}; }

  // Throws if the file has shrunk since it was mapped.
  void read(int64_t offset, int64_t bytes, void* out) const;
  // Shorter than `bytes` where the file ends first.
  std::string part(int64_t offset, int64_t bytes) const;
  // Gives back the memory of the pages that were read so far. They stay readable.
  void release_pages() const;

  // The CRC-32 of everything, or of evenly spread blocks if there are more than `whole_up_to` bytes.
  uint32_t checksum(int64_t whole_up_to) const;

  bool is_gzip() const;
  bool is_zstd() const;
  // Of either, in memory. It may stop once it has `enough` bytes.
  MappedFile unpacked(int64_t enough = INT64_MAX) const;

 private:
  MappedFile() = default;

  std::string path_;
  std::shared_ptr<const char> bytes_;
  int64_t size_ = 0;
  bool is_mapped_ = false;
};

}  // namespace heed
