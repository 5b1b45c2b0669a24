// The checks of the arguments, and their translation into a GridProblem.
#include "kernels/attention/heads.h"
#include "kernels/attention/neighborhood/problem.h"
#include "kernels/map.h"
#include "kernels/sum.h"

namespace heed {
namespace neighborhood {
namespace {

constexpr const char* kOp = "neighborhood attention: ";

Shape grid_of(const Tensor& x) { return {x.shape().begin() + 2, x.shape().end() - 1}; }
Shape without_width(const Tensor& x) { return {x.shape().begin(), x.shape().end() - 1}; }

template <class Values>
Values for_each_axis(const char* name, const Values& values, const Shape& grid) {
  require(values.size() == 1 || values.size() == grid.size(), kOp, name,
          " must be one value, or one for each axis of the grid ", grid, ", got ", values);
  return values.size() == 1 ? Values(grid.size(), values[0]) : values;
}

void check_tokens(const char* name, const Tensor& x, const Tensor& model) {
  require(x && x.rank() >= 4 && x.rank() <= 3 + kAxes && is_float(x.dtype()), kOp, name,
          " must be [batch, heads, *grid, dim] with a grid of 1 to 3 axes, in fp32, bf16 or fp16, got ", x);
  require(x.size(1) >= 1 && x.size(1) <= kLongestSequence, kOp, name, " must have 1 to ", kLongestSequence,
          " heads, got ", x);
  require(x.dtype() == model.dtype() && x.device() == model.device() && x.size(0) == model.size(0) &&
              grid_of(x) == grid_of(model),
          kOp, name, " must have the dtype, device, batch and grid of ", model, ", got ", x);
}

// `x` has heads that those of `queries` may share.
void check_features(const char* name, const Tensor& x, const Tensor& queries) {
  check_tokens(name, x, queries);
  require(x.size(-1) >= 1 && x.size(-1) <= kLargestHead, kOp, "the head size of ", name, " must be 1 to ",
          kLargestHead, ", got ", x.size(-1));
  require(queries.size(1) % x.size(1) == 0, kOp, "the heads of ", name, " must divide ", queries.size(1),
          ", got ", x.size(1));
}

void check_table(const Tensor& table, const Tensor& q, const Shape& window) {
  if (!table) return;
  Shape shape = {q.size(1)};
  for (const int64_t keys : window) shape.push_back(2 * keys - 1);
  require(table.shape() == shape && (table.dtype() == q.dtype() || table.dtype() == DType::f32) &&
              table.device() == q.device(),
          kOp, "relative_bias must be ", shape, " (the heads, then 2 × window - 1 on each axis) on ",
          q.device(), ", in fp32 or the dtype of q, got ", table);
  require(table.count() <= INT32_MAX, kOp, "relative_bias must have at most ", INT32_MAX, " entries, got ",
          table);
}

// Returns the window.
Shape check_scores(const Tensor& q, const Tensor& k, const Tensor& table, const Neighborhood& neighborhood) {
  check_features("q", q, q);
  check_features("k", k, q);
  require(k.size(-1) == q.size(-1), kOp, "k must have the head size of q, ", q.shape(), ", got ", k.shape());
  const Shape window = neighborhood.on(grid_of(q)).window;
  check_table(table, q, window);
  return window;
}

Device check_call(const NeighborhoodCall& call) {
  const Tensor& q = call.q;
  check_scores(q, call.k, call.relative_bias, call.neighborhood);
  check_features("v", call.v, q);
  require(call.v.size(1) == call.k.size(1), kOp, "v must have the heads of k, ", call.k.shape(), ", got ",
          call.v.shape());
  const Tensor& ids = call.documents;
  require(!ids || (q.rank() == 4 && ids.shape() == Shape{q.size(0), q.size(2)} && holds_integers(ids) &&
                   ids.device() == q.device()),
          kOp, "documents must be int32 or int64 [batch, length] for a grid of one axis, got ", ids, " for ",
          q);
  require(std::isfinite(call.scale), kOp, "scale must be finite, got ", call.scale);
  check_softcap(call.softcap);
  return q.device();
}

Device check_results(const NeighborhoodCall& call, const Tensor& out, const Tensor& lse) {
  const Device device = check_call(call);
  call.dropout.check(device);
  require(call.dropout.examples > 0 && (!call.dropout || call.q.size(0) % call.dropout.examples == 0), kOp,
          "the batch, ", call.q.size(0), ", must be a multiple of dropout's examples, got ",
          call.dropout.examples);
  require_like("out", out, with_width(call.q.shape(), call.v.size(-1)), call.q);
  require_dense("neighborhood attention: lse", lse, without_width(call.q), DType::f32, device);
  return device;
}

Geometry geometry_of(const NeighborhoodCall& call) {
  const Shape grid = grid_of(call.q);
  const Neighborhood n = call.neighborhood.on(grid);
  Geometry geometry = {.documents = Strided(call.documents)};
  for (size_t i = 0; i < grid.size(); ++i) {
    // A causal axis may have a dilation past its length, which leaves each token alone, as that length does.
    const int64_t dilation = std::min(n.dilation[i], std::max<int64_t>(grid[i], 1));
    geometry.axes[kAxes - grid.size() + i] = {static_cast<int>(grid[i]), static_cast<int>(n.window[i]),
                                              static_cast<int>(dilation), static_cast<int>(n.stride[i]),
                                              n.causal[i]};
  }
  return geometry;
}

// A causal window counts whole, though the first queries see less.
double keys_seen(const NeighborhoodCall& call) {
  return static_cast<double>(count_of(call.neighborhood.on(grid_of(call.q)).window));
}

}  // namespace

GridTokens::GridTokens(const Tensor& x) {
  if (!x) return;
  const auto step = [&](int axis) { return x.size(axis) == 1 ? 0 : x.stride(axis); };
  data = x.raw();
  dtype = x.dtype();
  width = static_cast<int>(x.size(-1));
  std::ranges::copy(std::array{step(0), step(1), step(-2), width == 1 ? 1 : x.stride(-1)}, stride);
  if (x.rank() > 4) line_stride = step(-3);
  if (x.rank() > 5) plane_stride = step(-4);
  is_aligned = has_aligned_rows() && (plane_stride | line_stride) * size_of(dtype) % 16 == 0;
}

GridProblem::GridProblem(const NeighborhoodCall& call)
    : batch(call.q.size(0)),
      heads(static_cast<int>(call.q.size(1))),
      key_heads(static_cast<int>(call.k.size(1))),
      group(heads / key_heads),
      scale(call.scale),
      softcap(call.softcap),
      q(call.q),
      k(call.k),
      v(call.v),
      geometry(geometry_of(call)),
      table(call.relative_bias.data<float>()),
      dropout(call.dropout, rows_of(call.q)) {}

NeighborhoodCall with_plain_table(NeighborhoodCall call) {
  if (call.relative_bias) call.relative_bias = contiguous(cast(call.relative_bias, DType::f32));
  return call;
}

NeighborhoodCall call_of(const NeighborhoodScores& scores) {
  return with_plain_table({.q = scores.q,
                           .k = scores.k,
                           .relative_bias = scores.relative_bias,
                           .neighborhood = scores.neighborhood});
}

NeighborhoodCall call_of(const NeighborhoodSum& sum) {
  return {.q = sum.to_keys ? sum.x : sum.out,
          .k = sum.to_keys ? sum.out : sum.x,
          .neighborhood = sum.neighborhood};
}

void fill_unused_slots(const NeighborhoodScores& scores) {
  if (std::ranges::count(scores.neighborhood.causal, true) > 0) fill(scores.out, scores.unused);
}

void sum_into_table(const Tensor& table, bool is_exact,
                    const std::function<void(const GridTableSums&)>& add) {
  if (!table) return add({});
  constexpr int64_t kMostBytes = 4 << 20;
  const Device device = table.device();
  const int64_t fitting = kMostBytes / table.count() / (is_exact ? 8 * ExactSum::kWords : 4);
  const unsigned copies =
      device == Device::cpu ? 1 : std::bit_floor<unsigned>(std::clamp<int64_t>(fitting, 1, 64));
  const Tensor totals = Tensor::zeros({copies, table.count()}, DType::f32, device);
  const Tensor sums =
      is_exact ? Tensor::zeros({totals.count(), ExactSum::kWords}, DType::i64, device) : totals;
  add({sums.raw(), copies, is_exact});
  if (is_exact) launch(ExactTotals{totals, sums});
  copy(table, reshape(sum_to(totals, {table.count()}), table.shape()));
}

void with_gradients(const NeighborhoodBackward& backward,
                    const std::function<void(const GridProblem&, const GridGradients&)>& run) {
  const NeighborhoodCall call = with_plain_table(backward.call);
  const Tensor d_lse = backward.d_lse ? contiguous(backward.d_lse) : Tensor();
  const Tensor terms = Tensor::empty({backward.lse.count(), sizeof(QueryTerms)}, DType::u8, call.q.device());
  const bool is_exact = call.q.device() == Device::cpu || call.deterministic || numerics().deterministic;
  sum_into_table(backward.d_relative_bias, is_exact, [&](const GridTableSums& d_table) {
    run(GridProblem(call), {GridTokens(backward.dq), GridTokens(backward.dk), GridTokens(backward.dv),
                            GridTokens(backward.d_out), GridTokens(backward.out), backward.lse.data<float>(),
                            d_lse.data<float>(), static_cast<QueryTerms*>(terms.raw()), d_table});
  });
}

}  // namespace neighborhood

using namespace neighborhood;

Neighborhood Neighborhood::on(const Shape& grid) const {
  require(!grid.empty() && grid.size() <= kAxes, kOp, "the grid must have 1 to 3 axes, got ", grid);
  Neighborhood each = {for_each_axis("window", window, grid), for_each_axis("dilation", dilation, grid),
                       for_each_axis("stride", stride, grid), for_each_axis("causal", causal, grid)};
  int64_t tokens = 1, keys = 1;
  for (size_t i = 0; i < grid.size(); ++i) {
    const int64_t k = each.window[i], d = each.dilation[i], s = each.stride[i];
    require(k >= 1 && d >= 1, kOp, "window and dilation must be at least 1, got ", window, " and ", dilation);
    require(s >= 1 && s <= k, kOp, "stride must be from 1 to the window, ", k, ", got ", s);
    require(each.causal[i] || k <= grid[i] / d, kOp, "window ", k, " with dilation ", d,
            " does not fit an axis of length ", grid[i], " in the grid ", grid,
            "; window × dilation must be at most that length");
    require(grid[i] <= kLongestSequence / tokens && k <= kLongestSequence / keys, kOp,
            "the grid and the window must each hold at most ", kLongestSequence, " tokens, got ", grid,
            " and ", each.window);
    tokens *= std::max<int64_t>(grid[i], 1);
    keys *= k;
  }
  return each;
}

Device NeighborhoodForward::check() const { return check_results(call, out, lse); }

Device NeighborhoodBackward::check() const {
  const Device device = check_results(call, out, lse);
  check_softmax_gradients(*this);
  check_gradient("the gradient of relative_bias", d_relative_bias, call.relative_bias);
  return device;
}

Cost NeighborhoodForward::cost() const { return forward_cost(*this, keys_seen(call)); }
Cost NeighborhoodBackward::cost() const { return backward_cost(*this, keys_seen(call)); }

void NeighborhoodForward::cuda() const { kTiers.forward(*this); }
void NeighborhoodBackward::cuda() const { kTiers.backward(*this); }

int64_t NeighborhoodBackward::scratch() const {
  return out.device() == Device::cpu ? 0 : kTiers.scratch(*this, TierTarget::current());
}

Device NeighborhoodScores::check() const {
  const Shape window = check_scores(q, k, relative_bias, neighborhood);
  require_like("the scores", out, with_width(q.shape(), count_of(window)), q);
  return q.device();
}

Device NeighborhoodSum::check() const {
  check_tokens("weights", weights, weights);
  check_features(to_keys ? "q" : "v", x, weights);
  const Shape window = neighborhood.on(grid_of(weights)).window;
  require(weights.size(-1) == count_of(window), kOp, "weights must have a slot for each of the ",
          count_of(window), " keys of the window ", window, ", got ", weights);
  check_features("out", out, weights);
  require(out.size(-1) == x.size(-1) && (to_keys ? x : out).size(1) == weights.size(1), kOp, "weights ",
          weights, " cannot turn ", x, " into ", out);
  require(!table || !to_keys, kOp, "a sum to the keys gives no table");
  check_table(table, weights, window);
  return weights.device();
}

AttentionKernel neighborhood_kernel(const NeighborhoodCall& call) {
  return check_call(call) == Device::cpu ? cpu_kernel() : report(call, TierTarget::current());
}

}  // namespace heed
