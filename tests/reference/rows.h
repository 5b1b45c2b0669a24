// Naive double-precision definitions of the kernels that work row by row. They share no code with them.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

namespace heed::reference {

using Row = std::vector<double>;

inline double dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

inline Row row_of(const Row& matrix, int64_t row, int64_t width) {
  return {matrix.begin() + row * width, matrix.begin() + (row + 1) * width};
}

inline void append(Row& matrix, const Row& row) { matrix.insert(matrix.end(), row.begin(), row.end()); }

inline Row softmax(Row x) {
  const double largest = *std::max_element(x.begin(), x.end());
  double total = 0;
  for (double& value : x) total += value = std::isinf(largest) ? 0 : std::exp(value - largest);
  for (double& value : x) value = total == 0 ? 0 : value / total;
  return x;
}

inline Row normalized(Row x, bool centered) {
  const auto width = static_cast<double>(x.size());
  const double mean = centered ? std::accumulate(x.begin(), x.end(), 0.0) / width : 0;
  for (double& value : x) value -= mean;
  const double deviation = std::sqrt(dot(x, x) / width + 1e-5);
  for (double& value : x) value /= deviation;
  return x;
}

// The gradient of dot(normalized(x), dy), by the chain rule through the deviation and then the mean.
inline Row normalized_gradient(Row x, Row dy, bool centered) {
  const auto width = static_cast<double>(x.size());
  const double mean = centered ? std::accumulate(x.begin(), x.end(), 0.0) / width : 0;
  for (double& value : x) value -= mean;
  const double variance = dot(x, x) / width + 1e-5;
  const double d_variance = -0.5 * dot(x, dy) * std::pow(variance, -1.5);
  for (size_t i = 0; i < x.size(); ++i) dy[i] = dy[i] / std::sqrt(variance) + d_variance * 2 * x[i] / width;
  const double d_mean = centered ? std::accumulate(dy.begin(), dy.end(), 0.0) / width : 0;
  for (double& value : dy) value -= d_mean;
  return dy;
}

inline double gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}
inline double silu(double x) { return x / (1 + std::exp(-x)); }
inline double relu(double x) { return std::max(x, 0.0); }
inline double relu2(double x) { return relu(x) * relu(x); }

// RoPE with a base of 10,000. The last element of an odd size stays.
inline Row rotated(const Row& x, int64_t position) {
  Row out = x;
  for (size_t i = 0, half = x.size() / 2; i < half; ++i) {
    const double angle =
        static_cast<double>(position) / std::pow(1e4, static_cast<double>(i) / static_cast<double>(half));
    out[i] = x[i] * std::cos(angle) - x[i + half] * std::sin(angle);
    out[i + half] = x[i + half] * std::cos(angle) + x[i] * std::sin(angle);
  }
  return out;
}

inline double derivative(double (*function)(double), double x) {
  return (function(x + 1e-8) - function(x - 1e-8)) / 2e-8;
}

}  // namespace heed::reference
