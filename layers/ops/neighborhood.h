// Tokens are [batch, heads, length, size], and lie row-major on `grid`.
#pragma once

#include "kernels/attention/neighborhood/neighborhood.h"
#include "layers/ops/attention.h"

namespace heed {

// [batch, heads, length, ...] as [batch, heads, *grid, ...], which the kernels take. It never copies.
Tensor on_grid(const Tensor& x, const Shape& grid);

// The q, k and v of `options` are ignored, and `extras` takes no dense bias. It takes sinks and memory keys
// unless neighborhood::needs_exact_output().
Attended neighborhood_attention(const Heads& heads, const Shape& grid, const NeighborhoodCall& options,
                                const AttentionExtras& extras = {});

// Unscaled scores plus the bias, with a slot for each key of the window. Slots that hold no key are -∞.
Var neighborhood_qk(const Var& q, const Var& k, const Shape& grid, const Neighborhood& neighborhood,
                    const Var& relative_bias = {});

// Sums the values by weights in such slots.
Var neighborhood_av(const Var& weights, const Var& v, const Shape& grid, const Neighborhood& neighborhood);

}  // namespace heed
