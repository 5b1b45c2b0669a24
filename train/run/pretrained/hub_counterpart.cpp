// Finds the Hugging Face model that computes what one of heed's does, and writes its config.json.
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "layers/attention/gated.h"
#include "layers/attention/tables.h"
#include "train/run/pretrained/pretrained.h"

namespace heed {
namespace {

using nlohmann::json;

void need(bool condition, const auto&... what) {
  require(condition, "cannot export: ", what...,
          " has no counterpart in the Hugging Face models that heed writes");
}

bool is_gated(const AttentionOptions& attention) { return attention.own.get<SoftmaxOptions>().gate; }

// What of a layer's attention none of the families has, or nothing.
std::string oddity_of(const AttentionOptions& attention) {
  if (is_delta(attention))
    return attention.own.get<DeltaOptions>().convolution == 0 ? "delta without a convolution" : "";
  const bool is_window = attention.kind == "neighborhood" && attention.dilation == std::vector<int64_t>{1} &&
                         !attention.window.empty();
  if (attention.kind != "flash" && attention.kind != "full" && !is_window)
    return "its kind, " + attention.kind + ",";
  if (attention.bias != BiasKind::none) return "its bias";
  const auto& own = attention.own.get<SoftmaxOptions>();
  if (own.softcap) return "its softcap";
  if (own.sinks) return "its sink";
  if (attention.convolution > 0) return "its convolution";
  return attention.memory > 0 ? "its memory" : "";
}

// The family that the model's rarest trait calls for. Whether the rest fits is checked afterwards.
std::string_view type_for(const TransformerOptions& options, std::string_view source_type) {
  const auto any = [&](const auto& has) { return std::ranges::any_of(options.attention, has); };
  if (options.positions == PositionKind::learned) return "gpt2";
  if (any([](const auto& one) {
        return is_delta(one) || is_gated(one) || (one.rotary > 0 && one.rotary < 1);
      }))
    return "qwen3_5_text";
  if (any([](const auto& one) { return one.rotary == 0; })) return "smollm3";
  if (options.qk_norm) return "qwen3";
  if (options.linear_bias || options.has_out_bias()) return "llama";
  if (options.has_qkv_bias()) return "qwen2";
  const HubFamily* source = hub_family(source_type);
  if (source != nullptr && source->windows == HubFamily::Windows::everywhere &&
      !any([&](const auto& one) { return one.window != options.attention[0].window; }))
    return source->type;
  return any([](const auto& one) { return !one.window.empty(); }) ? "qwen2" : "llama";
}

json delta_sizes(const TransformerOptions& options, const AttentionOptions& attention) {
  const TransformerOptions keys = model_for_layer(options, attention),
                           values = with_value_heads(keys, attention);
  return {{"linear_conv_kernel_dim", attention.own.get<DeltaOptions>().convolution},
          {"linear_num_value_heads", values.heads},
          {"linear_num_key_heads", keys.kv_heads},
          {"linear_key_head_dim", keys.head_size()},
          {"linear_value_head_dim", values.head_size()}};
}

void check_layers(const HubModel& model) {
  const HubFamily& family = model.family;
  const TransformerOptions& options = model.options;
  const AttentionOptions *softmax = nullptr, *delta = nullptr;  // the last of each
  std::vector<int64_t> window;
  for (int64_t i = 0; i < options.layers; ++i) {
    const AttentionOptions& attention = model.attention(i);
    const std::string layer = message("in layer ", i, " (blocks.", i, ".attention), ");
    need(oddity_of(attention).empty(), layer, oddity_of(attention));
    if (is_delta(attention)) {
      need(family.is_hybrid, layer, "its kind, delta, without rotary positions,");
      need(delta == nullptr || delta_sizes(options, *delta) == delta_sizes(options, attention), layer,
           "a second size of delta layer");
      delta = &attention;
      continue;
    }
    const bool is_unscaled_gpt2 = family.is_gpt2 && options.attention[0].scale == 1;
    need(is_unscaled_gpt2 ? attention.scale == 1 : !attention.scale, layer, "its scale");
    require(is_gated(attention) || !family.is_hybrid, "cannot export: ", layer,
            "the attention needs gate: true. A model with delta layers, gates or partial RoPE exports only "
            "as Qwen3.5");
    need(!is_gated(attention) || family.is_hybrid, layer, "its gate");
    need(options.qk_norm == family.has_qk_norm, layer, options.qk_norm ? "" : "the lack of ",
         "model.qk_norm, in a ", family.type, ",");
    need(!family.is_hybrid || (options.rotary_pairs(attention) > 0 &&
                               (softmax == nullptr || softmax->rotary == attention.rotary)),
         layer, "its own share of RoPE");
    softmax = &attention;
    if (attention.window.empty()) continue;
    need(family.windows != HubFamily::Windows::none, layer,
         "a window without Qwen2's rotary positions and linear_bias false");
    need(window.empty() || window == attention.window, layer, "a second size of window");
    window = attention.window;
  }
  need(softmax != nullptr,
       "a model of delta layers alone");  // transformers loads it, but cannot make its cache.
}

void write_gpt2(const HubModel& model, json& config) {
  const TransformerOptions& options = model.options;
  const char* activation = options.activation == ActivationKind::relu    ? "relu"
                           : options.activation == ActivationKind::relu2 ? "relu2"
                                                                         : "gelu_new";
  config.update({{"n_layer", options.layers},
                 {"n_embd", options.width},
                 {"n_head", options.heads},
                 {"n_inner", options.mlp_width},
                 {"n_positions", model.context},
                 {"layer_norm_epsilon", options.norm_epsilon},
                 {"activation_function", activation},
                 {"scale_attn_weights", !options.attention[0].scale},
                 {"embd_pdrop", options.dropout},
                 {"resid_pdrop", options.dropout},
                 {"attn_pdrop", options.attention[0].dropout}});
}

void write_llama(const HubModel& model, json& config) {
  const TransformerOptions& options = model.options;
  config.update({{"num_hidden_layers", options.layers},
                 {"hidden_size", options.width},
                 {"num_attention_heads", options.heads},
                 {"num_key_value_heads", options.kv_heads},
                 {"head_dim", options.head_size()},
                 {"intermediate_size", options.mlp_width},
                 {"max_position_embeddings", model.context},
                 {"rms_norm_eps", options.norm_epsilon},
                 {"hidden_act", "silu"},
                 {"attention_dropout", options.attention[0].dropout},
                 {"rope_theta", options.rotary.base}});
  const RotaryOptions& rotary = options.rotary;
  if (rotary.factor != 1) config["rope_scaling"] = {{"rope_type", "linear"}, {"factor", rotary.factor}};
  if (rotary.factor != 1 && rotary.ramp_end > 0) {
    const double context = std::ceil(rotary.ramp_end);
    config["rope_scaling"].update({{"rope_type", "llama3"},
                                   {"original_max_position_embeddings", static_cast<int64_t>(context)},
                                   {"low_freq_factor", context / rotary.ramp_end},
                                   {"high_freq_factor", context / rotary.ramp_start}});
  }
  const HubFamily& family = model.family;
  if (family.biases >= HubFamily::Biases::attention) config["attention_bias"] = options.has_qkv_bias();
  if (family.biases == HubFamily::Biases::attention_and_mlp) config["mlp_bias"] = options.linear_bias;
  if (family.windows == HubFamily::Windows::everywhere)
    config["sliding_window"] =
        options.attention[0].window.empty() ? json() : json(options.attention[0].window[0]);
  for (int64_t i = 0;
       i < options.layers && (family.windows == HubFamily::Windows::by_layer || family.is_hybrid); ++i) {
    const AttentionOptions& attention = model.attention(i);
    const bool slides = !is_delta(attention) && !attention.window.empty();
    config["layer_types"].push_back(is_delta(attention) ? "linear_attention"
                                    : slides            ? "sliding_attention"
                                                        : "full_attention");
    if (family.may_skip_rope) config["no_rope_layers"].push_back(attention.rotary == 0 ? 0 : 1);
    if (slides && !config.contains("sliding_window"))
      config.update(
          {{"use_sliding_window", true}, {"sliding_window", attention.window[0]}, {"max_window_layers", i}});
    if (is_delta(attention)) {
      config.update(delta_sizes(options, attention));
    } else if (family.is_hybrid) {  // A quarter of a feature more survives rounding down.
      const auto features = static_cast<double>(2 * options.rotary_pairs(attention)),
                 all = static_cast<double>(options.head_size());
      config["partial_rotary_factor"] =
          attention.rotary * all == features ? attention.rotary : (features + 0.25) / all;
    }
  }
}

}  // namespace

HubModel counterpart_of(const TransformerOptions& options, int64_t vocabulary, int64_t context,
                        std::string_view source_type) {
  need(!options.embedding_norm, "model.embedding_norm");
  need(!options.logit_cap, "model.logit_cap");
  HubModel model = {*hub_family(type_for(options, source_type)), options, vocabulary, context};
  check_layers(model);
  const bool is_gpt2 = model.family.is_gpt2;
  need(is_gpt2 || options.positions == PositionKind::rotary,
       "a model with neither learned nor rotary positions");
  const char* positions = is_gpt2 ? " with learned positions" : " with rotary positions";
  need((options.norm == NormKind::layer) == is_gpt2, "a model.norm of ", is_gpt2 ? "rms" : "layer",
       positions);
  need((options.activation != ActivationKind::swiglu) == is_gpt2, "an MLP ", is_gpt2 ? "with" : "without",
       " swiglu,", positions, ",");
  need(!is_gpt2 || options.kv_heads == options.heads, "sharing key heads", positions);
  need(!is_gpt2 || options.attention_width() == options.width, "this model.head_size", positions);
  need(!model.family.heads_divide_width || options.width % options.heads == 0,
       "a model.width that is no multiple of model.heads, in a ", model.family.type, ",");

  TransformerOptions& theirs = model.options;
  const HubFamily::Biases biases = model.family.biases;
  const bool attention_bias = is_gpt2 || options.has_qkv_bias() || options.has_out_bias();
  need(is_gpt2 || !options.linear_bias || biases == HubFamily::Biases::attention_and_mlp,
       "model.linear_bias, in a ", model.family.type, ",");
  need(is_gpt2 || !attention_bias || biases != HubFamily::Biases::none, "a bias on a projection, in a ",
       model.family.type, ",");
  theirs.linear_bias |= is_gpt2;
  theirs.qkv_bias = attention_bias || biases == HubFamily::Biases::qkv;
  theirs.out_bias = attention_bias && biases != HubFamily::Biases::qkv;
  return model;
}

json hub_config_of(const HubModel& model) {
  json config = {{"model_type", model.family.type},
                 {"architectures", {model.family.architecture}},
                 {"vocab_size", model.vocabulary},
                 {"tie_word_embeddings", model.options.tie_embeddings}};
  model.family.is_gpt2 ? write_gpt2(model, config) : write_llama(model, config);
  return config;
}

}  // namespace heed
