// What comes between the projections and attention, in one pass over memory: a short causal convolution of
// each channel, SiLU, and a length of 1 for each head.
#pragma once

#include <algorithm>

#include "kernels/launch.h"

namespace heed {

// What forward and backward share. All tensors are contiguous.
struct ConvolutionCall {
  static constexpr float kEpsilon = 1e-6F;  // under the root of a head's length
  static constexpr int kWindow = 4;

  Tensor x;                 // [batch, length, heads, size]
  Tensor weight;            // optional [taps, heads × size]; the last tap is for the token itself
  Tensor documents;         // optional int32 [batch, length]; no tap reaches into another
  int64_t plain_heads = 0;  // so many, from the last one back, pass no SiLU
  int64_t unit_heads = 0;   // so many, from the last one back, get a length of 1

  int64_t taps() const { return weight ? weight.size(0) : 1; }
  // Whether a GPU's thread can keep all the taps' tokens in its registers, and a warp has room for a head.
  bool fits_window() const {
    return size_of(x.dtype()) == 2 && taps() <= kWindow && x.size(3) % 8 == 0 && x.size(3) <= 256;
  }
};

struct Convolve {
  Tensor out;
  ConvolutionCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, call.x})}; }
};

// It convolves again. With a weight, the gradient of that result passes through scratch, unless the call fits
// a window.
struct ConvolveBackward {
  Tensor dx;
  Tensor d_weight;  // optional fp32; added to
  Tensor d_out;
  ConvolutionCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({dx, d_out, call.x})}; }
  int64_t scratch() const {
    if (!call.weight) return 0;
    return (call.fits_window() ? 0 : dx.bytes()) + parts() * call.weight.count() * size_of(DType::f32);
  }

 private:
  // d_weight is first summed in so many parts, in an order that the shape alone decides.
  int64_t parts() const { return std::clamp<int64_t>(dx.size(0) * dx.size(1) / 128, 1, 256); }
};

// The sequences of a call, whose tokens are counted through the batch.
struct TapReach {
  const int32_t* documents;
  int64_t length;
  int taps;

  explicit TapReach(const ConvolutionCall& call)
      : documents(call.documents.data<int32_t>()),
        length(call.x.size(1)),
        taps(static_cast<int>(call.taps())) {}

  // How many taps stay in the token's document, going back (-1) or ahead (1) from the token itself.
  HEED_HOST_DEVICE int operator()(int64_t token, int direction) const {
    const int64_t room = direction < 0 ? token % length + 1 : length - token % length;
    const int most = room < taps ? static_cast<int>(room) : taps;
    if (documents == nullptr) return most;
    int count = 1;
    while (count < most && documents[token + int64_t{direction} * count] == documents[token]) ++count;
    return count;
  }
};

}  // namespace heed
