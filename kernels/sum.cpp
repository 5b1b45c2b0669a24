#include "kernels/sum.h"

#include <utility>

#include "core/side_streams.h"
#include "kernels/cpu.h"
#include "kernels/map.h"

namespace heed {

Device Sum::check() const {
  require_activations("sum: x", x);
  require(x.rank() == 3, "sum: x must have 3 axes, got ", x);
  require_dense("sum: out", out, {x.size(0), x.size(2)}, DType::f32, x.device());
  return x.device();
}

void Sum::cpu() const {
  constexpr int64_t kColumns = 64;  // summed side by side, in double: a sum may have millions of terms
  const int64_t terms = x.size(1);
  const int64_t inner = x.size(2);
  const int64_t strips = ceil_div(inner, kColumns);
  const auto* from = x.data<float>();
  auto* to = out.data<float>();
  const int64_t grain = rows_per_task(terms * std::min(inner, kColumns));
  vector_for(x.size(0) * strips, grain, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      const int64_t row = strip / strips;
      const int64_t column = strip % strips * kColumns;
      const int64_t count = std::min(kColumns, inner - column);
      const float* first = from + row * terms * inner + column;
      double sums[kColumns] = {};
      for (int64_t term = 0; term < terms; ++term) {
        for (int64_t i = 0; i < count; ++i) sums[i] += first[term * inner + i];
      }
      float* result = to + row * inner + column;
      for (int64_t i = 0; i < count; ++i)
        result[i] = static_cast<float>(sums[i]) + (accumulate ? result[i] : 0);
    }
  });
}

void add_column_sums(const Tensor& out, const Tensor& x) {
  const Sum sum = {out.view({1, x.size(-1)}), x.view({1, rows_of(x), x.size(-1)}), true};
  add_aside(SideJob::sum, out, [sum] { launch(sum); });
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  require(broadcast(shape, x.shape()) == x.shape(), "sum: ", shape, " does not broadcast to ", x);
  Shape wanted(x.rank() - shape.size(), 1);
  wanted.insert(wanted.end(), shape.begin(), shape.end());

  // One launch for each run of neighbouring axes that are summed.
  Tensor result = x;
  Shape sizes = x.shape();
  for (int first = 0; first < x.rank(); ++first) {
    if (sizes[first] == wanted[first]) continue;
    int64_t terms = 1;
    int end = first;
    for (; end < x.rank() && wanted[end] == 1; ++end) terms *= std::exchange(sizes[end], 1);
    const int64_t outer = count_of({sizes.begin(), sizes.begin() + first});
    const int64_t inner = count_of({sizes.begin() + end, sizes.end()});
    const Tensor sums = Tensor::empty({outer, inner}, DType::f32, x.device());
    launch(Sum{.out = sums, .x = contiguous(result).view({outer, terms, inner})});
    result = sums;
  }
  return reshape(result, shape);
}

}  // namespace heed
