// sm_90a's instructions: barriers in shared memory (mbarrier), clusters of two blocks, the Tensor Memory
// Accelerator (TMA), which copies whole tiles, and matmuls by a warpgroup of four warps (wgmma).
#pragma once

#include <cuda.h>

#include "kernels/gpu/mma.cuh"

namespace heed::hopper {

// Kernels are empty for every other architecture.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kIsTarget = true;
#else
inline constexpr bool kIsTarget = false;
#endif

inline constexpr int kGroupThreads = 128;  // a warpgroup
inline constexpr int kGroupRows = 64;      // of a wgmma's result; each warp has 16

// Tells the compiler that the warp agrees on a value.
HEED_DEVICE int uniform(int value) { return __shfl_sync(~0U, value, 0); }

template <int kCount>
HEED_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
HEED_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Lets TMA and the tensor cores see the writes to shared memory that this thread has made or
// waited for.
HEED_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A named barrier, from 1 to 15, for kCount of the block's threads. Those that only arrive do not wait.
template <int kCount>
HEED_DEVICE void named_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kCount) : "memory");
}
template <int kCount>
HEED_DEVICE void named_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kCount) : "memory");
}

// As start(), in clusters of `size` blocks.
template <class Kernel, class... Arguments>
void start_clusters(const char* name, Kernel kernel, const Grid& grid, unsigned size,
                    const Arguments&... arguments) {
  allow_shared_memory(reinterpret_cast<const void*>(kernel), grid.shared_bytes, name);
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension,
                                 .val = {.clusterDim = {size, 1, 1}}};
  const cudaLaunchConfig_t config = {grid.blocks,      grid.threads, static_cast<size_t>(grid.shared_bytes),
                                     current_stream(), &cluster,     size > 1};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

// In a cluster of two blocks: this one's rank, the same place in the other's shared memory, and their
// barrier.
HEED_DEVICE int pair_rank() { return blockIdx.x % 2; }
HEED_DEVICE uint32_t in_other_block(uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(1 - pair_rank()));
  return address;
}
HEED_DEVICE void sync_pair() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

struct Barrier {
  uint64_t state;

  HEED_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }
  HEED_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  HEED_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane() == 0) arrive();
  }
  HEED_DEVICE void arrive_in_other_block(int count = 1) {
    __syncwarp();
    if (lane() != 0) return;
    asm volatile(
        "mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(in_other_block(shared_address(this))),
        "r"(count)
        : "memory");
  }
  // Arrives, and holds the phase open until copies have brought that many bytes.
  HEED_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  HEED_DEVICE void wait(uint32_t phase) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(shared_address(this)),
        "r"(phase % 2)
        : "memory");
  }
};

// The stages of a pipeline, which a producer fills and consumer warps read, in turn. Each side counts the
// turns. racecheck does not see a warp's arrival as covering its lanes' own reads, so with kEachLane they all
// arrive.
template <int kStages, bool kEachLane = false>
struct Ring {
  Barrier full[kStages], empty[kStages];

  HEED_DEVICE void init(int readers, int writers = 1) {
    for (int i = 0; i < kStages; ++i)
      full[i].init(writers), empty[i].init(kEachLane ? 32 * readers : readers);
  }
  HEED_DEVICE Barrier& acquire(uint32_t turn) {
    empty[turn % kStages].wait(turn / kStages + 1);
    return full[turn % kStages];
  }
  HEED_DEVICE void wait(uint32_t turn) { full[turn % kStages].wait(turn / kStages); }
  HEED_DEVICE void release(uint32_t turn) {
    kEachLane ? empty[turn % kStages].arrive() : empty[turn % kStages].arrive_as_warp();
  }
};

// A [B, H, rows, columns] tensor of 16-bit floats, for TMA. What lies outside it reads as 0.
struct TileMap {
  CUtensorMap map;
  int item_step, head_step;  // 0 along an axis that broadcasts

  TileMap() = default;
  TileMap(const Tensor& x, int tile_rows, int tile_columns);
};

// A matrix of 16-bit floats in shared memory, in panels of up to 64 columns whose rows are swizzled.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanel = std::min(kColumns, 64);
  static constexpr int kRowBytes = 2 * kPanel;
  static constexpr int kPanelBytes = kRows * kRowBytes;

  char bytes[2 * kRows * kColumns];

  // Of the eight elements from `column`, a multiple of 8.
  HEED_DEVICE uint32_t address(uint32_t row, uint32_t column) const {
    static_assert(kPanel == 64);
    return shared_address(this) + column / 64 * kPanelBytes + row * kRowBytes + (column / 8 ^ row) % 8 * 16;
  }

  // As SharedTile's, with Order::across if transposed and Order::down if not.
  template <Order kOrder, bool kTransposed = false>
  HEED_DEVICE Fragment load(int row, int column) const {
    if constexpr (kTransposed) return ldmatrix<true>(across_address(row, column));
    return ldmatrix(address(row + lane() % 16, column + lane() / 16 * 8));
  }

  HEED_DEVICE void store_transposed(int row, int column, const Fragment& f) {
    stmatrix<true>(across_address(row, column), f);
  }

  HEED_DEVICE uint32_t across_address(int row, int column) const {
    uint32_t top = address(lane() / 16 * 8 + lane() % 8, column + (lane() & 8));
    asm("" : "+r"(top));  // so that all rows share one register
    return top + row * kRowBytes;
  }

  // How wgmma finds the part from (row, column), whichever axis it sums over.
  HEED_DEVICE uint64_t descriptor(uint32_t row, uint32_t column) const {
    constexpr uint64_t kSwizzle = kPanel == 64 ? 1 : 2;
    const uint32_t offset = column / kPanel * kPanelBytes + row * kRowBytes + column % kPanel * 2;
    const uint32_t low = shared_address(this) % (1 << 18) / 16 + (kPanelBytes / 16 << 16) + offset / 16;
    return kSwizzle << 62 | uint64_t{8 * kRowBytes / 16} << 32 | low;
  }

  HEED_DEVICE void fill(const TileMap& from, int b, int h, int row, int column, Barrier& done) {
#pragma unroll
    for (int i = 0; i < kColumns / kPanel; ++i) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, "
          "%4, %5}], [%6];" ::"r"(shared_address(this) + i * kPanelBytes),
          "l"(&from.map), "r"(column + i * kPanel), "r"(row), "r"(h * from.head_step),
          "r"(b * from.item_step), "r"(shared_address(&done))
          : "memory");
    }
  }

  HEED_DEVICE void write(const TileMap& to, int b, int h, int row, int column) const {
#pragma unroll
    for (int i = 0; i < kColumns / kPanel; ++i) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
              shared_address(this) + i * kPanelBytes),
          "l"(&to.map), "r"(column + i * kPanel), "r"(row), "r"(h), "r"(b)
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;");
  }
};

HEED_DEVICE void load_bytes(void* to, const void* from, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

// Adds floats in shared memory to floats in global memory, atomically.
HEED_DEVICE void add_floats(void* to, const void* from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], "
      "%2;\ncp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}

// Until this thread's stores and additions have read their shared memory.
HEED_DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Keeps the compiler from moving work on these registers across the start or the end of a wgmma.
template <class T, int kColumns>
HEED_DEVICE void pin(WarpTile<T, 16, kColumns>& tile) {
  tile.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

template <int kSteps>
HEED_DEVICE void pin(Fragment (&a)[kSteps]) {
  unrolled<4 * kSteps>([&](int i) { asm volatile("" : "+r"(a[i / 4].quarter[i % 4])::"memory"); });
}

// A matmul is the wgmma instructions between these two.
HEED_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HEED_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until only the last kPending matmuls are unfinished.
template <int kPending, class... Results>
HEED_DEVICE void wait_for_matmuls(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

// clang-format off
#define HEED_SUMS4(j) "+f"(d.block[0][j][0]), "+f"(d.block[0][j][1]), "+f"(d.block[0][j][2]), "+f"(d.block[0][j][3])
#define HEED_SUMS16(i) HEED_SUMS4(i / 4), HEED_SUMS4(i / 4 + 1), HEED_SUMS4(i / 4 + 2), HEED_SUMS4(i / 4 + 3)
#define HEED_NAMES16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define HEED_NAMES32 HEED_NAMES16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define HEED_NAMES40 HEED_NAMES32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define HEED_NAMES48 HEED_NAMES40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define HEED_NAMES64 HEED_NAMES48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define HEED_WGMMA_OF(type, n, names, rest, inputs, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" names "}, " rest ";" : __VA_ARGS__ : inputs)
#define HEED_WGMMA(n, names, rest, ...)                                                                       \
  if constexpr (kColumns == n && std::is_same_v<T, Float16>) HEED_WGMMA_OF("f16", n, names, rest, HEED_INPUTS, __VA_ARGS__); \
  else if constexpr (kColumns == n) HEED_WGMMA_OF("bf16", n, names, rest, HEED_INPUTS, __VA_ARGS__)

// d = a · b, plus d if kAdds, over 16 terms. They run down b's rows if kDown, and along them otherwise.
template <bool kDown, bool kAdds, class T, int kColumns>
HEED_DEVICE void wgmma(WarpTile<T, 16, kColumns>& d, uint64_t a, uint64_t b) {
#define HEED_INPUTS "l"(a), "l"(b), "n"(int{kAdds}), "n"(int{kDown})
  HEED_WGMMA(32, HEED_NAMES16, "%16, %17, %18, 1, 1, 0, %19", HEED_SUMS16(0));
  HEED_WGMMA(64, HEED_NAMES32, "%32, %33, %34, 1, 1, 0, %35", HEED_SUMS16(0), HEED_SUMS16(16));
  HEED_WGMMA(128, HEED_NAMES64, "%64, %65, %66, 1, 1, 0, %67", HEED_SUMS16(0), HEED_SUMS16(16), HEED_SUMS16(32), HEED_SUMS16(48));
#undef HEED_INPUTS
}

// Likewise, with a in four registers.
template <bool kDown = true, bool kAdds = true, class T, int kColumns>
HEED_DEVICE void wgmma(WarpTile<T, 16, kColumns>& d, const Fragment& a, uint64_t b) {
#define HEED_INPUTS "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), "r"(a.quarter[3]), "l"(b), "n"(int{kAdds}), "n"(int{kDown})
  HEED_WGMMA(32, HEED_NAMES16, "{%16,%17,%18,%19}, %20, %21, 1, 1, %22", HEED_SUMS16(0));
  HEED_WGMMA(64, HEED_NAMES32, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38", HEED_SUMS16(0), HEED_SUMS16(16));
  HEED_WGMMA(80, HEED_NAMES40, "{%40,%41,%42,%43}, %44, %45, 1, 1, %46", HEED_SUMS16(0), HEED_SUMS16(16), HEED_SUMS4(8), HEED_SUMS4(9));
  HEED_WGMMA(96, HEED_NAMES48, "{%48,%49,%50,%51}, %52, %53, 1, 1, %54", HEED_SUMS16(0), HEED_SUMS16(16), HEED_SUMS16(32));
  HEED_WGMMA(128, HEED_NAMES64, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70", HEED_SUMS16(0), HEED_SUMS16(16), HEED_SUMS16(32), HEED_SUMS16(48));
#undef HEED_INPUTS
}
// clang-format on

// Starts out = a[row : row + 64] · bᵀ, or, if kDown, a[row : row + 64] · b[:, first :]. kAdds adds it to out.
template <bool kDown = false, bool kAdds = false, class Out, int kRows, int kTerms, class Right>
HEED_DEVICE void start_matmul(Out& out, const Tile<kRows, kTerms>& a, int row, const Right& b,
                              int first = 0) {
  const auto right = [&](int term) { return kDown ? b.descriptor(term, first) : b.descriptor(0, term); };
  wgmma_fence();
  wgmma<kDown, kAdds>(out, a.descriptor(row, 0), right(0));
#pragma unroll
  for (int i = 16; i < kTerms; i += 16) wgmma<kDown, true>(out, a.descriptor(row, i), right(i));
  wgmma_commit();
}

// Starts out = a[row : row + 64] · bᵀ over only the first kTerms columns.
template <int kTerms, class Out, class Left, class Right>
HEED_DEVICE void start_dots(Out& out, const Left& a, int row, const Right& b) {
  wgmma_fence();
  wgmma<false, false>(out, a.descriptor(row, 0), b.descriptor(0, 0));
#pragma unroll
  for (int i = 16; i < kTerms; i += 16) wgmma<false, true>(out, a.descriptor(row, i), b.descriptor(0, i));
  wgmma_commit();
}

// Starts out = a · b[first :]ᵀ, with a in registers.
template <class Out, int kSteps, class Right>
HEED_DEVICE void start_matmul(Out& out, const Fragment (&a)[kSteps], const Right& b, int first) {
  wgmma_fence();
  wgmma<false, false>(out, a[0], b.descriptor(first, 0));
#pragma unroll
  for (int i = 1; i < kSteps; ++i) wgmma<false, true>(out, a[i], b.descriptor(first, 16 * i));
  wgmma_commit();
}

// Starts sums += a · b[first :], where a is an earlier result, rounded.
template <class Sums, int kSteps, class Right>
HEED_DEVICE void start_sum(Sums& sums, Fragment (&a)[kSteps], const Right& b, int first = 0) {
  pin(a), pin(sums);
  wgmma_fence();
  unrolled<kSteps>([&](int i) { wgmma(sums, a[i], b.descriptor(first + 16 * i, 0)); });
  wgmma_commit();
}

}  // namespace heed::hopper
