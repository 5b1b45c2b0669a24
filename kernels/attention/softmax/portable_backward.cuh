// Backward on tensor cores, in one pass as in FlashAttention-2. A warp owns some keys, keeps their dk and dv
// in registers, and works on transposed scores. The scores' gradient then passes through shared memory, from
// where the whole block adds its share to dq and to the gradients of the biases.
#pragma once

#include "kernels/attention/softmax/portable.cuh"
#include "kernels/attention/softmax/portable.h"
#include "kernels/sum.h"

namespace heed::flash {

// dq in fp32, in blocks of 16 × 8 that are laid out as a warp adds to them fastest.
struct QuerySums {
  float4* data;
  int64_t heads, down, across;  // B · H, and a head's blocks
  int copies;                   // with more than one, no two blocks add to the same

  HEED_DEVICE float4* block(int copy, int64_t head, int query, int feature) const {
    return data + (((copy * heads + head) * down + query / 16) * across + feature / 8) * 32;
  }

  // Not atomic_add(), whose assembly makes these kernels spill registers.
  HEED_DEVICE static void add(float4* block, const float (&four)[4]) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
    atomicAdd(block + lane(), {four[0], four[1], four[2], four[3]});
#else
    unrolled<4>(
        [&](int i) { atomicAdd(&block->x + (kArch >= 90 ? 4 * lane() + i : 32 * i + lane()), four[i]); });
#endif
  }

  // Adds a block's rows `row` and `row` + 8 to `rows`.
  HEED_DEVICE static void read(Pack (&rows)[2], const float4* block, int row) {
    unrolled<4>([&](int i) {
      const float4 loaded = block[kArch >= 90 ? 4 * row + i : 8 * i + row];
      const float four[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      unrolled<4>([&](int j) {
        const int from_lane = kArch >= 90 ? i : j, element = kArch >= 90 ? j : i;
        rows[element / 2][2 * from_lane + element % 2] += four[j];
      });
    });
  }
};

template <class T>
struct BackwardPlan {
  HeadGroups groups;  // of key heads
  int tiles;          // of keys
  int turns;          // blocks that take turns at a group's tiles
  int splits;         // blocks that take turns at a tile's queries; see splits.h
  int stages, stage_bytes;
  bool stages_bias;
  bool copies_d_bias, adds_d_bias;  // 16 bytes at a time
  const RowTerms* terms;
  QuerySums dq;
  TileLists lists;
  Matmuls<T> matmuls;
};

// What a tile of queries brings. With two stages the next arrives during all of this one, and with one during
// dq.
template <class T, class S>
struct QueryStage {
  SharedTile<T, S::kColumns, S::kWidth> q, d_out;
  RowTerms terms[S::kColumns];
  BiasTile<T, S::kColumns, S::kRows> bias;
};

template <class T, class S>
struct BackwardShared {
  static constexpr int kStep =
      std::min({S::kColumns, 1024 / S::kWarpRows, S::kMostStep});  // queries in registers at a time

  SharedTile<T, S::kRows, S::kWidth> k;
  SharedTile<T, S::kHolds ? 1 : S::kRows, S::kHolds ? 16 : S::kWidth> v;
  SharedTile<T, S::kColumns, S::kRows> d_scores;
  float4 partial_dots[S::kSharers > 1 ? S::kBlock* S::kWarpRows* kStep / 128 : 1];  // a slot for each warp
  RowSpans<S::kRows, true> spans;
};

// One tile of keys against all the queries that see it.
template <class T, class S>
struct KeyWalk {
  static constexpr int kStep = BackwardShared<T, S>::kStep;
  static constexpr int kKept = S::kWidth / S::kSharers;  // features of a warp
  using Biases = BiasTile<T, S::kColumns, S::kRows>;
  using Stage = QueryStage<T, S>;
  using Dots = WarpTile<T, S::kWarpRows, kStep>;

  const Problem& p;
  const Gradients& g;
  const BackwardPlan<T>& plan;
  BackwardShared<T, S>& shared;
  int64_t b;
  Span keys;
  int copy, split;
  unsigned own_warp = warp();
  unsigned slot = own_warp;  // of partial_dots
  int row = own_warp / S::kSharers * S::kWarpRows, feature = own_warp % S::kSharers * kKept;
  WarpTile<T, S::kWarpRows, kKept> dk, dv;
  OwnRows<T, S::kWarpRows, kKept, false> k;
  OwnRows<T, S::kWarpRows, kKept, S::kHolds> v;
  TableEnds ends;
  float factor = kIsFp32<T> ? d_out_factor(p, g, b) : 1;

  HEED_DEVICE bool has_d_bias() const { return !S::kIsLean && g.d_bias; }

  HEED_DEVICE Stage& stage(int index) const {
    return *reinterpret_cast<Stage*>(reinterpret_cast<char*>(&shared + 1) + index * plan.stage_bytes);
  }

  HEED_DEVICE TilePlace place(int h, int query) const {
    return {b, h, {query, min(query + S::kColumns, p.pattern.queries)}, keys};
  }

  HEED_DEVICE void run(int key_head) {
    shared.spans.find(p.pattern, b, keys.begin);
    const auto fill = [&](auto& tile, const Strided& x, int dim) {
      tile.template fill<S::kBlock>(x.at<T>(x.offset(b, key_head, keys.begin)), x.stride[2],
                                    shared.spans.live, dim);
    };
    if constexpr (S::kHolds) {
      fill(shared.k, p.v, p.value_dim);
      await_copies();
      v.hold(shared.k, row, feature);
      __syncthreads();
    } else {
      fill(shared.v, p.v, p.value_dim);
    }
    fill(shared.k, p.k, p.dim);
    // Whole tiles, so that an element of dq always meets the same thread, whose additions keep their order.
    Span seen = shared.spans.reach().some;
    const auto tile_start = [](int query) { return query & ~(S::kColumns - 1); };
    seen =
        seen.is_empty() ? Span{0, 0} : Span{tile_start(seen.begin), tile_start(seen.end + S::kColumns - 1)};
    const TileWalk<S> walk(seen, plan.lists, b, key_head, keys.begin / S::kRows);
    for (int h = key_head * p.group; h < (key_head + 1) * p.group; ++h) visit_head(h, seen, walk);

    await_copies();  // k's tile is about to be reused.
    dk.for_each([&](float& value, int, int) { value *= p.scale; });
    const int key = keys.begin + row;
    const auto write = [&](auto& sums, const Strided& x, int dim) {
      if (x)
        write_rows(sums, x, x.offset(b, key_head * plan.splits + split, key, feature), keys.end - key,
                   dim - feature, shared.k, row, feature);
    };
    write(dk, g.dk, p.dim);
    write(dv, g.dv, p.value_dim);
  }

  HEED_DEVICE void visit_head(int h, Span seen, const TileWalk<S>& walk) {
    // Without a mask, a tile of queries always falls to the same split.
    const int first = plan.splits - 1 - (split + walk.begin / S::kColumns) % plan.splits;
    auto tile = walk[first];
    if (first < walk.count) fetch_queries(stage(0), place(h, tile.first));
    for (int i = first + plan.splits, index = 0; i - plan.splits < walk.count;
         i += plan.splits, index ^= plan.stages - 1) {
      const auto next = walk[i];
      const TilePlace at = place(h, tile.first);
      await_copies();
      if (plan.stages == 2 && i < walk.count) fetch_queries(stage(index ^ 1), place(h, next.first));
        // A softcap's slope lies between the scores' gradient and the dot products', so the biases then get a
        // pass of their own.
#pragma unroll 1
      for (bool only_biases = has_d_bias() && p.softcap;; only_biases = false) {
#pragma unroll 1
        for (int column = 0; column < S::kColumns; column += kStep)
          add_to_keys(stage(index), at, column, tile.is_mixed, only_biases);
        __syncthreads();  // d_scores is whole, and after the last pass the stage is free.
        if (!only_biases) {
          if (plan.stages == 1 && i < walk.count) fetch_queries(stage(0), place(h, next.first));
          if (g.dq) add_to_queries(at);
        }
        if (has_d_bias() && (only_biases || !p.softcap)) add_to_biases(at);
        if (!only_biases) break;
        __syncthreads();  // d_scores is free.
      }
      tile = next;
    }
    if (!has_d_bias()) return;
    if (plan.copies_d_bias) {
      const auto zero = [](int, int) { return uint4{}; };
      copy_to_d_bias({b, h, {0, seen.begin}, keys}, zero);
      copy_to_d_bias({b, h, {seen.end, p.pattern.queries}, keys}, zero);
    }
    if (g.d_bias.table_sums) {
      ends = sum_over_warp(ends);
      if (lane() == 0) g.d_bias.add_ends(p.bias, h, ends);
      ends = {};
    }
  }

  HEED_DEVICE void fetch_queries(Stage& to, const TilePlace& at) const {
    const int first = at.queries.begin, count = at.queries.size();
    to.q.template fill<S::kBlock>(p.q.at<T>(p.q.offset(b, at.h, first)), p.q.stride[2], count, p.dim);
    to.d_out.template fill<S::kBlock>(g.d_out.at<T>(g.d_out.offset(b, at.h, first)), g.d_out.stride[2], count,
                                      p.value_dim);
    if (const int i = threadIdx.x; i < S::kColumns) {
      copy_async<sizeof(RowTerms)>(&to.terms[i], plan.terms + p.row_index(b, at.h, first) + i, i < count);
    }
    if constexpr (!S::kIsLean) to.bias.template fill<S::kBlock>(p, at, plan.stages_bias);
  }

  // Sums the sharers' dot products, each over its own features. A warp takes over the slot that it has read,
  // so that an exchange needs only one barrier.
  HEED_DEVICE void join(Dots& dots) {
    constexpr int kBlocks = S::kWarpRows / 16 * kStep / 8;
    const auto block = [&](int i) -> auto& { return dots.block[i / (kStep / 8)][i % (kStep / 8)]; };
    const auto place = [&](int i) -> auto& {
      return shared.partial_dots[(slot * kBlocks + i) * 32 + lane()];
    };
#pragma unroll
    for (int distance = 1; distance < S::kSharers; distance *= 2) {
      unrolled<kBlocks>([&](int i) { place(i) = {block(i)[0], block(i)[1], block(i)[2], block(i)[3]}; });
      asm volatile("bar.sync %0, %1;" ::"r"(1 + own_warp / S::kSharers), "n"(32 * S::kSharers) : "memory");
      slot ^= distance;
      unrolled<kBlocks>([&](int i) {
        const float4 other = place(i);
        block(i)[0] += other.x, block(i)[1] += other.y, block(i)[2] += other.z, block(i)[3] += other.w;
      });
    }
  }

  HEED_DEVICE void share(Dots& d_scores, int column) const {
    if (feature != 0) return;
    if constexpr (kIsFp32<T>) {
      d_scores.for_each([&](float value, int i, int j) {
        shared.d_scores.at[column + Dots::column(j)][row + Dots::row(i)] = value;
      });
    } else {
      unrolled<S::kWarpRows / 16>([&](int r) {
        unrolled<kStep / 16>([&](int c) {
          shared.d_scores.store_transposed(column + 16 * c, row + 16 * r, d_scores.fragment(r, c));
        });
      });
    }
  }

  // kStep queries' share of dk and dv, and their rows of d_scores.
  HEED_DEVICE void add_to_keys(const Stage& from, const TilePlace& at, int column, bool is_mixed,
                               bool only_biases) {
    Scores<T, S::kWarpRows, kStep, true> weights(p, at, row, column);
    Dots d_scores;
    const Reach reach = shared.spans.reach(row, S::kWarpRows);
    if ((reach.some & weights.columns()).is_empty()) return share(d_scores, column);

    const RowTerms* terms = &from.terms[column + weights.column(0)];
    const auto term = [&](int j) { return terms[j / 2 * 8 + j % 2]; };
    uint32_t kept[S::kWarpRows / 16][kStep / 16] = {};
    const auto apply_dropout = [&](Dots& x) {
      x.for_each([&](float& value, int i, int j) {
        value *= p.dropout.factor(kept[i / 2][j / 4], j % 4, i % 2 * 2);
      });
    };
    const auto find_d_weights = [&] {  // less delta
      v.add_dots(plan.matmuls, d_scores, shared.v, row, from.d_out, column, feature);
      join(d_scores);
      if (!S::kIsLean && p.dropout) {
        weights.for_each_draw(p.dropout, [&](int r, int c, uint32_t bits) { kept[r][c] = bits; });
        apply_dropout(d_scores);
      }
      d_scores.for_each([&](float& value, int, int j) { value = value * factor - term(j).delta; });
    };

    k.add_dots(plan.matmuls, weights, shared.k, row, from.q, column, feature);
    join(weights);
    if constexpr (S::kIsLean) {
      weights.unit *= kLog2E;
    } else {
      find_d_weights();  // now, as a softcap's slope is lost once the biases are added
      if (p.softcap) {
        apply_softcap(weights);
        if (!only_biases)
          d_scores.for_each([&](float& value, int i, int j) { value *= Softcap::slope_at(weights(i, j)); });
      }
      weights.add_biases(from.bias, plan.stages_bias);
      if (is_mixed) weights.hide_masked(weights.read_mask());
    }
    if (!reach.all.holds(weights.columns())) weights.hide(shared.spans.of);
    weights.for_each([&](float& value, int, int j) {
      value = weight_of(value, weights.unit, __fmaf_rd(term(j).lse, -kLog2E, weights.shift));
    });
    if constexpr (S::kIsLean) find_d_weights();  // beside the exponentials
    d_scores.for_each([&](float& value, int i, int j) { value *= weights(i, j); });
    if constexpr (!S::kIsLean) {
      if (p.dropout) apply_dropout(weights);
      const bool sums_ends = g.d_bias.table_sums && feature == 0 && (only_biases || !p.softcap);
      if (const int end = sums_ends ? Biases::table_end(p, at) : 0; end != 0) {
        float sums[2] = {};
        d_scores.for_each([&](float value, int i, int) { sums[i % 2] += value; });
        ends.add(end > 0, sums[0] + sums[1]);
      }
    }
    share(d_scores, column);
    if (only_biases) return;
    const auto add = [&](auto& sums, const Dots& x, const auto& rows) {
      add_weighted<kStep>(
          plan.matmuls, sums, [&](int r, int step) { return plan.matmuls.weights(x, r, step); }, rows, column,
          feature);
    };
    if (S::kIsLean || g.dv) add(dv, weights, from.d_out);
    if (S::kIsLean || g.dk) add(dk, d_scores, from.q);
  }

  // The warps divide the tile's queries and features among them.
  HEED_DEVICE void add_to_queries(const TilePlace& at) const {
    constexpr int kAcross = S::kWidth / kDqTileColumns, kDown = S::kColumns / (S::kBlock / 32 / kAcross);
    const int query = own_warp / kAcross * kDown, first = own_warp % kAcross * kDqTileColumns;
    if (first >= p.dim || query >= at.queries.size()) return;
    WarpTile<T, kDown, kDqTileColumns> dq;
    add_weighted<S::kRows>(
        plan.matmuls, dq,
        [&](int r, int step) {
          return plan.matmuls.stored_weights(shared.d_scores, query + 16 * r, Matmuls<T>::kStep * step);
        },
        shared.k, 0, first);
    float4* corner = plan.dq.block(copy, b * p.heads + at.h, at.queries.begin + query, first);
    unrolled<kDqTileColumns / 8>([&](int c) {
      if (first + 8 * c >= p.dim) return;
      unrolled<kDown / 16>(
          [&](int r) { QuerySums::add(corner + (r * plan.dq.across + c) * 32, dq.block[r][c]); });
    });
  }

  HEED_DEVICE void add_to_biases(const TilePlace& at) {
    const auto& tile = shared.d_scores.at;
    const auto d_score = [&](int query, int key) { return static_cast<float>(tile[query][key]); };
    if (plan.copies_d_bias) {
      copy_to_d_bias(at,
                     [&](int query, int key) { return reinterpret_cast<const uint4&>(tile[query][key]); });
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
    } else if (plan.adds_d_bias) {
      for_each_vector<float>(at, [&](float* to, int query, int key) {
        if constexpr (kIsFp32<T>) {
          atomicAdd(reinterpret_cast<float4*>(to), reinterpret_cast<const float4&>(tile[query][key]));
        } else {
          const auto four = reinterpret_cast<const uint2&>(tile[query][key]);
          const float2 low = unpack_pair<T>(four.x), high = unpack_pair<T>(four.y);
          atomicAdd(reinterpret_cast<float4*>(to), {low.x, low.y, high.x, high.y});
        }
      });
#endif
    } else if (g.d_bias.matrix) {
      g.d_bias.add_to_matrix(at, d_score, threadIdx.x, S::kBlock);
    }
    if (g.d_bias.line_sums) g.d_bias.add_to_line(at, d_score, threadIdx.x, S::kBlock);
    if (g.d_bias.table_sums && Biases::table_end(p, at) == 0) {
      g.d_bias.add_to_table(p.bias, p.pattern, at, d_score, ends, threadIdx.x, S::kBlock);
    }
  }

  template <class Source>
  HEED_DEVICE void copy_to_d_bias(const TilePlace& at, const Source& source) const {
    for_each_vector<T>(
        at, [&](T* to, int query, int key) { __stcs(reinterpret_cast<uint4*>(to), source(query, key)); });
  }

  // Calls body(address, query, key) for each 16 bytes of the tile in the dense bias's gradient.
  template <class Element, class Body>
  HEED_DEVICE void for_each_vector(const TilePlace& at, const Body& body) const {
    constexpr int kVector = 16 / sizeof(Element), kAcross = S::kRows / kVector, kDown = S::kBlock / kAcross;
    const Strided& x = g.d_bias.matrix;
    const int key = threadIdx.x % kAcross * kVector;
    if (key >= keys.size()) return;
    int query = threadIdx.x / kAcross;
    auto* to = x.at<Element>(x.offset(b, at.h, at.queries.begin + query) + keys.begin + key);
#pragma unroll 4
    for (; query < at.queries.size(); query += kDown, to += kDown * x.stride[2]) body(to, query, key);
  }
};

template <class T, class S>
HEED_DEVICE void walk_keys(const Problem& p, const Gradients& g, const BackwardPlan<T>& plan) {
  extern __shared__ uint4 memory[];
  const BlockPlace block(plan.groups.count, plan.turns * plan.splits);
  const int turn = block.tile / plan.splits, split = block.tile % plan.splits;
  for (unsigned member = 0; member < plan.groups.size(); ++member) {
    for (int tile = turn; tile < plan.tiles; tile += plan.turns) {
      const Span keys = {tile * S::kRows, min((tile + 1) * S::kRows, p.pattern.keys)};
      KeyWalk<T, S> walk = {p,
                            g,
                            plan,
                            *reinterpret_cast<BackwardShared<T, S>*>(memory),
                            plan.groups.item(block.group, member),
                            keys,
                            plan.dq.copies > 1 ? turn : 0,
                            split};
      walk.run(plan.groups.head(block.group, member));
    }
  }
}

// A kernel is named after its tier.
template <class T, class S>
__global__ void __launch_bounds__(S::kBlock, S::kResident)
    portable_backward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                             const __grid_constant__ BackwardPlan<T> plan) {
  if constexpr (kHasTensorCores<T>) walk_keys<T, S>(p, g, plan);
}

template <class T, class S>
__global__ void __launch_bounds__(S::kBlock, S::kResident)
    portable_fp32_backward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                                  const __grid_constant__ BackwardPlan<T> plan) {
  if constexpr (kHasTensorCores<T>) walk_keys<T, S>(p, g, plan);
}

// A thread owns a pack of two queries that are eight apart.
template <class T>
__global__ void write_dq_kernel(const __grid_constant__ Problem p, Strided dq, QuerySums sums,
                                unsigned blocks_per_head) {
  const unsigned head = blockIdx.x / blocks_per_head;
  const unsigned pair = blockIdx.x % blocks_per_head * blockDim.y + threadIdx.y;
  const int query = pair / 8 * 16 + pair % 8, feature = threadIdx.x * kPack;
  if (query >= p.pattern.queries) return;
  Pack rows[2] = {};
  for (int copy = 0; copy < sums.copies; ++copy)
    QuerySums::read(rows, sums.block(copy, head, query, feature), pair % 8);
  unrolled<2>([&](int i) {
    if (query + 8 * i >= p.pattern.queries) return;
    T* to = dq.at<T>(dq.offset(head / p.heads, head % p.heads, query + 8 * i, feature));
    unrolled<kPack>([&](int e) { rows[i][e] *= p.scale; });
    if (dq.stride[3] == 1) return store(to, rows[i], p.dim - feature);
    unrolled<kPack>([&](int e) {
      if (feature + e < p.dim) to[e * dq.stride[3]] = T(rows[i][e]);
    });
  });
}

// Returns false if the shape does not fit in shared memory.
template <class T, class S>
bool differentiate(const AttentionBackward& backward, const Problem& p, Gradients g, BackwardPlan<T> plan) {
  const bool in_order = is_deterministic(backward.call);
  const GpuInfo gpu = gpu_info();
  plan.stage_bytes = sizeof(QueryStage<T, S>) - decltype(QueryStage<T, S>::bias)::unused_bytes(p);
  const auto bytes = [&](int stages) {
    return int64_t{sizeof(BackwardShared<T, S>)} + stages * plan.stage_bytes;
  };
  if (bytes(1) > gpu.shared_memory) return false;
  constexpr int kReserved = 1024;  // by the driver, for each block
  plan.stages = S::kResident * (bytes(2) + kReserved) <= gpu.shared_memory + kReserved ? 2 : 1;
  plan.tiles = plan.turns = static_cast<int>(ceil_div(p.pattern.keys, S::kRows));
  if (in_order) {
    const int64_t to_fill = ceil_div(2 * S::kResident * gpu.multiprocessors, plan.groups.count);
    plan.turns = static_cast<int>(
        std::min<int64_t>({to_fill, kMostDqCopies, plan.tiles, ceil_div(p.pattern.keys, 64)}));
  }
  const int64_t resident = std::clamp<int64_t>(gpu.shared_memory / bytes(plan.stages), 1, S::kResident);
  // A block that takes several tiles in turn counts as one with a larger tile.
  const int keys_of_block = static_cast<int>(ceil_div(plan.tiles, plan.turns)) * S::kRows;
  plan.splits = in_order && p.bias.mask
                    ? 1
                    : query_splits(backward.call, plan.groups.count,
                                   {S::kColumns, keys_of_block, resident * gpu.multiprocessors});
  const KeyParts keys(backward, plan.splits);
  g.dk = Strided(keys.parts.dk), g.dv = Strided(keys.parts.dv);
  QuerySums& dq = plan.dq;
  dq = {nullptr, p.batch * p.heads, round_up(p.pattern.queries, kDqTileRows) / 16,
        round_up(p.dim, kDqTileColumns) / 8, in_order ? plan.turns : 1};
  const Tensor sums =
      g.dq ? Tensor::zeros({dq.copies, dq.heads, dq.down, dq.across, 128}, DType::f32, Device::cuda)
           : Tensor();
  dq.data = static_cast<float4*>(sums.raw());
  const MaskTiles mask(p, /*by_keys=*/true, S::kColumns, S::kRows);
  plan.lists = mask.lists;
  const Grid grid = {block_count(plan.groups.count * plan.turns * plan.splits), S::kBlock,
                     bytes(plan.stages)};
  if constexpr (kIsFp32<T>) {
    start("attention's gradients", portable_fp32_backward_kernel<T, S>, grid, p, g, plan);
  } else {
    start("attention's gradients", portable_backward_kernel<T, S>, grid, p, g, plan);
  }
  keys.finish();
  if (!g.dq) return true;
  const auto packs = static_cast<unsigned>(ceil_div(p.dim, kPack));
  const dim3 threads(packs, kThreads / packs);
  const unsigned per_head = block_count(ceil_div(dq.down * 8, threads.y));
  start("attention's dq", write_dq_kernel<T>, {block_count(dq.heads * per_head), threads}, p, g.dq, dq,
        per_head);
  return true;
}

template <class T, class... Shapes>
void backward_with(const AttentionBackward& given) {
  AttentionBackward backward = with_readable_inputs(given, has_aligned_rows);
  const Problem p(backward.call);
  const bool sums_afterwards = unshared_bias_bytes(given) > 0;
  if (sums_afterwards)
    backward.d_bias =
        Tensor::empty({p.batch, p.heads, p.pattern.queries, p.pattern.keys}, p.q.dtype, Device::cuda);
  const BiasGradientSums bias_sums(backward);
  const Gradients g(backward, bias_sums.target());
  const Tensor terms = find_row_terms(p, g, needs_exact_output(backward.call));

  const Strided& matrix = g.d_bias.matrix;
  const bool in_order = is_deterministic(backward.call);
  const bool has_vectors =
      matrix && matrix.has_aligned_rows() && p.pattern.keys * size_of(matrix.dtype) % 16 == 0;
  const BackwardPlan<T> plan = {
      .groups = HeadGroups(p, p.key_heads, g.d_bias, in_order),
      .stages_bias = can_stage_bias(p),
      .copies_d_bias = has_vectors && matrix.dtype == p.q.dtype && !g.d_bias.is_shared(),
      .adds_d_bias = has_vectors && g.d_bias.is_shared(),
      .terms = static_cast<const RowTerms*>(terms.raw())};
  if (!plan.copies_d_bias || p.bias.mask) bias_sums.clear_matrix();
  with_first_fit<Shapes...>(p, [&]<class S>(S) { return differentiate<T, S>(backward, p, g, plan); });
  bias_sums.finish();
  if (sums_afterwards) copy(given.d_bias, sum_to(backward.d_bias, given.d_bias.shape()));
}

}  // namespace heed::flash
