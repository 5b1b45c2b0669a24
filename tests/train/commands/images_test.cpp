#include "support/images.h"

#include "data/files/array.h"
#include "data/files/child_process.h"
#include "data/images/video.h"
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

class Images : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    write_stripes(box, "photos", 8);
    box.write("p.yaml",
              message("run: {dir: run, deterministic: true, precision: fp32, device: ", device(), "}", R"(
task: classify
data: {path: photos, size: 8, validation: 0.25, workers: 2}
model: {layers: 2, width: 16, heads: 2, patch: 4}
optimizer: {lr: 0.01, warmup: 4}
train: {steps: 30, batch: 6, log_every: 1}
)"));
  }

  void write_clip(const std::string& folder, int frames) const {
    for (int i = 0; i < frames; ++i)
      box.write(message(folder, '/', i + 8, ".png"), encode_png(stripes(2, i, 8, i)));
  }

  Sandbox box;
};
HEED_ON_EACH_DEVICE(Images);

TEST_P(Images, EveryKindLearnsToClassifyAndPredictsAsItScores) {
  std::filesystem::rename(box.path() / "photos/slant", box.path() / "photos/=1+1");
  for (const std::string kind : {"full", "flash", "lightning", "delta", "neighborhood"}) {
    const json summary = box.result(
        {"p.yaml", "attention=" + kind, "stride=2", "stages=2", "class_token=true", "--overwrite"});
    EXPECT_EQ(summary["validation"]["accuracy"], 1) << kind;
    EXPECT_EQ(summary["validation"]["examples"], 6);
    EXPECT_TRUE(summary["data_wait"] >= 0 && summary["data_wait"] <= 1);
  }
  EXPECT_EQ(box.result({"eval", "run", "run.seed=5"}), box.read_json("run/summary.json")["validation"]);
  EXPECT_EQ(box.result({"eval", "run", "data.path=photos/down", "batch=5"})["examples"], 8);
  const std::string table = box.run({"predict", "run", "photos", "batch=7"}).out;
  EXPECT_EQ(std::ranges::count(table, '\n'), 25);
  for (const char* line :
       {"file,label,probability\n'=1+1/0.png,'=1+1,0.", "\nacross/7.png,across,0.", "\ndown/7.png,down,0."})
    EXPECT_NE(table.find(line), std::string::npos) << table;
  EXPECT_NE(box.read("run/report.html").find("Confusion"), std::string::npos);
  EXPECT_TRUE(ends_with(box.run({"predict", "run"}), 2, {"INPUT is missing"}));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "p.yaml"}), 2, {"neither a JPEG nor a PNG"}));
  EXPECT_TRUE(ends_with(box.run({"eval", "run", "size=16"}), 2, {"data.size cannot be 16"}));
}

TEST_P(Images, OtherClassesGetAFreshHead) {
  ASSERT_TRUE(ends_with(box.run({"p.yaml", "steps=1"}), 0));
  const Words check = {"check", "p.yaml", "from=run", "run.dir=next"};
  EXPECT_TRUE(ends_with(box.run(check), 0, {"31 of 31"}));
  std::filesystem::rename(box.path() / "photos/slant", box.path() / "photos/aslant");
  EXPECT_TRUE(ends_with(box.run(check), 0, {"start fresh: head.bias, head.weight\n"}));
}

TEST_P(Images, SequencesTakeSeveralLabels) {
  std::vector<float> values(24 * 6 * 2);
  std::vector<uint8_t> labels(24 * 2);
  for (int i = 0; i < 24 * 6 * 2; ++i) values[i] = 1000.0F + static_cast<float>(i / 12 >> i % 2 & 1);
  for (int i = 0; i < 24 * 2; ++i) labels[i] = i / 2 >> i % 2 & 1;
  box.write("x.npy", npy(values, "<f4", "(24, 6, 2)"));
  box.write("y.npy", npy(labels, "|u1", "(24, 2)"));
  const Words train = {"p.yaml", "data.path=x.npy", "size=null", "patch=2"};
  EXPECT_TRUE(ends_with(box.run(train + Words{"multi_label=no"}), 2, {"x.npy#0 has 0 labels"}));
  EXPECT_EQ(box.result(train)["validation"]["accuracy"], 1);
  const std::string table = box.run({"predict", "run", "x.npy"}).out;
  for (const char* line : {"\nx.npy#0,,\nx.npy#1,0,0.", "\nx.npy#3,0,0.", "\nx.npy#3,1,0."})
    EXPECT_NE(table.find(line), std::string::npos) << table;
}

TEST_P(Images, PredictionsDoNotReplaceTheLabels) {
  std::string labels;
  for (int i = 0; i < 8; ++i) labels += message(i, ".png,", i % 2, '\n');
  box.write("labels.csv", labels);
  ASSERT_TRUE(ends_with(box.run({"p.yaml", "steps=1", "data.labels=labels.csv"}), 0));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "photos", "--output", "labels.csv"}), 2, {"data.labels"}));
  EXPECT_EQ(box.read("labels.csv"), labels);
}

TEST_P(Images, AStoredFormatThatContradictsItselfIsRefused) {
  ASSERT_TRUE(ends_with(box.run({"p.yaml", "steps=1"}), 0));
  const json assets = box.read_json("run/best/assets.json");
  for (const char* change : {R"({"size": []})", R"({"size": [8]})", R"({"size": [8, 0]})",
                             R"({"channels": 0})", R"({"classes": []})", R"({"multi_label": 7})"}) {
    json changed = assets;
    changed.update(json::parse(change));
    box.forge("run/best", "assets.json", changed.dump());
    EXPECT_TRUE(ends_with(box.run({"predict", "run", "photos"}), 2, {"the checkpoint"})) << change;
    EXPECT_TRUE(ends_with(box.run({"eval", "run"}), 2, {"the checkpoint"})) << change;
  }
}

TEST_P(Images, AResumeIsExactAndNoticesAMovedImage) {
  const Words train = {"p.yaml", "steps=8", "shift=1", "crop=0.8", "flip=true", "dropout=0.1"};
  ASSERT_TRUE(ends_with(box.run(train + Words{"run.dir=straight", "workers=0"}), 0));
  ASSERT_TRUE(ends_with(box.run(train + Words{"--stop-after", "3"}), 0));
  ASSERT_TRUE(ends_with(box.run(train), 0));
  EXPECT_TRUE(box.are_identical("run", "straight"));
  std::filesystem::rename(box.path() / "photos/across/7.png", box.path() / "photos/down/-.png");
  EXPECT_TRUE(ends_with(box.run(train), 2, {"down/-.png was added"}));
}

TEST_P(Images, TheTokenizerWritesTokensAndDecodesThemAgain) {
  const Words train = {"p.yaml", "task=reconstruct", "bits=6", "steps=80"};
  EXPECT_TRUE(ends_with(box.run(train + Words{"size=10"}), 2, {"does not divide", "[12, 12]"}));
  const json metrics = box.result(train)["validation"];
  EXPECT_GT(metrics["psnr"], 20);  // Plain grey scores 10.
  EXPECT_TRUE(metrics["codebook_use"] > 2.0 / 64 && metrics["codebook_use"] <= 24.0 / 64);

  ASSERT_TRUE(ends_with(box.run({"predict", "run", "photos"}), 0));
  ASSERT_TRUE(ends_with(box.run({"predict", "run", "photos/down/1.png", "--output", "t.npy"}), 0));
  ASSERT_TRUE(ends_with(box.run({"predict", "run", "t.npy", "--output", "t.png"}), 0));
  EXPECT_EQ(Array::open(box.path() / "t.npy").shape(), (Shape{2, 2}));
  EXPECT_EQ(box.read("t.npy"), box.read("reconstructions/down/1.png.tokens.npy"));
  EXPECT_EQ(box.read("t.png"), box.read("reconstructions/down/1.png.decoded.png"));
  EXPECT_TRUE(std::ranges::equal(decode_image("t", box.read("t.png")).pixels, stripes(1, 4).pixels,
                                 [](int a, int b) { return std::abs(a - b) < 70; }));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "t.png", "--output", "./t.png"}), 2, {"INPUT itself"}));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "photos", "--output", "t.npy"}), 2, {"must be a folder"}));
  box.write("t.npy", encode_npy(std::vector{0, 1, 2, 64}, {2, 2}));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "t.npy"}), 2, {"holds 64", "6 bits"}));
}

TEST_P(Images, TheTokenizersDefaultsSuitAnArrayOfAnySize) {
  box.write("x.npy", npy(std::vector<uint8_t>(4 * 2 * 7 * 10), "|u1", "(4, 2, 7, 10)"));
  const Words train = {"p.yaml", "task=reconstruct", "data.path=x.npy", "size=null", "steps=1"};
  EXPECT_TRUE(ends_with(box.run(train), 2, {"does not divide"}));
  ASSERT_TRUE(ends_with(box.run(train + Words{"patch=null"}), 0, {"from [2, 7, 10] to [5, 8, 16]"}));
  ASSERT_TRUE(ends_with(box.run({"predict", "run", "x.npy"}), 0));
  EXPECT_EQ(Array::open(box.path() / "reconstructions/x.npy#3.tokens.npy").shape(), (Shape{2, 1, 2}));
}

TEST_P(Images, ClipsOfAnyLengthKeepEveryFrame) {
  const std::map<int, int64_t> times = {{1, 1}, {5, 2}, {6, 3}, {7, 3}, {11, 5}};
  for (const auto& [frames, count] : times) write_clip(message("clips/", frames), frames);
  const Words train = {"p.yaml", "task=reconstruct", "data.path=clips", "steps=2"};
  EXPECT_TRUE(ends_with(box.run(train + Words{"size=[6, 8, 8]"}), 2, {"first frame", "[9, 8, 8]"}));
  ASSERT_TRUE(ends_with(box.run(train + Words{"size=[9, 8, 8]"}), 0));
  EXPECT_EQ(box.result({"eval", "run", "data.path=clips"})["examples"], 6);
  EXPECT_TRUE(ends_with(box.run({"eval", "run", "data.path=clips", "rules=1"}), 0, {"over 9 frames (11)"}));
  ASSERT_TRUE(ends_with(box.run({"predict", "run", "clips", "--output", "out"}), 0));
  const Array longest = Array::open(box.path() / "out/11.tokens.npy");
  for (const auto& [frames, count] : times) {
    const Array tokens = Array::open(box.path() / message("out/", frames, ".tokens.npy"));
    EXPECT_EQ(tokens.shape(), (Shape{count, 2, 2}));
    for (int64_t time = 0; time < (frames < 5 ? 1 : 2); ++time)
      EXPECT_EQ(tokens.row(time), longest.row(time));
    EXPECT_EQ(
        frames == 1 ? box.has("out/1.decoded.png") : box.files(message("out/", frames, ".decoded")).size(),
        frames);
  }
  ASSERT_TRUE(ends_with(box.run({"predict", "run", "clips/7", "--output", "7.npy"}), 0));
  EXPECT_EQ(box.read("7.npy"), box.read("out/7.tokens.npy"));
}

TEST_P(Images, ALaterFrameChangesNoEarlierTokenAndAnotherSizeNeedsPositionsThatAllowIt) {
  write_clip("clips/a", 14);
  const Words train = {"p.yaml",          "task=reconstruct",
                       "data.path=clips", "size=[9, 8, 8]",
                       "steps=2",         "overlap=1",
                       "quantizer=bsq",   "attention={kind: neighborhood, window: 2, bias: relative}"};
  ASSERT_TRUE(ends_with(box.run(train + Words{"positions=rotary"}), 0, {"the end of each"}));
  EXPECT_NE(box.read("run/report.html").find("Frames from the middle of a above"), std::string::npos);
  const auto tokens = [&](const std::string& size) {
    EXPECT_TRUE(
        ends_with(box.run({"predict", "run", "clips/a", "--output", size + ".npy", "size=" + size}), 0));
    const Array array = Array::open(box.path() / (size + ".npy"));
    std::vector<std::vector<double>> rows(array.shape()[0]);
    for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = array.row(i);
    return rows;
  };
  const auto before = tokens("[9, 8, 8]");
  box.write("clips/a/13.png", encode_png(stripes(0, 0)));  // the sixth frame, which opens the third group
  const auto after = tokens("8");
  ASSERT_EQ(after.size(), 5);
  for (size_t i = 0; i < after.size(); ++i) EXPECT_EQ(before[i] == after[i], i != 2) << i;

  EXPECT_EQ(tokens("[12, 20]").at(4).size(), 3 * 5);
  ASSERT_TRUE(
      ends_with(box.run({"predict", "run", "[12, 20].npy", "--output", "o.png", "size=[12, 20]"}), 0));
  EXPECT_EQ(decode_image("o", box.read("o/00013.png")).width, 20);
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "clips/a", "size=10"}), 2, {"does not divide"}));
  ASSERT_TRUE(ends_with(box.run(train + Words{"--overwrite"}), 0));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "clips/a", "size=16"}), 2, {"learned positions"}));
}

TEST_P(Images, AVideoIsCodedIntoAVideoOfAsManyFrames) {
  if (!has_ffmpeg()) GTEST_SKIP() << "no ffmpeg";
  const std::string folder = box.path().string() + '/';
  ASSERT_TRUE(output_of({"ffmpeg", "-f", "lavfi", "-i", "testsrc=s=32x24:r=10:d=2.3", folder + "in.mkv"})
                  .has_succeeded);
  const auto run = [&](const Words& words) { return box.run(words, {.environment = {"HEED_CACHE=cache"}}); };
  const Words train = {"p.yaml",          "task=reconstruct", "data.path=in.mkv", "size=[5, 9, 9]",
                       "patch=[2, 3, 3]", "steps=2",          "fit=crop"};
  ASSERT_TRUE(ends_with(run(train), 0));
  EXPECT_EQ(box.read_json("run/summary.json")["validation"]["examples"], 2);
  for (const std::string name : {"out.mp4", "out.gif", "out.gif"}) {
    ASSERT_TRUE(ends_with(run({"predict", "run", "in.mkv", "--output", name}), 0));
    EXPECT_EQ(output_of({"ffprobe", "-count_frames", "-show_entries", "stream=nb_read_frames", "-of", "csv",
                         folder + name})
                  .text,
              "stream,23\n");
    EXPECT_NEAR(mean_frame_rate(folder + name).value_or(0), 10, 1e-6);
  }
  box.write("mine.mp4", "a user's film");
  EXPECT_TRUE(ends_with(run({"predict", "run", "in.mkv", "--output", "mine.mp4"}), 2, {"exists"}));
}

// Were the frames held, they alone would take 177 MB.
TEST(LongVideo, IsNotHeldInMemory) {
  if (!has_ffmpeg()) GTEST_SKIP() << "no ffmpeg";
  const Sandbox box;
  box.write("v.yaml", R"(
task: reconstruct
run: {dir: run, device: cpu}
data: {path: a.avi, size: [2, 128, 128], validation: 0.001, workers: 2}
model: {layers: 1, width: 8, heads: 1, patch: [1, 32, 32], bits: 4}
train: {steps: 10, batch: 1}
)");
  const auto peak_for = [&](const std::string& seconds) {
    output_of({"ffmpeg", "-y", "-f", "lavfi", "-i", "color=s=16x16:r=1:d=" + seconds, box.path() / "a.avi"});
    const Outcome outcome = box.run({"v.yaml", "--overwrite"}, {.environment = {"HEED_CACHE=cache"}});
    EXPECT_TRUE(ends_with(outcome, 0));
    return outcome.peak_kilobytes;
  };
  EXPECT_LT(peak_for("3600"), peak_for("10") + 50'000);
}

TEST_P(Images, AClipIsLabelledByAllItsStretchesInTheTrainingRange) {
  // Class 0 is -1 and class 1 is 0, which alone would pass for black.
  std::vector<float> values(8 * 25);
  for (int i = 0; i < 8 * 25; i += 50) std::fill_n(&values[i], 25, -1);
  box.write("x.npy", npy(values, "<f4", "(8, 1, 5, 5, 1)"));
  box.write("y.npy", npy(std::vector<uint8_t>{0, 1, 0, 1, 0, 1, 0, 1}, "|u1", "(8,)"));
  ASSERT_TRUE(ends_with(box.run({"p.yaml", "data.path=x.npy", "size=[1, 5, 5]", "patch=[1, 5, 5]"}), 0));
  box.write("grey.npy", npy(std::vector<float>(25), "<f4", "(1, 1, 5, 5, 1)"));
  EXPECT_NE(box.run({"predict", "run", "grey.npy"}).out.find("#0,1,"), std::string::npos);
  EXPECT_NE(box.run({"predict", "run", "grey.npy", "range=[0, 1]"}).out.find("#0,0,"), std::string::npos);
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "grey.npy", "range=[1, 1]"}), 2, {"data.range"}));
  values.resize(5 * 25);
  std::fill(values.begin() + 25, values.end(), 0);
  box.write("clip.npy", npy(values, "<f4", "(1, 5, 5, 5, 1)"));
  const std::string table = box.run({"predict", "run", "clip.npy", "batch=2"}).out;
  ASSERT_TRUE(table.starts_with("file,label,probability\nclip.npy#0,1,")) << table;
  EXPECT_EQ(std::ranges::count(table, '\n'), 2);
  EXPECT_NEAR(std::stod(table.substr(table.rfind(',') + 1)), 0.8, 0.05);
}

TEST_P(Images, ACapShrinksThePassThenRecomputesAndChangesNoResult) {
  for (const char* folder : {"clips/a", "clips/b"}) write_clip(folder, 5);
  const Words settings = {"p.yaml",          "task=reconstruct",
                          "data.path=clips", "size=[5, 32, 32]",
                          "layers=4",        "mlp_width=256",
                          "steps=1",         "batch=3",
                          "bits=4",          "attention={window: 3, bias: relative, memory: 2}"};
  const auto check = [&](int64_t cap) { return box.run(Words{"check", message("memory=", cap)} + settings); };
  const Outcome refused = check(1 << 20);
  ASSERT_TRUE(
      ends_with(refused, 2, {"one example needs", "run.memory is 1.0 MiB", "data.size", "model.patch"}));
  const int64_t needed = std::stoll(refused.err.substr(refused.err.find("needs ") + 6));
  EXPECT_EQ(check(needed - 1).status, 2);

  std::vector<json> firsts;
  for (const int64_t cap : {int64_t{1} << 30, needed}) {
    const json plan = json::parse(check(cap).out);
    EXPECT_EQ(plan["micro_batch"], cap == needed ? 1 : 3);
    EXPECT_EQ(plan["recompute"], cap == needed);
    const double peak =
        box.result(settings + Words{message("memory=", cap), "--overwrite"})["peak_memory_bytes"];
    EXPECT_LE(peak, cap);
    EXPECT_NEAR(plan["memory_bytes"], peak, 0.15 * peak);
    firsts.push_back(box.log()[0]);
  }
  for (const char* name : {"loss", "grad_norm"})
    EXPECT_NEAR(firsts[1][name].get<double>() / firsts[0][name].get<double>(), 1, 1e-4);
}

}  // namespace
}  // namespace heed::test
