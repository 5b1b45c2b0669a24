#include "layers/attention/attention.h"

#include <algorithm>
#include <bit>

#include "kernels/map.h"
#include "layers/attention/convolution.h"
#include "layers/attention/key_value_cache.h"
#include "layers/ops/general.h"

namespace heed {

QkNorm::QkNorm(const AttentionSetup& setup)
    : q_weight_(&setup.parameters.add(setup.name + ".q_norm.weight", {setup.model.head_size()}, {.mean = 1})),
      k_weight_(&setup.parameters.add(setup.name + ".k_norm.weight", {setup.model.head_size()}, {.mean = 1})),
      epsilon_(static_cast<float>(setup.model.norm_epsilon)) {}

Heads QkNorm::operator()(const Heads& heads, const Tensor& rotary) const {
  const Var q = head_norm(heads.q, *q_weight_, rotary, epsilon_);
  const Var k = head_norm(heads.k, *k_weight_, rotary, epsilon_);
  return {q, k, heads.v};
}

Var AttentionInput::split(const Var& tokens, int64_t heads) const {
  const int64_t places = tokens.size(1) / frames, size = tokens.size(2) / heads;
  Var y = reshape(tokens, {-1, places, heads, size});
  if (span == AttentionSpan::time)
    y = reshape(transpose(reshape(y, {-1, frames, places, heads, size}), 1, 2), {-1, frames, heads, size});
  return transpose(y, 1, 2);
}

Var AttentionInput::join(const Var& heads) const {
  Var y = transpose(heads, 1, 2);
  if (span == AttentionSpan::time)
    y = transpose(reshape(y, {x.size(0), -1, frames, y.size(2), y.size(3)}), 1, 2);
  return reshape(y, {x.size(0), x.size(1), -1});
}

Var Attention::operator()(const AttentionInput& input, const Pass& pass) const {
  return finish(input.join(attend(heads_of(input, pass), pass)), input.x);
}

Var Attention::attend(const Heads& /*heads*/, const Pass& /*pass*/) const {
  throw Error("a kind of attention must override attend() or operator()");
}

Heads Attention::heads_of(const AttentionInput& input, const Pass& pass) const {
  const Tensor rotary = input.qk_norm != nullptr ? Tensor() : input.rotary;
  Heads heads = input.packed ? prepare(input.packed, input.kv_heads, rotary) : prepare_cross(input.across);
  if (input.qk_norm != nullptr) heads = (*input.qk_norm)(heads, input.rotary);
  if (pass.reports != nullptr && !pass.reports->empty()) pass.reports->back().kernel = kernel(heads, pass);
  return heads;
}

config::Keys attention_keys(AttentionOptions& options) {
  const auto declared_by = [&](const AttentionKind& kind) {
    return kind.own_keys ? kind.own_keys(options) : config::Keys();
  };
  const AttentionKind& kind = kind_of_attention(options.kind);
  config::Keys known = declared_by(kind), keys;  // Its own come first, as another kind may use the same name.
  for (const AttentionKind& other : attention_kinds())
    std::ranges::move(declared_by(other), back_inserter(known));
  for (const std::string& name : kind.keys) {
    const auto found = std::ranges::find(known, message(config::kAttention, '.', name), &config::Key::name);
    if (found != known.end()) keys.push_back(*found);
  }
  for (const config::Key& key : declared_by(kind)) {
    require(key.name.starts_with("model.attention."), "the attention kind '", kind.name,
            "' declares the key ", key.name, ", whose name must start with model.attention.");
    if (std::ranges::count(keys, key.name, &config::Key::name) == 0) keys.push_back(key);
  }
  // Every kind takes it. One that declares it convolves by itself.
  const config::Key convolution = convolution_key(options.convolution);
  if (std::ranges::count(keys, convolution.name, &config::Key::name) == 0) keys.push_back(convolution);
  return keys;
}

AttentionOptions with_default_window(AttentionOptions options, const Shape& grid) {
  const AttentionKind& kind = kind_of_attention(options.kind);
  if (options.window.empty() && kind.default_window) options.window = kind.default_window(options, grid);
  return options;
}

TransformerOptions model_for_layer(TransformerOptions model, const AttentionOptions& options) {
  if (const auto& adjust = kind_of_attention(options.kind).adjust_model) adjust(model, options);
  return model;
}

std::unique_ptr<Attention> make_attention(const AttentionSetup& setup) {
  return kind_of_attention(setup.options.kind).make(setup);
}

std::unique_ptr<Attention> make_attention(const AttentionSetup& setup, const std::string& kind) {
  AttentionOptions options = setup.options;
  options.kind = kind;
  return make_attention({setup.parameters, setup.name, setup.model, options, setup.grid});
}

Heads with_earlier_keys(const Heads& heads, KeyValueCache& cache, int64_t kept) {
  const int64_t added = heads.k.size(2), earlier = std::min(cache.length, kept);
  const bool is_full = !cache.keys || cache.length + added > cache.keys.size(2);
  const int64_t start = is_full ? earlier : cache.length;
  const auto extended = [&](Tensor& buffer, const Tensor& rows) {
    if (is_full) {
      // Room for as many again keeps the cost of moving constant for each token.
      Shape shape = rows.shape();
      shape[2] = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * earlier + added));
      const Tensor moved = Tensor::empty(shape, rows.dtype(), rows.device());
      if (earlier > 0)
        copy(moved.slice(2, 0, earlier), buffer.slice(2, cache.length - earlier, cache.length));
      buffer = moved;
    }
    copy(buffer.slice(2, start, start + added), rows);
    return buffer.slice(2, start - earlier, start + added);
  };
  Heads result = {heads.q, extended(cache.keys, heads.k.value), extended(cache.values, heads.v.value)};
  cache.length = start + added;
  return result;
}

}  // namespace heed
