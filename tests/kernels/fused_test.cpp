// On a GPU the shapes are just large enough for Hopper's kernel, end inside its tiles on every axis, and give
// some of its blocks a second tile. The expected values come from the separate kernels in fp32 on the CPU.
#include "kernels/fused/fused.h"
#include "kernels/softmax.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

Tensor exact(const Tensor& x) { return x ? cast(x.to(Device::cpu), DType::f32) : x; }

class Fused : public OnEachDevice {
 protected:
  static constexpr int64_t kDepth = 272;

  static DType dtype() { return device() == Device::cpu ? DType::f32 : DType::bf16; }
  static int64_t side() { return device() == Device::cpu ? 20 : 2112; }
  static Tensor random(const Shape& shape, unsigned seed, float deviation = 1) {
    return random_tensor(shape, dtype(), device(), seed, deviation);
  }
  static Tensor unwritten(const Shape& shape) { return poisoned(shape, dtype(), device()); }
};

TEST_P(Fused, MatmulAndActivation) {
  constexpr int64_t kDeep = 3072 + 16;  // which takes another kind of block
  for (const auto& [kind, depth] : {
           std::pair(ActivationKind::gelu, kDepth),
           {ActivationKind::swiglu, kDepth},
           {ActivationKind::relu2, kDepth},
           {ActivationKind::swiglu, kDeep},
       }) {
    SCOPED_TRACE(message("activation ", static_cast<int>(kind), ", depth ", depth));
    const int64_t width = side() * inputs_per_output(kind);
    const Tensor x = random({side(), depth}, 1),
                 weight = random({width, depth}, 2, depth == kDeep ? 0.03F : 0.1F);
    const Tensor bias = random({width}, 3);
    const Tensor hidden = unwritten({side(), width}), out = unwritten({side(), side()});
    const Tensor true_hidden = exact(unwritten(hidden.shape())), true_out = exact(unwritten(out.shape()));
    launch(Matmul{true_hidden, exact(x), exact(weight).transpose(0, 1), exact(bias)});
    launch(Activate{true_out, true_hidden, kind});
    launch(MatmulActivate{Matmul{hidden, x, weight.transpose(0, 1), bias}, {out, hidden, kind}});
    EXPECT_TRUE(is_close(hidden, values_of(true_hidden)));
    const double power = kind == ActivationKind::relu2 ? 2 : 1;  // A square doubles its input's rounding.
    EXPECT_TRUE(is_close(values_of(out), values_of(true_out), power * rounding_tolerance(dtype())));

    const Tensor alone = unwritten(out.shape());
    launch(MatmulActivate{{Matmul{hidden, x, weight.transpose(0, 1), bias}, {alone, hidden, kind}},
                          /*keeps_input=*/false});
    EXPECT_EQ(values_of(alone), values_of(out));
  }
}

TEST_P(Fused, MatmulAndActivationsGradient) {
  for (const ActivationKind kind : {ActivationKind::gelu, ActivationKind::swiglu, ActivationKind::relu2}) {
    const int64_t width = side() * inputs_per_output(kind);
    const Tensor dy = random({side(), kDepth}, 1), weight = random({kDepth, side()}, 2, 0.1F);
    const Tensor hidden = random({side(), width}, 3, 2);
    const Tensor between = unwritten({side(), side()}), dx = unwritten(hidden.shape());
    const Tensor d_bias = full({width}, 9, DType::f32, device());
    const Tensor true_between = exact(unwritten(between.shape())), true_dx = exact(unwritten(dx.shape()));
    const Tensor true_d_bias = full({width}, 9, DType::f32, Device::cpu);
    launch(Matmul{true_between, exact(dy), exact(weight)});
    launch(ActivateBackward{true_dx, true_d_bias, true_between, exact(hidden), kind});
    launch(MatmulActivateBackward{Matmul{between, dy, weight}, {dx, d_bias, between, hidden, kind}});
    EXPECT_TRUE(is_close(dx, values_of(true_dx)));
    EXPECT_TRUE(is_close(values_of(d_bias), values_of(true_d_bias), rounding_tolerance(dtype())));

    launch(MatmulActivateBackward{Matmul{between, dy, weight}, {hidden, {}, between, hidden, kind}});
    EXPECT_EQ(values_of(hidden), values_of(dx)) << "in place";
  }
}

TEST_P(Fused, MatmulAndCrossEntropy) {
  const int64_t rows = side() + 3, width = side() + 8, classes = width - 3;
  // Sums of these products are exact in any order, so every way rounds them to the same logits.
  const auto coarse = [](const Tensor& t) { return cast(cast(cast(t, DType::i32), DType::f32), dtype()); };
  const Tensor x = coarse(random({rows, kDepth}, 1));
  const Tensor weight = affine(coarse(random({width, kDepth}, 2)), 0.25F);
  std::vector<int32_t> wanted(rows);
  for (int64_t i = 0; i < rows; ++i) wanted[i] = static_cast<int32_t>(i * 7 % classes);
  wanted[1] = -1;
  wanted[2] = static_cast<int32_t>(classes - 1);
  copy(x.select(0, 3), affine(x.select(0, 3), 64));              // a loss that no exponential holds
  copy(x.select(0, 4), affine(weight.select(0, wanted[4]), 8));  // and one of 0
  const Tensor targets = Tensor::from(wanted, {rows});

  // Under the larger cap, too, row 3's exponentials are too large for the fused kernel's sums.
  for (const float cap : {0.0F, 4.0F, 64.0F}) {
    SCOPED_TRACE(cap);
    const Tensor losses = poisoned({rows}, DType::f32, device()),
                 factors = poisoned({rows, 1}, DType::f32, device());
    const Tensor d_logits = unwritten({rows, width}),
                 true_losses = Tensor::empty({rows}, DType::f32, Device::cpu);
    Tensor logits = Tensor::empty({rows, width}, DType::f32, Device::cpu);
    launch(Matmul{logits, exact(x), exact(weight).transpose(0, 1)});
    logits = exact(cast(logits, dtype()));
    launch(CrossEntropy{true_losses, logits, targets, classes, /*gradient=*/true, cap});
    launch(MatmulCrossEntropy{losses, d_logits, factors, x, weight, targets.to(device()), classes, cap});
    EXPECT_GT(values_of(true_losses)[3], cap > 0 ? 0.9 * cap : 100);
    const auto tamed = [](const Tensor& loss) {
      return values_of(map(MapOp::log, affine(loss, 1, 1)));
    };  // for row 3
    // A GPU's tanh may be off by 2^-11 of its value. Nearly all logits lie within 16.
    const double error = dtype() == DType::f32 ? 0 : std::min(cap, 16.0F) * 0x1p-11;
    EXPECT_TRUE(is_close(tamed(losses), tamed(true_losses), rounding_tolerance(DType::f32) + error));
    EXPECT_TRUE(is_close(values_of(map(MapOp::multiply, exact(d_logits), exact(factors))), values_of(logits),
                         rounding_tolerance(dtype()) + error));
  }
}

TEST_P(Fused, RefusesAnActivationOfAnotherMatrix) {
  const Tensor x = random({4, 4}, 1), out = unwritten({4, 4});
  EXPECT_TRUE(is_refused(
      [&] {
        launch(MatmulActivate{Matmul{out, x, x}, {out, x, ActivationKind::gelu}});
      },
      {"fused"}));
}

HEED_ON_EACH_DEVICE(Fused);

}  // namespace
}  // namespace heed::test
