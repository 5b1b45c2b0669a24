// The one kernel of lightning attention:
//   out[t] = addend[t] + scale · Σ over u ≤ t of exp(−slope · (t − u)) · (q[t]·k[u]) · v[u]
// It takes a chunk of tokens at a time. Pairs within the chunk are a small matmul, and all
// earlier tokens come through a state of [depth, width]. Every exponent is at most 0, so nothing overflows.
#pragma once

#include <cmath>
#include <vector>

#include "kernels/launch.h"
#include "kernels/strided.h"

namespace heed::lightning {

// Tensors have any strides and float dtypes, and the heads of q, k and v each divide H. The queries and the
// keys are equally many, unless one of the two is none. On a GPU, 16-bit q, k and v have aligned rows.
struct Scan {
  static constexpr int kLargestDepth = 257;  // a head, and the column of `normalize`

  Tensor out;          // [B, H, queries, width]
  Tensor last_state;   // optional [B, H, depth, width]
  Tensor q;            // [B, heads, queries, depth]
  Tensor k;            // [B, heads, keys, depth]
  Tensor v;            // [B, heads, keys, width]
  Tensor first_state;  // optional; it belongs to the first token's document
  Tensor addend;       // optional; it may be `out` itself
  Tensor slopes;       // optional [H]
  Tensor documents;    // optional [B, keys]
  float scale = 1;
  // Sums over u ≥ t. Its states are the gradients of a forward scan's: `first_state` that of the last one.
  bool reverse = false;
  bool diagonal = true;      // whether u = t is in the sum
  bool by_distance = false;  // multiplies each term, of `out` and of `last_state`, by the distance it came
  bool is_delicate = false;  // its terms nearly cancel, so fp32 stays off the tensor cores
};

// Scans that do not depend on each other. A GPU runs them side by side.
struct Scans {
  std::vector<Scan> all;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const;
  int64_t scratch() const;
};

// A scan as its bodies take it: always forward, because a reverse one has had its strides negated.
struct ScanProblem {
  static constexpr int kChunk = 32;

  // Packed, as CUDA 12.0 allows a kernel only 4 KiB of arguments.
  struct Operand : Strided {
    int16_t columns;
    int group;  // the heads of `out` that share one of its own
    int64_t rows;
  };

  Operand out, last_state, q, k, v, first_state, addend;
  Strided slopes, documents;
  int64_t batch, heads, length;
  // A forward scan's state stands one token before the chunk, and is scaled when it is read.
  // A reverse scan's stands on the chunk's first token, and is scaled when it is written.
  int lag;
  float scale, read_scale, write_scale;
  bool diagonal, by_distance;

  ScanProblem() = default;
  explicit ScanProblem(const Scan& scan);

  HEED_HOST_DEVICE bool is_reverse() const { return lag == 0; }

  HEED_HOST_DEVICE float slope(int64_t h) const {
    return slopes ? slopes.load(slopes.offset(0, 0, 0, h)) : 0;
  }

  HEED_HOST_DEVICE bool starts_document(int64_t b, int64_t token) const {
    return documents && token > 0 && token < length &&
           documents.load_integer(documents.offset(0, 0, b, token)) !=
               documents.load_integer(documents.offset(0, 0, b, token - 1));
  }
};

// Past this exponent a decay is below 1e-26 and counts as 0, which keeps slow subnormals out of the matmuls.
inline constexpr float kForgotten = 60;

// What is left after `distance` tokens.
HEED_HOST_DEVICE float decay_over(int distance, float slope) {
  const float exponent = distance == 0 ? 0 : slope * static_cast<float>(distance);
  return exponent > kForgotten ? 0 : expf(-exponent);
}

// The weights of one chunk, whose queries are i and whose keys are j.
struct Chunk {
  const ScanProblem& p;
  const float* decays;  // decay_over() of 0 to a whole chunk's rows
  int rows;
  uint64_t starts;  // bit i is set if token i starts a document

  HEED_HOST_DEVICE bool is_unbroken(int begin, int end) const {
    return begin == end || starts << (64 - end) >> (64 - end + begin) == 0;
  }

  HEED_HOST_DEVICE float pair(int i, int j) const {
    if (j > i || (j == i && !p.diagonal) || !is_unbroken(j + 1, i + 1)) return 0;
    return p.scale * decays[i - j] * (p.by_distance ? static_cast<float>(i - j) : 1);
  }

  // From the state to a query, and from a key to the next state.
  HEED_HOST_DEVICE int read_distance(int i) const { return i + p.lag; }
  HEED_HOST_DEVICE int write_distance(int j) const { return rows - j - p.lag; }
  HEED_HOST_DEVICE float read(int i) const {
    return is_unbroken(0, i + 1) ? p.read_scale * decays[read_distance(i)] : 0;
  }
  HEED_HOST_DEVICE float write(int j) const {
    return j < rows && is_unbroken(j + 1, rows) ? p.write_scale * decays[write_distance(j)] : 0;
  }

  // The share of the state that the chunk takes away. The share that it keeps would be rounded near 1, and
  // that error would grow with every chunk.
  HEED_HOST_DEVICE float loss(float slope) const {
    return is_unbroken(0, rows) ? -expm1f(-slope * static_cast<float>(rows)) : 1;
  }
};

}  // namespace heed::lightning
