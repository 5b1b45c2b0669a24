#include "core/stream.h"

#include <utility>

#include "core/runtime.h"
#include "core/watcher.h"

namespace heed {
namespace {

thread_local StreamHandle active_stream = nullptr;

}  // namespace

StreamHandle current_stream() { return active_stream; }

void synchronize(Device device) {
  if (device == Device::cuda) runtime::synchronize(active_stream);
}

Stream::Stream(Device device) : handle_(device == Device::cuda ? runtime::make_stream() : nullptr) {}

StreamScope::StreamScope(StreamHandle stream) : previous_(std::exchange(active_stream, stream)) {}
StreamScope::~StreamScope() { active_stream = previous_; }

Event::Event(Device device) : handle_(device == Device::cuda ? runtime::make_event() : nullptr) {}

void Event::record() {
  if (handle_) runtime::record(handle_.get(), active_stream);
  cpu_time_ = std::chrono::steady_clock::now();
}

void Event::wait() const {
  if (handle_) runtime::wait(handle_.get(), active_stream);
}

void Event::synchronize() const {
  if (handle_) runtime::synchronize(handle_.get());
}

double Event::milliseconds_since(const Event& start) const {
  if (handle_) return runtime::milliseconds_between(start.handle_.get(), handle_.get());
  return std::chrono::duration<double, std::milli>(cpu_time_ - start.cpu_time_).count();
}

void CudaGraph::run(const std::function<void()>& work) {
  if (device_ == Device::cpu || current_watcher() != nullptr || !std::exchange(has_run_, true)) return work();
  if (!graph_) graph_ = runtime::capture(active_stream, work);
  runtime::replay(graph_.get(), active_stream);
}

}  // namespace heed
