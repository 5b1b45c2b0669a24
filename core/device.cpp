#include "core/device.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string_view>

#include "core/error.h"
#include "core/runtime.h"
#include "core/text.h"

namespace heed {
namespace {

// The number after `key` in a file of words, the file's first number if `key` is empty, or `fallback`.
int64_t read_number(const std::string& path, std::string_view key, int64_t fallback) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t value = 0;
  return file >> value ? value : fallback;
}

int64_t available_host_memory() {
  const int64_t page = sysconf(_SC_PAGESIZE);
  int64_t bytes = read_number("/proc/meminfo", "MemAvailable:", sysconf(_SC_PHYS_PAGES) * page / 1024) * 1024;

  std::string group;
  std::getline(std::ifstream("/proc/self/cgroup"), group);
  // A limit may sit on any ancestor, as schedulers set it on the job and not on the task.
  for (group = group.starts_with("0::/") ? group.substr(3) + "/" : "/"; !group.empty();) {
    group.resize(group.rfind('/'));
    const std::string folder = "/sys/fs/cgroup" + group;
    const int64_t limit = read_number(folder + "/memory.max", "", INT64_MAX);
    bytes = std::min(bytes, limit - read_number(folder + "/memory.stat", "anon", 0));
  }

  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    const int64_t mapped = read_number("/proc/self/statm", "", 0) * page;
    bytes = std::min(bytes, static_cast<int64_t>(limit.rlim_cur) - mapped);
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace

// By NVIDIA's "CUDA on WSL" guide, WSL 2 has one device for all makers' GPUs, and Windows supplies libcuda.
bool shows_nvidia_device(bool (*exists)(const char* path)) {
  if (exists == nullptr) exists = [](const char* path) { return access(path, F_OK) == 0; };
  return exists("/dev/nvidiactl") || exists("/dev/nvidia0") ||
         (exists("/dev/dxg") && exists("/usr/lib/wsl/lib/libcuda.so.1"));
}

GpuInfo gpu_info() {
  GpuInfo info = runtime::gpu_info();
  info.arch = static_cast<int>(std::min<int64_t>(info.arch, environment_number("HEED_MAX_ARCH", INT32_MAX)));
  info.shared_memory = std::min(info.shared_memory, environment_number("HEED_MAX_SHARED_MEMORY", INT64_MAX));
  return info;
}

int64_t available_memory(Device device) {
  return device == Device::cpu ? available_host_memory() : runtime::available_memory();
}

Numerics& numerics() {
  thread_local Numerics settings;
  return settings;
}

int64_t environment_number(const char* name, int64_t fallback) {
  const char* found = std::getenv(name);
  if (found == nullptr || *found == '\0') return fallback;
  const int64_t value = spelled_number<int64_t>(found).value_or(0);
  require(value > 0, name, " must be a positive whole number, got '", found, "'");
  return value;
}

}  // namespace heed
