// The portable kernels in fp32. Every shape fits in 99 KiB of shared memory.
#include "kernels/attention/softmax/portable_backward.cuh"
#include "kernels/attention/softmax/portable_forward.cuh"

namespace heed::flash {

void tf32_forward(const AttentionForward& forward) {
  forward_with<float, TileShape<32, 16, 4, 64, 3>, TileShape<64, 32, 4, 32, 2>, TileShape<128, 16, 4, 32, 2>,
               TileShape<256, 16, 4, 16, 2>>(forward);
}

void tf32_backward(const AttentionBackward& backward) {
  backward_with<float, TileShape<32, 16, 4, 64, 3>, TileShape<64, 16, 4, 32, 3>, TileShape<128, 16, 4, 16, 2>,
                Holding<TileShape<256, 16, 2, 16, 1>, 4>>(backward);
}

}  // namespace heed::flash
