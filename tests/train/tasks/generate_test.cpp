#include "train/tasks/language/language.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>

#include "kernels/generate.h"
#include "layers/attention/tables.h"
#include "support/devices.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

Config predicting(const PredictOptions& options) {
  Config config;
  config.own.get<PredictOptions>() = options;
  return config;
}

std::string generated(const Config& config, const Vocabulary& vocabulary, const NextLogits& model,
                      const std::string& prompt) {
  std::ostringstream out;
  generate(config, vocabulary, model, prompt, out);
  return out.str();
}

TEST(Generate, SpellsIds) {
  const NextLogits sums = [](std::span<const int32_t> window) {
    std::vector<float> logits(100);
    logits.at(window.end()[-2] + window.back()) = 1;
    return logits;
  };
  const Config config = predicting({.tokens = 3, .temperature = 0});
  EXPECT_EQ(generated(config, {Vocabulary::Kind::ids, 100}, sums, "9,1,2"), "9 1 2 3 5 8\n");
}

TEST(Generate, WritesValidTextWithNoControlSequence) {
  const std::string script = "é\x1b[2J\xff\r\n😀\xc2\x9b\r\xe2\x82";
  size_t written = 0;
  const NextLogits recites = [&](std::span<const int32_t> window) {
    EXPECT_EQ(window.front(), '\n');
    std::vector<float> logits(256);
    logits[static_cast<uint8_t>(script[written++])] = 1;
    return logits;
  };
  const Config config = predicting({.tokens = std::ssize(script), .temperature = 0});
  EXPECT_EQ(generated(config, {}, recites, ""), "é\\x1b[2J\\xff\n😀\\xc2\\x9b\\x0d\\xe2\\x82\n");
}

TEST(Generate, DrawsByTemperatureAndSeed) {
  const Vocabulary letters = {Vocabulary::Kind::chars, 2, U"ab"};
  const NextLogits model = [](auto) { return std::vector{0.0F, std::log(2.0F)}; };
  Config config = predicting({.tokens = 5000, .temperature = 0.5});
  const std::string text = generated(config, letters, model, "");
  EXPECT_NEAR(std::ranges::count(text, 'a'), 1000, 110);
  EXPECT_EQ(generated(config, letters, model, ""), text);
  config.run.seed = 1;
  EXPECT_NE(generated(config, letters, model, ""), text);
  EXPECT_THROW(generated(
                   config, letters,
                   [](auto) {
                     return std::vector{0.0F, NAN};
                   },
                   ""),
               Error);
}

TEST(Generate, TopKAndTopPLeaveOnlyTheLikeliest) {
  const Vocabulary letters = {Vocabulary::Kind::chars, 4, U"abcd"};
  const NextLogits model = [](auto) {
    return std::vector{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  };
  const auto drawn = [&](int64_t top_k, double top_p) {
    const Config config = predicting({.tokens = 2000, .temperature = 1, .top_k = top_k, .top_p = top_p});
    return generated(config, letters, model, "");
  };
  for (const auto& [top_k, top_p, kept] : {std::tuple{9, 1.0, "abcd"},
                                           {3, 1.0, "bcd"},
                                           {1, 1.0, "b"},
                                           {0, 0.69, "bd"},
                                           {0, 0.71, "bcd"},
                                           {0, 1e-9, "b"},
                                           {3, 0.71, "bd"}}) {
    const std::string text = drawn(top_k, top_p);
    const std::set<char> seen(text.begin(), text.end() - 1);
    EXPECT_EQ(std::string(seen.begin(), seen.end()), kept) << top_k << " " << top_p;
  }
  EXPECT_NEAR(std::ranges::count(drawn(2, 1), 'b'), 2000 * 4 / 7.0, 90);
}

// A kind of a user's, which knows nothing of a cache.
struct Uncached : Attention {
  Var attend(const Heads& heads, const Pass& pass) const override {
    return flash_attention(heads, {.documents = pass.documents, .causal = true}).out;
  }
};

struct Reader {
  static constexpr int64_t kContext = 12;

  Reader(const std::vector<AttentionOptions>& attention, PositionKind positions, Device device)
      : config{.model = {.layers = 2,
                         .width = 16,
                         .kv_heads = 2,
                         .mlp_width = 16,
                         .positions = positions,
                         .attention = attention,
                         .given_head_size = 8,
                         .rotary = {100, 4, 10, 50}}},
        model(parameters, config.model, 9, kContext) {
    config.own.get<TextOptions>().context = kContext;
    parameters.allocate(device, DType::f32, 0);
    // Tables start as ALiBi, which would hide a wrong offset into a learned one.
    launch(Generate{parameters.master(), Normal{1, 2, 0, 0.4F}});
  }

  Config config;
  Parameters parameters;
  LanguageModel model;
};

using Caching = OnEachDevice;
HEED_ON_EACH_DEVICE(Caching);

TEST_P(Caching, ChangesNoLogit) {
  if (std::ranges::count(attention_kinds(), "uncached", &AttentionKind::name) == 0)
    register_attention({"uncached", {}, [](const AttentionSetup&) { return std::make_unique<Uncached>(); }});
  std::vector<std::vector<AttentionOptions>> stacks = {
      {{.kind = "lightning"}},
      {{.kind = "lightning", .decay = DecayKind::learned}, {}},
      {{.kind = "lightning"}, {.window = {1}}},
      {{.kind = "delta"}, {.convolution = 3}},
      {{.kind = "lightning", .decay = DecayKind::gated, .convolution = 1}},
      {{.kind = "uncached"}, {}},
      {{.kind = "neighborhood"}, {.kind = "neighborhood", .bias = BiasKind::relative}},
      {{.kind = "neighborhood", .window = {3}, .memory = 2, .dilation = {2}}, {.kind = "lightning"}},
      {{.kind = "neighborhood", .window = {4}, .bias = BiasKind::relative, .dilation = {3}}},
  };
  for (const BiasKind bias :
       {BiasKind::none, BiasKind::alibi, BiasKind::relative, BiasKind::t5, BiasKind::learned}) {
    stacks.push_back({{.bias = bias}, {.kind = "full", .bias = bias, .memory = 2}});
    stacks.push_back(
        {{.window = {3}, .bias = bias, .memory = 1}, {.kind = "full", .window = {6}, .bias = bias}});
  }
  const auto capped = [](AttentionOptions options) {
    options.own.get<SoftmaxOptions>() = {.softcap = 0.01, .sinks = true};
    return options;
  };
  stacks.push_back({capped({.memory = 2}), capped({.kind = "full", .window = {5}})});
  stacks.push_back({capped({.kind = "neighborhood", .window = {3}, .memory = 2, .dilation = {2}})});
  const std::vector<int32_t> text = {1, 0, 3, 4, 5, 6, 7, 8, 2, 2, 1, 3, 5, 7, 0, 0, 4, 6, 8, 1, 0, 3, 2, 5};
  for (size_t i = 0; i < stacks.size(); ++i) {
    for (const PositionKind positions : {PositionKind::rotary, PositionKind::learned}) {
      for (const std::optional<int32_t> separator : {std::optional<int32_t>(), {0}}) {
        Reader subject(stacks[i], positions, device());
        ASSERT_EQ(subject.model.carried_tokens().has_value(), stacks[i][0].kind != "uncached");
        const NextLogits cached = reader_of(subject.model, device(), subject.config, separator);
        subject.config.own.get<PredictOptions>().cache = false;
        const NextLogits uncached = reader_of(subject.model, device(), subject.config, separator);
        for (const int64_t end : {4, 5, 6, 9, 10, 12, 13, 14, 15, 16, 17, 18, 22, 23, 24}) {
          const std::vector<float> got = cached(std::span(text).first(end)),
                                   expected = uncached(std::span(text).first(end));
          ASSERT_TRUE(is_close({got.begin(), got.end()}, {expected.begin(), expected.end()}, 1e-4))
              << "stack " << i << " at " << end;
        }
      }
    }
  }
}

TEST(Generate, TheWindowMovesByAQuarterUnlessEveryLayerIsBounded) {
  std::vector<int32_t> text(40);
  for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<int32_t>(i * i % 7);
  for (const auto& [kind, length, start] : {std::tuple{"flash", 12, 0},
                                            {"flash", 13, 3},
                                            {"flash", 15, 3},
                                            {"flash", 16, 6},
                                            {"lightning", 40, 0},
                                            {"delta", 40, 0}}) {
    const Reader subject({{.kind = kind, .decay = DecayKind::none}}, PositionKind::rotary, Device::cpu);
    const std::vector<float> logits =
        reader_of(subject.model, Device::cpu, subject.config, {})(std::span(text).first(length));
    const Tensor seen = Tensor::from(text, {1, 40}).slice(1, start, length);
    EXPECT_TRUE(is_close({logits.begin(), logits.end()}, values_of(subject.model.next_logits(seen)), 1e-4))
        << length;
  }
}

TEST(Generate, AWindowBoundsTheCache) {
  const Reader subject({{.window = {5}}}, PositionKind::rotary, Device::cpu);
  Carried carried;
  for (int i = 0; i < 100; ++i) subject.model.next_logits(Tensor::from<int32_t>({1}, {1, 1}), {}, &carried);
  EXPECT_EQ(carried.caches.at("blocks.1.attention").keys.size(2), 16);
}

}  // namespace
}  // namespace heed::test
