// Who sees whom on a grid. A dilation of d cuts an axis into d groups that never meet, and positions here
// count within a group. Neither end of a span moves back from one position to the next, so the first and last
// tokens of a box speak for all of it.
#pragma once

#include <array>
#include <bit>

#include "kernels/attention/heads.h"

namespace heed::neighborhood {

inline constexpr int kAxes = 3;  // a grid with fewer has leading axes of length 1
using Point = std::array<int, kAxes>;

template <class Coordinate>
HEED_HOST_DEVICE Point point_of(const Coordinate& on_axis) {
  return {on_axis(0), on_axis(1), on_axis(2)};
}

HEED_HOST_DEVICE int64_t volume_of(const Point& size) { return int64_t{size[0]} * size[1] * size[2]; }

struct Axis {
  int length = 1, window = 1, dilation = 1, stride = 1;
  bool causal = false;

  HEED_HOST_DEVICE int group_size(int group) const { return (length - group + dilation - 1) / dilation; }

  // In a group of `size` tokens.
  HEED_HOST_DEVICE Span keys_of(int query, int size) const {
    const int leader = std::min(round_down(query) + leader_offset(), size - 1);
    if (causal) return {std::max(leader - keys_before(), 0), query + 1};
    const int start = std::clamp(leader - keys_before(), 0, size - window);
    return {start, start + window};
  }

  // The inverse. Near a border it is longer or shorter than the window.
  HEED_HOST_DEVICE Span queries_of(int key, int size) const {
    return {causal ? key : first_starting_at(key - window + 1, size), first_starting_at(key + 1, size)};
  }

 private:
  // The queries of a stride share the window of their leader.
  HEED_HOST_DEVICE int leader_offset() const { return causal ? stride - 1 : stride / 2; }
  HEED_HOST_DEVICE int keys_before() const { return causal ? window - 1 : window / 2; }
  HEED_HOST_DEVICE int round_down(int index) const { return stride == 1 ? index : index / stride * stride; }

  // The first query whose window starts at `key` or later, or `size`.
  HEED_HOST_DEVICE int first_starting_at(int key, int size) const {
    if (key <= 0) return 0;
    if (key > size - window) return size;
    return round_down(key + keys_before() - leader_offset() + stride - 1);
  }
};

// One group of each axis, in one head.
struct Subgrid {
  int64_t b;
  int h;
  Point group, size;
};

struct Geometry {
  Axis axes[kAxes];
  Strided documents;  // [B, length of the last axis]

  HEED_HOST_DEVICE Point lengths() const { return {axes[0].length, axes[1].length, axes[2].length}; }
  HEED_HOST_DEVICE Point window() const { return {axes[0].window, axes[1].window, axes[2].window}; }

  // A position's place on the whole grid.
  HEED_HOST_DEVICE Point token(const Subgrid& in, const Point& at) const {
    return point_of([&](int a) { return in.group[a] + axes[a].dilation * at[a]; });
  }

  // On axis a: the keys of a query, or with `by_keys` the queries of a key.
  HEED_HOST_DEVICE Span seen(const Subgrid& in, int a, int position, bool by_keys) const {
    const Span span =
        by_keys ? axes[a].queries_of(position, in.size[a]) : axes[a].keys_of(position, in.size[a]);
    if (a < kAxes - 1 || !documents) return span;
    const int64_t id = document_of(in, position);
    return {first_where(in, {span.begin, position}, id, true),
            first_where(in, {position + 1, span.end}, id, false)};
  }

  // A pair's entry in a head's relative bias is the sum of a part for its key and one for its query.
  // The parts may wrap around, and the sum is still right.
  HEED_HOST_DEVICE uint32_t entry_part(const Point& at, bool of_key) const {
    uint32_t part = 0;
    for (int a = 0; a < kAxes; ++a)
      part = part * (2 * axes[a].window - 1) + (of_key ? at[a] : axes[a].window - 1 - at[a]);
    return part;
  }

 private:
  HEED_HOST_DEVICE int64_t document_of(const Subgrid& in, int position) const {
    return documents.load_integer(documents.offset(0, 0, in.b, in.group[2] + axes[2].dilation * position));
  }

  // The first position of `span` whose id is, or is not, `id`; or the span's end.
  HEED_HOST_DEVICE int first_where(const Subgrid& in, Span span, int64_t id, bool equal) const {
    while (!span.is_empty()) {
      const int middle = span.begin + span.size() / 2;
      span = (document_of(in, middle) == id) == equal ? Span{span.begin, middle} : Span{middle + 1, span.end};
    }
    return span.begin;
  }
};

// A box of tokens, the rows, and its halo: the least box that holds all the tokens that they meet.
struct Patch : Subgrid {
  Point first, last;
  Point halo_first, halo_size;

  // A shorter group may end before the last patch of the longest starts.
  HEED_HOST_DEVICE bool exists() const {
    return first[0] <= last[0] && first[1] <= last[1] && first[2] <= last[2];
  }
};

// A GPU divides slowly, so an unsigned index, which must be below 2^31, is multiplied instead.
class Divisor {
 public:
  explicit Divisor(int64_t value)
      : value_(std::max<int64_t>(value, 1)),
        shift_(31 + std::bit_width<uint32_t>(std::min<int64_t>(value_ - 1, INT32_MAX))),
        multiplier_(static_cast<uint32_t>((int64_t{1} << shift_) / value_ + 1)) {}

  template <class Index>
  HEED_HOST_DEVICE Index quotient(Index n) const {
    return static_cast<Index>(std::is_unsigned_v<Index> ? uint64_t{multiplier_} * n >> shift_ : n / value_);
  }
  template <class Index>
  HEED_HOST_DEVICE int remainder(Index n) const {
    return static_cast<int>(n - quotient(n) * static_cast<Index>(value_));
  }

 private:
  int64_t value_;
  int shift_;
  uint32_t multiplier_;
};

// Cuts each subgrid of each head into patches of one shape. They are numbered across the planes first, which
// are mostly few, then along a line, so that a halo is still in the cache when its neighbours want it.
struct Tiling {
  Point shape, counts;
  Divisor per_head, heads;
  std::array<Divisor, kAxes> below, along, groups;
  bool by_keys;
  int64_t patches;

  Tiling(const Geometry& g, const Point& patch_shape, int64_t batch, int head_count, bool rows_are_keys)
      : shape(patch_shape),
        counts(point_of([&](int a) {
          return g.axes[a].dilation * static_cast<int>(ceil_div(g.axes[a].group_size(0), shape[a]));
        })),
        per_head(volume_of(counts)),
        heads(head_count),
        below(divisors({1, counts[0] * counts[2], counts[0]})),
        along(divisors(counts)),
        groups(divisors(point_of([&](int a) { return g.axes[a].dilation; }))),
        by_keys(rows_are_keys),
        patches(batch * head_count * volume_of(counts)) {}

  // Fills in one axis of the index-th patch, and with the last its head. A GPU takes the axes side by side.
  template <class Index>
  HEED_HOST_DEVICE void find(Patch& p, const Geometry& g, Index index, int a) const {
    if (a == kAxes - 1) {
      p.b = heads.quotient(per_head.quotient(index));
      p.h = heads.remainder(per_head.quotient(index));
    }
    const unsigned place = along[a].remainder(below[a].quotient(index));
    p.group[a] = groups[a].remainder(place);
    p.size[a] = groups[a].template quotient<unsigned>(g.axes[a].length - p.group[a] + g.axes[a].dilation - 1);
    p.first[a] = groups[a].quotient(place) * shape[a];
    p.last[a] = std::min(p.first[a] + shape[a], p.size[a]) - 1;
    if (p.first[a] > p.last[a]) return;
    p.halo_first[a] = g.seen(p, a, p.first[a], by_keys).begin;
    p.halo_size[a] = g.seen(p, a, p.last[a], by_keys).end - p.halo_first[a];
  }

 private:
  static std::array<Divisor, kAxes> divisors(const Point& values) {
    return {Divisor(values[0]), Divisor(values[1]), Divisor(values[2])};
  }
};

}  // namespace heed::neighborhood
