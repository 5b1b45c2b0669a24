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
  EXPECT_NEAR(deviation, std::abs(first - second) * std::sqrt(0.5), 1e-4);
}

TEST(Comparison, TunesEachRowAtEqualParametersAndReportGivesTheSameTable) {
  const Sandbox box;
  const Words command = compare({"attention=lightning,flash", "lr=1e-4,0.01", "seed=0,1", "steps=6",
                                 "width=32", "--best-over", "optimizer.lr", "--equal", "parameters"});
  const Outcome outcome = box.run(command);
  ASSERT_TRUE(ends_with(outcome, 0, {"flash gets model.mlp_width", "of every row is 0.01, at the edge"}));
  const json runs = box.read_json("run/compare.json")["runs"];
  ASSERT_EQ(runs.size(), 8);
  EXPECT_EQ(runs[3]["dir"], "attention_flash-lr_0.01-seed_0");
  const auto mean = [&](int i) {
    return (runs[i]["validation"]["loss"].get<double>() + runs[i + 4]["validation"]["loss"].get<double>()) /
           2;
  };
  for (int i = 0; i < 8; ++i) {
    EXPECT_NEAR(runs[i]["parameters"].get<double>() / runs[0]["parameters"].get<double>(), 1, 0.005);
    EXPECT_EQ(runs[i]["in_table"], mean(i % 4) < mean(i % 4 ^ 1));
    EXPECT_EQ(runs[i]["best"], mean(i % 4) == std::min({mean(0), mean(1), mean(2), mean(3)}));
  }
  EXPECT_EQ(std::ranges::count(outcome.out, '\n'), 3);
  for (const char* chart :
       {"validation_loss_by_lr", "validation_loss_by_tokens", "loss_by_position", "gradient_norm"})
    EXPECT_TRUE(holds(box.read(message("run/figures/", chart, ".svg")), ">lightning</text>")) << chart;

  ASSERT_TRUE(ends_with(box.run({"report", "run", "--best-over", "lr", "--output", "again"}), 0,
                        {"also differ in model.mlp_width, optimizer.min_lr"}));
  const auto rows = [&](const std::string& file) { return box.read(file).substr(box.read(file).find('\n')); };
  EXPECT_TRUE(box.read("again/report.csv").starts_with("model.attention,optimizer.lr,best,"));
  EXPECT_EQ(rows("again/report.csv"), rows("run/report.csv"));
}

TEST(Comparison, LeavesOutAModelThatCannotBeMadeEqual) {
  const Sandbox box;
  EXPECT_TRUE(ends_with(box.run(compare({"layers=1,8", "steps=1", "--equal", "parameters"})), 2,
                        {"largest model first"}));
  EXPECT_EQ(members(box, "status"), (Words{"finished", "failed"}));
}

TEST(Comparison, SaysWhichRowsAreTheSameModel) {
  const Sandbox box;
  const Outcome outcome =
      box.run(compare({"attention=full,{kind: flash, window: 15},neighborhood,{kind: flash, window: "
                       "16},{kind: neighborhood, window: 15}",
                       "steps=2"}));
  ASSERT_TRUE(ends_with(outcome, 0));
  const Words notes = box.read_json("run/compare.json")["notes"];
  ASSERT_EQ(notes.size(), 2);
  EXPECT_TRUE(notes[0].starts_with("full; neighborhood and {kind: flash, window: 16} are the same model"));
  EXPECT_TRUE(
      notes[1].starts_with("{kind: flash, window: 15} and {kind: neighborhood, window: 15} are the same"));
  EXPECT_LT(outcome.err.find(notes[0]), outcome.err.find("Run 1 of"));
  EXPECT_TRUE(
      ends_with(box.run(compare({"recompute=true,false", "steps=2"})), 0, {"seem to be the same model"}));
}

TEST(Comparison, InParallelEachRunHasItsOwnGpusAndItsOwnResult) {
  const Sandbox box;
  const Words command = compare({"heads=1,2,4", "--parallel"});
  const Conditions on_gpus = {.with_double = true};  // which has four
  const Outcome outcome = box.run(command + Words{"--devices", "3,1"}, on_gpus);
  ASSERT_TRUE(ends_with(outcome, 0, {"heads_1, on GPU 3", "heads_2, on GPU 1", "[heads_4] step 20/20"}));
  EXPECT_LT(outcome.err.find("Run 2 of 3"), outcome.err.find("[heads_1]"));
  ASSERT_TRUE(ends_with(box.run(command + Words{"run.dir=cpu"}, {.environment = {"CUDA_VISIBLE_DEVICES="}}),
                        0, {"found no GPU"}));
  for (const std::string& run : members(box, "dir"))
    EXPECT_TRUE(box.are_identical("run/" + run, "cpu/" + run));
  ASSERT_TRUE(ends_with(
      box.run(compare({"heads=1,2", "steps=2", "--parallel", "--gpus", "2", "run.dir=pairs"}), on_gpus), 0,
      {"on GPU 0,1", "on GPU 2,3"}));
  EXPECT_EQ(box.read_json("pairs/heads_2/summary.json")["ranks"], 2);
}

TEST(Comparison, InParallelASignalStopsEveryRunAtACheckpoint) {
  const Sandbox box;
  Process process = box.start(compare({"heads=1,2,4", "steps=1000000", "--parallel", "--devices", "0,1"}),
                              {.with_double = true});
  while (process.is_running() && !(box.has("run/heads_1/report.html") && box.has("run/heads_2/report.html")))
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  process.signal(SIGTERM);
  EXPECT_TRUE(
      ends_with(process.wait(), 128 + SIGTERM, {"[heads_1] Stopped after", "[heads_2] Stopped after"}));
  EXPECT_FALSE(box.has("run/heads_4"));
}

TEST(ReportCommand, ScoresRunsAgainAndReplacesOnlyWhatItMade) {
  const Sandbox box;
  box.write("=<b>.txt", generated_text(900));
  ASSERT_TRUE(ends_with(box.train({"run.dir=a"}), 0));
  ASSERT_TRUE(ends_with(box.train({"run.dir=b", "path==<b>.txt", "--stop-after", "7"}), 0));
  ASSERT_TRUE(ends_with(box.run({"report", "a", "b", "context=8,4", "--output", "page"}), 0));
  const std::string loss = box.result({"eval", "a", "context=8"})["loss"].dump();
  EXPECT_TRUE(holds(box.read("page/report.csv"), ',' + loss + ','));
  EXPECT_TRUE(holds(box.read("page/report.html"), "=&lt;b&gt;.txt<td>unfinished"));
  EXPECT_TRUE(box.has("page/figures/loss_by_position_at_context_8.svg"));

  for (const char* name : {"page/report.csv", "page/figures/throughput.svg", "page/figures/mine.svg"})
    box.write(name, "mine");
  ASSERT_TRUE(ends_with(box.run({"report", "a", "page", "--output", "page"}), 0,
                        {"report.csv is not as heed wrote it"}));
  EXPECT_FALSE(box.has("page/figures/loss_by_position_at_context_8.svg"));
  for (const char* name : {"page/report.csv", "page/figures/throughput.svg", "page/figures/mine.svg"})
    EXPECT_EQ(box.read(name), "mine");

  const auto before = box.files();
  for (const auto& [words, reason] : std::vector<std::pair<Words, std::string>>{
           {{"a"}, "--output DIR is missing"},
           {{"a", "--output", "b"}, "neither an earlier report"},
           {{"a", "--output", "."}, "neither an earlier report"},
           {{"a", "--output", "a/best/new"}, "neither an earlier report"},
           {{"a", "absent", "--output", "new"}, "absent is not a folder"},
           {{"a/best", "--output", "new"}, "neither a run"},
           {{"a", "b", "--best-over", "lr", "--output", "new"}, "in which the runs differ"},
           {{"a", "lr=1", "--output", "new"}, "only to score"},
           {{"a", "context=99", "--output", "new"}, "only 16 positions"}}) {
    EXPECT_TRUE(ends_with(box.run(Words{"report"} + words), 2, {reason}));
  }
  EXPECT_TRUE(box.files() == before);
}

TEST(ReportCommand, SaysWhyARunHasNoScoreAtAContextAndShowsTheOthers) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"run.dir=a", "steps=2"}), 0));
  ASSERT_TRUE(ends_with(box.train({"run.dir=b", "steps=2", "positions=rotary"}), 0));
  ASSERT_TRUE(ends_with(box.run({"report", "a", "b", "context=8,32", "--output", "page"}), 0,
                        {"a has no score at context 32", "only 16 positions"}));
  const auto loss = [&](const char* run, const char* context) {
    return box.result({"eval", run, context})["loss"].dump();
  };
  const std::string table = box.read("page/report.csv");
  EXPECT_TRUE(holds(table, ',' + loss("a", "context=8") + ",,,,"));
  EXPECT_TRUE(holds(table, ',' + loss("b", "context=8") + ",," + loss("b", "context=32") + ','));
  EXPECT_TRUE(holds(box.read("page/report.html"), "a has no score at context 32"));
  EXPECT_TRUE(box.has("page/figures/loss_by_position_at_context_32.svg"));
}

TEST(ReportCommand, TakesRunsOfTheFirstRelease) {
  const Sandbox box;
  for (const char* task : {"language", "forecast", "classify", "reconstruct"}) {
    std::filesystem::copy(message("tests/format1/", task, "/run"), box.path() / task,
                          std::filesystem::copy_options::recursive);
    ASSERT_TRUE(ends_with(box.run({"report", task, "--output", "page"}), 0));
    EXPECT_TRUE(holds(box.read("page/report.csv"),
                      box.read_json(message(task, "/summary.json"))["validation"]["loss"].dump()));
    EXPECT_TRUE(box.has("page/figures/validation_loss_by_step.svg"));
  }
  EXPECT_TRUE(
      ends_with(box.run({"report", "language", "classify", "--output", "page"}), 2, {"cannot be compared"}));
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
           {{"lr=1,2", "optimizer.lr=3,4"}, "values twice"},
           {{"lr=1,2", "--best-over", "layers"}, "must name a key that lists values"},
           {{"lr=1,2", "seed=1,2", "--best-over", "seed"}, "other than run.seed"},
           {{"lr=1,2", "validation=0", "--best-over", "lr"}, "validation is off"},
           {{"lr=1,2", "--equal", "time"}, "the word parameters"},
           {{"mlp_width=8,16", "--equal", "parameters"}, "cannot list values"},
           {{"lr=1,2", "path=absent.txt", "--equal", "parameters"}, "absent.txt"},
           {{"lr=1,2", "--parallel", "--gpus", "9999"}, "to share among"},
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
