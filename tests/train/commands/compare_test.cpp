#include <csignal>
#include <random>
#include <thread>

#include "data/files/output_file.h"
#include "train/commands/compare/compare.h"
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

Words compare(const Words& arguments) { return Words{"compare", "tiny.yaml"} + arguments; }

Words members(const Sandbox& box, const std::string& name, const std::string& folder = "run") {
  const json comparison = box.read_json(folder + "/compare.json");
  Words values;
  for (const json& run : comparison.at("runs")) values.push_back(run.value(name, ""));
  return values;
}

bool holds(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

TEST(SplitValues, UndoesJoiningWhateverTheValuesHold) {
  const Words pool = {"full",       "1e-3",         "[0.9, 0.99]",      "{kind: flash, window: [7, 7]}",
                      "it's.txt",   R"("a, \"b]")", "'it''s, [so'",     R"([{a: "},"}, 'b,'])",
                      "a[bc]*.txt", R"("\\")",      "two words, please"};
  std::mt19937 generator(1);
  for (int trial = 0; trial < 300; ++trial) {
    Words values(1 + generator() % 4);
    std::string text;
    for (std::string& value : values) {
      value = pool[generator() % (pool.size() - 1)];
      text += (text.empty() ? "" : generator() % 2 == 0 ? "," : " , ") + value;
    }
    ASSERT_EQ(split_values(text), values) << text;
  }
  EXPECT_EQ(split_values(pool.back()), (Words{"two words", "please"}));
}

class Compare : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Compare);

TEST_P(Compare, GivesEachValueTheRunThatItWouldGetAlone) {
  const Sandbox box(device());
  const Words values = {"full", "{kind: flash, window: 4}", "[lightning, flash]"};
  const Words command =
      compare({"model.layers=2", message("model.attention=", values[0], ',', values[1], ',', values[2])});
  const Outcome outcome = box.run(command);
  ASSERT_TRUE(ends_with(outcome, 0));
  EXPECT_EQ(members(box, "value"), values);
  EXPECT_EQ(std::ranges::count(outcome.out, '\n'), 4);
  for (size_t i = 0; i < values.size(); ++i) {
    const json alone =
        box.result({"tiny.yaml", "model.layers=2", "attention=" + values[i], "run.dir=alone", "--overwrite"});
    EXPECT_TRUE(box.are_identical("run/" + members(box, "dir")[i], "alone"));
    for (const char* key : {"validation", "parameters", "peak_memory_bytes"}) {
      EXPECT_EQ(box.read_json("run/compare.json")["runs"][i][key], alone[key]);
    }
    EXPECT_TRUE(holds(outcome.out, values[i]) && holds(outcome.out, alone["parameters"].dump()));
    EXPECT_TRUE(holds(box.read("run/report.html"), values[i]));
  }
  const auto files = box.files();
  EXPECT_EQ(box.run(command).out, outcome.out);
  EXPECT_TRUE(box.files() == files);
  EXPECT_TRUE(ends_with(box.run(command + Words{"run.seed=3"}), 2, {"holds another run", "/run-2"}));
  EXPECT_TRUE(ends_with(box.run(command + Words{"data.path=absent.txt", "--overwrite"}), 2, {"absent.txt"}));
  EXPECT_TRUE(box.files() == files);
  EXPECT_TRUE(ends_with(box.run(command + Words{"run.seed=3", "--overwrite"}), 0));
}

TEST(Comparison, AveragesOverSeeds) {
  const Sandbox box;
  const Outcome outcome = box.run(compare({"run.seed=4,5", "lr=0.01,0.02", "run.dir=null"}));
  ASSERT_TRUE(ends_with(outcome, 0));
  const std::string folder = "runs/tiny-compare-lr";
  EXPECT_EQ(members(box, "dir", folder),
            (Words{"lr_0.01-seed_4", "lr_0.02-seed_4", "lr_0.01-seed_5", "lr_0.02-seed_5"}));
  const json runs = box.read_json(folder + "/compare.json")["runs"];
  const double first = runs[1]["validation"]["loss"], second = runs[3]["validation"]["loss"];
  double mean = 0, deviation = 0;
  std::string sign;
  std::istringstream(outcome.out.substr(outcome.out.rfind("2 of 2") + 6)) >> mean >> sign >> deviation;
  EXPECT_NEAR(mean, (first + second) / 2, 1e-4);
  EXPECT_NEAR(deviation / std::abs(first - second), std::sqrt(0.5), 0.04);  // it has two digits
}

TEST(Comparison, KeepsTheOthersWhenOneFails) {
  const Sandbox box;
  const Outcome outcome = box.run(compare({"optimizer.lr=1e30,fast,0.01"}));
  ASSERT_TRUE(ends_with(outcome, 1, {"diverged", "fast"}));
  EXPECT_EQ(members(box, "status"), (Words{"failed", "failed", "finished"}));
  EXPECT_TRUE(holds(members(box, "error")[0], "diverged") && holds(box.read("run/report.html"), "diverged"));
  EXPECT_TRUE(holds(outcome.out, "1 of 1"));
  // The data lies beside the comparison, whose own files are no part of it.
  const Words command = compare({"data.path=absent.txt,."});
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(ends_with(box.run(command), 2, {"absent.txt"}));
    EXPECT_EQ(members(box, "status"), (Words{"failed", "finished"}));
  }
}

TEST(Comparison, ResumesAfterASignalAndAfterAKill) {
  const Sandbox box;
  const Words settings = {"train.steps=300", "train.validate_every=30", "train.checkpoint_every=30"};
  const Words command = compare(settings + Words{"model.heads=1,2"});
  for (const auto& [signal, run] : {std::pair(SIGTERM, "run/heads_1"), std::pair(SIGKILL, "run/heads_2")}) {
    Process process = box.start(command);
    while (process.is_running() && !box.has(message(run, "/report.html"))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    process.signal(signal);
    ASSERT_TRUE(ends_with(process.wait(), signal == SIGKILL ? -signal : 128 + signal));
    EXPECT_EQ(members(box, "status").back(), "unfinished");
    // The run's process ends with the comparison's, a moment later.
    while (!OutputFile(box.path() / run / ".heed-lock").try_lock()) std::this_thread::yield();
  }
  ASSERT_TRUE(ends_with(box.run(command), 0, {"has finished", "Resuming"}));
  ASSERT_TRUE(ends_with(box.train(settings + Words{"run.dir=alone"}), 0));
  EXPECT_TRUE(box.are_identical("run/heads_2", "alone"));
}

TEST(Comparison, AnInterruptionLosesNoFinishedRunAndMixesInNoOverwrittenOne) {
  const Sandbox box;
  const auto interrupt = [&](const Words& arguments, const std::string& run) {
    Process process = box.start(compare(arguments));
    while (process.is_running() && !holds(box.read(run + "/report.html"), "of 1000000")) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    process.signal(SIGINT);
    return process.wait();
  };
  ASSERT_TRUE(ends_with(box.run(compare({"steps=4,8"})), 0));
  EXPECT_TRUE(ends_with(interrupt({"steps=1000000,4,8"}, "run/steps_1000000"), 128 + SIGINT));
  EXPECT_EQ(members(box, "status"), (Words{"unfinished", "finished", "finished"}));

  ASSERT_TRUE(ends_with(box.run(compare({"heads=1,2"})), 0));
  EXPECT_TRUE(ends_with(interrupt({"heads=1,2", "lr=0.002", "steps=1000000", "--overwrite"}, "run/heads_1"),
                        128 + SIGINT, {"without --overwrite resumes the comparison"}));
  EXPECT_EQ(members(box, "status"), (Words{"unfinished", "unfinished"}));
  const Words rest =
      compare({"heads=1,2", "lr=0.002", message("steps=", box.saved_step("run/heads_1/last") + 2)});
  EXPECT_TRUE(ends_with(box.run(rest + Words{"path=absent.txt"}), 2, {"absent.txt"}));
  EXPECT_TRUE(ends_with(box.run(rest), 0, {"Resuming", "An earlier --overwrite"}));
  EXPECT_TRUE(holds(box.read("run/heads_2/config.yaml"), "lr: 0.002"));
  EXPECT_FALSE(box.has("run/heads_2/.heed-overwrite"));
}

TEST(Comparison, AnUnfinishedOverwriteSparesLaterTraining) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.run(compare({"heads=1,2"})), 0));
  box.write("run/heads_2/.heed-overwrite", "");
  ASSERT_TRUE(ends_with(box.run({"run/heads_2/config.yaml", "steps=24"}), 0, {"Resuming"}));
  EXPECT_FALSE(box.has("run/heads_2/.heed-overwrite"));
}

TEST(Comparison, ARunGoesOnWhenTheResultsCannotBeWritten) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.run(compare({"heads=1,2"})), 0));
  box.write("run/compare.json.new/obstacle", "");
  EXPECT_TRUE(ends_with(box.run(compare({"heads=1,2", "steps=200"})), 1, {"results are not up to date"}));
  EXPECT_EQ(box.saved_step("run/heads_1/last"), 200);
}

TEST(Comparison, ARunThatBeginsFarAboveAnotherIsDrawnWhole) {
  const Sandbox box;
  std::string text;
  for (int i = 0; i < 400; ++i) text += "the same words again. ";
  box.write("same.txt", text);
  ASSERT_TRUE(ends_with(box.train({"path=same.txt", "run.dir=base", "steps=200", "validate_every=100"}), 0));
  ASSERT_TRUE(ends_with(box.run(compare({"path=same.txt", "model.from=base,null"})), 0));
  const json runs = box.read_json("run/compare.json").at("runs");
  ASSERT_LT(3 * runs[0]["validation"]["loss"].get<double>(), runs[1]["validation"]["loss"].get<double>());
  EXPECT_FALSE(holds(box.read("run/report.html"), "Cut off"));
}

TEST(Comparison, RefusesWhatItCannotMeanAndChangesNothing) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"run.dir=plain"}), 0));
  box.write("mine/report.html", "mine");
  std::string many = "=0";
  for (int i = 1; i < 17; ++i) many += message(',', i);
  const auto before = box.files();
  for (const auto& [arguments, word] : std::vector<std::pair<Words, std::string>>{
           {{}, "between commas"},
           {{"model.attention=[full,flash]"}, "between commas"},
           {{"model.attention=full,"}, "empty"},
           {{"model.attention=full,full"}, "twice"},
           {{"model.atention=full,flash"}, "did you mean model.attention"},
           {{"lr=1,2", "layers=1,2"}, "one key"},
           {{"run.dir=a,b"}, "one folder"},
           {{"lr" + many, "seed" + many}, "at most 256"},
           {{"lr=1,2", "run.dir=plain"}, "neither a comparison"},
           {{"lr=1,2", "run.dir=mine", "--overwrite"}, "neither a comparison"},
           {{"lr=1,2", "run.dir=corpus.txt"}, "cannot create"}}) {
    EXPECT_TRUE(ends_with(box.run(compare(arguments)), 2, {word}));
  }
  EXPECT_TRUE(box.files() == before);
}

}  // namespace
}  // namespace heed::test
