// Forward on Hopper for heads above 128, after FlashAttention-3 (Shah et al., 2024). A task owns 128 queries.
// While a warpgroup takes one tile's online softmax, the tensor cores sum its previous tile's values and
// serve the other warpgroup.
//
// Warps      0      producer: one thread posts the tasks, and loads q, k and v by TMA
//            4-11   two consumer warpgroups of 64 queries each
// Barriers   queue, q_ring, k_ring and v_ring have a full and an empty mbarrier for each stage. Named
// barriers
//            1 and 2 make the warpgroups take turns at matmuls (ping-pong).
// Shared     one tile of q, and two stages of 80 or 128 keys and values.
#include "kernels/attention/softmax/wide.cuh"
#include "kernels/map.h"

namespace heed::flash {
namespace wide {

struct ForwardArguments {
  TileMap q, k, v;
  Strided out;
  float* lse;
};

// kIsGeneral tests at run time for a mask, dropout and a softcap.
template <class T, int kWidth, int kValueWidth, bool kIsGeneral>
struct Forward {
  static constexpr bool kByKeys = false;
  static constexpr int kSpareRegisters = 24;
  static constexpr int kQueries = kOwnQueries, kKeys = kValueWidth == 128 ? 128 : 80;

  Tile<kQueries, kWidth> q;
  Tile<kKeys, kWidth> k[2];
  Tile<kKeys, kValueWidth> v[2];
  SharedDropout dropout;
  Loader loader;
  Ring<1, true> q_ring;
  Ring<2> k_ring, v_ring;
  TaskQueue queue;

  HEED_DEVICE void init() {
    q_ring.init(kWarps), k_ring.init(kWarps), v_ring.init(kWarps), queue.init(kWarps);
  }

  // Keys go a tile ahead of values, as they are read.
  HEED_DEVICE void produce(const Problem& p, const Plan& plan, const ForwardArguments& x) {
    uint32_t q_turn = 0, turn = 0;
    queue.post_each(plan, [&](const Task& task) {
      const int key_head = task.h / p.group, live = loader.live_keys(p, task.b);
      const auto key_of = [&](int place) { return plan.visit<kIsGeneral>(task, place).tile * kKeys; };
      loader.load(k_ring.acquire(turn), k[turn % 2], x.k, task.b, key_head, key_of(task.tiles.begin));
      loader.load(q_ring.acquire(q_turn++), q, x.q, task.b, task.h, task.first_row);
#pragma unroll 1
      for (int place = task.tiles.begin; place < task.tiles.end; ++place, ++turn) {
        if (place + 1 < task.tiles.end)
          loader.load(k_ring.acquire(turn + 1), k[(turn + 1) % 2], x.k, task.b, key_head, key_of(place + 1));
        loader.load(v_ring.acquire(turn), v[turn % 2], x.v, task.b, key_head, key_of(place), live);
      }
    });
  }

  HEED_DEVICE void consume(const Problem& p, const Plan& plan, const ForwardArguments& x, int warp) {
    const int group = warp / 4;
    uint32_t q_turn = 0, turn = 0;
    const auto pass_turn = [&] { named_arrive<2 * kGroupThreads>(2 - group); };
    if (group == 1) pass_turn();
    queue.take_each([&](const Task& task) {
      Scorer<BiasKind::none, false> scorer(plan, task, 16 * warp);
      OnlineSoftmax<T, 16, kValueWidth> softmax;
      if (!task.tiles.is_empty()) {
        q_ring.wait(q_turn);
        const OwnRows<kQueries, kWidth, 0> queries(q, warp);
        Fragment weights[kKeys / 16];
        const auto start_values = [&] {
          v_ring.wait(turn - 1);
          start_weighted(softmax.sums, weights, v[(turn - 1) % 2]);
        };
        const auto await_values = [&] {
          wait_for_matmuls<0>(softmax.sums);
          v_ring.release(turn - 1);
        };
        const auto visit = [&](int place, auto has_previous) {
          const auto [tile, is_mixed] = plan.visit<kIsGeneral>(task, place);
          const TilePlace at = {task.b, task.h, {task.first_row}, {tile * kKeys, (tile + 1) * kKeys}};
          Scores<T, 16, kKeys, false> scores(p, at, 16 * warp, 0);
          k_ring.wait(turn);
          named_sync<2 * kGroupThreads>(1 + group);
          queries.start_dots(scores, k[turn % 2]);
          if (has_previous) start_values();
          pass_turn();
          uint32_t kept[kKeys / 16];
          typename decltype(scores)::MaskBits mask;
          if (is_mixed) mask = scores.read_mask();
          if (kIsGeneral && p.dropout) draw(kept, scores, dropout.of(p));
          wait_for_matmuls<has_previous ? 1 : 0>(scores);
          k_ring.release(turn);
          if (place + 1 == task.tiles.end) q_ring.release(q_turn++);
          if (kIsGeneral && p.softcap) scores.apply_softcap();
          scorer.finish(scores, 0);
          if (is_mixed) scores.hide_masked(mask);
          softmax.step(scores, [&] {
            if (has_previous) await_values();
          });
          unrolled<kKeys / 16>([&](int c) { weights[c] = scores.fragment(0, c); });
          if (kIsGeneral && p.dropout) unrolled<kKeys / 16>([&](int c) { drop(weights[c], kept[c]); });
          ++turn;
        };
        visit(task.tiles.begin, std::false_type());
        for (int place = task.tiles.begin + 1; place < task.tiles.end; ++place)
          visit(place, std::true_type());
        start_values();
        await_values();
      }
      unrolled<2>([&](int i) {
        const float lse = softmax.finish(i, p.dropout.mask.scale);
        const int query = scorer.row + softmax.sums.row(i);
        if (lane() % 4 == 0 && query < p.pattern.queries) x.lse[p.row_index(task.b, task.h, query)] = lse;
      });
      write_rows(x.out, task.b, task.h, {scorer.row, p.pattern.queries}, p.value_dim, softmax.sums);
    });
  }
};

template <class Block>
void start_forward(const AttentionForward& forward, const Problem& p, const Tensor& out) {
  constexpr int kPanel = 64;
  const AttentionCall& call = forward.call;
  const ForwardArguments x = {{call.q, Block::kQueries, kPanel},
                              {call.k, Block::kKeys, kPanel},
                              {call.v, Block::kKeys, kPanel},
                              Strided(out),
                              forward.lse.data<float>()};
  start_tasks<Block>("attention", p, tasks_of<Block>(p), x);
}

}  // namespace wide

void wide_forward(const AttentionForward& given) {
  const AttentionForward forward = with_readable_inputs(given, suits_tma);
  const Problem p(forward.call);
  const Tensor out = wide::writable(forward.out);
  wide::with_widths(p, [&]<class T, int kWidth, int kValueWidth>() {
    if (p.dropout || p.softcap || p.bias.mask)
      return wide::start_forward<wide::Forward<T, kWidth, kValueWidth, true>>(forward, p, out);
    wide::start_forward<wide::Forward<T, kWidth, kValueWidth, false>>(forward, p, out);
  });
  if (out.raw() != forward.out.raw()) copy(forward.out, out);
}

}  // namespace heed::flash
