// Neighborhood attention on the CPU. A small box of tokens, the rows, lies along the vector lanes and meets
// its halo, the columns, a run at a time. Backward goes once by queries and once by keys, so no sum has two
// owners.
#include "kernels/cpu.h"

#include <utility>

#include "kernels/attention/cpu_tile.h"
#include "kernels/attention/heads.h"
#include "kernels/attention/neighborhood/plan.h"
#include "kernels/attention/neighborhood/problem.h"

namespace heed {
namespace neighborhood {
namespace {

constexpr int kLanes = kTileRows;
constexpr int kColumns = 64;

using Scores = LaneTile<kColumns, kLanes>;
using Features = LaneTile<kLargestHead, kLanes>;

// Calls use(d, x[d]) for each feature of a token.
template <class Use>
void read_token(const GridTokens& x, int64_t offset, const Use& use) {
  const int width = x.width;
  if (x.dtype == DType::f32 && x.stride[3] == 1) {
    const float* from = x.at<float>(offset);
#pragma omp simd
    for (int d = 0; d < width; ++d) use(d, from[d]);
  } else {
    for (int d = 0; d < width; ++d) use(d, x.load(offset + d * x.stride[3]));
  }
}

struct Columns {
  int count;
  Point at[kColumns], token[kColumns];
  uint32_t entry[kColumns];
  alignas(64) int32_t seen[kColumns][kLanes];
};

// The columns' features of one tensor, side by side.
struct Packed {
  int count, width;
  float values[kColumns * kLargestHead];

  Packed(const GridTokens& x, int64_t b, int h, const Columns& columns, float factor = 1)
      : count(columns.count), width(x.width) {
    for (int j = 0; j < count; ++j) {
      float* to = values + j * width;
      read_token(x, x.offset_of(b, h, columns.token[j]), [&](int d, float value) { to[d] = value * factor; });
    }
  }

  void dot(Scores& out, const Features& rows) const {
    multiply({out[0], kLanes, values, width, 1, rows[0], kLanes, count, kLanes, width, false});
  }

  void add_weighted(Features& out, const Scores& weights) const {
    multiply({out[0], kLanes, values, 1, width, weights[0], kLanes, width, kLanes, count, true});
  }
};

struct Tile : Patch {
  const GridProblem& p;
  bool by_keys;
  int rows = 0;
  Point at[kLanes], token[kLanes];
  int begin[kAxes][kLanes] = {}, end[kAxes][kLanes] = {};  // a lane without a row sees nothing
  uint32_t entry[kLanes] = {};

  Tile(const GridProblem& problem, const Patch& patch, bool rows_are_keys)
      : Patch(patch), p(problem), by_keys(rows_are_keys) {
    for_each_point(first, point_of([&](int a) { return last[a] + 1 - first[a]; }), [&](const Point& row) {
      at[rows] = row;
      token[rows] = p.geometry.token(*this, row);
      entry[rows] = p.geometry.entry_part(row, by_keys);
      for (int a = 0; a < kAxes; ++a) {
        const Span span = p.geometry.seen(*this, a, row[a], by_keys);
        begin[a][rows] = span.begin;
        end[a][rows] = span.end;
      }
      ++rows;
    });
  }

  template <class Visit>
  static void for_each_point(const Point& corner, const Point& extent, const Visit& visit) {
    for (int z = corner[0]; z < corner[0] + extent[0]; ++z) {
      for (int y = corner[1]; y < corner[1] + extent[1]; ++y) {
        for (int x = corner[2]; x < corner[2] + extent[2]; ++x) visit(Point{z, y, x});
      }
    }
  }

  // The heads of the columns that these rows meet.
  Span column_heads() const {
    return by_keys ? Span{h * p.group, (h + 1) * p.group} : Span{h / p.group, h / p.group + 1};
  }

  // Calls visit(columns, their head).
  template <class Visit>
  void for_columns(const Visit& visit) const {
    Columns columns;
    columns.count = 0;
    int64_t left = volume_of(halo_size);
    for_each_point(halo_first, halo_size, [&](const Point& column) {
      const int j = columns.count++;
      columns.at[j] = column;
      columns.token[j] = p.geometry.token(*this, column);
      columns.entry[j] = p.geometry.entry_part(column, !by_keys);
      for_lanes<kLanes>([&](int i) {
        const auto on = [&](int a) { return (begin[a][i] <= column[a]) & (column[a] < end[a][i]); };
        columns.seen[j][i] = on(0) & on(1) & on(2);
      });
      if (--left > 0 && columns.count < kColumns) return;
      for (int head = column_heads().begin; head < column_heads().end; ++head) visit(columns, head);
      columns.count = 0;
    });
  }

  void load(Features& to, const GridTokens& x, float factor = 1) const {
    if (rows < kLanes) to.zero(x.width);
    for (int i = 0; i < rows; ++i)
      read_token(x, x.offset_of(b, h, token[i]), [&](int d, float value) { to[d][i] = value * factor; });
  }

  void store(const GridTokens x, const Features& from, float factor = 1) const {
    for (int i = 0; x && i < rows; ++i) {
      const int64_t offset = x.offset_of(b, h, token[i]);
      for (int d = 0; d < x.width; ++d) x.store(offset + d * x.stride[3], from[d][i] * factor);
    }
  }

  // Applies the softcap, if there is one, and notes its slopes.
  void cap_scores(Scores& scores, Scores& slopes, int columns) const {
    const Softcap softcap = p.softcap;  // a copy, which no store can change
    for (int j = 0; softcap && j < columns; ++j)
      for_lanes<kLanes>([&](int i) { slopes[j][i] = softcap.apply(scores[j][i]); });
  }

  // Adds the bias, and hides the pairs that do not meet.
  void finish_scores(Scores& scores, const Columns& columns, int column_head) const {
    const float* table = p.table == nullptr ? nullptr : p.table + (by_keys ? column_head : h) * p.entries();
    for (int j = 0; j < columns.count; ++j) {
      if (table != nullptr) {
        for_lanes<kLanes>([&](int i) {
          const int32_t all_if_seen = -columns.seen[j][i];  // A hidden pair reads entry 0.
          scores[j][i] += table[static_cast<int32_t>(columns.entry[j] + entry[i]) & all_if_seen];
        });
      }
      for_lanes<kLanes>([&](int i) { scores[j][i] = columns.seen[j][i] != 0 ? scores[j][i] : -kInfinity; });
    }
  }

  // Calls visit(j, i, offset) for each pair that meets, with its place in `slots`, a [B, H, *grid, K].
  template <class Visit>
  void for_slots(const GridTokens& slots, const Columns& columns, int column_head, const Visit& visit) const {
    int64_t of_row[kLanes];
    for (int i = 0; i < rows; ++i) of_row[i] = p.slot_offset(slots, *this, h, at[i], by_keys);
    for (int j = 0; j < columns.count; ++j) {
      const int64_t of_column = p.slot_offset(slots, *this, column_head, columns.at[j], !by_keys);
      for (int i = 0; i < rows; ++i) {
        if (columns.seen[j][i] != 0) visit(j, i, of_row[i] + of_column);
      }
    }
  }
};

// A task's share of a relative bias's gradient, for one head at a time.
class TableShare {
 public:
  TableShare(const GridProblem& p, const GridTableSums& target)
      : p_(p), target_(target), sums_(target ? p.entries() : 0) {}

  void add(const Tile& tile, const Columns& columns, const Scores& terms) {
    if (!target_) return;
    if (tile.h != head_) flush();
    head_ = tile.h;
    for (int i = 0; i < tile.rows; ++i) {
      for (int j = 0; j < columns.count; ++j) {
        if (columns.seen[j][i] != 0) sums_[columns.entry[j] + tile.entry[i]] += terms[j][i];
      }
    }
  }

  void flush() {
    for (size_t e = 0; e < sums_.size(); ++e)
      static_cast<ExactSum*>(target_.sums)[head_ * sums_.size() + e].add(
          static_cast<float>(std::exchange(sums_[e], 0)));
  }

 private:
  const GridProblem& p_;
  GridTableSums target_;
  std::vector<double> sums_;
  int head_ = 0;
};

// Calls visit(tile, share) for every tile.
template <class Visit>
void for_tiles(const GridProblem& p, bool by_keys, const GridTableSums& table, const Visit& visit) {
  const Tiling tiling = p.tiling(tile_shape(p.geometry, by_keys), by_keys);
  const int64_t grain = rows_per_task(volume_of(p.geometry.window()) * kLanes / 4);
  parallel_for(tiling.patches, grain, [&](int64_t first, int64_t last) {
    TableShare share(p, table);
    const auto visit_all = [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        Patch patch = {};
        for (int a = 0; a < kAxes; ++a) tiling.find(patch, p.geometry, index, a);
        if (patch.exists()) visit(Tile(p, patch, by_keys), share);
      }
    };
    run_vectorized(visit_all, first, last);
    share.flush();
  });
}

void forward_tile(const Tile& tile, const GridTokens& out, float* lse) {
  const GridProblem& p = tile.p;
  Features q, sum;
  tile.load(q, p.q, p.scale);
  sum.zero(out.width);
  uint32_t seed[kLanes] = {};
  for (int i = 0; i < tile.rows; ++i) seed[i] = p.dropout.seed(p.query_index(tile.b, tile.h, tile.token[i]));
  LaneSoftmax<kLanes> softmax;
  tile.for_columns([&](const Columns& keys, int head) {
    Scores scores, slopes;
    Packed(p.k, tile.b, head, keys).dot(scores, q);
    tile.cap_scores(scores, slopes, keys.count);
    tile.finish_scores(scores, keys, head);
    softmax.step(scores, keys.count, sum, out.width);
    for (int j = 0; p.dropout.is_active() && j < keys.count; ++j)
      for_lanes<kLanes>(
          [&](int i) { scores[j][i] *= p.dropout.factor(seed[i], keys.entry[j] + tile.entry[i]); });
    Packed(p.v, tile.b, head, keys).add_weighted(sum, scores);
  });
  softmax.finish(sum, out.width);
  tile.store(out, sum);
  for (int i = 0; i < tile.rows; ++i) lse[p.query_index(tile.b, tile.h, tile.token[i])] = softmax.lse(i);
}

void find_terms(const Tile& tile, const GridGradients& g) {
  for (int i = 0; i < tile.rows; ++i) {
    float products[kLargestHead];
    const auto offset = [&](const GridTokens& x) { return x.offset_of(tile.b, tile.h, tile.token[i]); };
    read_token(g.out, offset(g.out), [&](int d, float value) { products[d] = value; });
    read_token(g.d_out, offset(g.d_out), [&](int d, float value) { products[d] *= value; });
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int d = 0; d < g.out.width; ++d) dot += products[d];
    const int64_t query = tile.p.query_index(tile.b, tile.h, tile.token[i]);
    g.terms[query] = g.terms_of(tile.p, query, g.lse[query], dot);
  }
}

// By queries it writes dq and adds to the table; by keys it writes dk and dv.
void backward_tile(const Tile& tile, const GridGradients& g, TableShare& share) {
  const GridProblem& p = tile.p;
  const bool by_keys = tile.by_keys;
  Features first, second, d_first, d_second;  // q and d_out, or k and v
  // The scale goes on q in both passes, as in forward: rounded otherwise, a large score would miss its lse.
  tile.load(first, by_keys ? p.k : p.q, by_keys ? 1 : p.scale);
  tile.load(second, by_keys ? p.v : g.d_out);
  d_first.zero(p.q.width);
  d_second.zero(p.v.width);
  float lse[kLanes] = {}, delta[kLanes] = {}, factor[kLanes];
  uint32_t seed[kLanes] = {};
  std::fill_n(factor, kLanes, 1.0F);
  const auto set_terms = [&](int i, const QueryTerms& terms) {
    lse[i] = terms.lse, delta[i] = terms.delta, seed[i] = terms.seed;
  };
  for (int i = 0; !by_keys && i < tile.rows; ++i)
    set_terms(i, g.terms[p.query_index(tile.b, tile.h, tile.token[i])]);

  tile.for_columns([&](const Columns& columns, int head) {
    const Packed other_first(by_keys ? p.q : p.k, tile.b, head, columns, by_keys ? p.scale : 1);
    const Packed other_second(by_keys ? g.d_out : p.v, tile.b, head, columns);
    Scores weights, d_scores, slopes;
    other_first.dot(weights, first);
    other_second.dot(d_scores, second);
    tile.cap_scores(weights, slopes, columns.count);
    tile.finish_scores(weights, columns, head);
    for (int j = 0; j < columns.count; ++j) {
      if (by_keys) {
        const QueryTerms terms = g.terms[p.query_index(tile.b, head, columns.token[j])];
        for_lanes<kLanes>([&](int i) { set_terms(i, terms); });
      }
      if (p.dropout.is_active())
        for_lanes<kLanes>(
            [&](int i) { factor[i] = p.dropout.factor(seed[i], columns.entry[j] + tile.entry[i]); });
      for_lanes<kLanes>([&](int i) {
        weights[j][i] = weight_of(weights[j][i], lse[i]);
        softmax_backward(weights[j][i], d_scores[j][i], factor[i], delta[i]);
      });
    }
    by_keys ? other_second.add_weighted(d_second, weights) : share.add(tile, columns, d_scores);
    for (int j = 0; p.softcap && j < columns.count; ++j)
      for_lanes<kLanes>([&](int i) { d_scores[j][i] *= slopes[j][i]; });
    other_first.add_weighted(d_first, d_scores);
  });
  tile.store(by_keys ? g.dk : g.dq, d_first, by_keys ? 1 : p.scale);
  if (by_keys) tile.store(g.dv, d_second);
}

}  // namespace
}  // namespace neighborhood

using namespace neighborhood;

void NeighborhoodForward::cpu() const {
  const NeighborhoodCall inputs = with_plain_table(call);
  const GridTokens to(out);
  auto* query_lse = lse.data<float>();
  for_tiles(GridProblem(inputs), false, {},
            [&](const Tile& tile, TableShare&) { forward_tile(tile, to, query_lse); });
}

void NeighborhoodBackward::cpu() const {
  with_gradients(*this, [](const GridProblem& p, const GridGradients& g) {
    const auto visit = [&](const Tile& tile, TableShare& share) {
      if (!tile.by_keys) find_terms(tile, g);
      if (tile.by_keys || g.dq || g.d_table) backward_tile(tile, g, share);
    };
    for_tiles(p, false, g.d_table, visit);
    if (g.dk || g.dv) for_tiles(p, true, {}, visit);
  });
}

void NeighborhoodScores::cpu() const {
  fill_unused_slots(*this);
  const NeighborhoodCall call = call_of(*this);
  const GridTokens slots(out);
  for_tiles(GridProblem(call), false, {}, [&](const Tile& tile, TableShare&) {
    Features queries;
    tile.load(queries, tile.p.q);
    tile.for_columns([&](const Columns& keys, int head) {
      Scores scores;
      Packed(tile.p.k, tile.b, head, keys).dot(scores, queries);
      tile.finish_scores(scores, keys, head);
      tile.for_slots(slots, keys, head,
                     [&](int j, int i, int64_t offset) { slots.store(offset, scores[j][i]); });
    });
  });
}

void NeighborhoodSum::cpu() const {
  const GridTokens slots(weights), from(x), to(out);
  const auto sum_tile = [&](const Tile& tile, TableShare& share) {
    Features sum;
    sum.zero(to.width);
    tile.for_columns([&](const Columns& columns, int head) {
      Scores terms;
      terms.zero(columns.count);
      tile.for_slots(slots, columns, head,
                     [&](int j, int i, int64_t offset) { terms[j][i] = slots.load(offset); });
      Packed(from, tile.b, head, columns).add_weighted(sum, terms);
      share.add(tile, columns, terms);
    });
    tile.store(to, sum);
  };
  sum_into_table(table, true, [&](const GridTableSums& sums) {
    for_tiles(GridProblem(call_of(*this)), to_keys, sums, sum_tile);
  });
}

}  // namespace heed
