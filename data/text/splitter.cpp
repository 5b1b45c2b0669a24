#include "data/text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/error.h"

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

}  // namespace heed
