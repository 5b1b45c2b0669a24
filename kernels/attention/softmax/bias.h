// What is added to the scores, and where its gradient goes.
#pragma once

#include <cstdlib>

#include "kernels/attention/exact_sum.h"
#include "kernels/attention/score.h"
#include "kernels/attention/softmax/attention.h"
#include "kernels/attention/softmax/pattern.h"

namespace heed::flash {

// A distance is the key's index less the query's position.
struct Bias {
  Strided dense, mask, table, slopes;
  int radius;  // of the table

  HEED_HOST_DEVICE bool has_pairs() const { return dense || mask; }
  HEED_HOST_DEVICE bool has_distances() const { return table || slopes; }
  HEED_HOST_DEVICE int entry(int distance) const { return std::clamp(distance + radius, 0, 2 * radius); }

  HEED_HOST_DEVICE float of_pair(int64_t b, int h, int query, int key) const {
    if (mask && *mask.at<uint8_t>(mask.offset(b, h, query, key)) == 0) return -kInfinity;
    return dense ? dense.load(dense.offset(b, h, query, key)) : 0;
  }

  HEED_HOST_DEVICE float of_distance(int h, int distance) const {
    const float learned = table ? table.load(table.offset(0, 0, h, entry(distance))) : 0;
    const float slope = slopes ? slopes.load(h * slopes.stride[3]) : 0;
    return learned - slope * static_cast<float>(std::abs(distance));
  }

  HEED_HOST_DEVICE float of(const Pattern& pattern, int64_t b, int h, int query, int key) const {
    return of_pair(b, h, query, key) + of_distance(h, key - pattern.position(query));
  }
};

// The scores of some queries against some keys.
struct TilePlace {
  int64_t b;
  int h;
  Span queries, keys;
};

// A thread's sums for the first and last entries of a table. Most distances fall on those two, and adding
// each to memory would make all threads wait for one address.
struct TableEnds {
  float first = 0, last = 0;

  HEED_HOST_DEVICE void add(bool to_last, float term) {
    first += to_last ? 0 : term;
    last += to_last ? term : 0;
  }
};

// Takes the gradient of the scores, a tile at a time.
struct BiasGradient {
  // For a bias that varies with both query and key. If batch items or heads share it, this is an fp32 sum.
  Strided matrix;
  bool sums_batch, sums_heads;
  // For any other bias, with the strides of `line`, and for the table.
  ExactSum* line_sums;
  Strided line;
  ExactSum* table_sums;

  HEED_HOST_DEVICE explicit operator bool() const { return matrix || line_sums || table_sums; }
  HEED_HOST_DEVICE bool is_shared() const { return sums_batch || sums_heads; }

  // `workers` threads call it together. tile(r, c) is the gradient at the r-th query and the c-th key.
  template <class Tile>
  HEED_HOST_DEVICE void add(const Bias& bias, const Pattern& pattern, const TilePlace& at, const Tile& tile,
                            TableEnds& ends, int worker, int workers) const {
    if (matrix) add_to_matrix(at, tile, worker, workers);
    if (line_sums) add_to_line(at, tile, worker, workers);
    if (table_sums) add_to_table(bias, pattern, at, tile, ends, worker, workers);
  }

  // Follows a head's last tile.
  HEED_HOST_DEVICE void add_ends(const Bias& bias, int h, TableEnds ends) const {
    if (!table_sums) return;
    table_sum(bias, h, -bias.radius).add(ends.first);
    table_sum(bias, h, bias.radius).add(ends.last);
  }

  template <class Tile>
  HEED_HOST_DEVICE void add_to_matrix(const TilePlace& at, const Tile& tile, int worker, int workers) const {
    const int across = std::min(workers, 32);
    for (int r = worker / across; r < at.queries.size(); r += workers / across) {
      for (int c = worker % across; c < at.keys.size(); c += across) {
        const int64_t offset = matrix.offset(at.b, at.h, at.queries.begin + r, at.keys.begin + c);
        if (!is_shared()) {
          matrix.store(offset, tile(r, c));
          continue;
        }
#ifdef __CUDA_ARCH__
        atomicAdd(matrix.at<float>(offset), tile(r, c));
#else
        *matrix.at<float>(offset) += tile(r, c);
#endif
      }
    }
  }

  template <class Tile>
  HEED_HOST_DEVICE void add_to_line(const TilePlace& at, const Tile& tile, int worker, int workers) const {
    const bool by_key = line.stride[3] != 0;
    const Span kept = by_key ? at.keys : at.queries;
    const Span summed = by_key ? at.queries : at.keys;
    for (int i = worker; i < kept.size(); i += workers) {
      float sum = 0;
      for (int j = 0; j < summed.size(); ++j) sum += by_key ? tile(j, i) : tile(i, j);
      line_sums[line.offset(at.b, at.h, kept.begin + i, kept.begin + i)].add(sum);
    }
  }

  template <class Tile>
  HEED_HOST_DEVICE void add_to_table(const Bias& bias, const Pattern& pattern, const TilePlace& at,
                                     const Tile& tile, TableEnds& ends, int worker, int workers) const {
    const int rows = at.queries.size();
    const int columns = at.keys.size();
    for (int diagonal = 1 - rows + worker; diagonal < columns; diagonal += workers) {
      float sum = 0;
      for (int r = std::max(0, -diagonal); r < std::min(rows, columns - diagonal); ++r)
        sum += tile(r, r + diagonal);
      const int distance = at.keys.begin - pattern.position(at.queries.begin) + diagonal;
      std::abs(distance) < bias.radius ? table_sum(bias, at.h, distance).add(sum)
                                       : ends.add(distance > 0, sum);
    }
  }

  HEED_HOST_DEVICE ExactSum& table_sum(const Bias& bias, int h, int distance) const {
    return table_sums[h * (2 * int64_t{bias.radius} + 1) + bias.radius + distance];
  }
};

// Owns the sums behind a BiasGradient.
class BiasGradientSums {
 public:
  explicit BiasGradientSums(const AttentionBackward& backward);
  static int64_t bytes(const AttentionBackward& backward);  // that the sums take
  const BiasGradient& target() const { return target_; }
  void clear_matrix() const;  // for a kernel that adds to it, or skips tiles
  void finish() const;        // writes d_bias and d_relative_bias

 private:
  Tensor d_bias_, d_table_;
  Tensor matrix_, padded_, line_, table_;
  BiasGradient target_ = {};
};

}  // namespace heed::flash
