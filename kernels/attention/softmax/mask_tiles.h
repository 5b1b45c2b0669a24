// Sorts a boolean mask into tiles that are empty, full or mixed, and lists for each tile of a kernel's own
// rows the tiles that it must visit. A kernel then skips the empty ones, and reads the mask only in the mixed
// ones.
#pragma once

#include "kernels/attention/softmax/problem.h"

namespace heed::flash {

struct TileLists {
  static constexpr int kMixed = 1 << 15;  // in an entry; the other bits are the tile's number
  static constexpr int kMostTiles = kMixed;

  const uint16_t* entries;   // [items, heads, tiles, other_tiles], ascending; null without a mask
  const int* counts;         // [items, heads, tiles]
  int item_step, head_step;  // in lists; 0 where all share theirs
  int other_tiles;

  HEED_HOST_DEVICE explicit operator bool() const { return entries != nullptr; }
  // `h` is a key head if the rows are keys.
  HEED_HOST_DEVICE int index(int b, int h, int tile) const { return b * item_step + h * head_step + tile; }
  HEED_HOST_DEVICE const uint16_t* entries_of(int index) const {
    return entries + int64_t{index} * other_tiles;
  }
};

// Makes the lists on the GPU, and owns their memory. Tiles that the pattern hides are left out too. A tile of
// keys visits what any query head of its group sees. With `pairs`, the items 2 i and 2 i + 1 visit what
// either sees. Sizes are multiples of 16.
struct MaskTiles {
  MaskTiles(const Problem& p, bool by_keys, int tile_queries, int tile_keys, bool pairs = false);

  Tensor states, entries, counts;
  TileLists lists = {};
};

}  // namespace heed::flash
