// How the lopsided tier divides a call among blocks. None of this needs a GPU.
#pragma once

#include "kernels/attention/softmax/tiers.h"

namespace heed::flash {

// Few queries. A tile's rows are the queries of all the heads of a GQA group.
struct SplitKeysPlan {
  SplitKeysPlan(const AttentionCall& call, const GpuInfo& gpu);

  // In a tile. Enough bytes must be on their way to keep the memory busy.
  static constexpr int keys_of(int width, int rows) { return rows == 16 ? 8192 / width : 64; }

  int width;      // head sizes are padded to it
  int rows;       // in a tile: 16 or 64
  int row_tiles;  // of a group
  int slots;      // tiles of keys or of values in shared memory
  int splits;     // blocks that share a tile's keys
  int64_t shared_bytes;
};

// Few keys. Shared memory holds them in chunks, and a warp takes a strip of queries at a time.
struct FewKeysPlan {
  FewKeysPlan(const AttentionCall& call, bool is_backward, const GpuInfo& gpu);

  static constexpr int kChunk = 16, kMostChunks = 8;

  int width;
  int chunks;
  int warps;
  int strip_rows;
  int strips;  // that a block takes at a time
  int stages;  // buffers for each of them
  int splits;  // blocks that share a GQA group's queries
  int64_t shared_bytes;
};

inline bool has_few_keys(const AttentionCall& call) {
  return call.k.size(2) <= FewKeysPlan::kChunk * FewKeysPlan::kMostChunks;
}

void split_keys_forward(const AttentionForward& forward);

}  // namespace heed::flash
