// Runs warps in a random order, each as far as it can go, so that a missing barrier shows in the result.
#include <cxxabi.h>

#include <algorithm>
#include <list>
#include <random>

#include "core/portable.h"
#include "tests/emulator/machine.h"

namespace heed::emulator {
namespace {

constexpr size_t kUsualClusters = 3;  // at once; more start only when these wait for them
constexpr int kIdleRounds = 50;

std::minstd_rand dice;

// Registers are kept between blocks, as fresh pages would take longer than most kernels.
std::vector<std::vector<Lanes>> spare_registers;

struct Resident : Cluster {
  std::vector<std::vector<Lanes>> registers;

  Resident(const Kernel& kernel, const Launch& launch, uint64_t first_block) : Cluster() {
    const auto [across, down, deep] = launch.threads;
    const auto threads = static_cast<int>(across * down * deep), count = (threads + 31) / 32;
    live_warps = count * static_cast<int>(launch.cluster_size);
    for (int rank = 0; rank < static_cast<int>(launch.cluster_size); ++rank)
      blocks.push_back(
          {this, rank, count, std::vector<char>(kernel.static_shared_bytes + launch.shared_bytes, kPoison)});
    for (int i = 0; i < live_warps; ++i) {
      const int index = i % count;
      const uint32_t lanes = ~0U >> std::max(0, 32 * (index + 1) - threads);
      Lanes* const file = take_registers(kernel.registers);
      warps.push_back({&blocks[i / count],
                       index,
                       file,
                       kernel.constants.data(),
                       std::vector<char>(32 * round_up(kernel.local_bytes, 16), kPoison),
                       {{0, lanes}},
                       lanes});
      const uint64_t block = first_block + i / count;
      const auto [x, y, z] = launch.blocks;
      for (uint64_t lane = 0; lane < 32; ++lane) {
        const uint64_t thread = uint64_t{32} * index + lane;
        const std::array<uint64_t, kSpecialRegisters.size()> special = {thread % across,
                                                                        thread / across % down,
                                                                        thread / across / down,
                                                                        across,
                                                                        down,
                                                                        deep,
                                                                        block % x,
                                                                        block / x % y,
                                                                        block / x / y,
                                                                        x,
                                                                        y,
                                                                        z,
                                                                        lane,
                                                                        (2UL << lane) - 1};
        for (size_t r = 0; r < special.size(); ++r) file[r][lane] = special[r];
      }
    }
  }

  ~Resident() { std::ranges::move(registers, std::back_inserter(spare_registers)); }

  Lanes* take_registers(size_t count) {
    std::vector<Lanes>& file = registers.emplace_back();
    if (!spare_registers.empty()) file = std::move(spare_registers.back()), spare_registers.pop_back();
    if (file.size() < count) file.resize(count);
    return file.data();
  }
};

void check_finished(const Warp& warp, const Instruction& in) {
  for (size_t i = 1; i < in.operands.size(); ++i) {
    for (const int slot : in.operands[i].slots) {
      const uint32_t group = (warp.first(slot) >> 32) - kMatmulTag;
      check(group < warp.finished_matmuls || group > warp.committed_matmuls,
            "it reads the result of a wgmma that may not have finished");
    }
  }
}

// Runs the path's next instruction. It may add a path.
void advance(const Kernel& kernel, Warp& warp, size_t index) {
  Warp::Path& path = warp.paths[index];
  const Instruction& in = kernel.instructions[path.next];
  warp.active = in.guard.slots.empty() ? path.lanes : path.lanes & warp.ballot(in.guard);
  if (warp.active == 0) {
    ++path.next;
  } else if (in.target >= 0 && warp.active == path.lanes) {
    path.next = in.target;
  } else if (in.target >= 0) {
    ++path.next, path.lanes &= ~warp.active;
    warp.paths.push_back({in.target, warp.active});
  } else if (in.members != INT32_MIN && (warp.first(in.members) & warp.live & ~warp.active) != 0) {
    path.is_paused = true;
  } else {
    if (in.reads_floats && warp.finished_matmuls != warp.committed_matmuls) check_finished(warp, in);
    warp.outcome = Warp::Outcome::go_on;
    in.step(warp);
    path.lanes &= warp.live;
    path.next += warp.outcome == Warp::Outcome::retry ? 0 : 1;
    path.is_paused = warp.outcome != Warp::Outcome::go_on || path.lanes == 0;
  }
}

std::string place_of(const Kernel& kernel, const Warp& warp, const Warp::Path& path) {
  return message("\n  block ", warp.registers[6][0], ", warp ", warp.index, ", instruction ", path.next, ": ",
                 kernel.instructions[path.next].text.substr(0, 120));
}

// The path that is furthest behind goes first, and paths join where they meet.
void take_turn(const Kernel& kernel, Warp& warp) {
  std::vector<Warp::Path>& paths = warp.paths;
  for (Warp::Path& path : paths) path.is_paused = false;
  while (true) {
    std::erase_if(paths, [](const Warp::Path& path) { return path.lanes == 0; });
    const auto own = std::ranges::min_element(
        paths, {}, [](const Warp::Path& path) { return path.is_paused ? INT32_MAX : path.next; });
    if (own == paths.end() || own->is_paused) return;
    int stop = INT32_MAX;
    for (Warp::Path& other : paths) {
      if (&other != &*own && other.next == own->next) own->lanes |= std::exchange(other.lanes, 0);
      if (other.next > own->next) stop = std::min(stop, other.next);
    }
    const size_t index = own - paths.begin(), count = paths.size();
    try {
      int last = 0;
      do {
        last = paths[index].next;
        advance(kernel, warp, index);
      } while (!paths[index].is_paused && paths.size() == count &&
               (count == 1 || (last < paths[index].next && paths[index].next < stop)));
    } catch (const Error& error) {
      throw Error(error.what() + place_of(kernel, warp, paths[index]));
    }
  }
}

void take_round(const Kernel& kernel, Cluster& cluster) {
  std::erase_if(cluster.transfers, [&](const Transfer& transfer) {
    cluster.has_moved = true;
    if (dice() % 3 != 0) return false;
    for (const Copy& copy : transfer.copies) copy.finish();
    transfer.barrier->update(0, -transfer.bytes);
    return true;
  });
  // Some warps get several turns, and some none.
  for (size_t i = 0; i < cluster.warps.size(); ++i)
    take_turn(kernel, cluster.warps[dice() % cluster.warps.size()]);
}

void run_grid(const Kernel& kernel, const Launch& launch) {
  const uint64_t blocks = uint64_t{launch.blocks[0]} * launch.blocks[1] * launch.blocks[2];
  std::list<Resident> clusters;
  uint64_t started = 0;
  for (int idle = 0; started < blocks || !clusters.empty(); ++idle) {
    const bool has_room = std::ssize(clusters) * launch.cluster_size < launch.resident_blocks;
    if (started < blocks && has_room && (clusters.size() < kUsualClusters || idle > kIdleRounds)) {
      clusters.emplace_back(kernel, launch, started);
      started += launch.cluster_size;
    }
    for (Cluster& cluster : clusters) {
      take_round(kernel, cluster);
      if (std::exchange(cluster.has_moved, false)) idle = 0;
      check(cluster.live_warps > 0 || cluster.transfers.empty(),
            "a block ended with a copy on its way to it");
    }
    clusters.remove_if([](const Cluster& cluster) { return cluster.live_warps == 0; });
    if (idle < 20 * kIdleRounds) continue;
    std::string places;
    for (const Warp& warp : clusters.front().warps) {
      for (const Warp::Path& path : warp.paths) places += place_of(kernel, warp, path);
    }
    throw Error("deadlock" + places);
  }
}

}  // namespace

void Warp::yield_by_chance() {
  block->cluster->has_moved = true;
  if (dice() % 2 == 0) outcome = Outcome::yield;
}

uint32_t Warp::ballot(const Operand& predicate) const {
  const Lanes& values = (*this)[predicate.slots[0]];
  uint64_t mask = 0;
#pragma omp simd reduction(| : mask)
  for (uint64_t lane = 0; lane < 32; ++lane) mask |= (values[lane] & 1) << lane;
  return predicate.is_negated ? ~mask : mask;
}

void run(const Kernel& kernel, const Launch& launch) {
  try {
    run_grid(kernel, launch);
  } catch (const Error& error) {
    const std::unique_ptr<char, void (*)(void*)> name(
        abi::__cxa_demangle(kernel.name.c_str(), nullptr, nullptr, nullptr), std::free);
    throw Error(message(error.what(), "\n  in ", name ? name.get() : kernel.name));
  }
}

}  // namespace heed::emulator
