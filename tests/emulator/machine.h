// An emulator of a GPU, for tests: it runs the PTX that nvcc made, a warp at a time. docs/architecture.md
// says what it checks and what it cannot.
#pragma once

#include <bit>
#include <cstring>
#include <memory>
#include <utility>

#include "core/error.h"
#include "tests/emulator/ptx.h"

namespace heed::emulator {

template <class... Parts>
void check(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]]
    throw Error(message(parts...));
}

// Memory that was never written, or that a copy is on its way to, is NaN in every float format.
inline constexpr char kPoison = '\xff';

// Global memory is the host's, but a kernel may reach only what these gave out.
char* allocate(size_t bytes);
void release(void* block);
char* global_memory(uint64_t address, size_t bytes);

// What cuTensorMapEncodeTiled writes.
struct TensorMap {
  char* base;
  std::array<uint64_t, 4> sizes, strides;
  std::array<uint32_t, 4> box;
  int rank, swizzle_bytes;
};

// Where a byte of shared memory goes in rows of that many bytes.
inline uint32_t swizzled(uint32_t address, int row_bytes) {
  return row_bytes == 0 ? address : address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4;
}

// A piece of an asynchronous copy.
struct Copy {
  char* to;
  const char* from;
  int bytes, present;  // the rest are zeros
  bool adds_floats = false;
  int group = 0;

  void finish() const;
};

struct CopyGroups {
  std::vector<Copy> pending;
  int committed = 0;

  void finish_all_but(int groups);
};

struct MemoryBarrier {
  int32_t bytes;
  int16_t pending;
  uint16_t expected : 15, phase : 1;

  void update(int arrivals, int more_bytes);
};

// A copy that a barrier waits for. It lands after a random time.
struct Transfer {
  std::vector<Copy> copies;
  MemoryBarrier* barrier;
  int bytes;
  std::shared_ptr<uint64_t> value = {};  // the source of st.async
};

struct NamedBarrier {
  int arrived = 0, generation = 0;
  int expected = 0;  // threads, or 0 for all that are left
  int votes = 0, last_votes = 0;

  void release_if_full(int live_warps);
};

struct Cluster;

struct Block {
  Cluster* cluster;
  int rank, live_warps;
  std::vector<char> shared;
  std::array<NamedBarrier, 16> barriers = {};
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    int next;
    uint32_t lanes;
    bool is_paused = false;
  };
  // A part of shared memory that an unfinished wgmma reads, and what it held at the start.
  struct Read {
    const char* place;
    std::array<char, 16> bytes;
    uint32_t group;
  };
  enum class Outcome { go_on, yield, retry };

  Block* block;
  int index;
  Lanes* registers;
  const Lanes* constants;
  std::vector<char> local;
  std::vector<Path> paths;
  uint32_t live, active = 0;
  Outcome outcome = Outcome::go_on;  // of the last step
  int awaited_generation = -1;
  std::array<CopyGroups, 32> copies = {}, bulk_stores = {};
  std::vector<Read> reads = {};
  uint32_t committed_matmuls = 0, finished_matmuls = 0;

  const Lanes& operator[](int slot) const { return slot < 0 ? constants[~slot] : registers[slot]; }
  uint64_t first(int slot) const { return (*this)[slot][std::countr_zero(active)]; }

  // Sets each active lane to value(lane), which is called for all lanes before any is set.
  template <class Value>
  void set(int slot, const Value& value) {
    Lanes values;
#pragma omp simd
    for (int lane = 0; lane < 32; ++lane) values[lane] = value(lane);
    if (active == ~0U) {
      registers[slot] = values;
    } else {
      each_lane([&](int lane) { registers[slot][lane] = values[lane]; });
    }
  }

  template <class Body>
  void each_lane(const Body& body) const {
    for (uint32_t left = active; left != 0; left &= left - 1) body(std::countr_zero(left));
  }

  uint32_t ballot(const Operand& predicate) const;
  char* shared(uint32_t address, size_t bytes, size_t alignment) const;
  MemoryBarrier& barrier(uint32_t address) const {
    return *reinterpret_cast<MemoryBarrier*>(shared(address, 8, 8));
  }
  uint64_t address(const Operand& x, int lane) const { return (*this)[x.slot()][lane] + x.offset; }
  void yield_by_chance();
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  std::vector<Transfer> transfers;
  NamedBarrier barrier;
  int live_warps;
  bool has_moved = false;  // something happened that a waiting warp might see
};

// Generic addresses of shared and local memory have these as their upper halves.
inline constexpr uint64_t kSharedWindow = 0x7e000000, kLocalWindow = 0x7f000000;
// A shared address has its block's rank in the cluster from this bit on.
inline constexpr int kRankShift = 24;
// The upper half of a wgmma's result is this plus the number of its group, until arithmetic replaces it.
inline constexpr uint32_t kMatmulTag = 0x5a000000;

inline float float_of(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }
inline uint64_t bits_of(float x) { return std::bit_cast<uint32_t>(x); }

struct Launch {
  std::array<unsigned, 3> blocks, threads;
  size_t shared_bytes;
  unsigned cluster_size;
  int resident_blocks;
};

// Runs the whole grid. A fault throws, with the place.
void run(const Kernel& kernel, const Launch& launch);

}  // namespace heed::emulator
