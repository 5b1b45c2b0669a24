#include "layers/ops/gated.h"

#include "kernels/map.h"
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
