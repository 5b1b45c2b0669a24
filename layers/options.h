// The shape of a transformer, as plain values. docs/configuration.md explains each one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/registry.h"
#include "kernels/activation.h"
#include "kernels/norm.h"

namespace heed {

enum class PositionKind : uint8_t { learned, rotary, sinusoidal, none };
enum class BiasKind : uint8_t { none, alibi, relative, t5, learned };
enum class DecayKind : uint8_t { alibi, none, learned, gated };
// The tokens of a clip that a layer mixes: all, those of each frame, or those at each place.
enum class AttentionSpan : uint8_t { grid, space, time };

// A kind takes those of these options that it lists or declares. It keeps any new ones in `own`.
struct AttentionOptions {
  std::string kind = "flash";
  bool causal = true;
  double dropout = 0;
  std::optional<double> scale;  // 1/√D if empty
  std::vector<int64_t> window;  // the keys that a query sees on each axis; all if empty
  BiasKind bias = BiasKind::none;
  int64_t memory = 0;
  DecayKind decay = DecayKind::alibi;
  std::vector<int64_t> dilation = {1};  // one for all axes or one for each, like `stride` and `window`
  std::vector<int64_t> stride = {1};
  std::vector<bool> causal_axes;  // if set, it refines `causal`, which then says whether all axes are
  AttentionSpan span = AttentionSpan::grid;  // set by a model, and never by a config
  OwnOptions own;
  int64_t convolution = 0;  // the taps of one that the sublayer applies to q, k and v
  double rotary = 1;        // the share of a head's pairs that RoPE turns
};

// Wavelengths, in tokens, from `ramp_end` on are stretched by `factor`, those up to `ramp_start` are not, and
// those between are in part.
struct RotaryOptions {
  double base = 10000;
  double factor = 1;
  double ramp_start = 0, ramp_end = 0;
};

struct TransformerOptions {
  int64_t layers = 4;
  int64_t width = 128;
  int64_t heads = 4;
  int64_t kv_heads = 4;
  int64_t mlp_width = 512;
  double dropout = 0;
  NormKind norm = NormKind::layer;
  ActivationKind activation = ActivationKind::gelu;
  PositionKind positions = PositionKind::learned;
  bool linear_bias = true;
  bool tie_embeddings = true;
  bool recompute = false;
  bool class_token = false;  // a learned token follows the grid's; it sees them all, and they all see it
  std::vector<AttentionOptions> attention = {{}};  // repeats over the layers
  std::optional<int64_t> given_head_size;
  std::optional<bool> qkv_bias, out_bias;  // of attention's projections; `linear_bias` if empty
  double norm_epsilon = 1e-5;
  RotaryOptions rotary;
  bool qk_norm = false;
  bool embedding_norm = false;
  bool zero_init = false;
  std::optional<double> logit_cap;
  std::optional<int64_t> lora;       // the adapters' rank
  std::optional<double> lora_alpha;  // the rank if empty

  int64_t head_size() const { return given_head_size.value_or(width / heads); }
  int64_t attention_width() const { return heads * head_size(); }  // of the joined heads
  int64_t rotary_pairs(const AttentionOptions& layer) const {
    return static_cast<int64_t>(layer.rotary * static_cast<double>(head_size())) / 2;
  }
  bool has_qkv_bias() const { return qkv_bias.value_or(linear_bias); }
  bool has_out_bias() const { return out_bias.value_or(linear_bias); }
  bool has_learned_bias() const {
    return std::ranges::count(attention, BiasKind::learned, &AttentionOptions::bias) > 0;
  }
};

}  // namespace heed
