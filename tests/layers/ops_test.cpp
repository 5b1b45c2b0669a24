#include "kernels/generate.h"
#include "layers/ops/attention.h"
#include "layers/ops/fused.h"
#include "layers/ops/gradient.h"
#include "support/gradients.h"

namespace heed::test {
namespace {

class Ops : public OnEachDevice {
 protected:
  static testing::AssertionResult is_right(const std::vector<Shape>& shapes, Var (*function)(const Inputs&)) {
    return has_right_gradients(function, shapes, device());
  }
  static Dropout some_dropout() { return {0.3F, Tensor::from<int64_t>({1, 2, 0}, {3}, device()), 5}; }
  static Tensor ids(const std::vector<int32_t>& values, const Shape& shape) {
    return Tensor::from(values, shape, device());
  }
  static Var counting(const Shape& shape) { return generate(shape, device(), Counting{}); }
};
HEED_ON_EACH_DEVICE(Ops);

TEST_P(Ops, ArithmeticBroadcasts) {
  EXPECT_TRUE(is_right({{2, 1, 3}, {4, 1}}, [](const Inputs& x) { return x[0] + x[1]; }));
  EXPECT_TRUE(is_right({{3}, {2, 3}}, [](const Inputs& x) { return x[0] - x[1]; }));
  EXPECT_TRUE(is_right({{2, 3}, {}}, [](const Inputs& x) { return x[0] * x[1]; }));
  EXPECT_TRUE(is_right({{2, 3}, {2, 1}}, [](const Inputs& x) { return x[0] / x[1]; }));
  EXPECT_TRUE(is_right({{5}}, [](const Inputs& x) { return x[0] * -3 + 2; }));
}

TEST_P(Ops, Functions) {
  EXPECT_TRUE(is_right({{9}}, [](const Inputs& x) { return exp(x[0]); }));
  EXPECT_TRUE(is_right({{9}}, [](const Inputs& x) { return log(abs(x[0])); }));
  EXPECT_TRUE(is_right({{9}}, [](const Inputs& x) { return sqrt(abs(x[0])); }));
  EXPECT_TRUE(is_right({{9}}, [](const Inputs& x) { return tanh(x[0]); }));
  EXPECT_TRUE(is_right({{9}}, [](const Inputs& x) { return sigmoid(x[0]); }));
  EXPECT_TRUE(is_right({{2, 6}}, [](const Inputs& x) { return activate(x[0], ActivationKind::gelu); }));
  EXPECT_TRUE(is_right({{2, 6}}, [](const Inputs& x) { return activate(x[0], ActivationKind::swiglu); }));
  EXPECT_TRUE(is_right({{2, 6}}, [](const Inputs& x) { return activate(x[0], ActivationKind::relu); }));
  EXPECT_TRUE(is_right({{2, 6}}, [](const Inputs& x) { return activate(x[0], ActivationKind::relu2); }));
  EXPECT_TRUE(is_right({{3, 1}}, [](const Inputs& x) { return where(ids({1, 0}, {2}), x[0], 7); }));
  EXPECT_TRUE(is_right({{3, 7}}, [](const Inputs& x) { return dropout(x[0], some_dropout()); }));
}

TEST_P(Ops, ACastsGradientHasTheInputsDtype) {
  const Var x = Var::with_gradient(full({2}, 3, DType::bf16, device()));
  Tape tape;
  tape.backward(sum(cast(x, DType::f32) * 2), full({}, 1, DType::f32, device()));
  EXPECT_EQ(x.grad->sum.dtype(), DType::bf16);
  EXPECT_EQ(values_of(x.grad->sum), (Values{2, 2}));
}

TEST_P(Ops, Shapes) {
  EXPECT_TRUE(is_right({{2, 3, 4}}, [](const Inputs& x) {
    return reshape(permute(x[0], {2, 0, 1}), {-1, 6});
  }));
  EXPECT_TRUE(is_right({{2, 3, 4}}, [](const Inputs& x) { return slice(transpose(x[0], 0, -1), 0, 1, 3); }));
  EXPECT_TRUE(is_right({{3, 1}}, [](const Inputs& x) { return expand(x[0], {2, 3, 4}); }));
  EXPECT_TRUE(is_right({{2, 3}, {2, 1}}, [](const Inputs& x) { return cat({x[0], x[1], x[0]}, -1); }));
  EXPECT_TRUE(is_right({{4, 3}}, [](const Inputs& x) { return embedding(x[0], ids({3, 0, 3, 1}, {2, 2})); }));
  EXPECT_EQ(values_of(cat({counting({2, 1}), counting({2, 2})}, 1).value), (Values{0, 0, 1, 1, 2, 3}));
}

TEST_P(Ops, Reductions) {
  EXPECT_TRUE(is_right({{2, 3}}, [](const Inputs& x) { return sum(x[0]); }));
  EXPECT_TRUE(is_right({{2, 3, 2}}, [](const Inputs& x) { return sum(x[0], 1) * mean(x[0], -1); }));
  EXPECT_TRUE(is_right({{5, 3}}, [](const Inputs& x) { return softmax(transpose(x[0], 0, 1)); }));
  EXPECT_TRUE(is_right({{2, 3, 4}, {4, 2}}, [](const Inputs& x) { return matmul(x[0], x[1]); }));
  EXPECT_TRUE(is_right({{2, 1, 3, 2}, {3, 2, 2}}, [](const Inputs& x) { return matmul(x[0], x[1]); }));
  EXPECT_EQ(values_of(mean(counting({2, 3}), 1).value), (Values{1, 4}));
  EXPECT_EQ(values_of(matmul(counting({1, 2}), counting({2, 2, 1})).value), (Values{1, 3}));
}

TEST_P(Ops, Losses) {
  EXPECT_TRUE(is_right({{2, 3}, {3}}, [](const Inputs& x) { return squared_error(x[0], x[1]); }));
  EXPECT_TRUE(is_right({{2, 3}}, [](const Inputs& x) { return absolute_error(x[0], x[0] * 3); }));
  EXPECT_TRUE(is_right({{3, 5}}, [](const Inputs& x) { return cross_entropy(x[0], ids({4, -1, 0}, {3})); }));
  EXPECT_EQ(values_of(squared_error(counting({3}), counting({1})).value), Values{5});
  EXPECT_EQ(values_of(absolute_error(counting({1}), counting({3})).value), Values{3});
}

TEST_P(Ops, AliasedInputsAndStridedGradientsAreOrdinary) {
  EXPECT_TRUE(is_right({{3, 3}}, [](const Inputs& x) { return x[0] + x[0] + x[0] * x[0]; }));
  EXPECT_TRUE(
      is_right({{3, 3}}, [](const Inputs& x) { return sum(matmul(x[0], transpose(x[0], 0, 1)) + x[0]); }));
  EXPECT_TRUE(is_right({{3, 3}, {3, 3}}, [](const Inputs& x) { return exp(x[0]) * (x[0] + x[1]); }));
  EXPECT_TRUE(is_right({{3, 3}}, [](const Inputs& x) { return sum(linear(x[0], x[0], {})); }));
}

TEST_P(Ops, Linear) {
  EXPECT_TRUE(is_right({{2, 3, 4}, {5, 4}, {5}}, [](const Inputs& x) { return linear(x[0], x[1], x[2]); }));
  EXPECT_TRUE(is_right({{3, 4}, {6, 4}}, [](const Inputs& x) { return linear(x[0], x[1], {}); }));
}

TEST_P(Ops, Mlp) {
  EXPECT_TRUE(is_right({{2, 3, 4}, {6, 4}, {6}, {5, 6}, {5}}, [](const Inputs& x) {
    return mlp(x[0], x[1], x[2], ActivationKind::gelu, x[3], x[4]);
  }));
  EXPECT_TRUE(is_right({{3, 4}, {6, 4}, {4, 3}},
                       [](const Inputs& x) { return mlp(x[0], {x[1]}, ActivationKind::swiglu, {x[2]}); }));
}

// Two stacked matrices of 3 and 5 rows, each with a change of rank 2.
TEST_P(Ops, ALowRankChangeIsTheSameOnTheWeightAndOnTheResult) {
  const std::vector<Shape> shapes = {{2, 3, 4}, {8, 4}, {4, 4}, {3, 2}, {5, 2}};
  static constexpr auto change = [](const Inputs& x) { return LowRank{x[2], {x[3], x[4]}, 0.5F}; };
  const auto on_weight = [](const Inputs& x) { return linear(x[0], {x[1], {}, change(x)}); };
  const auto on_result = [](const Inputs& x) { return change(x).add_to(linear(x[0], x[1], {}), x[0]); };
  EXPECT_TRUE(is_right(shapes, on_weight));
  EXPECT_TRUE(is_right(shapes, on_result));
  Inputs x;
  for (const Shape& shape : shapes) x.emplace_back(random_tensor(shape, DType::f32, device(), x.size()));
  const Var product = cat({matmul(x[3], slice(x[2], 0, 0, 2)), matmul(x[4], slice(x[2], 0, 2, 4))}, 0);
  const Values expected = values_of(linear(x[0], x[1] + product * 0.5F, {}).value);
  EXPECT_TRUE(is_close(on_weight(x).value, expected));
  EXPECT_TRUE(is_close(on_result(x).value, expected));
}

TEST_P(Ops, AddNorm) {
  EXPECT_TRUE(is_right({{3, 6}, {3, 6}, {6}, {6}}, [](const Inputs& x) {
    const Normalized y = add_norm(x[0], x[1], x[2], x[3], NormKind::layer, some_dropout());
    return y.sum * y.out;
  }));
  EXPECT_TRUE(is_right({{3, 6}, {6}},
                       [](const Inputs& x) { return add_norm({}, x[0], x[1], {}, NormKind::rms).out; }));
  EXPECT_TRUE(is_right({{3, 6}, {6}},
                       [](const Inputs& x) { return add_norm(x[0], x[0], x[1], {}, NormKind::rms).sum; }));
}

TEST_P(Ops, LinearCrossEntropyEqualsItsTwoHalves) {
  static const std::vector<int32_t> targets = {0, 6, -1, 3, 3, 2};
  EXPECT_TRUE(is_right({{2, 3, 4}, {7, 4}}, [](const Inputs& x) {
    return linear_cross_entropy(x[0], x[1], ids(targets, {2, 3}), 4);
  }));
  const Tensor x = random_tensor({6, 4}, DType::f32, device(), 1);
  const Tensor weight = random_tensor({7, 4}, DType::f32, device(), 2);
  const Values expected = values_of(cross_entropy(linear(x, weight, {}), ids(targets, {6})).value);
  for (const int64_t chunk : {0, 1, 4})
    EXPECT_TRUE(is_close(linear_cross_entropy(x, weight, ids(targets, {6}), chunk).value, expected));
}

TEST_P(Ops, LinearCrossEntropyCapsTheLogits) {
  static const std::vector<int32_t> targets = {0, 6, -1, 3, 3, 2};
  static constexpr float kCap = 1.5F;
  const auto loss = [](const Inputs& x) {
    return linear_cross_entropy(x[0], x[1], ids(targets, {6}), 4, kCap);
  };
  EXPECT_TRUE(is_right({{6, 4}, {7, 4}}, loss));
  const Inputs x = {random_tensor({6, 4}, DType::f32, device(), 1),
                    random_tensor({7, 4}, DType::f32, device(), 2)};
  const Var capped = tanh(linear(x[0], x[1], {}) * (1 / kCap)) * kCap;
  EXPECT_TRUE(is_close(loss(x).value, values_of(cross_entropy(capped, ids(targets, {6})).value)));
}

// On a GPU the first two chunks are large enough for Hopper's fused kernel, and the classes need padding.
// Without either, it keeps the logits for backward.
TEST_P(Ops, LinearCrossEntropyOfManyClassesHasTheGradientsOfItsHalves) {
  const bool is_cpu = device() == Device::cpu;
  const int64_t chunk = is_cpu ? 8 : 2120, rows = 2 * chunk + 5;
  const DType dtype = is_cpu ? DType::f32 : DType::bf16;
  std::vector<int32_t> targets(rows);
  const auto results = [&](bool is_one_op, bool in_chunks) {
    const int64_t classes = chunk + (in_chunks ? 3 : 0);
    for (int64_t i = 0; i < rows; ++i) targets[i] = static_cast<int32_t>(i * 5 % (classes + 1) - 1);
    const auto input = [&](int64_t height, unsigned seed, float deviation) {
      const Tensor values = random_tensor({height, 24}, dtype, device(), seed, deviation);
      return Var::with_gradient(is_one_op ? values : cast(values, DType::f32));
    };
    const Var x = input(rows, 1, 1), weight = input(classes, 2, 0.2F);
    const Tensor wanted = ids(targets, {rows});
    Tape tape;
    const Var loss = is_one_op ? linear_cross_entropy(x, weight, wanted, in_chunks ? chunk : 0)
                               : cross_entropy(linear(x, weight, {}), wanted);
    tape.backward(loss, full({}, 3, DType::f32, device()));
    return std::vector{values_of(loss.value), values_of(x.grad->sum), values_of(weight.grad->sum)};
  };
  for (const bool in_chunks : {true, false}) {
    const std::vector<Values> actual = results(true, in_chunks), expected = results(false, in_chunks);
    for (size_t i = 0; i < actual.size(); ++i)
      EXPECT_TRUE(is_close(actual[i], expected[i], rounding_tolerance(dtype))) << in_chunks << ' ' << i;
  }
}

TEST_P(Ops, Rotate) {
  EXPECT_TRUE(is_right({{1, 3, 2, 5}}, [](const Inputs& x) {
    return rotate(x[0], generate({3, 2, 2}, device(), Sinusoids{2}), 1);
  }));
}

TEST_P(Ops, HeadNorm) {
  EXPECT_TRUE(is_right({{2, 3, 4, 6}, {6}}, [](const Inputs& x) {
    const Heads heads = split_heads(x[0], 1);
    const Tensor waves = generate({3, 2, 3}, device(), Sinusoids{3});
    return head_norm(heads.q, x[1], waves) * head_norm(heads.k, x[1]) + heads.v;
  }));
  EXPECT_TRUE(is_right({{1, 2, 5, 3}, {5}}, [](const Inputs& x) {
    return transpose(head_norm(transpose(x[0], 2, 3), x[1]), 2, 3);
  }));
}

TEST_P(Ops, Attention) {
  static const auto call = [] {
    return AttentionCall{.causal = true, .scale = 0.7F, .dropout = some_dropout()};
  };
  const Shape packed = {2, 3, 4, 2};
  EXPECT_TRUE(
      is_right({packed}, [](const Inputs& x) { return full_attention(split_heads(x[0], 1), call()).out; }));
  EXPECT_TRUE(
      is_right({packed}, [](const Inputs& x) { return flash_attention(split_heads(x[0], 1), call()).out; }));
  EXPECT_TRUE(is_right({packed}, [](const Inputs& x) {
    const Heads heads = split_heads(x[0], 1);
    return flash_attention({heads.k, heads.k, heads.k}, call()).out * heads.k +
           flash_attention({heads.v, heads.k, heads.k}, call()).out;
  }));
  const Heads heads = split_heads(random_tensor({2, 37, 6, 5}, DType::f32, device(), 1), 1);
  EXPECT_TRUE(
      is_close(flash_attention(heads, call()).out.value, values_of(full_attention(heads, call()).out.value)));
}

TEST_P(Ops, Recompute) {
  EXPECT_TRUE(is_right({{2, 3}, {3}}, [](const Inputs& x) {
    const Inputs y = recompute(
        [](const Inputs& z) {
          return Inputs{tanh(z[0] * z[1]), z[0], exp(z[1])};
        },
        {exp(x[0]), x[1]});
    return y[0] * y[1] + x[0];
  }));
}

TEST_P(Ops, TheCheckFindsAWrongGradient) {
  EXPECT_FALSE(is_right({{4}}, [](const Inputs& x) {
    return record(x[0].value, {x[0].grad},
                  [dx = x[0].grad](const Tensor& dy) { add_gradient(dx, affine(dy, 1.02F)); });
  }));
}

TEST_P(Ops, RefusesMismatchedArguments) {
  const Var x = counting({2, 3});
  EXPECT_TRUE(is_refused([&] { linear(x, counting({4, 2}), {}); }, {"linear", "[2, 3]", "[4, 2]"}));
  EXPECT_TRUE(is_refused([&] { cat({x, counting({3, 3})}, 1); }, {"cat", "[3, 3]"}));
  EXPECT_TRUE(is_refused([&] { cross_entropy(x, ids({0}, {1})); }, {"target", "[1]"}));
  EXPECT_TRUE(is_refused([&] { add_norm({}, x, counting({2}), {}, NormKind::rms); }, {"weight", "[3]"}));
  EXPECT_TRUE(is_refused([&] { activate(x, ActivationKind::swiglu); }, {"even"}));
}

}  // namespace
}  // namespace heed::test
