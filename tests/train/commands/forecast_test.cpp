#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <functional>
#include <random>

#include "data/files/safetensors.h"
#include "train/commands/cells.h"

namespace heed::test {
namespace {

using Formula = std::function<double(int row)>;
using Columns = std::vector<std::pair<std::string, Formula>>;

// A row for the last day of each month from January 1980 on. NaN is written as a gap.
std::string monthly(const Columns& columns, int rows = 200) {
  std::string text = "month";
  for (const auto& column : columns) text += ',' + column.first;
  for (int row = 0; row < rows; ++row) {
    const auto day = std::chrono::year(1980 + row / 12) / (row % 12 + 1) / std::chrono::last;
    text += fmt::format("\n{}-{:02}-{}", static_cast<int>(day.year()), row % 12 + 1,
                        static_cast<unsigned>(day.day()));
    for (const auto& column : columns) text += fmt::format(",{}", column.second(row));
  }
  return text;
}

double wave(int row) { return std::sin(row * 0.7) + 0.5 * std::cos(row * 0.23); }
double noise(int row) { return static_cast<double>(std::mt19937(row)() % 1000) / 1000; }
double noisy_wave(int row) { return wave(row) + noise(row); }

class Forecast : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    box.write("t.csv", monthly({{"a", noisy_wave}, {"b", noise}}));
    box.write("tiny.yaml",
              message("run: {dir: run, deterministic: true, precision: fp32, device: ", device(), "}", R"(
task: forecast
data: {path: t.csv, context: 24, horizon: 6, split: [120, 40, 40], workers: 2}
model: {layers: 1, width: 16, heads: 2, patch: 5, stride: 3, start_rows: 4}
optimizer: {lr: 0.003, warmup: 4}
train: {steps: 6, batch: 5, validate_every: 3, log_every: 1}
)"));
  }

  json train(const Words& overrides = {}) const { return box.result(Words{"tiny.yaml"} + overrides); }

  Sandbox box;
};

HEED_ON_EACH_DEVICE(Forecast);

TEST_P(Forecast, EveryModelAndAttentionGivesTheSameLossesInAnyPasses) {
  for (const std::string kind : {"patch", "encoder_decoder", "encoder"}) {
    for (const std::string attention : {"full", "flash", "lightning", "neighborhood"}) {
      SCOPED_TRACE(kind + ' ' + attention);
      const Words model = {"kind=" + kind, "attention=" + attention, "linear_path=false", "steps=3",
                           "--overwrite"};
      const json whole = train(model + Words{"workers=8"});
      const json parts =
          train(model + Words{"micro_batch=2", "recompute=true", "workers=0", "run.dir=parts"});
      const std::vector<double> norms = box.column("run", "train", "grad_norm");
      ASSERT_EQ(norms.size(), 3);
      for (size_t i = 0; i < 3; ++i)
        EXPECT_NEAR(box.column("parts", "train", "grad_norm").at(i), norms[i], 1e-4 * norms[i]);
      EXPECT_NEAR(parts["test"]["mse"], whole["test"]["mse"], 1e-4);
      EXPECT_EQ(parts["test"]["windows"], kind == "encoder" ? 2 * 35 : 35);
    }
  }
  const json layers =
      box.result({"check", "tiny.yaml", "kind=encoder_decoder", "attention=neighborhood"})["attention"];
  EXPECT_EQ(layers.at(0)["causal"], false);
  EXPECT_EQ(layers.at(1)["causal"], true);
  EXPECT_EQ(layers.at(2)["kind"], "flash");
  EXPECT_TRUE(layers.at(2)["reason"].get<std::string>().starts_with("neighborhood has no meaning"));
}

// With no known rows and no calendar, all that the decoder can know comes through cross-attention.
TEST_P(Forecast, TheTransformersLearnOnTheirOwn) {
  box.write("t.csv", monthly({{"a", [](int row) { return std::sin(row * 0.7); }}}));
  for (const Words& model :
       {Words{"kind=patch"}, {"kind=encoder_decoder"}, {"kind=encoder_decoder", "attention=lightning"}}) {
    const json test =
        train(model + Words{"linear_path=false", "start_rows=0", "time=none", "context=8", "horizon=2",
                            "dropout=0", "lr=0.01", "heads=4", "steps=600", "batch=32", "validate_every=600",
                            "log_every=600", "--overwrite"})["test"];
    EXPECT_LT(test["mse"], 0.1) << message(model);
  }
}

TEST_P(Forecast, RowsThatHoldNeitherTimeNorPositionStillGetAGradient) {
  for (const std::string positions : {"rotary", "none"}) {
    train({"kind=encoder_decoder", "attention=lightning", "positions=" + positions, "time=none",
           "linear_path=false", "linear_bias=false", "steps=1", "--overwrite"});
    EXPECT_GT(box.column("run", "train", "grad_norm").at(0), 0) << positions;
  }
}

TEST_P(Forecast, TheTargetComesBackInItsOwnUnitsOnTheRightDays) {
  Columns columns;
  for (int i = 0; i < 6; ++i)
    columns.emplace_back(message('c', i), [i](int row) { return std::pow(100, i - 3) * noise(row + i); });
  const Formula target = [](int row) { return 1e9 + 3 * wave(row); };
  columns.insert(columns.begin() + 4, {"=1+1", target});
  box.write("t.csv", monthly(columns));
  for (const std::string kind : {"patch", "encoder_decoder", "encoder"}) {
    // The CPU computes in fp32 whatever is asked.
    const json test =
        train({"targets==1+1", "kind=" + kind, "lr=1e-6", "precision=bf16", "--overwrite"})["test"];
    EXPECT_LT(test["mse"], 1e-4);
    const double deviation = box.result({"check", "tiny.yaml"})["data"]["std"][4];
    EXPECT_NEAR(test["targets"]["=1+1"]["naive_mae"], deviation * test["naive_mae"].get<double>(), 1e-9);

    const std::string csv = box.run({"predict", "run"}).out;
    const Cells rows = cells_of(csv);
    ASSERT_EQ(rows.size(), 7);
    EXPECT_EQ(rows[0], (Words{"month", "'=1+1"}));
    EXPECT_EQ((Words{rows[1][0], rows[2][0], rows[6][0]}), (Words{"1996-09-30", "1996-10-31", "1997-02-28"}));
    for (int i = 0; i < 6; ++i) EXPECT_NEAR(std::stod(rows[i + 1][1]), target(200 + i), 0.05);

    box.write("other.csv", monthly({columns.rbegin(), columns.rend()}));
    EXPECT_EQ(box.run({"predict", "run", "other.csv"}).out, csv);
  }
  box.write("other.csv", monthly({columns.begin() + 1, columns.end()}));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "other.csv"}), 2, {"'c0'", "other.csv"}));
  box.write("other.csv", monthly(columns, 23));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "other.csv"}), 2, {"23 rows", "24"}));
  for (const char* other : {"horizon=3", "context=12", "targets=c0"})
    EXPECT_TRUE(ends_with(box.run({"eval", "run", other}), 2, {"Remove the override"}));
}

TEST_P(Forecast, TestRowsChangeNothingInTraining) {
  for (const std::string kind : {"patch", "encoder_decoder", "encoder"}) {
    const json before = train({"kind=" + kind, "--overwrite"});
    const Formula changed = [](int row) {
      return row < 160 ? noisy_wave(row) : row % 3 == 0 ? NAN : 50.0 * row;
    };
    box.write("changed.csv", monthly({{"a", changed}, {"b", noise}}));
    const json after = train({"kind=" + kind, "path=changed.csv", "run.dir=changed", "--overwrite"});
    EXPECT_EQ(after["validation"], before["validation"]);
    EXPECT_NE(after["test"], before["test"]);
    EXPECT_EQ(box.read("changed/last/model.safetensors"), box.read("run/last/model.safetensors"));
  }
}

TEST_P(Forecast, GapsAreFilledFromThePastAndNotScored) {
  const Formula gappy = [](int row) { return row % 7 == 3 ? NAN : noisy_wave(row); };
  box.write("t.csv", monthly({{"<b>", gappy}}));
  const json summary = train();
  double squares = 0, count = 0;
  for (int origin = 160; origin + 6 <= 200; ++origin) {
    const double last = gappy(std::isnan(gappy(origin - 1)) ? origin - 2 : origin - 1);
    for (int row = origin; row < origin + 6; ++row) {
      if (std::isnan(gappy(row))) continue;
      squares += std::pow(gappy(row) - last, 2);
      ++count;
    }
  }
  EXPECT_NEAR(summary["test"]["targets"]["<b>"]["naive_mse"], squares / count, 1e-4);
  EXPECT_NEAR(box.result({"eval", "run", "--split", "test", "batch=64"})["mse"], summary["test"]["mse"],
              1e-5);
  EXPECT_EQ(box.result({"eval", "run", "data.path=t.csv"})["windows"], 200 - 24 - 5);
  EXPECT_EQ(box.result({"check", "tiny.yaml"})["data"]["missing"], 29);
  EXPECT_NE(box.read("run/report.html").find("&lt;b&gt;"), std::string::npos);

  // These gaps lie in no history. Fitting their filling, or zeros, would spoil the linear path.
  const auto sine_until = [](int end) {
    return monthly({{"a", [end](int row) { return row < end ? std::sin(row * 0.7) : NAN; }}}, 60);
  };
  box.write("t.csv", sine_until(48));
  box.write("whole.csv", sine_until(60));
  train({"lr=0", "split=[60]", "context=18", "horizon=12", "--overwrite"});
  EXPECT_LT(box.result({"eval", "run", "data.path=whole.csv"})["mse"], 1e-3);
}

TEST_P(Forecast, AStoppedRunResumesWithTheLengthsThatTheDataGave) {
  const Words automatic = {"context=auto", "horizon=auto", "split=[0.7, 0.1, 0.2]"};
  train(automatic);
  EXPECT_EQ(box.column("run", "validation", "step"), (std::vector<double>{1, 3, 6}));
  EXPECT_NE(box.read("run/config.yaml").find("  context: 43\n  horizon: 10\n"), std::string::npos);
  EXPECT_TRUE(ends_with(box.train(automatic + Words{"run.dir=resumed", "--stop-after", "2"}), 0));
  train(automatic + Words{"run.dir=resumed"});
  EXPECT_TRUE(box.are_identical("run", "resumed"));
}

TEST_P(Forecast, PredictSavesTheWeightsOfFullAttention) {
  train({"kind=encoder_decoder"});
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "weights=w"}), 2, {"model.attention=full"}));
  ASSERT_TRUE(ends_with(box.run({"predict", "run", "weights=w", "attention=full"}), 0));
  const std::string file = box.read("w");
  const NamedTensors layers = read_safetensors(file, "w");
  EXPECT_EQ(layers.size(), 3);
  EXPECT_EQ(layers.at("decoder.blocks.0.cross").shape(), (Shape{1, 2, 10, 24}));
  const auto causal = layers.at("decoder.blocks.0.attention").copied_to(Device::cpu).to_vector<float>();
  EXPECT_NEAR(causal[10] + causal[11], 1, 1e-5);
  EXPECT_EQ(causal[12], 0);
}

TEST_P(Forecast, AModelKeepsItsColumnsAndTheUserTheirFiles) {
  const Words model = {"kind=encoder_decoder", "linear_path=false"};
  const json first = train(model)["test"];
  const std::string swapped = monthly({{"B", noise}, {"a", noisy_wave}});
  box.write("other.csv", swapped);
  EXPECT_EQ(train({"from=run", "path=other.csv", "lr=0", "steps=1", "run.dir=next"})["test"]["mse"],
            first["mse"]);

  EXPECT_TRUE(
      ends_with(box.run({"predict", "run", "other.csv", "--output", "./other.csv"}), 2, {"INPUT itself"}));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "--output", "t.csv"}), 2, {"the run's data"}));
  EXPECT_TRUE(
      ends_with(box.run({"predict", "run", "attention=full", "weights=t.csv"}), 2, {"the run's data"}));
  EXPECT_EQ(box.read("other.csv"), swapped);
  box.write("other.csv", swapped + "\n1996-09-30,,");
  EXPECT_EQ(cells_of(box.run({"predict", "run", "other.csv"}).out).at(1).at(0), "1996-09-30");
  const Outcome as_released = box.run({"predict", "run", "other.csv", "rules=1"});
  EXPECT_TRUE(ends_with(as_released, 0, {"ends in rows without values"}));
  EXPECT_EQ(cells_of(as_released.out).at(1).at(0), "1996-10-31");
  EXPECT_TRUE(ends_with(box.run({"eval", "run", "split=[60, 100, 40]"}), 0, {"that it trained on"}));
  EXPECT_TRUE(ends_with(box.run({"eval", "run", "split=[160, 0, 40]"}), 2, {"no validation split"}));
}

TEST(ForecastConfig, WhatCannotWorkIsRefused) {
  const Sandbox box;
  std::string text = "x\n";
  for (int row = 0; row < 5000; ++row) text += message(row % 17, '\n');
  box.write("t.csv", text);
  box.write("tiny.yaml", "task: forecast\ndata: {path: t.csv}");
  EXPECT_TRUE(
      ends_with(box.train({"horizon=549"}), 2, {"validation holds no window", "has 500", "needs 549"}));
  EXPECT_TRUE(ends_with(box.train({"context=3500"}), 2, {"training holds no window", "needs 3596"}));
  EXPECT_TRUE(ends_with(box.train({"split=[5000, 1, 0]"}), 2, {"5001", "5000"}));
  EXPECT_TRUE(ends_with(box.train({"split=[0.7, 0.2, 0.2]"}), 2, {"data.split", "add up to 1"}));
  EXPECT_TRUE(ends_with(box.train({"targets=no"}), 2, {"data.targets", "'no'", "'x'"}));
  EXPECT_TRUE(ends_with(box.train({"split=[0.8, 0, 0.2]", "patience=2"}), 2, {"train.patience"}));
  EXPECT_TRUE(ends_with(box.train({"stride=17"}), 2, {"model.stride"}));
  for (const char* wrong :
       {"split=[null, null, 9]", "split=[null, 0.5, 9]", "quantiles=[0.5, 1]", "quantiles=[0.2, 0.2]",
        "frequency=1m", "frequency=0h", "calibration=[1]", "categories=x"})
    EXPECT_TRUE(ends_with(box.train({wrong}), 2, {std::string(wrong, std::strchr(wrong, '='))}));
  EXPECT_TRUE(ends_with(box.train({"quantiles=0.9", "kind=patch"}), 2, {"model.kind: encoder"}));
  EXPECT_TRUE(ends_with(box.train({"future=x"}), 2, {"no column is left", "data.future"}));
  EXPECT_TRUE(ends_with(box.train({"future=x", "targets=x"}), 2, {"both list 'x'"}));
  box.write("u.csv", text);
  EXPECT_TRUE(ends_with(box.train({"path=*.csv"}), 2, {"2 files", "data.id"}));

  text.clear();
  for (int cell = 1; cell <= 101 * 40; ++cell) text += message(cell % 17, ".5", cell % 101 == 0 ? '\n' : ',');
  box.write("t.csv", text);
  EXPECT_TRUE(ends_with(box.run({"check", "tiny.yaml"}), 0, {"101 targets", "model.kind: encoder"}));
}

TEST(ForecastPublicData, RepeatingTheLastValueScoresAsPublished) {
  if (!std::filesystem::exists("datasets/ETTh1.csv")) GTEST_SKIP() << "datasets/ETTh1.csv is missing";
  const json test =
      Sandbox().result({std::filesystem::absolute("configs/etth1.yaml"), "steps=1", "linear_path=false",
                        "layers=1", "width=4", "heads=1", "patch=336"})["test"];
  EXPECT_EQ(test["windows"], 2881 - 96);
  EXPECT_NEAR(test["naive_mse"], 1.2944, 5e-5);
  EXPECT_NEAR(test["naive_mae"], 0.7132, 5e-5);
}

}  // namespace
}  // namespace heed::test
