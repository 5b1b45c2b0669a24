#include "train/config/types.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/error.h"
#include "core/text.h"
#include "data/files/decoder.h"
#include "train/config/keys.h"

namespace heed::config {
namespace {

namespace fs = std::filesystem;
using Kind = Value::Kind;

// Drops `.` and `..` without changing the file that the path names, even where it passes through a link.
fs::path tidied(const fs::path& absolute) {
  fs::path result;
  for (const fs::path& part : absolute) {
    if (part == "..") {
      std::error_code missing;
      const fs::path target = fs::is_symlink(result, missing) ? fs::canonical(result, missing) : result;
      result = (target.empty() ? result : target).parent_path();
    } else if (part != "." && !part.empty()) {
      result /= part;
    }
  }
  return result;
}

}  // namespace

std::optional<int64_t> Bytes::read(const Value& value) {
  std::string text = lowercase(value.text);
  std::erase(text, ' ');
  const size_t unit_at = std::min(text.find_first_of("kmgtb"), text.size());
  const std::string unit = text.substr(unit_at);
  const size_t power = unit.empty() ? 0 : std::string_view("bkmgt").find(unit[0]);
  const std::string suffix = power == 0 ? unit : unit.substr(1);
  const bool is_binary = power > 0 && (suffix.empty() || suffix == "i" || suffix == "ib");
  if (!is_binary && !suffix.empty() && suffix != "b") return std::nullopt;
  const double bytes =
      Value{.text = text.substr(0, unit_at)}.number().value_or(0) * std::pow(is_binary ? 1024 : 1000, power);
  return bytes >= 0x1p20 && bytes <= 0x1p53 ? std::optional(static_cast<int64_t>(bytes)) : std::nullopt;
}

std::string bytes_text(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 0x1p30) return fmt::format("{:.2f} GiB", size * 0x1p-30);
  return size >= 0x1p20 ? fmt::format("{:.1f} MiB", size * 0x1p-20)
                        : fmt::format("{:.1f} KiB", size * 0x1p-10);
}

std::optional<std::string> Command::read(const Value& value) {
  if (value.kind == Kind::null) return "";
  if (!value.is_scalar()) return std::nullopt;
  const std::string folder = replaced(tidied(value.source->folder).string(), "'", R"('\'')");
  return replaced(value.text.substr(0, value.text.find_last_not_of('\n') + 1), "{here}",
                  message('\'', folder, '\''));
}

std::optional<std::string> Path::read(const Value& value) {
  constexpr size_t kMaxPath = 4096;
  std::string path = value.text;
  if (path.empty() || path.size() > kMaxPath || path.find('\0') != std::string::npos) return std::nullopt;
  if (path == "~" || path.starts_with("~/")) {
    const char* home = std::getenv("HOME");
    require(home != nullptr, value.origin(), ": HOME is not set, so write ", shown(path), " in full");
    path = home + path.substr(1);
  }
  return tidied(value.source->folder / path).string();
}

std::optional<std::vector<std::string>> Paths::read(const Value& value) {
  return value.as_list().empty() ? std::nullopt : read_list(Path(), value);
}

Value Paths::write(const std::vector<std::string>& paths) {
  if (paths.empty()) return {.kind = Kind::list};
  return paths.size() == 1 ? Path::write(paths[0]) : write_list<Path>(paths);
}

std::optional<HeldOut> Split::read(const Value& value) {
  if (value.kind == Kind::null) return HeldOut{};
  if (const std::optional<double> fraction = kShare.read(value)) return HeldOut{.fraction = *fraction};
  // What looks like a number is a wrong fraction, such as 10, 0,1 or 10%, and not the name of a file.
  const bool numeric = value.text.find_first_not_of("0123456789+-.,%") == std::string::npos &&
                       value.text.find_first_of("0123456789") != std::string::npos;
  if (value.kind == Kind::plain && (numeric || value.number())) return std::nullopt;
  const auto paths = Paths::read(value);
  return paths ? std::optional(HeldOut{.paths = *paths}) : std::nullopt;
}

Value Split::write(const HeldOut& split) {
  if (!split.paths.empty()) return Paths::write(split.paths);
  return split.fraction > 0 ? Number::write(split.fraction) : Value{};
}

Keys held_out_keys(DataConfig& data) {
  return {key("data.validation", data.validation, Split{}, kDataFiles | kSplitsData),
          key("data.test", data.test, Split{}, kDataFiles | kSplitsData)};
}

}  // namespace heed::config
