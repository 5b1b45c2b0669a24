#include "core/tensor.h"

#include <cmath>
#include <numeric>
#include <random>

#include "core/allocator.h"
#include "core/random.h"
#include "core/stream.h"
#include "support/devices.h"

namespace heed::test {
namespace {

// The element offsets that a view visits, in row-major order.
std::vector<int64_t> offsets_of(const Tensor& x) {
  std::vector<int64_t> offsets = {0};
  for (int axis = 0; axis < x.rank(); ++axis) {
    std::vector<int64_t> finer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < x.size(axis); ++i) finer.push_back(offset + i * x.stride(axis));
    }
    offsets = finer;
  }
  return offsets;
}

TEST(Tensor, AViewKeepsTheOrderOfElements) {
  std::mt19937 random(1);
  int views = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    Shape shape(4);
    for (int64_t& size : shape) size = 1 + static_cast<int64_t>(random() % 4);
    Tensor x = Tensor::empty(shape, DType::f32, Device::cpu);
    x = x.transpose(static_cast<int>(random() % 4), static_cast<int>(random() % 4));
    const int cut = static_cast<int>(random() % 4);
    x = x.slice(cut, 0, (x.size(cut) + 1) / 2);
    Shape wanted(3, 1);
    for (int64_t rest = x.count(); rest > 1;) {
      const int64_t factor = rest % 2 == 0 ? 2 : 3;
      wanted[random() % 3] *= factor;
      rest /= factor;
    }
    if (const std::optional<Tensor> view = x.try_view(wanted)) {
      ASSERT_EQ(offsets_of(*view), offsets_of(x)) << message(x, x.strides(), wanted);
      views += x.is_contiguous() ? 0 : 1;
    }
  }
  EXPECT_GT(views, 100);
}

TEST(Tensor, JoiningHeadsThatLieSideBySideTakesNoCopy) {
  const Tensor packed = Tensor::empty({2, 5, 9, 4}, DType::f32, Device::cpu);
  EXPECT_EQ(packed.slice(2, 3, 6).view({10, -1}).strides(), (Shape{36, 1}));
  EXPECT_FALSE(packed.transpose(1, 2).try_view({2, 45, 4}));
}

TEST(Tensor, RefusesWrongShapes) {
  const Tensor x = Tensor::empty({2, 3}, DType::f32, Device::cpu);
  EXPECT_TRUE(is_refused([&] { x.view({4, -1}); }, {"[2, 3]"}));
  EXPECT_TRUE(is_refused([&] { x.slice(1, 2, 4); }, {"2 to 4"}));
  EXPECT_TRUE(is_refused([&] { x.size(2); }, {"axis 2"}));
  EXPECT_TRUE(is_refused([&] { x.expand({2, 4}); }, {"[2, 4]"}));
  EXPECT_TRUE(is_refused([&] { x.permute({0, 0}); }, {"[0, 0]"}));
  EXPECT_TRUE(is_refused([&] { x.data<int32_t>(); }, {"int32", "fp32"}));
  EXPECT_TRUE(is_refused([] { Tensor::empty({1LL << 40, 1LL << 40}, DType::u8, Device::cpu); }, {"shape"}));
}

template <class Half>
void expect_nearest_even(uint16_t largest_finite) {
  const auto value_of = [](int bits) {
    return static_cast<float>(std::bit_cast<Half>(static_cast<uint16_t>(bits)));
  };
  for (int bits = 0; bits < largest_finite; ++bits) {
    const float middle = value_of(bits) + (value_of(bits + 1) - value_of(bits)) / 2;
    ASSERT_EQ(Half(value_of(bits)).bits, bits);
    ASSERT_EQ(Half(-value_of(bits)).bits, bits | 0x8000);
    ASSERT_EQ(Half(middle).bits, bits + bits % 2);
    ASSERT_EQ(Half(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(Half(std::nextafter(middle, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(static_cast<float>(Half(1.5F)), 1.5F);
  EXPECT_EQ(static_cast<float>(Half(INFINITY)), INFINITY);
  EXPECT_TRUE(std::isnan(static_cast<float>(Half(NAN))));
}

TEST(Half, RoundsToNearestEven) {
  expect_nearest_even<BFloat16>(0x7f7f);
  expect_nearest_even<Float16>(0x7bff);
  EXPECT_EQ(static_cast<float>(Float16(65519.0F)), 65504);
  EXPECT_EQ(static_cast<float>(Float16(65520.0F)), INFINITY);
}

// The known answer that Philox's authors publish for seven rounds.
TEST(Random, IsPhilox) {
  const RandomBits bits = philox(0, 0, 0, 0);
  EXPECT_EQ(std::vector(bits.word, bits.word + 4),
            (std::vector<uint32_t>{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48}));
}

using Memory = OnEachDevice;
HEED_ON_EACH_DEVICE(Memory);

TEST_P(Memory, APoolReusesFreedBlocksAndOutlivesThem) {
  Tensor survivor;
  {
    Pool pool;
    const AllocatorScope scope(pool);
    const void* first = Tensor::empty({1024}, DType::f32, device()).raw();
    survivor = Tensor::empty({1024}, DType::f32, device());
    EXPECT_EQ(survivor.raw(), first);
    EXPECT_NE(Tensor::empty({1024}, DType::f32, device()).raw(), first);
    EXPECT_EQ(pool.reserved_bytes(device()), 8192);
  }
  survivor.zero();
  EXPECT_EQ(survivor.to_vector<float>(), std::vector<float>(1024));
}

TEST_P(Memory, ADryPoolCountsWhatCouldNeverBeAllocated) {
  Pool pool(Pool::Mode::dry);
  const AllocatorScope scope(pool);
  Tensor::zeros({1LL << 46}, DType::f32, device());
  EXPECT_EQ(pool.reserved_bytes(device()), 1LL << 48);
}

TEST_P(Memory, AReplayRepeatsItsWorkOnNewContents) {
  const Stream stream(device());
  const StreamScope scope(stream);
  const Tensor input = Tensor::zeros({1}, DType::i32, device());
  const Tensor output = empty_like(input);
  CudaGraph replay(device());
  int calls = 0;
  for (int i = 0; i < 5; ++i) {
    input.copy_from(Tensor::from(std::vector{i}, {1}, device()));
    replay.run([&] {
      ++calls;
      output.copy_from(input);
    });
    EXPECT_EQ(output.to_vector<int32_t>()[0], i);
  }
  EXPECT_EQ(calls, device() == Device::cpu ? 5 : 2);
}

}  // namespace
}  // namespace heed::test
