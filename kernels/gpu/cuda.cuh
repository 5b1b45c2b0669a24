// What the CUDA bodies share: launching, 16-byte accesses and reductions.
#pragma once

#include <algorithm>
#include <bit>

#include "core/cuda_check.h"
#include "core/stream.h"
#include "core/tensor.h"
#include "kernels/gpu/device.h"
#include "kernels/math.h"

#define HEED_DEVICE __device__ __forceinline__

namespace heed {

struct Grid {
  dim3 blocks;
  dim3 threads;
  int64_t shared_bytes = 0;
};

// Queues a kernel on the current stream. An empty grid is no work.
template <class... Parameters, class... Arguments>
void start(const char* name, void (*kernel)(Parameters...), const Grid& grid, const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  if (grid.shared_bytes > 32 * 1024)  // Past 48 KiB, static memory included, a kernel has to ask.
    allow_shared_memory(reinterpret_cast<const void*>(kernel), grid.shared_bytes, name);
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, current_stream()>>>(arguments...);
  check_cuda(cudaGetLastError(), name);
}

inline unsigned block_count(int64_t count) {
  require(count <= INT32_MAX, "the call has ", count, " tiles, more than a GPU can launch; split the batch");
  return static_cast<unsigned>(count);
}

inline constexpr int kThreads = 256;

// One thread an item, found with thread_index().
inline Grid grid_of(int64_t items) { return {static_cast<unsigned>(ceil_div(items, kThreads)), kThreads}; }
HEED_DEVICE int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// A pack is eight consecutive elements, held as floats. `count` says how many of them exist; the rest read
// as 0. A whole pack at an aligned address moves in 16-byte accesses, and any other element by element.
inline constexpr int kPack = 8;
using Pack = float[kPack];

template <class T>
struct alignas(16) Stored {
  T element[kPack];
};

inline bool is_aligned(const Tensor& x) { return reinterpret_cast<uintptr_t>(x.raw()) % 16 == 0; }

HEED_DEVICE bool is_whole_pack(const void* address, int64_t count) {
  return count >= kPack && reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// A pack as it lies in memory. Fetching several before converting any keeps more loads in flight.
template <class T>
HEED_DEVICE Stored<T> fetch(const T* from, int64_t count) {
  Stored<T> stored;
  if (sizeof(T) > 1 && is_whole_pack(from, count)) {
#pragma unroll
    for (int i = 0; i < sizeof(stored) / 16; ++i) {
      reinterpret_cast<uint4*>(&stored)[i] = reinterpret_cast<const uint4*>(from)[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) stored.element[i] = i < count ? from[i] : T{};
  }
  return stored;
}

template <class T>
HEED_DEVICE void unpack(Pack& out, const Stored<T>& stored) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) out[i] = static_cast<float>(stored.element[i]);
}

template <class T>
HEED_DEVICE void load(Pack& out, const T* from, int64_t count) {
  unpack(out, fetch(from, count));
}

template <class T>
HEED_DEVICE Stored<T> rounded(const Pack& values) {
  Stored<T> stored;
#pragma unroll
  for (int i = 0; i < kPack; i += 2) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      reinterpret_cast<__nv_bfloat162&>(stored.element[i]) = __floats2bfloat162_rn(values[i], values[i + 1]);
    } else if constexpr (std::is_same_v<T, Float16>) {
      reinterpret_cast<__half2&>(stored.element[i]) = __floats2half2_rn(values[i], values[i + 1]);
    } else {
      stored.element[i] = values[i];
      stored.element[i + 1] = values[i + 1];
    }
  }
  return stored;
}

template <class T>
HEED_DEVICE void store(T* to, const Pack& values, int64_t count) {
  const Stored<T> stored = rounded<T>(values);
  if (is_whole_pack(to, count)) {
#pragma unroll
    for (int i = 0; i < sizeof(stored) / 16; ++i) {
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(&stored)[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) to[i] = stored.element[i];
    }
  }
}

struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
  __device__ float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
};

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

HEED_DEVICE float exchange(float value, int lanes) { return __shfl_xor_sync(~0U, value, lanes); }
HEED_DEVICE float2 exchange(float2 value, int lanes) {
  return {exchange(value.x, lanes), exchange(value.y, lanes)};
}

// Combines the values of the threads that share threadIdx.y, in a fixed order, and gives each the result.
// blockDim.x is a power of two below 32 or a multiple of 32, and every thread of the block must call it.
template <class Value, class Combine>
HEED_DEVICE Value reduce_row(Value value, Combine combine) {
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    if (lanes < blockDim.x) value = combine(value, exchange(value, lanes));
  }
  if (blockDim.x <= 32) return value;

  __shared__ Value of_warp[32];
  const int warps = blockDim.x / 32;
  Value* row = of_warp + threadIdx.y * warps;
  __syncthreads();  // The previous call's readers must be done.
  if (threadIdx.x % 32 == 0) row[threadIdx.x / 32] = value;
  __syncthreads();
  value = row[0];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, row[warp]);
  return value;
}

// Adds up the packs of the threads that share threadIdx.x, in a fixed order, for the one with threadIdx.y 0.
template <int kMostThreads>
HEED_DEVICE void reduce_column(Pack& values) {
  __shared__ float of_thread[kPack][kMostThreads];
  const int self = threadIdx.y * blockDim.x + threadIdx.x;
  for (int rows = blockDim.y; rows > 1;) {
    const int kept = (rows + 1) / 2;
    __syncthreads();
    for (int i = 0; i < kPack; ++i) of_thread[i][self] = values[i];
    __syncthreads();
    if (threadIdx.y + kept < rows) {
      for (int i = 0; i < kPack; ++i) values[i] += of_thread[i][self + kept * blockDim.x];
    }
    rows = kept;
  }
}

// A block whose rows have a thread for each of `items`, up to `most`, in a shape that reduce_row takes.
inline dim3 row_block(int64_t items, int most, unsigned threads = kThreads) {
  const auto wanted = static_cast<unsigned>(std::clamp<int64_t>(items, 1, most));
  const unsigned across = wanted <= 32 ? std::bit_ceil(wanted) : static_cast<unsigned>(round_up(wanted, 32));
  return {across, std::max(1U, threads / across)};
}

// Such blocks over `rows` rows. A thread finds its own with row_index(); the last block may reach past them.
inline Grid grid_of_rows(int64_t rows, dim3 block) {
  return {static_cast<unsigned>(ceil_div(rows, block.y)), block};
}
HEED_DEVICE int64_t row_index() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

}  // namespace heed
