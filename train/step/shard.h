#pragma once

#include <array>

#include "kernels/adamw.h"
#include "train/step/buckets.h"

namespace heed {

// One rank's share of a sharded optimizer (ZeRO-1): it keeps the moments of its part of each bucket, updates
// that part, and gathers the others' new weights. In 16 bits its other master weights fall behind.
class OptimizerShard {
 public:
  // The optimizer's moments have only this rank's share of the length.
  OptimizerShard(ProcessGroup group, AdamW optimizer);

  void update() const;  // once the gradients have been scattered

  // A checkpoint holds whole moments, which rank 0 keeps on the host. All ranks call these two between steps.
  const std::array<Tensor, 2>& whole_moments() const { return whole_moments_; }
  void gather() const;  // the master weights too
  void scatter() const;

 private:
  Tensor own(const Bucket& bucket, const Tensor& buffer) const;
  Tensor kept(const Bucket& bucket, const Tensor& moment) const;

  ProcessGroup group_;
  AdamW optimizer_;
  std::vector<Bucket> buckets_;
  Tensor norm_;  // the whole gradient's, followed by zeros
  std::array<Tensor, 2> moments_, whole_moments_;
};

}  // namespace heed
