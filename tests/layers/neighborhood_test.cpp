// The ops and the layer of neighborhood attention.
#include "layers/ops/neighborhood.h"

#include "layers/attention/tables.h"
#include "layers/transformer.h"
#include "support/gradients.h"

namespace heed::test {
namespace {

class NeighborhoodLayer : public OnEachDevice {
 protected:
  struct Built {
    Parameters parameters;
    std::unique_ptr<Attention> layer;

    Built(AttentionOptions options, const Shape& grid, const char* kind = "neighborhood") {
      options.kind = kind;
      layer = make_attention({parameters, "layer", {.width = 8, .heads = 2, .kv_heads = 1}, options, grid});
      parameters.allocate(device(), DType::f32, 0);
    }
  };

  static Heads random_heads(int64_t length) {
    return split_heads(random_tensor({1, length, 4, 4}, DType::f32, device(), 1, 0.3F), 1);
  }

  // Marks each token whose value reaches the output at `query`.
  static std::string seen_by(int64_t query, const AttentionOptions& options, const Shape& grid,
                             const Pass& pass = {}, int64_t length = 0) {
    const Built built(options, grid);
    Heads heads = random_heads(length > 0 ? length : count_of(grid));
    heads.v = Var::with_gradient(heads.v.value);
    Tape tape;
    const Var out = slice(built.layer->attend(heads, pass), 2, query, query + 1);
    tape.backward(out, full(out.shape(), 1, DType::f32, device()));
    std::string seen;
    for (const double gradient : values_of(heads.v.grad->sum.select(3, 0))) seen += gradient == 0 ? '.' : 'x';
    return seen;
  }
};
HEED_ON_EACH_DEVICE(NeighborhoodLayer);

TEST_P(NeighborhoodLayer, SeesItsWindowItsPastAndItsDocument) {
  const Pass packed = {.documents = Tensor::from<int32_t>({0, 0, 1, 1, 1, 1, 1, 2}, {1, 8}, device())};
  for (const BiasKind bias : {BiasKind::none, BiasKind::relative}) {
    AttentionOptions options = {.window = {3}, .bias = bias};
    EXPECT_EQ(seen_by(5, options, {8}), "...xxx..");
    EXPECT_EQ(seen_by(3, options, {8}, packed), "..xx....");
    EXPECT_EQ(seen_by(1, options, {8}, {}, 2), "xx");
    options.dilation = {2};
    EXPECT_EQ(seen_by(5, options, {8}), ".x.x.x..");
    EXPECT_EQ(seen_by(5, options, {8}, packed), "...x.x..");
    options.causal = false, options.dilation = {1};
    EXPECT_EQ(seen_by(0, options, {8}), "xxx.....");
    options.window = {2, 3}, options.causal_axes = {true, false};
    EXPECT_EQ(seen_by(3, options, {3, 4}), ".xxx........");
    EXPECT_EQ(seen_by(8, options, {3, 4}), "....xxx.xxx.");
  }
}

TEST_P(NeighborhoodLayer, CutsOnlyTheDefaultWindow) {
  EXPECT_EQ(std::ranges::count(seen_by(70, {}, {80}), 'x'), 64);
  EXPECT_EQ(std::ranges::count(seen_by(0, {.causal = false, .bias = BiasKind::relative}, {20}), 'x'), 20);
  EXPECT_EQ(std::ranges::count(seen_by(0, {.causal = false, .dilation = {1, 1, 2}}, {2, 9, 7}), 'x'),
            2 * 7 * 3);
  const auto refused = [](const AttentionOptions& options, const std::vector<std::string>& words) {
    return is_refused([&] { Built(options, {4, 9}); }, words);
  };
  EXPECT_TRUE(refused({.causal = false, .window = {7}}, {"window 7", "length 4"}));
  EXPECT_TRUE(refused({.window = {3}, .stride = {2}}, {"stride", "causal"}));
  EXPECT_TRUE(refused({.bias = BiasKind::alibi}, {"none or relative"}));
  EXPECT_TRUE(refused({.dilation = {1, 2, 3}}, {"dilation", "[4, 9]"}));
}

TEST_P(NeighborhoodLayer, StartsAsFlashWithAlibiAndSharesItsSoftmaxWithMemory) {
  for (const bool causal : {true, false}) {
    for (const int64_t memory : {2, kMostMemoryKeys + 1}) {
      OwnOptions capped;
      if (causal) capped.get<SoftmaxOptions>().softcap = 0.05;
      const Built flash({.causal = causal, .bias = BiasKind::alibi, .memory = memory, .own = capped}, {12},
                        "flash");
      const Built own({.causal = causal, .bias = BiasKind::relative, .memory = memory, .own = capped}, {12});
      EXPECT_TRUE(is_close(own.layer->attend(random_heads(12), {}).value,
                           values_of(flash.layer->attend(random_heads(12), {}).value)));
    }
  }
}

TEST_P(NeighborhoodLayer, ASoftcapSinksAndMemoryKeysHaveGradients) {
  const auto function = [&](const Inputs& x) {
    return neighborhood_attention(
               {x[0], x[1], x[1]}, {3, 4}, {.neighborhood = {{2, 3}}, .softcap = 1.5F},
               {.relative_bias = x[2], .sinks = x[3], .memory_keys = x[4], .memory_values = x[5]})
        .out;
  };
  EXPECT_TRUE(has_right_gradients(
      function, {{1, 2, 12, 2}, {1, 1, 12, 2}, {2, 3, 5}, {2}, {1, 3, 2}, {1, 3, 2}}, device()));
}

TEST_P(NeighborhoodLayer, ThePairEqualsTheFusedOpAndBothHaveGradients) {
  const Shape grid = {3, 4};
  const Neighborhood window = {{2, 3}, {1}, {1, 2}, {true, false}};
  const auto fused = [&](const Inputs& x) {
    const Attended result =
        neighborhood_attention({x[0], x[1], x[2]}, grid, {.neighborhood = window}, {{}, x[3], true});
    return cat({result.out, reshape(result.lse, {1, 2, 12, 1})}, 3);
  };
  const auto unfused = [&](const Inputs& x) {
    const Var scores = neighborhood_qk(x[0], x[1], grid, window, x[3]);
    return cat({neighborhood_av(softmax(scores), x[2], grid, window), log_sum_exp(scores)}, 3);
  };
  const std::vector<Shape> shapes = {{1, 2, 12, 2}, {1, 1, 12, 2}, {1, 1, 12, 3}, {2, 3, 5}};
  Inputs inputs;
  for (const Shape& shape : shapes)
    inputs.emplace_back(random_tensor(shape, DType::f32, device(), inputs.size()));
  EXPECT_TRUE(is_close(unfused(inputs).value, values_of(fused(inputs).value)));
  EXPECT_TRUE(has_right_gradients(fused, shapes, device()));
  EXPECT_TRUE(has_right_gradients(unfused, shapes, device()));
}

}  // namespace
}  // namespace heed::test
