// The output and every gradient of lightning attention, each as the same scan of other operands.
#include "kernels/attention/linear/lightning.h"

#include <cmath>
#include <functional>

#include "kernels/attention/gated/gated.h"
#include "kernels/attention/heads.h"
#include "kernels/attention/linear/plan.h"
#include "kernels/map.h"
#include "kernels/math.h"
#include "kernels/sum.h"

namespace heed {
namespace lightning {
namespace {

constexpr float kDivisorFloor = 1e-6F;

Tensor scratch(const Shape& shape, const LightningCall& call) {
  return Tensor::empty(shape, DType::f32, call.q.device());
}

Tensor transposed(const Tensor& state) { return state ? state.transpose(2, 3) : state; }

// x as a scan takes it. In fp32 only the split kernel needs aligned rows.
Tensor operand(const Tensor& x) {
  const bool stays_plain = x.dtype() == DType::f32 && x.size(3) <= 32;
  return x.device() == Device::cpu || stays_plain || has_aligned_rows(x) ? x : aligned_copy(x);
}

// A call whose q, k and v are operands, and what to do with its scans: launch them, or note their tiers.
using Run = std::function<void(const Scans&)>;
struct Call : LightningCall {
  Run run;

  Call(const LightningCall& given, Run use) : LightningCall(given), run(std::move(use)) {
    for (Tensor* x : {&q, &k, &v}) *x = operand(*x);
  }
};

// Without `causal` a scan has two halves. This returns the first, and makes `scan` the second.
Scan split_off_first_half(const LightningCall& call, Scan& scan) {
  Scan first = scan;
  if (call.slopes || call.documents) {  // One side, and then the other.
    first.out = scan.addend = scan.out.dtype() == DType::f32 ? scan.out : scratch(scan.out.shape(), call);
    scan.reverse = !first.reverse;
    scan.diagonal = false;
  } else {  // Every query reads the same state: one scan only writes it, and one only reads it.
    first.last_state = scan.first_state =
        scratch({call.q.size(0), call.q.size(1), scan.q.size(3), scan.v.size(3)}, call);
    for (Tensor* x : {&first.out, &first.q, &scan.k, &scan.v}) *x = x->slice(2, 0, 0);
  }
  return first;
}

// Runs scans over the keys that the call's options show to each query.
void attend(const Call& call, std::vector<Scan> scans) {
  Scans first_halves;
  for (Scan& scan : scans) {
    scan.slopes = call.slopes;
    scan.documents = call.documents;
    scan.scale = call.scale;
    scan.is_delicate = call.normalize;
    if (!call.causal) first_halves.all.push_back(split_off_first_half(call, scan));
  }
  if (!first_halves.all.empty()) call.run(first_halves);
  if (!scans.empty()) call.run({std::move(scans)});
}

// Under `normalize`, a column of ones beside v makes the scan sum the divisor too.
Tensor scanned_values(const LightningCall& call, DType dtype) {
  if (!call.normalize) return call.v;
  const int64_t width = call.v.size(3);
  const Shape aligned = with_width(call.v.shape(), round_up(width + 1, 8));
  const Tensor values = full(aligned, 1, dtype, call.v.device());
  copy(values.slice(3, 0, width), call.v);
  return values.slice(3, 0, width + 1);
}

// A call with `log_decay`, which takes in the slopes. Under `normalize` it is in fp32.
GatedCall as_gated(const LightningCall& call, const Tensor& values) {
  const DType dtype = call.normalize ? DType::f32 : call.q.dtype();
  const Tensor log_decay = call.slopes ? scratch(call.log_decay.shape(), call) : call.log_decay;
  if (call.slopes) {
    const Tensor slopes = reshape(call.slopes, {call.q.size(1), 1});
    launch(Map{.op = MapOp::subtract, .out = log_decay, .a = call.log_decay, .b = slopes});
  }
  return {.q = cast(call.q, dtype),
          .k = cast(call.k, dtype),
          .v = cast(values, dtype),
          .log_decay = log_decay,
          .initial_state = call.initial_state,
          .documents = call.documents,
          .scale = call.scale};
}

void sum_values(const Call& call, const Tensor& out, const Tensor& state, const Tensor& values) {
  if (call.log_decay) return launch(GatedForward{out, state, as_gated(call, values)});
  attend(call, {Scan{out, state, call.q, call.k, values, call.initial_state}});
}

struct Quotient {
  Tensor both, dividend, divisor;  // the last two are the columns of the first

  Quotient(const Call& call, const Tensor& values, const Tensor& state)
      : both(scratch(with_width(call.q.shape(), values.size(3)), call)),
        dividend(both.slice(3, 0, call.v.size(3))),
        divisor(both.slice(3, call.v.size(3), values.size(3))) {
    sum_values(call, both, state, values);
    launch(Map{.op = MapOp::affine, .out = divisor, .a = divisor, .shift = kDivisorFloor});
  }

  // Overwrites both parts with their gradients.
  Tensor differentiate(const Tensor& d_out) const {
    const Tensor out = map(MapOp::divide, dividend, divisor);
    launch(Map{.op = MapOp::divide, .out = dividend, .a = d_out, .b = divisor});
    launch(Map{.op = MapOp::multiply, .out = out, .a = out, .b = dividend});
    launch(Map{.op = MapOp::affine, .out = divisor, .a = sum_to(out, divisor.shape()), .scale = -1});
    return both;
  }
};

// Makes `scan` the one against time for the gradient of k or v, as each query head sees it.
Scan key_scan(const LightningCall& call, const Tensor& gradient, Scan scan) {
  const Shape of_heads = {call.q.size(0), call.q.size(1), call.k.size(2), scan.v.size(3)};
  scan.out = gradient && gradient.shape() == of_heads ? gradient : scratch(of_heads, call);
  scan.reverse = true;
  return scan;
}

// Adds up what such a scan found for the query heads of each group.
void gather_key_gradient(const LightningCall& call, const Tensor& gradient, const Scan& scan) {
  if (!gradient || gradient.shape() == scan.out.shape()) return;
  const Shape of_heads = scan.out.shape();
  Shape groups = {of_heads[0], call.k.size(1), of_heads[1] / call.k.size(1), of_heads[2], of_heads[3]};
  const Tensor parts = scan.out.view(groups);
  groups[2] = 1;
  copy(gradient, sum_to(parts, groups).select(2, 0).slice(3, 0, gradient.size(3)));
}

// A weight's derivative by the slope is minus its distance times itself. The shorter way, a sum of
// position × (k·dk − q·dq), loses all its digits to cancellation on a long sequence.
void slope_gradient(const LightningBackward& kernel, const Call& call, const Tensor& values,
                    const Tensor& d_sums) {
  const Tensor sums = scratch(d_sums.shape(), call);
  const Tensor state = kernel.d_state ? scratch(call.state_shape(), call) : Tensor();
  Scan scan = {sums, state, call.q, call.k, values, call.initial_state};
  scan.by_distance = true;
  attend(call, {scan});
  const auto dot = [heads = call.q.size(1)](const Tensor& x, const Tensor& dx) {
    launch(Map{.op = MapOp::multiply, .out = x, .a = x, .b = dx});
    return sum_to(sum_to(x, with_width(x.shape(), 1)), {heads, 1, 1}).view({heads});
  };
  const Tensor total = dot(sums, d_sums);
  launch(Map{.op = MapOp::affine,
             .out = kernel.d_slopes,
             .a = state ? map(MapOp::add, total, dot(state, kernel.d_state)) : total,
             .scale = -1});
}

void forward(const LightningForward& kernel, const Run& run) {
  const auto& [out, state, given] = kernel;
  const Call call(given, run);
  if (!call.normalize) return sum_values(call, out, state, call.v);
  const Quotient quotient(call, scanned_values(call, call.v.dtype()), state);
  launch(Map{.op = MapOp::divide, .out = out, .a = quotient.dividend, .b = quotient.divisor});
}

void gated_backward(const LightningBackward& kernel, const GatedCall& call, const Tensor& d_sums) {
  const auto room = [&](const Tensor& gradient, const Tensor& input) {
    return gradient && kernel.call.normalize ? empty_like(input) : gradient;
  };
  const Tensor dq = room(kernel.dq, call.q), dk = room(kernel.dk, call.k), dv = room(kernel.dv, call.v);
  const Tensor d_log_decay = kernel.call.slopes ? empty_like(call.log_decay) : kernel.d_log_decay;
  launch(GatedBackward{dq, dk, dv, {}, d_log_decay, kernel.d_initial_state, d_sums, kernel.d_state, call});
  for (const auto& [wanted, found] :
       {std::pair{kernel.dq, dq}, {kernel.dk, dk}, {kernel.dv, dv}, {kernel.d_log_decay, d_log_decay}}) {
    if (wanted && wanted.raw() != found.raw()) copy(wanted, found.slice(-1, 0, wanted.size(-1)));
  }
  if (!kernel.d_slopes) return;
  const Tensor total = sum_to(d_log_decay, {call.heads(), 1}).select(1, 0);
  launch(Map{.op = MapOp::affine, .out = kernel.d_slopes, .a = total, .scale = -1});
}

// Whether backward goes to Hopper's gated kernels, which find the slopes' gradient along with the others.
bool learns_by_gates(const LightningCall& call, const TierTarget& target) {
  if (!call.causal || call.normalize || call.log_decay || call.q.size(3) <= 32) return false;
  const AttentionKernel kernel = gated::report({call.q, call.k, call.v}, target);
  return kernel.name == "hopper" && kernel.backward.empty();
}

void backward_by_gates(const LightningBackward& kernel) {
  const LightningCall& call = kernel.call;
  const Tensor of_heads = reshape(affine(cast(call.slopes, DType::f32), -1), {call.q.size(1), 1});
  const Tensor log_decay = of_heads.expand({call.q.size(0), call.q.size(1), call.q.size(2)});
  gated_backward(kernel,
                 {call.q, call.k, call.v, {}, log_decay, call.initial_state, call.documents, call.scale},
                 kernel.d_out);
}

void backward(const LightningBackward& kernel, const Run& run) {
  const auto& [dq, dk, dv, d_slopes, d_initial_state, d_out, d_state, given, d_log_decay] = kernel;
  const Call call(given, run);
  // The terms of a quotient's gradients nearly cancel, so fp32 keeps all their scans off the tensor cores.
  const Tensor values = scanned_values(call, DType::f32);
  const Tensor d_sums = call.normalize ? Quotient(call, values, {}).differentiate(d_out) : operand(d_out);
  if (call.log_decay) return gated_backward(kernel, as_gated(call, values), d_sums);
  std::vector<Scan> scans;
  Scan for_k, for_v;
  if (dq)
    scans.push_back(
        {.out = dq, .q = d_sums, .k = values, .v = call.k, .first_state = transposed(call.initial_state)});
  if (dk) {
    for_k = key_scan(call, dk, {.q = values, .k = d_sums, .v = call.q, .first_state = transposed(d_state)});
    scans.push_back(for_k);
  }
  if (dv || d_initial_state) {
    for_v = key_scan(
        call, dv,
        {.last_state = d_initial_state, .q = call.k, .k = call.q, .v = d_sums, .first_state = d_state});
    scans.push_back(for_v);
  }
  attend(call, scans);
  gather_key_gradient(call, dk, for_k);
  gather_key_gradient(call, dv, for_v);
  if (d_slopes) slope_gradient(kernel, call, values, d_sums);
}

void check_state(const char* name, const Tensor& state, const LightningCall& call) {
  if (!state) return;
  require(call.causal, "attention: ", name, " needs causal attention: a two-sided one has no state to carry");
  require(
      state.shape() == call.state_shape() && state.dtype() == DType::f32 && state.device() == call.q.device(),
      "attention: ", name, " must be fp32 ", call.state_shape(), " on ", call.q.device(),
      call.normalize ? ", the last column for normalize" : "", ", got ", state);
}

// A pass on a GPU cannot wait for the answer.
void check_signs(const Tensor& slopes) {
  if (slopes.device() != Device::cpu || is_dry_run()) return;
  for (const float slope : contiguous(cast(slopes, DType::f32)).to_vector<float>())
    require(slope >= 0 || std::isnan(slope), "attention: slopes must be at least 0, got ", slope);
}

// Adds the tier of each scan to `found`, once.
Run note_tiers(AttentionKernel& found, const TierTarget& target) {
  return [&](const Scans& scans) {
    for (const ScanGroup& group : groups_of(scans)) {
      const AttentionKernel tier = kTiers.report(group, nullptr, target);
      if (found.name.find(tier.name) != std::string::npos) continue;
      found.name += (found.name.empty() ? "" : " and ") + tier.name;
      found.reason = tier.reason;
    }
  };
}

}  // namespace

// It goes through both directions in a dry run, and so meets the very scans that they would launch.
AttentionKernel report(const LightningCall& call, bool learns_slopes, const TierTarget& target) {
  Pool pool(Pool::Mode::dry);
  const AllocatorScope dry(pool);
  if (call.log_decay) return gated::report(as_gated(call, call.v), target);
  const Tensor out = Tensor::empty(call.out_shape(), call.q.dtype(), call.q.device());
  const Tensor d_slopes = learns_slopes ? empty_like(call.slopes) : Tensor();
  AttentionKernel kernel, of_backward;
  forward({.out = out, .call = call}, note_tiers(kernel, target));
  if (learns_slopes && learns_by_gates(call, target)) {
    of_backward.name = "hopper";
  } else {
    backward({empty_like(call.q), empty_like(call.k), empty_like(call.v), d_slopes, {}, out, {}, call},
             note_tiers(of_backward, target));
  }
  if (of_backward.name != kernel.name) kernel.backward = of_backward.name;
  return kernel;
}

}  // namespace lightning

using lightning::check_state;

void LightningCall::check() const {
  check_heads(q, k, v);
  const char* option = causal ? "causal" : slopes ? "slopes" : "documents";
  require(q.size(2) == k.size(2) || (!causal && !slopes && !documents), "attention: lightning with ", option,
          " needs as many queries as keys, got ", q.size(2), " and ", k.size(2),
          "; cross-attention is not causal and has no slopes or documents");
  if (slopes) {
    require(slopes.shape() == Shape{q.size(1)} && is_float(slopes.dtype()) && slopes.device() == q.device(),
            "attention: slopes must be [", q.size(1), "] on ", q.device(), ": a float for each head, got ",
            slopes);
    lightning::check_signs(slopes);
  }
  require(causal || !log_decay, "attention: log_decay needs causal attention");
  gated::check_gate("log_decay", log_decay, {q.size(0), q.size(1), q.size(2)}, q.device(), -kInfinity, 0);
  const Shape tokens = {k.size(0), k.size(2)};
  require(!documents ||
              (documents.shape() == tokens && holds_integers(documents) && documents.device() == q.device()),
          "attention: documents must be int32 or int64 ", tokens, " on ", q.device(), ", got ", documents);
  check_state("initial_state", initial_state, *this);
  require(std::isfinite(scale), "attention: scale must be finite, got ", scale);
}

void launch(const LightningForward& kernel) {
  const auto& [out, state, given] = kernel;
  given.check();
  require_like("out", out, given.out_shape(), given.q);
  check_state("return_state", state, given);
  lightning::forward(kernel, launch<lightning::Scans>);
}

void launch(const LightningBackward& kernel) {
  const auto& [dq, dk, dv, d_slopes, d_initial_state, d_out, d_state, given, d_log_decay] = kernel;
  given.check();
  require_like("the gradient of out", d_out, given.out_shape(), given.q);
  check_state("the gradient of the state", d_state, given);
  check_gradient("the gradient of q", dq, given.q);
  check_gradient("the gradient of k", dk, given.k);
  check_gradient("the gradient of v", dv, given.v);
  check_gradient("the gradient of slopes", d_slopes, given.slopes);
  check_gradient("the gradient of log_decay", d_log_decay, given.log_decay);
  check_gradient("the gradient of initial_state", d_initial_state, given.initial_state);
  if (d_slopes && given.q.device() == Device::cuda &&
      lightning::learns_by_gates(given, TierTarget::current()))
    return lightning::backward_by_gates(kernel);
  lightning::backward(kernel, launch<lightning::Scans>);
}

AttentionKernel lightning_kernel(const LightningCall& call, bool learns_slopes) {
  if (call.q.device() == Device::cpu) return cpu_kernel();
  return lightning::report(call, learns_slopes, TierTarget::current());
}

}  // namespace heed
