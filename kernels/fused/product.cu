#include "kernels/fused/product.cuh"

namespace heed::hopper::fused {
namespace {

constexpr int64_t kCachedBytes = 9 << 20;  // of a factor, that stay in L2 while results stream through it

// The copy engine only moves bytes, so two 8-bit terms may pass for one of 16 bits.
Tensor in_pairs(const Tensor& x) {
  if (x.dtype() != DType::u8) return x;
  return Tensor::borrow(x.raw(), {x.size(0), x.size(1) / 2}, {x.size(1) / 2, 1}, DType::bf16, x.device());
}

bool is_tileable(const Tensor& x) {
  return x.rank() == 2 && (x.dtype() == DType::bf16 || x.dtype() == DType::u8) && x.is_contiguous() &&
         x.size(1) >= kPack && Strided(x).has_aligned_rows() && x.size(0) < 1 << 28;
}

}  // namespace

Factors::Factors(const Tensor& a, const Tensor& b, bool paired)
    : left(in_pairs(a), kProductRows, kPanel),
      right(b.is_contiguous() ? TileMap(in_pairs(b), kProductColumns / 2, kPanel)
                              : TileMap(b.transpose(0, 1), kPanel, kPanel)),
      steps(static_cast<int>(ceil_div(in_pairs(a).size(1), kPanel))),
      down(static_cast<int>(ceil_div(a.size(0), 2 * kProductRows))),
      across(static_cast<int>(ceil_div(b.size(0), kProductColumns))),
      band(b.bytes() <= kCachedBytes
               ? 1
               : static_cast<int>(std::clamp<int64_t>(kCachedBytes / ceil_div(a.bytes(), down), 1, down))),
      width(paired ? kProductColumns / 2 : kProductColumns),
      second_half(static_cast<int>(paired ? b.size(0) / 2 : kProductColumns / 2)) {}

bool Factors::suit(const Tensor& a, const Tensor& b) {
  return runs_hopper() && is_tileable(a) && (is_tileable(b) || is_tileable(b.transpose(0, 1))) &&
         std::min(a.size(0), b.size(0)) >= 2 * kProductRows &&
         a.size(0) * b.size(0) >= gpu_info().multiprocessors * kProductRows * kProductColumns;
}

}  // namespace heed::hopper::fused
