// What a program registers: its keys, their traits, and that they leave heed's own alone.
#include <mutex>

#include "fixture.h"
#include "layers/attention/registry.h"
#include "train/config/keys.h"

namespace heed::test {
namespace {

using namespace config;

// The keys of heed 0.1, each of which an override could name without its section.
const std::map<std::string, std::string> kReleased = {
    {"run", "dir seed device precision deterministic memory "},
    {"data",
     "path download validation test workers context tokenizer field vocabulary separator horizon time "
     "columns targets split missing decimal date_order size channels crop shift flip labels "
     "validation_labels test_labels "},
    {"model",
     "from layers width heads head_size kv_heads mlp_width dropout norm norm_epsilon activation "
     "positions rotary_base rotary_factor rotary_ramp_start rotary_ramp_end linear_bias qkv_bias "
     "out_bias tie_embeddings recompute attention attention.kind attention.causal attention.dropout "
     "attention.scale attention.window attention.dilation attention.stride attention.bias "
     "attention.memory attention.decay kind linear_path patch stride decoder_layers start_rows stages "
     "class_token multi_label bits "},
    {"optimizer", "name lr min_lr warmup schedule betas weight_decay clip shard "},
    {"train",
     "steps epochs batch micro_batch validate_every checkpoint_every log_every patience "
     "label_smoothing commitment entropy "},
    {"predict", "tokens temperature top_k top_p stop cache weights "}};

Words words_in(const std::string& text) {
  std::istringstream in(text);
  return {std::istream_iterator<std::string>(in), {}};
}

struct Own {
  int64_t plain = 1, chunk = 64, rank = 4, rate = 3, seat = 0, rival = 0;
};

class ConfigRegistry : public ConfigFiles {
 protected:
  static void SetUpTestSuite() {
    static std::once_flag once;
    std::call_once(once, [] {
      register_attention(
          {.name = "chunked", .keys = {"causal", "decay"}, .own_keys = [](AttentionOptions& options) {
             Own& own = options.own.get<Own>();
             return Keys{key("model.attention.plain", own.plain, kDigit),
                         key("model.attention.chunk", own.chunk, Count{1, 99}, kIncidental),
                         key("model.attention.rank", own.rank, kDigit, kOfModel)};
           }});
      register_optimizer({.name = "steady",
                          .own_keys =
                              [](Config& config) {
                                Own& own = config.own.get<Own>();
                                return Keys{key("optimizer.pace", own.rate, kDigit),
                                            key("optimizer.seat", own.seat, kDigit)};
                              },
                          .set_defaults = [](Config& config) { config.optimizer.lr = 0.02; }});
      register_task({.name = "pooled",
                     .own_keys =
                         [](Config& config) {
                           return Keys{key("model.attention_pooling", config.own.get<Own>().plain, kDigit)};
                         },
                     .set_defaults = [](Config& config) { config.optimizer.name = "steady"; }});
      register_task({.name = "rival",
                     .own_keys =
                         [](Config& config) {
                           Own& own = config.own.get<Own>();
                           Keys keys = {key("rival.seat", own.seat, kDigit),
                                        key("rival.model", own.rival, kDigit),
                                        key("rival.task", own.rival, kDigit)};
                           for (const auto& section : kReleased) {
                             for (const std::string& name : words_in(section.second))
                               keys.push_back(key("rival." + name, own.rival, kDigit));
                           }
                           return keys;
                         },
                     .reads_files = false});
    });
  }

  static constexpr Count kDigit = {0, 9};
};

TEST_F(ConfigRegistry, AReleasedOverrideKeepsItsMeaningWhateverIsRegistered) {
  for (const auto& [section, names] : kReleased) {
    for (const std::string& name : words_in(names))
      EXPECT_EQ(read_overrides({name + "=1"}).begin()->first, section + '.' + name);
  }
  EXPECT_EQ(read_overrides({"task=rival"}).begin()->first, "task");
  EXPECT_EQ(read_overrides({"model={layers: 1}"}).begin()->first, "model.layers");
  EXPECT_EQ(read_overrides({"pace=1"}).begin()->first, "optimizer.pace");
  EXPECT_TRUE(refuses("", {"unknown key 'seat'"}, {"seat=1"}));  // Two could be meant.
}

TEST_F(ConfigRegistry, AKindsOwnOptionIsReadPrintedAndSuggested) {
  const Config config =
      load("model: {attention: [{kind: chunked, plain: 7, decay: none}, chunked]}", {"attention.rank=2"});
  for (const auto& [layer, plain] : {std::pair(0, 7), std::pair(1, 1)}) {
    EXPECT_EQ(config.model.attention[layer].own.get<Own>().plain, plain);
    EXPECT_EQ(config.model.attention[layer].own.get<Own>().rank, 2);
  }
  EXPECT_EQ(
      attention_json(config.model.attention[0]).dump(),
      R"({"kind":"chunked","causal":true,"decay":"none","plain":7,"chunk":64,"rank":2,"convolution":0})");
  EXPECT_EQ(config_yaml(load_config(write("again.yaml", config_yaml(config)))), config_yaml(config));
  EXPECT_TRUE(refuses("model: {attention: {kind: chunked, plian: 1}}", {"my.yaml:1", "mean plain?"}));
  EXPECT_TRUE(
      refuses("model: {attention: {kind: chunked, plain: 10}}", {"model.attention.plain", "from 0 to 9"}));
  EXPECT_TRUE(refuses("", {"no layer's kind", "model.attention.plain"}, {"attention.plain=1"}));
}

TEST_F(ConfigRegistry, AnOptionsTraitsSayWhatAChangeMeans) {
  const std::string text = "model: {attention: chunked}";
  const auto changes = [&](const char* override, Traits traits) {
    return run_differences(load(text), load(text, {override}), traits).size();
  };
  EXPECT_EQ(changes("attention.plain=2", kNoTraits), 1);
  EXPECT_EQ(changes("attention.chunk=2", kNoTraits), 0);
  EXPECT_EQ(changes("attention.plain=2", kStructural), 0);
  EXPECT_EQ(changes("attention.rank=2", kStructural), 1);
  EXPECT_EQ(load(text, {"attention.chunk=2"}).run.dir, load(text).run.dir);
  EXPECT_NE(load(text, {"attention.plain=2"}).run.dir, load(text).run.dir);
}

TEST_F(ConfigRegistry, AnOptimizerHasItsOwnKeysAndDefaults) {
  const Config config = load("optimizer: {name: steady, pace: 5}");
  EXPECT_EQ(config.own.get<Own>().rate, 5);
  EXPECT_EQ(config.optimizer.lr, 0.02);
  EXPECT_FALSE(config_json(config)["optimizer"].contains("betas"));
  EXPECT_TRUE(
      refuses("optimizer: {pace: 5}", {"my.yaml:1", "optimizer adamw", "set optimizer.name to steady"}));
  EXPECT_TRUE(refuses("optimizer: {name: steady, betas: [0.5, 0.5]}", {"optimizer.betas", "to adamw"}));
  // Choosing another optimizer drops the first one's keys, so that `compare` can try both.
  const Config other = load("optimizer: {name: steady, pace: 5, lr: 0.02}", {"optimizer.name=AdamW"});
  const std::vector<ConfigDifference> differences = run_differences(config, other);
  ASSERT_EQ(differences.size(), 1);
  EXPECT_EQ(differences[0].key, "optimizer.name");
}

TEST_F(ConfigRegistry, AKindsOptionsComeOnceAndInTheOrderThatItLists) {
  Words names;
  AttentionOptions options = {.kind = "neighborhood"};
  for (const Key& option : attention_keys(options))
    names.push_back(option.name.substr(kAttention.size() + 1));
  EXPECT_EQ(names,
            words_in("causal dropout scale window dilation stride bias memory softcap rotary convolution"));
}

TEST_F(ConfigRegistry, ATaskMayChooseTheDefaultOptimizer) {
  EXPECT_EQ(load("task: pooled").optimizer.lr, 0.02);
  const Config other = load("task: pooled", {"optimizer.name=adamw", "betas=[0.5, 0.5]"});
  EXPECT_EQ(other.optimizer.name, "adamw");
  EXPECT_EQ(other.optimizer.lr, 1e-3);
}

TEST_F(ConfigRegistry, AKeyThatOnlyStartsLikeAttentionIsNotOneOfItsOptions) {
  const std::string text = "task: pooled\nmodel: {attention_pooling: 7}";
  EXPECT_EQ(load(text, {"model.attention=full"}).own.get<Own>().plain, 7);
  EXPECT_EQ(run_differences(load(text), load(text, {"attention_pooling=2"}), kStructural).size(), 1);
  EXPECT_TRUE(refuses("model: {attention_pooling: 7}", {"no meaning for task language"}));
}

TEST_F(ConfigRegistry, ATaskThatReadsNoFilesTakesNoPath) {
  const Config config = load_config(write("a.yaml", "task: rival"));
  EXPECT_EQ(config_yaml(load_config(write("b.yaml", config_yaml(config)))), config_yaml(config));
  EXPECT_TRUE(refuses("task: rival", {"data.path has no meaning for task rival"}));
  EXPECT_TRUE(is_refused([] { register_task({.name = "rival"}); }, {"task 'rival'", "already"}));
}

}  // namespace
}  // namespace heed::test
