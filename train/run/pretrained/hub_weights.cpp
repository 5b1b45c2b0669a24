#include "train/run/pretrained/pretrained.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "data/files/json.h"
#include "data/files/mapped_file.h"
#include "data/files/safetensors.h"
#include "kernels/map.h"
#include "layers/attention/gated.h"
#include "train/config/keys.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kHead = "lm_head.weight";
constexpr const char* kTextBody = "model.language_model.";

// Some rows of one of their tensors, or all.
struct Part {
  std::string name;  // without the prefix of the model's body
  int64_t rows;
  int64_t first = 0, all_rows = rows;
};

// One of heed's parameters, which is some parts of theirs, one below the other.
struct Link {
  enum class Form : uint8_t {
    same,
    transposed,  // theirs are [columns, rows]
    taps,        // theirs are [rows, 1, columns], and ours is [columns, rows]
    less_one,
  };

  std::string ours;
  std::vector<Part> theirs;
  int64_t columns = 0;  // 0 for a vector
  Form form = Form::same;

  Shape shape_of(int64_t rows, bool is_transposed) const {
    return columns == 0 ? Shape{rows} : is_transposed ? Shape{columns, rows} : Shape{rows, columns};
  }
  Shape shape() const {
    int64_t rows = 0;
    for (const Part& part : theirs) rows += part.rows;
    return shape_of(rows, form == Form::taps);
  }
  Shape stored_shape(const Part& part) const {
    return form == Form::taps ? Shape{part.all_rows, 1, columns}
                              : shape_of(part.all_rows, form == Form::transposed);
  }

  // Calls body(a part, its rows in `whole`, which is ours).
  template <class Body>
  void for_each_part(const Tensor& whole, const Body& body) const {
    const Tensor rows = form == Form::taps ? whole.transpose(0, 1) : whole;
    int64_t row = 0;
    for (const Part& part : theirs) body(part, rows.slice(0, row, row + part.rows)), row += part.rows;
  }
  Tensor rows_in(const Tensor& stored, const Part& part) const {
    const Tensor rows = form == Form::taps         ? stored.select(1, 0)
                        : form == Form::transposed ? stored.transpose(0, 1)
                                                   : stored;
    return rows.slice(0, part.first, part.first + part.rows);
  }
};

std::string body_prefix(const HubModel& model) { return model.family.is_gpt2 ? "transformer." : "model."; }

// Their RoPE pairs up the first features of a head, and heed's its two halves. So under partial RoPE the
// features of q and k change their order, which changes no dot product. The heads are `step` rows apart.
std::vector<Part> heads_for_rope(const std::string& name, int64_t heads, int64_t step, int64_t size,
                                 int64_t pairs) {
  const int64_t still = size / 2 - pairs;
  if (step == size && (pairs == 0 || still == 0)) return {{name, heads * size}};
  std::vector<Part> parts;
  for (int64_t head = 0; head < heads * step; head += step) {
    for (const auto& [first, rows] :
         {std::pair{int64_t{0}, pairs}, {2 * pairs, still}, {pairs, pairs}, {2 * pairs + still, still}})
      parts.push_back({name, rows, head + first, heads * step});
  }
  return parts;
}

class Links {
 public:
  std::vector<Link> all;  // The first is the token embedding.

  explicit Links(const HubModel& model) : family_(model.family), options_(model.options) {
    const bool is_gpt2 = family_.is_gpt2;
    all.push_back({"tokens", {{is_gpt2 ? "wte.weight" : "embed_tokens.weight", model.vocabulary}}, width_});
    if (is_gpt2) all.push_back({"positions", {{"wpe.weight", model.context}}, width_});
    if (!options_.tie_embeddings) all.push_back({"head", {{kHead, model.vocabulary}}, width_});
    add_norm("last_norm", {{is_gpt2 ? "ln_f" : "norm", width_}});
    for (int64_t i = 0; i < options_.layers; ++i) {
      our_block_ = message("blocks.", i, '.');
      their_block_ = message(is_gpt2 ? "h." : "layers.", i, '.');
      is_gpt2 ? add_gpt2_block() : add_llama_block(model.attention(i));
    }
  }

 private:
  void add(const std::string& ours, std::vector<Part> theirs, const char* suffix, int64_t columns = 0,
           Link::Form form = Link::Form::same) {
    for (Part& part : theirs) part.name = their_block_ + part.name + suffix;
    all.push_back({our_block_ + ours + suffix, std::move(theirs), columns, form});
  }

  void add_linear(const char* ours, const std::vector<Part>& theirs, int64_t inputs, bool has_bias = false) {
    add(ours, theirs, ".weight", inputs, family_.is_gpt2 ? Link::Form::transposed : Link::Form::same);
    if (has_bias) add(ours, theirs, ".bias");
  }

  void add_norm(const char* ours, const std::vector<Part>& theirs) {
    add(ours, theirs, ".weight", 0, family_.is_hybrid ? Link::Form::less_one : Link::Form::same);
    if (family_.is_gpt2) add(ours, theirs, ".bias");
  }

  void add_gpt2_block() {
    add_norm("attention_norm", {{"ln_1", width_}});
    add_linear("attention.qkv", {{"attn.c_attn", 3 * width_}}, width_, true);
    add_linear("attention.out", {{"attn.c_proj", width_}}, width_, true);
    add_norm("mlp_norm", {{"ln_2", width_}});
    add_linear("mlp.up", {{"mlp.c_fc", hidden_}}, width_, true);
    add_linear("mlp.down", {{"mlp.c_proj", width_}}, hidden_, true);
  }

  void add_llama_block(const AttentionOptions& attention) {
    add_norm("attention_norm", {{"input_layernorm", width_}});
    is_delta(attention) ? add_delta(attention) : add_softmax(options_.rotary_pairs(attention));
    add_norm("mlp_norm", {{"post_attention_layernorm", width_}});
    add_linear("mlp.up", {{"mlp.gate_proj", hidden_}, {"mlp.up_proj", hidden_}}, width_,
               options_.linear_bias);
    add_linear("mlp.down", {{"mlp.down_proj", width_}}, hidden_, options_.linear_bias);
  }

  // In a hybrid, each head of q_proj is followed by its gate.
  void add_softmax(int64_t pairs) {
    const int64_t size = options_.head_size(), step = family_.is_hybrid ? 2 * size : size,
                  heads = options_.heads;
    std::vector<Part> qkv = heads_for_rope("self_attn.q_proj", heads, step, size, pairs), gates;
    std::ranges::move(heads_for_rope("self_attn.k_proj", options_.kv_heads, size, size, pairs),
                      back_inserter(qkv));
    qkv.push_back({"self_attn.v_proj", options_.kv_heads * size});
    add_linear("attention.qkv", qkv, width_, options_.has_qkv_bias());
    add_linear("attention.out", {{"self_attn.o_proj", width_}}, heads * size, options_.has_out_bias());
    if (!family_.has_qk_norm) return;
    add_norm("attention.q_norm", heads_for_rope("self_attn.q_norm", 1, size, size, pairs));
    add_norm("attention.k_norm", heads_for_rope("self_attn.k_norm", 1, size, size, pairs));
    if (!family_.is_hybrid) return;
    for (int64_t h = 0; h < heads; ++h)
      gates.push_back({"self_attn.q_proj", size, h * step + size, heads * step});
    add_linear("attention.gate", gates, width_);
  }

  // Their channels are q, k and v, and heed's are v, k and q.
  void add_delta(const AttentionOptions& attention) {
    const TransformerOptions projected = model_for_layer(options_, attention),
                             own = with_value_heads(projected, attention);
    const int64_t keys = projected.kv_heads * projected.head_size(), values = own.attention_width(),
                  channels = 2 * keys + values;
    const auto reordered = [&](const std::string& name) {
      return std::vector<Part>{
          {name, values, 2 * keys, channels}, {name, keys, keys, channels}, {name, keys, 0, channels}};
    };
    add_linear("attention.qkv", reordered("linear_attn.in_proj_qkv"), width_);
    add("attention.convolution", reordered("linear_attn.conv1d"), ".weight",
        attention.own.get<DeltaOptions>().convolution, Link::Form::taps);
    add_linear("attention.beta", {{"linear_attn.in_proj_b", own.heads}}, width_);
    add_linear("attention.steps", {{"linear_attn.in_proj_a", own.heads}}, width_);
    add("attention.step_bias", {{"linear_attn.dt_bias", own.heads}}, "");
    add("attention.log_rates", {{"linear_attn.A_log", own.heads}}, "");
    add_linear("attention.gate", {{"linear_attn.in_proj_z", values}}, width_);
    add("attention.norm", {{"linear_attn.norm", own.head_size()}}, ".weight");
    add_linear("attention.out", {{"linear_attn.out_proj", width_}}, values);
  }

  const HubFamily& family_;
  const TransformerOptions& options_;
  int64_t width_ = options_.width, hidden_ = options_.mlp_width;
  std::string our_block_, their_block_;
};

std::set<std::string> weight_files(const fs::path& folder) {
  const fs::path index = folder / "model.safetensors.index.json";
  if (fs::exists(folder / "model.safetensors")) return {"model.safetensors"};
  require(fs::exists(index), folder.string(),
          " has no model.safetensors and no index of several such files. heed reads no other format; ",
          "transformers' save_pretrained writes this one");
  const json map = read_json_object(MappedFile::open(index).bytes(), index).value("weight_map", json());
  require(map.is_object(), index.string(), " has no weight_map");
  std::set<std::string> names;
  for (const json& name : map) {
    require(name.is_string() && name.get<std::string>().find('/') == std::string::npos, index.string(),
            " lists ", config::shown(name.dump()), ", which is not the name of a file in its folder");
    names.insert(name.get<std::string>());
  }
  return names;
}

struct FileTensor {
  MappedFile file;
  Tensor view;
};

std::map<std::string, FileTensor> read_files(const fs::path& folder, const HubModel& model) {
  std::map<std::string, FileTensor> tensors;
  for (const std::string& file_name : weight_files(folder)) {
    const MappedFile file = MappedFile::open(folder / file_name);
    for (const auto& [name, view] : read_safetensors(file.bytes(), file.path())) {
      // Older versions of transformers also saved causal masks and rotary frequencies.
      if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with(".inv_freq"))
        continue;
      // A hybrid's files may also hold a model for images, and a head that predicts further tokens.
      if (model.family.is_hybrid && (name.starts_with("model.visual.") || name.starts_with("mtp."))) continue;
      const std::string prefix = name.starts_with(kTextBody) ? kTextBody : body_prefix(model);
      const bool is_new =
          tensors.emplace(name.substr(name.starts_with(prefix) ? prefix.size() : 0), FileTensor{file, view})
              .second;
      require(is_new, file.path(), " holds ", name, " a second time");
    }
  }
  return tensors;
}

// A file may hold the tied matrix under either name or under both.
void merge_tied(std::map<std::string, FileTensor>& tensors, const std::string& embedding) {
  const auto head = tensors.extract(kHead);
  if (!head) return;
  const Tensor& one = head.mapped().view;
  const Tensor& other = tensors.emplace(embedding, head.mapped()).first->second.view;
  require(
      one.bytes() == other.bytes() && std::memcmp(one.raw(), other.raw(), one.bytes()) == 0,
      head.mapped().file.path(), ": ", kHead,
      " differs from the token embedding, but config.json ties them; set tie_word_embeddings to false there");
}

Tensor joined(const Link& link, const std::map<std::string, FileTensor>& tensors) {
  std::map<std::string, Tensor> aligned;
  for (const auto& [name, stored] : tensors) {
    aligned[name] = stored.view.copied_to(Device::cpu);
    stored.file.release_pages();
  }
  Tensor whole = Tensor::empty(link.shape(), DType::f32, Device::cpu);
  link.for_each_part(whole, [&](const Part& part, const Tensor& rows) {
    copy(rows, link.rows_in(aligned[part.name], part));
  });
  return link.form == Link::Form::less_one ? affine(whole, 1, 1) : whole;
}

}  // namespace

StoredWeights read_hub_weights(const fs::path& folder, const HubModel& model) {
  const std::vector<Link> links = Links(model).all;
  std::map<std::string, FileTensor> tensors = read_files(folder, model);
  if (model.options.tie_embeddings) merge_tied(tensors, links[0].theirs[0].name);
  std::map<std::string, FileTensor> unused = tensors;
  StoredWeights weights;
  for (const Link& link : links) {
    std::map<std::string, FileTensor> parts;
    for (const Part& part : link.theirs) {
      require(tensors.contains(part.name), "the weights in ", folder.string(), " lack ", part.name,
              ", which its config.json implies");
      const auto& [file, view] = parts.emplace(part.name, tensors.at(part.name)).first->second;
      require(view.shape() == link.stored_shape(part) && is_float(view.dtype()), file.path(), " holds ",
              part.name, " as ", view.dtype(), view.shape(), ", but config.json implies floats of shape ",
              link.stored_shape(part));
      unused.erase(part.name);
    }
    weights[link.ours] = {link.shape(), [link, parts] { return joined(link, parts); }};
  }
  if (unused.empty()) return weights;
  refuse(unused.begin()->second.file.path(), " holds ", config::shown(unused.begin()->first),
         ", which the model in config.json has no place for");
}

NamedTensors hub_weights_of(const NamedTensors& weights, const HubModel& model, DType dtype) {
  NamedTensors theirs;
  for (const Links links(model); const Link& link : links.all) {
    const bool is_zero = link.ours.ends_with(".bias") && !weights.contains(link.ours);
    require(is_zero || (weights.contains(link.ours) && weights.at(link.ours).shape() == link.shape()),
            "the checkpoint is damaged: it lacks ", link.ours, " of shape ", link.shape());
    Tensor whole = is_zero ? Tensor::zeros(link.shape(), DType::f32, Device::cpu) : weights.at(link.ours);
    if (link.form == Link::Form::less_one) whole = affine(cast(whole, DType::f32), 1, -1);
    link.for_each_part(whole, [&](const Part& part, const Tensor& rows) {
      Tensor& stored = theirs[part.name == kHead ? part.name : body_prefix(model) + part.name];
      if (rows.shape() == link.stored_shape(part) && link.form == Link::Form::same) {
        stored = cast(rows, dtype);  // which in fp32 takes no memory
        return;
      }
      if (!stored) stored = Tensor::empty(link.stored_shape(part), dtype, Device::cpu);
      copy(link.rows_in(stored, part), rows);
    });
  }
  return theirs;
}

}  // namespace heed
