// What is measured of a language model: the loss by position and by token, and the tokens and time it took.
#include <numeric>

#include "data/files/csv.h"
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

std::vector<Words> rows_of(const Sandbox& box, const std::string& name) {
  std::vector<Words> rows;
  for (CsvReader file(box.path() / name, ','); file.next();)
    rows.emplace_back(file.cells().begin(), file.cells().end());
  return rows;
}

class Scores : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Scores);

TEST_P(Scores, ByPositionAndByTokenAgreeWithTheLoss) {
  const Sandbox box(device());
  box.write("second.txt", generated_text(700, 2));
  ASSERT_TRUE(ends_with(box.train({"path=[corpus.txt, second.txt]", R"(separator="\n")"}), 0));
  for (const int context : {1, 13, 16}) {
    const json scores = box.result({"eval", "run", message("context=", context), "--output", "tokens.csv"});
    const std::vector<Words> rows = rows_of(box, "tokens.csv");
    ASSERT_EQ(rows[0], (Words{"index", "position", "id", "token", "log_probability"}));
    ASSERT_EQ(rows.size() - 1, scores["tokens"]);
    const json& ranges = scores.at("loss_by_position");
    const std::vector<int> ends = ranges["up_to"];
    if (context == 13) {
      EXPECT_EQ(ends, (std::vector{1, 2, 3, 4, 6, 8, 12, 13}));
    }
    std::vector<double> sums(ends.size()), counts(ends.size());
    for (size_t i = 1; i < rows.size(); ++i) {
      ASSERT_EQ(std::stoul(rows[i][0]), i);
      const auto range = std::ranges::lower_bound(ends, std::stoi(rows[i][1])) - ends.begin();
      sums.at(range) -= std::stod(rows[i][4]);
      ++counts[range];
    }
    for (size_t i = 0; i < ends.size(); ++i) {
      EXPECT_EQ(ranges["tokens"][i], counts[i]);
      EXPECT_NEAR(ranges["loss"][i].get<double>(), sums[i] / counts[i], 1e-5);
    }
    EXPECT_NEAR(std::reduce(sums.begin(), sums.end()) / scores["tokens"].get<double>(),
                scores["loss"].get<double>(), 1e-5);
  }
}

TEST(Eval, WritesTokensAsTextAndReplacesOnlyItsOwnFile) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train(), 0));
  box.write("odd.txt", "a=\",\x1b");
  ASSERT_TRUE(ends_with(box.run({"eval", "run", "path=odd.txt", "--output", "tokens.csv"}), 0));
  Words cells;
  for (const Words& row : rows_of(box, "tokens.csv")) cells.push_back(row[2] + ' ' + row[3]);
  EXPECT_EQ(cells, (Words{"id token", "61 '=", "34 \"", "44 ,", "27 \\x1b"}));

  const auto before = box.files();
  for (const auto& [words, reason] :
       std::vector<std::pair<Words, std::string>>{{{"--output", "odd.txt"}, "not an earlier result"},
                                                  {{"--output", "corpus.txt"}, "the run's data"},
                                                  {{"--output", "run/metrics.jsonl"}, "belongs to a run"},
                                                  {{"--output", "tokens.csv", "context=4,8"}, "one context"},
                                                  {{"context=4,many"}, "'many'"},
                                                  {{"context=4,32"}, "only 16 positions"}}) {
    EXPECT_TRUE(ends_with(box.run(Words{"eval", "run"} + words), 2, {reason}));
  }
  EXPECT_TRUE(box.files() == before);
}

TEST(Eval, ScoresSeveralContextsAsItDoesEach) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"positions=rotary"}), 0));
  json all = box.result({"eval", "run", "data.context=40,8"});
  ASSERT_EQ(all.size(), 2);
  for (json& scores : all) {
    const std::string context = "context=" + scores["context"].dump();
    scores.erase("context");
    EXPECT_EQ(scores, box.result({"eval", "run", context}));
  }
  EXPECT_EQ(all[1]["loss_by_position"]["up_to"].back(), 40);
}

TEST(Log, CountsTokensAndTimeAcrossAResume) {
  const Sandbox box;
  ASSERT_TRUE(ends_with(box.train({"--stop-after", "7"}), 0));
  ASSERT_TRUE(ends_with(box.train(), 0));
  std::istringstream log(box.read("run/metrics.jsonl"));
  double seconds = 0;
  for (std::string text; std::getline(log, text);) {
    const json line = json::parse(text);
    seconds += line.value("step_ms", 0.0) / 1000;
    EXPECT_EQ(line.at("tokens_seen"), line["step"].get<int>() * 4 * 16);
    EXPECT_NEAR(line.at("seconds").get<double>(), seconds, 1e-9);
  }
  EXPECT_GT(seconds, 0);
}

}  // namespace
}  // namespace heed::test
