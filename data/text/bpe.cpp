#include "data/text/bpe.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>
#include <queue>
#include <span>

#include "core/device.h"
#include "core/error.h"
#include "data/files/decoder.h"

namespace heed {
namespace {

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text = {};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// PCRE2's own \s also takes U+180E, which Unicode no longer counts as a space.
std::string translated(std::string_view expression) {
  constexpr std::string_view kReadOtherwise[] = {"\\h", "\\H", "\\v", "\\w", "\\W",
                                                 "\\b", "\\B", "&&",  "(?m"};
  std::string result;
  bool in_class = false;
  for (std::string_view rest = expression; !rest.empty();) {
    const bool repeats_a_count =
        rest.size() > 2 && rest[0] >= '0' && rest[0] <= '9' && rest.substr(1, 2) == "}+";
    bool differs = repeats_a_count || (in_class && rest[0] == '[');
    for (const std::string_view start : kReadOtherwise) differs |= rest.starts_with(start);
    require(!differs, "heed does not implement '", rest.substr(0, 3), "' in the pattern ", expression);
    const std::string_view unit = rest.substr(0, rest[0] == '\\' ? 2 : 1);
    if (unit == "[" || unit == "]") in_class = unit == "[";
    result += unit == "\\s" ? "\\p{White_Space}" : unit == "\\S" ? "\\P{White_Space}" : unit;
    rest.remove_prefix(unit.size());
  }
  return result;
}

// By default the interpreter may take 20 GB to backtrack.
pcre2_match_context* limits() {
  constexpr uint32_t kHeapKibibytes = 1 << 16;
  static const auto context = [] {
    std::shared_ptr<pcre2_match_context> made(pcre2_match_context_create(nullptr), pcre2_match_context_free);
    if (!made) throw OutOfMemory("out of memory for a pattern");
    pcre2_set_heap_limit(made.get(), kHeapKibibytes);
    return made;
  }();
  return context.get();
}

using TakeId = std::function<void(int32_t)>;
using Added = std::pair<std::string, int32_t>;

// The longest of `tokens`, which descend, that `text` starts with. If the first one not above the text is
// no start of it, then the answer lies within what the two share.
const Added* longest_at(const std::vector<Added>& tokens, std::string_view text) {
  for (auto at = tokens.begin();;) {
    at = std::partition_point(at, tokens.end(), [&](const Added& token) { return token.first > text; });
    if (at == tokens.end()) return nullptr;
    if (text.starts_with(at->first)) return &*at;
    text = text.substr(0, std::ranges::mismatch(text, at->first).in1 - text.begin());
  }
}

void split_at_added(const Bpe::AddedTokens& added, std::string_view text, const TakeText& take,
                    const TakeId& take_id) {
  size_t done = 0;
  for (size_t i = 0; i < text.size() && !added.empty(); i = std::max(i + 1, done)) {
    const auto candidates = added.find(text[i]);
    const Added* token = candidates == added.end() ? nullptr : longest_at(candidates->second, text.substr(i));
    if (token == nullptr) continue;
    if (i > done) take(text.substr(done, i - done));
    take_id(token->second);
    done = i + token->first.size();
  }
  if (done < text.size()) take(text.substr(done));
}

void split_into_words(const Bpe& bpe, std::span<const Splitter> splitters, std::string_view text,
                      const TakeText& take) {
  if (!splitters.empty()) {
    return splitters[0].split(
        text, [&](std::string_view piece) { split_into_words(bpe, splitters.subspan(1), piece, take); });
  }
  std::string spaced;
  if (bpe.adds_prefix_space && text[0] != ' ') text = spaced.append(" ").append(text);
  bpe.last_splitter ? bpe.last_splitter->split(text, take) : take(text);
}

std::string with_marks(std::string_view text, bool prepends, bool even_twice) {
  constexpr std::string_view kMark = Bpe::Metaspace::kMark;
  const bool is_marked = text.starts_with(' ') || text.starts_with(kMark);
  return replaced(text, " ", kMark).insert(0, prepends && (even_twice || !is_marked) ? kMark : "");
}

void for_each_word(const Bpe& bpe, std::string_view text, BpeEncoder::After after, const TakeText& take,
                   const TakeId& take_id) {
  using After = BpeEncoder::After;
  const auto take_added = [&](int32_t id) { take_id(id), after = After::added_token; };
  const auto take_normalized = [&](std::string_view part) {
    if (!bpe.metaspace) return split_into_words(bpe, bpe.splitters, part, take);
    const auto [marks_text, marks_parts, marks_twice] = *bpe.metaspace;
    const bool prepends = after == After::nothing ? marks_text : after == After::added_token && marks_parts;
    split_into_words(bpe, bpe.splitters, with_marks(part, prepends, marks_twice), take);
  };
  const auto take_raw = [&](std::string_view part) {
    split_at_added(bpe.added_after_normalization, bpe.normalized(part), take_normalized, take_added);
  };
  split_at_added(bpe.added_before_normalization, text, take_raw, take_added);
}

}  // namespace

Splitter::Splitter(const std::string& expression, bool keeps_gaps) : keeps_gaps_(keeps_gaps) {
  const std::string text = translated(expression);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_ = {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                         PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset,
                         nullptr),
           pcre2_code_free};
  require(code_ != nullptr, "the pattern ", expression, " is not valid: ", error_text(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where that fails, the interpreter runs.
}

void Splitter::split(std::string_view text, const TakeText& take) const {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match) throw OutOfMemory("out of memory for a pattern");
  for (size_t done = 0; done < text.size();) {
    const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), limits());
    if (status < PCRE2_ERROR_NOMATCH)
      refuse("the tokenizer's pattern fails on this text: ", error_text(status));
    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match.get());
    const size_t begin = status < 0 ? text.size() : ends[0], end = status < 0 ? text.size() : ends[1];
    require(status < 0 || (done <= begin && begin < end),
            "the tokenizer's pattern fails on this text: \\K moves the start of a match out of it");
    if (keeps_gaps_ && begin > done) take(text.substr(done, begin - done));
    if (end > begin) take(text.substr(begin, end - begin));
    done = end;
  }
}

std::string Bpe::normalized(std::string_view text) const {
  const auto is_ascii = [](char byte) { return static_cast<uint8_t>(byte) < 0x80; };
  if (normalization == Normalization::none || std::ranges::all_of(text, is_ascii)) return std::string(text);
  const int flags =
      UTF8PROC_STABLE | UTF8PROC_COMPOSE | (normalization == Normalization::nfkc ? UTF8PROC_COMPAT : 0);
  const auto options = static_cast<utf8proc_option_t>(flags);
  std::vector<int32_t> points;
  std::array<int32_t, 18> parts = {};  // Unicode promises that no character has more
  while (!text.empty()) {
    const Decoded next = decode_utf8(text);
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(next.character), parts.data(),
                                               std::ssize(parts), options, nullptr);
    points.insert(points.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(next.bytes);
  }
  // utf8proc_map would take the square of its length to order a run of accents.
  const auto class_of = [](int32_t point) { return utf8proc_get_property(point)->combining_class; };
  for (auto begin = points.begin(), end = begin; end != points.end();) {
    begin = std::ranges::find_if(end, points.end(), class_of);
    end = std::ranges::find(begin, points.end(), 0, class_of);
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, class_of);
  }
  points.push_back(0);  // room for the end of the text, which is written in place
  const auto size = utf8proc_reencode(points.data(), std::ssize(points) - 1, options);
  if (size < 0) throw Error(message("cannot normalise the text: ", utf8proc_errmsg(size)));
  return {reinterpret_cast<const char*>(points.data()), static_cast<size_t>(size)};
}

void BpeEncoder::encode(std::string_view text, std::vector<int32_t>& out, After after) {
  const auto take = [&](std::string_view word) {
    const auto [entry, is_new] = known_.try_emplace(std::string(word));
    if (is_new) entry->second = merged(entry->first);
    out.insert(out.end(), entry->second.begin(), entry->second.end());
  };
  for_each_word(bpe_, text, after, take, [&](int32_t id) { out.push_back(id); });
}

BpeEncoder::After BpeEncoder::after(int32_t token) const {
  const std::string& spelling = bpe_.spellings[token];
  for (const Bpe::AddedTokens* added : {&bpe_.added_before_normalization, &bpe_.added_after_normalization}) {
    const auto candidates = added->find(spelling[0]);
    if (candidates != added->end() && std::ranges::count(candidates->second, token, &Added::second) > 0)
      return After::added_token;
  }
  return After::text;
}

bool BpeEncoder::can_cut(const std::string& before, const std::string& after) const {
  const auto add_words = [&](const std::string& text, After place, std::vector<std::string>& words) {
    for_each_word(
        bpe_, valid_utf8(text), place, [&](std::string_view word) { words.emplace_back(word); },
        [&](int32_t id) { words.push_back(bpe_.spellings[id]); });
  };
  std::vector<std::string> apart, joined;
  add_words(before, After::text, apart);
  add_words(after, After::text, apart);
  add_words(before + after, After::text, joined);
  return apart == joined;
}

// Always takes the pair of the lowest rank, and of those the first. A heap keeps a long word from costing
// the square of its length.
std::vector<int32_t> BpeEncoder::merged(const std::string& word) {
  if (const auto whole = bpe_.whole_words.find(word); whole != bpe_.whole_words.end()) return {whole->second};
  constexpr int64_t kAlwaysFits = 1 << 20, kMemoryPerByte = 80;
  require(
      std::ssize(word) <= kAlwaysFits || std::ssize(word) * kMemoryPerByte <= available_memory(Device::cpu),
      "the text has a word of ", word.size(),
      " bytes, too long to tokenize in the free memory; break it into lines");
  std::vector<int32_t> ids;  // -1 once merged into the one before
  for (std::string_view rest = word; !rest.empty();) {
    const Decoded next = bpe_.is_byte_level ? Decoded() : decode_utf8(rest);
    const auto found = bpe_.character_ids.find(next.character);
    const size_t bytes = bpe_.is_byte_level ? rest.size() : next.bytes;
    if (found != bpe_.character_ids.end()) {
      ids.push_back(found->second);
    } else {
      for (const char byte : rest.substr(0, bytes)) ids.push_back(bpe_.byte_ids[static_cast<uint8_t>(byte)]);
    }
    rest.remove_prefix(bytes);
  }
  has_left_out_bytes_ |= std::erase(ids, -1) > 0;

  const int64_t count = std::ssize(ids);
  struct Neighbors {
    int64_t previous, next;
  };
  std::vector<Neighbors> links(count);
  for (int64_t i = 0; i < count; ++i) links[i] = {i - 1, i + 1};
  const auto merge_at = [&](int64_t i) -> const Bpe::Merge* {
    if (i < 0 || ids[i] < 0 || links[i].next == count) return nullptr;
    const auto found = bpe_.merges.find(Bpe::pair_of(ids[i], ids[links[i].next]));
    return found == bpe_.merges.end() ? nullptr : &found->second;
  };
  using Candidate = std::pair<int32_t, int64_t>;  // rank and place
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto offer = [&](int64_t i) {
    if (const Bpe::Merge* merge = merge_at(i)) candidates.emplace(merge->rank, i);
  };
  for (int64_t i = 0; i < count; ++i) offer(i);
  while (!candidates.empty()) {
    const auto [rank, i] = candidates.top();
    candidates.pop();
    const Bpe::Merge* merge = merge_at(i);
    if (merge == nullptr || merge->rank != rank) continue;  // the pair has changed since
    ids[i] = merge->id;
    ids[links[i].next] = -1;
    links[i].next = links[links[i].next].next;
    if (links[i].next < count) links[links[i].next].previous = i;
    offer(links[i].previous);
    offer(i);
  }
  std::erase(ids, -1);
  return ids;
}

}  // namespace heed
