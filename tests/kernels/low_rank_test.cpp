#include "kernels/low_rank.h"

#include "kernels/gpu/device.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

class LowRankSum : public OnEachDevice {
 protected:
  static std::vector<DType> dtypes() {
    if constexpr (kHasCuda) {
      if (device() == Device::cuda && usable_arch() < 80) return {DType::f32, DType::f16};
    }
    return float_dtypes(device());
  }
};
HEED_ON_EACH_DEVICE(LowRankSum);

TEST_P(LowRankSum, IsWithinOneStepOfTheExactSum) {
  struct Case {
    Shape rows;
    int64_t columns, rank;
  };
  for (const DType dtype : dtypes()) {
    for (const auto& [rows, columns, rank] : std::vector<Case>{{{1}, 1, 1},
                                                               {{5, 70}, 13, 3},
                                                               {{128, 64, 64}, 256, 16},
                                                               {{65, 1, 9}, 264, 40},
                                                               {{160, 32}, 128, 32}}) {
      SCOPED_TRACE(message(dtype, rows, columns));
      AddLowRank kernel = {.a = random_tensor({std::ssize(rows) * rank, columns}, dtype, device(), 1),
                           .scale = 0.25F};
      const Values a = values_of(kernel.a);
      Values expected;
      for (int64_t first = 0; const int64_t count : rows) {
        const Values b =
            values_of(kernel.b.emplace_back(random_tensor({count, rank}, dtype, device(), count)));
        for (int64_t i = 0; i < count * columns; ++i) {
          double& sum = expected.emplace_back();
          for (int64_t k = 0; k < rank; ++k)
            sum += 0.25 * b[i / columns * rank + k] * a[(first + k) * columns + i % columns];
        }
        first += rank;
      }
      kernel.weight = random_tensor({std::ssize(expected) / columns, columns}, dtype, device(), 2);
      kernel.out = full(kernel.weight.shape(), NAN, dtype, device());
      launch(kernel);
      const Values weight = values_of(kernel.weight), out = values_of(kernel.out);
      const double step = dtype == DType::bf16 ? 0x1p-7 : dtype == DType::f16 ? 0x1p-10 : 0;
      for (size_t i = 0; i < out.size(); ++i)
        ASSERT_NEAR(out[i], weight[i] + expected[i], step * std::abs(weight[i] + expected[i]) + 1e-5) << i;

      kernel.scale = 0;
      launch(kernel);
      EXPECT_EQ(values_of(kernel.out), weight);

      kernel.scale = 1;
      fill(kernel.a, NAN);
      launch(kernel);
      EXPECT_TRUE(std::ranges::all_of(values_of(kernel.out), [](double x) { return std::isnan(x); }));
    }
  }
}

// The change is a sixteenth of fp16's step, so rounding to nearest would leave every weight as it was.
TEST_P(LowRankSum, KeepsATinyChangeInTheMeanOfEachRowAndColumn) {
  constexpr int64_t kLong = 1 << 16, kShort = 8;
  constexpr float kChange = 0x1p-14F;
  for (const DType dtype : dtypes()) {
    for (const Shape& shape : {Shape{kLong, kShort}, Shape{kShort, kLong}}) {
      const auto filled = [&](const Shape& own, float value) { return full(own, value, dtype, device()); };
      const AddLowRank kernel = {filled(shape, NAN),
                                 filled(shape, -1.5F),
                                 {filled({shape[0], 1}, 1)},
                                 filled({1, shape[1]}, 1),
                                 kChange};
      launch(kernel);
      Values shares(kShort);
      for (int64_t i = 0; const double value : values_of(kernel.out)) {
        shares[shape[0] == kLong ? i % kShort : i / kLong] += (value + 1.5) / kChange / kLong;
        ++i;
      }
      // In bf16 one weight in 128 moves, so a share's standard deviation is 0.044.
      EXPECT_TRUE(is_close(shares, Values(kShort, 1), 0.2)) << message(dtype, shape);
    }
  }
}

}  // namespace
}  // namespace heed::test
