// score.h's online softmax on a warp's tensor-core tiles, in base 2.
#pragma once

#include "kernels/attention/score.h"
#include "kernels/gpu/mma.cuh"

namespace heed {

// The softmax of a warp's rows so far. Weights are 2^(score · log2(e) - offset).
template <class T, int kRows, int kWidth>
struct OnlineSoftmax {
  using Sums = WarpTile<T, kRows, kWidth>;
  // Offsets follow the largest score only once it is this far above, which spares most tiles the rescaling.
  static constexpr float kSlack = 6;

  Sums sums;
  float offset[Sums::kOwnRows];
  float total[Sums::kOwnRows] = {};  // of this lane's columns

  HEED_DEVICE OnlineSoftmax() {
    unrolled<Sums::kOwnRows>([&](int i) { offset[i] = kLowestScore; });
  }

  // Turns a tile of scores into weights. A score times log2(e) is its value · scores.unit + scores.shift.
  // Offsets are rounded up, so that no huge bias can make a weight overflow. await_sums() comes before any
  // change to the sums.
  template <class Tile, class Await>
  HEED_DEVICE void step(Tile& scores, const Await& await_sums) {
    float largest[Sums::kOwnRows];
    bool has_grown = false;
    unrolled<Sums::kOwnRows>([&](int i) {
      float most = scores(i, 0);
      unrolled<Tile::kOwnColumns>([&](int j) { most = fmaxf(most, scores(i, j)); });
      largest[i] = __fmaf_ru(most, scores.unit, scores.shift);
      has_grown |= largest[i] > offset[i] + kSlack;
    });
    await_sums();
    if (__any_sync(~0U, has_grown)) {
      unrolled<Sums::kOwnRows>([&](int i) {
        const float raised = fmaxf(offset[i], across_row(largest[i], Larger()));
        const float rescale = power_of_two(offset[i] - raised);
        offset[i] = raised;
        total[i] *= rescale;
        unrolled<Sums::kOwnColumns>([&](int j) { sums(i, j) *= rescale; });
      });
    }
    scores.for_each([&](float& value, int i, int) {
      value = weight_of(value, scores.unit, __fsub_rd(scores.shift, offset[i]));
      total[i] += value;
    });
  }

  // Divides row i by its total, times `factor`, and returns its log-sum-exp.
  HEED_DEVICE float finish(int i, float factor) {
    const float whole = across_row(total[i], Plus());
    const float inverse = whole == 0 ? 0 : __fdividef(factor, whole);
    unrolled<Sums::kOwnColumns>([&](int j) { sums(i, j) *= inverse; });
    return (offset[i] + __log2f(whole)) * (1 / kLog2E);
  }

  template <class Combine>
  HEED_DEVICE static float across_row(float value, Combine combine) {
    value = combine(value, exchange(value, 1));
    return combine(value, exchange(value, 2));
  }
};

}  // namespace heed
