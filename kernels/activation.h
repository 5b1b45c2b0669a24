#pragma once

#include "kernels/launch.h"
#include "kernels/math.h"

namespace heed {

// swiglu reads a row as gates, then as many values, and yields silu(gate) × value: half as wide a row.
// relu2 is the square of relu.
enum class ActivationKind : uint8_t { gelu, swiglu, relu, relu2, silu };

HEED_HOST_DEVICE constexpr int64_t inputs_per_output(ActivationKind kind) {
  return kind == ActivationKind::swiglu ? 2 : 1;
}

template <ActivationKind kKind>
HEED_HOST_DEVICE float activation_of(float x) {
  if constexpr (kKind == ActivationKind::relu) return x < 0 ? 0 : x;
  if constexpr (kKind == ActivationKind::relu2) return x < 0 ? 0 : x * x;
  return kKind == ActivationKind::gelu ? gelu_of(x) : silu_of(x);
}

template <ActivationKind kKind>
HEED_HOST_DEVICE float activation_slope(float x) {
  if constexpr (kKind == ActivationKind::relu) return x > 0 ? 1 : 0;
  if constexpr (kKind == ActivationKind::relu2) return x > 0 ? 2 * x : 0;
  return kKind == ActivationKind::gelu ? gelu_slope(x) : silu_slope(x);
}

// Turns a run-time kind into a template argument: with_activation(kind, [&]<ActivationKind kKind>() { ... }).
template <class Body>
void with_activation(ActivationKind kind, const Body& body) {
  if (kind == ActivationKind::gelu) body.template operator()<ActivationKind::gelu>();
  if (kind == ActivationKind::swiglu) body.template operator()<ActivationKind::swiglu>();
  if (kind == ActivationKind::relu) body.template operator()<ActivationKind::relu>();
  if (kind == ActivationKind::relu2) body.template operator()<ActivationKind::relu2>();
  if (kind == ActivationKind::silu) body.template operator()<ActivationKind::silu>();
}

struct Activate {
  Tensor out;
  Tensor x;
  ActivationKind kind;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, x})}; }
};

struct ActivateBackward {
  Tensor dx;
  Tensor d_bias;  // optional fp32 vector: the sum of dx's rows is added to it, for the layer that made x
  Tensor d_out;
  Tensor x;
  ActivationKind kind;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({dx, d_out, x})}; }
};

}  // namespace heed
