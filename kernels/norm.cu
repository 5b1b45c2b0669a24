// A row of threads owns a row of the tensor, and keeps it in registers: kPacks packs to a thread.
#include "kernels/gpu/cuda.cuh"
#include "kernels/norm.h"

namespace heed {
namespace {

constexpr int kBlock = 512;
constexpr int kWidePacks = kMaxNormWidth / kPack / kBlock;
static_assert(kPack == DropoutMask::kGroup);

struct Layout {
  int64_t rows;
  int width;
  bool centered;
};

// A thread's packs of one row. With kWhole each is aligned and whole, or else absent, which spares these
// kernels many instructions. Rows are taken last first, and what nothing reads soon is marked for
// eviction, so that the cache still holds the end of the last matmul's result and the start of the next's
// input.
template <bool kWhole>
struct Row {
  int64_t index, start;
  int width;

  __device__ Row(const Layout& layout, int64_t row)
      : index(layout.rows - 1 - row),
        start(index * layout.width),
        width(row < layout.rows ? layout.width : 0) {}

  __device__ static int column(int pack) { return (pack * blockDim.x + threadIdx.x) * kPack; }
  __device__ bool has(int pack, int element = 0) const {
    return column(pack) + (kWhole ? 0 : element) < width;
  }

  // `from` is the row's first element.
  template <bool kIsLastUse = false, class T>
  __device__ Stored<T> fetch(const T* from, int pack) const {
    if (!kWhole) return heed::fetch(from + column(pack), width - column(pack));
    Stored<T> stored = {};
    for (int i = 0; has(pack) && i < sizeof(stored) / 16; ++i) {
      const uint4* at = reinterpret_cast<const uint4*>(from + column(pack)) + i;
      reinterpret_cast<uint4*>(&stored)[i] = kIsLastUse ? __ldcs(at) : *at;
    }
    return stored;
  }

  template <class T>
  __device__ void prefetch(const T* from, int pack) const {
    if (has(pack)) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + column(pack)));
  }

  template <class T>
  __device__ void store(T* to, int pack, const Stored<T>& stored, bool is_for_later = false) const {
    if (!kWhole) {
      Pack values;
      unpack(values, stored);
      heed::store(to + column(pack), values, width - column(pack));
    }
    for (int i = 0; kWhole && has(pack) && i < sizeof(stored) / 16; ++i) {
      uint4* at = reinterpret_cast<uint4*>(to + column(pack)) + i;
      const uint4 bytes = reinterpret_cast<const uint4*>(&stored)[i];
      is_for_later ? __stcs(at, bytes) : void(*at = bytes);
    }
  }
};

// Reads the mask's state once. With kWhole a pack is one draw.
template <bool kWhole>
struct Dropper {
  const DropoutMask& mask;
  int64_t seed = 0, first = 0;
  uint32_t step = 0;

  __device__ explicit Dropper(const DropoutMask& dropout) : mask(dropout) {
    if (mask.is_active()) seed = mask.state[0], step = mask.state[1], first = mask.batch_index(0);
  }

  __device__ void drop(Pack& values, int64_t index) const {
    Pack factors;
    if (kWhole) {
      const RandomBits bits = philox(seed, step, mask.site, static_cast<uint64_t>(first + index) / kPack);
      for (int i = 0; i < kPack; ++i) factors[i] = bits.half_word(i) >= mask.threshold ? mask.scale : 0;
    } else {
      mask.factors(index, factors);
    }
    for (int i = 0; i < kPack; ++i) values[i] *= factors[i];
  }
};

template <class T, int kPacks, bool kWhole>
__global__ void __launch_bounds__(kBlock)
    add_norm(T* sum, T* out, float2* statistics, const T* residual, const T* branch, const T* weight,
             const T* bias, Layout layout, const __grid_constant__ DropoutMask mask, float epsilon) {
  const Row<kWhole> row(layout, row_index());
  Stored<T> added[kPacks], before[kPacks] = {};
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    added[p] = row.template fetch<true>(branch + row.start, p);
    if (residual != nullptr) before[p] = row.template fetch<true>(residual + row.start, p);
  }
  const Dropper<kWhole> dropper(mask);
  Pack x[kPacks];
  float total = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    unpack(x[p], added[p]);
    if (mask.is_active()) dropper.drop(x[p], row.start + row.column(p));
    for (int i = 0; i < kPack; ++i) x[p][i] += static_cast<float>(before[p].element[i]);
    // Backward sees the sum as it is stored, so that is what gets normalised.
    const Stored<T> stored = rounded<T>(x[p]);
    row.store(sum + row.start, p, stored, /*is_for_later=*/true);
    unpack(x[p], stored);
    for (const float value : x[p]) total += value;
  }
  const float share = __fdividef(1, layout.width);
  const float mean = layout.centered ? reduce_row(total, Plus()) / layout.width : 0;

  float squares = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    for (int i = 0; i < kPack; ++i) {
      x[p][i] -= mean;
      if (row.has(p, i)) squares += x[p][i] * x[p][i];
    }
  }
  const float inverse = rsqrtf(reduce_row(squares, Plus()) * share + epsilon);
  if (threadIdx.x == 0 && row.has(0)) statistics[row.index] = {mean, inverse};

#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    Pack scale, shift = {};
    unpack(scale, row.fetch(weight, p));
    if (bias != nullptr) unpack(shift, row.fetch(bias, p));
    for (int i = 0; i < kPack; ++i) x[p][i] = x[p][i] * inverse * scale[i] + shift[i];
    row.store(out + row.start, p, rounded<T>(x[p]));
  }
}

// Adds up the packs of the threads that share threadIdx.x, in a fixed order, into `count` sums at most.
HEED_DEVICE void sum_down(float* sums, int count, Pack& values) {
  __shared__ Stored<float> of_thread[kBlock];
  const int self = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  for (int lanes = blockDim.x; lanes < 32; lanes *= 2) {
    for (float& value : values) value += exchange(value, lanes);
  }
  __syncthreads();  // The previous call's readers must be done.
  of_thread[self] = rounded<float>(values);
  __syncthreads();
  for (int column = self; column < min(count, static_cast<int>(blockDim.x) * kPack); column += threads) {
    float sum = 0;
    for (int first = 0; first < threads; first += max(blockDim.x, 32))
      sum += reinterpret_cast<const float*>(of_thread + first)[column];
    sums[column] = sum;
  }
}

// Keeps the compiler from holding on to floats that it has made of these.
template <class T>
HEED_DEVICE void forget_conversions(Stored<T>& stored) {
  for (int i = 0; i < sizeof(stored) / 4; ++i)
    asm volatile("" : "+r"(reinterpret_cast<uint32_t*>(&stored)[i]));
}

// A block takes many rows, so that each thread can sum the parameters' gradients for its own columns.
// `sums` counts those that are wanted: the weight's, then the bias's.
template <class T, int kPacks, bool kWhole>
__global__ void __launch_bounds__(kBlock, kPacks == 1 ? 2 : 1)
    add_norm_backward(T* d_residual, T* d_branch, float* partial, const T* d_sum, const T* d_out,
                      const T* sum, const float2* statistics, const T* weight, Layout layout,
                      const __grid_constant__ DropoutMask mask, int sums) {
  const float share = __fdividef(1, layout.width);
  Pack d_scale[kPacks] = {}, d_shift[kPacks] = {};
  for (int64_t index = row_index(); index - threadIdx.y < layout.rows; index += gridDim.x * blockDim.y) {
    const Row<kWhole> row(layout, index);
    const float2 moments = index < layout.rows ? statistics[row.index] : float2{};
    Stored<T> x[kPacks], arrived[kPacks], passed[kPacks] = {};
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      x[p] = row.template fetch<true>(sum + row.start, p);
      arrived[p] = row.template fetch<true>(d_out + row.start, p);
      if (d_sum != nullptr) passed[p] = row.template fetch<true>(d_sum + row.start, p);
    }
    // Registers have no room for the next row, but L2 has.
    const Row<kWhole> next(layout, index + gridDim.x * blockDim.y);
    for (const T* from : {sum, d_out, d_sum}) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        if (from != nullptr) next.prefetch(from + next.start, p);
      }
    }
    // Calls use(element, normalised x, d_out, weight). Floats would not fit the registers, so both walks
    // convert.
    const auto walk = [&](int p, const auto& use) {
      const Stored<T> scale = row.fetch(weight, p);
      for (int i = 0; i < kPack; ++i) {
        use(i, (static_cast<float>(x[p].element[i]) - moments.x) * moments.y,
            static_cast<float>(arrived[p].element[i]), static_cast<float>(scale.element[i]));
      }
    };
    float2 along = {};  // the gradient's parts along the vector of ones and along the normalised row
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      walk(p, [&](int i, float normal, float dy, float scale) {
        d_scale[p][i] += dy * normal;
        d_shift[p][i] += dy;
        along.x += dy * scale;
        along.y += dy * scale * normal;
      });
    }
    along = reduce_row(along, Plus());
    along = {layout.centered ? along.x * share : 0, along.y * share};
    const Dropper<kWhole> dropper(mask);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (kPacks > 1) forget_conversions(x[p]), forget_conversions(arrived[p]);
      Pack dx;
      unpack(dx, passed[p]);
      walk(p, [&](int i, float normal, float dy, float scale) {
        dx[i] += moments.y * (dy * scale - along.x - normal * along.y);
      });
      row.store(d_residual + row.start, p, rounded<T>(dx), mask.is_active());
      if (!mask.is_active()) continue;
      dropper.drop(dx, row.start + row.column(p));
      row.store(d_branch + row.start, p, rounded<T>(dx));
    }
  }
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int first = p * blockDim.x * kPack;
    if (sums > 0) sum_down(partial + blockIdx.x * layout.width + first, layout.width - first, d_scale[p]);
    if (sums > 1)
      sum_down(partial + (gridDim.x + blockIdx.x) * layout.width + first, layout.width - first, d_shift[p]);
  }
}

Layout layout_of(const Tensor& sum, NormKind kind) {
  return {rows_of(sum), static_cast<int>(sum.size(-1)), kind == NormKind::layer};
}

dim3 block_for(const Layout& layout, int packs, int threads = kThreads) {
  return row_block(ceil_div(layout.width, packs * kPack), kBlock, threads);
}

// Calls body.operator()<T, kPacks, kWhole>(). Several packs to a thread keep a row within a warp, where
// sums need no barrier, and leave fewer threads idle.
template <class Body>
void with_variant(const Layout& layout, const DropoutMask& mask, std::initializer_list<Tensor> tensors,
                  const Body& body) {
  const bool is_whole = layout.width % kPack == 0 && (!mask.is_active() || mask.per_example % kPack == 0) &&
                        std::ranges::all_of(tensors, is_aligned);
  with_float(tensors.begin()->dtype(), [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      const auto room = [&](int packs) { return packs * block_for(layout, packs).x; };
      if (is_whole && layout.width > 16 * kPack && layout.width <= 2 * kBlock * kPack) {
        return room(3) <= room(2) ? body.template operator()<T, 3, true>()
                                  : body.template operator()<T, 2, true>();
      }
    }
    if (layout.width > kBlock * kPack) return body.template operator()<T, kWidePacks, false>();
    is_whole ? body.template operator()<T, 1, true>() : body.template operator()<T, 1, false>();
  });
}

}  // namespace

void AddNorm::cuda() const {
  const Layout layout = layout_of(sum, kind);
  const DropoutMask mask(dropout, sum.count());
  with_variant(
      layout, mask, {sum, out, residual, branch, weight, bias}, [&]<class T, int kPacks, bool kWhole>() {
        start("norm", add_norm<T, kPacks, kWhole>, grid_of_rows(layout.rows, block_for(layout, kPacks, 128)),
              sum.data<T>(), out.data<T>(), static_cast<float2*>(statistics.raw()), residual.data<T>(),
              branch.data<T>(), weight.data<T>(), bias.data<T>(), layout, mask, epsilon);
      });
}

void AddNormBackward::cuda() const {
  const Layout layout = layout_of(sum, kind);
  const DropoutMask mask(dropout, sum.count());
  with_variant(
      layout, mask, {sum, d_residual, d_branch, d_sum, d_out, weight},
      [&]<class T, int kPacks, bool kWhole>() {
        Grid grid = grid_of_rows(layout.rows, block_for(layout, kPacks));
        const int resident = (kPacks == 1 ? 2 : 1) * kBlock / (grid.threads.x * grid.threads.y);
        grid.blocks.x = std::min<unsigned>(grid.blocks.x, resident * gpu_info().multiprocessors);
        const Tensor partial = Tensor::empty({2, grid.blocks.x, layout.width}, DType::f32, Device::cuda);
        start("norm backward", add_norm_backward<T, kPacks, kWhole>, grid, d_residual.data<T>(),
              d_branch.data<T>(), partial.data<float>(), d_sum.data<T>(), d_out.data<T>(), sum.data<T>(),
              static_cast<const float2*>(statistics.raw()), weight.data<T>(), layout, mask,
              d_bias     ? 2
              : d_weight ? 1
                         : 0);
        add_parameter_gradients(partial);
      });
}

}  // namespace heed
