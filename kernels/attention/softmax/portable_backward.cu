// The portable tier's backward. Its shapes are listed by width, and then by speed.
#include "kernels/attention/softmax/portable_backward.cuh"

namespace heed::flash {

void portable_backward(const AttentionBackward& backward) {
  const auto run = [&]<class T>(T) {
    backward_with<T, TileShape<32, 32, 4, 64, 2>, TileShape<64, 32, 4, 64, 2>, TileShape<64, 16, 4, 64, 2>,
                  Lean<Holding<TileShape<96, 16, 8, 64, 1>>>,
                  Lean<Holding<TileShape<128, 16, 8, 64, 1>, 1, 32>>, TileShape<128, 16, 8, 64, 1>,
                  Holding<TileShape<128, 16, 8, 64, 1>, 1, 32>, TileShape<128, 16, 4, 32, 2>,
                  Lean<Holding<TileShape<256, 16, 4, 32, 1>, 2>>, Holding<TileShape<256, 16, 4, 32, 1>, 2>>(
        backward);
  };
  backward.call.q.dtype() == DType::f16 ? run(Float16()) : run(BFloat16());
}

}  // namespace heed::flash
