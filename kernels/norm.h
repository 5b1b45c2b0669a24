// The step between two sublayers, in one pass over memory:
//   sum = residual + dropout(branch),  out = norm(sum) × weight + bias
#pragma once

#include "kernels/dropout.h"
#include "kernels/launch.h"

namespace heed {

// layer subtracts each row's mean first; rms does not.
enum class NormKind : uint8_t { layer, rms };

inline constexpr int64_t kMaxNormWidth = 32768;

struct AddNorm {
  Tensor sum;  // may be `branch` itself
  Tensor out;
  Tensor statistics;  // fp32 [rows, 2]: the mean, and 1 / deviation
  Tensor residual;    // optional
  Tensor branch;
  Tensor weight;
  Tensor bias;  // optional
  NormKind kind;
  Dropout dropout;
  float epsilon = 1e-5F;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({sum, out, residual, branch})}; }
};

struct AddNormBackward {
  Tensor d_residual;
  Tensor d_branch;  // with dropout only: without it, it would equal d_residual
  Tensor d_weight;  // optional fp32; added to
  Tensor d_bias;    // likewise
  Tensor d_sum;     // optional
  Tensor d_out;
  Tensor sum, statistics, weight;
  NormKind kind;
  Dropout dropout;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({d_residual, d_branch, d_sum, d_out, sum})}; }

 private:
  void add_parameter_gradients(const Tensor& partial) const;  // [2, parts, width]: the weight's, the bias's
};

}  // namespace heed
