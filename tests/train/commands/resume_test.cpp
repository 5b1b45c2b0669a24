// Runs that are stopped, killed, damaged or mixed up with others.
#include <csignal>
#include <random>
#include <thread>

#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

Words endless() { return {"tiny.yaml", "train.steps=1e6"}; }
Words stop_after(int64_t step) { return {"--stop-after", std::to_string(step)}; }

// Takes run/ on to `step`, and compares it with a run that gets there without a break.
void expect_as_straight(const Sandbox& box, const Words& command, int64_t step,
                        const Words& said = {"Resuming"}) {
  ASSERT_TRUE(ends_with(box.run(command + stop_after(step)), 0, said));
  ASSERT_TRUE(ends_with(box.run(command + stop_after(step) + Words{"run.dir=straight", "--overwrite"}), 0));
  EXPECT_TRUE(box.are_identical("run", "straight"));
}

void expect_refused(const Sandbox& box, const Words& arguments, const Words& words) {
  const auto before = box.files();
  EXPECT_TRUE(ends_with(box.train(arguments), 2, words));
  EXPECT_TRUE(box.files() == before) << "a refused command changed something";
}

class Resume : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Resume);

TEST_P(Resume, EqualsTheStraightRunBitForBit) {
  const Sandbox box(device());
  const Words command = {"tiny.yaml", "train.log_every=3",
                         device() == Device::cuda ? "run.precision=bf16" : "run.precision=fp32"};
  const Outcome stopped = box.run(command + stop_after(10));
  ASSERT_TRUE(ends_with(stopped, 0, {"Stopped after step 10"}));
  EXPECT_EQ(stopped.out, "");
  EXPECT_EQ(box.saved_step(), 10);
  EXPECT_FALSE(box.has("run/summary.json"));
  expect_as_straight(box, command, 20);
}

TEST_P(Resume, AfterASignal) {
  const Sandbox box(device());
  int64_t step = 0;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    Process process = box.start(endless());
    box.wait_for_step(process, step + 7);
    process.signal(signal);
    ASSERT_TRUE(ends_with(process.wait(), 128 + signal, {"Stopped after step"}));
    step = box.saved_step();
    EXPECT_EQ(box.log().back()["step"], step);
  }
  expect_as_straight(box, endless(), step + 5);
}

TEST(Hangup, IsIgnoredUnderNohup) {
  const Sandbox box;
  Process process = box.start(endless(), {.launcher = {"/usr/bin/env", "nohup"}});
  box.wait_for_step(process, 2);
  process.signal(SIGHUP);
  box.wait_for_step(process, box.log().back()["step"].get<int64_t>() + 50);
}

TEST(Restart, ResumesWhatOverwriteBegan) {
  for (const char* count : {"TORCHELASTIC_RESTART_COUNT=", "SLURM_RESTART_COUNT="}) {
    const Sandbox box;
    const auto attempt = [&](int number, int64_t step) {
      return box.run(Words{"tiny.yaml", "--overwrite"} + stop_after(step),
                     {.environment = {message(count, number)}});
    };
    ASSERT_TRUE(ends_with(attempt(0, 10), 0));
    EXPECT_TRUE(ends_with(attempt(1, 12), 0, {"not repeated", "Resuming after step 10"}));
    EXPECT_TRUE(ends_with(attempt(0, 3), 0, {"Stopped after step 3"}));
  }
}

// Each save also thins the kept checkpoints.
TEST(Crash, AKillAtAnyMomentLosesNothing) {
  const Sandbox box;
  const Words command = endless() + Words{"train.checkpoint_every=1", "train.validate_every=2"};
  std::mt19937 generator(7);
  int64_t step = 0;
  for (int64_t kill = 0; kill < environment_number("HEED_KILLS", 25); ++kill) {
    Process process = box.start(command);
    if (kill % 3 != 0) box.wait_for_step(process, step + 2);  // the others hit the start and the recovery
    std::this_thread::sleep_for(std::chrono::microseconds(generator() % 20'000));
    process.signal(SIGKILL);
    ASSERT_TRUE(ends_with(process.wait(), -SIGKILL));
    if (!box.log().empty()) step = std::max(step, box.log().back()["step"].get<int64_t>());
  }
  expect_as_straight(box, command, step + 2);
}

// A run this short is also killed while it scores its test split, and writes its summary and its report.
TEST(Crash, EveryKilledRunEndsAsTheStraightOne) {
  const Sandbox box;
  const Words command = {"tiny.yaml", "data.test=0.1", "model.attention=full", "train.checkpoint_every=1"};
  const auto start = std::chrono::steady_clock::now();
  const json straight = box.result(command + Words{"run.dir=straight"});
  const auto duration = std::chrono::steady_clock::now() - start;
  std::mt19937 generator(8);
  for (int64_t kills = 0; kills < environment_number("HEED_KILLS", 4);) {
    fs::remove_all(box.path() / "run");
    Process process = box.start(command);
    std::this_thread::sleep_for(duration * (generator() % 1000) / 1000);
    process.signal(SIGKILL);
    kills += process.wait().status == -SIGKILL ? 1 : 0;
    ASSERT_EQ(box.result(command)["test"], straight["test"]);
    ASSERT_TRUE(box.are_identical("run", "straight")) << "after kill " << kills;
  }
}

TEST(Crash, BetweenTheRenamesOfLast) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(stop_after(10)), 0));
  fs::rename(box.path() / "run/last", box.path() / "run/last.new");
  box.write("run/metrics.jsonl", box.read("run/metrics.jsonl") + R"({"step":11,"spl)");
  expect_as_straight(box, {"tiny.yaml"}, 20, {"is missing", "older one, of step 8"});
}

TEST(Crash, BetweenTheRenamesOfBest) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(stop_after(12)), 0));
  ASSERT_EQ(box.saved_step("run/best"), 12);
  fs::rename(box.path() / "run/best", box.path() / "run/best.old");
  EXPECT_TRUE(ends_with(box.run({"eval", "run"}), 0));
  expect_as_straight(box, {"tiny.yaml"}, 13, {"written again"});
}

TEST(Crash, BeforeTheSummary) {
  const Sandbox box;
  const Words command = {"tiny.yaml", "data.test=0.1"};
  const json summary = box.result(command);
  const auto log = box.log();
  fs::remove(box.path() / "run/summary.json");
  const json again = box.result(command);
  for (const char* key : {"validation", "test", "step_ms"}) EXPECT_EQ(again[key], summary[key]);
  EXPECT_EQ(box.log(), log);
}

TEST(Crash, AFullDiskLeavesACheckpoint) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(stop_after(15)), 0));  // The log must outgrow config.yaml.
  const rlim_t log_bytes = box.read("run/metrics.jsonl").size();
  const rlim_t weight_bytes = box.read("run/last/model.safetensors").size();
  for (const auto& [limit, file] :
       {std::pair(log_bytes + 10, "metrics.jsonl"), std::pair(weight_bytes - 1, "model.safetensors"),
        std::pair(weight_bytes, "optimizer.safetensors")}) {
    EXPECT_TRUE(ends_with(box.run({"tiny.yaml"}, {.file_size_limit = limit}), 1,
                          {"cannot write", file, "Make room"}));
    EXPECT_EQ(box.saved_step(), 15);
    EXPECT_FALSE(box.has("run/last.new"));
  }
  expect_as_straight(box, {"tiny.yaml"}, 20);
}

TEST(Damage, ToAnyFileOfLastIsNamedAndTheOlderCheckpointIsUsed) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"run.dir=straight"}), 0));
  ASSERT_TRUE(
      ends_with(box.train(stop_after(12) + Words{"run.dir=whole"}), 0));  // best/ is ahead of last.old/
  int kind = 0;
  for (auto [name, content] : box.files("whole/last")) {
    fs::remove_all(box.path() / "run");
    fs::copy(box.path() / "whole", box.path() / "run", fs::copy_options::recursive);
    const std::string file = "run/last/" + name;
    kind = (kind + 1) % 3;
    if (kind == 0) fs::remove(box.path() / file);
    if (kind == 1) box.write(file, content.substr(0, content.size() / 2));
    content[content.size() - 2] ^= 1;
    if (kind == 2) box.write(file, content);
    EXPECT_TRUE(ends_with(box.train(), 0, {file, "older one, of step 8"}));
    EXPECT_TRUE(box.are_identical("run", "straight")) << name;
  }
}

TEST(Damage, WithNoOlderCheckpointIsRefused) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(), 0));
  fs::resize_file(box.path() / "run/last/optimizer.safetensors", 100);
  expect_refused(box, {"train.steps=30"}, {"optimizer.safetensors", "100 bytes", "--overwrite"});
  fs::remove_all(box.path() / "run/last");
  expect_refused(box, {}, {"run/last is missing"});
  EXPECT_TRUE(ends_with(box.run({"eval", "run"}), 0));
  fs::resize_file(box.path() / "run/best/model.safetensors", 0);
  EXPECT_TRUE(ends_with(box.run({"eval", "run"}), 2, {"damaged", "model.safetensors"}));
}

TEST(Damage, ByJsonThatNestsTooDeepIsNamed) {
  const Sandbox box;
  const std::string deep =
      R"({"format": 1, "a": )" + std::string(500'000, '[') + std::string(500'000, ']') + R"(, "b": 1})";
  const json summary = box.result({"tiny.yaml"});
  box.write("run/summary.json", deep);
  box.write("run/metrics.jsonl", deep + '\n' + box.read("run/metrics.jsonl"));
  EXPECT_EQ(box.result({"tiny.yaml"})["validation"], summary["validation"]);
  for (const std::string name : {"state.json", "assets.json", "data.json", "checkpoint.json"}) {
    fs::copy(box.path() / "run/best", box.path() / name);
    box.forge(name, name, deep);
    EXPECT_TRUE(ends_with(box.run({"eval", name}), 2, {"damaged", name + '/' + name + " is not valid"}));
  }
}

TEST(Damage, ByAStateThatCannotBeIsNamed) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(stop_after(10)), 0));
  const json state = box.read_json("run/last/state.json");
  for (const char* change : {R"({"step": -1})", R"({"step": 9223372036854775808})", R"({"best_step": 11})",
                             R"({"validated_step": -6})", R"({"best_metrics": {"loss": "low"}})"}) {
    json changed = state;
    changed.update(json::parse(change));
    box.forge("run/last", "state.json", changed.dump());
    expect_refused(box, {}, {"state.json is not valid"});
  }
}

TEST(Damage, ANewerFormatIsRefused) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(stop_after(10)), 0));
  json manifest = box.read_json("run/last/checkpoint.json");
  EXPECT_EQ(manifest["format"], 2);
  manifest["format"] = 3;
  box.write("run/last/checkpoint.json", manifest.dump());
  expect_refused(box, {}, {"format 3", "newer heed"});
}

TEST(StoppedRun, NamesTheFlagsToDropAndKeepsItsSpeedThroughALateResume) {
  const Sandbox box;
  EXPECT_TRUE(ends_with(box.train(stop_after(19) + Words{"--overwrite"}), 0,
                        {"without --overwrite and --stop-after resumes"}));
  const json step_ms = box.read_json("run/last/state.json")["step_ms"];
  EXPECT_EQ(box.result({"tiny.yaml"})["step_ms"], step_ms);
}

TEST(FinishedRun, HasItsWholeReportBeforeItsSummary) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(stop_after(2)), 0));
  box.write("run/summary.json.new/obstacle", "");
  EXPECT_TRUE(ends_with(box.train(), 1, {"summary.json"}));
  EXPECT_NE(box.read("run/report.html").find("its best step"), std::string::npos);
}

TEST(FinishedRun, PrintsItsSummaryOrGoesOnWithMoreSteps) {
  const Sandbox box;
  const Words command = {"tiny.yaml", "data.test=0.1"};
  const json summary = box.result(command);
  const auto files = box.files();
  EXPECT_EQ(box.result(command), summary);
  EXPECT_EQ(box.result({"run/config.yaml"}), summary);
  EXPECT_TRUE(box.files() == files);
  expect_refused(box, {"data.test=0.1", "train.steps=10"}, {"train.steps is 10", "step 20"});

  ASSERT_TRUE(ends_with(box.run(command + Words{"train.steps=37", "train.micro_batch=2", "data.workers=0"}),
                        0, {"was 20 and is now 37", "from 0.001 to 0.0055"}));
  EXPECT_EQ(box.column("run", "train", "step").size(), 37);
  EXPECT_EQ(box.column("run", "test", "step"), std::vector<double>{37});
}

TEST(FinishedRun, CanBeMadeOfAStoppedOne) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(stop_after(10)), 0));
  EXPECT_TRUE(ends_with(box.train(stop_after(5)), 0, {"Stopped after step 10"}));
  EXPECT_EQ(box.result({"tiny.yaml", "train.steps=10"})["steps"], 10);
  EXPECT_EQ(box.column("run", "validation", "step"), (std::vector<double>{6, 10}));
}

TEST(RunFolder, RepeatsItsRunAndCanBeMoved) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(stop_after(10) + Words{"run.dir=first"}), 0));
  fs::rename(box.path() / "first", box.path() / "run");
  fs::rename(box.path() / "corpus.txt", box.path() / "moved.txt");
  fs::create_directory(box.path() / "data");
  fs::rename(box.path() / "moved.txt", box.path() / "data/corpus.txt");
  ASSERT_TRUE(ends_with(box.train({"data.path=data/corpus.txt"}), 0, {"Resuming after step 10"}));
  ASSERT_TRUE(ends_with(box.run({"run/config.yaml", "run.dir=again"}), 0));
  EXPECT_TRUE(box.are_identical("run", "again"));
}

TEST(RunFolder, ACopyGoesOnFromItsOwnConfigAndSparesTheOriginal) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(stop_after(10)), 0));
  fs::copy(box.path() / "run", box.path() / "copy", fs::copy_options::recursive);
  ASSERT_TRUE(ends_with(box.run({"copy/config.yaml"}), 0, {"Resuming after step 10"}));
  EXPECT_EQ(box.saved_step("copy/last"), 20);
  EXPECT_EQ(box.saved_step(), 10);
}

TEST(RunFolder, RefusesAnotherRunAndChangedData) {
  const Sandbox box;
  box.write("texts/a.txt", generated_text(2000));
  const Words folder = {"data.path=texts"};
  ASSERT_TRUE(ends_with(box.train(folder + stop_after(5)), 0));
  expect_refused(box, folder + Words{"model.layers=2", "run.seed=5"},
                 {"model.layers was 1", "run.seed", "run.dir", "run-2"});
  box.write("texts/b.txt", "one more file\n");
  expect_refused(box, folder, {"b.txt", "run-2"});
  fs::remove(box.path() / "texts/b.txt");
  box.write("texts/a.txt", generated_text(2000) + "one more line\n");
  expect_refused(box, folder, {"a.txt"});
}

TEST(RunFolder, OverwriteRemovesOnlyTheRunAndOnlyIfItCanStart) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(), 0));
  box.write("run/notes.txt", "mine");
  expect_refused(box, {"--overwrite", "data.path=absent.txt"}, {"absent.txt"});
  expect_refused(box, {"--overwrite", "model.heads=3"}, {"model.heads"});
  expect_refused(box, {"--overwrite", "model.width=32768", "model.heads=256", "model.layers=1024"},
                 {"memory"});
  ASSERT_TRUE(ends_with(box.train({"--overwrite", "model.layers=2", "--stop-after", "3"}), 0));
  EXPECT_EQ(box.log().size(), 3);
  EXPECT_FALSE(box.has("run/summary.json") || box.has("run/best"));
  EXPECT_EQ(box.read("run/notes.txt"), "mine");
}

TEST(RunFolder, AFolderThatIsNoRunIsLeftAlone) {
  const Sandbox box;
  for (const char* name : {"run/config.yaml", "run/metrics.jsonl", "run/best/photo.jpg"})
    box.write(name, "mine");
  expect_refused(box, {}, {"neither a run nor an empty folder"});
  expect_refused(box, {"--overwrite"}, {"neither a run nor an empty folder"});
  expect_refused(box, {"run.dir=corpus.txt"}, {"corpus.txt"});
  expect_refused(box, {"run.dir=corpus.txt/run"}, {"cannot create"});
  fs::create_directory(box.path() / "empty");
  EXPECT_TRUE(ends_with(box.train({"run.dir=empty/"}), 0));
}

TEST(RunFolder, MayHoldLitterAndTheRedirectedOutput) {
  const Sandbox box;
  box.write("run/.gitkeep", "");
  fs::create_directory(box.path() / "run/lost+found");
  fs::create_symlink("/dev/stderr", box.path() / "run/log.txt");
  EXPECT_TRUE(ends_with(box.train(), 0));
}

TEST(RunFolder, ALiveRunNeverWritesIntoAnotherThatTookItsName) {
  for (const bool is_deleted : {false, true}) {
    const Sandbox box;
    Process first = box.start(endless() + Words{"train.checkpoint_every=1"});
    box.wait_for_step(first, 3);
    first.signal(SIGSTOP);  // perhaps within a save
    fs::rename(box.path() / "run", box.path() / "moved");
    if (std::error_code ignored; is_deleted) fs::remove_all(box.path() / "moved", ignored);
    ASSERT_TRUE(ends_with(box.train({"run.seed=5"}), 0));
    const auto second = box.files("run");
    first.signal(SIGCONT);
    if (is_deleted) {
      EXPECT_TRUE(ends_with(first.wait(), 1, {"run was deleted"}));
    } else {
      first.signal(SIGTERM);
      EXPECT_TRUE(ends_with(first.wait(), 128 + SIGTERM, {"/moved"}));
      EXPECT_EQ(box.saved_step("moved/last"), box.log("moved").back()["step"]);
    }
    EXPECT_TRUE(box.files("run") == second);
  }
}

TEST(RunFolder, HasOneWriterAndAnyNumberOfReaders) {
  const Sandbox box;
  Process writer = box.start(endless() + Words{"train.checkpoint_every=1", "data.validation=null"});
  box.wait_for_step(writer, 2);
  EXPECT_TRUE(ends_with(box.run(endless()), 2, {"another process"}));
  EXPECT_TRUE(ends_with(box.train({"--overwrite"}), 2, {"another process"}));
  for (int i = 0; i < 10; ++i) EXPECT_TRUE(ends_with(box.run({"eval", "run", "data.path=corpus.txt"}), 0));
  EXPECT_TRUE(writer.is_running());
}

}  // namespace
}  // namespace heed::test
