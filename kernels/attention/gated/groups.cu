// The gradient of a head that several share.
#include "kernels/attention/gated/problem.h"
#include "kernels/gpu/cuda.cuh"

namespace heed::gated {
namespace {

// A row of threads takes a token of one head of the result.
template <class T>
__global__ void sum_groups(const Tokens result, const Tokens terms, unsigned rows, unsigned heads,
                           unsigned length) {
  const unsigned row = row_index(), token = row % length, h = row / length % heads, b = row / length / heads;
  if (row >= rows) return;
  const int column = threadIdx.x * kPack, count = result.columns - column;
  Pack sum = {};
#pragma unroll 2
  for (int n = 0; n < result.group; ++n) {
    Pack term;
    load(term, terms.at<T>(terms.offset(b, h * result.group + n, token) + column), count);
    for (int i = 0; i < kPack; ++i) sum[i] += term[i];
  }
  store(result.at<T>(result.offset(b, h, token) + column), sum, count);
}

}  // namespace

void start_group_sums(const Tensor& result, const Tensor& terms) {
  const dim3 block = row_block(ceil_div(result.size(3), kPack), kThreads);
  const unsigned rows = block_count(rows_of(result)), heads = result.size(1), length = result.size(2);
  with_float(result.dtype(), [&]<class T>(T) {
    start("gated groups", sum_groups<T>, grid_of_rows(rows, block), Tokens(result, terms.size(1), false),
          Tokens(terms, terms.size(1), false), rows, heads, length);
  });
}

}  // namespace heed::gated
