// The forecaster on a long table, with covariates and quantiles.
#include <cmath>
#include <random>

#include "data/table/cells.h"
#include "train/commands/cells.h"

namespace heed::test {
namespace {

constexpr int kHorizon = 4, kHeldOut = 40;

struct Day {
  std::string shop;
  int day;
  double sales, visits, price;  // NaN is written as a gap
  std::string event;
};
using Days = std::vector<Day>;

std::string date_of(int day) { return iso_time({(19'723 + day) * kDay}, 0); }

// Sales follow the week, the price and the event, of which only the first can be told from their past.
Days shops(const std::vector<std::pair<std::string, int>>& lengths = {{"a", 200}, {"b", 150}, {"c", 170}}) {
  Days days;
  std::mt19937 random(1);
  const auto uniform = [&] { return static_cast<double>(random() % 1000) / 1000; };
  for (double size = 1; const auto& [shop, length] : lengths) {
    for (int day = 0; day < length + kHorizon; ++day) {
      const double price = uniform();
      const bool is_fair = uniform() < 0.2;
      const double sales = std::max(0.0, (day % 7 < 5 ? 6 : 2) - 4 * price + (is_fair ? 3 : 0) + uniform());
      days.push_back({shop, day, day < length ? std::round(100 * size * sales) : NAN,
                      day < length ? uniform() : NAN, price, is_fair ? "fair" : ""});
    }
    size *= 10;
  }
  return days;
}

std::string csv_of(const Days& days) {
  std::string text = "shop,date,sales,visits,price,event\n";
  for (const Day& each : days) {
    text += message(each.shop, ',', date_of(each.day), ',', each.sales, ',', each.visits, ',', each.price,
                    ',', each.event, '\n');
  }
  return text;
}

class ManySeries : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    box.write("t.csv", csv_of(shops()));
    box.write("tiny.yaml",
              message("run: {dir: run, deterministic: true, precision: fp32, device: ", device(), "}", R"(
task: forecast
data: {path: t.csv, id: shop, targets: sales, future: [price, event], context: 14, horizon: 4, split: [null, 40, 40]}
model: {layers: 1, width: 16, heads: 2, patch: 3, quantiles: [0.1, 0.5, 0.9]}
optimizer: {lr: 0.01, warmup: 4}
train: {steps: 6, batch: 16, validate_every: 3, log_every: 1}
)"));
  }

  json train(const Words& overrides = {}) const { return box.result(Words{"tiny.yaml"} + overrides); }

  // The metrics, and the rows of the back-test below its header.
  std::pair<json, Cells> backtest(const Words& arguments) const {
    json metrics = box.result(Words{"eval", "run", "--output", "back.csv"} + arguments);
    Cells rows = cells_of(box.read("back.csv"));
    EXPECT_EQ(Words(rows.at(0).begin(), rows.at(0).begin() + 6),
              (Words{"id", "cutoff", "time", "target", "truth", "forecast"}));
    rows.erase(rows.begin());
    return {std::move(metrics), std::move(rows)};
  }

  Sandbox box{device()};
};

HEED_ON_EACH_DEVICE(ManySeries);

TEST_P(ManySeries, AModelFindsItsOwnTimesAmongSeveralColumnsOfDates) {
  train();
  std::istringstream lines(box.read("t.csv"));
  std::string text;
  for (std::string line; std::getline(lines, line);)
    text += (text.empty() ? "exported," : "2025-01-01,") + line + '\n';
  box.write("stamped.csv", text);
  const Outcome stamped = box.run({"predict", "run", "stamped.csv"});
  ASSERT_TRUE(ends_with(stamped, 0, {"times in 'date'"}));
  EXPECT_EQ(stamped.out, box.run({"predict", "run", "t.csv"}).out);
}

TEST_P(ManySeries, KnownFuturesBeatTheBaselinesAndTheBandIsCalibrated) {
  const json summary = train({"steps=300", "validate_every=100", "log_every=100", "dropout=0"});
  EXPECT_LT(summary["test"]["mae"], 0.5 * summary["test"]["linear_mae"].get<double>());
  EXPECT_NEAR(summary["test"]["coverage"], 0.8, 0.1);

  const std::string page = box.read("run/report.html");
  for (const std::string& part : Words{"sales of c, forecast after " + date_of(125), '>' + date_of(129) + '<',
                                       "fill-opacity", "by lead time"})
    EXPECT_LT(page.find(part), page.find("Curves")) << part;

  const auto [metrics, rows] = backtest({"--split", "validation"});
  EXPECT_EQ(metrics["calibration"], summary["validation"]["calibration"]);
  double below = 0, above = 0, zeros = 0;
  for (const Words& row : rows) {
    const double truth = std::stod(row[4]), low = std::stod(row[6]), middle = std::stod(row[7]),
                 high = std::stod(row[8]);
    ASSERT_TRUE(0 <= low && low <= middle && middle <= high && row[5] == row[7]) << message(row);
    below += truth < low ? 1 : 0;
    above += truth > high ? 1 : 0;
    zeros += low == 0 ? 1 : 0;
  }
  const auto count = static_cast<double>(rows.size());
  EXPECT_GT(zeros, 0);
  EXPECT_NEAR(below / count, 0.1, 0.015);
  EXPECT_NEAR(above / count, 0.1, 0.015);
  EXPECT_NEAR(metrics["coverage"], 1 - (below + above) / count, 1.5 / count);
}

TEST_P(ManySeries, TheMetricsAreThoseOfTheBacktest) {
  std::map<std::string, std::vector<double>> sales;
  for (const Day& each : shops()) {
    if (!std::isnan(each.sales)) sales[each.shop].push_back(each.sales);
  }
  for (const Words& model : {Words{}, {"kind=patch", "future=null", "quantiles=null"}}) {
    train(model + Words{"--overwrite"});
    const auto [metrics, rows] = backtest({"--split", "test"});
    ASSERT_EQ(rows.size(), 3 * (kHeldOut - kHorizon + 1) * kHorizon);
    double mae = 0, mase = 0, seasonal = 0, last_lead = 0;
    for (size_t i = 0; i < rows.size(); ++i) {
      const std::vector<double>& own = sales.at(rows[i][0]);
      const int start = static_cast<int>(own.size()) - kHeldOut, lead = static_cast<int>(i % kHorizon);
      const int day = start + static_cast<int>(i / kHorizon % (kHeldOut - kHorizon + 1)) + lead;
      ASSERT_EQ(Words(rows[i].begin() + 1, rows[i].begin() + 5),
                (Words{date_of(day - lead - 1), date_of(day), "sales", message(own[day])}));
      double scale = 0;
      for (int past = 7; past < start; ++past) scale += std::abs(own[past] - own[past - 7]) / (start - 7);
      const double share = 1 / static_cast<double>(rows.size()),
                   error = std::abs(own[day] - std::stod(rows[i][5]));
      mae += share * error;
      mase += share * error / scale;
      seasonal += share * std::abs(own[day] - own[day - 7]);
      last_lead += lead == kHorizon - 1 ? kHorizon * share * error : 0;
    }
    const json& in_unit = metrics["targets"]["sales"];
    EXPECT_NEAR(metrics["mase"], mase, 1e-4);
    EXPECT_NEAR(in_unit["mae"], mae, 1e-4 * mae);
    EXPECT_NEAR(in_unit["seasonal_mae"], seasonal, 1e-4 * seasonal);
    EXPECT_NEAR(in_unit["mae_by_lead"].back(), last_lead, 1e-4 * last_lead);
  }
}

TEST_P(ManySeries, EachTargetKeepsItsOwnErrors) {
  train({"targets=[sales, visits]", "quantiles=[0.9, 0.7]"});
  const auto [metrics, rows] = backtest({"--split", "test"});
  std::map<std::string, double> mae;
  for (const Words& row : rows) {
    mae[row[3]] += 2 * std::abs(std::stod(row[4]) - std::stod(row[5])) / static_cast<double>(rows.size());
    ASSERT_TRUE(std::stod(row[5]) <= std::stod(row[6]) && std::stod(row[6]) <= std::stod(row[7]))
        << message(row);
  }
  for (const char* name : {"sales", "visits"})
    EXPECT_NEAR(metrics["targets"][name]["mae"], mae[name], 1e-4 * mae[name]);
  EXPECT_EQ(
      cells_of(box.run({"predict", "run"}).out).at(0),
      (Words{"shop", "date", "sales", "sales_q0.7", "sales_q0.9", "visits", "visits_q0.7", "visits_q0.9"}));
}

TEST_P(ManySeries, NothingAfterTheCutoffButKnownFuturesChangesAForecast) {
  constexpr int kCutoff = 60;
  train();
  const auto forecasts = [&](const std::function<void(Day&)>& change) {
    Days days = shops({{"a", 90}, {"unseen", 90}});
    for (Day& each : days) {
      if (each.day > kCutoff && each.day < 90) change(each);
    }
    box.write("other.csv", csv_of(days));
    Cells rows = backtest({"data.path=other.csv"}).second;
    std::erase_if(rows, [&](const Words& row) { return row[1] > date_of(kCutoff); });
    for (Words& row : rows) row[4] = "";
    return rows;
  };
  const Cells before = forecasts([](Day&) {});
  EXPECT_EQ(before.size(), 2 * (kCutoff - 12) * kHorizon);
  EXPECT_EQ(forecasts([](Day& each) { each.sales = each.day % 3 == 0 ? NAN : -50.0 * each.day; }), before);
  EXPECT_EQ(forecasts([](Day& each) { each.visits = each.day; }), before);
  EXPECT_NE(forecasts([](Day& each) { each.price += 1; }), before);
  EXPECT_NE(forecasts([](Day& each) { each.event = "fair"; }), before);
}

TEST_P(ManySeries, OneSeriesFaultLeavesTheOthersForecast) {
  box.write("t.csv", csv_of(shops({{"a", 200}, {"b", 150}, {"c", 170}, {"brief", 90}, {"tiny", 9}})));
  ASSERT_TRUE(ends_with(box.train(), 0, {"left out: 'tiny'", "training leaves out", "'brief'"}));
  const Cells whole = cells_of(box.run({"predict", "run"}).out);
  ASSERT_EQ(whole.size(), 1 + 4 * kHorizon);
  EXPECT_EQ((Words{whole[5][0], whole[5][1]}), (Words{"b", date_of(150)}));

  Days days = shops({{"a", 200}, {"b", 150}, {"c", 170}, {"=new", 20}, {"tiny", 9}});
  for (Day& each : days) {
    if (each.shop == "b" && each.day == 152) each.price = NAN;
    if (each.shop == "c" && each.day == 171) each.event = "strike";
  }
  box.write("other.csv", csv_of(days));
  const Outcome outcome = box.run({"predict", "run", "other.csv"});
  EXPECT_TRUE(ends_with(outcome, 0,
                        {"'b' lacks the future value of 'price' for " + date_of(152),
                         "'strike' in 'event' of 'c'", "its own history: '=new'", "'tiny' has 9 rows"}));
  const Cells rows = cells_of(outcome.out);
  ASSERT_EQ(rows.size(), 1 + 3 * kHorizon);
  EXPECT_EQ((Words{rows[1][0], rows[5][0], rows[9][0]}), (Words{"a", "c", "'=new"}));
  EXPECT_NEAR(std::stod(rows[4][2]), std::stod(whole[4][2]), 0.01);

  std::string shouted = csv_of(days);
  box.write("other.csv", shouted.replace(0, shouted.find('\n'), "SHOP,date,SALES,VISITS,PRICE,EVENT"));
  EXPECT_EQ(box.run({"predict", "run", "other.csv"}).out, outcome.out);

  std::erase_if(days, [](const Day& each) { return std::isnan(each.sales); });
  box.write("other.csv", csv_of(days));
  EXPECT_TRUE(ends_with(box.run({"predict", "run", "other.csv"}), 2, {"'a' lacks", "data.future"}));
}

TEST_P(ManySeries, AFileForEachSeriesIsTheLongTable) {
  const json whole = train()["test"];
  std::map<std::string, std::string> files;
  std::istringstream lines(csv_of(shops()));
  for (std::string line; std::getline(lines, line);)
    files[line.substr(0, line.find(','))] += line.substr(line.find(',') + 1) + '\n';
  for (const std::string shop : {"a", "b", "c"})
    box.write("shops/" + shop + ".csv", files["shop"] + files[shop]);
  EXPECT_EQ(train({"path=shops", "--overwrite"})["test"], whole);
  EXPECT_EQ(cells_of(box.run({"predict", "run", "shops/b.csv"}).out).at(1).at(0), "b");
}

TEST_P(ManySeries, AShortFileKeepsTheBreaksThatTrainingSaw) {
  const auto write = [&](const std::string& name, int length) {
    Days days = shops({{"a", length}});
    std::erase_if(days, [](const Day& each) { return each.day % 7 == 6 || std::isnan(each.sales); });
    box.write(name, csv_of(days));
  };
  write("t.csv", 200);
  write("short.csv", 6);
  train({"future=null", "context=5"});
  EXPECT_EQ(cells_of(box.run({"predict", "run", "short.csv"}).out).at(1).at(1), date_of(7));
}

TEST_P(ManySeries, CountsHoldForEachSeries) {
  const auto windows = [&](const Words& keys) {
    return box.result(Words{"check", "tiny.yaml"} + keys)["data"]["split_windows"];
  };
  EXPECT_EQ(windows({}), (json{520 - 3 * (80 + 17), 3 * 37, 3 * 37}));
  EXPECT_EQ(windows({"split=[140, 10, 10]"}), (json{2 * (140 - 17), 2 * 7, 2 * 7}));
  EXPECT_EQ(windows({"split=[null, 0.1]"}), (json{468 - 3 * 17, 52 - 3 * 3, 0}));
  EXPECT_EQ(windows({"validation_windows=50"})[1], 50);
}

TEST_P(ManySeries, ResumesAndRanksGiveTheSameRun) {
  const json straight = train({"patch=auto"});
  EXPECT_TRUE(ends_with(box.train({"patch=auto", "run.dir=resumed", "--stop-after", "4"}), 0));
  EXPECT_EQ(train({"patch=auto", "run.dir=resumed"})["test"], straight["test"]);
  EXPECT_TRUE(box.are_identical("run", "resumed"));
  if (device() == Device::cpu) {
    EXPECT_TRUE(box.is_alike_on_ranks({"tiny.yaml", "batch=7"}));
  }
}

TEST_P(ManySeries, ARefitTakesTheChoicesOfAnEarlierRun) {
  const json chosen = train()["validation"];
  EXPECT_TRUE(ends_with(box.train({"split=[null]", "--overwrite"}), 0,
                        {"model.linear_penalty", "model.calibration"}));
  train({"split=[null]", "linear_penalty=" + chosen["linear_penalty"].dump(),
         "calibration=" + chosen["calibration"].dump(), "--overwrite"});
  const json refitted = box.result({"eval", "run", "data.path=t.csv"});
  for (const char* name : {"linear_penalty", "calibration"}) EXPECT_EQ(refitted[name], chosen[name]);
}

TEST_P(ManySeries, EvalWarnsOfALossToABaseline) {
  train({"linear_path=false", "lr=0", "future=null", "quantiles=null"});
  Days days = shops();
  for (Day& each : days) each.sales = 100 * (each.day % 7);
  box.write("other.csv", csv_of(days));
  EXPECT_TRUE(ends_with(box.run({"eval", "run", "data.path=other.csv"}), 0,
                        {"warning: the model loses to the seasonal"}));
  train({"lr=0", "--overwrite"});
  EXPECT_EQ(box.run({"eval", "run"}).err.find("loses"), std::string::npos);
}

}  // namespace
}  // namespace heed::test
