// The two kernels for dq of the hopper_wide tier, and what they share with that of dk and dv
// (wide_backward.cu).
#pragma once

#include "kernels/attention/softmax/wide.cuh"

namespace heed::flash::wide {

using Terms = TileTerms<kStep>;

// A tile of d_scores, as the warps that own its keys hold them: by 16 keys, by 16 queries and by lane.
using ScoreTile = uint4[kStep / 16][kStep / 16][32];

struct BackwardArguments {
  TileMap q, k, v, d_out;
  Strided dq, dk, dv;
  Terms* terms;
  int term_tiles;  // of a head
  int splits;      // of a group; see Schedule
  Band band;
  ScoreTile* d_scores;  // the band's for each query head of this launch, or null
  int first_head;       // of this launch, counted through the batch

  // The plan of a launch that keeps d_scores has its heads as those of one item.
  HEED_DEVICE Task placed(Task task, int heads, int group = 1) const {
    const int head = first_head / group + task.h;
    task.b += head / heads, task.h = head % heads;
    return task;
  }
  HEED_DEVICE ScoreTile& d_scores_of(const Problem& p, int b, int h, int row, int column) const {
    return d_scores[(b * p.heads + h - first_head) * band.size() + band.index(row, column)];
  }

  HEED_DEVICE const Terms& terms_of(const Problem& p, int b, int h, int tile) const {
    return terms[(b * p.heads + h) * term_tiles + tile];
  }
};

// dq, with d_scores computed again. A task owns 128 queries.
//
// Warps      0      producer: one thread posts the tasks, and loads all tiles by TMA
//            4-11   two consumer warpgroups of 64 queries each, which never wait for each other
// Barriers   queue, q_ring (q and d_out), k_ring and v_ring have a full and an empty mbarrier for each stage.
// Shared     q and d_out, and as many stages of 64 keys and values as fit. Keys are needed for longer.
template <class T, int kWidth, int kValueWidth>
struct QueryPass {
  static constexpr bool kByKeys = false;
  static constexpr int kSpareRegisters = 40;
  static constexpr int kQueries = kOwnQueries, kKeys = kStep;
  static constexpr int kKeyStages = kWidth == 256 ? 2 : 3;
  static constexpr int kValueStages = kWidth == 256 ? 1 : 2;
  static constexpr int kHeld = kWidth == 256 ? 0 : 128;

  Tile<kQueries, kWidth> q;
  Tile<kQueries, kValueWidth> d_out;
  Tile<kKeys, kWidth> k[kKeyStages];
  Tile<kKeys, kValueWidth> v[kValueStages];
  SharedDropout dropout;
  Loader loader;
  Ring<1, true> q_ring;
  Ring<kKeyStages> k_ring;
  Ring<kValueStages> v_ring;
  TaskQueue queue;

  HEED_DEVICE void init() {
    q_ring.init(kWarps, 2), k_ring.init(kWarps), v_ring.init(kWarps), queue.init(kWarps);
  }

  HEED_DEVICE void produce(const Problem& p, const Plan& plan, const BackwardArguments& x) {
    uint32_t q_turn = 0, turn = 0;
    queue.post_each(plan, [&](const Task& task) {
      const int key_head = task.h / p.group, live = loader.live_keys(p, task.b);
#pragma unroll 1
      for (int place = task.tiles.begin; place < task.tiles.end; ++place, ++turn) {
        const int key = plan.visit<true>(task, place).tile * kKeys;
        loader.load(k_ring.acquire(turn), k[turn % kKeyStages], x.k, task.b, key_head, key, live);
        loader.load(v_ring.acquire(turn), v[turn % kValueStages], x.v, task.b, key_head, key, live);
        if (place > task.tiles.begin) continue;
        Barrier& full = q_ring.acquire(q_turn++);
        loader.load(full, q, x.q, task.b, task.h, task.first_row);
        loader.load(full, d_out, x.d_out, task.b, task.h, task.first_row);
      }
    });
  }

  HEED_DEVICE void consume(const Problem& p, const Plan& plan, const BackwardArguments& x, int warp) {
    uint32_t q_turn = 0, turn = 0;
    queue.take_each([&](const Task& task) {
      Scorer<BiasKind::none, false> scorer(plan, task, 16 * warp);
      WarpTile<T, 16, kWidth> dq;
      if (!task.tiles.is_empty()) {
        const Terms& terms = x.terms_of(p, task.b, task.h, scorer.row / kStep);
        float offsets[2], deltas[2];
        unrolled<2>([&](int i) {
          const int query = warp % 4 * 16 + dq.row(i);
          const int place = 4 * WeightDropout::patch_of(query) + WeightDropout::slot_of(query);
          offsets[i] = reinterpret_cast<const float*>(terms.offsets)[place];
          deltas[i] = reinterpret_cast<const float*>(terms.deltas)[place];
        });
        q_ring.wait(q_turn);
        const OwnRows<kQueries, kWidth, kHeld> queries(q, warp);
        const OwnRows<kQueries, kValueWidth, 0> d_outs(d_out, warp);
        for (int place = task.tiles.begin; place < task.tiles.end; ++place, ++turn) {
          const auto [tile, is_mixed] = plan.visit<true>(task, place);
          const TilePlace at = {task.b, task.h, {task.first_row}, {tile * kKeys, (tile + 1) * kKeys}};
          Scores<T, 16, kKeys, false> weights(p, at, 16 * warp, 0);
          WarpTile<T, 16, kKeys> gradients;
          uint32_t kept[kKeys / 16];
          typename decltype(weights)::MaskBits mask;
          if (is_mixed) mask = weights.read_mask();
          if (p.dropout) draw(kept, weights, dropout.of(p));
          k_ring.wait(turn);
          queries.start_dots(weights, k[turn % kKeyStages]);
          v_ring.wait(turn);
          d_outs.start_dots(gradients, v[turn % kValueStages]);

          wait_for_matmuls<1>(weights);
          if (p.softcap) weights.apply_softcap();
          scorer.finish(weights, 0);
          if (is_mixed) weights.hide_masked(mask);
          if (p.softcap) {
            weights.for_each([&](float& value, int i, int) {
              value = weight_of(value, weights.unit, offsets[i]) * Softcap::slope_at(value);
            });
          } else {
            weights.for_each(
                [&](float& value, int i, int) { value = weight_of(value, weights.unit, offsets[i]); });
          }
          wait_for_matmuls<0>(weights, gradients);
          v_ring.release(turn);
          if (place + 1 == task.tiles.end) q_ring.release(q_turn++);
          Fragment packed[kKeys / 16];
          const auto find_d_scores = [&](bool drops) {
            gradients.for_each([&](float& value, int i, int j) {
              const bool is_dropped = drops && !WeightDropout::keeps(kept[j / 4], 2 * i, j % 4);
              value = d_score_of(weights(i, j), is_dropped ? 0 : value, deltas[i]);
            });
            unrolled<kKeys / 16>([&](int c) { packed[c] = gradients.fragment(0, c); });
          };
          p.dropout ? find_d_scores(true) : find_d_scores(false);
          start_weighted(dq, packed, k[turn % kKeyStages]);
          wait_for_matmuls<0>(dq);
          k_ring.release(turn);
        }
      }
      write_rows(x.dq, task.b, task.h, {scorer.row, p.pattern.queries}, p.dim, dq,
                 p.scale * p.dropout.mask.scale);
    });
  }
};

// dq from kept d_scores, which is one matmul. A task owns 128 queries.
//
// Warps      0      producer: one thread posts the tasks, and loads k and d_scores by TMA
//            4-11   two consumer warpgroups of 64 queries each
// Barriers   queue and ring have a full and an empty mbarrier for each stage.
// Shared     four or five stages of 64 keys, and of a tile of d_scores for each warpgroup.
template <class T, int kWidth>
struct KeptQueryPass {
  static constexpr bool kByKeys = false;
  static constexpr int kSpareRegisters = 40;
  static constexpr int kQueries = kOwnQueries, kKeys = kStep;
  static constexpr int kStages = kWidth == 256 ? 4 : 5;

  Tile<kKeys, kWidth> k[kStages];
  ScoreTile d_scores[kStages][2];
  SharedDropout dropout;
  Loader loader;
  Ring<kStages, true> ring;
  TaskQueue queue;

  HEED_DEVICE void init() { ring.init(kWarps), queue.init(kWarps); }

  HEED_DEVICE void produce(const Problem& p, const Plan& plan, const BackwardArguments& x) {
    uint32_t turn = 0;
    queue.post_each(plan, [&](const Task& posted) {
      const Task task = x.placed(posted, p.heads);
      const int row = task.first_row / kStep, key_head = task.h / p.group;
      const ScoreTile* const rows[] = {&x.d_scores_of(p, task.b, task.h, row, 0),
                                       &x.d_scores_of(p, task.b, task.h, row + 1, 0)};
#pragma unroll 1
      for (int tile = task.tiles.begin; tile < task.tiles.end; ++tile, ++turn) {
        const bool has[] = {x.band.holds(row, tile), x.band.holds(row + 1, tile)};
        Barrier& full = ring.acquire(turn);
        full.expect(sizeof(k[0]) + (has[0] + has[1]) * sizeof(ScoreTile));
        unrolled<2>([&](int i) {
          if (has[i]) load_bytes(d_scores[turn % kStages][i], rows[i] + tile, sizeof(ScoreTile), full);
        });
        k[turn % kStages].fill(x.k, task.b, key_head, tile * kKeys, 0, full);
      }
    });
  }

  HEED_DEVICE static uint32_t transposed(uint32_t quarter) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
    return quarter;
  }

  HEED_DEVICE void consume(const Problem& p, const Plan&, const BackwardArguments& x, int warp) {
    uint32_t turn = 0;
    queue.take_each([&](const Task& posted) {
      const Task task = x.placed(posted, p.heads);
      WarpTile<T, 16, kWidth> dq;
      for (int tile = task.tiles.begin; tile < task.tiles.end; ++tile, ++turn) {
        ring.wait(turn);
        if (x.band.holds(task.first_row / kStep + warp / 4, tile)) {
          Fragment packed[kKeys / 16];
          unrolled<kKeys / 16>([&](int c) {
            const uint4 f = d_scores[turn % kStages][warp / 4][c][warp % 4][lane()];
            packed[c] = {transposed(f.x), transposed(f.z), transposed(f.y), transposed(f.w)};
          });
          start_weighted(dq, packed, k[turn % kStages]);
          wait_for_matmuls<0>(dq);
        }
        ring.release(turn);
      }
      write_rows(x.dq, task.b, task.h, {task.first_row + 16 * warp, p.pattern.queries}, p.dim, dq,
                 p.scale * p.dropout.mask.scale);
    });
  }
};

}  // namespace heed::flash::wide
