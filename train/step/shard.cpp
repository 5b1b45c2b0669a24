#include "train/step/shard.h"

#include <cmath>

#include "kernels/average.h"
#include "train/ranks/process_group.h"

namespace heed {

OptimizerShard::OptimizerShard(const Config& config, ProcessGroup group, const Parameters& parameters)
    : config_(config.optimizer),
      optimizer_(Registry<OptimizerKind>::at(config_.name).make(config)),
      state_names_(optimizer_->state_names()),
      group_(std::move(group)),
      parameters_(parameters),
      is_sharded_(config.optimizer.shard && group_.size > 1) {
  if (config_.ema) state_names_.emplace_back("ema");
  const Tensor& master = parameters.master();
  std::vector<Extent> whole, own;
  for (const Parameter& parameter : parameters.all()) {
    if (is_sharded_ && !optimizer_->may_split(parameter))
      whole.push_back({parameter.offset, parameter.end()});
  }
  if (group_.size > 1) buckets_ = cut_buckets(master.count(), is_sharded_ ? group_.size : 1, whole);
  if (!is_sharded_) own.push_back({0, master.count()});
  for (size_t i = 0; is_sharded_ && i < buckets_.size(); ++i) own.push_back(buckets_[i].parts[group_.rank]);

  // The state of this rank's parts lies side by side.
  int64_t length = 0;
  for (const Extent& extent : own) length += extent.size();
  std::vector<Tensor> kept(state_names_.size());
  for (Tensor& buffer : kept) {
    buffer = Tensor::zeros({length}, DType::f32, master.device());
    if (!is_sharded_) whole_state_.push_back(buffer);
    if (is_sharded_ && group_.is_leader())
      whole_state_.push_back(Tensor::zeros(master.shape(), DType::f32, Device::cpu));
  }
  const Tensor decay_flags = parameters.decay_flags();
  for (int64_t at = 0; const Extent& extent : own) {
    slices_.push_back(slice_for(extent, decay_flags, kept, at));
    at += extent.size();
  }
}

FlatSlice OptimizerShard::slice_for(const Extent& extent, const Tensor& decay_flags,
                                    const std::vector<Tensor>& kept, int64_t at) const {
  FlatSlice slice = {
      .offset = extent.begin,
      .master = extent.of(parameters_.master()),
      .working = extent.of(parameters_.working()),
      .gradients = extent.of(parameters_.gradients()),
      .decay_flags = decay_flags.slice(0, extent.begin / kDecayGroup, extent.end / kDecayGroup)};
  const Rates& rates = config_.rates;
  for (const auto& [role, rate] : {std::pair(Role::matrix, rates.matrix),
                                   {Role::embedding, rates.embedding},
                                   {Role::output, rates.output},
                                   {Role::vector, rates.vector}})
    slice.rates[static_cast<size_t>(role)] = static_cast<float>(rate);
  for (const Tensor& buffer : kept) slice.state.push_back(buffer.slice(0, at, at + extent.size()));
  for (const Parameter& parameter : parameters_.all()) {
    if (extent.overlaps({parameter.offset, parameter.end()})) slice.parameters.push_back(&parameter);
  }
  return slice;
}

void OptimizerShard::update(const FlatSlice& slice, const StepGuard& guard) const {
  FlatSlice own = slice;
  if (config_.ema) own.state.pop_back();
  optimizer_->update(own, guard);
  if (config_.ema)
    launch(
        MovingAverage{slice.state.back(), slice.master, guard, static_cast<float>(std::log(*config_.ema))});
}

void OptimizerShard::update(const StepGuard& guard) const {
  if (!is_sharded_) {
    launch(guard);
    return update(slices_[0], guard);
  }
  // Each rank measures its parts, and all decide on the sum.
  for (const FlatSlice& slice : slices_)
    launch(StepGuard{guard.counters, guard.numbers, slice.gradients, {.decides = false}});
  group_.collectives->all_reduce(guard.number(&StepNumbers::squares));
  launch(StepGuard{guard.counters, guard.numbers, guard.gradients.slice(0, 0, 0), guard.rule});
  for (size_t i = 0; i < buckets_.size(); ++i) {
    if (slices_[i].master.count() > 0) update(slices_[i], guard);
    group_.collectives->all_gather(buckets_[i].parts_of(parameters_.working()));
  }
  parameters_.gradients().zero();
}

void OptimizerShard::count_memory(const StepGuard& guard) const {
  for (const FlatSlice& slice : slices_) update(slice, guard);
}

NamedTensors OptimizerShard::state() const {
  NamedTensors named;
  for (size_t i = 0; i < whole_state_.size(); ++i)
    named.merge(parameters_.views(whole_state_[i], state_names_[i] + '.'));
  return named;
}

// Between steps the gradients are all 0, so their buffer can carry one whole state.
void OptimizerShard::gather() const {
  if (!is_sharded_) return;
  const Tensor& carrier = parameters_.gradients();
  for (const Bucket& bucket : buckets_) group_.collectives->all_gather(bucket.parts_of(parameters_.master()));
  for (size_t i = 0; i < slices_[0].state.size(); ++i) {
    for (const FlatSlice& slice : slices_) slice.gradients.copy_from(slice.state[i]);
    for (const Bucket& bucket : buckets_) group_.collectives->all_gather(bucket.parts_of(carrier));
    if (group_.is_leader()) whole_state_[i].copy_from(carrier);
  }
  carrier.zero();
}

void OptimizerShard::scatter() const {
  const Tensor& carrier = parameters_.gradients();
  for (size_t i = 0; i < slices_[0].state.size(); ++i) {
    if (group_.is_leader()) carrier.copy_from(whole_state_[i]);
    group_.collectives->broadcast(carrier);
    for (const FlatSlice& slice : slices_) slice.state[i].copy_from(slice.gradients);
  }
  carrier.zero();
}

NamedTensors OptimizerShard::average() const {
  return config_.ema ? parameters_.views(whole_state_.back()) : NamedTensors();
}

void OptimizerShard::swap_with_average() const {
  if (!config_.ema) return;
  for (const FlatSlice& slice : slices_) {
    slice.gradients.copy_from(slice.master);
    slice.master.copy_from(slice.state.back());
    slice.state.back().copy_from(slice.gradients);
    slice.gradients.zero();
  }
  for (size_t i = 0; is_sharded_ && i < buckets_.size(); ++i)
    group_.collectives->all_gather(buckets_[i].parts_of(parameters_.master()));
  parameters_.refresh_working_copy();
}

}  // namespace heed
