// What follows linear attention, in one pass over memory:  out = rms_norm(x) × weight × activation(gate).
#pragma once

#include <algorithm>

#include "kernels/launch.h"
#include "kernels/math.h"

namespace heed {

enum class GateKind : uint8_t { sigmoid, silu };

// A gate's value and its slope.
struct Opening {
  float value, slope;

  HEED_HOST_DEVICE Opening(float x, GateKind kind) {
    const float s = sigmoid_of(x);
    value = kind == GateKind::silu ? x * s : s;
    slope = kind == GateKind::silu ? s * (1 + x * (1 - s)) : s * (1 - s);
  }
};

// What forward and backward share. All tensors are contiguous.
struct GatedNormCall {
  static constexpr int64_t kWidest = 4096;

  Tensor x, gate;  // of one shape; the norm is along the last axis
  Tensor weight;   // as long as that axis
  GateKind kind;
  float epsilon = 1e-5F;
};

struct GatedNorm {
  Tensor out;
  GatedNormCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, call.x, call.gate})}; }
};

struct GatedNormBackward {
  Tensor dx, d_gate;
  Tensor d_weight;  // optional fp32; added to
  Tensor d_out;
  GatedNormCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({dx, d_gate, d_out, call.x, call.gate})}; }
  int64_t scratch() const { return parts() * call.weight.count() * size_of(DType::f32); }

 private:
  // d_weight is first summed in so many parts, in an order that the shape alone decides.
  int64_t parts() const { return std::clamp<int64_t>(dx.count() / 16384, 1, 1056); }
};

}  // namespace heed
