// How the backward of the hopper_wide tier divides its work. None of this needs a GPU.
#pragma once

#include "kernels/attention/softmax/tiers.h"

namespace heed::flash::wide {

inline constexpr int kOwnQueries = 128;  // of a task of forward or of dq
inline constexpr int kStep = 64;         // rows of backward's other tiles
inline constexpr int kScoreTileBytes = 2 * kStep * kStep;

// The tiles of a head's scores that its window leaves, numbered row by row with few gaps.
struct Band {
  int rows, columns;  // of all tiles
  Span first;         // the columns of row 0, before they are clipped; each row's are one further

  explicit Band(const AttentionCall& call);

  HEED_HOST_DEVICE bool holds(int row, int column) const { return row < rows && first.holds(column - row); }

  // Row r has room for min(least + r, most) tiles.
  HEED_HOST_DEVICE int64_t tiles_before(int row) const {
    const int most = std::min(columns, first.end - first.begin), least = std::clamp(first.end, 0, most);
    const int64_t short_rows = std::min(row, most - least);
    return int64_t{row} * most - short_rows * (most - least) + short_rows * (short_rows - 1) / 2;
  }
  HEED_HOST_DEVICE int64_t index(int row, int column) const {
    return tiles_before(row) + column - std::max(0, first.begin + row);
  }
  HEED_HOST_DEVICE int64_t size() const { return tiles_before(rows); }
};

struct Schedule {
  // The query heads of a key head are split over so many tasks, so that few key heads still fill the GPU.
  // Each then has a dk and a dv of its own, and those are summed.
  int splits = 1;
  int query_splits = 1;  // and where that is not enough, their queries too; see splits.h
  // The query heads whose d_scores are kept at a time, or 0 if dq's kernel computes them again.
  int64_t kept_heads = 0;

  Schedule(const AttentionBackward& backward, int multiprocessors);
};

}  // namespace heed::flash::wide
