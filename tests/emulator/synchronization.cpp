// The instructions by which lanes, warps and blocks meet.
#include <algorithm>

#include "tests/emulator/machine.h"

namespace heed::emulator {
namespace {

Step shuffle(Instruction& in) {
  in.members = in.slot(4);
  return [to = in.operands[0].slots, a = in.slot(1), b = in.slot(2), c = in.slot(3), members = in.members,
          mode = in.words[2][0]](Warp& warp) {
    const int segment = warp.first(c) >> 8 & 31, clamp = warp.first(c) & 31;
    const Lanes values = warp[a], others = warp[b];
    const uint32_t mask = warp.first(members);
    warp.each_lane([&](int lane) {
      const int other = others[lane] & 31, limit = (lane & segment) | (clamp & ~segment);
      const int source = mode == 'u'   ? lane - other
                         : mode == 'd' ? lane + other
                         : mode == 'b' ? lane ^ other
                                       : (lane & segment) | (other & ~segment);
      const bool is_inside = mode == 'u' ? source >= limit : source <= limit;
      const bool is_there = !is_inside || ((mask & warp.active) >> source & 1) != 0;
      warp.registers[to[0]][lane] = is_there ? values[is_inside ? source : lane] : ~0UL;
      if (to.size() > 1) warp.registers[to[1]][lane] = is_inside ? 1 : 0;
    });
  };
}

Step vote(Instruction& in) {
  in.members = in.slot(2);
  if (in.has("uni")) return {};
  return [d = in.slot(0), a = in.operands[1], members = in.members, all = in.has("all"),
          any = in.has("any")](Warp& warp) {
    const uint32_t ayes = warp.ballot(a) & warp.active;
    warp.set(d, [&](int i) -> uint64_t {
      const uint32_t voters = warp[members][i] & warp.active;
      return all ? (voters & ~ayes) == 0 : any ? (voters & ayes) != 0 : voters & ayes;
    });
  };
}

void arrive(Warp& warp, NamedBarrier& barrier, int live_warps) {
  warp.awaited_generation = barrier.generation;
  barrier.arrived += 32;
  barrier.release_if_full(live_warps);
  warp.block->cluster->has_moved = true;
}

bool has_passed(Warp& warp, const NamedBarrier& barrier) {
  if (barrier.generation == warp.awaited_generation) {
    warp.outcome = Warp::Outcome::retry;
    return false;
  }
  warp.awaited_generation = -1;
  warp.yield_by_chance();
  return true;
}

Step block_barrier(const Instruction& in) {
  const bool reduces = in.has("red"), waits = !in.has("arrive");
  if (reduces && !in.has("or")) return {};
  const size_t first = reduces ? 1 : 0;
  return [=, operands = in.operands](Warp& warp) {
    NamedBarrier& barrier = warp.block->barriers.at(warp.first(operands[first].slot()) & UINT32_MAX);
    if (warp.awaited_generation < 0) {
      const int expected = operands.size() > 1 + 2 * first ? warp.first(operands[first + 1].slot()) : 0;
      check(barrier.arrived == 0 || barrier.expected == expected, "warps disagree on a barrier's count");
      barrier.expected = expected;
      if (reduces) barrier.votes += std::popcount(warp.ballot(operands.back()) & warp.active);
      arrive(warp, barrier, warp.block->live_warps);
    }
    if (!waits) {
      warp.awaited_generation = -1;
      warp.yield_by_chance();
    } else if (has_passed(warp, barrier) && reduces) {
      warp.set(operands[0].slot(), [&](int) { return barrier.last_votes > 0; });
    }
  };
}

Step cluster_barrier(Instruction& in) {
  if (in.has("wait")) return [](Warp& warp) { has_passed(warp, warp.block->cluster->barrier); };
  return [](Warp& warp) {
    if (warp.active != warp.live) {
      warp.outcome = Warp::Outcome::retry;
      return;
    }
    arrive(warp, warp.block->cluster->barrier, warp.block->cluster->live_warps);
  };
}

Step memory_barrier(const Instruction& in) {
  const bool inits = in.has("init"), waits = in.has("try_wait") && in.has("parity"),
             expects = in.has("expect_tx");
  if (!inits && !waits && !in.has("arrive")) return {};
  return [=, operands = in.operands](Warp& warp) {
    warp.each_lane([&](int lane) {
      MemoryBarrier& barrier = warp.barrier(warp.address(operands[inits ? 0 : 1], lane));
      const int number = inits || operands.size() > 2 ? warp[operands.back().slot()][lane] : 1;
      if (inits) {
        barrier = {0, static_cast<int16_t>(number), static_cast<uint16_t>(number), 0};
        return;
      }
      check(barrier.pending >= 0, "the barrier was never initialised");
      if (!waits) return expects ? barrier.update(1, number) : barrier.update(number, 0);
      const bool is_done = barrier.phase != (number & 1);
      warp.registers[operands[0].slot()][lane] = is_done ? 1 : 0;
      if (!is_done) warp.outcome = Warp::Outcome::yield;
    });
    if (!waits && !inits) warp.yield_by_chance();
  };
}

void finish_lanes(Warp& warp) {
  warp.each_lane([&](int lane) {
    check(warp.bulk_stores[lane].pending.empty(),
          "a thread ends before its bulk store has read shared memory");
  });
  Block& block = *warp.block;
  block.cluster->has_moved = true;
  warp.live &= ~warp.active;
  if (warp.live != 0) return;
  block.barriers[0].release_if_full(--block.live_warps);
  block.cluster->barrier.release_if_full(--block.cluster->live_warps);
}

}  // namespace

void NamedBarrier::release_if_full(int live_warps) {
  if (arrived == 0 || arrived < (expected > 0 ? expected : 32 * live_warps)) return;
  arrived = 0, ++generation;
  last_votes = std::exchange(votes, 0);
}

void MemoryBarrier::update(int arrivals, int more_bytes) {
  check(arrivals <= pending, "a barrier gets more arrivals than its phase expects");
  bytes += more_bytes, pending -= arrivals;
  if (pending == 0 && bytes == 0) pending = expected, phase ^= 1;
}

Step decode_synchronization(Instruction& in) {
  const std::string& op = in.name();
  if (op == "ret" || op == "exit") return finish_lanes;
  if (op == "shfl") return shuffle(in);
  if (op == "vote") return vote(in);
  if (op == "mbarrier") return memory_barrier(in);
  if (op == "barrier" && in.has("cluster")) return cluster_barrier(in);
  if (op == "bar" && !in.has("warp")) return block_barrier(in);
  if (op == "bar") in.members = in.slot(0);
  // One warp runs at a time, so memory is always in order.
  const std::array without_effect = {"bar", "createpolicy", "fence", "membar", "prefetch", "setmaxnreg"};
  return std::ranges::count(without_effect, op) > 0 ? [](Warp&) {} : Step();
}

}  // namespace heed::emulator
