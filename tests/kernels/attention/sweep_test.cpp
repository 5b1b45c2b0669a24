// Random combinations of sizes, strides, dtypes, options, tiers and caps. HEED_SWEEP_CASES says how many, and
// HEED_SWEEP_SEED is the first one's seed.
#include "kernels/attention/softmax/problem.h"
#include "kernels/attention/softmax/tiers.h"
#include "trial.h"

namespace heed::test {
namespace {

// The tiers specialise in these.
enum class Form : uint8_t { any, many_short, few_queries, few_keys, long_rows };

void choose_lengths(Dice& dice, Sizes& s, Form form) {
  const auto length = [&] { return dice.between(1, dice.among({4, 70, 70, 200, 200, 600})); };
  const int64_t few = dice.between(1, dice.among({1, 4, 16, 80})),
                many = dice.between(129, dice.among({600, 2500}));
  switch (form) {
    case Form::any:
      s.queries = length(), s.keys = length();
      break;
    case Form::many_short:
      s.batch = dice.between(2, 24);
      for (int64_t* size : {&s.queries, &s.keys}) *size = dice.between(1, dice.among({8, 16, 32, 64, 128}));
      break;
    case Form::few_queries:
      s.queries = few, s.keys = many;
      return;
    case Form::few_keys:
      s.queries = many, s.keys = few;
      return;
    case Form::long_rows:
      s.queries = dice.between(128, 520), s.keys = dice.between(128, 520);
      break;
  }
  if (dice.one_in(3)) s.keys = round_up(s.keys, 8);  // which aligns the rows of a bias
  if (!dice.one_in(form == Form::any ? 2 : 4)) s.queries = s.keys;
}

Sizes random_sizes(Dice& dice) {
  const auto dim = [&] {
    return dice.one_in(4) ? dice.between(1, dice.among({40, 256}))
                          : dice.among({4, 8, 16, 32, 64, 64, 64, 72, 80, 96, 128, 128, 192, 256});
  };
  Sizes s = {.batch = dice.between(1, 3), .key_heads = dice.between(1, 2), .dim = dim(), .value_dim = dim()};
  s.heads = s.key_heads * dice.between(1, dice.among({3, 3, 8}));
  if (!dice.one_in(5)) s.value_dim = s.dim == 192 && dice.one_in(2) ? 128 : s.dim;
  choose_lengths(dice, s,
                 dice.among({Form::any, Form::any, Form::many_short, Form::few_queries, Form::few_keys,
                             Form::long_rows, Form::long_rows}));
  const auto is_slow = [&] {
    return s.batch * s.heads * s.queries * s.keys * (s.dim + s.value_dim) > 30'000'000;
  };
  while (is_slow() && s.batch > 1) s.batch /= 2;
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
}

// All but the last leave whole tiles empty or full.
enum class MaskKind : uint8_t { causal_padded, blocks, band_per_head, keys_only, noise };

Tensor random_mask(Dice& dice, const Sizes& s, Device device) {
  const auto kind = static_cast<MaskKind>(dice.between(0, 4));
  const Shape shape = kind == MaskKind::causal_padded   ? Shape{s.batch, 1, s.queries, s.keys}
                      : kind == MaskKind::band_per_head ? Shape{1, s.heads, s.queries, s.keys}
                      : kind == MaskKind::keys_only     ? Shape{s.batch, 1, 1, s.keys}
                                                        : random_broadcast(dice, s);
  std::vector<uint8_t> seen;
  for (int64_t matrix = 0; matrix < shape[0] * shape[1]; ++matrix) {
    const int64_t length = dice.between(0, s.keys), side = dice.among({16, 64, 100, 128});
    const int64_t first = dice.one_in(2) ? 0 : s.keys - length;  // padded on the right or the left
    const int64_t across = ceil_div(s.keys, side);
    std::vector<bool> blocks;
    while (std::ssize(blocks) < ceil_div(s.queries, side) * across) blocks.push_back(dice.one_in(2));
    const auto sees = [&](int64_t i, int64_t j) -> bool {
      const int64_t behind = i + s.keys - s.queries - j;
      const bool is_token = first <= j && j < first + length;
      switch (kind) {
        case MaskKind::causal_padded:
          return is_token && behind >= 0;
        case MaskKind::blocks:
          return blocks[i / side * across + j / side];
        case MaskKind::band_per_head:
          return std::abs(behind) <= length / 2;
        case MaskKind::keys_only:
          return side == 64 ? is_token : side == 16 ? !dice.one_in(3) : blocks[j / side];
        default:
          return !dice.one_in(3);
      }
    };
    for (int64_t i = 0; i < shape[2] * shape[3]; ++i)
      seen.push_back(sees(i / shape[3], i % shape[3]) ? 1 : 0);
  }
  return laid_out(Tensor::from(seen, shape, device), dice.one_in(2) ? Layout::bhtd : dice.layout());
}

// The options that go with any others.
void choose_extras(Dice& dice, Trial& trial, const Sizes& s) {
  const auto either_dtype = [&] { return dice.among({DType::f32, trial.call.q.dtype()}); };
  if (dice.one_in(3)) trial.call.mask = random_mask(dice, s, trial.lse.device());
  if (dice.one_in(5)) trial.call.softcap = dice.among({0.5F, 2.0F, 50.0F});
  if (dice.one_in(6)) trial.set_sinks(cast(trial.random({s.heads}, 3), either_dtype()));
  if (dice.one_in(6)) {
    const int64_t count = dice.between(1, dice.among({4, kMostMemoryKeys}));
    trial.set_memory(count, either_dtype());
  }
  for (Tensor* x : {&trial.d_sinks, &trial.d_memory_keys, &trial.d_memory_values}) {
    if (dice.one_in(8)) *x = {};
  }
}

Trial random_trial(Dice& dice, Device device, unsigned seed) {
  const Sizes s = random_sizes(dice);
  const DType dtype = dice.one_in(device == Device::cpu ? 6 : 1)
                          ? dice.among({DType::f32, DType::bf16, DType::f16, DType::bf16, DType::f16})
                          : DType::f32;
  Trial trial(s, dtype, device, dice.one_in(2) ? dice.among({Layout::bhtd, Layout::bthd}) : dice.layout(),
              seed);
  trial.call.causal = dice.one_in(2);
  trial.call.deterministic = dice.one_in(3);
  if (dice.one_in(8)) trial.call.scale *= dice.among({-1.0F, 0.0F, 0.5F});
  if (!dice.one_in(3)) choose_pattern(dice, trial.call, s);
  if (dice.one_in(2)) choose_biases(dice, trial, s);
  choose_extras(dice, trial, s);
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

// A call that the Hopper tiers take, as few of random_trial's are.
Trial aligned_trial(Dice& dice, Device device, unsigned seed) {
  Sizes s = random_sizes(dice);
  for (int64_t* dim : {&s.dim, &s.value_dim}) *dim = round_up(*dim, 8);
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
  if (dice.one_in(2)) choose_extras(dice, trial, s);
  if (dice.one_in(8)) trial.d_bias = trial.d_relative_bias = {};
  for (Tensor* x : {&trial.call.k, &trial.d_out}) {
    if (dice.one_in(4)) *x = laid_out(*x, dice.layout());
  }
  return trial;
}

using AttentionSweep = OnEachDevice;

void expect_right(Device device, int64_t seed) {
  Dice dice(seed);
  const ScopedVariable tier("HEED_ATTENTION", dice.among({"", "", "", "hopper", "portable", "plain"}));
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

// Most of these queries come before the first token, so a memory key collects all their rounding errors.
TEST_P(AttentionSweep, QueriesThatSeeOnlyMemoryKeys) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    for (const int64_t count : {1, 2, 6}) {
      for (const unsigned seed : {1, 2, 3}) {
        Trial trial({2, 4, 2, 400, 11, 64, 64}, dtype, device(), Layout::bhtd, seed);
        trial.call.causal = true;
        trial.set_dropout(0.1F);
        trial.set_memory(count, DType::f32);
        if (seed == 2) trial.set_sinks(trial.random({4}, 3));
        if (seed == 3) trial.d_lse = random_tensor(trial.lse.shape(), DType::f32, device(), seed, 0.01F);
        EXPECT_TRUE(trial.is_right()) << count << " keys, seed " << seed;
      }
    }
  }
}

// Rounding the output costs the most with wide heads over three keys, or with dropout on a single key.
TEST_P(AttentionSweep, GradientsOverVeryFewKeys) {
  for (const bool has_extra_keys : {false, true}) {
    const DType dtype = DType::bf16;
    Trial few({2, 2, 1, 190, 3, 256, 256}, dtype, device());
    Trial padded({2, 2, 1, 190, 150, 64, 64}, dtype, device());
    padded.call.key_lengths = Tensor::from<int32_t>({1, 2}, {2}, device());
    Trial lone({1, 2, 1, 400, 1, 64, 64}, dtype, device()), left({1, 2, 1, 400, 20, 64, 64}, dtype, device());
    left.call.key_lengths = Tensor::from<int32_t>({1}, {1}, device());
    for (Trial* trial : {&padded, &lone, &left}) trial->set_dropout(0.1F);
    for (Trial* trial : {&few, &padded, &lone, &left}) {
      if (has_extra_keys) trial->set_sinks(trial->random({2})), trial->set_memory(2, dtype);
      for (const char* tier : {"", "portable", "plain"}) {
        const ScopedVariable first("HEED_ATTENTION", tier);
        EXPECT_TRUE(trial->is_right()) << tier;
      }
    }
  }
}

// One head has too few tiles of keys to fill a GPU, so several tasks share the queries of each.
TEST_P(AttentionSweep, SplitQueriesRepeatBitForBit) {
  const DType dtype = device() == Device::cpu ? DType::f32 : DType::bf16;
  for (const int64_t dim : {64, 72, 192}) {
    for (const char* tier : {"", "portable"}) {
      const ScopedVariable first("HEED_ATTENTION", tier);
      const bool causal = dim == 72;
      Trial trial({1, 3, 1, causal ? 500 : 900, causal ? 500 : 390, dim, dim}, dtype, device());
      trial.call.causal = causal;
      trial.call.deterministic = true;
      std::vector<uint8_t> shown(trial.call.k.size(2), 1);
      std::fill_n(shown.begin() + 120, 140, 0);  // a whole tile, and some of its neighbours
      trial.call.mask = dim == 64 ? Tensor::from(shown, {std::ssize(shown)}, device()) : Tensor();
      ASSERT_GT(flash::hopper_splits(trial.call, 132), 1);
      EXPECT_TRUE(trial.is_right()) << dim << tier;
      const auto gradients = [&] {
        return std::array{values_of(trial.dq), values_of(trial.dk), values_of(trial.dv)};
      };
      const auto before = gradients();
      trial.run();
      EXPECT_EQ(gradients(), before) << dim << tier;
      if (device() == Device::cpu) return;
    }
  }
}

// Each block of a GPU then takes several turns.
TEST_P(AttentionSweep, ExtraKeysOverManyRowsRepeatBitForBit) {
  for (const DType dtype : float_dtypes(device())) {
    Trial trial({7, 6, 2, 501, 12, 64, 40}, dtype, device(), Layout::bthd);
    trial.call.deterministic = true;
    trial.set_sinks(cast(trial.random({6}), DType::f32));
    trial.set_memory(6, DType::f32);
    trial.set_dropout(0.1F);
    EXPECT_TRUE(trial.is_right());
    const auto sums = [&] {
      return std::array{values_of(trial.d_sinks), values_of(trial.d_memory_keys),
                        values_of(trial.d_memory_values)};
    };
    const auto first = sums();
    trial.run();
    EXPECT_EQ(sums(), first);
  }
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
