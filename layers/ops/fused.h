// The ops of a transformer's hot path. Each does what several general ops would, in fewer passes over memory.
#pragma once

#include <functional>
#include <vector>

#include "core/tape.h"
#include "kernels/activation.h"
#include "kernels/norm.h"
#include "layers/ops/low_rank.h"

namespace heed {

// The rows of x, as a view if its strides allow that.
Tensor as_matrix(const Tensor& x);

struct LinearLayer {
  Var weight;      // [outputs, inputs]
  Var bias;        // optional
  LowRank change;  // optional; it is added to a copy of the weight, which backward keeps
};

// x · weightᵀ + bias.
Var linear(const Var& x, const LinearLayer& layer);
inline Var linear(const Var& x, const Var& weight, const Var& bias) { return linear(x, {weight, bias}); }

// Two such layers with the activation between them, whose gradient can then join the second one's matmul.
// With `only_for_backward`, as in recomputing, that matmul is left out and the result is unwritten.
Var mlp(const Var& x, const LinearLayer& up, ActivationKind activation, const LinearLayer& down,
        bool only_for_backward = false);
inline Var mlp(const Var& x, const Var& up_weight, const Var& up_bias, ActivationKind activation,
               const Var& down_weight, const Var& down_bias) {
  return mlp(x, {up_weight, up_bias}, activation, {down_weight, down_bias});
}

// A linear layer whose three matmuls take 8-bit operands: E4M3 inputs and weights, E5M2 gradients.
struct Fp8Layer {
  Var weight;  // [outputs, inputs], both multiples of kFp8Multiple
  Var bias;    // optional
  // Each is fp32 [3], for the input, the weight and the output's gradient, and is as Quantize takes it.
  Tensor expected_amax, amax;
  bool measures_first = false;  // nothing is expected yet, so each matrix is read once more, for its amax
};

Var fp8_linear(const Var& x, const Fp8Layer& layer);

// down(activation(up(x))). The activation's result and its input's gradient exist only in 8 bits.
Var fp8_mlp(const Var& x, const Fp8Layer& up, ActivationKind activation, const Fp8Layer& down,
            bool only_for_backward = false);

struct Normalized {
  Var sum;  // residual + dropout(branch)
  Var out;  // its norm
};

// The residual and the bias are optional.
Normalized add_norm(const Var& residual, const Var& branch, const Var& weight, const Var& bias, NormKind kind,
                    const Dropout& dropout = {}, float epsilon = 1e-5F);

// cross_entropy(linear(x, weight), targets), with the logits of only `chunk_rows` rows at a time.
// By default those take at most 1.25 GiB on a GPU and 64 MiB on the CPU, unless keeping all of them saves
// memory. A `cap` above 0 first turns each logit into cap · tanh(logit / cap). `row_losses`, fp32 [rows],
// gets the terms of the sum.
Var linear_cross_entropy(const Var& x, const Var& weight, const Tensor& targets, int64_t chunk_rows = 0,
                         float cap = 0, const Tensor& row_losses = {});

// fp32, like `targets`: 1 where the target is not negative, and else 0.
Tensor are_scored(const Tensor& targets);

// fp32, like `targets`: 1 where no other logit of linear(x, weight) is as high as the target's, and else 0.
Tensor right_answers(const Tensor& x, const Tensor& weight, const Tensor& targets);

// RoPE, as kernels/rotary.h defines it.
Var rotate(const Var& x, const Tensor& sinusoids, int64_t rotated_heads);

// Runs `body` without keeping what its backward needs, and runs it again when that time comes. It may use
// parameters and constants freely, but any other Var has to be among its inputs.
using Segment = std::function<std::vector<Var>(const std::vector<Var>&)>;
std::vector<Var> recompute(const Segment& body, const std::vector<Var>& inputs);

}  // namespace heed
