// LoRA (Hu et al., 2021): a frozen matrix W learns through W + scale · B · A, where A and B have a low rank.
#pragma once

#include "layers/ops/low_rank.h"
#include "layers/options.h"
#include "layers/parameters.h"

namespace heed {

// For a linear layer that stacks matrices of so many rows, as q, k and v. Each has an adapter of its own.
// Their A are one parameter, NAME.lora_a, and so one matmul. Their B are NAME.lora_b.0 and so on.
class Adapters {
 public:
  Adapters(Parameters& parameters, const std::string& name, int64_t inputs, const Shape& rows,
           const TransformerOptions& model);

  LowRank change() const;
  // Whether it is cheaper to add them to the weight than to its result for x.
  bool fold_into(const Tensor& weight, const Tensor& x) const;

 private:
  const Var* a_;
  std::vector<const Var*> b_;
  float scale_;
};

inline bool is_adapter(const std::string& name) { return name.find(".lora_") != std::string::npos; }

// From weights on the CPU to those of the same model without adapters. The matrices that change are fp32.
NamedTensors with_adapters_merged(NamedTensors weights, const TransformerOptions& model);

}  // namespace heed
