#include "kernels/attention/softmax/bias.h"

#include "kernels/map.h"

namespace heed::flash {
namespace {

Tensor exact_sums_for(const Tensor& x) {
  return Tensor::zeros({x.count(), ExactSum::kWords}, DType::i64, x.device());
}

void write_totals(const Tensor& out, const Tensor& sums) {
  const Tensor totals = Tensor::empty(out.shape(), DType::f32, out.device());
  launch(ExactTotals{totals, sums});
  copy(out, totals);
}

Shape four_axes(const Tensor& x) {
  Shape shape = x.shape();
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  return shape;
}

bool is_line(const Shape& shape) { return shape[2] == 1 || shape[3] == 1; }

// Atomic additions take fp32, and are fastest on aligned rows.
bool needs_fp32_matrix(const Tensor& d_bias, const Tensor& q) {
  const Shape shape = four_axes(d_bias);
  return (shape[0] != q.size(0) || shape[1] != q.size(1)) &&
         (d_bias.dtype() != DType::f32 || !has_aligned_rows(d_bias) || shape[3] % 4 != 0);
}

}  // namespace

int64_t BiasGradientSums::bytes(const AttentionBackward& backward) {
  constexpr int64_t kExact = sizeof(ExactSum);
  const Tensor &table = backward.d_relative_bias, &dense = backward.d_bias;
  const int64_t of_table = table ? kExact * table.count() : 0;
  if (!dense) return of_table;
  if (is_line(four_axes(dense))) return of_table + kExact * dense.count();
  return of_table + (needs_fp32_matrix(dense, backward.call.q) ? 4 * dense.count() : 0);
}

BiasGradientSums::BiasGradientSums(const AttentionBackward& backward)
    : d_bias_(backward.d_bias), d_table_(backward.d_relative_bias) {
  if (d_table_) {
    table_ = exact_sums_for(d_table_);
    target_.table_sums = static_cast<ExactSum*>(table_.raw());
  }
  if (!d_bias_) return;
  const Shape shape = four_axes(d_bias_);
  if (is_line(shape)) {
    line_ = exact_sums_for(d_bias_);
    target_.line_sums = static_cast<ExactSum*>(line_.raw());
    target_.line =
        Strided(Tensor::borrow(nullptr, shape, contiguous_strides(shape), DType::f32, Device::cpu));
    return;
  }
  target_.sums_batch = shape[0] != backward.call.q.size(0);
  target_.sums_heads = shape[1] != backward.call.q.size(1);
  const bool needs_fp32 = needs_fp32_matrix(d_bias_, backward.call.q);
  if (needs_fp32)
    padded_ = Tensor::empty(with_width(d_bias_.shape(), round_up(shape[3], 8)), DType::f32, d_bias_.device());
  matrix_ = needs_fp32 ? padded_.slice(-1, 0, shape[3]) : d_bias_;
  target_.matrix = Strided(matrix_);
}

void BiasGradientSums::clear_matrix() const {
  if (matrix_) fill(padded_ ? padded_ : matrix_, 0);
}

void BiasGradientSums::finish() const {
  if (table_) write_totals(d_table_, table_);
  if (line_) write_totals(d_bias_, line_);
  if (matrix_ && matrix_.raw() != d_bias_.raw()) copy(d_bias_, matrix_);
}

}  // namespace heed::flash
