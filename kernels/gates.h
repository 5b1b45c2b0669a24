// What turns a projection into the gates of linear attention, in fp32 and in one launch:
//   log_decay = −exp(log_rates) · softplus(a + step_bias)      beta = sigmoid(b)
#pragma once

#include "kernels/launch.h"
#include "kernels/math.h"
#include "kernels/strided.h"

namespace heed {

// What forward and backward share. All tensors are contiguous.
struct GatesCall {
  Tensor logits;                // [..., heads] with a, or [..., 2 × heads] with a and then b
  Tensor step_bias, log_rates;  // [heads]

  Shape shape() const { return with_width(logits.shape(), step_bias.count()); }  // of each gate
};

struct Gates {
  Tensor log_decay, beta;  // fp32; beta only with b
  GatesCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({log_decay, beta, call.logits})}; }
};

struct GatesBackward {
  Tensor d_logits;
  Tensor bias_terms, rate_terms;  // fp32, like a gate; their rows add up to the two parameters' gradients
  Tensor d_log_decay, d_beta;
  GatesCall call;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const {
    return {.bytes = traffic({d_logits, bias_terms, rate_terms, d_log_decay, d_beta, call.logits})};
  }
};

// Either of them for one element of a gate.
class GateFormulas {
 public:
  explicit GateFormulas(const Gates& k) : GateFormulas(k.call, k.log_decay, k.beta) {}
  explicit GateFormulas(const GatesBackward& k) : GateFormulas(k.call, k.d_log_decay, k.d_beta) {
    d_logits_ = Strided(k.d_logits);
    bias_terms_ = k.bias_terms.data<float>(), rate_terms_ = k.rate_terms.data<float>();
  }

  HEED_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t head = i % heads_, a = beta_ != nullptr ? 2 * i - head : i, b = a + heads_;
    const float x = logits_.load(a) + step_bias_.load(head), rate = -expf(log_rates_.load(head));
    const float log_decay = rate * ((x < 0 ? 0 : x) + log1pf(expf(-fabsf(x))));
    const float beta = beta_ != nullptr ? sigmoid_of(logits_.load(b)) : 0;
    if (!d_logits_) {
      log_decay_[i] = log_decay;
      if (beta_ != nullptr) beta_[i] = beta;
      return;
    }
    rate_terms_[i] = log_decay_[i] * log_decay;
    bias_terms_[i] = log_decay_[i] * rate * sigmoid_of(x);
    d_logits_.store(a, bias_terms_[i]);
    if (beta_ != nullptr) d_logits_.store(b, beta_[i] * beta * (1 - beta));
  }

 private:
  GateFormulas(const GatesCall& call, const Tensor& log_decay, const Tensor& beta)
      : logits_(call.logits),
        step_bias_(call.step_bias),
        log_rates_(call.log_rates),
        heads_(call.step_bias.count()),
        log_decay_(log_decay.data<float>()),
        beta_(beta.data<float>()) {}

  Strided logits_, step_bias_, log_rates_, d_logits_;
  int64_t heads_;
  float *log_decay_, *beta_;  // in backward, their gradients
  float *bias_terms_ = nullptr, *rate_terms_ = nullptr;
};

}  // namespace heed
