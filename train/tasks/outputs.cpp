#include "train/tasks/outputs.h"

#include <fnmatch.h>
#include <sys/xattr.h>

#include <array>
#include <cerrno>

#include "data/files/array.h"
#include "data/files/find.h"
#include "data/images/image.h"
#include "train/config/keys.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAttribute = "user.heed";

std::string mark_of(Output purpose, uint32_t crc) { return message(static_cast<int>(purpose), ' ', crc); }

// Empty if the file has none, and nothing on a file system without extended attributes.
std::optional<std::string> mark_on(const fs::path& file) {
  std::array<char, 32> text = {};
  const ssize_t length = getxattr(file.c_str(), kAttribute, text.data(), text.size());
  if (length < 0 && errno == ENOTSUP) return std::nullopt;
  return std::string(text.data(), std::max<ssize_t>(length, 0));
}

// Images and tokens need no mark: written again by heed, they give the very same bytes.
bool has_heeds_encoding(const fs::path& file, std::string_view bytes, Output purpose) try {
  if (purpose == Output::pixels)
    return bytes.starts_with("\x89PNG") && encode_png(decode_image(file, bytes)) == bytes;
  return purpose == Output::tokens && bytes.starts_with(encode_npy({}, Array::open(file).shape()));
} catch (const InputError&) {
  return false;
}

bool is_within(const fs::path& file, const std::string& source) {
  std::error_code ignored;
  const fs::path real = fs::weakly_canonical(file, ignored);
  const std::string start = fs::weakly_canonical(fs::absolute(source, ignored), ignored);
  return real.native().starts_with(start + '/') ||
         fnmatch(start.c_str(), real.c_str(), FNM_PATHNAME | FNM_LEADING_DIR) == 0;
}

}  // namespace

void require_not_a_source(const std::string& what, const fs::path& path, const std::string& input,
                          const Config& config) {
  require(!is_reserved_by_a_run(path), what, ' ', path.string(), " belongs to a run; choose another name");
  std::error_code absent;
  if (!fs::exists(path, absent)) return;
  // A table of results may lie among the images that it labels.
  const bool is_read = fs::is_regular_file(path) &&
                       !mark_on(path).value_or("").starts_with(message(static_cast<int>(Output::text), ' '));
  const auto is_part_of = [&](const std::string& source) {
    return fs::equivalent(source, path, absent) || (is_read && !source.empty() && is_within(path, source));
  };
  require(!is_part_of(input), what, ' ', path.string(),
          fs::equivalent(input, path, absent) ? " is the INPUT itself" : " is part of INPUT",
          "; choose another name");
  Config copy = config;
  for (const config::Key& each : config::keys_of(copy)) {
    if (!each.has(config::kDataFiles)) continue;
    for (const config::Value& source : each.write().as_list()) {
      require(!source.text.starts_with('/') || !is_part_of(source.text), what, ' ', path.string(),
              " is the run's data, in ", each.name, "; choose another name");
    }
  }
}

void require_replaceable(const std::string& what, const fs::path& file, Output purpose) {
  std::error_code absent;
  require(!fs::is_directory(file, absent), what, " '", file.string(), "' must name a file");
  require(!fs::is_symlink(file, absent) || fs::exists(file, absent), what, ' ', file.string(),
          " is a broken link");
  if (!fs::is_regular_file(file, absent) || fs::is_empty(file) || fs::equivalent(file, "/dev/stdout", absent))
    return;
  const MappedFile old = MappedFile::open(file);
  const std::optional<std::string> mark = mark_on(file);
  // Where nothing can be marked, the user's word is taken for a file of the same kind.
  const bool is_of_the_kind = purpose == Output::text ? old.part(0, 4096).find('\0') == std::string::npos
                                                      : purpose == Output::weights && old.part(8, 1) == "{";
  const bool is_marked =
      mark ? !mark->empty() && *mark == mark_of(purpose, checksum(old.bytes())) : is_of_the_kind;
  require(is_marked || has_heeds_encoding(file, old.bytes(), purpose), what, ' ', file.string(),
          " exists, and is not an earlier result of this kind as heed wrote it; remove it, or choose another "
          "name");
}

void require_output_file(const std::string& what, const fs::path& file, Output purpose) {
  const fs::path folder = fs::absolute(file).parent_path();
  require_replaceable(what, file, purpose);
  require(is_directory(folder), what, ": the folder ", folder.string(), " does not exist");
}

void write_output(const fs::path& file, Output purpose, const std::function<void(OutputFile&)>& write) {
  std::error_code ignored;
  if (fs::equivalent(file, "/dev/stdout", ignored)) {  // which the shell may have opened to append
    OutputFile out(file, OutputFile::Mode::append);
    return write(out);
  }
  OutputFile out(file);
  try {
    write(out);
  } catch (...) {
    fs::resize_file(file, 0, ignored);
    throw;
  }
  const std::string mark = mark_of(purpose, out.checksum_written());
  fsetxattr(out.descriptor(), kAttribute, mark.data(), mark.size(), 0);
}

void write_output(const fs::path& file, Output purpose, std::string_view bytes) {
  write_output(file, purpose, [&](OutputFile& out) { out.write(bytes); });
}

}  // namespace heed
