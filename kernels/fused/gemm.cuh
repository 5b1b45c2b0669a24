// A persistent GEMM for sm_90a, whose results pass through shared memory to an epilogue. A block computes a
// tile of 128 × 256. The two blocks of a cluster lie one above the other, and each multicasts half of their
// right operand to both. Clusters take their tiles from a counter, so that none waits for one whose
// multiprocessors are held by another kernel, such as NCCL's.
//
// Warps    0-7    two epilogue warpgroups, which work on the previous tile's results
//          8-15   two consumer warpgroups, which each multiply 64 × 256 results by wgmma
//          16-19  the producer, of which one thread issues the TMA loads, and in the first block takes the
//          tiles
// Barriers `ring`, for each stage: full when TMA has brought both operands, and empty when the consumer warps
//          of both blocks have read them.
//          `handover`, for each consumer warpgroup: full when it has stored its results, and empty when its
//          epilogue warpgroup is done with them.
//          `dealt`, for each of the last few tiles: full when its number has arrived in `tiles`.
// Shared   Three stages of 48 KiB, each 128 bytes deep, and 2 × 32 KiB of results in bf16.
//
// Over many terms the epilogue is brief, and the matmul's own power sets the pace. A *deep* block therefore
// has no epilogue warps, which leaves registers for wgmma's widest form: warps 0-7 consume and 8-11 produce.
// Its consumers take turns at the epilogue, on one tile of results, which leaves room for a fourth stage.
// They can share `handover[0]` because a tile has more steps than the ring has stages, so neither gets a
// whole tile ahead.
#pragma once

#include "kernels/fused/shapes.h"
#include "kernels/gpu/hopper.cuh"

namespace heed::fused {

using namespace hopper;

static_assert(kTileRows == 2 * kGroupRows);

// Results rounded to bf16, as a separate matmul would store them.
using Results = Tile<kGroupRows, kTileColumns>;

// In bf16 the terms run along the right operand's stored rows, or down them. fp8 names the left operand's
// format.
enum class Terms { along, down, e4m3, e5m2 };

// The corner of a warpgroup's results.
struct Corner {
  int row, column;
};

// So much of an operand stays in L2 while results stream through it.
inline constexpr int64_t kCachedBytes = 9 << 20;
// Where less than this many tiles' rows would stay, a square wave of clusters reads the least.
inline constexpr int64_t kLeastBand = 8;

// TMA only moves bytes, so two 8-bit terms may pass for one of 16 bits.
inline Tensor in_pairs(const Tensor& x) {
  if (x.dtype() != DType::u8) return x;
  return Tensor::borrow(x.raw(), {x.size(0), x.size(1) / 2}, {x.size(1) / 2, 1}, DType::bf16, x.device());
}

inline bool is_tileable(const Tensor& x) {
  return x.rank() == 2 && (x.dtype() == DType::bf16 || x.dtype() == DType::u8) && x.is_contiguous() &&
         x.size(1) >= kPack && Strided(x).has_aligned_rows() && x.size(0) < 1 << 28;
}

struct Operands {
  TileMap left, right;
  int steps;
  int down, across;  // clusters' tiles
  int band;          // tiles down that are finished together, so that their operands stay in L2
  int width, second_half;

  // Both are [rows, terms] matrices, of bf16 or of bytes. With `paired`, a tile takes half of its columns
  // from the first half of `b`, and the rest from the same place in the second.
  Operands(const Tensor& a, const Tensor& b, bool paired = false)
      : left(in_pairs(a), kTileRows, kPanel),
        right(b.is_contiguous() ? TileMap(in_pairs(b), kTileColumns / 2, kPanel)
                                : TileMap(b.transpose(0, 1), kPanel, kPanel)),
        steps(static_cast<int>(ceil_div(in_pairs(a).size(1), kPanel))),
        down(static_cast<int>(ceil_div(a.size(0), 2 * kTileRows))),
        across(static_cast<int>(ceil_div(b.size(0), kTileColumns))),
        band(b.bytes() <= kCachedBytes
                 ? 1
                 : static_cast<int>(std::min<int64_t>(
                       std::max(kCachedBytes / ceil_div(a.bytes(), down), kLeastBand), down))),
        width(paired ? kTileColumns / 2 : kTileColumns),
        second_half(static_cast<int>(paired ? b.size(0) / 2 : kTileColumns / 2)) {}

  // Whether this GPU runs the kernel on such operands, and they keep it busy.
  static bool suit(const Tensor& a, const Tensor& b) {
    return runs_hopper() && is_tileable(a) && (is_tileable(b) || is_tileable(b.transpose(0, 1))) &&
           keeps_busy(gpu_info(), a.size(0), b.size(0));
  }

  HEED_HOST_DEVICE int tiles() const { return down * across; }

  HEED_DEVICE Corner corner(int tile) const {
    const int top = tile / (band * across) * band, within = tile - top * across,
              height = min(band, down - top);
    return {(2 * (top + within % height) + pair_rank()) * kTileRows, within / height * width};
  }
};

using Sums = WarpTile<BFloat16, 16, kTileColumns>;

// clang-format off
#define HEED_SUMS64(i) HEED_SUMS16(i), HEED_SUMS16((i + 16)), HEED_SUMS16((i + 32)), HEED_SUMS16((i + 48))
#define HEED_HALF_WGMMA(kind, transposes)                                                                \
  asm volatile("{.reg .pred adds;\nsetp.ne.b32 adds, %66, 0;\nwgmma.mma_async.sync.aligned.m64n128" kind \
               " {" HEED_NAMES64 "}, %64, %65, adds, 1, 1" transposes ";}"                               \
               : HEED_SUMS64((64 * half)) : "l"(a), "l"(b), "r"(int{adds}))

// d = a · bᵀ, plus d if `adds`, over 16 terms in bf16.
HEED_DEVICE void whole_wgmma(Sums& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile("{.reg .pred adds;\nsetp.ne.b32 adds, %130, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" HEED_NAMES64
               ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85"
               ",%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106"
               ",%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124"
               ",%125,%126,%127}, %128, %129, adds, 1, 1, 0, 0;}"
               : HEED_SUMS64(0), HEED_SUMS64(64) : "l"(a), "l"(b), "r"(int{adds}));
}
// clang-format on

// Likewise for half of d's columns, over 32 bytes of terms. The whole would need more registers than a thread
// starts with beside the epilogue warps.
template <Terms kTerms>
HEED_DEVICE void half_wgmma(Sums& d, int half, uint64_t a, uint64_t b, bool adds) {
  if constexpr (kTerms == Terms::along) HEED_HALF_WGMMA("k16.f32.bf16.bf16", ", 0, 0");
  if constexpr (kTerms == Terms::down) HEED_HALF_WGMMA("k16.f32.bf16.bf16", ", 0, 1");
  if constexpr (kTerms == Terms::e4m3) HEED_HALF_WGMMA("k32.f32.e4m3.e4m3", "");
  if constexpr (kTerms == Terms::e5m2) HEED_HALF_WGMMA("k32.f32.e5m2.e4m3", "");
}

// Loads a box to the same place in both blocks of the cluster.
HEED_DEVICE void load_for_pair(uint32_t to, const TileMap& from, int row, int column, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3, %4, %4}], [%5], %6;" ::"r"(to),
      "l"(&from.map), "r"(column), "r"(row), "r"(0), "r"(shared_address(&done)), "h"(uint16_t{3})
      : "memory");
}

// Writes a number to `place` in that block of the cluster, and completes a phase of its barrier there.
HEED_DEVICE void send_to_block(int rank, int& place, int value, Barrier& done) {
  asm volatile(
      "{.reg .b32 place, done;\n"
      "mapa.shared::cluster.u32 place, %0, %2;\n"
      "mapa.shared::cluster.u32 done, %1, %2;\n"
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [done], 4;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [place], %3, [done];}" ::"r"(
          shared_address(&place)),
      "r"(shared_address(&done)), "r"(rank), "r"(value)
      : "memory");
}

HEED_DEVICE void read_results(Pack& values, uint32_t address) {
  uint32_t pairs[4];
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address));
  unrolled<4>([&](int i) { reinterpret_cast<float2*>(values)[i] = unpack_pair<BFloat16>(pairs[i]); });
}

HEED_DEVICE void overwrite_results(uint32_t address, const Pack& values) {
  const uint4 x = pack_pairs<BFloat16>(values);
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(x.x), "r"(x.y), "r"(x.z),
               "r"(x.w));
}

HEED_DEVICE void write_pack(BFloat16* to, const Pack& values) {
  __stcs(reinterpret_cast<uint4*>(to), pack_pairs<BFloat16>(values));
}

template <Terms kTerms, bool kIsDeep>
struct GemmBlock {
  static_assert(!kIsDeep || kTerms == Terms::along);
  static constexpr int kStages = kIsDeep ? 4 : 3, kBlockThreads = (kIsDeep ? 3 : 5) * kGroupThreads;
  static constexpr bool kIsDown = kTerms == Terms::down;
  using Left = Tile<kTileRows, kPanel>;
  using Right = std::conditional_t<kIsDown, Tile<kPanel, kTileColumns>, Tile<kTileColumns, kPanel>>;

  Left left[kStages];
  Right right[kStages];
  Results results[kIsDeep ? 1 : 2];
  Ring<kStages> ring;
  Ring<1> handover[2];
  // The producer is at most kStages tiles ahead of the consumers, and they two ahead of the epilogue, so a
  // number has been read by the time that its place is used again.
  static constexpr int kDealt = 8;
  Barrier dealt[kDealt];
  int tiles[kDealt];

  // Calls body(tile, how many came before it).
  template <class Body>
  HEED_DEVICE void for_each_tile(const Operands& in, const Body& body) {
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      dealt[count % kDealt].wait(count / kDealt);
      const int tile = tiles[count % kDealt];
      if (tile >= in.tiles()) return;
      body(tile, count);
    }
  }

  HEED_DEVICE void deal(int tile, uint32_t count) {
    for (int rank = 0; rank < 2; ++rank)
      send_to_block(rank, tiles[count % kDealt], tile, dealt[count % kDealt]);
  }

  // The epilogue's run(warp, each) gets its warp's number in a warpgroup. each(body) calls body(results,
  // corner) for every tile.
  template <class Epilogue>
  HEED_DEVICE void run(const Operands& in, const Epilogue& epilogue, int* counter) {
    if (threadIdx.x == 0) {
      ring.init(16);  // the consumer warps of both blocks
      for (Ring<1>& one : handover) one.full[0].init(4), one.empty[0].init(4);
      for (Barrier& one : dealt) one.init(1);
      publish_shared();
    }
    sync_pair();
    const int warp = heed::warp(), group = warp / 4 % 2;
    const auto corner = [&](int tile) {
      const Corner at = in.corner(tile);
      return Corner{at.row + group * kGroupRows, at.column};
    };
    if (warp < 8) {
      if constexpr (kIsDeep) {
        raise_registers<232>();
        epilogue.run(warp % 4, [&](const auto& body) {
          consume(in, group, [&](Sums& sums, int tile, uint32_t count) {
            const uint32_t turn = 2 * count + group;
            store_results(results[0], handover[0], turn, sums, warp % 4);
            handover[0].wait(turn);
            body(results[0], corner(tile));
            handover[0].release(turn);
            sums = {};  // so that the epilogue may have their registers
          });
        });
      } else {
        lower_registers<64>();
        epilogue.run(warp % 4, [&](const auto& body) {
          for_each_tile(in, [&](int tile, uint32_t turn) {
            const Corner at = corner(tile);
            handover[group].wait(turn);
            body(results[group], at);
            handover[group].release(turn);
          });
        });
      }
    } else if (!kIsDeep && warp < 16) {
      raise_registers<160>();
      consume(in, group, [&](const Sums& sums, int, uint32_t count) {
        store_results(results[group], handover[group], count, sums, warp % 4);
      });
    } else {
      lower_registers<32>();
      if (threadIdx.x == kBlockThreads - kGroupThreads) produce(in, counter);
    }
  }

  HEED_DEVICE void produce(const Operands& in, int* counter) {
    const bool deals = pair_rank() == 0;
    if (deals) deal(atomicAdd(counter, 1), 0);
    // The next tile is taken just early enough to hide the trip to memory. Any sooner, and the first clusters
    // of a small matmul would leave none to the others.
    const int last_call = max(in.steps - 2, 0) * kPanel;
    uint32_t turn = 0;
    for_each_tile(in, [&](int tile, uint32_t count) {
      int next = 0;
      const Corner at = in.corner(tile);
      const int column = at.column + pair_rank() * in.second_half;
#pragma unroll 1
      for (int term = 0; term < in.steps * kPanel; term += kPanel, ++turn) {
        Barrier& done = ring.acquire(turn);
        if (deals && term == last_call) next = atomicAdd(counter, 1);
        done.expect(sizeof(Left) + sizeof(Right));
        left[turn % kStages].fill(in.left, 0, 0, at.row, term, done);
        const uint32_t half = shared_address(&right[turn % kStages]) + pair_rank() * (sizeof(Right) / 2);
        if constexpr (kIsDown) {
          load_for_pair(half, in.right, term, column, done);
          load_for_pair(half + Right::kPanelBytes, in.right, term, column + kPanel, done);
        } else {
          load_for_pair(half, in.right, column, term, done);
        }
      }
      if (deals) deal(next, count + 1);
    });
    // This block's barriers must last until the other has released every stage.
    for (int i = 0; i < kStages; ++i) ring.acquire(turn++);
  }

  // Calls finish(sums, tile, how many came before it) for each tile.
  template <class Finish>
  HEED_DEVICE void consume(const Operands& in, int group, const Finish& finish) {
    Sums sums;
    uint32_t turn = 0;
    const auto release_last = [&] {
      ring.release(turn - 1);
      ring.empty[(turn - 1) % kStages].arrive_in_other_block();
    };
    for_each_tile(in, [&](int tile, uint32_t count) {
#pragma unroll 1
      for (int step = 0; step < in.steps; ++step, ++turn) {
        const Left& a = left[turn % kStages];
        const Right& b = right[turn % kStages];
        ring.wait(turn);
        wgmma_fence();
        unrolled<kPanel / 16>([&](int i) {
          const int term = 16 * i;
          const uint64_t rows = a.descriptor(group * kGroupRows, term);
          if constexpr (kIsDeep) return whole_wgmma(sums, rows, b.descriptor(0, term), i > 0 || step > 0);
          unrolled<2>([&](int half) {
            const int column = half * kTileColumns / 2;
            half_wgmma<kTerms>(sums, half, rows,
                               kIsDown ? b.descriptor(term, column) : b.descriptor(column, term),
                               i > 0 || step > 0);
          });
        });
        wgmma_commit();
        wait_for_matmuls<1>();
        if (step > 0) release_last();
      }
      wait_for_matmuls<0>(sums);
      release_last();
      finish(sums, tile, count);
    });
  }

  HEED_DEVICE static void store_results(Results& to, Ring<1>& ring, uint32_t turn, const Sums& sums,
                                        int warp) {
    Barrier& stored = ring.acquire(turn);
    uint32_t first = to.address(16 * warp + lane() % 16, lane() / 16 * 8);
    asm volatile("" : "+r"(first));  // so that no address is kept through the matmuls
    unrolled<kTileColumns / 16>(
        [&](int c) { stmatrix((first ^ c % 4 * 32) + c / 4 * Results::kPanelBytes, sums.fragment(0, c)); });
    stored.arrive_as_warp();
  }
};

template <class Block, class Epilogue>
__global__ void __launch_bounds__(Block::kBlockThreads, 1)
    gemm(const __grid_constant__ Operands operands, const __grid_constant__ Epilogue epilogue, int* counter) {
  extern __shared__ __align__(1024) char memory[];
  if constexpr (kIsTarget) reinterpret_cast<Block*>(memory)->run(operands, epilogue, counter);
}

template <Terms kTerms, bool kIsDeep = false, class Epilogue>
void start_gemm(const Operands& operands, const Epilogue& epilogue) {
  using Block = GemmBlock<kTerms, kIsDeep>;
  const unsigned blocks = 2 * std::min(operands.tiles(), gpu_info().multiprocessors / 2);
  const Tensor counter = Tensor::zeros({1}, DType::i32, Device::cuda);
  start_clusters("a fused matmul", gemm<Block, Epilogue>, {blocks, Block::kBlockThreads, sizeof(Block)}, 2,
                 operands, epilogue, counter.data<int>());
}

}  // namespace heed::fused
