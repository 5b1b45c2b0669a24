// The fused kernels around linear attention, against their formulas in double precision.
#include "kernels/convolution.h"

#include <functional>
#include <numeric>

#include "kernels/gated_norm.h"
#include "kernels/gates.h"
#include "kernels/sum.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// The gradient of <function(inputs), direction> by each element of inputs[which], from central differences.
using Function = std::function<Values(const std::vector<Values>&)>;
testing::AssertionResult has_slopes(const Tensor& found, const Function& function, std::vector<Values> inputs,
                                    size_t which, const Tensor& direction) {
  const Values along = values_of(direction), all = values_of(found);
  Values some, expected;
  for (size_t i = 0; i < all.size(); i += all.size() / 23 + 1) {
    const auto at = [&, start = inputs[which][i]](double step) {
      inputs[which][i] = start + step;
      const Values result = function(inputs);
      inputs[which][i] = start;
      return std::inner_product(result.begin(), result.end(), along.begin(), 0.0);
    };
    some.push_back(all[i]), expected.push_back((at(1e-6) - at(-1e-6)) / 2e-6);
  }
  if (std::ranges::any_of(all, [](double x) { return std::isnan(x); }))
    return testing::AssertionFailure() << "NaN";
  return is_close(some, expected, rounding_tolerance(direction.dtype())) << " for input " << which;
}

Values convolved(const Values& x, const Values& weight, const ConvolutionCall& call, const Values& ids) {
  const int64_t length = call.x.size(1), heads = call.x.size(2), size = call.x.size(3),
                channels = heads * size;
  Values out(x.size());
  for (int64_t row = 0; row < std::ssize(x) / size; ++row) {
    const int64_t token = row / heads, head = row % heads;
    double squares = 1e-6;
    for (int64_t i = row * size; i < (row + 1) * size; ++i) {
      for (int64_t back = 0; back < call.taps() && back <= token % length; ++back) {
        if (!ids.empty() && ids[token - back] != ids[token]) break;
        out[i] += x[i - back * channels] *
                  (weight.empty() ? 1 : weight[(call.taps() - 1 - back) * channels + i % channels]);
      }
      if (head < heads - call.plain_heads) out[i] *= sigmoid(out[i]);
      squares += out[i] * out[i];
    }
    for (int64_t i = 0; i < size && head >= heads - call.unit_heads; ++i)
      out[row * size + i] /= std::sqrt(squares);
  }
  return out;
}

using LinearLayer = OnEachDevice;
HEED_ON_EACH_DEVICE(LinearLayer);

TEST_P(LinearLayer, TheConvolutionMatchesItsFormula) {
  struct Case {
    Shape shape;
    int64_t taps = 4, plain_heads = 0, unit_heads = 0;
    bool has_documents = false;
  };
  for (const DType dtype : float_dtypes(device())) {
    for (const Case& c : {Case{.shape = {2, 9, 3, 16}, .unit_heads = 2},
                          {.shape = {3, 100, 3, 5}, .taps = 7, .unit_heads = 1, .has_documents = true},
                          {.shape = {3, 50, 5, 24}, .unit_heads = 3, .has_documents = true},
                          {.shape = {35, 2, 2, 256}, .taps = 3, .plain_heads = 1, .unit_heads = 1},
                          {.shape = {1, 2, 1, 300}, .taps = 3, .unit_heads = 1},
                          {.shape = {2, 5, 4, 24}, .taps = 0, .plain_heads = 1}}) {
      const Tensor x = random_tensor(c.shape, dtype, device(), 1),
                   d_out = random_tensor(c.shape, dtype, device(), 2);
      ConvolutionCall call = {.x = x, .plain_heads = c.plain_heads, .unit_heads = c.unit_heads};
      if (c.taps > 0)
        call.weight = random_tensor({c.taps, c.shape[2] * c.shape[3]}, dtype, device(), 3, 0.5F);
      std::vector<int32_t> ids(c.has_documents ? c.shape[0] * c.shape[1] : 0);
      for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(i * i / 150 % 2);
      if (c.has_documents) call.documents = Tensor::from(ids, {c.shape[0], c.shape[1]}, device());
      const std::vector inputs = {values_of(x), call.weight ? values_of(call.weight) : Values()};
      const Function function = [&](const std::vector<Values>& in) {
        return convolved(in[0], in[1], call, {ids.begin(), ids.end()});
      };

      const Tensor out = poisoned(c.shape, dtype, device()), dx = poisoned(c.shape, dtype, device());
      const Tensor d_weight =
          call.weight ? Tensor::zeros(call.weight.shape(), DType::f32, device()) : Tensor();
      launch(Convolve{out, call});
      launch(ConvolveBackward{dx, d_weight, d_out, call});
      EXPECT_TRUE(is_close(out, function(inputs)));
      EXPECT_TRUE(has_slopes(dx, function, inputs, 0, d_out)) << x;
      EXPECT_TRUE(!d_weight || has_slopes(d_weight, function, inputs, 1, d_out)) << x;
    }
  }
}

TEST_P(LinearLayer, TheGatesMatchTheirFormulas) {
  for (const DType dtype : float_dtypes(device())) {
    for (const int64_t count : {1, 2}) {  // of the gates
      const GatesCall call = {random_tensor({2, 7, 3 * count}, dtype, device(), 1, 8),
                              random_tensor({3}, dtype, device(), 2), random_tensor({3}, dtype, device(), 3)};
      const std::vector inputs = {values_of(call.logits), values_of(call.step_bias),
                                  values_of(call.log_rates)};
      const Function function = [&](const std::vector<Values>& in) {
        Values log_decay, beta;
        for (int64_t i = 0; i < std::ssize(in[0]); ++i) {
          if (i / 3 % count == 1) beta.push_back(sigmoid(in[0][i]));
          if (i / 3 % count == 0)
            log_decay.push_back(-std::exp(in[2][i % 3]) * std::log1p(std::exp(in[0][i] + in[1][i % 3])));
        }
        log_decay.insert(log_decay.end(), beta.begin(), beta.end());
        return log_decay;
      };

      const Tensor out = poisoned({count, 2, 7, 3}, DType::f32, device());
      const Tensor d_out = random_tensor(out.shape(), dtype, device(), 4), arrived = cast(d_out, DType::f32);
      const auto beta_of = [&](const Tensor& both) { return count == 2 ? both.select(0, 1) : Tensor(); };
      const auto terms = [&] { return poisoned(call.shape(), DType::f32, device()); };
      const GatesBackward backward = {poisoned(call.logits.shape(), dtype, device()),
                                      terms(),
                                      terms(),
                                      arrived.select(0, 0),
                                      beta_of(arrived),
                                      call};
      launch(Gates{out.select(0, 0), beta_of(out), call});
      launch(backward);
      EXPECT_TRUE(is_close(out, function(inputs)));
      EXPECT_TRUE(has_slopes(backward.d_logits, function, inputs, 0, d_out));
      EXPECT_TRUE(has_slopes(sum_to(backward.bias_terms, {3}), function, inputs, 1, d_out));
      EXPECT_TRUE(has_slopes(sum_to(backward.rate_terms, {3}), function, inputs, 2, d_out));
    }
  }
}

TEST_P(LinearLayer, TheGatedNormMatchesItsFormula) {
  for (const DType dtype : float_dtypes(device())) {
    for (const Shape& shape : {Shape{7, 1}, {2100, 17}, {5, 128}, {3, 770}, {2, GatedNormCall::kWidest}}) {
      const auto random = [&](const Shape& of, unsigned seed) {
        return random_tensor(of, dtype, device(), seed);
      };
      const GateKind kind = shape[0] % 2 == 0 ? GateKind::silu : GateKind::sigmoid;
      const GatedNormCall call = {random(shape, 1), random(shape, 2), random({shape[1]}, 3), kind, 0.01F};
      const std::vector inputs = {values_of(call.x), values_of(call.gate), values_of(call.weight)};
      const Function function = [&, size = shape[1]](const std::vector<Values>& in) {
        Values out = in[0];
        for (int64_t first = 0; first < std::ssize(out); first += size) {
          const double* row = in[0].data() + first;
          const double rms =
              std::sqrt(std::inner_product(row, row + size, row, 0.0) / static_cast<double>(size) + 0.01);
          for (int64_t i = first; i < first + size; ++i)
            out[i] *= in[2][i - first] * sigmoid(in[1][i]) * (kind == GateKind::silu ? in[1][i] : 1) / rms;
        }
        return out;
      };

      const auto result = [&] { return poisoned(shape, dtype, device()); };
      const Tensor out = result(), d_out = random(shape, 4);
      const std::vector gradients = {result(), result(), Tensor::zeros({shape[1]}, DType::f32, device())};
      launch(GatedNorm{out, call});
      launch(GatedNormBackward{gradients[0], gradients[1], gradients[2], d_out, call});
      EXPECT_TRUE(is_close(out, function(inputs)));
      for (size_t i = 0; i < gradients.size(); ++i)
        EXPECT_TRUE(has_slopes(gradients[i], function, inputs, i, d_out)) << out;
    }
  }
}

}  // namespace
}  // namespace heed::test
