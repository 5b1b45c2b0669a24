#include "layers/ops/lightning.h"

#include "layers/ops/gradient.h"

namespace heed {

LightningResult lightning_attention(const Heads& heads, const LightningCall& options,
                                    const LightningExtras& extras) {
  LightningCall call = options;
  call.q = heads.q.value, call.k = heads.k.value, call.v = heads.v.value;
  if (extras.slopes) call.slopes = extras.slopes.value;
  if (extras.initial_state) call.initial_state = extras.initial_state.value;
  if (extras.log_decay) call.log_decay = extras.log_decay.value;
  call.check();
  std::vector values = {empty_heads(call.q, call.v.size(3))};
  if (extras.return_state) values.push_back(Tensor::empty(call.state_shape(), DType::f32, call.q.device()));
  launch(LightningForward{values[0], extras.return_state ? values[1] : Tensor(), call});

  const auto backward = [call](const auto& d, const auto& arrived) {
    const Tensor d_state = arrived.size() > 1 ? arrived[1] : Tensor();
    launch(LightningBackward{d[0], d[1], d[2], d[3], d[4], arrived[0], d_state, call, d[5]});
  };
  const std::vector grads = {
      heads.q.grad,         heads.k.grad, heads.v.grad, extras.slopes.grad, extras.initial_state.grad,
      extras.log_decay.grad};
  const std::vector<Var> results = record_kernel(values, grads, backward);
  return {results[0], extras.return_state ? results[1] : Var()};
}

}  // namespace heed
