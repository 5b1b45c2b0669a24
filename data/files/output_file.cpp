#include "data/files/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "core/log.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const fs::path& path, int code) {
  const bool no_room = code == ENOSPC || code == EDQUOT || code == EFBIG;
  throw Error(message("cannot write ", path.string(), ": ", std::generic_category().message(code),
                      no_room ? ". Make room, then run the same command again" : ""));
}

}  // namespace

uint32_t checksum(std::string_view bytes, uint32_t so_far) {
  if (bytes.empty()) return so_far;  // zlib starts anew when it is given a null pointer
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

OutputFile::OutputFile(fs::path path, Mode mode)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(),
                       O_WRONLY | O_CREAT | O_CLOEXEC | (mode == Mode::append ? O_APPEND : O_TRUNC), 0666)) {
  if (descriptor_ < 0) fail_to_write(path_, errno);
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write(std::string_view bytes) {
  bytes_written_ += std::ssize(bytes);
  checksum_written_ = checksum(bytes, checksum_written_);
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write(path_, errno);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void OutputFile::sync() const {
  if (fsync(descriptor_) != 0) fail_to_write(path_, errno);
}

bool OutputFile::try_lock() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  // Some cluster file systems are mounted without locks.
  warn(message("cannot lock ", path_.string(), ", so make sure that no other process trains there"));
  return true;
}

void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_to_write(folder, errno);
  const int code = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  if (code != 0 && code != EINVAL) fail_to_write(folder, code);  // EINVAL: this file system cannot do it
}

fs::path draft_of(const fs::path& path) { return path.string() + ".new"; }

void replace_file(const fs::path& path, std::string_view text, bool syncs) try {
  OutputFile file(draft_of(path));
  file.write(text);
  if (syncs) file.sync();
  fs::rename(draft_of(path), path);
  if (syncs) sync_folder(path.parent_path());
} catch (...) {
  std::error_code ignored;
  fs::remove(draft_of(path), ignored);
  throw;
}

}  // namespace heed
