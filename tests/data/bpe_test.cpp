#include "data/text/bpe.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

#include "core/text.h"
#include "data/text/corpus.h"
#include "support/corpus.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;
using Ids = std::vector<int32_t>;

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

std::string repeated(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

// Bytes are their own ids. Then come aa, aaa, " b", ab, and two added tokens.
std::string tokenizer_file() {
  std::string vocab;
  for (int byte = 0; byte < 256; ++byte) {
    vocab += byte == '"' || byte == '\\' ? "\"\\" : "\"";
    append_utf8(vocab, character_of_byte(byte));
    vocab += message("\": ", byte, ", ");
  }
  return R"({"normalizer": null, "post_processor": null, "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "added_tokens": [{"id": 260, "content": "<|endoftext|>"}, {"id": 261, "content": "<| e"}],
    "model": {"type": "BPE", "merges": ["a a", ["aa", "a"], "Ġ b", "a b"], "vocab": {)" +
         vocab + R"("aa": 256, "aaa": 257, "Ġb": 258, "ab": 259}}})";
}

std::string with_split(const std::string& pattern) {
  return replaced(
      tokenizer_file(), R"({"type": "ByteLevel", "add_prefix_space": false})",
      R"({"type": "Sequence", "pretokenizers": [{"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")" +
          pattern + R"("}}, {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]})");
}

Ids encoded(const std::string& text, const std::string& file = tokenizer_file()) {
  return bpe_vocabulary(file, "t.json").encode(text);
}

template <class Work>
std::string refusal_of(const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

TEST(Bpe, MergesByRankWithinWords) {
  EXPECT_EQ(encoded("aaaaa"), (Ids{256, 257}));
  EXPECT_EQ(encoded("aab ab  b"), (Ids{256, 'b', ' ', 259, ' ', 258}));
  EXPECT_EQ(encoded("a<|endoftext|>a<| e<|"), (Ids{'a', 260, 'a', 261, '<', '|'}));
  EXPECT_EQ(encoded("aab", with_split("a(?=a)")), (Ids{'a', 259}));
  EXPECT_EQ(encoded("b", replaced(tokenizer_file(), "space\": false", "space\": true")), Ids{258});
  EXPECT_EQ(encoded("e\u0301", replaced(tokenizer_file(), "null", R"({"type": "NFC"})")), (Ids{0xC3, 0xA9}));
  EXPECT_EQ(encoded(std::string(200'000, 'a')), Ids(100'000, 256));
}

TEST(Bpe, OrdersALongRunOfAccents) {
  const Bpe bpe = {.normalization = Bpe::Normalization::nfkc};
  EXPECT_TRUE(bpe.normalized("e" + repeated("\u0301\u0323\u0300", 100'000)) ==
              "\u1eb9" + repeated("\u0323", 99'999) + repeated("\u0301\u0300", 100'000));
  EXPECT_EQ(bpe.normalized("\ufdfa").size(), 33);  // the character with the most parts
}

TEST(Bpe, TakesTheLongestAddedToken) {
  const std::string file = replaced(
      tokenizer_file(), R"({"id": 261)",
      R"({"id": 262, "content": "<"}, {"id": 263, "content": "<| ea"}, {"id": 264, "content": "<é"}, {"id": 261)");
  EXPECT_EQ(encoded("<| ea<| eb<|f<é<ê<", file),
            (Ids{263, 261, 'b', 262, '|', 'f', 264, 262, 0xC3, 0xAA, 262}));
}

TEST(Bpe, RefusesWhatItDoesNotImplement) {
  const std::string file = tokenizer_file();
  const std::pair<std::string, const char*> cases[] = {
      {replaced(file, "null", R"({"type": "Lowercase"})"), "Lowercase"},
      {replaced(file, "ByteLevel", "Metaspace"), "Metaspace alone"},
      {replaced(file, "\"BPE\"", "\"BPE\", \"dropout\": 0.1"), "dropout"},
      {replaced(file, "\"id\": 260", "\"lstrip\": true, \"id\": 260"), "lstrip"},
      {replaced(file, "a b", "b a"), "'ba'"},
      {replaced(file, "259", "-1"), "-1"},
      {replaced(file, "259", "4294967555"), "4294967555"},
      {replaced(file, "\"merges\"", "\"other\""), "merges"},
      {replaced(file, "null", std::string(100'000, '[') + std::string(100'000, ']')), "nested"},
      {replaced(file, "null", '[' + std::string(1 << 22, ',')), "4194304 values"},
      {replaced(with_split("a"), "[{", '[' + repeated(R"({"type": "Digits"}, )", 63) + '{'),
       "64 pretokenizers"},
      {replaced(file, R"("post_processor": null)",
                R"("post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s"}}],
                   "special_tokens": {"s": {"ids": [)" +
                    repeated("1, ", 256) + "1]}}}"),
       "256 tokens"},
      {file.substr(0, 900), "not valid JSON"},
      {with_split("[^a[bc]]"), "pattern"},
      {with_split("(a"), "pattern"},
  };
  for (const auto& [text, word] : cases) {
    const std::string said = refusal_of([&, &damaged = text] { encoded("a", damaged); });
    EXPECT_TRUE(said.starts_with("t.json") && said.find(word) != std::string::npos) << word << ": " << said;
  }
}

TEST(Bpe, RefusesAMatchThatStartsOutsideItself) {
  for (const char* pattern : {R"((?(DEFINE)(\\K))(?:(?<=(?1)a)|a))", R"((?(DEFINE)(\\K))a(?=a(?1)))"})
    EXPECT_NE(refusal_of([&] { encoded("aaaa", with_split(pattern)); }).find("pattern"), std::string::npos);
}

TEST(Bpe, LimitsTheMemoryOfAMatch) {
  const std::string file = with_split("(*NO_JIT)(a|b)*" + repeated("()", 1000));
  EXPECT_NE(refusal_of([&] { encoded(std::string(10'000, 'a'), file); }).find("heap limit"),
            std::string::npos);
}

class Tokenizing : public testing::Test {
 protected:
  Tokenizing() { setenv("HEED_CACHE", cache.path().c_str(), 1); }
  ~Tokenizing() override { unsetenv("HEED_CACHE"); }

  Ids ids_of(const std::string& name, const std::string& content) const {
    folder.write(name, content);
    CorpusOptions with_file = options;
    with_file.sources.paths.train = {folder.path() / name};
    const Tokens tokens = read_corpus(with_file).tokens.train;
    Ids ids(tokens.size());
    tokens.read(0, ids);
    return ids;
  }
  std::vector<fs::path> shards() const { return {fs::directory_iterator(cache.path()), {}}; }

  Scratch folder, cache;
  CorpusOptions options = {.trained = bpe_vocabulary(tokenizer_file(), "t.json")};
};

TEST_F(Tokenizing, CutsChangeNoToken) {
  const std::array<const char*, 8> parts = {"a", "b", " ", " ", "\n", "字", "<| e", ".\n"};
  std::mt19937 random(1);
  std::string text;
  while (text.size() < 1'200'000) text += parts[random() % parts.size()];
  const std::string spaced = replaced(tokenizer_file(), "space\": false", "space\": true");
  for (const std::string& file : {tokenizer_file(), spaced, with_split("[ab ]+")}) {
    options.trained = bpe_vocabulary(file, "t.json");
    EXPECT_TRUE(ids_of("text.txt", text) == encoded(text, file));
  }
}

TEST_F(Tokenizing, TheCacheFollowsTheContentAndHeals) {
  EXPECT_EQ(ids_of("one.txt", "aa b"), (Ids{256, 258}));
  const fs::path shard = shards().at(0);
  const auto written = fs::file_time_type::clock::now() - std::chrono::hours(1);
  fs::last_write_time(shard, written);
  EXPECT_EQ(ids_of("moved.txt", "aa b"), (Ids{256, 258}));
  EXPECT_TRUE(shards().size() == 1 && fs::last_write_time(shard) < written + std::chrono::minutes(1));
  const std::string whole = cache.read(shard.filename());
  for (const std::string& damaged :
       {whole.substr(0, 1026), whole.substr(0, 9), whole.substr(0, 1027) + '\0'}) {
    cache.write(shard.filename(), damaged);
    EXPECT_EQ(ids_of("one.txt", "aa b"), (Ids{256, 258}));
  }
  EXPECT_EQ(ids_of("one.txt", "ab b"), (Ids{259, 258}));
  EXPECT_EQ(shards().size(), 2);
  setenv("HEED_CACHE", (folder.path() / "one.txt").c_str(), 1);  // no folder can be made there
  EXPECT_EQ(ids_of("one.txt", "aaa"), Ids{257});
}

TEST_F(Tokenizing, ReadsTextAsItIsSaved) {
  using namespace std::string_literals;
  EXPECT_EQ(ids_of("marked.txt",
                   "\xef\xbb\xbf"
                   "aa\r\n"),
            (Ids{256, '\r', '\n'}));
  EXPECT_EQ(ids_of("wide.txt",
                   "\xff\xfe"
                   "a\0a\0"s),
            Ids{256});
  EXPECT_EQ(ids_of("latin.txt", "a\xe9"), (Ids{'a', 0xEF, 0xBF, 0xBD}));
  EXPECT_EQ(ids_of("empty.txt", ""), Ids());
}

TEST_F(Tokenizing, ZstdAndArraysAreUnpackedOnTheWay) {
  EXPECT_EQ(ids_of("a.txt.zst", zstd_frame("a") + zstd_frame("a b")), (Ids{256, 258}));
  const std::string array = zstd_frame(R"(["aa", "ab"])");
  EXPECT_EQ(ids_of("a.json.zst", array), (Ids{256, 260, 259, 260}));
  const std::string cut = zstd_frame(std::string(100'000, 'a')) + array.substr(0, 12);
  EXPECT_NE(refusal_of([&] { ids_of("cut.zst", cut); }).find("cut short"), std::string::npos);
  EXPECT_EQ(shards().size(), 2);
  options.rules = 1;
  EXPECT_EQ(ids_of("a.json.zst", array).size(), 10);
}

TEST_F(Tokenizing, JsonLinesGiveTheirTexts) {
  const std::string lines =
      "\xef\xbb\xbf"
      R"({"id": 1, "text": "\u0061a"})"
      "\r\n\n"
      R"({"text": "ab", "more": [{}]})";
  EXPECT_EQ(ids_of("a.jsonl", lines), (Ids{256, 260, 259, 260}));
  EXPECT_EQ(ids_of("a.json", lines), (Ids{256, 260, 259, 260}));
  for (const auto& [line, word] : {std::pair{R"({"body": "a"})", "'body'"},
                                   {R"({"text": 1})", "number"},
                                   {R"({"text": "a)", "not valid"}}) {
    const std::string said = refusal_of([&, bad = line] { ids_of("bad.jsonl", lines + '\n' + bad); });
    EXPECT_TRUE(said.find("bad.jsonl:4") != std::string::npos && said.find(word) != std::string::npos)
        << said;
  }
  const std::string brackets(65, '[');
  EXPECT_NE(refusal_of([&] { ids_of("bad.jsonl", brackets); }).find("bad.jsonl:1: the line is nested"),
            std::string::npos);
  EXPECT_EQ(shards().size(), 1);  // and no draft
  options.trained->separator = '\n';
  EXPECT_EQ(ids_of("a.jsonl", lines), (Ids{256, '\n', 259, '\n'}));
  options.trained.reset();
  EXPECT_EQ(ids_of("a.jsonl", lines), (Ids{'a', 'a', '\n', 'a', 'b', '\n'}));
  EXPECT_EQ(ids_of("c.jsonl", R"({"text": "\")" + brackets + "\"}").size(), 67);
  options.field.reset();
  EXPECT_EQ(ids_of("a.jsonl", lines).size(), lines.size());
}

}  // namespace
}  // namespace heed::test
