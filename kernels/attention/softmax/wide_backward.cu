// Backward on Hopper for heads above 128. Registers hold dk and dv of only 64 keys, and atomic additions to
// dq from so few would saturate L2, so dq has a kernel of its own, and every call is deterministic. Where
// Schedule finds room, the kernel of dk and dv keeps d_scores for it, a few heads at a time, which makes five
// matmuls in all. Otherwise it computes them again, which makes seven.
#include "kernels/attention/softmax/wide_dq.cuh"
#include "kernels/map.h"

namespace heed::flash {
namespace wide {

// dk and dv. A task owns 64 keys, and each of two warpgroups has two of a tile's four matmuls. One computes
// while the tensor cores serve the other.
//
// Warps      0      producer: one thread posts the tasks, and loads all tiles by TMA
//            4-7    the weights from k · q, and dv
//            8-11   the scores' gradient from v · d_out and those weights, and dk
// Barriers   queue, key_ring (k and v), q_ring (q and row terms), d_out_ring and weight_ring have a full and
//            an empty mbarrier for each stage.
// Shared     k and v; two to four stages of 64 rows of q and d_out; two of weights, as the lanes hold them.
template <class T, int kWidth, int kValueWidth>
struct KeyPass {
  static constexpr bool kByKeys = true;
  static constexpr int kSpareRegisters = 24;
  static constexpr int kQueries = kStep, kKeys = kStep;
  static constexpr int kStages = kWidth == 256 ? 2 : kValueWidth == 192 ? 3 : 4;
  // A tile's q is needed first and longest. With only two stages, it goes where a d_out was, and d_out where
  // a q was, which leaves each load a whole tile's time.
  static constexpr bool kSwaps = kStages == 2;
  static constexpr int kHeldKeys = kWidth == 256 ? 64 : kValueWidth == 192 ? 128 : 192;
  static constexpr int kHeldValues = kWidth == 256 ? 64 : 128;
  static constexpr uint32_t kSigns = 0x80008000;
  using Fragments = Fragment[kQueries / 16];

  Tile<kKeys, kWidth> k;
  Tile<kKeys, kValueWidth> v;
  Tile<kQueries, kWidth> q_stages[kStages];
  Tile<kQueries, kValueWidth> d_out_stages[kStages];
  uint4 weights[2][kQueries / 16][kGroupThreads];  // times the softcap's slope; negative where dropped
  Terms terms[2 * kStages];
  SharedDropout dropout;
  Loader loader;
  Ring<1, true> key_ring;
  Ring<kStages> q_ring, d_out_ring;
  Ring<2, true> weight_ring;
  TaskQueue queue;

  HEED_DEVICE void init() {
    // The first warpgroup is done with q once it has given its weights, so only the second releases it.
    q_ring.init(kSwaps ? kWarps : kWarps / 2), d_out_ring.init(kSwaps ? kWarps / 2 : kWarps);
    key_ring.init(kWarps, 2), queue.init(kWarps);
    weight_ring.init(kWarps / 2, kGroupThreads);
  }

  HEED_DEVICE auto& q(uint32_t turn) {
    if constexpr (kSwaps) return (turn / 2 % 2 == 0 ? q_stages : d_out_stages)[turn % 2];
    return q_stages[turn % kStages];
  }
  HEED_DEVICE auto& d_out(uint32_t turn) {
    if constexpr (kSwaps) return (turn / 2 % 2 == 0 ? d_out_stages : q_stages)[turn % 2];
    return d_out_stages[turn % kStages];
  }
  HEED_DEVICE void release_q(uint32_t turn) { (kSwaps ? d_out_ring : q_ring).release(turn); }
  HEED_DEVICE void release_d_out(uint32_t turn) { (kSwaps ? q_ring : d_out_ring).release(turn); }

  // Goes from the last queries back, so that a causal head's tasks keep in step.
  struct Walk {
    int h, place;

    HEED_DEVICE static Walk start(const Problem& p, const Task& task) {
      return {task.h * p.group, task.tiles.end - 1};
    }
    HEED_DEVICE bool advance(const Problem& p, const Task& task) {
      if (++h == (task.h + 1) * p.group) h -= p.group, --place;
      return place >= task.tiles.begin;
    }
  };

  HEED_DEVICE void produce(const Problem& p, const Plan& plan, const BackwardArguments& x) {
    uint32_t key_turn = 0, turn = 0;
    queue.post_each(plan, [&](const Task& posted) {
      const Task task = x.placed(posted, p.key_heads, p.group);
      Barrier& keys = key_ring.acquire(key_turn++);
      const int key_head = task.h / x.splits;
      loader.load(keys, k, x.k, task.b, key_head, task.first_row);
      loader.load(keys, v, x.v, task.b, key_head, task.first_row, loader.live_keys(p, task.b));
      Walk at = Walk::start(p, task);
      do {
        const int tile = plan.visit<true>(task, at.place).tile;
        Barrier& full = q_ring.acquire(turn);
        full.expect(sizeof(q_stages[0]) + sizeof(Terms));
        q(turn).fill(x.q, task.b, at.h, tile * kQueries, 0, full);
        load_bytes(&terms[turn % (2 * kStages)], &x.terms_of(p, task.b, at.h, tile), sizeof(Terms), full);
        loader.load(d_out_ring.acquire(turn), d_out(turn), x.d_out, task.b, at.h, tile * kQueries);
        ++turn;
      } while (at.advance(p, task));
    });
  }

  HEED_DEVICE void consume(const Problem& p, const Plan& plan, const BackwardArguments& x, int warp) {
    warp < 4 ? sum_dv(p, plan, x, warp) : sum_dk(p, plan, x, warp - 4);
  }

  HEED_DEVICE static uint4 words_of(const Fragment& f) {
    return {f.quarter[0], f.quarter[1], f.quarter[2], f.quarter[3]};
  }

  // Turns the scores into the weights of the values, and gives the other warpgroup its own.
  HEED_DEVICE void find_weights(Fragments& packed, Scores<T, 16, kQueries, true>& scores,
                                const uint32_t (&kept)[kQueries / 16], uint32_t turn) {
    const Problem& p = scores.p;
    const auto weigh = [&](auto has_softcap, auto has_dropout) {
      unrolled<kQueries / 16>([&](int c) {
        float offsets[4];
        Terms::read(offsets, terms[turn % (2 * kStages)].offsets, 16 * c);
        Fragment shared;
        unrolled<4>([&](int e) {
          const int i = e % 2, j = e / 2 * 2;
          const float low = scores(i, 4 * c + j), high = scores(i, 4 * c + j + 1);
          const float2 pair = {weight_of(low, scores.unit, offsets[j]),
                               weight_of(high, scores.unit, offsets[j + 1])};
          shared.quarter[e] = packed[c].quarter[e] = pack_pair<T>(pair.x, pair.y);
          if (has_softcap)
            shared.quarter[e] =
                pack_pair<T>(pair.x * Softcap::slope_at(low), pair.y * Softcap::slope_at(high));
          if (has_dropout) {
            const uint32_t mask = (WeightDropout::keeps(kept[c], j, 2 * i) ? 0xffffU : 0) |
                                  (WeightDropout::keeps(kept[c], j + 1, 2 * i) ? 0xffff0000U : 0);
            packed[c].quarter[e] &= mask;
            shared.quarter[e] |= ~mask & kSigns;
          }
        });
        weights[turn % 2][c][threadIdx.x % kGroupThreads] = words_of(shared);
      });
    };
    constexpr std::true_type kYes;
    constexpr std::false_type kNo;
    if (p.dropout) {
      weigh(static_cast<bool>(p.softcap), kYes);
    } else {
      p.softcap ? weigh(kYes, kNo) : weigh(kNo, kNo);
    }
  }

  HEED_DEVICE void sum_dv(const Problem& p, const Plan& plan, const BackwardArguments& x, int warp) {
    uint32_t key_turn = 0, turn = 0;
    queue.take_each([&](const Task& posted) {
      const Task task = x.placed(posted, p.key_heads, p.group);
      Scorer<BiasKind::none, true> scorer(plan, task, 16 * warp);
      WarpTile<T, 16, kValueWidth> dv;
      if (!task.tiles.is_empty()) {
        key_ring.wait(key_turn);
        const OwnRows<kKeys, kWidth, kHeldKeys> keys(k, warp);
        if (!keys.kNeedsTile) key_ring.release(key_turn++);
        Walk walk = Walk::start(p, task);
        TilePlace at = {.b = task.b, .keys = {task.first_row}};
        Scores<T, 16, kQueries, true> scores(p, at, 16 * warp, 0);
        Fragments packed;
        uint32_t kept[kQueries / 16];
        Visit visit;
        typename decltype(scores)::MaskBits mask;
        const auto start_scores = [&] {
          q_ring.wait(turn);
          keys.start_dots(scores, q(turn));
          visit = plan.visit<true>(task, walk.place);
        };
        const auto await_scores = [&] {
          at.h = walk.h, at.queries = {visit.tile * kQueries, (visit.tile + 1) * kQueries};
          if (visit.is_mixed) mask = scores.read_mask();
          if (p.dropout) draw(kept, scores, dropout.of(p));
          weight_ring.acquire(turn);
          wait_for_matmuls<0>(scores);
        };
        const auto start_dv = [&] {
          d_out_ring.wait(turn);
          start_weighted(dv, packed, d_out(turn++));
        };
        start_scores();
        await_scores();
        while (true) {
          scores.unit = p.scale;
          if (p.softcap) scores.apply_softcap();
          scorer.finish(scores, 0);
          if (visit.is_mixed) scores.hide_masked(mask);
          find_weights(packed, scores, kept, turn);
          weight_ring.full[turn % 2].arrive();
          if (!walk.advance(p, task)) break;
          start_dv();
          start_scores();
          wait_for_matmuls<1>(dv);
          release_d_out(turn - 1);
          await_scores();
        }
        if (keys.kNeedsTile) key_ring.release(key_turn++);
        start_dv();
        wait_for_matmuls<0>(dv);
        release_d_out(turn - 1);
      }
      write_rows(x.dv, task.b, plan.part_of(task), {scorer.row, x.dv ? p.pattern.keys : 0}, p.value_dim, dv,
                 p.dropout.mask.scale);
    });
  }

  // Turns d_out · v into the scores' gradient.
  template <bool kDrops>
  HEED_DEVICE void find_d_scores(Fragments& packed, WarpTile<T, 16, kQueries>& gradients, uint32_t turn) {
    unrolled<kQueries / 16>([&](int c) {
      float deltas[4];
      Terms::read(deltas, terms[turn % (2 * kStages)].deltas, 16 * c);
      const uint4 bits = weights[turn % 2][c][threadIdx.x % kGroupThreads];
      const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
      unrolled<4>([&](int e) {
        const auto d_score = [&](float weight, int j) {
          const float gradient = kDrops && signbit(weight) ? 0 : gradients(e % 2, 4 * c + j);
          return d_score_of(fabsf(weight), gradient, deltas[j]);
        };
        const float2 pair = unpack_pair<T>(pairs[e]);
        packed[c].quarter[e] = pack_pair<T>(d_score(pair.x, e / 2 * 2), d_score(pair.y, e / 2 * 2 + 1));
      });
    });
  }

  HEED_DEVICE void sum_dk(const Problem& p, const Plan& plan, const BackwardArguments& x, int warp) {
    uint32_t key_turn = 0, turn = 0;
    queue.take_each([&](const Task& posted) {
      const Task task = x.placed(posted, p.key_heads, p.group);
      WarpTile<T, 16, kWidth> dk;
      if (!task.tiles.is_empty()) {
        key_ring.wait(key_turn);
        const OwnRows<kKeys, kValueWidth, kHeldValues> values(v, warp);
        if (!values.kNeedsTile) key_ring.release(key_turn++);
        WarpTile<T, 16, kQueries> gradients;
        Fragments packed;
        const auto start_gradients = [&] {
          d_out_ring.wait(turn);
          values.start_dots(gradients, d_out(turn));
        };
        const auto await_gradients = [&] {
          q_ring.wait(turn);
          wait_for_matmuls<0>(gradients);
          release_d_out(turn);
          __syncwarp();  // Else the compiler takes the loop for divergent, and its descriptors get slow.
        };
        start_gradients();
        await_gradients();
        Walk walk = Walk::start(p, task);
        const auto keep = [&](const Walk& at) {
          if (x.d_scores == nullptr) return;
          ScoreTile& to = x.d_scores_of(p, task.b, at.h, at.place, task.first_row / kKeys);
          unrolled<kQueries / 16>([&](int c) { __stcs(&to[warp][c][lane()], words_of(packed[c])); });
        };
        while (true) {
          weight_ring.wait(turn);
          p.dropout ? find_d_scores<true>(packed, gradients, turn)
                    : find_d_scores<false>(packed, gradients, turn);
          weight_ring.release(turn);
          const Walk at = walk;
          if (!walk.advance(p, task)) break;
          start_weighted(dk, packed, q(turn++));
          start_gradients();
          keep(at);
          wait_for_matmuls<1>(dk);
          release_q(turn - 1);
          await_gradients();
        }
        if (values.kNeedsTile) key_ring.release(key_turn++);
        start_weighted(dk, packed, q(turn));
        keep({(task.h + 1) * p.group - 1, task.tiles.begin});
        wait_for_matmuls<0>(dk);
        release_q(turn++);
      }
      write_rows(x.dk, task.b, plan.part_of(task), {task.first_row + 16 * warp, x.dk ? p.pattern.keys : 0},
                 p.dim, dk, p.scale * p.dropout.mask.scale);
    });
  }
};

// Dropout's scale is left out of the scores' gradient, and joins the results.
template <class T, int kValueWidth>
__global__ void __launch_bounds__(kThreads)
    terms_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g, Terms* terms,
                 int tiles) {
  write_terms<T, kValueWidth>(terms, gridDim.x - 1 - blockIdx.x, tiles, p, g, p.dropout.mask.scale);
}

template <class T, int kWidth, int kValueWidth>
void start_backward(const AttentionBackward& backward, const Problem& p) {
  const AttentionCall& call = backward.call;
  const auto tiles = static_cast<int>(round_up(p.pattern.queries, kOwnQueries) / kStep);
  const Tensor terms = Tensor::empty({p.batch * p.heads * tiles, sizeof(Terms)}, DType::u8, Device::cuda);
  const Gradients g(backward, {});
  start("attention's row terms", terms_kernel < T, kValueWidth == 128 ? 128 : 256 >,
        {block_count(terms.size(0)), kThreads}, p, g, static_cast<Terms*>(terms.raw()), tiles);
  mend_terms(p, g, static_cast<Terms*>(terms.raw()), tiles, p.dropout.mask.scale);

  const Schedule schedule(backward, gpu_info().multiprocessors);
  const int splits = schedule.splits;
  const KeyParts keys(backward, int64_t{splits} * schedule.query_splits);
  const Tensor &dk = keys.parts.dk, &dv = keys.parts.dv;
  const auto arguments = [&](int queries) {
    return BackwardArguments{{call.q, queries, kWidth},
                             {call.k, kStep, kWidth},
                             {call.v, kStep, kValueWidth},
                             {backward.d_out, queries, kValueWidth},
                             Strided(backward.dq),
                             Strided(dk),
                             Strided(dv),
                             static_cast<Terms*>(terms.raw()),
                             tiles,
                             splits,
                             Band(call)};
  };
  using Keys = KeyPass<T, kWidth, kValueWidth>;
  using Queries = QueryPass<T, kWidth, kValueWidth>;
  Problem split = p;
  split.key_heads *= splits, split.group /= splits;
  BackwardArguments x = arguments(kStep);
  if (schedule.kept_heads == 0) {
    if (backward.dq) start_tasks<Queries>("attention's dq", p, tasks_of<Queries>(p), arguments(kOwnQueries));
    if (dk || dv)
      start_tasks<Keys>("attention's dk and dv", split, tasks_of<Keys>(split, schedule.query_splits), x);
  } else {
    const int64_t heads = p.batch * p.heads;
    const Tensor d_scores =
        Tensor::empty({schedule.kept_heads * x.band.size(), sizeof(ScoreTile)}, DType::u8, Device::cuda);
    const Tensor counters =
        Tensor::zeros({2 * ceil_div(heads, schedule.kept_heads)}, DType::i32, Device::cuda);
    const PlanStorage by_keys = tasks_of<Keys>(split, schedule.query_splits),
                      by_queries = tasks_of<Queries>(p);
    int* counter = counters.data<int>();
    const auto part = [&](PlanStorage tasks, int group) {
      tasks.plan.batch = 1, tasks.plan.taken = counter++;
      tasks.plan.heads = static_cast<int>(std::min(schedule.kept_heads, heads - x.first_head) / group);
      return tasks;
    };
    x.d_scores = static_cast<ScoreTile*>(d_scores.raw());
    for (; x.first_head < heads; x.first_head += schedule.kept_heads) {
      start_tasks<Keys>("attention's dk and dv", split, part(by_keys, split.group), x);
      start_tasks<KeptQueryPass<T, kWidth>>("attention's dq", p, part(by_queries, 1), x);
    }
  }
  keys.finish();
}

}  // namespace wide

void wide_backward(const AttentionBackward& given) {
  AttentionBackward backward = with_readable_inputs(given, suits_tma);
  if (!has_aligned_rows(backward.out)) backward.out = aligned_copy(backward.out);
  for (Tensor* x : {&backward.dq, &backward.dk, &backward.dv}) *x = wide::writable(*x);
  const Problem p(backward.call);
  wide::with_widths(p, [&]<class T, int kWidth, int kValueWidth>() {
    wide::start_backward<T, kWidth, kValueWidth>(backward, p);
  });
  for (const auto gradient : {&AttentionBackward::dq, &AttentionBackward::dk, &AttentionBackward::dv}) {
    if (given.*gradient && (given.*gradient).raw() != (backward.*gradient).raw())
      copy(given.*gradient, backward.*gradient);
  }
}

}  // namespace heed::flash
