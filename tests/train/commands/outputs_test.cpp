// heed replaces only what it made for that purpose.
#include <sys/xattr.h>

#include <csignal>
#include <thread>

#include "support/images.h"
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

void expect_refused(const Sandbox& box, const Words& command, const Words& words) {
  const auto before = box.files();
  const Outcome outcome = box.run(command);
  EXPECT_TRUE(ends_with(outcome, 2, words)) << message(command);
  EXPECT_EQ(outcome.out, "");
  EXPECT_TRUE(box.files() == before) << message(command);
}

// As another program would write it.
std::string foreign_png(unsigned seed) { return encode_png(stripes(0, seed)) + '\0'; }

TEST(Output, NeverNamesAFileOfARun) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"--stop-after", "12"}), 0));
  fs::create_symlink("run/metrics.jsonl", box.path() / "link");
  for (const char* name : {"run/metrics.jsonl", "run/summary.json", "run/best/model.safetensors",
                           "run/last/new.txt", "run/.heed-lock", "link"})
    expect_refused(box, {"predict", "run", "--output", name}, {"belongs to a run"});
  expect_refused(box, {"export", "run", "run/best/model"}, {"belongs to a run"});
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "--output", "run/sample.txt"}), 0));
}

TEST(Output, ReplacesAnEarlierResultAndNoOtherText) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(), 0));
  box.write("out.txt", "");
  for (const char* prompt : {"the ", "a "}) {
    ASSERT_TRUE(ends_with(box.run({"predict", "run", prompt, "--output", "out.txt"}), 0));
    EXPECT_TRUE(box.read("out.txt").starts_with(prompt));
  }
  box.write("photo.png", foreign_png(1));
  expect_refused(box, {"predict", "run", "--output", "photo.png"}, {"photo.png exists"});
  if (getxattr((box.path() / "out.txt").c_str(), "user.heed", nullptr, 0) < 0)
    GTEST_SKIP() << "this file system has no extended attributes";
  box.write("out.txt", box.read("out.txt") + "with my notes");
  for (const char* name : {"out.txt", "tiny.yaml"})
    expect_refused(box, {"predict", "run", "--output", name}, {"exists"});
}

TEST(Output, IsNotTheFileOfTheAttentionWeights) {
  const Sandbox box;
  fs::copy("tests/format1/forecast", box.path(), fs::copy_options::recursive);
  const Words command = {"predict", "run", "table.csv", "device=cpu", "attention=full", "predict.weights=w"};
  expect_refused(box, command + Words{"--output", "./w"}, {"the same file"});
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(ends_with(box.run(command), 0));
  expect_refused(box, {"predict", "run", "table.csv", "device=cpu", "--output", "w"}, {"w exists"});
  expect_refused(box, command + Words{"predict.weights=run/last/model.safetensors"}, {"belongs to a run"});
}

TEST(Output, SparesTheUsersImagesAndFrames) {
  const Sandbox box;
  for (unsigned i = 0; i < 15; ++i)
    box.write(message("clips/", i / 5, "/0000", i % 5, ".png"), foreign_png(i));
  box.write("c.yaml",
            "task: reconstruct\nrun: {dir: run, device: cpu}\ndata: {path: clips, size: [5, 8, 8]}\n"
            "model: {layers: 1, width: 16, heads: 2, patch: 4}\ntrain: {steps: 1, batch: 1}");
  ASSERT_TRUE(ends_with(box.run({"c.yaml"}), 0));
  fs::copy(box.path() / "clips/1", box.path() / "walk");
  box.write("mine.npy", npy(std::vector{1, 2}, "<i4", "(2,)"));
  box.write("out/2.decoded/00007.png", foreign_png(1));
  expect_refused(box, {"predict", "run", "clips/0", "--output", "walk.png"}, {"walk/0000", "exists"});
  expect_refused(box, {"predict", "run", "clips/0", "--output", "mine.npy"}, {"mine.npy exists"});
  expect_refused(box, {"predict", "run", "clips", "--output", "out"}, {"00007.png exists"});
  expect_refused(box, {"predict", "run", "walk", "--output", "walk/00001.png"}, {"part of INPUT"});
  expect_refused(box, {"predict", "run", "walk", "--output", "clips/2.png"}, {"the run's data"});

  // A copy has lost any mark, as an earlier release's files never had one.
  ASSERT_TRUE(ends_with(box.run({"predict", "run", "clips", "--output", "first"}), 0));
  fs::copy(box.path() / "first", box.path() / "copy", fs::copy_options::recursive);
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "clips", "--output", "copy"}), 0));
}

TEST(Crash, AKilledExportCanBeRunAgain) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"steps=1"}), 0));
  ASSERT_TRUE(ends_with(box.run({"export", "run", "whole"}), 0));
  const auto whole = box.files("whole");
  std::mt19937 generator(10);
  for (int64_t kill = 0; kill < environment_number("HEED_KILLS", 10); ++kill) {
    fs::remove_all(box.path() / "model");
    const bool is_new = kill % 2 == 0;
    if (!is_new) fs::create_directory(box.path() / "model");
    const std::string draft = is_new ? ".model.heed-draft" : "model/.heed-draft";
    Process process = box.start({"export", "run", "model/"});
    while (process.is_running() && !box.has(draft)) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(generator() % (200 << kill % 7)));
    process.signal(SIGKILL);
    process.wait();
    if (box.has("model/config.json")) {
      fs::remove_all(box.path() / draft);  // It was whole but for that.
    } else {
      EXPECT_FALSE(is_new && box.has("model"));
      ASSERT_TRUE(ends_with(box.run({"export", "run", "model"}), 0));
    }
    ASSERT_TRUE(box.files("model") == whole) << "after kill " << kill;
    EXPECT_FALSE(box.has(draft));
  }
}

}  // namespace
}  // namespace heed::test
