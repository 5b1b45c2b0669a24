#include <numeric>

#include "core/stream.h"
#include "trial.h"

namespace heed::test {
namespace {

class Attention : public OnEachDevice {
 protected:
  // Calls body(dtype) for each dtype on each tier that takes it.
  template <class Body>
  static void on_each_tier(const Body& body) {
    body(DType::f32);
    if (device() == Device::cpu) return;
    for (const char* tier : {"hopper", "cudnn", "portable", "plain"}) {
      const ScopedVariable first("HEED_ATTENTION", tier);
      for (const DType dtype : {DType::bf16, DType::f16}) body(dtype);
    }
  }

  static Tensor integers(const std::vector<int32_t>& values, const Shape& shape) {
    return Tensor::from(values, shape, device());
  }

  static bool is_zero(const Tensor& x) {
    return std::ranges::all_of(values_of(x), [](double value) { return value == 0; });
  }

  // With equal scores and the identity for v, out is the dropout's factors over the number of keys.
  static Trial showing_its_mask(DType dtype) {
    Trial trial({2, 2, 2, 128, 128, 16, 128}, dtype, device());
    std::vector<float> identity(size_t{128} * 128);
    for (size_t i = 0; i < 128; ++i) identity[i * 129] = 1;
    fill(trial.call.q, 0);
    copy(trial.call.v, Tensor::from(identity, {128, 128}, device()));
    trial.set_dropout(0.2F);
    return trial;
  }

  static Values factors_shown(const Tensor& out) {
    Values factors = values_of(out);
    for (double& factor : factors) factor = factor == 0 ? 0 : 1.25;
    return factors;
  }
};

TEST_P(Attention, MeetsThePlainRuleInEveryLayout) {
  on_each_tier([](DType dtype) {
    for (const Layout layout : {Layout::bhtd, Layout::bthd, Layout::packed}) {
      Trial trial({2, 4, 2, 256, 256, 64, 64}, dtype, device(), layout);
      trial.call.causal = layout != Layout::bhtd;
      EXPECT_TRUE(trial.is_right(false));
    }
  });
}

TEST_P(Attention, EveryBroadcastOfABiasWithAnAwkwardHeadSize) {
  Trial trial({2, 4, 4, 512, 128, 100, 100}, DType::f16, device(), Layout::bthd);
  for (const auto& [batch, heads] : {std::pair{2, 4}, {1, 4}, {2, 1}, {1, 1}}) {
    trial.set_bias(trial.random({batch, heads, 512, 128}));
    trial.call.causal = batch == 1;
    EXPECT_TRUE(trial.is_right(false));
  }
}

TEST_P(Attention, ABiasThatSpansMoreThanTwoBillionElements) {
  constexpr int64_t kApart = (int64_t{1} << 31) + 64;
  if (available_memory(device()) < 3 * kApart) GTEST_SKIP() << "too little memory";
  const Tensor room = Tensor::empty({kApart + 8192}, DType::bf16, device());
  const auto part = [&](int64_t first) {
    return Tensor::borrow(room.data<BFloat16>() + first, {2, 1, 64, 64}, {kApart, 0, 64, 1}, DType::bf16,
                          device());
  };
  Trial trial({2, 1, 1, 64, 64, 16, 16}, DType::bf16, device());
  trial.call.bias = part(0);
  trial.d_bias = part(4096);
  copy(trial.call.bias, trial.random({2, 1, 64, 64}));
  for (const char* tier : {"hopper", "portable", "plain"}) {
    const ScopedVariable first("HEED_ATTENTION", tier);
    EXPECT_TRUE(trial.is_right());
  }
}

TEST_P(Attention, HugeNegativeBiasesHideKeys) {
  on_each_tier([](DType dtype) {
    for (const float hidden : {-1e9F, std::numeric_limits<float>::lowest()}) {
      Trial trial({1, 2, 2, 40, 200, 16, 16}, dtype, device());
      trial.set_bias(cast(trial.random({200}), DType::f32));
      fill(trial.call.bias.slice(0, 0, 150), hidden);
      EXPECT_TRUE(trial.is_right());
    }
  });
}

TEST_P(Attention, CausalAlibiAndSlidingWindows) {
  on_each_tier([](DType dtype) {
    Trial trial({1, 3, 1, 256, 256, 32, 32}, dtype, device());
    trial.call.causal = true;
    trial.call.window_left = 5;
    EXPECT_TRUE(trial.is_right());
    trial.call.window_left = -1;
    trial.call.alibi_slopes = Tensor::from(std::vector{0.7F, 0.0F, 0.02F}, {3}, device());
    EXPECT_TRUE(trial.is_right());
  });
}

TEST_P(Attention, NarrowHeadsSanitizerCase) {
  for (const DType dtype : float_dtypes(device())) {
    for (const int64_t dim : {4, 8}) {
      Trial trial({3, 4, 2, 42, dim == 4 ? 42 : 19, dim, dim}, dtype, device(), Layout::packed);
      trial.set_dropout(0.3F);
      EXPECT_TRUE(trial.is_right());
      trial.call.causal = true;
      trial.call.window_left = 20;
      trial.call.key_lengths = integers({50, 0, 11}, {3});
      trial.d_lse = random_tensor(trial.lse.shape(), DType::f32, device(), 9);
      EXPECT_TRUE(trial.is_right());
    }
  }
}

TEST_P(Attention, AlibiSkipsOnlyKeysThatWeighNothing) {
  if (device() == Device::cpu) GTEST_SKIP() << "the CPU skips none";
  Trial trial({1, 2, 1, 2048, 2100, 8, 8}, DType::f16, device());
  trial.call.alibi_slopes = Tensor::from(std::vector{0.5F, 0.25F}, {2}, device());
  EXPECT_TRUE(trial.is_right());
  fill(trial.call.q.slice(2, 1500, 1501), 8);  // Its score for the first key outweighs that distance.
  fill(trial.call.k.slice(2, 0, 1), 32);
  EXPECT_TRUE(trial.is_right());
}

TEST_P(Attention, SanitizerCaseWithMoreTilesThanMultiprocessors) {
  if (device() == Device::cpu) GTEST_SKIP() << "needs a GPU";
  for (const Shape& bias : {Shape{}, {136, 136}, {4, 18, 136, 136}}) {
    Trial trial({4, 18, 18, 136, 136, 8, 8}, DType::bf16, device());
    trial.call.causal = true;
    bias.empty() ? trial.set_table(trial.random({18, 9})) : trial.set_bias(trial.random(bias));
    EXPECT_TRUE(trial.is_right());
  }
}

TEST_P(Attention, SanitizerCaseWithMoreTilesThanStages) {
  if (device() == Device::cpu) GTEST_SKIP() << "needs a GPU";
  for (const int64_t dim : {16, 40, 72}) {
    Trial trial({1, 1, 1, 648, 648, dim, dim}, DType::bf16, device());
    EXPECT_TRUE(trial.is_right());
    trial.set_table(trial.random({1, 301}));
    EXPECT_TRUE(trial.is_right());
    Trial biased({2, 1, 1, 648, 648, dim, dim}, DType::bf16, device());
    biased.set_bias(biased.random({648, 648}));
    EXPECT_TRUE(biased.is_right());
  }
}

TEST_P(Attention, SanitizerCaseWhereManyTilesOfKeysAddToDq) {
  if (device() == Device::cpu) GTEST_SKIP() << "needs a GPU";
  for (const bool deterministic : {false, true}) {
    Trial trial({3, 16, 8, 131, 700, 8, 16}, DType::bf16, device(), Layout::packed);
    trial.call.causal = true;
    trial.call.window_left = 400;  // which leaves the first tile of keys unseen
    trial.call.deterministic = deterministic;
    trial.set_dropout(0.2F);
    EXPECT_TRUE(trial.is_right());
  }
  // The first tile of queries sees no key.
  Trial unseeing({1, 2, 1, 300, 130, 40, 40}, DType::f16, device());
  unseeing.call.causal = true;
  EXPECT_TRUE(unseeing.is_right());
}

TEST_P(Attention, PlantedFaultsFail) {
  on_each_tier([](DType dtype) {
    Trial trial({1, 2, 2, 90, 90, 32, 32}, dtype, device());
    trial.call.window_left = 40;
    trial.set_table(trial.random({2, 9}));
    ASSERT_TRUE(trial.is_right());
    reference::Attention one_key_more = trial.oracle();
    ++one_key_more.left;
    EXPECT_FALSE(trial.matches(one_key_more));
    fill(trial.d_relative_bias, 0);
    EXPECT_FALSE(dtype != DType::bf16 && trial.matches(trial.oracle()));
    trial.run();
    fill(trial.dk.slice(2, 45, 46), 0);
    EXPECT_FALSE(trial.matches(trial.oracle()));
  });
}

TEST_P(Attention, QueriesBeforeTheFirstKeyGetZeros) {
  on_each_tier([](DType dtype) {
    for (const auto& [queries, keys] : {std::pair{5, 2}, {300, 100}}) {
      Trial trial({1, 2, 2, queries, keys, 16, 16}, dtype, device());
      trial.call.causal = true;
      EXPECT_TRUE(trial.is_right());
      EXPECT_TRUE(is_zero(trial.out.slice(2, 0, queries - keys)));
      EXPECT_TRUE(is_zero(trial.dq.slice(2, 0, queries - keys)));
    }
  });
}

TEST_P(Attention, RowsThatSeeNoKeyGetZeros) {
  on_each_tier([](DType dtype) {
    Trial trial({2, 2, 2, 70, 70, 16, 16}, dtype, device());
    trial.set_bias(trial.random({70, 70}));
    fill(trial.call.bias.select(0, 3), -INFINITY);
    trial.call.key_lengths = integers({50, 0}, {2});
    trial.d_lse = random_tensor({2, 2, 70}, DType::f32, device(), 9);
    fill(trial.d_lse.select(0, 1), NAN);  // as the gradient of a merge of two empty softmaxes is
    EXPECT_TRUE(trial.is_right());
    EXPECT_TRUE(is_zero(trial.out.select(2, 3)));
    EXPECT_TRUE(is_zero(trial.out.select(0, 1)));
  });
}

TEST_P(Attention, PaddingPastAKeyLengthMayHoldNan) {
  const auto expect_no_effect = [](const Sizes& sizes, int length, DType dtype) {
    Trial trial(sizes, dtype, device());
    trial.call.key_lengths = integers({length}, {1});
    trial.call.deterministic = true;
    const auto results = [&] {
      trial.run();
      return std::array{values_of(trial.out), values_of(trial.dq), values_of(trial.dk), values_of(trial.dv)};
    };
    const auto clean = results();
    for (const Tensor& x : {trial.call.k, trial.call.v}) fill(x.slice(2, length, sizes.keys), NAN);
    const auto padded = results();
    for (size_t i = 0; i < clean.size(); ++i) EXPECT_TRUE(is_close(padded[i], clean[i], 0)) << i;
  };
  on_each_tier([&](DType dtype) {
    expect_no_effect({1, 2, 2, 130, 200, 64, 64}, 150, dtype);
    expect_no_effect({1, 2, 2, 16, 16, 8, 8}, 5, dtype);
  });
}

TEST_P(Attention, ManyQueriesMayShareVeryFewKeys) {
  on_each_tier([](DType dtype) {
    for (const int length : {1, 3}) {
      Trial trial({2, 2, 1, 400, 40, 128, 128}, dtype, device());
      trial.call.key_lengths = integers({30, length}, {2});
      trial.set_table(trial.random({2, 9}));
      trial.set_dropout(0.1F);
      EXPECT_TRUE(trial.is_right());
    }
  });
}

TEST_P(Attention, ALoneKeyGivesItsBiasNoGradient) {
  for (const auto& [dtype, queries, dim] :
       {std::tuple(DType::f32, 551, 256), {DType::bf16, 551, 64}, {DType::f16, 40, 256}}) {
    for (const bool has_d_lse : {false, true}) {
      for (const int keys : {1, 20}) {
        Trial trial({3, 4, 1, queries, keys, dim, dim}, dtype, device());
        if (keys > 1) trial.call.key_lengths = integers({1, 1, 1}, {3});
        trial.set_table(trial.random({4, 1}));
        trial.set_dropout(0.5F);
        if (has_d_lse) trial.d_lse = random_tensor(trial.lse.shape(), DType::f32, device(), 1, 0.01F);
        for (const char* tier : {"", "plain"}) {
          const ScopedVariable first("HEED_ATTENTION", tier);
          EXPECT_TRUE(trial.is_right()) << message(dtype, ", ", keys, " keys, d_lse ", has_d_lse, " ", tier);
        }
      }
    }
  }
}

TEST_P(Attention, NarrowHeadsMayShareOneKey) {
  Trial trial({2, 4, 1, 128, 40, 8, 8}, float_dtypes(device()).back(), device());
  trial.call.key_lengths = integers({30, 1}, {2});
  trial.set_dropout(0.1F);
  EXPECT_TRUE(trial.is_right());
}

TEST_P(Attention, InvalidDocumentsDoNotHangAGpu) {
  if (device() == Device::cpu) GTEST_SKIP() << "the CPU refuses them";
  for (const bool deterministic : {false, true}) {
    for (const auto& [begin, end] : {std::pair{128, 256}, {300, 384}}) {
      Trial trial({2, 1, 1, 512, 512, 64, 64}, DType::bf16, device());
      trial.call.causal = true;
      trial.call.deterministic = deterministic;
      trial.run();
      const Values of_valid_item = values_of(trial.dq.select(0, 1));
      std::vector<int32_t> ids(1024);
      std::fill(ids.begin() + begin, ids.begin() + end, 1);
      trial.call.documents = integers(ids, {2, 512});
      trial.run();
      EXPECT_TRUE(is_close(values_of(trial.dq.select(0, 1)), of_valid_item, rounding_tolerance(DType::bf16)));
    }
  }
}

TEST_P(Attention, OneKeyOrVeryLowScoresStayFinite) {
  on_each_tier([](DType dtype) {
    for (const int64_t queries : {1, 34, 146}) {
      for (const int64_t keys : {1, 3}) {
        Trial trial({1, 2, 2, queries, keys, 64, 64}, dtype, device());
        trial.call.q = trial.random(trial.call.q.shape(), 3);
        trial.call.k = trial.random(trial.call.k.shape(), 3);
        EXPECT_TRUE(trial.is_right());
        if (keys > 1) fill(trial.d_out, 0);  // dq would be all rounding
        fill(trial.call.q, 3);
        fill(trial.call.k, -3);
        EXPECT_TRUE(trial.is_right());
      }
    }
  });
}

TEST_P(Attention, ScoresNearTenThousand) {
  for (const char* tier : {"hopper", "cudnn", "portable", "plain"}) {
    const ScopedVariable first("HEED_ATTENTION", tier);
    Trial trial({1, 2, 2, 70, 128, 64, 64}, DType::f16, device());
    fill(trial.call.q.slice(3, 0, 1), 282);
    fill(trial.call.k.slice(3, 0, 1), 282);
    EXPECT_TRUE(trial.is_right());
    EXPECT_TRUE(is_close(values_of(trial.out), trial.oracle().run().out.values, 5e-3));
  }
}

TEST_P(Attention, LaterKeysMayScoreFarHigher) {
  on_each_tier([](DType dtype) {
    for (const float factor : {4.0F, 40.0F}) {
      Trial trial({1, 1, 1, 130, 400, 64, 64}, dtype, device());
      const Tensor later = trial.call.k.slice(2, 200, 400);
      copy(later, affine(later, factor));
      EXPECT_TRUE(trial.is_right());
    }
  });
}

TEST_P(Attention, BatchOf65536) {
  Trial trial({65536, 8, 8, 4, 4, 1, 1}, device() == Device::cpu ? DType::f32 : DType::bf16, device());
  trial.run();
  for (Tensor* x : {&trial.call.q, &trial.call.k, &trial.call.v, &trial.out, &trial.lse, &trial.d_out,
                    &trial.dq, &trial.dk, &trial.dv}) {
    *x = x->slice(0, 65000, 65536);
  }
  EXPECT_TRUE(trial.matches(trial.oracle()));
}

TEST_P(Attention, GroupedHeadsWithOneQuery) {
  on_each_tier([](DType dtype) {
    EXPECT_TRUE(Trial({1, 12, 2, 1, 4096, 16, 16}, dtype, device()).is_right());
  });
}

TEST_P(Attention, LengthsBesideTileEdges) {
  on_each_tier([](DType dtype) {
    for (const int64_t length : {1, 63, 65, 127, 129, 257}) {
      Trial trial({1, 2, 1, length, length, 32, 32}, dtype, device());
      trial.call.causal = true;
      EXPECT_TRUE(trial.is_right());
    }
  });
}

TEST_P(Attention, OddOffsetsSharedInputsAndAConstantGradient) {
  on_each_tier([](DType dtype) {
    Trial trial({2, 2, 2, 50, 50, 24, 24}, dtype, device(), Layout::odd_offset);
    trial.d_out = full({1}, 1, dtype, device()).expand(trial.out.shape());
    EXPECT_TRUE(trial.is_right());
    trial.call.k = trial.call.v = trial.call.q = trial.random({1, 1, 50, 24}).expand(trial.out.shape());
    EXPECT_TRUE(trial.is_right());
  });
}

TEST_P(Attention, EmptyAxes) {
  on_each_tier([](DType dtype) {
    for (const Sizes& sizes : {Sizes{0, 2, 2, 5, 5, 8, 8}, {2, 2, 2, 0, 5, 8, 8}, {2, 2, 2, 5, 0, 8, 8}}) {
      Trial trial(sizes, dtype, device());
      trial.set_bias(trial.random({sizes.queries, sizes.keys}));
      trial.set_table(trial.random({2, 3}));
      EXPECT_TRUE(trial.is_right());
    }
  });
}

TEST_P(Attention, DeterministicCallsAgreeBitForBit) {
  on_each_tier([](DType dtype) {
    for (const Shape& bias : {Shape{}, {150, 600}, {3, 1, 1, 600}}) {
      Trial trial({3, 4, 1, 150, 600, 32, 32}, dtype, device());
      trial.call.deterministic = true;
      if (!bias.empty()) trial.set_bias(cast(trial.random(bias), DType::f32));
      if (!bias.empty()) trial.set_table(cast(trial.random({4, 33}), DType::f32));
      const auto results = [&] {
        trial.run();
        std::vector<Values> all;
        for (const Tensor& x :
             {trial.out, trial.dq, trial.dk, trial.dv, trial.d_bias, trial.d_relative_bias}) {
          if (x) all.push_back(values_of(x));
        }
        return all;
      };
      EXPECT_TRUE(results() == results());
      EXPECT_TRUE(trial.matches(trial.oracle()));
    }
  });
}

TEST_P(Attention, DropoutDiffersByStepSiteHeadAndReplay) {
  on_each_tier([](DType dtype) {
    Trial trial = showing_its_mask(dtype);
    std::vector<Values> masks;
    const auto keep = [&] {
      for (const int head : {0, 1}) masks.push_back(factors_shown(trial.out.select(1, head)));
    };
    Pool pool;
    const Stream stream(device());
    synchronize(device());
    const StreamScope on_stream(stream);
    CudaGraph replay(device());
    for (const int64_t step : {0, 1, 2}) {
      copy(trial.call.dropout.state.select(0, 1), Tensor::from(std::vector{step}, {}, device()));
      replay.run([&] {
        const AllocatorScope from_pool(pool);
        trial.run();
      });
      keep();
    }
    trial.set_dropout(0.2F, 0, 1);
    trial.run();
    keep();
    for (size_t i = 0; i < masks.size(); ++i) {
      const auto count = static_cast<double>(masks[i].size());
      EXPECT_NEAR(static_cast<double>(std::ranges::count(masks[i], 0)) / count, 0.2, 0.01);
      for (size_t j = 0; j < i; ++j) {
        EXPECT_NEAR(std::inner_product(masks[i].begin(), masks[i].end(), masks[j].begin(), 0.0) / count, 1,
                    0.02);
      }
    }
  });
}

TEST_P(Attention, BackwardUsesTheForwardsDropout) {
  on_each_tier([](DType dtype) {
    Trial trial = showing_its_mask(dtype);
    trial.d_lse = random_tensor(trial.lse.shape(), DType::f32, device(), 9);
    EXPECT_TRUE(trial.is_right());
    EXPECT_TRUE(factors_shown(trial.out) == trial.oracle().dropout_factors.values);
  });
}

TEST_P(Attention, DropoutHasItsRateWhateverThePassOrDevice) {
  const auto factors = [](Device on, int64_t first, int64_t examples) {
    Tensor out = poisoned({2 * examples, 3, 301, 299}, DType::f32, on);
    const Tensor state = Tensor::from(std::vector<int64_t>{5, 6, first}, {3}, on);
    launch(AttentionDropoutFactors{out, {0.002F, state, 1, examples}});
    return out;
  };
  const Tensor whole = factors(device(), 0, 3);
  EXPECT_TRUE(values_of(whole.slice(0, 2, 6)) == values_of(factors(Device::cpu, 1, 2)));
  const auto dropped = static_cast<double>(std::ranges::count(values_of(whole), 0));
  EXPECT_NEAR(dropped / static_cast<double>(whole.count()), 0.002, 0.00015);
}

TEST_P(Attention, SanitizerCase) {
  on_each_tier([](DType dtype) {
    Trial trial({2, 2, 1, 70, 70, 20, 72}, dtype, device(), Layout::odd_offset);
    trial.call.causal = true;
    trial.call.documents = integers(std::vector<int32_t>(140, 1), {2, 70});
    trial.set_bias(trial.random({2, 70, 70}));
    trial.set_table(trial.random({2, 5}));
    trial.set_dropout(0.1F);
    EXPECT_TRUE(trial.is_right());
    for (const int64_t batch : {1, 2}) {
      Trial aligned({2, 1, 1, 200, 136, 64, 64}, dtype, device());
      aligned.set_bias(aligned.random({batch, 1, 200, 136}));
      aligned.call.causal = true;
      EXPECT_TRUE(aligned.is_right());
    }
  });
}

TEST_P(Attention, NamesItsKernelInADryRun) {
  const ScopedVariable first("HEED_ATTENTION", "");
  Pool pool(Pool::Mode::dry);
  const AllocatorScope dry(pool);
  const Tensor x = Tensor::empty({2, 2, 128, 64}, DType::f32, device());
  const AttentionKernel kernel = attention_kernel({.q = x, .k = x, .v = x, .scale = -1});
  EXPECT_EQ(kernel.name, device() == Device::cpu ? "cpu" : "plain");
  EXPECT_FALSE(kernel.reason.empty());
  const Tensor half = Tensor::empty({2, 2, 256, 64}, DType::bf16, device());
  const AttentionKernel fast = attention_kernel({half, half, half});
  EXPECT_EQ(fast.reason.empty(), fast.name == "hopper" || fast.name == "cudnn");
  EXPECT_EQ(fast.reason.find("declined"), std::string::npos) << fast.reason;
}

TEST_P(Attention, ADryRunCountsTheScratchOfSmallHeads) {
  if (device() == Device::cpu) GTEST_SKIP() << "its scratch does not grow with the batch";
  for (const auto& [tier, dim] : {std::pair{"portable", 4},
                                  {"portable", 8},
                                  {"portable", 20},
                                  {"hopper", 24},
                                  {"hopper", 40},
                                  {"hopper", 72}}) {
    const ScopedVariable first("HEED_ATTENTION", tier);
    for (const bool deterministic : {false, true}) {
      Trial trial({2, 2, 2, 250, 250, dim, dim}, DType::f16, device());
      trial.call.deterministic = deterministic;
      if (attention_kernel(trial.call).name != tier) continue;
      const auto bytes = [&](Pool::Mode mode) {
        Pool pool(mode);
        const AllocatorScope scope(pool);
        launch<AttentionBackward>(trial);
        synchronize(device());
        return pool.reserved_bytes(device());
      };
      trial.run();
      const int64_t counted = bytes(Pool::Mode::dry), taken = bytes(Pool::Mode::real);
      EXPECT_TRUE(taken <= counted + counted / 10 && counted <= 2 * taken) << counted << " for " << taken;
    }
  }
}

HEED_ON_EACH_DEVICE(Attention);

TEST(AttentionArguments, AreRefusedByName) {
  const auto refuses = [](const auto& spoil, const std::vector<std::string>& words) {
    Trial trial({2, 4, 2, 5, 6, 8, 8}, DType::f32, Device::cpu);
    spoil(trial);
    EXPECT_TRUE(is_refused([&] { trial.run(); }, words));
  };
  const auto ids = [](const Shape& shape) { return Tensor::zeros(shape, DType::i64, Device::cpu); };
  refuses([](Trial& t) { t.call.q = t.random({2, 5, 8}); }, {"q must", "[2, 5, 8]"});
  refuses([](Trial& t) { t.call.k = t.random({2, 2, 6, 9}); }, {"k must", "[2, 2, 6, 9]"});
  refuses([](Trial& t) { t.call.k = t.random({2, 3, 6, 8}); }, {"heads of k", "got 3"});
  refuses([](Trial& t) { t.call.k = cast(t.call.k, DType::f16); }, {"k must", "fp16"});
  refuses([](Trial& t) { t.call.v = t.random({2, 2, 7, 8}); }, {"v must", "[2, 2, 7, 8]"});
  refuses([](Trial& t) { t.call.v = t.random({2, 2, 6, 257}); }, {"head size of v", "257"});
  refuses([](Trial& t) { t.call.bias = t.random({2, 5, 6}); }, {"bias", "[2, 4, 5, 6]", "[2, 5, 6]"});
  refuses([&](Trial& t) { t.call.bias = ids({6}); }, {"bias", "int64"});
  refuses([](Trial& t) { t.call.relative_bias = t.random({4, 8}); }, {"relative_bias", "[4, 8]"});
  refuses([](Trial& t) { t.call.alibi_slopes = t.random({2}); }, {"alibi_slopes", "[2]"});
  refuses([](Trial& t) { t.call.mask = t.random({5, 6}); }, {"mask", "boolean"});
  refuses([&](Trial& t) { t.call.key_lengths = ids({3}); }, {"key_lengths", "[3]"});
  refuses([&](Trial& t) { t.call.documents = ids({2, 6}); }, {"documents", "5 and 6"});
  refuses([](Trial& t) { t.call.window_left = -2; }, {"window", "-2"});
  refuses([](Trial& t) { t.call.scale = NAN; }, {"scale", "nan"});
  refuses([](Trial& t) { t.set_dropout(1); }, {"dropout", "got 1"});
  refuses([](Trial& t) { t.d_bias = t.random({6}); }, {"gradient of bias", "not given"});
  refuses([](Trial& t) { t.d_out = t.random({2, 4, 5, 7}); }, {"gradient of out", "[2, 4, 5, 7]"});

  Trial unsorted({1, 1, 1, 3, 3, 8, 8}, DType::f32, Device::cpu);
  unsorted.call.documents = Tensor::from(std::vector<int32_t>{0, 1, 0}, {1, 3});
  EXPECT_TRUE(is_refused([&] { unsorted.run(); }, {"documents", "0 after 1"}));
}

}  // namespace
}  // namespace heed::test
