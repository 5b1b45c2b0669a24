// The order, the mixture and the scores of text, as a user sees them.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "support/corpus.h"
#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

class Text : public OnEachDevice {
 protected:
  Text() {
    box.write("prose.txt", generated_text(1280));
    box.write("digits/1.txt", repeated("0123456789", 64));
  }

  static std::string repeated(const std::string& text, int times) {
    std::string all;
    for (int i = 0; i < times; ++i) all += text;
    return all;
  }

  Sandbox box{device()};
  const Words both = {"tiny.yaml", "data.path=[prose.txt, digits]"};
};

// A model that learns nothing gives each window a loss of its own.
TEST_P(Text, AnEpochReadsEachWindowOnce) {
  box.write("corpus.txt", generated_text(20 * 16 + 1));
  ASSERT_TRUE(ends_with(box.train({"epochs=2", "batch=1", "lr=0", "dropout=0", "validation=0"}), 0));
  const std::vector<double> losses = box.column("run", "train", "loss");
  ASSERT_EQ(losses.size(), 40);
  const std::vector<double> first(losses.begin(), losses.begin() + 20),
      second(losses.begin() + 20, losses.end());
  EXPECT_NE(first, second);
  EXPECT_TRUE(std::ranges::is_permutation(first, second));
  EXPECT_NEAR(std::accumulate(first.begin(), first.end(), 0.0) / 20,
              box.result({"eval", "run", "data.path=corpus.txt"})["loss"].get<double>(), 1e-5);
}

TEST_P(Text, AModelOfBytesStopsAfterACompletion) {
  const auto train_on = [&](const std::string& completion, const Words& more) {
    box.write("pairs.jsonl", repeated(R"({"prompt": "a:", "completion": ")" + completion + "\"}\n", 20));
    return box.train(Words{"path=pairs.jsonl", "steps=60", "lr=0.02", "dropout=0", "--overwrite"} + more);
  };
  const auto answer = [&] { return box.run({"predict", "run", "a:", "temperature=0", "tokens=9"}).out; };
  ASSERT_TRUE(ends_with(train_on("bc", {}), 0));
  EXPECT_EQ(answer(), "a:bc\n");
  const json plain = box.result({"eval", "run", "path=prose.txt"});
  EXPECT_NEAR(plain["bits_per_byte"].get<double>(), plain["loss"].get<double>() / std::numbers::ln2, 1e-9);
  EXPECT_TRUE(ends_with(train_on("b\\nc", {}), 0, {"record 1 of", "data.separator"}));
  ASSERT_TRUE(ends_with(train_on("b\\nc", {"separator=0"}), 0));
  EXPECT_EQ(answer(), "a:b\nc\n");
}

TEST_P(Text, AKeyThatDoesNothingIsNamed) {
  EXPECT_TRUE(ends_with(box.run({"check", "tiny.yaml", "lora_alpha=8", "unfreeze=tokens", "fresh=tokens"}), 0,
                        {"model.lora_alpha has no", "train.unfreeze has no", "train.fresh has no"}));
  EXPECT_EQ(box.run({"check", "tiny.yaml", "freeze='*'", "unfreeze=tokens"}).err.find("warning"),
            std::string::npos);
}

// With few tokens the adapters' change is added to a layer's result, and with many to its weight.
TEST_P(Text, RecomputingChangesNoBitOfTheAdapters) {
  ASSERT_TRUE(ends_with(box.train({"dir=base", "layers=3", "steps=2"}), 0));
  for (const char* batch : {"batch=1", "batch=16"}) {
    const Words common = {"from=base",      "layers=3",           "lora=16", "steps=6",
                          "precision=auto", "deterministic=true", batch,     "--overwrite"};
    ASSERT_TRUE(ends_with(box.train(common + Words{"dir=kept"}), 0));
    ASSERT_TRUE(ends_with(box.train(common + Words{"recompute=true"}), 0));
    const std::string bytes = box.read("run/last/model.safetensors");
    EXPECT_TRUE(!bytes.empty() && bytes == box.read("kept/last/model.safetensors")) << batch;
  }
}

TEST_P(Text, AnArrayInUtf16IsConvertedOnce) {
  std::string wide = "\xff\xfe";
  for (const char c : std::string("[\r\n{\"prompt\": \"a\",\r\n\"completion\": \"b\"}]")) wide += {c, '\0'};
  box.write("pairs.json", wide);
  const Outcome outcome = box.run({"check", "tiny.yaml", "path=pairs.json", "validation=0"});
  ASSERT_TRUE(ends_with(outcome, 0, {"CRLF"}));
  EXPECT_EQ(outcome.err.find("CRLF"), outcome.err.rfind("CRLF"));
  EXPECT_EQ(json::parse(outcome.out)["data"]["train_examples"], 1);
}

TEST_P(Text, ATokenHasOneLogProbabilityWhereAWindowSpansSources) {
  ASSERT_TRUE(ends_with(box.train({"steps=2"}), 0));
  box.write("first.txt", generated_text(21));
  box.write("joined.txt", box.read("first.txt") + box.read("prose.txt"));
  const Words apart = {"eval", "run", "path=[first.txt, prose.txt]", "micro_batch=1"};
  EXPECT_EQ(box.result(apart + Words{"--output", "apart.csv"}), box.result(apart));
  box.result({"eval", "run", "path=joined.txt", "micro_batch=1", "--output", "joined.csv"});
  EXPECT_EQ(box.read("apart.csv"), box.read("joined.csv"));
}

TEST_P(Text, ARunKeepsItsOrderWhenItsLengthIsGivenAnotherWay) {
  ASSERT_TRUE(ends_with(box.train({"steps=4"}), 0));
  ASSERT_TRUE(ends_with(box.train({"epochs=0.2"}), 0, {"Resuming after step 4"}));
  EXPECT_NE(box.read("run/config.yaml").find("order: random"), std::string::npos);
  EXPECT_TRUE(ends_with(box.train({"epochs=1", "order=shuffled"}), 2, {"data.order was random"}));
}

TEST_P(Text, EachSourceHasAShareHeldOutAndItsOwnLoss) {
  const json summary = box.result(both + Words{"validation=0.1", "test=0.2", "steps=40", "mixture=[0, 1]"});
  for (const auto& [split, prose, digits] : {std::tuple("validation", 127, 64), {"test", 255, 128}}) {
    const json &whole = summary[split], &first = whole["sources"]["prose.txt"],
               &second = whole["sources"]["digits"];
    EXPECT_EQ(first["tokens"], prose);
    EXPECT_EQ(second["tokens"], digits);
    EXPECT_EQ(whole["tokens"], prose + digits);
    EXPECT_NEAR(
        (first["loss"].get<double>() * prose + second["loss"].get<double>() * digits) / (prose + digits),
        whole["loss"].get<double>(), 1e-5);
    EXPECT_GT(first["loss"].get<double>(), second["loss"].get<double>() + 2);  // It never saw prose.
    EXPECT_NEAR(second["bits_per_byte"].get<double>(), second["loss"].get<double>() / std::numbers::ln2,
                1e-9);
  }
  box.write("tail.txt", box.read("prose.txt").substr(1024));
  EXPECT_NEAR(box.result({"eval", "run", "data.path=tail.txt"})["loss"].get<double>(),
              summary["test"]["sources"]["prose.txt"]["loss"].get<double>(), 1e-5);
}

TEST_P(Text, AMixtureResumesBitForBitAndAgreesOnRanks) {
  const Words mixed = both + Words{"mixture=[1, 2]", "order=shuffled", "batch=7", "separator=\"\\n\""};
  ASSERT_TRUE(ends_with(box.run(mixed + Words{"run.dir=whole"}), 0));
  ASSERT_TRUE(ends_with(box.run(mixed + Words{"--stop-after", "9", "workers=3"}), 0));
  ASSERT_TRUE(ends_with(box.run(mixed), 0, {"Resuming"}));
  EXPECT_TRUE(box.are_identical("run", "whole"));
  if (device() == Device::cpu) {
    EXPECT_TRUE(box.is_alike_on_ranks(mixed, 3));
  }
}

TEST_P(Text, RefusesAMixtureThatDoesNotFit) {
  EXPECT_TRUE(ends_with(box.run(both + Words{"mixture=[1, 2, 3]"}), 2, {"data.mixture", "lists 3 for 2"}));
  for (const char* wrong : {"mixture=[0, 0]", "mixture=[1, -1]", "mixture=[1, much]"})
    EXPECT_TRUE(ends_with(box.run(both + Words{wrong}), 2, {"data.mixture", "such as [3, 1]"}));
  box.write("digits/1.txt", "012");
  EXPECT_TRUE(ends_with(box.run(both + Words{"mixture=[1, 1]"}), 2, {"digits gives 2 training tokens"}));
}

TEST_P(Text, TheSameFilesAsOtherSourcesAreOtherData) {
  box.write("digits/2.txt", generated_text(500));
  ASSERT_TRUE(ends_with(box.train({"path=digits", "--stop-after", "4"}), 0, {"held-out share", "2.txt"}));
  EXPECT_TRUE(ends_with(box.train({"path=[digits/1.txt, digits/2.txt]"}), 2, {"grouping of files"}));
}

TEST_P(Text, BitsPerByteCountTheBytesThatTheTargetsSpell) {
  box.write("corpus.txt", repeated("aé字", 100));
  const json scores = box.result({"tiny.yaml", "tokenizer=chars", "steps=2"})["validation"];
  ASSERT_EQ(scores["tokens"], 29);
  EXPECT_NEAR(scores["bits_per_byte"].get<double>(),
              scores["loss"].get<double>() * 29 / 59 / std::numbers::ln2, 1e-9);
  box.write("ids.bin", shard_of(std::vector<uint32_t>(200, 1)));
  EXPECT_FALSE(
      box.result({"tiny.yaml", "path=ids.bin", "vocabulary=4", "steps=2", "run.dir=ids"})["validation"]
          .contains("bits_per_byte"));
}

TEST_P(Text, ASpecialTokenSpellsNoBytes) {
  box.write("tokenizer.json", R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "added_tokens": [{"id": 2, "content": "<end>", "special": true}],
      "model": {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}})");
  box.write("a.jsonl", repeated("{\"text\": \"aaa\"}\n", 100));
  const Outcome outcome =
      box.run({"tiny.yaml", "path=a.jsonl", "tokenizer=tokenizer.json", "separator=2", "steps=2"},
              {.environment = {"HEED_CACHE=cache"}});
  ASSERT_TRUE(ends_with(outcome, 0));
  const json scores = json::parse(outcome.out)["validation"];
  ASSERT_EQ(scores["tokens"], 29);  // Ten texts of aa, a and <end>, less the first token.
  EXPECT_NEAR(scores["bits_per_byte"].get<double>(),
              scores["loss"].get<double>() * 29 / 28 / std::numbers::ln2, 1e-9);
}

TEST_P(Text, ALongExampleThatDoesNotFitGoesInPiecesAndChangesNoResult) {
  box.write("corpus.txt", generated_text(5000));
  // The MLP must outweigh cuBLAS's workspace, which pieces cannot shrink.
  const Words settings = {"tiny.yaml",      "context=1001",     "layers=2",
                          "mlp_width=2048", "batch=2",          "steps=3",
                          "separator=' '",  "positions=rotary", "attention=[delta, {window: 9}]"};
  const auto plan = [&](const Words& more) { return box.result(Words{"check"} + settings + more); };
  const json whole = plan({"micro_batch=1", "recompute=true"});
  EXPECT_EQ(whole["pieces"], 1);
  const int64_t cap = whole["memory_bytes"];  // which leaves no tenth to spare
  const json cut = plan({message("memory=", cap)});
  EXPECT_GT(cut["pieces"], 1);
  EXPECT_EQ(cut["recompute"], true);

  box.result(settings + Words{"run.dir=whole"});
  const Outcome outcome = box.run(settings + Words{message("memory=", cap)});
  ASSERT_TRUE(ends_with(outcome, 0, {"recomputed in", "pieces"}));
  EXPECT_LE(json::parse(outcome.out)["peak_memory_bytes"], cap);
  EXPECT_TRUE(box.are_alike("run", "whole"));
}

HEED_ON_EACH_DEVICE(Text);

}  // namespace
}  // namespace heed::test
