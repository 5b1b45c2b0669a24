#include "train/run/pretrained/pretrained.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "data/files/json.h"
#include "data/files/mapped_file.h"
#include "data/files/safetensors.h"
#include "kernels/map.h"
#include "train/config/keys.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kHead = "lm_head.weight";

struct Part {
  std::string name;  // without the prefix of the model's body
  int64_t rows;
};

// One of heed's parameters, which is some of theirs, one below the other.
struct Link {
  std::string ours;
  std::vector<Part> theirs;
  int64_t columns = 0;         // 0 for a vector
  bool is_transposed = false;  // theirs are [columns, rows]

  Shape shape_of(int64_t rows) const { return columns == 0 ? Shape{rows} : Shape{rows, columns}; }
  Shape shape() const {
    int64_t rows = 0;
    for (const Part& part : theirs) rows += part.rows;
    return shape_of(rows);
  }
};

std::string body_prefix(const HubModel& model) {
  return model.family == HubModel::Family::gpt2 ? "transformer." : "model.";
}

// The first is the token embedding.
std::vector<Link> links_of(const HubModel& model) {
  const TransformerOptions& options = model.options;
  const bool is_gpt2 = model.family == HubModel::Family::gpt2;
  const int64_t width = options.width, hidden = options.mlp_width;
  const int64_t queries = options.attention_width(), keys = options.kv_heads * options.head_size();
  std::vector<Link> links = {
      {"tokens", {{is_gpt2 ? "wte.weight" : "embed_tokens.weight", model.vocabulary}}, width}};
  if (is_gpt2) links.push_back({"positions", {{"wpe.weight", model.context}}, width});
  if (!options.tie_embeddings) links.push_back({"head", {{kHead, model.vocabulary}}, width});

  std::string our_block, their_block;
  const auto add = [&](const char* ours, const std::vector<Part>& theirs, int64_t inputs, bool has_bias) {
    const auto add_one = [&](const char* suffix, int64_t columns) {
      Link link = {message(our_block, ours, suffix), theirs, columns, is_gpt2 && columns > 0};
      for (Part& part : link.theirs) part.name = message(their_block, part.name, suffix);
      links.push_back(link);
    };
    add_one(".weight", inputs);
    if (has_bias) add_one(".bias", 0);
  };
  add("last_norm", {{is_gpt2 ? "ln_f" : "norm", width}}, 0, is_gpt2);
  for (int64_t i = 0; i < options.layers; ++i) {
    our_block = message("blocks.", i, '.');
    their_block = message(is_gpt2 ? "h." : "layers.", i, '.');
    if (is_gpt2) {
      add("attention_norm", {{"ln_1", width}}, 0, true);
      add("attention.qkv", {{"attn.c_attn", 3 * width}}, width, true);
      add("attention.out", {{"attn.c_proj", width}}, width, true);
      add("mlp_norm", {{"ln_2", width}}, 0, true);
      add("mlp.up", {{"mlp.c_fc", hidden}}, width, true);
      add("mlp.down", {{"mlp.c_proj", width}}, hidden, true);
    } else {
      add("attention_norm", {{"input_layernorm", width}}, 0, false);
      add("attention.qkv",
          {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}}, width,
          options.has_qkv_bias());
      add("attention.out", {{"self_attn.o_proj", width}}, queries, options.has_out_bias());
      add("mlp_norm", {{"post_attention_layernorm", width}}, 0, false);
      add("mlp.up", {{"mlp.gate_proj", hidden}, {"mlp.up_proj", hidden}}, width, options.linear_bias);
      add("mlp.down", {{"mlp.down_proj", width}}, hidden, options.linear_bias);
    }
  }
  return links;
}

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

std::map<std::string, FileTensor> read_files(const fs::path& folder, const std::string& prefix) {
  std::map<std::string, FileTensor> tensors;
  for (const std::string& file_name : weight_files(folder)) {
    const MappedFile file = MappedFile::open(folder / file_name);
    for (const auto& [name, view] : read_safetensors(file.bytes(), file.path())) {
      // Older versions of transformers also saved causal masks and rotary frequencies.
      if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with(".inv_freq"))
        continue;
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

Tensor joined(const Link& link, const std::vector<FileTensor>& parts) {
  Tensor whole = Tensor::empty(link.shape(), DType::f32, Device::cpu);
  int64_t row = 0;
  for (const FileTensor& part : parts) {
    Tensor aligned = part.view.copied_to(Device::cpu);
    if (link.is_transposed) aligned = aligned.transpose(0, 1);
    copy(whole.slice(0, row, row + aligned.size(0)), aligned);
    row += aligned.size(0);
  }
  return whole;
}

}  // namespace

StoredWeights read_hub_weights(const fs::path& folder, const HubModel& model) {
  const std::vector<Link> links = links_of(model);
  std::map<std::string, FileTensor> tensors = read_files(folder, body_prefix(model));
  if (model.options.tie_embeddings) merge_tied(tensors, links[0].theirs[0].name);
  StoredWeights weights;
  for (const Link& link : links) {
    std::vector<FileTensor> parts;
    for (const auto& [name, rows] : link.theirs) {
      const auto found = tensors.extract(name);
      require(!found.empty(), "the weights in ", folder.string(), " lack ", name,
              ", which its config.json implies");
      const auto& [file, view] = parts.emplace_back(found.mapped());
      const Shape expected = link.is_transposed ? Shape{link.columns, rows} : link.shape_of(rows);
      require(view.shape() == expected && is_float(view.dtype()), file.path(), " holds ", name, " as ",
              view.dtype(), view.shape(), ", but config.json implies floats of shape ", expected);
    }
    weights[link.ours] = {link.shape(), [link, parts] { return joined(link, parts); }};
  }
  if (tensors.empty()) return weights;
  refuse(tensors.begin()->second.file.path(), " holds ", config::shown(tensors.begin()->first),
         ", which the model in config.json has no place for");
}

NamedTensors hub_weights_of(const NamedTensors& weights, const HubModel& model) {
  NamedTensors theirs;
  for (const Link& link : links_of(model)) {
    const bool is_zero = link.ours.ends_with(".bias") && !weights.contains(link.ours);
    require(is_zero || (weights.contains(link.ours) && weights.at(link.ours).shape() == link.shape()),
            "the checkpoint is damaged: it lacks ", link.ours, " of shape ", link.shape());
    const Tensor whole =
        is_zero ? Tensor::zeros(link.shape(), DType::f32, Device::cpu) : weights.at(link.ours);
    int64_t row = 0;
    for (const auto& [name, rows] : link.theirs) {
      const Tensor part = whole.slice(0, row, row + rows);
      theirs[name == kHead ? name : body_prefix(model) + name] =
          link.is_transposed ? contiguous(part.transpose(0, 1)) : part;
      row += rows;
    }
  }
  return theirs;
}

}  // namespace heed
