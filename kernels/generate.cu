#include "kernels/generate.h"
#include "kernels/gpu/cuda.cuh"

namespace heed {
namespace {

template <class ValueAt>
__global__ void write_values(float* out, int64_t count, ValueAt value_at) {
  if (thread_index() < count) out[thread_index()] = value_at(thread_index());
}

}  // namespace

void Generate::cuda() const {
  const auto write = [&]<class ValueAt>(const ValueAt& value_at) {
    start("generate", write_values<ValueAt>, grid_of(out.count()), out.data<float>(), out.count(), value_at);
  };
  std::visit(write, formula);
}

}  // namespace heed
