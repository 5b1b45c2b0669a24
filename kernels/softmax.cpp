#include "kernels/softmax.h"

#include "kernels/cpu.h"
#include "kernels/softcap.h"

namespace heed {
namespace {

// The largest value, which is taken out so that no exponential overflows, and the sum of what remains.
template <class Cap = NoCap>
struct Normalizer {
  Cap cap;
  float largest = std::numeric_limits<float>::lowest();
  float sum = 0;

  Normalizer(const float* x, int64_t count, Cap limit = Cap()) : cap(limit) {
    float most = largest;
#pragma omp simd reduction(max : most)
    for (int64_t i = 0; i < count; ++i) most = x[i] > most ? x[i] : most;
    most = limit.of(most);
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; ++i) total += fast_exp(limit.of(x[i]) - most);
    largest = most;
    sum = total;
  }

  // Each is multiplied by the cap's slope.
  void write_probabilities(float* out, const float* x, int64_t count) const {
    const float inverse = sum == 0 ? 0 : 1 / sum;
    const float most = largest;
    const Cap limit = cap;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      float value = x[i];
      const float slope = limit.apply(value);
      out[i] = fast_exp(value - most) * inverse * slope;
    }
  }
};

template <class Cap>
void cross_entropy_rows(const CrossEntropy& k, Cap cap) {
  const int64_t width = k.logits.size(-1);
  const auto* wanted = k.targets.data<int32_t>();
  auto* all_logits = k.logits.data<float>();
  auto* loss = k.losses.data<float>();
  vector_for(rows_of(k.logits), rows_per_task(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* x = all_logits + row * width;
      const int32_t target = wanted[row];
      const bool is_scored = target >= 0 && target < k.classes;
      loss[row] = target < 0 ? 0 : std::numeric_limits<float>::quiet_NaN();
      if (is_scored) {
        const Normalizer normalizer(x, k.classes, cap);
        float chosen = x[target];
        const float slope = cap.apply(chosen);
        loss[row] = std::log(normalizer.sum) + (normalizer.largest - chosen);
        if (!k.gradient) continue;
        normalizer.write_probabilities(x, x, k.classes);
        x[target] -= slope;
      }
      if (k.gradient) std::fill(x + (is_scored ? k.classes : 0), x + width, 0.0F);
    }
  });
}

}  // namespace

Device Softmax::check() const {
  require_activations("softmax: x", x);
  require_dense_like("softmax: out", out, x);
  return x.device();
}

void Softmax::cpu() const {
  const int64_t width = x.size(-1);
  vector_for(rows_of(x), rows_per_task(width),
             [width, from = x.data<float>(), to = out.data<float>()](int64_t begin, int64_t end) {
               for (int64_t at = begin * width; at < end * width; at += width) {
                 Normalizer(from + at, width).write_probabilities(to + at, from + at, width);
               }
             });
}

Device SoftmaxBackward::check() const {
  require_dense_like("softmax: d_out", d_out, out);
  return Softmax{dx, out}.check();
}

void SoftmaxBackward::cpu() const {
  const int64_t width = out.size(-1);
  const auto* y = out.data<float>();
  const auto* dy = d_out.data<float>();
  auto* result = dx.data<float>();
  vector_for(rows_of(out), rows_per_task(width), [=](int64_t begin, int64_t end) {
    for (int64_t at = begin * width; at < end * width; at += width) {
      float expected = 0;
#pragma omp simd reduction(+ : expected)
      for (int64_t i = at; i < at + width; ++i) expected += y[i] * dy[i];
      for (int64_t i = at; i < at + width; ++i) result[i] = y[i] * (dy[i] - expected);
    }
  });
}

Device CrossEntropy::check() const {
  require_activations("cross-entropy: logits", logits);
  require(classes >= 1 && classes <= logits.size(-1) && classes < INT32_MAX / 2, "cross-entropy: ", classes,
          " classes do not fit ", logits);
  require(cap == 0 || (cap > 0 && std::isnormal(cap)),
          "cross-entropy: the cap must be positive and finite, or 0 for none, got ", cap);
  require_dense("cross-entropy: targets", targets, {rows_of(logits)}, DType::i32, logits.device());
  require_dense("cross-entropy: losses", losses, {rows_of(logits)}, DType::f32, logits.device());
  return logits.device();
}

void CrossEntropy::cpu() const {
  cap > 0 ? cross_entropy_rows(*this, Softcap(cap)) : cross_entropy_rows(*this, NoCap());
}

}  // namespace heed
