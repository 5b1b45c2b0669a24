// The cross-entropy epilogue of gemm.cuh. Exponentials are taken relative to the target's logit, which one
// dot product gives beforehand. If those of the other classes add up to s, the loss is log(1 + s), the
// target's entry is -s and the factor is 1 / (1 + s). With a cap, each entry is also multiplied by its slope.
#include "kernels/fused/fused.h"
#include "kernels/fused/gemm.cuh"
#include "kernels/softcap.h"

namespace heed {
namespace fused {
namespace {

constexpr float kLog2E = 1.44269504F;
constexpr float kLargestSum = 0x1p80F;  // a loss of 55: its factor must leave room for x in bf16

template <class Cap>
struct Logits {
  float *losses, *factors;
  BFloat16* out;
  const BFloat16 *x, *weight;
  const int32_t* targets;
  float* offsets;       // of each row's exponents, to the base 2
  float* partial_sums;  // [rows, parts]
  int rows, inputs, width, classes, parts;
  float limit;  // of the cap

  HEED_DEVICE bool is_class(int target) const { return target >= 0 && target < classes; }

  // By a warp, before the cap, and rounded as the matmul's results are.
  HEED_DEVICE float logit(int64_t row, int64_t column) const {
    float sum = 0;
    for (int i = lane() * kPack; i < inputs; i += 32 * kPack) {
      Pack a, b;
      load(a, x + row * inputs + i, kPack);
      load(b, weight + column * inputs + i, kPack);
      unrolled<kPack>([&](int j) { sum += a[j] * b[j]; });
    }
    return static_cast<float>(BFloat16(reduce_row(sum, Plus())));
  }

  // The epilogue. Eight lanes share a row.
  template <class Each>
  HEED_DEVICE void run(int warp, const Each& each) const {
    const Cap cap(limit);
    each([&](const Results& results, Corner at) {
      int wanted[4];
      float shifts[4];
      unrolled<4>([&](int i) {
        const int row = min(at.row + 16 * warp + 4 * i + lane() / 8, rows - 1);
        wanted[i] = __ldg(targets + row), shifts[i] = __ldg(offsets + row);
      });
      unrolled<4>([&](int i) {
        const int own = 16 * warp + 4 * i + lane() / 8;
        const int64_t row = at.row + own;
        float sum = 0;
        unrolled<kTileColumns / kPanel>([&](int panel) {
          const int within = panel * kPanel + lane() % 8 * kPack, column = at.column + within;
          Pack values, slopes;
          read_results(values, results.address(own, within));
          unrolled<kPack>([&](int j) { slopes[j] = cap.apply(values[j]); });
          for (float& value : values) value = exp2f(value * kLog2E + shifts[i]);
          if (column + kPack > classes || static_cast<unsigned>(wanted[i] - column) < kPack) {
            unrolled<kPack>([&](int j) {
              if (column + j >= classes || column + j == wanted[i]) values[j] = 0;
            });
          }
          for (const float value : values) sum += value;
          unrolled<kPack>([&](int j) { values[j] *= slopes[j]; });
          if (row < rows && column < width) write_pack(out + row * width + column, values);
        });
        for (int lanes = 4; lanes > 0; lanes /= 2) sum += exchange(sum, lanes);
        if (row < rows && lane() % 8 == 0) partial_sums[row * parts + at.column / kTileColumns] = sum;
      });
    });
  }

  // For a row whose exponentials are too large, a warp computes the logits again, and returns the loss.
  __device__ float start_over(int64_t row, int target) const {
    const Cap cap(limit);
    BFloat16* const line = out + row * width;
    float largest = -kInfinity, sum = 0;
    for (int column = 0; column < classes; ++column) {
      const float value = logit(row, column);
      largest = fmaxf(largest, cap.of(value));
      if (column % 32 == lane()) line[column] = BFloat16(value);
    }
    const auto share = [&](int column) { return __expf(cap.of(static_cast<float>(line[column])) - largest); };
    for (int column = lane(); column < classes; column += 32) sum += share(column);
    sum = reduce_row(sum, Plus());
    for (int column = lane(); column < classes; column += 32) {
      float value = static_cast<float>(line[column]);
      line[column] = BFloat16((share(column) / sum - (column == target)) * cap.apply(value));
    }
    return logf(sum) + (largest - cap.of(logit(row, target)));
  }
};

// In both of these, a warp owns a row.
template <class Cap>
__global__ void find_offsets(const Logits<Cap> p) {
  const int64_t row = row_index();
  if (row >= p.rows) return;
  const int target = p.targets[row];
  p.offsets[row] = p.is_class(target) ? -kLog2E * Cap(p.limit).of(p.logit(row, target)) : -kInfinity;
}

template <class Cap>
__global__ void finish_losses(const Logits<Cap> p) {
  const int64_t row = row_index();
  if (row >= p.rows) return;
  const int target = p.targets[row];
  float others = 0;
  for (int part = lane(); part < p.parts; part += 32) others += p.partial_sums[row * p.parts + part];
  others = reduce_row(others, Plus());
  float loss = log1pf(others), factor = 1 / (1 + others);
  if (!p.is_class(target)) {
    loss = target < 0 ? 0 : nanf(""), factor = 0;
  } else if (others > kLargestSum) {
    loss = p.start_over(row, target), factor = 1;
  } else {
    float chosen = std::is_same_v<Cap, NoCap> ? 0 : p.logit(row, target);
    const float slope = Cap(p.limit).apply(chosen);
    if (lane() == 0) p.out[row * p.width + target] = BFloat16(-others * slope);
  }
  if (lane() == 0) p.losses[row] = loss, p.factors[row] = factor;
}

}  // namespace
}  // namespace fused

using namespace fused;

bool MatmulCrossEntropy::suits_gpu() const {
  return x.dtype() == DType::bf16 && weight.is_contiguous() && weight.size(0) % kPack == 0 &&
         Operands::suit(x, weight);
}

void MatmulCrossEntropy::cuda() const {
  if (!suits_gpu() || !Strided(d_logits).has_aligned_rows()) return launch_apart();
  const Operands operands(x, weight);
  const int64_t rows = x.size(0);
  const Tensor offsets = Tensor::empty({rows}, DType::f32, Device::cuda);
  const Tensor partial = Tensor::empty({rows, operands.across}, DType::f32, Device::cuda);
  const auto run = [&]<class Cap>() {
    const Logits<Cap> epilogue = {losses.data<float>(),
                                  factors.data<float>(),
                                  d_logits.data<BFloat16>(),
                                  x.data<BFloat16>(),
                                  weight.data<BFloat16>(),
                                  targets.data<int32_t>(),
                                  offsets.data<float>(),
                                  partial.data<float>(),
                                  static_cast<int>(rows),
                                  static_cast<int>(x.size(1)),
                                  static_cast<int>(weight.size(0)),
                                  static_cast<int>(classes),
                                  operands.across,
                                  cap};
    const Grid warps = grid_of_rows(rows, row_block(32, 32));
    start("cross-entropy", find_offsets<Cap>, warps, epilogue);
    start_gemm<Terms::along>(operands, epilogue);
    start("cross-entropy", finish_losses<Cap>, warps, epilogue);
  };
  cap > 0 ? run.template operator()<RoughCap>() : run.template operator()<NoCap>();
}

}  // namespace heed
