#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/registry.h"
#include "layers/keys.h"
#include "layers/options.h"

namespace heed {

class Attention;
struct AttentionSetup;

struct AttentionKind {
  static constexpr const char* kNoun = "attention kind";

  std::string name;
  std::vector<std::string> keys;  // the options of other kinds that it takes too, such as "causal"
  std::function<std::unique_ptr<Attention>(const AttentionSetup&)> make;
  bool crosses = false;  // whether its queries and keys may come from two sequences
  // If set, it gives the window of options that have none, on a grid.
  std::function<std::vector<int64_t>(const AttentionOptions&, const std::vector<int64_t>&)> default_window;
  // Whether it takes `causal` for each axis of a grid. Its layers then span both space and time of a clip.
  bool is_causal_by_axis = false;
  std::function<config::Keys(AttentionOptions&)> own_keys;  // each named model.attention.NAME
  bool shows_weights = false;                               // whether it fills Pass::attention_weights
  // If set, it changes the model's options for this kind's layers, such as the count of heads.
  std::function<void(TransformerOptions&, const AttentionOptions&)> adjust_model;
};

template <>
std::vector<AttentionKind> builtin_kinds();

inline const std::vector<AttentionKind>& attention_kinds() { return Registry<AttentionKind>::all(); }
inline const AttentionKind& kind_of_attention(const std::string& name) {
  return Registry<AttentionKind>::at(name);
}
inline void register_attention(AttentionKind kind) { Registry<AttentionKind>::add(std::move(kind)); }

// The keys that options.kind takes, bound to `options`.
config::Keys attention_keys(AttentionOptions& options);

AttentionOptions with_default_window(AttentionOptions options, const std::vector<int64_t>& grid);

// The model as a layer with these options sees it.
TransformerOptions model_for_layer(TransformerOptions model, const AttentionOptions& options);

std::unique_ptr<Attention> make_attention(const AttentionSetup& setup);
// The same layer as another kind would make it, for a kind that builds on that one.
std::unique_ptr<Attention> make_attention(const AttentionSetup& setup, const std::string& kind);

}  // namespace heed
