// The layers `flash`, `full`, `lightning` and `delta`: window, bias, memory, decay, convolution and
// documents.
#include "kernels/adamw.h"
#include "layers/attention/tables.h"
#include "layers/ops/general.h"
#include "layers/ops/lightning.h"
#include "layers/transformer.h"
#include "support/gradients.h"

namespace heed::test {
namespace {

constexpr int64_t kLength = 7;
constexpr std::array kBiases = {BiasKind::none, BiasKind::alibi, BiasKind::relative, BiasKind::t5,
                                BiasKind::learned};

TransformerOptions one_layer(const AttentionOptions& attention) {
  return {.layers = 1,
          .width = 12,
          .heads = 6,
          .kv_heads = 3,
          .positions = PositionKind::none,
          .attention = {attention}};
}

class AttentionLayer : public OnEachDevice {
 protected:
  // Marks each input token whose change moves the output at `query`.
  static std::string seen_by(int64_t query, const AttentionOptions& options, const Pass& pass = {}) {
    Parameters parameters;
    const Transformer body(parameters, one_layer(options), {kLength});
    parameters.allocate(device(), DType::f32, 0);
    std::string seen;
    for (int64_t key = 0; key < kLength; ++key) {
      const Tensor x = random_tensor({1, kLength, 12}, DType::f32, device(), 1, 0.02F);
      const Values before = values_of(body(x, pass).value.select(1, query));
      copy(x.select(1, key), random_tensor({12}, DType::f32, device(), 2));
      seen += values_of(body(x, pass).value.select(1, query)) == before ? '.' : 'x';
    }
    return seen;
  }

  static Heads random_heads(int64_t length) {
    return split_heads(random_tensor({2, length, 12, 2}, DType::f32, device(), 1), 3);
  }

  static Values fresh_output(const AttentionOptions& options, int64_t length) {
    Parameters parameters;
    const auto layer = make_attention({parameters, "layer", one_layer(options), options, {20}});
    parameters.allocate(device(), DType::f32, 0);
    return values_of(layer->attend(random_heads(length), {}).value);
  }
};
HEED_ON_EACH_DEVICE(AttentionLayer);

TEST_P(AttentionLayer, SeesOnlyItsWindowItsPastAndItsDocument) {
  const Pass packed = {.documents = Tensor::from<int32_t>({0, 0, 1, 1, 1, 1, 2}, {1, kLength}, device())};
  for (const char* kind : {"flash", "full"}) {
    for (const BiasKind bias : kBiases) {
      AttentionOptions options = {.kind = kind, .bias = bias, .memory = static_cast<int64_t>(bias) % 2};
      EXPECT_EQ(seen_by(4, options), "xxxxx..");
      EXPECT_EQ(seen_by(4, options, packed), "..xxx..");
      options.window = {2};
      EXPECT_EQ(seen_by(4, options), "...xx..");
      options.causal = false, options.window = {4};
      EXPECT_EQ(seen_by(3, options), ".xxxx..");
      EXPECT_EQ(seen_by(5, options, packed), "...xxx.");
      options.window = {3};
      EXPECT_EQ(seen_by(0, options), "xx.....");
    }
  }
}

TEST_P(AttentionLayer, AConvolutionReachesBackWithinTheDocument) {
  const Pass packed = {.documents = Tensor::from<int32_t>({0, 0, 1, 1, 1, 1, 2}, {1, kLength}, device())};
  for (const char* kind : {"flash", "full", "neighborhood"}) {
    const AttentionOptions options = {.kind = kind, .window = {1}, .convolution = 4};
    EXPECT_EQ(seen_by(4, options), ".xxxx..") << kind;
    EXPECT_EQ(seen_by(4, options, packed), "..xxx..") << kind;
  }
}

TEST_P(AttentionLayer, LinearKindsSeeOnlyTheirPastAndTheirDocument) {
  const Pass packed = {.documents = Tensor::from<int32_t>({0, 0, 1, 1, 1, 1, 2}, {1, kLength}, device())};
  std::vector<AttentionOptions> kinds = {{.kind = "delta"}};
  for (const DecayKind decay : {DecayKind::alibi, DecayKind::none, DecayKind::learned, DecayKind::gated})
    kinds.push_back({.kind = "lightning", .decay = decay});
  for (AttentionOptions& options : kinds) {
    EXPECT_EQ(seen_by(4, options), "xxxxx..");
    EXPECT_EQ(seen_by(4, options, packed), "..xxx..");
    options.causal = false;
    EXPECT_EQ(seen_by(4, options), "xxxxxxx");
    EXPECT_EQ(seen_by(4, options, packed), "..xxxx.");
  }
}

// In self-attention and in cross-attention.
TEST_P(AttentionLayer, WithQkNormTheSizeOfQueriesAndKeysDoesNotMatter) {
  const auto output = [](const AttentionOptions& options, bool qk_norm, float factor) {
    TransformerOptions model = one_layer(options);
    model.given_head_size = 4, model.positions = PositionKind::rotary, model.qk_norm = qk_norm;
    model.norm_epsilon = 1e-12;
    Parameters parameters;
    const Transformer body(parameters, model, {kLength}, "", /*crosses=*/true);
    parameters.allocate(device(), DType::f32, 0);
    for (const auto& [name, weight] : parameters.weights()) {
      const bool is_cross = name.ends_with("cross.q.weight") || name.ends_with("cross.k.weight");
      if (!is_cross && !name.ends_with("qkv.weight")) continue;
      const Tensor rows =
          is_cross ? weight : weight.slice(0, 0, (model.heads + model.kv_heads) * model.head_size());
      copy(rows, affine(rows, factor));
    }
    const Tensor x = random_tensor({2, kLength, 12}, DType::f32, device(), 1);
    return values_of(body(x, {}, random_tensor({2, 5, 12}, DType::f32, device(), 2)).value);
  };
  for (const char* kind : {"flash", "full", "neighborhood"}) {
    EXPECT_TRUE(is_close(output({.kind = kind}, true, 8), output({.kind = kind}, true, 1), 1e-5)) << kind;
    EXPECT_FALSE(is_close(output({.kind = kind}, false, 8), output({.kind = kind}, false, 1), 1e-2)) << kind;
  }
}

TEST_P(AttentionLayer, LearnedDecayStartsAsAlibi) {
  const Values alibi = fresh_output({.kind = "lightning"}, 20);
  EXPECT_TRUE(is_close(fresh_output({.kind = "lightning", .decay = DecayKind::learned}, 20), alibi, 1e-5));
  EXPECT_FALSE(is_close(fresh_output({.kind = "lightning", .decay = DecayKind::none}, 20), alibi, 1e-2));
}

TEST_P(AttentionLayer, LightningDropsAKeysWeightsInTrainingAlone) {
  const AttentionOptions options = {.kind = "lightning"};
  TransformerOptions model = one_layer(options);
  model.dropout = 0.5;
  Parameters parameters;
  const auto layer = make_attention({parameters, "layer", model, options, {20}});
  parameters.allocate(device(), DType::f32, 0);
  const Values whole = fresh_output(options, 1);
  EXPECT_EQ(values_of(layer->attend(random_heads(1), {}).value), whole);

  const Pass training = {.random_state = Tensor::from<int64_t>({1, 2, 0}, {3}, device()), .examples = 2};
  const Values dropped = values_of(layer->attend(random_heads(1), training).value);
  Values expected = whole;
  // With one token, each key head's output is dropped or doubled: two query heads of two features.
  for (size_t i = 0; i < whole.size(); ++i) expected[i] *= dropped[i / 4 * 4] == 0 ? 0 : 2;
  EXPECT_TRUE(is_close(dropped, expected, 1e-5));
  EXPECT_TRUE(std::ranges::count(dropped, 0) > 0 && std::ranges::count(dropped, 0) < std::ssize(dropped));
}

TEST_P(AttentionLayer, LightningsStateAndSlopesHaveGradients) {
  for (const bool only_state : {false, true}) {
    const auto function = [&](const Inputs& x) {
      const auto [out, state] =
          lightning_attention({x[0], x[0], x[0]}, {.scale = 0.5F}, {abs(x[1]), x[2], true});
      return only_state ? state : cat({out, state}, 2);
    };
    EXPECT_TRUE(has_right_gradients(function, {{1, 2, 3, 2}, {2}, {1, 2, 2, 2}}, device()));
  }
}

TEST_P(AttentionLayer, MemoryJoinsTheSoftmaxWithNoMaskOrBias) {
  const AttentionOptions options = {.scale = 1, .window = {2}, .bias = BiasKind::alibi, .memory = 2};
  Parameters parameters;
  const auto layer = make_attention({parameters, "layer", one_layer(options), options, {3}});
  parameters.allocate(device(), DType::f32, 0);
  copy(parameters.master(), random_tensor(parameters.master().shape(), DType::f32, device(), 2));
  const NamedTensors weights = parameters.views(parameters.master());
  const auto after = [&](const char* memory, const Var& x) {
    return cat({weights.at(memory).expand({2, 3, 2, 2}), x}, 2);
  };

  const Heads heads = random_heads(3);
  const Tensor mask = Tensor::from<uint8_t>({1, 1, 1, 0, 0, 1, 1, 1, 1, 0, 1, 1, 0, 0, 1}, {3, 5}, device());
  const Tensor distances =
      Tensor::from<float>({0, 0, 0, 1, 2, 0, 0, 1, 0, 1, 0, 0, 2, 1, 0}, {3, 5}, device());
  const Tensor bias =
      affine(map(MapOp::multiply, distances, Tensor::from(alibi_slopes(6), {6, 1, 1}, device())), -1);
  const Attended expected =
      full_attention({heads.q, after("layer.memory_keys", heads.k), after("layer.memory_values", heads.v)},
                     {.bias = bias, .mask = mask});
  EXPECT_TRUE(is_close(
      layer->attend(heads, {.documents = Tensor::from<int32_t>({0, 0, 1, 0, 0, 1}, {2, 3}, device())}).value,
      values_of(expected.out.value)));
}

// The larger memory gets a call of its own.
TEST_P(AttentionLayer, SoftcapAndSinksGoWithAnyMemory) {
  for (const char* kind : {"flash", "full"}) {
    for (const int64_t memory : {1, kMostMemoryKeys + 1}) {
      AttentionOptions options = {.kind = kind, .causal = false, .scale = 1, .memory = memory};
      options.own.get<SoftmaxOptions>() = {.softcap = 0.75, .sinks = true};
      Parameters parameters;
      const auto layer = make_attention({parameters, "layer", one_layer(options), options, {3}});
      parameters.allocate(device(), DType::f32, 0);
      copy(parameters.master(), random_tensor(parameters.master().shape(), DType::f32, device(), 2));
      const NamedTensors weights = parameters.views(parameters.master());
      const auto after = [&](const char* name, const Var& x) {
        return cat({weights.at(name).expand({2, 3, memory, 2}), x}, 2);
      };
      const Heads heads = random_heads(3);
      const Attended expected = full_attention(
          {heads.q, after("layer.memory_keys", heads.k), after("layer.memory_values", heads.v)},
          {.softcap = 0.75F, .sinks = weights.at("layer.sinks")});
      EXPECT_TRUE(is_close(layer->attend(heads, {}).value, values_of(expected.out.value))) << kind << memory;
    }
  }
}

TEST_P(AttentionLayer, TablesStartAsAlibi) {
  for (const bool causal : {true, false}) {
    for (const auto& [bias, length] : {std::pair{BiasKind::relative, 129},
                                       {BiasKind::t5, causal ? 17 : 9},
                                       {BiasKind::learned, 20},
                                       {BiasKind::learned, 5}}) {
      const Values alibi = fresh_output({.causal = causal, .bias = BiasKind::alibi}, length);
      EXPECT_TRUE(is_close(fresh_output({.causal = causal, .bias = bias}, length), alibi, 1e-5));
      EXPECT_FALSE(is_close(fresh_output({.causal = causal}, length), alibi, 1e-2));
    }
  }
  EXPECT_TRUE(is_refused([] { fresh_output({.bias = BiasKind::learned}, 21); }, {"20", "21"}));
}

TEST(PositionBias, TakesNoWeightDecay) {
  const AttentionOptions options = {.bias = BiasKind::relative};
  Parameters parameters;
  const PositionBias bias({parameters, "layer", one_layer(options), options, {3}});
  parameters.allocate(Device::cpu, DType::f32, 0);
  EXPECT_EQ(values_of(parameters.decay_flags()), Values(ceil_div(parameters.count(), kDecayGroup), 0));
}

TEST(PositionBias, HasAlibisSlopesForAnyHeadCount) {
  EXPECT_EQ(alibi_slopes(1), std::vector{0x1p-8F});
  EXPECT_EQ(alibi_slopes(6), (std::vector{0x1p-2F, 0x1p-4F, 0x1p-6F, 0x1p-8F, 0x1p-1F, 0x1p-3F}));
  EXPECT_FLOAT_EQ(alibi_slopes(12)[9], std::pow(2.0F, -1.5F));
}

TEST(PositionBias, HasT5sBuckets) {
  const auto buckets = [](bool causal) {
    std::vector<int32_t> all;
    for (const int distance : {-500, -128, -64, -32, -17, -16, -8, -1, 0, 1, 11, 12, 128})
      all.push_back(t5_bucket(distance, causal));
    return all;
  };
  EXPECT_EQ(buckets(true), (std::vector{31, 31, 26, 21, 16, 16, 8, 1, 0, 0, 0, 0, 0}));
  EXPECT_EQ(buckets(false), (std::vector{15, 15, 14, 12, 10, 10, 8, 1, 0, 17, 24, 25, 31}));
}

}  // namespace
}  // namespace heed::test
