#include "layers/lora.h"

#include <algorithm>
#include <cmath>

#include "kernels/low_rank.h"
#include "kernels/map.h"

namespace heed {
namespace {

float scale_of(const TransformerOptions& model) {
  const auto rank = static_cast<double>(model.lora.value_or(1));
  return static_cast<float>(model.lora_alpha.value_or(rank) / rank);
}

}  // namespace

Adapters::Adapters(Parameters& parameters, const std::string& name, int64_t inputs, const Shape& rows,
                   const TransformerOptions& model)
    : scale_(scale_of(model)) {
  const int64_t rank = model.lora.value_or(1);
  const float deviation = 1 / std::sqrt(3 * static_cast<float>(inputs));  // that of PEFT's uniform start
  a_ = &parameters.add(name + ".lora_a", {std::ssize(rows) * rank, inputs}, {.deviation = deviation});
  parameters.mark_stacked(name + ".lora_a", Shape(rows.size(), rank));
  for (const int64_t count : rows)
    b_.push_back(&parameters.add(message(name, ".lora_b.", b_.size()), {count, rank}, {}));
}

LowRank Adapters::change() const {
  LowRank change = {.a = *a_, .scale = scale_};
  for (const Var* b : b_) change.b.push_back(*b);
  return change;
}

bool Adapters::fold_into(const Tensor& weight, const Tensor& x) const {
  constexpr int64_t kFreeRanks = 32;  // Beyond them, arithmetic outlasts the pass over the weight.
  return rows_of(x) >= std::ranges::min(weight.shape()) * ceil_div(b_[0]->size(1), kFreeRanks) &&
         AddLowRank::takes(weight.dtype(), weight.device());
}

NamedTensors with_adapters_merged(NamedTensors weights, const TransformerOptions& model) {
  const auto exact = [&](const std::string& name) {
    require(weights.contains(name) && weights[name].rank() == 2, "the checkpoint is damaged: it lacks ",
            name);
    return cast(weights[name].copied_to(Device::cpu), DType::f32);
  };
  for (const auto& entry : NamedTensors(weights)) {
    if (!entry.first.ends_with(".lora_a")) continue;
    const std::string layer = entry.first.substr(0, entry.first.rfind('.'));
    const Tensor weight = exact(layer + ".weight");
    LowRank change = {.a = exact(entry.first), .scale = scale_of(model)};
    for (int64_t row = 0; row < weight.size(0); row += change.b.back().size(0))
      change.b.emplace_back(exact(message(layer, ".lora_b.", change.b.size())));
    weights[layer + ".weight"] = change.added_to(weight);
  }
  std::erase_if(weights, [](const auto& entry) { return is_adapter(entry.first); });
  return weights;
}

}  // namespace heed
