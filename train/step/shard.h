#pragma once

#include "train/optimizers/optimizer.h"
#include "train/step/buckets.h"

namespace heed {

// The optimizer and the state that this rank keeps for it. That is all of it, unless optimizer.shard is set
// (ZeRO-1): then the rank keeps and updates its part of each bucket, and gathers the others' new weights. In
// 16 bits its other master weights fall behind.
class OptimizerShard {
 public:
  OptimizerShard(const Config& config, ProcessGroup group, const Parameters& parameters);

  const std::vector<Bucket>& buckets() const { return buckets_; }  // in which to sum the gradients
  void update(const StepGuard& guard) const;                       // once they are summed
  void count_memory(const StepGuard& guard) const;                 // of the update, in a dry run

  // A checkpoint holds the whole state, which rank 0 keeps on the host if it is sharded. Between steps, all
  // ranks call gather() before it is read and scatter() after it was written.
  NamedTensors state() const;
  void gather() const;  // the master weights too
  void scatter() const;

  // With optimizer.ema, the last of the state is the weights' average. Without it these two do nothing.
  NamedTensors average() const;  // by the parameters' names, to be read as state() is
  // Of the master weights and their working copy. All ranks call it between steps.
  void swap_with_average() const;

 private:
  FlatSlice slice_for(const Extent& extent, const Tensor& decay_flags, const std::vector<Tensor>& kept,
                      int64_t at) const;

  void update(const FlatSlice& slice, const StepGuard& guard) const;

  OptimizerConfig config_;
  std::unique_ptr<Optimizer> optimizer_;
  std::vector<std::string> state_names_;
  ProcessGroup group_;
  const Parameters& parameters_;
  bool is_sharded_;
  std::vector<Bucket> buckets_;
  std::vector<FlatSlice> slices_;  // one for each bucket if sharded, and else one of everything
  std::vector<Tensor> whole_state_;
};

}  // namespace heed
