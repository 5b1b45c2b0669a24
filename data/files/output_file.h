// Writing that reports every failure, and that survives a crash once it has been synced.
#pragma once

#include <dirent.h>

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <string_view>

#include "core/error.h"

namespace heed {

// The disk or the user's quota is full.
struct NoRoom : Error {
  using Error::Error;
};

// The CRC-32 of zlib and gzip. `so_far` is that of the bytes that came before.
uint32_t checksum(std::string_view bytes, uint32_t so_far = 0);

class OutputFile {
 public:
  enum class Mode : uint8_t { replace, append, update };  // `update` starts at 0, but empties nothing

  // `advice` ends the message of a failure, in place of the usual one for a full disk.
  explicit OutputFile(std::filesystem::path path, Mode mode = Mode::replace, const char* advice = nullptr);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::string_view bytes);  // unbuffered
  void seek(int64_t offset) const;
  void truncate() const;  // where the next write would start
  void sync() const;
  // Takes a lock that lasts until the file is closed or the process dies. False if another process has it.
  bool try_lock() const;
  void wait_for_lock() const;

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t bytes_written() const { return bytes_written_; }
  uint32_t checksum_written() const { return checksum_written_; }

 private:
  void check(bool has_worked) const;

  std::filesystem::path path_;
  const char* advice_;
  int descriptor_;
  int64_t bytes_written_ = 0;
  uint32_t checksum_written_ = 0;
};

// A file without a name, which goes with this object or the process. Child processes can open its path too.
class TemporaryFile {
 public:
  TemporaryFile();
  std::string path() const;

 private:
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
};

void make_folder(const std::filesystem::path& folder);  // with those above it

// Makes the names in a folder durable.
void sync_folder(const std::filesystem::path& folder);

// Where the next version of a file or folder is written before it is renamed.
std::filesystem::path draft_of(const std::filesystem::path& path);

// Writes draft_of(target), and removes that unless it is committed. Whatever happens, `target` holds all of
// its old content or all of the new: after a power cut, only if the commit `syncs`.
class AtomicFile : public OutputFile {
 public:
  explicit AtomicFile(std::filesystem::path target, Mode mode = Mode::replace, const char* advice = nullptr)
      : OutputFile(draft_of(target), mode, advice), target_(std::move(target)) {}
  ~AtomicFile();

  void commit(bool syncs);
  // False once this or another writer of the same draft has committed or removed it.
  bool is_draft() const;

 private:
  std::filesystem::path target_;
};

// An AtomicFile, written in one go.
void replace_file(const std::filesystem::path& path, std::string_view text, bool syncs = true);

std::filesystem::path cache_folder();  // for tokenized text and decoded frames; it may not exist yet

// Makes a file of the cache with `write`, which starts at offset 0 and must truncate. Processes take turns,
// and one that then finds that the file `is_whole` writes nothing. False if the folder cannot be written.
bool write_cache_file(const std::filesystem::path& path, const std::function<bool()>& is_whole,
                      const std::function<void(OutputFile&)>& write, bool syncs, const char* advice);

// A folder that one process writes for a long time. It is held open, so writes follow it when it is moved,
// and never land in another folder that has taken its name.
class HeldFolder {
 public:
  // `mark` is a file in it, made if it is absent, which carries the lock.
  HeldFolder(std::filesystem::path folder, const char* mark);
  bool try_lock() const { return mark_.try_lock(); }

  // These two throw once the folder has been deleted or emptied.
  std::filesystem::path location() const;  // where it lies now
  // Gives `work` a path that leads to the folder for as long as it is held.
  void use(const std::function<void(const std::filesystem::path&)>& work) const;

 private:
  std::filesystem::path handle() const;
  void require_own() const;

  std::filesystem::path name_;
  std::unique_ptr<DIR, int (*)(DIR*)> folder_;
  OutputFile mark_;
};

}  // namespace heed
