// What launch() does with a kernel's cost and scratch.
#include <gtest/gtest.h>

#include "kernels/attention/softmax/attention.h"
#include "kernels/matmul.h"

namespace heed::test {
namespace {

TEST(Cost, CountsArithmeticAndTraffic) {
  const auto tensor = [](const Shape& shape) { return Tensor::empty(shape, DType::f32, Device::cpu); };
  const Matmul matmul = {
      .out = tensor({2, 5}), .a = tensor({2, 3}), .b = tensor({1, 5}).expand({3, 5}), .accumulate = true};
  const Cost cost = matmul.cost();
  EXPECT_EQ(cost.suffix, " 2×3×5");
  EXPECT_EQ(cost.flops, 60);
  EXPECT_EQ(cost.bytes, 4 * (10 + 10 + 6 + 5));
  const Tensor heads = tensor({1, 2, 4, 8});
  const AttentionForward attention = {
      .out = heads, .call = {.q = heads, .k = heads, .v = heads, .causal = true, .window_left = 1}};
  EXPECT_EQ(attention.cost().flops, 2 * (1 + 2 + 2 + 2) * 4 * 8);
}

// It has no cost(), as the manual's recipe has none.
struct Hungry {
  int* runs;

  static Device check() { return Device::cpu; }
  void cpu() const { ++*runs; }
  void cuda() const {}
  static int64_t scratch() { return 4096; }
};

TEST(Launch, ADryRunCountsScratchAndRunsNothing) {
  for (const bool is_dry : {true, false}) {
    Pool pool(is_dry ? Pool::Mode::dry : Pool::Mode::real);
    const AllocatorScope scope(pool);
    int runs = 0;
    launch(Hungry{&runs});
    launch(Hungry{&runs});
    EXPECT_EQ(runs, is_dry ? 0 : 2);
    EXPECT_EQ(pool.reserved_bytes(Device::cpu), is_dry ? 4096 : 0);
  }
}

}  // namespace
}  // namespace heed::test
