// Fused neighborhood attention on the GPU. Backward goes once by queries, for dq and the bias, and once by
// keys over the inverse neighborhoods, so that dk and dv need no atomics and no scratch.
#include <optional>

#include "kernels/attention/neighborhood/walk.cuh"
#include "kernels/attention/softmax/tiers.h"

namespace heed {
namespace {

enum class Walk { forward, by_queries, by_keys };

// The warps for which a multiprocessor has registers, if none is to spill in a step.
template <class Products>
constexpr int resident_warps(Walk walk) {
  if (std::is_same_v<Products, FloatProducts<64>>)
    return walk == Walk::forward ? 16 : walk == Walk::by_queries ? 12 : 8;
  if (std::is_same_v<Products, FloatProducts<32>>) return walk == Walk::by_keys ? 12 : 16;
  if (Products::kSlice == 32) return walk == Walk::forward ? 20 : 16;
  if (Products::kSlice == 64) return walk == Walk::forward ? 16 : 12;
  return walk == Walk::forward ? 12 : 8;
}

template <class Products>
__global__ void __launch_bounds__(32 * resident_warps<Products>(Walk::forward), 1)
    forward_kernel(const __grid_constant__ GridProblem p, const __grid_constant__ BlockLayout layout,
                   const __grid_constant__ GridTokens out, float* lse) {
  if constexpr (Products::kExists) {
    extern __shared__ uint4 memory[];
    GridWalk<Products, false> walk(p, layout, memory);
    if (!walk.patch.exists()) return;
    const Row row = walk.row();
    walk.fetch_rows(0, p.q, row);
    uint32_t seed[2] = {};
    if (p.dropout.is_active()) {
      const uint32_t own = p.dropout.seed(row.query_index(p));
      unrolled<2>([&](int i) { seed[i] = of_row(own, i); });
    }

    OnlineSoftmax<typename Products::Element, kTileRows, Products::kSlice> softmax;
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
          walk.products.add_weighted(softmax.sums, weights, 1);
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
template <class Products>
HEED_DEVICE void find_terms(QueryTerms (&own)[2], const GridProblem& p, const GridGradients& g,
                            const Row& row) {
  const int64_t query = row.query_index(p);
  const float lse = g.lse[query];
  const float half = Products::half_of_dot(g.out, row.offset(g.out), g.d_out, row.offset(g.d_out));
  const QueryTerms terms = g.terms_of(p, query, lse * kLog2E, half + exchange(half, kTileRows));
  if (row.writes()) g.terms[query] = terms;
  unrolled<2>([&](int i) { own[i] = {of_row(terms.lse, i), of_row(terms.delta, i), of_row(terms.seed, i)}; });
}

template <class Products, Walk kWalk>
__global__ void __launch_bounds__(32 * resident_warps<Products>(kWalk), 1)
    backward_kernel(const __grid_constant__ GridProblem p, const __grid_constant__ BlockLayout layout,
                    const __grid_constant__ GridGradients g) {
  constexpr bool kByKeys = kWalk == Walk::by_keys;
  if constexpr (Products::kExists) {
    extern __shared__ uint4 memory[];
    GridWalk<Products, kByKeys> walk(p, layout, memory);
    if (!walk.patch.exists()) return;
    const Row row = walk.row();
    walk.fetch_rows(0, kByKeys ? p.k : p.q, row);
    walk.fetch_rows(1, kByKeys ? p.v : g.d_out, row);

    QueryTerms own[2];
    const auto meanwhile = [&] {
      if constexpr (!kByKeys) find_terms<Products>(own, p, g, walk.row());
    };
    typename Products::Sums d_first, d_second;  // dq, or dk and dv
    const auto step = [&](auto options) {
      auto weights = walk.scores(options);
      typename Products::Scores d_scores;
      walk.products.find_dots(d_scores, 1);
      const auto differentiate = [&](bool drops) {
        const auto terms = walk.terms(own, drops);
        const auto entries = walk.entries(drops);
        weights.for_each([&](float& value, int i, int j) {
          const float factor = drops ? p.dropout.factor(terms(i, j).seed, entries(i, j)) : 1;
          const float weight = power_of_two(fmaf(value, weights.unit, -terms(i, j).lse));
          d_scores(i, j) = weight * (d_scores(i, j) * factor - terms(i, j).delta);
          value = weight * factor;
        });
      };
      options.drops(p) ? differentiate(true) : differentiate(false);
      walk.products.add_weighted(d_first, d_scores, 0);
      if constexpr (kByKeys) {
        walk.products.add_weighted(d_second, weights, 1);
      } else if (options.has_table(p)) {
        walk.add_to_table(g.d_table, d_scores);
      }
    };
    walk.template for_each_step<2, 2>(kByKeys ? p.q : p.k, kByKeys ? g.d_out : p.v,
                                      kByKeys ? g.terms : nullptr, meanwhile, step);

    d_first.for_each([&](float& value, int, int) { value *= p.scale; });
    const Row written = walk.row();
    walk.write(kByKeys ? g.dk : g.dq, d_first, written);
    if constexpr (kByKeys) walk.write(g.dv, d_second, written);
  }
}

std::string why_not_portable(const NeighborhoodCall& call) {
  const DType dtype = call.q.dtype();
  if (requested_kernel() == "plain") return "HEED_ATTENTION is plain";
  if (const int arch = usable_arch(); arch < (dtype == DType::f16 ? 75 : 80))
    return message("sm_", arch, " has no tensor cores for ", dtype);
  if (dtype == DType::f32) return "the tensors are fp32";
  return std::max(call.q.size(-1), call.v.size(-1)) > 128 ? "the head size is above 128" : "";
}

// Calls run(std::type_identity<Products>).
template <class Run>
void with_products(const GridProblem& p, bool is_portable, const Run& run) {
  const int width = std::max(p.q.width, p.v.width);
  const auto with_width = [&]<class T>(T) {
    if (width <= 32) return run(std::type_identity<HalfProducts<T, 32>>());
    if (width <= 64) return run(std::type_identity<HalfProducts<T, 64>>());
    run(std::type_identity<HalfProducts<T, 128>>());
  };
  if (!is_portable && width <= 32) return run(std::type_identity<FloatProducts<32>>());
  if (!is_portable) return run(std::type_identity<FloatProducts<64>>());
  p.q.dtype == DType::f16 ? with_width(Float16()) : with_width(BFloat16());
}

void align(std::initializer_list<Tensor*> tensors) {
  for (Tensor* x : tensors) {
    if (!GridTokens(*x).is_aligned) *x = aligned_copy(*x);
  }
}

void run_forward(NeighborhoodForward forward, bool is_portable) {
  NeighborhoodCall& call = forward.call = with_plain_table(forward.call);
  if (is_portable) align({&call.q, &call.k, &call.v});
  const GridProblem p(call);
  with_products(p, is_portable, [&]<class Products>(std::type_identity<Products>) {
    const BlockLayout layout = block_layout<Products>(
        p, {false, resident_warps<Products>(Walk::forward), {p.q.width, p.v.width}, p.v.width});
    start("neighborhood attention", forward_kernel<Products>, layout.grid, p, layout, GridTokens(forward.out),
          forward.lse.data<float>());
  });
}

template <class Products, Walk kWalk>
void start_backward(const GridProblem& p, const GridGradients& g) {
  constexpr bool kByKeys = kWalk == Walk::by_keys;
  const int result_width = kByKeys ? std::max(g.dk.width, g.dv.width) : std::max(g.dq.width, 1);
  if (result_width == 0) return;
  const BlockLayout layout = block_layout<Products>(p, {.by_keys = kByKeys,
                                                        .resident_warps = resident_warps<Products>(kWalk),
                                                        .widths = {p.q.width, p.v.width},
                                                        .result_width = result_width,
                                                        .sums_table = !kByKeys && g.d_table});
  start("neighborhood attention", backward_kernel<Products, kWalk>, layout.grid, p, layout, g);
}

bool needs_exact_output(const NeighborhoodCall& call) {
  const Geometry geometry =
      GridProblem({.q = call.q, .k = call.k, .neighborhood = call.neighborhood}).geometry;
  const Point keys =
      point_of([&](int a) { return std::min(geometry.axes[a].window, geometry.axes[a].group_size(0)); });
  return call.q.dtype() != DType::f32 && volume_of(keys) <= kFewKeys;
}

// A wide window on a sequence fills the large tiles of softmax attention's Hopper tier. This is its call, if
// it takes one. Unless it is causal, the window must also shift.
std::optional<AttentionCall> as_wide_window(const NeighborhoodCall& call) {
  constexpr int64_t kWide = 96;
  const std::string_view first = requested_kernel();
  if (call.q.rank() != 4 || call.dropout || !(first.empty() || first == "hopper")) return {};
  const Neighborhood& n = call.neighborhood;
  if (std::min(n.window[0], call.q.size(2)) < kWide || n.dilation[0] != 1 || n.stride[0] != 1) return {};
  const int64_t left = n.causal[0] ? n.window[0] - 1 : n.window[0] / 2;
  const AttentionCall wide = {.q = call.q,
                              .k = call.k,
                              .v = call.v,
                              .relative_bias = call.relative_bias,
                              .documents = call.documents,
                              .window_left = left,
                              .window_right = n.window[0] - 1 - left,
                              .scale = call.scale,
                              .deterministic = call.deterministic};
  const bool is_taken = flash::hopper_forward_refusal({call.q, {}, wide}, TierTarget::current()).empty();
  return is_taken ? std::optional(wide) : std::nullopt;
}

}  // namespace

AttentionKernel gpu_neighborhood_kernel(const NeighborhoodCall& call) {
  if (as_wide_window(call)) return {"hopper", ""};
  const std::string reason = why_not_portable(call);
  return {reason.empty() ? "portable" : splits_floats() ? "split" : "plain", reason};
}

void NeighborhoodForward::cuda() const {
  const auto wide = as_wide_window(call);
  if (wide && flash::has_aligned_rows(out))
    return flash::hopper_forward({out, lse, *wide}, !call.neighborhood.causal[0]);
  run_forward(*this, why_not_portable(call).empty());
}

void NeighborhoodBackward::cuda() const {
  if (const auto wide = as_wide_window(call)) {
    const AttentionBackward whole = {dq, dk, dv, {}, d_relative_bias, d_out, d_lse, out, lse, *wide};
    if (!is_dry_run() && flash::hopper_backward_refusal(whole, TierTarget::current()).empty())
      return flash::hopper_backward(whole, !call.neighborhood.causal[0]);
  }
  NeighborhoodBackward backward = *this;
  const bool is_exact = needs_exact_output(call), is_portable = !is_exact && why_not_portable(call).empty();
  if (is_exact) {
    backward.out = Tensor::empty(out.shape(), DType::f32, Device::cuda);
    backward.lse = empty_like(lse);
  }
  if (is_portable)
    align({&backward.call.q, &backward.call.k, &backward.call.v, &backward.d_out, &backward.out});
  if (is_dry_run()) return;
  if (is_exact) run_forward({backward.out, backward.lse, call}, false);
  with_gradients(backward, [&](const GridProblem& p, const GridGradients& g) {
    with_products(p, is_portable, [&]<class Products>(std::type_identity<Products>) {
      start_backward<Products, Walk::by_queries>(p, g);
      start_backward<Products, Walk::by_keys>(p, g);
    });
  });
}

}  // namespace heed
