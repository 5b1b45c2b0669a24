// check, eval, predict and the command line itself.
#include <unistd.h>

#include <csignal>

#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

class Commands : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Commands);

TEST_P(Commands, CheckReportsWhatTrainingWillDoAndCreatesNothing) {
  const Sandbox box(device());
  const Words settings = {"tiny.yaml", "model.layers=2", "model.attention=[full, flash]"};
  const auto before = box.files();
  json report = box.result(Words{"check"} + settings);
  EXPECT_TRUE(box.files() == before);
  EXPECT_EQ(report["config"]["model"]["mlp_width"], 64);
  EXPECT_EQ(report["data"]["tokens"], 3000);
  EXPECT_EQ(report["data"]["vocabulary"], 256);
  ASSERT_EQ(report["attention"].size(), 2);
  EXPECT_EQ(report["attention"][0]["kind"], "full");
  EXPECT_EQ(report["attention"][1]["kind"], "flash");
  EXPECT_NE(report["attention"][1]["kernel"].get<std::string>(), "");
  EXPECT_GT(report["memory_bytes"], 16 * report["parameters"].get<int64_t>());
  EXPECT_EQ(report["parameters"], box.result(settings)["parameters"]);
}

TEST_P(Commands, EvalDoesNotDependOnBatchOrSeed) {
  const Sandbox box(device());
  const json expected = box.result({"tiny.yaml", "model.dropout=0.5", "data.validation=0.3"})["validation"];
  for (const Words& overrides :
       {Words{"train.batch=1"}, Words{"train.batch=32", "run.seed=1"}, Words{"train.batch=128", "run.seed=2"},
        Words{"run.device=cpu", "model.attention=full"}}) {
    const json metrics = box.result(Words{"eval", "run"} + overrides);
    EXPECT_NEAR(metrics["loss"].get<double>(), expected["loss"].get<double>(), 1e-4) << overrides[0];
    EXPECT_EQ(metrics["tokens"], expected["tokens"]);
  }
}

TEST_P(Commands, PredictNeedsOnlyACheckpoint) {
  const Sandbox box(device());
  ASSERT_TRUE(ends_with(box.train({"data.tokenizer=chars", "run.precision=auto"}), 0));
  const Outcome first = box.run({"predict", "run", "the heron"});
  ASSERT_TRUE(ends_with(first, 0));
  EXPECT_TRUE(first.out.starts_with("the heron")) << first.out;
  EXPECT_GE(first.out.size(), 9 + 8);

  fs::rename(box.path() / "run/best", box.path() / "model");
  fs::remove_all(box.path() / "run");
  fs::remove(box.path() / "corpus.txt");
  const Outcome second = box.run({"predict", "--output", "out.txt", "model", "the heron"});
  ASSERT_TRUE(ends_with(second, 0));
  EXPECT_EQ(second.out, "");
  EXPECT_EQ(box.read("out.txt"), first.out);
}

TEST(Eval, ScoresOtherDataWholeAndRefusesAnotherModel) {
  const Sandbox box;
  const json summary = box.result({"tiny.yaml"});
  EXPECT_EQ(box.result({"eval", "run/best/", "model.layers=1"}), summary["validation"]);
  box.write("other.txt", generated_text(101, 2));
  EXPECT_EQ(box.result({"eval", "data.path=other.txt", "run"})["tokens"], 100);
  EXPECT_EQ(box.result({"eval", "run", "data.path=other.txt", "data.context=7"})["tokens"], 100);

  for (const std::string key : {"model.layers", "model.heads"}) {
    EXPECT_TRUE(ends_with(box.run({"eval", "run", key + "=4"}), 2, {key, "trained with"}));
  }
  EXPECT_TRUE(ends_with(box.run({"eval", "run", "data.tokenizer=chars"}), 2, {"data.tokenizer"}));
  EXPECT_TRUE(ends_with(box.run({"eval", "run", "data.context=32"}), 2, {"data.context"}));
  EXPECT_TRUE(ends_with(box.run({"eval", "run", "--split", "test"}), 2, {"data.test"}));
  EXPECT_TRUE(ends_with(box.run({"eval", "absent"}), 2, {"absent"}));
  EXPECT_TRUE(ends_with(box.run({"eval", "tiny.yaml"}), 2, {"is a file"}));
  EXPECT_TRUE(ends_with(box.run({"eval", "."}), 2, {"neither a run nor a checkpoint"}));
}

TEST(Eval, DoesNotPadAShortFileToTheBatch) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({}), 0));
  box.write("other.txt", generated_text(101, 2));
  const Words command = {"eval", "run", "data.path=other.txt", "run.memory=8MiB"};
  // A pass of the whole batch would not fit.
  const json metrics = box.result(command + Words{"train.batch=65536", "train.micro_batch=65536"});
  EXPECT_NEAR(metrics["loss"].get<double>(), box.result(command)["loss"].get<double>(), 1e-6);
}

TEST(Eval, WarnsOnlyWhenTheDataHasChanged) {
  const Sandbox box;
  box.write("test.txt", generated_text(100, 2));
  ASSERT_TRUE(ends_with(box.train({"data.test=test.txt"}), 0));
  for (const char* split : {"validation", "test"}) {
    const Outcome outcome = box.run({"eval", "run", "--split", split});
    EXPECT_TRUE(ends_with(outcome, 0));
    EXPECT_EQ(outcome.err.find("warning"), std::string::npos) << outcome.err;
  }
  box.write("corpus.txt", generated_text(4000));
  EXPECT_TRUE(ends_with(box.run({"eval", "run"}), 0, {"warning", "corpus.txt"}));
}

TEST(Eval, TakesTheLastCheckpointBeforeTheFirstValidation) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"--stop-after=2"}), 0));
  EXPECT_TRUE(ends_with(box.run({"eval", "run"}), 0, {"no best checkpoint", "step 2"}));
}

TEST(Predict, TakesAnyPrompt) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"run.dir=lr=0.01"}), 0));
  const Words command = {"predict", "lr=0.01", "predict.tokens=0"};
  for (const Words& prompt :
       {Words{"a = b"}, Words{"[a, b]"}, Words{"eval"}, Words{"--", "x=1"}, Words{"--", "--help"},
        Words{"- item"}, Words{"-5 C"}, Words{"--- a"}, Words{"--", "--"}}) {
    const Outcome outcome = box.run(command + prompt);
    EXPECT_TRUE(ends_with(outcome, 0));
    EXPECT_EQ(outcome.out, prompt.back() + "\n");
  }
  EXPECT_TRUE(ends_with(box.run(command), 0));
  EXPECT_TRUE(ends_with(box.run(command + Words{"x=1"}), 2, {"x=1", "after --"}));
  EXPECT_TRUE(ends_with(box.run(command + Words{"-x"}), 2, {"after --"}));
  EXPECT_TRUE(ends_with(box.run(command + Words{"two", "words"}), 2, {"'words'", "quotes"}));
  EXPECT_TRUE(ends_with(box.run(command + Words{"--output", "absent/out.txt"}), 2, {"absent"}));
}

TEST(Predict, WarnsOfCharactersThatTrainingLacked) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"data.tokenizer=chars"}), 0));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "the Ω"}), 0, {"warning"}));
}

TEST(CommandLine, NamesWhatIsWrongAndLeavesNoLitter) {
  const Sandbox box;
  const auto before = box.files();
  const std::vector<std::pair<Words, Words>> cases = {
      {{}, {"CONFIG is missing", "--help"}},
      {{"eval"}, {"RUN is missing"}},
      {{"evl", "run"}, {"'evl'", "'eval'"}},
      {{"--overwrite", "check", "tiny.yaml"}, {"must come first"}},
      {{"absent.yaml"}, {"absent.yaml"}},
      {{"tiny.yaml", "--overwite"}, {"--overwrite"}},
      {{"tiny.yaml", "model.layers", "2"}, {"'model.layers'", "key=value"}},
      {{"tiny.yaml", "model.head=4"}, {"model.heads"}},
      {{"tiny.yaml", "--stop-after"}, {"--stop-after"}},
      {{"tiny.yaml", "--stop-after", "0"}, {"--stop-after", "'0'"}},
      {{"tiny.yaml", "--stop-after", "2.5"}, {"'2.5'"}},
      {{"eval", "run", "--split", "train"}, {"validation", "test"}},
  };
  for (const auto& [arguments, words] : cases) {
    const Outcome outcome = box.run(arguments);
    EXPECT_TRUE(ends_with(outcome, 2, words));
    EXPECT_EQ(outcome.out, "");
    EXPECT_LE(std::ranges::count(outcome.err, '\n'), 2) << outcome.err;
  }
  EXPECT_TRUE(box.files() == before);
}

TEST(CommandLine, TakesItsWordsInAnyOrder) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(
      box.run({"run.dir=here", "--stop-after", "010", "tiny.yaml", "run.seed=1", "--overwrite"}), 0));
  EXPECT_EQ(box.saved_step("here/last"), 10);
}

TEST(CommandLine, PrintsHelpAndVersion) {
  const Sandbox box;
  for (const auto& [arguments, word] : std::vector<std::pair<Words, std::string>>{
           {{"--help"}, "train predict RUN"}, {{"eval", "-h"}, "--split"}, {{"--version"}, "heed 0."}}) {
    const Outcome outcome = box.run(arguments);
    EXPECT_TRUE(ends_with(outcome, 0));
    EXPECT_NE(outcome.out.find(word), std::string::npos) << outcome.out;
  }
}

TEST(CommandLine, AClosedPipeCostsNoWork) {
  const Sandbox box;
  EXPECT_TRUE(ends_with(box.run({"tiny.yaml"}, {.broken_stream = STDERR_FILENO}), 0));
  EXPECT_TRUE(box.has("run/summary.json"));
  const Outcome outcome = box.run({"predict", "run"}, {.broken_stream = STDOUT_FILENO});
  EXPECT_TRUE(ends_with(outcome, 128 + SIGPIPE));
  EXPECT_EQ(outcome.err, "");
  EXPECT_EQ(box.run({"check", "tiny.yaml"}, {.file_size_limit = 200}).status, 1);
}

}  // namespace
}  // namespace heed::test
