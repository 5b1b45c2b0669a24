#pragma once

#include <cstdint>
#include <span>
#include <vector>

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

}  // namespace heed
