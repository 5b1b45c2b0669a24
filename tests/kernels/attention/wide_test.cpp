#include "kernels/attention/softmax/wide.h"

#include <set>

#include "kernels/attention/softmax/problem.h"
#include "trial.h"

namespace heed::test {
namespace {

using flash::wide::Band;
using flash::wide::kStep;
using flash::wide::Schedule;

class Wide : public OnEachDevice {
 protected:
  // Checks each kernel's sizes after body(trial), in bf16 and fp16 by turns.
  template <class Body>
  static void on_each_size(const Body& body) {
    if (!TierTarget::current().has_hopper) GTEST_SKIP() << "hopper_wide needs Hopper";
    bool is_half = false;
    for (const Sizes& sizes : {Sizes{2, 2, 1, 200, 330, 256, 256}, Sizes{2, 1, 1, 333, 270, 192, 128},
                               Sizes{2, 1, 1, 140, 170, 136, 160}}) {
      is_half = !is_half;
      Trial trial(sizes, is_half ? DType::f16 : DType::bf16, device(), Layout::packed);
      body(trial);
      EXPECT_EQ(attention_kernel(trial.call).name, "hopper_wide") << trial.call.q << trial.call.k;
      EXPECT_TRUE(trial.is_right());
    }
  }
};

TEST_P(Wide, CausalWithAGradientOfTheLogSumExp) {
  on_each_size([](Trial& t) {
    t.call.causal = true;
    t.d_lse = random_tensor(t.lse.shape(), DType::f32, device(), 9);
  });
}

TEST_P(Wide, WindowSoftcapAndDropout) {
  on_each_size([](Trial& t) {
    t.call.window_left = 90;
    t.call.window_right = 2;
    t.call.softcap = 2;
    t.set_dropout(0.25F);
  });
}

TEST_P(Wide, MaskKeyLengthsSoftcapAndDropout) {
  on_each_size([](Trial& t) {
    const int64_t heads = t.call.q.size(1), queries = t.call.q.size(2), keys = t.call.k.size(2);
    Dice dice(1);
    std::vector<uint8_t> seen(heads * queries * keys);
    for (int64_t i = 0; i < std::ssize(seen); ++i) {
      const int64_t kind = (i / keys / 128 + i % keys / 100) % 3;
      seen[i] = kind == 0 || (kind == 1 && !dice.one_in(4)) ? 1 : 0;
    }
    t.call.mask = Tensor::from(seen, {1, heads, queries, keys}, device());
    t.call.key_lengths = Tensor::from(std::vector<int64_t>{keys - 5, 3}, {2}, device());
    t.call.softcap = 2;
    t.set_dropout(0.25F);
  });
}

TEST_P(Wide, UnalignedTensorsAndMissingGradients) {
  on_each_size([](Trial& t) {
    for (Tensor* x : {&t.call.k, &t.out, &t.d_out, &t.dv}) *x = laid_out(*x, Layout::odd_offset);
    (t.call.q.dtype() == DType::f16 ? t.dq : t.dk) = {};
  });
}

TEST_P(Wide, IgnoresPaddingAndRepeatsBitForBit) {
  on_each_size([](Trial& t) {
    t.call.key_lengths = Tensor::from(std::vector{100, 37}, {2}, device());
    t.call.deterministic = true;
    Trial padded = t;
    for (Tensor* x : {&padded.call.k, &padded.call.v}) {
      *x = laid_out(*x, Layout::bthd);
      fill(x->slice(2, 100, x->size(2)), NAN);
    }
    const auto results = [](const Trial& trial) {
      trial.run();
      return std::vector{values_of(trial.out), values_of(trial.dq), values_of(trial.dk), values_of(trial.dv)};
    };
    EXPECT_TRUE(results(padded) == results(t));
  });
}

INSTANTIATE_TEST_SUITE_P(Devices, Wide, testing::Values(Device::cuda), testing::PrintToStringParamName());

AttentionBackward backward_of(const Sizes& s) {
  const auto tensor = [&](int64_t heads, int64_t length, int64_t dim) {
    const Shape shape = {s.batch, heads, length, dim};
    return Tensor::borrow(nullptr, shape, contiguous_strides(shape), DType::f16, Device::cuda);
  };
  AttentionBackward backward = {tensor(s.heads, s.queries, s.dim), tensor(s.key_heads, s.keys, s.dim),
                                tensor(s.key_heads, s.keys, s.value_dim)};
  backward.call = {backward.dq, backward.dk, backward.dv};
  return backward;
}

TEST(WidePlan, TheBandHasAPlaceForEachTileThatIsSeenAndHoldsNoOther) {
  Dice dice(1);
  for (int i = 0; i < 500; ++i) {
    AttentionCall call = backward_of({1, 1, 1, dice.between(1, 700), dice.between(1, 700), 256, 256}).call;
    call.causal = dice.one_in(2);
    call.window_left = dice.one_in(2) ? -1 : dice.between(0, 400);
    call.window_right = dice.one_in(2) ? -1 : dice.between(0, 400);
    const Band band(call);
    const flash::Pattern pattern = flash::Problem(call).pattern;
    std::set<int64_t> places;
    for (int row = 0; row < band.rows; ++row) {
      const Span seen =
          pattern.reach_of(0, Span{row * kStep, (row + 1) * kStep} & Span{0, pattern.queries}).some;
      for (int column = 0; column < band.columns; ++column) {
        ASSERT_EQ(band.holds(row, column), !(seen & Span{column * kStep, (column + 1) * kStep}).is_empty());
        if (!band.holds(row, column)) continue;
        ASSERT_TRUE(places.insert(band.index(row, column)).second);
      }
    }
    ASSERT_GE(*places.begin(), 0);
    ASSERT_LT(*places.rbegin(), band.size());
  }
}

TEST(WidePlan, KeptScoresStayLinearInTheLengthAndFillWholeTasks) {
  Dice dice(2);
  int keeping = 0;
  for (int i = 0; i < 500; ++i) {
    const int64_t key_heads = dice.between(1, 8), group = dice.between(1, 12);
    const int64_t length = dice.between(64, 128) << dice.between(0, 11);
    const AttentionBackward backward =
        backward_of({dice.between(1, 8), key_heads * group, key_heads, length, length, 256, 256});
    const Schedule schedule(backward, 132);
    ASSERT_EQ(group % schedule.splits, 0);
    EXPECT_EQ(schedule.kept_heads % (group / schedule.splits), 0);
    EXPECT_LE(schedule.kept_heads * Band(backward.call).size() * kStep * kStep, 6 * backward.dq.count());
    keeping += schedule.kept_heads > 0 ? 1 : 0;
  }
  EXPECT_GT(keeping, 100);
}

}  // namespace
}  // namespace heed::test
