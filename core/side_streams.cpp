#include "core/side_streams.h"

#include <algorithm>
#include <utility>

#include "core/watcher.h"

namespace heed {
namespace {

// As many as a block has. Sums are not counted, as a dry run does not see those that kernels queue.
constexpr int kMostMatmuls = 4;

thread_local SideStreams* active = nullptr;

class Activation {
 public:
  explicit Activation(SideStreams* streams) : previous_(std::exchange(active, streams)) {}
  ~Activation() { active = previous_; }
  Activation(const Activation&) = delete;
  Activation& operator=(const Activation&) = delete;

 private:
  SideStreams* previous_;
};

bool overlap(const Tensor& a, const Tensor& b) {
  const auto begin = [](const Tensor& x) { return reinterpret_cast<intptr_t>(x.raw()); };
  return begin(a) < begin(b) + b.bytes() && begin(b) < begin(a) + a.bytes();
}

}  // namespace

void SideStreams::during(const std::function<void()>& pass) {
  // A profile times each kernel alone.
  const Activation activation(current_watcher() == nullptr ? this : nullptr);
  jobs_.clear();
  pass();
  while (!jobs_.empty()) finish_oldest();
}

int64_t SideStreams::reserved_bytes() const {
  int64_t bytes = 0;
  for (const Lane& lane : lanes_) bytes += lane.scratch.reserved_bytes(Device::cuda);
  return bytes;
}

// Waiting for an event of a stream that is being captured makes the lane part of the same graph.
void SideStreams::start(Job& job) {
  lanes_.resize(2);
  Lane& lane = lanes_[static_cast<int>(job.kind)];
  Event forked(Device::cuda);
  forked.record();
  const StreamScope on_lane(lane.stream);
  const AllocatorScope from_lane(lane.scratch);
  const Activation nested_work_stays(nullptr);
  forked.wait();
  job.work();
  job.done.emplace(Device::cuda).record();
}

void SideStreams::finish_oldest() {
  if (const std::optional<Event>& done = jobs_.front().done) done->wait();
  jobs_.pop_front();
}

void add_aside(SideJob kind, const Tensor& total, std::function<void()> work) {
  if (active == nullptr || total.device() == Device::cpu) return work();
  finish_adding_to(total);
  if (kind == SideJob::matmul && !active->takes_matmuls_) return work();
  while (kind == SideJob::matmul &&
         std::ranges::count(active->jobs_, kind, &SideStreams::Job::kind) == kMostMatmuls)
    active->finish_oldest();
  SideStreams::Job& job = active->jobs_.emplace_back(kind, total, std::move(work));
  is_dry_run() ? job.work() : active->start(job);
}

void finish_adding_to(const Tensor& total) {
  if (active == nullptr || !total || is_dry_run()) return;  // In a dry run all tensors have one address.
  while (std::ranges::any_of(active->jobs_, [&](const auto& job) { return overlap(job.total, total); }))
    active->finish_oldest();
}

void wait_for_side_streams() {
  if (active == nullptr) return;
  for (const SideStreams::Job& job : active->jobs_) {
    if (job.done) job.done->wait();
  }
}

}  // namespace heed
