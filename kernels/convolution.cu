// A thread owns a pack of channels. In the usual call it slides a window along a run of tokens, so forward
// and backward each make one pass over memory. The other kernels take any call: they read a token once for
// each tap, and the cache serves all but the first.
#include "kernels/convolution.h"
#include "kernels/gpu/raw_pack.cuh"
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

constexpr int kWindow = ConvolutionCall::kWindow, kSliders = 128;

// A row of threads owns a head for `run` tokens. It writes the result, or with kBackward dx and its run's
// part of the weight's gradient. It starts a window early to fill it, and in backward goes on for another to
// complete dx.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kSliders, kBackward ? 3 : 4)
    slide(T* out, float* partial, const T* d_out, const Inputs<T> in, int run) {
  __shared__ RawPack<T> staged[2][kWindow][1 + kBackward][kSliders];  // Each thread has its own.
  const int self = threadIdx.y * blockDim.x + threadIdx.x, channels = in.channels(), taps = in.reach.taps;
  const int64_t part = row_index() / in.heads, first = part * run - kWindow;
  const int head = row_index() % in.heads, column = head * in.size + threadIdx.x * kPack;
  // Steps count from `first`. Those from `low` to `high` have a token.
  const bool exists = first + kWindow < in.tokens && threadIdx.x * kPack < in.size;
  const int steps = run + (kBackward ? 2 : 1) * kWindow, low = part == 0 ? kWindow : 0;
  const int high = exists ? min(int64_t{steps}, in.tokens - first) : 0;
  const int64_t corner = first * channels + column;
  const auto stage = [&](int top) {
    unrolled<kWindow>([&](int n) {
      const int count = top + n >= low && top + n < high ? kPack : 0;
      const int64_t own = corner + int64_t{top + n} * channels;
      auto& to = staged[top / kWindow % 2][n];
      copy_async<16>(reinterpret_cast<T*>(&to[0][self]), in.x + own, count);
      if constexpr (kBackward) copy_async<16>(reinterpret_cast<T*>(&to[1][self]), d_out + own, count);
    });
    commit_copies();
  };
  stage(0);

  Pack weights[kWindow], d_weights[kWindow] = {};  // by how far back they reach
  Pack x[kWindow] = {}, dx[kWindow] = {};          // by their step, modulo kWindow
  unrolled<kWindow>([&](int back) {
    const bool is_given = exists && in.weight != nullptr && back < taps;
    load(weights[back], in.weight + (taps - 1 - back) * channels + column, is_given ? kPack : 0);
    for (int i = 0; i < kPack && back == 0 && in.weight == nullptr; ++i) weights[0][i] = 1;
  });
  const bool is_activated = head < in.activated_heads, is_unit = head >= in.first_unit_head;
  const int length = in.reach.length;
  int position = (first + int64_t{kWindow} * length) % length, reach = 0, document = 0;
#pragma unroll 1
  for (int top = 0; top < steps; top += kWindow) {
    stage(top + kWindow);
    int documents[kWindow] = {};
    unrolled<kWindow>([&](int n) {
      if (in.reach.documents != nullptr && top + n >= low && top + n < high)
        documents[n] = in.reach.documents[first + top + n];
    });
    await_batches<1>();
    const bool is_own = top >= kWindow && top < kWindow + run;
    unrolled<kWindow>([&](int n) {
      reach = position == 0 || documents[n] != document ? 1 : min(reach + 1, taps);
      position = position + 1 == length ? 0 : position + 1, document = documents[n];
      const auto& from = staged[top / kWindow % 2][n];
      RawPack<T>(from[0][self]).to(x[n]);
      if (top == 0) return;

      Pack sums = {}, gates, y, d = {};
      if constexpr (kBackward) RawPack<T>(from[1][self]).to(d);
      const auto for_each_tap = [&](const auto& body) {
        unrolled<kWindow>([&](int back) {
          if (back == 0 || back < reach)
            unrolled<kPack>([&](int i) { body(back, (n + kWindow - back) % kWindow, i); });
        });
      };
      for_each_tap([&](int back, int earlier, int i) { sums[i] += weights[back][i] * x[earlier][i]; });
      float2 dots = {};  // y·y and d·y
      unrolled<kPack>([&](int i) {
        gates[i] = is_activated ? sigmoid_of(sums[i]) : 1, y[i] = sums[i] * gates[i];
        dots.x += y[i] * y[i], dots.y += d[i] * y[i];
      });
      if (__any_sync(~0U, is_unit)) {
        for (int lanes = 1; lanes < blockDim.x; lanes *= 2) {
          dots.x += exchange(dots.x, lanes);
          if constexpr (kBackward) dots.y += exchange(dots.y, lanes);
        }
      }
      const float inverse = is_unit ? rsqrtf(dots.x + ConvolutionCall::kEpsilon) : 1;
      const auto write = [&](int step, const Pack& values) {
        if (step >= kWindow && step < min(high, kWindow + run))
          *reinterpret_cast<Stored<T>*>(out + corner + int64_t{step} * channels) = rounded<T>(values);
      };
      if constexpr (kBackward) {
        const float along = is_unit ? dots.y * inverse * inverse : 0;
        unrolled<kPack>([&](int i) {
          d[i] = inverse * (d[i] - along * y[i]) * (gates[i] + y[i] * (1 - gates[i])), dx[n][i] = 0;
        });
        for_each_tap([&](int back, int earlier, int i) { dx[earlier][i] += weights[back][i] * d[i]; });
        if (is_own)
          for_each_tap([&](int back, int earlier, int i) { d_weights[back][i] += x[earlier][i] * d[i]; });
        write(top + n - (kWindow - 1), dx[(n + 1) % kWindow]);
      } else {
        unrolled<kPack>([&](int i) { y[i] *= inverse; });
        write(top + n, y);
      }
    });
  }
  await_copies();
  unrolled<kWindow>([&](int back) {
    if (kBackward && exists && partial != nullptr && back < taps)
      store(partial + ((part + 1) * taps - 1 - back) * channels + column, d_weights[back], kPack);
  });
}

bool slides(const ConvolutionCall& call, const Tensor& out, const Tensor& d_out = {}) {
  return call.fits_window() && call.x.count() > 0 && call.x.size(1) <= INT32_MAX && is_aligned(call.x) &&
         is_aligned(out) && is_aligned(d_out);
}

template <bool kBackward>
void start_sliding(const ConvolutionCall& call, const Tensor& out, const Tensor& d_out,
                   const Tensor& d_weight) {
  const dim3 block = row_block(call.x.size(3) / kPack, 32, kSliders);
  const int64_t tokens = call.x.size(0) * call.x.size(1), heads = call.x.size(2);
  // Backward has few and long runs, which fill a large GPU once.
  constexpr int64_t kShortest = 32, kLongest = 1 << 20, kBackwardThreads = int64_t{132} * 3 * kSliders;
  const int64_t wanted =
      kBackward ? ceil_div(tokens, std::max<int64_t>(1, kBackwardThreads / (heads * block.x))) : 0;
  const int run = round_up(std::clamp(wanted, kShortest, kLongest), kWindow);
  const int64_t parts = ceil_div(tokens, run);
  const Tensor partial =
      d_weight ? Tensor::empty({parts, d_weight.count()}, DType::f32, Device::cuda) : Tensor();
  with_float(out.dtype(), [&]<class T>(T) {
    if constexpr (sizeof(T) == 2)
      start("convolution", slide<T, kBackward>, grid_of_rows(parts * heads, block), out.data<T>(),
            partial.data<float>(), d_out.data<T>(), Inputs<T>(call), run);
  });
  if (d_weight) add_column_sums(d_weight, partial);
}

}  // namespace

void Convolve::cuda() const {
  if (slides(call, out)) return start_sliding<false>(call, out, {}, {});
  with_float(out.dtype(), [&]<class T>(T) {
    const Inputs<T> in(call);
    start("convolution", convolve<T>, in.grid(), out.data<T>(), static_cast<const T*>(nullptr), in);
  });
}

void ConvolveBackward::cuda() const {
  if (slides(call, dx, d_out)) return start_sliding<true>(call, dx, d_out, d_weight);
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
