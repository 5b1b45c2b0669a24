#include "layers/transformer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/generate.h"
#include "kernels/map.h"
#include "layers/ops/general.h"
#include "layers/pieces.h"

namespace heed {
namespace {

// Layers that write to the residual stream start smaller, so that its variance does not grow with the depth.
float residual_gain(const TransformerOptions& model) {
  return model.zero_init ? 0 : 1 / std::sqrt(2.0F * static_cast<float>(model.layers));
}

// Each axis has its share of the frequencies. A class token has the angle 0.
Tensor grid_sinusoids(const Var& tokens, const Shape& grid, int64_t frequencies) {
  constexpr double kBase = 100;  // The axes of a grid are short.
  const Device device = tokens.value.device();
  const Tensor waves = Tensor::zeros({tokens.size(1), 2, frequencies}, DType::f32, device);
  fill(waves.select(1, 0), 1);
  for (int64_t axis = 0, axes = std::ssize(grid), before = 1; axis < axes; before *= grid[axis++]) {
    const int64_t begin = frequencies * axis / axes, end = frequencies * (axis + 1) / axes;
    const Tensor by_axis = waves.slice(0, 0, count_of(grid)).view({before, grid[axis], -1, 2, frequencies});
    if (end > begin)
      copy(by_axis.slice(4, begin, end),
           generate({grid[axis], 1, 2, end - begin}, device, Sinusoids{end - begin, 0, kBase}));
  }
  return waves;
}

Tensor sinusoids(const Var& tokens, const Shape& grid, int64_t first, int64_t frequencies,
                 const RotaryOptions& options = {}) {
  if (grid.size() > 1) return grid_sinusoids(tokens, grid, frequencies);
  const Sinusoids plain = {frequencies, first, options.base};
  const StretchedSinusoids stretched = {plain, options.factor, options.ramp_start, options.ramp_end};
  return generate({tokens.size(1), 2, frequencies}, tokens.value.device(),
                  options.factor == 1 ? Formula(plain) : stretched);
}

// RoPE's table for a head of which only the first `pairs` pairs turn. Undefined if none does.
Tensor rotary_table(const Var& tokens, const Shape& grid, int64_t first, int64_t pairs,
                    const TransformerOptions& model) {
  if (model.positions != PositionKind::rotary || pairs == 0) return {};
  Tensor turning = sinusoids(tokens, grid, first, pairs, model.rotary);
  if (pairs == model.head_size() / 2) return turning;
  Tensor table = Tensor::zeros({tokens.size(1), 2, model.head_size() / 2}, DType::f32, turning.device());
  fill(table.select(1, 0), 1);
  copy(table.slice(2, 0, pairs), turning);
  return table;
}

std::vector<Block> make_blocks(Parameters& parameters, const TransformerOptions& model, const Shape& grid,
                               const std::string& prefix, bool crosses) {
  require(model.heads >= 1 && (model.given_head_size || model.width % model.heads == 0), "a width of ",
          model.width, " cannot be cut into ", model.heads, " heads");
  require(model.kv_heads >= 1 && model.heads % model.kv_heads == 0, model.heads, " heads cannot share ",
          model.kv_heads, " key heads");
  require(!model.attention.empty(), "a transformer needs at least one kind of attention");
  std::vector<Block> blocks;
  blocks.reserve(model.layers);
  for (int64_t i = 0; i < model.layers; ++i) {
    blocks.emplace_back(parameters, prefix + "blocks." + std::to_string(i), model,
                        model.attention[i % model.attention.size()], grid, crosses);
  }
  return blocks;
}

}  // namespace

Block::Block(Parameters& parameters, const std::string& name, const TransformerOptions& model,
             const AttentionOptions& attention, const Shape& grid, bool crosses)
    : activation_(model.activation),
      attention_({parameters, name + ".attention", model_for_layer(model, attention), attention, grid}, false,
                 residual_gain(model)),
      cross_(crosses ? std::make_optional<AttentionSublayer>(
                           AttentionSetup{parameters, name + ".cross", model, attention}, true,
                           residual_gain(model))
                     : std::nullopt),
      mlp_norm_(parameters, name + ".mlp_norm", model),
      up_(parameters, name + ".mlp.up", model.width, model.mlp_width * inputs_per_output(activation_),
          model.linear_bias),
      down_(parameters, name + ".mlp.down", model.mlp_width, model.width, model.linear_bias,
            residual_gain(model)) {
  up_.set_parts(parameters, model, model.width, Shape(inputs_per_output(activation_), model.mlp_width));
  down_.set_parts(parameters, model, model.mlp_width, {model.width});
}

std::vector<Var> Block::mix(Normalized input, const Var& source, const Tensor& rotary,
                            const Pass& pass) const {
  const Var mixed = attention_.mix(input.out, {}, rotary, pass);
  if (!cross_) return {input.sum, mixed};
  input = cross_->normalize({input.sum, attention_.output(mixed, pass)}, pass);
  return {input.sum, cross_->mix(input.out, source, {}, pass)};
}

std::vector<Var> Block::finish(const std::vector<Var>& mixed, const Pass& pass) const {
  const Normalized input =
      mlp_norm_({mixed[0], (cross_ ? *cross_ : attention_).output(mixed[1], pass)}, pass);
  const bool is_second_run = pass.recomputes() && Tape::is_recording();
  return {input.sum, mlp(input.out, up_, activation_, down_, pass, is_second_run)};
}

Residual Block::operator()(const Residual& x, const Var& source, const Tensor& rotary,
                           const Pass& pass) const {
  auto [sum, out] = attention_.normalize(x, pass);
  // The norm's backward keeps the sum, from which its result follows, so a recomputed block keeps no more.
  const Segment head = [this, rotary, pass,
                        normal = std::make_shared<Var>(std::move(out))](const auto& inputs) {
    if (!normal->value) {
      const Tape pause(Tape::Mode::paused);
      normal->value = attention_.normalize({.branch = inputs[0]}, Pass()).out.value;
    }
    std::vector<Var> mixed = mix({inputs[0], *normal}, inputs[1], rotary, pass);
    normal->value = {};
    return mixed;
  };
  const RowWise tail = std::bind_front(&Block::finish, this);
  const std::vector<Var> y = pass.recomputes() ? recompute_in_pieces(head, tail, {sum, source}, pass)
                                               : tail(head({sum, source}), pass);
  return {y[0], y[1]};
}

Transformer::Transformer(Parameters& parameters, const TransformerOptions& model, const Shape& grid,
                         const std::string& prefix, bool crosses)
    : options_(model),
      grid_(grid),
      positions_(model.positions == PositionKind::learned
                     ? &parameters.add(prefix + "positions", {count_of(grid), model.width},
                                       {.deviation = kEmbeddingDeviation}, Role::embedding)
                     : nullptr),
      class_token_(model.class_token ? &parameters.add(prefix + "class_token", {model.width},
                                                       {.deviation = kEmbeddingDeviation})
                                     : nullptr),
      embedding_norm_(model.embedding_norm
                          ? std::make_optional<Norm>(parameters, prefix + "embedding_norm", model)
                          : std::nullopt),
      blocks_(make_blocks(parameters, model, grid, prefix, crosses)),
      last_norm_(parameters, prefix + "last_norm", model) {}

Var Transformer::with_positions(const Var& tokens, int64_t first) const {
  const int64_t length = tokens.size(1);
  if (options_.positions == PositionKind::learned) {
    require(first + length <= positions_->size(0), "the model has learned ", positions_->size(0),
            " positions, and got ", first + length, " tokens");
    return tokens + slice(*positions_, 0, first, first + length);
  }
  if (options_.positions != PositionKind::sinusoidal) return tokens;
  const Tensor waves = sinusoids(tokens, grid_, first, ceil_div(options_.width, 2)).view({length, -1});
  // The tokens start near 0.02, and the waves would drown them.
  return tokens * std::sqrt(static_cast<float>(options_.width)) + waves.slice(1, 0, options_.width);
}

std::optional<int64_t> Transformer::carried_tokens() const {
  int64_t most = 0;
  for (const Block& block : blocks_) {
    const std::optional<int64_t> own = block.carried_tokens();
    if (!own) return std::nullopt;
    most = std::max(most, *own);
  }
  return most;
}

Var Transformer::operator()(const Var& tokens, const Pass& pass, const Var& source) const {
  const int64_t first = pass.carried != nullptr ? pass.carried->position : 0;
  if (pass.carried != nullptr) {
    require(carried_tokens().has_value(), "a layer of this model cannot go on from an earlier pass");
    require(!pass.documents, "a pass that goes on from an earlier one takes no documents");
    pass.carried->position += tokens.size(1);
  }
  Residual x = {.branch = with_positions(tokens, first)};
  if (class_token_ != nullptr)
    x.branch = cat({x.branch, expand(*class_token_, {tokens.size(0), 1, options_.width})}, 1);
  // Its pass drops nothing: the first block's norm does that to the result.
  if (embedding_norm_) x.branch = (*embedding_norm_)(x, Pass()).out;
  Pass of_blocks = pass;
  of_blocks.recompute = pass.recompute || options_.recompute;
  std::map<int64_t, Tensor> tables;  // by the pairs that turn
  for (const Block& block : blocks_) {
    const int64_t pairs =
        options_.rotary_pairs(options_.attention[(&block - blocks_.data()) % options_.attention.size()]);
    if (!tables.contains(pairs)) tables[pairs] = rotary_table(x.branch, grid_, first, pairs, options_);
    x = block(x, source, tables[pairs], of_blocks);
  }
  return last_norm_(x, pass).out;
}

}  // namespace heed
