// Reads a Hugging Face config.json.
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "layers/attention/gated.h"
#include "layers/attention/tables.h"
#include "train/config/keys.h"
#include "train/run/pretrained/pretrained.h"

namespace heed {
namespace {

using nlohmann::json;
using Biases = HubFamily::Biases;

constexpr int64_t kMaxLayers = 1024, kMaxSize = 1 << 24;

constexpr std::array<HubFamily, 7> kFamilies = {{
    {.type = "gpt2", .architecture = "GPT2LMHeadModel", .is_tied = true, .is_gpt2 = true},
    {.type = "llama",
     .architecture = "LlamaForCausalLM",
     .biases = Biases::attention_and_mlp,
     .heads_divide_width = true},
    {"mistral", "MistralForCausalLM", Biases::none, HubFamily::Windows::everywhere},
    {.type = "qwen2",
     .architecture = "Qwen2ForCausalLM",
     .biases = Biases::qkv,
     .windows = HubFamily::Windows::by_layer,
     .forced_tokenizer = "Qwen2Tokenizer"},
    {.type = "qwen3",
     .architecture = "Qwen3ForCausalLM",
     .biases = Biases::attention,
     .windows = HubFamily::Windows::by_layer,
     .has_qk_norm = true},
    {.type = "qwen3_5_text", .architecture = "Qwen3_5ForCausalLM", .has_qk_norm = true, .is_hybrid = true},
    {.type = "smollm3",
     .architecture = "SmolLM3ForCausalLM",
     .biases = Biases::attention_and_mlp,
     .windows = HubFamily::Windows::by_layer,
     .is_tied = true,
     .rotary_base = 2e6,
     .may_skip_rope = true},
}};

// A JSON object from which each key is taken once, so that what is left was not understood.
class Fields {
 public:
  Fields(json object, std::string name) : rest_(std::move(object)), name_(std::move(name)) {}

  bool is_null(const std::string& key) const { return rest_.contains(key) && rest_[key].is_null(); }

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

  // One of `known` for each layer, or nothing.
  json by_layer(const std::string& key, int64_t layers, const json& known) {
    json list = take(key);
    const auto is_known = [&](const json& one) {
      return std::find(known.begin(), known.end(), one) != known.end();
    };
    if (!list.is_null() && !(list.is_array() && std::cmp_equal(list.size(), layers) &&
                             std::all_of(list.begin(), list.end(), is_known)))
      refuse_value(key, list, "one of " + known.dump() + " for each layer");
    return list;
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
void read_rotary(Fields& fields, const std::string& name, HubModel& model) {
  const json section = fields.take("rope_scaling", fields.take("rope_parameters", json::object()));
  if (!section.is_object()) fields.refuse_value("rope_scaling", section, "an object");
  Fields rope(section, name + ": the rope settings");
  RotaryOptions& rotary = model.options.rotary;
  rotary.base = rope.number("rope_theta", fields.take("rope_theta", model.family.rotary_base));
  const json kinds = {"default", "linear", "llama3"}, old_kind = rope.one_of("type", kinds);
  const json kind = section.contains("rope_type") ? rope.one_of("rope_type", kinds) : old_kind;
  if (kind != "default") rotary.factor = rope.number("factor");
  if (kind == "llama3") {
    const char* key = "original_max_position_embeddings";
    const double context = fields.number(key, rope.take(key));
    rotary.ramp_start = context / rope.number("high_freq_factor");
    rotary.ramp_end = context / rope.number("low_freq_factor");
  }
  const char* share = "partial_rotary_factor";
  if (model.family.is_hybrid) {
    for (const char* key : {"mrope_section", "mrope_interleaved"}) rope.take(key);  // Text has one axis.
    AttentionOptions& attention = model.options.attention[0];
    attention.rotary = rope.number(share, fields.take(share, 0.25));
    if (attention.rotary > 1 ||
        static_cast<int64_t>(attention.rotary * static_cast<double>(model.options.head_size())) % 2 != 0)
      fields.refuse_value(share, attention.rotary, "a share that is an even count of a head's features");
  }
  for (Fields* place : {&fields, &rope}) place->one_of(share, json::array({1}));
  rope.refuse_rest({""});
}

void read_biases(Fields& fields, Biases biases, TransformerOptions& options) {
  options.linear_bias = biases == Biases::attention_and_mlp && fields.flag("mlp_bias", false);
  if (biases == Biases::qkv) options.qkv_bias = true;
  if (biases != Biases::attention && biases != Biases::attention_and_mlp) return;
  const bool attention_bias = fields.flag("attention_bias", false);
  if (attention_bias != options.linear_bias) options.qkv_bias = options.out_bias = attention_bias;
}

// A 1 in no_rope_layers means that the layer has RoPE.
void read_skipped_rope(Fields& fields, TransformerOptions& options) {
  const json listed = fields.by_layer("no_rope_layers", options.layers, {0, 1});
  const int64_t interval = fields.count("no_rope_layer_interval", 4);
  options.attention.resize(options.layers);
  for (int64_t i = 0; i < options.layers; ++i) {
    if (listed.is_null() ? (i + 1) % interval == 0 : listed[i] == 0) options.attention[i].rotary = 0;
  }
}

void read_windows(Fields& fields, HubModel& model) {
  TransformerOptions& options = model.options;
  if (model.family.windows == HubFamily::Windows::everywhere && !fields.is_null("sliding_window"))
    options.attention[0].window = {fields.count("sliding_window", 4096)};
  if (model.family.windows != HubFamily::Windows::by_layer) return;
  const json first = fields.take("max_window_layers", 28);
  if (!first.is_number_integer()) fields.refuse_value("max_window_layers", first, "a whole number");
  const bool slides = fields.flag("use_sliding_window", false);
  const json types = fields.by_layer(
      "layer_types", options.layers,
      slides ? json::array({"full_attention", "sliding_attention"}) : json::array({"full_attention"}));
  if (!slides) return void(fields.take("sliding_window"));
  const int64_t window = fields.count("sliding_window");
  options.attention.resize(options.layers);
  for (int64_t i = 0; i < options.layers; ++i) {
    const bool by_default = model.family.may_skip_rope ? options.attention[i].rotary == 0 : i >= first;
    if (types.is_null() ? by_default : types[i] == "sliding_attention")
      options.attention[i].window = {window};
  }
}

void read_hybrid(Fields& fields, TransformerOptions& options) {
  AttentionOptions softmax = options.attention[0], delta = {.kind = "delta"};
  softmax.own.get<SoftmaxOptions>().gate = fields.one_of("attn_output_gate", json::array({true}));
  auto& own = delta.own.get<DeltaOptions>();
  own = {fields.count("linear_conv_kernel_dim", 4), fields.count("linear_num_value_heads", 32),
         fields.count("linear_num_key_heads", 16), fields.count("linear_key_head_dim", 128)};
  if (const int64_t size = fields.count("linear_value_head_dim", 128); size != own.head_size)
    own.value_size = size;
  const json types =
      fields.by_layer("layer_types", options.layers, json::array({"linear_attention", "full_attention"}));
  const int64_t interval = fields.count("full_attention_interval", 4);
  options.attention.clear();
  for (int64_t i = 0; i < options.layers; ++i)
    options.attention.push_back(
        (types.is_null() ? (i + 1) % interval == 0 : types[i] == "full_attention") ? softmax : delta);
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
  options.qk_norm = model.family.has_qk_norm;
  read_rotary(fields, name, model);
  fields.one_of("hidden_act", json::array({"silu", "swish"}));
  model.context = fields.count("max_position_embeddings", 2048, INT32_MAX);
  read_biases(fields, model.family.biases, options);
  if (model.family.may_skip_rope) read_skipped_rope(fields, options);
  read_windows(fields, model);
  if (model.family.is_hybrid) read_hybrid(fields, options);
}

}  // namespace

const HubFamily* hub_family(std::string_view type) {
  const auto* found = std::ranges::find(kFamilies, type, &HubFamily::type);
  return found == kFamilies.end() ? nullptr : found;
}

json text_config_of(const json& config) {
  if (config.value("model_type", json()) != "qwen3_5" || !config.value("text_config", json()).is_object())
    return config;
  json text = config["text_config"];
  text["model_type"] = "qwen3_5_text";
  for (const char* key : {"tie_word_embeddings", "quantization_config", "auto_map"}) {
    if (config.contains(key)) text.emplace(key, config[key]);
  }
  return text;
}

HubModel read_hub_config(const json& config, const std::string& name) {
  Fields fields(config, name);
  const json type = fields.take("model_type");
  const HubFamily* family = type.is_string() ? hub_family(type.get<std::string>()) : nullptr;
  if (family == nullptr) {
    std::string known;
    for (const HubFamily& one : kFamilies) known += message(known.empty() ? "one of " : ", ", one.type);
    fields.refuse_value("model_type", type, known);
  }
  HubModel model = {*family};
  model.vocabulary = fields.count("vocab_size");
  model.options.tie_embeddings = fields.flag("tie_word_embeddings", family->is_tied);
  family->is_gpt2 ? read_gpt2(fields, model) : read_llama(fields, name, model);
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

}  // namespace heed
