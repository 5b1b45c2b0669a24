#include "kernels/attention/softmax/lopsided.h"

#include "trial.h"

namespace heed::test {
namespace {

class Lopsided : public OnEachDevice {
 protected:
  // Checks each size after body(trial). Every other one gets fp16 and the least shared memory.
  template <class Body>
  static void on_each(std::initializer_list<Sizes> all_sizes, const Body& body) {
    bool is_small = false;
    for (const Sizes& sizes : all_sizes) {
      is_small = !is_small;
      const ScopedVariable cap("HEED_MAX_SHARED_MEMORY", is_small ? "65536" : "");
      Trial trial(sizes, is_small ? DType::f16 : DType::bf16, device(), Layout::packed);
      body(trial);
      if (gpu_info().arch < 80 && !is_small) continue;
      EXPECT_EQ(attention_kernel(trial.call).name, "lopsided") << trial.call.q << trial.call.k;
      EXPECT_TRUE(trial.is_right());
    }
  }

  template <class Body>
  static void on_each_size(const Body& body) {
    on_each({{2, 8, 2, 1, 700, 128, 128},
             {2, 6, 2, 23, 333, 40, 24},
             {2, 2, 1, 3, 300, 256, 256},
             {2, 2, 1, 20, 130, 72, 128},
             {2, 4, 2, 300, 77, 64, 64},
             {2, 1, 1, 270, 40, 72, 96},
             {2, 2, 2, 129, 128, 24, 40},
             {2, 2, 1, 140, 3, 16, 16},
             {2, 4, 2, 2, 900, 16, 24},
             {2, 2, 2, 5, 700, 64, 64}},
            body);
  }

  static Tensor lengths(int64_t first, int64_t second) {
    return Tensor::from(std::vector{first, second}, {2}, device());
  }
};

TEST_P(Lopsided, WithoutOptions) {
  on_each_size([](Trial& /*trial*/) {});
}

TEST_P(Lopsided, WindowsAndDropout) {
  on_each_size([](Trial& t) {
    t.call.window_left = 90;
    t.call.window_right = 2;
    t.set_dropout(0.25F);
    t.d_lse = random_tensor(t.lse.shape(), DType::f32, device(), 9);
  });
}

TEST_P(Lopsided, SoftcapAndSinks) {
  on_each_size([](Trial& t) {
    t.call.softcap = 2;
    t.set_sinks(t.random({t.call.q.size(1)}));
  });
}

TEST_P(Lopsided, BiasesAndMasks) {
  on_each_size([](Trial& t) {
    const int64_t heads = t.call.q.size(1), queries = t.call.q.size(2), keys = t.call.k.size(2);
    Dice dice(1);
    std::vector<uint8_t> seen(2 * queries * keys);
    for (uint8_t& flag : seen) flag = dice.one_in(4) ? 0 : 1;
    t.call.mask = Tensor::from(seen, {2, 1, queries, keys}, device());
    t.set_bias(t.random({heads % 4 == 0 ? 2 : 1, heads, queries, keys}));
    t.set_table(cast(t.random({heads, 21}), DType::f32));
    t.call.alibi_slopes = t.random({heads}, 0.01F);
  });
}

TEST_P(Lopsided, KeyLengthsThatLeaveOneKeyOrNone) {
  on_each_size([](Trial& t) { t.call.key_lengths = lengths(0, 1); });
}

TEST_P(Lopsided, UnalignedTensorsAndMissingGradients) {
  on_each_size([](Trial& t) {
    for (Tensor* x : {&t.call.k, &t.d_out, &t.dv}) *x = laid_out(*x, Layout::odd_offset);
    (t.call.q.dtype() == DType::f16 ? t.dq : t.dk) = {};
    t.call.causal = true;
  });
}

TEST_P(Lopsided, IgnoresPaddingAndRepeatsBitForBit) {
  for (const Sizes& sizes : {Sizes{2, 4, 1, 2, 900, 64, 64}, Sizes{2, 4, 2, 500, 77, 64, 64}}) {
    Trial trial(sizes, DType::f16, device());
    trial.call.key_lengths = lengths(50, 37);
    trial.call.deterministic = true;
    const auto results = [&] {
      trial.run();
      return std::vector{values_of(trial.out), values_of(trial.dq), values_of(trial.dk), values_of(trial.dv)};
    };
    const auto expected = results();
    for (const Tensor& x : {trial.call.k, trial.call.v}) fill(x.slice(2, 50, sizes.keys), NAN);
    EXPECT_TRUE(results() == expected);
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, Lopsided, testing::Values(Device::cuda), testing::PrintToStringParamName());

AttentionCall call_of(const Sizes& s) {
  const auto tensor = [&](int64_t heads, int64_t length, int64_t dim) {
    const Shape shape = {s.batch, heads, length, dim};
    return Tensor::borrow(nullptr, shape, contiguous_strides(shape), DType::f16, Device::cuda);
  };
  return {tensor(s.heads, s.queries, s.dim), tensor(s.key_heads, s.keys, s.dim),
          tensor(s.key_heads, s.keys, s.value_dim)};
}

TEST(LopsidedPlan, FitsEveryGpuAndFillsIt) {
  for (const int64_t bytes : {65536, 101376, 232448}) {
    const GpuInfo gpu = {.arch = 80, .multiprocessors = 80, .shared_memory = bytes};
    for (const int64_t dim : {64, 128, 256}) {
      for (const int64_t queries : {1, 16}) {
        const flash::SplitKeysPlan plan(call_of({1, 8, 2, queries, 65536, dim, dim}), gpu);
        EXPECT_LE(plan.shared_bytes, bytes);
        EXPECT_GE(plan.rows * plan.row_tiles, 4 * queries);
        EXPECT_GE(2 * plan.row_tiles * plan.splits, 72);
      }
    }
    for (const bool is_backward : {false, true}) {
      const flash::FewKeysPlan plan(call_of({1, 2, 2, 65536, 77, 64, 64}), is_backward, gpu);
      EXPECT_LE(plan.shared_bytes, bytes);
      EXPECT_GE(2 * plan.splits, 72);
    }
    EXPECT_EQ(flash::SplitKeysPlan(call_of({4096, 8, 8, 1, 512, 64, 64}), gpu).splits, 1);
  }
}

}  // namespace
}  // namespace heed::test
