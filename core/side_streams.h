// Nothing reads a parameter's gradient before the update, so the kernels that add to it need not hold up the
// rest of backward. On streams of their own they fill the multiprocessors that other kernels leave idle.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "core/allocator.h"
#include "core/stream.h"
#include "core/tensor.h"

namespace heed {

// Each kind has a stream. A matmul keeps large inputs in memory, and takes cuBLAS's workspace.
enum class SideJob : uint8_t { sum, matmul };

class SideStreams {
 public:
  explicit SideStreams(bool takes_matmuls = true) : takes_matmuls_(takes_matmuls) {}

  // Runs `pass`, in which add_aside() uses these streams. The current stream then waits for them all.
  void during(const std::function<void()>& pass);
  int64_t reserved_bytes() const;  // for their kernels' scratch

 private:
  struct Lane {
    Stream stream{Device::cuda};
    Pool scratch;
  };
  struct Job {
    SideJob kind;
    Tensor total;
    std::function<void()> work;  // kept, with its tensors, until the main stream has waited for it
    std::optional<Event> done;
  };

  void start(Job& job);
  void finish_oldest();

  friend void add_aside(SideJob kind, const Tensor& total, std::function<void()> work);
  friend void finish_adding_to(const Tensor& total);
  friend void wait_for_side_streams();

  bool takes_matmuls_;  // if not, they stay on the current stream
  std::deque<Lane> lanes_;
  std::deque<Job> jobs_;
};

// Runs `work`, which adds to `total` and writes nothing else, after what is queued so far: on a side stream
// within SideStreams::during(), and otherwise on the current one. It must hold its tensors by value.
void add_aside(SideJob kind, const Tensor& total, std::function<void()> work);

// Call this before any other use of `total`.
void finish_adding_to(const Tensor& total);

// Makes the current stream, which may be any, wait for all additions so far.
void wait_for_side_streams();

}  // namespace heed
