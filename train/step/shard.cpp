#include "train/step/shard.h"

#include "kernels/map.h"
#include "kernels/sum.h"
#include "train/ranks/collectives.h"

namespace heed {

OptimizerShard::OptimizerShard(ProcessGroup group, AdamW optimizer)
    : group_(std::move(group)),
      optimizer_(std::move(optimizer)),
      buckets_(cut_buckets(optimizer_.master.count(), group_.size)),
      norm_(Tensor::zeros({kDecayGroup}, DType::f32, optimizer_.master.device())),
      moments_{optimizer_.first_moment, optimizer_.second_moment} {
  if (!group_.is_leader()) return;
  for (Tensor& whole : whole_moments_)
    whole = Tensor::zeros(optimizer_.master.shape(), DType::f32, Device::cpu);
}

Tensor OptimizerShard::own(const Bucket& bucket, const Tensor& buffer) const {
  return part_of(bucket.of(buffer), group_.rank, group_.size);
}

Tensor OptimizerShard::kept(const Bucket& bucket, const Tensor& moment) const {
  return moment.slice(0, bucket.begin / group_.size, bucket.end / group_.size);
}

void OptimizerShard::update() const {
  const Tensor norm = norm_.slice(0, 0, 1);
  for (const Bucket& bucket : buckets_) {
    const Tensor gradients = own(bucket, optimizer_.gradients);
    // Another rank's part of the bucket has been sent, and serves as scratch.
    const Tensor squares =
        part_of(bucket.of(optimizer_.gradients), (group_.rank + 1) % group_.size, group_.size);
    launch(Map{.op = MapOp::multiply, .out = squares, .a = gradients, .b = gradients});
    launch(Sum{
        .out = norm.view({1, 1}), .x = squares.view({1, -1, 1}), .accumulate = &bucket != buckets_.data()});
  }
  group_.collectives->all_reduce(norm);
  launch(Map{.op = MapOp::sqrt, .out = norm, .a = norm});
  AdamW part = optimizer_;
  part.gradients = norm_;
  part.stage = AdamW::Stage::decide;
  launch(part);

  part.stage = AdamW::Stage::update;
  for (const Bucket& bucket : buckets_) {
    part.master = own(bucket, optimizer_.master);
    part.working = own(bucket, optimizer_.working);
    part.gradients = own(bucket, optimizer_.gradients);
    part.first_moment = kept(bucket, optimizer_.first_moment);
    part.second_moment = kept(bucket, optimizer_.second_moment);
    part.decay_flags = own({bucket.begin / kDecayGroup, bucket.end / kDecayGroup}, optimizer_.decay_flags);
    launch(part);
    group_.collectives->all_gather(bucket.of(optimizer_.working));
  }
  optimizer_.gradients.zero();
}

// Between steps the gradients are all 0, so their buffer can carry a whole moment.
void OptimizerShard::gather() const {
  const Tensor& carrier = optimizer_.gradients;
  for (const Bucket& bucket : buckets_) group_.collectives->all_gather(bucket.of(optimizer_.master));
  for (size_t i = 0; i < moments_.size(); ++i) {
    for (const Bucket& bucket : buckets_) {
      own(bucket, carrier).copy_from(kept(bucket, moments_[i]));
      group_.collectives->all_gather(bucket.of(carrier));
    }
    if (group_.is_leader()) whole_moments_[i].copy_from(carrier);
  }
  carrier.zero();
}

void OptimizerShard::scatter() const {
  const Tensor& carrier = optimizer_.gradients;
  for (size_t i = 0; i < moments_.size(); ++i) {
    if (group_.is_leader()) carrier.copy_from(whole_moments_[i]);
    group_.collectives->broadcast(carrier);
    for (const Bucket& bucket : buckets_) kept(bucket, moments_[i]).copy_from(own(bucket, carrier));
  }
  carrier.zero();
}

}  // namespace heed
