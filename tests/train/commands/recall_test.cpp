#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

using Recall = OnEachDevice;
HEED_ON_EACH_DEVICE(Recall);

Words small_recall() {
  return {std::filesystem::absolute("configs/recall.yaml"),
          "run.dir=run",
          "pairs=[2,3]",
          "vocabulary=16",
          "examples=50",
          "width=32",
          "batch=16",

          "warmup=20"};
}

TEST_P(Recall, TheDeltaRuleLearnsItAndAnUntrainedModelGuesses) {
  const Sandbox box(device());
  const json guessed = box.result(small_recall() + Words{"steps=1", "run.dir=guess"})["validation"];
  EXPECT_LT(guessed["accuracy"], 0.3);
  box.result(small_recall() + Words{"steps=1200"});
  const json test = box.result({"eval", "run"});
  EXPECT_GT(test["accuracy_2"], 0.9);
  EXPECT_GT(test["accuracy_3"], 0.9);
  EXPECT_DOUBLE_EQ(test["accuracy"],
                   (test["accuracy_2"].get<double>() + test["accuracy_3"].get<double>()) / 2);
  EXPECT_TRUE(box.result({"eval", "run", "pairs=6"}).contains("accuracy_6"));
}

TEST(RecallConfig, RefusesWhatCannotBeAsked) {
  const Sandbox box(Device::cpu);
  const auto check = [&](const char* setting) {
    return box.run(Words{"check"} + small_recall() + Words{setting});
  };
  EXPECT_TRUE(ends_with(check("pairs=9"), 2, {"data.vocabulary must be at least 18"}));
  EXPECT_TRUE(ends_with(check("pairs=[2,2]"), 2, {"data.pairs has 2 twice"}));
  EXPECT_TRUE(ends_with(check("pairs=null"), 2, {"data.pairs", "a list of them"}));
  EXPECT_TRUE(ends_with(check("attention.causal=false"), 2, {"show each key its answer"}));
  EXPECT_TRUE(ends_with(check("attention.timescale=5"), 2, {"a list of two"}));
}

}  // namespace
}  // namespace heed::test
