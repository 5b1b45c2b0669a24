// A delta layer has v first in its projection and q last, and shares the heads of q where others share those
// of v.

#include <array>
#include <numeric>

#include "layers/attention/gated.h"
#include "layers/ops/general.h"
#include "train/run/pretrained/pretrained.h"

namespace heed {
namespace {

struct Projection {
  bool is_delta;
  int64_t key_size, value_size;
  std::array<int64_t, 3> heads;  // of its three parts, in their order
};

Projection projection_of(const TransformerOptions& model, int64_t layer) {
  const AttentionOptions& attention = model.attention[layer % model.attention.size()];
  const TransformerOptions own = model_for_layer(model, attention);
  return {is_delta(attention),
          own.head_size(),
          with_value_heads(own, attention).head_size(),
          {own.heads, own.kv_heads, own.kv_heads}};
}

// A head is repeated where there are to be more, and a group is averaged where there are to be fewer.
Tensor with_parts_reversed(const Tensor& stored, const Projection& from, const Projection& to,
                           const Shape& shape) {
  const Var heads =
      reshape(cast(Var(stored), DType::f32), {std::reduce(from.heads.begin(), from.heads.end()), 1, -1});
  std::vector<Var> parts(3);
  for (int64_t i = 0, first = 0; i < 3; first += from.heads[i++]) {
    const int64_t old_count = from.heads[i], count = to.heads[2 - i], common = std::lcm(old_count, count);
    const Var repeated =
        expand(slice(heads, 0, first, first + old_count), {old_count, common / old_count, heads.size(2)});
    parts[2 - i] = mean(reshape(repeated, {count, common / count, -1}), 1);
  }
  return reshape(cat(parts, 0), shape).value;
}

}  // namespace

bool has_swaps(const TransformerOptions& source, const TransformerOptions& target) {
  for (int64_t i = 0; i < target.layers; ++i) {
    if (projection_of(source, i).is_delta != projection_of(target, i).is_delta) return true;
  }
  return false;
}

void follow_swaps(StoredWeights& weights, const TransformerOptions& source,
                  const TransformerOptions& target) {
  for (int64_t i = 0; i < target.layers; ++i) {
    const Projection from = projection_of(source, i), to = projection_of(target, i);
    if (from.is_delta == to.is_delta) continue;
    const std::string layer = message("blocks.", i, ".attention.");
    weights.erase(layer + "convolution.weight");
    const Shape sizes = {from.key_size, from.value_size, to.key_size, to.value_size};
    for (const char* name : {"qkv.weight", "qkv.bias"}) {
      const auto old = weights.extract(layer + name);
      if (!old || std::ranges::min(sizes) != std::ranges::max(sizes)) continue;  // It starts fresh.
      Shape shape = old.mapped().shape;
      shape.at(0) = std::reduce(to.heads.begin(), to.heads.end()) * to.key_size;
      weights[layer + name] = {
          shape, [=, read = old.mapped().read] { return with_parts_reversed(read(), from, to, shape); }};
    }
  }
}

}  // namespace heed
