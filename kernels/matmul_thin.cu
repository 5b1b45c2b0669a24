// Matmuls in tf32 with one long side and two tiny ones, as a narrow model has them, would leave cuBLAS's
// tiles almost empty. Here a warp takes a tile of 16 × 16 straight from memory, and shares nothing.
#include "kernels/gpu/mma.cuh"
#include "kernels/matmul.h"
#include "kernels/sum.h"

namespace heed {
namespace {

constexpr int kSide = 16;
constexpr int kPartDepth = 128;  // of a long depth, to a warp
constexpr int kWarps = 4;

// The rows of a or the columns of b.
template <bool kDepthIsContiguous>
struct Lines {
  const float* data;
  int64_t stride;  // of the other axis
  int count;

  // Four steps of depth on two neighbouring lines, or zeros past the ends.
  __device__ void load(float4 (&pair)[2], int line, int step, int depth) const {
    if (kDepthIsContiguous) {
      for (int i = 0; i < 2; ++i) {
        const auto* from = reinterpret_cast<const float4*>(data + (line + i) * stride + step);
        pair[i] = line + i < count && step < depth ? __ldg(from) : float4{};
      }
    } else {
      float2 at[4];
      for (int i = 0; i < 4; ++i) {
        const auto* from = reinterpret_cast<const float2*>(data + (step + i) * stride + line);
        at[i] = line < count && step + i < depth ? __ldg(from) : float2{};
      }
      pair[0] = {at[0].x, at[1].x, at[2].x, at[3].x};
      pair[1] = {at[0].y, at[1].y, at[2].y, at[3].y};
    }
  }
};

// Two steps of depth for each lane of a quad, on two rows and one column. The sums are top's two, then
// bottom's.
HEED_DEVICE void multiply_add(float (&sums)[4], float2 top, float2 bottom, float2 column) {
#if __CUDA_ARCH__ >= 800
  const auto tf32 = [](float x) {
    uint32_t bits;
#if __CUDA_ARCH__ >= 900  // where this rounding is one instruction
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
    return bits;
  };
  mma_tf32(sums, {tf32(top.x), tf32(bottom.x), tf32(top.y), tf32(bottom.y)},
           {tf32(column.x), tf32(column.y)});
#endif
}

// Quad q loads rows and columns 2q and 2q + 1, so that its lane l ends with columns 4l to 4l + 3 of those
// rows. Each part of the depth goes to a matrix of its own in `out`.
template <int kInFlight, class A, class B>
__global__ void __launch_bounds__(32 * kWarps, kInFlight == 1 && kArch >= 80 ? 12 : 5)
    thin_matmul(float* out, A a, B b, const float* bias, int depth, int part_depth) {
  const unsigned across = (b.count + kSide - 1) / kSide, down = (a.count + kSide - 1) / kSide;
  const unsigned tile = blockIdx.x * kWarps + threadIdx.y, part = tile / across / down;
  const int quad = threadIdx.x / 4, four = threadIdx.x % 4 * 4;
  const int row = tile / across % down * kSide + 2 * quad, left = tile % across * kSide;
  const int begin = part * part_depth, end = min(depth, begin + part_depth);
  if (begin >= depth) return;
  const bool has_columns = left + four < b.count;
  const float4 shift =
      bias != nullptr && has_columns ? __ldg(reinterpret_cast<const float4*>(bias + left + four)) : float4{};
  float sums[2][4] = {};  // of the even columns, and of the odd ones
#pragma unroll 1
  for (int step = begin + four; step - four < end; step += kInFlight * kSide) {
    float4 x[kInFlight][2], y[kInFlight][2];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      a.load(x[i], row, step + i * kSide, end);
      b.load(y[i], left + 2 * quad, step + i * kSide, end);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto& [top, bottom] = x[i];
      for (int j = 0; j < 2; ++j) {
        multiply_add(sums[j], {top.x, top.y}, {bottom.x, bottom.y}, {y[i][j].x, y[i][j].y});
        multiply_add(sums[j], {top.z, top.w}, {bottom.z, bottom.w}, {y[i][j].z, y[i][j].w});
      }
    }
    if (kInFlight == 1) break;  // Then the depth is one tile's, and no register need be kept for a loop.
  }
  for (int i = 0; i < 2; ++i) {
    if (row + i >= a.count || !has_columns) return;
    *reinterpret_cast<float4*>(out + (int64_t{part} * a.count + row + i) * b.count + left + four) = {
        sums[0][2 * i] + shift.x, sums[1][2 * i] + shift.y, sums[0][2 * i + 1] + shift.z,
        sums[1][2 * i + 1] + shift.w};
  }
}

// Whether its rows are contiguous, and made of aligned groups of four.
bool has_quads(const Tensor& x) {
  return x.stride(1) == 1 && x.size(1) % 4 == 0 && x.stride(0) % 4 == 0 && is_aligned(x);
}

// Calls body with the Lines of a matrix of [lines, depth].
template <class Body>
void with_lines(const Tensor& x, const Body& body) {
  const auto count = static_cast<int>(x.size(0));
  has_quads(x) ? body(Lines<true>{x.data<float>(), x.stride(0), count})
               : body(Lines<false>{x.data<float>(), x.stride(1), count});
}

}  // namespace

bool multiply_thin(const Matmul& matmul) {
  constexpr int64_t kLeastLength = 2048, kMostLength = 1 << 26, kLargestFace = 4096;
  const auto& [out, a, b, bias, accumulate] = matmul;
  if (!numerics().tf32 || a.dtype() != DType::f32 || a.rank() != 2) return false;
  const int64_t rows = a.size(0), depth = a.size(1), columns = b.size(1), length = std::max(rows, depth);
  const bool is_deep = depth > rows;
  const auto is_loadable = [](const Tensor& x) { return has_quads(x) || has_quads(x.transpose(0, 1)); };
  if (length < kLeastLength || length > kMostLength || std::min(rows, depth) * columns > kLargestFace ||
      (is_deep ? static_cast<bool>(bias) : accumulate) || !is_loadable(a) || !is_loadable(b) ||
      !has_quads(out) || !out.is_contiguous() || !is_aligned(bias) || usable_arch() < 80) {
    return false;
  }
  const int64_t part_depth = is_deep ? kPartDepth : depth, parts = ceil_div(depth, part_depth);
  const Tensor to = is_deep ? Tensor::empty({1, parts, out.count()}, DType::f32, Device::cuda) : out;
  const int64_t tiles = parts * ceil_div(rows, kSide) * ceil_div(columns, kSide);
  with_lines(a, [&]<class A>(A left) {
    with_lines(b.transpose(0, 1), [&]<class B>(B right) {
      start("thin matmul", depth > kSide ? thin_matmul<4, A, B> : thin_matmul<1, A, B>,
            {block_count(ceil_div(tiles, kWarps)), {32, kWarps}}, to.data<float>(), left, right,
            matmul.bias.data<float>(), static_cast<int>(depth), static_cast<int>(part_depth));
    });
  });
  if (is_deep) launch(Sum{.out = out.view({1, -1}), .x = to, .accumulate = accumulate});
  return true;
}

}  // namespace heed
