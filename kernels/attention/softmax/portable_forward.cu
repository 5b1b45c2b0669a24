// The portable tier's forward. Its shapes are listed by width, and then by speed.
#include "kernels/attention/softmax/portable_forward.cuh"

namespace heed::flash {

void portable_forward(const AttentionForward& forward) {
  const auto run = [&]<class T>(T) {
    forward_with<T, TileShape<32, 32, 4, 64, 4>, TileShape<64, 32, 4, 64, 3>,
                 Lean<TileShape<96, 32, 4, 64, 2>>, Lean<TileShape<128, 32, 4, 64, 2>>,
                 TileShape<128, 32, 4, 64, 2>, TileShape<128, 16, 4, 64, 2>,
                 Lean<Holding<TileShape<256, 16, 4, 64, 2>>>, TileShape<256, 16, 4, 32, 2>>(forward);
  };
  forward.call.q.dtype() == DType::f16 ? run(Float16()) : run(BFloat16());
}

}  // namespace heed::flash
