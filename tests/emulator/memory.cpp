// Loads, stores, atomics and asynchronous copies. Every access is checked for its bounds and its alignment.
#include <algorithm>
#include <atomic>
#include <mutex>

#include "core/portable.h"
#include "tests/emulator/formats.h"

namespace heed::emulator {
namespace {

struct Allocations {
  std::mutex mutex;
  std::map<uint64_t, uint64_t> begins;  // by their ends
  std::atomic<int> releases;
};

// It outlives the statics that hold memory.
Allocations& allocations() {
  static auto* const all = new Allocations;
  return *all;
}

enum class Space { generic, global, shared, local };

Space space_of(const Instruction& in) {
  for (const std::string& word : in.words) {
    if (word.starts_with("shared")) return Space::shared;
    if (word == "local") return Space::local;
    if (word == "global" || word == "param" || word == "const") return Space::global;
  }
  return Space::generic;
}

char* resolve(Warp& warp, Space space, uint64_t address, int lane, size_t bytes) {
  if (space == Space::shared || address >> 32 == kSharedWindow) return warp.shared(address, bytes, bytes);
  check(address % bytes == 0, "an access of ", bytes, " bytes is misaligned");
  if (space != Space::local && address >> 32 != kLocalWindow) return global_memory(address, bytes);
  const size_t frame = warp.local.size() / 32, offset = address & UINT32_MAX;
  check(offset + bytes <= frame, "an access lies outside local memory");
  return &warp.local[lane * frame + offset];
}

template <class T>
Step load(const Instruction& in) {
  return [to = in.operands[0].slots, from = in.operands[1], space = space_of(in),
          may_spin = in.has("acquire") || in.has("volatile") || in.has("relaxed")](Warp& warp) {
    const T* values = nullptr;
    uint64_t last = 0;
    warp.each_lane([&](int lane) {
      const uint64_t address = warp.address(from, lane);
      if (values == nullptr || address != last || space == Space::local || address >> 32 == kLocalWindow)
        values = reinterpret_cast<T*>(resolve(warp, space, last = address, lane, to.size() * sizeof(T)));
      for (size_t i = 0; i < to.size(); ++i) warp.registers[to[i]][lane] = +values[i];
    });
    if (may_spin) warp.outcome = Warp::Outcome::yield;
  };
}

template <class T>
Step store(const Instruction& in) {
  return [to = in.operands[0], from = in.operands[1].slots, space = space_of(in)](Warp& warp) {
    warp.each_lane([&](int lane) {
      char* const place = resolve(warp, space, warp.address(to, lane), lane, from.size() * sizeof(T));
      for (size_t i = 0; i < from.size(); ++i)
        std::memcpy(place + i * sizeof(T), &warp[from[i]][lane], sizeof(T));
    });
  };
}

template <class T>
Step access(const Instruction& in) {
  if (in.name() == "st") return store<T>(in);
  return in.type().is_signed() ? load<std::make_signed_t<T>>(in) : load<T>(in);
}

std::function<uint64_t(uint64_t, uint64_t)> atomic_formula(const Instruction& in) {
  const Type type = in.type();
  if (in.has("add") && type.name == "f32")
    return [](uint64_t a, uint64_t b) { return bits_of(float_of(a) + float_of(b)); };
  if (!type.is_integer()) return {};
  if (in.has("add")) return std::plus();
  if (in.has("or")) return std::bit_or();
  if (!in.has("max")) return {};
  return [type, bias = type.is_signed() ? 1UL << 63 : 0](uint64_t a, uint64_t b) {
    return extended(a, type) + bias > extended(b, type) + bias ? a : b;
  };
}

Step atomic(const Instruction& in) {
  const auto formula = atomic_formula(in);
  if (!formula) return {};
  const int first = in.name() == "atom" ? 1 : 0;
  return [=, results = first == 1 ? in.operands[0].slots : std::vector<int>(), to = in.operands[first],
          from = in.operands[first + 1].slots, space = space_of(in), bytes = in.type().bits / 8](Warp& warp) {
    warp.each_lane([&](int lane) {
      char* place = resolve(warp, space, warp.address(to, lane), lane, from.size() * bytes);
      for (size_t i = 0; i < from.size(); ++i, place += bytes) {
        uint64_t old = 0;
        std::memcpy(&old, place, bytes);
        const uint64_t value = formula(old, warp[from[i]][lane]);
        std::memcpy(place, &value, bytes);
        if (!results.empty()) warp.registers[results[i]][lane] = old;
      }
    });
    warp.yield_by_chance();
  };
}

Step convert_address(const Instruction& in) {
  const Space space = space_of(in);
  const uint64_t window = (space == Space::shared  ? kSharedWindow
                           : space == Space::local ? kLocalWindow
                                                   : 0)
                          << 32;
  return [d = in.slot(0), a = in.operands[1], shift = in.has("to") ? 0 - window : window](Warp& warp) {
    warp.set(d, [&, &x = warp[a.slot()]](int i) { return x[i] + a.offset + shift; });
  };
}

// The data lands only when it is waited for.
Step copy_async(const Instruction& in) {
  return [operands = in.operands](Warp& warp) {
    const auto bytes = static_cast<int>(warp.first(operands[2].slot()));
    warp.each_lane([&](int lane) {
      const auto present = static_cast<int>(warp[operands[3].slot()][lane]);
      const uint64_t from = warp.address(operands[1], lane);
      check(0 <= present && present <= bytes, "cp.async is to read ", present, " of ", bytes, " bytes");
      check(present == 0 || from % bytes == 0, "cp.async's source is misaligned");
      char* const to = warp.shared(warp.address(operands[0], lane), bytes, bytes);
      std::memset(to, kPoison, bytes);
      CopyGroups& groups = warp.copies[lane];
      groups.pending.push_back(
          {to, present > 0 ? global_memory(from, present) : to, bytes, present, false, groups.committed});
    });
  };
}

// The pieces of a TMA copy between shared memory at `address` and a box of a tensor of 16-bit elements.
std::vector<Copy> box_copies(Warp& warp, int lane, const Operand& tensor, uint32_t address, bool is_store) {
  TensorMap map;
  std::memcpy(&map, resolve(warp, Space::global, warp.address(tensor, lane), lane, 64), sizeof(map));
  check(std::ssize(tensor.slots) == 1 + map.rank, "the map has another rank");
  const auto corner = [&](int axis) -> int64_t {
    return static_cast<int32_t>(warp[tensor.slots[1 + axis]][lane]);
  };
  const uint32_t row_bytes = 2 * map.box[0], rows = map.box[1] * map.box[2] * map.box[3];
  warp.shared(address, rows * row_bytes, 128);
  check(corner(0) >= 0 && corner(0) % 8 == 0, "a box starts at column ", corner(0));
  std::vector<Copy> copies;
  for (uint32_t row = 0; row < rows; ++row) {
    auto start = reinterpret_cast<uint64_t>(map.base);
    bool is_inside = true;
    for (uint32_t axis = 1, rest = row; std::cmp_less(axis, map.rank); rest /= map.box[axis++]) {
      const uint64_t index = corner(static_cast<int>(axis)) + rest % map.box[axis];
      is_inside = is_inside && index < map.sizes[axis];
      start += index * map.strides[axis];
    }
    for (uint32_t byte = 0; byte < row_bytes; byte += 16) {
      const int64_t first = 2 * corner(0) + byte;
      const int present = is_inside ? std::clamp<int64_t>(2 * map.sizes[0] - first, 0, 16) : 0;
      char* const near = warp.shared(swizzled(address + row * row_bytes + byte, map.swizzle_bytes), 16, 16);
      char* const far = present > 0 ? global_memory(start + first, present) : near;
      copies.push_back(is_store ? Copy{far, near, present, present} : Copy{near, far, 16, present});
    }
  }
  return copies;
}

std::vector<Copy> bulk_copies(Warp& warp, int lane, const Instruction& in, uint32_t address, bool is_store) {
  const Operand& far = in.operands[is_store ? 0 : 1];
  if (in.has("tensor")) return box_copies(warp, lane, far, address, is_store);
  const auto bytes = static_cast<int>(warp[in.slot(2)][lane]);
  check(bytes % 16 == 0 && warp.address(far, lane) % 16 == 0, "a bulk copy is misaligned");
  char *to = warp.shared(address, bytes, 16), *from = global_memory(warp.address(far, lane), bytes);
  if (is_store) std::swap(to, from);
  return {{to, from, bytes, bytes, in.has("reduce")}};
}

// Shared memory is read only when the store is waited for.
Step bulk_store(const Instruction& in) {
  return [in](Warp& warp) {
    warp.each_lane([&](int lane) {
      CopyGroups& groups = warp.bulk_stores[lane];
      for (const Copy& copy : bulk_copies(warp, lane, in, warp.address(in.operands[1], lane), true))
        groups.pending.emplace_back(copy).group = groups.committed;
    });
  };
}

Step bulk_load(const Instruction& in) {
  return [in, multicasts = in.has("multicast::cluster")](Warp& warp) {
    warp.each_lane([&](int lane) {
      const auto send = [&](uint32_t move) {
        Transfer transfer = {bulk_copies(warp, lane, in, warp.address(in.operands[0], lane) + move, false),
                             &warp.barrier(warp.address(in.operands[in.has("tensor") ? 2 : 3], lane) + move),
                             0};
        for (const Copy& copy : transfer.copies)
          std::memset(copy.to, kPoison, copy.bytes), transfer.bytes += copy.bytes;
        warp.block->cluster->transfers.push_back(std::move(transfer));
      };
      if (!multicasts) return send(0);
      for (uint32_t rank = 0; rank < 16; ++rank) {
        if ((warp[in.operands.back().slot()][lane] >> rank & 1) != 0)
          send((rank - warp.block->rank) << kRankShift);
      }
    });
  };
}

Step store_async(const Instruction& in) {
  return [operands = in.operands, bytes = in.type().bits / 8](Warp& warp) {
    warp.each_lane([&](int lane) {
      const auto value = std::make_shared<uint64_t>(warp[operands[1].slot()][lane]);
      const Copy copy = {warp.shared(warp.address(operands[0], lane), bytes, bytes),
                         reinterpret_cast<char*>(value.get()), bytes, bytes};
      warp.block->cluster->transfers.push_back(
          {{copy}, &warp.barrier(warp.address(operands[2], lane)), bytes, value});
    });
  };
}

Step copy_group(const Instruction& in) {
  return [groups = in.has("bulk") ? &Warp::bulk_stores : &Warp::copies, commits = !in.has("wait_group"),
          waits = !in.has("commit_group"), operands = in.operands](Warp& warp) {
    warp.each_lane([&](int lane) {
      CopyGroups& own = (warp.*groups)[lane];
      if (commits) ++own.committed;
      if (waits) own.finish_all_but(operands.empty() ? 0 : static_cast<int>(warp.first(operands[0].slot())));
    });
  };
}

}  // namespace

char* allocate(size_t bytes) {
  // The gap keeps an access past one block from landing in the next.
  auto* const block = static_cast<char*>(std::aligned_alloc(256, round_up(bytes, 256) + 256));
  if (block == nullptr) return nullptr;
  std::memset(block, kPoison, std::min<size_t>(bytes, 16 << 20));
  const std::scoped_lock lock(allocations().mutex);
  allocations().begins[reinterpret_cast<uint64_t>(block) + bytes] = reinterpret_cast<uint64_t>(block);
  return block;
}

void release(void* block) {
  if (block == nullptr) return;
  const std::scoped_lock lock(allocations().mutex);
  allocations().begins.erase(allocations().begins.lower_bound(reinterpret_cast<uint64_t>(block)));
  ++allocations().releases;
  std::free(block);
}

char* global_memory(uint64_t address, size_t bytes) {
  // Only the thread that runs a kernel comes here.
  static uint64_t begin = 0, end = 0;
  static int releases = 0;
  static Allocations& all = allocations();
  if (address < begin || address >= end || address + bytes > end || releases != all.releases) {
    const std::scoped_lock lock(all.mutex);
    const auto found = all.begins.upper_bound(address);
    check(found != all.begins.end() && found->second <= address && address + bytes <= found->first,
          "an access of ", bytes, " bytes at ", reinterpret_cast<void*>(address),
          " lies outside every allocation");
    begin = found->second, end = found->first, releases = all.releases;
  }
  return reinterpret_cast<char*>(address);
}

char* Warp::shared(uint32_t address, size_t bytes, size_t alignment) const {
  // A block's own addresses leave its rank out.
  std::vector<Block>& blocks = block->cluster->blocks;
  const size_t rank = (block->rank + (address >> kRankShift)) % 256;
  const size_t offset = address % (1 << kRankShift) - kSharedBase;
  check(rank < blocks.size() && offset + bytes <= block->shared.size(), "an access of ", bytes, " bytes at ",
        static_cast<int32_t>(offset), " lies outside the ", block->shared.size(), " of shared memory");
  check(blocks[rank].live_warps > 0, "the other block has ended");
  check((address & (alignment - 1)) == 0, "an access of shared memory is misaligned");
  return blocks[rank].shared.data() + offset;
}

void Copy::finish() const {
  if (adds_floats) {
    for (int i = 0; i < bytes / 4; ++i)
      reinterpret_cast<float*>(to)[i] += reinterpret_cast<const float*>(from)[i];
    return;
  }
  std::memcpy(to, from, present);
  std::memset(to + present, 0, bytes - present);
}

void CopyGroups::finish_all_but(int groups) {
  const auto end =
      std::ranges::find_if(pending, [&](const Copy& copy) { return copy.group >= committed - groups; });
  std::for_each(pending.begin(), end, std::mem_fn(&Copy::finish));
  pending.erase(pending.begin(), end);
}

Step decode_memory(Instruction& in) {
  const std::string& op = in.name();
  if (op == "cvta") return convert_address(in);
  if (op == "atom" || op == "red") return atomic(in);
  if (op == "st" && in.has("async")) return store_async(in);
  if (op == "ld" || op == "st") {
    const int bits = in.type().bits;
    in.reads_floats = op == "st" && in.type().name == "f32";
    return (bits == 8    ? access<uint8_t>
            : bits == 16 ? access<uint16_t>
            : bits == 32 ? access<uint32_t>
                         : access<uint64_t>)(in);
  }
  if (op == "mapa") {
    return [d = in.slot(0), a = in.slot(1), b = in.slot(2)](Warp& warp) {
      warp.set(d, [&](int i) {
        return warp[a][i] % (1 << kRankShift) + ((warp[b][i] - warp.block->rank) << kRankShift);
      });
    };
  }
  if (op != "cp") return {};
  if (in.has("commit_group") || in.has("wait_group") || in.has("wait_all")) return copy_group(in);
  return !in.has("bulk") ? copy_async(in) : in.has("bulk_group") ? bulk_store(in) : bulk_load(in);
}

}  // namespace heed::emulator
