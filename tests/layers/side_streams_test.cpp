#include "core/side_streams.h"

#include "layers/ops/fused.h"
#include "layers/ops/general.h"
#include "layers/parameters.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

class Aside : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Aside);

// The weight is used by layers that add aside, by one that does not, and through a value made of it.
TEST_P(Aside, ChangesNoBitOfASharedParametersGradient) {
  constexpr int64_t kWidth = 96;
  const Stream stream(device());
  const StreamScope on_stream(stream);
  Parameters parameters;
  const Var& weight = parameters.add("weight", {kWidth, kWidth}, {.deviation = 0.1F});
  const Var& bias = parameters.add("bias", {kWidth}, {.mean = 1});
  const Var& a = parameters.add("a", {8, kWidth}, {.deviation = 0.1F});
  const Var& b = parameters.add("b", {kWidth / 2, 4}, {.deviation = 0.1F});
  parameters.allocate(device(), DType::f32, 1);
  parameters.allocate_gradients();
  const Tensor input = random_tensor({device() == Device::cpu ? 40 : 20000, kWidth}, DType::f32, device(), 2);
  const LowRank change = {a, {b, b}, 2};
  const auto pass = [&] {
    parameters.gradients().zero();
    Tape tape;
    Var x = input;
    for (int i = 0; i < 4; ++i) {
      x = mlp(matmul(x, weight) + bias, {weight, bias}, ActivationKind::gelu, {weight, bias, change});
      x = change.add_to(linear(x, {weight, {}, change}), x);
      x = add_norm({}, linear(x, weight * 0.5F, bias * 2.0F), bias, bias, NormKind::layer).out;
    }
    tape.backward(sum(x * input), full({}, 1, DType::f32, device()));
  };
  Pool pool;
  const AllocatorScope in_pool(pool);
  pass();
  const Values expected = values_of(parameters.gradients());

  SideStreams side_streams;
  CudaGraph replay(device());
  for (int i = 0; i < 3; ++i) {
    replay.run([&] { side_streams.during(pass); });
    EXPECT_EQ(values_of(parameters.gradients()), expected) << "pass " << i;
  }
}

}  // namespace
}  // namespace heed::test
