#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "support/scratch.h"

namespace heed::test {

// The base of a suite that writes data files, in a folder that goes with the test.
class WithDataFiles : public testing::Test, private Scratch {
 protected:
  std::string at(const std::string& name) const { return path() / name; }
  std::string write(const std::string& name, const std::string& bytes) const {
    return Scratch::write(name, bytes);
  }
};

// A token shard as llm.c writes it: version 1 or 7.
inline std::string shard_of(const std::vector<uint32_t>& ids, uint32_t version = 1) {
  std::string bytes;
  const auto append = [&](uint32_t value, int width) {
    for (int i = 0; i < width; ++i) bytes += static_cast<char>(value >> (8 * i));
  };
  append(version == 7 ? 20240801 : 20240520, 4);
  append(version, 4);
  append(ids.size(), 4);
  bytes.resize(1024);
  for (const uint32_t id : ids) append(id, version == 7 ? 4 : 2);
  return bytes;
}

// A zstd frame that holds `text`, of at most 128 KiB, as one raw block.
inline std::string zstd_frame(const std::string& text) {
  const size_t block = text.size() << 3 | 1;
  return std::string("\x28\xb5\x2f\xfd\0\x38", 6) + std::string(reinterpret_cast<const char*>(&block), 3) +
         text;
}

// What `action` says on standard error.
template <class Action>
std::string messages_of(const Action& action) {
  testing::internal::CaptureStderr();
  try {
    action();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  return testing::internal::GetCapturedStderr();
}

}  // namespace heed::test
