// What the kernels of the hopper_wide tier share. They are built as the Hopper tier's are (hopper.cuh), for
// heads above 128, where one sum of 64 rows takes up to half of a warpgroup's registers.
#pragma once

#include "kernels/attention/softmax/hopper.cuh"
#include "kernels/attention/softmax/wide.h"

namespace heed::flash::wide {

inline constexpr int kWarps = 8;  // consumers
inline constexpr int kBlockThreads = 3 * kGroupThreads;

// clang-format off
#define HEED_WIDE_NAMES96 HEED_NAMES64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define HEED_WIDE_NAMES128 HEED_WIDE_NAMES96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define HEED_WIDE_SUMS96 HEED_SUMS16(0), HEED_SUMS16(16), HEED_SUMS16(32), HEED_SUMS16(48), HEED_SUMS16(64), HEED_SUMS16(80)

// d += a · b over 16 terms, which run down b's rows.
template <class T, int kColumns>
HEED_DEVICE void wgmma_down(WarpTile<T, 16, kColumns>& d, const Fragment& a, uint64_t b) {
#define HEED_INPUTS "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), "r"(a.quarter[3]), "l"(b)
  HEED_WGMMA(192, HEED_WIDE_NAMES96, "{%96,%97,%98,%99}, %100, 1, 1, 1, 1", HEED_WIDE_SUMS96);
  HEED_WGMMA(256, HEED_WIDE_NAMES128, "{%128,%129,%130,%131}, %132, 1, 1, 1, 1", HEED_WIDE_SUMS96, HEED_SUMS16(96), HEED_SUMS16(112));
#undef HEED_INPUTS
  if constexpr (kColumns <= 128) wgmma(d, a, b);
}

// d = a · bᵀ over 16 terms, plus d if kAdds.
template <bool kAdds, class T, int kColumns>
HEED_DEVICE void wgmma_along(WarpTile<T, 16, kColumns>& d, uint64_t a, uint64_t b) {
#define HEED_INPUTS "l"(a), "l"(b), "n"(int{kAdds})
  HEED_WGMMA(80, HEED_NAMES40, "%40, %41, %42, 1, 1, 0, 0", HEED_SUMS16(0), HEED_SUMS16(16), HEED_SUMS4(8), HEED_SUMS4(9));
#undef HEED_INPUTS
  if constexpr (kColumns != 80) wgmma<false, kAdds>(d, a, b);
}
// clang-format on

// Starts sums += weights · b.
template <class Sums, int kSteps, class Right>
HEED_DEVICE void start_weighted(Sums& sums, Fragment (&weights)[kSteps], const Right& b) {
  pin(weights), pin(sums);
  wgmma_fence();
  unrolled<kSteps>([&](int i) { wgmma_down(sums, weights[i], b.descriptor(16 * i, 0)); });
  wgmma_commit();
}

// A warpgroup's 64 rows of the tile that a task owns. A matmul of few columns takes all of shared memory's
// bandwidth if both factors come from there, so the first kHeld features are held in registers.
template <int kRows, int kWidth, int kHeld>
struct OwnRows {
  static constexpr bool kNeedsTile = kHeld < kWidth;

  const Tile<kRows, kWidth>& tile;
  int row;
  Fragment held[std::max(kHeld / 16, 1)];

  HEED_DEVICE OwnRows(const Tile<kRows, kWidth>& from, int warp) : tile(from), row(warp / 4 * kGroupRows) {
    if constexpr (kHeld > 0)
      unrolled<kHeld / 16>([&](int c) { held[c] = tile.template load<Order::down>(16 * warp, 16 * c); });
  }

  // Starts out = these rows · bᵀ.
  template <class Out, class Right>
  HEED_DEVICE void start_dots(Out& out, const Right& b) const {
    wgmma_fence();
    if constexpr (kHeld > 0) wgmma<false, false>(out, held[0], b.descriptor(0, 0));
    if constexpr (kHeld == 0) wgmma_along<false>(out, tile.descriptor(row, 0), b.descriptor(0, 0));
#pragma unroll
    for (int i = 16; i < kWidth; i += 16) {
      if (i < kHeld) wgmma<false, true>(out, held[i / 16], b.descriptor(0, i));
      if (i >= kHeld) wgmma_along<true>(out, tile.descriptor(row, i), b.descriptor(0, i));
    }
    wgmma_commit();
  }
};

// Loads the producer's tiles, each with one arrival at `done`. What lies past a key length may never have
// been written, and 0 · NaN is NaN, so zeros are copied over those rows once they have arrived.
struct Loader {
  Barrier arrived;
  uint32_t turn;

  HEED_DEVICE void init() { arrived.init(1), turn = 0; }

  template <int kRows, int kWidth>
  HEED_DEVICE void load(Barrier& done, Tile<kRows, kWidth>& tile, const TileMap& from, int b, int h, int row,
                        int live = INT32_MAX) {
    Barrier& loaded = row + kRows <= live ? done : arrived;
    loaded.expect(sizeof(tile));
    tile.fill(from, b, h, row, 0, loaded);
    if (row + kRows <= live) return;
    arrived.wait(turn++);
    const int bytes = min(row + kRows - live, kRows) * tile.kRowBytes;
    done.expect(kWidth / tile.kPanel * bytes);
#pragma unroll 1
    for (int end = tile.kPanelBytes; end <= sizeof(tile); end += tile.kPanelBytes)
      load_bytes(tile.bytes + end - bytes, zero_rows, bytes, done);
  }

  // TMA itself gives zeros past the tensor's end.
  HEED_DEVICE static int live_keys(const Problem& p, int b) {
    return p.pattern.key_lengths ? p.pattern.key_count(b) : INT32_MAX;
  }
};

// Dropout's bits for each fragment of a warp's scores. Draws come in pairs of fragments.
template <class T, int kColumns, bool kByKeys>
HEED_DEVICE void draw(uint32_t (&kept)[kColumns / 16], const Scores<T, 16, kColumns, kByKeys>& scores,
                      const WeightDropout& dropout) {
  const Scores<T, 16, (kColumns + 31) / 32 * 32, kByKeys> whole(scores.p, scores.at, scores.first_row, 0);
  whole.for_each_draw(dropout, [&](int, int c, uint32_t bits) {
    if (c < kColumns / 16) kept[c] = bits;
  });
}

// A block's two roles: one thread produces, and the last two warpgroups consume.
template <class Block, class Arguments>
__global__ void __launch_bounds__(kBlockThreads, 1)
    wide_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                const __grid_constant__ Arguments x) {
  if constexpr (kIsTarget) {
    Block& block = shared_block<Block>();
    if (threadIdx.x == 0) block.init(), block.loader.init(), publish_shared();
    if (p.dropout) block.dropout.init(p);
    __syncthreads();
    const int warp = heed::warp();
    if (warp < 4) {
      lower_registers<Block::kSpareRegisters>();
      if (threadIdx.x == 0) block.produce(p, plan, x);
    } else {
      raise_registers<(504 - Block::kSpareRegisters) / 2>();
      block.consume(p, plan, x, warp - 4);
    }
  }
}

template <class Block>
PlanStorage tasks_of(const Problem& p, int splits = 1) {
  return PlanStorage(p, {Block::kByKeys, Block::kQueries, Block::kKeys, splits});
}

template <class Block, class Arguments>
void start_tasks(const char* name, const Problem& p, PlanStorage tasks, const Arguments& x) {
  // Every section, the last one too, has two waves of tasks, so that its short ones even out its long ones.
  Plan& plan = tasks.plan;
  const int heads = plan.batch * plan.heads;
  const auto least = static_cast<int>(ceil_div(gpu_info().multiprocessors * 19 / 10, plan.tiles));
  plan.section = std::min(least, heads);
  while (heads % plan.section != 0 && heads % plan.section < least) ++plan.section;
  start(name, wide_kernel<Block, Arguments>, tasks.grid(kBlockThreads, sizeof(Block)), p, plan, x);
}

// Calls body.operator()<T, kWidth, kValueWidth>() with the call's dtype and padded head sizes.
template <class Body>
void with_widths(const Problem& p, const Body& body) {
  const auto with_type = [&]<class T>(T) {
    if (std::max(p.dim, p.value_dim) > 192) return body.template operator()<T, 256, 256>();
    if (p.value_dim > 128) return body.template operator()<T, 192, 192>();
    body.template operator()<T, 192, 128>();
  };
  if (p.q.dtype == DType::f16) return with_type(Float16{});
  with_type(BFloat16{});
}

// The result itself if its rows are aligned, and otherwise a stand-in.
inline Tensor writable(const Tensor& x) {
  return !x || has_aligned_rows(x) ? x : Tensor::empty(x.shape(), x.dtype(), x.device());
}

}  // namespace heed::flash::wide
