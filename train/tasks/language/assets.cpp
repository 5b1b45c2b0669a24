#include "train/tasks/language/language.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "data/files/json.h"
#include "data/text/bpe.h"

namespace heed {
namespace {

using nlohmann::ordered_json;
using Kind = Vocabulary::Kind;

constexpr std::array<std::string_view, 4> kKinds = {"bytes", "chars", "ids", "bpe"};

}  // namespace

std::string_view name_of(Kind kind) { return kKinds.at(static_cast<size_t>(kind)); }

ordered_json assets_of(const Vocabulary& vocabulary) {
  ordered_json assets = {{"tokenizer", name_of(vocabulary.kind)}, {"vocabulary", vocabulary.size}};
  std::string characters;
  for (const char32_t character : vocabulary.characters) append_utf8(characters, character);
  if (vocabulary.kind == Kind::chars) assets["characters"] = characters;
  if (vocabulary.bpe || !vocabulary.end_tokens.empty()) assets["end_tokens"] = vocabulary.end_tokens;
  if (vocabulary.bpe) assets["tokenizer_file"] = vocabulary.bpe->file;
  return assets;
}

int64_t stored_context(const ordered_json& assets) {
  return stored_count(assets.at("context"), "context", 1, INT32_MAX);
}

int64_t stored_vocabulary_size(const ordered_json& assets) {
  return stored_count(assets.at("vocabulary"), "vocabulary", 1, INT32_MAX);
}

Vocabulary stored_vocabulary(const ordered_json& assets, const std::string& tokenizer_name) {
  const std::string name = assets.at("tokenizer");
  const auto* kind = std::ranges::find(kKinds, name);
  require_stored(kind != kKinds.end(), message("there is no tokenizer called '", name, "'"));
  Vocabulary vocabulary = {static_cast<Kind>(kind - kKinds.begin()), stored_vocabulary_size(assets)};
  if (vocabulary.kind == Kind::bpe)
    vocabulary = bpe_vocabulary(assets.at("tokenizer_file"), tokenizer_name, vocabulary.size);
  vocabulary.end_tokens = assets.value("end_tokens", vocabulary.end_tokens);
  for (const int32_t token : vocabulary.end_tokens)
    stored_count(token, "each of end_tokens", 0, vocabulary.size - 1);
  const std::string characters = assets.value("characters", "");
  for (std::string_view rest = characters; !rest.empty(); rest.remove_prefix(decode_utf8(rest).bytes)) {
    vocabulary.characters += decode_utf8(rest).character;
  }
  const int64_t spelled = vocabulary.kind == Kind::bytes ? 256 : std::ssize(vocabulary.characters);
  require_stored(vocabulary.kind == Kind::chars ? vocabulary.size == spelled : vocabulary.size >= spelled,
                 message("it claims a vocabulary of ", vocabulary.size, " and spells ", spelled));
  return vocabulary;
}

// Bytes and characters are a BPE without merges.
std::optional<std::string> tokenizer_file_of(const Vocabulary& vocabulary) {
  if (vocabulary.kind == Kind::ids) return std::nullopt;
  if (vocabulary.kind == Kind::bpe) return vocabulary.bpe->file;
  const bool is_bytes = vocabulary.kind == Kind::bytes;
  nlohmann::json ids;
  for (int64_t id = 0; id < (is_bytes ? 256 : vocabulary.size); ++id) {
    std::string token;
    append_utf8(token, is_bytes ? character_of_byte(id) : vocabulary.characters[id]);
    ids[token] = id;
  }
  const nlohmann::json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", true}};
  return json_text(
      nlohmann::json{{"version", "1.0"},
                     {"added_tokens", nlohmann::json::array()},
                     {"pre_tokenizer", is_bytes ? byte_level : nlohmann::json()},
                     {"decoder", is_bytes ? byte_level : nlohmann::json{{"type", "Fuse"}}},
                     {"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", nlohmann::json::array()}}}});
}

}  // namespace heed
