// tests/format1 and tests/format2 hold runs, with their generated data, as heed 0.1 and 0.2 wrote them in
// folders that are gone. Users have such runs too: when a test fails, mend the reader and leave the files.
#include "data/files/array.h"
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

TEST(Format1, KeepsOpening) {
  for (const auto& [task, data, input] :
       std::vector<std::array<std::string, 3>>{{"language", "text.txt", "the "},
                                               {"forecast", "table.csv", "table.csv"},
                                               {"classify", "bars.npy", "bars.npy"},
                                               {"reconstruct", "bars.npy", "bars.npy"}}) {
    SCOPED_TRACE(task);
    const Sandbox box;
    fs::copy(fs::path("tests/format1") / task, box.path(), fs::copy_options::recursive);
    const json summary = box.read_json("run/summary.json");
    const Words here = {"run.dir=run", "run.device=cpu", "data.path=" + data};

    const double loss = box.result(Words{"eval", "run", "--split", "validation"} + here).at("loss");
    EXPECT_NEAR(loss / summary.at("validation").at("loss").get<double>(), 1, 1e-4);
    const Outcome predicted = box.run({"predict", "run", input, "run.device=cpu"});
    EXPECT_TRUE(ends_with(predicted, 0));
    EXPECT_NE(predicted.out, "");

    // The optimizer's state and the order of the data decide how the run goes on.
    ASSERT_TRUE(
        ends_with(box.run(Words{"run/config.yaml", "train.steps=43"} + here), 0, {"Resuming after step 40"}));
    EXPECT_NEAR(
        box.column("run", "validation", "loss").back() / box.read_json("loss_at_43.json").get<double>(), 1,
        1e-3);
  }
}

TEST(Format1, GivesTheSameTokensAndLabels) {
  const Sandbox box;
  for (const std::string task : {"classify", "reconstruct"}) {
    fs::copy("tests/format1/" + task, box.path() / task, fs::copy_options::recursive);
    ASSERT_TRUE(ends_with(
        box.run({"predict", task + "/run", task + "/bars.npy", "run.device=cpu", "--output", task + "-out"}),
        0));
  }
  std::string tokens;
  const std::string labels = box.read("classify-out");
  for (int i = 0; i < 24; ++i) {
    const Array array = Array::open(box.path() / message("reconstruct-out/bars.npy#", i, ".tokens.npy"));
    for (const int row : {0, 1}) tokens += message(array.row(row)[0], array.row(row)[1]);
    EXPECT_NE(labels.find(message("bars.npy#", i, ',', i % 2, ',')), std::string::npos) << labels;
  }
  EXPECT_EQ(
      tokens,
      "707077007777770070707777777700777777007777770077777700777777770070700077070777770707007777777777");
  for (const char* line : {"#0,0,0.6866", "#1,1,0.818", "#4,0,0.9826"})
    EXPECT_NE(labels.find(line), std::string::npos) << labels;
}

// Compares the losses in a run's log with those in expected.json.
void expect_stored_losses(const Sandbox& box, const std::string& run) {
  for (const char* split : {"train", "validation"}) {
    const std::vector<double> losses = box.column(run, split, "loss"),
                              old = box.read_json("expected.json")[split];
    ASSERT_EQ(losses.size(), old.size()) << split;
    for (size_t i = 0; i < old.size(); ++i) EXPECT_NEAR(losses[i], old[i], 1e-4) << split << ' ' << i;
  }
}

// Its config has epochs, three sources, a JSON array, and a folder with a README, Parquet and zstd. heed 0.1
// stopped the run at step 8, and expected.json has what it gave without the stop.
class Format1Text : public testing::Test {
 protected:
  Format1Text() { fs::copy("tests/format1/text", box.path(), fs::copy_options::recursive); }

  Sandbox box;
};

TEST_F(Format1Text, ResumesUnderTheOldRulesEvenFromANewCheckpoint) {
  EXPECT_EQ(box.result({"check", "text.yaml"})["config"]["data"]["order"], "random");
  ASSERT_TRUE(ends_with(box.run({"text.yaml", "--stop-after", "11"}), 0, {"Resuming after step 8"}));
  EXPECT_NE(box.read("run/last/config.yaml").find("rules: 1"), std::string::npos);
  ASSERT_TRUE(ends_with(box.run({"text.yaml"}), 0, {"Resuming after step 11"}));
  expect_stored_losses(box, "run");
  ASSERT_TRUE(ends_with(box.run({"text.yaml", "--rewind", "0"}), 0));
  expect_stored_losses(box, "run");
}

TEST_F(Format1Text, ResumesFromItsOwnConfig) {
  ASSERT_TRUE(ends_with(box.run({"run/config.yaml", "data.path=[a.txt, b.json, more]"}), 0, {"Resuming"}));
  expect_stored_losses(box, "run");
}

TEST_F(Format1Text, ResumesOnSeveralRanks) {
  ASSERT_TRUE(ends_with(box.start_ranks(3, {"text.yaml"}).wait(), 0, {"Resuming after step 8"}));
  expect_stored_losses(box, "run");
}

TEST_F(Format1Text, IsScoredUnderTheOldRules) {
  for (const auto& [name, words] :
       {std::pair("scored", Words{"--split", "validation", "data.path=[a.txt, b.json, more]"}),
        {"scored_json", {"data.path=b.json"}}}) {
    const json now = box.result(Words{"eval", "run"} + words), old = box.read_json("expected.json")[name];
    EXPECT_EQ(now["tokens"], old["tokens"]);
    EXPECT_NEAR(now["loss"].get<double>(), old["loss"].get<double>(), 1e-5);
  }
}

TEST_F(Format1Text, OnlyANewRunGetsTheNewRules) {
  EXPECT_TRUE(
      ends_with(box.run({"text.yaml", "rules=2", "path=a.txt"}), 2, {"data.rules was 1 and is now 2"}));
  EXPECT_TRUE(ends_with(box.run({"text.yaml", "run.dir=new"}), 2, {"d.parquet", "heed-convert"}));
  ASSERT_TRUE(ends_with(box.run({"text.yaml", "run.dir=new", "data.rules=1"}), 0));
  expect_stored_losses(box, "new");
  fs::remove(box.path() / "more/d.parquet");
  EXPECT_EQ(box.result({"text.yaml", "--overwrite"})["validation"]["sources"].size(), 3);
  for (const char* line : {"rules: 2", "order: shuffled"})
    EXPECT_NE(box.read("run/last/config.yaml").find(line), std::string::npos);
}

// Each was stopped at step 8 of 12. expected.json has its scores then, and its losses without the stop.
struct StoredRun {
  std::string name;
  Words data;
};

const std::vector<StoredRun> kFormat2 = {
    // Muon, averaged weights, the modern block, a mixture, a rewind and kept checkpoints
    {"modern", {"data.path=[a.txt, b.txt]"}},
    // The recall task, a delta layer, gated decay and frozen weights
    {"linear", {}},
    // LoRA on a model that is gone, weights that it lacked, and supervised data
    {"lora", {"data.path=pairs.jsonl"}},
    // The encoder, with ids, future covariates, categories and calibrated quantiles
    {"forecast", {"data.path=sales.csv"}},
    // A pixel range, BSQ and overlapping patches
    {"reconstruct", {"data.path=bars.npy"}},
    // FSQ, with digits of unequal size
    {"fsq", {"data.path=bars.npy"}}};

TEST(Format2, ScoresAndResumesAsItDid) {
  for (const auto& [name, data] : kFormat2) {
    SCOPED_TRACE(name);
    const Sandbox box;
    fs::copy("tests/format2/" + name, box.path(), fs::copy_options::recursive);
    const json now = box.result(Words{"eval", "run", "--split", "validation"} + data),
               old = box.read_json("expected.json").at("scored");
    ASSERT_TRUE(old.contains("loss"));
    for (const auto& [metric, value] : old.items())
      EXPECT_NEAR(now.at(metric).get<double>(), value.get<double>(), 1e-4) << metric;

    ASSERT_TRUE(ends_with(box.run(Words{"run/config.yaml"} + data), 0, {"Resuming after step 8"}));
    expect_stored_losses(box, "run");
  }
}

TEST(Format2, ResumesOnShardedRanks) {
  for (const auto& [name, data] : kFormat2) {
    SCOPED_TRACE(name);
    const Sandbox box;
    fs::copy("tests/format2/" + name, box.path(), fs::copy_options::recursive);
    ASSERT_TRUE(ends_with(box.start_ranks(2, Words{"run/config.yaml", "optimizer.shard=true"} + data).wait(),
                          0, {"Resuming after step 8"}));
    expect_stored_losses(box, "run");
  }
}

TEST(Format2, RewindsToAKeptCheckpoint) {
  const Sandbox box;
  fs::copy("tests/format2/modern", box.path(), fs::copy_options::recursive);
  ASSERT_TRUE(ends_with(box.run({"run/config.yaml", "data.path=[a.txt, b.txt]", "--rewind", "3"}), 0,
                        {"Rewinding to step 2"}));
  expect_stored_losses(box, "run");
}

}  // namespace
}  // namespace heed::test
