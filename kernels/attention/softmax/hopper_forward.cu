// Forward on Hopper, after FlashAttention-3 (Shah et al., 2024). A task owns queries. While a warpgroup takes
// one tile's online softmax, the tensor cores sum its previous tile's values and serve the other warpgroups.
//
// Warps      0      producer: one thread posts the tasks, and loads q, k, v and a dense bias by TMA
//            1-3    idle; the first warpgroup gives its registers to the others
//            4-11   two consumer warpgroups of 64 queries each; for heads up to 32, a third in 12-15
// Barriers   queue, q_ring, k_ring and v_ring have a full and an empty mbarrier for each stage. The bias goes
//            with the keys. Named barriers 1 and 2 make two warpgroups take turns at matmuls (ping-pong).
// Shared     one or two tiles of q, and up to four stages of 128 keys, values and biases, as 227 KiB allow.
//            Scores, weights and the output stay in registers.
#include "kernels/attention/softmax/hopper.cuh"

namespace heed::flash {

struct ForwardTensors {
  TileMap q, k, v, bias;
  Strided out;
  float* lse;
};

template <class T, int kWidth, BiasKind kBias, Extras kExtras>
struct HopperForward {
  static constexpr bool kIsGeneral = kExtras == Extras::general;
  static constexpr bool kIsDense = kBias == BiasKind::dense;
  static constexpr int kGroups = kWidth == 32 ? 3 : 2;
  static constexpr int kQueries = kGroups * kGroupRows;
  static constexpr int kBlockThreads = (kGroups + 1) * kGroupThreads;
  // A bias may lift each tile's scores far above the last one's.
  static constexpr bool kKeepsOffsets = kGroups == 2 && kBias == BiasKind::none;
  // Taking turns keeps two warpgroups' softmaxes apart. Three do better left free, and so do two with little
  // to do in either matmuls or softmax.
  static constexpr bool kTakesTurns = kGroups == 2 && (kWidth > 64 || !kKeepsOffsets);
  using QueryTile = Tile<kQueries, padded(kWidth)>;
  using KeyTile = Tile<kKeys, padded(kWidth)>;
  using BiasTile = Tile<kIsDense ? kQueries : 8, kKeys>;
  static constexpr int kQueryStages = kIsDense && kWidth == 128 ? 1 : 2;
  static constexpr int kRoom = kHopperSharedBytes - 3 * 1024 - kQueryStages * sizeof(QueryTile);
  static constexpr int kStageBytes = 2 * sizeof(KeyTile) + (kIsDense ? sizeof(BiasTile) : 0);
  static constexpr int kStages = std::min(4, kRoom / kStageBytes);
  // Values are read a tile later than keys.
  static constexpr int kValueStages = kStages + (kRoom - kStages * kStageBytes >= sizeof(KeyTile) ? 1 : 0);
  static constexpr int kBiasStages = kIsDense ? kStages : 1;

  QueryTile q[kQueryStages];
  KeyTile k[kStages], v[kValueStages];
  BiasTile bias[kBiasStages];
  SharedDropout dropout;
  Ring<kQueryStages> q_ring;
  Ring<kStages> k_ring;
  Ring<kValueStages> v_ring;
  KeyLoader value_loader;
  TaskQueue queue;

  HEED_DEVICE static bool drops(const Problem& p) {
    return kIsGeneral ? static_cast<bool>(p.dropout) : kExtras == Extras::dropout;
  }

  HEED_DEVICE void run(const Problem& p, const Plan& plan, const ForwardTensors& x) {
    if (threadIdx.x == 0) {
      k_ring.init(4 * kGroups);
      v_ring.init(4 * kGroups);
      q_ring.init(4 * kGroups);
      value_loader.init();
      queue.init(4 * kGroups);
      publish_shared();
    }
    if (drops(p)) dropout.init(p);
    __syncthreads();
    const int warp = heed::warp();
    if (warp < 4) {
      lower_registers<kGroups == 2 ? 40 : 32>();
      if (threadIdx.x == 0) produce(p, plan, x);
    } else {
      raise_registers<kGroups == 2 ? 232 : 160>();
      consume(p, plan, x, warp - 4);
    }
  }

  HEED_DEVICE void produce(const Problem& p, const Plan& plan, const ForwardTensors& x) {
    uint32_t q_turn = 0, turn = 0;
    queue.post_each(plan, [&](const Task& task) {
      const int key_head = task.h / p.group;
      const bool stages_bias = kIsDense && plan.stages_bias;
      for (int place = task.tiles.begin; place < task.tiles.end; ++place, ++turn) {
        const int tile = plan.visit<kIsGeneral>(task, place).tile;
        Barrier& keys = k_ring.acquire(turn);
        keys.expect(sizeof(KeyTile) + (stages_bias ? sizeof(BiasTile) : 0));
        k[turn % kStages].fill(x.k, task.b, key_head, tile * kKeys, 0, keys);
        if (stages_bias)
          bias[turn % kBiasStages].fill(x.bias, task.b, task.h, task.first_row, tile * kKeys, keys);
        if (place == task.tiles.begin) {
          Barrier& queries = q_ring.acquire(q_turn);
          queries.expect(sizeof(QueryTile));
          q[q_turn++ % kQueryStages].fill(x.q, task.b, task.h, task.first_row, 0, queries);
        }
        value_loader.load(p.pattern, task.b, key_head, tile * kKeys, v_ring.acquire(turn), 0,
                          v[turn % kValueStages], x.v);
      }
    });
  }

  // Spares the search for the largest score. Returns false, and leaves the softmax as it was, if a weight
  // comes out too large.
  template <class Tile>
  HEED_DEVICE static bool step_with_old_offsets(Fragment (&weights)[kKeys / 16],
                                                OnlineSoftmax<T, 16, kWidth>& softmax, Tile& scores) {
    constexpr float kMost = std::is_same_v<T, Float16> ? 0x1p15F : 0x1p24F;
    float added[2] = {};
    unrolled<kKeys / 4>([&](int pair) {
      const int i = pair % 2, j = pair / 2 * 2;
      const float low = weight_of(scores(i, j), scores.unit, -softmax.offset[i]);
      const float high = weight_of(scores(i, j + 1), scores.unit, -softmax.offset[i]);
      added[i] += low + high;
      weights[pair / 4].quarter[pair % 4] = pack_pair<T>(low, high);
    });
    if (__any_sync(~0U, fmaxf(added[0], added[1]) > kMost)) return false;
    unrolled<2>([&](int i) { softmax.total[i] += added[i]; });
    return true;
  }

  HEED_DEVICE void consume(const Problem& p, const Plan& plan, const ForwardTensors& x, int warp) {
    const int group = warp / 4;
    uint32_t q_turn = 0, turn = 0;
    const auto pass_turn = [&] {
      if (kTakesTurns) named_arrive<2 * kGroupThreads>(1 + (group + 1) % kGroups);
    };
    if (group == kGroups - 1) pass_turn();
    queue.take_each([&](const Task& task) {
      Scorer<kBias, false, kIsGeneral> scorer(plan, task, 16 * warp);
      OnlineSoftmax<T, 16, kWidth> softmax;
      Fragment weights[kKeys / 16];
      const auto start_values = [&] {
        v_ring.wait(turn - 1);
        start_sum(softmax.sums, weights, v[(turn - 1) % kValueStages]);
      };
      const auto await_values = [&] {
        wait_for_matmuls<0>(softmax.sums);
        v_ring.release(turn - 1);
      };
      const auto visit = [&](int place, auto has_previous) {
        const auto [tile, is_mixed] = plan.visit<kIsGeneral>(task, place);
        const TilePlace at = {task.b, task.h, {task.first_row}, {tile * kKeys, (tile + 1) * kKeys}};
        Scores<T, 16, kKeys, false> scores(p, at, 16 * warp, 0);
        scorer.move_to(task.h, at.keys.begin);
        k_ring.wait(turn);
        if (kTakesTurns) named_sync<2 * kGroupThreads>(1 + group);
        start_dots<kWidth>(scores, q[q_turn % kQueryStages], group * kGroupRows, k[turn % kStages]);
        if (has_previous) start_values();
        pass_turn();
        [[maybe_unused]] uint32_t kept[kKeys / 16];
        typename decltype(scores)::MaskBits mask;
        if (is_mixed) mask = scores.read_mask();
        if (drops(p)) scores.for_each_draw(dropout.of(p), [&](int, int c, uint32_t bits) { kept[c] = bits; });
        wait_for_matmuls<has_previous ? 1 : 0>(scores);
        if (kIsGeneral && p.softcap) scores.apply_softcap();
        scorer.finish(scores, bias[turn % kBiasStages]);
        if (is_mixed) scores.hide_masked(mask);
        k_ring.release(turn);
        constexpr bool kTries = kKeepsOffsets && decltype(has_previous)::value;
        if (kTries) await_values();
        if (!kTries || !step_with_old_offsets(weights, softmax, scores)) {
          softmax.step(scores, [&] {
            if (has_previous && !kTries) await_values();
          });
          unrolled<kKeys / 16>([&](int c) { weights[c] = scores.fragment(0, c); });
        }
        if (drops(p)) unrolled<kKeys / 16>([&](int c) { drop(weights[c], kept[c]); });
        ++turn;
      };

      if (!task.tiles.is_empty()) {
        q_ring.wait(q_turn);
        visit(task.tiles.begin, std::false_type());
        for (int place = task.tiles.begin + 1; place < task.tiles.end; ++place)
          visit(place, std::true_type());
        q_ring.release(q_turn++);
        start_values();
        await_values();
      }
      unrolled<2>([&](int i) {
        const float lse = softmax.finish(i, drops(p) ? p.dropout.mask.scale : 1);
        const int query = scorer.row + softmax.sums.row(i);
        if (lane() % 4 == 0 && query < p.pattern.queries) x.lse[p.row_index(task.b, task.h, query)] = lse;
      });
      write_rows(x.out, task.b, task.h, {scorer.row, p.pattern.queries}, p.value_dim, softmax.sums);
    });
  }
};

template <class Block>
__global__ void __launch_bounds__(Block::kBlockThreads, 1)
    hopper_forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                          const __grid_constant__ ForwardTensors x) {
  if constexpr (kIsTarget) shared_block<Block>().run(p, plan, x);
}

template <class Block, int kWidth>
void start_forward(const AttentionForward& forward, const Problem& p) {
  const AttentionCall& call = forward.call;
  PlanStorage tasks(p, {.by_keys = false, .queries = Block::kQueries});
  tasks.plan.stages_bias = has_tma_bias(call);
  const ForwardTensors x = {{call.q, Block::kQueries, kWidth},
                            {call.k, kKeys, kWidth},
                            {call.v, kKeys, kWidth},
                            {tasks.plan.stages_bias ? call.bias : Tensor(), Block::kQueries, kKeys},
                            Strided(forward.out),
                            forward.lse.data<float>()};
  start("attention", hopper_forward_kernel<Block>, tasks.grid(Block::kBlockThreads, sizeof(Block)), p,
        tasks.plan, x);
}

void hopper_forward(const AttentionForward& given, bool window_shifts) {
  const AttentionForward forward = with_readable_inputs(given, suits_tma);
  const Problem p(forward.call, window_shifts);
  const bool has_rare_option = p.bias.mask || p.softcap || (p.bias.dense && !has_tma_bias(forward.call));
  with_variant(p, p.dropout || has_rare_option, [&]<class T, int kWidth, BiasKind kBias, Extras kExtras>() {
    // Narrow heads with dropout are common, and leave no time for the general kernel's tests.
    if constexpr (kWidth <= 64 && kBias != BiasKind::dense && kExtras == Extras::general) {
      if (!has_rare_option)
        return start_forward<HopperForward<T, 64, kBias, Extras::dropout>, 64>(forward, p);
    }
    start_forward<HopperForward<T, kWidth, kBias, kExtras>, kWidth>(forward, p);
  });
}

}  // namespace heed::flash
