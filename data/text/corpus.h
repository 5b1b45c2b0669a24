#pragma once

#include <optional>

#include "data/text/sources.h"
#include "data/text/tokens.h"
#include "data/text/vocabulary.h"

namespace heed {

struct CorpusOptions {
  SourceOptions sources;
  // Shares of the training files' tail, validation before test. A split with files of its own has none.
  double validation_share = 0;
  double test_share = 0;
  Vocabulary::Kind tokenizer = Vocabulary::Kind::bytes;  // of text
  std::optional<int64_t> shard_vocabulary;
  std::optional<Vocabulary> trained;  // a checkpoint's or a tokenizer.json's, which overrides the two above
  std::optional<int64_t> model_vocabulary;    // of a pretrained model that came without a tokenizer
  std::optional<std::string> field = "text";  // of JSON Lines
  std::string record_end = "\n";              // follows each of their texts, as bytes or characters
};

struct Corpus {
  Vocabulary vocabulary;
  BySplit<Tokens> tokens;
  int64_t left_out = 0;  // characters that the vocabulary lacks
  std::vector<FileStamp> stamps;

  int64_t size() const {
    return tokens.train.size() + tokens.validation.size() + tokens.test.size() + left_out;
  }
};

// Reads text, JSON Lines or token shards, joined in order with nothing between the files.
Corpus read_corpus(const CorpusOptions& options);

// The tokens of text and JSON Lines files in UTF-8, by the vocabulary's BPE: made on all cores the first
// time, and from then on taken from the cache. Without a `field`, every file is text.
Tokens tokenize(std::span<const MappedFile> files, const Vocabulary& vocabulary,
                const std::optional<std::string>& field);

}  // namespace heed
