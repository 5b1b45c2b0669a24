#pragma once

#include "layers/attention/attention.h"

namespace heed {

// model.attention.convolution: SiLU of a short causal convolution of each channel of q, k and v.
class Convolution {
 public:
  Convolution(const AttentionSetup& setup, int64_t taps);  // With 0 taps it is SiLU alone.

  // Takes and gives AttentionInput::packed. Its last `unit_heads` heads also get a length of 1.
  Var operator()(const Var& packed, const Pass& pass, int64_t unit_heads = 0) const;

 private:
  std::string name_;
  const Var* weight_ = nullptr;
};

config::Key convolution_key(int64_t& taps);

}  // namespace heed
