#include "data/text/tokens.h"

#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <set>

namespace heed::test {
namespace {

using Ids = std::vector<int32_t>;

using Order = Windows::Order;

// The tokens first, first + 1, …
Windows counting(int64_t count, int64_t context, Order order = Order::random, int first = 1) {
  std::string bytes(count, '\0');
  std::iota(bytes.begin(), bytes.end(), first);
  Tokens tokens(256);
  tokens.append({.contents = {"counting", bytes}, .count = count});
  return {tokens, context, std::nullopt, order};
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

// The first token of each example that a run draws, from place `begin` on.
Ids first_tokens(const Dataset& data, int64_t count, int64_t batch, uint64_t seed = 1, int64_t begin = 0) {
  const Example example = example_of(2);
  Ids firsts;
  for (int64_t place = begin; place < begin + count; ++place) {
    data.draw({.seed = seed, .step = place / batch, .index = place % batch, .batch = batch}, example);
    firsts.push_back(example[0].data<int32_t>()[0]);
  }
  return firsts;
}

void expect_each_once_an_epoch(const Ids& firsts, int64_t windows) {
  ASSERT_GE(std::ssize(firsts), 2 * windows);
  for (auto epoch = firsts.begin(); firsts.end() - epoch >= windows; epoch += windows)
    EXPECT_EQ(std::set(epoch, epoch + windows).size(), windows);
}

TEST(Windows, ShuffledGivesEachOnceAnEpoch) {
  for (const int64_t count : {2, 4, 33, 34, 100}) {
    const Windows windows = counting(count, 2, Order::shuffled);
    const Ids firsts = first_tokens(windows, 3 * windows.size(), 7);
    expect_each_once_an_epoch(firsts, count / 2);
    EXPECT_TRUE(std::ranges::all_of(firsts, [](int32_t first) { return first % 2 == 1; }));
    EXPECT_EQ(firsts, first_tokens(windows, 3 * windows.size(), 4));
    EXPECT_TRUE(count < 30 || firsts != first_tokens(windows, 3 * windows.size(), 7, /*seed=*/2));
  }
}

TEST(Mixture, KeepsTheSharesInEachBatchAndEachSourcesEpochs) {
  const std::array<double, 3> weights = {0.5, 1.0 / 3, 1.0 / 6};
  const std::array<int64_t, 3> windows = {10, 17, 3};
  std::vector<Mixture::Part> parts;
  parts.reserve(3);
  for (int i = 0; i < 3; ++i)
    parts.push_back({counting(2 * windows[i], 2, Order::shuffled, 40 * i), weights[i]});
  const Mixture mixture(parts);
  EXPECT_EQ(mixture.size(), 30);
  constexpr int64_t kBatch = 24;
  for (const int64_t begin : {int64_t{0}, kBatch * 999'999'000}) {
    const Ids firsts = first_tokens(mixture, 20 * kBatch, kBatch, 1, begin);
    for (int source = 0; source < 3; ++source) {
      const auto is_own = [&](int32_t first) { return first / 40 == source; };
      for (auto batch = firsts.begin(); batch != firsts.end(); batch += kBatch)
        EXPECT_NEAR(std::count_if(batch, batch + kBatch, is_own), weights[source] * kBatch, 1);
      Ids own;
      std::ranges::copy_if(firsts, back_inserter(own), is_own);
      if (begin == 0) expect_each_once_an_epoch(own, windows[source]);
    }
  }
}

TEST(MarkedWindows, ScoreEachTargetOnceUnderItsSource) {
  for (const std::vector<int64_t>& sizes : {std::vector<int64_t>{5, 4}, {0, 1, 1, 0, 9, 2, 0}, {3, 3, 11}}) {
    std::vector<TokenSource> sources;
    Ids source_of;  // by token
    for (const int64_t size : sizes) {
      source_of.insert(source_of.end(), size, static_cast<int32_t>(sources.size()));
      sources.push_back({"", size});
    }
    const MarkedWindows marked(counting(std::ssize(source_of), 4, Order::random, 0), sources, 8);
    const Example example = example_in(empty_batch(marked.fields(), 1, Device::cpu), 0);
    int32_t next = 1;
    for (int64_t index = 0; index < marked.size(); ++index) {
      marked.read(index, example);
      std::vector<float> marks(8);
      for (const int32_t target : example[1].to_vector<int32_t>()) {
        if (target == Windows::kUnscored) continue;
        EXPECT_EQ(target, next++);
        marks[source_of.at(target)] = 1;
      }
      EXPECT_EQ(example[2].to_vector<float>(), marks);
    }
    EXPECT_EQ(next, source_of.size());
  }
}

}  // namespace
}  // namespace heed::test
