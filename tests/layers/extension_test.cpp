// New layers and kinds of attention, as docs/extending.md describes them.
#include <fstream>
#include <mutex>
#include <sstream>

#include "layers/models/language_model.h"
#include "support/gradients.h"

namespace heed::test {
namespace {

// Dynamic tanh, a stand-in for a norm: tanh(alpha · x) · weight.
class DynamicTanh {
 public:
  DynamicTanh(Parameters& parameters, const std::string& name, int64_t width)
      : alpha_(&parameters.add(name + ".alpha", {1}, {.mean = 0.5F})),
        weight_(&parameters.add(name + ".weight", {width}, {.mean = 1})) {}

  Var operator()(const Var& x) const { return tanh(x * *alpha_) * *weight_; }

 private:
  const Var* alpha_;
  const Var* weight_;
};

// Each token keeps its own value, as far as its query agrees with its key.
struct GatedValues : Attention {
  Var attend(const Heads& heads, const Pass& /*pass*/) const override {
    return heads.v * sigmoid(sum(heads.q * heads.k, -1));
  }
};

void register_gated_values() {
  register_attention({"gated", {}, [](const AttentionSetup&) { return std::make_unique<GatedValues>(); }});
}

using Extension = OnEachDevice;
HEED_ON_EACH_DEVICE(Extension);

TEST_P(Extension, ALayerOfGeneralOpsGetsItsGradients) {
  Parameters parameters;
  const DynamicTanh layer(parameters, "layer", 2);
  parameters.allocate(device(), DType::f32, 0);
  parameters.allocate_gradients();
  {
    Tape tape;
    tape.backward(sum(layer(Tensor::from<float>({2, -1}, {1, 2}, device()))),
                  full({}, 1, DType::f32, device()));
  }
  const NamedTensors gradients = parameters.views(parameters.gradients());
  EXPECT_TRUE(is_close(gradients.at("layer.weight"), {std::tanh(1.0), std::tanh(-0.5)}));
  EXPECT_TRUE(is_close(gradients.at("layer.alpha"),
                       {2 / std::pow(std::cosh(1.0), 2) - 1 / std::pow(std::cosh(0.5), 2)}));
  EXPECT_TRUE(has_right_gradients([&](const Inputs& x) { return layer(x[0]); }, {{3, 2}}, device()));
}

TEST_P(Extension, ARegisteredKindRunsInATransformer) {
  static std::once_flag once;
  std::call_once(once, register_gated_values);
  EXPECT_TRUE(is_refused(register_gated_values, {"gated", "already"}));

  Parameters parameters;
  const Transformer body(
      parameters, {.layers = 2, .width = 8, .heads = 2, .kv_heads = 2, .attention = {{"gated"}, {"flash"}}},
      {3});
  parameters.allocate(device(), DType::f32, 0);
  EXPECT_TRUE(has_right_gradients([&](const Inputs& x) { return body(x[0], {}); }, {{1, 3, 8}}, device()));
}

// It overrides the whole call, and weighs the values by a number for each token that it gets from the input.
struct Weighted : Attention {
  Var operator()(const AttentionInput& input, const Pass& pass) const override {
    const Heads heads = heads_of(input, pass);
    const Var weights = input.split(sum(input.x, -1), 1);
    return input.join(flash_attention({heads.q, heads.k, heads.v * weights}, {}).out);
  }
};

TEST_P(Extension, AKindSeesTheInputOfItsOwnTokensOnAnySpan) {
  static std::once_flag once;
  std::call_once(once, register_attention, AttentionKind{"weighted", {}, [](const AttentionSetup&) {
                                                           return std::make_unique<Weighted>();
                                                         }});
  const TransformerOptions model = {.width = 8, .heads = 2, .kv_heads = 1, .norm = NormKind::rms};
  const Tensor clip = random_tensor({2, 3, 5, 8}, DType::f32, device(), 1);  // 3 frames of 5 places
  const auto attend = [&](AttentionSpan span, const Tensor& x) {
    Parameters parameters;
    const AttentionSublayer layer({parameters, "layer", model, {.kind = "weighted", .span = span}, {3, 5}},
                                  false, 1);
    parameters.allocate(device(), DType::f32, 0);
    return layer.output(layer.mix(layer.normalize({.branch = x}, {}).out, {}, {}, {}), {}).value;
  };
  const Tensor tokens = clip.view({2, 15, 8}), by_place = contiguous(clip.transpose(1, 2)).view({10, 3, 8});
  EXPECT_TRUE(is_close(attend(AttentionSpan::space, tokens),
                       values_of(attend(AttentionSpan::grid, clip.view({6, 5, 8})))));
  EXPECT_TRUE(is_close(attend(AttentionSpan::time, tokens),
                       values_of(attend(AttentionSpan::grid, by_place).view({2, 5, 3, 8}).transpose(1, 2))));
}

TEST(ExtensionDocs, ShowOnlyCodeThatIsCompiled) {
  const auto read = [](const std::string& path) {
    return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
  };
  std::string programs = read("tests/layers/extension_test.cpp");
  for (const char* name : {"gated", "lion", "median"})
    programs += read(message("examples/", name, '/', name, ".cpp"));
  const std::string page = read("docs/extending.md"), fence = "```cpp\n";
  int blocks = 0;
  for (size_t at = page.find(fence); at != std::string::npos; at = page.find(fence, at), ++blocks) {
    at += fence.size();
    const std::string block = page.substr(at, page.find("```", at) - at);
    EXPECT_NE(programs.find(block), std::string::npos) << block;
  }
  EXPECT_GT(blocks, 0);
}

}  // namespace
}  // namespace heed::test
