#pragma once

#include <gtest/gtest.h>

#include "support/devices.h"
#include "support/scratch.h"
#include "train/config/load.h"
#include "train/run/pretrained/pretrained.h"

namespace heed::test {

using Words = std::vector<std::string>;

class ConfigFiles : public testing::Test, protected Scratch {
 protected:
  // Loads `text`, whose last line is followed by a data.path.
  Config load(const std::string& text, const Words& overrides = {}) const {
    return load_config(write("my.yaml", text + "\ndata.path: a.txt\n"), overrides);
  }

  testing::AssertionResult refuses(const std::string& text, const Words& words,
                                   const Words& overrides = {}) const {
    return is_refused([&] { load(text, overrides); }, words);
  }

  std::filesystem::path folder = path();
};

}  // namespace heed::test
