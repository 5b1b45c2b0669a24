#include "train/step/shard.h"

#include <cmath>
#include <utility>

#include "kernels/average.h"
#include "kernels/map.h"
#include "train/ranks/process_group.h"

namespace heed {
namespace {

const Tensor& buffer_of(const FlatSlice& slice, int64_t buffer) {
  return buffer < std::ssize(slice.state) ? slice.state[buffer] : slice.master;
}

}  // namespace

OptimizerShard::OptimizerShard(const Config& config, ProcessGroup group, const Parameters& parameters)
    : config_(config.optimizer),
      optimizer_(Registry<OptimizerKind>::at(config_.name).make(config)),
      state_names_(optimizer_->state_names()),
      group_(std::move(group)),
      parameters_(parameters),
      is_sharded_(is_sharded(config, group_)) {
  if (config_.ema) state_names_.emplace_back("ema");
  const Tensor& gradients = parameters.gradients();
  std::vector<Extent> uncut, own;
  for (const Parameter& parameter : parameters.all()) {
    if (is_sharded_ && !optimizer_->may_split(parameter))
      uncut.push_back({parameter.offset, parameter.end()});
  }
  if (group_.size > 1) buckets_ = cut_buckets(gradients.count(), is_sharded_ ? group_.size : 1, uncut);
  if (!is_sharded_) own.push_back({0, gradients.count()});
  for (size_t i = 0; is_sharded_ && i < buckets_.size(); ++i) own.push_back(buckets_[i].parts[group_.rank]);

  // The state of this rank's parts lies side by side, and so do their master weights if those were given up.
  int64_t length = 0;
  for (const Extent& extent : own) length += extent.size();
  std::vector<Tensor> kept(state_names_.size() + (parameters.master() ? 0 : 1));
  for (Tensor& buffer : kept) buffer = Tensor::zeros({length}, DType::f32, gradients.device());
  const Tensor decay_flags = parameters.decay_flags();
  for (int64_t at = 0; const Extent& extent : own) {
    slices_.push_back(slice_for(extent, decay_flags, kept, at));
    at += extent.size();
  }
  gradients.zero();
}

FlatSlice OptimizerShard::slice_for(const Extent& extent, const Tensor& decay_flags,
                                    const std::vector<Tensor>& kept, int64_t at) const {
  FlatSlice slice = {
      .offset = extent.begin,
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
  if (parameters_.master()) {
    slice.master = extent.of(parameters_.master());
  } else {
    slice.master = slice.state.back();
    slice.state.pop_back();
    slice.master.copy_from(slice.gradients);
  }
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

StreamedTensors OptimizerShard::whole(int64_t buffer, const std::string& prefix) const {
  const Tensor& flat = is_sharded_ ? parameters_.gradients() : buffer_of(slices_[0], buffer);
  return streamed(parameters_.views(flat, prefix), [this, buffer](bool writes) {
    group_.note_progress(false);
    if (!is_sharded_) return;
    if (carried_ != buffer) carry(buffer);
    was_written_ |= writes;
  });
}

// Hands the ranks their parts of what rank 0 wrote to the carrier, and gathers there what it wants next.
void OptimizerShard::carry(int64_t wanted) const {
  const Tensor& carrier = parameters_.gradients();
  wanted = group_.highest(wanted);
  if (group_.highest(std::exchange(was_written_, false) ? 1 : 0) == 1) {
    group_.collectives->broadcast(carrier);
    for (const FlatSlice& slice : slices_) buffer_of(slice, carried_).copy_from(slice.gradients);
    if (carried_ == std::ssize(state_names_))
      copy(parameters_.working().slice(0, 0, carrier.count()), carrier);
  }
  carried_ = wanted;
  if (carried_ == kNothing) return carrier.zero();
  for (size_t i = 0; i < buckets_.size(); ++i) {
    slices_[i].gradients.copy_from(buffer_of(slices_[i], carried_));
    group_.collectives->all_gather(buckets_[i].parts_of(carrier));
  }
}

void OptimizerShard::serve(const std::function<void()>& work) const {
  if (group_.is_leader()) work();
  if (!is_sharded_) return;
  carry(kNothing);
  while (carried_ != kNothing) carry(kNothing);
}

void OptimizerShard::share() const {
  if (is_sharded_) return;
  for (const Tensor& buffer : slices_[0].state) group_.collectives->broadcast(buffer);
  if (parameters_.working().dtype() != DType::f32) group_.collectives->broadcast(slices_[0].master);
}

StreamedTensors OptimizerShard::state() const {
  StreamedTensors all;
  for (int64_t i = 0; i < std::ssize(state_names_); ++i) all.merge(whole(i, state_names_[i] + '.'));
  return all;
}

StreamedTensors OptimizerShard::average() const {
  return config_.ema ? whole(std::ssize(state_names_) - 1) : StreamedTensors();
}

void OptimizerShard::swap_with_average() const {
  if (!config_.ema) return;
  for (const FlatSlice& slice : slices_) {
    slice.gradients.copy_from(slice.master);
    slice.master.copy_from(slice.state.back());
    slice.state.back().copy_from(slice.gradients);
    slice.gradients.zero();
    if (slice.working.dtype() != DType::f32) copy(slice.working, slice.master);
  }
  for (size_t i = 0; is_sharded_ && i < buckets_.size(); ++i)
    group_.collectives->all_gather(buckets_[i].parts_of(parameters_.working()));
}

}  // namespace heed
