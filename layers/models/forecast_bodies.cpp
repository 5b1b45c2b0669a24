// The transformers of the three kinds of forecaster.
#include "kernels/map.h"
#include "layers/models/forecaster.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

// Each series on its own, as in PatchTST: its patches are the tokens, and one layer reads them all.
class PatchBody : public Forecaster::Body {
 public:
  PatchBody(Parameters& parameters, const TransformerOptions& model, const ForecasterOptions& options,
            const ForecastShape& shape)
      : patch_(options.patch),
        stride_(options.stride),
        tokens_(std::max<int64_t>(0, shape.context + stride_ - patch_) / stride_ + 1),
        embed_(parameters, "embed", patch_, model.width, model.linear_bias, 1, Role::embedding),
        body_(parameters, model, {tokens_}),
        head_(parameters, "head", tokens_ * model.width, shape.horizon, false, 0, Role::output) {}

  Var operator()(const std::vector<Tensor>& batch, const Tensor& /*base*/, const Pass& pass) const override {
    const Tensor history = batch[kHistory].view({-1, batch[kHistory].size(2)});
    const int64_t rows = history.size(0), context = history.size(1),
                  length = (tokens_ - 1) * stride_ + patch_;
    // The last value fills the last patch.
    const Tensor padded = Tensor::empty({rows, length}, embed_.dtype(), history.device());
    copy(padded.slice(1, 0, context), history);
    copy(padded.slice(1, context, length), history.slice(1, context - 1, context));
    const Tensor patches = Tensor::empty({rows, tokens_, patch_}, padded.dtype(), padded.device());
    copy(patches, Tensor::borrow(padded.raw(), patches.shape(), {length, stride_, 1}, padded.dtype(),
                                 padded.device()));
    return reshape(head_(reshape(body_(embed_(patches), pass), {rows, -1})), batch[kFuture].shape());
  }

 private:
  int64_t patch_, stride_, tokens_;
  Linear embed_;
  Transformer body_;
  Linear head_;
};

TransformerOptions decoder_of(TransformerOptions model, int64_t layers) {
  model.layers = layers;
  for (AttentionOptions& attention : model.attention) {
    attention.causal = true;
    attention.causal_axes.clear();
  }
  return model;
}

// Each row is a token, as in Informer's baseline. The decoder gets the last known rows, and then rows that
// hold only their time, which it fills in one pass.
class EncoderDecoderBody : public Forecaster::Body {
 public:
  EncoderDecoderBody(Parameters& parameters, const TransformerOptions& model,
                     const ForecasterOptions& options, const ForecastShape& shape)
      : shape_(shape),
        start_rows_(std::min(options.start_rows, shape.context)),
        marks_future_(shape.features == 0 &&
                      (model.positions == PositionKind::rotary || model.positions == PositionKind::none)),
        encoder_embed_(parameters, "encoder.embed", shape.series + shape.features, model.width,
                       model.linear_bias, 1, Role::embedding),
        encoder_(parameters, model, {shape.context}, "encoder."),
        decoder_embed_(parameters, "decoder.embed", shape.series + shape.features, model.width,
                       model.linear_bias, 1, Role::embedding),
        decoder_(parameters, decoder_of(model, options.decoder_layers), {start_rows_ + shape.horizon},
                 "decoder.", true),
        head_(parameters, "head", model.width, shape.targets, false, 0, Role::output) {}

  Var operator()(const std::vector<Tensor>& batch, const Tensor& /*base*/, const Pass& pass) const override {
    const int64_t context = shape_.context, length = context + shape_.horizon, series = shape_.series;
    const Tensor rows = full({batch[kHistory].size(0), length, series + shape_.features}, 0, head_.dtype(),
                             batch[kHistory].device());
    copy(rows.slice(1, 0, context).slice(2, 0, series), batch[kHistory].transpose(1, 2));
    if (marks_future_) fill(rows.slice(1, context, length), 1);
    if (shape_.features > 0) copy(rows.slice(2, series, rows.size(2)), batch.at(kFeatures));
    const Var source = encoder_(encoder_embed_(rows.slice(1, 0, context)), pass);
    const Var decoded = decoder_(decoder_embed_(rows.slice(1, context - start_rows_, length)), pass, source);
    return transpose(head_(slice(decoded, 1, start_rows_, decoded.size(1))), 1, 2);
  }

 private:
  ForecastShape shape_;
  int64_t start_rows_;
  bool marks_future_;  // with ones: in linear attention a token of all zeros gets no output and no gradient
  Linear encoder_embed_;
  Transformer encoder_;
  Linear decoder_embed_;
  Transformer decoder_;
  Linear head_;
};

// One target's history and horizon in one encoder. A token is a patch of rows, each with its value and with a
// small MLP's summary of its features. In the horizon the linear path's forecast stands for the value. A last
// MLP gets each row of the horizon both from its token and from its own features, as TiDE's does.
class EncoderBody : public Forecaster::Body {
 public:
  EncoderBody(Parameters& parameters, const TransformerOptions& model, const ForecasterOptions& options,
              const ForecastShape& shape)
      : shape_(shape),
        patch_(options.patch),
        past_(ceil_div(shape.context, patch_)),
        tokens_(past_ + ceil_div(shape.horizon, patch_)),
        quantiles_(options.quantiles),
        row_up_(parameters, "rows.up", shape.features, kHidden, true, kRowGain, Role::embedding),
        row_down_(parameters, "rows.down", kHidden, kSummary, false, 1, Role::embedding),
        embed_rows_(parameters, "embed_rows", patch_ * kSummary, model.width, false, 1, Role::embedding),
        embed_(parameters, "embed", patch_ * 2, model.width, model.linear_bias, 1, Role::embedding),
        body_(parameters, model, {tokens_}),
        unpatch_(parameters, "unpatch", model.width, patch_ * kHidden, true, 1, Role::output),
        skip_(parameters, "skip", shape.features, kHidden, false, 1, Role::output),
        head_(parameters, "head", kHidden, 1 + std::ssize(quantiles_) - std::ranges::count(quantiles_, 0.5),
              true, 0, Role::output),
        power_(&parameters.add("roughness_power", {1}, {.mean = 0.75F})) {}

  Var operator()(const std::vector<Tensor>& batch, const Tensor& base, const Pass& pass) const override {
    const int64_t examples = base.size(0), origin = past_ * patch_, end = origin + shape_.horizon;
    const Tensor roughness = stat_of(batch, TargetStat::roughness);
    // Rows of zeros fill the first and the last patch.
    const Tensor given =
        Tensor::zeros({examples, tokens_ * patch_, shape_.features}, DType::f32, base.device());
    copy(given.slice(1, origin - shape_.context, end), batch.at(kFeatures));
    const Tensor ahead = given.slice(1, origin, end).transpose(1, 2), change = ahead.slice(1, 1, 2);
    copy(ahead.slice(1, 0, 1), base);
    launch(Map{.op = MapOp::add, .out = change, .a = change, .b = map(MapOp::divide, base, roughness)});
    const Tensor rows = cast(given, head_.dtype());

    const Shape patches = {examples, tokens_, -1};
    const Tensor values =
        contiguous(rows.view({examples, tokens_, patch_, -1}).slice(3, 0, 2).transpose(2, 3));
    const Var summaries = row_down_(activate(row_up_(rows), ActivationKind::gelu));
    const Var encoded = body_(embed_(values.view(patches)) + embed_rows_(reshape(summaries, patches)), pass);
    const Var hidden = reshape(unpatch_(slice(encoded, 1, past_, tokens_)), {examples, -1, kHidden}) +
                       skip_(contiguous(rows.slice(1, origin, rows.size(1))));
    const Var outputs =
        slice(transpose(cast(head_(activate(hidden, ActivationKind::gelu)), DType::f32), 1, 2), 2, 0,
              shape_.horizon);
    // A very regular series needs corrections that are far smaller than its σ.
    return with_offsets(outputs) * exp(log(Var(roughness)) * cast(*power_, DType::f32));
  }

 private:
  static constexpr int64_t kHidden = 32, kSummary = 8;
  static constexpr float kRowGain = 2.5F;  // so that the GELU starts beyond its linear part

  // Each quantile lies a positive step farther from the median than its neighbour, so none can cross.
  Var with_offsets(const Var& outputs) const {
    const Var median = slice(outputs, 1, 0, 1),
              zero = Tensor::zeros(median.shape(), DType::f32, median.value.device());
    std::vector<Var> parts(1 + quantiles_.size(), zero);
    parts[0] = median;
    int64_t used = 1;
    for (const int side : {-1, 1}) {
      Var offset = zero;
      double level = 0.5;
      for (size_t k = 0; k < quantiles_.size(); ++k) {
        const size_t q = side < 0 ? quantiles_.size() - 1 - k : k;
        if ((quantiles_[q] - 0.5) * side <= 0) continue;
        const auto step = static_cast<float>(2.5 * (quantiles_[q] - level));
        parts[1 + q] = offset = offset + softplus(slice(outputs, 1, used, used + 1)) * step;
        level = quantiles_[q];
        ++used;
      }
    }
    return cat(parts, 1);
  }

  ForecastShape shape_;
  int64_t patch_, past_, tokens_;
  std::vector<double> quantiles_;
  Linear row_up_, row_down_, embed_rows_, embed_;
  Transformer body_;
  Linear unpatch_, skip_, head_;
  const Var* power_;
};

}  // namespace

std::unique_ptr<Forecaster::Body> make_forecast_body(Parameters& parameters, const TransformerOptions& model,
                                                     const ForecasterOptions& options,
                                                     const ForecastShape& shape) {
  if (options.kind == ForecasterKind::encoder_decoder)
    return std::make_unique<EncoderDecoderBody>(parameters, model, options, shape);
  require(shape.series == shape.targets, "this forecaster's histories are only those of its targets");
  if (options.kind == ForecasterKind::patch)
    return std::make_unique<PatchBody>(parameters, model, options, shape);
  return std::make_unique<EncoderBody>(parameters, model, options, shape);
}

}  // namespace heed
