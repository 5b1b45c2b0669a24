// The tiles of the CPU's attention, whose operands are already in cache: their matmul and their softmax.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/attention/score.h"

namespace heed {

// out = a · b, or out += a · b. The rows of b and out are contiguous, and `columns` is a multiple of 16.
struct TileMatmul {
  static constexpr int kColumnMultiple = 16;

  float* out;
  int64_t out_stride;
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;
  int64_t b_stride;
  int rows, columns, depth;
  bool accumulate;
};

void multiply(const TileMatmul& matmul);

// kRows values for each of kLanes tokens. The tokens lie along the vector lanes, so a token's maximum and sum
// need no step across lanes.
template <int kRows, int kLanes>
struct alignas(64) LaneTile {
  float row[kRows][kLanes];

  float* operator[](int i) { return row[i]; }
  const float* operator[](int i) const { return row[i]; }
  void zero(int rows) { std::fill_n(&row[0][0], rows * kLanes, 0.0F); }
};

template <int kLanes, class Body>
void for_lanes(const Body& body) {
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) body(i);
}

// The online softmax of a query in each lane.
template <int kLanes>
struct LaneSoftmax {
  float largest[kLanes], total[kLanes] = {};

  LaneSoftmax() { std::fill_n(largest, kLanes, kLowestScore); }

  // Turns the scores of `keys` keys into weights, and rescales `width` features of the sums to match.
  template <class Scores, class Sums>
  void step(Scores& scores, int keys, Sums& sums, int width) {
    float most[kLanes], rescale[kLanes];
    std::copy_n(largest, kLanes, most);
    for (int j = 0; j < keys; ++j)
      for_lanes<kLanes>([&](int i) { most[i] = scores[j][i] > most[i] ? scores[j][i] : most[i]; });
    for_lanes<kLanes>([&](int i) { rescale[i] = raise_largest(largest[i], total[i], most[i]); });
    for (int d = 0; d < width; ++d) for_lanes<kLanes>([&](int i) { sums[d][i] *= rescale[i]; });
    for (int j = 0; j < keys; ++j)
      for_lanes<kLanes>([&](int i) { total[i] += scores[j][i] = weight_of(scores[j][i], largest[i]); });
  }

  // Divides the sums by their totals.
  template <class Sums>
  void finish(Sums& sums, int width) const {
    float inverse[kLanes];
    for_lanes<kLanes>([&](int i) { inverse[i] = normalizer_of(total[i]); });
    for (int d = 0; d < width; ++d) for_lanes<kLanes>([&](int i) { sums[d][i] *= inverse[i]; });
  }

  float lse(int lane) const { return lse_of(largest[lane], total[lane]); }
};

}  // namespace heed
