// From a corpus's files, of text, JSON Lines or token shards, to its tokens.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/text.h"
#include "data/dataset.h"
#include "data/files/mapped_file.h"
#include "data/text/tokens.h"
#include "data/text/vocabulary.h"

namespace heed {

struct SourceOptions {
  BySplit<std::vector<std::string>> paths;  // a held-out split may have none
  std::string download;
  std::string output;  // the run's folder
};

// The files, unpacked. Either all are token shards, or all are text.
struct Sources {
  BySplit<std::vector<MappedFile>> files;
  std::vector<FileStamp> stamps;
  bool shards = false;
};

// Skips binary files met in folders, and keeps held-out files out of training.
Sources open_sources(const SourceOptions& options);

// Whether a file that starts so has a UTF-16 byte order mark, and is not other bytes that only look like one.
bool is_utf16(std::string_view start);

using TakeCharacters = std::function<void(std::u32string_view)>;

// Gives `take` the files' characters, block by block: from UTF-8 or UTF-16, without a byte order mark, with
// each line ending in a line feed and U+FFFD for what is invalid. Returns a warning for each kind of change.
std::vector<std::string> read_characters(std::span<const MappedFile> files, const TakeCharacters& take);

// JSON Lines have an object on each line, with its text under `field`. The name decides, less any .gz:
// .jsonl, .ndjson, or .json if its first line is such an object. Without a `field`, no file is one.
bool is_json_lines(const MappedFile& file, const std::optional<std::string>& field);

// The first place from `offset` on that follows a line feed, or the end of the file.
int64_t next_line(const MappedFile& file, int64_t offset);

// Hands on the text of each line from `begin` to `end`. Blank lines are skipped.
void read_records(const MappedFile& file, int64_t begin, int64_t end, const std::string& field,
                  const TakeText& take);

// "file:line" of the byte at `offset`.
std::string place_in(const MappedFile& file, int64_t offset);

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
