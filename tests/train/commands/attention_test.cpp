// Attention's options and packed documents, from the config to a prediction.
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

using AttentionRuns = OnEachDevice;
HEED_ON_EACH_DEVICE(AttentionRuns);

TEST_P(AttentionRuns, OnlyALearnedBiasLimitsTheContext) {
  for (const std::string bias : {"alibi", "relative", "t5", "learned"}) {
    const Sandbox box(device());
    const Words settings = {"tiny.yaml",      "positions=none",
                            "precision=auto", "separator=' '",
                            "recompute=true", "attention={window: 9, memory: 2, bias: " + bias + "}"};
    const json layer = box.result(Words{"check"} + settings)["attention"][0];
    EXPECT_EQ(layer["bias"], bias);
    EXPECT_EQ(layer["window"], 9);
    EXPECT_EQ(layer["memory"], 2);

    const double loss = box.result(settings)["validation"]["loss"];
    EXPECT_LT(loss, box.column("run", "train", "loss")[0] - 1);
    const auto loss_with = [&](const char* setting) {
      return box.result({"eval", "run", setting})["loss"].get<double>();
    };
    EXPECT_NEAR(loss_with("attention.kind=full"), loss, 0.01);
    EXPECT_NEAR(loss_with("context=11"), loss, 0.1);
    if (bias == "learned") {
      EXPECT_TRUE(ends_with(box.run({"eval", "run", "context=64"}), 2,
                            {"data.context is 64", "only 16", "relative"}));
    } else {
      EXPECT_NEAR(loss_with("context=64"), loss, 0.1);
    }
  }
}

TEST_P(AttentionRuns, LightningLearnsAloneAndInAHybrid) {
  for (const std::string stack : {"lightning", "[{kind: lightning, decay: learned}, flash]"}) {
    const Sandbox box(device());
    const Words settings = {"tiny.yaml", "layers=2", "precision=auto", "separator=' '", "attention=" + stack};
    const json layer = box.result(Words{"check"} + settings)["attention"][0];
    EXPECT_EQ(layer["decay"], stack == "lightning" ? "alibi" : "learned");
    EXPECT_EQ(layer["kernel"], device() == Device::cpu ? "cpu" : "portable");
    EXPECT_EQ(layer["backward_kernel"], layer["kernel"]);
    const double loss = box.result(settings)["validation"]["loss"];
    EXPECT_LT(loss, box.column("run", "train", "loss")[0] - 1);
    EXPECT_GT(box.run({"predict", "run", "the", "tokens=50"}).out.size(), 50);  // past its learned positions
  }
}

TEST_P(AttentionRuns, TheGatedKindsLearnAndGenerate) {
  for (const std::string stack : {"delta", "[{kind: lightning, decay: gated, convolution: 4}, flash]"}) {
    const Sandbox box(device());
    const Words settings = {"tiny.yaml", "layers=2", "precision=auto", "separator=' '", "attention=" + stack};
    const json layer = box.result(Words{"check"} + settings)["attention"][0];
    EXPECT_EQ(layer["convolution"], 4);
    const std::string kernel = layer["kernel"];
    EXPECT_TRUE(device() == Device::cpu ? kernel == "cpu" : kernel == "hopper" || kernel == "portable")
        << kernel;
    const double loss = box.result(settings)["validation"]["loss"];
    EXPECT_LT(loss, box.column("run", "train", "loss")[0] - 1);
    EXPECT_GT(box.run({"predict", "run", "the", "tokens=50"}).out.size(), 50);
  }
}

TEST_P(AttentionRuns, NeighborhoodLearnsAndReportsItsWindow) {
  const Sandbox box(device());
  const Words settings = {
      "tiny.yaml",
      "layers=2",
      "positions=none",
      "precision=auto",
      "separator=' '",
      "attention=[neighborhood, {kind: neighborhood, dilation: 2, bias: relative, causal: [true]}]"};
  const json layers = box.result(Words{"check"} + settings)["attention"];
  EXPECT_EQ(layers[0]["window"], 16);
  EXPECT_EQ(layers[1]["window"], 8);
  const double loss = box.result(settings)["validation"]["loss"];
  EXPECT_LT(loss, box.column("run", "train", "loss")[0] - 1);
  EXPECT_NEAR(box.result({"eval", "run", "context=11"})["loss"].get<double>(), loss, 0.1);
  EXPECT_TRUE(ends_with(box.run({"check", "tiny.yaml", "attention={kind: neighborhood, stride: 2}"}), 2,
                        {"stride", "causal"}));
}

TEST_P(AttentionRuns, DocumentsDoNotSeeEachOther) {
  const Sandbox box(device());
  ASSERT_TRUE(ends_with(box.train({"positions=none", "tokenizer=chars", "separator=' '", "steps=60"}), 0));
  // Each document starts alike, so their order changes the loss only if they see each other.
  box.write("one.txt", "the ten to t");
  box.write("other.txt", "to the ten t");
  const auto change = [&](const Words& settings) {
    const auto loss_on = [&](const char* path) {
      return box.result(Words{"eval", "run", path} + settings)["loss"].get<double>();
    };
    return std::abs(loss_on("path=one.txt") - loss_on("path=other.txt"));
  };
  EXPECT_LT(change({}), 1e-5);
  EXPECT_GT(change({"separator=null"}), 1e-3);

  const auto continuation = [&](const std::string& prompt, const std::string& separator) {
    return box.run({"predict", "run", prompt, "tokens=200", separator}).out.substr(prompt.size());
  };
  EXPECT_EQ(continuation("eeeeeeeeeeee t", "separator=' '"), continuation("oooooooooooo t", "separator=' '"));
  EXPECT_NE(continuation("eeeeeeeeeeee t", "separator=null"),
            continuation("oooooooooooo t", "separator=null"));
}

}  // namespace
}  // namespace heed::test
