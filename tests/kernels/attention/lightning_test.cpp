// HEED_SWEEP_CASES and HEED_SWEEP_SEED steer the sweep, as they do that of softmax attention.
#include "kernels/attention/linear/lightning.h"

#include <array>
#include <numeric>

#include "reference/lightning.h"
#include "trial.h"

namespace heed::test {
namespace {

// One call, forward and backward. It starts with random q, k, v and d_out.
struct LightningTrial : LightningBackward {
  Tensor out, state;
  unsigned seed;

  LightningTrial(const Sizes& s, DType dtype, Device device, Layout layout = Layout::bhtd,
                 unsigned first_seed = 1)
      : seed(first_seed * 100) {
    const auto make = [&](int64_t heads, int64_t length, int64_t dim) {
      return laid_out(random_tensor({s.batch, heads, length, dim}, dtype, device, ++seed), layout);
    };
    for (Tensor* x : {&call.q, &dq}) *x = make(s.heads, s.queries, s.dim);
    for (Tensor* x : {&call.k, &dk}) *x = make(s.key_heads, s.keys, s.dim);
    for (Tensor* x : {&call.v, &dv}) *x = make(s.key_heads, s.keys, s.value_dim);
    for (Tensor* x : {&out, &d_out}) *x = make(s.heads, s.queries, s.value_dim);
  }

  // The slopes repeat over the heads.
  void set_slopes(const std::vector<float>& some) {
    std::vector<float> slopes(out.size(1));
    for (size_t h = 0; h < slopes.size(); ++h) slopes[h] = some[h % some.size()];
    call.slopes = Tensor::from(slopes, {out.size(1)}, out.device());
    d_slopes = empty_like(call.slopes);
  }

  void set_states(Layout layout = Layout::bhtd) {
    for (Tensor* x : {&call.initial_state, &d_initial_state, &state, &d_state})
      *x = laid_out(random_tensor(call.state_shape(), DType::f32, out.device(), ++seed), layout);
    if (call.normalize) make_positive(call.initial_state);
  }

  static void make_positive(const Tensor& x) { copy(x, affine(map(MapOp::abs, x), 1, 0.25F)); }

  std::vector<Tensor> results() const { return {out, state, dq, dk, dv, d_initial_state, d_slopes}; }

  std::vector<Values> run() const {
    for (const Tensor& x : results()) {
      if (x) fill(x, NAN);
    }
    launch(LightningForward{out, state, call});
    launch(LightningBackward(*this));
    std::vector<Values> values;
    for (const Tensor& x : results()) values.push_back(values_or_none(x));
    return values;
  }

  reference::Lightning oracle() const {
    reference::Lightning r = {out.size(0),    out.size(1),    call.k.size(1), out.size(2),
                              call.k.size(2), call.k.size(3), out.size(3)};
    r.q = values_of(call.q), r.k = values_of(call.k), r.v = values_of(call.v), r.d_out = values_of(d_out);
    r.slopes = values_or_none(call.slopes), r.documents = values_or_none(call.documents);
    r.initial_state = values_or_none(call.initial_state), r.d_state = values_or_none(d_state);
    r.causal = call.causal, r.normalize = call.normalize, r.scale = call.scale;
    r.run();
    return r;
  }

  // Tensor cores round the factors of each product. The other kernels round only a 16-bit result.
  double tolerance(const Tensor& result) const {
    const std::string kernel = lightning_kernel(call).name;
    if (kernel == "portable" || kernel == "hopper") return 2 * rounding_tolerance(call.q.dtype());  // 4ε
    return 1e-4 + (result.dtype() == DType::f32 ? 0 : rounding_tolerance(result.dtype()) / 2);
  }

  testing::AssertionResult matches(const reference::Lightning& r) const {
    const std::vector<Values> found = run();
    const std::array names = {"out", "state", "dq", "dk", "dv", "d_initial_state", "d_slopes"};
    const std::array expected = {&r.out, &r.state, &r.dq, &r.dk, &r.dv, &r.d_initial_state};
    for (size_t i = 0; i < expected.size(); ++i) {
      const Tensor x = results()[i];
      if (!x) continue;
      if (auto result = is_close(found[i], *expected[i], tolerance(x)); !result)
        return result << " in " << names[i];
    }
    if (d_slopes && call.q.dtype() == DType::f32) {  // Only 16 bits may go by the size of the terms alone.
      if (auto result = is_close(found.back(), r.d_slopes, 1e-4); !result) return result << " in d_slopes";
    }
    for (size_t h = 0; h < found.back().size(); ++h) {
      if (std::abs(found.back()[h] - r.d_slopes[h]) <=
          tolerance(d_slopes) * std::max(1.0, r.d_slopes_size[h]))
        continue;
      return testing::AssertionFailure() << names.back() << " of head " << h << " is " << found.back()[h]
                                         << ", expected " << r.d_slopes[h];
    }
    return testing::AssertionSuccess();
  }

  testing::AssertionResult is_right() const { return matches(oracle()); }
};

using Lightning = OnEachDevice;
HEED_ON_EACH_DEVICE(Lightning);

TEST_P(Lightning, WritesEveryRowOfAnyLength) {
  for (const DType dtype : float_dtypes(device())) {
    for (const int64_t length : {0, 1, 128, 300, 513, 913, 1213}) {
      LightningTrial trial({1, 2, 1, length, length, 8, 8}, dtype, device());
      trial.set_slopes({0.004F, 0.25F});
      trial.set_states();
      EXPECT_TRUE(trial.is_right()) << dtype << ' ' << length;
    }
  }
}

// A steep slope's gradient is nearly 0, however many tokens there are and however large their own terms.
TEST_P(Lightning, TheSlopesOfWideHeadsHaveTheirGradients) {
  LightningTrial trial({1, 4, 2, 300, 300, 128, 64},
                       float_dtypes(device()).at(device() == Device::cpu ? 0 : 1), device());
  trial.set_slopes({0, 0.01F, 2, 50});
  trial.set_states();
  copy(trial.d_out, affine(trial.d_out, 64));
  EXPECT_TRUE(trial.is_right());
}

TEST_P(Lightning, NoSlopeOverflows) {
  for (const DType dtype : float_dtypes(device())) {
    for (const bool causal : {true, false}) {
      LightningTrial trial({1, 4, 4, 256, 256, 16, 16}, dtype, device());
      trial.set_slopes({0, 1, 5, 50});
      trial.call.causal = causal;
      EXPECT_TRUE(trial.is_right());

      reference::Lightning alone = trial.oracle();
      alone.documents.resize(256);
      std::iota(alone.documents.begin(), alone.documents.end(), 0);
      alone.run();
      EXPECT_TRUE(is_close(trial.out.select(1, 3), Values(alone.out.end() - 256 * 16, alone.out.end())));
    }
  }
}

TEST_P(Lightning, TakesAnyHeadSizeAndCount) {
  for (const Sizes& s : {Sizes{2, 6, 3, 40, 40, 8, 8},
                         {1, 10, 10, 40, 40, 24, 24},
                         {1, 2, 1, 40, 40, 100, 100},
                         {1, 1, 1, 40, 40, 256, 256},
                         {1, 2, 2, 40, 40, 64, 128},
                         {0, 2, 2, 40, 40, 8, 8}}) {
    for (const DType dtype : float_dtypes(device())) {
      LightningTrial trial(s, dtype, device());
      trial.call.normalize = s.dim == 256 && dtype != DType::bf16;
      for (const Tensor& x : {trial.call.q, trial.call.k}) LightningTrial::make_positive(x);
      trial.set_slopes({0.02F, 0.5F});
      trial.set_states();
      EXPECT_TRUE(trial.is_right()) << dtype << ' ' << s.dim;
      EXPECT_EQ(trial.run(), trial.run());
    }
  }
}

// A GPU cuts so few heads into segments. The second slope forgets most of one, and documents end in some.
TEST_P(Lightning, SanitizerCaseWithSegments) {
  std::vector<int64_t> ids(1300);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int>(i >= 288) + static_cast<int>(i >= 1000);
  for (const DType dtype : float_dtypes(device())) {
    for (const bool causal : {true, false}) {
      LightningTrial trial({1, 2, 2, 1300, 1300, 8, 8}, dtype, device());
      trial.call.causal = causal;
      trial.call.scale = 0.3F;
      trial.set_slopes({0.001F, 0.5F});
      if (causal) trial.set_states();
      EXPECT_TRUE(trial.is_right()) << dtype;
      trial.call.documents = Tensor::from(ids, {1, 1300}, device());
      EXPECT_TRUE(trial.is_right()) << dtype;
    }
    LightningTrial deep({1, 1, 1, 900, 900, 72, 8}, dtype, device());
    deep.set_slopes({0.002F});
    deep.set_states();
    EXPECT_TRUE(deep.is_right()) << dtype;
    LightningTrial cross({1, 1, 1, 800, 1300, 8, 16}, dtype, device());
    cross.call.causal = false;
    EXPECT_TRUE(cross.is_right()) << dtype;
  }
}

// What an H100 gives to its own kernel: chunks that are cut short, segments, and several blocks for a head.
TEST_P(Lightning, SanitizerCaseWithDeepHeads) {
  constexpr std::array<size_t, 6> kStarts = {20, 63, 64, 128, 150, 1070};
  for (const Sizes& s : {Sizes{2, 2, 1, 64, 64, 64, 64},
                         {1, 2, 2, 129, 129, 128, 128},
                         {1, 2, 1, 191, 191, 40, 136},
                         {1, 2, 2, 130, 130, 200, 256},
                         {1, 2, 2, 1100, 1100, 40, 40},
                         {1, 2, 2, 1601, 1601, 72, 40}}) {
    LightningTrial trial(s, DType::bf16, device());
    trial.call.scale = 0.3F;
    trial.set_slopes({0.002F, 0.5F});
    trial.d_slopes = {};
    trial.set_states();
    EXPECT_TRUE(trial.is_right()) << s.keys;
    std::vector<int64_t> ids(s.batch * s.keys);
    for (size_t i = 0; i < ids.size(); ++i)
      ids[i] = std::ranges::count_if(kStarts, [&](size_t t) { return t <= i; });
    trial.call.documents = Tensor::from(ids, {s.batch, s.keys}, device());
    EXPECT_TRUE(trial.is_right()) << s.keys;
    EXPECT_EQ(trial.run(), trial.run());
  }
}

// On an H100, two warpgroups share a block for these. The recurrence would take too long.
TEST_P(Lightning, SanitizerCaseWithLongOrManyHeadsMatchesTheCpu) {
  if (device() == Device::cpu) GTEST_SKIP() << "it compares a GPU with the CPU";
  for (const Sizes& s : {Sizes{1, 1, 1, 16500, 16500, 72, 128}, {1, 270, 270, 70, 70, 72, 72}}) {
    std::vector<int64_t> ids(s.keys);
    for (int64_t i = 0; i < s.keys; ++i) ids[i] = i * 3 / s.keys;
    const auto results_on = [&](Device where) {
      LightningTrial trial(s, DType::bf16, where);
      trial.set_slopes({0.001F, 0.5F});
      trial.d_slopes = {};
      trial.set_states();
      trial.call.documents = Tensor::from(ids, {1, s.keys}, where);
      return trial.run();
    };
    const std::vector<Values> found = results_on(device()), expected = results_on(Device::cpu);
    for (size_t i = 0; i + 1 < found.size(); ++i)
      EXPECT_TRUE(is_close(found[i], expected[i], 2 * rounding_tolerance(DType::bf16))) << s.keys << ' ' << i;
  }
}

// With one feature, q divides out of the quotient.
TEST_P(Lightning, TheTermsOfAQuotientsGradientCancel) {
  for (const DType dtype : float_dtypes(device())) {
    LightningTrial trial({1, 2, 2, 70, 70, 1, 40}, dtype, device());
    trial.call.normalize = true;
    for (const Tensor& x : {trial.call.q, trial.call.k}) LightningTrial::make_positive(x);
    trial.set_slopes({0, 0.1F});
    EXPECT_TRUE(trial.is_right()) << dtype;
    EXPECT_TRUE(is_close(values_of(trial.dq), Values(140), 2e-3)) << dtype;
  }
}

TEST_P(Lightning, AStateMayLieOutsideTheRangeOfFp16) {
  for (const int64_t dim : {16, 64}) {
    LightningTrial trial({1, 1, 1, 200, 200, dim, dim}, DType::f16, device());
    for (const Tensor& x : {trial.call.k, trial.call.v}) copy(x, affine(x, 20, 100));
    copy(trial.d_out, affine(trial.d_out, 1e-3F, 0));
    trial.call.scale = 1e-4F;
    trial.state = poisoned(trial.call.state_shape(), DType::f32, device());
    EXPECT_TRUE(trial.is_right());
    EXPECT_GT(values_of(trial.state)[0], 1e6);
  }
}

// What the split and Hopper kernels take besides bf16: segments, documents, and for the first both
// directions.
TEST_P(Lightning, SanitizerCaseWithDeepHeadsInOtherDtypes) {
  for (const DType dtype : {DType::f32, DType::f16}) {
    for (const Sizes& s : {Sizes{2, 2, 1, 70, 70, 128, 72}, {1, 1, 1, 801, 801, 40, 64}}) {
      LightningTrial trial(s, dtype, device());
      trial.call.scale = 0.3F;
      trial.set_slopes({0.002F, 0.5F});
      trial.d_slopes = {};
      if (dtype == DType::f32) {
        LightningTrial both_ways = trial;
        both_ways.call.causal = false;
        EXPECT_TRUE(both_ways.is_right()) << s.keys;
        both_ways.call.slopes = {};
        EXPECT_TRUE(both_ways.is_right()) << s.keys;
      }
      trial.set_states();
      std::vector<int64_t> ids(s.batch * s.keys);
      for (size_t i = 0; i < ids.size(); ++i) ids[i] = i < 50 ? 0 : i < 760 ? 1 : 2;
      trial.call.documents = Tensor::from(ids, {s.batch, s.keys}, device());
      EXPECT_TRUE(trial.is_right()) << dtype << ' ' << s.keys;
    }
  }
}

TEST_P(Lightning, TwoCallsWithTheStateCarriedEqualOne) {
  LightningTrial whole({1, 2, 1, 230, 230, 8, 12}, DType::f32, device());
  whole.set_slopes({0.01F, 0.3F});
  const reference::Lightning expected = whole.oracle();
  const auto part = [&](int64_t begin, int64_t end) {
    LightningTrial t = whole;
    for (Tensor* x : {&t.call.q, &t.call.k, &t.call.v, &t.out, &t.d_out, &t.dq, &t.dk, &t.dv})
      *x = x->slice(2, begin, end);
    t.d_slopes = empty_like(whole.d_slopes);
    return t;
  };
  LightningTrial first = part(0, 100), second = part(100, 230);
  second.call.initial_state = first.state = poisoned(whole.call.state_shape(), DType::f32, device());
  first.d_state = second.d_initial_state = poisoned(whole.call.state_shape(), DType::f32, device());
  for (const LightningTrial* t : {&first, &second, &first}) t->run();
  EXPECT_TRUE(is_close(whole.out, expected.out));
  EXPECT_TRUE(is_close(whole.dq, expected.dq));
  EXPECT_TRUE(is_close(whole.dk, expected.dk));
  EXPECT_TRUE(is_close(whole.dv, expected.dv));
  EXPECT_TRUE(is_close(values_of(map(MapOp::add, first.d_slopes, second.d_slopes)), expected.d_slopes, 1e-4));
}

TEST_P(Lightning, NoOutputDependsOnALaterToken) {
  for (const DType dtype : float_dtypes(device())) {
    LightningTrial trial({1, 1, 1, 800, 800, 4, 4}, dtype, device());
    trial.set_slopes({0.1F});
    const auto output = [&] {
      launch(LightningForward{trial.out, {}, trial.call});
      return values_of(trial.out);
    };
    for (const int64_t token : {799, 577, 576, 575, 288, 287, 64, 49, 48, 33, 32, 31, 17, 16, 15, 8, 2, 1}) {
      const Values before = output();
      for (const Tensor& x : {trial.call.q, trial.call.k, trial.call.v}) fill(x.select(2, token), 10);
      EXPECT_EQ(std::ranges::mismatch(before, output()).in1 - before.begin(), 4 * token) << dtype;
    }
  }
}

TEST_P(Lightning, ALongSequenceKeepsItsDigits) {
  LightningTrial trial({1, 2, 1, 200'000, 200'000, 1, 1}, DType::f32, device());
  trial.set_slopes({3e-7F, 0.5F});
  fill(trial.call.k, 1), fill(trial.call.v, 1);
  EXPECT_TRUE(trial.is_right());
}

TEST_P(Lightning, TakesAHugeBatchAndAGradientOfStrideZero) {
  LightningTrial trial({device() == Device::cpu ? 300 : 65536, 2, 1, 2, 2, 2, 2}, DType::f32, device());
  trial.d_out = full({}, 1, DType::f32, device()).expand(trial.out.shape());
  EXPECT_TRUE(trial.is_right());
}

TEST_P(Lightning, APlantedFaultFails) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    LightningTrial trial({1, 1, 1, 100, 100, 16, 16}, dtype, device());
    trial.set_slopes({0.1F});
    const reference::Lightning expected = trial.oracle();
    EXPECT_TRUE(trial.matches(expected));
    reference::Lightning other = expected;
    other.d_slopes[0] += 0.05 * other.d_slopes_size[0];
    EXPECT_FALSE(trial.matches(other));
    // A slope that is off by 2% moves the results by just under bf16's 4ε.
    trial.set_slopes({trial.tolerance(trial.out) > 0.01 ? 0.103F : 0.102F});
    EXPECT_FALSE(trial.matches(expected)) << dtype;
  }
}

TEST_P(Lightning, NamesItsKernel) {
  const ScopedVariable any("HEED_ATTENTION", "");
  const LightningCall call = LightningTrial({1, 1, 1, 4, 4, 8, 8}, DType::f16, device()).call;
  const bool is_cpu = device() == Device::cpu;
  EXPECT_EQ(lightning_kernel(call).name, is_cpu ? "cpu" : "portable");
  const ScopedVariable plain("HEED_ATTENTION", "plain");
  EXPECT_EQ(lightning_kernel(call).name, is_cpu ? "cpu" : "plain");
}

// Each tier rounds in its own way, so a result's bits tell which one made it.
TEST_P(Lightning, RunsTheTiersThatItNames) {
  if (device() == Device::cpu) GTEST_SKIP() << "the CPU has no tiers";
  const ScopedVariable any("HEED_ATTENTION", "");
  for (const DType dtype : float_dtypes(device())) {
    for (const Layout layout : {Layout::bthd, Layout::odd_offset}) {
      LightningTrial trial({1, 2, 2, 300, 300, 64, 64}, dtype, device());
      trial.call.q = laid_out(trial.call.q, layout);
      trial.set_slopes({0.01F});
      trial.d_slopes = {};
      const AttentionKernel named = lightning_kernel(trial.call);
      EXPECT_EQ(named.backward, "");
      const std::vector<Values> found = trial.run();
      for (const char* tier : {"portable", "plain"}) {
        const ScopedVariable first("HEED_ATTENTION", tier);
        const bool is_same_tier = lightning_kernel(trial.call).name == named.name;
        const std::vector<Values> forced = trial.run();
        for (size_t i = 0; i < found.size(); ++i) {
          if (found[i].empty()) continue;
          EXPECT_EQ(found[i] == forced[i], is_same_tier) << named.name << " and " << tier << ", result " << i;
        }
      }
    }
  }
}

Sizes random_sizes(Dice& dice) {
  const auto length = [&] { return dice.between(1, dice.among({4, 70, 70, 200, 600, 2000})); };
  const auto dim = [&] {
    return dice.one_in(2) ? dice.between(1, dice.among({40, 256})) : dice.among({8, 8, 32, 64, 128, 256});
  };
  Sizes s = {dice.between(1, 3), 0, dice.between(1, 2), length(), length(), dim(), dim()};
  s.heads = s.key_heads * dice.between(1, 3);
  const auto is_slow = [&] {
    return s.batch * s.heads * std::max(s.queries, s.keys) * s.dim * s.value_dim > 1'000'000;
  };
  if (is_slow()) s.batch = 1;
  while (is_slow() && std::max(s.queries, s.keys) > 70)
    s.queries = s.queries / 2 + 1, s.keys = s.keys / 2 + 1;
  if (is_slow()) s.heads = s.key_heads = 1;
  return s;
}

Sizes sizes_for_hopper(Dice& dice) {
  const int64_t length = dice.between(64, dice.among({70, 200, 200, 800})), most = length > 200 ? 8 : 16;
  return {length > 70 ? 1 : 2,          2, dice.between(1, 2), length, length, 8 * dice.between(5, most),
          8 * dice.between(1, most + 1)};
}

LightningTrial random_trial(Dice& dice, Device device, unsigned seed, bool for_hopper) {
  Sizes s = for_hopper ? sizes_for_hopper(dice) : random_sizes(dice);
  const bool is_cross = !for_hopper && dice.one_in(8);
  if (!is_cross) s.keys = s.queries;

  const DType dtype = for_hopper ? dice.among({DType::bf16, DType::bf16, DType::f16, DType::f32})
                                 : dice.among({DType::f32, DType::bf16, DType::f16});
  LightningTrial t(s, dtype, device, dice.layout(), seed);
  t.call.causal = !is_cross && !dice.one_in(3);
  t.call.normalize = dice.one_in(4);
  t.call.scale = dice.among({1.0F, 0.125F, t.call.normalize ? 2.0F : -0.5F});
  if (t.call.normalize) LightningTrial::make_positive(t.call.q), LightningTrial::make_positive(t.call.k);
  if (!is_cross && !dice.one_in(4)) {
    const auto slope = [&] {
      return dice.among({0.0F, 0.01F, 0.1F, 1.0F, 5.0F, 50.0F}) / dice.between(1, 3);
    };
    t.set_slopes({slope(), slope(), slope()});
  }
  if (!is_cross && dice.one_in(3)) {
    std::vector<int64_t> ids(s.batch * s.keys);
    const int typical_length = dice.among({2, 30, 150});
    for (size_t i = 1; i < ids.size(); ++i) ids[i] = (ids[i - 1] + (dice.one_in(typical_length) ? 1 : 0)) % 3;
    t.call.documents =
        cast(Tensor::from(ids, {s.batch, s.keys}, device), dice.among({DType::i32, DType::i64}));
  }
  if (t.call.causal && dice.one_in(2)) t.set_states(dice.layout());
  if (dice.one_in(4)) t.call.initial_state = t.d_initial_state = {};
  for (Tensor* x : {&t.call.k, &t.d_out, &t.dv}) {
    if (dice.one_in(4)) *x = laid_out(*x, dice.layout());
  }
  for (Tensor* x : {&t.dq, &t.dk, &t.dv, &t.d_slopes, &t.d_initial_state, &t.state, &t.d_state}) {
    if (dice.one_in(8)) *x = {};
  }
  return t;
}

TEST_P(Lightning, ASweepMatchesTheRecurrence) {
  const int64_t first = environment_number("HEED_SWEEP_SEED", 1);
  for (int64_t seed = first; seed < first + environment_number("HEED_SWEEP_CASES", 60); ++seed) {
    Dice dice(seed);
    const bool for_hopper = dice.one_in(6);  // which few other cases would reach
    const auto limit = [&](const char* value) { return for_hopper ? "" : value; };
    const ScopedVariable tier("HEED_ATTENTION", limit(dice.among({"", "", "", "", "portable", "plain"})));
    const ScopedVariable memory("HEED_MAX_SHARED_MEMORY", limit(dice.among({"", "", "101376", "65536"})));
    const ScopedVariable arch("HEED_MAX_ARCH", limit(dice.among({"", "", "", "", "86", "75"})));
    const LightningTrial trial = random_trial(dice, device(), seed, for_hopper);
    EXPECT_TRUE(trial.is_right()) << "HEED_SWEEP_SEED=" << seed << ": q " << trial.call.q << ", v "
                                  << trial.call.v << ", causal " << trial.call.causal << ", normalize "
                                  << trial.call.normalize;
  }
}

}  // namespace
}  // namespace heed::test
