// Softmax attention and its gradients by the quadratic formula, in double precision.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

namespace heed::reference {

// Four axes in row-major order. An axis of size 1 broadcasts, and no values stand for an absent argument.
struct Array {
  std::array<int64_t, 4> shape = {};
  std::vector<double> values;

  explicit operator bool() const { return !values.empty(); }
  int64_t index(int64_t a, int64_t b, int64_t c, int64_t d) const {
    const auto on = [&](int axis, int64_t i) { return shape[axis] == 1 ? 0 : i; };
    return ((on(0, a) * shape[1] + on(1, b)) * shape[2] + on(2, c)) * shape[3] + on(3, d);
  }
  double operator()(int64_t a, int64_t b, int64_t c, int64_t d) const { return values[index(a, b, c, d)]; }
  double& operator()(int64_t a, int64_t b, int64_t c, int64_t d) { return values[index(a, b, c, d)]; }
  Array zeros() const { return {shape, std::vector<double>(values.size())}; }
};

// Arguments of fewer than four axes have leading axes of size 1.
struct Attention {
  Array q, k, v, bias, table, slopes, mask, key_lengths, documents, dropout_factors, d_out, d_lse;
  bool causal = false;
  int64_t left = -1, right = -1;
  double scale = 1;
  double softcap = 0;
  Array sinks, memory_keys, memory_values, memory_factors;

  struct Result {
    Array out, lse, dq, dk, dv, d_bias, d_table;
    Array d_bias_terms, d_table_terms;  // the sums of the terms' magnitudes
    Array d_sinks, d_memory_keys, d_memory_values, d_sink_terms;
  };

  bool sees(int64_t b, int64_t h, int64_t i, int64_t j) const {
    const int64_t t = i + k.shape[2] - q.shape[2];
    if ((causal && j > t) || (left >= 0 && t - j > left) || (right >= 0 && j - t > right)) return false;
    if (mask && mask(b, h, i, j) == 0) return false;
    if (key_lengths && static_cast<double>(j) >= key_lengths(0, 0, 0, b)) return false;
    return !documents || documents(0, 0, b, i) == documents(0, 0, b, j);
  }

  // `round` is applied to every intermediate tensor, which gives the same formula in a narrower dtype.
  Result run(double (*round)(double) = [](double x) { return x; }) const {
    const auto [batch, heads, queries, dim] = q.shape;
    const Array lse = {{1, batch, heads, queries}, std::vector<double>(batch * heads * queries)};
    Result r = {d_out.zeros(), lse,           q.zeros(),           k.zeros(),
                v.zeros(),     bias.zeros(),  table.zeros(),       bias.zeros(),
                table.zeros(), sinks.zeros(), memory_keys.zeros(), memory_values.zeros(),
                sinks.zeros()};
    for (int64_t row = 0; row < batch * heads * queries; ++row) {
      add_row(r, row / queries / heads, row / queries % heads, row % queries, round);
    }
    for (Array* x : {&r.out, &r.dq, &r.dk, &r.dv, &r.d_bias, &r.d_table, &r.d_sinks, &r.d_memory_keys,
                     &r.d_memory_values}) {
      std::ranges::transform(x->values, x->values.begin(), round);
    }
    return r;
  }

 private:
  // Where a key, its value and their gradients lie, and what dropout multiplies its weight by.
  struct Key {
    const Array &k, &v;
    Array &dk, &dv;
    int64_t k_row, v_row;
    double factor;
  };

  static double dot(const Array& x, int64_t x_row, const Array& y, int64_t y_row) {
    double sum = 0;
    for (int64_t d = 0; d < x.shape[3]; ++d) sum += x.values[x_row + d] * y.values[y_row + d];
    return sum;
  }

  static void add(Array& x, int64_t x_row, double factor, const Array& y, int64_t y_row) {
    for (int64_t d = 0; d < x.shape[3]; ++d) x.values[x_row + d] += factor * y.values[y_row + d];
  }

  void add_row(Result& r, int64_t b, int64_t h, int64_t i, double (*round)(double)) const {
    const int64_t keys = k.shape[2];
    const int64_t g = h / (q.shape[1] / k.shape[1]);
    const int64_t t = i + keys - q.shape[2];
    const int64_t radius = table.shape[3] / 2;
    const auto entry = [&](int64_t j) {
      return table.index(0, 0, h, std::clamp(j - t, -radius, radius) + radius);
    };
    const int64_t q_row = q.index(b, h, i, 0);
    const int64_t out_row = d_out.index(b, h, i, 0);
    // The memory's keys follow the tokens'.
    const int64_t all_keys = keys + (memory_keys ? memory_keys.shape[2] : 0);
    const auto key_at = [&](int64_t j) -> Key {
      if (j < keys)
        return {k,
                v,
                r.dk,
                r.dv,
                k.index(b, g, j, 0),
                v.index(b, g, j, 0),
                dropout_factors ? dropout_factors(b, h, i, j) : 1};
      const int64_t e = j - keys;
      return {memory_keys,
              memory_values,
              r.d_memory_keys,
              r.d_memory_values,
              memory_keys.index(0, g, e, 0),
              memory_values.index(0, g, e, 0),
              memory_factors ? memory_factors(b, h, i, e) : 1};
    };

    std::vector<double> weights(all_keys, -HUGE_VAL), cap_slopes(all_keys, 1);
    const double sink = sinks ? sinks(0, 0, 0, h) : -HUGE_VAL;
    double largest = sink;
    for (int64_t j = 0; j < all_keys; ++j) {
      if (j < keys && !sees(b, h, i, j)) continue;
      const Key key = key_at(j);
      double score = round(scale * dot(q, q_row, key.k, key.k_row));
      if (softcap != 0) {
        const double tanh = round(std::tanh(score / softcap));
        score = round(softcap * tanh);
        cap_slopes[j] = 1 - tanh * tanh;
      }
      if (j < keys && bias) score += bias(b, h, i, j);
      if (j < keys && table) score += table.values[entry(j)];
      if (j < keys && slopes) score -= slopes(0, 0, 0, h) * static_cast<double>(std::abs(j - t));
      weights[j] = round(score);
      largest = std::max(largest, weights[j]);
    }
    r.lse(0, b, h, i) = largest;
    if (largest == -HUGE_VAL) return;
    double total = std::exp(sink - largest);
    for (double& weight : weights) total += weight = std::exp(weight - largest);
    r.lse(0, b, h, i) += std::log(total);

    std::vector<double> d_weights(all_keys);
    double mean = d_lse ? -d_lse(0, b, h, i) : 0;
    for (int64_t j = 0; j < all_keys; ++j) {
      weights[j] = round(weights[j] / total);
      if (weights[j] == 0) continue;
      const Key key = key_at(j);
      add(r.out, out_row, round(weights[j] * key.factor), key.v, key.v_row);
      add(key.dv, key.v_row, round(weights[j] * key.factor), d_out, out_row);
      d_weights[j] = round(round(dot(d_out, out_row, key.v, key.v_row)) * key.factor);
      mean += weights[j] * d_weights[j];
    }
    if (sinks) {
      const double d_sink = round(-round(std::exp(sink - largest) / total) * mean);
      r.d_sinks(0, 0, 0, h) += d_sink;
      r.d_sink_terms(0, 0, 0, h) += std::abs(d_sink);
    }
    for (int64_t j = 0; j < all_keys; ++j) {
      if (weights[j] == 0) continue;
      const Key key = key_at(j);
      const double d_score = round(weights[j] * (d_weights[j] - mean));
      const double magnitude = weights[j] * (std::abs(d_weights[j]) + std::abs(mean));
      const double d_dot = scale * round(d_score * cap_slopes[j]);
      add(r.dq, q_row, d_dot, key.k, key.k_row);
      add(key.dk, key.k_row, d_dot, q, q_row);
      if (j >= keys) continue;
      if (bias) r.d_bias(b, h, i, j) += d_score;
      if (bias) r.d_bias_terms(b, h, i, j) += magnitude;
      if (table) r.d_table.values[entry(j)] += d_score;
      if (table) r.d_table_terms.values[entry(j)] += magnitude;
    }
  }
};

}  // namespace heed::reference
