#include "layers/lora.h"

#include <cmath>

#include "kernels/map.h"
#include "kernels/matmul.h"
#include "layers/ops/fused.h"
#include "layers/ops/general.h"
#include "layers/ops/gradient.h"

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

Var Adapters::add_to(const Var& y, const Var& x) const {
  const Var down = linear(x, *a_, {}), low = scale_ == 1 ? down : down * scale_;
  std::vector<Var> ups;
  std::vector grads = {y.grad, low.grad};
  for (const Var* b : b_) ups.push_back(*b), grads.push_back(b->grad);
  // Calls body(B, its columns of a matrix like y, its columns of one like low).
  const auto for_each_part = [ups](const Tensor& wide, const Tensor& narrow, const auto& body) {
    int64_t row = 0, rank = 0;
    for (const Var& b : ups) {
      body(b, wide.view({-1, wide.size(-1)}).slice(1, row, row + b.size(0)),
           narrow.view({-1, narrow.size(-1)}).slice(1, rank, rank + b.size(1)));
      row += b.size(0), rank += b.size(1);
    }
  };
  for_each_part(y.value, low.value, [](const Var& b, const Tensor& out, const Tensor& in) {
    launch(Matmul{.out = out, .a = in, .b = b.value.transpose(0, 1), .accumulate = true});
  });
  return record(y.value, grads, [for_each_part, low, y_grad = y.grad](const Tensor& arrived) {
    const Tensor dy = contiguous(arrived), d_low = empty_like(low.value);
    for_each_part(dy, d_low, [](const Var& b, const Tensor& d_out, const Tensor& d_in) {
      launch(Matmul{.out = d_in, .a = d_out, .b = b.value});
    });
    for_each_part(dy, low.value, [](const Var& b, const Tensor& d_out, const Tensor& in) {
      const Tensor d_b = gradient_accumulator(b.grad);
      if (d_b) launch(Matmul{.out = d_b, .a = d_out.transpose(0, 1), .b = in, .accumulate = true});
      add_gradient(b.grad, d_b);
    });
    add_gradient(low.grad, d_low);
    add_gradient(y_grad, dy);
  });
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
    const Tensor a = affine(exact(entry.first), scale_of(model)), merged = exact(layer + ".weight");
    for (int64_t part = 0, row = 0; row < merged.size(0); ++part) {
      const Tensor b = exact(message(layer, ".lora_b.", part));
      launch(Matmul{.out = merged.slice(0, row, row + b.size(0)),
                    .a = b,
                    .b = a.slice(0, part * b.size(1), (part + 1) * b.size(1)),
                    .accumulate = true});
      row += b.size(0);
    }
    weights[layer + ".weight"] = merged;
  }
  std::erase_if(weights, [](const auto& entry) { return is_adapter(entry.first); });
  return weights;
}

}  // namespace heed
