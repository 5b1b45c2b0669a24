#include "data/text/corpus.h"

#include "core/text.h"
#include "support/corpus.h"
#include "support/devices.h"

namespace heed::test {
namespace {

using namespace std::string_literals;
using Kind = Vocabulary::Kind;
using Ids = std::vector<int32_t>;

CorpusOptions options_for(const std::string& path, Kind kind = Kind::bytes, double validation = 0) {
  return {.sources = {.paths = {.train = {path}}}, .validation_share = validation, .tokenizer = kind};
}

Ids ids_of(const Tokens& tokens) {
  Ids ids(tokens.size());
  tokens.read(0, ids);
  return ids;
}

std::string text_of(const Corpus& corpus, Split split = Split::train) {
  std::string text;
  for (const int32_t id : ids_of(corpus.tokens[split])) text += corpus.vocabulary.decode(id);
  return text;
}

class Corpora : public WithDataFiles {
 protected:
  // Reading `saved` must give `clean`, and a message with `word` in it, or none if that is empty.
  void expect_read(Kind kind, const std::string& saved, const std::string& clean, const std::string& word) {
    std::string text;
    const std::string said =
        messages_of([&] { text = text_of(read_corpus(options_for(write("a.txt", saved), kind))); });
    EXPECT_TRUE(text == clean) << text.substr(0, 80);
    EXPECT_TRUE(word.empty() ? said.empty() : said.find(word) != std::string::npos) << said;
  }

  testing::AssertionResult refuses(const std::string& bytes, const std::vector<std::string>& words,
                                   const std::string& name = "a.bin") {
    return is_refused([&] { read_corpus(options_for(write(name, bytes))); }, words);
  }

  static std::string read(const std::string& path, int64_t rules = kDataRules) {
    CorpusOptions options = options_for(path);
    options.rules = rules;
    return text_of(read_corpus(options));
  }
};

TEST_F(Corpora, BytesAreTakenAsTheyAre) {
  for (const std::string& text :
       {"\xef\xbb\xbfone\r\n"s, "\xff\xfe not UTF-8 \x80"s, std::string(3 << 20, 'x')}) {
    expect_read(Kind::bytes, text, text, "");
  }
  expect_read(Kind::bytes, "a\0b"s, "a\0b"s, "zero bytes");
  expect_read(Kind::bytes, "\xff\xfeh\0i\0"s, "\xff\xfeh\0i\0"s, "UTF-16");
}

TEST_F(Corpora, CharactersAreTheSameHoweverTheyWereSaved) {
  const std::string clean = "é\n😀\n";
  expect_read(Kind::chars, clean, clean, "");
  expect_read(Kind::chars, "\xef\xbb\xbf" + clean, clean, "");
  expect_read(Kind::chars, "é\r\n😀\r", clean, "CRLF");
  expect_read(Kind::chars, "\xff\xfe\xe9\0\n\0\x3d\xd8\0\xde\n\0"s, clean, "");
  expect_read(Kind::chars, "\xfe\xff\0\xe9\0\n\xd8\x3d\xde\0\0\n"s, clean, "");
  expect_read(Kind::chars, "x\ny\xe9z\xed\xa0\x80\xe2\x82", "x\ny�z�����", "a.txt:2");
}

TEST_F(Corpora, CharactersSurviveBlockEndsAndLargeVocabularies) {
  for (const char32_t distinct : {256, 257, 65'537}) {
    std::string saved;
    std::string clean;
    for (char32_t i = 0; i < 100'000; ++i) {
      for (std::string* text : {&saved, &clean}) append_utf8(*text, 0x10000 + i % (distinct - 1));
      saved += i % 7 == 0 ? "\n" : "\r\n";
      clean += '\n';
    }
    expect_read(Kind::chars, saved, clean, "CRLF");
  }
}

TEST_F(Corpora, ACharacterSeenOnlyInValidationOrAPromptIsLeftOut) {
  CorpusOptions options = options_for(write("a.txt", "abababaéb!ba"), Kind::chars, 0.25);
  options.test_share = 0.25;
  Corpus corpus;
  EXPECT_NE(messages_of([&] { corpus = read_corpus(options); }).find("'é' (U+00E9)"), std::string::npos);
  EXPECT_EQ(corpus.vocabulary.size, 2);
  EXPECT_EQ(corpus.size(), 12);
  EXPECT_EQ(text_of(corpus, Split::validation), "ab");
  EXPECT_EQ(text_of(corpus, Split::test), "ba");
  const std::string said = messages_of([&] { EXPECT_EQ(corpus.vocabulary.encode("b?a"), (Ids{1, 0})); });
  EXPECT_NE(said.find("'?'"), std::string::npos);
}

TEST_F(Corpora, GzipIsUnpacked) {
  const std::string packed = "\x1f\x8b\x08\0\0\0\0\0\0\x03\xcb\xc8\xe4\x02\0\x7a\x7a\x6f\xed\x03\0\0\0"s;
  expect_read(Kind::bytes, packed, "hi\n", "");
  expect_read(Kind::chars, packed + packed, "hi\nhi\n", "");
  EXPECT_TRUE(refuses(packed.substr(0, 14), {"a.bin", "cut short"}));
  EXPECT_TRUE(refuses(packed + "more", {"a.bin", "damaged"}));
  EXPECT_TRUE(refuses("PK\x03\x04...", {"a.bin", "zip"}));
}

TEST_F(Corpora, ZstdIsUnpacked) {
  const std::string frame = zstd_frame("hi\n"), skipped = "\x50\x2a\x4d\x18\x02\0\0\0xy"s;
  expect_read(Kind::bytes, frame, "hi\n", "");
  expect_read(Kind::chars, skipped + frame + zstd_frame("") + skipped + frame, "hi\nhi\n", "");
  // One block that repeats a byte 2¹⁷ times, which takes several calls to give out.
  expect_read(Kind::bytes, frame.substr(0, 6) + "\x03\0\x10x"s, std::string(1 << 17, 'x'), "");
  const std::string two = frame + frame;
  for (size_t size = 4; size < two.size(); ++size) {
    EXPECT_TRUE(size == frame.size() || refuses(two.substr(0, size), {"a.bin", "cut short"})) << size;
  }
  const std::string large = zstd_frame(std::string(100'000, 'x'));
  EXPECT_TRUE(refuses(large + large.substr(0, 70'000), {"a.bin", "cut short"}));
  EXPECT_TRUE(refuses(frame + "and more", {"a.bin", "damaged"}));
  EXPECT_TRUE(refuses(zstd_frame("PK\x03\x04..."), {"a.bin", "zip"}));
  EXPECT_EQ(read(write("a.bin.zst", zstd_frame(shard_of({7, 8})))), "78");
  // A frame may end anywhere in a line.
  EXPECT_EQ(read(write("d/a.jsonl.zst", zstd_frame(R"({"text": "o)") + zstd_frame("ne\"}\n"))), "one\n");
  write("d/b.txt", "two");
  EXPECT_EQ(read(at("d")), "one\ntwo");
  EXPECT_EQ(read(at("d"), /*rules=*/1), "two");
}

TEST_F(Corpora, JsonGivesItsTextsInEveryUsualForm) {
  const std::string array = "[\n  {\"id\": NaN, \"text\": \"a\"},\n  {\"text\": \"b,]\"}\n]\n";
  std::string utf16 = "\xff\xfe";
  for (const char letter : array) utf16 += {letter, '\0'};
  for (const std::string& saved : {array, "\xef\xbb\xbf" + array, utf16, zstd_frame(array),
                                   R"(["a", "b,]"])"s, "{\n\"text\": \"a\"\n}\n{\n\"text\": \"b,]\"\n}"s,
                                   "\n{\"text\": \"a\", \"n\": [NaN, -Infinity]}\n{\"text\": \"b,]\"}"s}) {
    EXPECT_EQ(read(write("a.json", saved)), "a\nb,]\n") << saved;
    EXPECT_EQ(read(at("a.json"), /*rules=*/1), saved == zstd_frame(array) ? array : saved);
  }
  EXPECT_EQ(read(write("a.jsonl", array)), "a\nb,]\n");
  EXPECT_EQ(read(write("a.jsonl", R"({"n": Infinity, "text": "\"NaN\\ \ud83d\ude00\ud83d \\ud83d\uDE00"})")),
            "\"NaN\\ 😀� \\ud83d�\n");
  expect_read(Kind::bytes, R"({"text": "a"})", R"({"text": "a"})", "plain text");
}

TEST_F(Corpora, RefusesJsonWithoutTexts) {
  EXPECT_TRUE(refuses(R"({"text": NaN})", {"a.jsonl:1", "NaN"}, "a.jsonl"));
  for (const auto& [saved, word] : {std::pair(R"([{"body": "a"}])", "'body'"),
                                    {"{\"body\": \"a\"}\n{\"body\": \"b\"}", "'body'"},
                                    {R"({"text": {"0": "a", "1": "b"}})", "object under 'text'"},
                                    {"[\"a\",\n\n 3]", "a.json:3"},
                                    {"[\"a\",\n\"b\"", "a.json:2"},
                                    {"[\"a\",", "unexpected end of input"},
                                    {R"(["a" "b"])", "comma"}}) {
    EXPECT_TRUE(refuses(saved, {"a.json", word, "data.field"}, "d/a.json")) << saved;
    EXPECT_TRUE(is_refused([&] { read(at("d")); }, {"a.json", "data.field"})) << saved;
  }
}

TEST_F(Corpora, WhatDescribesDataIsNotTrainedOnInItsPlace) {
  const std::string card = "# A data set, described at length\n";
  for (const auto& [name, bytes, word] :
       {std::tuple("parquet/data/0.parquet", "PAR1\x15\0"s, "heed-convert"),
        {"arrow/0.arrow", "\xff\xff\xff\xff\0"s, "heed-convert"},
        {"xz/0.jsonl.xz", "\xfd\x37zXZ\0"s, "extract"},
        {"lfs/0.parquet", "version https://git-lfs.github.com/spec/v1\n"s, "git lfs pull"}}) {
    const std::string folder = std::filesystem::path(name).begin()->string();
    write(name, bytes);
    write(folder + "/README.md", card);
    EXPECT_TRUE(is_refused([&] { read(at(folder)); }, {name, word}));
    EXPECT_TRUE(read(at(folder), /*rules=*/1).find(card) != std::string::npos);
  }
  write("parquet/load.py", "1");
  write("parquet/data/1.parquet", "PAR1\x15" + std::string(100, '\0'));
  EXPECT_TRUE(is_refused([&] { read(at("parquet")); },
                         {"heed-convert " + at("parquet") + ' ' + at("parquet-jsonl")}));

  write("d/README.md", card);
  write("d/_SUCCESS", "");
  write("d/meta.json", "{}");
  write("d/train.jsonl", R"({"text": "one"})");
  const std::string said = messages_of([&] { EXPECT_EQ(read(at("d")), "one\n"); });
  for (const char* word : {"README.md", "meta.json: the first record has no field 'text'"})
    EXPECT_NE(said.find(word), std::string::npos) << said;
  write("d/z.py", "code");  // Now it is a folder of all kinds of text.
  EXPECT_EQ(read(at("d")), card + "{}one\ncode");
}

TEST_F(Corpora, WarnsOfTrainingOnASplitThatIsNamedAsHeldOut) {
  for (const char* name : {"d/train-0.jsonl", "d/latest.jsonl", "d/Test-0.jsonl"})
    write(name, R"({"text": "one"})");
  CorpusOptions options = options_for(at("d"));
  EXPECT_NE(messages_of([&] { read_corpus(options); }).find("also trains on " + at("d/Test-0")),
            std::string::npos);
  options.sources.paths.test = {at("d/Test*")};
  EXPECT_EQ(messages_of([&] { read_corpus(options); }).find("also trains"), std::string::npos);
}

TEST_F(Corpora, EachSourceGivesItsShare) {
  for (const Kind kind : {Kind::bytes, Kind::chars}) {
    CorpusOptions options = options_for(write("d/a.txt", "abcdabcd"), kind, 0.25);
    options.sources.paths.train.push_back(write("e/b.txt", "xyyx"));
    options.test_share = 0.25;
    const Corpus corpus = read_corpus(options);
    EXPECT_EQ(text_of(corpus), "abcdxy");
    EXPECT_EQ(text_of(corpus, Split::validation), "aby");
    EXPECT_EQ(text_of(corpus, Split::test), "cdx");
    ASSERT_EQ(corpus.sources.test.size(), 2);
    EXPECT_EQ(corpus.sources.test[1].name, "e/b.txt");
    EXPECT_EQ(corpus.sources.test[1].tokens, 1);
  }
}

TEST_F(Corpora, AFolderIsJoinedWithoutItsBinaryOrHeldOutFiles) {
  write("d/1", "one ");
  write("d/2", "");
  write("d/3.png", "\x89PNG\0"s);
  write("d/4", "four");
  CorpusOptions options = options_for(at("d"));
  options.sources.paths.validation = {write("d/5", "five")};
  Corpus corpus;
  EXPECT_NE(messages_of([&] { corpus = read_corpus(options); }).find("3.png"), std::string::npos);
  EXPECT_EQ(text_of(corpus), "one four");
  EXPECT_EQ(text_of(corpus, Split::validation), "five");
  EXPECT_TRUE(is_refused([&] { read_corpus(options_for(at("d/*.png"))); }, {"only binary", "3.png"}));
}

TEST_F(Corpora, SharesAreRoundedAsDecimals) {
  const std::string path = write("a.txt", std::string(90, 'x'));
  EXPECT_EQ(read_corpus(options_for(path, Kind::bytes, 0.3)).tokens.train.size(), 63);
  EXPECT_EQ(read_corpus(options_for(path, Kind::bytes, 0.25)).tokens.train.size(), 67);
}

TEST_F(Corpora, ShakespeareIsSplitAsInNanoGpt) {
  const std::string path = "datasets/tinyshakespeare.txt";
  if (!std::filesystem::exists(path)) GTEST_SKIP() << "no " << path;
  const Corpus corpus = read_corpus(options_for(path, Kind::chars, 0.1));
  EXPECT_EQ(corpus.vocabulary.size, 65);
  EXPECT_EQ(corpus.tokens.train.size(), 1'003'854);
  EXPECT_EQ(corpus.tokens.validation.size(), 111'540);
}

TEST_F(Corpora, ShardsMakeOneCorpus) {
  write("old/1.bin", shard_of({1, 2, 50'256}));
  write("old/2.bin", shard_of({4, 5}));
  const Corpus corpus = read_corpus(options_for(at("old"), Kind::bytes, 0.2));
  EXPECT_EQ(corpus.vocabulary.size, 50'257);
  EXPECT_EQ(ids_of(corpus.tokens.train), (Ids{1, 2, 50'256, 4}));
  EXPECT_EQ(ids_of(corpus.tokens.validation), Ids{5});
  EXPECT_EQ(corpus.vocabulary.encode("[7, 8] 9"), (Ids{7, 8, 9}));
  EXPECT_TRUE(is_refused([&] { corpus.vocabulary.encode("1 two"); }, {"'two'", "50256"}));
  EXPECT_TRUE(is_refused([&] { corpus.vocabulary.encode("50257"); }, {"'50257'"}));

  const Corpus wide = read_corpus(options_for(write("new.bin", shard_of({128'255, 3}, 7))));
  EXPECT_EQ(wide.vocabulary.size, 128'256);
  EXPECT_EQ(ids_of(wide.tokens.train), (Ids{128'255, 3}));
}

TEST_F(Corpora, RefusesFaultyShards) {
  const std::string shard = shard_of({1, 2, 3});
  EXPECT_TRUE(refuses(shard.substr(0, 1029), {"a.bin", "truncated", "3 tokens", "1029"}));
  EXPECT_TRUE(refuses(shard.substr(0, 6), {"a.bin", "truncated"}));
  EXPECT_TRUE(refuses(shard + "xx", {"a.bin", "too long"}));
  EXPECT_TRUE(refuses(shard_of({1}, 2), {"a.bin", "version 2"}));
  EXPECT_TRUE(refuses(shard_of({1, 50'257}), {"a.bin", "byte 1026 is 50257"}));
  EXPECT_TRUE(refuses(shard_of({0xffffffff}, 7), {"a.bin", "4294967295"}));

  CorpusOptions options = options_for(write("d/a.bin", shard));
  options.shard_vocabulary = 3;
  EXPECT_TRUE(is_refused([&] { read_corpus(options); }, {"a.bin", "data.vocabulary"}));
  write("d/b", shard_of({1}, 7));
  EXPECT_TRUE(is_refused([&] { read_corpus(options_for(at("d"))); }, {"different versions"}));
  write("d/b", "text");
  EXPECT_TRUE(
      is_refused([&] { read_corpus(options_for(at("d"))); }, {"a.bin is a token shard", "d/b is not"}));
}

TEST_F(Corpora, ATokenThatTheEarlyCheckMissesIsRefusedWhenRead) {
  for (const size_t place : {0, 50'000, 99'999}) {
    std::string bytes(100'000, '\1');
    bytes[place] = '\2';
    Tokens tokens(2);
    tokens.append({.contents = {"big.bin", bytes}, .count = 100'000});
    EXPECT_EQ(static_cast<bool>(is_refused([&] { tokens.check(100); }, {"big.bin"})), place != 50'000);
    EXPECT_TRUE(is_refused([&] { ids_of(tokens); }, {"big.bin", message("byte ", place)}));
  }
}

TEST_F(Corpora, AMappedFileThatShrinksIsAnError) {
  const std::string path = write("a.txt", std::string(2 << 20, 'x'));
  const Corpus corpus = read_corpus(options_for(path));
  std::filesystem::resize_file(path, 10);
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(is_refused([&] { text_of(corpus); }, {"a.txt", "shrank"}));
}

}  // namespace
}  // namespace heed::test
