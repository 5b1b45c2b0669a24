#include <algorithm>
#include <bit>

#include "kernels/fused/fused.h"
#include "kernels/generate.h"
#include "kernels/map.h"
#include "kernels/matmul.h"
#include "kernels/softmax.h"
#include "kernels/sum.h"
#include "layers/ops/fused.h"
#include "layers/ops/general.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

Tensor flat_targets(const Tensor& targets, const Var& x) {
  require(x.value.rank() >= 1 && targets.shape() == Shape(x.shape().begin(), x.shape().end() - 1),
          "cross-entropy: expected a target for each row of ", x.value, ", got ", targets);
  return contiguous(targets).view({targets.count()});
}

// Adds a gradient that was computed with the loss, now that the loss's own, `factor`, is known.
void add_scaled(const GradientPtr& grad, const Tensor& part, const Tensor& factor) {
  if (!grad) return;
  if (grad->is_fixed) {
    const Tensor total = gradient_accumulator(grad);
    launch(Map{.op = MapOp::multiply_add, .out = total, .a = part, .b = factor, .c = total});
    return add_gradient(grad, total);
  }
  launch(Map{.op = MapOp::multiply, .out = part, .a = part, .b = factor});
  add_gradient(grad, part);
}

Tensor with_rows_scaled(const Tensor& x, const Tensor& factors) {
  Tensor out = empty_like(x);
  launch(Map{.op = MapOp::multiply, .out = out, .a = x, .b = factors});
  return out;
}

// Tensor cores need rows of logits that are a multiple of 16 bytes long, and GPT-2 has 50,257 classes.
Tensor with_padded_rows(const Tensor& weight) {
  if (weight.device() == Device::cpu || weight.size(0) % 8 == 0) return weight;
  Tensor padded =
      Tensor::zeros({round_up(weight.size(0), 64), weight.size(1)}, weight.dtype(), weight.device());
  copy(padded.slice(0, 0, weight.size(0)), weight);
  return padded;
}

// Equal chunks, as large as a budget allows: small ones would leave the matmuls short of work. Their
// number is a power of two, which cuts the usual batches into whole tiles.
int64_t rows_per_chunk(int64_t rows, const Tensor& weight, bool is_trained) {
  const int64_t budget = int64_t{weight.device() == Device::cpu ? 64 : 1280} << 20;
  const int64_t bytes = rows * weight.size(0) * size_of(weight.dtype());
  uint64_t count = std::bit_ceil(static_cast<uint64_t>(ceil_div(bytes, budget)));
  // Without a gradient of the weight to add to, a chunk need only give dx a tile for each multiprocessor.
  // Below 256 MiB, little is left to save.
  if (!is_trained) {
    const int64_t most = std::min(rows / std::max<int64_t>(1024, (1 << 22) / weight.size(1)), bytes >> 28);
    count = std::max(count, std::bit_floor(static_cast<uint64_t>(most)));
  }
  return round_up(ceil_div(rows, static_cast<int64_t>(count)), 8);
}

}  // namespace

Var squared_error(const Var& x, const Var& target) {
  const Var error = cast(x, DType::f32) - target;
  return sum(error * error);
}

Var absolute_error(const Var& x, const Var& target) { return sum(abs(cast(x, DType::f32) - target)); }

Var cross_entropy(const Var& logits, const Tensor& targets) {
  const Tensor wanted = flat_targets(targets, logits);
  const Tensor d_logits = map(MapOp::copy, logits.value);
  const Tensor losses = Tensor::empty(wanted.shape(), DType::f32, d_logits.device());
  launch(CrossEntropy{losses, d_logits, wanted, logits.size(-1)});
  return record(sum_to(losses, {}), {logits.grad},
                [d_logits, grad = logits.grad](const Tensor& dy) { add_scaled(grad, d_logits, dy); });
}

Tensor are_scored(const Tensor& targets) {
  Tensor flags = Tensor::empty(targets.shape(), DType::f32, targets.device());
  launch(Map{.op = MapOp::less_equal, .out = flags, .b = targets});  // The missing operand reads as 0.
  return flags;
}

Tensor right_answers(const Tensor& x, const Tensor& weight, const Tensor& targets) {
  constexpr int64_t kLogitsAtOnce = 1 << 24;
  const int64_t rows = targets.count(), classes = weight.size(0),
                chunk = std::max<int64_t>(1, kLogitsAtOnce / classes);
  const Tensor inputs = as_matrix(x), ids = generate({classes}, x.device(), Counting{0});
  Tensor right = Tensor::empty(targets.shape(), DType::f32, x.device());
  for (int64_t begin = 0; begin < rows; begin += chunk) {
    const int64_t end = std::min(begin + chunk, rows);
    const auto part = [&](const Tensor& all) { return reshape(all, {rows, 1}).slice(0, begin, end); };
    const auto row_sums = [](const Tensor& terms) { return sum_to(terms, {terms.size(0), 1}); };
    const Tensor logits = Tensor::empty({end - begin, classes}, DType::f32, x.device()),
                 is_target = empty_like(logits);
    launch(Matmul{.out = logits, .a = inputs.slice(0, begin, end), .b = weight.transpose(0, 1)});
    launch(Map{.op = MapOp::equal, .out = is_target, .a = ids, .b = part(targets)});
    const Tensor own = row_sums(map(MapOp::multiply, logits, is_target)), is_scored = row_sums(is_target);
    const Tensor is_alone = map(MapOp::equal, row_sums(map(MapOp::less_equal, own, logits)), is_scored);
    launch(Map{.op = MapOp::multiply, .out = part(right), .a = is_alone, .b = is_scored});
  }
  return right;
}

Var linear_cross_entropy(const Var& x, const Var& weight, const Tensor& targets, int64_t chunk_rows,
                         float cap, const Tensor& row_losses) {
  const Tensor wanted = flat_targets(targets, x);
  const int64_t rows = wanted.count();
  const int64_t classes = weight.size(0);
  const Tensor inputs = as_matrix(x.value);
  const Tensor padded = with_padded_rows(weight.value);
  const Device device = inputs.device();
  int64_t chunk =
      std::min(rows, chunk_rows > 0 ? chunk_rows : rows_per_chunk(rows, padded, weight.grad != nullptr));
  require(rows > 0, "cross-entropy: ", x.value, " has no rows");

  // The gradients are taken now, while a chunk's logits exist, so that backward need not compute them again.
  const bool with_gradients = needs_backward({x.grad, weight.grad});
  const Tensor dx = with_gradients ? empty_like(inputs) : Tensor();
  const bool is_fused = MatmulCrossEntropy{.x = inputs.slice(0, 0, chunk), .weight = padded}.is_fused();
  // But all the logits may be smaller than a chunk and the weight's gradient together. Then they are kept,
  // and backward adds that gradient straight to its total.
  const bool keeps_logits = with_gradients && weight.grad && is_fused && chunk_rows <= 0 &&
                            padded.size(0) == classes && rows - chunk <= 2 * x.size(-1);
  if (keeps_logits) chunk = rows;
  const Tensor d_weight = with_gradients && weight.grad && !keeps_logits
                              ? Tensor::empty(padded.shape(), DType::f32, device)
                              : Tensor();
  const Tensor losses = row_losses ? row_losses : Tensor::empty({rows}, DType::f32, device);
  const Tensor buffer = Tensor::empty({chunk, padded.size(0)}, inputs.dtype(), device);
  const Tensor factors = is_fused ? Tensor::empty({rows, 1}, DType::f32, device) : Tensor();
  for (int64_t begin = 0; begin < rows; begin += chunk) {
    const int64_t end = std::min(begin + chunk, rows);
    const auto part = [&](const Tensor& whole) { return whole.slice(0, begin, end); };
    const Tensor logits = buffer.slice(0, 0, end - begin);
    Tensor input = part(inputs);
    if (is_fused) {
      launch(
          MatmulCrossEntropy{part(losses), logits, part(factors), input, padded, part(wanted), classes, cap});
    } else {
      launch(Matmul{.out = logits, .a = input, .b = padded.transpose(0, 1)});
      launch(CrossEntropy{part(losses), logits, part(wanted), classes, with_gradients, cap});
    }
    if (!with_gradients) continue;
    launch(Matmul{.out = part(dx), .a = logits, .b = padded});
    if (!d_weight) continue;
    // The rows' factors are applied to the narrow matrices: to the input here, and to dx in backward.
    if (is_fused) input = with_rows_scaled(input, part(factors));
    launch(Matmul{.out = d_weight, .a = logits.transpose(0, 1), .b = input, .accumulate = begin > 0});
  }
  const auto backward = [=, kept = keeps_logits ? buffer : Tensor(), x_grad = x.grad,
                         weight_grad = weight.grad](const Tensor& dy) {
    const Tensor scales = factors ? map(MapOp::multiply, factors, dy) : dy;
    if (x_grad)
      add_scaled(x_grad, dx.view(x_grad->shape), factors ? scales.view(with_width(x_grad->shape, 1)) : dy);
    if (d_weight) add_scaled(weight_grad, d_weight.slice(0, 0, classes), dy);
    if (kept) add_product(weight_grad, kept.transpose(0, 1), with_rows_scaled(inputs, scales));
  };
  return record(sum_to(losses, {}), {x.grad, weight.grad}, backward);
}

}  // namespace heed
