// flash_attention and full_attention, against each other and against finite differences.
#include <bitset>

#include "layers/ops/attention.h"
#include "support/gradients.h"

namespace heed::test {
namespace {

constexpr std::array kOps = {flash_attention, full_attention};

enum Option : uint8_t {
  kCausal,
  kWindow,
  kMask,
  kLengths,
  kDocuments,
  kBias,
  kTable,
  kAlibi,
  kDropout,
  kLse,
  kSoftcap,
  kSinks,
  kMemory,
  kOptions
};
using Options = std::bitset<kOptions>;

// A random call with the given options. Its inputs are q, k, v, and any of the bias, the table, the sinks and
// the memory.
struct Case {
  std::vector<Shape> shapes;
  AttentionCall call;
  Options options;

  Case(Options chosen, unsigned seed, int longest, Device device) : options(chosen) {
    std::mt19937 random(seed);
    const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
    const int64_t batch = up_to(2), kv_heads = up_to(2), heads = kv_heads * up_to(3),
                  size = up_to(longest / 2);
    const int64_t keys = up_to(longest), queries = options[kDocuments] ? keys : up_to(longest);
    const auto any_broadcast = [&] {
      Shape shape = {batch, heads, queries, keys};
      for (int64_t& axis : shape) axis = up_to(3) == 1 ? 1 : axis;
      return Shape(shape.begin() + up_to(3) - 1, shape.end());
    };
    shapes = {
        {batch, heads, queries, size}, {batch, kv_heads, keys, size}, {batch, kv_heads, keys, up_to(5)}};
    if (options[kBias]) shapes.push_back(any_broadcast());
    if (options[kTable]) shapes.push_back({heads, 2 * up_to(longest) - 1});

    if (options[kSinks]) shapes.push_back({heads});
    if (options[kMemory]) {
      const int64_t count = up_to(6);
      shapes.insert(shapes.end(), {{kv_heads, count, size}, {kv_heads, count, shapes[2][3]}});
    }

    call.softcap = options[kSoftcap] ? 1.5F : 0;
    call.scale = 1 / std::sqrt(static_cast<float>(size + 1));
    call.causal = options[kCausal];
    if (options[kWindow]) call.window_left = up_to(keys + 1) - 2, call.window_right = up_to(keys + 1) - 2;
    if (options[kAlibi])
      call.alibi_slopes = map(MapOp::abs, random_tensor({heads}, DType::f32, device, seed, 0.3F));
    if (options[kDropout]) call.dropout = {0.3F, Tensor::from<int64_t>({1, 2, 0}, {3}, device), 5};
    if (options[kMask]) {
      const Shape shape = any_broadcast();
      std::vector<uint8_t> seen(count_of(shape));
      for (uint8_t& one : seen) one = up_to(4) - 1;
      call.mask = Tensor::from(seen, shape, device);
    }
    if (options[kLengths]) {
      std::vector<int64_t> lengths(batch);
      for (int64_t& length : lengths) length = up_to(keys + 2) - 1;
      call.key_lengths = Tensor::from(lengths, {batch}, device);
    }
    if (options[kDocuments]) {
      std::vector<int64_t> ids(batch * keys);
      for (int64_t last = int64_t{1} << 40; int64_t & id : ids) id = last += up_to(4) / 4;  // beyond fp32
      call.documents = Tensor::from(ids, {batch, keys}, device);
    }
  }

  // The output, and beside it the lse wherever that is finite.
  Var run(decltype(&flash_attention) op, const Inputs& x) const {
    size_t used = 3;
    const auto next = [&](Option option) { return options[option] ? x[used++] : Var(); };
    const Attended result =
        op({x[0], x[1], x[2]}, call,
           {next(kBias), next(kTable), options[kLse], next(kSinks), next(kMemory), next(kMemory), 6});
    if (!options[kLse]) return result.out;
    const Var lse = reshape(result.lse, with_width(result.out.shape(), 1));
    return cat({result.out, where(map(MapOp::exp, lse.value), lse, -1)}, -1);
  }

  // The result, then each input's gradient.
  std::vector<Values> outcome(decltype(&flash_attention) op, DType dtype, Device device) const {
    Inputs inputs;
    for (const Shape& shape : shapes)
      inputs.push_back(Var::with_gradient(random_tensor(shape, dtype, device, inputs.size())));
    Tape tape;
    const Var result = run(op, inputs);
    tape.backward(result, random_tensor(result.shape(), dtype, device, 9, 0.25F));
    std::vector<Values> all = {values_of(result.value)};
    for (const Var& input : inputs) all.push_back(values_of(input.grad->sum));
    return all;
  }
};

class AttentionOps : public OnEachDevice {
 protected:
  static Var random(const Shape& shape, unsigned seed) {
    return random_tensor(shape, DType::f32, device(), seed);
  }
  // Each option alone, and then any mix of them.
  static Options options_for(unsigned seed) {
    return seed < kOptions ? Options().set(seed) : Options(std::mt19937(seed + 1000)());
  }
};
HEED_ON_EACH_DEVICE(AttentionOps);

TEST_P(AttentionOps, GradientsMatchFiniteDifferences) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    const Case trial(options_for(seed), seed, 5, device());
    for (const auto op : kOps) {
      EXPECT_TRUE(
          has_right_gradients([&](const Inputs& x) { return trial.run(op, x); }, trial.shapes, device()))
          << seed;
    }
  }
}

TEST_P(AttentionOps, FullAgreesWithFlash) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    const Case trial(options_for(seed), seed, 70, device());
    for (const DType dtype : float_dtypes(device())) {
      const auto flash = trial.outcome(flash_attention, dtype, device());
      const auto full = trial.outcome(full_attention, dtype, device());
      for (size_t i = 0; i < flash.size(); ++i) {
        EXPECT_TRUE(is_close(full[i], flash[i], 8 * rounding_tolerance(dtype)))
            << " in tensor " << i << ", seed " << seed << ", " << dtype;
      }
    }
  }
}

TEST_P(AttentionOps, TheLseAloneHasAGradient) {
  for (const auto op : kOps) {
    EXPECT_TRUE(has_right_gradients(
        [&](const Inputs& x) {
          return op({x[0], x[1], x[1].value}, {}, {.bias = x[2], .return_lse = true}).lse;
        },
        {{1, 2, 3, 2}, {1, 1, 4, 2}, {3, 4}}, device()));
  }
}

TEST_P(AttentionOps, FullReturnsItsWeightsWithAGradient) {
  const Var zeros = Tensor::zeros({1, 1, 3, 2}, DType::f32, device());
  const Attended result = full_attention({zeros, slice(zeros, 2, 0, 2), slice(zeros, 2, 0, 2)},
                                         {.causal = true}, {.return_lse = true});
  EXPECT_TRUE(is_close(result.weights.value, {0, 0, 1, 0, 0.5, 0.5}));
  EXPECT_TRUE(is_close(result.lse.value, {-kInfinity, 0, std::log(2)}));
  EXPECT_TRUE(has_right_gradients(
      [](const Inputs& x) {
        return full_attention({x[0], x[1], x[1]}, {}).weights;
      },
      {{1, 2, 3, 2}, {1, 1, 4, 2}}, device()));
}

TEST_P(AttentionOps, ALargeBiasDoesNotRoundTheScoresAway) {
  for (const DType dtype : float_dtypes(device())) {
    const Var x = random_tensor({1, 1, 9, 4}, dtype, device(), 1, 0.5F);
    const Attended plain = full_attention({x, x, x}, {}, {.return_lse = true});
    const Attended shifted = full_attention({x, x, x}, {.relative_bias = full({1, 1}, 100, dtype, device())},
                                            {.return_lse = true});
    EXPECT_TRUE(is_close(shifted.out.value, values_of(plain.out.value)));
    EXPECT_TRUE(is_close(shifted.lse.value, values_of((plain.lse + 100).value)));
  }
}

TEST_P(AttentionOps, MergedCallsAreOneSoftmax) {
  // The first item sees no key at all, and the second only keys of the first call.
  const Tensor mask = Tensor::from<uint8_t>({0, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 1}, {3, 1, 1, 4}, device());
  for (const auto op : kOps) {
    const auto part = [&](const Inputs& x, int64_t begin, int64_t end) {
      return op({x[0], slice(x[1], 2, begin, end), slice(x[2], 2, begin, end)},
                {.mask = mask.slice(3, begin, end)}, {.return_lse = true});
    };
    const auto merged = [&](const Inputs& x) { return merge_attention(part(x, 0, 3), part(x, 3, 4)); };
    const std::vector<Shape> shapes = {{3, 2, 2, 2}, {3, 1, 4, 2}, {3, 1, 4, 3}};
    const Inputs x = {random(shapes[0], 1), random(shapes[1], 2), random(shapes[2], 3)};
    EXPECT_TRUE(is_close(merged(x).value, values_of(part(x, 0, 4).out.value)));
    EXPECT_TRUE(has_right_gradients(merged, shapes, device()));
  }
}

// Stored runs depend on the memory's dropout mask.
TEST_P(AttentionOps, MemoryKeysEqualACallOfTheirOwn) {
  const Heads heads = {random({2, 4, 19, 5}, 1), random({2, 2, 7, 5}, 2), random({2, 2, 7, 3}, 3)};
  const Var keys = random({2, 11, 5}, 4), values = random({2, 11, 3}, 5);
  const Heads memory = {heads.q, expand(keys, {2, 2, 11, 5}), expand(values, {2, 2, 11, 3})};
  const auto at_site = [&](uint32_t site) -> AttentionCall {
    return {.dropout = {0.3F, Tensor::from<int64_t>({1, 2, 6}, {3}, device()), site, 2}};
  };
  for (const auto op : kOps) {
    const Var merged = merge_attention(op(heads, at_site(5), {.return_lse = true}),
                                       op(memory, at_site(9), {.return_lse = true}));
    const Var fused =
        op(heads, at_site(5), {.memory_keys = keys, .memory_values = values, .memory_site = 9}).out;
    EXPECT_TRUE(is_close(fused.value, values_of(merged.value)));
  }
}

TEST_P(AttentionOps, BothRefuseTheSameCalls) {
  const Var x = random({1, 2, 3, 4}, 1);
  const Tensor ids = Tensor::from<int32_t>({0, 1, 0}, {1, 3}, device());
  for (const auto op : kOps) {
    const auto refuses = [&](const char* word, const Heads& heads, const AttentionCall& call,
                             const AttentionExtras& extras = {}) {
      return is_refused([&] { op(heads, call, extras); }, {"attention: ", word});
    };
    EXPECT_TRUE(refuses("q must be", {random({3, 4}, 1), x, x}, {}));
    EXPECT_TRUE(refuses("must divide", {slice(x, 1, 0, 1), x, x}, {}));
    EXPECT_TRUE(refuses("bias must broadcast", {x, x, x}, {}, {.bias = random({2, 1, 1, 1}, 1)}));
    EXPECT_TRUE(refuses("odd length", {x, x, x}, {}, {.relative_bias = random({2, 4}, 1)}));
    EXPECT_TRUE(refuses("mask", {x, x, x}, {.mask = ids}));
    EXPECT_TRUE(refuses("as many queries", {slice(x, 2, 0, 2), x, x}, {.documents = ids}));
    EXPECT_TRUE(refuses("window", {x, x, x}, {.window_left = -2}));
    EXPECT_TRUE(refuses("scale", {x, x, x}, {.scale = kInfinity}));
    EXPECT_TRUE(refuses("softcap", {x, x, x}, {.softcap = -1}));
    EXPECT_TRUE(refuses("sinks must be [2]", {x, x, x}, {}, {.sinks = random({3}, 1)}));
    EXPECT_TRUE(refuses("together", {x, x, x}, {}, {.memory_keys = random({2, 3, 4}, 1)}));
    const Var many = random({2, kMostMemoryKeys + 1, 4}, 1);
    EXPECT_TRUE(refuses("memory_keys must be", {x, x, x}, {}, {.memory_keys = many, .memory_values = many}));
    if (device() == Device::cpu) {
      EXPECT_TRUE(refuses("decrease", {x, x, x}, {.documents = ids}));
    }
  }
}

}  // namespace
}  // namespace heed::test
