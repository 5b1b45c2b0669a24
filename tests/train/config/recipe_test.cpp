#include <nlohmann/json.hpp>

#include "fixture.h"

namespace heed::test {
namespace {

using ConfigRecipe = ConfigFiles;
using Json = nlohmann::ordered_json;

TEST_F(ConfigRecipe, SetsOnlyWhatTheUserHasNot) {
  const Config config = load("recipe: Modern\nmodel: {width: 512, norm: layer, logit_cap: null}",
                             {"rates={vector: 3}", "min_lr=null"});
  const Json keys = config_json(config);
  EXPECT_EQ(keys["optimizer"]["name"], "muon");
  EXPECT_EQ(keys["optimizer"]["rates"].dump(), R"({"matrix":1,"embedding":15,"output":0.2,"vector":3})");
  EXPECT_EQ(keys["optimizer"]["min_lr"], 0);
  EXPECT_EQ(keys["data"]["order"], "shuffled");
  EXPECT_EQ(keys["model"]["norm"], "layer");
  EXPECT_TRUE(keys["model"]["logit_cap"].is_null());
  for (const auto& [name, count] : {std::pair("optimizer.name", 1), {"model.qk_norm", 1}, {"model.norm", 0}})
    EXPECT_EQ(std::ranges::count(config.set_by_recipe, name), count) << name;
  Words departures;
  for (const auto& [key, usual, own] : departures_from_recipe(config))
    departures.push_back(message(key, ' ', usual, ' ', own));
  EXPECT_EQ(departures,
            (Words{"model.norm rms layer", "optimizer.rates.vector 1 3", "model.logit_cap 15 null"}));

  const Config stored = load_config(write("stored.yaml", config_yaml(config)));
  EXPECT_EQ(config_yaml(stored), config_yaml(config));
  EXPECT_EQ(stored.set_by_recipe, Words());
}

TEST_F(ConfigRecipe, FollowsTheWidthTheEmbeddingAndTheOptimizer) {
  const auto with = [&](const Words& overrides) {
    return load("recipe: modern\nmodel: {width: 512}", overrides);
  };
  for (const auto& [width, heads] : {std::pair(96, 4), {384, 6}, {512, 4}, {1600, 25}, {2048, 16}})
    EXPECT_EQ(with({message("width=", width)}).model.kv_heads, heads) << width;
  EXPECT_EQ(with({"head_size=64"}).model.heads, 8);
  EXPECT_EQ(with({"width=2048"}).optimizer.rates.embedding, 7.5);
  EXPECT_EQ(with({"lr=0.01"}).optimizer.rates.embedding, 15);
  EXPECT_EQ(with({"tie_embeddings=true"}).optimizer.rates.embedding, 0.2);
  EXPECT_EQ(config_json(with({"momentum=0.5"}))["optimizer"]["momentum"], 0.5);
  const OptimizerConfig adamw = with({"name=adamw"}).optimizer;
  EXPECT_EQ(adamw.lr, 0.002);
  EXPECT_EQ(adamw.rates.embedding, 150);
}

TEST_F(ConfigRecipe, IsRefusedWhereUnknownAndMayStillHoldAnAnchor) {
  EXPECT_TRUE(refuses("recipe: modrn", {"my.yaml:1", "mean modern?"}));
  EXPECT_TRUE(refuses("task: classify\nrecipe: modern", {"my.yaml:2", "must be classic for task classify"}));
  EXPECT_TRUE(refuses("recipe: {lr: 1}", {"my.yaml:1", "recipe is"}));
  const std::string anchored = "recipe: &mine {lr: 0.5}\noptimizer: *mine";
  EXPECT_EQ(load(anchored).optimizer.lr, 0.5);
  EXPECT_EQ(load(anchored).recipe, "classic");
  EXPECT_EQ(load(anchored, {"recipe=modern"}).optimizer.name, "muon");
  EXPECT_EQ(load("recipe: &rate 0.5\noptimizer: {lr: *rate}").optimizer.lr, 0.5);
  EXPECT_EQ(load("recipe: &name modern\nrun: {dir: *name}").optimizer.name, "muon");
}

}  // namespace
}  // namespace heed::test
