// A call as the CPU and the GPU take it: a chunk of tokens at a time, from the state S before the chunk.
// Γ[i, j] is the decay from token j to token i, `read` that from S to a token, and `write` that from a token
// to the next state.
//   P = scale · (Q Kᵀ ∘ Γ), with its diagonal      A = K Kᵀ ∘ Γ, without      Z = (I + beta · A)⁻¹
//   U = Z · beta · (V − read · K S), or V without the delta rule
//   out = scale · read · Q S + P U                 the next S = keep · S + Kᵀ (write · U)
// Backward finds each chunk's S again, carries dS against time, and then has all that a chunk's gradients
// need. The gradient of a token's log_decay is the sum of all the terms that pass through it. It is summed
// within the chunk, because a running sum over a long sequence would lose its digits.
#pragma once

#include "kernels/attention/gated/gated.h"
#include "kernels/attention/linear/scan.h"
#include "kernels/math.h"

namespace heed::gated {

// [B, heads, N] or [B, heads, N, columns], with the tokens in the order in which the call reads them.
struct Tokens : Strided {
  int columns = 0;
  int group = 1;  // the call's heads that share one of its own

  Tokens() = default;
  Tokens(const Tensor& x, int64_t heads, bool reverse);

  HEED_HOST_DEVICE int64_t row(int64_t b, int64_t h, int64_t token) const {
    return offset(b, h / group, token);
  }
};

HEED_HOST_DEVICE float left_after(float exponent) {
  return exponent > lightning::kForgotten ? 0 : fast_exp(-exponent);
}

// A token's share in its chunk. The default stands for one past the sequence's end.
struct Factors {
  float read = 0, write = 0, beta = 0;
  // The sum of the exponents up to here. One float would lose a small exponent that follows large ones.
  float high = 0, low = 0;

  HEED_HOST_DEVICE float decay_since(const Factors& earlier) const {
    return left_after((high - earlier.high) + (low - earlier.low));
  }
  // Of a chunk's last token: 1 − keep. keep itself would be rounded near 1, and that error would add up.
  HEED_HOST_DEVICE float loss() const { return -expm1f(-high); }
};

struct Problem {
  Tokens q, k, v, beta, log_decay, documents;
  int64_t batch, heads;
  int length, depth, width;
  float scale;

  explicit Problem(const GatedCall& call);

  // Minus log_decay, but finite. The start of a document wipes the state out.
  HEED_HOST_DEVICE float exponent(int64_t b, int64_t h, int token) const {
    constexpr float kWipes = 100;
    if (documents && token > 0 &&
        documents.load_integer(documents.row(b, 0, token)) !=
            documents.load_integer(documents.row(b, 0, token - 1)))
      return kWipes;
    const float given = log_decay ? -log_decay.load(log_decay.row(b, h, token)) : 0;
    return given > kWipes ? kWipes : given;
  }

  HEED_HOST_DEVICE void find_factors(Factors* factors, int64_t b, int64_t h, int first, int rows) const {
    double sum = 0;
    for (int i = 0; i < rows; ++i) {
      sum += exponent(b, h, first + i);
      const auto high = static_cast<float>(sum);
      factors[i] = {.read = left_after(high),
                    .beta = beta ? beta.load(beta.row(b, h, first + i)) : 1,
                    .high = high,
                    .low = static_cast<float>(sum - high)};
    }
    const Factors last = factors[rows - 1];
    for (int i = 0; i < rows; ++i) factors[i].write = last.decay_since(factors[i]);
  }
};

// dq, dk and dv are all there, and have a head for each of the call's.
struct Gradients {
  Tokens dq, dk, dv, d_beta, d_log_decay, d_out;

  explicit Gradients(const GatedBackward& backward);

  // Nothing passes a token that wipes the state out, whatever rounding has left in `sum`.
  HEED_HOST_DEVICE void store_decay(const Problem& p, int64_t b, int64_t h, int token, float sum) const {
    if (!d_log_decay) return;
    d_log_decay.store(d_log_decay.row(b, h, token),
                      p.exponent(b, h, token) > lightning::kForgotten ? 0 : sum);
  }
};

void forward_on_cpu(const GatedForward& forward);
void backward_on_cpu(const GatedBackward& backward);

// How a GPU multiplies: 16-bit operands, each fp32 one as two tf32 ones, or without tensor cores.
enum class Arithmetic : uint8_t { half, split, plain };

// How a GPU cuts a call. A block has kSide tokens at a time, and in a scan kSide columns of the state.
struct Plan {
  static constexpr int kSide = 64;

  int depth;  // to which the kernels pad q and k
  int parts;  // blocks that share a head's columns
  int chunks;
  int segments, segment_chunks;  // blocks that share a head's tokens, and the chunks of each

  Plan(const GatedCall& call, Arithmetic arithmetic, const GpuInfo& gpu);

  // Under Arithmetic::half. The others read their operands where they lie.
  static constexpr int64_t tile_bytes(int64_t columns) { return kSide * (columns + 8) * 2; }
  static constexpr int64_t kScanExtras = int64_t{3} * kSide * 4, kGradientExtras = int64_t{4} * kSide * 4;
  constexpr int64_t scan_tile_bytes() const { return 2 * tile_bytes(depth) + 3 * tile_bytes(kSide); }
  static constexpr int64_t gradient_tile_bytes() { return 7 * tile_bytes(kSide); }
};

// All tensors with a row for each token are of the arithmetic's dtype, and the inputs have aligned rows.
void start_forward(const GatedForward& forward, Arithmetic arithmetic, const Plan& plan);
void start_backward(const GatedBackward& backward, Arithmetic arithmetic, const Plan& plan);

// Sums the heads of `terms` in as many groups as `result` has heads. Both have one dtype, and contiguous
// rows.
void start_group_sums(const Tensor& result, const Tensor& terms);

// How the `hopper` tier cuts a call.
struct HopperPlan {
  static constexpr int kLargest = 128;

  int size;  // to which the kernels pad both sides of the state
  int chunks;
  int segments, segment_chunks;

  HopperPlan(const GatedCall& call, const GpuInfo& gpu);
};

// TMA can reach all tensors with a row for each token.
namespace on_hopper {
void start_forward(const GatedForward& forward, const HopperPlan& plan);
void start_backward(const GatedBackward& backward, const HopperPlan& plan);
}  // namespace on_hopper

}  // namespace heed::gated
