// What a run that nothing disturbs computes and writes.
#include <random>
#include <set>

#include "support/corpus.h"
#include "support/tensors.h"
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

class Training : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Training);

class TrainingOnGpu : public testing::Test {
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "no GPU";
  }
};

// Expects that two runs have 20 training values of this name that differ by at most `tolerance`.
void expect_same(const Sandbox& box, const std::string& run, const std::string& other,
                 const std::string& name, double tolerance) {
  const Values first = box.column(run, "train", name), second = box.column(other, "train", name);
  ASSERT_EQ(first.size(), 20);
  ASSERT_EQ(second.size(), 20);
  for (size_t i = 0; i < first.size(); ++i)
    EXPECT_NEAR(first[i], second[i], tolerance) << name << " of step " << i + 1;
}

TEST_P(Training, LearnsAndFillsTheRunFolder) {
  const Sandbox box(device());
  const Outcome outcome = box.train({"train.steps=41", "train.log_every=10", "train.validate_every=15",
                                     "data.test=0.1", "run.precision=auto", "run.deterministic=false"});
  ASSERT_TRUE(ends_with(outcome, 0, {"step 40/41", "tokens/s", "A sample"}));
  EXPECT_EQ(outcome.err.find('\r'), std::string::npos);
  EXPECT_EQ(box.column("run", "train", "step"), (Values{1, 10, 20, 30, 40, 41}));
  EXPECT_EQ(box.column("run", "validation", "step"), (Values{15, 30, 41}));
  EXPECT_NEAR(box.column("run", "train", "loss").front(), std::log(256), 0.2);

  const json summary = json::parse(outcome.out);
  EXPECT_EQ(summary, box.read_json("run/summary.json"));
  EXPECT_EQ(summary["steps"], 41);
  EXPECT_EQ(summary["device"], message(device()));
  for (const char* name : {"parameters", "step_ms", "peak_memory_bytes"}) EXPECT_GT(summary[name], 0) << name;
  EXPECT_EQ(summary["validation"]["loss"], std::ranges::min(box.column("run", "validation", "loss")));
  EXPECT_LT(summary["validation"]["loss"].get<double>(), 3.5);
  EXPECT_EQ(box.column("run", "test", "loss"), Values{summary["test"]["loss"].get<double>()});

  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(box.path() / "run"))
    names.insert(entry.path().filename());
  EXPECT_EQ(names, (std::set<std::string>{".heed-lock", "best", "config.yaml", "last", "metrics.jsonl",
                                          "report.html", "summary.json"}));
}

// The pools never give memory back, so any that a later step took would show.
TEST_P(Training, LaterStepsTakeNoMemory) {
  const Sandbox box(device());
  ASSERT_TRUE(ends_with(box.train({"train.steps=3"}), 0));
  ASSERT_TRUE(ends_with(box.train({"train.steps=40", "run.dir=longer"}), 0));
  EXPECT_EQ(box.read_json("longer/summary.json")["peak_memory_bytes"],
            box.read_json("run/summary.json")["peak_memory_bytes"]);
}

TEST_P(Training, FullAndFlashAttentionAgree) {
  const Sandbox box(device());
  ASSERT_TRUE(ends_with(box.train({"model.attention=flash"}), 0));
  ASSERT_TRUE(ends_with(box.train({"model.attention=full", "run.dir=full"}), 0));
  expect_same(box, "run", "full", "loss", 1e-3);
}

TEST_F(TrainingOnGpu, AgreesWithTheCpu) {
  const Sandbox box(Device::cuda);
  ASSERT_TRUE(ends_with(box.train(), 0));
  ASSERT_TRUE(ends_with(box.train({"run.device=cpu", "run.dir=cpu"}), 0));
  expect_same(box, "run", "cpu", "loss", 1e-3);
}

TEST_P(Training, ThePassSizeDoesNotChangeTheResult) {
  const Sandbox box(device());
  for (const std::string size : {"10", "4", "1"}) {
    ASSERT_TRUE(
        ends_with(box.train({"train.batch=10", "train.micro_batch=" + size, "run.dir=by" + size}), 0));
    expect_same(box, "by10", "by" + size, "loss", 1e-4);
    expect_same(box, "by10", "by" + size, "grad_norm", 1e-4);
  }
}

TEST_P(Training, WorkersDoNotChangeTheResultOver200Validations) {
  const Sandbox box(device());
  const Words often = {"train.steps=200",     "train.validate_every=1", "train.checkpoint_every=200",
                       "train.micro_batch=2", "data.validation=0.03",   "run.precision=auto",
                       "optimizer.lr=0.3"};  // at which a new best, with its checkpoint, is rare
  ASSERT_TRUE(ends_with(box.train(often + Words{"data.workers=8"}), 0));
  ASSERT_TRUE(ends_with(box.train(often + Words{"data.workers=0", "run.dir=alone"}), 0));
  EXPECT_EQ(box.column("run", "validation", "loss").size(), 200);
  EXPECT_TRUE(box.are_identical("run", "alone"));
}

TEST(LongValidations, GetAWarningIfTheyOutlastTheSteps) {
  const Sandbox box;
  const Words train = {"validation=0.5", "context=1", "batch=1", "steps=1000", "--stop-after", "1"};
  EXPECT_TRUE(ends_with(box.train(train), 0, {"each validation scores 1499 batches"}));
  const Outcome seldom = box.train(train + Words{"validate_every=500", "--overwrite"});
  EXPECT_TRUE(ends_with(seldom, 0));
  EXPECT_EQ(seldom.err.find("each validation"), std::string::npos);
}

TEST_F(TrainingOnGpu, APassMayHoldMoreThan2To31Logits) {
  const Sandbox box(Device::cuda);
  std::mt19937 generator(1);
  std::vector<uint32_t> tokens(100'000);
  for (uint32_t& token : tokens) token = generator() % 50257;
  box.write("tokens.bin", shard_of(tokens));
  ASSERT_TRUE(ends_with(
      box.train({"data.path=tokens.bin", "data.vocabulary=50257", "data.context=1024", "train.batch=48",
                 "train.micro_batch=48", "train.steps=1", "model.width=64", "run.precision=auto"}),
      0));
  EXPECT_NEAR(box.column("run", "train", "loss").at(0), std::log(50257), 0.1);
}

TEST_P(Training, ADivergedRunStopsAndSavesNothingPoisoned) {
  const Sandbox box(device());
  ASSERT_TRUE(ends_with(box.train({"optimizer.lr=1e30"}), 1, {"diverged at step 2", "optimizer.lr"}));
  EXPECT_EQ(box.column("run", "train", "step"), Values{1});
  EXPECT_FALSE(box.has("run/last") || box.has("run/best") || box.has("run/summary.json"));
}

TEST(Divergence, FiniteWeightsWithNoFiniteLossAreNotSaved) {
  for (const Words& how : {Words{"train.checkpoint_every=1"}, Words{"train.validate_every=1"},
                           Words{"--stop-after", "1"}, Words{"train.steps=1", "data.validation=null"}}) {
    const Sandbox box;
    EXPECT_TRUE(ends_with(box.train(how + Words{"optimizer.lr=1e30"}), 1, {"diverged at step 1"})) << how[0];
    EXPECT_FALSE(box.has("run/last") || box.has("run/best")) << how[0];
  }
}

TEST(Divergence, LeavesTheGoodCheckpoints) {
  // The decay multiplies the matrices by about -1,000 a step, until they overflow.
  const Sandbox box;
  const Outcome outcome =
      box.train({"optimizer.weight_decay=1e5", "train.checkpoint_every=1", "train.validate_every=2"});
  ASSERT_TRUE(ends_with(outcome, 1, {"diverged", "last/ still holds step"}));
  EXPECT_TRUE(box.result({"eval", "run"})["loss"].is_number());
  EXPECT_TRUE(box.result({"eval", "run/last"})["loss"].is_number());
}

TEST(ShortRun, HasAFiniteRateAValidationAndACheckpoint) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"train.steps=3", "optimizer.warmup=100", "train.validate_every=250"}), 0));
  EXPECT_TRUE(is_close(box.column("run", "train", "lr"), {1e-4, 2e-4, 3e-4}, 1e-9));
  EXPECT_EQ(box.column("run", "validation", "step"), Values{3});
  EXPECT_EQ(box.saved_step("run/last"), 3);
  EXPECT_EQ(box.saved_step("run/best"), 3);
}

TEST(ShortRun, NeedsOneWindowOfTokens) {
  const Sandbox box;
  const Words settings = {"data.context=256", "data.validation=null", "train.steps=2"};
  for (const size_t tokens : {0, 100, 256}) {
    box.write("corpus.txt", generated_text(tokens));
    EXPECT_TRUE(ends_with(box.train(settings), 2, {std::to_string(tokens), "257"}));
    EXPECT_FALSE(box.has("run"));
  }
  box.write("corpus.txt", generated_text(257));
  EXPECT_TRUE(ends_with(box.train(settings), 0));
}

TEST(ShortRun, EpochsSetTheSteps) {
  const Sandbox box;
  box.write("corpus.txt", generated_text(10 * 16 + 1));
  const Words settings = {"tiny.yaml", "data.validation=null"};
  EXPECT_EQ(box.result(settings + Words{"train.epochs=1"})["steps"], 3);  // 10 windows, 4 a step
  EXPECT_EQ(box.result(settings + Words{"train.epochs=2"})["steps"], 5);
}

TEST(Best, IsTheLastWithoutAValidationSplit) {
  const Sandbox box;
  const json summary = box.result({"tiny.yaml", "data.validation=null"});
  EXPECT_EQ(summary["best_step"], 20);
  EXPECT_TRUE(summary["validation"].is_null());
  EXPECT_EQ(box.read("run/best/model.safetensors"), box.read("run/last/model.safetensors"));
}

TEST(Best, EndsARunOutOfPatienceAndIsWhatTheTestSplitScores) {
  // Once a model has begun to learn the corpus, it does ever worse on bytes that the corpus lacks.
  const Sandbox box;
  box.write("other.txt", std::string(100, '#'));
  const Words settings = {"tiny.yaml",        "data.validation=other.txt",
                          "data.test=0.1",    "train.validate_every=3",
                          "train.patience=2", "train.steps=50"};
  const json summary = box.result(settings);
  const Values losses = box.column("run", "validation", "loss");
  const int64_t best_step = 3 * (1 + std::ranges::min_element(losses) - losses.begin());
  EXPECT_EQ(summary["best_step"], best_step);
  EXPECT_EQ(summary["steps"], best_step + 2 * 3);
  EXPECT_EQ(summary["stopped_early"], true);
  EXPECT_EQ(box.result({"eval", "run", "--split", "test"}), summary["test"]);
  EXPECT_NE(box.result({"eval", "run/last", "--split", "test"}), summary["test"]);
  EXPECT_EQ(box.result(settings + Words{"train.steps=60"}), summary);
  std::filesystem::rename(box.path() / "run/best", box.path() / "taken");
  EXPECT_TRUE(ends_with(box.run(settings), 0, {"best/ no longer holds"}));
  EXPECT_EQ(box.read_json("run/summary.json"), summary);
  std::filesystem::rename(box.path() / "taken", box.path() / "run/best");

  const Words halted = settings + Words{"run.dir=halted"};
  ASSERT_TRUE(ends_with(box.run(halted + Words{"--stop-after", std::to_string(best_step + 4)}), 0));
  EXPECT_EQ(box.result(halted)["test"], summary["test"]);
  EXPECT_TRUE(box.are_identical("run", "halted"));
}

TEST(Quickstart, AgainWithFullAttentionIsASecondRun) {
  const std::filesystem::path config = std::filesystem::absolute("configs/quickstart.yaml");
  if (!exists(config)) GTEST_SKIP() << "not run from the repository's root";
  const Sandbox box;
  box.write("quickstart.yaml", message("extends: ", json(config.string()), "\ndata: {path: corpus.txt}\n"));
  const Words brief = {"quickstart.yaml", "--stop-after", "1", "run.device=cpu"};
  ASSERT_TRUE(ends_with(box.run(brief), 0));
  ASSERT_TRUE(ends_with(box.run(brief + Words{"model.attention=full"}), 0));
  EXPECT_EQ(box.saved_step("runs/quickstart/last"), 1);
  EXPECT_EQ(box.saved_step("runs/quickstart-attention_full/last"), 1);
}

}  // namespace
}  // namespace heed::test
