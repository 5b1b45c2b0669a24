#include "layers/attention/sublayer.h"

#include "kernels/map.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

AttentionOptions across(const AttentionOptions& given) {
  AttentionOptions options = {
      .causal = false, .dropout = given.dropout, .scale = given.scale, .decay = DecayKind::none};
  if (kind_of_attention(given.kind).crosses) {
    options.kind = given.kind;
    options.own = given.own;
  }
  return options;
}

std::vector<Linear> make_projections(const AttentionSetup& setup, bool crosses) {
  const TransformerOptions& model = setup.model;
  const auto to = [&](const char* name, int64_t heads) {
    return Linear(setup.parameters, setup.name + name, model.width, heads * model.head_size(),
                  model.has_qkv_bias());
  };
  if (crosses) return {to(".q", model.heads), to(".k", model.kv_heads), to(".v", model.kv_heads)};
  return {to(".qkv", model.heads + 2 * model.kv_heads)};
}

// A kind is told only of the axes that its layer spans.
std::unique_ptr<Attention> make_on_its_axes(const AttentionSetup& setup) {
  AttentionOptions options = setup.options;
  if (options.span == AttentionSpan::grid) return make_attention(setup);
  const auto its_axes = [&](const Shape& all) {
    return setup.options.span == AttentionSpan::time ? Shape{all[0]} : Shape(all.begin() + 1, all.end());
  };
  require(options.window.size() <= 1 || options.window.size() == setup.grid.size(),
          "model.attention.window lists ", options.window.size(), " axes, but the tokens lie on a grid of ",
          setup.grid);
  if (options.window.size() > 1) options.window = its_axes(options.window);
  options.span = AttentionSpan::grid;
  return make_attention({setup.parameters, setup.name, setup.model, options, its_axes(setup.grid)});
}

}  // namespace

AttentionSublayer::AttentionSublayer(const AttentionSetup& setup, bool crosses, float output_gain)
    : name_(setup.name),
      crosses_(crosses),
      heads_(setup.model.heads),
      kv_heads_(setup.model.kv_heads),
      frames_(crosses || setup.options.span == AttentionSpan::grid ? 1 : setup.grid.at(0)),
      options_(crosses ? across(setup.options) : with_default_window(setup.options, setup.grid)),
      norm_(setup.parameters, name_ + "_norm", setup.model),
      projections_(make_projections(setup, crosses)),
      convolution_(setup, options_.convolution),
      qk_norm_(setup.model.qk_norm ? std::make_optional<QkNorm>(setup) : std::nullopt),
      attention_(crosses ? make_attention({setup.parameters, name_, setup.model, options_, {}})
                         : make_on_its_axes(setup)),
      out_(setup.parameters, name_ + ".out", setup.model.attention_width(), setup.model.width,
           setup.model.has_out_bias(), output_gain) {
  const int64_t kv_width = kv_heads_ * setup.model.head_size();
  const TransformerOptions& model = setup.model;
  if (!crosses) {
    projections_[0].set_parts(setup.parameters, model, model.width,
                              {model.attention_width(), kv_width, kv_width});
    out_.set_parts(setup.parameters, model, model.attention_width(), {model.width});
  }
  if (options_.kind != setup.options.kind)
    note_ =
        message(setup.options.kind, " has no meaning across two sequences, so ", options_.kind, " serves");
  if (options_.span != AttentionSpan::grid)
    note_ = options_.span == AttentionSpan::time ? "over time" : "over space";
}

AttentionInput AttentionSublayer::project(const Var& x, const Var& source, const Tensor& rotary,
                                          const Pass& pass) const {
  AttentionInput input = {.x = x, .kv_heads = kv_heads_, .span = options_.span, .frames = frames_};
  if (qk_norm_) input.qk_norm = &*qk_norm_;
  if (crosses_) {
    require(source && !pass.documents && pass.carried == nullptr, name_,
            " needs a sequence to attend to, and takes neither documents nor a carried state");
    input.across = {input.split(projections_[0](x), heads_), input.split(projections_[1](source), kv_heads_),
                    input.split(projections_[2](source), kv_heads_)};
    return input;
  }
  input.packed = transpose(input.split(projections_[0](x, pass), heads_ + 2 * kv_heads_), 1, 2);
  if (options_.convolution > 0) input.packed = convolution_(input.packed, pass);
  input.rotary = rotary;
  // Only differences of RoPE's positions count, so those of the first frame, or place, serve for all.
  if (rotary && options_.span != AttentionSpan::grid) {
    const Tensor by_frame = rotary.view({frames_, x.size(1) / frames_, 2, -1});
    input.rotary = contiguous(by_frame.select(options_.span == AttentionSpan::time ? 1 : 0, 0));
  }
  return input;
}

Var AttentionSublayer::mix(const Var& x, const Var& source, const Tensor& rotary, const Pass& pass) const {
  if (pass.reports != nullptr) pass.reports->push_back({name_, options_, note_, {"general ops"}});
  return (*attention_)(project(x, source, rotary, pass), pass);
}

}  // namespace heed
