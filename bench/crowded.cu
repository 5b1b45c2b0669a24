// Times the fused matmul of GPT-2's MLP alone, and beside a kernel that holds 16 multiprocessors, as NCCL's
// do.
#include <algorithm>
#include <cstdio>

#include "core/allocator.h"
#include "kernels/fused/fused.h"
#include "kernels/generate.h"
#include "kernels/gpu/cuda.cuh"
#include "kernels/map.h"

namespace {

__global__ void hold(int64_t cycles) {
  for (const int64_t start = clock64(); clock64() - start < cycles;) __nanosleep(1000);
}

}  // namespace

int main() {
  using namespace heed;
  constexpr int64_t kRows = 32768, kWidth = 768, kRounds = 21, kHeldCycles = 5'000'000;
  Pool pool;
  const AllocatorScope from_pool(pool);
  const Stream main(Device::cuda), other(Device::cuda);
  const StreamScope on_main(main);
  const auto random = [](const Shape& shape) {
    const Tensor x = Tensor::empty(shape, DType::f32, Device::cuda);
    launch(Generate{x, Normal{1, 1, 0, 0.1F}});
    return cast(x, DType::bf16);
  };
  const Tensor x = random({kRows, kWidth}), weight = random({4 * kWidth, kWidth});
  const Tensor hidden = random({kRows, 4 * kWidth}), out = random({kRows, 4 * kWidth});
  for (const unsigned held : {0, 16}) {
    std::vector<double> times;
    for (int round = 0; round < kRounds; ++round) {
      check_cuda(cudaDeviceSynchronize(), "a round");
      {
        const StreamScope on_other(other);
        start("holding", hold, {held, 512, 100 << 10}, kHeldCycles);
      }
      start("waiting", hold, {1, 32},
            kHeldCycles / 20);  // until those blocks are in place and the rest is queued
      Event before(Device::cuda), after(Device::cuda);
      before.record();
      launch(MatmulActivate{Matmul{hidden, x, weight.transpose(0, 1)}, {out, hidden, ActivationKind::gelu}});
      after.record();
      after.synchronize();
      times.push_back(after.milliseconds_since(before));
    }
    std::ranges::sort(times);
    std::printf("%2u multiprocessors held: %.3f ms\n", held, times[kRounds / 2]);
  }
}
