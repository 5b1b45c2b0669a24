// Training in fp8. The CPU, which never chooses it, is told to here.
#include <thread>

#include "double/collectives.h"
#include "layers/models/language_model.h"
#include "support/tensors.h"
#include "train/step/engine.h"

namespace heed::test {
namespace {

constexpr int64_t kContext = 11, kVocabulary = 16;

// Each example counts upwards in its own stride.
struct Counting : Dataset {
  std::vector<Field> fields() const override { return {{{kContext}, DType::i32}, {{kContext}, DType::i32}}; }
  int64_t size() const override { return 8; }
  void read(int64_t index, const Example& out) const override {
    for (int64_t i = 0; i < 2 * kContext; ++i) {
      out[i % 2].data<int32_t>()[i / 2] =
          static_cast<int32_t>((index + (i + 1) / 2 * (1 + index % 3)) % kVocabulary);
    }
  }
  void draw(const Draw& which, const Example& out) const override { read(which.step % 2 + which.index, out); }
  void pad(const Example& out) const override {
    out[0].zero();
    fill(out[1], -1);
  }
};

struct Trained {
  Values losses;
  NamedTensors state;  // all that a checkpoint holds
};

Config small_config() {
  Config config;
  config.run.precision = Precision::fp8;
  config.data.workers = 0;
  config.model = {.layers = 2, .width = 32, .heads = 2, .kv_heads = 2, .mlp_width = 48, .dropout = 0.1};
  config.optimizer = {.lr = 0.003, .warmup = 0};
  config.train = {.steps = 8, .batch = 3};
  return config;
}

Trained train(const Config& config, const Hardware& hardware, int64_t steps, const Trained& before = {}) {
  const Counting data;
  const auto build = [&](Parameters& parameters) {
    return std::make_unique<LanguageModel>(parameters, config.model, kVocabulary, kContext);
  };
  Engine engine(config, hardware, {build, data.fields()}, Purpose::training);
  StreamedTensors state = engine.weights();
  state.merge(engine.optimizer_state());
  engine.with_state([&] {
    for (const auto& [name, stored] : before.state) state.at(name).write(stored);
    engine.weights_changed();
  });
  engine.share_state();
  Trained result = {before.losses};
  engine.start_training(data, std::ssize(before.losses));
  while (std::ssize(result.losses) < steps) {
    engine.queue_step();
    result.losses.push_back(engine.finish_step().loss);
  }
  for (const auto& [name, tensor] : state) result.state[name] = tensor.read().copied_to(Device::cpu);
  return result;
}

void expect_identical(const Trained& one, const Trained& other) {
  EXPECT_EQ(one.losses, other.losses);
  for (const auto& [name, tensor] : one.state)
    EXPECT_EQ(values_of(tensor), values_of(other.state.at(name))) << name;
}

// The norm of the difference, as a share of the second's.
double relative_error(const Tensor& actual, const Tensor& expected) {
  const Values a = values_of(actual), b = values_of(expected);
  double errors = 0, squares = 0;
  for (size_t i = 0; i < a.size(); ++i) errors += (a[i] - b[i]) * (a[i] - b[i]), squares += b[i] * b[i];
  return std::sqrt(errors / squares);
}

class Fp8Training : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    if (!IsSkipped() && device() == Device::cuda && gpu_info().arch < 89)
      GTEST_SKIP() << "this GPU has no fp8";
  }

  static Hardware hardware(bool fp8) {
    return {.device = device(),
            .dtype = device() == Device::cpu ? DType::f32 : DType::bf16,
            .numerics = {.deterministic = true},
            .fp8 = fp8};
  }

  Config config_ = small_config();
};

// After one step the first moments are the gradients, scaled. One E5M2 rounding errs by 5% and one in E4M3 by
// 3%; the first layer's gradients have been through eight of each, and more in forward.
TEST_P(Fp8Training, TheFirstStepsGradientsDifferOnlyByRounding) {
  config_.optimizer.clip = 0;
  for (const ActivationKind activation :
       {ActivationKind::gelu, ActivationKind::swiglu, ActivationKind::relu2}) {
    config_.model.activation = activation;
    config_.model.linear_bias = activation == ActivationKind::gelu;
    const Trained exact = train(config_, hardware(false), 1), rounded = train(config_, hardware(true), 1);
    for (const auto& [name, moment] : exact.state) {
      if (!name.starts_with("first_moment.blocks")) continue;
      const double error = relative_error(rounded.state.at(name), moment);
      EXPECT_TRUE(error > 0 && error < 0.2) << name << " errs by " << error;
    }
  }
}

TEST_P(Fp8Training, FollowsTheUsualLossesInPassesOfAnySize) {
  const Trained exact = train(config_, hardware(false), 8);
  ASSERT_LT(exact.losses.back(), exact.losses.front() - 0.1);
  for (const int64_t pass_size : {3, 2, 1}) {
    config_.train.micro_batch = pass_size;
    EXPECT_TRUE(is_close(train(config_, hardware(true), 8).losses, exact.losses, 0.01));
  }
}

// Its first gradients, and some of its first weights, are all 0, which gives the scales nothing to go by.
TEST_P(Fp8Training, FollowsTheUsualLossesOfTheModernBlock) {
  TransformerOptions& model = config_.model;
  model.qk_norm = model.embedding_norm = model.zero_init = true;
  model.activation = ActivationKind::relu2, model.logit_cap = 15, model.tie_embeddings = false;
  const Trained exact = train(config_, hardware(false), 8);
  ASSERT_LT(exact.losses.back(), exact.losses.front() - 0.1);
  EXPECT_TRUE(is_close(train(config_, hardware(true), 8).losses, exact.losses, 0.01));
}

// With a scale of 1, these inputs would saturate and these weights would round to 0.
TEST_P(Fp8Training, TheFirstStepFindsScalesFarFromOne) {
  config_.optimizer.lr = config_.optimizer.min_lr = 0;
  Trained start = train(config_, hardware(false), 0);
  for (const auto& [name, tensor] : start.state) {
    if (name.ends_with("mlp_norm.weight")) copy(tensor, affine(tensor, 0x1p14F));
    if (name.ends_with("mlp.up.weight")) copy(tensor, affine(tensor, 0x1p-14F));
  }
  const Trained exact = train(config_, hardware(false), 3, start),
                rounded = train(config_, hardware(true), 3, start);
  const std::string name = "first_moment.blocks.0.mlp.down.weight";
  EXPECT_LT(relative_error(rounded.state.at(name), exact.state.at(name)), 0.2);
}

TEST_P(Fp8Training, APeakRisesAtOnceAndFadesSlowly) {
  config_.optimizer.lr = config_.optimizer.min_lr = 0;
  const Trained start = train(config_, hardware(true), 1);
  const Tensor& peaks = start.state.at("fp8_peaks.blocks.0.mlp.up.weight");
  const double of_weight = values_of(peaks)[1];
  for (const float before : {1e-3F, 100.0F}) {
    fill(peaks.select(0, 1), before);
    const Trained later = train(config_, hardware(true), 3, start);
    EXPECT_TRUE(is_close({values_of(later.state.at("fp8_peaks.blocks.0.mlp.up.weight"))[1]},
                         {std::max(of_weight, before * 0.98 * 0.98)}, 1e-6));
  }
}

TEST_P(Fp8Training, ResumingAndRecomputingChangeNoBit) {
  config_.train.micro_batch = 1;
  const Trained straight = train(config_, hardware(true), 6);
  for (const double peak : values_of(straight.state.at("fp8_peaks.blocks.1.mlp.up.weight")))
    EXPECT_GT(peak, 0);
  expect_identical(train(config_, hardware(true), 6, train(config_, hardware(true), 2)), straight);
  config_.model.recompute = true;
  expect_identical(train(config_, hardware(true), 6), straight);
}

// In the first step the scales are still being found, piece by piece, so that step is taken whole.
TEST_P(Fp8Training, PiecesChangeOnlyRounding) {
  config_.train.batch = 14;
  config_.model.recompute = true;
  const Trained start = train(config_, hardware(true), 1), whole = train(config_, hardware(true), 2, start);
  config_.train.pieces = 4;
  const Trained cut = train(config_, hardware(true), 2, start);
  EXPECT_TRUE(is_close(cut.losses, whole.losses, 1e-4));
  for (const auto& [name, tensor] : whole.state) {
    if (!name.starts_with("first_moment") && !name.starts_with("fp8_peaks.blocks")) continue;
    EXPECT_LT(relative_error(cut.state.at(name), tensor), device() == Device::cpu ? 1e-4 : 0.01) << name;
  }
  EXPECT_TRUE(is_close(train(config_, hardware(true), 2).losses, whole.losses, 1e-3));
}

TEST_P(Fp8Training, ACheckpointMovesToADeviceWithoutFp8AndBack) {
  const Trained away = train(config_, hardware(false), 4, train(config_, hardware(true), 2));
  EXPECT_EQ(values_of(away.state.at("fp8_peaks.blocks.0.mlp.up.weight")), Values(3, 0));
  EXPECT_TRUE(is_close(train(config_, hardware(true), 6, away).losses,
                       train(config_, hardware(false), 6).losses, 0.01));
}

TEST_P(Fp8Training, LayersWithOtherSidesKeepTheirPrecision) {
  config_.model.width = 24;
  expect_identical(train(config_, hardware(true), 3), train(config_, hardware(false), 3));
}

TEST_P(Fp8Training, IsChosenOnlyWhereTheDeviceHasIt) {
  const RunConfig run = {.device = device() == Device::cpu ? DeviceChoice::cpu : DeviceChoice::cuda,
                         .precision = Precision::fp8};
  EXPECT_EQ(choose_hardware(run).precision, device() == Device::cpu ? "fp32" : "fp8");
  EXPECT_EQ(choose_hardware(run).fp8, device() == Device::cuda);
  if (device() == Device::cpu) return;
  setenv("HEED_MAX_ARCH", "86", 1);
  const Hardware older = choose_hardware(run);
  unsetenv("HEED_MAX_ARCH");
  EXPECT_FALSE(older.fp8);
  EXPECT_TRUE(older.description.ends_with("sm_89 or later)") && older.precision == "bf16")
      << older.description;
}

HEED_ON_EACH_DEVICE(Fp8Training);

TEST(Fp8Ranks, AgreeOnTheScalesAndSoResumeToTheSameBits) {
  const auto on_two_ranks = [](int64_t steps, const Trained& before) {
    const Socket port = Socket::reserve();
    std::array<Trained, 2> results;
    const auto run = [&](int rank) {
      const auto channel = std::make_shared<Channel>(Placement{.rank = rank, .size = 2, .port = port.port()});
      const ProcessGroup group = {rank, 2, channel, std::make_shared<CollectivesDouble>(*channel)};
      results.at(rank) = train(small_config(), {.group = group, .fp8 = true}, steps, before);
      group.leave();
    };
    std::thread second(run, 1);
    run(0);
    second.join();
    expect_identical(results[0], results[1]);
    return results[0];
  };
  const Trained straight = on_two_ranks(5, {});
  expect_identical(on_two_ranks(5, on_two_ranks(2, {})), straight);
  EXPECT_TRUE(is_close(straight.losses, train(small_config(), {.fp8 = true}, 5).losses, 0.01));
}

}  // namespace
}  // namespace heed::test
