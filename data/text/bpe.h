// Byte-pair encoding, of bytes or of characters, as a tokenizer.json of Hugging Face's `tokenizers` describes
// it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/text.h"

struct pcre2_real_code_8;

namespace heed {

// A regular expression from a tokenizer.json. Those are written for Oniguruma, and what PCRE2 would read
// in another way is refused.
class Splitter {
 public:
  // `keeps_gaps`: whether the text between two matches is a piece too.
  explicit Splitter(const std::string& expression, bool keeps_gaps = true);

  // Hands on the pieces of a valid UTF-8 text in order. None is empty.
  void split(std::string_view text, const TakeText& take) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  bool keeps_gaps_;
};

// The steps are in the order in which a text goes through them.
struct Bpe {
  using AddedTokens =
      std::map<char, std::vector<std::pair<std::string, int32_t>>>;  // by first byte, longest first
  enum class Normalization : uint8_t { none, nfc, nfkc };
  // SentencePiece marks each space with ▁. It may put one more before a text, or before each part between
  // added tokens, and some files ask for that even where the part starts with a space.
  struct Metaspace {
    static constexpr std::string_view kMark = "▁";

    bool marks_text = false, marks_parts = false, marks_twice = false;
  };
  struct Merge {
    int32_t rank, id;
  };

  AddedTokens added_before_normalization;
  Normalization normalization = Normalization::none;
  AddedTokens added_after_normalization;
  std::optional<Metaspace> metaspace;
  std::vector<Splitter> splitters;
  bool adds_prefix_space = false;
  std::optional<Splitter> last_splitter;
  std::unordered_map<std::string, int32_t> whole_words;  // which skip the merges
  bool is_byte_level = true;
  std::unordered_map<char32_t, int32_t> character_ids;  // if not; any other character goes by its bytes
  std::array<int32_t, 256> byte_ids = {};               // -1: the byte is left out
  std::unordered_map<uint64_t, Merge> merges;           // by pair_of()
  std::vector<int32_t> prefix, suffix;                  // around each text

  std::vector<std::string> spellings;  // by id
  std::vector<int32_t> special;        // added tokens that mark something, and spell no text
  std::string file;                    // the text that all this was read from

  static uint64_t pair_of(uint64_t left, uint64_t right) { return left << 32 | right; }
  std::string normalized(std::string_view text) const;
};

// Refuses whatever would make its ids differ from those of `tokenizers`. Refusals start with `name`.
Bpe read_bpe(std::string file, const std::string& name);

// The character that stands for `byte` in a tokenizer.json.
char32_t character_of_byte(uint8_t byte);

inline bool starts_with(std::span<const int32_t> ids, std::span<const int32_t> start) {
  return ids.size() >= start.size() && std::ranges::equal(ids.first(start.size()), start);
}
inline bool ends_with(std::span<const int32_t> ids, std::span<const int32_t> end) {
  return ids.size() >= end.size() && std::ranges::equal(ids.last(end.size()), end);
}

// For one thread. It remembers the words that it has met. All text must be valid UTF-8.
class BpeEncoder {
 public:
  enum class After : uint8_t { nothing, text, added_token };  // what a text goes on from

  explicit BpeEncoder(const Bpe& bpe) : bpe_(bpe) {}

  // Appends the text's tokens, without the prefix and the suffix.
  void encode(std::string_view text, std::vector<int32_t>& out, After after = After::nothing);
  After after(int32_t token) const;
  // Whether the two, encoded apart, fall into the same words as they do when joined.
  bool can_cut(const std::string& before, const std::string& after) const;
  bool has_left_out_bytes() const { return has_left_out_bytes_; }

 private:
  std::vector<int32_t> merged(const std::string& word);

  const Bpe& bpe_;
  std::unordered_map<std::string, std::vector<int32_t>> known_;
  bool has_left_out_bytes_ = false;
};

}  // namespace heed
