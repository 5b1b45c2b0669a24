// A row of threads owns a row of x, and a thread one pack of it.
#include "kernels/gated_norm.h"
#include "kernels/gpu/cuda.cuh"
#include "kernels/sum.h"

namespace heed {
namespace {

constexpr int kMostThreads = GatedNormCall::kWidest / kPack;

template <class T>
struct Inputs {
  const T *x, *gate, *weight;
  int64_t rows;
  int size;
  GateKind kind;
  float epsilon;

  explicit Inputs(const GatedNormCall& call)
      : x(call.x.data<T>()),
        gate(call.gate.data<T>()),
        weight(call.weight.data<T>()),
        rows(rows_of(call.x)),
        size(static_cast<int>(call.x.size(-1))),
        kind(call.kind),
        epsilon(call.epsilon) {}

  dim3 block() const { return row_block(ceil_div(size, kPack), kMostThreads); }

  // Where this thread's pack of a row starts, and how many elements the row has from there on.
  HEED_DEVICE int64_t offset(int64_t row) const { return row * size + threadIdx.x * kPack; }
  HEED_DEVICE int count(int64_t row) const {
    return row < rows ? size - static_cast<int>(threadIdx.x) * kPack : 0;
  }

  // Reads a row, divides x by its RMS, and returns 1 / RMS. Every thread of the block must come here.
  HEED_DEVICE float read(Pack& normal, Pack& gates, int64_t row) const {
    const Stored<T> of_x = fetch(x + offset(row), count(row)),
                    of_gate = fetch(gate + offset(row), count(row));
    unpack(normal, of_x), unpack(gates, of_gate);
    float squares = 0;
    for (int i = 0; i < kPack; ++i) squares += normal[i] * normal[i];
    const float inverse = rsqrtf(reduce_row(squares, Plus()) / size + epsilon);
    for (int i = 0; i < kPack; ++i) normal[i] *= inverse;
    return inverse;
  }
};

template <class T>
__global__ void __launch_bounds__(kMostThreads) gated_norm(T* out, const Inputs<T> in) {
  Pack y, gates, scale;
  load(scale, in.weight + in.offset(0), in.count(0));
  in.read(y, gates, row_index());
  for (int i = 0; i < kPack; ++i) y[i] *= scale[i] * Opening(gates[i], in.kind).value;
  store(out + in.offset(row_index()), y, in.count(row_index()));
}

// A block takes many rows, so that each thread can sum the weight's gradient for its own columns.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    gated_norm_backward(T* dx, T* d_gate, float* partial, const T* d_out, const Inputs<T> in) {
  Pack scale, d_scale = {};
  load(scale, in.weight + in.offset(0), in.count(0));
  for (int64_t row = row_index(); row - threadIdx.y < in.rows; row += gridDim.x * blockDim.y) {
    Pack normal, gates, d;
    const Stored<T> arrived = fetch(d_out + in.offset(row), in.count(row));
    const float inverse = in.read(normal, gates, row);
    unpack(d, arrived);
    float along = 0;  // the gradient's part along the normalised row
    for (int i = 0; i < kPack; ++i) {
      const Opening gate(gates[i], in.kind);
      gates[i] = d[i] * normal[i] * scale[i] * gate.slope;
      d_scale[i] += d[i] * gate.value * normal[i];
      d[i] *= gate.value * scale[i];
      along += d[i] * normal[i];
    }
    store(d_gate + in.offset(row), gates, in.count(row));
    along = reduce_row(along, Plus()) / in.size;
    for (int i = 0; i < kPack; ++i) d[i] = inverse * (d[i] - normal[i] * along);
    store(dx + in.offset(row), d, in.count(row));
  }
  reduce_column<kMostThreads>(d_scale);
  if (threadIdx.y == 0)
    store(partial + in.offset(blockIdx.x), d_scale, in.size - static_cast<int>(in.offset(0)));
}

}  // namespace

void GatedNorm::cuda() const {
  with_float(out.dtype(), [&]<class T>(T) {
    const Inputs<T> in(call);
    start("gated norm", gated_norm<T>, grid_of_rows(in.rows, in.block()), out.data<T>(), in);
  });
}

void GatedNormBackward::cuda() const {
  const Tensor partial = Tensor::empty({parts(), dx.size(-1)}, DType::f32, Device::cuda);
  with_float(dx.dtype(), [&]<class T>(T) {
    const Inputs<T> in(call);
    start("gated norm backward", gated_norm_backward<T>, {static_cast<unsigned>(parts()), in.block()},
          dx.data<T>(), d_gate.data<T>(), partial.data<float>(), d_out.data<T>(), in);
  });
  if (d_weight) add_column_sums(d_weight, partial);
}

}  // namespace heed
