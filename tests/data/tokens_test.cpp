#include "data/text/tokens.h"

#include <gtest/gtest.h>

#include <map>
#include <numeric>

namespace heed::test {
namespace {

using Ids = std::vector<int32_t>;

// The tokens 1, 2, … count.
Windows counting(int64_t count, int64_t context) {
  std::string bytes(count, '\0');
  std::iota(bytes.begin(), bytes.end(), 1);
  Tokens tokens(256);
  tokens.append({.contents = {"counting", bytes}, .count = count});
  return {tokens, context};
}

Example example_of(int64_t context) {
  return {Tensor::from(Ids(context, -7), {context}), Tensor::from(Ids(context, -7), {context})};
}

TEST(Windows, ScoreEveryTokenButTheFirstOnce) {
  for (const int64_t count : {2, 4, 5, 6, 9, 100}) {
    const Windows windows = counting(count, 4);
    const Example example = example_of(4);
    int32_t next = 2;
    for (int64_t index = 0; index < windows.size(); ++index) {
      windows.read(index, example);
      for (int i = 0; i < 4; ++i, ++next) {
        EXPECT_EQ(example[0].data<int32_t>()[i], next <= count ? next - 1 : 0);
        EXPECT_EQ(example[1].data<int32_t>()[i], next <= count ? next : -1);
      }
    }
    EXPECT_EQ(windows.size(), (count + 2) / 4);
  }
}

TEST(Windows, PaddingScoresNothing) {
  const Example example = example_of(3);
  counting(9, 3).pad(example);
  EXPECT_EQ(example[0].to_vector<int32_t>(), Ids(3, 0));
  EXPECT_EQ(example[1].to_vector<int32_t>(), Ids(3, -1));
}

TEST(Windows, DrawEveryOffsetEqually) {
  for (const int64_t offsets : {1, 4}) {
    const Windows windows = counting(2 + offsets, 2);
    const Example example = example_of(2);
    std::map<int32_t, int> counts;
    for (int i = 0; i < 4000; ++i) {
      windows.draw({.seed = 1, .step = i / 40, .index = i % 40, .batch = 40}, example);
      const int32_t first = example[0].data<int32_t>()[0];
      ASSERT_EQ(example[1].to_vector<int32_t>(), (Ids{first + 1, first + 2}));
      ++counts[first];
    }
    EXPECT_EQ(counts.size(), offsets);
    for (const auto& [first, count] : counts) EXPECT_NEAR(count, 4000.0 / offsets, 110) << first;
  }
}

}  // namespace
}  // namespace heed::test
