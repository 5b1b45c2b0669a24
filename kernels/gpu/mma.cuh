// Warp-wide matmuls on tensor cores (mma), from sm_75 on, and the tiles in shared memory that feed them.
#pragma once

#include <numeric>

#include "kernels/gpu/cuda.cuh"
#include "kernels/strided.h"

namespace heed {

#ifdef __CUDA_ARCH__
inline constexpr int kArch = __CUDA_ARCH__ / 10;
#else
inline constexpr int kArch = 0;
#endif

template <class T>
inline constexpr bool kHasTensorCores = kArch >= (std::is_same_v<T, Float16> ? 75 : 80);

HEED_DEVICE int lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that a warp's lanes agree on it.
HEED_DEVICE int warp() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }
HEED_DEVICE uint32_t shared_address(const void* x) { return __cvta_generic_to_shared(x); }

// Calls body(0) to body(kCount - 1), unrolled, so that it may index registers.
template <int kCount, class Body>
HEED_DEVICE void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

template <class T>
HEED_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, Float16>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
HEED_DEVICE uint4 pack_pairs(const Pack& x) {
  return {pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3]), pack_pair<T>(x[4], x[5]),
          pack_pair<T>(x[6], x[7])};
}

template <class T>
HEED_DEVICE float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
}

// Adds four floats to global memory, atomically. It is one instruction on sm_90, from CUDA 12.1 on.
HEED_DEVICE void atomic_add(float4* to, const float4& x) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
#else
  atomicAdd(&to->x, x.x), atomicAdd(&to->y, x.y), atomicAdd(&to->z, x.z), atomicAdd(&to->w, x.w);
#endif
}

// Starts to copy `count` elements, and zeros for the rest of kBytes. `from` is not read if there are none.
template <int kBytes, class T>
HEED_DEVICE void copy_async(T* to, const T* from, int count) {
  if constexpr (kArch < 80 && kBytes == 16) {
    *reinterpret_cast<Stored<T>*>(to) = fetch(from, count);
  } else if constexpr (kArch < 80) {
    *to = count > 0 ? *from : T{};
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(count * int{sizeof(T)})
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
                 "n"(kBytes), "r"(count * int{sizeof(T)})
                 : "memory");
  }
}

// A barrier after which every copy of the block has arrived.
HEED_DEVICE void await_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Ends a batch of copies, which may be empty.
HEED_DEVICE void commit_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// A barrier after which all but the last kPending batches have arrived.
template <int kPending>
HEED_DEVICE void await_batches() {
  if constexpr (kArch >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncthreads();
}

// 16 × 16 elements over a warp, as four 8 × 8 quarters of which a lane has two neighbours each.
struct Fragment {
  uint32_t quarter[4];
};

// Lanes 8 i to 8 i + 7 give the addresses, in shared memory, of the rows of quarter i.
template <bool kTransposed = false>
HEED_DEVICE Fragment ldmatrix(uint32_t address) {
  Fragment f;
  auto& [a, b, c, d] = f.quarter;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(address)
                 : "memory");
  }
  return f;
}

// Its inverse, from sm_90 on.
template <bool kTransposed = false>
HEED_DEVICE void stmatrix(uint32_t address, const Fragment& f) {
  const auto& [a, b, c, d] = f.quarter;
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(a),
                 "r"(b), "r"(c), "r"(d)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(a),
                 "r"(b), "r"(c), "r"(d)
                 : "memory");
  }
}

// Which quarter comes second: the one below the first, or the one to its right.
enum class Order { down, across };

template <class T, int kRows, int kColumns>
struct alignas(16) SharedTile {
  static constexpr int kVector = 16 / sizeof(T);

  T at[kRows][kColumns + kVector];  // padded, so that eight rows start in different banks

  // Starts to copy `rows` × `columns` elements whose rows are aligned. The rest of the tile becomes 0.
  template <int kBlock>
  HEED_DEVICE void fill(const T* from, int64_t stride, int rows, int columns) {
    // A width such as 96 goes in several strips, each a power of two wide.
    constexpr int kAcross = std::gcd(kColumns / kVector, kBlock), kStrip = kAcross * kVector,
                  kDown = kBlock / kAcross;
    static_assert(kRows % kDown == 0);
    const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * kVector;
    from += row * stride + column;
    if (rows >= kRows && columns >= kColumns) {
      unrolled<kRows / kDown>([&](int i) {
        unrolled<kColumns / kStrip>([&](int s) {
          copy_async<16>(&at[row + i * kDown][column + s * kStrip], from + i * kDown * stride + s * kStrip,
                         kVector);
        });
      });
      return;
    }
#pragma unroll 1
    for (int r = row; r < kRows; r += kDown, from += kDown * stride) {
      unrolled<kColumns / kStrip>([&](int s) {
        const int count = max(0, min(columns - column - s * kStrip, kVector));
        copy_async<16>(&at[r][column + s * kStrip], from + s * kStrip, r < rows ? count : 0);
      });
    }
  }

  // In fp32 a fragment is 16 × 8, and cannot be transposed.
  template <Order kOrder, bool kTransposed = false>
  HEED_DEVICE Fragment load(int row, int column) const {
    return ldmatrix<kTransposed>(lane_address<kOrder>(row, column));
  }

  // The inverse of load<Order::down>.
  HEED_DEVICE void store(int row, int column, const Fragment& f) {
    unrolled<4>([&](int i) { lane_pair(row + i % 2 * 8, column + i / 2 * 8) = f.quarter[i]; });
  }

  // The inverse of load<Order::across, true>.
  HEED_DEVICE void store_transposed(int row, int column, const Fragment& f) {
    if constexpr (kArch >= 90) {
      stmatrix<true>(lane_address<Order::across>(row, column), f);
    } else {
      unrolled<4>([&](int i) {
        uint32_t transposed;
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(f.quarter[i]));
        lane_pair(row + i / 2 * 8, column + i % 2 * 8) = transposed;
      });
    }
  }

 private:
  template <Order kOrder>
  HEED_DEVICE uint32_t lane_address(int row, int column) const {
    const int second = lane() & 8, third = lane() / 16 * 8;
    const int down = lane() % 8 + (kOrder == Order::down ? second : third);
    return shared_address(&at[down][(kOrder == Order::down ? third : second) / (kPack / kVector)]) +
           row * sizeof(at[0]) + column * sizeof(T);
  }

  HEED_DEVICE uint32_t& lane_pair(int row, int column) {
    return reinterpret_cast<uint32_t&>(at[row + lane() / 4][column + lane() % 4 * 2]);
  }
};

// sum (16 × 8) += a (16 × 16) · b (16 × 8).
template <class T>
HEED_DEVICE void mma(float (&sum)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
#define HEED_SUM "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
#define HEED_MMA(type)                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : HEED_SUM                                                   \
      : "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), "r"(a.quarter[3]), "r"(b0), "r"(b1))
  if constexpr (kArch < 80) {
    unrolled<2>([&](int half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : HEED_SUM
          : "r"(a.quarter[2 * half]), "r"(a.quarter[2 * half + 1]), "r"(half == 0 ? b0 : b1));
    });
  } else if constexpr (std::is_same_v<T, Float16>) {
    HEED_MMA("f16");
  } else {
    HEED_MMA("bf16");
  }
#undef HEED_MMA
#undef HEED_SUM
}

// sum (16 × 8) += a (16 × 8) · b (8 × 8), on the bits of tf32 numbers, from sm_80 on.
HEED_DEVICE void mma_tf32(float (&sum)[4], uint4 a, uint2 b) {
  if constexpr (kArch >= 80) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  }
}

// kRows × kColumns floats over a warp. A lane has every eighth row from lane() / 4 on, and in each of them
// two neighbours of every eight columns. It calls those its rows i and its columns j.
template <class T, int kRows, int kColumns>
struct WarpTile {
  static constexpr int kOwnRows = kRows / 8, kOwnColumns = kColumns / 4;

  float block[kRows / 16][kColumns / 8][4] = {};

  HEED_DEVICE static int row(int i) { return lane() / 4 + 8 * i; }
  HEED_DEVICE static int column(int j) { return lane() % 4 * 2 + (j / 2 * 8 + j % 2); }
  HEED_DEVICE float& operator()(int i, int j) { return block[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  // Calls body(value, i, j).
  template <class Body>
  HEED_DEVICE void for_each(const Body& body) {
    unrolled<kOwnColumns>([&](int j) { unrolled<kOwnRows>([&](int i) { body((*this)(i, j), i, j); }); });
  }

  // The 16 × 16 elements from (16 r, 16 c) on, rounded, in Order::down.
  HEED_DEVICE Fragment fragment(int r, int c) const {
    Fragment f;
    unrolled<4>([&](int i) {
      const float(&four)[4] = block[r][2 * c + i / 2];
      f.quarter[i] = pack_pair<T>(four[i % 2 * 2], four[i % 2 * 2 + 1]);
    });
    return f;
  }

  // Adds a matmul over kDepth. left(r, step) and right(c, step) give its factors, 16 × 16 at a time.
  template <int kDepth, class Left, class Right>
  HEED_DEVICE void add_matmul(const Left& left, const Right& right) {
    unrolled<kDepth / 16>([&](int step) {
      Fragment a[kRows / 16];
      unrolled<kRows / 16>([&](int r) { a[r] = left(r, step); });
      unrolled<kColumns / 16>([&](int c) {
        const Fragment b = right(c, step);
        unrolled<kRows / 16>([&](int r) {
          mma<T>(block[r][2 * c], a[r], b.quarter[0], b.quarter[1]);
          mma<T>(block[r][2 * c + 1], a[r], b.quarter[2], b.quarter[3]);
        });
      });
    });
  }

  // Adds the dot products of x's rows from x_row on with y's from y_row on.
  template <int kX, int kY, int kDepth>
  HEED_DEVICE void add_dots(const SharedTile<T, kX, kDepth>& x, int x_row, const SharedTile<T, kY, kDepth>& y,
                            int y_row) {
    add_matmul<kDepth>(
        [&](int r, int step) { return x.template load<Order::down>(x_row + 16 * r, 16 * step); },
        [&](int c, int step) { return y.template load<Order::across>(y_row + 16 * c, 16 * step); });
  }

  // Adds weights · y, for the part of y whose corner is (y_row, y_column).
  template <int kDepth, class Weights, class Tile>
  HEED_DEVICE void add_weighted(const Weights& weights, const Tile& y, int y_row, int y_column) {
    add_matmul<kDepth>(weights, [&](int c, int step) {
      return y.template load<Order::down, true>(y_row + 16 * step, y_column + 16 * c);
    });
  }

  // Writes `rows` × `columns` elements from `offset` on, by way of rows of `stage` that only this warp uses.
  template <class Tile>
  HEED_DEVICE void write(const Strided& to, int64_t offset, int rows, int columns, Tile& stage, int stage_row,
                         int stage_column = 0) const {
    __syncwarp();
    unrolled<kRows / 16>([&](int r) {
      unrolled<kColumns / 16>(
          [&](int c) { stage.store(stage_row + 16 * r, stage_column + 16 * c, fragment(r, c)); });
    });
    __syncwarp();
    constexpr int kAcross = std::bit_ceil(unsigned{kColumns / kPack});
    const int first = lane() % kAcross * kPack;
    if (first >= kColumns) return;
    const bool is_whole = to.has_aligned_rows() && first + kPack <= columns;
#pragma unroll 2
    for (int r = lane() / kAcross; r < min(rows, kRows); r += 32 / kAcross) {
      const T* from = &stage.at[stage_row + r][stage_column + first];
      T* out = to.at<T>(offset + to.offset(0, 0, r, first));
      if (is_whole) {
        *reinterpret_cast<uint4*>(out) = *reinterpret_cast<const uint4*>(from);
      } else {
#pragma unroll 1
        for (int e = 0; e < min(columns - first, int{kPack}); ++e) out[e * to.stride[3]] = from[e];
      }
    }
  }
};

}  // namespace heed
