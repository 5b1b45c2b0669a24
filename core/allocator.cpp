#include "core/allocator.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/portable.h"
#include "core/runtime.h"
#include "core/watcher.h"

namespace heed {
namespace {

constexpr int64_t kAlignment = 256;

// Sixteen sizes to each power of two: few enough that growing shapes reuse blocks, and at most 6% is wasted.
// Sanitizers see an overrun only past a block's true end, so HEED_EXACT_ALLOCATIONS=1 turns the rounding off.
int64_t block_size(int64_t bytes) {
  static const bool exact = environment_number("HEED_EXACT_ALLOCATIONS", 0) != 0;
  constexpr int64_t kMostWaste = 64 << 20;
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 16);
  return round_up(std::max<int64_t>(bytes, 1), exact ? 1 : std::clamp(step, kAlignment, kMostWaste));
}

std::shared_ptr<void> take_from_system(Device device, int64_t bytes) {
  std::shared_ptr<void> block;
  if (device == Device::cuda) {
    block = runtime::allocate(bytes);
  } else if (void* memory = nullptr; posix_memalign(&memory, kAlignment, bytes) == 0) {
    block.reset(memory, std::free);
  }
  if (!block) throw OutOfMemory(message("out of ", device, " memory: could not allocate ", bytes, " bytes"));
  return block;
}

// An aligned address that nothing reads or writes.
std::shared_ptr<void> placeholder() {
  alignas(kAlignment) static char nowhere;
  return {&nowhere, [](void*) {}};
}

// For one-off tensors. Keeping their blocks would hold memory that nothing asks for again.
struct SystemAllocator : Allocator {
  std::shared_ptr<void> allocate(Device device, int64_t bytes) override {
    return take_from_system(device, std::max<int64_t>(bytes, 1));
  }
};

thread_local Allocator* active_allocator = nullptr;

}  // namespace

struct Pool::Blocks {
  std::mutex mutex;
  std::map<std::pair<Device, int64_t>, std::vector<std::shared_ptr<void>>> unused;
  std::map<Device, int64_t> reserved;
};

Pool::Pool(Mode mode) : mode_(mode), blocks_(std::make_shared<Blocks>()) {}

std::shared_ptr<void> Pool::allocate(Device device, int64_t bytes) {
  const int64_t size = block_size(bytes);
  std::unique_lock lock(blocks_->mutex);
  auto& unused = blocks_->unused[{device, size}];
  if (unused.empty()) {
    unused.push_back(is_dry() ? placeholder() : take_from_system(device, size));
    blocks_->reserved[device] += size;
  }
  std::shared_ptr<void> block = std::move(unused.back());
  unused.pop_back();
  lock.unlock();
  if (Watcher* watcher = current_watcher()) watcher->allocated(size);

  void* address = block.get();
  return {address, [blocks = blocks_, &unused, block = std::move(block)](void*) mutable {
            const std::scoped_lock returning(blocks->mutex);
            unused.push_back(std::move(block));
          }};
}

int64_t Pool::reserved_bytes(Device device) const {
  const std::scoped_lock lock(blocks_->mutex);
  return blocks_->reserved[device];
}

Allocator& current_allocator() {
  static SystemAllocator system;
  return active_allocator != nullptr ? *active_allocator : system;
}

AllocatorScope::AllocatorScope(Allocator& allocator)
    : previous_(std::exchange(active_allocator, &allocator)) {}
AllocatorScope::~AllocatorScope() { active_allocator = previous_; }

}  // namespace heed
