#include "kernels/matmul.h"

#include <cblas.h>

#include <algorithm>
#include <mutex>

#include "core/parallel.h"
#include "kernels/map.h"

// LAPACK's Cholesky solver, which OpenBLAS includes without a header.
extern "C" void dposv_(const char* triangle, const blasint* size, const blasint* count, double* matrix,
                       const blasint* matrix_stride, double* rows, const blasint* row_stride, blasint* status,
                       size_t triangle_length);

namespace heed {
namespace {

bool is_row_major(const Tensor& x) {
  return (x.stride(-1) == 1 || x.size(-1) == 1) && (x.stride(-2) >= x.size(-1) || x.size(-2) == 1);
}

struct Tile {
  int64_t rows;
  int64_t columns;
};

// The largest tiles that give every thread equal work: BLAS packs its operands anew for each one.
Tile tile_for(int64_t count, int64_t rows, int64_t columns, int64_t depth) {
  constexpr int64_t kLeastWork = 1 << 18;
  const int threads = thread_count();
  int64_t down = 1;
  int64_t across = 1;
  const auto is_balanced = [&](int64_t tiles) {
    return tiles % threads == 0 || tiles >= int64_t{4} * threads;
  };
  while (!is_balanced(count * down * across) &&
         rows / down * (columns / across) > std::max<int64_t>(1024, kLeastWork / depth)) {
    ++(rows / down >= columns / across ? down : across);
  }
  return {round_up(ceil_div(rows, down), 16), round_up(ceil_div(columns, across), 16)};
}

// out = alpha · a · b + beta · (the bias, or else out)
void multiply_tiles(const Matmul& matmul, float alpha, float beta) {
  const Tensor &out = matmul.out, &a = matmul.a, &b = matmul.b, &bias = matmul.bias;
  // heed's threads share out the tiles. OpenBLAS's own would compete with them for the cores.
  static std::once_flag single_threaded;
  std::call_once(single_threaded, openblas_set_num_threads, 1);
  if (out.count() == 0) return;

  const BlasOperand left(a);
  const BlasOperand right(b);
  const BlasOperand result(out);
  const int64_t rows = out.size(-2);
  const int64_t columns = out.size(-1);
  const int64_t depth = a.size(-1);
  const Tile tile = tile_for(result.stack.size(0), rows, columns, depth);
  const int64_t down = ceil_div(rows, tile.rows);
  const int64_t across = ceil_div(columns, tile.columns);

  parallel_for(result.stack.size(0) * down * across, 1, [&](int64_t index, int64_t) {
    const int64_t row = index / across % down * tile.rows;
    const int64_t column = index % across * tile.columns;
    const int64_t height = std::min(tile.rows, rows - row);
    const int64_t width = std::min(tile.columns, columns - column);
    const auto at = [&](const BlasOperand& x, int64_t i, int64_t j) {
      return x.stack.data<float>() + index / across / down * x.stack.stride(0) + i * x.stack.stride(1) +
             j * x.stack.stride(2);
    };
    float* corner = at(result, row, column);
    for (int64_t i = 0; bias && i < height; ++i)
      std::copy_n(bias.data<float>() + column, width, corner + i * result.leading);
    if (rows == 1 && right.transposed) {  // A layer in generation: sgemm would first repack all its weights.
      return cblas_sgemv(CblasRowMajor, CblasNoTrans, static_cast<int>(width), static_cast<int>(depth), alpha,
                         at(right, 0, column), static_cast<int>(right.leading), at(left, 0, 0),
                         left.transposed ? static_cast<int>(left.leading) : 1, beta, corner, 1);
    }
    cblas_sgemm(CblasRowMajor, left.transposed ? CblasTrans : CblasNoTrans,
                right.transposed ? CblasTrans : CblasNoTrans, static_cast<int>(height),
                static_cast<int>(width), static_cast<int>(depth), alpha, at(left, row, 0),
                static_cast<int>(left.leading), at(right, 0, column), static_cast<int>(right.leading), beta,
                corner, static_cast<int>(result.leading));
  });
}

}  // namespace

BlasOperand::BlasOperand(const Tensor& x) : stack(x.rank() == 3 ? x : x.expand({1, x.size(0), x.size(1)})) {
  transposed = !is_row_major(stack) && is_row_major(stack.transpose(1, 2));
  if (!transposed && !is_row_major(stack)) stack = contiguous(stack);
  const Tensor stored = transposed ? stack.transpose(1, 2) : stack;
  leading = stored.size(1) == 1 ? stored.size(2) : stored.stride(1);
}

Device Matmul::check() const {
  const bool ranks_fit = (a.rank() == 2 || a.rank() == 3) && b.rank() == a.rank();
  require(ranks_fit && a.size(-1) == b.size(-2) && (a.rank() == 2 || a.size(0) == b.size(0)) &&
              a.dtype() == b.dtype() && a.device() == b.device(),
          "matmul: cannot multiply ", a, " by ", b);
  require(a.device() == Device::cpu ? a.dtype() == DType::f32 : is_float(a.dtype()),
          "matmul: the inputs must be fp32, or bf16 or fp16 on a GPU, got ", a);
  require(std::max({a.size(-2), a.size(-1), b.size(-1)}) <= INT32_MAX, "matmul: a side of ", a, " or ", b,
          " is too long");
  require(out.shape() == with_width(a.shape(), b.size(-1)) && out.device() == a.device() &&
              is_row_major(out) && (out.dtype() == a.dtype() || out.dtype() == DType::f32),
          "matmul: the product of ", a, " and ", b, " cannot go to ", out, " with strides ", out.strides());
  if (bias) require_dense("matmul: bias", bias, {b.size(-1)}, out.dtype(), a.device());
  require(!(bias && accumulate), "matmul: a bias cannot be combined with accumulation");
  require(a.size(-1) > 0, "matmul: the shared axis of ", a, " and ", b, " is empty");
  return a.device();
}

Cost Matmul::cost() const {
  return {matmul_flops(out, a.size(-1)), traffic({out, accumulate ? out : Tensor(), a, b}),
          message(' ', a.size(-2), "×", a.size(-1), "×", b.size(-1))};
}

void Matmul::cpu() const { multiply_tiles(*this, 1, bias || accumulate ? 1 : 0); }

Device MatmulAdd::check() const {
  require(!product.bias && !product.accumulate,
          "matmul: an addend cannot be combined with a bias or accumulation");
  require_dense_like("matmul: a result with an addend", product.out, product.out);
  require_dense_like("matmul: addend", addend, product.out);
  return product.check();
}

void MatmulAdd::cpu() const {
  product.out.copy_from(addend);
  multiply_tiles(product, alpha, beta);
}

bool solve_in_place(std::vector<double> matrix, int64_t size, std::span<double> rows) {
  require(size > 0 && std::ssize(matrix) == size * size && std::ssize(rows) % size == 0,
          "solve: ", matrix.size(), " and ", rows.size(), " numbers are not rows of ", size);
  openblas_set_num_threads(1);  // so that the result does not depend on the cores
  const auto n = static_cast<blasint>(size), count = static_cast<blasint>(std::ssize(rows) / size);
  blasint status = 0;
  dposv_("L", &n, &count, matrix.data(), &n, rows.data(), &n, &status, 1);
  return status == 0;
}

}  // namespace heed
