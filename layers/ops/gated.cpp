#include "layers/ops/gated.h"

#include "kernels/gates.h"
#include "kernels/map.h"
#include "kernels/sum.h"
#include "layers/ops/fused.h"
#include "layers/ops/general.h"
#include "layers/ops/gradient.h"

namespace heed {

LightningResult gated_attention(const Heads& heads, const GatedCall& options, const GatedExtras& extras) {
  GatedCall call = options;
  call.q = heads.q.value, call.k = heads.k.value, call.v = heads.v.value;
  if (extras.beta) call.beta = extras.beta.value;
  if (extras.log_decay) call.log_decay = extras.log_decay.value;
  call.check();
  std::vector values = {empty_heads(call.beta ? call.v : call.q, call.v.size(3))};
  if (extras.return_state) values.push_back(Tensor::empty(call.state_shape(), DType::f32, call.q.device()));
  launch(GatedForward{values[0], extras.return_state ? values[1] : Tensor(), call});

  const auto backward = [call](const auto& d, const auto& arrived) {
    const Tensor d_state = arrived.size() > 1 ? arrived[1] : Tensor();
    launch(GatedBackward{d[0], d[1], d[2], d[3], d[4], {}, arrived[0], d_state, call});
  };
  const std::vector grads = {heads.q.grad, heads.k.grad, heads.v.grad, extras.beta.grad,
                             extras.log_decay.grad};
  const std::vector<Var> results = record_kernel(values, grads, backward);
  return {results[0], extras.return_state ? results[1] : Var()};
}

Var convolve(const Var& x, const Var& weight, const ConvolutionCall& options) {
  ConvolutionCall call = options;
  call.x = contiguous(x.value);
  call.weight = weight ? contiguous(weight.value) : Tensor();
  if (call.documents) call.documents = contiguous(cast(call.documents, DType::i32));
  const Tensor out = empty_like(call.x);
  launch(Convolve{out, call});
  return record(out, {x.grad, weight.grad},
                [call, x_grad = x.grad, weight_grad = weight.grad](const Tensor& dy) {
                  const Tensor dx = empty_like(call.x), d_weight = gradient_accumulator(weight_grad);
                  launch(ConvolveBackward{dx, d_weight, contiguous(dy), call});
                  add_gradient(x_grad, dx);
                  add_gradient(weight_grad, d_weight);
                });
}

GatedExtras gates(const Var& x, const Var& a_weight, const Var& b_weight, const Var& step_bias,
                  const Var& log_rates) {
  // A matmul this thin costs its pass over x, so the two share one.
  const Var weight = b_weight ? cat({a_weight, b_weight}, 0) : a_weight;
  if (b_weight && weight.grad) weight.grad->dtype = DType::f32;  // as the parameters' own gradients
  const Var logits = linear(x, weight, {});
  const GatesCall call = {logits.value, contiguous(step_bias.value), contiguous(log_rates.value)};
  const auto gate = [call] { return Tensor::empty(call.shape(), DType::f32, call.logits.device()); };
  std::vector values = {gate()};
  if (b_weight) values.push_back(gate());
  launch(Gates{values[0], b_weight ? values[1] : Tensor(), call});

  const std::vector grads = {logits.grad, step_bias.grad, log_rates.grad};
  const std::vector<Var> results = record(values, grads, [=](std::vector<Tensor> arrived) {
    for (Tensor& d : arrived)
      d = d ? contiguous(d) : Tensor::zeros(call.shape(), DType::f32, call.logits.device());
    arrived.resize(2);
    const GatesBackward kernel = {empty_like(call.logits), gate(), gate(), arrived[0], arrived[1], call};
    launch(kernel);
    add_gradient(grads[0], kernel.d_logits);
    for (const auto& [grad, terms] :
         {std::pair{grads[1], kernel.bias_terms}, {grads[2], kernel.rate_terms}}) {
      const Tensor sum = gradient_accumulator(grad);
      if (sum) add_column_sums(sum, terms);
      add_gradient(grad, sum);
    }
  });
  return {.beta = b_weight ? results[1] : Var(), .log_decay = results[0]};
}

Var gated_norm(const Var& x, const Var& weight, const Var& gate, GateKind kind, float epsilon) {
  if (x.size(-1) > GatedNormCall::kWidest) {
    return add_norm({}, x, weight, {}, NormKind::rms, {}, epsilon).out *
           (kind == GateKind::silu ? activate(gate, ActivationKind::silu) : sigmoid(gate));
  }
  const GatedNormCall call = {contiguous(x.value), contiguous(gate.value), contiguous(weight.value), kind,
                              epsilon};
  const Tensor out = empty_like(call.x);
  launch(GatedNorm{out, call});
  const std::vector grads = {x.grad, gate.grad, weight.grad};
  return record(out, grads, [call, grads](const Tensor& dy) {
    const Tensor dx = empty_like(call.x), d_gate = empty_like(call.x),
                 d_weight = gradient_accumulator(grads[2]);
    launch(GatedNormBackward{dx, d_gate, d_weight, contiguous(dy), call});
    add_gradient(grads[0], dx);
    add_gradient(grads[1], d_gate);
    add_gradient(grads[2], d_weight);
  });
}

}  // namespace heed
