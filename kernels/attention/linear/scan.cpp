#include "kernels/attention/linear/scan.h"

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/attention/cpu_tile.h"
#include "kernels/cpu.h"

namespace heed::lightning {
namespace {

constexpr int kChunk = ScanProblem::kChunk;
using Operand = ScanProblem::Operand;

void flip(Strided& x, int axis, int64_t length) {
  if (!x || length == 0) return;
  x.data = x.at<char>((length - 1) * x.stride[axis] * size_of(x.dtype));
  x.stride[axis] = -x.stride[axis];
}

// Rows of floats, padded with zeros for TileMatmul.
struct Tile {
  int width;
  std::vector<float> values;

  Tile(int rows, int columns)
      : width(static_cast<int>(round_up(columns, TileMatmul::kColumnMultiple))), values(rows * width) {}
  float* operator[](int64_t row) { return values.data() + row * width; }
};

// Scans some columns of one head after another. Columns do not affect each other.
class Scanner {
 public:
  Scanner(const ScanProblem& problem, int most_columns)
      : p_(problem),
        depth_(p_.q.columns),
        q_(kChunk, depth_),
        k_(kChunk, depth_),
        k_columns_(depth_, kChunk),
        v_(kChunk, most_columns),
        out_(v_),
        spare_(v_),
        state_(depth_, most_columns),
        far_state_(p_.by_distance ? depth_ : 0, most_columns) {}

  void run(int64_t b, int64_t h, int first_column, int columns) {
    b_ = b, h_ = h, first_column_ = first_column, columns_ = columns;
    for (Tile* x : {&state_, &far_state_, &v_}) std::ranges::fill(x->values, 0.0F);
    if (p_.first_state) load(state_, p_.first_state, 0, depth_, first_column_, columns_);
    float decays[kChunk + 1];
    for (int distance = 0; distance <= kChunk; ++distance)
      decays[distance] = decay_over(distance, p_.slope(h));

    uint64_t known_starts = 0;
    for (int64_t first = 0; first < p_.length; first += kChunk) {
      Chunk chunk = {p_, decays, static_cast<int>(std::min<int64_t>(kChunk, p_.length - first)), 0};
      for (int i = 0; p_.documents && i < chunk.rows; ++i)
        chunk.starts |= static_cast<uint64_t>(p_.starts_document(b, first + i)) << i;
      for (int i = 0; i < chunk.rows && (first == 0 || chunk.starts != known_starts); ++i) {
        for (int j = 0; j <= i; ++j) pairs_[i][j] = chunk.pair(i, j);
      }
      known_starts = chunk.starts;

      if (p_.k.rows > 0) {
        load(k_, p_.k, first, chunk.rows, 0, depth_);
        load(v_, p_.v, first, chunk.rows, first_column_, columns_);
      }
      if (p_.q.rows > 0) answer(chunk, first);
      if (first + chunk.rows < p_.length || p_.last_state) advance(chunk);
    }
    if (p_.last_state) store(p_.last_state, p_.by_distance ? far_state_ : state_, 0, depth_);
  }

 private:
  // Inlined into every use, for three vector widths, these two would take long to compile.
  [[gnu::noinline]] void load(Tile& tile, const Operand& x, int64_t first, int rows, int first_column,
                              int columns) const {
    int64_t offset = x.offset(b_, h_ / x.group, first, first_column);
    for (int i = 0; i < rows; ++i, offset += x.stride[2]) {
      float* row = tile[i];
      if (x.dtype == DType::f32 && x.stride[3] == 1) {
        std::copy_n(x.at<float>(offset), columns, row);
      } else {
        for (int c = 0; c < columns; ++c) row[c] = x.load(offset + c * x.stride[3]);
      }
    }
  }

  [[gnu::noinline]] void store(const Operand& x, Tile& tile, int64_t first, int rows) const {
    int64_t offset = x.offset(b_, h_, first, first_column_);
    for (int i = 0; i < rows; ++i, offset += x.stride[2]) {
      if (x.dtype == DType::f32 && x.stride[3] == 1) {
        std::copy_n(tile[i], columns_, x.at<float>(offset));
      } else {
        for (int c = 0; c < columns_; ++c) x.store(offset + c * x.stride[3], tile[i][c]);
      }
    }
  }

  // out = a · b, or out += a · b, for `rows` rows of a.
  static void matmul(Tile& out, Tile& a, Tile& b, int rows, int depth, bool accumulate) {
    multiply({out[0], out.width, a[0], a.width, 1, b[0], b.width, rows, out.width, depth, accumulate});
  }

  template <class Factor>
  static void scale_rows(Tile& x, int rows, const Factor& factor_of) {
    for (int i = 0; i < rows; ++i) {
      const auto factor = static_cast<float>(factor_of(i));
      for (float& value : std::span(x[i], x.width)) value *= factor;
    }
  }

  static void add(Tile& sum, const Tile& x, float factor) {
    for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += factor * x.values[i];
  }

  void answer(const Chunk& chunk, int64_t first) {
    const int rows = chunk.rows;
    load(q_, p_.q, first, rows, 0, depth_);
    matmul(out_, q_, state_, rows, first > 0 || p_.first_state ? depth_ : 0, false);
    if (p_.by_distance) {
      scale_rows(out_, rows, [&](int i) { return chunk.read_distance(i); });
      matmul(out_, q_, far_state_, rows, depth_, true);
    }
    scale_rows(out_, rows, [&](int i) { return chunk.read(i); });
    if (p_.k.rows > 0) {
      for (int d = 0; d < depth_; ++d) {
        for (int j = 0; j < rows; ++j) k_columns_[d][j] = k_[j][d];
      }
      matmul(scores_, q_, k_columns_, rows, depth_, false);
      // Not a plain product: columns past the last key hold what another chunk, or head, left there.
      for (int i = 0; i < rows * kChunk; ++i) {
        const float weight = pairs_.values[i];
        scores_.values[i] = weight == 0 ? 0 : weight * scores_.values[i];
      }
      matmul(out_, scores_, v_, rows, rows, true);
    }
    if (p_.addend) {
      load(spare_, p_.addend, first, rows, first_column_, columns_);
      add(out_, spare_, 1);
    }
    store(p_.out, out_, first, rows);
  }

  void advance(const Chunk& chunk) {
    const float loss = chunk.loss(p_.slope(h_));
    const auto write = [&](Tile& state) {
      for (float& value : state.values) value -= loss * value;
      if (p_.k.rows == 0) return;
      multiply({state[0], state.width, k_[0], 1, k_.width, v_[0], v_.width, depth_, state.width, chunk.rows,
                true});
    };
    if (p_.by_distance) add(far_state_, state_, static_cast<float>(chunk.rows));
    scale_rows(v_, chunk.rows, [&](int j) { return chunk.write(j); });
    write(state_);
    if (!p_.by_distance) return;
    scale_rows(v_, chunk.rows, [&](int j) { return chunk.write_distance(j); });
    write(far_state_);
  }

  const ScanProblem& p_;
  int depth_;
  Tile q_, k_, k_columns_, v_, out_, spare_;
  Tile state_, far_state_;  // the second has each term times its distance
  Tile scores_{kChunk, kChunk}, pairs_{kChunk, kChunk};
  int64_t b_ = 0, h_ = 0;
  int first_column_ = 0, columns_ = 0;
};

void scan_on_threads(const ScanProblem& p) {
  const int64_t sequences = p.batch * p.heads;
  if (sequences == 0) return;
  // Where heads are fewer than threads, the threads share a head's columns, and each repeats its scores.
  const int64_t wanted_parts = p.length > kChunk ? ceil_div(thread_count(), sequences) : 1;
  const int width = p.v.columns;
  const auto columns =
      static_cast<int>(std::min<int64_t>(width, round_up(ceil_div(width, wanted_parts), 32)));
  const int64_t parts = ceil_div(width, columns);
  parallel_for(sequences * parts, rows_per_task(p.length * columns), [&](int64_t begin, int64_t end) {
    Scanner scanner(p, columns);
    const auto run = [&](int64_t from, int64_t to) {
      for (int64_t task = from; task < to; ++task) {
        const int first = static_cast<int>(task % parts) * columns;
        scanner.run(task / parts / p.heads, task / parts % p.heads, first, std::min(columns, width - first));
      }
    };
    run_vectorized(run, begin, end);
  });
}

}  // namespace

ScanProblem::ScanProblem(const Scan& scan)
    : slopes(scan.slopes),
      documents(scan.documents),
      batch(scan.out.size(0)),
      heads(scan.out.size(1)),
      length(std::max(scan.q.size(2), scan.k.size(2))),
      lag(scan.reverse ? 0 : 1),
      scale(scan.scale),
      read_scale(scan.reverse ? 1 : scale),
      write_scale(scan.reverse ? scale : 1),
      diagonal(scan.diagonal),
      by_distance(scan.by_distance) {
  const auto operand = [&](const Tensor& x) {
    if (!x || heads == 0) return Operand{};
    return Operand{Strided(x), static_cast<int16_t>(x.size(3)), static_cast<int>(heads / x.size(1)),
                   x.size(2)};
  };
  out = operand(scan.out), addend = operand(scan.addend);
  q = operand(scan.q), k = operand(scan.k), v = operand(scan.v);
  first_state = operand(scan.first_state), last_state = operand(scan.last_state);
  if (!scan.reverse) return;
  for (Operand* x : {&out, &addend, &q, &k, &v}) flip(*x, 2, x->rows);
  flip(documents, 3, length);
}

// LightningCall::check() has covered the rest.
Device Scans::check() const {
  for (const Scan& scan : all) {
    require(scan.q.size(3) <= Scan::kLargestDepth, "scan: q may be at most ", Scan::kLargestDepth,
            " wide, got ", scan.q);
  }
  return all.front().out.device();
}

Cost Scans::cost() const {
  Cost cost;
  for (const Scan& scan : all) {
    cost.flops += 2 * matmul_flops(scan.out, scan.q.size(3));
    cost.bytes += traffic({scan.out, scan.q, scan.k, scan.v});
  }
  return cost;
}

void Scans::cpu() const {
  for (const Scan& scan : all) scan_on_threads(ScanProblem(scan));
}

}  // namespace heed::lightning
