// Mixture and MarkedWindows.
#include <algorithm>
#include <cmath>

#include "data/text/tokens.h"

namespace heed {
namespace {

// ⌊count · share / 2³²⌋, for a share of at most 2³².
int64_t share_of(uint64_t count, uint64_t share) {
  return static_cast<int64_t>((count >> 32) * share + ((count & 0xffffffffU) * share >> 32));
}

}  // namespace

Mixture::Mixture(std::vector<Part> parts) : parts_(std::move(parts)), shares_(parts_.size()) {
  double rest = 0;
  for (auto i = std::ssize(parts_) - 1; i >= 0; --i) {
    rest += parts_[i].weight;
    shares_[i] = static_cast<uint64_t>(std::ceil(parts_[i].weight / rest * 0x1p32));
  }
}

int64_t Mixture::size() const {
  int64_t windows = 0;
  for (const Part& part : parts_) windows += part.windows.size();
  return windows;
}

void Mixture::read(int64_t index, const Example& out) const {
  auto part = parts_.begin();
  for (; part + 1 != parts_.end() && index >= part->windows.size(); ++part) index -= part->windows.size();
  part->windows.read(index, out);
}

// A part takes each place at which its share of the places so far reaches the next whole number. That number
// also says how many it has taken before, so nothing has to be counted along the way.
void Mixture::draw(const Draw& which, const Example& out) const {
  int64_t place = which.place();
  for (size_t i = 0;; ++i) {  // The last part takes all that is left.
    const int64_t taken = share_of(place, shares_[i]);
    if (share_of(place + 1, shares_[i]) > taken) {
      const uint64_t seed = philox(which.seed, 0, random_site("source"), i).double_word(0);
      return parts_[i].windows.draw({seed, taken / which.batch, taken % which.batch, which.batch}, out);
    }
    place -= taken;
  }
}

MarkedWindows::MarkedWindows(Windows whole, const std::vector<TokenSource>& sources, int64_t marks)
    : whole_(std::move(whole)), context_(whole_.fields()[0].shape[0]), marks_(marks) {
  int64_t tokens = 0, begin = 0, examples = 0;
  for (const TokenSource& source : sources) {
    tokens += source.tokens;
    const int64_t end = std::max<int64_t>(tokens - 1, 0);  // The first token is no target.
    if (end > begin) examples += ceil_div(end, context_) - begin / context_;
    stretches_.push_back({begin, end, examples});
    begin = end;
  }
}

std::vector<Field> MarkedWindows::fields() const {
  std::vector<Field> all = whole_.fields();
  all.push_back({{marks_}, DType::f32});
  return all;
}

void MarkedWindows::read(int64_t index, const Example& out) const {
  require(index >= 0 && index < size(), "window ", index, " is not among ", size());
  const auto stretch = std::ranges::upper_bound(stretches_, index, {}, &Stretch::examples_end);
  const int64_t window = ceil_div(stretch->end, context_) - (stretch->examples_end - index);
  whole_.read(window, out);
  for (int64_t i = 0; i < context_; ++i) {
    const int64_t target = window * context_ + i;
    if (target < stretch->begin || target >= stretch->end) out[1].data<int32_t>()[i] = Windows::kUnscored;
  }
  std::fill_n(out.back().data<float>(), marks_, 0);
  out.back().data<float>()[stretch - stretches_.begin()] = 1;
}

void MarkedWindows::pad(const Example& out) const {
  whole_.pad(out);
  std::fill_n(out.back().data<float>(), marks_, 0);
}

}  // namespace heed
