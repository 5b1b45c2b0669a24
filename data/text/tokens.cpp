#include "data/text/tokens.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/error.h"
#include "core/random.h"

namespace heed {
namespace {

static_assert(std::endian::native == std::endian::little, "token files are little-endian");

constexpr int64_t kBlock = 4096;

template <class Stored>
void widen(const MappedFile& contents, int64_t offset, std::span<int32_t> out) {
  std::array<Stored, kBlock> stored;
  for (int64_t done = 0; done < std::ssize(out); done += kBlock) {
    const int64_t count = std::min(kBlock, std::ssize(out) - done);
    contents.read(offset + done * int64_t{sizeof(Stored)}, count * int64_t{sizeof(Stored)}, stored.data());
    std::copy_n(stored.begin(), count, out.begin() + done);
  }
}

}  // namespace

void Tokens::append(TokenRun run) {
  if (run.count == 0) return;
  ends_.push_back(size() + run.count);
  runs_.push_back(std::move(run));
}

void Tokens::append(const Tokens& more) {
  for (const TokenRun& run : more.runs_) append(run);
}

// Calls visit(run, first, count) for each run's share of the range.
template <class Visit>
void Tokens::for_each_overlap(int64_t begin, int64_t end, const Visit& visit) const {
  require(0 <= begin && begin <= end && end <= size(), "tokens ", begin, " to ", end, " are not among ",
          size());
  for (auto i = std::ranges::upper_bound(ends_, begin) - ends_.begin(); begin < end; ++i) {
    const int64_t count = std::min(end, ends_[i]) - begin;
    visit(runs_[i], begin - (ends_[i] - runs_[i].count), count);
    begin += count;
  }
}

Tokens Tokens::slice(int64_t begin, int64_t end) const {
  Tokens result(vocabulary_);
  for_each_overlap(begin, end, [&](const TokenRun& run, int64_t first, int64_t count) {
    result.append({run.contents, run.offset + first * run.width, count, run.width});
  });
  return result;
}

void Tokens::read(int64_t begin, std::span<int32_t> out) const {
  for_each_overlap(begin, begin + std::ssize(out), [&](const TokenRun& run, int64_t first, int64_t count) {
    read_run(run, first, out.first(count));
    out = out.subspan(count);
  });
}

void Tokens::check(int64_t budget) const {
  std::array<int32_t, kBlock> block{};
  for (const TokenRun& run : runs_) {
    const int64_t edge = size() <= budget ? run.count : budget / std::ssize(runs_) / 2;
    for (int64_t begin = 0; begin < run.count; begin += kBlock) {
      if (begin > edge) begin = std::max(begin, run.count - edge - 1);
      read_run(run, begin, std::span(block).first(std::min(kBlock, run.count - begin)));
    }
  }
}

void Tokens::read_run(const TokenRun& run, int64_t begin, std::span<int32_t> out) const {
  const int64_t offset = run.offset + begin * run.width;
  const auto load = run.width == 1 ? widen<uint8_t> : run.width == 2 ? widen<uint16_t> : widen<int32_t>;
  load(run.contents, offset, out);
  const auto wrong = std::ranges::find_if(out, [&](int32_t id) { return id < 0 || id >= vocabulary_; });
  if (wrong == out.end()) return;
  refuse(run.contents.path(), ": the token at byte ", offset + (wrong - out.begin()) * run.width, " is ",
         static_cast<uint32_t>(*wrong), ", but the vocabulary has ", vocabulary_,
         " tokens; set data.vocabulary to the size of the tokenizer that wrote the file");
}

void number_documents(std::span<int32_t> documents, std::span<const int32_t> tokens, int32_t separator) {
  int32_t closed = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    documents[i] = closed;
    if (tokens[i] == separator) ++closed;
  }
}

std::vector<Field> Windows::fields_for(int64_t context, bool has_documents) {
  return std::vector(has_documents ? 3 : 2, Field{{context}, DType::i32});
}

int64_t Windows::size() const { return ceil_div(tokens_.size() - 1, context_); }

void Windows::read(int64_t index, const Example& out) const {
  require(index >= 0 && index < size(), "window ", index, " is not among ", size());
  const int64_t begin = index * context_;
  fill(begin, std::min(context_, tokens_.size() - 1 - begin), out);
}

void Windows::draw(const Draw& which, const Example& out) const {
  if (order_ == Order::shuffled) return Dataset::draw(which, out);
  const int64_t offsets = tokens_.size() - context_;
  require(offsets > 0, tokens_.size(), " tokens hold no window with a context of ", context_);
  const RandomBits bits = philox(which.seed, which.step, random_site("window offset"), which.index);
  fill(static_cast<int64_t>(bits.double_word(0) % offsets), context_, out);
}

void Windows::pad(const Example& out) const { fill(0, 0, out); }

void Windows::fill(int64_t begin, int64_t count, const Example& out) const {
  const std::span inputs(out[0].data<int32_t>(), context_);
  const std::span targets(out[1].data<int32_t>(), context_);
  tokens_.read(begin, inputs.first(count));
  tokens_.read(begin + 1, targets.first(count));
  std::ranges::fill(inputs.subspan(count), 0);
  std::ranges::fill(targets.subspan(count), kUnscored);
  if (separator_) number_documents(std::span(out[2].data<int32_t>(), context_), inputs, *separator_);
}

}  // namespace heed
