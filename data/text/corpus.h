// From a corpus's files, of text, JSON or token shards, to its tokens.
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
  bool apart = true;   // whether each path is a source of its own, or all of a split's are one
};

struct CorpusOptions {
  SourceOptions sources;
  // Shares of each training source's tail, validation before test. A split with files of its own has none.
  double validation_share = 0;
  double test_share = 0;
  Vocabulary::Kind tokenizer = Vocabulary::Kind::bytes;  // of text
  std::optional<int64_t> shard_vocabulary;
  std::optional<Vocabulary> trained;  // a checkpoint's or a tokenizer.json's, which overrides the two above
  std::optional<int64_t> model_vocabulary;    // of a pretrained model that came without a tokenizer
  std::optional<std::string> field = "text";  // of JSON; without it, JSON is plain text
  std::string record_end = "\n";              // follows each of its texts, as bytes or characters
  int64_t rules = kDataRules;

  Vocabulary::Kind kind() const { return trained ? trained->kind : tokenizer; }
};

// An example of supervised data.
struct LabelledText {
  std::vector<int32_t> ids;
  std::vector<bool> is_labelled;
  std::shared_ptr<const std::string> file;
  int64_t number = 0;  // among the file's records, from 1
};

struct Corpus {
  Vocabulary vocabulary;
  BySplit<Tokens> tokens;
  BySplit<std::vector<TokenSource>> sources;  // which those are joined from, empty ones included
  int64_t left_out = 0;                       // characters that the vocabulary lacks
  std::vector<FileStamp> stamps;
  std::optional<FileStamp> grouping;  // of the training files, if they make several sources

  bool is_labelled = false;  // If so, it has these in place of `tokens`.
  BySplit<std::vector<LabelledText>> labelled;

  int64_t size() const {
    return tokens.train.size() + tokens.validation.size() + tokens.test.size() + left_out;
  }
};

// Reads text, JSON or token shards, joined in order with nothing between the files.
Corpus read_corpus(const CorpusOptions& options);

// sources.cpp finds the files, and tells what they hold.

struct CorpusFile {
  // json_values are an array, or objects that span lines. other_json is named so, but starts with no text.
  enum class Form : uint8_t { text, json_lines, json_values, other_json, shard };

  MappedFile contents;  // Text in zstd stays packed until it is needed.
  Form form = Form::text;

  bool has_records() const { return form == Form::json_lines || form == Form::json_values; }
};

struct SourceFiles {
  std::string name;
  std::vector<CorpusFile> files;
};

// Either all files are token shards, or none is.
struct Sources {
  BySplit<std::vector<SourceFiles>> of;
  std::vector<FileStamp> stamps;
  bool is_labelled = false;  // as the first record of the training files is

  const CorpusFile& first() const;  // of the training files
};

// Skips binary files met in folders, and keeps held-out files out of training.
Sources open_sources(const CorpusOptions& options);

// The first bytes of a file that may be in zstd.
std::string start_of(const MappedFile& file, int64_t bytes);

// The file unpacked, and with its records as JSON Lines. They are in UTF-8, and so is any text for a BPE.
MappedFile text_of(const CorpusFile& file, const CorpusOptions& options);

// characters.cpp decodes them.

// Whether a file that starts so has a UTF-16 byte order mark, and is not other bytes that only look like one.
bool is_utf16(std::string_view start);

using TakeCharacters = std::function<void(std::u32string_view)>;

// Gives `take` the files' characters, block by block: from UTF-8 or UTF-16, without a byte order mark, with
// each line ending in a line feed and U+FFFD for what is invalid. Returns a warning for each kind of change.
std::vector<std::string> read_characters(std::span<const MappedFile> files, const TakeCharacters& take);

// records.cpp reads JSON. A record is an object with its text under `field`, or in an array also a string.
// Without that field it may be labelled: it then has a `prompt` and a `completion`, or `segments`.

// Whether the text's first line is a record. Only `leniently` may it have what Python adds to JSON.
bool starts_with_record_line(std::string_view text, const std::string& field, bool leniently = true);
// Why the text's first value, or the first in its array, is no record. Empty if it is one.
std::string fault_of_first_record(std::string_view text, const std::string& field,
                                  const std::string& path = "");
// Of an array of records, or records that follow each other.
MappedFile as_json_lines(const MappedFile& file, const std::string& field);

// The first place from `offset` on that follows a line feed, or the end of the file.
int64_t next_line(const MappedFile& file, int64_t offset);

// Hands on the text of each line from `begin` to `end`. Blank lines are skipped.
void read_records(const MappedFile& file, int64_t begin, int64_t end, const std::string& field,
                  const TakeText& take);

struct LabelledRecord {
  std::vector<std::pair<std::string, bool>> segments;  // each text, and whether it is labelled
  bool is_whole;                                       // if not, it has yet to get its start and end tokens
};

// Whether the text's first record is a labelled one.
bool starts_labelled(std::string_view text, const std::string& field);
void read_labelled_records(const MappedFile& file, int64_t begin, int64_t end, const std::string& field,
                           const std::function<void(const LabelledRecord&)>& take);

// "file:line" of the byte at `offset`.
std::string place_in(const MappedFile& file, int64_t offset);

// The files' tokens by the BPE of options.trained: made on all cores the first time, and from then on taken
// from the cache.
Tokens tokenize(std::span<const CorpusFile> files, const CorpusOptions& options);

// labelled.cpp makes examples of which only some tokens are scored, such as the answers of a chat, and packs
// them whole into contexts.

// Tokenizes the records of a source, on all cores.
std::vector<LabelledText> read_labelled(std::span<const CorpusFile> files, const Vocabulary& vocabulary,
                                        const CorpusOptions& options);

// Its fields are those of Windows with documents. An example of n tokens takes n − 1 places.
class PackedExamples : public Dataset {
 public:
  // Leaves out, with a warning that starts with `name`, those that are too long or have nothing to score.
  // Unless `shares`, each has a context of its own. `examples` must outlive it.
  PackedExamples(const std::vector<LabelledText>& examples, int64_t context, bool shares,
                 const std::string& name);

  std::vector<Field> fields() const override { return Windows::fields_for(context_, true); }
  int64_t size() const override { return std::ssize(contexts_); }
  void read(int64_t index, const Example& out) const override { fill(contexts_.at(index), out); }
  void pad(const Example& out) const override { fill({}, out); }

 private:
  void fill(const std::vector<const LabelledText*>& examples, const Example& out) const;

  int64_t context_;
  std::vector<std::vector<const LabelledText*>> contexts_;
};

}  // namespace heed
