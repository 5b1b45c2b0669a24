// Reads a tokenizer.json.
#include <algorithm>
#include <charconv>
#include <utility>

#include "core/error.h"
#include "data/files/decoder.h"
#include "data/files/json.h"
#include "data/text/bpe.h"

namespace heed {
namespace {

using nlohmann::json;

constexpr std::string_view kMark = Bpe::Metaspace::kMark;
constexpr uint64_t kMaxIds = 1 << 24;
constexpr size_t kMaxSteps = 64, kMaxTemplateTokens = 256;
// What the ByteLevel step splits by, as GPT-2 did.
constexpr const char* kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

[[noreturn]] void refuse_step(const char* section, const json& step) {
  refuse("heed does not implement the ", section, " ", cut_short(step.dump(), 160));
}

bool is_set(const json& object, const char* key) {
  const json value = object.value(key, json());
  return !value.is_null() && value != false && value != 0 && value != "";  // NOLINT(*-container-size-empty)
}

// A section is null, one step, or a Sequence that lists steps under `list`.
std::vector<json> steps_of(const json& section, const char* list) {
  if (section.is_null()) return {};
  if (section.at("type") != "Sequence") return {section};
  std::vector<json> steps;
  for (const json& item : section.at(list)) {
    std::ranges::move(steps_of(item, list), std::back_inserter(steps));
    require(steps.size() <= kMaxSteps, "it lists more than ", kMaxSteps, " ", list);
  }
  return steps;
}

int32_t id_of(const json& id) {
  if (!id.is_number_unsigned() || id.get<uint64_t>() >= kMaxIds)
    refuse("the id ", cut_short(id.dump(), 40), " is not from 0 to ", kMaxIds - 1);
  return id;
}

void spell(Bpe& bpe, int32_t id, std::string spelling) {
  if (id >= std::ssize(bpe.spellings)) bpe.spellings.resize(id + 1);
  bpe.spellings[id] = std::move(spelling);
}

// Empty if a character of `token` stands for no byte.
std::optional<std::string> bytes_of(std::string_view token) {
  static const std::map<char32_t, char> byte_of_character = [] {
    std::map<char32_t, char> all;
    for (int byte = 0; byte < 256; ++byte) all[character_of_byte(byte)] = static_cast<char>(byte);
    return all;
  }();
  std::string bytes;
  for (; !token.empty(); token.remove_prefix(decode_utf8(token).bytes)) {
    const auto byte = byte_of_character.find(decode_utf8(token).character);
    if (byte == byte_of_character.end()) return std::nullopt;
    bytes += byte->second;
  }
  return bytes;
}

void read_normalizer(const json& section, Bpe& bpe) {
  std::vector<json> steps = steps_of(section, "normalizers");
  // Llama 2's files spell Metaspace as these two steps.
  const json replaces = {{"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", kMark}};
  if (!steps.empty() && steps.back() == replaces && !bpe.is_byte_level && !bpe.metaspace) {
    steps.pop_back();
    const bool prepends = !steps.empty() && steps.back() == json{{"type", "Prepend"}, {"prepend", kMark}};
    if (prepends) steps.pop_back();
    bpe.metaspace = {prepends, prepends, true};
  }
  for (const json& step : steps) {
    if (step.at("type") != "NFC" && step.at("type") != "NFKC") refuse_step("normalizer", step);
    bpe.normalization = std::max(
        bpe.normalization, step.at("type") == "NFC" ? Bpe::Normalization::nfc : Bpe::Normalization::nfkc);
  }
}

Splitter splitter_of(const json& step) {
  if (step.at("type") == "Digits")
    return Splitter(is_set(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
  if (step.at("type") != "Split" || !step.at("pattern").contains("Regex")) refuse_step("pre_tokenizer", step);
  const bool keeps_gaps = step.at("behavior") == "Isolated";
  if (!keeps_gaps && !(step.at("behavior") == "Removed" && is_set(step, "invert")))
    refuse_step("pre_tokenizer", step);
  return Splitter(step.at("pattern").at("Regex").get<std::string>(), keeps_gaps);
}

void read_pre_tokenizer(const json& section, Bpe& bpe) {
  const std::vector<json> steps = steps_of(section, "pretokenizers");
  bpe.is_byte_level = !steps.empty() && steps.back().at("type") == "ByteLevel";
  if (!bpe.is_byte_level) {
    if (steps.empty()) return;
    const json& step = steps[0];
    require(steps.size() == 1 && step.at("type") == "Metaspace" && step.value("replacement", "") == kMark,
            "its pre_tokenizer is not Metaspace alone, and does not end in ByteLevel");
    const json scheme =
        step.value("add_prefix_space", true) ? step.value("prepend_scheme", "always") : "never";
    bpe.metaspace = {scheme != "never", scheme == "always"};
    if (step.value("split", true)) bpe.last_splitter.emplace("▁[^▁]*");
    return;
  }
  for (size_t i = 0; i + 1 < steps.size(); ++i) bpe.splitters.push_back(splitter_of(steps[i]));
  bpe.adds_prefix_space = steps.back().value("add_prefix_space", true);
  if (steps.back().value("use_regex", true)) bpe.last_splitter.emplace(kGpt2Words);
}

// Enters a token of a model of characters. One such as <0x0A> is a byte.
void add_characters(const std::string& token, int32_t id, bool falls_back, Bpe& bpe) {
  uint8_t byte = 0;
  if (falls_back && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
      std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) {
    bpe.byte_ids[byte] = id;
    return spell(bpe, id, {static_cast<char>(byte)});
  }
  if (!token.empty() && std::cmp_equal(decode_utf8(token).bytes, token.size()))
    bpe.character_ids[decode_utf8(token).character] = id;
  spell(bpe, id, bpe.metaspace ? replaced(token, kMark, " ") : token);
}

bool joins_words(std::string_view token) {
  while (token.starts_with(kMark)) token.remove_prefix(kMark.size());
  return token.find(kMark) != std::string_view::npos;
}

void read_model(const json& model, Bpe& bpe) {
  require(model.value("type", "BPE") == "BPE", "its model is ", model.value("type", ""),
          ", and heed reads only BPE");
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"})
    require(!is_set(model, key), "heed does not implement model.", key);
  std::unordered_map<std::string, int32_t> ids;
  const bool ignores_merges = is_set(model, "ignore_merges");
  bpe.byte_ids.fill(-1);
  for (const auto& [token, number] : model.at("vocab").get_ref<const json::object_t&>()) {
    const int32_t id = ids[token] = id_of(number);
    if (!bpe.is_byte_level) {
      add_characters(token, id, is_set(model, "byte_fallback"), bpe);
      continue;
    }
    const std::optional<std::string> bytes = bytes_of(token);
    spell(bpe, id, bytes.value_or(token));
    if (bytes && bytes->size() == 1) bpe.byte_ids[static_cast<uint8_t>(bytes->front())] = id;
    if (bytes && ignores_merges) bpe.whole_words[*bytes] = id;
  }
  const auto known = [&](const std::string& token) {
    const auto found = ids.find(token);
    require(found != ids.end(), "the model uses '", token, "', which its vocab lacks");
    return found->second;
  };
  require(bpe.is_byte_level || !ignores_merges,
          "heed implements model.ignore_merges only for byte-level BPE");
  if (std::ranges::count(bpe.byte_ids, -1) > 0) {
    require(bpe.is_byte_level || !is_set(model, "unk_token"),
            "heed does not implement model.unk_token without byte_fallback");
    for (const char* key : {"fuse_unk", "byte_fallback"})
      require(!is_set(model, key), "heed does not implement model.", key);
    if (is_set(model, "unk_token")) std::ranges::replace(bpe.byte_ids, -1, known(model.at("unk_token")));
  }
  int32_t rank = 0;
  bool keeps_words_apart = bpe.metaspace.has_value();
  for (const json& merge : model.at("merges").get_ref<const json::array_t&>()) {
    // Older files join the two with a space, which no token holds.
    const std::string joined = merge.is_string()
                                   ? merge.get<std::string>()
                                   : merge.at(0).get<std::string>() + ' ' + merge.at(1).get<std::string>();
    const size_t space = joined.find(' ');
    require(space != std::string::npos, "the merge '", joined, "' is not two tokens");
    const std::string left = joined.substr(0, space), right = joined.substr(space + 1);
    bpe.merges[Bpe::pair_of(known(left), known(right))] = {rank++, known(left + right)};
    keeps_words_apart = keeps_words_apart && !joins_words(left + right);
  }
  // These cuts change no token, and spare merging a whole text as one word. Without merges, any cut does.
  if (!bpe.is_byte_level && !bpe.last_splitter && (keeps_words_apart || rank == 0))
    bpe.last_splitter.emplace(rank == 0 ? R"(\s*\S+)" : "▁*[^▁]+");
}

void read_added_tokens(const json& tokens, Bpe& bpe) {
  for (const json& token : tokens) {
    for (const char* key : {"single_word", "lstrip", "rstrip"}) {
      if (is_set(token, key)) refuse_step("added token", token);
    }
    const std::string content = token.at("content");
    if (content.empty()) continue;
    const int32_t id = id_of(token.at("id"));
    spell(bpe, id, content);
    if (is_set(token, "special")) bpe.special.push_back(id);
    const bool is_normalized = is_set(token, "normalized");
    if (is_normalized && bpe.metaspace && bpe.metaspace->marks_twice) refuse_step("added token", token);
    const std::string sought = is_normalized ? bpe.normalized(content) : content;
    (is_normalized ? bpe.added_after_normalization : bpe.added_before_normalization)[sought[0]].emplace_back(
        sought, id);
  }
  for (Bpe::AddedTokens* added : {&bpe.added_before_normalization, &bpe.added_after_normalization}) {
    for (auto& entry : *added)
      std::ranges::sort(entry.second, std::greater());  // so none follows its own start
  }
}

void read_post_processor(const json& section, Bpe& bpe) {
  for (const json& step : steps_of(section, "processors")) {
    if (step.at("type") == "ByteLevel") continue;  // it changes only offsets
    if (step.at("type") != "TemplateProcessing" || !bpe.prefix.empty() || !bpe.suffix.empty())
      refuse_step("post_processor", step);
    std::vector<int32_t>* side = &bpe.prefix;
    for (const json& part : step.at("single")) {
      if (part.contains("Sequence")) {
        side = &bpe.suffix;
        continue;
      }
      for (const json& id :
           step.at("special_tokens").at(part.at("SpecialToken").at("id").get<std::string>()).at("ids")) {
        require(bpe.prefix.size() + bpe.suffix.size() < kMaxTemplateTokens,
                "the post_processor adds more than ", kMaxTemplateTokens, " tokens");
        side->push_back(id_of(id));
        require(side->back() < std::ssize(bpe.spellings), "the post_processor adds the unknown id ",
                side->back());
      }
    }
  }
}

}  // namespace

// Visible Latin-1 characters stand for themselves, and the other bytes take the code points from 256 on.
char32_t character_of_byte(uint8_t byte) {
  if (byte <= ' ') return 256 + byte;
  if (byte >= 127 && byte <= 160) return 256 + 33 + (byte - 127);
  return byte == 173 ? 256 + 33 + 34 : byte;
}

Bpe read_bpe(std::string file, const std::string& name) {
  Bpe bpe;
  const json root = read_json_object(file, name);
  try {
    read_pre_tokenizer(root.value("pre_tokenizer", json()), bpe);
    read_normalizer(root.value("normalizer", json()), bpe);
    read_model(root.at("model"), bpe);
    read_added_tokens(root.value("added_tokens", json()), bpe);
    read_post_processor(root.value("post_processor", json()), bpe);
    require(!bpe.spellings.empty(), "it has no tokens");
  } catch (const json::exception& error) {
    refuse(name, " is not a valid tokenizer.json: ", error.what());
  } catch (const InputError& error) {
    refuse(name, ": ", error.what());
  }
  bpe.file = std::move(file);
  return bpe;
}

}  // namespace heed
