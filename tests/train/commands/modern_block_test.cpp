// The modern block's keys in every task and with every kind of attention.
// tests/python/test_modern_block.py compares the arithmetic with PyTorch's.
#include "data/files/safetensors.h"
#include "support/images.h"
#include "support/tensors.h"
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

class ModernBlock : public OnEachDevice {
 protected:
  // Trains from zeros, and expects a gradient to have reached the gains of each of `norms`. Weight decay
  // spares gains, so nothing else moves them.
  static void expect_to_learn(const Sandbox& box, const Words& config, const Words& norms) {
    for (const std::string kind : {"flash", "full", "lightning", "neighborhood"}) {
      SCOPED_TRACE(kind);
      const Words modern = {
          "qk_norm=true",   "embedding_norm=true", "zero_init=true", "activation=relu2", "positions=rotary",
          "recompute=true", "attention=" + kind,   "steps=6",        "--overwrite"};
      const double loss = box.result(config + modern)["validation"]["loss"];
      EXPECT_NEAR(box.result({"eval", "run"})["loss"], loss, 1e-5);
      const std::string file = box.read("run/last/model.safetensors");
      const NamedTensors weights = read_safetensors(file, "model.safetensors");
      for (const std::string& norm : norms) {
        const Values gains = values_of(weights.at(norm + ".weight").copied_to(Device::cpu));
        EXPECT_TRUE(is_close(gains, Values(gains.size(), 1), 0.2)) << norm;
        EXPECT_NE(gains, Values(gains.size(), 1)) << norm;
      }
    }
  }

  static void write_config(const Sandbox& box, const std::string& rest) {
    box.write("task.yaml", message("run: {dir: run, device: ", device(),
                                   "}\noptimizer: {lr: 0.003, warmup: 0}\ntrain: {batch: 3}\n", rest));
  }
};
HEED_ON_EACH_DEVICE(ModernBlock);

TEST_P(ModernBlock, TrainsALanguageModelWhoseCacheChangesNoText) {
  const Sandbox box(device());
  expect_to_learn(box, {"tiny.yaml", "logit_cap=15", "kv_heads=1", "tie_embeddings=false", "precision=fp32"},
                  {"embedding_norm", "blocks.0.attention.q_norm", "blocks.0.attention.k_norm"});
  const Words predict = {"predict", "run", "the", "tokens=9"};
  const Outcome cached = box.run(predict);
  EXPECT_TRUE(ends_with(cached, 0));
  EXPECT_EQ(cached.out, box.run(predict + Words{"cache=false"}).out);
  EXPECT_TRUE(ends_with(box.run({"check", "tiny.yaml", "tokenizer=none.json", "download=fetch-it"}), 2,
                        {"none.json", "fetch-it"}));
  EXPECT_TRUE(ends_with(box.run({"eval", "run", "logit_cap=30"}), 2, {"model.logit_cap"}));
  EXPECT_TRUE(ends_with(box.run({"check", "tiny.yaml", "logit_cap=0"}), 2, {"model.logit_cap", "0.001"}));
}

TEST_P(ModernBlock, TrainsAForecasterWithCrossAttention) {
  const Sandbox box(device());
  std::string table = "a\n";
  for (int row = 0; row < 200; ++row) table += message(row * row % 17, '\n');
  box.write("t.csv", table);
  write_config(box, R"(task: forecast
data: {path: t.csv, context: 12, horizon: 3}
model: {kind: encoder_decoder, layers: 1, width: 12, heads: 2, start_rows: 4})");
  expect_to_learn(box, {"task.yaml"},
                  {"encoder.embedding_norm", "decoder.embedding_norm", "decoder.blocks.0.cross.q_norm",
                   "decoder.blocks.0.cross.k_norm"});
  EXPECT_TRUE(ends_with(box.run({"check", "task.yaml", "logit_cap=15"}), 2, {"model.logit_cap", "language"}));
}

TEST_P(ModernBlock, TrainsAClassifierWithStagesAndAClassToken) {
  const Sandbox box(device());
  write_stripes(box, "photos", 4);
  write_config(box, R"(task: classify
data: {path: photos, size: 8, validation: 0.25}
model: {layers: 2, width: 16, heads: 2, patch: 2, stages: 2, class_token: true})");
  expect_to_learn(box, {"task.yaml"}, {"stages.0.embedding_norm", "stages.1.blocks.0.attention.k_norm"});
}

TEST_P(ModernBlock, TrainsATokenizerOverSpaceAndTime) {
  const Sandbox box(device());
  for (int frame = 0; frame < 16; ++frame)
    box.write(message("clips/", frame / 4, '/', frame % 4, ".png"), encode_png(stripes(2, frame, 8, frame)));
  write_config(box, R"(task: reconstruct
data: {path: clips, size: [3, 8, 8], validation: 0.25}
model: {layers: 2, width: 24, heads: 2, patch: [1, 4, 4]})");
  expect_to_learn(box, {"task.yaml"},
                  {"encoder.blocks.0.attention.q_norm", "decoder.blocks.1.attention.k_norm"});
}

}  // namespace
}  // namespace heed::test
