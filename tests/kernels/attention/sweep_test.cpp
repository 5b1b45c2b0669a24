// Random combinations of sizes, strides, dtypes, options, tiers and caps. HEED_SWEEP_CASES says how many, and
// HEED_SWEEP_SEED is the first one's seed.
#include "kernels/attention/softmax/problem.h"
#include "trial.h"

namespace heed::test {
namespace {

Sizes random_sizes(Dice& dice) {
  const auto length = [&] { return dice.between(1, dice.among({4, 70, 70, 200, 200, 600})); };
  const auto dim = [&] {
    return dice.one_in(3) ? dice.between(1, dice.among({40, 256})) : dice.among({4, 8, 16, 32, 64, 128, 256});
  };
  Sizes s = {dice.between(1, 3), 0, dice.between(1, 2), length(), length(), dim(), dim()};
  s.heads = s.key_heads * dice.between(1, 3);
  if (dice.one_in(3)) s.keys = round_up(s.keys, 8);  // which aligns the rows of a bias
  if (dice.one_in(2)) s.queries = s.keys;
  if (!dice.one_in(3)) s.value_dim = s.dim;
  const auto is_slow = [&] {
    return s.batch * s.heads * s.queries * s.keys * (s.dim + s.value_dim) > 30'000'000;
  };
  if (is_slow()) s.batch = 1;
  if (is_slow()) s.heads = s.key_heads = 1;
  return s;
}

Shape random_broadcast(Dice& dice, const Sizes& s) {
  return {dice.one_in(2) ? 1 : s.batch, dice.one_in(2) ? 1 : s.heads, dice.one_in(5) ? 1 : s.queries,
          dice.one_in(8) ? 1 : s.keys};
}

// Sets the options that the pattern is made of.
void choose_pattern(Dice& dice, AttentionCall& call, const Sizes& s) {
  const auto integers = [&](const std::vector<int64_t>& values, const Shape& shape) {
    return cast(Tensor::from(values, shape, call.q.device()), dice.among({DType::i32, DType::i64}));
  };
  if (dice.one_in(4)) call.window_left = dice.one_in(8) ? INT64_MAX : dice.between(0, s.keys);
  if (dice.one_in(4)) call.window_right = dice.between(0, s.keys);
  if (dice.one_in(4)) {
    std::vector<int64_t> lengths(s.batch);
    for (int64_t& length : lengths) length = dice.between(-1, s.keys + 1);
    call.key_lengths = integers(lengths, {s.batch});
  }
  if (s.queries == s.keys && dice.one_in(3)) {
    std::vector<int64_t> ids(s.batch * s.keys);
    const int typical_length = dice.among({2, 30, 150});
    for (size_t i = 1; i < ids.size(); ++i) ids[i] = ids[i - 1] + (dice.one_in(typical_length) ? 2 : 0);
    call.documents = integers(ids, {s.batch, s.keys});
  }
}

void choose_biases(Dice& dice, Trial& trial, const Sizes& s) {
  const auto either_dtype = [&](const Tensor& x) { return dice.one_in(3) ? cast(x, DType::f32) : x; };
  if (dice.one_in(2)) {
    Tensor bias = laid_out(either_dtype(trial.random(random_broadcast(dice, s))), dice.layout());
    while (bias.rank() > 0 && bias.size(0) == 1 && dice.one_in(2)) bias = bias.select(0, 0);
    if (bias.rank() > 0 && dice.one_in(4)) fill(bias.slice(-1, 0, bias.size(-1) / 2), -INFINITY);
    trial.set_bias(bias);
  }
  if (dice.one_in(3))
    trial.set_table(either_dtype(trial.random({s.heads, 2 * dice.between(0, dice.among({8, 300})) + 1})));
  if (dice.one_in(4)) trial.call.alibi_slopes = either_dtype(map(MapOp::abs, trial.random({s.heads}, 0.1F)));
  if (dice.one_in(5)) {
    const Shape shape = random_broadcast(dice, s);
    std::vector<uint8_t> seen(count_of(shape));
    for (uint8_t& flag : seen) flag = dice.one_in(3) ? 0 : 1;
    trial.call.mask = laid_out(Tensor::from(seen, shape, trial.lse.device()), dice.layout());
  }
}

Trial random_trial(Dice& dice, Device device, unsigned seed) {
  const Sizes s = random_sizes(dice);
  const DType dtype = dice.one_in(device == Device::cpu ? 6 : 1)
                          ? dice.among({DType::f32, DType::bf16, DType::f16, DType::bf16, DType::f16})
                          : DType::f32;
  Trial trial(s, dtype, device, dice.layout(), seed);
  trial.call.causal = dice.one_in(2);
  trial.call.deterministic = dice.one_in(3);
  if (dice.one_in(8)) trial.call.scale *= dice.among({-1.0F, 0.0F, 0.5F});
  if (!dice.one_in(4)) choose_pattern(dice, trial.call, s);
  if (!dice.one_in(3)) choose_biases(dice, trial, s);
  if (dice.one_in(4)) trial.d_lse = random_tensor(trial.lse.shape(), DType::f32, device, seed);
  for (Tensor* x : {&trial.call.k, &trial.d_out, &trial.dv}) {
    if (dice.one_in(4)) *x = laid_out(*x, dice.layout());
  }
  for (Tensor* x : {&trial.dq, &trial.dk, &trial.dv, &trial.d_bias, &trial.d_relative_bias}) {
    if (dice.one_in(8)) *x = {};
  }
  if (dice.one_in(4)) trial.set_dropout(dice.among({0.1F, 0.5F}));

  return trial;
}

// A call that the Hopper tier takes, as few of random_trial's are.
Trial aligned_trial(Dice& dice, Device device, unsigned seed) {
  Sizes s = random_sizes(dice);
  for (int64_t* dim : {&s.dim, &s.value_dim}) *dim = round_up(std::min<int64_t>(*dim, 128), 8);
  const bool is_dense = dice.one_in(3);
  if (is_dense) s.keys = round_up(s.keys, 8);
  const auto layout = [&] { return dice.among({Layout::bhtd, Layout::bthd, Layout::packed}); };
  Trial trial(s, dice.among({DType::bf16, DType::f16}), device, layout(), seed);
  trial.call.causal = dice.one_in(2);
  if (dice.one_in(2)) choose_pattern(dice, trial.call, s);
  if (is_dense) {
    const Shape shape = {dice.one_in(2) ? 1 : s.batch, dice.one_in(2) ? 1 : s.heads, s.queries, s.keys};
    trial.set_bias(laid_out(trial.random(shape), layout()));
    if (dice.one_in(4)) fill(trial.call.bias.slice(-1, 0, s.keys / 2), -INFINITY);
  } else if (dice.one_in(2)) {
    trial.call.deterministic = dice.one_in(2);
    if (dice.one_in(2)) trial.set_dropout(dice.among({0.1F, 0.5F}));
  } else {
    if (dice.one_in(2))
      trial.set_table(trial.random({s.heads, 2 * dice.between(0, dice.among({8, 300})) + 1}));
    if (dice.one_in(3)) trial.call.alibi_slopes = map(MapOp::abs, trial.random({s.heads}, 0.1F));
    trial.call.deterministic = dice.one_in(4);
  }
  if (dice.one_in(4)) trial.d_lse = random_tensor(trial.lse.shape(), DType::f32, device, seed);
  if (dice.one_in(8)) trial.d_bias = trial.d_relative_bias = {};
  for (Tensor* x : {&trial.call.k, &trial.d_out}) {
    if (dice.one_in(4)) *x = laid_out(*x, dice.layout());
  }
  return trial;
}

using AttentionSweep = OnEachDevice;

void expect_right(Device device, int64_t seed) {
  Dice dice(seed);
  const ScopedVariable tier("HEED_ATTENTION", dice.among({"", "hopper", "portable", "plain"}));
  const ScopedVariable memory("HEED_MAX_SHARED_MEMORY", dice.among({"", "", "", "", "101376", "65536"}));
  const ScopedVariable arch("HEED_MAX_ARCH", dice.among({"", "", "", "", "", "", "86", "75"}));
  EXPECT_TRUE(random_trial(dice, device, seed).is_right()) << "HEED_SWEEP_SEED=" << seed;
}

TEST_P(AttentionSweep, MatchesTheOracle) {
  const int64_t first = environment_number("HEED_SWEEP_SEED", 1);
  for (int64_t seed = first; seed < first + environment_number("HEED_SWEEP_CASES", 60); ++seed) {
    expect_right(device(), seed);
  }
}

// On a GPU these draw three keys and heads of 256 in bf16, or a key length of 1 with dropout, where rounding
// the output costs the most.
TEST_P(AttentionSweep, GradientsOverVeryFewKeys) {
  for (const int64_t seed : {30184, 60004, 1944}) expect_right(device(), seed);
}

TEST_P(AttentionSweep, HopperMatchesTheOracle) {
  if (device() == Device::cpu || gpu_info().arch != 90) GTEST_SKIP() << "needs a Hopper GPU";
  const ScopedVariable tier("HEED_ATTENTION", "hopper");
  const int64_t first = environment_number("HEED_SWEEP_SEED", 1);
  for (int64_t seed = first; seed < first + environment_number("HEED_SWEEP_CASES", 60); ++seed) {
    Dice dice(seed);
    EXPECT_TRUE(aligned_trial(dice, device(), seed).is_right()) << "HEED_SWEEP_SEED=" << seed;
  }
}

HEED_ON_EACH_DEVICE(AttentionSweep);

TEST(AttentionPattern, SpansAndTheirInverseHoldExactlyWhatIsSeen) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    Sizes s = {2, 1, 1, dice.between(1, 40), dice.between(1, 40), 1, 1};
    if (dice.one_in(2)) s.keys = s.queries;
    Trial trial(s, DType::f32, Device::cpu);
    trial.call.causal = dice.one_in(2);
    choose_pattern(dice, trial.call, s);
    const reference::Attention oracle = trial.oracle();
    const flash::Pattern pattern = flash::Problem(trial.call).pattern;
    const auto first = static_cast<int>(dice.between(0, s.queries - 1));
    const auto last = static_cast<int>(dice.between(first, s.queries - 1));
    const flash::Reach reach = pattern.reach_of(1, {first, last + 1});
    for (int j = 0; j < s.keys; ++j) {
      for (int i = 0; i < s.queries; ++i) {
        const bool seen = oracle.sees(1, 0, i, j);
        ASSERT_EQ(pattern.keys_of(1, i).holds(j), seen) << seed;
        ASSERT_EQ(j < pattern.key_count(1) && pattern.queries_of(1, j).holds(i), seen) << seed;
        ASSERT_TRUE(i < first || i > last || (seen ? reach.some.holds(j) : !reach.all.holds(j))) << seed;
      }
    }
  }
}

TEST(ExactSum, LosesNothingToCancellation) {
  ExactSum sum = {};
  for (const float term : {1e30F, 0.375F, -1e30F, -3e-20F, 3e-20F, 0.0F}) sum.add(term);
  EXPECT_EQ(sum.total(), 0.375F);
  sum.add(INFINITY);
  EXPECT_TRUE(std::isnan(sum.total()));
}

}  // namespace
}  // namespace heed::test
