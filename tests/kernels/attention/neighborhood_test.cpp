// Neighborhood attention against dense attention under a mask. HEED_SWEEP_CASES and HEED_SWEEP_SEED size the
// sweep.
#include "reference/neighborhood.h"

#include "kernels/attention/neighborhood/problem.h"
#include "random_axis.h"
#include "trial.h"

namespace heed::test {
namespace {

using neighborhood::PairDropout;
using Axes = std::vector<reference::GridAxis>;

Shape each(const Axes& axes, int64_t reference::GridAxis::*field) {
  Shape values;
  for (const auto& axis : axes) values.push_back(axis.*field);
  return values;
}

Neighborhood neighborhood_of(const Axes& axes) {
  using A = reference::GridAxis;
  Neighborhood n = {each(axes, &A::window), each(axes, &A::dilation), each(axes, &A::stride), {}};
  for (const A& axis : axes) n.causal.push_back(axis.causal);
  return n;
}

// A Trial's flat tensors on a grid. The oracle gets the window as a mask and the table as a dense bias.
struct GridTrial : Trial {
  Axes axes;
  Shape grid = each(axes, &reference::GridAxis::length);
  Neighborhood neighborhood = neighborhood_of(axes);
  std::vector<reference::GridPair> pairs = reference::pairs_of(axes);
  Tensor table, d_table;
  bool is_cropped = false;  // which gives each axis of the grid a stride of its own

  GridTrial(Axes grid_axes, Sizes s, DType dtype, Device device, Layout layout = Layout::bhtd,
            unsigned seed = 1)
      : Trial((s.queries = s.keys = count_of(each(grid_axes, &reference::GridAxis::length)), s), dtype,
              device, layout, seed),
        axes(std::move(grid_axes)) {}

  void add_table(bool in_fp32 = false) {
    Shape shape = {call.q.size(1)};
    for (const auto& axis : axes) shape.push_back(2 * axis.window - 1);
    table = cast(random(shape), in_fp32 ? DType::f32 : call.q.dtype());
    d_table = poisoned(shape, table.dtype(), table.device());
  }

  Tensor viewed(const Tensor& x) const {
    if (!x) return x;
    Shape shape = x.shape();
    shape.insert(shape.erase(shape.begin() + 2), grid.begin(), grid.end());
    return x.view(shape);
  }

  Tensor placed(const Tensor& x) const {
    if (!x || !is_cropped) return viewed(x);
    Shape wider = viewed(x).transpose(2, -2).shape();
    for (size_t a = 2; a + 1 < wider.size(); ++a) wider[a] += 2;
    Tensor inner = poisoned(wider, x.dtype(), x.device());
    for (int a = 2; a + 1 < inner.rank(); ++a) inner = inner.slice(a, 1, wider[a] - 1);
    copy(inner.transpose(2, -2), viewed(x));
    return inner.transpose(2, -2);
  }

  NeighborhoodCall grid_call() const {
    return {placed(call.q), placed(call.k), placed(call.v),     table,       call.documents, neighborhood,
            call.scale,     call.dropout,   call.deterministic, call.softcap};
  }

  void run_on_grid() const {
    for (const Tensor& x : {out, lse, dq, dk, dv}) {
      if (x) fill(x, NAN);
    }
    const NeighborhoodBackward backward = {placed(dq),    placed(dk),  placed(dv),  d_table,    placed(d_out),
                                           viewed(d_lse), placed(out), viewed(lse), grid_call()};
    launch(NeighborhoodForward{backward.out, backward.lse, backward.call});
    launch(backward);
    for (const auto& [flat, result] :
         {std::pair{out, backward.out}, {dq, backward.dq}, {dk, backward.dk}, {dv, backward.dv}}) {
      if (flat && is_cropped) copy(viewed(flat), result);
    }
  }

  // [batch, heads, tokens, tokens], with value(head index, pair) at the pairs that meet.
  template <class Value>
  reference::Array dense(int64_t batch, int64_t heads, const Value& value) const {
    const int64_t tokens = count_of(grid);
    reference::Array x = {{batch, heads, tokens, tokens}, Values(batch * heads * tokens * tokens)};
    for (int64_t h = 0; h < batch * heads; ++h) {
      for (const auto& pair : pairs) x(h / heads, h % heads, pair.query, pair.key) = value(h, pair);
    }
    return x;
  }

  reference::Attention masked_oracle() const {
    const int64_t heads = call.q.size(1);
    reference::Attention expected = oracle();
    expected.mask = dense(1, 1, [](int64_t, const auto&) { return 1; });
    if (table) {
      expected.bias = dense(1, heads, [&, entries = values_of(table)](int64_t h, const auto& pair) {
        return entries[h * std::ssize(entries) / heads + pair.entry];
      });
    }
    if (call.dropout) {
      Dropout on_host = call.dropout;
      on_host.state = on_host.state.to(Device::cpu);
      expected.dropout_factors = dense(
          call.q.size(0), heads, [&, mask = PairDropout(on_host, lse.count())](int64_t h, const auto& pair) {
            return mask.factor(mask.seed(h * count_of(grid) + pair.query), pair.entry);
          });
    }
    return expected;
  }

  // Sums value(head, pair) into the table's entries.
  template <class Value>
  Values by_entry(const Value& value) const {
    Values sums(table.count());
    for (int64_t h = 0; h < table.size(0); ++h) {
      for (const auto& pair : pairs) sums[h * table.count() / table.size(0) + pair.entry] += value(h, pair);
    }
    return sums;
  }

  testing::AssertionResult is_right() const {
    run_on_grid();
    const reference::Attention expected = masked_oracle();
    if (auto result = matches(expected); !result || !d_table) return result;
    const auto exact = expected.run();
    const auto summed = [&](const reference::Array& x) {
      return by_entry([&](int64_t h, const auto& pair) { return x(0, h, pair.query, pair.key); });
    };
    const auto size = [](const Values& x) {
      return std::max({1.0, std::ranges::max(x), -std::ranges::min(x)});
    };
    const Values right = summed(exact.d_bias);
    const DType dtype = call.q.dtype();
    const double tolerance =
        dtype == DType::f32 ? 1e-4
                            : 2 * rounding_tolerance(dtype) * size(summed(exact.d_bias_terms)) / size(right);
    return is_close(values_of(d_table), right, tolerance) << " in the table's gradient";
  }

  // Runs the scores, then both sums on random weights that are a slice of a longer row.
  testing::AssertionResult has_right_pair() {
    const int64_t batch = call.q.size(0), heads = call.q.size(1), group = heads / call.k.size(1),
                  dim = call.q.size(3);
    const int64_t tokens = count_of(grid), slots = count_of(neighborhood.window);
    const Tensor weights = random({batch, heads, tokens, slots + 3}).slice(3, 1, slots + 1);
    const Values q = values_of(call.q), k = values_of(call.k), w = values_of(weights);
    const Values bias = table ? values_of(table) : Values();
    Values scores(w.size(), -HUGE_VAL), to_queries(q.size()), to_keys(k.size());
    for (int64_t h = 0; h < batch * heads; ++h) {
      for (const auto& pair : pairs) {
        const int64_t i = h * tokens + pair.query, j = h / group * tokens + pair.key,
                      slot = i * slots + pair.slot;
        scores[slot] = table ? bias[h % heads * std::ssize(bias) / heads + pair.entry] : 0;
        for (int64_t d = 0; d < dim; ++d) {
          scores[slot] += q[i * dim + d] * k[j * dim + d];
          to_queries[i * dim + d] += w[slot] * k[j * dim + d];
          to_keys[j * dim + d] += w[slot] * q[i * dim + d];
        }
      }
    }
    const auto result = [&](const Tensor& like) {
      return placed(poisoned(like.shape(), like.dtype(), like.device()));
    };
    const NeighborhoodScores first = {result(weights), placed(call.q), placed(call.k),
                                      table,           neighborhood,   -INFINITY};
    const NeighborhoodSum second = {result(call.q), d_table, placed(weights), first.k, neighborhood};
    const NeighborhoodSum third = {result(call.k), {}, second.weights, first.q, neighborhood, true};
    launch(first), launch(second), launch(third);
    for (const auto& [actual, right] :
         {std::pair{first.out, scores}, {second.out, to_queries}, {third.out, to_keys}}) {
      if (auto verdict = is_close(actual, right); !verdict) return verdict;
    }
    if (!d_table) return testing::AssertionSuccess();
    return is_close(d_table, by_entry([&](int64_t h, const auto& pair) {
                      double sum = 0;
                      for (int64_t b = 0; b < batch; ++b)
                        sum += w[((b * heads + h) * tokens + pair.query) * slots + pair.slot];
                      return sum;
                    }));
  }
};

GridTrial random_trial(Dice& dice, Device device, unsigned seed) {
  Axes axes(dice.between(1, 3));
  const int64_t longest = axes.size() == 1   ? dice.among({20, 90, 600})
                          : axes.size() == 2 ? dice.among({9, 26})
                                             : dice.among({5, 10});
  for (auto& axis : axes) axis = random_axis(dice, longest);
  const auto dim = [&] {
    return dice.one_in(3) ? dice.between(1, dice.among({40, 256})) : dice.among({8, 16, 32, 32, 64, 128});
  };
  Sizes s = {dice.between(1, 2), 0, dice.between(1, 2), 0, 0, dim(), dim()};
  s.heads = s.key_heads * dice.between(1, 3);
  if (!dice.one_in(3)) s.value_dim = s.dim;
  const int64_t tokens = count_of(each(axes, &reference::GridAxis::length));
  const auto is_slow = [&] {
    return s.batch * s.heads * tokens * tokens * (s.dim + s.value_dim) > 10'000'000;
  };
  if (is_slow()) s.batch = 1;
  if (is_slow()) s.heads = s.key_heads = 1;
  const DType dtype = dice.one_in(device == Device::cpu ? 6 : 1)
                          ? dice.among({DType::f32, DType::bf16, DType::f16})
                          : DType::f32;

  GridTrial trial(axes, s, dtype, device, dice.layout(), seed);
  trial.is_cropped = dice.one_in(4);
  trial.call.deterministic = dice.one_in(2);
  if (dice.one_in(8)) trial.call.scale *= dice.among({-1.0F, 0.0F, 0.5F});
  if (dice.one_in(2)) trial.add_table(dice.one_in(3));
  if (trial.table && dice.one_in(5)) fill(trial.table.slice(-1, 0, axes.back().window), -INFINITY);
  if (dice.one_in(4)) trial.d_lse = random_tensor(trial.lse.shape(), DType::f32, device, seed);
  if (dice.one_in(4)) trial.set_dropout(dice.among({0.1F, 0.5F}));
  if (axes.size() == 1 && dice.one_in(3)) {
    std::vector<int32_t> ids(s.batch * tokens);
    for (size_t i = 1; i < ids.size(); ++i) ids[i] = ids[i - 1] + (dice.one_in(20) ? 1 : 0);
    trial.call.documents = Tensor::from(ids, {s.batch, tokens}, device);
  }
  for (Tensor* x : {&trial.call.k, &trial.d_out, &trial.dv}) {
    if (dice.one_in(4)) *x = laid_out(*x, dice.layout());
  }
  for (Tensor* x : {&trial.dq, &trial.dk, &trial.dv, &trial.d_table}) {
    if (dice.one_in(8)) *x = {};
  }
  if (dice.one_in(4)) trial.call.softcap = dice.among({0.5F, 2.0F, 50.0F});
  return trial;
}

using NeighborhoodKernel = OnEachDevice;
HEED_ON_EACH_DEVICE(NeighborhoodKernel);

TEST_P(NeighborhoodKernel, SweepMatchesTheOracle) {
  const int64_t first = environment_number("HEED_SWEEP_SEED", 1);
  for (int64_t seed = first; seed < first + environment_number("HEED_SWEEP_CASES", 120); ++seed) {
    Dice dice(seed);
    const ScopedVariable tier("HEED_ATTENTION", dice.among({"", "", "", "plain"}));
    const ScopedVariable memory("HEED_MAX_SHARED_MEMORY", dice.among({"", "101376", "65536"}));
    const ScopedVariable arch("HEED_MAX_ARCH", dice.among({"", "", "", "", "86", "75"}));
    GridTrial trial = random_trial(dice, device(), seed);
    EXPECT_TRUE(trial.is_right()) << "HEED_SWEEP_SEED=" << seed;
    EXPECT_TRUE(trial.has_right_pair()) << "HEED_SWEEP_SEED=" << seed;
  }
}

TEST_P(NeighborhoodKernel, EvenDilatedStridedAndFlatWindows) {
  const reference::GridAxis three = {8, 3, 1, 1, false};
  for (const DType dtype : float_dtypes(device())) {
    for (const Axes& axes : {Axes{{1025, 8, 1, 1, false}}, Axes{{5, 5, 1, 1, false}, three, three},
                             Axes{{5, 1, 1, 1, false}, three, three}, Axes{{23, 4, 3, 1, false}},
                             Axes{{23, 4, 1, 3, false}}, Axes{{23, 4, 3, 3, false}, {2, 9, 4, 1, true}}}) {
      GridTrial trial(axes, {1, 1, 1, 0, 0, 8, 8}, dtype, device());
      trial.add_table();
      EXPECT_TRUE(trial.is_right()) << axes[0].length;
      EXPECT_TRUE(trial.has_right_pair()) << axes[0].length;
    }
  }
}

// An H100 runs these in the large tiles of softmax attention.
TEST_P(NeighborhoodKernel, WideWindowsOnASequenceShiftAtItsEnds) {
  for (const reference::GridAxis axis : {reference::GridAxis{520, 131, 1, 1, false},
                                         {300, 256, 1, 1, false},
                                         {130, 130, 1, 1, false},
                                         {300, 100, 1, 1, true}}) {
    GridTrial trial({axis}, {1, 2, 1, 0, 0, 16, 16}, float_dtypes(device()).back(), device());
    EXPECT_TRUE(trial.is_right()) << axis.window;
    trial.add_table();
    for (const bool deterministic : {false, true}) {
      trial.call.deterministic = deterministic;
      EXPECT_TRUE(trial.is_right()) << axis.window;
    }
  }
}

TEST_P(NeighborhoodKernel, SweepOfWideWindows) {
  const int64_t first = environment_number("HEED_SWEEP_SEED", 1);
  for (int64_t seed = first; seed < first + environment_number("HEED_SWEEP_CASES", 10); ++seed) {
    Dice dice(seed);
    const int64_t length = dice.between(96, 520), dim = dice.among({8, 40, 64, 72});
    const Sizes s = {1, dice.between(1, 2), 1, 0, 0, dim, dice.one_in(4) ? 16 : dim};
    GridTrial trial({{length, dice.between(96, length), 1, 1, dice.one_in(3)}}, s,
                    dice.among({DType::bf16, DType::f16}), device(), dice.layout(), seed);
    trial.call.deterministic = dice.one_in(2);
    if (!dice.one_in(3)) trial.add_table(dice.one_in(3));
    if (dice.one_in(3)) {
      std::vector<int32_t> ids(length);
      std::fill(ids.begin() + dice.between(1, length), ids.end(), 1);
      trial.call.documents = Tensor::from(ids, {1, length}, device());
    }
    EXPECT_TRUE(trial.is_right()) << "HEED_SWEEP_SEED=" << seed;
  }
}

// Its halo is too large for one chunk.
TEST_P(NeighborhoodKernel, AWindowAsLargeAsTheGridIsFullAttention) {
  const ScopedVariable memory("HEED_MAX_SHARED_MEMORY", "65536");
  GridTrial trial({{3, 3, 1, 1, false}, {7, 7, 1, 1, false}, {10, 10, 1, 1, false}}, {1, 2, 1, 0, 0, 40, 8},
                  float_dtypes(device()).back(), device());
  trial.run_on_grid();
  EXPECT_TRUE(trial.matches(trial.oracle()));
  trial.add_table();
  for (const bool deterministic : {false, true}) {
    trial.call.deterministic = deterministic;
    EXPECT_TRUE(trial.is_right());
  }
  const std::array first = {values_of(trial.d_table), values_of(trial.dq), values_of(trial.dk)};
  trial.run_on_grid();
  EXPECT_EQ(first, (std::array{values_of(trial.d_table), values_of(trial.dq), values_of(trial.dk)}));
}

TEST_P(NeighborhoodKernel, CornersSeeAWholeWindowAndAPlantedFaultFails) {
  for (const DType dtype : float_dtypes(device())) {
    GridTrial trial({{5, 5, 1, 1, false}, {8, 3, 1, 1, false}, {8, 3, 1, 1, false}}, {1, 1, 1, 0, 0, 8, 8},
                    dtype, device());
    trial.call.scale = 0;
    trial.run_on_grid();
    EXPECT_TRUE(is_close(trial.lse, Values(320, std::log(45))));
    trial.neighborhood.stride = {1, 1, 2};
    EXPECT_FALSE(trial.is_right());
  }
}

// Each score's gradient is then the difference of two equal sums, and the table's adds up their errors.
TEST_P(NeighborhoodKernel, OneKeyWithWideValuesGivesTheTableNoGradient) {
  GridTrial trial({{8, 1, 1, 1, false}}, {1, 1, 1, 0, 0, 8, 256}, DType::f32, device());
  trial.add_table();
  for (const Tensor& x : {trial.call.v, trial.d_out}) copy(x, affine(map(MapOp::abs, x), 0.3F));
  EXPECT_TRUE(trial.is_right());
}

TEST_P(NeighborhoodKernel, TakesAnEmptyBatch) {
  GridTrial trial({{9, 3, 1, 1, false}}, {0, 2, 1, 0, 0, 8, 8}, DType::f32, device());
  trial.add_table();
  trial.run_on_grid();
  EXPECT_EQ(values_of(trial.d_table), Values(10, 0));
}

TEST_P(NeighborhoodKernel, ADryRunCountsThePaddedCopies) {
  const ScopedVariable first("HEED_ATTENTION", "");
  Pool pool(Pool::Mode::dry);
  const Tensor x = Tensor::empty({2, 2, 64, 4}, DType::f16, device());
  const Tensor lse = Tensor::empty({2, 2, 64}, DType::f32, device());
  const AllocatorScope dry(pool);
  launch(NeighborhoodBackward{x, x, x, {}, x, {}, x, lse, {.q = x, .k = x, .v = x, .neighborhood = {{9}}}});
  // The GPU pads the rows of q, k, v, out and d_out to 16 bytes.
  EXPECT_EQ(pool.reserved_bytes(device()), device() == Device::cpu ? 0 : 5 * lse.count() * 16);
}

// Each tier rounds in its own way, so a result's bits tell which one made it.
TEST_P(NeighborhoodKernel, RunsTheTiersThatItNames) {
  if (device() == Device::cpu) GTEST_SKIP() << "the CPU has no tiers";
  const ScopedVariable any("HEED_ATTENTION", "");
  for (const DType dtype : float_dtypes(device())) {
    for (const int64_t window : {31, 201}) {
      const GridTrial trial({{600, window, 1, 1, false}}, {1, 2, 2, 0, 0, 64, 64}, dtype, device());
      const auto run = [&] {
        trial.run_on_grid();
        return std::array{values_of(trial.out), values_of(trial.dq), values_of(trial.dk)};
      };
      const AttentionKernel named = neighborhood_kernel(trial.grid_call());
      EXPECT_EQ(named.backward, "");
      const std::array found = run();
      for (const char* tier : {"portable", "plain"}) {
        const ScopedVariable first("HEED_ATTENTION", tier);
        const bool is_same_tier = neighborhood_kernel(trial.grid_call()).name == named.name;
        const std::array forced = run();
        for (size_t i = 0; i < found.size(); ++i)
          EXPECT_EQ(found[i] == forced[i], is_same_tier) << named.name << " and " << tier << ", result " << i;
      }
    }
  }
}

TEST(Neighborhood, EachCallTakesItsTiers) {
  struct Case {
    const char* tiers;  // forward's and backward's
    DType dtype = DType::bf16;
    int64_t window = 31, dim = 64;
    int arch = 90;
    const char* first = "";
    bool deterministic = false;
  };
  Pool pool(Pool::Mode::dry);
  const AllocatorScope dry(pool);
  for (const Case& c : {Case{"portable / portable"},
                        {.tiers = "hopper / hopper", .window = 96},
                        {.tiers = "hopper / hopper", .window = 96, .dim = 128, .deterministic = true},
                        {.tiers = "portable / portable", .window = 95},
                        {.tiers = "portable / portable", .window = 96, .arch = 80},
                        {.tiers = "portable / portable", .window = 96, .first = "cudnn"},
                        {.tiers = "portable / split", .window = 7},
                        {.tiers = "portable / plain", .dtype = DType::f16, .window = 7, .arch = 75},
                        {.tiers = "split / split", .dtype = DType::f32},
                        {.tiers = "split / split", .dim = 136},
                        {.tiers = "plain / plain", .arch = 75},
                        {.tiers = "plain / plain", .first = "plain"}}) {
    const Tensor x = Tensor::empty({2, 4, 512, c.dim}, c.dtype, Device::cuda);
    const AttentionKernel kernel = neighborhood::report(
        {.q = x, .k = x, .v = x, .neighborhood = {{c.window}}, .deterministic = c.deterministic},
        {{"", c.arch, 132, 232448}, c.arch == 90, c.first});
    EXPECT_EQ(kernel.name + " / " + (kernel.backward.empty() ? kernel.name : kernel.backward), c.tiers)
        << c.dtype << ", window " << c.window << ", head size " << c.dim << ", sm_" << c.arch;
  }
}

TEST(Neighborhood, RefusesWhatDoesNotFit) {
  const auto refused = [](const Neighborhood& n, const Shape& grid, const std::vector<std::string>& words) {
    return is_refused([&] { n.on(grid); }, words);
  };
  EXPECT_TRUE(refused({{3}}, {9, 2}, {"window 3", "dilation 1", "length 2"}));
  EXPECT_TRUE(refused({{7}, {3}}, {20}, {"window 7", "dilation 3", "length 20"}));
  EXPECT_TRUE(refused({{3}, {1}, {4}}, {20}, {"stride", "3", "4"}));
  EXPECT_TRUE(refused({{3, 3}}, {9, 9, 9}, {"window", "[3, 3]", "[9, 9, 9]"}));
  EXPECT_TRUE(refused({{3}, {0}}, {9}, {"dilation", "at least 1"}));
  EXPECT_TRUE(refused({{INT64_MAX}, {INT64_MAX}, {1}, {true}}, {9}, {"at most"}));
}

TEST(Neighborhood, DropoutHasItsRateAndNoPattern) {
  const Tensor state = Tensor::from<int64_t>({7, 0, 0}, {3});
  const PairDropout mask({0.25F, state, 0, 1}, 1);
  constexpr int kQueries = 2000, kEntries = 200;
  double kept = 0, with_next_key = 0, with_next_query = 0;
  for (int query = 0; query < kQueries; ++query) {
    const uint32_t seed = mask.seed(query), next = mask.seed(query + 1);
    for (uint32_t entry = 0; entry < kEntries; ++entry) {
      if (!mask.keeps(seed, entry)) continue;
      kept += 1, with_next_key += mask.keeps(seed, entry + 1), with_next_query += mask.keeps(next, entry);
    }
  }
  for (const double rate : {kept / (kQueries * kEntries), with_next_key / kept, with_next_query / kept})
    EXPECT_NEAR(rate, 0.75, 0.003);
}

}  // namespace
}  // namespace heed::test
