// HEED_SWEEP_CASES and HEED_SWEEP_SEED steer the sweeps, as they do that of softmax attention.
#include <array>
#include <tuple>
#include <utility>

#include "kernels/attention/gated/problem.h"
#include "kernels/sum.h"
#include "reference/chunked_delta.h"
#include "trial.h"

namespace heed::test {
namespace {

enum class Rule : uint8_t { decay, delta };

struct Size {
  int64_t batch = 1, heads = 2, shared_heads = 1, length = 70, dim = 16, value_dim = 16;
};

// One call, forward and backward. It starts with random inputs, whose keys have a length of 0.99.
struct GatedTrial : GatedBackward {
  Tensor out, state;
  Dice dice;

  GatedTrial(Rule rule, const Size& s, DType dtype, Device device, Layout layout = Layout::bhtd,
             unsigned seed = 1)
      : dice(seed) {
    const auto make = [&](int64_t heads, int64_t dim) {
      return laid_out(random_tensor({s.batch, heads, s.length, dim}, dtype, device, dice.between(0, 1 << 30)),
                      layout);
    };
    const bool is_delta = rule == Rule::delta;
    for (Tensor* x : {&call.q, &dq}) *x = make(is_delta ? s.shared_heads : s.heads, s.dim);
    for (Tensor* x : {&call.k, &dk}) *x = make(s.shared_heads, s.dim);
    for (Tensor* x : {&call.v, &dv}) *x = make(is_delta ? s.heads : s.shared_heads, s.value_dim);
    for (Tensor* x : {&out, &d_out}) *x = make(s.heads, s.value_dim);
    const Tensor k = cast(call.k, DType::f32);
    const Tensor lengths = map(MapOp::sqrt, sum_to(map(MapOp::multiply, k, k), with_width(k.shape(), 1)));
    copy(call.k, map(MapOp::divide, k, affine(lengths, 1 / 0.99F, 1e-9F)));
    if (is_delta) set_beta([&] { return uniform(); });
    set_decay([&] { return -0.1F * uniform(); });
  }

  float uniform() { return static_cast<float>(dice.between(0, 1000)) / 1000; }

  // In the layout of a projection, [B, N, H].
  Tensor gate(const std::function<float()>& draw, DType dtype) const {
    std::vector<float> values(rows_of(out));
    std::ranges::generate(values, draw);
    return cast(Tensor::from(values, {out.size(0), out.size(2), out.size(1)}, out.device()), dtype)
        .transpose(1, 2);
  }
  void set_beta(const std::function<float()>& draw, DType dtype = DType::f32) {
    call.beta = gate(draw, dtype), d_beta = empty_like(call.beta);
  }
  void set_decay(const std::function<float()>& draw, DType dtype = DType::f32) {
    call.log_decay = gate(draw, dtype), d_log_decay = empty_like(call.log_decay);
  }

  void set_states(Layout layout = Layout::bhtd) {
    for (Tensor* x : {&call.initial_state, &d_initial_state, &state, &d_state})
      *x = laid_out(random_tensor(call.state_shape(), DType::f32, out.device(), dice.between(0, 1 << 30)),
                    layout);
  }

  void set_documents(int typical_length, DType dtype = DType::i32) {
    std::vector<int64_t> ids(out.size(0) * out.size(2));
    for (size_t i = 1; i < ids.size(); ++i) ids[i] = (ids[i - 1] + (dice.one_in(typical_length) ? 1 : 0)) % 3;
    call.documents = cast(Tensor::from(ids, {out.size(0), out.size(2)}, out.device()), dtype);
  }

  std::vector<Tensor> results() const {
    return {out, state, dq, dk, dv, d_beta, d_log_decay, d_initial_state};
  }

  std::vector<Values> run() const {
    for (const Tensor& x : results()) {
      if (x) fill(x, NAN);
    }
    launch(GatedForward{out, state, call});
    launch(GatedBackward(*this));
    std::vector<Values> values;
    for (const Tensor& x : results()) values.push_back(values_or_none(x));
    return values;
  }

  reference::Gated oracle() const {
    reference::Gated r = {out.size(0),    out.size(1), call.q.size(1), call.k.size(1),
                          call.v.size(1), out.size(2), call.k.size(3), out.size(3)};
    r.q = values_of(call.q), r.k = values_of(call.k), r.v = values_of(call.v), r.d_out = values_of(d_out);
    r.beta = values_or_none(call.beta), r.log_decay = values_or_none(call.log_decay);
    r.initial_state = values_or_none(call.initial_state), r.d_state = values_or_none(d_state);
    r.documents = values_or_none(call.documents), r.scale = call.scale, r.reverse = call.reverse;
    r.run();
    return r;
  }

  std::string kernel_of(const Tensor& result) const {
    const AttentionKernel kernel = gated_kernel(call);
    const bool is_forward = result.raw() == out.raw() || result.raw() == state.raw();
    return is_forward || kernel.backward.empty() ? kernel.name : kernel.backward;
  }

  // The other tiers round only a result.
  bool rounds_factors(const Tensor& result) const {
    const std::string kernel = kernel_of(result);
    return kernel == "hopper" || kernel == "portable";
  }

  // Lightning's bounds.
  double tolerance(const Tensor& result) const {
    if (rounds_factors(result)) return 2 * rounding_tolerance(call.q.dtype());  // 4ε
    return 1e-4 + (result.dtype() == DType::f32 ? 0 : rounding_tolerance(result.dtype()));
  }

  static auto results_of(const reference::Gated& r) {
    return std::array{&r.out, &r.state, &r.dq, &r.dk, &r.dv, &r.d_beta, &r.d_log_decay, &r.d_initial_state};
  }

  // What a plain chunked version loses in each result, as a share of its size.
  Values plain_errors(const reference::Gated& r, DType dtype) const {
    const reference::Gated plain = reference::ChunkedDelta::of(r, [dtype](double x) -> double {
      const auto single = static_cast<float>(x);
      if (dtype == DType::f32) return single;
      return dtype == DType::f16 ? static_cast<float>(Float16(single)) : static_cast<float>(BFloat16(single));
    });
    Values errors;
    for (size_t i = 0; i < results().size(); ++i) {
      const Values &right = *results_of(r)[i], &found = *results_of(plain)[i];
      double size = 1, error = 0;
      for (size_t n = 0; n < right.size(); ++n)
        size = std::max(size, std::abs(right[n])), error = std::max(error, std::abs(found[n] - right[n]));
      errors.push_back(error / size);
    }
    return errors;
  }

  // In 16 bits the delta rule may add twice the error of a plain chunked version.
  testing::AssertionResult matches(const reference::Gated& r) const {
    const std::vector<Values> found = run();
    const std::array names = {"out", "state", "dq", "dk", "dv", "d_beta", "d_log_decay", "d_initial_state"};
    Values plain;
    for (size_t i = 0; i < names.size(); ++i) {
      const Tensor x = results()[i];
      if (!x || is_close(found[i], *results_of(r)[i], tolerance(x))) continue;
      const bool may_add = call.beta && rounds_factors(x);
      if (may_add && plain.empty()) plain = plain_errors(r, call.q.dtype());
      if (auto result = is_close(found[i], *results_of(r)[i], tolerance(x) + (may_add ? 2 * plain[i] : 0));
          !result)
        return result << " in " << names[i] << " on " << kernel_of(x) << ", q " << call.q << ", v " << call.v;
    }
    return testing::AssertionSuccess();
  }

  testing::AssertionResult is_right() const { return matches(oracle()); }
};

using Gated = OnEachDevice;
HEED_ON_EACH_DEVICE(Gated);

void for_each_rule_and_dtype(Device device, const std::function<void(Rule, DType)>& body) {
  for (const Rule rule : {Rule::decay, Rule::delta}) {
    for (const DType dtype : float_dtypes(device)) body(rule, dtype);
  }
}

TEST_P(Gated, TakesLengthsAroundAChunksEdge) {
  for_each_rule_and_dtype(device(), [&](Rule rule, DType dtype) {
    for (const int64_t length : {0, 1, 31, 33, 63, 64, 65, 129}) {
      GatedTrial trial(rule, {.length = length, .dim = 8, .value_dim = 8}, dtype, device());
      trial.set_states();
      EXPECT_TRUE(trial.is_right());
    }
  });
}

// Many short sequences are not too few sums for the 16-bit kernels.
TEST_P(Gated, TakesABatchOfThreeTokens) {
  for_each_rule_and_dtype(device(), [&](Rule rule, DType dtype) {
    GatedTrial trial(rule, {11, 2, 1, 3, 8, 8}, dtype, device());
    trial.set_states();
    EXPECT_TRUE(trial.is_right());
  });
}

// With these seeds the terms of log_decay's gradient nearly cancel in every token, and 16-bit factors would
// miss the bound.
TEST_P(Gated, AFewSumsMayAllCancel) {
  for (const char* tier : {"", "portable"}) {
    const ScopedVariable first("HEED_ATTENTION", tier);
    for (const auto& [seed, size, strongest] :
         {std::tuple{361U, Size{1, 1, 1, 3, 64, 128}, 0.1F}, {1982U, Size{1, 1, 1, 1, 72, 8}, 0.01F}}) {
      GatedTrial trial(Rule::decay, size, float_dtypes(device()).at(device() == Device::cpu ? 0 : 1),
                       device(), Layout::bhtd, seed);
      trial.call.scale = -0.5F;
      trial.set_decay([&trial, most = strongest] { return -most * trial.uniform(); }, trial.out.dtype());
      trial.set_states();
      EXPECT_TRUE(trial.is_right()) << ", seed " << seed;
    }
  }
}

TEST_P(Gated, SanitizerCaseWithAnyHeadSize) {
  for_each_rule_and_dtype(device(), [&](Rule rule, DType dtype) {
    for (const Size& size :
         {Size{2, 4, 2, 70, 3, 5}, {1, 1, 1, 70, 100, 136}, {1, 1, 1, 70, 256, 24}, {0, 2, 2}}) {
      GatedTrial trial(rule, size, dtype, device());
      trial.set_states();
      trial.set_documents(40);
      EXPECT_TRUE(trial.is_right());
      EXPECT_EQ(trial.run(), trial.run());
    }
  });
}

// A GPU cuts one head into segments, and carries the state through the middle ones by their transitions.
TEST_P(Gated, SanitizerCaseWithSegments) {
  for_each_rule_and_dtype(device(), [&](Rule rule, DType dtype) {
    GatedTrial trial(rule, {1, 1, 1, 2100, 24, 12}, dtype, device());
    trial.set_states();
    trial.set_decay([&] { return -0.001F * trial.uniform(); });
    if (rule == Rule::delta) trial.set_beta([&] { return 0.03F * trial.uniform(); });
    EXPECT_TRUE(trial.is_right());
    trial.set_documents(900);
    trial.call.reverse = true;
    EXPECT_TRUE(trial.is_right());
  });
}

// Whole tiles in bf16 are the hopper tier's, in both of its sizes. It cuts the long ones, and leaves out of a
// segment's sum the chunks that its decay wipes out.
TEST_P(Gated, SanitizerCaseWithWholeTiles) {
  if (device() == Device::cpu) GTEST_SKIP() << "only a GPU has tiles";
  for (const Rule rule : {Rule::decay, Rule::delta}) {
    for (const Size& size : {Size{2, 4, 2, 270, 128, 128},
                             {3, 3, 1, 270, 64, 64},
                             {1, 1, 1, 2100, 24, 16},
                             {1, 2, 1, 1600, 8, 72}}) {
      GatedTrial trial(rule, size, DType::bf16, device());
      trial.set_states();
      trial.set_decay([&] { return -0.001F * trial.uniform(); });
      if (rule == Rule::delta && size.batch == 1) trial.set_beta([&] { return 0.02F * trial.uniform(); });
      EXPECT_TRUE(trial.is_right());
      trial.set_documents(static_cast<int>(size.length / 3));
      EXPECT_TRUE(trial.is_right());
    }
  }
}

TEST_P(Gated, NoDecayOverflows) {
  for_each_rule_and_dtype(device(), [&](Rule rule, DType dtype) {
    GatedTrial trial(rule, {.length = 150}, dtype, device());
    trial.set_states();
    for (const float decay : {0.0F, -100.0F, -kInfinity}) {
      trial.set_decay([&] { return decay; });
      EXPECT_TRUE(trial.is_right()) << decay;
    }
    // Small exponents follow large ones within a chunk.
    trial.set_decay([&] {
      return trial.dice.among({-kInfinity, -1e30F, -59.0F, -1e-3F, -1e-3F, -1e-3F, 0.0F});
    });
    EXPECT_TRUE(trial.is_right());
  });
}

TEST_P(Gated, BetaMayBeZeroOneOrTwo) {
  for (const DType dtype : float_dtypes(device())) {
    for (const float beta : {0.0F, 1.0F, 2.0F}) {
      GatedTrial trial(Rule::delta, {.length = 150, .dim = 32}, dtype, device());
      trial.set_states();
      trial.set_beta([&] { return beta; });
      EXPECT_TRUE(trial.is_right()) << beta;
    }
  }
}

TEST_P(Gated, OneKeyMayRepeat) {
  for (const DType dtype : float_dtypes(device())) {
    GatedTrial trial(Rule::delta, {.heads = 1, .length = 4096, .dim = 8, .value_dim = 4}, dtype, device());
    copy(trial.call.k, trial.call.k.slice(2, 0, 1).copied_to(device()));
    trial.set_decay([] { return 0.0F; });
    EXPECT_TRUE(trial.is_right());
    // Each token now replaces all that the state holds, so the terms of the decay's gradient cancel. As for
    // lightning's slopes, their norm is then its size.
    trial.set_beta([] { return 1.0F; });
    const reference::Gated expected = trial.oracle();
    trial.run();
    const Tensor d_log_decay = std::exchange(trial.d_log_decay, {});
    EXPECT_TRUE(trial.matches(expected));
    EXPECT_TRUE(is_close(values_of(d_log_decay), expected.d_log_decay,
                         trial.tolerance(d_log_decay) * expected.largest_decay_terms));
  }
}

TEST(ChunkedDelta, IsTheRecurrenceButForItsRounding) {
  GatedTrial trial(Rule::delta, {2, 2, 1, 70, 5, 3}, DType::f32, Device::cpu);
  trial.set_states();
  trial.set_documents(30);
  for (const double error : trial.plain_errors(trial.oracle(), DType::f32)) EXPECT_LT(error, 1e-5);
  for (const double error : trial.plain_errors(trial.oracle(), DType::bf16)) EXPECT_LT(error, 0.03);
}

TEST_P(Gated, ALongSequenceKeepsItsDigits) {
  GatedTrial trial(Rule::decay, {.heads = 1, .length = 50'000, .dim = 1, .value_dim = 1}, DType::f32,
                   device());
  trial.set_decay([] { return -3e-7F; });
  fill(trial.call.k, 1), fill(trial.call.v, 1);
  EXPECT_TRUE(trial.is_right());
}

TEST_P(Gated, TwoCallsWithTheStateCarriedEqualOne) {
  for (const Rule rule : {Rule::decay, Rule::delta}) {
    const GatedTrial whole(rule, {.length = 230}, DType::f32, device());
    const reference::Gated expected = whole.oracle();
    const auto part = [&](int64_t begin, int64_t end) {
      GatedTrial t = whole;
      for (Tensor* x : {&t.call.q, &t.call.k, &t.call.v, &t.call.beta, &t.call.log_decay, &t.out, &t.d_out,
                        &t.dq, &t.dk, &t.dv, &t.d_beta, &t.d_log_decay}) {
        if (*x) *x = x->slice(2, begin, end);
      }
      return t;
    };
    GatedTrial first = part(0, 100), second = part(100, 230);
    second.call.initial_state = first.state = poisoned(whole.call.state_shape(), DType::f32, device());
    first.d_state = second.d_initial_state = poisoned(whole.call.state_shape(), DType::f32, device());
    for (const GatedTrial* t : {&first, &second, &first}) t->run();
    EXPECT_TRUE(is_close(whole.out, expected.out));
    EXPECT_TRUE(is_close(whole.dk, expected.dk));
    EXPECT_TRUE(is_close(whole.d_log_decay, expected.d_log_decay));
  }
}

TEST_P(Gated, APlantedFaultFails) {
  for_each_rule_and_dtype(device(), [&](Rule rule, DType dtype) {
    GatedTrial trial(rule, {}, dtype, device());
    const reference::Gated expected = trial.oracle();
    EXPECT_TRUE(trial.matches(expected));
    copy(trial.call.log_decay, affine(trial.call.log_decay, 1.1F));
    EXPECT_FALSE(trial.matches(expected));
  });
}

void sweep(Rule rule, Device device) {
  const int64_t first = environment_number("HEED_SWEEP_SEED", 1);
  for (int64_t seed = first; seed < first + environment_number("HEED_SWEEP_CASES", 40); ++seed) {
    Dice dice(seed);
    const ScopedVariable tier("HEED_ATTENTION", dice.among({"", "", "", "", "portable", "plain"}));
    const ScopedVariable memory("HEED_MAX_SHARED_MEMORY", dice.among({"", "", "101376", "65536"}));
    const ScopedVariable arch("HEED_MAX_ARCH", dice.among({"", "", "", "", "86", "75"}));
    const auto dim = [&] {
      return dice.one_in(2) ? dice.between(1, dice.among({40, 256})) : dice.among({8, 32, 64, 128, 256});
    };
    Size s = {dice.between(1, 3),
              0,
              dice.between(1, 2),
              dice.between(1, dice.among({4, 70, 200, 600, 3000})),
              dim(),
              dim()};
    s.heads = s.shared_heads * dice.between(1, 3);
    const auto is_slow = [&] { return s.batch * s.heads * s.length * s.dim * s.value_dim > 1'000'000; };
    if (is_slow()) s.batch = 1;
    if (is_slow() && dice.one_in(2)) s.heads = s.shared_heads = 1;
    while (is_slow() && s.length > 130) s.length = s.length / 2 + 1;
    if (is_slow()) s.heads = s.shared_heads = 1;

    const DType dtype = dice.among({DType::f32, DType::bf16, DType::bf16, DType::f16});
    GatedTrial t(rule, s, dtype, device, dice.layout(), seed);
    t.call.scale = dice.among({1.0F, 0.125F, -0.5F});
    t.call.reverse = dice.one_in(4);
    const float strongest = dice.among({0.0F, 0.01F, 0.1F, 1.0F, 100.0F});
    t.set_decay([&] { return dice.one_in(300) ? -kInfinity : -strongest * t.uniform(); },
                dice.among({DType::f32, dtype}));
    if (rule == Rule::delta) {
      const float largest = dice.among({1.0F, 1.0F, 2.0F});
      t.set_beta(
          [&] {
            return dice.among({0.0F, largest, largest * t.uniform(), largest * t.uniform()});
          },
          dice.among({DType::f32, dtype}));
    }
    if (dice.one_in(6)) t.call.log_decay = t.d_log_decay = {};
    if (dice.one_in(3)) t.set_documents(dice.among({2, 30, 150}), dice.among({DType::i32, DType::i64}));
    if (dice.one_in(2)) t.set_states(dice.layout());
    for (Tensor* x : {&t.call.k, &t.d_out, &t.dv}) {
      if (dice.one_in(4)) *x = laid_out(*x, dice.layout());
    }
    for (Tensor* x :
         {&t.dq, &t.dk, &t.dv, &t.d_beta, &t.d_log_decay, &t.d_initial_state, &t.state, &t.d_state}) {
      if (dice.one_in(8)) *x = {};
    }
    EXPECT_TRUE(t.is_right()) << ", HEED_SWEEP_SEED=" << seed;
  }
}

TEST_P(Gated, ASweepOfDecaysMatchesTheRecurrence) { sweep(Rule::decay, device()); }
TEST_P(Gated, ASweepOfTheDeltaRuleMatchesTheRecurrence) { sweep(Rule::delta, device()); }

TEST(GatedCall, RefusesWhatDoesNotFit) {
  const GatedCall good =
      GatedTrial(Rule::delta, {.heads = 4, .shared_heads = 2}, DType::f32, Device::cpu).call;
  const auto refuses = [&](Tensor GatedCall::*field, const Tensor& x, const std::string& words) {
    GatedCall call = good;
    call.*field = x;
    return is_refused([&] { call.check(); }, {words});
  };
  EXPECT_TRUE(refuses(&GatedCall::v, good.v.slice(1, 0, 3), "a multiple of the 2 heads"));
  EXPECT_TRUE(refuses(&GatedCall::k, good.k.slice(1, 0, 1), "q and k of one shape"));
  EXPECT_TRUE(refuses(&GatedCall::beta, good.beta.transpose(1, 2), "beta must be [1, 4, 70]"));
  EXPECT_TRUE(refuses(&GatedCall::beta, affine(good.beta, 1, 2), "beta must be from 0 to 2"));
  EXPECT_TRUE(refuses(&GatedCall::log_decay, good.beta, "log_decay must be from -inf to 0"));
  EXPECT_TRUE(refuses(&GatedCall::initial_state, good.v, "initial_state must be fp32 [1, 4, 16, 16]"));
}

TEST(GatedPlan, EachCallTakesItsTier) {
  Pool pool(Pool::Mode::dry);
  const AllocatorScope dry(pool);
  const auto tier = [](Rule rule, DType dtype, int64_t dim, int arch, int64_t shared_memory) {
    const Tensor x = Tensor::empty({2, 4, 512, dim}, dtype, Device::cuda);
    const GatedCall call = {x, x, x, rule == Rule::delta ? x.select(3, 0) : Tensor()};
    return gated::report(call, {{"", arch, 132, shared_memory}}).name;
  };
  EXPECT_EQ(tier(Rule::delta, DType::bf16, 256, 86, 101376), "portable");
  EXPECT_EQ(tier(Rule::decay, DType::bf16, 1, 90, 232448), "portable");
  EXPECT_EQ(tier(Rule::delta, DType::f16, 128, 75, 65536), "portable");
  EXPECT_EQ(tier(Rule::delta, DType::f16, 129, 75, 65536), "plain");
  EXPECT_EQ(tier(Rule::delta, DType::bf16, 64, 75, 65536), "plain");
  EXPECT_EQ(tier(Rule::delta, DType::f32, 64, 80, 166912), "split");
  EXPECT_EQ(tier(Rule::decay, DType::f16, 64, 80, 166912), "split");
}

TEST(GatedPlan, HopperTakesWholeTilesOfBf16) {
  Pool pool(Pool::Mode::dry);
  const AllocatorScope dry(pool);
  const auto tier = [](DType dtype, int64_t dim, bool reverse = false) {
    const Tensor x = Tensor::empty({2, 4, 512, dim}, dtype, Device::cuda);
    const GatedCall call = {.q = x, .k = x, .v = x, .beta = x.select(3, 0), .reverse = reverse};
    return gated::report(call, {{"", 90, 132, 232448}, true}).name;
  };
  for (const int64_t dim : {8, 72, 128}) EXPECT_EQ(tier(DType::bf16, dim), "hopper");
  for (const int64_t dim : {12, 136}) EXPECT_EQ(tier(DType::bf16, dim), "portable");
  EXPECT_EQ(tier(DType::f16, 64), "portable");
  EXPECT_EQ(tier(DType::bf16, 64, true), "portable");
}

TEST(GatedPlan, AResultOfFewValuesIsFoundInFp32) {
  Pool pool(Pool::Mode::dry);
  const AllocatorScope dry(pool);
  const auto tiers = [](const Shape& shape, bool has_hopper) {
    const Tensor x = Tensor::empty(shape, DType::bf16, Device::cuda);
    const AttentionKernel kernel = gated::report({x, x, x}, {{"", 90, 132, 232448}, has_hopper});
    return kernel.name + ' ' + kernel.backward;
  };
  for (const bool has_hopper : {false, true}) {
    const std::string fast = has_hopper ? "hopper " : "portable ";
    EXPECT_EQ(tiers({1, 1, 7, 8}, has_hopper), "split ");
    EXPECT_EQ(tiers({1, 1, 1, 128}, has_hopper), fast + "split");  // Generating stays fast.
    EXPECT_EQ(tiers({1, 1, 63, 128}, has_hopper), fast + "split");
    EXPECT_EQ(tiers({1, 1, 64, 128}, has_hopper), fast);
    EXPECT_EQ(tiers({8, 8, 1, 128}, has_hopper), fast);
  }
}

TEST(GatedPlan, SegmentsCoverTheChunksAndCutOnlyWhatLeavesTheGpuIdle) {
  Pool pool(Pool::Mode::dry);
  const AllocatorScope dry(pool);
  for (const int64_t heads : {1, 8, 33, 34, 4096}) {
    for (const int64_t length : {1, 2047, 2049, 65536, 1 << 20}) {
      const Tensor x = Tensor::empty({1, heads, length, 128}, DType::bf16, Device::cuda);
      const gated::Plan plan({x, x, x}, gated::Arithmetic::half, {"", 90, 132, 232448});
      EXPECT_GE(plan.segments * plan.segment_chunks, plan.chunks);
      EXPECT_LT((plan.segments - 1) * plan.segment_chunks, plan.chunks);
      EXPECT_EQ(plan.segments > 1, heads <= 33 && length > 2000) << heads << ' ' << length;
      const gated::HopperPlan hopper({x, x, x}, {"", 90, 132, 232448});
      EXPECT_GE(hopper.segments * hopper.segment_chunks, hopper.chunks);
      EXPECT_LT((hopper.segments - 1) * hopper.segment_chunks, hopper.chunks);
      EXPECT_EQ(hopper.segments > 1, heads <= 66 && length > 2000) << heads << ' ' << length;
    }
  }
}

}  // namespace
}  // namespace heed::test
