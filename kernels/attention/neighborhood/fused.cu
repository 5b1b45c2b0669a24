// Fused neighborhood attention on the GPU. Backward goes once by queries, for dq and the bias, and once by
// keys over the inverse neighborhoods, so that dk and dv need no atomics and no scratch.
#include "kernels/attention/neighborhood/walk.cuh"

namespace heed::neighborhood {
namespace {

enum class Walk { forward, by_queries, by_keys };

// The warps for which a multiprocessor has registers, if none is to spill in a step.
template <class Matmuls>
constexpr int resident_warps(Walk walk) {
  if (std::is_same_v<Matmuls, FloatMatmuls<64>>)
    return walk == Walk::forward ? 16 : walk == Walk::by_queries ? 12 : 8;
  if (std::is_same_v<Matmuls, FloatMatmuls<32>>) return walk == Walk::by_keys ? 12 : 16;
  if (Matmuls::kSlice == 32) return walk == Walk::forward ? 20 : 16;
  if (Matmuls::kSlice == 64) return walk == Walk::forward ? 16 : 12;
  return walk == Walk::forward ? 12 : 8;
}

template <class Matmuls>
__global__ void __launch_bounds__(32 * resident_warps<Matmuls>(Walk::forward), 1)
    forward_kernel(const __grid_constant__ GridProblem p, const __grid_constant__ BlockLayout layout,
                   const __grid_constant__ GridTokens out, float* lse) {
  if constexpr (Matmuls::kExists) {
    extern __shared__ uint4 memory[];
    GridWalk<Matmuls, false> walk(p, layout, memory);
    if (!walk.patch.exists()) return;
    const Row row = walk.row();
    walk.fetch_rows(0, p.q, row);
    uint32_t seed[2] = {};
    if (p.dropout.is_active()) {
      const uint32_t own = p.dropout.seed(row.query_index(p));
      unrolled<2>([&](int i) { seed[i] = of_row(own, i); });
    }

    OnlineSoftmax<typename Matmuls::Element, kTileRows, Matmuls::kSlice> softmax;
    walk.template for_each_step<2, 1>(
        p.k, p.v, nullptr, [] {},
        [&](auto options) {
          auto weights = walk.scores(options);
          softmax.step(weights, [] {});
          if (options.drops(p)) {
            const auto entries = walk.entries();
            weights.for_each([&](float& value, int i, int j) {
              value = p.dropout.keeps(seed[i], entries(i, j)) ? value : 0;
            });
          }
          walk.matmuls.add_weighted(softmax.sums, weights, 1);
        });
    float lses[2];
    unrolled<2>(
        [&](int i) { lses[i] = __shfl_sync(~0U, softmax.finish(i, p.dropout.scale), lane() % 8 * 4); });
    const Row written = walk.row();
    if (written.writes()) lse[written.query_index(p)] = lane() < 8 ? lses[0] : lses[1];
    walk.write(out, softmax.sums, written);
  }
}

// The terms of this lane's two queries, with the lse times log2(e). They are also kept for the walk by keys.
template <class Matmuls>
HEED_DEVICE void find_terms(QueryTerms (&own)[2], const GridProblem& p, const GridGradients& g,
                            const Row& row) {
  const int64_t query = row.query_index(p);
  const float lse = g.lse[query];
  const float half = Matmuls::half_of_dot(g.out, row.offset(g.out), g.d_out, row.offset(g.d_out));
  const QueryTerms terms = g.terms_of(p, query, lse * kLog2E, half + exchange(half, kTileRows));
  if (row.writes()) g.terms[query] = terms;
  unrolled<2>([&](int i) {
    own[i] = {{of_row(terms.lse, i), of_row(terms.delta, i)}, of_row(terms.seed, i)};
  });
}

template <class Matmuls, Walk kWalk, Extras... kOnly>
__global__ void __launch_bounds__(32 * resident_warps<Matmuls>(kWalk), 1)
    backward_kernel(const __grid_constant__ GridProblem p, const __grid_constant__ BlockLayout layout,
                    const __grid_constant__ GridGradients g) {
  constexpr bool kByKeys = kWalk == Walk::by_keys;
  if constexpr (Matmuls::kExists) {
    extern __shared__ uint4 memory[];
    GridWalk<Matmuls, kByKeys> walk(p, layout, memory);
    if (!walk.patch.exists()) return;
    const Row row = walk.row();
    walk.fetch_rows(0, kByKeys ? p.k : p.q, row);
    walk.fetch_rows(1, kByKeys ? p.v : g.d_out, row);

    QueryTerms own[2];
    const auto meanwhile = [&] {
      if constexpr (!kByKeys) find_terms<Matmuls>(own, p, g, walk.row());
    };
    typename Matmuls::Sums d_first, d_second;  // dq, or dk and dv
    const auto step = [&](auto options) {
      auto weights = walk.scores(options);
      typename Matmuls::Scores d_scores;
      walk.matmuls.find_dots(d_scores, 1);
      const auto differentiate = [&](bool drops) {
        const auto terms = walk.terms(own, drops);
        const auto entries = walk.entries(drops);
        weights.for_each([&](float& value, int i, int j) {
          const float factor = drops ? p.dropout.factor(terms(i, j).seed, entries(i, j)) : 1;
          value = weight_of(value, weights.unit, -terms(i, j).lse);
          // At a huge scale, a score's last bit alone could make its weight infinite.
          if (std::is_same_v<typename Matmuls::Element, float>) value = value > 2 ? 1 : value;
          softmax_backward(value, d_scores(i, j), factor, terms(i, j).delta);
        });
      };
      options.drops(p) ? differentiate(true) : differentiate(false);
      auto d_dots = d_scores;
      if (options.caps(p)) walk.chain_softcap(d_dots);
      walk.matmuls.add_weighted(d_first, d_dots, 0);
      if constexpr (kByKeys) {
        walk.matmuls.add_weighted(d_second, weights, 1);
      } else if (options.has_table(p)) {
        walk.add_to_table(g.d_table, d_scores);
      }
    };
    walk.template for_each_step<2, 2, kOnly...>(kByKeys ? p.q : p.k, kByKeys ? g.d_out : p.v,
                                                kByKeys ? g.terms : nullptr, meanwhile, step);

    d_first.for_each([&](float& value, int, int) { value *= p.scale; });
    const Row written = walk.row();
    walk.write(kByKeys ? g.dk : g.dq, d_first, written);
    if constexpr (kByKeys) walk.write(g.dv, d_second, written);
  }
}

// Calls run(std::type_identity<Matmuls>).
template <class Run>
void with_matmuls(const GridProblem& p, Arithmetic arithmetic, const Run& run) {
  const int width = std::max(p.q.width, p.v.width);
  if (arithmetic != Arithmetic::half) return with_float_matmuls(width, run);
  const auto with_width = [&]<class T>(T) {
    if (width <= 32) return run(std::type_identity<HalfMatmuls<T, 32>>());
    if (width <= 64) return run(std::type_identity<HalfMatmuls<T, 64>>());
    run(std::type_identity<HalfMatmuls<T, 128>>());
  };
  p.q.dtype == DType::f16 ? with_width(Float16()) : with_width(BFloat16());
}

template <class Matmuls, Walk kWalk>
void start_walk(const GridProblem& p, const GridGradients& g, Arithmetic arithmetic) {
  constexpr bool kByKeys = kWalk == Walk::by_keys;
  const KernelNeeds needs = {
      .by_keys = kByKeys,
      .resident_warps = resident_warps<Matmuls>(kWalk),
      .widths = {p.q.width, p.v.width},
      .result_width = kByKeys ? std::max(g.dk.width, g.dv.width) : std::max(g.dq.width, 1),
      .sums_table = !kByKeys && g.d_table};
  if (needs.result_width == 0) return;
  const BlockLayout layout = block_layout<Matmuls>(p, arithmetic, needs);
  const auto run = [&](auto kernel) { start("neighborhood attention", kernel, layout.grid, p, layout, g); };
  if constexpr (kByKeys && Matmuls::kSlice > 32) {
    const Extras extras = extras_of(p, layout);
    run(extras == Extras::none    ? backward_kernel<Matmuls, kWalk, Extras::none>
        : extras == Extras::table ? backward_kernel<Matmuls, kWalk, Extras::table>
                                  : backward_kernel<Matmuls, kWalk, Extras::any>);
  } else {
    run(backward_kernel<Matmuls, kWalk>);
  }
}

}  // namespace

void start_forward(const GridProblem& p, const NeighborhoodForward& forward, Arithmetic arithmetic) {
  with_matmuls(p, arithmetic, [&]<class Matmuls>(std::type_identity<Matmuls>) {
    const BlockLayout layout = block_layout<Matmuls>(
        p, arithmetic, {false, resident_warps<Matmuls>(Walk::forward), {p.q.width, p.v.width}, p.v.width});
    start("neighborhood attention", forward_kernel<Matmuls>, layout.grid, p, layout, GridTokens(forward.out),
          forward.lse.data<float>());
  });
}

void start_backward(const GridProblem& p, const GridGradients& g, Arithmetic arithmetic) {
  with_matmuls(p, arithmetic, [&]<class Matmuls>(std::type_identity<Matmuls>) {
    start_walk<Matmuls, Walk::by_queries>(p, g, arithmetic);
    start_walk<Matmuls, Walk::by_keys>(p, g, arithmetic);
  });
}

}  // namespace heed::neighborhood
