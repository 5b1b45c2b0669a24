#include "kernels/low_rank.h"

#include "kernels/gpu/absent.h"
#include "kernels/gpu/device.h"
#include "kernels/matmul.h"

namespace heed {

bool AddLowRank::takes(DType dtype, Device device) {
  if (dtype != DType::bf16 || device == Device::cpu || plans_for_absent_gpu()) return true;
  if constexpr (kHasCuda) return usable_arch() >= 80;
  return false;
}

Device AddLowRank::check() const {
  require(weight.rank() == 2 && !b.empty() && b.size() <= kMostMatrices && b[0].rank() == 2,
          "low rank: expected a matrix and 1 to ", kMostMatrices, " factors, got ", weight, " and ",
          b.size());
  require_activations("low rank: weight", weight);
  require_dense_like("low rank: weight", weight, weight);
  require_dense_like("low rank: out", out, weight);
  const int64_t rank = b[0].size(1);
  require_dense("low rank: A", a, {std::ssize(b) * rank, weight.size(1)}, weight.dtype(), weight.device());
  int64_t rows = 0;
  for (const Tensor& one : b) {
    require_dense("low rank: B", one, {one.size(0), rank}, weight.dtype(), weight.device());
    rows += one.size(0);
  }
  require(rows == weight.size(0), "low rank: the factors B have ", rows, " rows, and the weight is ", weight);
  return weight.device();
}

void AddLowRank::by_matmuls() const {
  if (scale == 0) return out.copy_from(weight);  // cuBLAS may then return without writing
  for (int64_t row = 0, rank = 0; const Tensor& one : b) {
    const auto rows_in = [&](const Tensor& whole) { return whole.slice(0, row, row + one.size(0)); };
    launch(MatmulAdd{{rows_in(out), one, a.slice(0, rank, rank + one.size(1))}, scale, rows_in(weight), 1});
    row += one.size(0), rank += one.size(1);
  }
}

}  // namespace heed
