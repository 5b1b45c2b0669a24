// The types of keys that hold sizes, paths and commands. layers/keys.h has the plain ones.
#pragma once

#include "layers/keys.h"
#include "train/config/config.h"

namespace heed::config {

// An amount of memory. GiB are 2³⁰ bytes and GB 10⁹.
struct Bytes {
  static std::string expected() { return "a size of 1MiB or more with its unit, such as 8GiB or 500MB"; }
  static std::optional<int64_t> read(const Value& value);
  static Value write(int64_t bytes) { return Count::write(bytes); }
};

std::string bytes_text(int64_t bytes);  // such as "1.25 GiB"

// A shell command, in which {here} stands for the folder of the config.
struct Command {
  static std::string expected() { return "a shell command, or null"; }
  static std::optional<std::string> read(const Value& value);
  static Value write(const std::string& command) { return command.empty() ? Value{} : Word::write(command); }
};

// Paths are read as absolute ones.
struct Path {
  static std::string expected() { return "a path"; }
  static std::optional<std::string> read(const Value& value);
  static Value write(const std::string& path) { return Word::write(path); }
};

struct Paths {
  static std::string expected() { return "a file, a folder, a glob or a list of them"; }
  static std::optional<std::vector<std::string>> read(const Value& value);
  static Value write(const std::vector<std::string>& paths);
};

// Names of parameters, in which * stands for any text.
struct Patterns {
  static std::string expected() { return R"(a pattern or a list of them, such as ["blocks.*.mlp.*"])"; }
  static std::optional<std::vector<std::string>> read(const Value& value) { return read_list(Text(), value); }
  static Value write(const std::vector<std::string>& patterns) { return Paths::write(patterns); }
};

struct Split {
  static std::string expected() { return kShare.expected() + ", or paths, or null"; }
  static std::optional<HeldOut> read(const Value& value);
  static Value write(const HeldOut& split);
};

// data.validation and data.test, for a task that holds out shares or files.
Keys held_out_keys(DataConfig& data);

}  // namespace heed::config
