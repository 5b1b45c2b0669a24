// A thread owns a pack of channels. It reads a token once for each tap, and the cache serves all but the
// first.
#include "kernels/convolution.h"
#include "kernels/gpu/cuda.cuh"
#include "kernels/sum.h"

namespace heed {
namespace {

template <class T>
struct Inputs {
  const T *x, *weight;
  TapReach reach;
  int64_t tokens;
  int heads, size, activated_heads, first_unit_head;

  explicit Inputs(const ConvolutionCall& call)
      : x(call.x.data<T>()),
        weight(call.weight.data<T>()),
        reach(call),
        tokens(call.x.size(0) * call.x.size(1)),
        heads(static_cast<int>(call.x.size(2))),
        size(static_cast<int>(call.x.size(3))),
        activated_heads(heads - static_cast<int>(call.plain_heads)),
        first_unit_head(heads - static_cast<int>(call.unit_heads)) {}

  HEED_HOST_DEVICE int channels() const { return heads * size; }
  Grid grid() const { return grid_of_rows(tokens * heads, row_block(ceil_div(size, kPack), kThreads)); }
};

// A row of threads owns a head. It writes the result, or with a `d_out`, the gradient of the convolution's
// sums.
template <class T>
__global__ void __launch_bounds__(kThreads) convolve(T* out, const T* d_out, const Inputs<T> in) {
  const bool exists = row_index() < in.tokens * in.heads;
  const int64_t row = exists ? row_index() : 0, token = row / in.heads;
  const int head = row - token * in.heads, column = threadIdx.x * kPack,
            count = exists ? in.size - column : 0;
  const int64_t own = row * in.size + column;
  Pack sums = {}, y, d = {};
  if (d_out != nullptr) load(d, d_out + own, count);
  if (in.weight == nullptr) load(sums, in.x + own, count);
#pragma unroll 4
  for (int back = in.weight != nullptr ? in.reach(token, -1) : 0; back-- > 0;) {
    Pack x, tap;
    load(x, in.x + own - int64_t{back} * in.channels(), count);
    load(tap, in.weight + (in.reach.taps - 1 - back) * in.channels() + head * in.size + column, count);
    for (int i = 0; i < kPack; ++i) sums[i] += tap[i] * x[i];
  }
  const bool is_activated = head < in.activated_heads;
  float2 dots = {};  // y·y and d·y
  for (int i = 0; i < kPack; ++i) {
    y[i] = is_activated ? silu_of(sums[i]) : sums[i];
    dots.x += y[i] * y[i], dots.y += d[i] * y[i];
  }
  if (in.first_unit_head < in.heads) dots = reduce_row(dots, Plus());
  const float inverse = head >= in.first_unit_head ? rsqrtf(dots.x + ConvolutionCall::kEpsilon) : 1;
  for (int i = 0; i < kPack; ++i) {
    if (head >= in.first_unit_head) d[i] -= dots.y * inverse * inverse * y[i];
    y[i] = inverse * (d_out == nullptr ? y[i] : is_activated ? d[i] * silu_slope(sums[i]) : d[i]);
  }
  store(out + own, y, count);
}

constexpr int kTapsAtOnce = 4;

// A block takes some channels of a run of tokens, so that each thread can sum the weight's gradient for its
// own.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    spread(T* dx, float* partial, const T* d_sums, const Inputs<T> in) {
  const int channels = in.channels(), taps = in.reach.taps;
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) * kPack, count = channels - column;
  const int64_t run = ceil_div(in.tokens, gridDim.y), end = min(in.tokens, (blockIdx.y + 1) * run);
  for (int first = 0; first < taps; first += kTapsAtOnce) {
    Pack d_taps[kTapsAtOnce] = {};
    for (int64_t token = blockIdx.y * run + threadIdx.y; token < end; token += blockDim.y) {
      const int64_t own = token * channels + column;
      const int reach = in.reach(token, 1);
      Pack x, d = {};
      load(x, in.x + own, count);
      const auto take = [&](int ahead, Pack& later) {
        Pack tap;
        load(later, d_sums + own + int64_t{ahead} * channels, count);
        load(tap, in.weight + (taps - 1 - ahead) * channels + column, count);
        for (int i = 0; i < kPack; ++i) d[i] += tap[i] * later[i];
      };
      Pack later;
#pragma unroll
      for (int n = 0; n < kTapsAtOnce; ++n) {
        if (first + n >= reach) break;
        take(first + n, later);
        for (int i = 0; i < kPack; ++i) d_taps[n][i] += x[i] * later[i];
      }
      if (first > 0) continue;  // The first round has written dx, from all the taps.
      for (int ahead = kTapsAtOnce; ahead < reach; ++ahead) take(ahead, later);
      store(dx + own, d, count);
    }
#pragma unroll
    for (int n = 0; n < kTapsAtOnce; ++n) {
      if (first + n >= taps) break;
      reduce_column<kThreads>(d_taps[n]);
      const int64_t tap = int64_t{blockIdx.y} * taps + taps - 1 - (first + n);
      if (threadIdx.y == 0) store(partial + tap * channels + column, d_taps[n], count);
    }
  }
}

}  // namespace

void Convolve::cuda() const {
  with_float(out.dtype(), [&]<class T>(T) {
    const Inputs<T> in(call);
    start("convolution", convolve<T>, in.grid(), out.data<T>(), static_cast<const T*>(nullptr), in);
  });
}

void ConvolveBackward::cuda() const {
  with_float(dx.dtype(), [&]<class T>(T) {
    const Inputs<T> in(call);
    const Tensor d_sums = call.weight ? empty_like(dx) : dx;
    start("convolution backward", convolve<T>, in.grid(), d_sums.data<T>(), d_out.data<T>(), in);
    if (!call.weight) return;
    const Tensor partial = Tensor::empty({parts(), call.weight.count()}, DType::f32, Device::cuda);
    const dim3 block = row_block(ceil_div(in.channels(), kPack), 32);
    const dim3 blocks(ceil_div(in.channels(), block.x * kPack), parts());
    start("convolution backward", spread<T>, {blocks, block}, dx.data<T>(), partial.data<float>(),
          d_sums.data<T>(), in);
    if (d_weight) add_column_sums(d_weight, partial);
  });
}

}  // namespace heed
