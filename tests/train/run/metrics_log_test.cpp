#include "train/run/metrics_log.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "support/scratch.h"

namespace heed::test {
namespace {

TEST(MetricsLog, KeepsAllDigits) {
  const Scratch scratch;
  MetricsLog(scratch.path() / "log", 0).add(3, "train", {{"loss", 0.1 + 0.2}});
  EXPECT_EQ(scratch.read("log"), "{\"step\":3,\"split\":\"train\",\"loss\":0.30000000000000004}\n");
}

TEST(MetricsText, PutsOnlyListsOfNumbersOnOneLine) {
  EXPECT_EQ(metrics_text({{"a", {-1, 2.5}}, {"1", {"3"}}}),
            "{\n  \"a\": [-1, 2.5],\n  \"1\": [\n    \"3\"\n  ]\n}\n");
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

TEST(MetricsLog, TheClimbStartsWhereTheLossLeavesItsLowestLevel) {
  const auto before_climb = [](const std::vector<double>& values) {
    std::vector<LoggedLoss> losses;
    losses.reserve(values.size());
    for (const double loss : values) losses.push_back({10 * (std::ssize(losses) + 1), loss});
    return step_before_climb(losses);
  };
  EXPECT_EQ(before_climb({}), 0);
  EXPECT_EQ(before_climb({5, 9, 1e9}), 10);
  EXPECT_EQ(before_climb({5, 4, 3}), 30);
  EXPECT_EQ(before_climb({5, 4, 3, 2.5, 2.2, 2, 2, 2, 2.5, 4, 9, 80}), 60);
  // Neither a spike that the run got over nor one lucky batch counts.
  EXPECT_EQ(before_climb({5, 3, 2, 1.9, 2, 30, 4, 2, 2, 2, 2, 2, 3, 70}), 100);
  std::mt19937 generator(1);
  std::vector<double> plateau(600);
  for (double& loss : plateau) loss = std::normal_distribution(0.45, 0.05)(generator);
  plateau.insert(plateau.end(), {1, 5, 90});
  EXPECT_GE(before_climb(plateau), 5900);
  EXPECT_LE(before_climb(plateau), 6000);
}

}  // namespace
}  // namespace heed::test
