// The headers and the examples that the manual of heed 0.1 named. Users have such programs too: when this one
// fails, mend heed and leave it as it is.
#include "core/side_streams.h"
#include "data/feed.h"
#include "kernels/adamw.h"
#include "kernels/attention/lightning/lightning.h"
#include "kernels/attention/lightning/plan.h"
#include "kernels/attention/lightning/scan.h"
#include "layers/attention/attention.h"
#include "layers/attention/key_value_cache.h"
#include "layers/attention/registry.h"
#include "layers/language_model.h"
#include "layers/ops/attention.h"
#include "layers/ops/general.h"
#include "layers/ops/gradient.h"
#include "layers/ops/neighborhood.h"
#include "layers/options.h"
#include "train/commands/commands.h"
#include "train/report/figure.h"
#include "train/step/buckets.h"
#include "train/step/shard.h"

using namespace heed;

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

// A kind could take any option of the built-in ones by its name.
void register_with_options() {
  const std::vector<std::string> keys = {"causal", "window", "dilation", "decay"};
  register_attention({"optional", keys, [](const AttentionSetup& setup) {
                        require(
                            setup.options.decay == DecayKind::learned && setup.options.dilation == Shape{2},
                            "options were lost");
                        return std::make_unique<GatedValues>();
                      }});
}

static_assert(std::is_class_v<Feed> && std::is_class_v<Rounds> && std::is_class_v<Picture> &&
              std::is_class_v<Figure>);

int main() {  // NOLINT(bugprone-exception-escape): that fails the test, as it should
  register_gated_values();
  register_with_options();
  Parameters parameters;
  const DynamicTanh layer(parameters, "layer", 2);
  std::vector<std::string> words = {"released", "check", "cosine/cosine.yaml",
                                    "attention=[gated, {kind: optional, decay: learned, dilation: 2}]"};
  std::vector<char*> argv(words.size());
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  return run_program(static_cast<int>(argv.size()), argv.data());
}
