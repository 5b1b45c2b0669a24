// report.html, and the profile.
#include <cmath>
#include <random>

#include "train/commands/sandbox.h"
#include "train/report/page.h"
#include "train/report/report.h"

namespace heed::test {
namespace {

int count(const std::string& text, const std::string& part) {
  int found = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++found;
  return found;
}

TEST(Draw, UsersTextStaysText) {
  const std::string text = "</pre><x a=\"b\" c='d'>&lt;\x1b\xff é";
  EXPECT_EQ(html_text(text), "&lt;/pre&gt;&lt;x a=&#34;b&#34; c=&#39;d&#39;&gt;&#38;lt;\\x1b\\xff é");
  EXPECT_EQ(html_text("aé", 2), "a…");
  const std::string page = html_paragraph(text) + html_table({{text}, {text}}) +
                           html_figures(text, {{text, text},
                                               {text, Lines{text, {{text, {1}, {1}}}}},
                                               {text, Matrix{1, 1, {1}, text, text, {text}}},
                                               {text, Matrix{1, 1, {1}, text, text, {}, {text}}}});
  EXPECT_EQ(count(page, "<x") + count(page, "\"b\""), 0);
  EXPECT_GE(count(page, "&lt;x"), 15);
}

TEST(Draw, AnyCurveStaysInsideItsChart) {
  const std::vector<double> pool = {0, -0.0, 1, 1 + 1e-15, -7, 1e-320, 1e-40, 3e38, -3e38, NAN, INFINITY};
  std::mt19937 generator(3);
  for (int trial = 0; trial < 500; ++trial) {
    Series series;
    for (size_t i = generator() % 4; i > 0; --i) {
      series.x.push_back(static_cast<double>(series.x.size()));
      series.y.push_back(pool[generator() % pool.size()]);
    }
    if (trial % 2 == 0) series.low = series.high = series.y;
    const auto coin = [&] { return generator() % 2 == 0; };
    const std::string svg =
        draw(Lines{.series = {series}, .log_x = coin(), .log_y = coin(), .late = coin(), .dots = coin()});
    ASSERT_EQ(count(svg, "nan") + count(svg, "inf") + count(svg, ",-") + count(svg, "M-"), 0) << svg;
    ASSERT_GE(count(svg, "<text"), 3) << svg;
  }
  EXPECT_EQ(count(draw(Lines{"", {{"", {0, 1, 2, 3}, {0, 5, NAN, 10}}}}),
                  R"(d="M58.0,204.0 58.0,204.0 186.7,107.0 M444.0,10.0 444.0,10.0 ")"),
            1);
}

TEST(Draw, ARunawayCurveIsCutOffWhereTheOthersEnd) {
  const Series tame = {"", {0, 1}, {4, 2}}, wild = {"<wild", {0, 1}, {3, 1e6}};
  const std::string svg = draw(Lines{"", {tame, wild}, 12});
  EXPECT_EQ(count(svg, "Cut off at the top: &lt;wild<"), 1) << svg;
  EXPECT_EQ(count(draw(Lines{"", {tame, wild}}), "Cut off"), 0);
  EXPECT_EQ(count(svg, "M58.0,10.0 58.0,10.0 444.0,204.0 "), 1) << svg;
  EXPECT_EQ(count(svg, "M58.0,107.0 58.0,107.0 58.0,10.0 "), 1) << svg;
  EXPECT_EQ(draw(Lines{"", {wild}, 12}), draw(Lines{"", {wild}}));
}

TEST(Draw, LateDifferencesFillTheChartAndABandFollowsItsCurve) {
  const std::vector<double> y = {7, 3, 2, 1};
  const std::string svg = draw(Lines{.series = {{"", {0, 2, 3, 4}, y, y, y}}, .late = true});
  EXPECT_EQ(count(svg, R"(d="M251.0,10.0 251.0,10.0 347.5,107.0 444.0,204.0 ")"), 1) << svg;
  EXPECT_EQ(count(svg, R"(d="M58.0,10.0 251.0,10.0 251.0,10.0 347.5,107.0 444.0,204.0 444.0,204.0 )"), 1)
      << svg;
  EXPECT_EQ(count(svg, "Cut off") + count(svg, ">2<") + count(svg, ">2.5<") + count(svg, ">3.0<"), 3) << svg;
  EXPECT_EQ(count(draw(Lines{.series = {{"", {1, 10, 100}, {0, 1, 2}}}, .log_x = true}), " 251.0,107.0 "), 1);
}

TEST(Draw, ALongLabelGoesOnInMoreLines) {
  const std::string svg = draw(Lines{"", {{std::string(100, 'W'), {1}, {1}}}});
  EXPECT_EQ(count(svg, '>' + std::string(33, 'W') + "</text>"), 3) << svg;
  EXPECT_EQ(count(svg, ">W</text>"), 1);
}

TEST(Column, KeepsItsDecimals) {
  const auto text = column_format({9.5, 12.25, NAN, 2});
  EXPECT_EQ((Words{text(9.5), text(12.25), text(2), text(3e30)}),
            (Words{"9.5000", "12.2500", "2.0000", "3.0000e+30"}));
}

TEST(Draw, ALargeMatrixNamesItsLargestCellsOffTheDiagonal) {
  Matrix matrix = {20, 20, std::vector<double>(400), "predicted", "true"};
  for (int i = 0; i < 20; ++i) matrix.names.push_back(message('<', i));
  matrix.values[0] = 99;
  matrix.values[1] = 2;
  matrix.values[19 * 20 + 3] = 7;
  EXPECT_TRUE(draw(matrix).ends_with("<th><tr><td>&lt;19<td>&lt;3<td>7<tr><td>&lt;0<td>&lt;1<td>2</table>"));
}

TEST(Draw, SizeIsBounded) {
  std::mt19937 generator(4);
  Series series;
  for (int i = 0; i < 250'000; ++i) {
    series.x.push_back(i);
    series.y.push_back(static_cast<double>(generator()));
  }
  EXPECT_LT(draw(Lines{"", {series}}).size(), 10'000);
  EXPECT_LT(draw(Matrix{500, 500, series.y}).size(), 100'000);
  EXPECT_LT(draw(std::string(1 << 20, 'a')).size(), 20'000);
  EXPECT_TRUE(is_refused([] { draw(Matrix{2, 2, {1}}); }, {"1 values"}));
  EXPECT_TRUE(is_refused([] { draw(Image{2, 2, 3, {1}}); }, {"1 values"}));
}

TEST(History, ReadsEachLineOnceAndKeepsTheShapeOfALongRun) {
  const Scratch run;
  std::string log;
  History history;
  for (int step = 10; step <= 30'000; step += 10) {
    log += message(R"({"step":)", step, R"(,"split":"train","loss":)", 2 * step, R"(,"lr":1,"step_ms":5})",
                   '\n');
    if (step % 7000 != 0) continue;
    log += message(R"({"step":)", step + 3, R"(,"split":"validation","loss":null})", '\n');
    run.write("metrics.jsonl", log + R"({"step":)");
    history.read(run.path());
  }
  run.write("metrics.jsonl", log);
  history.read(run.path());
  const Series loss = history.train.series("", &LogPoint::seconds, &LogPoint::loss);
  ASSERT_EQ(loss.x.size(), 3000 / 8);
  for (size_t i = 0; i < loss.x.size(); ++i) {
    const double step = 45 + 80 * static_cast<double>(i);
    EXPECT_NEAR(loss.x[i], step * 0.005, 1e-6);
    EXPECT_NEAR(loss.y[i], 2 * step, 1e-6);
  }
  EXPECT_EQ(history.unit, "");
  const Series validation = history.validation.series("", &LogPoint::seconds, &LogPoint::loss);
  ASSERT_EQ(validation.x.size(), 4);
  EXPECT_NEAR(validation.x[3], 28'003 * 0.005, 1e-6);
}

class Report : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Report);

TEST_P(Report, FollowsTheRunAndChangesNothingInIt) {
  const Sandbox box(device());
  const Words command = {"tiny.yaml", "model.attention=full"};
  ASSERT_TRUE(ends_with(box.run(command + Words{"--stop-after", "7"}), 0));
  EXPECT_EQ(count(box.read("run/report.html"), "Step 7 of 20"), 1);
  EXPECT_EQ(count(box.read("run/report.html"), "The model at step 6"), 1);
  const Outcome outcome = box.run(command);
  ASSERT_TRUE(ends_with(outcome, 0));
  EXPECT_EQ(count(outcome.err, "warning"), 0) << outcome.err;
  const std::string page = box.read("run/report.html");
  const std::string said = "best checkpoint:\n";
  EXPECT_EQ(count(page, draw(outcome.err.substr(outcome.err.find(said) + said.size(), 8)).substr(0, 12)), 1);
  EXPECT_EQ(count(page, "<svg"), 6 + 2);
  EXPECT_EQ(count(page, "class=\"scale\""), 4);
  EXPECT_GE(count(page, ">·</text>"), 4);
  EXPECT_EQ(count(page, "<img"), 2);
  EXPECT_EQ(count(page, " src=\"data:"), 2);
  EXPECT_EQ(count(page, "://") + count(page, "<script") + count(page, "href"), 0);

  // A report that cannot be written, and with longer samples, which take other memory.
  ASSERT_TRUE(ends_with(box.run(command + Words{"run.dir=blocked", "--stop-after", "1"}), 0));
  box.write("blocked/report.html.new/file", "");
  const Outcome blocked = box.run(command + Words{"run.dir=blocked", "predict.tokens=20"});
  ASSERT_TRUE(ends_with(blocked, 0));
  EXPECT_EQ(count(blocked.err, "report.html is not up to date"), 1);
  EXPECT_TRUE(box.are_identical("run", "blocked"));
  EXPECT_EQ(json::parse(blocked.out)["peak_memory_bytes"], json::parse(outcome.out)["peak_memory_bytes"]);
}

class Profile : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Profile);

TEST_P(Profile, ListsEveryLaunchOfAStepAndWritesNothing) {
  const Sandbox box(device());
  const auto before = box.files();
  const Outcome outcome = box.train({"--profile", "model.layers=3", "train.micro_batch=2"});
  ASSERT_TRUE(ends_with(outcome, 0));
  EXPECT_TRUE(box.files() == before);
  EXPECT_EQ(count(outcome.out, "nan") + count(outcome.out, "inf"), 0);
  for (const auto& [op, calls] :
       {std::pair("AttentionBackward", 6), std::pair("Matmul 32×16×48", 6), std::pair("AdamW", 1)}) {
    ASSERT_EQ(count(outcome.out, op), 1) << outcome.out;
    EXPECT_EQ(std::stoi(outcome.out.substr(outcome.out.find(op) + std::string(op).size())), calls)
        << outcome.out;
  }
}

}  // namespace
}  // namespace heed::test
