#include "layers/models/language_model.h"

#include "layers/attention/tables.h"
#include "reference/rows.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

constexpr int64_t kVocabulary = 11;
constexpr int64_t kLength = 19, kLongLength = 75;

struct Outcome {
  double loss;
  Values gradients;
};

struct Subject {
  Parameters parameters;
  LanguageModel model;
  Device device;

  Subject(const TransformerOptions& options, Device where, DType dtype = DType::f32,
          const std::function<bool(const Parameter&)>& is_frozen = {}, int64_t context = kLength)
      : model(parameters, options, kVocabulary, context), device(where) {
    if (is_frozen) parameters.freeze(is_frozen);
    parameters.allocate(device, dtype, 0);
    // Away from the start, where biases are 0 and attention is uniform, which would hide faults.
    const Tensor& master = parameters.master();
    copy(master, map(MapOp::add, master, random_tensor(master.shape(), DType::f32, device, 1, 0.15F)));
    parameters.refresh_working_copy();
    parameters.allocate_gradients();
  }

  // Adapters are then added to their weights without rounding.
  void round_to_eighths() {
    const Tensor& master = parameters.master();
    std::vector<float> weights;
    for (const double weight : values_of(master))
      weights.push_back(static_cast<float>(std::round(8 * weight) / 8));
    copy(master, Tensor::from(weights, master.shape(), device));
    parameters.refresh_working_copy();
  }

  Score score() const {
    std::mt19937 random(5);
    std::vector<int32_t> tokens(4 * kLength);
    for (int32_t& token : tokens) token = static_cast<int32_t>(random() % kVocabulary);
    tokens.back() = -1;
    const Tensor both = Tensor::from(tokens, {2, 2, kLength}, device);
    return model.score({both.select(0, 0), both.select(0, 1)},
                       {Tensor::from<int64_t>({1, 2, 0}, {3}, device), 2});
  }

  Outcome train() const {
    Tape tape;
    const Score result = score();
    EXPECT_EQ(values_of(result.count), Values{2 * kLength - 1});
    tape.backward(result.loss, full({}, 1, DType::f32, device));
    return {values_of(result.loss.value)[0], values_of(parameters.gradients())};
  }
};

// Between them they set every option both ways.
std::vector<TransformerOptions> variants() {
  const TransformerOptions gpt = {.layers = 2, .width = 32, .heads = 2, .kv_heads = 2, .mlp_width = 48};
  std::vector<TransformerOptions> all(4, gpt);
  all[1].heads = 4, all[1].norm = NormKind::rms, all[1].activation = ActivationKind::swiglu;
  all[1].positions = PositionKind::rotary, all[1].linear_bias = false, all[1].tie_embeddings = false;
  all[2].width = 15, all[2].heads = 3, all[2].kv_heads = 1, all[2].mlp_width = 7,
  all[2].positions = PositionKind::sinusoidal;
  all[2].dropout = all[2].attention[0].dropout = 0.25;
  all[3].activation = ActivationKind::relu, all[3].positions = PositionKind::none,
  all[3].attention[0].scale = 0.5;
  for (const BiasKind bias : {BiasKind::alibi, BiasKind::relative, BiasKind::t5, BiasKind::learned}) {
    all.push_back(all[bias == BiasKind::alibi || bias == BiasKind::t5 ? 2 : 1]);
    all.back().attention[0].bias = bias;
  }
  all[4].attention[0].memory = 3, all[4].attention[0].window = {4}, all[5].attention[0].memory = 1;
  for (const int i : {1, 2}) {
    all.push_back(all[i]);
    all.back().attention = {{},
                            {.kind = "lightning", .decay = i == 1 ? DecayKind::learned : DecayKind::alibi}};
  }
  for (const int i : {1, 2}) {
    all.push_back(all[i]);
    all.back().qk_norm = i == 2;
    // delta's first output is a multiple of q·k, so with a small epsilon its norm is nearly that one's sign.
    all.back().norm_epsilon = 0.01;
    if (i == 1) all.back().lora = 2, all.back().lora_alpha = 3;
    all.back().attention = {{.kind = "delta"},
                            {.kind = "lightning", .decay = DecayKind::gated, .convolution = i == 1 ? 3 : 0}};
  }
  all[3].attention[0].convolution = 2;
  all[5].attention[0].rotary = 0.5, all[7].attention[0].own.get<SoftmaxOptions>().gate = true;
  for (const int i : {1, 2}) {  // the modern block, with and without RoPE
    TransformerOptions modern = all[i];
    modern.qk_norm = modern.embedding_norm = true;
    modern.activation = ActivationKind::relu2, modern.logit_cap = 2;
    all.push_back(modern);
  }
  return all;
}

using Language = OnEachDevice;
HEED_ON_EACH_DEVICE(Language);

TEST_P(Language, EachParametersGradientPredictsTheChangeOfTheLoss) {
  for (const TransformerOptions& options : variants()) {
    if (options.activation == ActivationKind::relu) continue;  // A difference may straddle its corner.
    const Subject subject(options, device());
    subject.train();
    const NamedTensors gradients = subject.parameters.views(subject.parameters.gradients());
    for (const auto& [name, weights] : subject.parameters.views(subject.parameters.master())) {
      const Values gradient = values_of(gradients.at(name));
      const double norm = std::sqrt(reference::dot(gradient, gradient));
      const Tensor start = map(MapOp::copy, weights);
      const auto loss_at = [&, &name = name, &weights = weights](double distance) {
        copy(weights,
             map(MapOp::add, start, affine(gradients.at(name), static_cast<float>(distance / norm))));
        return values_of(subject.score().loss.value)[0];
      };
      EXPECT_NEAR((loss_at(0.005) - loss_at(-0.005)) / 0.01, norm, 0.005 + 0.005 * norm) << name;
      copy(weights, start);
    }
  }
}

TEST_P(Language, FreezingParametersChangesNoOtherGradient) {
  for (const TransformerOptions& options : variants()) {
    const Subject whole(options, device());
    const double loss = whole.train().loss;
    const NamedTensors weights = whole.parameters.weights(),
                       gradients = whole.parameters.views(whole.parameters.gradients());
    for (const Role role : {Role::matrix, Role::embedding, Role::vector}) {
      const Subject part(options, device(), DType::f32,
                         [&](const Parameter& parameter) { return parameter.role == role; });
      for (const auto& [name, weight] : part.parameters.weights()) copy(weight, weights.at(name));
      EXPECT_NEAR(part.train().loss, loss, 1e-5 * loss);
      const NamedTensors left = part.parameters.views(part.parameters.gradients());
      for (const Parameter& parameter : part.parameters.all()) {
        ASSERT_EQ(left.contains(parameter.name), parameter.role != role) << parameter.name;
        if (parameter.role == role) continue;
        EXPECT_TRUE(is_close(left.at(parameter.name), values_of(gradients.at(parameter.name))))
            << parameter.name;
      }
    }
  }
}

TEST(LanguageModel, DeclaresEachParametersRole) {
  Parameters parameters;
  const LanguageModel model(
      parameters, {.layers = 1, .tie_embeddings = false, .attention = {{.bias = BiasKind::t5, .memory = 1}}},
      9, 9);
  std::map<Role, std::string> names;
  for (const Parameter& parameter : parameters.all()) names[parameter.role] += parameter.name + ' ';
  EXPECT_EQ(names[Role::matrix],
            "blocks.0.attention.qkv.weight blocks.0.attention.out.weight blocks.0.mlp.up.weight "
            "blocks.0.mlp.down.weight ");
  EXPECT_EQ(names[Role::embedding],
            "tokens positions blocks.0.attention.memory_keys blocks.0.attention.memory_values ");
  EXPECT_EQ(names[Role::output], "head ");
  EXPECT_NE(names[Role::vector].find("t5_bias"), std::string::npos);
}

TEST_P(Language, FullAttentionAndTheCpuAgreeWithFlash) {
  for (TransformerOptions options : variants()) {
    const Outcome flash = Subject(options, device()).train();
    if (options.attention[0].kind == "flash") options.attention[0].kind = "full";
    for (const Device other : {device(), Device::cpu}) {
      const Outcome full = Subject(options, other).train();
      EXPECT_NEAR(full.loss, flash.loss, 1e-3);
      EXPECT_TRUE(is_close(full.gradients, flash.gradients, 1e-4));
    }
  }
}

TEST_P(Language, RecomputingChangesNoBit) {
  numerics().deterministic = true;
  for (const DType dtype : float_dtypes(device())) {
    for (TransformerOptions options : variants()) {
      const Outcome kept = Subject(options, device(), dtype).train();
      options.recompute = true;
      const Outcome recomputed = Subject(options, device(), dtype).train();
      EXPECT_EQ(recomputed.loss, kept.loss);
      EXPECT_EQ(recomputed.gradients, kept.gradients);
    }
  }
  numerics().deterministic = false;
}

// Three examples of 75 tokens, which start at the fifth of their batch: the pieces straddle them, and the
// last one is short.
Outcome train_in_pieces(const Subject& subject, int64_t pieces) {
  std::mt19937 random(7);
  std::vector<int32_t> tokens(6 * kLongLength);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random() % kVocabulary);
  const Tensor both = Tensor::from(tokens, {2, 3, kLongLength}, subject.device);
  Tape tape;
  const Score result =
      subject.model.score({both.select(0, 0), both.select(0, 1)},
                          {.random_state = Tensor::from<int64_t>({1, 2, 4}, {3}, subject.device),
                           .examples = 3,

                           .pieces = pieces});
  tape.backward(result.loss, full({}, 1, DType::f32, subject.device));
  return {values_of(result.loss.value)[0], values_of(subject.parameters.gradients())};
}

TEST_P(Language, PiecesChangeOnlyRounding) {
  for (const DType dtype : float_dtypes(device())) {
    const double tolerance = dtype == DType::f32 ? 1e-5 : rounding_tolerance(dtype);
    for (TransformerOptions options : variants()) {
      options.dropout = 0.25;
      const auto is_frozen = [&](const Parameter& one) { return options.lora && !is_adapter(one.name); };
      const Outcome whole = train_in_pieces(Subject(options, device(), dtype, is_frozen, kLongLength), 1);
      for (const int64_t pieces : {2, 64}) {
        const Outcome cut =
            train_in_pieces(Subject(options, device(), dtype, is_frozen, kLongLength), pieces);
        EXPECT_NEAR(cut.loss, whole.loss, tolerance * whole.loss);
        EXPECT_TRUE(is_close(cut.gradients, whole.gradients, 8 * tolerance)) << dtype << pieces;
      }
    }
  }
}

TEST_P(Language, HalfPrecisionFollowsFp32) {
  if (device() == Device::cpu) GTEST_SKIP() << "the CPU computes in fp32";
  for (const DType dtype : {DType::bf16, DType::f16}) {
    for (TransformerOptions options : variants()) {
      if (options.activation == ActivationKind::relu) continue;  // Rounding moves inputs across its corner.
      // Ill-conditioned: even in fp32, rounding only this model's weights moves it 1.7 times the bound.
      if (options.attention.back().decay == DecayKind::learned) continue;
      Subject of_rounded_weights(options, device());
      if (options.lora) of_rounded_weights.round_to_eighths();
      copy(of_rounded_weights.parameters.master(), cast(of_rounded_weights.parameters.master(), dtype));
      const Outcome exact = of_rounded_weights.train();
      for (const char* kind : {"flash", "full"}) {
        if (options.attention[0].kind != "delta") options.attention[0].kind = kind;
        Subject subject(options, device(), dtype);
        if (options.lora) subject.round_to_eighths();
        const Outcome rounded = subject.train();
        EXPECT_NEAR(rounded.loss, exact.loss, rounding_tolerance(dtype) * exact.loss);
        EXPECT_TRUE(is_close(rounded.gradients, exact.gradients, 8 * rounding_tolerance(dtype)))
            << dtype << kind;
      }
    }
  }
}

TEST_P(Language, APredictionIgnoresLaterTokens) {
  for (const TransformerOptions& options : variants()) {
    const Subject subject(options, device());
    const Tensor tokens = Tensor::from<int32_t>({3, 1, 4, 1, 5}, {1, 5}, device());
    const Tensor targets = Tensor::from<int32_t>({-1, -1, 9, -1, -1}, {1, 5}, device());
    const double loss = values_of(subject.model.score({tokens, targets}, {}).loss.value)[0];
    EXPECT_NEAR(-std::log(reference::softmax(values_of(subject.model.next_logits(tokens.slice(1, 0, 3))))[9]),
                loss, 1e-4);
  }
}

TEST_P(Language, GoesOnFromWhatItCarried) {
  const Tensor tokens = Tensor::from<int32_t>({3, 1, 4, 1, 5, 9, 2}, {1, 7}, device());
  for (TransformerOptions options : variants()) {
    Carried carried;
    options.attention.push_back({.kind = "lightning", .decay = DecayKind::none});
    options.layers = std::ssize(options.attention);
    const Subject subject(options, device());
    for (const int64_t end : {3, 4, 5, 7}) {
      const Tensor logits = subject.model.next_logits(tokens.slice(1, carried.position, end), {}, &carried);
      EXPECT_TRUE(
          is_close(values_of(logits), values_of(subject.model.next_logits(tokens.slice(1, 0, end))), 1e-4));
    }
  }
}

// Only differences of positions count, and an angle in fp32 would be off by hundredths there.
TEST_P(Language, RopeIsAsExactAfterMillionsOfTokens) {
  const Subject subject(variants()[1], device());
  const Tensor tokens = Tensor::from<int32_t>({3, 1, 4, 1, 5, 9, 2}, {1, 7}, device());
  Carried late = {.position = 4'000'003};
  EXPECT_TRUE(
      is_close(subject.model.next_logits(tokens, {}, &late), values_of(subject.model.next_logits(tokens))));
}

TEST_P(Language, ZeroInitZeroesWhatWritesToTheStreamAndAnUntiedHead) {
  for (const bool is_tied : {false, true}) {
    Parameters parameters;
    const LanguageModel model(parameters, {.layers = 1, .tie_embeddings = is_tied, .zero_init = true}, 9, 9);
    parameters.allocate(device(), DType::f32, 0);
    std::string zeros;
    for (const auto& [name, weight] : parameters.weights()) {
      if (weight.rank() == 2 && values_of(weight) == Values(weight.count(), 0)) zeros += name + ' ';
    }
    EXPECT_EQ(zeros,
              message("blocks.0.attention.out.weight blocks.0.mlp.down.weight ", is_tied ? "" : "head "));
  }
}

TEST(LanguageModel, HasGpt2sParameters) {
  Parameters parameters;
  const LanguageModel model(
      parameters, {.layers = 12, .width = 768, .heads = 12, .kv_heads = 12, .mlp_width = 3072}, 50257, 1024);
  EXPECT_EQ(parameters.count(), 124439808);
}

}  // namespace
}  // namespace heed::test
