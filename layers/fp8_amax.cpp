#include "layers/fp8_amax.h"

#include <algorithm>

#include "kernels/fp8.h"
#include "kernels/map.h"

namespace heed {
namespace {

// A step starts from this share of the last amax, so the memory of a rare large value halves in 34 steps.
void let_fade(const Tensor& seen, const Tensor& expected) {
  launch(Map{.op = MapOp::affine, .out = seen, .a = expected, .scale = 0.98F});
}

}  // namespace

Fp8Amax::Fp8Amax(const Parameters& parameters) {
  for (const auto& [name, weight] : parameters.weights()) {
    if (weight.rank() == 2 && weight.size(0) % kFp8Multiple == 0 && weight.size(1) % kFp8Multiple == 0)
      rows_.emplace(name, std::ssize(rows_));
  }
  expected_ = Tensor::zeros({std::ssize(rows_), 3}, DType::f32, parameters.working().device());
  seen_ = Tensor::zeros(expected_.shape(), DType::f32, expected_.device());
}

std::optional<Fp8Layer> Fp8Amax::layer(const std::string& name, const Var& weight, const Var& bias) const {
  const auto row = rows_.find(name);
  if (row == rows_.end()) return std::nullopt;
  return Fp8Layer{weight, bias, expected_.select(0, row->second), seen_.select(0, row->second),
                  measures_first_};
}

void Fp8Amax::end_step() {
  copy(expected_, seen_);
  let_fade(seen_, expected_);
  measures_first_ = false;
}

NamedTensors Fp8Amax::state() const {
  NamedTensors named;
  for (const auto& [name, row] : rows_) named["fp8_peaks." + name] = expected_.select(0, row);
  return named;
}

void Fp8Amax::restore() {
  let_fade(seen_, expected_);
  measures_first_ = std::ranges::all_of(expected_.to_vector<float>(), [](float amax) { return amax == 0; });
}

}  // namespace heed
