// The kernels that work row by row, on widths on both sides of a pack, a warp and a block.
#include "reference/rows.h"
#include "kernels/activation.h"
#include "kernels/embedding.h"
#include "kernels/generate.h"
#include "kernels/head_norm.h"
#include "kernels/norm.h"
#include "kernels/rotary.h"
#include "kernels/softmax.h"
#include "support/tensors.h"

namespace heed::test {
namespace {

using reference::append;
using reference::row_of;

class Rows : public OnEachDevice {
 protected:
  template <class Body>
  void for_each_shape(const Body& body) {
    for (const DType each : float_dtypes(device())) {
      for (const Shape& shape :
           std::vector<Shape>{{1, 1}, {70, 5}, {9, 65}, {1403, 24}, {5, 768}, {3, 4099}, {2, 20000}}) {
        dtype = each, rows = shape[0], width = shape[1];
        SCOPED_TRACE(message(dtype, shape));
        body();
      }
    }
  }

  Tensor random(const Shape& shape, float deviation = 1) {
    return random_tensor(shape, dtype, device(), ++seed, deviation);
  }
  Tensor output(const Shape& shape) const { return poisoned(shape, dtype, device()); }
  static Tensor ones(const Shape& shape) { return full(shape, 1, DType::f32, device()); }

  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t width = 0;
  unsigned seed = 0;
};
HEED_ON_EACH_DEVICE(Rows);

TEST_P(Rows, AddNorm) {
  for (const bool with_options : {false, true}) {
    for_each_shape([&] {
      const auto optional = [&](const Shape& shape) { return with_options ? random(shape) : Tensor(); };
      const auto or_zeros = [](const Tensor& x, int64_t count) { return x ? values_of(x) : Values(count); };
      const Shape shape = {rows, width};
      const bool centered = with_options == (width % 2 == 0);
      const Dropout dropout = {with_options ? 0.3F : 0, Tensor::from<int64_t>({1, 2, 3}, {3}, device()), 4,
                               rows};
      const AddNorm forward = {
          output(shape), output(shape),   ones({rows, 2}),   optional(shape),
          random(shape), random({width}), optional({width}), centered ? NormKind::layer : NormKind::rms,
          dropout};
      const AddNormBackward backward = {output(shape),   output(shape), ones({width}), ones({width}),
                                        optional(shape), random(shape), forward.sum,   forward.statistics,
                                        forward.weight,  forward.kind,  dropout};
      launch(forward);
      launch(backward);

      const Values factors = values_of(
          dropout ? generate(shape, device(), DropoutFactors{{dropout, rows * width}}) : ones(shape));
      Values sum = or_zeros(forward.residual, rows * width);
      const Values branch = values_of(forward.branch);
      for (size_t i = 0; i < sum.size(); ++i) sum[i] += branch[i] * factors[i];
      ASSERT_TRUE(is_close(forward.sum, sum));

      sum = values_of(forward.sum);
      const Values weight = values_of(forward.weight);
      const Values bias = or_zeros(forward.bias, width);
      const Values d_out = values_of(backward.d_out);
      Values out;
      Values d_residual = or_zeros(backward.d_sum, rows * width);
      Values d_weight(width, 1);
      Values d_bias(width, 1);
      for (int64_t row = 0; row < rows; ++row) {
        const Values normal = reference::normalized(row_of(sum, row, width), centered);
        Values dy = row_of(d_out, row, width);
        for (int64_t i = 0; i < width; ++i) {
          out.push_back(normal[i] * weight[i] + bias[i]);
          d_weight[i] += dy[i] * normal[i];
          d_bias[i] += dy[i];
          dy[i] *= weight[i];
        }
        const Values dx = reference::normalized_gradient(row_of(sum, row, width), dy, centered);
        for (int64_t i = 0; i < width; ++i) d_residual[row * width + i] += dx[i];
      }
      EXPECT_TRUE(is_close(forward.out, out));
      EXPECT_TRUE(is_close(backward.d_residual, d_residual));
      EXPECT_TRUE(is_close(backward.d_weight, d_weight));
      EXPECT_TRUE(is_close(backward.d_bias, d_bias));
      if (!dropout) return;
      for (size_t i = 0; i < sum.size(); ++i) d_residual[i] *= factors[i];
      EXPECT_TRUE(is_close(backward.d_branch, d_residual));
    });
  }
}

TEST_P(Rows, Activations) {
  using enum ActivationKind;
  for (const ActivationKind kind : {gelu, swiglu, relu, relu2}) {
    const bool is_gated = kind == swiglu;
    const auto function = is_gated       ? reference::silu
                          : kind == gelu ? reference::gelu
                          : kind == relu ? reference::relu
                                         : reference::relu2;
    for_each_shape([&] {
      const int64_t inputs = is_gated ? 2 * width : width;
      const Activate forward = {output({rows, width}), random({rows, inputs}, 4), kind};
      const ActivateBackward backward = {output({rows, inputs}), ones({inputs}), random({rows, width}),
                                         forward.x, kind};
      launch(forward);
      launch(backward);

      const Values x = values_of(forward.x);
      const Values dy = values_of(backward.d_out);
      Values out(dy.size());
      Values dx(x.size());
      for (int64_t i = 0; i < rows * width; ++i) {
        const int64_t at = i / width * inputs + i % width;
        const double gated = is_gated ? x[at + width] : 1;
        out[i] = function(x[at]) * gated;
        dx[at] = dy[i] * gated * reference::derivative(function, x[at]);
        if (is_gated) dx[at + width] = dy[i] * function(x[at]);
      }
      Values d_bias(inputs, 1);
      for (size_t i = 0; i < dx.size(); ++i) d_bias[i % inputs] += dx[i];
      EXPECT_TRUE(is_close(forward.out, out));
      EXPECT_TRUE(is_close(backward.dx, dx));
      EXPECT_TRUE(is_close(values_of(backward.d_bias), d_bias, rounding_tolerance(dtype)));
    });
  }
}

TEST_P(Rows, Softmax) {
  for_each_shape([&] {
    const Softmax forward = {output({rows, width}), affine(random({rows, width}, 5), 1, 300)};
    fill(forward.x.select(0, rows / 2), -INFINITY);
    const SoftmaxBackward backward = {output({rows, width}), random({rows, width}), forward.out};
    launch(forward);
    launch(backward);

    const Values x = values_of(forward.x);
    const Values y = values_of(forward.out);
    const Values dy = values_of(backward.d_out);
    Values out;
    Values dx;
    for (int64_t row = 0; row < rows; ++row) {
      append(out, reference::softmax(row_of(x, row, width)));
      const double expected = reference::dot(row_of(y, row, width), row_of(dy, row, width));
      for (int64_t i = row * width; i < (row + 1) * width; ++i) dx.push_back(y[i] * (dy[i] - expected));
    }
    EXPECT_TRUE(is_close(forward.out, out));
    EXPECT_TRUE(is_close(backward.dx, dx));
  });
}

TEST_P(Rows, CrossEntropy) {
  for (const float cap : {0.0F, 2.5F, 1e5F}) {
    SCOPED_TRACE(cap);
    for_each_shape([&] {
      const int64_t classes = width - width / 7;
      std::vector<int32_t> targets(rows);
      for (int64_t row = 0; row < rows; ++row)
        targets[row] = static_cast<int32_t>(row % 4 == 2 ? -1 : (classes - 1 + row * 7919) % classes);
      CrossEntropy kernel = {
          ones({rows}), random({rows, width}, 3), Tensor::from(targets, {rows}, device()), classes, false,
          cap};
      const Values logits = values_of(kernel.logits);
      Values losses(rows);
      Values gradient(logits.size());
      for (int64_t row = 0; row < rows; ++row) {
        if (targets[row] < 0) continue;
        Values capped(logits.begin() + row * width, logits.begin() + row * width + classes);
        for (double& logit : capped) logit = cap > 0 ? cap * std::tanh(logit / cap) : logit;
        Values probabilities = reference::softmax(capped);
        losses[row] = -std::log(probabilities[targets[row]]--);
        for (int64_t i = 0; i < classes && cap > 0; ++i) probabilities[i] *= 1 - std::pow(capped[i] / cap, 2);
        std::ranges::copy(probabilities, gradient.begin() + row * width);
      }
      // With 16-bit logits, a GPU's tanh may be off by this share, and so may each capped logit.
      const double error = cap > 0 && dtype != DType::f32 ? 0x1p-11 : 0;
      const double largest =
          std::min<double>(cap, std::abs(std::ranges::max(logits, {}, [](double x) { return std::abs(x); })));
      for (const bool with_gradient : {false, true}) {
        kernel.gradient = with_gradient;
        launch(kernel);
        EXPECT_TRUE(is_close(values_of(kernel.losses), losses, rounding_tolerance(DType::f32) + 2 * error));
        EXPECT_TRUE(is_close(values_of(kernel.logits), with_gradient ? gradient : logits,
                             rounding_tolerance(dtype) + error * largest));
      }
    });
  }
}

TEST_P(Rows, ATargetThatIsNoClassGivesNan) {
  const CrossEntropy kernel = {ones({1}), ones({1, 4}), Tensor::from<int32_t>({1 << 30}, {1}, device()), 4};
  launch(kernel);
  EXPECT_TRUE(std::isnan(values_of(kernel.losses)[0]));
}

TEST_P(Rows, Embedding) {
  for_each_shape([&] {
    constexpr int64_t kEntries = 40;
    std::mt19937 generator(seed);
    std::vector<int32_t> ids(rows);  // One id is very frequent, and some lie outside the table.
    for (int32_t& id : ids)
      id = generator() % 3 == 0 ? 7 : static_cast<int32_t>(generator() % (kEntries + 2)) - 1;
    const Embed forward = {output({rows, width}), random({kEntries, width}),
                           Tensor::from(ids, {rows}, device())};
    EmbedBackward backward = {ones({kEntries, width}), random({rows, width}), forward.ids};
    launch(forward);
    launch(backward);

    const Values table = values_of(forward.table);
    const Values dy = values_of(backward.d_out);
    Values out;
    Values d_table(table.size(), 1);
    for (int64_t row = 0; row < rows; ++row) {
      const bool is_inside = ids[row] >= 0 && ids[row] < kEntries;
      append(out, is_inside ? row_of(table, ids[row], width) : Values(width));
      for (int64_t i = 0; i < width && is_inside; ++i) d_table[ids[row] * width + i] += dy[row * width + i];
    }
    EXPECT_EQ(values_of(forward.out), out);
    EXPECT_TRUE(is_close(backward.d_table, d_table));
    const Values first_time = values_of(std::exchange(backward.d_table, ones({kEntries, width})));
    launch(backward);
    EXPECT_EQ(values_of(backward.d_table), first_time);
  });
}

TEST_P(Rows, Rotary) {
  for (const DType each : float_dtypes(device())) {
    for (const int64_t size : {1, 2, 7, 64, 100}) {
      dtype = each;
      const int64_t half = size / 2;
      const Rotate kernel = {output({2, 9, 3, size}), random({2, 9, 3, size}),
                             generate({9, 2, half}, device(), Sinusoids{half}), 2};
      launch(kernel);
      const Values x = values_of(kernel.x);
      Values out;
      for (int64_t head = 0; head < 54; ++head)
        append(out, reference::rotated(row_of(x, head, size), head % 3 < 2 ? head / 3 % 9 : 0));
      EXPECT_TRUE(is_close(kernel.out, out));
    }
  }
}

// The heads are a part of packed projections, as in a model. The longest case is summed in several parts.
TEST_P(Rows, HeadNorm) {
  constexpr int64_t kBatch = 2, kHeads = 7;  // a whole group of the GPU's, and part of one
  for (const DType each : float_dtypes(device())) {
    for (const Shape& sizes :
         std::vector<Shape>{{1, 1}, {9, 2}, {5, 7}, {9, 18}, {67, 64}, {3, 100}, {2, 255}, {5, 256}}) {
      for (const bool rotates : {false, true}) {
        const int64_t length = sizes[0], size = sizes[1];
        if (rotates && size % 2 == 1) continue;
        dtype = each;
        SCOPED_TRACE(message(dtype, sizes, rotates));
        const Shape shape = {kBatch, kHeads, length, size}, packed = {kBatch, length, kHeads + 2, size};
        const auto part = [](const Tensor& whole) { return whole.slice(2, 1, kHeads + 1).transpose(1, 2); };
        const Tensor d_packed = output(packed);
        const HeadNorm forward = {
            output(shape), part(random(packed, 3)), random({size}),
            rotates ? generate({length, 2, size / 2}, device(), Sinusoids{size / 2}) : Tensor()};
        fill(forward.x.select(0, 1).select(0, 1).select(0, 0), 0);
        const HeadNormBackward backward = {part(d_packed), ones({size}),   random(shape),
                                           forward.x,      forward.weight, forward.sinusoids};
        launch(forward);
        launch(backward);

        const Values x = values_of(forward.x), weight = values_of(forward.weight);
        const Values d_out = values_of(backward.d_out), dx = values_of(backward.dx);
        Values out, d_weight(size, 1);
        for (int64_t row = 0; row < kBatch * kHeads * length; ++row) {
          const int64_t position = rotates ? row % length : 0;
          Values y = reference::normalized(row_of(x, row, size), false);
          Values dy = reference::rotated(row_of(d_out, row, size), -position);
          for (int64_t i = 0; i < size; ++i) {
            d_weight[i] += dy[i] * y[i];
            y[i] *= weight[i];
            dy[i] *= weight[i];
          }
          append(out, reference::rotated(y, position));
          // Row by row, as the head of zeros has a far larger gradient than the others.
          ASSERT_TRUE(is_close(row_of(dx, row, size),
                               reference::normalized_gradient(row_of(x, row, size), dy, false),
                               rounding_tolerance(dtype)))
              << "row " << row;
        }
        EXPECT_TRUE(is_close(forward.out, out));
        EXPECT_TRUE(is_close(backward.d_weight, d_weight));
        for (const int64_t beside : {int64_t{0}, kHeads + 1})
          EXPECT_TRUE(std::ranges::all_of(values_of(d_packed.select(2, beside)),
                                          [](double v) { return std::isnan(v); }));
      }
    }
  }
}

TEST_P(Rows, RefusesHeadsThatItCannotNormAndABadCap) {
  const auto norm = [](const Tensor& x, int64_t size, const Tensor& sinusoids = {}) {
    return [=] { launch(HeadNorm{empty_like(x), x, ones({size}), sinusoids}); };
  };
  EXPECT_TRUE(is_refused(norm(ones({1, 1, 2, 257}), 257), {"qk_norm", "256"}));
  EXPECT_TRUE(is_refused(norm(ones({1, 1, 2, 4}), 2), {"weight", "[4]"}));
  EXPECT_TRUE(is_refused(norm(ones({1, 1, 2, 3}), 3, ones({2, 2, 1})), {"even"}));
  EXPECT_TRUE(is_refused(norm(ones({1, 1, 2, 4}), 4, ones({3, 2, 2})), {"sinusoids"}));
  EXPECT_TRUE(is_refused(norm(ones({1, 1, 4, 4}).transpose(2, 3), 4), {"contiguous last axis"}));
  const CrossEntropy loss = {ones({1}), ones({1, 4}), Tensor::zeros({1}, DType::i32, device()), 4, true, -1};
  EXPECT_TRUE(is_refused([&] { launch(loss); }, {"cap", "-1"}));
}

}  // namespace
}  // namespace heed::test
