// Which calls each of the GPU's tiers takes, what it prepares, and the scratch of its backward.
#include "kernels/attention/softmax/tiers.h"

#include "kernels/attention/neighborhood/problem.h"

namespace heed::neighborhood {
namespace {

using Forward = NeighborhoodForward;
using Backward = NeighborhoodBackward;

// hopper: a wide window on a sequence fills the large tiles of flash's tier. Unless it is causal, the window
// must shift at either end.

bool shifts(const NeighborhoodCall& call) { return !call.neighborhood.causal[0]; }

AttentionCall as_flash(const NeighborhoodCall& call) {
  const int64_t window = call.neighborhood.window[0], left = shifts(call) ? window / 2 : window - 1;
  return {.q = call.q,
          .k = call.k,
          .v = call.v,
          .relative_bias = call.relative_bias,
          .documents = call.documents,
          .window_left = left,
          .window_right = window - 1 - left,
          .scale = call.scale,
          .deterministic = call.deterministic,
          .softcap = call.softcap};
}
AttentionForward as_flash(const Forward& f) { return {f.out, f.lse, as_flash(f.call)}; }
AttentionBackward as_flash(const Backward& b) {
  return {b.dq, b.dk, b.dv, {}, b.d_relative_bias, b.d_out, b.d_lse, b.out, b.lse, as_flash(b.call)};
}

template <class Kernel, auto kFlashRefusal>
std::string hopper_refusal(const Kernel& kernel, const TierTarget& target) {
  constexpr int64_t kWide = 96;
  const Tensor& q = kernel.call.q;
  const Neighborhood& n = kernel.call.neighborhood;
  if (q.rank() != 4 || std::min(n.window[0], q.size(2)) < kWide || n.dilation[0] != 1 || n.stride[0] != 1)
    return "hopper needs a window of 96 neighbours on one axis";
  if (kernel.call.dropout) return "hopper would draw another dropout mask";
  return kFlashRefusal(as_flash(kernel), target);
}

// portable, split and plain: the walk in each Arithmetic.

template <class Kernel>
std::string portable_refusal(const Kernel& kernel, const TierTarget& target) {
  const NeighborhoodCall& call = kernel.call;
  if (call.q.dtype() == DType::f32) return "the tensors are fp32";
  if (std::max(call.q.size(-1), call.v.size(-1)) > 128) return "the head size is above 128";
  if (std::is_same_v<Kernel, Backward> && needs_exact_output(call))
    return "over so few keys a 16-bit output is too coarse for backward";
  return target.tensor_core_refusal(call.q.dtype());
}

template <class Kernel>
std::string split_refusal(const Kernel& /*kernel*/, const TierTarget& target) {
  return target.gpu.arch >= 80 ? "" : message("sm_", target.gpu.arch, " has no tensor cores for tf32");
}

void align(std::initializer_list<Tensor*> tensors) {
  for (Tensor* x : tensors) {
    if (!GridTokens(*x).is_aligned) *x = aligned_copy(*x);
  }
}

int64_t aligned_copies(const Backward& b, const TierTarget& /*target*/) {
  int64_t bytes = 0;
  for (const Tensor& x : {b.call.q, b.call.k, b.call.v, b.d_out, b.out})
    bytes += GridTokens(x).is_aligned ? 0 : rows_of(x) * round_up(x.size(-1), 8) * size_of(x.dtype());
  return bytes;
}

int64_t exact_output(const Backward& b, const TierTarget& /*target*/) {
  return needs_exact_output(b.call) ? (b.out.count() + b.lse.count()) * size_of(DType::f32) : 0;
}

template <Arithmetic kArithmetic>
void walk_forward(const Forward& forward) {
  NeighborhoodCall call = with_plain_table(forward.call);
  if (kArithmetic == Arithmetic::half) align({&call.q, &call.k, &call.v});
  if constexpr (kHasCuda) start_forward(GridProblem(call), forward, kArithmetic);
}

template <Arithmetic kArithmetic>
void walk_backward(const Backward& given) {
  Backward b = given;
  if (kArithmetic == Arithmetic::half) {
    align({&b.call.q, &b.call.k, &b.call.v, &b.d_out, &b.out});
  } else if (needs_exact_output(b.call)) {
    b.out = Tensor::empty(b.out.shape(), DType::f32, Device::cuda);
    b.lse = empty_like(b.lse);
    walk_forward<kArithmetic>({b.out, b.lse, b.call});
  }
  if constexpr (kHasCuda)
    with_gradients(b,
                   [](const GridProblem& p, const GridGradients& g) { start_backward(p, g, kArithmetic); });
}

constexpr std::array<Tier<Forward, Backward>, 4> kRows = {{
    {"hopper", hopper_refusal<Forward, flash::hopper_forward_refusal>,
     hopper_refusal<Backward, flash::hopper_backward_refusal>,
     [](const Backward& b, const TierTarget& target) { return flash::hopper_scratch(as_flash(b), target); },
     if_cuda(+[](const Forward& f) { flash::hopper_forward(as_flash(f), shifts(f.call)); }),
     if_cuda(+[](const Backward& b) { flash::hopper_backward(as_flash(b), shifts(b.call)); })},
    {"portable", portable_refusal, portable_refusal, aligned_copies, walk_forward<Arithmetic::half>,
     walk_backward<Arithmetic::half>},
    {"split", split_refusal, split_refusal, exact_output, walk_forward<Arithmetic::split>,
     walk_backward<Arithmetic::split>, /*is_fallback=*/true},
    {"plain", takes_all, takes_all, exact_output, walk_forward<Arithmetic::plain>,
     walk_backward<Arithmetic::plain>, /*is_fallback=*/true},
}};

}  // namespace

constexpr TierTable<Forward, Backward> kTiers = {kRows};

bool needs_exact_output(const NeighborhoodCall& call) {
  const Geometry geometry =
      GridProblem({.q = call.q, .k = call.k, .neighborhood = call.neighborhood}).geometry;
  const Point keys =
      point_of([&](int a) { return std::min(geometry.axes[a].window, geometry.axes[a].group_size(0)); });
  return call.q.dtype() != DType::f32 && volume_of(keys) <= kFewKeys;
}

// The pair has only the last two tiers.
Arithmetic pair_arithmetic() {
  const TierTarget target = TierTarget::current();
  const bool splits = target.first != "plain" && split_refusal(Forward(), target).empty();
  return splits ? Arithmetic::split : Arithmetic::plain;
}

AttentionKernel report(const NeighborhoodCall& call, const TierTarget& target) {
  Pool pool(Pool::Mode::dry);
  const AllocatorScope dry(pool);
  const Tensor out = Tensor::empty(with_width(call.q.shape(), call.v.size(-1)), call.q.dtype(), Device::cuda);
  const Backward backward = {
      empty_like(call.q), empty_like(call.k), empty_like(call.v), call.relative_bias, out, {}, out, {}, call};
  return kTiers.report({.out = out, .call = call}, &backward, target);
}

}  // namespace heed::neighborhood
