// The checks, the tiers, and what each prepares.
#include <cmath>

#include "kernels/attention/gated/problem.h"
#include "kernels/attention/heads.h"
#include "kernels/sum.h"

namespace heed {
namespace gated {
namespace {

// x with a head for each of the call's.
Shape of_all_heads(const Tensor& x, const GatedCall& call) { return with_width(call.out_shape(), x.size(3)); }

bool has_dense_rows(const Tensor& x) { return x.size(3) == 1 || x.stride(3) == 1; }

// Whether TMA can reach it.
bool is_tileable(const Tensor& x) {
  return has_aligned_rows(x) && (x.size(2) == 1 || x.stride(2) > 0) && x.stride(1) >= 0 && x.stride(0) >= 0;
}

using Suits = bool (*)(const Tensor&);

// Where a body writes `result`: in place if it can.
Tensor destination(const Tensor& result, const Shape& shape, const Tensor& like,
                   Suits suits = has_dense_rows) {
  const bool fits = result && result.shape() == shape && result.dtype() == like.dtype() && suits(result);
  return fits ? result : Tensor::empty(shape, like.dtype(), like.device());
}

// Moves what a body wrote to `result`, summed over the heads of each group.
void deliver(const Tensor& result, const Tensor& written) {
  if (!result || result.raw() == written.raw()) return;
  if (result.shape() == written.shape()) return copy(result, written);
  if (written.device() == Device::cuda) {
    const Tensor sums = destination(result, result.shape(), written);
    if constexpr (kHasCuda) start_group_sums(sums, written);
    if (sums.raw() != result.raw()) copy(result, sums);
    return;
  }
  const int64_t batch = result.size(0), heads = result.size(1), length = result.size(2),
                size = result.size(3);
  const Tensor groups = cast(written, DType::f32).view({batch, heads, written.size(1) / heads, length, size});
  copy(result, sum_to(groups, {batch, heads, 1, length, size}).select(2, 0));
}

template <class Body>
void with_gradients(const GatedBackward& given, const Body& body, Suits suits = has_dense_rows) {
  GatedBackward b = given;
  b.dq = destination(given.dq, of_all_heads(b.call.q, b.call), b.call.q, suits);
  b.dk = destination(given.dk, of_all_heads(b.call.k, b.call), b.call.q, suits);
  b.dv = destination(given.dv, of_all_heads(b.call.v, b.call), b.call.q, suits);
  body(b);
  deliver(given.dq, b.dq), deliver(given.dk, b.dk), deliver(given.dv, b.dv);
}

// The error of 16-bit factors goes by the size of a sum's terms. Of many sums some are that large too, but a
// few may all cancel, as those of log_decay's gradient can on three tokens. Such small calls can afford fp32.
std::string few_sums_refusal(std::initializer_list<int64_t> counts) {
  constexpr int64_t kFewest = 64;
  const bool has_few =
      std::ranges::any_of(counts, [](int64_t count) { return count > 0 && count < kFewest; });
  return has_few ? message("a result has fewer than ", kFewest, " values") : "";
}

std::string few_sums_refusal(const GatedForward& f) {
  return few_sums_refusal({count_of(f.call.out_shape()), f.state ? f.state.count() : 0});
}

// It counts the gradients that are not asked for too, so that asking for one changes no other.
std::string few_sums_refusal(const GatedBackward& b) {
  const GatedCall& call = b.call;
  return few_sums_refusal({call.q.size(0) * call.heads() * call.q.size(2), call.k.count(), call.v.count(),
                           call.initial_state ? call.initial_state.count() : 0});
}

template <class Kernel>
std::string hopper_refusal(const Kernel& kernel, const TierTarget& target) {
  const GatedCall& call = kernel.call;
  if (!target.has_hopper) return "hopper needs an H100 or H200, and a build with 90a";
  const auto fits = [](const Tensor& x) { return x.size(3) % 8 == 0 && x.size(3) <= HopperPlan::kLargest; };
  const bool suits = call.q.dtype() == DType::bf16 && call.q.count() > 0 && fits(call.q) && fits(call.v);
  return suits && !call.reverse ? few_sums_refusal(kernel)
                                : "hopper needs bf16, head sizes in eights up to 128, and the tokens' order";
}

void make_tileable(std::initializer_list<Tensor*> inputs) {
  for (Tensor* x : inputs) {
    if (!is_tileable(*x)) *x = aligned_copy(*x);
  }
}

void hopper_forward(const GatedForward& given) {
  GatedForward f = given;
  make_tileable({&f.call.q, &f.call.k, &f.call.v});
  f.out = destination(given.out, given.out.shape(), f.call.q, is_tileable);
  if constexpr (kHasCuda) on_hopper::start_forward(f, HopperPlan(f.call, gpu_info()));
  deliver(given.out, f.out);
}

void hopper_backward(const GatedBackward& given) {
  GatedBackward b = given;
  make_tileable({&b.call.q, &b.call.k, &b.call.v, &b.d_out});
  const HopperPlan plan(b.call, gpu_info());
  if constexpr (kHasCuda)
    with_gradients(
        b, [&](const GatedBackward& all) { on_hopper::start_backward(all, plan); }, is_tileable);
}

// For each token, the elements of any copies of the inputs and gradients.
int64_t copied(const GatedCall& call, DType dtype) {
  const int64_t depth = round_up(call.q.size(3), 8), width = round_up(call.v.size(3), 8);
  if (dtype != call.q.dtype() || !has_aligned_rows(call.q) || !has_aligned_rows(call.v))
    return 4 * depth + 3 * width;
  return call.k.size(1) != call.heads() ? 2 * std::max(depth, width) : 0;
}

// A state for each chunk, and for each token four floats, and T unless dq has room for it.
int64_t hopper_scratch(const GatedBackward& b, const TierTarget& target) {
  const GatedCall& call = b.call;
  const HopperPlan plan(call, target.gpu);
  const int64_t of_token =
      8 + (call.beta && call.q.size(3) < Plan::kSide ? Plan::kSide : 0) + copied(call, DType::bf16);
  return call.q.size(0) * call.heads() * plan.chunks *
         (int64_t{plan.size} * plan.size + Plan::kSide * of_token) * size_of(DType::bf16);
}

template <class Kernel>
std::string portable_refusal(const Kernel& kernel, const TierTarget& target) {
  const GatedCall& call = kernel.call;
  if (std::string reason = target.tensor_core_refusal(call.q.dtype()); !reason.empty()) return reason;
  if (call.q.dtype() == DType::f16 && !call.beta)
    return "without the delta rule a state may outgrow the range of fp16";
  const int64_t bytes =
      std::max(Plan(call, Arithmetic::half, target.gpu).scan_tile_bytes() + Plan::kScanExtras,
               Plan::gradient_tile_bytes() + Plan::kGradientExtras);
  if (bytes <= target.gpu.shared_memory) return few_sums_refusal(kernel);
  return message("no tensor-core tile of this head size fits in ", target.gpu.shared_memory,
                 " bytes of shared memory");
}

template <class Kernel>
std::string split_refusal(const Kernel& /*kernel*/, const TierTarget& target) {
  return target.gpu.arch >= 80 ? "" : message("sm_", target.gpu.arch, " has no tensor cores for tf32");
}

void prepare(Arithmetic arithmetic, std::initializer_list<Tensor*> inputs) {
  for (Tensor* x : inputs) {
    if (arithmetic != Arithmetic::half) *x = cast(*x, DType::f32);
    if (arithmetic == Arithmetic::half ? !has_aligned_rows(*x) : x->stride(3) != 1) *x = aligned_copy(*x);
  }
}

template <Arithmetic kArithmetic>
void run_forward(const GatedForward& given) {
  GatedForward f = given;
  prepare(kArithmetic, {&f.call.q, &f.call.k, &f.call.v});
  f.out = destination(given.out, given.out.shape(), f.call.q);
  if constexpr (kHasCuda) start_forward(f, kArithmetic, Plan(f.call, kArithmetic, gpu_info()));
  deliver(given.out, f.out);
}

template <Arithmetic kArithmetic>
void run_backward(const GatedBackward& given) {
  GatedBackward b = given;
  prepare(kArithmetic, {&b.call.q, &b.call.k, &b.call.v, &b.d_out});
  const Plan plan(b.call, kArithmetic, gpu_info());
  if constexpr (kHasCuda)
    with_gradients(b, [&](const GatedBackward& all) { start_backward(all, kArithmetic, plan); });
}

// Two states for each chunk; P, Z, A, U and dU for each token; and any copies of the inputs and gradients.
template <Arithmetic kArithmetic>
int64_t scratch(const GatedBackward& b, const TierTarget& target) {
  const GatedCall& call = b.call;
  const DType dtype = kArithmetic == Arithmetic::half ? call.q.dtype() : DType::f32;
  const int64_t depth = round_up(call.q.size(3), 8), width = round_up(call.v.size(3), 8);
  const int64_t of_token = (call.beta ? 3 * Plan::kSide + 2 * width : Plan::kSide) + copied(call, dtype);
  const int64_t states = int64_t{2} * Plan(call, kArithmetic, target.gpu).chunks * depth * width;
  return call.q.size(0) * call.heads() * (states + call.q.size(2) * of_token) * size_of(dtype);
}

using Row = Tier<GatedForward, GatedBackward>;

template <Arithmetic kArithmetic>
constexpr Row tier(std::string_view name, decltype(Row::forward_refusal) forward_refusal,
                   decltype(Row::backward_refusal) backward_refusal) {
  return {name,
          forward_refusal,
          backward_refusal,
          scratch<kArithmetic>,
          run_forward<kArithmetic>,
          run_backward<kArithmetic>,
          kArithmetic != Arithmetic::half};
}

constexpr std::array kRows = {
    Row{"hopper", hopper_refusal, hopper_refusal, hopper_scratch, hopper_forward, hopper_backward},
    tier<Arithmetic::half>("portable", portable_refusal, portable_refusal),
    tier<Arithmetic::split>("split", split_refusal, split_refusal),
    tier<Arithmetic::plain>("plain", takes_all, takes_all)};
constexpr TierTable<GatedForward, GatedBackward> kTiers = {kRows};

void check_state(const char* name, const Tensor& state, const GatedCall& call) {
  require(!state || (state.shape() == call.state_shape() && state.dtype() == DType::f32 &&
                     state.device() == call.q.device()),
          "attention: ", name, " must be fp32 ", call.state_shape(), " on ", call.q.device(), ", got ",
          state);
}

}  // namespace

Tokens::Tokens(const Tensor& x, int64_t heads, bool reverse) : Strided(x) {
  if (!x) return;
  if (x.rank() == 3) std::rotate(stride, stride + 1, stride + 4);
  columns = x.rank() == 3 ? 1 : static_cast<int>(x.size(3));
  group = static_cast<int>(heads / std::max<int64_t>(1, x.size(1)));
  if (!reverse || x.size(2) == 0) return;
  data = at<char>((x.size(2) - 1) * stride[2] * size_of(dtype));
  stride[2] = -stride[2];
}

Problem::Problem(const GatedCall& call)
    : batch(call.q.size(0)),
      heads(call.heads()),
      length(static_cast<int>(call.q.size(2))),
      depth(static_cast<int>(call.q.size(3))),
      width(static_cast<int>(call.v.size(3))),
      scale(call.scale) {
  const auto tokens = [&](const Tensor& x) { return Tokens(x, heads, call.reverse); };
  q = tokens(call.q), k = tokens(call.k), v = tokens(call.v);
  beta = tokens(call.beta), log_decay = tokens(call.log_decay);
  if (call.documents) documents = tokens(call.documents.expand({1, batch, length}).transpose(0, 1));
}

Gradients::Gradients(const GatedBackward& b) {
  const auto tokens = [&](const Tensor& x) { return Tokens(x, b.call.heads(), b.call.reverse); };
  dq = tokens(b.dq), dk = tokens(b.dk), dv = tokens(b.dv), d_out = tokens(b.d_out);
  d_beta = tokens(b.d_beta), d_log_decay = tokens(b.d_log_decay);
}

Plan::Plan(const GatedCall& call, Arithmetic arithmetic, const GpuInfo& gpu)
    : parts(static_cast<int>(ceil_div(call.v.size(3), kSide))),
      chunks(static_cast<int>(ceil_div(call.q.size(2), kSide))) {
  const int64_t shallowest = arithmetic == Arithmetic::half    ? 64
                             : arithmetic == Arithmetic::split ? 128
                                                               : 256;
  depth = static_cast<int>(std::bit_ceil<uint64_t>(std::max(shallowest, call.q.size(3))));
  // A cut sequence takes three times the arithmetic, so it needs at least four segments to gain.
  constexpr int64_t kShortest = 8, kFewest = 4;
  const int64_t blocks = std::max<int64_t>(1, call.q.size(0) * call.heads() * parts);
  const int64_t most = std::min(int64_t{2} * gpu.multiprocessors / blocks, chunks / kShortest);
  segment_chunks = std::max(1, static_cast<int>(ceil_div(chunks, most >= kFewest ? most : 1)));
  segments = std::max(1, static_cast<int>(ceil_div(chunks, segment_chunks)));
}

HopperPlan::HopperPlan(const GatedCall& call, const GpuInfo& gpu)
    : size(std::max(call.q.size(3), call.v.size(3)) <= Plan::kSide ? Plan::kSide : kLargest),
      chunks(static_cast<int>(ceil_div(call.q.size(2), Plan::kSide))) {
  constexpr int kShortest = 8;
  const int64_t blocks = int64_t{gpu.multiprocessors} * kLargest / size;  // that keep the GPU busy
  const int64_t most = std::min<int64_t>(blocks / (call.q.size(0) * call.heads()), chunks / kShortest);
  segment_chunks = static_cast<int>(ceil_div(chunks, std::max<int64_t>(1, most)));
  segments = static_cast<int>(ceil_div(chunks, segment_chunks));
}

AttentionKernel report(const GatedCall& call, const TierTarget& target) {
  const GatedBackward backward = {.call = call};
  return kTiers.report({.call = call}, &backward, target);
}

// A pass on a GPU cannot wait for the answer about the range.
void check_gate(const char* name, const Tensor& gate, const Shape& shape, Device device, float low,
                float high) {
  if (!gate) return;
  require(gate.shape() == shape && is_float(gate.dtype()) && gate.device() == device, "attention: ", name,
          " must be ", shape, " on ", device, ": a float for each head and token, got ", gate);
  if (device != Device::cpu || is_dry_run()) return;
  for (const float x : contiguous(cast(gate, DType::f32)).to_vector<float>()) {
    if (x < low || x > high) refuse("attention: ", name, " must be from ", low, " to ", high, ", got ", x);
  }
}

}  // namespace gated

void GatedCall::check() const {
  if (beta) {
    require(q.rank() == 4 && k.shape() == q.shape(), "attention: the delta rule needs q and k of one shape, ",
            "[batch, heads, length, dim], got ", q, " and ", k);
    require(v.rank() == 4 && q.size(1) > 0 && v.size(1) > 0 && v.size(1) % q.size(1) == 0,
            "attention: the heads of v must be a multiple of the ", q.size(1), " heads of q and k, got ", v);
    check_heads(q, k, v.slice(1, 0, q.size(1)));
  } else {  // Lightning's `normalize` adds a column to v.
    check_heads(q, k, v.rank() == 4 && v.size(3) == kLargestHead + 1 ? v.slice(3, 0, kLargestHead) : v);
    require(q.size(2) == k.size(2), "attention: log_decay needs as many queries as keys");
  }
  const Shape gates = {q.size(0), heads(), q.size(2)}, tokens = {q.size(0), q.size(2)};
  gated::check_gate("beta", beta, gates, q.device(), 0, 2);
  gated::check_gate("log_decay", log_decay, gates, q.device(), -kInfinity, 0);
  require(!documents ||
              (documents.shape() == tokens && holds_integers(documents) && documents.device() == q.device()),
          "attention: documents must be int32 or int64 ", tokens, " on ", q.device(), ", got ", documents);
  gated::check_state("initial_state", initial_state, *this);
  require(std::isfinite(scale), "attention: scale must be finite, got ", scale);
}

Device GatedForward::check() const {
  call.check();
  require_like("out", out, call.out_shape(), call.q);
  gated::check_state("return_state", state, call);
  return out.device();
}

void GatedForward::cpu() const { gated::forward_on_cpu(*this); }
void GatedForward::cuda() const { gated::kTiers.forward(*this); }

Cost GatedForward::cost() const {
  return {(call.beta ? 3 : 2) * matmul_flops(out, call.q.size(3)), traffic({out, call.q, call.k, call.v})};
}

Device GatedBackward::check() const {
  call.check();
  require_like("the gradient of out", d_out, call.out_shape(), call.q);
  gated::check_state("the gradient of the state", d_state, call);
  check_gradient("the gradient of q", dq, call.q);
  check_gradient("the gradient of k", dk, call.k);
  check_gradient("the gradient of v", dv, call.v);
  check_gradient("the gradient of beta", d_beta, call.beta);
  check_gradient("the gradient of log_decay", d_log_decay, call.log_decay);
  check_gradient("the gradient of initial_state", d_initial_state, call.initial_state);
  return d_out.device();
}

void GatedBackward::cpu() const { gated::with_gradients(*this, gated::backward_on_cpu); }
void GatedBackward::cuda() const { gated::kTiers.backward(*this); }

Cost GatedBackward::cost() const {
  return {(call.beta ? 8 : 5) * matmul_flops(d_out, call.q.size(3)),
          traffic({dq, dk, dv, d_out, call.q, call.k, call.v})};
}

int64_t GatedBackward::scratch() const {
  return d_out.device() == Device::cpu ? 0 : gated::kTiers.scratch(*this, TierTarget::current());
}

AttentionKernel gated_kernel(const GatedCall& call) {
  return call.q.device() == Device::cpu ? cpu_kernel() : gated::report(call, TierTarget::current());
}

}  // namespace heed
