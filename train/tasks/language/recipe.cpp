// `recipe: modern`: the block and the optimizer of today's small-model speed records. docs/recipe.md lists
// it.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "train/tasks/language/language.h"

namespace heed {
namespace {

// The largest usual head size that leaves four heads.
int64_t heads_for(const TransformerOptions& model) {
  constexpr int64_t kFewest = 4;
  if (model.given_head_size) return std::max<int64_t>(1, model.width / *model.given_head_size);
  for (const int64_t size : {128, 64, 32}) {
    if (model.width % size == 0 && model.width / size >= kFewest) return model.width / size;
  }
  return kFewest;
}

// AdamW's rates are the same beside Muon as alone, so they are worked out first and then divided by lr.
RecipeDefaults rates_for(const Config& config) {
  const bool is_muon = config.optimizer.name == "muon";
  if (!is_muon && config.optimizer.name != "adamw") return {};
  const TransformerOptions& model = config.model;
  const double lr = is_muon ? 0.02 : 0.002, narrowness = std::sqrt(512.0 / static_cast<double>(model.width));
  const double output = 0.004 * narrowness;
  // Only a norm after it lets the embedding grow as fast as this.
  const double embedding = model.embedding_norm && !model.tie_embeddings ? 0.3 * narrowness : output;
  const auto multiple = [lr](double rate) { return fmt::format("{:.3g}", rate / lr); };
  return {{"optimizer.lr", message(config.from.empty() ? lr : lr / 20)},
          {"optimizer.warmup", is_muon ? "0" : "50"},
          {"optimizer.rates.embedding", multiple(embedding)},
          {"optimizer.rates.output", multiple(output)},
          {"optimizer.rates.vector", multiple(0.02)}};
}

}  // namespace

RecipeDefaults modern_recipe(const Config& config) {
  const int64_t width = config.model.width;
  RecipeDefaults defaults = {
      {"data.context", width < 256   ? "128"
                       : width < 512 ? "512"
                                     : "1024"},
      {"data.order", "shuffled"},
      {"model.heads", message(heads_for(config.model))},
      {"model.norm", "rms"},
      {"model.qk_norm", "true"},
      {"model.embedding_norm", "true"},
      {"model.activation", "relu2"},
      {"model.positions", "rotary"},
      {"model.linear_bias", "false"},
      {"model.zero_init", "true"},
      {"model.tie_embeddings", "false"},
      {"model.logit_cap", "15"},
      {"optimizer.name", "muon"},
      {"optimizer.min_lr", "0"},
      {"optimizer.schedule", "wsd"},
      {"optimizer.decay_share", "0.7"},
      {"optimizer.betas", "[0.8, 0.95]"},
      {"optimizer.epsilon", "1e-10"},
      {"optimizer.weight_decay", "0"},
      {"train.batch", message(std::clamp<int64_t>(width / 256 * 16, 16, 256))},
  };
  defaults.merge(rates_for(config));
  return defaults;
}

}  // namespace heed
