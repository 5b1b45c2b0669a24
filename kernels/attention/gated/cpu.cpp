// The formulas of problem.h on the CPU. A thread takes one head at a time.
#include <numeric>
#include <vector>

#include "kernels/attention/cpu_tile.h"
#include "kernels/attention/gated/problem.h"
#include "kernels/cpu.h"

namespace heed::gated {
namespace {

// Its rows are padded with zeros for TileMatmul.
struct Matrix {
  int rows = 0, columns = 0;
  int64_t stride = round_up(columns, TileMatmul::kColumnMultiple);
  std::vector<float> values = std::vector<float>(rows * stride);

  float* operator[](int i) { return values.data() + i * stride; }
  const float* operator[](int i) const { return values.data() + i * stride; }

  // Adds a · b, or aᵀ · b.
  void add_product(const Matrix& a, const Matrix& b, bool transposes = false) {
    multiply({values.data(), stride, a[0], transposes ? 1 : a.stride, transposes ? a.stride : 1, b[0],
              b.stride, rows, static_cast<int>(stride), b.rows, true});
  }

  void add(const Matrix& x, float factor) {
    for (size_t i = 0; i < values.size(); ++i) values[i] += factor * x.values[i];
  }

  float row_dot(const Matrix& x, int i) const {
    const float *a = (*this)[i], *b = x[i];
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int c = 0; c < columns; ++c) sum += a[c] * b[c];
    return sum;
  }
};

Matrix operator*(const Matrix& a, const Matrix& b) {
  Matrix product = {a.rows, b.columns};
  product.add_product(a, b);
  return product;
}

Matrix transposed(const Matrix& x) {
  Matrix result = {x.columns, x.rows};
  for (int i = 0; i < result.rows; ++i) {
    for (int j = 0; j < result.columns; ++j) result[i][j] = x[j][i];
  }
  return result;
}

// Zeros if x is left out.
Matrix load(const Strided& x, int64_t offset, int rows, int columns) {
  Matrix result = {rows, columns};
  for (int i = 0; i < rows && x; ++i, offset += x.stride[2]) {
    if (x.dtype == DType::f32 && x.stride[3] == 1) {
      std::copy_n(x.at<float>(offset), columns, result[i]);
    } else {
      for (int c = 0; c < columns; ++c) result[i][c] = x.load(offset + c * x.stride[3]);
    }
  }
  return result;
}

void store(const Strided& x, int64_t offset, const Matrix& from) {
  for (int i = 0; i < from.rows && x; ++i, offset += x.stride[2]) {
    if (x.dtype == DType::f32 && x.stride[3] == 1) {
      std::copy_n(from[i], from.columns, x.at<float>(offset));
    } else {
      for (int c = 0; c < from.columns; ++c) x.store(offset + c * x.stride[3], from[i][c]);
    }
  }
}

// A larger chunk passes over a large state less often.
int chunk_size(const Problem& p) { return p.depth > 64 ? 64 : 32; }

class Chunk {
 public:
  Chunk(const Problem& p, int64_t b, int64_t h, int first)
      : p_(p),
        b_(b),
        h_(h),
        first_(first),
        rows_(std::min(chunk_size(p), p.length - first)),
        factors_(rows_) {
    p.find_factors(factors_.data(), b, h, first, rows_);
    for (int i = 0; i < rows_; ++i) {
      for (int j = 0; j <= i; ++j) decays_[i][j] = factors_[i].decay_since(factors_[j]);
    }
    const Matrix keys = transposed(k_);
    weights_ = decayed(q_ * keys, p.scale, true);
    if (!p.beta) return;
    overlaps_ = decayed(k_ * keys, 1, false);
    inverse_ = {rows_, rows_};
    for (int i = 0; i < rows_; ++i) {
      inverse_[i][i] = 1;
      for (int j = 0; j < i; ++j) {
        const float factor = factors_[i].beta * overlaps_[i][j];
        for (int c = 0; c <= j; ++c) inverse_[i][c] -= factor * inverse_[j][c];
      }
    }
  }

  // U
  Matrix written(const Matrix& state) const {
    if (!p_.beta) return v_;
    Matrix missing = times(k_ * state, &Factors::read, -1);
    missing.add(v_, 1);
    return inverse_ * times(missing, &Factors::beta);
  }

  void answer(const Tokens& out, const Matrix& state, const Matrix& u) const {
    Matrix sums = times(q_ * state, &Factors::read, p_.scale);
    sums.add_product(weights_, u);
    put(out, sums);
  }

  void advance(Matrix& state, const Matrix& u) const {
    state.add(state, -factors_.back().loss());
    state.add_product(k_, times(u, &Factors::write), true);
  }

  // Writes the chunk's gradients, and takes `d_state` from the chunk's end to its start.
  void differentiate(const Gradients& g, const Matrix& state, Matrix& d_state) const {
    const Matrix u = written(state), d_out = get(g.d_out), u_columns = transposed(u);
    const Matrix state_columns = transposed(state);
    Matrix du = times(k_ * d_state, &Factors::write);
    du.add_product(weights_, d_out, true);
    Matrix dq = times(d_out * state_columns, &Factors::read, p_.scale);
    Matrix dk = times(u * transposed(d_state), &Factors::write);

    // A term adds to `ends` at its last token, and takes away at the one before its first.
    std::vector<float> ends(rows_);
    for (int d = 0; d < state.rows; ++d) ends.back() += factors_.back().read * state.row_dot(d_state, d);
    for (int i = 0; i < rows_; ++i) {
      const float to_next_state = dk.row_dot(k_, i);
      ends[i] += dq.row_dot(q_, i) - to_next_state;
      ends.back() += to_next_state;
    }
    const auto add_pairs = [&](const Matrix& d_pairs, const Matrix& pairs) {
      for (int i = 0; i < rows_; ++i) {
        for (int j = 0; j < i; ++j) {
          const float term = d_pairs[i][j] * pairs[i][j];
          ends[i] += term, ends[j] -= term;
        }
      }
    };

    const Matrix d_weights = d_out * u_columns, d_scores = decayed(d_weights, p_.scale, true);
    add_pairs(d_weights, weights_);
    dq.add_product(d_scores, k_);
    dk.add_product(d_scores, q_, true);
    d_state.add(d_state, -factors_.back().loss());
    d_state.add_product(q_, times(d_out, &Factors::read, p_.scale), true);

    if (p_.beta) {  // Each key also reads, and what it finds is taken from its value.
      du = transposed(inverse_) * du;
      const Matrix d_reader = times(du * state_columns, &Factors::read, -1), d_found = du * u_columns;
      for (int i = 0; i < rows_; ++i) {
        const float from_state = d_reader.row_dot(k_, i);
        ends[i] += factors_[i].beta * from_state;
        if (g.d_beta)
          g.d_beta.store(row(g.d_beta, i), du.row_dot(v_, i) + from_state - d_found.row_dot(overlaps_, i));
      }
      const Matrix d_overlaps = times(d_found, &Factors::beta, -1), d_dots = decayed(d_overlaps, 1, false);
      add_pairs(d_overlaps, overlaps_);
      dk.add(times(d_reader, &Factors::beta), 1);
      dk.add_product(d_dots, k_);
      dk.add_product(d_dots, k_, true);
      du = times(du, &Factors::beta);
      d_state.add_product(k_, times(du, &Factors::read, -1), true);
    }

    put(g.dq, dq), put(g.dk, dk), put(g.dv, du);
    std::partial_sum(ends.rbegin(), ends.rend(), ends.rbegin());
    for (int i = 0; i < rows_; ++i) g.store_decay(p_, b_, h_, first_ + i, ends[i]);
  }

 private:
  int64_t row(const Tokens& x, int i) const { return x.row(b_, h_, first_ + i); }
  Matrix get(const Tokens& x) const { return load(x, row(x, 0), rows_, x.columns); }
  void put(const Tokens& x, const Matrix& from) const { store(x, row(x, 0), from); }

  // Each row times a factor of its token.
  Matrix times(Matrix x, float Factors::*factor, float scale = 1) const {
    for (int i = 0; i < rows_; ++i) {
      const float by = scale * factors_[i].*factor;
      for (float& value : std::span(x[i], x.columns)) value *= by;
    }
    return x;
  }

  // scale · (x ∘ Γ)
  Matrix decayed(const Matrix& x, float scale, bool with_diagonal) const {
    Matrix result = {rows_, rows_};
    for (int i = 0; i < rows_; ++i) {
      for (int j = 0; j < (with_diagonal ? i + 1 : i); ++j) result[i][j] = scale * x[i][j] * decays_[i][j];
    }
    return result;
  }

  const Problem& p_;
  int64_t b_, h_;
  int first_, rows_;
  std::vector<Factors> factors_;
  Matrix q_ = get(p_.q), k_ = get(p_.k), v_ = get(p_.v);
  Matrix decays_ = {rows_, rows_}, weights_, overlaps_, inverse_;  // Γ, P, A and Z
};

// Calls body(b, h, the head's initial state).
template <class Body>
void for_each_head(const Problem& p, const Tensor& initial_state, const Body& body) {
  const Strided given(initial_state);
  parallel_for(p.batch * p.heads, rows_per_task(int64_t{p.length} * p.width),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   const int64_t b = i / p.heads, h = i % p.heads;
                   body(b, h, load(given, given.offset(b, h, 0), p.depth, p.width));
                 }
               });
}

}  // namespace

void forward_on_cpu(const GatedForward& forward) {
  const Problem p(forward.call);
  const Tokens out(forward.out, p.heads, forward.call.reverse);
  const Strided last(forward.state);
  for_each_head(p, forward.call.initial_state, [&](int64_t b, int64_t h, Matrix state) {
    for (int first = 0; first < p.length; first += chunk_size(p)) {
      const Chunk chunk(p, b, h, first);
      const Matrix u = chunk.written(state);
      chunk.answer(out, state, u);
      chunk.advance(state, u);
    }
    store(last, last.offset(b, h, 0), state);
  });
}

void backward_on_cpu(const GatedBackward& backward) {
  const Problem p(backward.call);
  const Gradients g(backward);
  const Strided arrived(backward.d_state), d_initial_state(backward.d_initial_state);
  for_each_head(p, backward.call.initial_state, [&](int64_t b, int64_t h, Matrix state) {
    const int size = chunk_size(p);
    std::vector<Matrix> states = {state};
    for (int first = 0; first + size < p.length; first += size) {
      const Chunk chunk(p, b, h, first);
      chunk.advance(state, chunk.written(state));
      states.push_back(state);
    }
    Matrix d_state = load(arrived, arrived.offset(b, h, 0), p.depth, p.width);
    for (auto n = static_cast<int>(ceil_div(p.length, size)); n-- > 0;)
      Chunk(p, b, h, n * size).differentiate(g, states[n], d_state);
    store(d_initial_state, d_initial_state.offset(b, h, 0), d_state);
  });
}

}  // namespace heed::gated
