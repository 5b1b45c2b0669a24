// A row of threads owns a group of a token's heads, which share their sinusoids, and reads each head while it
// works on the one before. A thread has the same pack of each half of a head, which RoPE pairs. A row lies
// within a warp, so its sums need no barrier.
#include "kernels/gpu/cuda.cuh"
#include "kernels/head_norm.h"
#include "kernels/sum.h"

namespace heed {
namespace {

static_assert(kMaxHeadNormSize / 2 <= 32 * kPack);

constexpr int kGroupHeads = 4;

using Halves = Pack[2];

template <class T>
struct StoredHalves {
  Stored<T> first, second;

  HEED_DEVICE void unpack_to(Halves& values) const { unpack(values[0], first), unpack(values[1], second); }
};

// What both directions read.
template <class T>
struct Inputs {
  Strided x;
  const T* weight;
  const float* sinusoids;
  int heads, length, size;
  int64_t groups;
  float epsilon;

  template <class Kernel>
  explicit Inputs(const Kernel& k)
      : x(k.x),
        weight(k.weight.template data<T>()),
        sinusoids(k.sinusoids.template data<float>()),
        heads(static_cast<int>(k.x.size(1))),
        length(static_cast<int>(k.x.size(2))),
        size(static_cast<int>(k.x.size(3))),
        groups(k.x.size(0) * length * groups_of_token()),
        epsilon(k.epsilon) {}

  HEED_HOST_DEVICE int groups_of_token() const { return (heads + kGroupHeads - 1) / kGroupHeads; }

  // A group's first head. Past the last group it is one that does not exist.
  HEED_DEVICE HeadRow first_of(int64_t group) const {
    HeadRow row(group < groups ? group : 0, groups_of_token(), length);
    row.head = group < groups ? row.head * kGroupHeads : heads;
    return row;
  }

  // The first half of an odd size is the longer one.
  HEED_HOST_DEVICE int half() const { return (size + 1) / 2; }
  dim3 block() const { return row_block(ceil_div(half(), kPack), 32); }

  // Where this thread's pack of a half starts, and how many elements the half has from there on.
  HEED_DEVICE int column(int which) const { return which * half() + static_cast<int>(threadIdx.x) * kPack; }
  HEED_DEVICE int count(int which) const { return (which == 0 ? half() : size) - column(which); }

  // Zeros, unless the head `exists`.
  template <class Element>
  HEED_DEVICE StoredHalves<Element> read(const Element* head, bool exists = true) const {
    return {fetch(head + column(0), exists ? count(0) : 0), fetch(head + column(1), exists ? count(1) : 0)};
  }

  HEED_DEVICE StoredHalves<T> read(const Strided& from, const HeadRow& row, bool is_wanted = true) const {
    return read(row.in<T>(from), is_wanted && row.head < heads);
  }

  HEED_DEVICE void read_sinusoids(Halves& waves, int64_t position) const {
    if (sinusoids != nullptr) read(sinusoids + position * size).unpack_to(waves);
  }

  template <class Element>
  HEED_DEVICE void write(Element* head, const Halves& values) const {
    store(head + column(0), values[0], count(0));
    store(head + column(1), values[1], count(1));
  }

  // Over a head, of which this thread has summed its part. Every thread of the warp must come here.
  HEED_DEVICE float mean(float part) const { return __fdividef(reduce_row(part, Plus()), size); }

  // Divides a head by its RMS, and returns 1 / RMS.
  HEED_DEVICE float normalize(Halves& values) const {
    float squares = 0;
    for (int i = 0; i < kPack; ++i) squares += values[0][i] * values[0][i] + values[1][i] * values[1][i];
    const float inverse = rsqrtf(mean(squares) + epsilon);
    for (int i = 0; i < kPack; ++i) values[0][i] *= inverse, values[1][i] *= inverse;
    return inverse;
  }

  // A `direction` of -1 rotates back.
  HEED_DEVICE void rotate(Halves& values, const Halves& waves, float direction) const {
    if (sinusoids == nullptr) return;
    for (int i = 0; i < kPack; ++i) {
      const float first = values[0][i], second = values[1][i], sine = direction * waves[1][i];
      values[0][i] = first * waves[0][i] - second * sine;
      values[1][i] = second * waves[0][i] + first * sine;
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) head_norm(const Strided out, const Inputs<T> in) {
  HeadRow ahead = in.first_of(row_index());
  StoredHalves<T> x = in.read(in.x, ahead);
  Halves scale, waves;
  in.read_sinusoids(waves, ahead.position);
  in.read(in.weight).unpack_to(scale);
#pragma unroll 1
  for (int left = kGroupHeads - 1; left >= 0; --left) {
    const HeadRow row = ahead;
    Halves values;
    x.unpack_to(values);
    ++ahead.head;
    x = in.read(in.x, ahead, left > 0);
    in.normalize(values);
    for (int i = 0; i < kPack; ++i) values[0][i] *= scale[0][i], values[1][i] *= scale[1][i];
    in.rotate(values, waves, 1);
    if (row.head < in.heads) in.write(row.in<T>(out), values);
  }
}

template <class T>
constexpr int kResidentBlocks = sizeof(T) == 2 ? 2 : 1;

// A block takes many groups, so that each thread can sum the weight's gradient for its own columns.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    head_norm_backward(const Strided dx, float* partial, const Strided d_out, const Inputs<T> in) {
  Halves d_scale = {};
  const StoredHalves<T> scale = in.read(in.weight);
  for (int64_t group = row_index(); group - threadIdx.y < in.groups; group += gridDim.x * blockDim.y) {
    HeadRow ahead = in.first_of(group);
    StoredHalves<T> x = in.read(in.x, ahead), dy = in.read(d_out, ahead);
    Halves waves;
    in.read_sinusoids(waves, ahead.position);
#pragma unroll 1
    for (int left = kGroupHeads - 1; left >= 0; --left) {
      const HeadRow row = ahead;
      Halves normal, d;
      x.unpack_to(normal);
      dy.unpack_to(d);
      ++ahead.head;
      x = in.read(in.x, ahead, left > 0), dy = in.read(d_out, ahead, left > 0);
      in.rotate(d, waves, -1);
      const float inverse = in.normalize(normal);
      float along = 0;  // the gradient's part along the normalised head
      for (int which = 0; which < 2; ++which) {
        for (int i = 0; i < kPack; ++i) {
          d_scale[which][i] += d[which][i] * normal[which][i];
          d[which][i] *= static_cast<float>((which == 0 ? scale.first : scale.second).element[i]);
          along += d[which][i] * normal[which][i];
        }
      }
      along = in.mean(along);
      for (int which = 0; which < 2; ++which) {
        for (int i = 0; i < kPack; ++i) d[which][i] = inverse * (d[which][i] - normal[which][i] * along);
      }
      if (row.head < in.heads) in.write(row.in<T>(dx), d);
    }
  }
  reduce_column<kThreads>(d_scale[0]);
  reduce_column<kThreads>(d_scale[1]);
  if (threadIdx.y == 0) in.write(partial + blockIdx.x * in.size, d_scale);
}

}  // namespace

void HeadNorm::cuda() const {
  with_float(x.dtype(), [&]<class T>(T) {
    const Inputs<T> in(*this);
    start("qk_norm", head_norm<T>, grid_of_rows(in.groups, in.block()), Strided(out), in);
  });
}

void HeadNormBackward::cuda() const {
  with_float(x.dtype(), [&]<class T>(T) {
    const Inputs<T> in(*this);
    const int64_t blocks = std::min<int64_t>(parts(), kResidentBlocks<T> * gpu_info().multiprocessors);
    const Tensor partial = Tensor::empty({blocks, x.size(3)}, DType::f32, Device::cuda);
    start("qk_norm backward", head_norm_backward<T>, {static_cast<unsigned>(blocks), in.block()}, Strided(dx),
          partial.data<float>(), Strided(d_out), in);
    if (d_weight) add_column_sums(d_weight, partial);
  });
}

}  // namespace heed
