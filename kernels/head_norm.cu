// A row of threads owns a head, and a thread the same pack of each half of it, which RoPE pairs. A row lies
// within a warp, so its sums need no barrier.
#include "kernels/gpu/cuda.cuh"
#include "kernels/head_norm.h"
#include "kernels/sum.h"

namespace heed {
namespace {

static_assert(kMaxHeadNormSize / 2 <= 32 * kPack);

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
  int64_t rows;
  int heads, length, size;
  float epsilon;

  template <class Kernel>
  explicit Inputs(const Kernel& k)
      : x(k.x),
        weight(k.weight.template data<T>()),
        sinusoids(k.sinusoids.template data<float>()),
        rows(rows_of(k.x)),
        heads(static_cast<int>(k.x.size(1))),
        length(static_cast<int>(k.x.size(2))),
        size(static_cast<int>(k.x.size(3))),
        epsilon(k.epsilon) {}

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

  template <class Element>
  HEED_DEVICE void write(Element* head, const Halves& values) const {
    store(head + column(0), values[0], count(0));
    store(head + column(1), values[1], count(1));
  }

  // Divides a head by its RMS, and returns 1 / RMS. Every thread of the warp must come here.
  HEED_DEVICE float normalize(Halves& values) const {
    float squares = 0;
    for (int i = 0; i < kPack; ++i) squares += values[0][i] * values[0][i] + values[1][i] * values[1][i];
    const float inverse = rsqrtf(reduce_row(squares, Plus()) / size + epsilon);
    for (int i = 0; i < kPack; ++i) values[0][i] *= inverse, values[1][i] *= inverse;
    return inverse;
  }

  // A `direction` of -1 rotates back.
  HEED_DEVICE void rotate(Halves& values, int64_t position, float direction) const {
    if (sinusoids == nullptr) return;
    Halves waves;
    read(sinusoids + position * size).unpack_to(waves);
    for (int i = 0; i < kPack; ++i) {
      const float first = values[0][i], second = values[1][i], sine = direction * waves[1][i];
      values[0][i] = first * waves[0][i] - second * sine;
      values[1][i] = second * waves[0][i] + first * sine;
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) head_norm(const Strided out, const Inputs<T> in) {
  const bool exists = row_index() < in.rows;
  const HeadRow row(exists ? row_index() : 0, in.heads, in.length);
  Halves values, scale;
  const StoredHalves<T> x = in.read(row.in<T>(in.x), exists), weight = in.read(in.weight);
  x.unpack_to(values);
  weight.unpack_to(scale);
  in.normalize(values);
  for (int i = 0; i < kPack; ++i) values[0][i] *= scale[0][i], values[1][i] *= scale[1][i];
  in.rotate(values, row.position, 1);
  if (exists) in.write(row.in<T>(out), values);
}

// A block takes many rows, so that each thread can sum the weight's gradient for its own columns.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    head_norm_backward(const Strided dx, float* partial, const Strided d_out, const Inputs<T> in) {
  Halves scale, d_scale = {};
  in.read(in.weight).unpack_to(scale);
  for (int64_t r = row_index(); r - threadIdx.y < in.rows; r += gridDim.x * blockDim.y) {
    const bool exists = r < in.rows;
    const HeadRow row(exists ? r : 0, in.heads, in.length);
    Halves normal, d;
    const StoredHalves<T> x = in.read(row.in<T>(in.x), exists), dy = in.read(row.in<T>(d_out), exists);
    x.unpack_to(normal);
    dy.unpack_to(d);
    in.rotate(d, row.position, -1);
    const float inverse = in.normalize(normal);
    float along = 0;  // the gradient's part along the normalised head
    for (int which = 0; which < 2; ++which) {
      for (int i = 0; i < kPack; ++i) {
        d_scale[which][i] += d[which][i] * normal[which][i];
        d[which][i] *= scale[which][i];
        along += d[which][i] * normal[which][i];
      }
    }
    along = reduce_row(along, Plus()) / in.size;
    for (int which = 0; which < 2; ++which) {
      for (int i = 0; i < kPack; ++i) d[which][i] = inverse * (d[which][i] - normal[which][i] * along);
    }
    if (exists) in.write(row.in<T>(dx), d);
  }
  reduce_column<kThreads>(d_scale[0]);
  reduce_column<kThreads>(d_scale[1]);
  if (threadIdx.y == 0) in.write(partial + blockIdx.x * in.size, d_scale);
}

}  // namespace

void HeadNorm::cuda() const {
  with_float(x.dtype(), [&]<class T>(T) {
    const Inputs<T> in(*this);
    start("qk_norm", head_norm<T>, grid_of_rows(in.rows, in.block()), Strided(out), in);
  });
}

void HeadNormBackward::cuda() const {
  const Tensor partial = Tensor::empty({parts(), x.size(3)}, DType::f32, Device::cuda);
  with_float(x.dtype(), [&]<class T>(T) {
    const Inputs<T> in(*this);
    start("qk_norm backward", head_norm_backward<T>, {static_cast<unsigned>(parts()), in.block()},
          Strided(dx), partial.data<float>(), Strided(d_out), in);
  });
  if (d_weight) add_column_sums(d_weight, partial);
}

}  // namespace heed
