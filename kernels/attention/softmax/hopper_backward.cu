// Backward on Hopper with an atomic dq, after FlashAttention-3 (Shah et al., 2024). A task owns 128 keys, and
// keeps their dk and dv in registers. The gradient of a tile's scores passes through shared memory, where it
// replaces the dense bias. From there the tensor cores take it for dq, and spare warps for d_bias.
//
// Warps      0      producer: one thread posts the tasks, and loads all tiles by TMA
//            1-3    the bias's gradient, if one is asked for (hopper_bias.cuh)
//            4-11   two consumer warpgroups of 64 keys each, which add their parts to an fp32 dq by TMA
// Barriers   queue, key_ring (k and v) and ring (all that a tile of queries brings) have a full and an empty
//            mbarrier for each stage. `written` says that both warpgroups have stored a stage's d_scores, and
//            `other_written` the same of the other block, where two items that share a bias form a cluster.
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
  float* terms;  // a TileTerms for each tile
  float4* dq;    // for each 16 rows, as a warp holds them: [kWidth / 8, 32]
  int rows;      // of a head

  HEED_DEVICE int64_t row(const Problem& p, int b, int h, int query) const {
    return int64_t{b * p.heads + h} * rows + query;
  }
};

struct BackwardTensors {
  TileMap q, k, v, d_out, bias, d_bias;
  Scratch scratch;
};

constexpr int tile_queries(int width) { return width == 128 ? 64 : 128; }

template <class T, int kWidth, BiasKind kBias>
struct Backward {
  static constexpr bool kIsDense = kBias == BiasKind::dense;
  static constexpr int kQueries = tile_queries(kWidth);
  static constexpr int kStages = kWidth == 32 ? 3 : 2;
  static constexpr int kSpareRegisters = kWidth == 32 ? 72 : 40;  // for each thread of the first warpgroup
  static constexpr int kKeyStages = kWidth == 128 ? 1 : 2;
  // The two warpgroups split dq's rows, or its columns.
  static constexpr int kDqColumns = std::min(kWidth, 64);
  // The second warpgroup follows the first, and each fences only while its matmuls run. With a dense bias L2
  // sets the pace, and that would only bunch the additions.
  static constexpr bool kStaggers = !kIsDense;
  using QueryTile = Tile<kQueries, kWidth>;
  using KeyTile = Tile<kKeys, kWidth>;
  using ScoreTile = Tile<kQueries, kKeys>;

  KeyTile k[kKeyStages], v[kKeyStages];
  QueryTile q[kStages], d_out[kStages];
  ScoreTile d_scores[kStages];
  float4 dq[kWarps][kDqColumns / 8][32];
  TileTerms<kQueries> terms[kStages];
  Ring<kKeyStages> key_ring;
  Ring<kStages, true> ring;
  Barrier written[kStages], other_written[kStages];
  TaskQueue queue;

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
      queue.init(kWarps + (has_bias_work ? kBiasWarps : 0));
      for (int i = 0; i < kStages; ++i) written[i].init(kWarps), other_written[i].init(kBiasWarps);
      publish_shared();
    }
    pairs ? sync_pair() : __syncthreads();
    const int warp = heed::warp();
    if (warp < 4) {
      lower_registers<kSpareRegisters>();
      if (threadIdx.x == 0) produce(p, plan, x);
      if (warp > 0 && has_bias_work) {
        if constexpr (!kIsDense) {
          sum_table(p, g.d_bias, threadIdx.x - 32);
        } else if (g.d_bias.is_shared()) {
          sum_matrix(p, g.d_bias.matrix, pairs, warp - 1);
        } else {
          write_matrix(p, g.d_bias.matrix, x.d_bias, warp - 1);
        }
      }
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
    queue.post_each(plan, [&](const Task& task) {
      for (int h = task.h * p.group; h < (task.h + 1) * p.group; ++h) {
        for (int tile = task.tiles.begin; tile < task.tiles.end; ++tile, ++turn) {
          const int stage = turn % kStages, query = tile * kQueries;
          Barrier& queries = ring.acquire(turn);
          queries.expect(2 * sizeof(QueryTile) + sizeof(terms[0]) + (kIsDense ? sizeof(ScoreTile) : 0));
          q[stage].fill(x.q, task.b, h, query, 0, queries);
          d_out[stage].fill(x.d_out, task.b, h, query, 0, queries);
          load_bytes(&terms[stage], x.scratch.terms + 2 * x.scratch.row(p, task.b, h, query),
                     sizeof(terms[0]), queries);
          if (kIsDense) d_scores[stage].fill(x.bias, task.b, h, query, task.first_row, queries);
          if (h > task.h * p.group || tile > task.tiles.begin) continue;
          Barrier& keys = key_ring.acquire(key_turn);
          keys.expect(2 * sizeof(KeyTile));
          k[key_turn % kKeyStages].fill(x.k, task.b, task.h, task.first_row, 0, keys);
          v[key_turn++ % kKeyStages].fill(x.v, task.b, task.h, task.first_row, 0, keys);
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
  HEED_DEVICE void take_tiles(const Task& task, uint32_t& turn, const Body& body) {
    for (int tile = task.tiles.begin; tile < task.tiles.end; ++tile, ++turn) {
      written[turn % kStages].wait(turn / kStages);
      body(d_scores[turn % kStages], tile * kQueries);
      ring.release(turn);
    }
  }

  HEED_DEVICE void sum_table(const Problem& p, const BiasGradient& d_bias, int worker) {
    uint32_t turn = 0;
    take_heads(p, [&](const Task& task, int h) {
      TableSums table = {p, d_bias, h};
      take_tiles(task, turn, [&](const ScoreTile& tile, int query) {
        table.add<T>(tile, task.first_row - p.pattern.position(query), worker);
      });
      table.finish();
    });
  }

  // One warp sends the tiles off, and two write zeros where tiles are hidden.
  HEED_DEVICE void write_matrix(const Problem& p, const Strided& matrix, const TileMap& map, int warp) {
    uint32_t turn = 0;
    take_heads(p, [&](const Task& task, int h) {
      const Span seen = {task.tiles.begin * kQueries, task.tiles.end * kQueries};
      if (warp > 0) return clear_outside<T>(matrix, p.pattern, task.b, h, seen, task.first_row, warp - 1);
      take_tiles(task, turn, [&](const ScoreTile& tile, int query) {
        if (lane() != 0) return;
        tile.write(map, task.b, h, query, task.first_row);
        wait_for_stores();
      });
    });
  }

  HEED_DEVICE void sum_matrix(const Problem& p, const Strided& matrix, bool pairs, int warp) {
    uint32_t turn = 0;
    take_heads(p, [&](const Task& task, int h) {
      take_tiles(task, turn, [&](const ScoreTile& tile, int query) {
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

  HEED_DEVICE void consume(const Problem& p, const Gradients& g, const Plan& plan, const Scratch& scratch,
                           int warp) {
    const int own_row = warp / 4 * kGroupRows;
    const int dq_row = kQueries == 128 ? own_row : 0, dq_column = own_row - dq_row;
    uint32_t key_turn = 0, turn = 0;
    float4* sum = nullptr;  // that the part in dq[warp] belongs to
    const auto send_part = [&] {
      publish_shared();
      __syncwarp();
      if (lane() == 0 && (!kStaggers || sum != nullptr)) add_floats(sum, dq[warp], sizeof(dq[0]));
    };
    queue.take_each([&](const Task& task) {
      Scorer<kBias, true> scorer(plan, task, 16 * warp);
      WarpTile<T, 16, kWidth> dk, dv;
      const KeyTile &keys = k[key_turn % kKeyStages], &values = v[key_turn % kKeyStages];
      if (!task.tiles.is_empty()) key_ring.wait(key_turn);
      for (int h = task.h * p.group; h < (task.h + 1) * p.group; ++h) {
        for (int tile = task.tiles.begin; tile < task.tiles.end; ++tile, ++turn) {
          const int stage = turn % kStages;
          const TilePlace at = {.queries = {tile * kQueries, (tile + 1) * kQueries}};
          Scores<T, 16, kQueries, true> weights(p, at, 16 * warp, 0);
          WarpTile<T, 16, kQueries> gradients;
          float offsets[kQueries / 4], deltas[kQueries / 4];
          scorer.move_to(h, at.queries.begin);
          ring.wait(turn);
          if (kStaggers && warp >= 4) named_sync<32 * kWarps>(1);
          start_matmul(weights, keys, own_row, q[stage]);
          start_matmul(gradients, values, own_row, d_out[stage]);
          if (kStaggers && warp < 4) named_arrive<32 * kWarps>(1);
          if (kStaggers) send_part();

          wait_for_matmuls<1>(weights);
          scorer.finish(weights, d_scores[stage]);
          terms[stage].read(offsets, terms[stage].offsets);
          weights.for_each([&](float& value, int, int j) {
            const float offset =
                kBias == BiasKind::distances ? __fadd_rd(offsets[j], weights.shift) : offsets[j];
            value = weight_of(value, weights.unit, offset);
          });
          wait_for_matmuls<0>(weights, gradients);
          terms[stage].read(deltas, terms[stage].deltas);
          gradients.for_each(
              [&](float& value, int i, int j) { value = d_score_of(weights(i, j), value, deltas[j]); });
          weights.modifier_backward(gradients);
          Fragment packed_weights[kQueries / 16], packed[kQueries / 16];
          unrolled<kQueries / 16>([&](int c) { packed_weights[c] = weights.fragment(0, c); });
          unrolled<kQueries / 16>([&](int c) { packed[c] = gradients.fragment(0, c); });
          start_sum(dv, packed_weights, d_out[stage]);
          unrolled<kQueries / 16>(
              [&](int c) { d_scores[stage].store_transposed(16 * c, 16 * warp, packed[c]); });
          if (!kStaggers) publish_shared();
          written[stage].arrive_as_warp();
          start_sum(dk, packed, q[stage]);

          WarpTile<T, 16, kDqColumns> part;
          written[stage].wait(turn / kStages);
          if (kStaggers) publish_shared();
          start_matmul<true>(part, d_scores[stage], dq_row, keys, dq_column);
          wait_for_stores();  // The last tile's part has left dq[warp].
          __syncwarp();
          wait_for_matmuls<0>(part, dk, dv);
          ring.release(turn);
          unrolled<kDqColumns / 8>([&](int j) { dq[warp][j][lane()] = four_of(part, j); });
          const int64_t row = scratch.row(p, task.b, h, tile * kQueries + dq_row + warp % 4 * 16);
          sum = scratch.dq + row * (kWidth / 4) + dq_column * 4;
          if (!kStaggers) send_part();
        }
      }
      if (!task.tiles.is_empty()) key_ring.release(key_turn++);
      const Span rows = {scorer.row, p.pattern.keys};
      write_rows(g.dk, task.b, task.h, rows, p.dim, dk, p.scale);
      write_rows(g.dv, task.b, task.h, rows, p.value_dim, dv);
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
  write_terms<T, kWidth>(reinterpret_cast<TileTerms<kQueries>*>(scratch.terms), index,
                         scratch.rows / kQueries, p, g, 1);
  unrolled<kFours / kThreads>(
      [&](int i) { scratch.dq[int64_t{index} * kFours + i * kThreads + threadIdx.x] = {}; });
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

template <class T, int kWidth, BiasKind kBias>
void start_backward(const AttentionBackward& backward, const Problem& p, const Gradients& g) {
  using Block = Backward<T, kWidth, kBias>;
  constexpr int kQueries = Block::kQueries;
  const AttentionCall& call = backward.call;
  const auto head_rows = static_cast<int>(round_up(p.pattern.queries, kQueries));
  const int64_t rows = p.batch * p.heads * head_rows;
  const Tensor terms = Tensor::empty({rows, 2}, DType::f32, Device::cuda);
  const Tensor dq = Tensor::empty({rows, kWidth}, DType::f32, Device::cuda);
  const Scratch scratch = {terms.data<float>(), static_cast<float4*>(dq.raw()), head_rows};
  const bool pairs = g.d_bias.sums_batch && p.batch % 2 == 0 && !p.pattern.documents;
  const PlanStorage tasks(p, true, kQueries, pairs);
  const BackwardTensors x = {{call.q, kQueries, kWidth},
                             {call.k, kKeys, kWidth},
                             {call.v, kKeys, kWidth},
                             {backward.d_out, kQueries, kWidth},
                             {call.bias, kQueries, kKeys},
                             {backward.d_bias, kQueries, kKeys},
                             scratch};
  start("attention's row terms", prepare_kernel<T, kWidth>, {block_count(rows / kQueries), kThreads}, p, g,
        scratch);
  start_clusters("attention's gradients", hopper_backward_kernel<Block>,
                 tasks.grid(kBlockThreads, sizeof(Block)), pairs ? 2 : 1, p, g, tasks.plan, x);
  start("attention's dq", dq_kernel<T, kWidth>, {static_cast<unsigned>(rows / kGroupRows), kGroupThreads}, p,
        g.dq, scratch);
}

}  // namespace atomic_dq

void hopper_backward(const AttentionBackward& given, bool window_shifts) {
  const AttentionBackward backward = with_readable_inputs(given, suits_tma);
  const Problem p(backward.call, window_shifts);
  const BiasGradientSums bias_sums(backward);
  const Gradients g(backward, bias_sums.target());
  if (orders_dq(backward.call)) return ordered_backward(backward, p, g);
  if (g.d_bias.is_shared()) bias_sums.clear_matrix();
  with_variant(p, [&]<class T, int kWidth, BiasKind kBias>() {
    // That one variant is always ordered.
    if constexpr (kWidth != 64 || kBias != BiasKind::none)
      atomic_dq::start_backward<T, kWidth, kBias>(backward, p, g);
  });
  bias_sums.finish();
}

}  // namespace heed::flash
