#include <numeric>

#include "layers/attention/tables.h"
#include "layers/models/vision.h"
#include "support/gradients.h"

namespace heed::test {
namespace {

using Bytes = std::vector<uint8_t>;

class Vision : public OnEachDevice {
 protected:
  static TransformerOptions small(const AttentionOptions& attention) {
    return {.layers = 2, .width = 16, .heads = 2, .kv_heads = 2, .mlp_width = 16, .attention = {attention}};
  }

  // Away from the start, where attention is uniform, which would hide faults.
  static void allocate(Parameters& parameters, DType dtype = DType::f32) {
    parameters.allocate(device(), dtype, 0);
    const Tensor& master = parameters.master();
    copy(master, map(MapOp::add, master, random_tensor(master.shape(), DType::f32, device(), 1, 0.15F)));
    parameters.refresh_working_copy();
    parameters.allocate_gradients();
  }

  static Bytes noise(int64_t count) {
    std::mt19937 random(1);
    Bytes bytes(count);
    for (uint8_t& byte : bytes) byte = random();
    return bytes;
  }

  static Tensor floats(const std::vector<float>& values, const Shape& shape) {
    return Tensor::from(values, shape, device());
  }
  static Pass training(int64_t examples) {
    return {Tensor::from<int64_t>({1, 2, 0}, {3}, device()), examples};
  }

  // The loss, and then the gradients.
  static Values train(const Model& model, const Parameters& parameters, const std::vector<Tensor>& batch) {
    parameters.gradients().zero();
    Tape tape;
    const Score score = model.score(batch, training(batch[0].size(0)));
    tape.backward(score.loss, full({}, 1, DType::f32, device()));
    Values result = values_of(parameters.gradients());
    result.insert(result.begin(), values_of(score.loss.value)[0]);
    return result;
  }
};
HEED_ON_EACH_DEVICE(Vision);

TEST_P(Vision, PatchesOverlapArePaddedAndJoinAgain) {
  const Tensor row = floats({1, 2, 3, 4, 5}, {1, 5, 1});
  EXPECT_EQ(values_of(Patching{{5}, {3}, {2}, 1}.cut(row, DType::f32)), (Values{0, 1, 2, 2, 3, 4, 4, 5, 0}));
  EXPECT_EQ(values_of(Patching{{5}, {4}, {4}, 1, true}.cut(row, DType::f32)),
            (Values{0, 0, 0, 1, 2, 3, 4, 5}));
  const Tensor square = floats({1, 2, 3, 4, 5, 6, 7, 8}, {1, 2, 4, 1});
  EXPECT_EQ(values_of(Patching{{2, 4}, {2, 2}, {2, 2}, 1}.cut(square, DType::f32)),
            (Values{1, 2, 5, 6, 3, 4, 7, 8}));
  const Patching clip = {{5, 4, 6}, {2, 2, 3}, {2, 2, 3}, 3, true};
  const Tensor pixels = random_tensor({2, 5, 4, 6, 3}, DType::f32, device(), 1);
  EXPECT_EQ(values_of(clip.join(clip.cut(pixels, DType::f32)).value), values_of(pixels));
  const Patching overlapping = {{5}, {3}, {2}, 1}, wide = {{3, 6, 2}, {2, 4, 4}, {2, 2, 2}, 1, true};
  EXPECT_EQ(values_of(overlapping.join(overlapping.cut(row, DType::f32)).value), (Values{1, 4, 3, 8, 5}));
  EXPECT_TRUE(has_right_gradients([&](const Inputs& x) { return wide.join(x[0]); }, {{2, 6, 32}}, device()));
}

// Wang's formula, window by window, on one channel of images that span -1 to 1.
double ssim_of(const double* x, const double* y, int height, int width, int channels) {
  const int rows = std::min(height, 11), columns = std::min(width, 11);
  double total = 0;
  for (int top = 0; top + rows <= height; ++top) {
    for (int left = 0; left + columns <= width; ++left) {
      double w = 0, a = 0, b = 0, squares = 0, products = 0;
      for (int i = 0; i < rows * columns; ++i) {
        const int row = i / columns, column = i % columns,
                  at = ((top + row) * width + left + column) * channels;
        const double weight =
            std::exp(-std::pow(std::hypot(row - (rows - 1) / 2.0, column - (columns - 1) / 2.0), 2) / 4.5);
        const double p = (x[at] + 1) / 2, q = (y[at] + 1) / 2;
        w += weight, a += weight * p, b += weight * q, squares += weight * (p * p + q * q),
            products += weight * p * q;
      }
      a /= w, b /= w;
      total += (2 * a * b + 1e-4) / (a * a + b * b + 1e-4) * (2 * (products / w - a * b) + 9e-4) /
               (squares / w - a * a - b * b + 9e-4);
    }
  }
  return total / (height - rows + 1) / (width - columns + 1);
}

TEST_P(Vision, SsimHasItsValueAndItsGradient) {
  for (const auto& [height, width] : {std::pair(13, 12), {4, 14}}) {
    Parameters parameters;
    const Ssim ssim(parameters, height, width);
    parameters.add("z", {1}, {});
    allocate(parameters);
    const Shape shape = {1, height, width, 2};
    const Tensor x = random_tensor(shape, DType::f32, device(), 1, 0.3F);
    const Tensor y =
        map(MapOp::add, affine(x, 0.8F, 0.2F), random_tensor(shape, DType::f32, device(), 2, 0.1F));
    const Values a = values_of(x), b = values_of(y);
    EXPECT_TRUE(is_close(
        ssim(x, y).value,
        {(ssim_of(a.data(), b.data(), height, width, 2) + ssim_of(&a[1], &b[1], height, width, 2)) / 2}));
    EXPECT_EQ(values_of(ssim(x, x).value), Values{1});
    if (height > 11) continue;
    EXPECT_TRUE(has_right_gradients([&](const Inputs& in) { return ssim(in[0] * 0.3F, y) * 100; }, {shape},
                                    device()));
  }
}

TEST_P(Vision, SoftplusHasItsGradientAndNeverOverflows) {
  EXPECT_TRUE(is_close(softplus(floats({-200, 0, 1, 200}, {4})).value,
                       {0, std::log(2), std::log1p(std::exp(1)), 200}));
  EXPECT_TRUE(has_right_gradients([](const Inputs& x) { return softplus(x[0]); }, {{3}}, device()));
}

TEST_P(Vision, TheBiasOnAGridGoesByTheOffsetAndSparesTheClassToken) {
  constexpr int64_t kRows = 3, kColumns = 4, kTokens = kRows * kColumns + 1;
  for (const BiasKind kind :
       {BiasKind::none, BiasKind::alibi, BiasKind::relative, BiasKind::t5, BiasKind::learned}) {
    const bool causal = kind == BiasKind::alibi;
    TransformerOptions model = small({.causal = causal, .window = {2, 3}, .bias = kind});
    model.class_token = true;
    Parameters parameters;
    const GridBias bias({parameters, "a", model, model.attention[0], {kRows, kColumns}});
    parameters.add("z", {1}, {});
    allocate(parameters);
    const Values table = values_of(parameters.views(parameters.master()).begin()->second);
    Values expected, uses(table.size());
    for (int64_t i = 0; i < (kind == BiasKind::none ? 1 : 2) * kTokens * kTokens; ++i) {
      const int64_t head = i / kTokens / kTokens, query = i / kTokens % kTokens, key = i % kTokens;
      const int64_t down = key / kColumns - query / kColumns, across = key % kColumns - query % kColumns;
      const bool has_offset = std::max(query, key) < kTokens - 1;
      int64_t entry = kind == BiasKind::learned ? i : -1;
      if (has_offset && kind == BiasKind::relative) entry = (head * 5 + down + 2) * 7 + across + 3;
      if (has_offset && kind == BiasKind::t5)
        entry = (head * 32 + t5_bucket(down, false)) * 32 + t5_bucket(across, false);
      expected.push_back(entry >= 0 ? table[entry] : 0);
      if (entry >= 0) ++uses[entry];
      if (has_offset && causal) expected.back() = -alibi_slopes(2)[head] * std::hypot(down, across);
      if (has_offset && (down < -1 || down > 0 || std::abs(across + (causal ? 1 : 0)) > 1))
        expected.back() = -INFINITY;
    }
    Tape tape;
    const GridBias::Pairs pairs = bias(DType::f32);
    EXPECT_EQ(static_cast<bool>(pairs.mask), kind == BiasKind::none);
    const Var result = pairs.bias ? pairs.bias : Var(map(MapOp::log, cast(pairs.mask, DType::f32)));
    EXPECT_TRUE(is_close(result.value, expected));
    if (!result.grad) continue;
    tape.backward(result, full(result.shape(), 1, DType::f32, device()));
    EXPECT_TRUE(is_close(parameters.views(parameters.gradients()).begin()->second, uses));
  }
}

TEST_P(Vision, AWindowOnALargeGridIsAlsoAMask) {
  const TransformerOptions model = small({.causal = false, .window = {3, 5}, .bias = BiasKind::alibi});
  Parameters parameters;
  const GridBias bias({parameters, "a", model, model.attention[0], {20, 20}});
  parameters.allocate(device(), DType::f32, 0);
  const GridBias::Pairs pairs = bias(DType::f32);
  Values finite = values_of(pairs.bias.value.select(0, 1));
  for (double& value : finite) value = std::isfinite(value) ? 1 : 0;
  EXPECT_EQ(values_of(pairs.mask), finite);
  EXPECT_EQ(std::ranges::count(values_of(pairs.mask.select(0, 210)), 1), 3 * 5);
}

// With a window over the whole grid, the three kinds of softmax attention are one function.
TEST_P(Vision, TheKindsAgreeWithAClassTokenStagesAndEveryPrecision) {
  const ClassifierOptions options = {{{7, 9}, {3, 3}, {2, 2}, 1}, 3, 2};
  const std::vector<Tensor> batch = {Tensor::from(noise(2 * 7 * 9), {2, 7, 9, 1}, device()),
                                     floats({1, 1}, {2, 1}), floats({0, 1, 0, 1, 0, 0}, {2, 3})};
  const auto outcome = [&](const char* kind, DType dtype) {
    TransformerOptions model = small({.kind = kind, .causal = false, .memory = 2});
    model.class_token = true;
    model.positions = PositionKind::rotary;
    Parameters parameters;
    const Classifier classifier(parameters, model, options);
    allocate(parameters, dtype);
    return train(classifier, parameters, batch);
  };
  const Values expected = outcome("full", DType::f32);
  for (const char* kind : {"flash", "neighborhood"}) {
    for (const DType dtype : float_dtypes(device()))
      EXPECT_TRUE(is_close(outcome(kind, dtype), expected, 10 * rounding_tolerance(dtype)))
          << kind << ' ' << dtype;
  }
}

TEST_P(Vision, TheClassifiersLossesAndSumsFollowFromItsProbabilities) {
  for (const bool multi_label : {false, true}) {
    Parameters parameters;
    const Classifier model(parameters, small({.causal = false}),
                           {{{6}, {2}, {2}, 2}, 3, 2, multi_label, 0.3});
    allocate(parameters);
    const Tensor examples = random_tensor({6, 6, 2}, DType::f32, device(), 2, 3);
    const Values p = values_of(model.probabilities(examples));
    // The model is right about examples 0 and 2 and wrong about 1, 3 and 4. Example 5 is padding.
    std::vector<float> wanted(p.size());
    Values sums = {2};
    sums.resize(multi_label ? 1 : 10);
    double plain = 0, smoothed = 0;
    for (int64_t row = 0; row < 5; ++row) {
      const int64_t best = std::max_element(&p[3 * row], &p[3 * row] + 3) - &p[3 * row];
      const int64_t truth = row == 0 || row == 2 ? best : (best + 1) % 3;
      if (!multi_label) ++sums[1 + 3 * truth + best];
      for (int64_t k = 0, i = 3 * row; k < 3; ++k, ++i) {
        wanted[i] = multi_label ? (p[i] > 0.5) != (k == best && truth != best) : k == truth;
        const auto loss = [&](double t) {
          return multi_label ? -(t * std::log(p[i]) + (1 - t) * std::log1p(-p[i])) / 3 : -t * std::log(p[i]);
        };
        plain += loss(wanted[i]);
        smoothed += loss(0.7 * wanted[i] + 0.3 / (multi_label ? 2 : 3));
      }
    }
    const std::vector<Tensor> batch = {examples, floats({1, 1, 1, 1, 1, 0}, {6, 1}), floats(wanted, {6, 3})};
    const Score score = model.score(batch, {});
    EXPECT_TRUE(is_close(score.loss.value, {plain}));
    EXPECT_EQ(values_of(score.count), Values{5});
    EXPECT_EQ(values_of(score.sums), sums);
    EXPECT_TRUE(is_close(model.score(batch, training(6)).loss.value, {smoothed}));
  }
}

TEST_P(Vision, AFrameChangesOnlyItsOwnAndLaterTokens) {
  constexpr int64_t kFrame = 4 * 6, kPlaces = 2 * 3;
  for (const auto& [kind, side] : {std::pair("full", 2),
                                   {"flash", 2},
                                   {"lightning", 2},
                                   {"neighborhood", 2},
                                   {"flash", 4},
                                   {"neighborhood", 4}}) {
    TransformerOptions options =
        small({.kind = kind, .causal = false, .bias = BiasKind::relative, .memory = 1});
    options.positions = PositionKind::rotary;
    Parameters parameters;
    const Autoencoder model(parameters, options, {{{5, 4, 6}, {2, side, side}, {2, 2, 2}, 1, true}, 20});
    allocate(parameters);
    const Bytes clip = noise(5 * kFrame);
    const std::vector<int32_t> tokens = model.encode(clip);
    const Bytes decoded = model.decode(tokens);
    for (const int64_t frame : {0, 1, 3}) {
      Bytes changed = clip;
      std::fill_n(changed.begin() + frame * kFrame, kFrame, 0);
      const std::vector<int32_t> others = model.encode(changed);
      const int64_t earlier = (frame + 1) / 2 * kPlaces;
      EXPECT_TRUE(std::equal(tokens.begin(), tokens.begin() + earlier, others.begin())) << kind;
      EXPECT_FALSE(std::equal(tokens.end() - kPlaces, tokens.end(), others.end() - kPlaces)) << kind;
      EXPECT_TRUE(std::equal(decoded.begin(), decoded.begin() + frame * kFrame, model.decode(others).begin()))
          << kind;
    }
  }
}

TEST_P(Vision, TheTokenizerScoresOnlyRealFramesAndEachExampleAlone) {
  constexpr int64_t kBits = 10, kFrame = 4 * 4;
  const AutoencoderOptions options = {{{5, 4, 4}, {2, 2, 2}, {2, 2, 2}, 1, true}, kBits, 0.5, 0.25, 0.5};
  const Bytes bytes = noise(3 * 5 * kFrame);
  const std::vector<Tensor> batch = {Tensor::from(bytes, {3, 5, 4, 4, 1}, device()),
                                     floats({1, 1, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0}, {3, 5})};
  const auto alone = [&](int64_t i) {
    return std::vector{batch[0].slice(0, i, i + 1), batch[1].slice(0, i, i + 1)};
  };
  for (const DType dtype : float_dtypes(device())) {
    Parameters parameters;
    const Autoencoder model(parameters, small({.causal = false, .window = {2}, .bias = BiasKind::relative}),
                            options);
    allocate(parameters, dtype);
    Values total = train(model, parameters, alone(0));
    std::ranges::transform(total, train(model, parameters, alone(1)), total.begin(), std::plus());
    EXPECT_TRUE(is_close(train(model, parameters, batch), total, 4 * rounding_tolerance(dtype)));
    EXPECT_NE(values_of(parameters.views(parameters.gradients()).at("encoder.input.bias"))[0], 0);
    EXPECT_EQ(train(model, parameters, alone(2)), Values(total.size()));

    const std::vector<int32_t> tokens = model.encode({bytes.begin(), bytes.begin() + 5 * kFrame});
    const Bytes decoded = model.decode(tokens);
    double error = 0;
    for (int i = 0; i < 2 * kFrame; ++i) error += std::pow((decoded[i] - bytes[i]) / 255.0, 2) / (2 * kFrame);
    Values x, y;
    for (int i = 0; i < 2 * kFrame; ++i)
      x.push_back(decoded[i] / 127.5 - 1), y.push_back(bytes[i] / 127.5 - 1);
    const double ssim = (ssim_of(x.data(), y.data(), 4, 4, 1) + ssim_of(&x[kFrame], &y[kFrame], 4, 4, 1)) / 2;
    Values sums = {1, -10 * std::log10(error), ssim, error};
    sums.resize(Autoencoder::kFirstCode + (1 << kBits));
    for (int i = 0; i < 8; ++i) ++sums[Autoencoder::kFirstCode + tokens[i]];
    const Score score = model.score(alone(0), {});
    EXPECT_EQ(values_of(score.count), Values{8});
    EXPECT_TRUE(is_close(values_of(score.sums), sums, 2e-3));  // The decoded pixels were rounded to bytes.
  }
}

// A decoder whose last layer has no weights paints every patch with its bias.
TEST_P(Vision, OverlappingPatchesBlendAndTheOtherTermsHaveTheirValues) {
  const Bytes bytes = noise(8 * 12);
  Values truth, grey(bytes.size(), 0.5);
  double squared = 0;
  for (const uint8_t byte : bytes) {
    truth.push_back(byte / 127.5 - 1);
    squared += std::pow(truth.back() - 0.5, 2) / 96;
  }
  for (const int64_t side : {4, 6, 8}) {
    Parameters parameters;
    const Autoencoder model(parameters, small({.causal = false}),
                            {{{8, 12}, {side, side}, {4, 4}, 1}, 4, 2, 0, 5, Quantizer::bsq});
    allocate(parameters);
    const NamedTensors weights = parameters.views(parameters.master());
    for (const char* name : {"decoder.output.weight", "encoder.output.weight"}) fill(weights.at(name), 0);
    fill(weights.at("decoder.output.bias"), 0.5F);
    copy(weights.at("encoder.output.bias"), floats({7, 0, 0, 0}, {4}));  // On the sphere it is 2, 0, 0, 0.
    EXPECT_EQ(model.decode({0, 1, 2, 3, 4, 5}), Bytes(96, 191));
    const double commitment = 1, structural = 1 - ssim_of(grey.data(), truth.data(), 8, 12, 1);
    const Score score = model.score({Tensor::from(bytes, {1, 8, 12, 1}, device()), floats({1}, {1, 1})}, {});
    EXPECT_TRUE(is_close(score.loss.value, {6 * (squared + 2 * commitment + 5 * structural)}));
  }
}

// Seven bits are digits of 4, 4 and 8 levels. The encoder's last layer has no weights, so it gives its bias.
TEST_P(Vision, FsqRoundsEachNumberToItsNearestLevel) {
  Parameters parameters;
  const Autoencoder model(parameters, small({.causal = false}),
                          {{{4, 4}, {4, 4}, {4, 4}, 1}, 7, 1, 1, 0, Quantizer::fsq});
  allocate(parameters);
  const NamedTensors weights = parameters.views(parameters.master());
  fill(weights.at("encoder.output.weight"), 0);
  const Bytes bytes = noise(16);
  const auto token_for = [&](const std::vector<float>& bias) {
    copy(weights.at("encoder.output.bias"), floats(bias, {3}));
    return model.encode(bytes).at(0);
  };
  EXPECT_EQ(token_for({-50, -50, -50}), 0);
  EXPECT_EQ(token_for({50, 50, 50}), 127);
  // The nearest levels are 1/3, -1 and 3/7.
  const int32_t token = token_for({std::atanh(0.6F), std::atanh(-0.7F), std::atanh(0.3F)});
  EXPECT_EQ(token, 2 + 4 * 0 + 16 * 5);

  // The loss is the error of that token's pixels alone, and its gradient passes the rounding.
  const std::vector batch = {Tensor::from(bytes, {1, 4, 4, 1}, device()), floats({1}, {1, 1})};
  const Bytes decoded = model.decode({token});
  double error = 0;
  for (int i = 0; i < 16; ++i) error += std::pow((decoded[i] - bytes[i]) / 127.5, 2) / 16;
  EXPECT_TRUE(is_close(values_of(model.score(batch, {}).loss.value), {error}, 4e-3));
  EXPECT_NE(model.decode({token + 16}), decoded);
  train(model, parameters, batch);
  for (const double d : values_of(parameters.views(parameters.gradients()).at("encoder.output.bias")))
    EXPECT_GT(std::abs(d), 0);
}

TEST_P(Vision, OverlappingPatchesKeepEachChannelsColour) {
  Parameters parameters;
  const Autoencoder model(parameters, small({.causal = false}),
                          {{{3, 4, 12}, {2, 4, 6}, {2, 2, 4}, 3, true}, 4});
  allocate(parameters);
  const NamedTensors weights = parameters.views(parameters.master());
  fill(weights.at("decoder.output.weight"), 0);
  copy(weights.at("decoder.output.bias").view({-1, 3}), floats({-0.6F, 0.2F, 0.6F}, {3}));
  Bytes expected;
  for (int i = 0; i < 3 * 4 * 12; ++i) expected.insert(expected.end(), {51, 153, 204});
  EXPECT_EQ(model.decode(std::vector<int32_t>(2 * 2 * 3)), expected);
}

// No step may change a sign. The decoder's gradients are exact, and the encoder's are once the decoder
// ignores it.
TEST_P(Vision, TheTokenizersGradientsAreItsDifferences) {
  const std::vector<Tensor> batch = {Tensor::from(noise(3 * 4 * 6), {1, 3, 4, 6, 1}, device()),
                                     floats({1, 1, 0}, {1, 3})};
  Parameters parameters;
  const Autoencoder model(parameters, small({.causal = false}),
                          {{{3, 4, 6}, {2, 4, 4}, {2, 2, 2}, 1, true}, 3, 0.5, 0.5, 0.5, Quantizer::bsq});
  allocate(parameters);
  const NamedTensors weights = parameters.views(parameters.master());
  for (const std::string name : {"decoder.output.bias", "decoder.input.bias", "encoder.output.bias"}) {
    if (name.starts_with("encoder")) fill(weights.at("decoder.input.weight"), 0);
    train(model, parameters, batch);
    const Values gradient = values_of(parameters.views(parameters.gradients()).at(name));
    Values slopes;
    for (const double value : values_of(weights.at(name))) {
      constexpr double kStep = 1.0 / 1024;
      const auto loss_at = [&](double moved) {
        fill(weights.at(name).select(0, std::ssize(slopes)), static_cast<float>(moved));
        return values_of(model.score(batch, training(1)).loss.value)[0];
      };
      const double slope = (loss_at(value + kStep) - loss_at(value - kStep)) / (2 * kStep);
      loss_at(value);
      slopes.push_back(slope);
    }
    EXPECT_TRUE(is_close(gradient, slopes, 5e-3)) << name;
  }
}

// An encoder whose last layer has no weights gives its bias for every patch, and one with huge ones is sure
// of each bit.
TEST_P(Vision, TheCommitmentAndEntropyTermsHaveTheirValues) {
  const Bytes bytes = noise(16);
  const auto term = [&](double commitment, double entropy, float gain, double* spread = nullptr) {
    Values losses;
    for (const double on : {0, 1}) {
      Parameters parameters;
      const Autoencoder model(parameters, small({.causal = false}),
                              {{{4, 4}, {1, 1}, {1, 1}, 1}, 10, on * commitment, on * entropy});
      allocate(parameters);
      const NamedTensors weights = parameters.views(parameters.master());
      copy(weights.at("encoder.output.weight"), affine(weights.at("encoder.output.weight"), gain));
      fill(weights.at("encoder.output.bias"), -0.25F);
      losses.push_back(values_of(
          model.score({Tensor::from(bytes, {1, 4, 4, 1}, device()), floats({1}, {1, 1})}, {}).loss.value)[0]);
      std::map<int32_t, double> shares;
      for (const int32_t token : model.encode(bytes))
        shares[token % 256] += 1 / 16.0, shares[256 + token / 256] += 1 / 16.0;
      for (const auto& [code, share] : shares) {
        if (spread != nullptr) *spread -= on * share * std::log(share);
      }
    }
    return (losses[1] - losses[0]) / 16;
  };
  EXPECT_NEAR(term(2, 0, 0), 2 * 0.75 * 0.75, 1e-5);
  EXPECT_NEAR(term(0, 1, 0), std::log(2), 1e-5);
  double spread = 0;
  const double sure = term(0, 1, 1e5F, &spread);
  EXPECT_GT(spread, 2);
  EXPECT_NEAR(sure, std::log(2) - spread / 10, 1e-4);
}

}  // namespace
}  // namespace heed::test
