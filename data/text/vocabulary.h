#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace heed {

struct Bpe;

// What token ids mean. The ids of shards have no known spelling, so they are written as numbers.
struct Vocabulary {
  enum class Kind : uint8_t { bytes, chars, ids, bpe };

  Kind kind = Kind::bytes;
  int64_t size = 256;                // a pretrained model may have more ids than its tokenizer spells
  std::u32string characters;         // for chars: one for each id, sorted
  std::optional<int32_t> separator;  // the token that closes a document, if documents are kept apart
  std::shared_ptr<const Bpe> bpe;
  std::vector<int32_t> end_tokens;  // those that end a text, or with bytes a completion

  // Leaves out unknown characters, with a warning.
  std::vector<int32_t> encode(std::string_view prompt) const;
  // What the tokenizer puts before every text. encode() leaves it out.
  std::vector<int32_t> prefix() const;
  // The one token that is spelled so, if there is one.
  std::optional<int32_t> find(std::string_view text) const;
  // The token's bytes, which may be part of a character.
  std::string decode(int32_t token) const;
  // What a text that starts from nothing follows: a line end, or the mark between documents.
  int32_t start_token() const;
};

// From the text of a tokenizer.json. `size` is the tokenizer's own by default. Refusals start with `name`.
Vocabulary bpe_vocabulary(std::string file, const std::string& name, std::optional<int64_t> size = {});

// Warns that `characters`, which may repeat, were left out of `where`.
void warn_unknown(std::string_view where, std::u32string characters);

}  // namespace heed
