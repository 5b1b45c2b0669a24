#include "data/files/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <cstdlib>
#include <optional>
#include <system_error>

#include "core/error.h"
#include "core/log.h"
#include "data/files/decoder.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const fs::path& path, int code, const char* advice = nullptr) {
  const bool no_room = code == ENOSPC || code == EDQUOT || code == EFBIG;
  if (advice == nullptr) advice = no_room ? ". Make room, then run the same command again" : "";
  const std::string text =
      message("cannot write ", path.string(), ": ", std::generic_category().message(code), advice);
  if (no_room && code != EFBIG) throw NoRoom(text);
  throw Error(text);
}

fs::path path_of(int descriptor) { return message("/proc/self/fd/", descriptor); }

}  // namespace

uint32_t checksum(std::string_view bytes, uint32_t so_far) {
  if (bytes.empty()) return so_far;  // zlib starts anew when it is given a null pointer
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

OutputFile::OutputFile(fs::path path, Mode mode, const char* advice)
    : path_(std::move(path)), advice_(advice) {
  const int flag = mode == Mode::replace ? O_TRUNC : mode == Mode::append ? O_APPEND : 0;
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flag, 0666);
  check(descriptor_ >= 0);
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::check(bool has_worked) const {
  if (!has_worked) fail_to_write(path_, errno, advice_);
}

void OutputFile::write(std::string_view bytes) {
  bytes_written_ += std::ssize(bytes);
  checksum_written_ = checksum(bytes, checksum_written_);
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void OutputFile::seek(int64_t offset) const { check(lseek(descriptor_, offset, SEEK_SET) == offset); }
void OutputFile::truncate() const { check(ftruncate(descriptor_, lseek(descriptor_, 0, SEEK_CUR)) == 0); }
void OutputFile::sync() const { check(fsync(descriptor_) == 0); }
void OutputFile::wait_for_lock() const { flock(descriptor_, LOCK_EX); }

bool OutputFile::try_lock() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  // Some cluster file systems are mounted without locks.
  warn(message("cannot lock ", path_.string(), ", so make sure that no other process trains there"));
  return true;
}

TemporaryFile::TemporaryFile() : file_(std::tmpfile(), std::fclose) {
  if (!file_) fail_to_write("a temporary file", errno);
}

std::string TemporaryFile::path() const { return path_of(fileno(file_.get())); }

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail_to_write(folder, error.value());
}

void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_to_write(folder, errno);
  const int code = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  if (code != 0 && code != EINVAL) fail_to_write(folder, code);  // EINVAL: this file system cannot do it
}

fs::path draft_of(const fs::path& path) { return path.string() + ".new"; }

AtomicFile::~AtomicFile() {
  if (is_draft()) unlink(path().c_str());
}

bool AtomicFile::is_draft() const {
  struct stat held = {}, named = {};
  return fstat(descriptor(), &held) == 0 && stat(path().c_str(), &named) == 0 && held.st_ino == named.st_ino;
}

void AtomicFile::commit(bool syncs) {
  if (syncs) sync();
  fs::rename(path(), target_);
  if (syncs) sync_folder(target_.parent_path());
}

void replace_file(const fs::path& path, std::string_view text, bool syncs) {
  AtomicFile file(path);
  file.write(text);
  file.commit(syncs);
}

fs::path cache_folder() {
  for (const auto& [variable, below] :
       {std::pair{"HEED_CACHE", ""}, {"XDG_CACHE_HOME", "heed"}, {"HOME", ".cache/heed"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return ".cache/heed";
}

bool write_cache_file(const fs::path& path, const std::function<bool()>& is_whole,
                      const std::function<void(OutputFile&)>& write, bool syncs, const char* advice) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::optional<AtomicFile> file;
  do {  // A writer that fails takes the draft that the others wait for with it.
    try {
      file.emplace(path, OutputFile::Mode::update, advice);
    } catch (const Error&) {
      return false;
    }
    file->wait_for_lock();
    if (is_whole()) return true;
  } while (!file->is_draft());
  write(*file);
  try {
    file->commit(syncs);
  } catch (const fs::filesystem_error&) {
    // Without locks, two writers put the same bytes in the same draft, and only the first can commit it.
    if (!is_whole()) throw;
  }
  return true;
}

HeldFolder::HeldFolder(fs::path folder, const char* mark)
    : name_(std::move(folder)),
      folder_(opendir(name_.c_str()), closedir),
      mark_(name_ / mark, OutputFile::Mode::append) {
  if (!folder_) throw Error(message("cannot open the folder ", name_.string()));
}

fs::path HeldFolder::handle() const { return path_of(dirfd(folder_.get())); }

void HeldFolder::require_own() const {
  std::error_code gone;
  if (!fs::equivalent(handle() / mark_.path().filename(), path_of(mark_.descriptor()), gone))
    throw Error(
        message(name_.string(), " was deleted, or moved to another disk, while heed was writing to it"));
}

fs::path HeldFolder::location() const {
  require_own();
  std::error_code gone;
  return fs::equivalent(name_, handle(), gone) ? name_ : fs::canonical(handle());
}

void HeldFolder::use(const std::function<void(const fs::path&)>& work) const {
  require_own();
  try {
    work(handle());
  } catch (const std::exception& error) {
    throw Error(replaced(error.what(), handle().native(), location().native()));
  }
}

}  // namespace heed
