// Backward on Hopper with an ordered dq reduction, for heads up to 64 without a bias, where the softmax takes
// as long as the matmuls. It follows FlashAttention-3 (Shah et al., 2024), and like its deterministic mode
// guards each tile of dq with a semaphore. A task owns 128 keys. Its parts of dq are summed in L2: a tile's
// first part is stored, the next ones are added, and the last one takes the sum and writes dq, so no other
// kernel has to clear or convert the sums.
//
// Warps      0      producer: one thread posts the tasks, and loads all tiles by TMA
//            1, 2   acquire and release the semaphores; each waits for L2 at every tile, so has its own warp
//            4-7    turn d_scores into the task's part of dq
//            8-15   two consumer warpgroups, which keep k, v, dk and dv of 64 keys each in registers, and
//                   never wait for each other
// Barriers   queue, key_ring (k and its spans), value_ring, ring (q, d_out and row terms) and score_ring
//            (d_scores, for the dq warps) have a full and an empty mbarrier for each stage. `role` goes
//            round: warp 1 signals role_given, the dq warps part_stored, and warp 2 role_done.
// Shared     two stages of k and one of v; three of q, d_out and row terms; two of d_scores.
#include "kernels/attention/softmax/hopper.cuh"

namespace heed::flash {
namespace ordered_dq {

inline constexpr int kWidth = 64;
inline constexpr int kQueries = 128;  // in a tile
inline constexpr int kStep = 64;      // queries in registers at a time
inline constexpr int kKeyWarps = 8, kQueryWarps = 4;
inline constexpr int kTileFours = kQueries * kWidth / 4;  // float4s in a tile of dq
inline constexpr int kBlockThreads = 4 * kGroupThreads;

// The tiles of keys that add a part to a tile of dq.
struct alignas(8) KeyTiles {
  static constexpr int kScattered = -1;  // as `first`: they are not consecutive, so they have no fixed order

  int first, count;
};

// How far the sum of a tile of dq has come.
struct alignas(16) Semaphore {
  int parts;    // that are in the sum
  int tickets;  // places in the order that tasks have taken
  KeyTiles key_tiles;
};

// A task's place in that order.
struct Role {
  bool is_first, is_last;
};

using Terms = TileTerms<kQueries>;

// For each head and tile of queries.
struct Scratch {
  Terms* terms;
  Semaphore* semaphores;
  float4* sums;  // as the warps hold them
  int tiles;     // of a head

  HEED_DEVICE int index(const Problem& p, int b, int h, int tile) const {
    return (b * p.heads + h) * tiles + tile;
  }
};

struct OrderedTensors {
  TileMap q, k, v, d_out;
  Scratch scratch;
};

template <class T, bool kDrops>
struct OrderedBackward {
  static constexpr int kStages = 3;
  using QueryTile = Tile<kQueries, kWidth>;
  using KeyTile = Tile<kKeys, kWidth>;
  using Sums = WarpTile<T, 16, kWidth>;

  KeyTile k[2], v;
  QueryTile q[kStages], d_out[kStages];
  Tile<kQueries, kKeys> d_scores[2];
  Terms terms[kStages];
  Span spans[2][kKeys];
  Role role;
  Barrier role_given, part_stored, role_done;
  SharedDropout dropout;
  Ring<2> score_ring;
  Ring<2, true> key_ring;
  Ring<1> value_ring;
  Ring<kStages, true> ring;
  KeyLoader key_loader;
  TaskQueue queue;

  HEED_DEVICE void run(const Problem& p, const Gradients& g, const Plan& plan, const OrderedTensors& x) {
    if (threadIdx.x == 0) {
      key_ring.init(kKeyWarps + kQueryWarps);
      value_ring.init(kKeyWarps);
      ring.init(kKeyWarps);
      score_ring.init(kQueryWarps, kKeyWarps);
      role_given.init(1), part_stored.init(kQueryWarps), role_done.init(1);
      key_loader.init();
      queue.init(kKeyWarps + kQueryWarps + 2);
      publish_shared();
    }
    if (kDrops) dropout.init(p);
    __syncthreads();
    const int warp = heed::warp();
    if (warp < 4) {
      lower_registers<24>();
      if (threadIdx.x == 0) produce(p, plan, x);
      if (warp == 1) acquire_semaphores(p, plan, x.scratch);
      if (warp == 2) release_semaphores(p, x.scratch);
    } else if (warp < 8) {
      lower_registers<72>();
      sum_dq(p, g, x.scratch, warp - 4);
    } else {
      raise_registers<208>();
      sum_dk_dv(p, g, plan, warp - 8);
    }
  }

  // Calls body(h, tile). From the last queries back, so that a causal head's tasks keep in step.
  template <class Body>
  HEED_DEVICE static void walk(const Problem& p, const Task& task, const Body& body) {
#pragma unroll 1
    for (int tile = task.tiles.end - 1; tile >= task.tiles.begin; --tile) {
#pragma unroll 1
      for (int h = task.h * p.group; h < (task.h + 1) * p.group; ++h) body(h, tile);
    }
  }

  HEED_DEVICE void produce(const Problem& p, const Plan& plan, const OrderedTensors& x) {
    uint32_t key_turn = 0, turn = 0;
    queue.post_each(plan, [&](const Task& task) {
      Barrier& keys = key_ring.acquire(key_turn);
      key_loader.load(p.pattern, task.b, task.h, task.first_row, keys, sizeof(spans[0]), k[key_turn % 2],
                      x.k);
      load_bytes(spans[key_turn % 2], plan.spans_of(task), sizeof(spans[0]), keys);
      key_loader.load(p.pattern, task.b, task.h, task.first_row, value_ring.acquire(key_turn++), 0, v, x.v);
      walk(p, task, [&](int h, int tile) {
        const int stage = turn % kStages;
        Barrier& queries = ring.acquire(turn++);
        queries.expect(2 * sizeof(QueryTile) + sizeof(Terms));
        q[stage].fill(x.q, task.b, h, tile * kQueries, 0, queries);
        d_out[stage].fill(x.d_out, task.b, h, tile * kQueries, 0, queries);
        load_bytes(&terms[stage], x.scratch.terms + x.scratch.index(p, task.b, h, tile), sizeof(Terms),
                   queries);
      });
    });
  }

  HEED_DEVICE void sum_dk_dv(const Problem& p, const Gradients& g, const Plan& plan, int warp) {
    const int row = 16 * warp;
    uint32_t key_turn = 0, turn = 0;
    queue.take_each([&](const Task& task) {
      Sums dk, dv;
      if (!task.tiles.is_empty()) {
        Fragment keys[kWidth / 16], values[kWidth / 16];
        key_ring.wait(key_turn);
#pragma unroll
        for (int c = 0; c < kWidth / 16; ++c)
          keys[c] = k[key_turn % 2].template load<Order::down>(row, 16 * c);
        const Span* const seen = spans[key_turn % 2];
        Span all = seen[row + lane() % 16];
        for (int lanes = 8; lanes > 0; lanes /= 2)
          all = all & Span{__shfl_xor_sync(~0U, all.begin, lanes), __shfl_xor_sync(~0U, all.end, lanes)};
        all = {uniform(all.begin), uniform(all.end)};
        const int first_query = uniform(seen[warp / 4 * kGroupRows].begin);  // that the warpgroup sees
        value_ring.wait(key_turn);
#pragma unroll
        for (int c = 0; c < kWidth / 16; ++c) values[c] = v.template load<Order::down>(row, 16 * c);
        value_ring.release(key_turn);

        walk(p, task, [&](int h, int tile) {
          const int stage = turn % kStages;
          const TilePlace at = {task.b, h, {tile * kQueries, (tile + 1) * kQueries}, {task.first_row}};
          ring.wait(turn);
#pragma unroll 1
          for (int column = 0; column < kQueries; column += kStep) {
            Fragment packed_weights[kStep / 16], packed[kStep / 16];
            const auto share = [&] {
              if (column == 0) score_ring.acquire(turn);
              unrolled<kStep / 16>(
                  [&](int c) { d_scores[turn % 2].store_transposed(column + 16 * c, row, packed[c]); });
            };
            if (column == 0 && at.queries.begin + kStep <= first_query) {
              unrolled<kStep / 16>([&](int c) { packed[c] = {}; });
              share();
              continue;
            }
            Scores<T, 16, kStep, true> weights(p, at, row, column);
            WarpTile<T, 16, kStep> gradients;
            float offsets[kStep / 4], deltas[kStep / 4];
            // Before the matmuls, as shared memory serves them first.
            Terms::read(offsets, terms[stage].offsets, column);
            start_matmul(weights, keys, q[stage], column);
            start_matmul(gradients, values, d_out[stage], column);
            [[maybe_unused]] uint32_t kept[kStep / 16];
            if constexpr (kDrops)
              weights.for_each_draw(dropout.of(p), [&](int, int c, uint32_t bits) { kept[c] = bits; });

            wait_for_matmuls<1>(weights);
            if (!all.holds(weights.columns())) weights.hide(seen);
            weights.for_each([&](float& value, int, int j) {
              value = weight_of(value, weights.unit * kLog2E, offsets[j]);
            });
            Terms::read(deltas, terms[stage].deltas, column);
            wait_for_matmuls<0>(gradients);
            gradients.for_each([&](float& value, int i, int j) {
              if constexpr (kDrops) {  // softmax_backward() for a factor of 0 or 1, in fewer instructions
                const float share_of_delta = weights(i, j) * deltas[j];
                if (!WeightDropout::keeps(kept[j / 4], j % 4, 2 * i)) weights(i, j) = 0;
                value = fmaf(weights(i, j), value, -share_of_delta);
              } else {
                value = d_score_of(weights(i, j), value, deltas[j]);
              }
            });
            unrolled<kStep / 16>([&](int c) { packed[c] = gradients.fragment(0, c); });
            unrolled<kStep / 16>([&](int c) { packed_weights[c] = weights.fragment(0, c); });
            start_sum(dv, packed_weights, d_out[stage], column);
            start_sum(dk, packed, q[stage], column);
            share();
            if (column > 0) score_ring.full[turn % 2].arrive_as_warp();
            wait_for_matmuls<0>(dk, dv);
          }
          ring.release(turn++);
        });
        key_ring.release(key_turn++);
      }
      const Span rows = {task.first_row + row, p.pattern.keys};
      write_rows(g.dk, task.b, plan.part_of(task), rows, p.dim, dk, p.scale * p.dropout.mask.scale);
      write_rows(g.dv, task.b, plan.part_of(task), rows, p.value_dim, dv, kDrops ? p.dropout.mask.scale : 1);
    });
  }

  // Calls body(task, semaphore, turn) in one lane, for all of the block's tiles.
  template <class Body>
  HEED_DEVICE void for_each_semaphore(const Problem& p, const Scratch& scratch, const Body& body) {
    uint32_t turn = 0;
    queue.take_each([&](const Task& task) {
      walk(p, task, [&](int h, int tile) {
        if (lane() == 0) body(task, scratch.semaphores + scratch.index(p, task.b, h, tile), turn);
        ++turn;
        __syncwarp();
      });
    });
  }

  // The order is that of arrival, or that of the keys if it must repeat. Either way a task waits only for
  // blocks that are running, and came to their tile or their task before it.
  HEED_DEVICE void acquire_semaphores(const Problem& p, const Plan& plan, const Scratch& scratch) {
    for_each_semaphore(p, scratch, [&](const Task& task, Semaphore* semaphore, uint32_t turn) {
      const KeyTiles key_tiles = semaphore->key_tiles;
      uint64_t counts;
      asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], %2;"
                   : "=l"(counts)
                   : "l"(semaphore), "l"(uint64_t{1} << 32)
                   : "memory");
      const bool in_order = plan.in_order && key_tiles.first != KeyTiles::kScattered;
      const int place = in_order ? task.first_row / kKeys - key_tiles.first : static_cast<int>(counts >> 32);
      const bool is_last = place + 1 == key_tiles.count;
      const int awaited = in_order || is_last ? place : min(place, 1);
      for (auto parts = static_cast<int>(counts); parts < awaited;)
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(parts) : "l"(semaphore) : "memory");
      role_done.wait(turn + 1);
      role = {place == 0, is_last};
      role_given.arrive();
    });
  }

  // The release covers the stores of the warps that this one has waited for.
  HEED_DEVICE void release_semaphores(const Problem& p, const Scratch& scratch) {
    for_each_semaphore(p, scratch, [&](const Task&, Semaphore* semaphore, uint32_t turn) {
      part_stored.wait(turn);
      const bool is_last = role.is_last;
      role_done.arrive();
      if (!is_last) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(semaphore) : "memory");
    });
  }

  HEED_DEVICE void sum_dq(const Problem& p, const Gradients& g, const Scratch& scratch, int warp) {
    uint32_t key_turn = 0, turn = 0;
    queue.take_each([&](const Task& task) {
      if (task.tiles.is_empty()) return;
      key_ring.wait(key_turn);
      walk(p, task, [&](int h, int tile) {
        float4* sum = scratch.sums + int64_t{scratch.index(p, task.b, h, tile)} * kTileFours +
                      warp * (kTileFours / kQueryWarps) + lane();
        role_given.wait(turn);
        const Role own = lane() == 0 ? role : Role{};
        const bool is_first = uniform(own.is_first), is_last = uniform(own.is_last);
#pragma unroll 1
        for (int row = 0; row < kQueries; row += kGroupRows, sum += 32 * kWidth / 8) {
          Sums part;
          if (is_last && !is_first)
            unrolled<kWidth / 8>([&](int j) { set_four(part, j, __ldcg(sum + 32 * j)); });
          if (row == 0) score_ring.wait(turn), publish_shared();
          pin(part);
          start_matmul<true, true>(part, d_scores[turn % 2], row, k[key_turn % 2]);
          wait_for_matmuls<0>(part);
          if (row > 0) score_ring.release(turn);
          if (is_last) {
            if (row > 0) part_stored.arrive_as_warp();
            write_rows(g.dq, task.b, h, {tile * kQueries + row + 16 * warp, p.pattern.queries}, p.dim, part,
                       p.scale * p.dropout.mask.scale);
          } else if (is_first) {
            unrolled<kWidth / 8>([&](int j) { __stcg(sum + 32 * j, four_of(part, j)); });
          } else {
            unrolled<kWidth / 8>([&](int j) { atomic_add(sum + 32 * j, four_of(part, j)); });
          }
        }
        if (!is_last) part_stored.arrive_as_warp();
        ++turn;
      });
      key_ring.release(key_turn++);
    });
  }
};

template <class Block>
__global__ void __launch_bounds__(kBlockThreads, 1)
    hopper_ordered_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                          const __grid_constant__ Plan plan, const __grid_constant__ OrderedTensors x) {
  if constexpr (kIsTarget) shared_block<Block>().run(p, g, plan, x);
}

// A warp counts the tasks that come to a tile of queries. Document ids that come back are invalid, but only
// the CPU refuses them, and a count from the pattern would then leave a task waiting for ever.
HEED_DEVICE KeyTiles count_key_tiles(const Plan& plan, int b, int tile) {
  int count = 0, first = INT32_MAX, last = 0;
  for (int key_tile = lane(); key_tile < plan.tiles; key_tile += 32) {
    if (plan.reaches[b * plan.tiles + key_tile].holds(tile))
      ++count, first = min(first, key_tile), last = key_tile;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    count += __shfl_xor_sync(~0U, count, lanes);
    first = min(first, __shfl_xor_sync(~0U, first, lanes)),
    last = max(last, __shfl_xor_sync(~0U, last, lanes));
  }
  return {last + 1 - first == count ? first : KeyTiles::kScattered, count};
}

// A block writes a tile's terms and semaphore, and its dq if it sees no key. The last tiles go first: they
// are the likeliest to be in L2 now, and the first ones will be wanted next.
template <class T>
__global__ void __launch_bounds__(kThreads)
    terms_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                 const __grid_constant__ Plan plan, Scratch scratch) {
  const unsigned index = gridDim.x - 1 - blockIdx.x;
  // Dropout's scale is left out of the scores' gradient, and joins the results.
  const TilePlace at =
      write_terms<T, kWidth>(scratch.terms, index, scratch.tiles, p, g, p.dropout.mask.scale);
  if (threadIdx.x >= 32) return;
  const Span seen = p.pattern.reach_of(at.b, at.queries).some;
  const int first = seen.begin / kKeys, count = seen.is_empty() ? 0 : (seen.end - 1) / kKeys + 1 - first;
  const KeyTiles key_tiles =
      plan.item_step != 0 ? count_key_tiles(plan, at.b, at.queries.begin / kQueries) : KeyTiles{first, count};
  if (threadIdx.x == 0) scratch.semaphores[index] = {0, 0, key_tiles};
  constexpr int kLanes = kWidth / kPack;
  const int feature = lane() % kLanes * kPack;
  if (key_tiles.count > 0 || feature >= p.dim) return;
  for (int query = at.queries.begin + lane() / kLanes; query < at.queries.end; query += 32 / kLanes)
    *reinterpret_cast<uint4*>(g.dq.at<T>(g.dq.offset(at.b, at.h, query) + feature)) = {};
}

template <class T, bool kDrops>
void start_backward(const AttentionBackward& backward, const Problem& p, const Gradients& g, int splits) {
  using Block = OrderedBackward<T, kDrops>;
  const AttentionCall& call = backward.call;
  const auto head_tiles = static_cast<int>(ceil_div(p.pattern.queries, kQueries));
  const int64_t tiles = p.batch * p.heads * head_tiles;
  const auto take = [&](int64_t bytes) { return Tensor::empty({tiles, bytes}, DType::u8, Device::cuda); };
  const Tensor terms = take(sizeof(Terms)), semaphores = take(sizeof(Semaphore));
  const Tensor sums = take(kTileFours * sizeof(float4));
  const Scratch scratch = {static_cast<Terms*>(terms.raw()), static_cast<Semaphore*>(semaphores.raw()),
                           static_cast<float4*>(sums.raw()), head_tiles};
  PlanStorage tasks(
      p, {.by_keys = true, .queries = kQueries, .splits = splits, .in_order = is_deterministic(call)});
  // A group's heads take turns at each tile, so L2 holds them as one. A longer section starts a head's tasks
  // further apart, which spares them waiting for their order.
  tasks.plan.section =
      (tasks.plan.in_order ? 2 : 1) * section_size(int64_t{8} * p.pattern.queries * kWidth, tasks.plan.tiles);
  const OrderedTensors x = {{call.q, kQueries, kWidth},
                            {call.k, kKeys, kWidth},
                            {call.v, kKeys, kWidth},
                            {backward.d_out, kQueries, kWidth},
                            scratch};
  start("attention's row terms", terms_kernel<T>, {block_count(tiles), kThreads}, p, g, tasks.plan, scratch);
  mend_terms(p, g, scratch.terms, head_tiles, p.dropout.mask.scale);
  start("attention's gradients", hopper_ordered_kernel<Block>, tasks.grid(kBlockThreads, sizeof(Block)), p, g,
        tasks.plan, x);
}

}  // namespace ordered_dq

void ordered_backward(const AttentionBackward& backward, const Problem& p, const Gradients& g, int splits) {
  const auto with_type = [&]<class T>(T) {
    p.dropout ? ordered_dq::start_backward<T, true>(backward, p, g, splits)
              : ordered_dq::start_backward<T, false>(backward, p, g, splits);
  };
  p.q.dtype == DType::f16 ? with_type(Float16{}) : with_type(BFloat16{});
}

}  // namespace heed::flash
