// Which value and which row are best, and how a study says so.
#include "train/report/study.h"

#include "support/scratch.h"

#include <gtest/gtest.h>

namespace heed::test {
namespace {

using Words = std::vector<std::string>;

// A run for each loss. One that is NaN has failed.
void add_seeds(Study& study, const Words& values, const std::vector<double>& losses) {
  for (size_t seed = 0; seed < losses.size(); ++seed) {
    StudyRun run = {.values = values, .seed = std::to_string(seed)};
    if (std::isnan(losses[seed])) {
      run.error = "diverged";
    } else {
      run.summary = {{"validation", {{"loss", losses[seed]}}}, {"parameters", study.runs.size()}};
    }
    study.runs.push_back(run);
  }
}

TEST(Study, AValueWinsByItsMeanAndOnlyWithAllItsSeeds) {
  Study study = {.keys = {"lr", "kind"}, .tuned = {0}};
  add_seeds(study, {"1", "a"}, {1, 5});
  add_seeds(study, {"2", "a"}, {2, 3});
  add_seeds(study, {"3", "a"}, {0.5, NAN});
  add_seeds(study, {"1", "=b"}, {2, 2.5});
  add_seeds(study, {"2", "=b"}, {9, 9});
  add_seeds(study, {"1", "c"}, {NAN, NAN});
  TextTable table = study_table(study);
  EXPECT_EQ(table[2].back(), "best");
  for (Words& row : table) row.resize(4);
  EXPECT_EQ(table, (TextTable{{"kind", "lr", "runs", "validation loss"},
                              {"a", "2", "2 of 2", "2.5000 ± 0.7071"},
                              {"=b", "1", "2 of 2", "2.2500 ± 0.3536"},
                              {"c", "", "failed", ""}}));
  EXPECT_EQ(notes_on(study),
            (Words{"The best lr of =b is 1, at the edge of its list: a lower one may be better.",
                   "The lead of =b over a is within their deviations over the seeds, so it may be chance."}));
  EXPECT_NE(study_csv(study).find("\n'=b,1,true,2,2,2.25,0.35355"), std::string::npos);
}

TEST(Study, TokenizersAreRankedByBitsAndAccuraciesAreShown) {
  Study study = {.keys = {"tokenizer"}};
  for (const auto& [name, loss, bits] : {std::tuple("bytes", 1.0, 2.0), {"bpe", 3.0, 1.5}}) {
    study.runs.push_back({.values = {name},
                          .summary = {{"validation",
                                       {{"loss", loss},
                                        {"bits_per_byte", bits},
                                        {"accuracy", 0.5},
                                        {"accuracy_4", 0.5},
                                        {"accuracy_8", 0.5}}}}});
  }
  const TextTable table = study_table(study);
  EXPECT_EQ(Words(table[0].begin() + 2, table[0].begin() + 7),
            (Words{"validation loss", "accuracy", "accuracy_4", "accuracy_8", "ms a step"}));
  EXPECT_EQ(table[2].back(), "best");
}

TEST(Study, ACurveIsTheMeanOfItsSeedsInABandThatSpansThem) {
  Study study = {.keys = {"kind"}};
  add_seeds(study, {"a"}, {1, 1});
  for (const int seed : {0, 1}) {
    for (const double step : {1, 2})
      study.runs[seed].history.train.add({.step = step, .lr = step + 2 * seed});
  }
  const Scratch folder;
  save_study(study, folder.path());
  const Lines expected = {
      .x_label = "step", .series = {{"a", {1, 2}, {2, 3}, {1, 2}, {3, 4}}}, .y_label = "learning rate"};
  EXPECT_EQ(folder.read("figures/learning_rate.svg"), svg_file(expected));
}

}  // namespace
}  // namespace heed::test
