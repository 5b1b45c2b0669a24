#include "data/files/mapped_file.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <atomic>
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <system_error>

#include "core/device.h"
#include "core/error.h"
#include "data/files/output_file.h"

namespace heed {
namespace {

constexpr int64_t kSmallestMapped = 1 << 20;
constexpr int64_t kMostMapped = 50'000;  // Linux allows a process 65,530 mappings of any kind
constexpr int64_t kBlock = 1 << 16;
constexpr int64_t kSampledBlocks = 16;

std::atomic<int64_t> mapped_files = 0;

// Touching a mapped page that its file no longer has raises SIGBUS. Inside try_copy(), it returns false
// instead.
thread_local sigjmp_buf* volatile copy_in_progress = nullptr;
struct sigaction previous_bus_action;

void on_bus_error(int signal, siginfo_t* /*info*/, void* context) {
  if (copy_in_progress != nullptr) {
    // Restoring the mask here spares each copy the system call that would save it.
    pthread_sigmask(SIG_SETMASK, &static_cast<ucontext_t*>(context)->uc_sigmask, nullptr);
    siglongjmp(*copy_in_progress, 1);
  }
  sigaction(signal, &previous_bus_action, nullptr);
  raise(signal);
}

void catch_bus_errors() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &previous_bus_action);
}

bool try_copy(void* to, const void* from, size_t bytes) {
  sigjmp_buf escape;
  if (sigsetjmp(escape, 0) != 0) {
    copy_in_progress = nullptr;
    return false;
  }
  copy_in_progress = &escape;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::memcpy(to, from, bytes);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  copy_in_progress = nullptr;
  return true;
}

[[noreturn]] void refuse_unreadable(const std::string& path) {
  refuse("cannot read ", path, ": ", std::generic_category().message(errno));
}

std::shared_ptr<const char> map(const std::string& path, int descriptor, int64_t size) {
  [[maybe_unused]] static const bool catching = (catch_bus_errors(), true);
  require(mapped_files < kMostMapped, "cannot read ", path, ": the data has more than ", kMostMapped,
          " files of 1 MiB or more; join some of them");
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (address == MAP_FAILED) refuse_unreadable(path);
  ++mapped_files;
  return {static_cast<const char*>(address), [address, size](const char*) {
            munmap(address, size);
            --mapped_files;
          }};
}

// Calls take(bytes) for each block of the gzip members that follow each other in `packed`, until it says no.
template <class Take>
void inflate_blocks(const MappedFile& packed, const Take& take) {
  z_stream stream = {};
  if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) throw OutOfMemory("out of memory for gzip");
  const std::unique_ptr<z_stream, int (*)(z_stream*)> cleanup(&stream, inflateEnd);
  std::string input;
  std::string output(kBlock, '\0');
  for (int64_t offset = 0;;) {
    if (stream.avail_in == 0) {
      input = packed.part(offset, kBlock);
      offset += std::ssize(input);
      stream.next_in = reinterpret_cast<Bytef*>(input.data());
      stream.avail_in = input.size();
    }
    stream.next_out = reinterpret_cast<Bytef*>(output.data());
    stream.avail_out = output.size();
    const int status = inflate(&stream, Z_NO_FLUSH);
    require(status == Z_OK || status == Z_STREAM_END, packed.path(), " is a gzip file that is ",
            status == Z_BUF_ERROR ? "cut short" : "damaged", "; fetch or pack it again");
    if (!take(std::string_view(output).substr(0, output.size() - stream.avail_out))) return;
    if (status != Z_STREAM_END) continue;
    if (stream.avail_in == 0 && offset == packed.size()) return;
    inflateReset(&stream);
  }
}

// Likewise for the frames of zstd.
template <class Take>
void unzstd_blocks(const MappedFile& packed, const Take& take) {
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> stream(ZSTD_createDCtx(), ZSTD_freeDCtx);
  if (!stream) throw OutOfMemory("out of memory for zstd");
  ZSTD_DCtx_setParameter(stream.get(), ZSTD_d_windowLogMax, 31);  // as `zstd --long=31` needs
  std::string output(kBlock, '\0');
  size_t missing = 0;  // 0 at the end of a frame
  for (int64_t offset = 0; offset < packed.size(); offset += kBlock) {
    const std::string input = packed.part(offset, kBlock);
    // zstd holds back a frame's last byte until it has given out all of the frame.
    for (ZSTD_inBuffer in = {input.data(), input.size(), 0}; in.pos < in.size;) {
      ZSTD_outBuffer out = {output.data(), output.size(), 0};
      missing = ZSTD_decompressStream(stream.get(), &out, &in);
      require(ZSTD_isError(missing) == 0, packed.path(), " is a zstd file that is damaged (",
              ZSTD_getErrorName(missing), "); fetch or pack it again");
      if (!take(std::string_view(output).substr(0, out.pos))) return;
    }
  }
  require(missing == 0, packed.path(), " is a zstd file that is cut short; fetch or pack it again");
}

}  // namespace

MappedFile MappedFile::open(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  struct stat status = {};
  if (!file || fstat(fileno(file.get()), &status) != 0) refuse_unreadable(path);
  if (status.st_size < kSmallestMapped) {
    std::string bytes(status.st_size, '\0');
    bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
    if (std::ferror(file.get()) != 0) refuse_unreadable(path);
    return {path, std::move(bytes)};
  }
  MappedFile result;
  result.path_ = path;
  result.bytes_ = map(path, fileno(file.get()), status.st_size);
  result.size_ = status.st_size;
  result.is_mapped_ = true;
  return result;
}

MappedFile::MappedFile(std::string path, std::string bytes)
    : path_(std::move(path)), size_(std::ssize(bytes)) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  bytes_ = {owner, owner->data()};
}

void MappedFile::read(int64_t offset, int64_t bytes, void* out) const {
  require(offset >= 0 && bytes >= 0 && bytes <= size_ - offset, path_, " has ", size_, " bytes, too few for ",
          bytes, " at offset ", offset);
  require(try_copy(out, bytes_.get() + offset, bytes), path_,
          " shrank, or its disk failed, while it was in use; restore it and run again");
}

std::string MappedFile::part(int64_t offset, int64_t bytes) const {
  std::string result(std::clamp<int64_t>(size_ - offset, 0, bytes), '\0');
  read(offset, std::ssize(result), result.data());
  return result;
}

void MappedFile::release_pages() const {
  if (is_mapped_) madvise(const_cast<char*>(bytes_.get()), size_, MADV_DONTNEED);
}

uint32_t MappedFile::checksum(int64_t whole_up_to) const {
  uint32_t sum = 0;
  const auto add_block = [&](int64_t offset) { sum = heed::checksum(part(offset, kBlock), sum); };
  if (size_ <= std::max(whole_up_to, kSampledBlocks * kBlock)) {
    for (int64_t offset = 0; offset < size_; offset += kBlock) add_block(offset);
  } else {
    for (int64_t i = 0; i < kSampledBlocks; ++i) add_block((size_ - kBlock) * i / (kSampledBlocks - 1));
  }
  return sum;
}

bool MappedFile::is_gzip() const { return part(0, 3) == "\x1f\x8b\x08"; }

// pzstd starts with a frame that is to be skipped, which has any of 16 numbers.
bool MappedFile::is_zstd() const {
  uint32_t magic = 0;
  if (size_ >= 4) read(0, 4, &magic);
  return magic == ZSTD_MAGICNUMBER || (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START;
}

// Unpacking twice finds the size first, so that nothing is allocated in vain or grown by doubling.
MappedFile MappedFile::unpacked(int64_t enough) const {
  const auto for_each_block = [&](const auto& take) {
    int64_t taken = 0;
    const auto wants_more = [&](std::string_view block) {
      take(block);
      return (taken += std::ssize(block)) < enough;
    };
    is_gzip() ? inflate_blocks(*this, wants_more) : unzstd_blocks(*this, wants_more);
  };
  constexpr int64_t kAlwaysFits = 1 << 24;  // spares most small files the look at the system
  thread_local int64_t since_look = 0;
  int64_t room = -1;
  int64_t size = 0;
  for_each_block([&](std::string_view block) {
    size += std::ssize(block);
    if (room < 0) {
      since_look += std::ssize(block);
      if (since_look <= kAlwaysFits) return;
      since_look = 0;
      room = std::max<int64_t>(available_memory(Device::cpu) - 2 * kAlwaysFits, 0);  // until the next look
    }
    require(size <= room, path_, " unpacks to more than the ", room, " bytes of free memory; unpack it with ",
            is_gzip() ? "gunzip" : "unzstd", ", and it will be read from the disk");
  });
  std::string bytes;
  bytes.reserve(size);
  for_each_block([&](std::string_view block) { bytes += block; });
  return {path_, std::move(bytes)};
}

}  // namespace heed
