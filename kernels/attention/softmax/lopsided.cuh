// What the lopsided tier's kernels share.
#pragma once

#include "kernels/attention/softmax/lopsided.h"
#include "kernels/attention/softmax/tiles.cuh"

namespace heed::flash {

struct HeadQuery {
  int h, query;
};

// The rows that a lane has of a warp's tile of scores. Each may belong to another head.
template <int kRows>
struct LaneRows {
  HeadQuery of[kRows / 8];
  Span spans[kRows / 8];
  Span all = {0, INT32_MAX};  // the keys that all of them see

  // place(row) must give a query that exists, even for a row that does not.
  template <class Place, class KeysOf>
  HEED_DEVICE LaneRows(const Place& place, const KeysOf& keys_of) {
    unrolled<kRows / 8>([&](int i) {
      of[i] = place(lane() / 4 + 8 * i);
      spans[i] = keys_of(of[i].query);
      all = all & spans[i];
    });
  }

  // Adds the biases and applies the mask, straight from global memory: beside the long side they are small.
  template <class T, int kColumns>
  HEED_DEVICE void add_biases(Scores<T, kRows, kColumns, false>& scores) const {
    const Problem& p = scores.p;
    const auto key = [&](int j) {
      return min(scores.column_origin() + scores.column(j), p.pattern.keys - 1);
    };
    const auto offset = [&](const Strided& x, int i, int j) {
      return x.offset(scores.at.b, of[i].h, of[i].query, key(j));
    };
    if (const Strided& x = p.bias.dense; x && x.dtype == DType::f32) {
      scores.add([&](int i, int j) { return *x.at<float>(offset(x, i, j)); });
    } else if (x) {
      scores.add([&](int i, int j) { return static_cast<float>(*x.at<T>(offset(x, i, j))); });
    }
    const auto distance = [&](int i, int j) { return key(j) - p.pattern.position(of[i].query); };
    if (const Strided& x = p.bias.table) {
      const auto entry = [&](int i, int j) { return x.offset(0, 0, of[i].h, p.bias.entry(distance(i, j))); };
      bool is_flat = true;  // as it is past the table's ends, where nearly all of a long side lies
      unrolled<kRows / 8>([&](int i) { is_flat &= entry(i, 0) == entry(i, kColumns / 4 - 1); });
      if (__all_sync(~0U, is_flat)) {
        float terms[kRows / 8];
        unrolled<kRows / 8>([&](int i) { terms[i] = x.load(entry(i, 0)); });
        scores.add([&](int i, int) { return terms[i]; });
      } else if (x.dtype == DType::f32) {
        scores.add([&](int i, int j) { return *x.at<float>(entry(i, j)); });
      } else {
        scores.add([&](int i, int j) { return static_cast<float>(*x.at<T>(entry(i, j))); });
      }
    }
    if (const Strided& x = p.bias.slopes) {
      float slopes[kRows / 8];
      unrolled<kRows / 8>([&](int i) { slopes[i] = x.load(of[i].h * x.stride[3]); });
      scores.add([&](int i, int j) { return -slopes[i] * static_cast<float>(abs(distance(i, j))); });
    }
    if (const Strided& x = p.bias.mask) {
      scores.for_each([&](float& value, int i, int j) {
        value = *x.at<uint8_t>(offset(x, i, j)) != 0 ? value : -kInfinity;
      });
    }
  }

  // The last step before the softmax.
  template <class Tile>
  HEED_DEVICE void hide_unseen(Tile& scores) const {
    if (!all.holds(scores.columns())) scores.hide_outside([&](int i) { return spans[i]; });
    scores.unit *= kLog2E;
  }
};

// Calls body(T) with the 16-bit type of q.
template <class Body>
void with_half_type(const Problem& p, const Body& body) {
  p.q.dtype == DType::f16 ? body(Float16()) : body(BFloat16());
}

}  // namespace heed::flash
