// The shapes in which kernels work, chosen for each window by counting the work that they would do.
#pragma once

#include "kernels/attention/neighborhood/geometry.h"

namespace heed::neighborhood {

inline constexpr int kTileRows = 16;     // tokens that a warp, or the CPU's vector lanes, own
inline constexpr int kStepColumns = 32;  // tokens of their halo that a warp meets at a time
inline constexpr int kMostWarps = 8;
inline constexpr int kLongestRun = 4;      // of a tile's rows whose terms for a bias are summed at once
inline constexpr int kLongestChunk = 480;  // on an axis
inline constexpr int kLargestChunk = 2047;
inline constexpr int kLargestTable = 4096;  // entries of a relative bias in shared memory

// Numbers the points of a box of at most a chunk's size, row-major, without any division.
struct SmallBox {
  Point size;
  int volume;
  uint32_t per_x, per_y;

  HEED_HOST_DEVICE explicit SmallBox(const Point& extent)
      : SmallBox(extent, inverse(extent[2]), inverse(extent[1])) {}
  HEED_HOST_DEVICE SmallBox(const Point& extent, uint32_t x_inverse, uint32_t y_inverse)
      : size(extent), volume(size[0] * size[1] * size[2]), per_x(x_inverse), per_y(y_inverse) {}

  HEED_HOST_DEVICE Point operator[](int n) const {
    const auto line = static_cast<int>(n * per_x >> 20), plane = static_cast<int>(line * per_y >> 20);
    return {plane, line - plane * size[1], n - line * size[2]};
  }

  HEED_HOST_DEVICE static uint32_t inverse(int divisor) {
#ifdef __CUDA_ARCH__
    return static_cast<uint32_t>(__fdividef(1 << 20, divisor)) + 1;  // too close to cross a whole number
#else
    return (1U << 20) / std::max(divisor, 1) + 1;
#endif
  }
};

// The box of at most kTileRows tokens with which the grid takes the fewest steps. It need not be full: with a
// window of 5 × 5 × 5 on 5 frames, 5 × 1 × 3 queries see 175 keys, and 1 × 4 × 4 see 320.
Point tile_shape(const Geometry& geometry, bool by_keys);

// What a GPU kernel takes of a multiprocessor.
struct Footprint {
  int64_t token_bytes;  // of shared memory, like the next two
  int64_t warp_bytes;
  int64_t block_bytes;
  int resident_warps;  // for which its registers leave room
  bool keeps_table = false;
};

// A block's warps own neighbouring tiles, and share their halo in shared memory, a chunk at a time.
struct BlockPlan {
  Point tile, warps, chunk;
  int line_bytes, plane_bytes;  // of a chunk
  int table_bytes;  // for the entries of a relative bias that a chunk can need, or 0 if they stay in memory
  int64_t bytes;

  // Besides its tokens, a chunk has 16 bits for each position of an axis and each tile along that axis.
  HEED_HOST_DEVICE int positions(int a) const { return chunk[a] + kLongestRun - 1; }
  int64_t position_bytes() const {
    return round_up(2 * (warps[0] * positions(0) + warps[1] * positions(1) + warps[2] * positions(2)), 16);
  }
};

// The cheapest plan within `shared_memory` bytes a block. There is one if a warp and a token fit.
BlockPlan plan_block(const Geometry& geometry, bool by_keys, const Footprint& footprint,
                     int64_t shared_memory);

}  // namespace heed::neighborhood
