#include "kernels/gates.h"

#include "kernels/cpu.h"

namespace heed {
namespace {

void apply_to_all(const GateFormulas& formulas, int64_t count) {
  parallel_for(count, rows_per_task(8), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) formulas(i);
  });
}

}  // namespace

Device Gates::check() const {
  const Tensor& logits = call.logits;
  require_activations("gates: logits", logits);
  const int64_t heads = logits.size(-1) / (beta ? 2 : 1);
  require(!beta || logits.size(-1) % 2 == 0, "gates: beta needs two logits for each head, got ", logits);
  require_dense("gates: step_bias", call.step_bias, {heads}, logits.dtype(), logits.device());
  require_dense_like("gates: log_rates", call.log_rates, call.step_bias);
  require_dense("gates: log_decay", log_decay, call.shape(), DType::f32, logits.device());
  if (beta) require_dense_like("gates: beta", beta, log_decay);
  return logits.device();
}

void Gates::cpu() const { apply_to_all(GateFormulas(*this), log_decay.count()); }

Device GatesBackward::check() const {
  const Device device = Gates{d_log_decay, d_beta, call}.check();
  require_dense_like("gates: d_logits", d_logits, call.logits);
  for (const Tensor& terms : {bias_terms, rate_terms})
    require_dense_like("gates: the terms", terms, d_log_decay);
  return device;
}

void GatesBackward::cpu() const { apply_to_all(GateFormulas(*this), d_log_decay.count()); }

}  // namespace heed
