// A corpus as one sequence of token ids, the windows that a language model learns from, and token files.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/text.h"
#include "data/dataset.h"
#include "data/files/mapped_file.h"

namespace heed {

// Token ids that lie next to each other in a file.
struct TokenRun {
  MappedFile contents;
  int64_t offset = 0;  // in bytes
  int64_t count = 0;
  int64_t width = 1;  // bytes of an id: 1, 2 or 4
};

// One sequence of token ids, which stay in their files until they are read.
class Tokens {
 public:
  explicit Tokens(int64_t vocabulary = 0) : vocabulary_(vocabulary) {}

  void append(TokenRun run);
  void append(const Tokens& more);
  int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  Tokens slice(int64_t begin, int64_t end) const;

  // Refuses an id beyond the vocabulary.
  void read(int64_t begin, std::span<int32_t> out) const;
  // Finds such an id early. It reads about `budget` tokens: all, or the start and the end of each run.
  void check(int64_t budget) const;

 private:
  void read_run(const TokenRun& run, int64_t begin, std::span<int32_t> out) const;
  template <class Visit>
  void for_each_overlap(int64_t begin, int64_t end, const Visit& visit) const;

  int64_t vocabulary_;
  std::vector<TokenRun> runs_;
  std::vector<int64_t> ends_;
};

// One of the sources that follow each other in a split's tokens.
struct TokenSource {
  std::string name;
  int64_t tokens;
};

// Gives each token the count of separators before it, so a separator belongs to the document that it closes.
void number_documents(std::span<int32_t> documents, std::span<const int32_t> tokens, int32_t separator);

// Examples for next-token prediction: inputs, targets and, with a separator, documents, all int32[context].
// read() gives consecutive windows that score each token but the first once.
class Windows : public Dataset {
 public:
  static constexpr int32_t kUnscored = -1;
  // What draw() gives: a window at any offset, or in each epoch each of read()'s once.
  enum class Order : uint8_t { random, shuffled };

  Windows(Tokens tokens, int64_t context, std::optional<int32_t> separator = {}, Order order = Order::random)
      : tokens_(std::move(tokens)), context_(context), separator_(separator), order_(order) {}

  std::vector<Field> fields() const override { return fields_for(context_, separator_.has_value()); }
  int64_t size() const override;
  void read(int64_t index, const Example& out) const override;
  void draw(const Draw& which, const Example& out) const override;
  void pad(const Example& out) const override;

  static std::vector<Field> fields_for(int64_t context, bool has_documents = false);

 private:
  void fill(int64_t begin, int64_t count, const Example& out) const;

  Tokens tokens_;
  int64_t context_;
  std::optional<int32_t> separator_;
  Order order_;
};

// by_source.cpp has windows that tell a corpus's sources apart: mixed in given shares for training, and
// marked for scoring.

// Deals the examples of a run to the sources, evenly and in proportion to their weights. Each source goes
// through its own windows, and through its own epochs.
class Mixture : public Dataset {
 public:
  struct Part {
    Windows windows;
    double weight;  // above 0
  };
  explicit Mixture(std::vector<Part> parts);

  std::vector<Field> fields() const override { return parts_[0].windows.fields(); }
  int64_t size() const override;  // the windows of all parts
  void read(int64_t index, const Example& out) const override;
  void draw(const Draw& which, const Example& out) const override;
  void pad(const Example& out) const override { parts_[0].windows.pad(out); }

 private:
  std::vector<Part> parts_;
  std::vector<uint64_t> shares_;  // that each takes of what those before it leave, in units of 2⁻³²
};

// The windows of joined sources, with one more field: fp32 [marks], which is 1 at the example's source and
// else 0. A window that spans sources comes once for each, with the others' targets unscored. So the sources'
// losses add up to that of the whole.
class MarkedWindows : public Dataset {
 public:
  MarkedWindows(Windows whole, const std::vector<TokenSource>& sources, int64_t marks);

  std::vector<Field> fields() const override;
  int64_t size() const override { return stretches_.back().examples_end; }
  void read(int64_t index, const Example& out) const override;
  void pad(const Example& out) const override;

 private:
  struct Stretch {
    int64_t begin, end;    // of a source, among the targets of the whole
    int64_t examples_end;  // of this source and those before it
  };

  Windows whole_;
  int64_t context_, marks_;
  std::vector<Stretch> stretches_;
};

// llm.c's token shards: 256 int32 of header (magic, version, count), then the ids. Tokenized text is cached
// as such shards, which are made once and found again by what they were made from.
struct Shard {
  TokenRun tokens;
  int64_t vocabulary;  // of the tokenizer that llm.c writes this version with
};

bool is_shard(const MappedFile& contents);
// Refuses a header that does not fit the file.
Shard read_shard(const MappedFile& contents);

// A 64-bit hash of all bytes from `offset` on, taken on all cores.
uint64_t digest_of(const MappedFile& contents, int64_t offset = 0);

using MakeIds = std::function<void(const TakeText& write)>;

// The shard for `recipe`, which says all that decides its ids. If the cache lacks it, or holds a damaged
// one, make(write) must write those ids in `width` bytes each. Other processes wait for that.
TokenRun cached_shard(const std::string& recipe, int64_t width, const MakeIds& make);

}  // namespace heed
