#include "layers/models/vision.h"

#include <algorithm>

#include "kernels/map.h"
#include "kernels/sum.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

constexpr int64_t kMostConfusedClasses = 100;

// Merging halves the axes of space, or the one of a sequence, and leaves time as it is.
Shape merged_grid(Shape grid) {
  for (size_t axis = grid.size() == 3 ? 1 : 0; axis < grid.size(); ++axis)
    grid[axis] = ceil_div(grid[axis], 2);
  return grid;
}

// Puts the tokens of each 2 × 2 side by side. An odd axis gains zeros.
Var merge(const Var& tokens, const Shape& grid) {
  const int64_t width = tokens.size(2), rows = grid.size() > 1 ? 2 : 1;
  Var x = reshape(tokens, {-1, rows > 1 ? grid[grid.size() - 2] : 1, grid.back(), width});
  for (int axis = rows > 1 ? 1 : 2; axis <= 2; ++axis) {
    if (x.size(axis) % 2 == 0) continue;
    x = cat({x, Tensor::zeros(x.value.slice(axis, 0, 1).shape(), x.value.dtype(), x.value.device())}, axis);
  }
  x = transpose(reshape(x, {x.size(0), x.size(1) / rows, rows, x.size(2) / 2, 2 * width}), 2, 3);
  return reshape(x, {tokens.size(0), -1, rows * 2 * width});
}

Tensor row_sums(const Tensor& x) { return sum_to(x, with_width(x.shape(), 1)); }
Tensor is_at_most(const Tensor& x, float limit) {
  return map(MapOp::less_equal, x, full({}, limit, DType::f32, x.device()));
}

}  // namespace

Classifier::Classifier(Parameters& parameters, const TransformerOptions& model,
                       const ClassifierOptions& options)
    : options_(options) {
  TransformerOptions stage = model;
  Shape grid = options.patching.grid();
  int64_t inputs = options.patching.values();
  for (int64_t i = 0, layers_before = 0; i < options.stages; ++i, layers_before += stage.layers) {
    if (i > 0) {
      inputs = stage.width * (grid.size() > 1 ? 4 : 2);
      grid = merged_grid(grid);
      for (int64_t* size : {&stage.width, &stage.heads, &stage.kv_heads, &stage.mlp_width}) *size *= 2;
      if (model.positions != PositionKind::rotary) stage.positions = PositionKind::none;
    }
    stage.layers = model.layers * (i + 1) / options.stages - layers_before;
    stage.class_token = model.class_token && i + 1 == options.stages;
    std::rotate_copy(model.attention.begin(),
                     model.attention.begin() + layers_before % std::ssize(model.attention),
                     model.attention.end(), stage.attention.begin());
    const std::string prefix = options.stages > 1 ? message("stages.", i, '.') : "";
    stages_.push_back({grid,
                       Linear(parameters, prefix + "input", inputs, stage.width, true, 1,
                              i == 0 ? Role::embedding : Role::matrix),
                       Transformer(parameters, stage, grid, prefix)});
  }
  head_ = &parameters.add("head.weight", {options.classes, stage.width}, {.deviation = kEmbeddingDeviation},
                          Role::output);
  head_bias_ = &parameters.add("head.bias", {options.classes}, {});
}

Var Classifier::logits(const Tensor& examples, const Pass& pass) const {
  Var x = options_.patching.cut(examples, head_->value.dtype());
  for (size_t i = 0; i < stages_.size(); ++i)
    x = stages_[i].body(stages_[i].input(i > 0 ? merge(x, stages_[i - 1].grid) : x), pass);
  const int64_t patches = count_of(stages_.back().grid);
  x = reshape(x.size(1) > patches ? slice(x, 1, patches, patches + 1) : mean(x, 1), {x.size(0), -1});
  // In 16 bits, two classes would often tie.
  return linear(cast(x, DType::f32), cast(*head_, DType::f32), cast(*head_bias_, DType::f32));
}

Score Classifier::score(const std::vector<Tensor>& batch, const Pass& pass) const {
  const Tensor is_real = contiguous(batch.at(1).slice(1, 0, 1));
  const Tensor& wanted = batch.at(2);
  const Var scores = logits(batch[0], pass);
  const auto classes = static_cast<float>(options_.classes);
  const float smoothing = pass.is_training() ? static_cast<float>(options_.label_smoothing) : 0;
  const Tensor targets = affine(wanted, 1 - smoothing, smoothing / (options_.multi_label ? 2 : classes));
  const Var losses = options_.multi_label ? (softplus(scores) - scores * targets) * (1 / classes)
                                          : (log_sum_exp(scores) - scores) * targets;
  return {sum(losses * is_real), sum_to(is_real, {}),
          pass.is_training() ? Tensor() : sums(scores.value, wanted, is_real)};
}

int64_t Classifier::sums_for(const ClassifierOptions& options) {
  return 1 + (options.multi_label || options.classes > kMostConfusedClasses
                  ? 0
                  : options.classes * options.classes);
}

// A class wins if no other scores as high, so a tie is never right.
Tensor Classifier::sums(const Tensor& scores, const Tensor& wanted, const Tensor& is_real) const {
  const int64_t classes = options_.classes;
  Tensor result = Tensor::empty({sums_for(options_)}, DType::f32, scores.device());
  const Tensor is_right =
      options_.multi_label
          ? is_at_most(row_sums(map(MapOp::equal, is_at_most(scores, 0), wanted)), 0)
          : map(MapOp::equal,
                row_sums(map(MapOp::less_equal, row_sums(map(MapOp::multiply, scores, wanted)), scores)),
                is_real);
  copy(result.select(0, 0), sum_to(map(MapOp::multiply, is_right, is_real), {}));
  if (result.count() == 1) return result;
  const Tensor wins = is_at_most(
      row_sums(map(MapOp::less_equal, scores.view({-1, classes, 1}), scores.view({-1, 1, classes}))), 1);
  copy(result.slice(0, 1, result.count()).view({classes, classes}),
       matmul(wanted.transpose(0, 1), wins.view({-1, classes})).value);
  return result;
}

Tensor Classifier::probabilities(const Tensor& examples) const {
  const Tape pause(Tape::Mode::paused);
  const Var scores = logits(examples, {.examples = examples.size(0)});
  return (options_.multi_label ? sigmoid(scores) : softmax(scores)).value;
}

}  // namespace heed
