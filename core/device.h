#pragma once

#include <cstdint>
#include <ostream>
#include <string>

namespace heed {

// A process uses one GPU at a time: the calling thread's current CUDA device.
enum class Device : uint8_t { cpu, cuda };

inline std::ostream& operator<<(std::ostream& out, Device device) {
  return out << (device == Device::cpu ? "cpu" : "cuda");
}

struct GpuInfo {
  std::string name;
  int arch = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
  int64_t shared_memory = 0;  // the most bytes that a block may ask for
};

// 0 with no GPU, or in a build without CUDA. Throws, with the reason, if a GPU is present but unusable.
int gpu_count();
// Whether the system shows an NVIDIA GPU, usable or not, given which of its files exist.
bool shows_nvidia_device(bool (*exists)(const char* path) = nullptr);
void select_gpu(int index);
int current_gpu();

// The current GPU, made to look smaller by HEED_MAX_ARCH and HEED_MAX_SHARED_MEMORY.
GpuInfo gpu_info();

// Bytes that can still be allocated. For the CPU this respects the process's and its cgroup's limits.
int64_t available_memory(Device device);

// How this thread's kernels trade exactness for speed.
struct Numerics {
  bool deterministic = false;  // no atomics on floats, no algorithm picked by timing
  bool tf32 = false;           // fp32 matrix products may round their inputs to 10 bits
};
Numerics& numerics();

// The value of an environment variable that holds a positive whole number, or `fallback` if it is unset.
int64_t environment_number(const char* name, int64_t fallback);

}  // namespace heed
