// model.from and export. tests/python/test_pretrained.py compares the arithmetic with transformers'.
#include <cstdlib>

#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

const Words kLlama = {"layers=2", "positions=rotary", "norm=rms", "activation=swiglu", "linear_bias=false"};

// Holds model/, the export of a short run, and from.yaml, which starts from it and trains into tuned/.
class Exported : public Sandbox {
 public:
  explicit Exported(const Words& settings, Device device = Device::cpu) : Sandbox(device) {
    setenv("HEED_CACHE", (path() / "cache").c_str(), 1);
    loss = result(Words{"tiny.yaml", "steps=4"} + settings)["validation"]["loss"];
    EXPECT_TRUE(ends_with(run({"export", "run", "model"}), 0));
    write("from.yaml", message("run: {dir: tuned, precision: fp32, device: ", device,
                               "}\ndata: {path: corpus.txt}\nmodel: {from: model}\n",
                               "optimizer: {lr: 0}\ntrain: {steps: 2, batch: 2}\npredict: {tokens: 5}\n"));
  }
  ~Exported() { unsetenv("HEED_CACHE"); }

  double loss = 0;
};

using Pretrained = OnEachDevice;
HEED_ON_EACH_DEVICE(Pretrained);

TEST_P(Pretrained, AnExportComesBackTheSame) {
  const std::pair<const char*, Words> families[] = {
      {"gpt2", {"linear_bias=false", "activation=relu"}},
      {"gpt2", {"activation=relu2", "zero_init=true"}},
      {"llama", kLlama + Words{"head_size=6", "kv_heads=1", "tie_embeddings=false", "out_bias=true",
                               "norm_epsilon=1e-3", "rotary_base=50", "rotary_factor=4",
                               "rotary_ramp_start=9", "rotary_ramp_end=40.5"}},
      {"qwen2", kLlama + Words{"attention=[flash, {kind: flash, window: 3}]"}}};
  for (const auto& [family, settings] : families) {
    const Exported box(settings + Words{"precision=fp32"}, device());
    EXPECT_EQ(box.read_json("model/config.json")["model_type"], family);
    EXPECT_NEAR(box.result({"from.yaml"})["validation"]["loss"], box.loss, 1e-5) << family;
    EXPECT_NEAR(box.result({"from.yaml", "from=run", "dir=again"})["validation"]["loss"], box.loss, 1e-5)
        << family;
  }
}

TEST(ModelFrom, EveryRankStartsFromIt) {
  const Exported box({});
  EXPECT_TRUE(box.is_alike_on_ranks({"from.yaml", "lr=0.01", "log_every=1"}));
}

TEST(ModelFrom, ARunOutlivesItsSource) {
  const Exported box({});
  const Words settings = {"from.yaml", "lr=0.01", "steps=4", "dir=null", "context=8"};
  ASSERT_TRUE(ends_with(box.run(settings + Words{"dir=whole"}), 0));
  ASSERT_TRUE(ends_with(box.run(settings + Words{"--stop-after", "2"}), 0));
  fs::remove_all(box.path() / "model");
  const std::string run = "runs/from-context_8-lr_0.01-steps_4";
  EXPECT_TRUE(ends_with(box.run(settings + Words{"--overwrite"}), 2, {"model.from", "not a folder"}));
  EXPECT_TRUE(ends_with(box.run(settings), 0, {"Resuming after step 2"}));
  EXPECT_TRUE(box.are_identical(run, "whole"));
  EXPECT_TRUE(ends_with(box.run({"eval", run, "context=16"}), 0));
  EXPECT_TRUE(ends_with(box.run({"eval", run, "tokenizer=other.json"}), 2, {"data.tokenizer"}));
  EXPECT_TRUE(box.run({"predict", run, "the é"}).out.starts_with("the é"));
  EXPECT_TRUE(ends_with(box.run({"export", run, "second"}), 0));
  EXPECT_TRUE(ends_with(box.run({"export", run, "second"}), 2, {"not an empty folder"}));
  box.write("starting/.heed-lock", "");  // all that a run has in its first moment
  EXPECT_TRUE(ends_with(box.run({"export", run, "starting"}), 2, {"not an empty folder"}));
}

TEST(ModelFrom, MayMoveWithTheDataButNotBeSwapped) {
  const Exported box({});
  ASSERT_TRUE(ends_with(box.run({"from.yaml", "--stop-after", "1"}), 0));
  box.write("moved/corpus.txt", box.read("corpus.txt"));
  fs::copy(box.path() / "model", box.path() / "moved/model");
  const Words moved = {"from.yaml", "from=moved/model", "path=moved/corpus.txt"};
  EXPECT_TRUE(ends_with(box.run(moved), 2, {"model.from was"}));
  fs::remove_all(box.path() / "model");
  EXPECT_TRUE(ends_with(box.run({"from.yaml", "from=moved/model"}), 2, {"model.from was"}));
  EXPECT_TRUE(ends_with(box.run(moved), 0, {"Resuming after step 1"}));
}

TEST(ModelFrom, AMissingFolderGetsOnlyTheCommandThatFetchesIt) {
  const Sandbox box;
  const std::string download = "download=hf download a/b --local-dir {here}/models/small";
  for (const char* from : {"from=models/small", "from=models/small/"})
    EXPECT_TRUE(ends_with(box.train({from, download}), 2, {"hf download a/b"}));
  for (const char* from : {"from=runs/swap", "from=runs/s"})
    EXPECT_TRUE(ends_with(box.train({from, download}), 2, {"Name a run", "hf download NAME"}));
}

TEST(ModelFrom, WarnsOfAnotherTokenizer) {
  const Exported box({});
  json tokenizer = box.read_json("model/tokenizer.json");
  std::swap(tokenizer["model"]["vocab"]["a"], tokenizer["model"]["vocab"]["e"]);
  box.write("other.json", tokenizer.dump());
  box.write("same.json", box.read("model/tokenizer.json"));
  EXPECT_TRUE(ends_with(box.run({"check", "from.yaml", "tokenizer=./other.json"}), 0, {"not the one that"}));
  const Outcome same = box.run({"check", "from.yaml", "tokenizer=./same.json"});
  EXPECT_TRUE(same.status == 0 && same.err.find("warning") == std::string::npos) << same.err;
}

TEST(ModelFrom, KeepsWhatFitsAndNamesTheRest) {
  const Exported box({});
  const auto checked = [&](const Words& settings) { return box.run(Words{"check", "from.yaml"} + settings); };
  EXPECT_TRUE(ends_with(checked({"attention=lightning"}), 0,
                        {"fresh: blocks.0.attention.gate.bias, blocks.0.attention.gate.weight"}));
  EXPECT_TRUE(
      ends_with(checked({"positions=none", "attention.bias=t5"}), 0,
                {"fresh: blocks.0.attention.t5_bias", "no place for these of model.from: positions"}));
  EXPECT_TRUE(ends_with(checked({"width=64"}), 2, {"model.width is 64, but model.from has"}));
  EXPECT_TRUE(ends_with(checked({"tokenizer=chars"}), 2, {"data.tokenizer"}));
  EXPECT_TRUE(ends_with(checked({"context=17"}), 2, {"only 16 positions"}));
  EXPECT_TRUE(ends_with(checked({"from=run/best", "dir=run"}), 2, {"lies in run.dir"}));
  EXPECT_NEAR(box.result({"from.yaml", "tie_embeddings=false", "dir=untied"})["validation"]["loss"], box.loss,
              1e-5);
  EXPECT_TRUE(ends_with(box.run({"from.yaml", "attention.bias=learned", "context=8"}), 0,
                        {"fresh: blocks.0.attention.learned_bias\n"}));
  EXPECT_TRUE(
      ends_with(box.run({"export", "tuned", "out"}), 2, {"blocks.0.attention", "bias", "no counterpart"}));
  EXPECT_FALSE(box.has("out"));
}

TEST(Export, RefusesWhatNoFamilyHas) {
  for (const auto& [option, word] : {std::pair{"attention.softcap=50", "its softcap"},
                                     {"attention.sinks=true", "its sink"},
                                     {"attention.convolution=4", "its convolution"},
                                     {"attention.gate=true", "the lack of model.qk_norm"},
                                     {"embedding_norm=true", "model.embedding_norm"},
                                     {"logit_cap=15", "model.logit_cap"}}) {
    const Exported box(kLlama);
    ASSERT_TRUE(ends_with(box.run({"from.yaml", option}), 0));
    EXPECT_TRUE(ends_with(box.run({"export", "tuned", "out"}), 2, {word, "no counterpart"}));
  }
}

TEST(Export, AsQwen2SaysHowToLoadAnotherTokenizer) {
  const Exported box(kLlama + Words{"attention.window=3"});
  EXPECT_TRUE(ends_with(box.run({"export", "run", "out"}), 0, {"PreTrainedTokenizerFast"}));
  box.write("model/tokenizer_config.json", R"({"tokenizer_class": "Qwen2Tokenizer"})");
  ASSERT_TRUE(ends_with(box.run({"from.yaml"}), 0));
  EXPECT_EQ(box.run({"export", "tuned", "again"}).err, "Exported step 2\n");
  box.forge("run/best", "assets.json", R"({"tokenizer": 1})");
  EXPECT_TRUE(ends_with(box.run({"export", "run", "never"}), 2, {"checkpoint's assets"}));
}

TEST(Export, HasTheTextFilesOfItsSourcesTokenizer) {
  const Exported box({});
  const Words names = {"vocab.json", "merges.txt", "added_tokens.json"};
  for (const std::string& name : names) box.write("model/" + name, "Ġ " + name + '\n');
  ASSERT_TRUE(ends_with(box.run({"from.yaml"}), 0));
  EXPECT_EQ(box.run({"export", "tuned", "out"}).err, "Exported step 2\n");
  for (const std::string& name : names) EXPECT_EQ(box.read("out/" + name), box.read("model/" + name));
}

TEST(Export, ThatFillsTheDiskCanBeRunAgain) {
  const Exported box({"width=1", "heads=1"});  // so that the tokenizer is the largest file
  const rlim_t limit = box.read("model/tokenizer.json").size() - 1;
  EXPECT_TRUE(
      ends_with(box.run({"export", "run", "out"}, {.file_size_limit = limit}), 1, {"tokenizer.json"}));
  EXPECT_TRUE(ends_with(box.run({"export", "run", "out"}), 0));
}

TEST(ModelFrom, RefusesWhatItWouldGetWrong) {
  const Exported box(kLlama);
  const json config = box.read_json("model/config.json");
  const std::pair<const char*, const char*> changes[] = {
      {R"({"model_type": "bert"})", "bert"},
      {R"({"hidden_act": "gelu"})", "hidden_act"},
      {R"({"rope_scaling": {"type": "yarn", "factor": 2}})", "yarn"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "partial_rotary_factor"},
      {R"({"attn_logit_softcapping": 30})", "attn_logit_softcapping"},
      {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"num_attention_heads": 0})", "num_attention_heads"},
      {R"({"hidden_size": null})", "hidden_size is missing"},
      {R"({"vocab_size": null})", "vocab_size is missing"},
      {R"({"vocab_size": 200})", "room for 200"},
      {R"({"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2})", "num_hidden_layers is 2"},
      {R"({"intermediate_size": 7})", "gate_proj.weight"},
      {R"({"num_hidden_layers": 1})", "no place for"},
      {R"({"tie_word_embeddings": false})", "lack lm_head.weight"},
  };
  for (const auto& [change, word] : changes) {
    json changed = config;
    changed.update(json::parse(change));
    box.write("model/config.json", changed.dump());
    EXPECT_TRUE(ends_with(box.run({"from.yaml"}), 2, {word})) << change;
  }
  box.write("model/config.json", config.dump());
  const std::string weights = box.read("model/model.safetensors");
  for (const size_t kept : {size_t{100}, weights.size() - 1}) {
    box.write("model/model.safetensors", weights.substr(0, kept));
    EXPECT_TRUE(ends_with(box.run({"from.yaml"}), 2, {"model.safetensors", "truncated"}));
  }
  EXPECT_FALSE(box.has("tuned"));
}

}  // namespace
}  // namespace heed::test
