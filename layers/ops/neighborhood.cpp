#include "layers/ops/neighborhood.h"

#include "kernels/attention/softmax/extra_keys.h"
#include "kernels/math.h"
#include "layers/ops/gradient.h"

namespace heed {

Tensor on_grid(const Tensor& x, const Shape& grid) {
  if (!x) return x;
  require(x.rank() >= 3 && x.size(2) == count_of(grid), "neighborhood attention: ", x,
          " does not hold the tokens of the grid ", grid);
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + 2), grid.begin(), grid.end());
  return x.view(shape);
}

Attended neighborhood_attention(const Heads& heads, const Shape& grid, const NeighborhoodCall& options,
                                const AttentionExtras& extras) {
  require(!extras.bias, "neighborhood attention takes only a relative bias");
  const Tensor out = empty_heads(heads.q.value, heads.v.size(-1));
  const Tensor lse = Tensor::empty({out.size(0), out.size(1), out.size(2)}, DType::f32, out.device());
  NeighborhoodForward forward = {on_grid(out, grid), on_grid(lse, grid), options};
  forward.call.q = on_grid(heads.q.value, grid);
  forward.call.k = on_grid(heads.k.value, grid);
  forward.call.v = on_grid(heads.v.value, grid);
  if (extras.relative_bias) forward.call.relative_bias = extras.relative_bias.value;
  launch(forward);
  AttentionCall extra = with_inputs(
      {.scale = options.scale, .dropout = options.dropout, .softcap = options.softcap}, heads, extras);
  extra.relative_bias = {};  // It is the window's alone.
  if (extra.has_extra_keys()) {
    require(!neighborhood::needs_exact_output(forward.call),
            "neighborhood attention: in 16 bits, so small a window takes no sinks or memory keys; use "
            "merge_attention");
    launch(flash::MergeExtraKeys{{out, lse, extra}});
  }

  const auto backward = [=](const auto& d, const auto& arrived) {
    launch(NeighborhoodBackward{on_grid(d[0], grid), on_grid(d[1], grid), on_grid(d[2], grid), d[3],
                                on_grid(arrived[0], grid), on_grid(arrived[1], grid), forward.out,
                                forward.lse, forward.call});
    if (!extra.has_extra_keys()) return;
    const AttentionBackward rest = {.dq = d[0],
                                    .d_out = arrived[0],
                                    .d_lse = arrived[1],
                                    .out = out,
                                    .lse = lse,
                                    .call = extra,
                                    .d_sinks = d[4],
                                    .d_memory_keys = d[5],
                                    .d_memory_values = d[6]};
    launch(flash::DifferentiateExtraKeys{rest});
  };
  const std::vector grads = {heads.q.grad,
                             heads.k.grad,
                             heads.v.grad,
                             extras.relative_bias.grad,
                             extras.sinks.grad,
                             extras.memory_keys.grad,
                             extras.memory_values.grad};
  const std::vector<Var> results = record_kernel({out, lse}, grads, backward);
  return {results[0], extras.return_lse ? results[1] : Var()};
}

Var neighborhood_qk(const Var& q, const Var& k, const Shape& grid, const Neighborhood& neighborhood,
                    const Var& relative_bias) {
  const Tensor queries = on_grid(q.value, grid), keys = on_grid(k.value, grid);
  const Tensor scores = Tensor::empty(with_width(q.shape(), count_of(neighborhood.on(grid).window)),
                                      q.value.dtype(), q.value.device());
  launch(NeighborhoodScores{on_grid(scores, grid), queries, keys, relative_bias.value, neighborhood,
                            -kInfinity});
  const auto backward = [=](const auto& d, const auto& arrived) {
    const Tensor dq = on_grid(d[0], grid), dk = on_grid(d[1], grid), weights = on_grid(arrived[0], grid);
    if (dq || d[2]) launch(NeighborhoodSum{dq ? dq : empty_like(queries), d[2], weights, keys, neighborhood});
    if (dk) launch(NeighborhoodSum{dk, {}, weights, queries, neighborhood, true});
  };
  return record_kernel({scores}, {q.grad, k.grad, relative_bias.grad}, backward)[0];
}

Var neighborhood_av(const Var& weights, const Var& v, const Shape& grid, const Neighborhood& neighborhood) {
  const Tensor slots = on_grid(weights.value, grid), values = on_grid(v.value, grid);
  const Tensor out = empty_heads(weights.value, v.size(-1));
  launch(NeighborhoodSum{on_grid(out, grid), {}, slots, values, neighborhood});
  return record_kernel({out}, {weights.grad, v.grad}, [=](const auto& d, const auto& arrived) {
    const Tensor d_weights = on_grid(d[0], grid), dv = on_grid(d[1], grid), d_out = on_grid(arrived[0], grid);
    if (d_weights) launch(NeighborhoodScores{d_weights, d_out, values, {}, neighborhood, 0});
    if (dv) launch(NeighborhoodSum{dv, {}, slots, d_out, neighborhood, true});
  })[0];
}

}  // namespace heed
