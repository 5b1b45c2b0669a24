#include "data/text/shard_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <optional>

#include "core/error.h"
#include "core/log.h"
#include "core/parallel.h"
#include "data/text/shard.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

fs::path cache_folder() {
  for (const auto& [variable, below] :
       {std::pair{"HEED_CACHE", ""}, {"XDG_CACHE_HOME", "heed"}, {"HOME", ".cache/heed"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return ".cache/heed";
}

TokenRun ids_in(const MappedFile& shard, int64_t width) {
  return {shard, kShardHeaderBytes, (shard.size() - kShardHeaderBytes) / width, width};
}

// llm.c's header, with a hash of the ids in its unused end.
std::string header_for(const TokenRun& ids) {
  std::string header = shard_header(ids.width, ids.count);
  const uint64_t digest = digest_of(ids.contents, ids.offset);
  std::memcpy(header.data() + header.size() - sizeof(digest), &digest, sizeof(digest));
  return header;
}

std::optional<TokenRun> whole_shard(const fs::path& path, int64_t width) {
  if (access(path.c_str(), R_OK) != 0) return std::nullopt;
  const TokenRun ids = ids_in(MappedFile::open(path), width);
  const bool is_whole =
      ids.contents.size() >= ids.offset && ids.contents.part(0, ids.offset) == header_for(ids);
  return is_whole ? std::optional(ids) : std::nullopt;
}

// Writes the draft, which is open as `file`. Without locks, two writers would put the same bytes there.
void write_shard(FILE* file, const fs::path& draft, int64_t width,
                 const std::function<void(const TakeText&)>& make) {
  const auto check = [&](bool has_worked) {
    if (has_worked) return;
    throw Error(message("cannot write ", draft.string(), ": ", std::generic_category().message(errno),
                        "; HEED_CACHE names another folder for tokenized text"));
  };
  const auto write = [&](std::string_view bytes) {
    check(std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() && std::fflush(file) == 0);
  };
  check(fseeko(file, kShardHeaderBytes, SEEK_SET) == 0);
  make(write);
  check(ftruncate(fileno(file), ftello(file)) == 0 && fseeko(file, 0, SEEK_SET) == 0);
  write(header_for(ids_in(MappedFile::open(draft), width)));
}

}  // namespace

uint64_t digest_of(const MappedFile& contents, int64_t offset) {
  constexpr int64_t kBlock = 1 << 20;
  std::vector<size_t> digests((contents.size() - offset) / kBlock + 1);
  parallel_for(std::ssize(digests), 1, [&](int64_t i, int64_t) {
    digests[i] = std::hash<std::string>()(contents.part(offset + i * kBlock, kBlock));
  });
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(digests.data()), digests.size() * sizeof(size_t)});
}

TokenRun cached_shard(const std::string& recipe, int64_t width,
                      const std::function<void(const TakeText&)>& make) {
  const fs::path folder = cache_folder();
  const fs::path path = folder / message("tokens-", std::hex, std::hash<std::string>()(recipe), ".bin");
  if (const std::optional<TokenRun> found = whole_shard(path, width)) return *found;

  std::error_code ignored;
  fs::create_directories(folder, ignored);
  const fs::path draft = path.string() + ".draft";
  const std::unique_ptr<FILE, int (*)(FILE*)> file(
      fdopen(open(draft.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666), "r+b"), std::fclose);
  if (!file) {
    warn(message("cannot write in ", folder.string(),
                 ", so the tokens stay in memory; HEED_CACHE names another folder"));
    std::string bytes(kShardHeaderBytes, '\0');
    make([&](std::string_view ids) { bytes += ids; });
    return ids_in({"the tokenized text", std::move(bytes)}, width);
  }
  flock(fileno(file.get()), LOCK_EX);
  try {
    if (!whole_shard(path, width)) {
      write_shard(file.get(), draft, width, make);
      fs::rename(draft, path, ignored);  // If it failed, opening `path` says so.
    }
  } catch (...) {
    fs::remove(draft, ignored);
    throw;
  }
  fs::remove(draft, ignored);
  return ids_in(MappedFile::open(path), width);
}

}  // namespace heed
