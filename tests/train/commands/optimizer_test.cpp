// Muon, the rates by role and the weights' average, in whole runs.
#include "data/files/safetensors.h"
#include "support/tensors.h"
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

const Words kMuon = {"tiny.yaml",  "optimizer.name=muon", "lr=0.02", "layers=2",
                     "kv_heads=1", "activation=swiglu",   "batch=7", "ema=0.8",
                     "test=0.1"};

// The values of the tensors whose names start with `prefix`.
Values stored(const Sandbox& box, const std::string& file, const std::string& prefix = "") {
  const std::string content = box.read(file);
  Values all;
  for (const auto& [name, view] : read_safetensors(content, file)) {
    if (name.starts_with(prefix))
      std::ranges::copy(values_of(view.copied_to(Device::cpu)), back_inserter(all));
  }
  return all;
}

class Optimizers : public OnEachDevice {
 protected:
  Outcome train(int ranks, const Words& arguments) const {
    return box_.start_ranks(ranks, arguments, {.environment = {"HEED_BUCKET_BYTES=8192"}}).wait();
  }

  Sandbox box_{device()};
};
HEED_ON_EACH_DEVICE(Optimizers);

TEST_P(Optimizers, MuonAndTheAverageAgreeOnAnyRanksAndPasses) {
  ASSERT_TRUE(ends_with(box_.run(kMuon), 0));
  const Values losses = box_.column("run", "validation", "loss");
  EXPECT_LT(losses.back(), losses.front() - 0.2);
  for (const auto& [ranks, own] : std::vector<std::pair<int, Words>>{{1, {"micro_batch=2"}},
                                                                     {2, {}},
                                                                     {3, {}},
                                                                     {2, {"shard=true", "micro_batch=3"}},
                                                                     {3, {"shard=true"}}}) {
    SCOPED_TRACE(message(ranks, " ranks with ", own));
    const Outcome outcome = train(ranks, kMuon + own + Words{"dir=other", "--overwrite"});
    ASSERT_TRUE(ends_with(outcome, 0));
    EXPECT_EQ(outcome.err.find("warning"), std::string::npos) << outcome.err;  // as of weights that differ
    EXPECT_TRUE(box_.are_alike("run", "other"));
    for (const std::string file : {"/last/model.safetensors", "/best/model.safetensors"}) {
      EXPECT_TRUE(is_close(stored(box_, "other" + file, "blocks.1.mlp"),
                           stored(box_, "run" + file, "blocks.1.mlp"), 1e-4));
    }
  }
}

TEST_P(Optimizers, MuonAndTheAverageResumeBitForBitAndOnOtherRanks) {
  for (const auto& [ranks, precision] : {std::pair(1, "bf16"), {1, "fp16"}, {1, "fp8"}, {3, "fp32"}}) {
    SCOPED_TRACE(message(ranks, " ranks in ", precision));
    if (device() == Device::cpu && ranks == 1 && precision != std::string("bf16")) continue;  // all are fp32
    const Words command = kMuon + Words{"shard=true", message("precision=", precision)};
    ASSERT_TRUE(ends_with(train(ranks, command + Words{"dir=straight", "--overwrite"}), 0));
    ASSERT_TRUE(ends_with(train(ranks, command + Words{"--stop-after", "7", "--overwrite"}), 0));
    fs::remove_all(box_.path() / "moved");
    fs::copy(box_.path() / "run", box_.path() / "moved", fs::copy_options::recursive);
    ASSERT_TRUE(ends_with(train(ranks, command), 0, {"Resuming after step 7"}));
    EXPECT_TRUE(box_.are_identical("run", "straight"));
  }
  ASSERT_TRUE(ends_with(train(2, kMuon + Words{"dir=moved"}), 0, {"Resuming after step 7"}));
  EXPECT_TRUE(box_.are_alike("moved", "straight"));
}

TEST_P(Optimizers, TheAverageIsScoredAndKeptAsBestButChangesNoStep) {
  const Words plain = {"tiny.yaml", "steps=3", "validate_every=2", "test=0.1"};
  Values expected;
  for (const int step : {1, 2, 3}) {
    ASSERT_TRUE(ends_with(box_.run(plain + Words{"dir=plain", "--stop-after", std::to_string(step)}), 0));
    const Values weights = stored(box_, "plain/last/model.safetensors");
    expected.resize(weights.size());
    for (size_t i = 0; i < weights.size(); ++i) expected[i] += weights[i] * (1 << step) / 14;
  }
  const json summary = box_.result(plain + Words{"ema=0.5"});
  ASSERT_EQ(summary["best_step"], 3);
  EXPECT_EQ(box_.read("run/last/model.safetensors"), box_.read("plain/last/model.safetensors"));
  EXPECT_TRUE(is_close(stored(box_, "run/best/model.safetensors"), expected, 1e-6));
  EXPECT_EQ(stored(box_, "run/last/optimizer.safetensors", "ema."),
            stored(box_, "run/best/model.safetensors"));
  EXPECT_EQ(box_.result({"eval", "run"}), summary["validation"]);
  EXPECT_EQ(box_.result({"eval", "run", "--split", "test"}), summary["test"]);
  EXPECT_NE(box_.result({"eval", "run/last"}), summary["validation"]);

  const std::string best = box_.read("run/best/model.safetensors");
  fs::remove_all(box_.path() / "run/best");
  EXPECT_EQ(box_.result(plain + Words{"ema=0.5"})["test"], summary["test"]);
  EXPECT_EQ(box_.read("run/best/model.safetensors"), best);
  EXPECT_TRUE(ends_with(box_.run(plain + Words{"--rewind", "0"}), 2, {"optimizer.ema was 0.5"}));
}

TEST_P(Optimizers, ARateMultipliesTheLearningRateOfItsRoleAlone) {
  for (const char* program : {"train", "train-lion"}) {
    const auto after_one_step = [&](const Words& more) {
      const Words common = {"tiny.yaml",   "steps=1",
                            "warmup=1",    "tie_embeddings=false",
                            "--overwrite", program == std::string("train") ? "name=muon" : "name=lion"};
      EXPECT_TRUE(ends_with(box_.run(common + more, {.program = program}), 0));
      std::vector<Values> by_role;
      for (const char* name : {"blocks.0.mlp.up.weight", "tokens", "head", "last_norm"})
        by_role.push_back(stored(box_, "run/last/model.safetensors", name));
      return by_role;
    };
    const auto rated =
        after_one_step({"lr=0.125", "rates={matrix: 0.5, embedding: 2, output: 0.25, vector: 0}"});
    size_t role = 0;
    for (const char* lr : {"lr=0.0625", "lr=0.25", "lr=0.03125", "lr=0"}) {
      EXPECT_EQ(after_one_step({lr, "rates={matrix: 1, embedding: 1, output: 1, vector: 1}"})[role],
                rated[role])
          << program << ' ' << lr;
      ++role;
    }
  }
}

TEST(WsdSchedule, DecaysOverItsShareOfTheSteps) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(
      box.train({"schedule=wsd", "decay_share=0.5", "warmup=1", "steps=10", "min_lr=0", "lr=0.04"}), 0));
  EXPECT_TRUE(is_close(box.column("run", "train", "lr"),
                       {0.04, 0.04, 0.04, 0.04, 0.04, 0.04, 0.03, 0.02, 0.01, 0}, 1e-12));
}

TEST_P(Optimizers, TheModernRecipeLearnsSoonerAndLeavesAPretrainedModelItsShape) {
  const json classic = box_.result({"tiny.yaml"});
  const Outcome modern = box_.train({"recipe=modern", "dir=modern"});
  ASSERT_TRUE(ends_with(modern, 0, {"departs from recipe modern", "optimizer.lr is 0.01, not 0.02"}));
  EXPECT_LT(json::parse(modern.out)["validation"]["loss"], classic["validation"]["loss"]);

  box_.write("tune.yaml", "recipe: modern\ndata: {path: corpus.txt}\nmodel: {from: run}");
  const json plan = box_.result({"check", "tune.yaml"});
  EXPECT_EQ(plan["parameters"], classic["parameters"]);
  EXPECT_EQ(plan["recipe"]["optimizer.lr"], 0.001);
  EXPECT_EQ(plan["recipe"]["optimizer.rates.embedding"], plan["config"]["optimizer"]["rates"]["output"]);
  EXPECT_FALSE(plan["recipe"].contains("model.norm"));
}

TEST(TotalTokens, GiveTheStepsAndMayGrowOnResume) {
  const Sandbox box;
  EXPECT_EQ(box.result({"tiny.yaml", "total_tokens=128"})["steps"], 2);  // of 4 × 16
  EXPECT_EQ(box.result({"run/config.yaml", "total_tokens=129"})["steps"], 3);
  EXPECT_EQ(box.result({"run/config.yaml", "steps=5"})["steps"], 5);
  EXPECT_TRUE(
      ends_with(box.train({"total_tokens=64", "epochs=1"}), 2, {"train.total_tokens and train.epochs"}));
  EXPECT_TRUE(ends_with(box.train({"total_tokens=1e15"}), 2, {"train.total_tokens", "1e9 steps"}));
}

}  // namespace
}  // namespace heed::test
