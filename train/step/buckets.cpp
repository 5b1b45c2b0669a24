#include "train/step/buckets.h"

#include <algorithm>

#include "core/side_streams.h"
#include "kernels/adamw.h"
#include "layers/ops/gradient.h"
#include "train/ranks/collectives.h"

namespace heed {

std::vector<Bucket> cut_buckets(int64_t length, int ranks) {
  // Small buckets start early and leave little for after backward; large ones use the links well.
  constexpr int64_t kWanted = 16;
  const int64_t element = size_of(DType::f32);
  const int64_t usual = std::clamp(length * element / kWanted, int64_t{2} << 20, int64_t{64} << 20);
  const int64_t size = round_up(
      std::max<int64_t>(environment_number("HEED_BUCKET_BYTES", usual) / element, 1), ranks * kDecayGroup);
  std::vector<Bucket> buckets;
  for (int64_t end = length; end > 0; end -= size) buckets.push_back({std::max<int64_t>(end - size, 0), end});
  return buckets;
}

Reducer::Reducer(ProcessGroup group, const Parameters& parameters, bool scatters, std::vector<Tensor> totals)
    : group_(std::move(group)),
      gradients_(parameters.gradients()),
      scatters_(scatters),
      totals_(std::move(totals)),
      stream_(gradients_.device()),
      forked_(gradients_.device()),
      joined_(gradients_.device()) {
  for (const auto& [name, gradient] : parameters.views(gradients_)) {
    const int64_t begin = gradient.data<float>() - gradients_.data<float>();
    if (gradient.count() > 0) uses_[gradient.raw()] = {{begin, begin + gradient.count()}};
  }
  for (const Bucket& bucket : cut_buckets(gradients_.count(), group_.size)) turns_.push_back({bucket});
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
    const Tensor bucket = turns_[sent_].bucket.of(gradients_);
    if (scatters_) {
      group_.collectives->reduce_scatter(bucket);
    } else {
      group_.collectives->all_reduce(bucket);
    }
  }
}

// A parameter that nothing was seen to add to keeps its bucket until the end, which is always safe.
void Reducer::plan_turns() {
  std::vector<double> leaders_times;
  for (Turn& turn : turns_) {
    turn.after_addition = 0;
    for (const auto& [address, use] : uses_) {
      if (use.extent.begin < turn.bucket.end && turn.bucket.begin < use.extent.end)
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
