// The one hook for a profiler. With no watcher, a launch pays a single test for it.
#pragma once

#include <cstdint>
#include <string>
#include <typeinfo>

namespace heed {

// The least that a launch has to do, from which the profile takes its floor.
struct Cost {
  double flops = 0;    // in matmuls
  double bytes = 0;    // each input read and each output written once
  std::string suffix;  // of the kernel's name, such as a matmul's sizes
};

class Watcher {
 public:
  virtual ~Watcher() = default;
  // Around each launch; they nest. `kernel` is the type of its struct.
  virtual void begin(const std::type_info& kernel, const Cost& cost) = 0;
  virtual void end() = 0;
  // A pool has handed out a block.
  virtual void allocated(int64_t bytes) = 0;
};

// This thread's watcher, or null. While there is one, no graph stands in for the launches.
inline Watcher*& current_watcher() {
  thread_local Watcher* watcher = nullptr;
  return watcher;
}

}  // namespace heed
