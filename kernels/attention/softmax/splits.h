// Backward gives each task a tile of keys. Where those are too few to fill the GPU, several tasks share a
// tile's queries. Each writes its own part of dk and dv, and the parts are then added in a fixed order.
#pragma once

#include "kernels/attention/softmax/attention.h"

namespace heed::flash {

// A kernel's tiles, and the tasks that the GPU runs at once.
struct BackwardTiles {
  int queries, keys;
  int64_t slots;
};

// Among how many tasks to share the queries of a tile of keys, so that the last ends soonest. `groups` is the
// number of tasks that have the same keys of other heads and items.
int query_splits(const AttentionCall& call, int64_t groups, const BackwardTiles& tiles);

// dk and dv with `count` heads in the place of each, in aligned rows. With a count of 1 they are backward's
// own.
struct KeyParts {
  KeyParts(const AttentionBackward& backward, int64_t count);
  static int64_t bytes(const AttentionCall& call, int64_t count);

  AttentionBackward parts;  // the call, for a kernel that writes those
  void finish() const;

 private:
  Tensor dk_, dv_;
};

// Adds up the heads of `parts` that stand for each of total's. It does nothing if they are one tensor.
void sum_heads(const Tensor& total, const Tensor& parts);

}  // namespace heed::flash
