// Ordering of GPU work. On the CPU work is done when its call returns, and all of this does nothing,
// so that callers need no branch.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "core/device.h"

struct CUstream_st;
struct CUevent_st;
struct CUgraphExec_st;

namespace heed {

using StreamHandle = CUstream_st*;  // a cudaStream_t

// Where this thread's kernels and copies go: CUDA's default stream until a StreamScope says otherwise.
StreamHandle current_stream();

// Waits until the current stream is idle.
void synchronize(Device device);

class Stream {
 public:
  explicit Stream(Device device);
  StreamHandle handle() const { return handle_.get(); }

 private:
  std::shared_ptr<CUstream_st> handle_;
};

class StreamScope {
 public:
  explicit StreamScope(StreamHandle stream);
  explicit StreamScope(const Stream& stream) : StreamScope(stream.handle()) {}
  ~StreamScope();
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;

 private:
  StreamHandle previous_;
};

// A point in a stream. Waiting for one that was never recorded returns at once.
class Event {
 public:
  explicit Event(Device device);
  void record();             // marks the current stream's end
  void wait() const;         // later work on the current stream waits for the mark
  void synchronize() const;  // the calling thread waits for the mark
  double milliseconds_since(const Event& start) const;

 private:
  std::shared_ptr<CUevent_st> handle_;
  std::chrono::steady_clock::time_point cpu_time_;
};

// Repeats work that always launches the same kernels on the same addresses. On a GPU the first call runs it,
// which lets libraries make their plans; the second captures a CUDA graph; the rest replay that graph.
// The work's temporaries must come from a pool that gives no block to a longer-lived tensor.
class CudaGraph {
 public:
  explicit CudaGraph(Device device) : device_(device) {}
  void run(const std::function<void()>& work);

 private:
  Device device_;
  bool has_run_ = false;
  std::shared_ptr<CUgraphExec_st> graph_;
};

}  // namespace heed
