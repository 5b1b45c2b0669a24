#include "data/text/vocabulary.h"

#include <algorithm>
#include <iomanip>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "data/files/decoder.h"
#include "data/text/bpe.h"

namespace heed {
namespace {

std::vector<int32_t> encode_characters(std::string_view text, const std::u32string& known) {
  std::vector<int32_t> tokens;
  std::u32string unknown;
  while (!text.empty()) {
    const Decoded next = decode_utf8(text);
    text.remove_prefix(next.bytes);
    if (const size_t id = known.find(next.character); id != std::u32string::npos) {
      tokens.push_back(static_cast<int32_t>(id));
    } else {
      unknown += next.character;
    }
  }
  warn_unknown("the prompt", unknown);
  return tokens;
}

std::vector<int32_t> parse_ids(std::string_view text, int64_t vocabulary) {
  constexpr std::string_view kSeparators = " \t\r\n,[]";
  std::vector<int32_t> tokens;
  for (size_t begin = text.find_first_not_of(kSeparators); begin != std::string_view::npos;) {
    const std::string_view word = text.substr(begin, text.find_first_of(kSeparators, begin) - begin);
    const int32_t id = spelled_number<int32_t>(word).value_or(-1);
    require(id >= 0 && id < vocabulary, "the prompt holds '", printable(cut_short(word, 40)),
            "', but this model was trained on token shards; give it token ids from 0 to ", vocabulary - 1);
    tokens.push_back(id);
    begin = text.find_first_not_of(kSeparators, begin + word.size());
  }
  return tokens;
}

}  // namespace

std::vector<int32_t> Vocabulary::encode(std::string_view prompt) const {
  if (kind == Kind::chars) return encode_characters(prompt, characters);
  if (kind == Kind::ids) return parse_ids(prompt, size);
  std::vector<int32_t> tokens;
  if (kind == Kind::bytes) {
    for (const char byte : prompt) tokens.push_back(static_cast<uint8_t>(byte));
    return tokens;
  }
  BpeEncoder encoder(*bpe);
  encoder.encode(valid_utf8(prompt), tokens);
  if (encoder.has_left_out_bytes())
    warn("the tokenizer has no token for some bytes of the prompt, so they are left out");
  return tokens;
}

std::vector<int32_t> Vocabulary::prefix() const { return bpe ? bpe->prefix : std::vector<int32_t>(); }

std::optional<int32_t> Vocabulary::find(std::string_view text) const {
  for (int32_t token = 0; kind != Kind::ids && token < size; ++token) {
    if (decode(token) == text) return token;
  }
  return std::nullopt;
}

std::string Vocabulary::decode(int32_t token) const {
  if (kind == Kind::ids) return std::to_string(token);
  if (kind == Kind::bpe) return token < std::ssize(bpe->spellings) ? bpe->spellings[token] : "";
  if (kind == Kind::bytes) return token < 256 ? std::string{static_cast<char>(token)} : "";
  std::string text;
  append_utf8(text, characters.at(token));
  return text;
}

int32_t Vocabulary::start_token() const {
  constexpr int32_t kGpt2Mark = 50'256;
  constexpr int32_t kLlama3Mark = 128'000;
  if (separator) return *separator;
  if (kind == Kind::ids) return size > kLlama3Mark ? kLlama3Mark : size > kGpt2Mark ? kGpt2Mark : 0;
  return end_tokens.empty() ? find("\n").value_or(0) : end_tokens[0];
}

Vocabulary bpe_vocabulary(std::string file, const std::string& name, std::optional<int64_t> size) {
  const auto bpe = std::make_shared<const Bpe>(read_bpe(std::move(file), name));
  const int64_t spelled = std::ssize(bpe->spellings);
  require(spelled <= size.value_or(spelled), name, " has ", spelled, " tokens, but the model has room for ",
          size.value_or(0));
  Vocabulary vocabulary = {.kind = Vocabulary::Kind::bpe, .size = size.value_or(spelled), .bpe = bpe};
  for (const char* usual : {"<|endoftext|>", "<|end_of_text|>"}) {
    if (const std::optional<int32_t> id = vocabulary.find(usual)) vocabulary.end_tokens.push_back(*id);
  }
  if (const std::optional<int32_t> id = bpe->metaspace ? vocabulary.find("</s>") : std::nullopt)
    vocabulary.end_tokens.push_back(*id);
  return vocabulary;
}

void warn_unknown(std::string_view where, std::u32string characters) {
  constexpr size_t kMostNamed = 8;
  if (characters.empty()) return;
  std::ranges::sort(characters);
  characters.erase(std::unique(characters.begin(), characters.end()), characters.end());
  std::string names;
  for (const char32_t character : characters.substr(0, kMostNamed)) {
    names += names.empty() ? "'" : ", '";
    if (character >= ' ') append_utf8(names, character);
    names +=
        message("' (U+", std::hex, std::uppercase, std::setw(4), std::setfill('0'), uint32_t{character}, ')');
  }
  if (characters.size() > kMostNamed) names += message(" and ", characters.size() - kMostNamed, " more");
  warn(message("characters that the training text lacks are left out of ", where, ": ", names));
}

}  // namespace heed
