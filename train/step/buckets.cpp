#include "train/step/buckets.h"

#include <algorithm>
#include <numeric>

#include "core/side_streams.h"
#include "kernels/adamw.h"
#include "layers/ops/gradient.h"

namespace heed {

std::vector<Tensor> Bucket::parts_of(const Tensor& buffer) const {
  std::vector<Tensor> views(parts.size());
  std::ranges::transform(parts, views.begin(), [&](const Extent& part) { return part.of(buffer); });
  return views;
}

std::vector<Bucket> cut_buckets(int64_t length, int owners, const std::vector<Extent>& whole) {
  // Small buckets start early and leave little for after backward; large ones use the links well.
  constexpr int64_t kWanted = 16;
  const int64_t element = size_of(DType::f32);
  const int64_t usual = std::clamp(length * element / kWanted, int64_t{2} << 20, int64_t{64} << 20);
  const int64_t size = std::max<int64_t>(environment_number("HEED_BUCKET_BYTES", usual) / element, 1);
  std::vector<Bucket> buckets;
  std::vector<int64_t> owned(owners);
  for (int64_t end = length; end > 0; end = buckets.back().begin) {
    const int64_t share = round_up(ceil_div(std::min(size, end), owners), kDecayGroup);
    std::vector<Extent> parts(owners);
    for (int64_t i = owners - 1, cut = end; i >= 0; cut = parts[i--].begin) {
      parts[i] = {std::max<int64_t>(cut - share, 0), cut};
      for (const Extent& kept : whole) {
        if (kept.overlaps(parts[i])) parts[i].begin = std::min(parts[i].begin, kept.begin);
      }
    }
    Bucket& bucket = buckets.emplace_back(Bucket{{parts.front().begin, end}, parts});
    // The largest part goes to the rank that has the least so far. Equal parts stay in the ranks' order.
    std::vector<int> ranks(owners);
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::stable_sort(ranks, {}, [&](int rank) { return owned[rank]; });
    std::ranges::stable_sort(parts, std::greater(), &Extent::size);
    for (int i = 0; i < owners; ++i) {
      bucket.parts[ranks[i]] = parts[i];
      owned[ranks[i]] += parts[i].size();
    }
  }
  return buckets;
}

Reducer::Reducer(ProcessGroup group, const Parameters& parameters, const std::vector<Bucket>& buckets,
                 std::vector<Tensor> totals)
    : group_(std::move(group)),
      gradients_(parameters.gradients()),
      totals_(std::move(totals)),
      stream_(gradients_.device()),
      forked_(gradients_.device()),
      joined_(gradients_.device()) {
  for (const Parameter& parameter : parameters.all()) {
    const Extent extent = {parameter.offset, parameter.end()};
    if (!parameter.is_frozen && extent.size() > 0) uses_[extent.of(gradients_).raw()] = {extent};
  }
  for (const Bucket& bucket : buckets) turns_.push_back({bucket});
}

void Reducer::reduce_during(const std::function<void()>& pass) {
  additions_ = 0;
  sent_ = 0;
  {
    const GradientWatch watch([this](const Tensor& gradient) { note_addition(gradient); });
    pass();
  }
  send_due(kAtTheEnd);
  {
    const StreamScope scope(stream_);
    joined_.record();
  }
  joined_.wait();
  if (!is_planned_) plan_turns();
}

void Reducer::note_addition(const Tensor& gradient) {
  if (gradient.count() == 0) return;
  int64_t& last = uses_.at(gradient.raw()).last_addition;
  ++additions_;
  if (!is_planned_) last = additions_;
  if (additions_ > last) throw Error("this pass uses the parameters in another order than the first did");
  send_due(additions_);
}

// Waiting for an event of a stream that is being captured makes the second stream part of the same graph.
void Reducer::send_due(int64_t additions) {
  for (; sent_ < turns_.size() && turns_[sent_].after_addition <= additions; ++sent_) {
    forked_.record();
    const StreamScope scope(stream_);
    forked_.wait();
    wait_for_side_streams();
    if (sent_ == 0) {
      for (const Tensor& total : totals_) group_.collectives->all_reduce(total);
    }
    const Bucket& bucket = turns_[sent_].bucket;
    if (bucket.parts.size() > 1) {
      group_.collectives->reduce_scatter(bucket.parts_of(gradients_));
    } else {
      group_.collectives->all_reduce(bucket.of(gradients_));
    }
  }
}

// A parameter that nothing was seen to add to keeps its bucket until the end, which is always safe.
void Reducer::plan_turns() {
  std::vector<double> leaders_times;
  for (Turn& turn : turns_) {
    turn.after_addition = 0;
    for (const auto& [address, use] : uses_) {
      if (use.extent.overlaps(turn.bucket))
        turn.after_addition = std::max(turn.after_addition, use.last_addition);
    }
    leaders_times.push_back(group_.is_leader() ? static_cast<double>(turn.after_addition) : 0);
  }
  // Rank 0 sets the order, as a rank that has to recompute might find another.
  leaders_times = group_.sum(leaders_times);
  std::multimap<double, Turn> ordered;
  for (size_t i = 0; i < turns_.size(); ++i) ordered.emplace(leaders_times[i], turns_[i]);
  std::ranges::transform(ordered, turns_.begin(), [](const auto& entry) { return entry.second; });
  is_planned_ = true;
}

}  // namespace heed
