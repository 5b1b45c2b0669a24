#include "fixture.h"
#include "layers/attention/registry.h"
#include "train/config/keys.h"
#include "train/tasks/language/language.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;
using ConfigRead = ConfigFiles;

TEST_F(ConfigRead, NumbersAreThoseThatTheUserMeans) {
  EXPECT_EQ(load("optimizer: {lr: 1e-4}").optimizer.lr, 1e-4);
  EXPECT_EQ(load("optimizer: {lr: 3E-4}").optimizer.lr, 3e-4);
  EXPECT_EQ(load("model: {dropout: .5}").model.dropout, 0.5);
  for (const std::string steps : {"1e4", "10_000", "010000", "+10000", "10000.0", "'10000'"}) {
    EXPECT_EQ(load("train: {steps: " + steps + "}").train.steps, 10000) << steps;
  }
  EXPECT_EQ(load("train: {steps: 0100}").train.steps, 100);
  EXPECT_EQ(load("run: {seed: 9007199254740993}").run.seed, 9007199254740993U);
  EXPECT_EQ(load("", {"lr=1e30"}).optimizer.lr, 1e30);
}

TEST_F(ConfigRead, AWrongValueIsRefusedWithItsKeyAndRange) {
  EXPECT_TRUE(refuses("train:\n  batch: -1", {"my.yaml:2", "train.batch", "-1", "from 1 to"}));
  EXPECT_TRUE(refuses("model: {dropout: 1.5}", {"model.dropout", "1.5", "from 0 to below 1"}));
  for (const std::string steps :
       {"2.5", "0", "0x10", "1e30", "99999999999999999999", "10k", "[1]", "true", "1,000"}) {
    EXPECT_TRUE(refuses("train:\n  steps: " + steps, {"train.steps", steps, "whole number"}));
  }
  for (const std::string lr : {".nan", "nan", ".inf", "inf", "1e999", "-1", "0,001", ""}) {
    EXPECT_TRUE(refuses("optimizer:\n  lr: " + lr, {"my.yaml:2", "optimizer.lr", "from 0"})) << lr;
  }
  for (const std::string share : {"1", "10", "10%", "0,1", "-0.1", "1e3", "[]"}) {
    EXPECT_TRUE(refuses("data:\n  validation: " + share, {"data.validation", share}));
  }
  EXPECT_TRUE(refuses("optimizer: {betas: [0.9]}", {"optimizer.betas", "two"}));
  EXPECT_TRUE(refuses("optimizer: {name: sgd}", {"optimizer.name", "adamw"}));
  EXPECT_TRUE(refuses("model: 4", {"model is 4", "section"}));
  EXPECT_TRUE(refuses("", {"override 'lr=fast'", "optimizer.lr"}, {"lr=fast"}));
}

TEST_F(ConfigRead, AKeySetTwiceIsRefusedWithItsLine) {
  EXPECT_TRUE(refuses("optimizer:\n  lr: 1\n  lr: 2", {"my.yaml:3", "'lr'", "line 2"}));
  EXPECT_TRUE(refuses("model:\n  layers: 1\nmodel:\n  heads: 2", {"my.yaml:3", "'model'", "line 1"}));
  EXPECT_TRUE(refuses("model: {layers: 1}\nmodel.layers: 2", {"my.yaml:2", "model.layers", "my.yaml:1"}));
}

TEST_F(ConfigRead, AnUnknownWordGetsTheNearestOne) {
  EXPECT_TRUE(refuses("\noptimiser:\n  lr: 1", {"my.yaml:2", "optimiser", "mean optimizer?"}));
  EXPECT_TRUE(refuses("", {"model.head", "mean model.heads?"}, {"model.head=4"}));
  EXPECT_TRUE(refuses("", {"mean train.steps?"}, {"stpes=4"}));
  EXPECT_TRUE(refuses("model: {attention: flsah}", {"flsah", "mean flash?"}));
  EXPECT_TRUE(refuses("model: {attention: {kind: full, dropuot: 0}}", {"dropuot", "mean dropout?"}));
  EXPECT_TRUE(refuses("train: {lr: 1}", {"train.lr", "mean optimizer.lr?"}));
  EXPECT_TRUE(refuses("lr: 1", {"mean optimizer.lr?"}));
  EXPECT_TRUE(refuses("\"\\e[2J\": 1", {"'\\x1b[2J'"}));
}

TEST_F(ConfigRead, OnlyNearMissesAmongTheTasksOwnKeysAreSuggested) {
  for (const char* key : {"model.softcap", "data.shuffle", "train.time", "data.horizn", "model.patchs"})
    EXPECT_TRUE(refuses("", {"unknown key", "lists the keys"}, {message(key, "=1")})) << key;
  EXPECT_TRUE(refuses("data: {horizn: 1}", {"mean data.horizon?"}, {"task=forecast"}));
  EXPECT_TRUE(refuses("run: {device: gpu}", {"mean cuda?"}));
  EXPECT_TRUE(refuses("model: {num_heads: 1}", {"mean model.heads?"}));
  EXPECT_TRUE(refuses("train: {batch_size: 1}", {"mean train.batch?"}));
  EXPECT_TRUE(refuses("model.attention.windw: 1", {"mean model.attention.window?"}, {"attention=full"}));
}

TEST_F(ConfigRead, EmptyLinesInQuotesAreLineFeeds) {
  const auto text = [](const std::string& yaml) {
    return config::parse_yaml(yaml, std::make_shared<config::Source>()).find("key")->text;
  };
  for (const std::string start : {"key: ", "\ufeffother: 'é'\nkey: &anchor "}) {
    EXPECT_EQ(text(start + "'\n\n    '\n"), "\n");
    EXPECT_EQ(text(start + "'\r\n\r\n\r\n    '\r\nnext: 1"), "\n\n");
    EXPECT_EQ(text(start + "'it''s\n\n\n  '"), "it's\n\n");
    EXPECT_EQ(text(start + "\"a\\\"\n\n  \""), "a\"\n");
    EXPECT_EQ(text(start + "'a\n\n  b'"), "a\nb");
    EXPECT_EQ(text(start + "\"\\n\\n\""), "\n\n");
  }
}

TEST_F(ConfigRead, WordsAndTruthsComeInAnyCase) {
  for (const std::string no : {"no", "off", "False", "NO"}) {
    EXPECT_FALSE(load("model: {tie_embeddings: " + no + "}").model.tie_embeddings) << no;
  }
  EXPECT_EQ(load("model: {attention: Flash}").model.attention[0].kind, "flash");
  EXPECT_EQ(load("model: {norm: RMS}").model.norm, NormKind::rms);
  EXPECT_EQ(load_config(write("a.yaml", "data: {path: [no, 1, 0100]}")).data.paths,
            (Words{folder / "no", folder / "1", folder / "0100"}));
}

TEST_F(ConfigRead, AFileAsPeopleSaveItEqualsThePlainOne) {
  const auto read = [&](const std::string& text) { return config_yaml(load_config(write("a.yaml", text))); };
  const std::string plain = "data:\n  path: a\nmodel:\n  layers: 2\n  heads: 2\n";
  const auto utf16 = [](const std::string& text) {
    std::string wide = "\xff\xfe";
    for (const char c : text) wide += {c, '\0'};
    return wide;
  };
  // PyYAML encodes each word alone, and ends a quoted line feed with an empty line.
  EXPECT_EQ(read(utf16("data:\n  separator:") + utf16(" '\n\n    '\n") + utf16("  path: a\n")),
            read(R"(data: {path: a, separator: "\n"})"));
  for (const std::string& text :
       Words{"\xef\xbb\xbf" + plain, utf16(plain),
             "\ufeffdata: {\ufeffpath: \ufeffa}\nmodel: {layers: 2, heads: 2}", "---\n" + plain + "...\n",
             plain + "---\n", plain + "train:\nrun: {}\n",
             "data:\r\n  path: a\r\nmodel:\r\n  layers: 2\r\n  heads: 2\r\n",
             "data:\r  path: a\rmodel:\r  layers: 2\r  heads: 2\r",
             "data: {path: a}\nmodel: {layers: &n 2, heads: *n}",
             "small: &s {layers: 2, heads: 8}\ndata: {path: a}\nmodel: {heads: 2, <<: *s}",
             "data: {path: a}\nmodel:\n  <<: [{layers: 2}, {layers: 3, heads: 2}]",
             "{\n\t\"data\": {\"path\": \"a\"},\n\t\"model\": {\"layers\": 2, \"heads\": 2}\n}",
             plain + "  from: null\noptimizer: {name: AdamW, shard: no}\ntrain: {patience: ~, micro_batch: "
                     "auto}"}) {
    EXPECT_EQ(read(text), read(plain)) << text;
  }
}

TEST_F(ConfigRead, BrokenYamlIsRefusedWithItsLine) {
  EXPECT_TRUE(refuses("model:\n\tlayers: 2", {"my.yaml:2", "tab"}));
  EXPECT_TRUE(refuses("model:\n  heads: 2\n\tlayers: 2", {"my.yaml:3", "tab"}));
  EXPECT_TRUE(refuses("model:\n  heads: 2\n  \tlayers: 2", {"my.yaml:3", "tab"}));
  EXPECT_TRUE(refuses("data.download: \"curl\nmodel: {layers: 2}", {"not valid YAML"}));
  EXPECT_TRUE(refuses("model:\n\u00a0 layers: 2", {"my.yaml:2", "no-break space"}));
  EXPECT_TRUE(refuses("task:\u00a0language", {"my.yaml:1", "no-break space"}));
  EXPECT_TRUE(refuses("task: language\n---", {"my.yaml:3", "second"}));
  EXPECT_TRUE(refuses("model: !include other.yaml", {"my.yaml:1", "!include"}));
  EXPECT_TRUE(refuses("unused: &a 1", {"unknown key 'unused'"}));
  EXPECT_TRUE(is_refused([&] { load_config(write("a.yaml", ",")); }, {"a.yaml"}));
  EXPECT_TRUE(is_refused([&] { load_config(write("a.txt", "To be or not")); }, {"a.txt:1", "key: value"}));
  EXPECT_TRUE(is_refused([&] { load_config(write("a.yaml", "")); }, {"data.path is not set"}));
  EXPECT_TRUE(is_refused([&] { load_config(folder / "absent.yaml"); }, {"absent.yaml", "No such file"}));
  EXPECT_TRUE(is_refused([&] { load_config(folder); }, {"Is a directory"}));
}

TEST_F(ConfigRead, ALongValueIsShownInWholeCharacters) {
  EXPECT_TRUE(refuses(std::string(199, 'x') + "é: 1", {"unknown key", "x...'"}));
}

TEST_F(ConfigRead, SizeNestingAndAliasesAreLimited) {
  EXPECT_TRUE(refuses(std::string(5 << 20, '#'), {"4 MiB"}));
  EXPECT_TRUE(refuses("model: " + std::string(5000, '[') + std::string(5000, ']'), {"nest"}));
  EXPECT_TRUE(refuses("model: " + std::string(4'000'000, '['), {"200000 brackets"}));
  EXPECT_TRUE(refuses("model: &a [*a]", {"alias"}));
  std::string doubling = "a0: &a0 [x, x]";
  for (int i = 1; i < 60; ++i) doubling += message("\na", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, "]");
  EXPECT_TRUE(refuses(doubling, {"20000 values"}));
}

TEST_F(ConfigRead, DefaultsFollowTheKeysThatTheyComeFrom) {
  EXPECT_DOUBLE_EQ(load("", {"lr=2e-5"}).optimizer.min_lr, 2e-6);
  EXPECT_EQ(load("", {"heads=8"}).model.kv_heads, 8);
  EXPECT_EQ(load("", {"width=768"}).model.mlp_width, 3072);
  EXPECT_EQ(load("", {"dropout=0.25"}).model.attention[0].dropout, 0.25);
  EXPECT_EQ(load("model: {attention: full}", {"dropout=0.25"}).model.attention[0].dropout, 0.25);
  EXPECT_EQ(load("model: {kv_heads: 1}", {"kv_heads=null"}).model.kv_heads, 4);
}

TEST_F(ConfigRead, AKindDeclaresWhetherItIsCausalByAxis) {
  if (std::ranges::count(attention_kinds(), "gridded", &AttentionKind::name) == 0)
    register_attention({.name = "gridded", .keys = {"causal"}, .is_causal_by_axis = true});
  const Words axes = {"task=classify", "attention.causal=[true, false]"};
  EXPECT_EQ(load("model: {attention: gridded}", axes).model.attention[0].causal_axes,
            (std::vector{true, false}));
  EXPECT_TRUE(refuses("model: {attention: flash}", {"true or false"}, axes));
}

TEST_F(ConfigRead, KeysThatDisagreeAreRefusedWithBothValues) {
  EXPECT_TRUE(refuses("model: {width: 100, heads: 3}", {"my.yaml:1", "width 100", "heads 3"}));
  EXPECT_TRUE(refuses("model: {width: 96, heads: 3, kv_heads: 2}", {"heads 3", "kv_heads 2"}));
  EXPECT_TRUE(refuses("model: {heads: 3, kv_heads: 2}", {"heads 3", "kv_heads 2"}));
  EXPECT_TRUE(refuses("model: {width: 2048}", {"512", "256"}));
  EXPECT_TRUE(refuses("model: {width: 12, positions: rotary}", {"of 3", "even"}));
  EXPECT_TRUE(refuses("model: {layers: 1, attention: [full, flash]}", {"2 entries", "layers is 1"}));
  EXPECT_TRUE(refuses("model: {attention: {kind: full, causal: false}}", {"causal"}));
  EXPECT_TRUE(refuses("optimizer: {min_lr: 0.5}", {"min_lr 0.5", "lr 0.001"}));
  EXPECT_TRUE(refuses("data: {validation: 0.5, test: 0.5}", {"nothing to train"}));
  EXPECT_TRUE(refuses("data: {validation: null}", {"patience"}, {"patience=2"}));
  EXPECT_TRUE(refuses("train: {steps: 5, epochs: 2}", {"epochs", "steps"}));
  EXPECT_TRUE(refuses("", {"tokens a step"}, {"batch=1e6", "context=1e6"}));
}

TEST_F(ConfigRead, AttentionTakesAWindowABiasAndMemory) {
  const AttentionOptions options =
      load("model: {attention: {window: [33], bias: T5, memory: 4}}").model.attention[0];
  EXPECT_EQ(options.window, std::vector<int64_t>{33});
  EXPECT_EQ(options.bias, BiasKind::t5);
  EXPECT_EQ(options.memory, 4);
  EXPECT_TRUE(refuses("model: {attention: {window: 0}}", {"my.yaml:1", "window", "from 1"}));
  EXPECT_TRUE(refuses("model: {attention: {window: [7, 7]}}", {"my.yaml:1", "2 axes"}));
  EXPECT_TRUE(refuses("model: {attention: {bias: alibbi}}", {"mean alibi?"}));
  EXPECT_TRUE(refuses("model: {attention: {memory: -1}}", {"memory", "from 0"}));
  EXPECT_TRUE(refuses("model: {attention: {bias: learned}}", {"100000", "use relative"}, {"context=1e5"}));
}

TEST_F(ConfigRead, ASeparatorIsAnIdOrText) {
  for (const auto& [text, token] : {std::pair<std::string, TokenName>{"7", 7},
                                    {"'7'", "7"},
                                    {R"("\n")", "\n"},
                                    {R"("\0")", std::string(1, '\0')},
                                    {"§", "§"}}) {
    const Config config = load("data.separator: " + text);
    EXPECT_EQ(config.own.get<TextOptions>().separator, token);
    EXPECT_EQ(load_config(write("again.yaml", config_yaml(config))).own.get<TextOptions>().separator, token);
  }
  for (const std::string wrong : {"-1", "0.5", "''", "[1]"})
    EXPECT_TRUE(refuses("data.separator: " + wrong, {"data.separator", "id"}));
}

TEST_F(ConfigRead, AttentionIsANameAMapOrAList) {
  const std::string text = "model: {attention: [flash, {kind: full, scale: 0.5, dropout: 0.5}]}";
  const auto attention = load(text, {"model.attention.dropout=0.125"}).model.attention;
  ASSERT_EQ(attention.size(), 2U);
  EXPECT_EQ(attention[0].scale, std::nullopt);
  EXPECT_EQ(attention[1].kind, "full");
  EXPECT_EQ(attention[1].scale, 0.5);
  for (const AttentionOptions& options : attention) EXPECT_EQ(options.dropout, 0.125);
  EXPECT_EQ(config_yaml(load(text, {"attention.scale=2", "attention=full", "dir=a"})),
            config_yaml(load("", {"model.attention={kind: full, scale: 2}", "dir=a"})));
  EXPECT_EQ(load("model: {attention: full}", {"attention={scale: 2}"}).model.attention[0].kind, "full");
  EXPECT_EQ(load("model: {attention: {scale: 2}}", {"attention=full"}).model.attention[0].scale,
            std::nullopt);
  EXPECT_TRUE(refuses("model: {attention: []}", {"model.attention"}));
  EXPECT_TRUE(refuses("model: {attention: [[full]]}", {"model.attention"}));
}

TEST_F(ConfigRead, PathsStartWhereTheyAreWritten) {
  write("base/base.yaml", "data: {path: ../text/*.txt, test: ~/test, download: 'get {here}/a'}");
  const fs::path file = write("top.yaml", "extends: base/base.yaml\nrun: {dir: ./out/}");
  setenv("HOME", "/home/someone", 1);
  const Config config = load_config(file, {"validation=notes #2.txt"});
  EXPECT_EQ(config.data.paths, Words{folder / "text/*.txt"});
  EXPECT_EQ(config.data.test.paths, Words{"/home/someone/test"});
  EXPECT_EQ(config.data.validation.paths, Words{fs::current_path() / "notes #2.txt"});
  EXPECT_EQ(config.data.download, "get '" + (folder / "base").string() + "'/a");
  EXPECT_EQ(config.run.dir, folder / "out");
  EXPECT_EQ(load_config(file, {"path=*.md"}).data.download, "");

  fs::create_directories(folder / "deep");
  fs::create_directory_symlink(folder / "base", folder / "deep/link");
  EXPECT_EQ(load_config(folder / "deep/link/base.yaml").data.paths,
            Words{fs::canonical(folder) / "text/*.txt"});
}

TEST_F(ConfigRead, ExtendsInheritsAllButTheRunFolder) {
  write("base.yaml", "run: {dir: out, seed: 7}\nmodel: {layers: 2, heads: 2}\ntrain: {epochs: 2}");
  const Config config = load("extends: base.yaml\nmodel: {heads: 8}");
  EXPECT_EQ(config.run.seed, 7U);
  EXPECT_EQ(config.model.layers, 2);
  EXPECT_EQ(config.model.kv_heads, 8);
  EXPECT_EQ(config.train.epochs, 2);
  EXPECT_EQ(config.run.dir, fs::current_path() / "runs/my");
  EXPECT_EQ(load("extends: base.yaml", {"steps=5"}).train.epochs, std::nullopt);

  write("loop.yaml", "extends: ./my.yaml");
  EXPECT_TRUE(refuses("extends: loop.yaml", {"loop.yaml:1", "cycle"}));
  EXPECT_TRUE(refuses("extends: absent.yaml", {"my.yaml:1", "absent.yaml"}));
  for (int i = 0; i < 20; ++i) write(message(i, ".yaml"), message("extends: ", i + 1, ".yaml"));
  EXPECT_TRUE(refuses("extends: 0.yaml", {"16 files deep"}));
}

TEST_F(ConfigRead, OverridesAreNamedAndTheLastOneWins) {
  const auto [config, keys] = read_config(write("a.yaml", ""), {"path=[a, b]", "lr=1", "optimizer={lr: 2}"});
  EXPECT_EQ(keys, (Words{"data.path", "optimizer.lr"}));
  EXPECT_EQ(config.optimizer.lr, 2);
  for (const std::string wrong : {"lr", "=1", "run.dir="}) EXPECT_TRUE(refuses("", {"key=value"}, {wrong}));
  EXPECT_TRUE(refuses("", {"override 'betas=[1,'", "not valid YAML"}, {"betas=[1,"}));
}

}  // namespace
}  // namespace heed::test
