#include "train/run/folder.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "support/scratch.h"

namespace heed::test {
namespace {

TEST(MetricsLog, KeepsAllDigits) {
  const Scratch scratch;
  MetricsLog(scratch.path() / "log", 0).add(3, "train", {{"loss", 0.1 + 0.2}});
  EXPECT_EQ(scratch.read("log"), "{\"step\":3,\"split\":\"train\",\"loss\":0.30000000000000004}\n");
}

TEST(MetricsLog, DropsWhatFollowsTheCheckpoint) {
  const Scratch scratch;
  const std::string kept = "{\"step\":1,\"split\":\"train\"}\n\n{\"step\":2,\"split\":\"validation\"}\n";
  for (const std::string& tail :
       {std::string(), std::string("{\"step\":3,\"split\":\"train\"}\n"),
        std::string("{\"step\":2,\"split\":\"test\"}\n"), std::string("{\"step\":2}"), std::string("{\"ste"),
        std::string(9, '\0') + "\n"}) {
    scratch.write("log", kept + tail);
    MetricsLog(scratch.path() / "log", 2).add(3, "train", {{"loss", 1}});
    EXPECT_EQ(scratch.read("log"), kept + "{\"step\":3,\"split\":\"train\",\"loss\":1}\n");
  }
}

}  // namespace
}  // namespace heed::test
