// Kept checkpoints, and going back to them.
#include <sys/mount.h>

#include <csignal>
#include <random>
#include <thread>

#include "train/commands/sandbox.h"
#include "train/run/kept.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

// Its validation loss goes up and down, so a checkpoint's best is often an earlier one.
const Words kLong = {"tiny.yaml", "steps=120", "lr=0.1", "schedule=constant", "validate_every=5"};

Words stop_after(int64_t step) { return {"--stop-after", std::to_string(step)}; }
Words rewind_to(int64_t step) { return {"--rewind", std::to_string(step)}; }

std::vector<int64_t> kept_steps(const Sandbox& box, const char* kind = KeptCheckpoints::kStep) {
  std::vector<int64_t> steps;
  for (const auto& entry : KeptCheckpoints(box.path() / "run").entries(kind)) steps.push_back(entry.first);
  return steps;
}

// Pastes the message's last line into a shell.
Outcome paste(const Sandbox& box, const Outcome& advice) {
  const std::string command = advice.err.substr(advice.err.rfind("\n  "));
  return box.run({}, {.launcher = {"/bin/bash", "-c", command}});
}

TEST(Keep, TheCheckpointsStaySpreadOverARunOfAnyLength) {
  for (const size_t count : {1, 2, 3, 8}) {
    std::vector<int64_t> kept;
    for (int64_t step = 1; step < 5000; ++step) {
      kept.push_back(step);
      if (kept.size() > count) kept.erase(kept.begin() + static_cast<int64_t>(least_missed(kept, step + 1)));
      if (step < 50 || count == 1) continue;
      int64_t widest = step - kept.back();
      for (size_t i = 0; i < count; ++i) widest = std::max(widest, kept[i] - (i > 0 ? kept[i - 1] : 0));
      ASSERT_LE(widest, 2 * step / static_cast<int64_t>(count + 1) + 1) << count << " at step " << step;
    }
  }
}

TEST(Keep, ByDefaultTwoUntilTheEndAndOtherwiseAsManyAsAreAskedFor) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.run(kLong + stop_after(100)), 0));
  EXPECT_EQ(kept_steps(box).size(), 2);
  ASSERT_TRUE(ends_with(box.run(kLong), 0));
  EXPECT_FALSE(box.has("run/last.kept"));
  ASSERT_TRUE(ends_with(box.run(kLong + Words{"keep=5", "--overwrite"} + stop_after(90)), 0));
  ASSERT_TRUE(ends_with(box.run(kLong), 0));
  EXPECT_EQ(kept_steps(box).size(), 5);
  box.write("run/last.kept/step-8-mine/notes.txt", "mine");
  ASSERT_TRUE(ends_with(box.run(kLong + Words{"keep=0", "--overwrite"} + stop_after(50)), 0));
  EXPECT_TRUE(kept_steps(box).empty());
  EXPECT_EQ(box.read("run/last.kept/step-8-mine/notes.txt"), "mine");
}

TEST(Keep, GivesWayOnASmallDisk) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.run(kLong + Words{"dir=straight"}), 0));
  const fs::path disk = box.path() / "run";
  fs::create_directory(disk);
  if (mount("tmpfs", disk.c_str(), "tmpfs", 0, "size=480k") != 0)
    GTEST_SKIP() << "this user cannot mount a small disk";
  EXPECT_TRUE(ends_with(box.run(kLong + stop_after(40)), 0));
  EXPECT_TRUE(kept_steps(box).empty());
  EXPECT_TRUE(ends_with(box.run(kLong + Words{"keep=50"}), 0, {"earlier checkpoints are dropped"}));
  EXPECT_TRUE(box.are_identical("run", "straight"));
  umount(disk.c_str());
}

class Rewind : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Rewind);

TEST_P(Rewind, WithNothingChangedRepeatsTheStraightRun) {
  for (const int ranks : {1, 2}) {
    const Sandbox box(device());
    const auto run = [&](const Words& more) {
      return box.start_ranks(ranks, kLong + Words{"shard=true"} + more).wait();
    };
    ASSERT_TRUE(ends_with(run(stop_after(100)), 0));
    const int64_t step = kept_steps(box).back();
    ASSERT_TRUE(
        ends_with(run(rewind_to(step + 1) + stop_after(step + 2)), 0, {message("Rewinding to step ", step)}));
    ASSERT_TRUE(ends_with(run(Words{"dir=straight"} + stop_after(step + 2)), 0));
    EXPECT_TRUE(box.are_identical("run", "straight")) << ranks;
    ASSERT_TRUE(ends_with(run({}), 0));
    ASSERT_TRUE(ends_with(run({"dir=straight"}), 0));
    EXPECT_TRUE(box.are_identical("run", "straight")) << ranks;
  }
}

TEST(Rewinding, ToAnyCheckpointBringsBackTheBestOfItsTime) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.run(kLong + Words{"keep=6"}), 0));
  ASSERT_FALSE(kept_steps(box, KeptCheckpoints::kBestOf).empty());
  std::vector<int64_t> steps = kept_steps(box);
  steps.insert(steps.begin(), 0);
  for (; !steps.empty(); steps.pop_back()) {
    const Words until = stop_after(steps.back() + 5);
    ASSERT_TRUE(ends_with(box.run(kLong + Words{"keep=50"} + rewind_to(steps.back()) + until), 0));
    ASSERT_TRUE(ends_with(box.run(kLong + Words{"dir=straight", "--overwrite"} + until), 0));
    EXPECT_TRUE(box.are_identical("run", "straight")) << steps.back();
  }
}

TEST(Rewinding, ShowsWhatChangedAndKeepsWhatItLeftUntilTheRunPassesIt) {
  const Sandbox box;
  const Words command = kLong + Words{"dir=null"};
  const std::string run = "runs/tiny-lr_0.1-schedule_constant-steps_120-validate_every_5";
  ASSERT_TRUE(ends_with(box.run(command + stop_after(100)), 0));
  const auto before = box.files();
  EXPECT_TRUE(ends_with(box.run(command + rewind_to(3)), 2, {"at or before step 3", "step 0, or to"}));
  EXPECT_TRUE(ends_with(box.run(command + rewind_to(99) + Words{"dir=" + run, "batch=2"}), 2,
                        {"train.batch", "may change only"}));
  EXPECT_TRUE(ends_with(box.run(command + rewind_to(99) + Words{"dir=other"}), 2, {"no run in"}));
  EXPECT_TRUE(ends_with(box.run(command + rewind_to(99) + Words{"--overwrite"}), 2));
  EXPECT_TRUE(ends_with(box.run(command + Words{"dir=" + run, "lr=0.01"}), 2, {"--rewind STEP"}));
  EXPECT_TRUE(box.files() == before);

  const Outcome stopped = box.run(command + rewind_to(99) + Words{"lr=0.01", "seed=3"} + stop_after(100));
  ASSERT_TRUE(ends_with(stopped, 0, {"Rewinding to step 96", "optimizer.lr was 0.1 and is now 0.01"}));
  const std::string left = run + "/last.kept/rewound-100";
  for (const std::string file : {"/last/model.safetensors", "/metrics.jsonl"})
    EXPECT_EQ(box.read(left + file), before.at(run + file));
  EXPECT_TRUE(ends_with(box.run({"eval", left}), 0));
  EXPECT_TRUE(ends_with(box.run({left + "/config.yaml"}), 2, {"Move it elsewhere"}));

  ASSERT_TRUE(ends_with(paste(box, stopped), 0, {"Resuming after step 100"}));
  EXPECT_FALSE(box.has(left));
  EXPECT_EQ(box.column(run, "rewind", "step"), std::vector<double>{96});
  EXPECT_EQ(box.column(run, "rewind", "from_step"), std::vector<double>{100});
  EXPECT_EQ(box.column(run, "train", "lr").at(95), 0.1);
  EXPECT_EQ(box.column(run, "train", "lr").at(96), 0.01);
  EXPECT_NE(box.read(run + "/report.html").find("from step 100 to step 96; run.seed was 0 and is then 3"),
            std::string::npos);
}

TEST(Rewinding, AFinishedRunKeepsItsFirstResult) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(), 0));
  const std::string best = box.read("run/best/model.safetensors");
  EXPECT_TRUE(ends_with(box.train(rewind_to(20) + Words{"lr=1e-6"}), 2, {"the run's last"}));
  ASSERT_TRUE(ends_with(box.train(rewind_to(0) + Words{"lr=1e-6"}), 0));
  EXPECT_EQ(box.read("run/last.kept/rewound-20/best/model.safetensors"), best);
}

TEST(Rewinding, TheCommandThatADivergencePrintsFinishesTheRun) {
  for (const Words& rate : {Words{"lr=1e30", "min_lr=1"}, Words{"lr=20", "warmup=2000", "weight_decay=2"}}) {
    const Sandbox box;
    const Words command = Words{"tiny.yaml", "steps=400", "dir=my $(run) 'a'"} + rate;
    const Outcome diverged = box.run(command);
    ASSERT_TRUE(ends_with(diverged, 1, {"diverged", "--rewind"}));
    ASSERT_TRUE(ends_with(paste(box, diverged), 0, {"Rewinding"}));
    EXPECT_LT(box.read_json("my $(run) 'a'/summary.json")["validation"]["loss"], 3);
  }
}

TEST(Crash, AKillDuringARewindLosesNothing) {
  const Sandbox box;
  const Words command = kLong + Words{"steps=24", "checkpoint_every=1"};
  ASSERT_TRUE(ends_with(box.run(command + stop_after(20) + Words{"dir=before"}), 0));
  ASSERT_TRUE(ends_with(box.run(command + Words{"dir=straight"}), 0));
  const std::string weights = box.read("before/last/model.safetensors");
  std::mt19937 generator(9);
  for (int64_t kill = 0; kill < environment_number("HEED_KILLS", 10); ++kill) {
    fs::remove_all(box.path() / "run");
    fs::copy(box.path() / "before", box.path() / "run", fs::copy_options::recursive);
    Process process = box.start(command + rewind_to(12) + stop_after(19));
    const auto has_begun = [&] {
      return box.has("run/last.kept/rewound-20.new") || box.has("run/last.kept/rewound-20");
    };
    while (process.is_running() && !has_begun()) std::this_thread::yield();
    while (kill % 2 == 1 && process.is_running() && !box.has("run/last.kept/rewound-20"))
      std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(generator() % (100 << kill % 8)));
    process.signal(SIGKILL);
    process.wait();
    EXPECT_TRUE(box.read("run/last/model.safetensors") == weights ||
                box.read("run/last.kept/rewound-20/last/model.safetensors") == weights);
    ASSERT_TRUE(ends_with(box.run(command + (kill % 3 == 0 ? rewind_to(12) : Words())), 0));
    ASSERT_TRUE(box.are_identical("run", "straight")) << "after kill " << kill;
    EXPECT_FALSE(box.has("run/last.kept"));
  }
}

}  // namespace
}  // namespace heed::test
