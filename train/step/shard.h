#pragma once

#include "data/files/streamed_tensor.h"
#include "train/optimizers/optimizer.h"
#include "train/step/buckets.h"

namespace heed {

inline bool is_sharded(const Config& config, const ProcessGroup& group) {
  return config.optimizer.shard && group.size > 1;
}

// The optimizer, with the master weights and the state that this rank keeps for it. That is all of them,
// unless optimizer.shard is set (ZeRO-1): then the rank keeps and updates its part of each bucket, and
// gathers the others' new working weights. Between steps the gradients are all 0, so their buffer carries
// whatever has to be whole for a moment.
class OptimizerShard {
 public:
  OptimizerShard(const Config& config, ProcessGroup group, const Parameters& parameters);

  const std::vector<Bucket>& buckets() const { return buckets_; }  // in which to sum the gradients
  void update(const StepGuard& guard) const;                       // once they are summed
  void count_memory(const StepGuard& guard) const;                 // of the update, in a dry run

  // What a checkpoint holds of the trained parameters. Rank 0 reads and writes them inside serve().
  StreamedTensors master() const { return whole(std::ssize(state_names_)); }
  StreamedTensors state() const;
  // All ranks call these between steps. Rank 0 does the `work`, while the others hand over or take their
  // parts of each buffer that it asks for. share() follows a write, for the state that is not sharded.
  void serve(const std::function<void()>& work) const;
  void share() const;

  // With optimizer.ema, the last of the state is the weights' average. Without it these two do nothing.
  StreamedTensors average() const;  // by the parameters' names
  // Of the master weights and their working copy. All ranks call it between steps.
  void swap_with_average() const;

 private:
  static constexpr int64_t kNothing = -1;

  FlatSlice slice_for(const Extent& extent, const Tensor& decay_flags, const std::vector<Tensor>& kept,
                      int64_t at) const;
  void update(const FlatSlice& slice, const StepGuard& guard) const;

  // A `buffer` is an index into the state, or one past it for the master weights.
  StreamedTensors whole(int64_t buffer, const std::string& prefix = "") const;
  void carry(int64_t wanted) const;

  OptimizerConfig config_;
  std::unique_ptr<Optimizer> optimizer_;
  std::vector<std::string> state_names_;
  ProcessGroup group_;
  const Parameters& parameters_;
  bool is_sharded_;
  std::vector<Bucket> buckets_;
  std::vector<FlatSlice> slices_;       // one for each bucket if sharded, and else one of everything
  mutable int64_t carried_ = kNothing;  // the buffer that the gradients' holds, within serve()
  mutable bool was_written_ = false;
};

}  // namespace heed
