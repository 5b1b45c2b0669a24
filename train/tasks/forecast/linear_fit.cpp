#include "train/tasks/forecast/forecast.h"

#include <cmath>
#include <functional>

#include "core/allocator.h"
#include "core/log.h"
#include "core/random.h"
#include "kernels/matmul.h"
#include "layers/ops/fused.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

// A row for each of some pairs of a window and a target.
struct Chunk {
  Var past, future, known;
};

// Visits every pair, or a fixed sample of them where they would take more than `work` multiplications.
void for_each_chunk(const ForecastWindows& windows, int64_t rows, int64_t work,
                    const std::function<void(const Chunk&)>& visit) {
  constexpr int64_t kChunk = 1024, kMost = 1 << 18;
  const ForecastShape shape = windows.series().schema().shape();
  const int64_t pairs = windows.size() * shape.targets;
  const int64_t taken =
      std::min(pairs, std::clamp(work / (rows * (rows + shape.horizon)), 8 * kChunk, kMost));
  for (int64_t first = 0; first < taken; first += kChunk) {
    const int64_t count = std::min(kChunk, taken - first);
    const auto matrix = [&](int64_t width) { return Tensor::empty({count, width}, DType::f32, Device::cpu); };
    const Chunk chunk = {matrix(rows), matrix(shape.horizon), matrix(shape.horizon)};
    const auto row = [](const Var& x, int64_t i) {
      return std::span(x.value.data<float>() + i * x.size(1), x.size(1));
    };
    for (int64_t i = 0; i < count; ++i) {
      const int64_t pair =
          taken == pairs ? first + i
                         : static_cast<int64_t>(
                               philox(0, 0, random_site("linear path"), first + i).double_word(0) % pairs);
      windows.series().read_centred(pair % shape.targets, windows.window(pair / shape.targets),
                                    row(chunk.past, i), row(chunk.future, i), row(chunk.known, i));
    }
    visit(chunk);
  }
}

// total += aᵀ · b
void add_matmul(std::vector<double>& total, const Var& a, const Var& b) {
  const Tensor product = matmul(transpose(a, 0, 1), b).value;
  const float* part = product.data<float>();
  for (double& element : total) element += *part++;
}

double total_of(const Var& x) { return *sum(x).value.data<float>(); }

// The normal equations. A missing value cannot just be left out of them, as each step of the horizon would
// then have a matrix of its own. So the last fit's forecast stands in for it, and repeating that converges to
// the fit of the known values alone.
struct Equations {
  std::vector<double> gram, moments;
  double missing_share = 0;

  Equations(const ForecastWindows& train, int64_t rows, const Tensor& last_fit)
      : gram(rows * rows), moments(train.series().schema().horizon * rows) {
    double values = 0, known = 0;
    for_each_chunk(train, rows, 40'000'000'000, [&](const Chunk& chunk) {
      add_matmul(gram, chunk.past, chunk.past);
      add_matmul(
          moments,
          last_fit ? chunk.future + linear(chunk.past, last_fit, {}) * (chunk.known * -1 + 1) : chunk.future,
          chunk.past);
      values += static_cast<double>(chunk.known.value.count());
      known += total_of(chunk.known);
    });
    missing_share = 1 - known / values;
  }

  // The penalty is relative to the mean of the diagonal. Without a solution, as for constant data, the
  // weights are 0.
  Tensor solve(int64_t rows, double penalty) const {
    std::vector<double> matrix = gram, solution = moments;
    double trace = 0;
    for (int64_t i = 0; i < rows; ++i) trace += gram[i * rows + i];
    for (int64_t i = 0; i < rows; ++i) matrix[i * rows + i] += penalty * trace / static_cast<double>(rows);
    if (!solve_in_place(std::move(matrix), rows, solution)) solution.assign(solution.size(), 0);
    return Tensor::from(std::vector<float>(solution.begin(), solution.end()), {-1, rows});
  }
};

// Absolute or squared, as the model's loss is.
double error_on(const ForecastWindows& windows, const Tensor& weight) {
  double total = 0;
  for_each_chunk(windows, weight.size(1), 4'000'000'000, [&](const Chunk& chunk) {
    const Var error = linear(chunk.past, weight, {}) * chunk.known - chunk.future;
    total += total_of(windows.series().schema().is_encoder ? abs(error) : error * error);
  });
  return total;
}

}  // namespace

LinearFit fit_linear_path(const ForecastWindows& train, const ForecastWindows* validation, int64_t rows,
                          std::optional<double> given_penalty) {
  constexpr int kMostRounds = 8;
  Pool own;  // The caller's would keep these blocks for the whole run.
  const AllocatorScope scope(own);
  Tensor best;
  double penalty = given_penalty.value_or(0.01);
  for (int round = 1;; ++round) {
    const Equations equations(train, rows, best);
    if (validation != nullptr && !given_penalty) {
      double least = INFINITY;
      for (const double tried : {1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0}) {
        const double error = error_on(*validation, equations.solve(rows, tried));
        if (error < least) std::tie(least, penalty) = std::pair(error, tried);
      }
    }
    best = equations.solve(rows, penalty);
    if (std::pow(equations.missing_share, round) < 1e-3 || round == kMostRounds) break;
  }
  note(message("Fitted the linear path by least squares, with a penalty of ", penalty,
               validation == nullptr && !given_penalty
                   ? ". No validation rows chose it; model.linear_penalty takes an earlier run's"
                   : ""));
  return {best.to_vector<float>(), penalty};
}

}  // namespace heed
