#include "layers/attention/convolution.h"

#include <cmath>

#include "layers/ops/gated.h"
#include "layers/ops/general.h"

namespace heed {

Convolution::Convolution(const AttentionSetup& setup, int64_t taps) : name_(setup.name + ".convolution") {
  if (taps == 0) return;
  const int64_t channels = (setup.model.heads + 2 * setup.model.kv_heads) * setup.model.head_size();
  const float deviation = 1 / std::sqrt(3 * static_cast<float>(taps));  // that of PyTorch's Conv1d
  weight_ =
      &setup.parameters.add(name_ + ".weight", {taps, channels}, {.deviation = deviation}, Role::vector);
}

Var Convolution::operator()(const Var& packed, const Pass& pass, int64_t unit_heads) const {
  const ConvolutionCall options = {.documents = pass.documents, .unit_heads = unit_heads};
  if (weight_ == nullptr) return convolve(packed, {}, options);
  if (pass.carried == nullptr) return convolve(packed, *weight_, options);

  // The tokens that the next pass's taps will reach.
  Tensor& kept = pass.carried->states[name_];
  const Var all = kept ? cat({kept, packed}, 1) : packed;
  const int64_t length = all.size(1);
  kept = all.value.slice(1, std::max<int64_t>(0, length - weight_->size(0) + 1), length);
  return slice(convolve(all, *weight_, options), 1, length - packed.size(1), length);
}

config::Key convolution_key(int64_t& taps) {
  return config::key("model.attention.convolution", taps, config::Count{0, 64});
}

}  // namespace heed
