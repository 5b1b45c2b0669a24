#include "train/run/pretrained/pretrained.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "layers/attention/tables.h"
#include "train/config/keys.h"

namespace heed {
namespace {

using nlohmann::json;
using Family = HubModel::Family;

constexpr int64_t kMaxLayers = 1024, kMaxSize = 1 << 24;

// A JSON object from which each key is taken once, so that what is left was not understood.
class Fields {
 public:
  Fields(json object, std::string name) : rest_(std::move(object)), name_(std::move(name)) {}

  json take(const std::string& key, const json& otherwise = {}) {
    const json value = rest_.value(key, json());
    rest_.erase(key);
    return value.is_null() ? otherwise : value;
  }

  int64_t count(const std::string& key, const json& otherwise = {}, int64_t most = kMaxSize) {
    const json value = take(key, otherwise);
    if (!value.is_number_integer() || value < 1 || value > most)
      refuse_value(key, value, message("a whole number from 1 to ", most));
    return value;
  }

  double number(const std::string& key, const json& otherwise = {}) {
    const json value = take(key, otherwise);
    if (!value.is_number() || value <= 0) refuse_value(key, value, "a number above 0");
    return value;
  }

  bool flag(const std::string& key, bool otherwise) {
    const json value = take(key, otherwise);
    if (!value.is_boolean()) refuse_value(key, value, "true or false");
    return value;
  }

  // The first of `known` is the default.
  json one_of(const std::string& key, const json& known) {
    json value = take(key, known[0]);
    if (std::find(known.begin(), known.end(), value) == known.end())
      refuse_value(key, value, "one of " + known.dump());
    return value;
  }

  // Refuses each key left whose name holds one of `words`, unless its value is null, false or empty.
  void refuse_rest(std::initializer_list<std::string_view> words) const {
    for (const auto& [key, value] : rest_.get_ref<const json::object_t&>()) {
      for (const std::string_view word : words) {
        require(key.find(word) == std::string::npos || value.empty() || value == false, name_, ": ",
                config::shown(key), " is ", config::shown(value.dump()), ", which heed does not implement");
      }
    }
  }

  [[noreturn]] void refuse_value(const std::string& key, const json& value,
                                 const std::string& expected) const {
    refuse(name_, ": ", key, " is ", value.is_null() ? "missing" : config::shown(value.dump()),
           ", but heed needs ", expected);
  }

 private:
  json rest_;
  std::string name_;
};

void read_gpt2(Fields& fields, HubModel& model) {
  TransformerOptions& options = model.options;
  options.layers = fields.count("n_layer", {}, kMaxLayers);
  options.width = fields.count("n_embd");
  options.heads = options.kv_heads = fields.count("n_head");
  options.mlp_width = fields.count("n_inner", 4 * options.width);
  options.norm_epsilon = fields.number("layer_norm_epsilon", 1e-5);
  // Plain "gelu" is the form with erf.
  const json activation =
      fields.one_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "relu", "relu2"});
  options.activation = activation == "relu"    ? ActivationKind::relu
                       : activation == "relu2" ? ActivationKind::relu2
                                               : ActivationKind::gelu;
  if (!fields.flag("scale_attn_weights", true)) options.attention[0].scale = 1;
  model.context = fields.count("n_positions", 1024);
  // transformers takes these as second names of the above.
  for (const auto& [key, value] : {std::pair("num_hidden_layers", options.layers),
                                   {"hidden_size", options.width},
                                   {"num_attention_heads", options.heads},
                                   {"max_position_embeddings", model.context}})
    fields.one_of(key, json::array({value}));
}

// Newer files keep all of it under rope_parameters.
RotaryOptions read_rotary(Fields& fields, const std::string& name) {
  const json section = fields.take("rope_scaling", fields.take("rope_parameters", json::object()));
  if (!section.is_object()) fields.refuse_value("rope_scaling", section, "an object");
  Fields rope(section, name + ": the rope settings");
  RotaryOptions rotary = {.base = rope.number("rope_theta", fields.take("rope_theta", 10000))};
  const json kinds = {"default", "linear", "llama3"}, old_kind = rope.one_of("type", kinds);
  const json kind = section.contains("rope_type") ? rope.one_of("rope_type", kinds) : old_kind;
  if (kind != "default") rotary.factor = rope.number("factor");
  if (kind == "llama3") {
    const char* key = "original_max_position_embeddings";
    const double context = fields.number(key, rope.take(key));
    rotary.ramp_start = context / rope.number("high_freq_factor");
    rotary.ramp_end = context / rope.number("low_freq_factor");
  }
  for (Fields* place : {&fields, &rope}) place->one_of("partial_rotary_factor", json::array({1}));
  rope.refuse_rest({""});
  return rotary;
}

void read_windows(Fields& fields, TransformerOptions& options) {
  const json first = fields.take("max_window_layers", 28), types = fields.take("layer_types");
  const bool slides = fields.flag("use_sliding_window", false);
  const int64_t window = slides ? fields.count("sliding_window") : 0;
  fields.take("sliding_window");
  if (!first.is_number_integer()) fields.refuse_value("max_window_layers", first, "a whole number");
  if (slides) options.attention.resize(options.layers);
  for (int64_t i = 0; i < options.layers; ++i) {
    json type = slides && i >= first ? "sliding_attention" : "full_attention";
    if (!types.is_null())
      type = types.is_array() && std::cmp_equal(types.size(), options.layers) ? types[i] : json();
    if (slides && type == "sliding_attention") {
      options.attention[i].window = {window};
    } else if (type != "full_attention") {
      fields.refuse_value("layer_types", types,
                          "full_attention, or with use_sliding_window sliding_attention, for each layer");
    }
  }
}

void read_llama(Fields& fields, const std::string& name, HubModel& model) {
  TransformerOptions& options = model.options;
  options.norm = NormKind::rms;
  options.activation = ActivationKind::swiglu;
  options.positions = PositionKind::rotary;
  options.layers = fields.count("num_hidden_layers", {}, kMaxLayers);
  options.width = fields.count("hidden_size");
  options.heads = fields.count("num_attention_heads");
  options.kv_heads = fields.count("num_key_value_heads", options.heads);
  options.mlp_width = fields.count("intermediate_size");
  const int64_t head_size = fields.count("head_dim", options.head_size());
  if (head_size * options.heads != options.width) options.given_head_size = head_size;
  options.norm_epsilon = fields.number("rms_norm_eps", 1e-6);
  options.rotary = read_rotary(fields, name);
  fields.one_of("hidden_act", json::array({"silu", "swish"}));
  model.context = fields.count("max_position_embeddings", 2048, INT32_MAX);
  if (model.family == Family::qwen2) {
    options.linear_bias = false;
    options.qkv_bias = true;
    return read_windows(fields, options);
  }
  options.linear_bias = fields.flag("mlp_bias", false);
  const bool attention_bias = fields.flag("attention_bias", false);
  if (attention_bias != options.linear_bias) options.qkv_bias = options.out_bias = attention_bias;
}

const AttentionOptions& attention_of(const TransformerOptions& options, int64_t layer) {
  return options.attention[layer % options.attention.size()];
}

// What of a layer's attention none of the families has, or nothing.
std::string oddity_of(const AttentionOptions& attention) {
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

void write_gpt2(const HubModel& model, json& config) {
  const TransformerOptions& options = model.options;
  const char* activation = options.activation == ActivationKind::relu    ? "relu"
                           : options.activation == ActivationKind::relu2 ? "relu2"
                                                                         : "gelu_new";
  config.update({{"model_type", "gpt2"},
                 {"architectures", {"GPT2LMHeadModel"}},
                 {"n_layer", options.layers},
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
  const bool is_qwen = model.family == Family::qwen2;
  config.update({{"model_type", is_qwen ? "qwen2" : "llama"},
                 {"architectures", {is_qwen ? "Qwen2ForCausalLM" : "LlamaForCausalLM"}},
                 {"num_hidden_layers", options.layers},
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
  if (!is_qwen)
    return config.update({{"attention_bias", options.has_qkv_bias()}, {"mlp_bias", options.linear_bias}});
  for (int64_t i = 0; i < options.layers; ++i) {
    const std::vector<int64_t>& window = attention_of(options, i).window;
    config["layer_types"].push_back(window.empty() ? "full_attention" : "sliding_attention");
    if (!window.empty() && !config.contains("sliding_window"))
      config.update({{"use_sliding_window", true}, {"sliding_window", window[0]}, {"max_window_layers", i}});
  }
}

}  // namespace

HubModel read_hub_config(const json& config, const std::string& name) {
  Fields fields(config, name);
  const json type = fields.take("model_type");
  if (type != "gpt2" && type != "llama" && type != "qwen2")
    fields.refuse_value("model_type", type, "gpt2, llama or qwen2");
  HubModel model;
  model.family = type == "gpt2" ? Family::gpt2 : type == "llama" ? Family::llama : Family::qwen2;
  model.vocabulary = fields.count("vocab_size");
  model.options.tie_embeddings = fields.flag("tie_word_embeddings", model.family == Family::gpt2);
  model.family == Family::gpt2 ? read_gpt2(fields, model) : read_llama(fields, name, model);
  fields.one_of("is_causal", json::array({true}));
  // These leave the result as it is, or are a choice of the training, which model.dropout makes.
  for (const char* key : {"attn_pdrop", "attention_dropout", "reorder_and_upcast_attn", "output_attentions",
                          "summary_activation", "attn_implementation", "_attn_implementation",
                          "_attn_implementation_autoset", "_flash_attn_2_enabled"}) {
    fields.take(key);
  }
  // Files hold all sorts of notes and other programs' settings. One that is named so changes the result.
  fields.refuse_rest({"attn", "attention", "rope", "rotary", "alibi", "window", "norm", "bias", "scal",
                      "logit", "clip", "activation", "multiplier", "expert", "residual", "layer_types",
                      "pruned", "quantiz", "auto_map"});
  return model;
}

HubModel counterpart_of(const TransformerOptions& options, int64_t vocabulary, int64_t context) {
  const auto need = [](bool condition, const auto&... what) {
    require(condition, "cannot export: ", what...,
            " has no counterpart in Hugging Face's GPT-2, Llama or Qwen2");
  };
  need(!options.qk_norm, "model.qk_norm");
  need(!options.embedding_norm, "model.embedding_norm");
  need(!options.logit_cap, "model.logit_cap");
  const bool is_gpt2 = options.positions == PositionKind::learned;
  const bool fits_qwen = !is_gpt2 && !options.linear_bias && !options.has_out_bias();
  std::vector<int64_t> window;
  for (int64_t i = 0; i < options.layers; ++i) {
    const AttentionOptions& attention = attention_of(options, i);
    const std::string layer = message("in layer ", i, " (blocks.", i, ".attention), ");
    need(oddity_of(attention).empty(), layer, oddity_of(attention));
    const bool is_unscaled_gpt2 = is_gpt2 && options.attention[0].scale == 1;
    need(is_unscaled_gpt2 ? attention.scale == 1 : !attention.scale, layer, "its scale");
    if (attention.window.empty()) continue;
    need(fits_qwen, layer, "a window without Qwen2's rotary positions and linear_bias false");
    need(window.empty() || window == attention.window, layer, "a second size of window");
    window = attention.window;
  }
  need(is_gpt2 || options.positions == PositionKind::rotary,
       "a model with neither learned nor rotary positions");
  const char* positions = is_gpt2 ? " with learned positions" : " with rotary positions";
  need((options.norm == NormKind::layer) == is_gpt2, "a model.norm of ", is_gpt2 ? "rms" : "layer",
       positions);
  need((options.activation != ActivationKind::swiglu) == is_gpt2, "an MLP ", is_gpt2 ? "with" : "without",
       " swiglu,", positions, ",");
  need(!is_gpt2 || options.kv_heads == options.heads, "sharing key heads", positions);
  need(!is_gpt2 || options.attention_width() == options.width, "this model.head_size", positions);

  HubModel model = {Family::llama, options, vocabulary, context};
  TransformerOptions& theirs = model.options;
  theirs.qkv_bias = theirs.out_bias = options.has_qkv_bias() || options.has_out_bias();
  if (is_gpt2) {
    model.family = Family::gpt2;
    theirs.qkv_bias = theirs.out_bias = theirs.linear_bias = true;
  } else if (fits_qwen && (options.has_qkv_bias() || !window.empty())) {
    model.family = Family::qwen2;
    theirs.qkv_bias = true;
    theirs.out_bias = false;
  }
  return model;
}

json hub_config_of(const HubModel& model) {
  json config = {{"vocab_size", model.vocabulary},
                 {"tie_word_embeddings", model.options.tie_embeddings},
                 {"torch_dtype", "float32"}};
  model.family == Family::gpt2 ? write_gpt2(model, config) : write_llama(model, config);
  return config;
}

}  // namespace heed
