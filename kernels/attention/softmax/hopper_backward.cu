// Backward on Hopper with an atomic dq, after FlashAttention-3 (Shah et al., 2024). A task owns 128 keys, and
// keeps their dk and dv in registers. The gradient of a tile's scores passes through shared memory, where it
// replaces the dense bias. From there the tensor cores take it for dq, and spare warps for d_bias.
//
// Warps      0      producer: one thread posts the tasks, and loads all tiles by TMA
//            1-3    the bias's gradient, if one is asked for (hopper_bias.cuh). In a deterministic call,
//                   1 and 2 take turns at adding the consumers' parts to dq, in a semaphore's order.
//            4-11   two consumer warpgroups of 64 keys each, which add their parts to an fp32 dq by TMA
// Barriers   queue, key_ring (k and v) and ring (all that a tile of queries brings) have a full and an empty
//            mbarrier for each stage. `written` says that both warpgroups have stored a stage's d_scores, and
//            `other_written` the same of the other block, where two items that share a bias form a cluster.
//            `parts_stored` and `parts_sent` pass the parts of dq to those two warps and back.
//            Named barrier 1 keeps the second warpgroup behind the first.
// Shared     one or two stages of k and v; two or three of q, d_out, row terms and d_scores; a part of dq for
//            each consumer warp.
#include "kernels/attention/softmax/hopper_bias.cuh"

namespace heed::flash {
namespace atomic_dq {

inline constexpr int kWarps = 8;  // consumers
inline constexpr int kBlockThreads = 3 * kGroupThreads;

// For each head, with its queries padded to whole tiles.
struct Scratch {
  float* terms;     // a TileTerms for each tile
  float4* dq;       // for each 16 rows, as a warp holds them: [kWidth / 8, 32]
  int* semaphores;  // for each tile: the tasks that have added to it
  int rows;         // of a head

  HEED_DEVICE int64_t row(const Problem& p, int b, int h, int query) const {
    return int64_t{b * p.heads + h} * rows + query;
  }
};

struct BackwardTensors {
  TileMap q, k, v, d_out, bias, d_bias;
  Scratch scratch;
};

// A factor of a matmul that starts further down its tile.
template <class Tile>
struct RowsFrom {
  const Tile& tile;
  int first;

  HEED_DEVICE RowsFrom(const Tile& whole, int row) : tile(whole), first(row) {}
  HEED_DEVICE uint64_t descriptor(int row, int column) const { return tile.descriptor(first + row, column); }
};

constexpr int tile_queries(int width) { return width > 64 ? 64 : 128; }

template <class T, int kWidth, BiasKind kBias, Extras kExtras>
struct Backward {
  static constexpr bool kIsGeneral = kExtras == Extras::general, kMayBeMasked = kExtras != Extras::none;
  static constexpr bool kIsDense = kBias == BiasKind::dense;
  static constexpr int kQueries = tile_queries(kWidth);
  // Queries in registers at a time. Beside 128, a width of 64 has none for a dense bias or the extras.
  static constexpr int kStep = kWidth == 64 && (kIsDense || kMayBeMasked) ? 64 : kQueries,
                       kSteps = kQueries / kStep;
  static constexpr int kStages = kWidth == 32 ? 3 : 2;
  // For each thread of the first warpgroup.
  static constexpr int kSpareRegisters = kWidth == 32 ? 72 : kSteps > 1 && kBias != BiasKind::none ? 56 : 40;
  static constexpr int kKeyStages = kWidth > 64 ? 1 : 2;
  // The two warpgroups split dq's rows, or its columns.
  static constexpr int kDqColumns = std::min(kWidth, 64);
  // The second warpgroup follows the first, and each fences only while its matmuls run. With a dense bias L2
  // sets the pace, and that would only bunch the additions.
  static constexpr bool kStaggers = !kIsDense;
  using QueryTile = Tile<kQueries, padded(kWidth)>;
  using KeyTile = Tile<kKeys, padded(kWidth)>;
  using ScoreTile = Tile<kQueries, kKeys>;

  KeyTile k[kKeyStages], v[kKeyStages];
  QueryTile q[kStages], d_out[kStages];
  ScoreTile d_scores[kStages];
  float4 dq[kWarps][kDqColumns / 8][32];
  TileTerms<kQueries> terms[kStages];
  Ring<kKeyStages> key_ring;
  Ring<kStages, true> ring;
  Barrier written[kStages], other_written[kStages];
  Barrier parts_stored[2], parts_sent;
  SharedDropout dropout;
  KeyLoader key_loader;
  TaskQueue queue;

  HEED_DEVICE static bool is_ordered(const Plan& plan) { return kMayBeMasked && plan.in_order; }

  // An ordered walk goes from the last queries back, so that a causal head's tasks keep in step.
  HEED_DEVICE static Visit visit(const Plan& plan, const Task& task, int place) {
    return plan.visit<kMayBeMasked>(task,
                                    is_ordered(plan) ? task.tiles.begin + task.tiles.end - 1 - place : place);
  }

  // Where a consumer warp's part of a tile goes, and its size.
  HEED_DEVICE static int first_dq_column(int warp) { return kQueries == 128 ? 0 : warp / 4 * kGroupRows; }
  HEED_DEVICE static int part_bytes(int warp) {
    return 16 * sizeof(float) * min(kDqColumns, kWidth - first_dq_column(warp));
  }
  HEED_DEVICE static float4* sum_of(const Problem& p, const Scratch& scratch, int b, int h, int tile,
                                    int warp) {
    const int64_t row = scratch.row(p, b, h, tile * kQueries + warp % (kQueries / 16) * 16);
    return scratch.dq + row * (kWidth / 4) + first_dq_column(warp) * 4;
  }

  HEED_DEVICE void run(const Problem& p, const Gradients& g, const Plan& plan, const BackwardTensors& x) {
    const bool has_bias_work = kBias != BiasKind::none && g.d_bias;
    const bool pairs = kIsDense && plan.pairs;
    if (threadIdx.x == 0) {
      const int readers = !has_bias_work                      ? 0
                          : kIsDense && !g.d_bias.is_shared() ? 1
                          : pairs                             ? 2 * kBiasWarps
                                                              : kBiasWarps;
      key_ring.init(kWarps);
      ring.init(kWarps + readers);
      queue.init(kWarps + (has_bias_work ? kBiasWarps : is_ordered(plan) ? 2 : 0));
      parts_stored[0].init(kWarps), parts_stored[1].init(kWarps), parts_sent.init(1);
      key_loader.init();
      for (int i = 0; i < kStages; ++i) written[i].init(kWarps), other_written[i].init(kBiasWarps);
      publish_shared();
    }
    if (kIsGeneral && p.dropout) dropout.init(p);
    pairs ? sync_pair() : __syncthreads();
    const int warp = heed::warp();
    if (warp < 4) {
      lower_registers<kSpareRegisters>();
      if (threadIdx.x == 0) produce(p, plan, x);
      if (warp > 0 && has_bias_work) {
        if constexpr (!kIsDense) {
          sum_table(p, plan, g.d_bias, threadIdx.x - 32);
        } else if (g.d_bias.is_shared()) {
          sum_matrix(p, plan, g.d_bias.matrix, pairs, warp - 1);
        } else {
          write_matrix(p, plan, g.d_bias.matrix, x.d_bias, warp - 1);
        }
      }
      if (is_ordered(plan) && (warp == 1 || warp == 2)) add_in_order(p, plan, x.scratch, warp - 1);
      __syncwarp();
      if (pairs) sync_pair();  // A block's shared memory must outlast the other's reads.
    } else {
      raise_registers<(504 - kSpareRegisters) / 2>();
      consume(p, g, plan, x.scratch, warp - 4);
      if (pairs) sync_pair();
    }
  }

  HEED_DEVICE void produce(const Problem& p, const Plan& plan, const BackwardTensors& x) {
    uint32_t key_turn = 0, turn = 0;
    queue.post_each</*kEndsLonger=*/true>(plan, [&](const Task& task) {
      for (int h = task.h * p.group; h < (task.h + 1) * p.group; ++h) {
        for (int place = task.tiles.begin; place < task.tiles.end; ++place, ++turn) {
          const int stage = turn % kStages, query = visit(plan, task, place).tile * kQueries;
          const bool stages_bias = kIsDense && plan.stages_bias;
          Barrier& queries = ring.acquire(turn);
          queries.expect(2 * sizeof(QueryTile) + sizeof(terms[0]) + (stages_bias ? sizeof(ScoreTile) : 0));
          q[stage].fill(x.q, task.b, h, query, 0, queries);
          d_out[stage].fill(x.d_out, task.b, h, query, 0, queries);
          load_bytes(&terms[stage], x.scratch.terms + 2 * x.scratch.row(p, task.b, h, query),
                     sizeof(terms[0]), queries);
          if (stages_bias) d_scores[stage].fill(x.bias, task.b, h, query, task.first_row, queries);
          if (h > task.h * p.group || place > task.tiles.begin) continue;
          key_loader.load(p.pattern, task.b, task.h, task.first_row, key_ring.acquire(key_turn), 0,
                          k[key_turn % kKeyStages], x.k, &v[key_turn % kKeyStages], &x.v);
          ++key_turn;
        }
      }
    });
  }

  // Calls body(task, h) for each head of each task.
  template <class Body>
  HEED_DEVICE void take_heads(const Problem& p, const Body& body) {
    queue.take_each([&](const Task& task) {
      for (int h = task.h * p.group; h < (task.h + 1) * p.group; ++h) body(task, h);
    });
  }

  // Calls body(d_scores, first query) for each of a head's tiles.
  template <class Body>
  HEED_DEVICE void take_tiles(const Plan& plan, const Task& task, uint32_t& turn, const Body& body) {
    for (int place = task.tiles.begin; place < task.tiles.end; ++place, ++turn) {
      const int tile = visit(plan, task, place).tile;
      written[turn % kStages].wait(turn / kStages);
      body(d_scores[turn % kStages], tile * kQueries);
      ring.release(turn);
    }
  }

  HEED_DEVICE void sum_table(const Problem& p, const Plan& plan, const BiasGradient& d_bias, int worker) {
    uint32_t turn = 0;
    take_heads(p, [&](const Task& task, int h) {
      TableSums table = {p, d_bias, h};
      take_tiles(plan, task, turn, [&](const ScoreTile& tile, int query) {
        table.add<T>(tile, task.first_row - p.pattern.position(query), worker);
      });
      table.finish();
    });
  }

  // One warp sends the tiles off, and two write zeros where tiles are hidden.
  HEED_DEVICE void write_matrix(const Problem& p, const Plan& plan, const Strided& matrix, const TileMap& map,
                                int warp) {
    uint32_t turn = 0;
    take_heads(p, [&](const Task& task, int h) {
      const Span seen = {task.tiles.begin * kQueries, task.tiles.end * kQueries};
      if (warp > 0 && (plan.lists || plan.splits > 1)) return;  // All was cleared beforehand.
      if (warp > 0) return clear_outside<T>(matrix, p.pattern, task.b, h, seen, task.first_row, warp - 1);
      take_tiles(plan, task, turn, [&](const ScoreTile& tile, int query) {
        if (lane() != 0) return;
        tile.write(map, task.b, h, query, task.first_row);
        wait_for_stores();
      });
    });
  }

  HEED_DEVICE void sum_matrix(const Problem& p, const Plan& plan, const Strided& matrix, bool pairs,
                              int warp) {
    uint32_t turn = 0;
    take_heads(p, [&](const Task& task, int h) {
      take_tiles(plan, task, turn, [&](const ScoreTile& tile, int query) {
        float* const to = matrix.at<float>(matrix.offset(task.b, h, query) + task.first_row);
        const int rows = p.pattern.queries - query, columns = p.pattern.keys - task.first_row;
        if (!pairs) return add_tile<T, false>(to, matrix.stride[2], tile, rows, columns, warp);
        other_written[turn % kStages].arrive_in_other_block();
        other_written[turn % kStages].wait(turn / kStages);
        add_tile<T, true>(to, matrix.stride[2], tile, rows, columns, warp);
        ring.empty[turn % kStages].arrive_in_other_block(32);
      });
    });
  }

  // A task's place in a tile's order is the number of tasks with earlier keys that come to it. Those were
  // taken before it, so they are running.
  HEED_DEVICE void add_in_order(const Problem& p, const Plan& plan, const Scratch& scratch, int self) {
    uint32_t turn = 0;
    take_heads(p, [&](const Task& task, int h) {
      const Span* reaches = plan.reaches + task.b * plan.item_step * plan.tiles;
      for (int place = task.tiles.begin; place < task.tiles.end; ++place, ++turn) {
        if (turn % 2 != self) continue;
        const int tile = visit(plan, task, place).tile;
        int before = 0;
        for (int i = lane(); i < task.first_row / kKeys; i += 32) before += reaches[i].holds(tile);
        for (int lanes = 16; lanes > 0; lanes /= 2) before += __shfl_xor_sync(~0U, before, lanes);
        if (lane() == 0) {
          int* const semaphore = scratch.semaphores + scratch.row(p, task.b, h, tile * kQueries) / kQueries;
          for (int added = 0; added < before;)
            asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(added) : "l"(semaphore) : "memory");
          parts_stored[self].wait(turn / 2);
#pragma unroll 1
          for (int warp = 0; warp < kWarps; ++warp)
            add_floats(sum_of(p, scratch, task.b, h, tile, warp), dq[warp], part_bytes(warp));
          wait_for_stores();
          parts_sent.arrive();
          asm volatile("cp.async.bulk.wait_group 0;\nred.release.gpu.global.add.s32 [%0], 1;" ::"l"(semaphore)
                       : "memory");
        }
        __syncwarp();
      }
    });
  }

  using Weights = Scores<T, 16, kStep, true>;

  // A warp works this out for the next tile while it waits for dq, when it has time and registers to spare.
  struct Ahead {
    Visit visit;
    typename Weights::MaskBits mask[kSteps];
    uint32_t kept[kQueries / 64];  // dropout's bit for row i and column j is 16 i + j % 16
  };

  // Wider heads have room for it only beside the first matmuls.
  static constexpr bool kDrawsAhead = kWidth <= 64;

  HEED_DEVICE void draw(Ahead& ahead, const Weights& weights) const {
    if (!kIsGeneral || !weights.p.dropout) return;
    weights.for_each_draw(dropout.of(weights.p), [&](int, int c, uint32_t bits) {
      ahead.kept[weights.first_column / 64 + c / 4] |= (bits & 0xf000fU) << c % 4 * 4;
    });
  }

  HEED_DEVICE Ahead look_ahead(const Problem& p, const Plan& plan, const Task& task, int h, int place,
                               int warp) const {
    Ahead ahead = {};
    if (!kMayBeMasked || place >= task.tiles.end) return {{place, false}};
    ahead.visit = visit(plan, task, place);
    const TilePlace at = {task.b, h, {ahead.visit.tile * kQueries}, {task.first_row}};
    unrolled<kSteps>([&](int step) {
      const Weights weights(p, at, 16 * warp, step * kStep);
      if (ahead.visit.is_mixed) ahead.mask[step] = weights.read_mask();
      if (kDrawsAhead) draw(ahead, weights);
    });
    return ahead;
  }

  // From the dot products in `weights` and d_out · v in `gradients`, whose matmuls have been started, to what
  // dv and dk are sums of.
  HEED_DEVICE void differentiate(Weights& weights, WarpTile<T, 16, kStep>& gradients,
                                 const Scorer<kBias, true, kIsGeneral>& scorer, int stage, Ahead& ahead) {
    constexpr bool kCaps = kExtras == Extras::softcap;
    const Problem& p = weights.p;
    const int first = weights.first_column;
    float offsets[kStep / 4], deltas[kStep / 4];
    if (!kDrawsAhead) draw(ahead, weights);
    wait_for_matmuls<1>(weights);
    if (kCaps) weights.apply_softcap();
    scorer.finish(weights, d_scores[stage]);
    if (ahead.visit.is_mixed) weights.hide_masked(ahead.mask[first / kStep]);
    if (!kCaps) terms[stage].read(offsets, terms[stage].offsets, first);
    const auto weight = [&](float value, int j) {
      return weight_of(value, weights.unit,
                       kBias == BiasKind::distances ? __fadd_rd(offsets[j], weights.shift) : offsets[j]);
    };
    // The softcap's slope needs tanh's values, so its weights wait until both can be used up together.
    if (!kCaps) weights.for_each([&](float& value, int, int j) { value = weight(value, j); });
    wait_for_matmuls<0>(weights, gradients);
    terms[stage].read(deltas, terms[stage].deltas, first);
    if (kCaps) terms[stage].read(offsets, terms[stage].offsets, first);
    // softmax_backward() in steps that work in place, with dropout's scale on the weights left to dv.
    const auto keeps = [&](int i, int j) {
      return (ahead.kept[first / 64 + j / 16] >> (16 * i + j % 16) & 1) != 0;
    };
    if (kIsGeneral && p.dropout)
      gradients.for_each(
          [&](float& value, int i, int j) { value *= keeps(i, j) ? p.dropout.mask.scale : 0; });
    gradients.for_each([&](float& value, int i, int j) {
      const float slope = kCaps ? Softcap::slope_at(weights(i, j)) : 1;
      if (kCaps) weights(i, j) = weight(weights(i, j), j);
      value = d_score_of(weights(i, j) * slope, value, deltas[j]);
    });
    if (kIsGeneral && p.dropout)
      weights.for_each([&](float& value, int i, int j) { value = keeps(i, j) ? value : 0; });
  }

  HEED_DEVICE void consume(const Problem& p, const Gradients& g, const Plan& plan, const Scratch& scratch,
                           int warp) {
    const int own_row = warp / 4 * kGroupRows;
    const int dq_row = kQueries == 128 ? own_row : 0, dq_column = first_dq_column(warp);
    const bool ordered = is_ordered(plan);
    uint32_t key_turn = 0, turn = 0;
    float4* sum = nullptr;  // that the part in dq[warp] belongs to
    const auto send_part = [&] {
      publish_shared();
      __syncwarp();
      if (lane() == 0 && (!kStaggers || sum != nullptr)) add_floats(sum, dq[warp], part_bytes(warp));
    };
    queue.take_each([&](const Task& task) {
      Scorer<kBias, true, kIsGeneral> scorer(plan, task, 16 * warp);
      WarpTile<T, 16, kWidth> dk, dv;
      const KeyTile &keys = k[key_turn % kKeyStages], &values = v[key_turn % kKeyStages];
      if (!task.tiles.is_empty()) key_ring.wait(key_turn);
      for (int h = task.h * p.group; h < (task.h + 1) * p.group; ++h) {
        Ahead ahead = look_ahead(p, plan, task, h, task.tiles.begin, warp);
        for (int place = task.tiles.begin; place < task.tiles.end; ++place, ++turn) {
          const int stage = turn % kStages, tile = kMayBeMasked ? ahead.visit.tile : place;
          const TilePlace at = {task.b, h, {tile * kQueries, (tile + 1) * kQueries}, {task.first_row}};
          unrolled<kSteps>([&](int step) {
            const int first = step * kStep;
            Weights weights(p, at, 16 * warp, first);
            WarpTile<T, 16, kStep> gradients;
            scorer.move_to(h, at.queries.begin + first);
            if (step == 0) ring.wait(turn);
            if (step == 0 && kStaggers && warp >= 4) named_sync<32 * kWarps>(1);
            start_dots<kWidth>(weights, keys, own_row, RowsFrom(q[stage], first));
            start_dots<kWidth>(gradients, values, own_row, RowsFrom(d_out[stage], first));
            if (step == 0 && kStaggers && warp < 4) named_arrive<32 * kWarps>(1);
            if (step == 0 && kStaggers && !ordered) send_part();

            differentiate(weights, gradients, scorer, stage, ahead);
            Fragment packed_weights[kStep / 16], packed[kStep / 16];
            unrolled<kStep / 16>([&](int c) { packed_weights[c] = weights.fragment(0, c); });
            unrolled<kStep / 16>([&](int c) { packed[c] = gradients.fragment(0, c); });
            start_sum(dv, packed_weights, d_out[stage], first);
            unrolled<kStep / 16>(
                [&](int c) { d_scores[stage].store_transposed(first + 16 * c, 16 * warp, packed[c]); });
            if (step == kSteps - 1 && !kStaggers) publish_shared();
            if (step == kSteps - 1) written[stage].arrive_as_warp();
            start_sum(dk, packed, q[stage], first);
          });

          WarpTile<T, 16, kDqColumns> part;
          written[stage].wait(turn / kStages);
          if (kStaggers) publish_shared();
          start_matmul<true>(part, d_scores[stage], dq_row, keys, dq_column);
          ahead = look_ahead(p, plan, task, h, place + 1, warp);
          ordered ? parts_sent.wait(turn + 1) : wait_for_stores();  // The last tile's part has left dq[warp].
          __syncwarp();
          wait_for_matmuls<0>(part, dk, dv);
          ring.release(turn);
          unrolled<kDqColumns / 8>([&](int j) { dq[warp][j][lane()] = four_of(part, j); });
          if (ordered) {
            publish_shared();
            parts_stored[turn % 2].arrive_as_warp();
            continue;
          }
          sum = sum_of(p, scratch, task.b, h, tile, warp);
          if (!kStaggers) send_part();
        }
      }
      if (!task.tiles.is_empty()) key_ring.release(key_turn++);
      const Span rows = {scorer.row, p.pattern.keys};
      write_rows(g.dk, task.b, plan.part_of(task), rows, p.dim, dk, p.scale);
      write_rows(g.dv, task.b, plan.part_of(task), rows, p.value_dim, dv,
                 kIsGeneral ? p.dropout.mask.scale : 1);
    });
    if (kStaggers) send_part();
    wait_for_stores();
  }
};

template <class Block>
__global__ void __launch_bounds__(kBlockThreads, 1)
    hopper_backward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                           const __grid_constant__ Plan plan, const __grid_constant__ BackwardTensors x) {
  if constexpr (kIsTarget) shared_block<Block>().run(p, g, plan, x);
}

// A block writes a tile's terms and clears its dq. The last tiles go first: they are the likeliest to be in
// L2 now, and the first ones will be wanted next.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g, Scratch scratch) {
  constexpr int kQueries = tile_queries(kWidth), kFours = kQueries * kWidth / 4;
  const unsigned index = gridDim.x - 1 - blockIdx.x;
  if (threadIdx.x == 0) scratch.semaphores[index] = 0;
  unrolled<kFours / kThreads>(
      [&](int i) { scratch.dq[int64_t{index} * kFours + i * kThreads + threadIdx.x] = {}; });
  write_terms<T, padded(kWidth)>(reinterpret_cast<TileTerms<kQueries>*>(scratch.terms), index,
                                 scratch.rows / kQueries, p, g, 1);
}

// A warp has 16 rows.
template <class T, int kWidth>
__global__ void dq_kernel(const __grid_constant__ Problem p, Strided dq, Scratch scratch) {
  const int blocks = scratch.rows / kGroupRows, head = blockIdx.x / blocks;
  const int b = head / p.heads, h = head % p.heads;
  const int query = blockIdx.x % blocks * kGroupRows + threadIdx.x / 32 * 16;
  const float4* from = scratch.dq + scratch.row(p, b, h, query) * (kWidth / 4) + lane();
  WarpTile<T, 16, kWidth> sums;
  unrolled<kWidth / 8>([&](int j) { set_four(sums, j, from[32 * j]); });
  write_rows(dq, b, h, {query, p.pattern.queries}, p.dim, sums, p.scale);
}

template <class T, int kWidth, BiasKind kBias, Extras kExtras>
void start_backward(const AttentionBackward& backward, const Problem& p, const Gradients& g, int splits) {
  using Block = Backward<T, kWidth, kBias, kExtras>;
  constexpr int kQueries = Block::kQueries;
  const AttentionCall& call = backward.call;
  const auto head_rows = static_cast<int>(round_up(p.pattern.queries, kQueries));
  const int64_t rows = p.batch * p.heads * head_rows;
  const Tensor terms = Tensor::empty({rows, 2}, DType::f32, Device::cuda);
  const Tensor dq = Tensor::empty({rows, kWidth}, DType::f32, Device::cuda);
  const Tensor semaphores = Tensor::empty({rows / kQueries}, DType::i32, Device::cuda);
  const Scratch scratch = {terms.data<float>(), static_cast<float4*>(dq.raw()), semaphores.data<int>(),
                           head_rows};
  const bool pairs = g.d_bias.sums_batch && p.batch % 2 == 0 && !p.pattern.documents;
  PlanStorage tasks(p, {.by_keys = true,
                        .queries = kQueries,
                        .splits = splits,
                        .pairs = pairs,
                        .in_order = is_deterministic(call)});
  Plan& plan = tasks.plan;
  plan.stages_bias = has_tma_bias(call);
  if (plan.in_order) plan.section = 2 * section_size(int64_t{8} * p.pattern.queries * kWidth, plan.tiles);
  // A triangle's longest tasks would start too late, unless two waves of shorter ones follow them.
  if (!plan.in_order && !pairs && call.causal && call.window_left < 0)
    plan.last_section = std::min(two_waves(plan.tiles * splits), plan.batch * plan.heads);
  const BackwardTensors x = {{call.q, kQueries, kWidth},
                             {call.k, kKeys, kWidth},
                             {call.v, kKeys, kWidth},
                             {backward.d_out, kQueries, kWidth},
                             {plan.stages_bias ? call.bias : Tensor(), kQueries, kKeys},
                             {g.d_bias.is_shared() ? Tensor() : backward.d_bias, kQueries, kKeys},
                             scratch};
  start("attention's row terms", prepare_kernel<T, kWidth>, {block_count(rows / kQueries), kThreads}, p, g,
        scratch);
  mend_terms(p, g, static_cast<TileTerms<kQueries>*>(terms.raw()), head_rows / kQueries, 1);
  start_clusters("attention's gradients", hopper_backward_kernel<Block>,
                 tasks.grid(kBlockThreads, sizeof(Block)), pairs ? 2 : 1, p, g, plan, x);
  start("attention's dq", dq_kernel<T, kWidth>, {static_cast<unsigned>(rows / kGroupRows), kGroupThreads}, p,
        g.dq, scratch);
}

}  // namespace atomic_dq

void hopper_backward(const AttentionBackward& given, bool window_shifts) {
  const int splits = hopper_splits(given.call, gpu_info().multiprocessors);
  const KeyParts keys(with_readable_inputs(given, suits_tma), splits);
  const AttentionBackward& backward = keys.parts;
  const Problem p(backward.call, window_shifts);
  const BiasGradientSums bias_sums(backward);
  const Gradients g(backward, bias_sums.target());
  const bool has_lists = has_tile_mask(backward.call);
  if (g.d_bias.is_shared() || has_lists || splits > 1) bias_sums.clear_matrix();
  const bool is_general = p.dropout || has_lists || p.softcap || is_deterministic(backward.call) ||
                          (p.bias.dense && !has_tma_bias(backward.call));
  with_variant(p, is_general, [&]<class T, int kWidth, BiasKind kBias, Extras kExtras>() {
    if (orders_dq(backward.call)) return ordered_backward(backward, p, g, splits);
    if constexpr (kBias == BiasKind::none && kExtras == Extras::general) {
      if (p.softcap)
        return atomic_dq::start_backward<T, kWidth, kBias, Extras::softcap>(backward, p, g, splits);
    }
    // That one variant is always hopper_ordered.cu's.
    if constexpr (kWidth != 64 || kBias != BiasKind::none || kExtras != Extras::none)
      atomic_dq::start_backward<T, kWidth, kBias, kExtras>(backward, p, g, splits);
  });
  bias_sums.finish();
  keys.finish();
}

}  // namespace heed::flash
