// optimizer.shard in whole runs, and the plan for it. On a GPU the ranks use NCCL.
#include "support/corpus.h"
#include "support/tensors.h"
#include "tiny.h"
#include "train/commands/shared.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

class Shards : public OnEachDevice {
 protected:
  // The buckets are so small that some tensors lie on several ranks.
  testing::AssertionResult trains(int ranks, const Words& arguments, const Words& words = {}) const {
    const Outcome outcome =
        box_.start_ranks(ranks, kTiny + arguments, {.environment = {"HEED_BUCKET_BYTES=16384"}}).wait();
    if (outcome.err.find("warning") != std::string::npos) return testing::AssertionFailure() << outcome.err;
    return ends_with(outcome, 0, words);
  }

  // Into one/ on one rank, and into several/ sharded: half on 2 ranks, and the rest on 3.
  void train_in_three_layouts(const Words& own) const {
    const Words common = own + Words{"steps=30", "batch=7", "validate_every=10", "checkpoint_every=30"};
    const Words sharded = common + Words{"dir=several", "shard=true"};
    ASSERT_TRUE(trains(1, common + Words{"dir=one", "--overwrite"}));
    ASSERT_TRUE(trains(2, sharded + Words{"--stop-after", "15", "--overwrite"}));
    ASSERT_TRUE(trains(3, sharded, {"Resuming after step 15"}));
  }

  void expect_one_ranks_losses(double tolerance) const {
    const Values one = box_.column("one", "train", "loss"), several = box_.column("several", "train", "loss");
    ASSERT_EQ(several.size(), 30);
    for (size_t i = 0; i < 30; ++i) EXPECT_NEAR(several[i], one.at(i), tolerance) << "step " << i + 1;
  }

  Sandbox box_{device()};
};
HEED_ON_EACH_DEVICE(Shards);

TEST_P(Shards, GiveOneRanksLossesWithAveragedAndFrozenWeights) {
  for (const Words& optimizer : {Words{"optimizer.name=adamw"}, Words{"optimizer.name=muon", "lr=0.02"}}) {
    SCOPED_TRACE(optimizer[0]);
    train_in_three_layouts(optimizer + Words{"layers=2", "ema=0.8", "freeze=[positions, blocks.0.mlp.*]"});
    expect_one_ranks_losses(1e-4);
    EXPECT_TRUE(box_.are_alike("one", "several"));
    EXPECT_EQ(box_.read("several/last/frozen.safetensors"), box_.read("one/last/frozen.safetensors"));
  }
}

TEST_P(Shards, GiveOneRanksLossesWithAdaptersOnAnotherRun) {
  ASSERT_TRUE(trains(1, {"dir=base"}));
  train_in_three_layouts({"from=base", "lora=2", "unfreeze=tokens"});
  expect_one_ranks_losses(1e-4);
}

TEST_P(Shards, FollowOneRankInSixteenAndEightBits) {
  if (device() == Device::cpu) GTEST_SKIP() << "the CPU trains in fp32; RanksInThreads has 16-bit weights";
  for (const auto& [precision, tolerance] : {std::pair("bf16", 0.02), {"fp8", 0.1}}) {
    SCOPED_TRACE(precision);
    train_in_three_layouts({message("precision=", precision), "lr=0.003", "ema=0.8", "freeze=positions"});
    expect_one_ranks_losses(tolerance);
  }
}

// A sum of two has no order, and without clipping no update depends on the norm. So sharding changes no bit.
TEST_P(Shards, SaveAndLoadTheBitsThatPlainRanksHold) {
  ASSERT_TRUE(trains(1, {"dir=base", "steps=2"}));
  for (const char* precision : {"precision=bf16", "precision=fp16"}) {
    SCOPED_TRACE(precision);
    const Words common = {precision, "from=base", "steps=12", "clip=0", "ema=0.8", "freeze=positions"};
    ASSERT_TRUE(trains(2, common + Words{"dir=plain", "--overwrite"}));
    ASSERT_TRUE(trains(2, common + Words{"shard=true", "--stop-after", "7", "--overwrite"}));
    ASSERT_TRUE(trains(2, common + Words{"shard=true"}, {"Resuming after step 7"}));
    for (const std::string file : {"/last/model", "/last/optimizer", "/best/model"}) {
      const std::string bytes = box_.read("run" + file + ".safetensors");
      EXPECT_TRUE(!bytes.empty() && bytes == box_.read("plain" + file + ".safetensors")) << file;
    }
    if (device() == Device::cpu) break;  // where both are fp32
  }
}

TEST_P(Shards, ThePlanIsWithinATenthOfThePeak) {
  // On a GPU the model must dwarf the libraries' workspaces.
  const Words model = device() == Device::cpu ? Words{"width=64", "layers=2"}
                                              : Words{"width=1024", "heads=8", "layers=4", "context=256"};
  for (const auto& [ranks, optimizer] : {std::pair(2, "adamw"), {4, "muon"}}) {
    SCOPED_TRACE(message(ranks, " ranks of ", optimizer));
    const Words settings =
        kTiny + model + Words{"shard=true", "steps=3",      "precision=auto",
                              "memory=8GB", "validation=0", message("optimizer.name=", optimizer)};
    const json plan = box_.result(Words{"check", "--gpus", std::to_string(ranks)} + settings);
    EXPECT_EQ(plan.at("ranks"), ranks);
    ASSERT_TRUE(ends_with(box_.start_ranks(ranks, settings + Words{"--overwrite"}).wait(), 0));
    const double peak = box_.read_json("run/summary.json").at("peak_memory_bytes");
    EXPECT_NEAR(plan.at("memory_bytes"), peak, peak / 10);
  }
}

TEST(Streaming, AResumeAndAStartFromARunHoldNoCheckpointInMemory) {
  const Sandbox box;
  const Words model = {"width=256", "layers=8", "batch=1", "context=4", "validation=0", "steps=2"};
  const Outcome fresh = box.train(model + Words{"--stop-after", "1"});
  ASSERT_TRUE(ends_with(fresh, 0));
  const auto weights = static_cast<int64_t>(fs::file_size(box.path() / "run/last/model.safetensors"));
  for (const Words& more : {Words{"from=run", "dir=tuned"}, Words{}}) {
    const Outcome outcome = box.train(model + more);
    ASSERT_TRUE(ends_with(outcome, 0));
    EXPECT_LT(1024 * (outcome.peak_kilobytes - fresh.peak_kilobytes), weights / 2) << outcome.err;
  }
}

TEST(Advice, LooksBeyondANumberThatDoesNotFitFromAnyStart) {
  const auto is_short_enough = [](int64_t length) { return length <= 41 && length != 38 && length != 39; };
  const auto are_enough = [&](int64_t gpus) { return is_short_enough(100 - gpus); };
  for (int64_t start = 42; start < 100; ++start) {
    EXPECT_EQ(nearest_fit(0, start, is_short_enough), 41) << start;
    EXPECT_EQ(nearest_fit(100, 100 - start, are_enough), 59) << start;
  }
  for (int64_t start = 401; start < 900; ++start)
    EXPECT_EQ(nearest_fit(0, start, [](int64_t n) { return n <= 384 || n == 400; }), 400) << start;
  EXPECT_EQ(nearest_fit(0, 39, is_short_enough), 37);
  EXPECT_EQ(nearest_fit(0, 2, [](int64_t length) { return length != 1; }), 0);
}

// With any GPU hidden, so that the plan is the same on every machine.
class AbsentGpus : public testing::Test {
 protected:
  AbsentGpus() { box_.write("tokens.bin", shard_of(std::vector<uint32_t>(100'000, 1))); }

  Outcome check(const Words& arguments) const {
    const Words command = {"check", fs::absolute("configs/llama-8b.yaml"), "data.path=tokens.bin",
                           "validation=0"};
    return box_.run(command + arguments, {.environment = {"CUDA_VISIBLE_DEVICES="}});
  }

  // The number that follows `start` in the advice.
  static int advised(const Outcome& outcome, const std::string& start) {
    return std::stoi(outcome.err.substr(outcome.err.rfind(start) + start.size()));
  }

  Sandbox box_;
};

TEST_F(AbsentGpus, EightBillionParametersFitANode) {
  const Outcome outcome = check({"--gpus", "8", "run.memory=80GB"});
  ASSERT_TRUE(ends_with(outcome, 0, {"H100 (8 ranks) in bf16", "no GPU was found"}));
  const json plan = json::parse(outcome.out);
  EXPECT_EQ(plan.at("parameters"), 8'030'261'248);
  EXPECT_EQ(plan.at("config").at("data").at("context"), 8192);
  EXPECT_EQ(plan.at("attention").at(0).at("kernel"), "hopper");
  EXPECT_GT(plan.at("memory_bytes"), 8.03e9 * (6 + 12 / 8.0));
  EXPECT_LT(plan.at("memory_bytes"), 80e9 - (512 << 20));
  EXPECT_EQ(plan.at("config").at("train").at("batch").get<int>() / 8 % plan.at("micro_batch").get<int>(), 0);
  EXPECT_TRUE(ends_with(check({"--gpus", "8"}), 2, {"run.memory=80GB"}));
  EXPECT_TRUE(ends_with(check({"--gpus", "0"}), 2, {"'0'"}));
}

TEST_F(AbsentGpus, TheAdviceFitsAndNoSmallerChangeDoes) {
  const Words small = {"layers=2", "run.memory=24GB"}, node = small + Words{"--gpus", "8"};
  EXPECT_TRUE(ends_with(check(node + Words{"shard=false"}), 2, {"that fits is optimizer.shard=true\n"}));
  EXPECT_TRUE(ends_with(check(node + Words{"micro_batch=4"}), 2, {"that fits is model.recompute=true\n"}));
  EXPECT_TRUE(ends_with(check(node + Words{"shard=false", "micro_batch=64", "batch=512"}), 2,
                        {"that fits is optimizer.shard=true train.micro_batch=auto\n"}));

  const Words tight = {"layers=2", "run.memory=24GB", "context=32768"}, two = tight + Words{"--gpus", "2"};
  const Outcome refusal = check(two);
  ASSERT_TRUE(ends_with(refusal, 2, {"run.memory is 22.35 GiB", "\n  --gpus ", "\n  data.context="}));
  const int gpus = advised(refusal, "--gpus "), context = advised(refusal, "data.context=");
  EXPECT_TRUE(ends_with(check(tight + Words{"--gpus", message(gpus)}), 0));
  EXPECT_TRUE(ends_with(check(tight + Words{"--gpus", message(gpus - 1)}), 2));
  EXPECT_TRUE(ends_with(check(two + Words{message("context=", context)}), 0));
  EXPECT_TRUE(ends_with(check(two + Words{message("context=", context + 128)}), 2));
  EXPECT_TRUE(ends_with(check({"--gpus", "8", "run.memory=1GB"}), 2, {"lower model.width"}));
}

}  // namespace
}  // namespace heed::test
