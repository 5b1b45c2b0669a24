// `full` and `flash`: the same attention, with and without its weights in memory.
#include <cmath>

#include "layers/attention/key_value_cache.h"
#include "layers/attention/tables.h"
#include "layers/modules.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

using AttentionOp = Attended (*)(const Heads&, const AttentionCall&, const AttentionExtras&);

AttentionOptions without_positions(AttentionOptions options) {
  options.causal = false;
  options.window.clear();
  options.bias = BiasKind::none;
  return options;
}

class SoftmaxAttention : public Attention {
 public:
  SoftmaxAttention(const AttentionSetup& setup, AttentionOp op)
      : op_(op),
        name_(setup.name),
        options_(GridBias::is_needed(setup) ? without_positions(setup.options) : setup.options),
        bias_({setup.parameters, setup.name, setup.model, options_, setup.grid}),
        grid_bias_(GridBias::is_needed(setup) ? std::make_optional<GridBias>(setup) : std::nullopt),
        memory_(setup),
        sinks_(options_.own.get<SoftmaxOptions>().sinks
                   ? &setup.parameters.add(setup.name + ".sinks", {setup.model.heads}, {})
                   : nullptr),
        site_(random_site(setup.name)),
        memory_site_(random_site(setup.name + ".memory")) {
    require(options_.window.size() <= 1 && (options_.window.empty() || options_.window[0] >= 1),
            "the window on a sequence must be one count of keys, got ", options_.window);
    if (options_.own.get<SoftmaxOptions>().gate)
      gate_.emplace(setup.parameters, name_ + ".gate", setup.model.width, setup.model.attention_width(),
                    setup.model.has_qkv_bias());
  }

  Var attend(const Heads& own, const Pass& pass) const override {
    Carried* carried = pass.carried;
    const Heads heads = carried != nullptr ? with_earlier_keys(own, carried->caches[name_], reach()) : own;
    // On a GPU, the matmuls of `full` would need a new plan for each count of keys.
    const AttentionOp op = carried != nullptr ? flash_attention : op_;
    const auto [call, extras] =
        token_call(heads, pass, carried != nullptr ? carried->position : heads.k.size(2));
    const Attended tokens = op(heads, call, extras);
    Tensor* kept =
        pass.attention_weights != nullptr && tokens.weights ? &(*pass.attention_weights)[name_] : nullptr;
    if (kept != nullptr) *kept = tokens.weights.value;
    if (!has_second_call()) return tokens.out;

    const Heads memory = memory_.seen_by(heads.q);
    const Attended remembered =
        op(memory, plain_call(options_, memory, pass, memory_site_), {.return_lse = true});
    if (kept != nullptr) {  // What a row then lacks of 1 lies on the memory.
      *kept = (*kept * reshape(sigmoid(tokens.lse - remembered.lse), with_width(kept->shape(), 1))).value;
    }
    return merge_attention(tokens, remembered);
  }

  Var finish(const Var& joined, const Var& input) const override {
    return gate_ ? joined * sigmoid((*gate_)(input)) : joined;
  }

  AttentionKernel kernel(const Heads& heads, const Pass& pass) const override {
    if (op_ == full_attention) return Attention::kernel(heads, pass);
    const auto [call, extras] = token_call(heads, pass, heads.k.size(2));
    return attention_kernel(with_inputs(call, heads, extras), /*has_d_lse=*/has_second_call());
  }

  std::optional<int64_t> carried_tokens() const override {
    return options_.causal ? std::optional(reach()) : std::nullopt;
  }

 private:
  int64_t reach() const { return options_.window.empty() ? Carried::kAllTokens : options_.window[0] - 1; }

  bool has_second_call() const { return options_.memory > 0 && !memory_.are_few(); }

  // `length` counts the tokens so far, of which `heads` has the last.
  std::pair<AttentionCall, AttentionExtras> token_call(const Heads& heads, const Pass& pass,
                                                       int64_t length) const {
    AttentionCall call = plain_call(options_, heads, pass, site_);
    call.causal = options_.causal;
    call.alibi_slopes = bias_.slopes();
    call.documents = pass.documents;
    if (!options_.window.empty()) {
      const int64_t window = options_.window[0];
      call.window_left = call.causal ? window - 1 : window / 2;
      call.window_right = window - 1 - call.window_left;
    }
    AttentionExtras extras = bias_.tables(length, heads.q.size(2), heads.k.size(2));
    if (grid_bias_) {
      const GridBias::Pairs pairs = (*grid_bias_)(heads.q.value.dtype());
      extras.bias = pairs.bias;
      call.mask = pairs.mask;
    }
    if (sinks_ != nullptr) extras.sinks = cast(*sinks_, DType::f32);  // as the memory is
    if (memory_.are_few()) memory_.add_to(extras, memory_site_);
    extras.return_lse = has_second_call();
    return {call, extras};
  }

  AttentionOp op_;
  std::string name_;
  AttentionOptions options_;  // less what grid_bias_ takes care of
  PositionBias bias_;
  std::optional<GridBias> grid_bias_;
  LearnedMemory memory_;
  const Var* sinks_;
  std::optional<Linear> gate_;
  uint32_t site_, memory_site_;
};

// One flag, or for a kind that knows the axes of a grid, one for each.
config::Key causal_key(AttentionOptions& options) {
  using namespace config;
  const Key single = key("model.attention.causal", options.causal, Flag{});
  Key result = single;
  result.read = [&options, single](const Value& value) {
    options.causal_axes.clear();
    if (value.kind != Value::Kind::list || !kind_of_attention(options.kind).is_causal_by_axis)
      return single.read(value);
    options.causal_axes = read_list(Flag(), value).value_or(std::vector<bool>());
    options.causal = std::ranges::count(options.causal_axes, false) == 0;
    return !options.causal_axes.empty();
  };
  result.write = [&options, single] {
    return options.causal_axes.empty() ? single.write() : write_list<Flag>(options.causal_axes);
  };
  return result;
}

config::Keys keys(AttentionOptions& options) {
  using namespace config;
  SoftmaxOptions& own = options.own.get<SoftmaxOptions>();
  return {
      causal_key(options),
      key("model.attention.dropout", options.dropout, kShare, kNoTraits),
      key("model.attention.scale", options.scale, Optional<Number>{kPositive}),
      key("model.attention.window", options.window, PerAxis{{1, kMaxContext}}),
      key("model.attention.bias", options.bias,
          Choice<BiasKind>{{{"none", "alibi", "relative", "t5", "learned"}}}),
      key("model.attention.memory", options.memory, Count{0, 65536}),
      key("model.attention.softcap", own.softcap, Optional<Number>{{1e-3, 1e6}}),
      key("model.attention.sinks", own.sinks, Flag{}),
      key("model.attention.gate", own.gate, Flag{}),
      key("model.attention.rotary", options.rotary, Number{0, 1}),
  };
}

AttentionKind softmax_kind(const char* name, AttentionOp op) {
  return {.name = name,
          .make = [op](const AttentionSetup& setup) { return std::make_unique<SoftmaxAttention>(setup, op); },
          .crosses = true,
          .own_keys = keys,
          .shows_weights = op == full_attention};
}

}  // namespace

AttentionKind full_kind() { return softmax_kind("full", full_attention); }
AttentionKind flash_kind() { return softmax_kind("flash", flash_attention); }

}  // namespace heed
